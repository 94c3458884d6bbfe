"""Where one stage's autograd graph ends and the next one's begins."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.model.scope import ANCHOR
from stagewise.values.parcel import Parcel, pack, unpack

_Extent = tuple[int, int, tuple[int, ...], tuple[int, ...]]  # which storage, offset, shape, stride


class _Note(NamedTuple):
    differentiable: tuple[bool, ...]
    aliases: tuple[tuple[int, _Extent], ...]
    """The tensors that share a storage with another, and where in it they lie."""


class Exit:
    """A value on its way out. Only the graph's edges are kept, so the tensors are freed once sent."""

    def __init__(self, value: Any) -> None:
        try:
            structure, tensors, _ = pack(value)
        except Exception as error:
            raise ConfigError(
                f"A value that passes between two stages cannot be pickled: {error}. "
                "Keep it within one stage, by giving another split."
            ) from error
        self._edges = [get_gradient_edge(tensor) for tensor in tensors if tensor.requires_grad]
        note = _Note(tuple(tensor.requires_grad for tensor in tensors), _aliases(tensors) if len(tensors) > 1 else ())
        self.parcel: Parcel | None = Parcel(structure, [tensor.detach() for tensor in tensors], note)

    def release(self) -> Parcel:
        parcel, self.parcel = self.parcel, None
        assert parcel is not None
        return parcel

    def roots(self, gradients: Parcel) -> list[tuple[GradientEdge, Tensor]]:
        """Where backward starts, given the reader's answer."""
        exists: Any = gradients.note
        edges = [edge for edge, present in zip(self._edges, exists, strict=True) if present]
        return list(zip(edges, gradients.tensors, strict=True))


class Entrance:
    """A value that has come in, and the gradients that backward finds for it."""

    def __init__(self, parcel: Parcel) -> None:
        note: Any = parcel.note
        tensors = [tensor.detach() for tensor in parcel.tensors]
        wanted = [tensor for tensor, differentiable in zip(tensors, note.differentiable, strict=True) if differentiable]
        self._gradients: list[Tensor | None] = [None] * len(wanted)
        if wanted:
            _Enter.apply(ANCHOR, wanted, self._gradients)
        self._watched = [(tensors[i], private.version(tensors[i]), extent) for i, extent in note.aliases]
        self._value = [unpack(parcel._replace(tensors=tensors))]

    def release(self) -> Any:
        return self._value.pop()

    def check(self) -> None:
        """After forward: views of one tensor arrive as separate tensors, so a write to one would miss the others."""
        watched, self._watched = self._watched, []
        for tensor, version, extent in watched:
            if private.version(tensor) != version and any(
                other is not tensor and _overlap(extent, span) for other, _, span in watched
            ):
                raise ConfigError(
                    "A stage changes its input in place while another view of the same tensor also crosses the cut, "
                    "so the two would go out of step. Clone one of them, or use the out-of-place operation."
                )

    def answer(self) -> Parcel:
        exists = tuple(gradient is not None for gradient in self._gradients)
        return Parcel(b"", [gradient for gradient in self._gradients if gradient is not None], exists)


class _Enter(torch.autograd.Function):
    """Gives received tensors a history without copying them. As leaves they could not be changed in place."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, tensors: list[Tensor], found: list[Tensor | None]) -> tuple[Tensor, ...]:
        context.set_materialize_grads(False)
        context.found = found
        return tuple(tensors)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[None, None, None]:
        for i, (old, new) in enumerate(zip(context.found, gradients, strict=True)):
            context.found[i] = new if old is None else old if new is None else old + new
        return None, None, None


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
