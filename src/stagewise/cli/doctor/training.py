"""The checks that train the tiny model in some way, and compare it with the unsplit model."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import stagewise as sw
from stagewise.cli.doctor.job import Finding, Job, Skip
from stagewise.cli.doctor.model import TENSOR_PLAN, batch, freed, tiny_model
from stagewise.cli.gpt import next_character_loss
from stagewise.utils import accelerator

_MICROBATCHES = 4
_ROWS = 2 * _MICROBATCHES
"""The rows of each replica."""
_STEPS = 3  # CUDA graphs are replayed from the third step on.
_UPDATE_TOLERANCE = 0.1
"""The updates' reference is float32 on the CPU, so this leaves room for 16-bit arithmetic. A lost update gives 1."""

_sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)


def pipeline(job: Job, **options: Any) -> Finding:
    """Check a pipeline with these options, whose ranks take up the workers that are left."""
    with _trained(job, tiny_model(job.size, options.get("tensor_parallel", 1)), **options) as (_, finding):
        return finding


def replicas(job: Job, shard: str | None = None) -> Finding:
    return pipeline(job, replicas=_smallest_degree(job), shard=shard)


def tensor_parallel(job: Job) -> Finding:
    return pipeline(job, tensor_parallel=_smallest_degree(job), tensor_plan=TENSOR_PLAN)


def bf16(job: Job) -> Finding:
    if not all(job.all_gather("has bf16", not accelerator.count() or torch.cuda.is_bf16_supported())):
        raise Skip("a GPU lacks bfloat16")
    return pipeline(job, precision="bf16")


def fp16(job: Job) -> Finding:
    # The default scale may overflow at first, and steps that are skipped would differ from the reference.
    return pipeline(job, precision="fp16", loss_scale=sw.LossScale(initial=1024))


def offload(job: Job) -> Finding:
    """Check offloading, and that it frees the activation that each block watches."""
    with _trained(job, tiny_model(job.size, watch_offloading=True), recompute="offload") as (pipe, finding):
        inputs, target = batch(_ROWS, seed=0)
        freed.clear()
        pipe.forward_backward(inputs, target=target)
    watched = [was_freed for notes in job.all_gather("freed", freed) for was_freed in notes]
    if (share := sum(watched) / max(len(watched), 1)) < 1:
        raise sw.PipelineError(f"Only {share:.0%} of the watched activations were offloaded.")
    return finding._replace(note=f"{finding.note}, activations offloaded")


def cuda_graphs(job: Job) -> Finding:
    """Check CUDA graphs, and count their replays, since a stage that cannot be captured quietly runs eagerly."""
    if not all(job.all_gather("has a GPU", accelerator.count())):
        raise Skip("it needs GPUs")
    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        with _trained(job, tiny_model(job.size), cuda_graphs=True, recompute="never") as (pipe, finding):
            replay.reset_mock()  # Only the replays whose gradients are compared may count.
            inputs, target = batch(_ROWS, seed=0)
            error = pipe.verify(inputs, target=target).error
            replays, remarks = replay.call_count, pipe.plan.remarks
    if not replays:
        raise sw.PipelineError(" ".join(["No graph was replayed.", *remarks]))
    return Finding(f"{finding.note}, graphs replayed", error)


def _smallest_degree(job: Job) -> int:
    """Return the smallest degree of parallelism that divides the job, which leaves the most ranks to the pipeline."""
    if job.size == 1:
        raise Skip("there is only one worker")
    return next(degree for degree in range(2, job.size + 1) if job.size % degree == 0)


@contextlib.contextmanager
def _trained(job: Job, model: nn.Module, **options: Any) -> Iterator[tuple[sw.Pipeline, Finding]]:
    """Yield a pipeline whose gradients and updates have been found equal to the unsplit model's."""
    dp_size, tp_size = options.get("replicas", 1), options.get("tensor_parallel", 1)
    *batches, unseen = (batch(_ROWS * dp_size, seed) for seed in range(_STEPS + 1))
    options |= {"schedule": "zb_h1", "split": "uniform", "microbatches": _MICROBATCHES}
    with sw.Pipeline(model, loss_fn=next_character_loss, optimizer=_sgd, **options) as pipe:
        for inputs, target in batches:
            pipe.train_step(inputs, target=target)
        # After the steps, this also notices a worker that computes with outdated weights.
        check = pipe.verify(unseen[0], target=unseen[1])
        _compare_updates(model, batches, pipe.state_dict())
        layout = {"ranks": job.size // (dp_size * tp_size), "replicas": dp_size, "tensor_parallel": tp_size}
        sizes = [f"{name}={size}" for name, size in layout.items() if size > 1 or name == "ranks"]
        yield pipe, Finding(f"{' '.join(sizes)}, {check.gradients} gradients", check.error)


def _compare_updates(model: nn.Module, batches: list[tuple[Tensor, Tensor]], trained: dict[str, Tensor]) -> None:
    """Raise an error unless plain training on the CPU also leads from `model` to the `trained` weights.

    `verify` compares only gradients, whereas `shard="optimizer"` changes only the update.
    """
    reference = copy.deepcopy(model)
    optimizer = _sgd(reference.parameters())
    for inputs, target in batches:
        optimizer.zero_grad()
        next_character_loss(reference(inputs), target).backward()
        optimizer.step()
    initial = model.state_dict()
    for name, expected in reference.state_dict().items():
        error = float((trained[name] - expected).norm() / (expected - initial[name]).norm())
        if not error <= _UPDATE_TOLERANCE:  # NaN is a fault too.
            raise sw.PipelineError(f"The update of {name} differs from the unsplit model's by {error:.0%}.")


CHECKS: dict[str, Callable[[Job], Finding]] = {
    "pipeline": pipeline,
    "replicas": replicas,
    "shard=optimizer": functools.partial(replicas, shard="optimizer"),
    "shard=gradients": functools.partial(replicas, shard="gradients"),
    "shard=parameters": functools.partial(replicas, shard="parameters"),
    "tensor parallel": tensor_parallel,
    "bf16": bf16,
    "fp16": fp16,
    "offload": offload,
    "cuda graphs": cuda_graphs,
}
