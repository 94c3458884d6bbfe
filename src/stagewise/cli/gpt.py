"""The small character-level GPT and the training text of the demo and the benchmarks."""

from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY = 128  # ASCII


class Embedding(nn.Module):
    """Embeds the tokens and adds learned position embeddings."""

    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(length, width))

    def forward(self, ids: Tensor) -> Tensor:
        return self.tokens(ids) + self.positions[: ids.shape[1]]


class Block(nn.Module):
    """A pre-norm transformer block with causal self-attention."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        rows, length, width = x.shape
        query, key, value = self.project(x).view(rows, length, 3 * self.heads, -1).transpose(1, 2).chunk(3, dim=1)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).reshape(rows, length, width))
        return x + self.mlp(x)


def gpt(blocks: int, width: int, length: int) -> nn.Sequential:
    """Return a GPT with `blocks` transformer blocks, for sequences of up to `length` characters."""
    head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))
    return nn.Sequential(Embedding(width, length), *(Block(width, width // 32) for _ in range(blocks)), head)


def next_character_loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def batches(rows: int, length: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield (inputs, target) for ever: random passages of Python's reference manual, and the same shifted by one."""
    text = torch.tensor(list("\n".join(topics.values()).encode("ascii", "ignore")))
    windows = text.unfold(0, length + 1, 1)
    generator = torch.Generator().manual_seed(0)
    while True:
        chosen = windows[torch.randint(len(windows), (rows,), generator=generator)]
        yield chosen[:, :-1], chosen[:, 1:]
