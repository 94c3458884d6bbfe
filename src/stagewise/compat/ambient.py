"""Give layers the caller's autocast settings and fresh random numbers, as the original libraries do.

Those libraries run layers directly in the caller's context, whereas a `sw.Pipeline` isolates its layers from it.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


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


class Drawing(nn.Module):
    """A base for layers whose random numbers must differ from one evaluation to the next.

    A pipeline's RNG key advances only with training, so every evaluation would draw the same numbers. Programs for
    the original libraries may draw random numbers without gradients too, and expect new ones each time.
    """

    _evaluations = 0

    def vary_draws(self) -> None:
        """Reseed torch's generators if gradients are disabled. Call this at the start of `forward`."""
        if not torch.is_grad_enabled():
            self._evaluations += 1
            seed = torch.initial_seed() + self._evaluations
            torch.default_generator.manual_seed(seed)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed(seed)
