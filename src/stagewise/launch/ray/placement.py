"""Reserve a place on the cluster for each worker, and decide which worker gets which."""

import contextlib
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from stagewise.errors import ConfigError, unknown
from stagewise.launch.devices import Device
from stagewise.launch.ray.cluster import Cluster, library

_RELEASING = 10.0  # seconds in which what another pipeline has just released comes back
_AUTOSCALED = "ray.io/node-group"  # a label that KubeRay and Ray's cluster launcher give their nodes


class Place(NamedTuple):
    node: str
    gpu: str | None
    """As CUDA_VISIBLE_DEVICES names it on that node."""


def kinds(device: Device | Sequence[Device], workers: int) -> list[str]:
    """For each worker: "auto", "cpu" or "cuda"."""
    if isinstance(device, list | tuple) and len(device) != workers:
        raise ConfigError(f"device lists {len(device)} devices, but there are {workers} workers. Give one for each.")
    names = [str(name) for name in (device if isinstance(device, list | tuple) else [device] * workers)]
    for name in names:
        if name.startswith("cuda:"):
            raise ConfigError(f'device={name!r} names a GPU, but Ray chooses those. Give "cuda".')
        if name not in ("auto", "cpu", "cuda"):
            raise ConfigError(unknown("device", name, ("auto", "cpu", "cuda")))
    return names


def bundles(wanted: list[str], cluster: Cluster) -> list[dict[str, float]]:
    """On a local cluster, any number of workers share the cores, as local workers do."""
    return [{"CPU": 0.001 if cluster.folder else 1} | ({"GPU": 1} if kind == "cuda" else {}) for kind in wanted]


@contextlib.contextmanager
def reserved(needs: list[dict[str, float]], cluster: Cluster, timeout: float) -> Iterator[Any]:
    """A placement group that is ready."""
    ray = library()
    total, present = sum(map(Counter, needs), Counter[str]()), ray.cluster_resources()
    growing = any(_AUTOSCALED in node.get("Labels", {}) for node in ray.nodes())
    if not growing and any(amount > present.get(name, 0) for name, amount in total.items()):
        raise _too_few(total, len(needs), "")
    group = ray.util.placement_group(needs, strategy="PACK")
    try:
        ready = _wait(group, min(_RELEASING, timeout))
        if growing and not ready:
            warnings.warn(f"Waiting up to timeout={timeout:g} s for the Ray cluster to grow.", stacklevel=1)
        if not (ready or (growing and _wait(group, timeout))):
            raise _too_few(total, len(needs), "raise timeout= to wait longer for new nodes, " * growing)
        yield group
    finally:
        if cluster.connected():
            ray.util.remove_placement_group(group)


def in_order(places: list[Place], wanted: list[str]) -> list[int]:
    """For each worker, the index of its place. Consecutive workers share a node, and the fullest nodes come first."""
    counts = Counter(place.node for place in places)
    ordered = sorted(range(len(places)), key=lambda i: (-counts[places[i].node], places[i].node, _number(places[i])))
    left = {gpu: iter([i for i in ordered if (places[i].gpu is not None) == gpu]) for gpu in (False, True)}
    return [next(left[kind == "cuda"]) for kind in wanted]


def device_at(place: Place, places: list[Place]) -> tuple[torch.device, dict[str, str]]:
    """With the environment that it needs. Ray shows an actor its own GPU alone, but NCCL must see its neighbours'."""
    if place.gpu is None:
        return torch.device("cpu"), {}
    gpus = [other.gpu for other in places if other.node == place.node and other.gpu is not None]
    return torch.device("cuda", gpus.index(place.gpu)), {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}


def _number(place: Place) -> tuple[int, str]:
    return len(place.gpu or ""), place.gpu or ""


def _wait(group: Any, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not group.wait(1):  # during which Ctrl-C is not heard
        if time.monotonic() > deadline:
            return False
    return True


def _too_few(total: Counter[str], workers: int, remedy: str) -> ConfigError:
    def amounts(resources: Any) -> str:
        return " and ".join(f"{resources.get(name, 0):.4g} {name}s" for name in total)

    ray = library()
    together = ", each GPU with a CPU of its node" if "GPU" in total else ""
    return ConfigError(
        f"The pipeline's {workers} workers need {amounts(total)}{together}, but the Ray cluster has "
        f"{amounts(ray.cluster_resources())}, with {amounts(ray.available_resources())} free. "
        f"Add nodes, end other work, {remedy}or use fewer ranks or replicas."
    )
