"""Choose the number of ranks and the launch from the user's options."""

from collections.abc import Sequence
from typing import Any

from stagewise.errors import ConfigError
from stagewise.launch import devices
from stagewise.launch.base import Launch
from stagewise.launch.inline import Inline
from stagewise.launch.local import Local
from stagewise.launch.ray import launch as ray_launch
from stagewise.launch.torchrun import Torchrun, job
from stagewise.model.front import FrontEnd
from stagewise.model.state.tensors import Tensors
from stagewise.options import Options


def default_ranks(
    launch: str,
    device: devices.Device | Sequence[devices.Device],
    processes: Sequence[int] | None,
    required_ranks: int | None,
    replicas: int,
    tensor_parallel: int,
) -> int:
    """Return the number of pipeline ranks for a user who has not given one.

    Under torchrun, the workers fill the job. Otherwise `required_ranks` counts, which a plan, a schedule or the model
    may call for. Failing that, the workers fill the devices, or there are 2 ranks on the CPU.
    """
    are_counts = all(type(size) is int and size > 0 for size in (replicas, tensor_parallel))  # `Options` checks later
    workers_per_rank = replicas * tensor_parallel if are_counts else 1
    if launch == "torchrun" and (this_job := job()):
        return max(1, (this_job[1] if processes is None else len(processes)) // workers_per_rank)
    if required_ranks:
        return required_ranks
    device_count = ray_launch.device_count(device) if launch == "ray" else devices.device_count(device)
    return max(1, device_count // workers_per_rank) if device_count else 2


def start(front: FrontEnd, options: Options, device: devices.Device | Sequence[devices.Device]) -> Launch:
    """Start the workers with the launch that `options` names. They have no weights yet."""
    _check_quantized(front, options)
    # Ray chooses the devices itself, and this process may have no GPU while the cluster has some.
    if options.launch == "ray":
        return ray_launch.Ray(front, options, device)
    launch_class: Any = {"inline": Inline, "local": Local, "torchrun": Torchrun}[options.launch]
    return launch_class(front, options, devices.devices_for(device, options.workers, in_job=launch_class is Torchrun))


def _check_quantized(front: FrontEnd, options: Options) -> None:
    """Refuse the options that cannot work with a quantised weight."""
    obstacles = {
        "copy=False, since the workers keep it in another form. Use copy_to afterwards": not options.copy,
        "tensor_parallel, since its scales cannot be sliced. Use more ranks": options.tensor_parallel > 1,
        'shard="parameters", since its layer would keep the gathered copy until backward. Use more ranks, or '
        'shard="gradients"': options.shard == "parameters" and options.replicas > 1,
        "compile=True, since the compiler cannot follow how it is unpacked. Leave that out": options.compile,
    }
    for name, form in Tensors(front.root).forms().items():
        for obstacle, applies in obstacles.items():
            if applies:
                raise ConfigError(f"The quantised weight {name} ({form.name}) cannot be used with {obstacle}.")
