"""Reserve a place on the cluster for each worker, and decide which worker gets which."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from stagewise.errors import ConfigError, unknown
from stagewise.launch.devices import Device, per_worker
from stagewise.launch.ray.cluster import Cluster, library
from stagewise.utils.polling import wait_until

_RELEASE_SECONDS = 10.0  # resources that another pipeline has just released may take this long to become free
_AUTOSCALED = "ray.io/node-group"  # a label that KubeRay and Ray's cluster launcher give their nodes


class Place(NamedTuple):
    """Where Ray has put an actor."""

    node: str
    gpu: str | None
    """The actor's GPU, as CUDA_VISIBLE_DEVICES names it on that node."""


def device_types(device: Device | Sequence[Device], world_size: int) -> list[str]:
    """Check the `device` option, and return "auto", "cpu" or "cuda" for each worker."""
    names = [str(name) for name in per_worker(device, world_size)]
    for name in names:
        if name.startswith("cuda:"):
            raise ConfigError(f'device={name!r} names a GPU, but Ray chooses those. Give "cuda".')
        if name not in ("auto", "cpu", "cuda"):
            raise ConfigError(unknown("device", name, ("auto", "cpu", "cuda")))
    return names


def bundles(types: list[str], cluster: Cluster) -> list[dict[str, float]]:
    """Return the resources that each worker reserves. On a local cluster, any number of workers share the cores."""
    return [{"CPU": 0.001 if cluster.folder else 1} | ({"GPU": 1} if kind == "cuda" else {}) for kind in types]


@contextlib.contextmanager
def reserved(needs: list[dict[str, float]], cluster: Cluster, timeout: float) -> Iterator[Any]:
    """Reserve a placement group with a bundle for each of `needs`, and yield it once it is ready."""
    ray = library()
    total = sum(map(Counter, needs), Counter[str]())
    present = ray.cluster_resources()
    may_grow = any(_AUTOSCALED in node.get("Labels", {}) for node in ray.nodes())
    if not may_grow and any(amount > present.get(name, 0) for name, amount in total.items()):
        raise _too_few_resources(total, len(needs), "")
    group = ray.util.placement_group(needs, strategy="PACK")
    try:
        if not _wait(group, min(_RELEASE_SECONDS, timeout)):
            if not may_grow:
                raise _too_few_resources(total, len(needs), "")
            warnings.warn(f"Waiting up to timeout={timeout:g} s for the Ray cluster to grow.", stacklevel=1)
            if not _wait(group, timeout):
                raise _too_few_resources(total, len(needs), "raise timeout= to wait longer for new nodes, ")
        yield group
    finally:
        if cluster.connected():
            ray.util.remove_placement_group(group)


def in_order(places: list[Place], types: list[str]) -> list[int]:
    """Return each worker's index in `places`. Consecutive workers share a node, and the fullest nodes come first."""
    counts = Counter(place.node for place in places)
    ordered = sorted(range(len(places)), key=lambda i: (-counts[places[i].node], places[i].node, _gpu_order(places[i])))
    unassigned = {gpu: iter([i for i in ordered if (places[i].gpu is not None) == gpu]) for gpu in (False, True)}
    return [next(unassigned[kind == "cuda"]) for kind in types]


def device_at(place: Place, places: list[Place]) -> tuple[torch.device, dict[str, str]]:
    """Return the device of the actor at `place`, and the environment variables that the actor needs for it.

    Ray shows an actor only its own GPU, but NCCL must also see the pipeline's other GPUs on that node.
    """
    if place.gpu is None:
        return torch.device("cpu"), {}
    gpus = [peer.gpu for peer in places if peer.node == place.node and peer.gpu is not None]
    return torch.device("cuda", gpus.index(place.gpu)), {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}


def _gpu_order(place: Place) -> tuple[int, str]:
    """Sort "2" before "10". A GPU's name need not be a number."""
    return len(place.gpu or ""), place.gpu or ""


def _wait(group: Any, seconds: float) -> bool:
    """Return whether the placement group becomes ready in time. Each wait is short, since Ctrl-C is not heard in it."""
    return wait_until(lambda: group.wait(1), seconds)


def _too_few_resources(total: Counter[str], workers: int, remedy: str) -> ConfigError:
    def amounts(resources: Any) -> str:
        return " and ".join(f"{resources.get(name, 0):.4g} {name}s" for name in total)

    ray = library()
    together = ", each GPU with a CPU of its node" if "GPU" in total else ""
    return ConfigError(
        f"The pipeline's {workers} workers need {amounts(total)}{together}, but the Ray cluster has "
        f"{amounts(ray.cluster_resources())}, with {amounts(ray.available_resources())} free. "
        f"Add nodes, end other work, {remedy}or use fewer ranks or replicas."
    )
