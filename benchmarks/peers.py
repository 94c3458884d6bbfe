"""Training steps without Stagewise: a plain loop, PyTorch's pipelining and DeepSpeed, the last two well balanced."""

import contextlib
import itertools
import os
import timeit

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from workloads import loss, optimizer

TORCH_SCHEDULES = {
    "1f1b": (pipelining.Schedule1F1B, (0, 1)),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, (0, 1, 0, 1)),
    "interleaved_zb": (pipelining.ScheduleInterleavedZeroBubble, (0, 1, 0, 1)),
    "zb_v": (pipelining.ScheduleZBVZeroBubble, (0, 1, 1, 0)),
    "dualpipe_v": (pipelining.ScheduleDualPipeV, (0, 1, 1, 0)),
}


def plain(work):
    model = nn.Sequential(*work.layers)
    stepper = optimizer(model.parameters())

    def step():
        losses = []
        for x, y in work.parts():
            losses.append(loss(model(x), y) / work.microbatches)
            losses[-1].backward()
        stepper.step()
        model.zero_grad()
        return sum(losses).item()

    return step


def layer_times(work):
    """Rank 0's, for a forward and a backward."""
    (x, y), times = next(work.parts()), []
    for layer in work.layers:
        finish = (lambda out: loss(out, y)) if layer is work.layers[-1] else torch.sum
        times.append(min(timeit.repeat(lambda: finish(layer(x)).backward(), number=1, repeat=5)))  # noqa: B023
        x = layer(x).detach().requires_grad_()
    dist.broadcast_object_list(times)
    return times


def balanced(times, placement):
    """Of all bounds between stages, those under which the busier rank, and then the longest stage, has the least."""

    def worst(bounds):
        stages = [sum(times[start:end]) for start, end in itertools.pairwise(bounds)]
        first = sum(seconds for seconds, rank in zip(stages, placement, strict=True) if rank == 0)
        return max(first, sum(times) - first) + max(stages) / 4

    return min(
        ((0, *c, len(times)) for c in itertools.combinations(range(1, len(times)), len(placement) - 1)), key=worst
    )


def pytorch(work, name, bounds, make_optimizer=optimizer):
    (kind, placement), rank = TORCH_SCHEDULES[name], dist.get_rank()
    modules = {i: nn.Sequential(*work.layers[bounds[i] : bounds[i + 1]]) for i, r in enumerate(placement) if r == rank}
    stages = [pipelining.PipelineStage(module, i, len(placement), torch.device("cpu")) for i, module in modules.items()]
    schedule = kind(stages if len(stages) > 1 else stages[0], work.microbatches, loss)
    stepper = make_optimizer(nn.ModuleList(modules.values()).parameters())

    def step():
        losses, inputs = [], [work.x] if rank == 0 else []
        schedule.step(*inputs, target=work.y if rank == placement[-1] else None, losses=losses, return_outputs=False)
        stepper.step()
        stepper.zero_grad()
        return sum(losses).item() / len(losses) if losses else None

    return step


def deepspeed(work, bounds):
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed

    class Balanced(deepspeed.PipelineModule):
        def _count_layer_params(self):
            """It evens out these counts, and so cuts between the two layers that have one."""
            return [int(index in (bounds[1] - 1, bounds[1])) for index in range(len(work.layers))]

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # unused by pipelines, and slow to build
    deepspeed.init_distributed("gloo")
    with contextlib.redirect_stdout(None):  # it lists every layer
        model = Balanced(work.layers, num_stages=2, loss_fn=loss, partition_method="parameters")
    if tuple(model.parts) != bounds:
        raise RuntimeError(f"DeepSpeed chose the bounds {model.parts}, not {bounds}.")
    settings = {"train_batch_size": len(work.x), "gradient_accumulation_steps": work.microbatches}
    settings |= {"gradient_clipping": 0.0, "steps_per_print": 2**30}
    engine = deepspeed.initialize(model=model, optimizer=optimizer(model.parameters()), config=settings)[0]
    return lambda: engine.train_batch(work.parts()).item()
