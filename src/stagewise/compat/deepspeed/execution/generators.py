"""Let the program's code draw from the program's own random numbers within a pipeline, as it does in DeepSpeed.

A pipeline seeds the global generators anew for each stage and microbatch, and puts them back when its call ends.
"""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from stagewise.utils import accelerator


class ProgramsGenerators:
    """The state that the global generators have for the program, beginning with the one they have now."""

    def __init__(self, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(accelerator.generator(device))
        self._state = self._current()

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Within the block, go on with the program's draws where the previous block has left off."""
        pipelines = self._current()
        self.hand_back()
        try:
            yield
        finally:
            self._state = self._current()
            self._apply(pipelines)

    def hand_back(self) -> None:
        """Give the generators the program's state. Call this after the pipeline's call."""
        self._apply(self._state)

    def _current(self) -> tuple[Any, ...]:
        return random.getstate(), np.random.get_state(), [generator.get_state() for generator in self._generators]

    def _apply(self, state: tuple[Any, ...]) -> None:
        python_state, numpy_state, torch_states = state
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, torch_state in zip(self._generators, torch_states, strict=True):
            generator.set_state(torch_state)
