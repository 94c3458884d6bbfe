"""The tensors that outer code holds which derive from weights, each under a number that all stages agree on.

What must cross a cut is what the outer code can still reach, and weak references would show that, but
autograd keeps most tensors alive for backward. So the outer code is handed a view of each, and operations
get the tensor itself: the view then lives exactly as long as the outer code keeps it.
"""

import dataclasses
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.model.module import stand_in
from stagewise.model.module.stand_in import StandIn

Description = tuple[int, tuple[int, ...], str, bool, str]
"""A number, with the shape, the dtype, whether it is on the rank's device, and where a unit stored it."""


@dataclasses.dataclass(slots=True)
class _Record:
    number: int
    handed: weakref.ref[Tensor]
    real: Tensor | None
    """None if that is the handed tensor itself."""
    place: str = ""
    local: bool = False
    """Every stage made this tensor for itself, and then something derived was written into it."""


class Ledger:
    """Its methods expect `private.plain_tensors()`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._by_id: dict[int, _Record] = {}  # of the handed tensor and of the real one
        self._by_number: dict[int, _Record] = {}
        self._count = 0
        self._any_local = False

    def __contains__(self, tensor: Tensor) -> bool:
        if id(tensor) in self._by_id:
            return True
        record = self._by_id.get(id(private.base(tensor))) if self._any_local else None
        return record is not None and record.local

    def real(self, tensor: Tensor) -> Tensor:
        record = self._by_id.get(id(tensor))
        return tensor if record is None or record.real is None else record.real

    def hand(self, tensor: Tensor) -> Tensor:
        """What the outer code gets for a tensor that was just computed."""
        if record := self._by_id.get(id(tensor)):
            return record.handed()  # type: ignore[return-value]
        # A custom function's result gets its history only after it is returned, so a view of it would get none.
        viewable = tensor.requires_grad and torch.is_grad_enabled() and _is_dense(tensor)
        handed = tensor.view_as(tensor) if viewable else tensor
        self._enter(self._count, handed, tensor if viewable else None)
        return handed

    def describe(self, tensor: Tensor, place: str) -> Description:
        record = self._by_id.get(id(tensor)) or self._enter(self._count, tensor, None, place)
        real = self.real(tensor)
        return record.number, tuple(real.shape), str(real.dtype)[6:], real.device == self._device, record.place

    def recall(self, description: Description) -> Tensor:
        """In replay: the tensor that the outer code has under that number, or else a new stand-in."""
        number, shape, dtype, at_home, place = description
        known = self._by_number[number].handed() if number in self._by_number else None
        if known is not None and (not isinstance(known, StandIn) or known.shape == shape):
            return known
        made = StandIn.of(shape, getattr(torch, dtype), self._device if at_home else "cpu", place)
        if known is None:
            self._enter(number, made, None, place)
            return made
        private.become(known, made)  # its shape was changed in place
        return known

    def adopt(self, tensor: Tensor, place: str) -> Description:
        """From now on, a tensor that every stage made for itself counts as derived, as do all views of it."""
        description = self.describe(private.base(tensor), place)
        self._any_local = self._by_number[description[0]].local = True
        return description

    def readopt(self, tensor: Tensor, description: Description) -> None:
        """The same in replay, where the tensor is now out of date. A cache gives up its data."""
        number, shape, _, _, place = description
        base = private.base(tensor)
        if place:
            private.become(base, StandIn.of(shape, base.dtype, base.device, place))
            base.place = place  # type: ignore[attr-defined]
        record = self._by_id.get(id(base)) or self._enter(number, base, None, place)
        self._any_local, record.local = True, not isinstance(base, StandIn)

    def reachable(self, wanted: Collection[str] | None) -> dict[int, Tensor]:
        """What crosses the cut. Of what units stored, only that in the `wanted` places does; None wants all."""
        found = {}
        for record in list(self._by_number.values()):
            handed = record.handed()
            needed = not record.place or wanted is None or record.place in wanted
            if needed and handed is not None and not isinstance(handed, StandIn):
                found[record.number] = handed if record.real is None else record.real
        return found

    def graft(self, received: dict[int, Tensor], anchor: Tensor) -> None:
        """Turn the stand-ins that the outer code still holds into the tensors that were sent for them."""
        withheld = []
        with torch.enable_grad():
            for record in list(self._by_number.values()):
                if (handed := record.handed()) is None:
                    continue
                if (real := received.get(record.number)) is None:
                    withheld += [handed] if isinstance(handed, StandIn) and handed.is_floating_point() else []
                elif record.local:
                    handed.copy_(real)
                else:
                    vars(handed).pop("place", None)
                    private.become(handed, real.view_as(real) if _is_dense(real) else real.clone())
                    if record.real is None and real.requires_grad and _is_dense(real):
                        record.real, self._by_id[id(real)] = real, record
        stand_in.arm(withheld, anchor)

    def clear(self) -> None:
        self._by_id.clear()
        self._by_number.clear()

    def _enter(self, number: int, handed: Tensor, real: Tensor | None, place: str = "") -> _Record:
        def forget(_: Any, key: int = id(handed)) -> None:
            if gone := self._by_id.pop(key, None):
                self._by_id.pop(id(gone.real), None)
                self._by_number.pop(number, None)

        record = self._by_id[id(handed)] = self._by_number[number] = _Record(
            number, weakref.ref(handed, forget), real, place
        )
        if real is not None:
            self._by_id[id(real)] = record
        self._count = max(self._count, number + 1)
        return record


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested
