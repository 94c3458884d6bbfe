"""Number the derived tensors that the outer code holds, so that all stages know each by the same number.

A tensor is derived if it depends on weights. It must cross a cut if the outer code can still reach it. A weak
reference would show that, but autograd keeps most tensors alive for backward. So the outer code gets a *handle*, which
is a view of the tensor, while operations get the real tensor. The handle then lives exactly as long as the outer code
keeps it.
"""

import weakref
from collections.abc import Collection

import torch
from torch import Tensor

from stagewise import private
from stagewise.model.lazy_logits import LazyLogits
from stagewise.model.module.stand_in import GradientTrap, StandIn
from stagewise.model.scope import ANCHOR

Description = tuple[int, tuple[int, ...], str, bool, str]
"""A tensor without its data: its number, shape and dtype, whether it is on the rank's device, and its `place`."""


class _Record(weakref.ref[Tensor]):
    """A weak reference to a handle, with what is known of its tensor."""

    __slots__ = "adopted", "key", "number", "place", "real"
    handle = weakref.ref.__call__
    key: int
    """The handle's id."""
    number: int
    real: Tensor | None
    """The tensor that the handle is a view of, or None if the handle is the tensor itself."""
    place: str
    """The attribute or key in which a unit stored the tensor. It is empty for a result."""
    adopted: bool
    """Whether every stage made this tensor for itself, and derived data was then written into it."""


class Ledger:
    """The derived tensors of one forward. Call its methods under `private.plain_tensors()`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._by_id: dict[int, _Record] = {}  # by the id of the handle, and by that of the real tensor
        self._by_number: dict[int, _Record] = {}
        self._next_number = 0
        self._any_adopted = False

    def __contains__(self, tensor: Tensor) -> bool:
        if id(tensor) in self._by_id:
            return True
        record = self._by_id.get(id(private.base(tensor))) if self._any_adopted else None
        return record is not None and record.adopted

    def has_handles(self, tensors: list[Tensor]) -> bool:
        """Return whether `unwrap` would replace any of the tensors."""
        return any(self.unwrap(tensor) is not tensor for tensor in tensors)

    def unwrap(self, tensor: Tensor) -> Tensor:
        """Return the real tensor behind a handle. Any other tensor is returned as it is."""
        record = self._by_id.get(id(tensor))
        return tensor if record is None or record.real is None else record.real

    def wrap(self, tensor: Tensor) -> Tensor:
        """Return the handle that the outer code gets for a tensor that was just computed."""
        if record := self._by_id.get(id(tensor)):
            return record.handle()  # type: ignore[return-value]
        # A custom function's result gets its `grad_fn` only after it is returned, so a view of it would get none.
        viewable = tensor.requires_grad and torch.is_grad_enabled() and _is_dense(tensor)
        viewable = viewable and not isinstance(tensor, LazyLogits)  # a view would make them whole, and no cut follows
        handle = tensor.view_as(tensor) if viewable else tensor
        self._add(self._next_number, handle, tensor if viewable else None)
        return handle

    def describe(self, tensor: Tensor, place: str) -> Description:
        """Return a tensor's description for the journal. A tensor that is new to the ledger is noted under `place`."""
        record = self._by_id.get(id(tensor)) or self._add(self._next_number, tensor, None, place)
        real = self.unwrap(tensor)
        return record.number, tuple(real.shape), str(real.dtype)[6:], real.device == self.device, record.place

    def resolve(self, description: Description) -> Tensor:
        """During replay, return the tensor that the outer code holds under this number, or else a new stand-in."""
        number, shape, dtype, on_device, place = description
        handle = self._by_number[number].handle() if number in self._by_number else None
        if handle is not None and (not isinstance(handle, StandIn) or handle.shape == shape):
            return handle
        stand_in = StandIn.of(shape, getattr(torch, dtype), self.device if on_device else "cpu", place)
        if handle is None:
            self._add(number, stand_in, None, place)
            return stand_in
        private.become(handle, stand_in)  # the tensor's shape was changed in place
        return handle

    def adopt(self, tensor: Tensor, place: str) -> Description:
        """From now on, count a tensor that every stage made for itself as derived, along with all views of it."""
        description = self.describe(private.base(tensor), place)
        self._any_adopted = self._by_number[description[0]].adopted = True
        return description

    def replay_adoption(self, tensor: Tensor, description: Description) -> None:
        """Replay `adopt`. This stage's tensor is now out of date, and if it is a cache, it becomes a stand-in."""
        number, shape, _, _, place = description
        base = private.base(tensor)
        if place:
            private.become(base, StandIn.of(shape, base.dtype, base.device, place))
            base.place = place  # type: ignore[attr-defined]
        record = self._by_id.get(id(base)) or self._add(number, base, None, place)
        record.adopted = not isinstance(base, StandIn)
        self._any_adopted = True

    def reachable(self, wanted: Collection[str] | None) -> dict[int, Tensor]:
        """Return the tensors that must cross a cut now, by number.

        A tensor that a unit merely stored crosses only if its place is in `wanted`, or if `wanted` is None.
        """
        tensors = {}
        for record in list(self._by_number.values()):
            handle = record.handle()
            needed = not record.place or wanted is None or record.place in wanted
            if needed and handle is not None and not isinstance(handle, StandIn):
                tensors[record.number] = handle if record.real is None else record.real
        return tensors

    def fill_stand_ins(self, received: dict[int, Tensor]) -> None:
        """Turn the stand-ins that the outer code still holds into the tensors that were sent for them."""
        withheld = []
        with torch.enable_grad():
            for record in list(self._by_number.values()):
                if (handle := record.handle()) is None:
                    continue
                if (real := received.get(record.number)) is None:
                    if isinstance(handle, StandIn) and handle.is_floating_point():
                        withheld.append(handle)
                elif record.adopted:
                    handle.copy_(real)
                else:
                    vars(handle).pop("place", None)
                    private.become(handle, _alias_of(real))
                    if record.real is None and real.requires_grad and _is_dense(real):
                        record.real = real
                        self._by_id[id(real)] = record
        if withheld:
            GradientTrap.apply(ANCHOR, withheld)

    def clear(self) -> None:
        self._by_id.clear()
        self._by_number.clear()

    def _add(self, number: int, handle: Tensor, real: Tensor | None, place: str = "") -> _Record:
        """Add a record, which removes itself when the handle is freed."""
        record = self._by_id[id(handle)] = self._by_number[number] = _Record(handle, self._forget)
        record.key, record.number, record.real, record.place, record.adopted = id(handle), number, real, place, False
        if real is not None:
            self._by_id[id(real)] = record
        if number >= self._next_number:
            self._next_number = number + 1
        return record

    def _forget(self, record: _Record) -> None:
        if self._by_id.pop(record.key, None):
            self._by_id.pop(id(record.real), None)
            self._by_number.pop(record.number, None)


def _alias_of(tensor: Tensor) -> Tensor:
    """Return another object for the same values and the same gradient."""
    if not _is_dense(tensor):
        return tensor.clone()
    # A cache outlasts the forward. If it were a view, the next forward's changes would be replayed on its base.
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach()


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested
