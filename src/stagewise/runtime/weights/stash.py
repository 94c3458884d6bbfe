"""Weight stashing and weight prediction, for asynchronous schedules.

Such a schedule updates the weights while microbatches are under way. PipeDream therefore runs an action on a stashed,
older version of the weights, and SpecTrain and XPipe run it on a prediction of a later one.
"""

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
from stagewise.runtime.optim.optimizer import Optimization
from stagewise.runtime.weights.provider import WeightProvider

_PREDICTING = {
    "spectrain": ("momentum", "from SGD's momentum", "SGD(parameters, lr=0.1, momentum=0.9)"),
    "xpipe": ("betas", "from Adam's moments", "AdamW(parameters)"),
}
"""The schedules that predict weights: the optimizer's setting that each needs, and two phrases for the error."""


def check_optimizers(schedule: str, optimizers: list[torch.optim.Optimizer]) -> None:
    """Refuse optimizers other than a single one with the state from which the schedule predicts weights, if it does."""
    if schedule not in _PREDICTING:
        return
    if len(optimizers) > 1:
        raise ConfigError(
            f"{schedule} predicts the weights from one optimizer's state, but optimizer= returned {len(optimizers)}. "
            "Return one, or use another schedule."
        )
    if not all(group.get(_PREDICTING[schedule][0]) for group in optimizers[0].param_groups):
        raise _cannot_predict(schedule, optimizers[0])


class WeightStash(WeightProvider):
    """The versions of one pipeline rank's trained weights: the live one, stashed ones, and predictions.

    The version in use is put into the parameters' `.data`, so the model and autograd need not know of the others.
    """

    moves_weights = True

    def __init__(self, stream: Stream, pp_rank: int, parameters: dict[str, Tensor], optimization: Optimization) -> None:
        super().__init__()
        self._stream, self._pp_rank = stream, pp_rank
        self._optimizer, self._masters = optimization.optimizers[0], optimization.masters
        self._trained = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        self._copies: dict[Weights, dict[str, Tensor]] = {}
        """The stashed versions by their numbers, and the predictions by "F" or "B"."""
        self._live: dict[str, Tensor] = {}
        """The live weights, while a copy is in use."""
        self._in_use: Weights = None

    def use(self, weights: Weights) -> None:
        """Put a version into the parameters. The schedule's checker has proved that one without a copy is live."""
        version = weights if weights in self._copies else None
        if version != self._in_use:
            live = self._live or {name: parameter.data for name, parameter in self._trained.items()}
            for name, data in self._copies.get(version, live).items():
                self._trained[name].data = data
            self._live = {} if version is None else live
            self._in_use = version

    @contextlib.contextmanager
    def forbid_writes(self) -> Iterator[None]:
        """Raise after the block if it has written to a copy of the weights, since that write would be lost."""

        def fingerprint(name: str, copy: Tensor) -> tuple[int, int]:
            parameter = self._trained[name]
            # A prediction may be the live data itself, which a layer may change in place.
            return storage_of(parameter), 0 if copy.is_set_to(self._live[name]) else private.version(parameter)

        copies = self._copies.get(self._in_use, {})
        before = {name: fingerprint(name, copy) for name, copy in copies.items()}
        yield
        if changed := [name for name, copy in copies.items() if fingerprint(name, copy) != before[name]]:
            raise ConfigError(
                f"The model changes {listing(changed, 3)} during forward, which {self._stream.name} runs on a copy "
                "of the weights. Do that between steps, with on_ranks, or use another schedule."
            )

    def stash(self, version: int) -> None:
        """Copy the live weights, and keep the copy under a version number."""
        self.use(None)
        self._copies[version] = {name: parameter.data.clone() for name, parameter in self._trained.items()}

    def predict(self, direction: str) -> None:
        """Predict the weights for the next forwards ("F") or backwards ("B"), and keep them under that letter."""
        self.use(None)
        updates = self._stream.distance(self._pp_rank, direction)
        groups = {id(parameter): group for group in self._optimizer.param_groups for parameter in group["params"]}
        self._copies[direction] = {
            name: self._extrapolate(parameter, groups.get(id(parameter), {}), updates)
            for name, parameter in self._trained.items()
        }

    def discard(self, weights: Weights) -> None:
        """Free a stashed version or a prediction."""
        self.use(None)
        del self._copies[weights]

    def saving(self, offload: Offload | None) -> contextlib.AbstractContextManager[Any]:
        # On the last rank each backward follows its forward at once, and on the same weights unless they are predicted.
        if self._pp_rank == self._stream.ranks - 1 and self._stream.name not in _PREDICTING:
            return super().saving(offload)
        storages = {name: storage_of(parameter) for name, parameter in self._trained.items()}
        users = Counter(storages.values())  # a storage that several parameters share does not identify one of them
        self._moving = {storage: name for name, storage in storages.items() if storage and users[storage] == 1}
        self._moving |= {id(parameter): name for name, parameter in self._trained.items()}
        return self._saving_by_name(offload)

    def _data(self, name: str) -> Tensor:
        return self._trained[name].data

    def _extrapolate(self, parameter: Tensor, group: dict[str, Any], updates: int) -> Tensor:
        """Return the value that the parameter would have after that many updates in the optimizer's direction."""
        state = self._optimizer.state.get(parameter)
        if not state or not updates:
            # A copy is needed only if an update comes before the release. Without one, a layer can initialise itself.
            return parameter.data.clone() if self._stream.reuse > 1 else parameter.data
        step, start = -updates * float(group["lr"]), self._masters.value_of(parameter)
        if self._stream.name == "spectrain" and "momentum_buffer" in state:
            return start.add(state["momentum_buffer"], alpha=step).to(parameter.dtype)
        if self._stream.name == "xpipe" and {"exp_avg", "exp_avg_sq"} <= state.keys():
            beta1, beta2 = (float(beta) for beta in group["betas"])
            denominator = state["exp_avg_sq"].div(1 - beta2).add_(group["eps"]).sqrt_()
            return start.addcdiv(state["exp_avg"], denominator, value=step / (1 - beta1)).to(parameter.dtype)
        raise _cannot_predict(self._stream.name, self._optimizer)


def _cannot_predict(schedule: str, optimizer: object) -> ConfigError:
    _, source, example = _PREDICTING[schedule]
    return ConfigError(
        f"{schedule} predicts the weights {source}, which this {type(optimizer).__name__} does not keep. "
        f"Use optimizer=lambda parameters: torch.optim.{example}."
    )
