"""Time one program on PyTorch's pipelining and on its adapter, which take turns in the same two processes.

torchrun --nproc-per-node 2 benchmarks/compat_pipelining.py
"""

import argparse
import itertools
import math
import statistics

import peers
import torch.distributed.pipelining as original
from torch import nn
from workloads import WORKLOADS, build, join, loss, optimizer, ratio, take_turns

import stagewise.compat.pipelining as adapter

PLACEMENTS = {"1F1B": (0, 1), "Interleaved1F1B": (0, 1, 0, 1), "ZBVZeroBubble": (0, 1, 1, 0)}


def program(library, work, name, bounds, traced):
    """Build this rank's stages and the schedule `name` with `library`, and return a function that trains one step."""
    local_stages = [index for index, home in enumerate(PLACEMENTS[name]) if home == rank]
    parts = [nn.Sequential(*work.layers[start:end]) for start, end in itertools.pairwise(bounds)]
    if traced:
        points = {str(index): library.SplitPoint.BEGINNING for index in range(1, len(parts))}
        pipe = library.pipeline(nn.Sequential(*parts), (next(work.parts())[0],), split_spec=points)
        stages = [pipe.build_stage(index, work.x.device) for index in local_stages]
    else:
        stages = [library.PipelineStage(parts[index], index, len(parts), work.x.device) for index in local_stages]
    schedule = getattr(library, f"Schedule{name}")(
        stages if len(local_stages) > 1 else stages[0], work.microbatches, loss
    )
    stepper = optimizer([parameter for stage in stages for parameter in stage.submod.parameters()])

    def step():
        losses = []
        args = [work.x] if 0 in local_stages else []
        schedule.step(*args, target=work.y if len(parts) - 1 in local_stages else None, losses=losses)
        stepper.step()
        stepper.zero_grad()
        return sum(losses).item() if losses else None

    return step


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["gpt", "mlp"])
parser.add_argument("--schedules", nargs="+", choices=PLACEMENTS, default=list(PLACEMENTS))
parser.add_argument("--rounds", type=int, default=9)
arguments, rank = parser.parse_args(), join()
for workload in arguments.workloads:
    times = peers.layer_times(build(workload))
    for name, traced in [("1F1B", True), *((name, False) for name in arguments.schedules)]:
        bounds = peers.balanced(times, PLACEMENTS[name])
        steps = {library: program(library, build(workload), name, bounds, traced) for library in (original, adapter)}
        seconds, losses = take_turns(steps, arguments.rounds)
        if not all(math.isclose(a, b, rel_tol=2e-3) for a, b in zip(*losses.values(), strict=True)):
            raise RuntimeError(f"On {workload} with {name}, the losses differ: {list(losses.values())}.")
        if rank == 0:
            before, after = (1e3 * statistics.median(samples) for samples in seconds.values())
            print(
                f"{workload:8}{name:16}{'traced' if traced else 'by hand':8} original {before:.0f} ms, "
                f"adapter {after:.0f} ms: {ratio(*seconds.values()):.2f} times as fast",
                flush=True,
            )
