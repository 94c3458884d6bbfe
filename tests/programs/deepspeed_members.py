"""`deepspeed_members.py FILE`, in one process, records the names that the library's objects have, of either library."""

import json
import sys
from pathlib import Path

import deepspeed
import deepspeed_model as model
import torch
from deepspeed.pipe import DualPipeVModule
from deepspeed.runtime import lr_schedules

model.start()
engine = model.engine(model.ADAM, num_stages=1)
model.train(engine, 1)
schedulers = [
    lr_schedules.WarmupDecayLR(engine.optimizer, 9),
    lr_schedules.WarmupCosineLR(engine.optimizer, 9),
    lr_schedules.OneCycle(engine.optimizer, 0.01, 0.1),
    lr_schedules.LRRangeTest(engine.optimizer),
]
objects = {
    "engine": [engine],
    "module": [engine.module, DualPipeVModule(model.specs(), 1)],
    "grid": [engine.grid],
    "topology": [engine.module.topology()],
    "scheduler": schedulers,
    "spec": [model.specs()[0]],
    "loader": [deepspeed.utils.RepeatingLoader([])],
}
members = {kind: sorted({name for item in items for name in dir(item)}) for kind, items in objects.items()}
Path(sys.argv[1]).write_text(json.dumps(members))
torch.distributed.destroy_process_group()
