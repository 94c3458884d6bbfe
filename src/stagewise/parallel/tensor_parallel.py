"""Tensor parallelism: the parameters that a rank's slices divide, and the sums and joins between those slices.

A slice is a plain, smaller parameter, so split backward, optimizers and every transport take it as it is.
DTensor would need a process group for the whole process, and a slice that failed would leave the others waiting
in a collective. Here every action ends with `settle`, where such a slice tells them.
"""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.errors import PipelineError
from stagewise.model.state import absent
from stagewise.model.state.tensors import Tensors
from stagewise.parallel.context import ParallelContext
from stagewise.values.message import Message
from stagewise.values.nested import map_tensors, tensors_in

_TOPIC = "a sliced layer"
_SCATTERED = 2**16  # elements, from which more than two slices each sum a piece


class Deserted(PipelineError):
    """Another slice has left the action, so this one cannot finish it."""


class TensorParallel:
    """`cuts` gives the dimension along which each sliced parameter is cut."""

    def __init__(self, context: ParallelContext, tensors: Tensors, cuts: Mapping[str, int]) -> None:
        self._context, self._group, self.cuts = context, context.tp_group, cuts
        self.shapes = {name: tensors[name].shape for name in cuts}
        """Of the whole parameters."""
        for name in cuts:
            with private.plain_tensors():
                tensor, own = (
                    tensors[name],
                    self.own(name, tensors[name].data, copy=not absent.is_absent(tensors[name])),
                )
                tensor.data = own

    def own(self, name: str, value: Any, copy: bool = True) -> Any:
        """This slice's part of a whole parameter, or of all that has its shape in a value such as an optimizer's."""

        def piece(tensor: Tensor) -> Tensor:
            if tensor.shape != self.shapes[name]:
                return tensor
            own = tensor.chunk(self._group.ranks, self.cuts[name])[self._group.rank]
            return own.clone(memory_format=torch.contiguous_format) if copy else own

        return map_tensors(piece, value) if name in self.cuts else value

    def whole(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The reverse, for all slices to call alike. Each entry ends whole with one of them, on the CPU if joined."""
        group, found = self._group, {}
        for name, value in values.items():
            speaker = zlib.crc32(name.encode()) % group.ranks
            if name in self.cuts and group.rank != speaker:
                group.give(speaker, tensors_in(value))
            elif name in self.cuts:
                parts = [tensors_in(value) if peer == speaker else group.take(peer) for peer in range(group.ranks)]
                found[name] = map_tensors(self._joiner(name, parts), value)
            elif group.rank == speaker:
                found[name] = value
        return found

    def sum(self, tensor: Tensor) -> Tensor:
        """The same to the bit on every slice."""
        count = self._group.ranks
        if count == 2 or tensor.numel() < _SCATTERED:
            return total_of(self._swap([tensor] * count))
        own = total_of(self._swap(list(tensor.reshape(-1).tensor_split(count))))
        return torch.cat(self._swap([own] * count)).view(tensor.shape).detach()  # a view could not be changed in place

    def join(self, tensor: Tensor) -> Tensor:
        """Along the last dimension."""
        return torch.cat(self._swap([tensor] * self._group.ranks), -1)

    def meet(self) -> None:
        """Make sure that no slice has left the action."""
        if self._group.partners:
            self._swap([torch.empty(0, device="cpu")] * self._group.ranks)

    def settle(self) -> None:
        """At the end of every action, done or not: wait until all slices have come to it."""
        done = dict.fromkeys(self._group.partners, Message(b"", ()))
        while done and any(message.tensors for message in self._group.swap(_TOPIC, done).values()):
            pass

    def _swap(self, tensors: list[Tensor]) -> list[Tensor]:
        group = self._group
        with self._context.within_action(), private.plain_tensors():
            got = group.swap(_TOPIC, {peer: Message(b"", [tensors[peer]]) for peer in group.partners})
        if not all(message.tensors for message in got.values()):
            raise Deserted(f"The slices of rank {self._context.pp_rank} did not all call the same sliced layers.")
        return [got[peer].tensors[0] if peer in got else own for peer, own in enumerate(tensors)]

    def _joiner(self, name: str, parts: list[list[Tensor]]) -> Callable[[Tensor], Tensor]:
        columns, shape = zip(*parts, strict=True), list(self.shapes[name])
        shape[self.cuts[name]] //= self._group.ranks

        def join(tensor: Tensor) -> Tensor:
            pieces = [piece.detach().cpu() for piece in next(columns)]
            return torch.cat(pieces, self.cuts[name]) if list(tensor.shape) == shape else tensor

        return join


def total_of(parts: list[Tensor]) -> Tensor:
    if len(parts) == 2:
        return parts[0] + parts[1]
    return sum(parts[1:], parts[0].to(torch.promote_types(parts[0].dtype, torch.float32))).to(parts[0].dtype)
