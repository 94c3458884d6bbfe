"""Handle the state that surrounds a program's layers: the autocast settings and the global generators.

The original libraries run layers directly in the caller's context, whereas a `sw.Pipeline` isolates them from it.
"""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from stagewise.utils import accelerator


class Autocast:
    """The autocast settings that were in force when this object was made.

    A pipeline refuses to be called under autocast. So an adapter calls it within `lifted()`, and runs the program's
    layers within `resumed()`.
    """

    def __init__(self) -> None:
        device_types = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        self._dtypes = {device_type: torch.get_autocast_dtype(device_type) for device_type in device_types}

    def lifted(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the caller's autocast is off."""
        return self._set(False) if self._dtypes else contextlib.nullcontext()

    def resumed(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the caller's autocast is on again."""
        return self._set(True) if self._dtypes else contextlib.nullcontext()

    @contextlib.contextmanager
    def _set(self, enabled: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device_type, dtype in self._dtypes.items():
                stack.enter_context(torch.autocast(device_type, dtype, enabled, cache_enabled=False))
            yield


class Generators:
    """The state that the global generators have for the program, beginning with the one that they have now.

    A pipeline seeds them anew for each stage and microbatch, and puts them back when its call ends. So an adapter runs
    the program's code within `resumed()`, and calls `swap` after the pipeline's call.
    """

    def __init__(self, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(accelerator.generator(device))
        self._kept = self._current()

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Within the block, go on with the program's draws where the previous block has left off."""
        self.swap()
        try:
            yield
        finally:
            self.swap()

    def swap(self) -> None:
        """Give the generators the state that this object keeps, and keep the one that they had."""
        python_state, numpy_state, torch_states = self._kept
        self._kept = self._current()
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, torch_state in zip(self._generators, torch_states, strict=True):
            generator.set_state(torch_state)

    def _current(self) -> tuple[Any, ...]:
        return random.getstate(), np.random.get_state(), [generator.get_state() for generator in self._generators]


def seed_generators(seed: int) -> None:
    """Seed Python's, NumPy's and torch's generators."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**63)
