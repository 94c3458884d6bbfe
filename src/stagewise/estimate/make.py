"""`sw.make_plan`, which plans without starting any worker."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.batch.readings import likeliest
from stagewise.batch.rows import Rows
from stagewise.errors import ConfigError
from stagewise.estimate.hardware import Hardware, hardware_for, link_within, ring_within
from stagewise.estimate.survey import HollowSurvey, with_lazy_built
from stagewise.estimate.update import needs_whole_parameters, update_on
from stagewise.model import randomness
from stagewise.model.choose import check_tensors, front_for
from stagewise.model.state.tensors import Tensors
from stagewise.options import OptimizerFactory, Options
from stagewise.plan.amounts import read_bytes
from stagewise.plan.costs.machine import GPU_JITTER, Machine
from stagewise.plan.plan import Plan
from stagewise.plan.planner.choose import best_plan
from stagewise.plan.schedule import Schedule
from stagewise.runtime.autoplan import startup
from stagewise.runtime.autoplan.planning import survey_for_each_count
from stagewise.runtime.steps.example import batch_of, check_arguments
from stagewise.runtime.surveying.calibration import with_average

_NO_LOSS = "The example gives no loss, so the loss's time and memory are left out. Add labels, or a target and loss_fn."

_UNUSED_OPTIONS = {
    field.name: False if field.type is bool else None
    for field in dataclasses.fields(Options)
    if field.default is dataclasses.MISSING
} | {
    "keep_eval": (),
    "batch_norm": "microbatch",
    "copy": True,
    "launch": "inline",
    "data": "batch",
    "seed": 0,
    "timeout": 1,
}
"""The options that `make_plan` does not take have no bearing on an estimate. They are off, or else merely valid."""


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
    optimizer: OptimizerFactory | None = None,
    ema: float | None = None,
    recompute: str = "auto",
    offload: str = "auto",
    memory_limit: float | str | Sequence[float | str] | None = None,
    replicas: int = 1,
    shard: str | None = None,
    tensor_parallel: int = 1,
    tensor_plan: Mapping[str, Any] | None = None,
    expert_parallel: int = 1,
    precision: str | None = None,
) -> Plan:
    """Plan the training of a model on hardware that need not be here, to see whether it fits and how fast it runs.

    The costs are estimated from counted operations. No process starts, and neither weights nor activations take memory.
    docs/estimates.md describes the method and its limits.

    Example:
        with torch.device("meta"):
            layers = [torch.nn.Linear(4096, 4096) for _ in range(16)]
            x, y = torch.empty(512, 4096), torch.empty(512, 4096)
        print(sw.make_plan(layers, (x, y), ranks=4, hardware="H100", loss_fn=torch.nn.MSELoss()))

    Args:
        model: Any model that `sw.Pipeline` takes. It may be on the meta device or made of `sw.Lazy` layers, and is left
            as it was.
        example: One step's whole batch, which the replicas share: `x`, `(x, target)`, or a dict of keywords. Without a
            target or labels, the loss is left out of the estimate.
        ranks: The depth of the pipeline.
        hardware: A built-in name such as `"H100"`, an `sw.Hardware`, or a list with one of those for each rank.
        microbatches: How many parts each replica's batch is cut into, by default `4 * ranks`. `"auto"` lets the planner
            choose.
        schedule: A name such as `"1f1b"`, or an `sw.Schedule`. `"auto"` lets the planner choose.
        split: Where the stages begin. `"auto"` splits by estimated cost. `sw.Pipeline` lists the other choices.
        loss_fn: `(output, target) -> loss`. Without it, the model's own loss counts.
        optimizer: `(parameters) -> Optimizer`, or a list of them. Without it, their time and state are left out.
        ema: The decay of a moving average of the weights, whose memory then counts as optimizer state.
        recompute: Activation recomputation. `"auto"` uses it only to fit in memory. The other choices are `"never"`,
            `"always"`, `"except_last"` and `"offload"`.
        offload: What waits in host memory: `"optimizer"`, `"frozen"` weights, `"all"` or `"never"`. `"auto"` uses them
            only to fit in memory.
        memory_limit: The memory that the plan may use on each rank: bytes, text such as `"20GiB"`, or a list with one
            of those for each rank. The default is the hardware's memory.
        replicas: The degree of data parallelism.
        shard: The ZeRO stage among the replicas: `"optimizer"`, `"gradients"` or `"parameters"`.
        tensor_parallel: The degree of tensor parallelism.
        tensor_plan: How tensor parallelism divides the layers, as in `{"*.up": "colwise", "*.down": "rowwise"}`.
        expert_parallel: The number of replicas that divide one set of a mixture's experts.
        precision: `"bf16"` or `"fp16"` for mixed precision, with float32 masters for trained 16-bit weights.

    Returns:
        The best plan. Print it, read its `predicted` time and memory, or give it to `sw.Pipeline(model, plan=plan)`.

    Raises:
        ConfigError: An argument is wrong, no plan fits in memory, the model fails on the example, or the model reads
            values that an estimate does not have, as `if hidden.sum() > 0` does.
    """
    front = front_for(model, split)
    check_tensors(Tensors(front.root), from_file=True)
    if isinstance(schedule, Schedule) and microbatches in (None, "auto"):
        microbatches = schedule.microbatches
    elif microbatches is None:
        microbatches = 4 * ranks if isinstance(ranks, int) and ranks > 0 else 1
    # The signature alone lists the options. Each field takes the variable of its name.
    options = Options.from_variables(_UNUSED_OPTIONS | locals())
    devices = hardware_for(hardware, ranks)
    startup.check(front, options)
    front, options = with_lazy_built(front, options)
    options = startup.options_for_built(front, options)

    batch = batch_of(example, front, takes_target=loss_fn is not None)
    check_arguments(front, batch, loss_fn is not None)
    reading = likeliest(batch, front.root)
    if reading.doubt:  # an estimate computes no values, so it cannot confirm a guess at the cut
        raise ConfigError(reading.doubt)
    rows = Rows(batch, reading, front.root)
    parts = rows.cut_for(0, replicas, options.request().microbatches)  # the first replica has the most rows

    survey = HollowSurvey(front, options, devices)
    result, units_by_count = survey_for_each_count(survey.run, rows, parts, options)
    trained = [parameter for parameter in Tensors(front.root).parameters.values() if parameter.requires_grad]
    plan = best_plan(units_by_count, options.request(), _machine(devices, survey.speeds, options, trained))
    return plan if result.has_loss else dataclasses.replace(plan, remarks=(_NO_LOSS,))


def _machine(devices: list[Hardware], speeds: tuple[float, ...], options: Options, trained: list[Tensor]) -> Machine:
    """Describe the devices and their links to the planner, as `calibration.machine` does for real ones."""
    cpu = torch.device("cpu")
    with torch.inference_mode(False), cpu, randomness.preserved([cpu]):
        update = with_average(update_on(devices[0], options.optimizer, trained, options.precision), options, trained)
        whole_owners = options.grid().shard is not None and needs_whole_parameters(options.optimizer, trained)
    workers, dp_size, tp_size = options.workers, options.replicas, options.tensor_parallel
    per_host = [min(workers, device.devices_per_host) for device in devices]
    host_limits = [(read_bytes(d.host_memory) or 0) // count for d, count in zip(devices, per_host, strict=True)]
    host_update = None
    if any(update) and devices[0].host_link:  # the step moves the same bytes there, at the speed of the host's memory
        slowdown = devices[0].bandwidth * per_host[0] / devices[0].host_bandwidth
        host_update = update._replace(byte_seconds=update.byte_seconds * slowdown, together=False)
    return Machine(
        speeds,
        options.limits() or tuple(read_bytes(device.memory) or 0 for device in devices),
        link=link_within(devices, workers, span=workers),
        host_link=min(device.host_link for device in devices),
        update=update,
        assumed=", ".join(dict.fromkeys(device.name for device in devices)),
        replica_link=ring_within(devices, workers, dp_size * tp_size, tp_size) if dp_size > 1 else 0.0,
        slice_link=ring_within(devices, workers, tp_size, 1) if tp_size > 1 else 0.0,
        expert_link=link_within(devices, workers, options.expert_parallel) if options.experts else 0.0,
        whole_owners=whole_owners,
        jitter=GPU_JITTER,
        host_update=host_update,
        host_limits=tuple(host_limits) if all(host_limits) else (),
    )
