"""Float32 master weights, in which the small updates of 16-bit weights are not rounded away.

The optimizers keep the model's own parameters, and so all their state keeps its keys. While an optimizer works, each
parameter's `.data` is its master, and afterwards the master is rounded into the 16-bit data.

An offloaded optimizer works in the same way. Its masters are in host memory, and a weight without one is copied there.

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

from stagewise.model.state.gradients import is_narrow, set_data
from stagewise.plan.costs.machine import MASTER_CHUNK
from stagewise.values.nested import map_tensors


def stepped_dtype(weight: Tensor, precision: str | None) -> torch.dtype:
    """Return the dtype that a trained weight has for the optimizer."""
    return torch.float32 if precision and is_narrow(weight) else weight.dtype


def take_writes(master: Tensor, weight: Tensor) -> None:
    """Copy into a master the elements of its weight that it no longer rounds to. This never waits for the device."""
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


def move_state(state: dict[Any, Any], group: dict[str, Any], device: torch.device) -> None:
    """Move a parameter's state to a device. Torch keeps "step" on the CPU unless the group is fused or capturable."""
    stay_on_cpu = () if group.get("fused") or group.get("capturable") else ("step",)
    for key in state.keys() - stay_on_cpu:
        state[key] = map_tensors(lambda tensor: tensor.to(device), state[key])


class Masters:
    """The masters of the weights that one worker updates. Without a `precision`, there are none."""

    def __init__(self, precision: str | None, optimizers: Sequence[Optimizer], device: torch.device) -> None:
        self._precision, self._optimizers = precision, optimizers
        self.device = device
        """The device on which the optimizers work, and which has their state and the masters."""
        self.values: dict[Tensor, Tensor] = {}
        """The masters, keyed like an optimizer's state: by the parameters, or under ZeRO their shards."""
        if precision:
            for optimizer in optimizers:
                _load_without_rounding(optimizer)

    def begin(self, weights: Iterable[Tensor]) -> None:
        """Make a master for each of these weights that needs one and has none yet."""
        for weight in weights:
            if weight not in self.values and stepped_dtype(weight, self._precision) != weight.dtype:
                self.values[weight] = weight.data.to(self.device).float()
                for optimizer in self._optimizers:  # its constructor, or a run without masters, may have made state
                    convert_state(optimizer.state.get(weight, {}), weight, weight.dtype, torch.float32)

    def value_of(self, weight: Tensor) -> Tensor:
        """Return a weight's master, or its data if it has none, on the optimizers' device."""
        data = weight.data if weight.device.type == self.device.type else weight.data.to(self.device)
        if weight not in self.values:
            return data
        take_writes(self.values[weight], data)
        return self.values[weight]

    @contextlib.contextmanager
    def in_place(self, others: Iterable[Tensor]) -> Iterator[None]:
        """For the block, let the weights be their masters, and bring the `others` to the optimizers' device.

        Afterwards, round the masters into the weights, and copy the others back.
        """
        elsewhere = [weight for weight in others if weight.device.type != self.device.type]
        stored = {weight: weight.data for weight in [*self.values, *elsewhere]}
        try:
            for weight in stored:
                set_data(weight, self.value_of(weight))
            yield
        finally:
            for weight, data in stored.items():
                if weight.dtype != data.dtype and weight in self.values:  # the block may have assigned to `.data`
                    self.values[weight] = weight.data
                set_data(weight, data.copy_(weight.data))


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
