"""Where one stage's autograd graph ends and the next one's begins."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.model.scope import ANCHOR
from stagewise.values.message import Message, pack, unpack

_Extent = tuple[int, int, tuple[int, ...], tuple[int, ...]]  # which storage, offset, shape, stride


class Exit:
    """A value on its way out. Only the graph's edges are kept, so the tensors are freed once sent.

    The parcel's note says which tensors have a history, and where those that share a storage lie in it.
    """

    def __init__(self, value: Any) -> None:
        try:
            structure, tensors, _ = pack(value)
        except Exception as error:
            raise ConfigError(
                f"A value that passes between two stages cannot be pickled: {error}. "
                "Keep it within one stage, by giving another split."
            ) from error
        self._edges, differentiable, detached = [], [], []
        for tensor in tensors:
            # A weight's view that was made without gradients says that it needs one, but has no history.
            differentiable.append(
                tensor.grad_fn is not None or (tensor.requires_grad and private.base(tensor) is tensor)
            )
            detached.append(tensor.detach())
            if differentiable[-1]:
                self._edges.append(get_gradient_edge(tensor))
        note = tuple(differentiable), _aliases(tensors) if len(tensors) > 1 else ()
        self.message: Message | None = Message(structure, detached, note)

    def release(self) -> Message:
        message, self.message = self.message, None
        assert message is not None
        return message

    def roots(self, gradients: Message) -> Iterable[GradientEdge]:
        """Where the gradients in the reader's answer go."""
        return itertools.compress(self._edges, gradients.note)  # type: ignore[arg-type]


class Entrance:
    """A value that has come in, and the gradients that backward finds for it. The parcel is used up."""

    def __init__(self, message: Message) -> None:
        note: Any = message.note
        (differentiable, aliases), tensors = note, message.tensors
        wanted = tuple(itertools.compress(tensors, differentiable))
        self._gradients: list[Tensor | None] = [None] * len(wanted)
        if wanted:
            _enter(ANCHOR, wanted, self._gradients)
        self._watched = [(tensors[i], private.version(tensors[i]), extent) for i, extent in aliases] if aliases else ()
        self._value = [unpack(message)]

    def release(self) -> Any:
        return self._value.pop()

    def check(self) -> None:
        """After forward: views of one tensor arrive as separate tensors, so a write to one would miss the others."""
        watched, self._watched = self._watched, ()
        for tensor, version, extent in watched:
            if private.version(tensor) != version and any(
                other is not tensor and _overlap(extent, span) for other, _, span in watched
            ):
                raise ConfigError(
                    "A stage changes its input in place while another view of the same tensor also crosses the cut, "
                    "so the two would go out of step. Clone one of them, or use the out-of-place operation."
                )

    def answer(self) -> Message:
        exists = tuple([gradient is not None for gradient in self._gradients])
        return Message(b"", tuple(itertools.compress(self._gradients, exists)), exists)  # type: ignore[arg-type]


class _Enter(torch.autograd.Function):
    """Gives received tensors a history without copying them. As leaves they could not be changed in place."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, tensors: tuple[Tensor, ...], found: list[Any]) -> tuple[Tensor, ...]:
        context.set_materialize_grads(False)
        context.found = found
        return tensors

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[None, None, None]:
        found = context.found
        for i, new in enumerate(gradients):
            if new is not None:
                found[i] = new if found[i] is None else found[i] + new
        return None, None, None


_enter = super(torch.autograd.Function, _Enter).apply  # skips what only `torch.func` needs


def storage_of(tensor: Tensor) -> int:
    """Equal for tensors that share memory; 0 for those that have none to speak of."""
    plain = tensor.layout == torch.strided and not tensor.is_nested and type(tensor) in (Tensor, torch.nn.Parameter)
    return tensor.untyped_storage().data_ptr() if plain and tensor.numel() else 0


def _aliases(tensors: Any) -> tuple[tuple[int, _Extent], ...]:
    storages = [storage_of(tensor) for tensor in tensors]
    return tuple(
        (i, (storages.index(storage), int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()))
        for i, (tensor, storage) in enumerate(zip(tensors, storages, strict=True))
        if storage and storages.count(storage) > 1
    )


def _overlap(a: _Extent, b: _Extent) -> bool:
    if a[0] != b[0]:
        return False
    ends = [
        offset + sum((n - 1) * s for n, s in zip(shape, stride, strict=True)) for _, offset, shape, stride in (a, b)
    ]
    marks = torch.zeros(max(ends) + 1, dtype=torch.bool)
    marks.as_strided([n if s else 1 for n, s in zip(a[2], a[3], strict=True)], a[3], a[1]).fill_(True)
    return bool(marks.as_strided(b[2], b[3], b[1]).any())
