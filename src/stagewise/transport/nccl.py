"""The transport over NCCL, for ranks that each have a GPU of their own.

A receiver needs a message's header before it can allocate the payload and post its receive. So that the rank need
not block for that, a communication thread makes all sends and receives, strictly in the order given, on a CUDA
stream of its own. Headers travel on gloo, so the host never waits for the device.
"""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import torch

from stagewise.transport.base import Pending, Transport
from stagewise.transport.comm_thread import CommThread
from stagewise.transport.health.heartbeat import TICK, Activity
from stagewise.transport.wire import Posted, Wire
from stagewise.values.message import Message

_MAX_IN_FLIGHT = 4  # sends, both queued and posted; this bounds a fast sender's memory


class NcclTransport(Transport):
    """Sends GPU tensors with NCCL. CUDA events order each transfer against the caller's current stream."""

    name = "nccl"

    def __init__(self, wire: Wire, nccl: Any, activity: Activity, check_peers: Callable[[float], None]) -> None:
        super().__init__(wire.rank, wire.ranks, wire.device, activity)
        self._wire, self._nccl, self._check_peers = wire, nccl, check_peers
        self._stream = torch.cuda.Stream(self.device)
        self._queued: deque[Future[None]] = deque()
        """The sends that the caller has handed to the communication thread."""
        self._posted: deque[tuple[int, Posted]] = deque()
        """The sends that the communication thread has posted and not yet waited for. Only that thread uses this."""
        self._comm_thread = CommThread()
        self._comm_thread.submit(lambda: torch.cuda.set_device(self.device))
        self._comm_thread.submit(lambda: torch.cuda.set_stream(self._stream))

    def send(self, peer: int, message: Message, bulk: bool = False) -> None:
        parts = self._wire.encode(peer, message, bulk)
        written = torch.cuda.current_stream(self.device).record_event()

        def post() -> None:
            self._stream.wait_event(written)
            for part in parts:
                if part.is_cuda:
                    part.record_stream(self._stream)
            self._posted.append((peer, self._wire.post_sends(peer, parts)))
            self._drain(keep=0 if bulk else _MAX_IN_FLIGHT)

        self._queued.append(self._comm_thread.submit(post))
        while self._queued and (bulk or len(self._queued) > _MAX_IN_FLIGHT or self._queued[0].done()):
            self._wait(self._queued.popleft())

    def receive(self, peer: int) -> Pending:
        future = self._comm_thread.submit(
            lambda: (self._wire.receive(peer).to_message(self.device), self._stream.record_event())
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
        self._queued.append(self._comm_thread.submit(lambda: self._drain(keep=0)))
        while self._queued:
            self._wait(self._queued.popleft())
        torch.cuda.current_stream(self.device).wait_stream(self._stream)

    def close(self) -> None:
        thread = self._comm_thread.thread
        self._comm_thread.stop()
        thread.join(TICK)
        if self._nccl is not None and thread.is_alive():  # the thread is blocked in a transfer
            self._nccl.abort()
        elif self._nccl is not None:
            self._nccl.shutdown()
        self._nccl = None
        self._wire.abort()
        thread.join(TICK)

    def _drain(self, keep: int) -> None:
        """On the communication thread, wait for the oldest posted sends until at most `keep` remain."""
        while len(self._posted) > keep:
            self._wire.wait(*self._posted[0])
            self._posted.popleft()

    def _wait(self, future: Future[Any]) -> Any:
        """Return the future's result, checking on the other ranks while it is not ready."""
        start = time.monotonic()
        while not wait([future], TICK).done:
            self._check_peers(time.monotonic() - start)
        return future.result()
