"""Sample each row's tokens with random numbers of its own, so that they do not depend on the rows around it."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stagewise import private
from stagewise.model.randomness import RngKey
from stagewise.utils import accelerator


class KeyedSampling(TorchFunctionMode):
    """While entered, replaces the draws of one token for each row by `torch.multinomial`.

    A draw depends on the key, on how many came before it, and on the row's index in the whole batch. This group's rows
    begin at `first_row`.
    """

    def __init__(self, rng_key: RngKey, first_row: int) -> None:
        super().__init__()
        self._rng_key, self._first_row, self._draws = rng_key, first_row, 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.multinomial and kwargs == {"num_samples": 1} and args[0].ndim == 2:
            self._draws += 1
            return sample(args[0], self._rng_key.seed(f"draw {self._draws}"), self._first_row)
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Leave `KeyedSampling` for the block, since a torch function mode slows every operation."""
    mode = private.innermost_mode()
    if not isinstance(mode, KeyedSampling):
        yield
        return
    mode.__exit__(None, None, None)
    try:
        yield
    finally:
        mode.__enter__()


def sample(probabilities: Tensor, seed: int, first_row: int) -> Tensor:
    """Return a column with one index for each row, drawn from that row's probabilities.

    The index with the largest ratio of probability to exponential noise wins. A cumulative sum would be simpler, but
    it is not deterministic on a GPU, and rounding in one probability would move all later ones. To need little noise,
    a first race chooses a block of indices, and a second one chooses within it.
    """
    rows, classes = probabilities.shape
    side = math.isqrt(classes - 1) + 1
    blocks = F.pad(probabilities, (0, side * side - classes)).view(rows, side, side)
    totals = blocks.sum(-1)
    torch.multinomial(totals, 1)  # this raises torch's own error for NaN or infinity
    bits = np.random.PCG64(seed).advance(first_row * 2 * side)
    noise = torch.from_numpy(-np.log(np.random.Generator(bits).random((2 * rows, side))))
    noise = accelerator.staged(noise, totals.device).to(totals.device, non_blocking=True).view(rows, 2, side)
    block = (totals / noise[:, 0]).argmax(-1)
    within = (blocks[torch.arange(rows, device=block.device), block] / noise[:, 1]).argmax(-1)
    return (block * side + within).unsqueeze(1)
