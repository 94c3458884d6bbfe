"""Collectives on a process group of torch.distributed. NCCL and gloo get the same calls."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stagewise import private
from stagewise.transport.collectives.base import Collectives, Wait
from stagewise.transport.comm_thread import CommThread
from stagewise.transport.layout import as_bytes

_Post = Callable[[Any, Tensor, Tensor], Any]
"""Starts a collective, given the process group, the output and the input, and returns its `Work`."""


class ProcessGroupCollectives(Collectives):
    """Turns each collective into a call of the process group. A subclass says where that call runs."""

    def all_reduce(self, tensor: Tensor) -> Wait:
        tensor = _as_real(tensor)
        return self._start(lambda group, output, _: group.allreduce([output], dist.AllreduceOptions()), tensor, tensor)

    def reduce(self, tensor: Tensor, root: int) -> Wait:
        options, tensor = dist.ReduceOptions(), _as_real(tensor)
        options.rootRank = root
        return self._start(lambda group, output, _: group.reduce([output], options), tensor, tensor)

    def broadcast(self, tensor: Tensor, root: int) -> Wait:
        options, tensor = dist.BroadcastOptions(), as_bytes(tensor)
        options.rootRank = root
        return self._start(lambda group, output, _: group.broadcast([output], options), tensor, tensor)

    def reduce_scatter(self, output: Tensor, input: Tensor) -> Wait:
        return self._start(private.reduce_scatter, _as_real(output), _as_real(input))

    def all_gather(self, output: Tensor, input: Tensor) -> Wait:
        return self._start(private.all_gather, as_bytes(output), as_bytes(input))

    def all_to_all(
        self, output: Tensor, input: Tensor, output_sizes: Sequence[int], input_sizes: Sequence[int]
    ) -> Wait:
        sizes = [[size * input.itemsize for size in sizes] for sizes in (output_sizes, input_sizes)]

        def post(group: Any, output: Tensor, input: Tensor) -> Any:
            return group.alltoall_base(output, input, *sizes, dist.AllToAllOptions())

        return self._start(post, as_bytes(output), as_bytes(input))

    @abstractmethod
    def _start(self, post: _Post, output: Tensor, input: Tensor) -> Wait:
        """Have `post` called with the process group and the tensors. In place, the two tensors are one object."""


class NcclCollectives(ProcessGroupCollectives):
    """Queues each collective on the group's stream, behind the current stream's work. The host never waits.

    `guarded` runs a function of the process group, and raises `RankLost` if NCCL has been aborted.
    """

    def __init__(self, rank: int, size: int, guarded: Callable[[Callable[[Any], Any]], Any]) -> None:
        super().__init__(rank, size)
        self._guarded = guarded

    def overlap(self, work: Callable[[], bool]) -> None:
        """Call `work` only once. The host runs ahead of the GPU, and would queue all work during one collective."""
        work()

    def _start(self, post: _Post, output: Tensor, input: Tensor) -> Wait:
        in_flight: list[Any] = [self._guarded(lambda group: post(group, output, input)), output, input]

        def wait() -> None:
            self._guarded(lambda _: in_flight[0].wait())
            in_flight.clear()  # only now may the current stream reuse the tensors' memory

        return wait


class GlooCollectives(ProcessGroupCollectives):
    """Gloo runs the collectives on its own threads. Another thread waits for them, since no such wait can be stopped.

    `group` returns the process group, which the transport owns. `result` waits for a future while it checks on the
    other ranks. A GPU's tensors go through the host's memory.
    """

    def __init__(self, group: Callable[[], Any], thread: CommThread, result: Callable[[Future[Any]], Any]) -> None:
        super().__init__(group().rank(), group().size())
        self._group, self._thread, self._result = group, thread, result
        self._latest: Future[Any] | None = None

    def overlap(self, work: Callable[[], bool]) -> None:
        while self._latest is not None and not self._latest.done() and work():
            pass

    def reduce_scatter(self, output: Tensor, input: Tensor) -> Wait:
        """Exchange the parts and add them here, since gloo's own reduce-scatter is an all-reduce of the whole."""
        parts, total = torch.empty_like(input, device="cpu"), _on_host(output)
        work = self._group().alltoall_base(as_bytes(parts), as_bytes(input.cpu()), [], [], dist.AllToAllOptions())
        return self._after(work, lambda: torch.sum(parts.view(self.size, len(total)), 0, out=total), output, total)

    def _start(self, post: _Post, output: Tensor, input: Tensor) -> Wait:
        host_input = input.cpu()
        host_output = host_input if output is input else _on_host(output)
        return self._after(post(self._group(), host_output, host_input), lambda: None, output, host_output)

    def _after(self, work: Any, finish: Callable[[], object], output: Tensor, host_output: Tensor) -> Wait:
        """Have the thread call `finish` once `work` has ended.

        The thread holds a reference to the group meanwhile, since the group's destructor would block until then.
        """
        future = self._latest = self._thread.submit(functools.partial(_wait_and_finish, self._group(), work, finish))

        def wait() -> None:
            self._result(future)
            if not output.is_cpu:
                output.copy_(host_output)

        return wait


def _wait_and_finish(group: Any, work: Any, finish: Callable[[], object]) -> None:
    work.wait()
    finish()


def _on_host(output: Tensor) -> Tensor:
    return output if output.is_cpu else torch.empty_like(output, device="cpu")


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).view(-1) if tensor.is_complex() else tensor
