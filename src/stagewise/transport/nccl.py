"""NCCL, for ranks that each have a GPU of their own.

A receiver needs the header before it can allocate and post the payload's receive. So that the rank need
not stand still for that, a courier carries out its sends and receives, strictly in the order given, on a
CUDA stream of its own. Headers never touch the GPU, so nothing waits for the device.
"""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch

from stagewise.transport.base import Pending, Transport
from stagewise.transport.comm_thread import CommThread
from stagewise.transport.health.heartbeat import TICK, Activity
from stagewise.transport.wire import Posted, Wire
from stagewise.values.message import Message

T = TypeVar("T")

_UNDER_WAY = 4  # parcels; it bounds a fast sender's memory


class NcclTransport(Transport):
    name = "nccl"

    def __init__(self, wire: Wire, nccl: Any, activity: Activity, check: Callable[[float], None]) -> None:
        super().__init__(wire.rank, wire.ranks, wire.device, activity)
        self._wire, self._nccl, self._check = wire, nccl, check
        self._stream = torch.cuda.Stream(self.device)
        self._queued: deque[Future[None]] = deque()
        self._posted: deque[tuple[int, Posted]] = deque()
        self._comm_thread = CommThread()
        self._comm_thread.submit(lambda: torch.cuda.set_device(self.device))
        self._comm_thread.submit(lambda: torch.cuda.set_stream(self._stream))

    def send(self, peer: int, message: Message, bulk: bool = False) -> None:
        messages = self._wire.messages(peer, message, bulk)
        written = torch.cuda.current_stream(self.device).record_event()

        def post() -> None:
            self._stream.wait_event(written)
            for part in messages:
                if part.is_cuda:
                    part.record_stream(self._stream)
            self._posted.append((peer, self._wire.post(peer, messages)))
            self._settle(0 if bulk else _UNDER_WAY)

        self._queued.append(self._comm_thread.submit(post))
        while self._queued and (bulk or len(self._queued) > _UNDER_WAY or self._queued[0].done()):
            self._wait(self._queued.popleft())

    def receive(self, peer: int) -> Pending:
        future = self._comm_thread.submit(
            lambda: (self._wire.fetch(peer).message(self.device), self._stream.record_event())
        )

        def wait() -> Message:
            message, arrived = self._wait(future)
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(arrived)
            for tensor in message.tensors:
                if tensor.is_cuda and tensor.layout == torch.strided:
                    tensor.record_stream(stream)
            return message

        return wait

    def flush(self) -> None:
        self._queued.append(self._comm_thread.submit(lambda: self._settle(0)))
        while self._queued:
            self._wait(self._queued.popleft())
        torch.cuda.current_stream(self.device).wait_stream(self._stream)

    def close(self) -> None:
        thread = self._comm_thread.thread
        self._comm_thread.dismiss()
        thread.join(TICK)
        if self._nccl is not None:
            self._nccl.abort() if thread.is_alive() else self._nccl.shutdown()
        self._nccl = None
        self._wire.cut()
        thread.join(TICK)

    def _settle(self, limit: int) -> None:
        while len(self._posted) > limit:
            self._wire.finish(*self._posted[0])
            self._posted.popleft()

    def _wait(self, future: Future[T]) -> T:
        start = time.monotonic()
        while not wait([future], TICK).done:
            self._check(time.monotonic() - start)
        return future.result()
