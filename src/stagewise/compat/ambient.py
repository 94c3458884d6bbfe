"""What the originals' layers get from the caller's process, and a pipeline's layers do not."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


class Autocast:
    """The caller's, as it is now. A pipeline refuses it around a call, so it is lifted there and resumed for layers."""

    def __init__(self) -> None:
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        self._dtypes = {kind: torch.get_autocast_dtype(kind) for kind in kinds}

    def lifted(self) -> contextlib.AbstractContextManager[None]:
        return self._set(False) if self._dtypes else contextlib.nullcontext()

    def resumed(self) -> contextlib.AbstractContextManager[None]:
        return self._set(True) if self._dtypes else contextlib.nullcontext()

    @contextlib.contextmanager
    def _set(self, enabled: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for kind, dtype in self._dtypes.items():
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield


class Drawing(nn.Module):
    """A pipeline's draws move on only with training, but these programs may draw without gradients too."""

    _evaluations = 0

    def vary_draws(self) -> None:
        if not torch.is_grad_enabled():
            self._evaluations += 1
            seed = torch.initial_seed() + self._evaluations
            torch.default_generator.manual_seed(seed)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed(seed)
