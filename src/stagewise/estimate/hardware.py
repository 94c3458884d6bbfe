"""A device as an estimate sees it."""

import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from stagewise.errors import ConfigError, unknown
from stagewise.estimate.operations import Tally
from stagewise.plan.amounts import read_bytes

# NVIDIA's figures for the SXM boards: GiB; dense 16-bit and float32 operations a second; bytes a second of the
# memory, and in one direction of NVLink, of PCIe, and of the network adapter that each GPU has in a DGX.
_PUBLISHED = {
    "A100-40GB": (40, 312e12, 19.5e12, 1.555e12, 300e9, 32e9, 25e9),
    "A100": (80, 312e12, 19.5e12, 2.039e12, 300e9, 32e9, 25e9),
    "H100": (80, 989e12, 67e12, 3.35e12, 450e9, 64e9, 50e9),
    "H200": (141, 989e12, 67e12, 4.8e12, 450e9, 64e9, 50e9),
}
_USABLE, _ARITHMETIC, _TRANSFER = 0.92, 0.65, 0.8  # the shares of those that a program is assumed to get


@dataclass(frozen=True)
class Hardware:
    """One worker's device. Each figure is what a program gets from it, which is less than the maker's peak."""

    name: str
    _: KW_ONLY
    memory: float | str
    """Bytes, or text such as "80GiB"."""
    flops: float
    """Operations a second in products of 16-bit numbers."""
    bandwidth: float
    """Bytes a second to and from its memory."""
    link: float
    """Bytes a second to another device of its host."""
    network: float | None = None
    """Bytes a second to a device of another host, if that is less."""
    devices_per_host: int = 8
    host_link: float = 0.0
    """Bytes a second to host memory; 0 rules out offloading."""
    float32_flops: float | None = None
    """Operations a second in products of wider numbers, if not `flops`."""
    overhead: float = 3e-6
    """Seconds that each operation takes besides."""

    def __post_init__(self) -> None:
        if mistakes := list(self._mistakes()):
            raise ConfigError("\n".join(mistakes))

    @classmethod
    def named(cls, name: str) -> "Hardware":
        """A built-in one. `dataclasses.replace` gives it other figures."""
        if (key := str(name).upper()) not in _PUBLISHED:
            raise ConfigError(f"{unknown('hardware', name, _PUBLISHED)} Or describe it with sw.Hardware(...).")
        memory, flops, float32_flops, bandwidth, link, host_link, network = _PUBLISHED[key]
        return cls(
            key,
            memory=int(_USABLE * memory * 2**30),
            flops=_ARITHMETIC * flops,
            float32_flops=_ARITHMETIC * float32_flops,
            bandwidth=_TRANSFER * bandwidth,
            link=_TRANSFER * link,
            network=_TRANSFER * network,
            host_link=_TRANSFER * host_link,
        )

    def _mistakes(self) -> Iterator[str]:
        if not isinstance(self.name, str) or not self.name:
            yield f"name={self.name!r} does not name the hardware. Give some text."
        if read_bytes(self.memory) is None:
            yield f'memory={self.memory!r} is not an amount of memory. Give bytes, or text such as "80GiB".'
        if type(self.devices_per_host) is not int or self.devices_per_host < 1:
            yield f"devices_per_host={self.devices_per_host!r} is not a count. Give a whole number from 1 up."
        for name in ("flops", "bandwidth", "link", "network", "float32_flops", "host_link", "overhead"):
            value, optional = getattr(self, name), name in ("host_link", "overhead")
            finite = isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf
            if not (finite and (value or optional)) and not (value is None and name in ("network", "float32_flops")):
                yield f"{name}={value!r} is out of range. Give a finite number {'from' if optional else 'above'} 0."


def hardware_for(hardware: Any, ranks: int) -> list[Hardware]:
    """Read `hardware=`."""
    given = list(hardware) if isinstance(hardware, list | tuple) else [hardware] * ranks
    if len(given) != ranks or not all(isinstance(own, Hardware | str) for own in given):
        raise ConfigError(
            f'hardware={hardware!r} does not describe the ranks. Give a name such as "H100", an sw.Hardware, '
            f"or a list with one of those for each of the {ranks} ranks."
        )
    return [own if isinstance(own, Hardware) else Hardware.named(own) for own in given]


def described(devices: Sequence[Hardware]) -> str:
    return ", ".join(dict.fromkeys(device.name for device in devices))


def link_within(devices: Sequence[Hardware], workers: int, span: int) -> float:
    """The slowest link within any run of `span` workers, when they fill one host after another.

    Slices have neighbouring numbers, and replicas come next, so each kind of traffic stays within such runs.
    """
    hosted = min(device.devices_per_host for device in devices)
    local = workers <= hosted or hosted % span == 0
    return min(device.link if local else min(device.link, device.network or math.inf) for device in devices)


def seconds(tally: Tally, device: Hardware) -> float:
    """An operation waits for its arithmetic or for its bytes, whichever takes longer."""
    rates = {False: device.flops, True: device.float32_flops or device.flops}
    return sum(
        count * (device.overhead + max(flops / rates[wide], size / device.bandwidth))
        for (flops, wide, size), count in tally.items()
    )
