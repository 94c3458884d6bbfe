"""Tensor parallelism: the shards of the split parameters, and the collectives between the tensor-parallel ranks.

A shard is a plain, smaller parameter, so split backward, optimizers and every transport handle it as it is.

The collectives within an action are bare: the ranks exchange nothing on the host. So a rank that fails would leave the
others waiting. Each rank therefore logs the collectives that it starts, and stops starting any once it hears an alarm.
Its heartbeat then publishes the log, and every rank that has done fewer makes up for the rest with zeros:

    tp_rank 0    all-reduce    all-reduce ...   hears the alarm, publishes 2 entries   ... ends    PeerLeftAction
    tp_rank 1    all-reduce    fails, raises the alarm                     reads them, all-reduces zeros
"""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from stagewise import private
from stagewise.errors import RankLost
from stagewise.model.state.tensors import Tensors
from stagewise.parallel.context import ParallelContext, PeerLeftAction
from stagewise.parallel.shards import SplitParameters
from stagewise.transport.collectives.base import Wait


class TensorParallel(SplitParameters):
    """One worker's part in tensor parallelism."""

    def __init__(self, context: ParallelContext, tensors: Tensors, cuts: Mapping[str, int]) -> None:
        super().__init__(context.tp_group, tensors, cuts)
        self._context, self._log = context, context.activity.log
        self._abandoned_at = -1
        """The latest count of meetings at which this rank has made up for its missing collectives."""

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Within an action, return the sum over the tensor-parallel ranks, which is the same to the bit on all."""
        with private.plain_tensors():
            total = tensor.detach().clone(memory_format=torch.contiguous_format)
            with self._logged("all_reduce", total):
                self._context.tp_collectives.all_reduce(total.view(-1))()
        return total

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Within an action, return the ranks' tensors, concatenated along the last dimension."""
        with private.plain_tensors():
            part, parts = tensor.detach().contiguous(), tensor.new_empty(self._group.ranks, *tensor.shape)
            with self._logged("all_gather", part):
                self._context.tp_collectives.all_gather(parts.view(-1), part.view(-1))()
            return torch.cat(parts.unbind(), -1)

    def end_action(self) -> None:
        """Count an action as ended, so that a rank that has taken another branch in it can be found."""
        self._log.actions += 1

    def abandon(self) -> None:
        """Give up this rank's work until the workers next meet, without leaving its peers in a collective."""
        context, log = self._context, self._log
        if context.tp_size == 1 or self._abandoned_at == log.meetings:
            return
        self._abandoned_at = log.meetings
        context.activity.raise_alarm()
        with context.collective_in_action(), private.plain_tensors():
            finals = context.activity.final_logs(self._group.members)
            ahead = [final.after(len(log.entries)) for final in finals if final and final.meetings == log.meetings]
            for _, name, size, dtype in max(ahead, key=len):
                # Under NCCL a peer may be several actions ahead. A wait here could hold up transfers that it needs.
                context.unawaited.append(self._with_zeros(name, size, getattr(torch, dtype)))

    @contextlib.contextmanager
    def abandoned_on_failure(self) -> Iterator[None]:
        """Enter this around code that may call sliced layers outside the executor, which sees to that itself."""
        try:
            yield
        except RankLost:
            raise
        except BaseException:
            self.abandon()
            raise

    def _logged(self, name: str, tensor: Tensor) -> contextlib.AbstractContextManager[None]:
        """Log a collective, and return its context. Its memory must exist, since it may no longer fail to start."""
        if not self._log.add(name, tensor.numel(), str(tensor.dtype).removeprefix("torch.")):
            raise PeerLeftAction(f"Rank {self._context.global_rank} gave up, since another rank had failed.")
        return self._context.collective_in_action()

    def _with_zeros(self, name: str, size: int, dtype: torch.dtype) -> Wait:
        collectives, zeros = self._context.tp_collectives, torch.zeros(size, dtype=dtype, device=self._context.device)
        if name == "all_reduce":
            return collectives.all_reduce(zeros)
        return collectives.all_gather(zeros.new_empty(self._group.ranks * size), zeros)


def total_of(parts: list[Tensor]) -> Tensor:
    """Add the tensors in order, and more than two in at least float32, as the all-reduce does on one host's CPUs."""
    if len(parts) == 2:
        return parts[0] + parts[1]
    return sum(parts[1:], parts[0].to(torch.promote_types(parts[0].dtype, torch.float32))).to(parts[0].dtype)
