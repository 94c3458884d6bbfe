"""`deepspeed_saves.py ZIP`, on 4 processes and the original DeepSpeed, makes tests/data/deepspeed-0.20.3.zip.

It holds a checkpoint of each kind after 8 steps, and the losses of the next 4. FusedAdam needs a C++ compiler.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path

import deepspeed
import deepspeed_model as model
import numpy as np
import torch.distributed as dist

FUSED = {"optimizer": {"type": "Adam", "params": {"lr": 0.02, "weight_decay": 0.1}}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 6, "loss_scale_window": 7}}  # it doubles once, before the save
UNSCALED = {"fp16": {"enabled": True, "loss_scale": 1}}  # without ZeRO, 0.20.3 divides by a scale that it never applied
BF16, ZERO = {"bf16": {"enabled": True}}, {"zero_optimization": {"stage": 1}}
KINDS = {
    "fp32": FUSED,
    "zero": model.ADAM | ZERO,
    "bf16": FUSED | BF16,
    "bf16-zero": FUSED | BF16 | ZERO,
    "fp16": FUSED | UNSCALED,
    "fp16-unfused": model.ADAM | UNSCALED,
    "fp16-zero": FUSED | FP16 | ZERO,
}

if __name__ == "__main__":
    model.start()
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it is merely slow on other CPUs
    folder, notes = Path(sys.argv[1]).with_suffix(""), {}
    for kind, config in KINDS.items():
        engine = model.engine(config | model.WARMUP)
        model.train(engine, 8)
        client = {"epoch": 7, "args": argparse.Namespace(seed=1), "order": np.arange(3)}
        engine.save_checkpoint(folder / kind, client_state=client)
        notes[kind] = {"config": config | model.WARMUP, "lr": engine.get_lr()}
        notes[kind]["scale"] = getattr(engine.optimizer, "cur_scale", None)
        notes[kind]["losses"] = model.train(engine, 4)
    dist.barrier()
    if dist.get_rank() == 0:
        (folder / "notes.json").write_text(json.dumps(notes, indent=1))
        for script in folder.rglob("*.py"):
            script.unlink()
        shutil.make_archive(folder, "zip", folder)
        shutil.rmtree(folder)
