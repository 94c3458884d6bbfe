"""Float32 master weights, in which the small updates of 16-bit weights are not rounded away.

The optimizers keep the model's own parameters, and so all their state keeps its keys. While an optimizer works, each
parameter's `.data` is its master, and afterwards the master is rounded into the 16-bit data.

Much else writes to the 16-bit data: loads, `on_ranks`, a forward that clamps a weight, and with `copy=False` the
caller. None of them has to say so, because an element of a master counts only while it rounds to the weight's element.
"""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stagewise.model.state.gradients import is_narrow
from stagewise.plan.costs.machine import MASTER_CHUNK
from stagewise.values.nested import map_tensors


def stepped_dtype(weight: Tensor, precision: str | None) -> torch.dtype:
    """Return the dtype that a trained weight has for the optimizer."""
    return torch.float32 if precision and is_narrow(weight) else weight.dtype


def take_writes(master: Tensor, weight: Tensor) -> None:
    """Give a master the weight's value wherever it does not round to that. This never waits for the device."""
    pairs: Iterable[tuple[Tensor, Tensor]] = [(master, weight)]
    if (count := math.ceil(weight.numel() / MASTER_CHUNK)) > 1:
        dim = weight.shape.index(max(weight.shape))
        pairs = zip(master.tensor_split(count, dim), weight.tensor_split(count, dim), strict=True)
    for wide, narrow in pairs:
        torch.where(wide.to(narrow.dtype) == narrow, wide, narrow, out=wide)


def convert_state(state: dict[Any, Any], weight: Tensor, old: torch.dtype, new: torch.dtype) -> None:
    """Convert the tensors that an optimizer has made like a weight, since it now sees that weight in another dtype."""

    def converted(tensor: Tensor) -> Tensor:
        return tensor.to(new) if (tensor.dtype, tensor.ndim) == (old, weight.ndim) else tensor

    state.update({key: map_tensors(converted, value) for key, value in state.items() if key != "step"})


class Masters:
    """The masters of the weights that one worker updates. Without a `precision`, there are none."""

    def __init__(self, precision: str | None, optimizers: Sequence[Optimizer]) -> None:
        self._precision, self._optimizers = precision, optimizers
        self.values: dict[Tensor, Tensor] = {}
        """It has the same keys as an optimizer's state: the parameters, or under ZeRO their shards."""
        if precision:
            for optimizer in optimizers:
                _load_without_rounding(optimizer)

    def begin(self, weights: Iterable[Tensor]) -> None:
        """Make a master for each of these weights that needs one and has none yet."""
        for weight in weights:
            if weight not in self.values and stepped_dtype(weight, self._precision) != weight.dtype:
                self.values[weight] = weight.data.float()
                for optimizer in self._optimizers:  # its constructor, or a run without masters, may have made state
                    convert_state(optimizer.state.get(weight, {}), weight, weight.dtype, torch.float32)

    def value_of(self, weight: Tensor) -> Tensor:
        """Return a weight's master, or its data if it has none."""
        if weight not in self.values:
            return weight.data
        take_writes(self.values[weight], weight.data)
        return self.values[weight]

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """For the block, let the weights be their masters. Afterwards, round the masters into the weights."""
        narrow = {weight: weight.data for weight in self.values}
        try:
            for weight in narrow:
                weight.data = self.value_of(weight)
            yield
        finally:
            for weight, data in narrow.items():
                if weight.dtype != data.dtype:  # the block may have assigned to `.data`
                    self.values[weight] = weight.data
                weight.data = data.copy_(weight.data)


def _load_without_rounding(optimizer: Optimizer) -> None:
    """Add hooks that keep the optimizer's `load_state_dict` from rounding the state to a 16-bit weight's dtype."""
    loading: dict[str, Any] = {}

    def load_again(optimizer: Optimizer) -> None:
        numbers = [number for group in loading["param_groups"] for number in group["params"]]
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for number, weight in zip(numbers, weights, strict=True):
            if is_narrow(weight) and number in loading["state"]:
                saved = {key: value for key, value in loading["state"][number].items() if key != "step"}
                widened = functools.partial(Tensor.to, device=weight.device, dtype=torch.float32)
                optimizer.state[weight].update(map_tensors(widened, saved))
        loading.clear()

    optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: loading.update(state_dict))
    optimizer.register_load_state_dict_post_hook(load_again, prepend=True)
