"""The tiny model that the checks train, and its data."""

import weakref

import torch
from torch import Tensor, nn

from stagewise.cli.gpt import VOCABULARY, Embedding

TENSOR_PLAN = {"*.up": "colwise", "*.down": "rowwise"}

freed: list[bool] = []

_WIDTH = 32
_LENGTH = 16


class Block(nn.Module):
    """A residual MLP. With `watch_offloading`, its backward notes in `freed` whether an activation was offloaded."""

    def __init__(self, hidden: int, watch_offloading: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(_WIDTH)
        self.up = nn.Linear(_WIDTH, hidden)
        self.down = nn.Linear(hidden, _WIDTH)
        self.watch_offloading = watch_offloading

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.down(nn.functional.gelu(self.up(self.norm(x))))
        if self.watch_offloading and x.requires_grad:
            saved = x.repeat(64, 1, 1, 1)  # Even one row is now above the 64 KiB from which tensors are offloaded.
            storage = weakref.ref(saved.untyped_storage())
            x = x + saved.sin().mean(0)
            # Backward needs its values, so its memory is free by then only if they have been copied elsewhere.
            x.register_hook(lambda _: freed.append(storage() is None))
        return x


def tiny_model(blocks: int, tensor_parallel: int = 1, watch_offloading: bool = False) -> nn.Sequential:
    """Return a language model, which is the same in every process."""
    torch.manual_seed(0)
    middle = [Block(64 * tensor_parallel, watch_offloading) for _ in range(blocks)]
    return nn.Sequential(Embedding(_WIDTH, _LENGTH), *middle, nn.Linear(_WIDTH, VOCABULARY))


def batch(rows: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return random inputs and their targets."""
    tokens = torch.randint(VOCABULARY, (rows, _LENGTH + 1), generator=torch.Generator().manual_seed(seed))
    return tokens[:, :-1], tokens[:, 1:]
