"""All ranks in the caller's process, taking turns: for debugging and tests."""

from typing import Any

import torch

from stagewise.launch.base import Arguments, Launch, close_workers, copies
from stagewise.model import randomness
from stagewise.model.front import Front
from stagewise.options import Options
from stagewise.runtime.worker import Worker
from stagewise.transport.inline import Turns


class Inline(Launch):
    def __init__(self, front: Front, options: Options, devices: list[torch.device]) -> None:
        super().__init__(options.workers)
        self._devices, self._turns = devices, Turns(devices, options.timeout)
        models = copies(front, options, devices)
        self._workers = [Worker(t, *model) for t, model in zip(self._turns.transports, models, strict=True)]

    def _run(self, method: str, arguments: list[Arguments], bulk: bool = False) -> list[Any]:
        def call(rank: int) -> Any:
            if self._devices[rank].type == "cuda":
                torch.cuda.set_device(self._devices[rank])
            return self._workers[rank].call(method, *arguments[rank])

        with randomness.preserved(self._devices):
            return self._turns.run(call)

    def _release(self) -> None:
        self._turns.offers.clear()
        close_workers(self._workers)
