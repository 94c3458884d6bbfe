"""Handle the state that surrounds a program's layers: the autocast settings and the global generators.

The original libraries run layers directly in the caller's context, whereas a `sw.Pipeline` isolates them from it.
"""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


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


def seed_generators(seed: int) -> None:
    """Seed Python's, NumPy's and torch's generators."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
