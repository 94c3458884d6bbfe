"""Tensor parallelism: the shards of the split parameters, and the collectives between the tensor-parallel ranks.

A shard is a plain, smaller parameter, so split backward, optimizers and every transport handle it as it is. DTensor
would need a default process group, and a rank that failed would leave the others waiting in a collective. Here every
action ends with `end_action`, in which a rank that has left the action early tells the others so:

    tp_rank 0    all-reduce    all-reduce raises PeerLeftAction    end_action
    tp_rank 1    all-reduce    fails, and calls end_action         end_action goes on until both are in it
"""

import zlib
from collections.abc import Mapping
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
_MIN_SCATTERED = 2**16  # elements, from which more than two ranks all-reduce by a reduce-scatter and an all-gather


class PeerLeftAction(PipelineError):
    """Another tensor-parallel rank has left the action, so this one cannot finish it."""


class TensorParallel:
    """One worker's part in tensor parallelism. Making it replaces each split parameter's data with this rank's shard.

    `cuts` gives the dimension along which each split parameter is cut.
    """

    def __init__(self, context: ParallelContext, tensors: Tensors, cuts: Mapping[str, int]) -> None:
        self._context, self._group, self.cuts = context, context.tp_group, cuts
        self.shapes = {name: tensors[name].shape for name in cuts}
        """The shape that each split parameter has when it is whole."""
        with private.plain_tensors():
            for name in cuts:
                tensors[name].data = self.shard_of(name, tensors[name].data, copy=not absent.is_absent(tensors[name]))

    def shard_of(self, name: str, value: Any, copy: bool = True) -> Any:
        """Return the value with this rank's shard in place of each tensor that has the whole parameter's shape.

        The value may be the parameter itself, its gradient, or its state in an optimizer.
        """

        def shard(tensor: Tensor) -> Tensor:
            if tensor.shape != self.shapes[name]:
                return tensor
            chunk = tensor.chunk(self._group.ranks, self.cuts[name])[self._group.rank]
            return chunk.clone(memory_format=torch.contiguous_format) if copy else chunk

        return map_tensors(shard, value) if name in self.cuts else value

    def gather(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Undo `shard_of`: gather each entry on one rank, chosen by its name, and return those that this rank gets.

        All tensor-parallel ranks must pass the same names. Tensors that are joined from shards are on the CPU.
        """
        gathered = {}
        for name, value in values.items():
            root = zlib.crc32(name.encode()) % self._group.ranks
            if self._group.rank == root:
                gathered[name] = self._gather_shards(name, value) if name in self.cuts else value
            elif name in self.cuts:
                self._group.send_object(root, tensors_in(value))
        return gathered

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """All-reduce: return the sum over the tensor-parallel ranks, which is the same to the bit on all of them."""
        tp_size = self._group.ranks
        if tp_size == 2 or tensor.numel() < _MIN_SCATTERED:
            return total_of(self._all_to_all([tensor] * tp_size))
        reduced_piece = total_of(self._all_to_all(list(tensor.reshape(-1).tensor_split(tp_size))))
        # Without `detach` the result would be a view, which autograd would not let the model change in place.
        return torch.cat(self._all_to_all([reduced_piece] * tp_size)).view(tensor.shape).detach()

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Return the ranks' tensors, concatenated along the last dimension."""
        return torch.cat(self._all_to_all([tensor] * self._group.ranks), -1)

    def barrier(self) -> None:
        """Wait at a barrier within an action, and raise `PeerLeftAction` if another rank has left the action."""
        if self._group.peers:
            self._all_to_all([torch.empty(0, device="cpu")] * self._group.ranks)

    def end_action(self) -> None:
        """Wait until all tensor-parallel ranks have ended the action. Call this after every action, even a failed one.

        Meanwhile, this answers their collectives with an empty message, which makes them raise `PeerLeftAction`.
        """
        done = dict.fromkeys(self._group.peers, Message(b"", ()))
        while done and any(message.tensors for message in self._group.swap(_TOPIC, done).values()):
            pass

    def _all_to_all(self, tensors: list[Tensor]) -> list[Tensor]:
        """Send `tensors[i]` to rank `i`, and return the tensor that each rank has for this one."""
        with self._context.collective_in_action(), private.plain_tensors():
            received = self._group.swap(_TOPIC, {peer: Message(b"", [tensors[peer]]) for peer in self._group.peers})
        if not all(message.tensors for message in received.values()):
            raise PeerLeftAction(f"The slices of rank {self._context.pp_rank} did not all call the same sliced layers.")
        return [received[peer].tensors[0] if peer in received else tensor for peer, tensor in enumerate(tensors)]

    def _gather_shards(self, name: str, value: Any) -> Any:
        """Receive the other ranks' tensors of this value, and concatenate those that have a shard's shape."""
        group = self._group
        by_rank = [tensors_in(value) if peer == group.rank else group.recv_object(peer) for peer in range(group.ranks)]
        by_tensor = zip(*by_rank, strict=True)
        shard_shape = list(self.shapes[name])
        shard_shape[self.cuts[name]] //= group.ranks

        def join(tensor: Tensor) -> Tensor:
            shards = [shard.detach().cpu() for shard in next(by_tensor)]
            return torch.cat(shards, self.cuts[name]) if list(tensor.shape) == shard_shape else tensor

        return map_tensors(join, value)


def total_of(parts: list[Tensor]) -> Tensor:
    """Add the tensors in order, as the all-reduce does. More than two are added in at least float32."""
    if len(parts) == 2:
        return parts[0] + parts[1]
    return sum(parts[1:], parts[0].to(torch.promote_types(parts[0].dtype, torch.float32))).to(parts[0].dtype)
