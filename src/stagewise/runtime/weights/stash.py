"""A rank's weights under an asynchronous schedule: the live ones, stashed versions, and predictions."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.errors import ConfigError, listing
from stagewise.plan.actions import Weights
from stagewise.plan.programs.streams import Stream
from stagewise.runtime.autograd.boundary import storage_of
from stagewise.runtime.autograd.offload import Offload
from stagewise.runtime.weights.provider import WeightProvider

_NEEDS = {
    "spectrain": ("momentum", "from SGD's momentum", "SGD(parameters, lr=0.1, momentum=0.9)"),
    "xpipe": ("betas", "from Adam's moments", "AdamW(parameters)"),
}


def check_optimizer(name: str, optimizer: torch.optim.Optimizer) -> None:
    if name in _NEEDS and not all(group.get(_NEEDS[name][0]) for group in optimizer.param_groups):
        raise _stateless(name, optimizer)


class WeightStash(WeightProvider):
    """Whichever are in use stand in the parameters' `.data`, so the model and autograd need not know."""

    moves_weights = True

    def __init__(self, stream: Stream, rank: int, parameters: dict[str, Tensor], optimizer: Any) -> None:
        super().__init__()
        self._stream, self._rank, self._optimizer = stream, rank, optimizer
        self._trained = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        self._copies: dict[Weights, dict[str, Tensor]] = {}
        self._live: dict[str, Tensor] = {}
        """While others are in use."""
        self._in_use: Weights = None
        self._steady = rank == stream.ranks - 1 and stream.name not in _NEEDS
        """Whether each backward follows its forward at once, on the same weights."""

    def use(self, weights: Weights) -> None:
        """A version that is not stashed is the live one, as the checker has proved."""
        if (weights := weights if weights in self._copies else None) != self._in_use:
            live = self._live or {name: parameter.data for name, parameter in self._trained.items()}
            for name, data in (live if weights is None else self._copies[weights]).items():
                self._trained[name].data = data
            self._live, self._in_use = {} if weights is None else live, weights

    @contextlib.contextmanager
    def unwritten(self) -> Iterator[None]:
        """Around a forward. What it wrote to a copy would be lost."""

        def marks(name: str, data: Tensor) -> tuple[int, int]:
            parameter = self._trained[name]
            return storage_of(parameter), 0 if data.is_set_to(self._live[name]) else private.version(parameter)

        copies = self._copies.get(self._in_use, {})
        before = {name: marks(name, data) for name, data in copies.items()}
        yield
        if changed := [name for name, data in copies.items() if marks(name, data) != before[name]]:
            raise ConfigError(
                f"The model changes {listing(changed, 3)} during forward, which {self._stream.name} runs on a copy "
                "of the weights. Do that between steps, with on_ranks, or use another schedule."
            )

    def stash(self, version: int) -> None:
        self.use(None)
        self._copies[version] = {name: parameter.data.clone() for name, parameter in self._trained.items()}

    def predict(self, direction: str) -> None:
        self.use(None)
        distance = self._stream.distance(self._rank, direction)
        groups = {id(parameter): group for group in self._optimizer.param_groups for parameter in group["params"]}
        self._copies[direction] = {
            name: self._ahead(parameter, groups.get(id(parameter), {}), distance)
            for name, parameter in self._trained.items()
        }

    def release(self, weights: Weights) -> None:
        self.use(None)
        del self._copies[weights]

    def saving(self, offload: Offload | None) -> contextlib.AbstractContextManager[Any]:
        if self._steady:
            return super().saving(offload)
        storages = {name: storage_of(parameter) for name, parameter in self._trained.items()}
        sharers = Counter(storages.values())
        self._changing = {storage: name for name, storage in storages.items() if storage and sharers[storage] == 1}
        self._changing |= {id(parameter): name for name, parameter in self._trained.items()}
        return self._saving_views(offload)

    def _data(self, name: str) -> Tensor:
        return self._trained[name].data

    def _ahead(self, parameter: Tensor, group: dict[str, Any], distance: int) -> Tensor:
        if not (state := self._optimizer.state.get(parameter)) or not distance:
            # Unless an update comes before its release, it needs no copy, and a layer can initialise itself.
            return parameter.data.clone() if self._stream.reuse > 1 else parameter.data
        step = -distance * float(group["lr"])
        if self._stream.name == "spectrain" and "momentum_buffer" in state:
            return parameter.data.add(state["momentum_buffer"], alpha=step)
        if self._stream.name == "xpipe" and {"exp_avg", "exp_avg_sq"} <= state.keys():
            first, second = (float(beta) for beta in group["betas"])
            spread = state["exp_avg_sq"].div(1 - second).add_(group["eps"]).sqrt_()
            return parameter.data.addcdiv(state["exp_avg"], spread, value=step / (1 - first))
        raise _stateless(self._stream.name, self._optimizer)


def _stateless(name: str, optimizer: object) -> ConfigError:
    _, source, sample = _NEEDS[name]
    return ConfigError(
        f"{name} predicts the weights {source}, which this {type(optimizer).__name__} does not keep. "
        f"Use optimizer=lambda parameters: torch.optim.{sample}."
    )
