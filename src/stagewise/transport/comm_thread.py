"""A communication thread runs calls that cannot be interrupted, so that the caller can still stop waiting."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class CommThread:
    """Runs calls in the order of submission. Once one has failed, all later calls fail with the same error.

    Unlike the threads of a `ThreadPoolExecutor`, this one never keeps the process from exiting.
    """

    def __init__(self, name: str = "stagewise communication") -> None:
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self.thread.start()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._queue.put((call, future))
        return future

    def stop(self) -> None:
        """Let the thread end after the calls that are already queued. This does not wait for them."""
        self._queue.put(None)

    def _serve(self) -> None:
        failure: Exception | None = None
        for call, future in iter(self._queue.get, None):
            try:
                if failure:  # later calls would be out of step with the peer
                    raise failure
                future.set_result(call())
            except Exception as error:
                failure = error
                future.set_exception(error)
            del call, future  # or their tensors would stay alive while the thread is idle
