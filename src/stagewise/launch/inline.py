"""The inline launch, for debugging and tests: all workers live in the caller's process, on threads that take turns."""

import contextlib
from collections.abc import Callable

import torch

from stagewise.launch.base import Arguments, Launch, R, close_workers, model_copies
from stagewise.model import randomness
from stagewise.model.front import FrontEnd
from stagewise.options import Options
from stagewise.runtime.worker import Worker
from stagewise.transport.inline import InlineScheduler
from stagewise.utils import accelerator


class Inline(Launch):
    """Runs each call on one thread for each worker, of which only one runs at a time."""

    def __init__(self, front: FrontEnd, options: Options, devices: list[torch.device]) -> None:
        super().__init__(options.workers)
        self._devices = devices
        self._scheduler = InlineScheduler(devices, options.timeout)
        pairs = zip(self._scheduler.transports, model_copies(front, options, devices), strict=True)
        self._workers = [Worker(transport, *model) for transport, model in pairs]

    def _run(self, method: Callable[..., R], arguments: list[Arguments], bulk: bool = False) -> list[R]:
        # torch keeps these for each thread.
        streams, threads = list(map(accelerator.current_stream, set(self._devices))), torch.get_num_threads()

        def call_worker(rank: int) -> R:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            with contextlib.ExitStack() as stack:
                for stream in streams:  # a rank copies its messages to the other ranks' devices
                    stack.enter_context(accelerator.on_stream(stream))
                accelerator.use(self._devices[rank])
                return self._workers[rank].call(method, *arguments[rank])

        with randomness.preserved(self._devices):
            return self._scheduler.run(call_worker)

    def _release(self) -> None:
        self._scheduler.close()
        close_workers(self._workers)
