"""`deepspeed_scenes.py FOLDER`, on 4 processes, records the API's results, to compare the two libraries."""

import json
import random
import sys
from pathlib import Path

import deepspeed_model as model
import torch
import torch.distributed as dist
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from deepspeed.runtime.utils import partition_balanced, partition_uniform
from torch import nn

SGD = {"optimizer": {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}}}
MUON = {"optimizer": {"type": "Muon", "params": {"lr": 0.01, "adam_lr": 0.02, "torch_adam": True}}}
CYCLE = {"cycle_min_lr": 0.01, "cycle_max_lr": 0.1, "cycle_first_step_size": 4}
STAIRS = {"cycle_second_step_size": 7, "cycle_first_stair_count": 2, "cycle_second_stair_count": 3}
SCENES = {
    "adam": (model.ADAM | model.WARMUP, {}),
    "four stages": (SGD, {"num_stages": 4, "partition_method": "uniform"}),
    "one stage": (SGD, {"num_stages": 1}),
    "by type": (model.ADAM | {"scheduler": {"type": "OneCycle", "params": CYCLE}}, {"partition_method": "type:LINEAR"}),
    "unseeded": (SGD, {"seed_layers": False}),
    "dropout": (SGD, {"layers": model.specs(nn.Dropout(0.3)), "seed_fn": None, "partition_method": "uniform"}),
    "recomputed": (SGD | {"pipeline": {"activation_checkpoint_interval": 2, "use_reentrant": False}}, {}),
    "zero": (model.ADAM | {"zero_optimization": {"stage": 1}}, {}),
    "bf16": (model.ADAM | {"bf16": {"enabled": True}}, {}),
    "muon": (MUON, {}),
}
SCHEDULES = [
    ("WarmupLR", {"warmup_num_steps": 5, "warmup_min_lr": [0.0, 0.01]}),
    ("WarmupLR", {"warmup_num_steps": 1, "warmup_max_lr": 0.5, "warmup_type": "linear"}),
    ("WarmupDecayLR", {"total_num_steps": 12, "warmup_num_steps": 4, "warmup_min_lr": 1e-4}),
    ("WarmupCosineLR", {"total_num_steps": 12, "warmup_num_steps": 4, "warmup_min_ratio": 0.2, "cos_min_ratio": 0.1}),
    ("OneCycle", CYCLE),
    ("OneCycle", CYCLE | STAIRS | {"decay_step_size": 2, "decay_lr_rate": 0.3, "decay_mom_rate": 0.01}),
    ("LRRangeTest", {"lr_range_test_step_size": 3}),
    ("LRRangeTest", {"lr_range_test_step_size": 3, "lr_range_test_step_rate": 2, "lr_range_test_staircase": True}),
]
EVALUATIONS = [
    {},
    {"bcast_loss": False},
    {"compute_loss": False},
    {"compute_loss": False, "reduce_output": None},
    {"return_logits": True, "num_micro_batches": 2},
]


def plain(value):
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    return None if value is None else value.tolist()


def scene(config, options):
    torch.manual_seed(dist.get_rank())
    engine = model.engine(config, **options)
    steps = [(model.train(engine, 1), engine.get_lr()) for _ in range(5)]
    return {"parts": [*map(int, engine.module.parts)], "names": list(engine.module.state_dict()), "steps": steps}


def evaluation(options):
    engine = model.engine(SGD)
    return plain(engine.eval_batch(model.microbatches(engine.grid.get_data_parallel_rank()), **options))


def schedule(name, arguments):
    optimizer = torch.optim.Adam([{"params": [torch.zeros(1)]}, {"params": [torch.zeros(1)], "lr": 0.3}])
    scheduler, seen = getattr(lr_schedules, name)(optimizer, **arguments), []
    for _ in range(18):
        seen.append([[group["lr"], *group["betas"]] for group in optimizer.param_groups])
        scheduler.step()
    return seen


def partitions():
    draw = random.Random(dist.get_rank())
    for _ in range(150):
        weights, stages = draw.choices([0, 0, 1, 1, 2, 5, 40, 1000], k=draw.randint(1, 14)), draw.randint(1, 6)
        yield [*map(int, partition_balanced(weights, stages) + partition_uniform(len(weights), stages))]


def topology():
    shape = PipeModelDataParallelTopology(2, 3, 4)
    lines = [shape.get_axis_comm_lists(axis) for axis in ("pipe", "data", "model", "other")]
    return [lines, shape.filter_match(pipe=1, model=2), shape.get_coord(17), shape.get_rank_repr(17)]


def exchange(folder):
    """Save weights in the first run, and load them in the second, which uses the other library."""
    engine = model.engine(model.ADAM, base_seed=5)
    if (folder / "latest").exists():
        engine.load_checkpoint(folder, load_module_only=True)
    else:
        model.train(engine, 2)
        engine.save_checkpoint(folder)
    return [sorted(file.name for file in folder.rglob("*")), plain(engine.eval_batch(model.microbatches(9)))]


model.start()
folder = Path(sys.argv[1])
notes = {name: scene(*arguments) for name, arguments in SCENES.items()}
notes |= {"evaluations": [*map(evaluation, EVALUATIONS)], "schedules": [schedule(*case) for case in SCHEDULES]}
notes |= {"partitions": [*partitions()], "topology": topology(), "exchange": exchange(folder.parent / "saved")}
folder.mkdir(exist_ok=True)
(folder / f"{dist.get_rank()}.json").write_text(json.dumps(notes))
dist.barrier()
