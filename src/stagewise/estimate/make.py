"""Plans without ranks."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.batch.readings import likeliest
from stagewise.batch.rows import Rows
from stagewise.errors import ConfigError
from stagewise.estimate.hardware import Hardware, described, hardware_for, link_within
from stagewise.estimate.survey import Estimation, with_lazy_built
from stagewise.estimate.update import update_on
from stagewise.model import randomness, slicing
from stagewise.model.choose import check_tensors, front_for
from stagewise.model.state.tensors import Tensors
from stagewise.options import Options
from stagewise.plan.amounts import read_bytes
from stagewise.plan.costs.machine import Machine
from stagewise.plan.plan import Plan
from stagewise.plan.planner.choose import best_plan
from stagewise.plan.schedule import Schedule
from stagewise.runtime.autoplan import startup
from stagewise.runtime.autoplan.planning import variants_of
from stagewise.runtime.steps.example import batch_of, check_arguments

_NO_LOSS = "The example gives no loss, so the loss's time and memory are left out. Add labels, or a target and loss_fn."


def make_plan(
    model: nn.Module | Sequence[Any] | torch.export.ExportedProgram,
    example: Any,
    *,
    ranks: int,
    hardware: Hardware | str | Sequence[Hardware | str],
    microbatches: int | str | None = None,
    schedule: str | Schedule = "auto",
    split: str | Sequence[int] | Sequence[str] = "auto",
    loss_fn: Callable[[Any, Any], Tensor] | None = None,
    optimizer: Callable[[Any], torch.optim.Optimizer] | None = None,
    recompute: str = "auto",
    memory_limit: float | str | Sequence[float | str] | None = None,
    replicas: int = 1,
    shard: str | None = None,
    tensor_parallel: int = 1,
    tensor_plan: Mapping[str, Any] | None = None,
    precision: str | None = None,
) -> Plan:
    """The plan for training `model` on batches like `example`, on hardware that need not be here.

    The model may be on the meta device, and is left as it was. No process starts, and neither weights nor
    activations take memory. The options are `Pipeline`'s; docs/estimates.md describes the method.
    """
    front = front_for(model, split)
    check_tensors(Tensors(front.root), from_file=True)
    if isinstance(schedule, Schedule) and microbatches in (None, "auto"):
        microbatches = schedule.microbatches
    elif microbatches is None:
        microbatches = 4 * ranks if isinstance(ranks, int) and ranks > 0 else 1
    options = _options(
        ranks=ranks,
        microbatches=microbatches,
        schedule=schedule,
        split=split,
        loss_fn=loss_fn,
        optimizer=optimizer,
        recompute=recompute,
        memory_limit=memory_limit,
        replicas=replicas,
        shard=shard,
        tensor_parallel=tensor_parallel,
        tensor_plan=tensor_plan,
        precision=precision,
    )
    devices = hardware_for(hardware, ranks)
    startup.check(front, options)
    front, options = with_lazy_built(front, options)
    options = dataclasses.replace(options, sliced=frozenset(slicing.cuts(front.root, tensor_plan, tensor_parallel)))
    batch = batch_of(example, front, takes_target=loss_fn is not None)
    check_arguments(front, batch, options.loss_fn is not None)
    reading = likeliest(batch, front.root)
    if reading.doubt:  # an estimate computes no values, so it cannot confirm a guess
        raise ConfigError(reading.doubt)
    rows = Rows(batch, reading, front.root)
    parts = rows.cut_for(0, replicas, options.request().microbatches)  # the first replica has the most
    estimation = Estimation(front, options, devices)
    facts, variants = variants_of(estimation.look, rows, parts, options)
    trained = [parameter for parameter in Tensors(front.root).parameters.values() if parameter.requires_grad]
    plan = best_plan(variants, options.request(), _machine(devices, estimation.speeds, options, trained))
    return plan if facts.has_loss else dataclasses.replace(plan, remarks=(_NO_LOSS,))


def _options(**given: Any) -> Options:
    """The others have no bearing on an estimate, and need only be valid."""
    rest = {"keep_eval": (), "batch_norm": "microbatch", "copy": True, "launch": "inline", "data": "batch"}
    required = [own for own in dataclasses.fields(Options) if own.default is dataclasses.MISSING]
    values: dict[str, Any] = {own.name: False if own.type is bool else None for own in required}
    values.update(rest, seed=0, timeout=1, **given)
    return Options(**values)


def _machine(devices: list[Hardware], speeds: tuple[float, ...], options: Options, trained: list[Tensor]) -> Machine:
    cpu = torch.device("cpu")
    with torch.inference_mode(False), cpu, randomness.preserved([cpu]):
        update = update_on(devices[0], options.optimizer, trained)
    workers, slices = options.workers, options.tensor_parallel
    return Machine(
        speeds,
        options.limits() or tuple(read_bytes(device.memory) or 0 for device in devices),
        link=link_within(devices, workers, span=workers),
        host_link=min(device.host_link for device in devices),
        update=update,
        assumed=described(devices),
        replica_link=link_within(devices, workers, span=options.replicas * slices) if options.replicas > 1 else 0.0,
        slice_link=link_within(devices, workers, span=slices) if slices > 1 else 0.0,
    )
