"""A thread for calls that cannot be interrupted, so that whoever waits for one can still give up."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class CommThread:
    """Runs errands in the order given. Unlike the threads of an executor, it never keeps a process from ending."""

    def __init__(self) -> None:
        self._errands: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name="stagewise courier", daemon=True)
        self.thread.start()

    def submit(self, errand: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._errands.put((errand, future))
        return future

    def dismiss(self) -> None:
        """The thread ends after the errands that it has."""
        self._errands.put(None)

    def _serve(self) -> None:
        failure: Exception | None = None
        while (item := self._errands.get()) is not None:
            try:
                if failure:  # later errands would be out of step
                    raise failure
                item[1].set_result(item[0]())
            except Exception as error:
                item[1].set_exception(failure := error)
            del item
