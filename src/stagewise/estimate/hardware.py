"""Describe a device by the few figures that an estimate needs, and turn counted operations into seconds on it."""

import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from stagewise.errors import ConfigError, unknown
from stagewise.estimate.operations import Tally
from stagewise.plan.amounts import read_bytes

# These are NVIDIA's figures, for the SXM boards where there are any. The columns are: GiB of memory; dense 16-bit and
# float32 operations a second; and bytes a second of the memory, and in one direction to another GPU, of PCIe, and of a
# GPU's network adapter. Consumer cards reach each other through the host, at half of PCIe's speed, and get 10 Gbit/s.
_PUBLISHED = {
    "A100-40GB": (40, 312e12, 19.5e12, 1.555e12, 300e9, 32e9, 25e9),
    "A100": (80, 312e12, 19.5e12, 2.039e12, 300e9, 32e9, 25e9),
    "H100": (80, 989e12, 67e12, 3.35e12, 450e9, 64e9, 50e9),
    "H200": (141, 989e12, 67e12, 4.8e12, 450e9, 64e9, 50e9),
    "RTX3090": (24, 71e12, 35.6e12, 0.936e12, 16e9, 32e9, 1.25e9),
    "RTX4090": (24, 165e12, 82.6e12, 1.008e12, 16e9, 32e9, 1.25e9),
    "RTX5090": (32, 210e12, 104.8e12, 1.792e12, 32e9, 64e9, 1.25e9),
}
_USABLE, _ARITHMETIC, _TRANSFER = 0.92, 0.65, 0.8  # the shares of those figures that a program is assumed to get


@dataclass(frozen=True)
class Hardware:
    """A description of one worker's device, for `sw.make_plan`.

    Each figure is what a program really gets from the device, which is less than the maker's peak. `Hardware.named`
    has the built-in devices, and `dataclasses.replace` gives one of them other figures.

    Example:
        mine = sw.Hardware("mine", memory="24GiB", flops=1e14, bandwidth=8e11, link=2e10)
        plan = sw.make_plan(model, example, ranks=4, hardware=mine)

    Args:
        name: The name under which the plan shows the device.
        memory: Bytes, or text such as `"80GiB"`. This is the plan's default `memory_limit`.
        flops: Floating-point operations a second in matrix products of 16-bit numbers.
        bandwidth: Bytes a second to and from the device's memory.
        link: Bytes a second to another device of the same host.
        network: Bytes a second to a device of another host, if that is less than `link`.
        devices_per_host: The number of devices in a host.
        host_link: Bytes a second to the host's memory. The default of 0 rules out offloading.
        host_memory: The memory of one host that its workers may offload to. By default it is not checked.
        host_bandwidth: Bytes a second between a host's CPUs and its memory, which bound an offloaded optimizer.
        float32_flops: Operations a second in matrix products of wider numbers, if that is not `flops`.
        overhead: The seconds that each operation takes besides its arithmetic or its memory traffic.

    Raises:
        ConfigError: The name is empty, or a figure is out of range. The message lists all mistakes.
    """

    name: str
    _: KW_ONLY
    memory: float | str
    flops: float
    bandwidth: float
    link: float
    network: float | None = None
    devices_per_host: int = 8
    host_link: float = 0.0
    host_memory: float | str | None = None
    host_bandwidth: float = 50e9
    float32_flops: float | None = None
    overhead: float = 3e-6

    def __post_init__(self) -> None:
        if mistakes := list(self._mistakes()):
            raise ConfigError("\n".join(mistakes))

    @classmethod
    def named(cls, name: str) -> "Hardware":
        """Describe a built-in device, by the share of its maker's figures that a program is assumed to get.

        Args:
            name: `"A100-40GB"`, `"A100"`, `"H100"`, `"H200"`, `"RTX3090"`, `"RTX4090"` or `"RTX5090"`. Case and spaces
                do not matter.

        Returns:
            The device, with 92% of the published memory, 65% of the arithmetic and 80% of each bandwidth.

        Raises:
            ConfigError: There is no built-in device of that name.
        """
        if (key := str(name).upper().replace(" ", "")) not in _PUBLISHED:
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
        if self.host_memory is not None and read_bytes(self.host_memory) is None:
            yield f'host_memory={self.host_memory!r} is not an amount of memory. Give bytes, or text such as "128GiB".'
        if type(self.devices_per_host) is not int or self.devices_per_host < 1:
            yield f"devices_per_host={self.devices_per_host!r} is not a count. Give a whole number from 1 up."
        for name in (
            "flops",
            "bandwidth",
            "link",
            "network",
            "float32_flops",
            "host_link",
            "host_bandwidth",
            "overhead",
        ):
            value, may_be_zero = getattr(self, name), name in ("host_link", "overhead")
            if value is None and name in ("network", "float32_flops"):
                continue
            in_range = isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf
            if not in_range or (value == 0 and not may_be_zero):
                yield f"{name}={value!r} is out of range. Give a finite number {'from' if may_be_zero else 'above'} 0."


def hardware_for(hardware: Any, ranks: int) -> list[Hardware]:
    """Check the argument `hardware=`, and return the device of each pipeline rank."""
    devices = list(hardware) if isinstance(hardware, list | tuple) else [hardware] * ranks
    if len(devices) != ranks or not all(isinstance(device, Hardware | str) for device in devices):
        raise ConfigError(
            f'hardware={hardware!r} does not describe the ranks. Give a name such as "H100", an sw.Hardware, '
            f"or a list with one of those for each of the {ranks} ranks."
        )
    return [device if isinstance(device, Hardware) else Hardware.named(device) for device in devices]


def link_within(devices: Sequence[Hardware], workers: int, span: int) -> float:
    """Return the slowest link within any group of `span` consecutive workers, when they fill one host after another.

    Tensor-parallel ranks have neighbouring global ranks, and replicas come next, so each kind of traffic stays within
    such groups.
    """
    per_host = min(device.devices_per_host for device in devices)
    within_hosts = workers <= per_host or per_host % span == 0
    return min(device.link if within_hosts else min(device.link, device.network or math.inf) for device in devices)


def ring_within(devices: Sequence[Hardware], workers: int, span: int, stride: int) -> float:
    """Return the speed of a collective among every `stride`th worker of each group of `span` consecutive workers.

    Between hosts, NCCL runs a ring through the network adapter of each of a host's members.
    """
    per_host = min(device.devices_per_host for device in devices)
    adapters = max(1, math.gcd(per_host, span) // stride)
    return min(adapters * link_within(devices, workers, span), *(device.link for device in devices))


def seconds(tally: Tally, device: Hardware) -> float:
    """Return the time of these operations. Each waits for its arithmetic or for its bytes, whichever takes longer."""
    rates = {False: device.flops, True: device.float32_flops or device.flops}
    return sum(
        count * (device.overhead + max(flops / rates[wide], size / device.bandwidth))
        for (flops, wide, size), count in tally.items()
    )
