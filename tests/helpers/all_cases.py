"""A script for torchrun: every hard case in one job. Its arguments are the device and the schedules."""

import functools
import os
import sys

import torch
from cases import CASES
from oracle import mlp, pipeline

torch.set_default_dtype(torch.float64)
device, *schedules = sys.argv[1:]
options = {"ranks": int(os.environ["WORLD_SIZE"]), "launch": "torchrun", "device": device}
for schedule in schedules:
    for name, case in CASES.items():
        print(f"{schedule} {name}", flush=True)
        torch.manual_seed(0)
        case(functools.partial(pipeline, schedule=schedule, **options))
with pipeline(mlp(), **options) as pipe:
    print(f"finished on {pipe.transport}", flush=True)
