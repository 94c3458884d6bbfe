"""The two sides of a cut, where one stage's autograd graph ends and the next stage's graph begins.

            earlier stage                                later stage
forward     Exit(value).release()     -- activations -->  Entrance(message).release()
backward    Exit.roots(gradients)     <-- gradients ---   Entrance.input_gradients()
"""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.model.scope import ANCHOR
from stagewise.model.state.absent import PLAIN_CLASSES
from stagewise.values.message import Message, pack, unpack

_Extent = tuple[int, int, tuple[int, ...], tuple[int, ...]]
"""Where a tensor lies in memory: a number for its storage, and its offset, shape and stride."""


class Exit:
    """A value that leaves a stage. Only its autograd edges are kept, so its tensors are freed once they are sent.

    The message's note says which tensors need a gradient, and where those that share a storage lie in that storage.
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
            # A view of a weight that was made under no_grad has `requires_grad` set, but no history.
            differentiable.append(
                tensor.grad_fn is not None or (tensor.requires_grad and private.base(tensor) is tensor)
            )
            detached.append(tensor.detach())
            if differentiable[-1]:
                self._edges.append(get_gradient_edge(tensor))
        note = tuple(differentiable), _aliases(tensors) if len(tensors) > 1 else ()
        self.message: Message | None = Message(structure, detached, note)

    def release(self) -> Message:
        """Return the message to send, and keep no reference to it. Call this once."""
        message, self.message = self.message, None
        assert message is not None
        return message

    def roots(self, gradients: Message) -> Iterable[GradientEdge]:
        """Return the edges from which backward starts: one for each tensor in `Entrance.input_gradients`."""
        return itertools.compress(self._edges, gradients.note)  # type: ignore[arg-type]


class Entrance:
    """A value that enters a stage, and the gradients that backward computes for it.

    The message's tensors become part of the autograd graph, so the message cannot be used again.
    """

    def __init__(self, message: Message) -> None:
        note: Any = message.note
        (differentiable, aliases), tensors = note, message.tensors
        needing_grad = tuple(itertools.compress(tensors, differentiable))
        self._gradients: list[Tensor | None] = [None] * len(needing_grad)
        if needing_grad:
            # Within a tuple, the tensors are no inputs to autograd. As its outputs, these very objects get a `grad_fn`.
            _enter(ANCHOR, needing_grad, self._gradients)
        self._aliased = [(tensors[i], private.version(tensors[i]), extent) for i, extent in aliases] if aliases else ()
        self._value = [unpack(message)]

    def release(self) -> Any:
        """Return the value for the stage's forward, and keep no reference to it. Call this once."""
        return self._value.pop()

    def check(self) -> None:
        """After forward, raise if the stage has written to an input that overlapped another input at the sender.

        Views of one tensor arrive as separate tensors, so a write to one of them would miss the others.
        """
        aliased, self._aliased = self._aliased, ()
        for tensor, version, extent in aliased:
            if private.version(tensor) != version and any(
                alias is not tensor and _overlap(extent, alias_extent) for alias, _, alias_extent in aliased
            ):
                raise ConfigError(
                    "A stage changes its input in place while another view of the same tensor also crosses the cut, "
                    "so the two would go out of step. Clone one of them, or use the out-of-place operation."
                )

    def input_gradients(self) -> Message:
        """After backward, return the input gradients to send back. The note says which inputs have one."""
        exists = tuple([gradient is not None for gradient in self._gradients])
        return Message(b"", tuple(itertools.compress(self._gradients, exists)), exists)  # type: ignore[arg-type]


class _Enter(torch.autograd.Function):
    """Gives received tensors a history without copying them, and adds up their gradients in the list `totals`.

    As leaves, the tensors could not be changed in place. `anchor` requires a gradient, so that autograd makes a node.
    """

    @staticmethod
    def forward(context: Any, anchor: Tensor, tensors: tuple[Tensor, ...], totals: list[Any]) -> tuple[Tensor, ...]:
        context.set_materialize_grads(False)
        context.totals = totals
        return tensors

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[None, None, None]:
        totals = context.totals
        for i, gradient in enumerate(gradients):
            if gradient is not None:
                totals[i] = gradient if totals[i] is None else totals[i] + gradient
        return None, None, None


_enter = super(torch.autograd.Function, _Enter).apply  # skips the Python in `apply`, which only `torch.func` needs


def storage_of(tensor: Tensor) -> int:
    """Return the address of the tensor's storage, or 0 for an empty, sparse or nested tensor or a subclass."""
    plain = tensor.layout == torch.strided and not tensor.is_nested and type(tensor) in PLAIN_CLASSES
    return tensor.untyped_storage().data_ptr() if plain and tensor.numel() else 0


def _aliases(tensors: Any) -> tuple[tuple[int, _Extent], ...]:
    """Return the position and the extent of each tensor that shares its storage with another of the tensors."""
    storages = [storage_of(tensor) for tensor in tensors]
    return tuple(
        (i, (storages.index(storage), int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()))
        for i, (tensor, storage) in enumerate(zip(tensors, storages, strict=True))
        if storage and storages.count(storage) > 1
    )


def _overlap(a: _Extent, b: _Extent) -> bool:
    """Return whether two extents have an element in common, by marking those of `a` in a mask of the storage."""
    if a[0] != b[0]:
        return False
    ends = [
        offset + sum((n - 1) * s for n, s in zip(shape, stride, strict=True)) for _, offset, shape, stride in (a, b)
    ]
    marks = torch.zeros(max(ends) + 1, dtype=torch.bool, device="cpu")
    marks.as_strided([n if s else 1 for n, s in zip(a[2], a[3], strict=True)], a[3], a[1]).fill_(True)
    return bool(marks.as_strided(b[2], b[3], b[1]).any())
