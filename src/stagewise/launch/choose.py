"""From the user's options to a launch."""

from collections.abc import Sequence
from typing import Any

from stagewise.launch import devices
from stagewise.launch.base import Launch
from stagewise.launch.devices import Device
from stagewise.launch.inline import Inline
from stagewise.launch.local import Local
from stagewise.launch.torchrun import Torchrun, job
from stagewise.model.front import Front
from stagewise.options import Options


def ranks(
    name: str, device: Device | Sequence[Device], processes: Sequence[int] | None, wanted: int | None, *sides: Any
) -> int:
    """As many as fill the job or the devices. `wanted` is what the plan or model calls for; `sides` multiply a rank."""
    each = sides[0] * sides[1] if all(type(side) is int and side > 0 for side in sides) else 1
    if name == "torchrun" and (found := job()):
        return max(1, (found[1] if processes is None else len(processes)) // each)
    count = 0 if wanted else _ray().count(device) if name == "ray" else devices.count(device)
    return wanted or (max(1, count // each) if count else 2)


def launch(front: Front, options: Options, device: Device | Sequence[Device]) -> Launch:
    if options.launch == "ray":  # the driver may have no GPU while the cluster does
        return _ray().Ray(front, options, device)
    kind: Any = {"inline": Inline, "local": Local, "torchrun": Torchrun}[options.launch]
    return kind(front, options, devices.devices_for(device, options.workers, own_process=kind is Torchrun))


def _ray() -> Any:
    from stagewise.launch.ray import launch as ray

    return ray
