"""What an unmodified model costs: the same GPT as a list and as an ordinary module, taking turns on 2 ranks."""

import statistics
import time

import torch
from torch import nn

import stagewise as sw
from stagewise.cli.gpt import Block, next_character_loss

WIDTH, BLOCKS, VOCABULARY, TOKENS, MICROBATCHES, WARM_UP, ROUNDS = 256, 7, 2048, 128, 4, 5, 60


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(WIDTH, 4) for _ in range(BLOCKS))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


model, text = GPT(), torch.randint(VOCABULARY, (MICROBATCHES, TOKENS + 1))
options = {
    "ranks": 2,
    "microbatches": MICROBATCHES,
    "schedule": "zb_v",
    "split": [3, 3, 1, 3],  # the same plan for both, so that only the front end differs
    "loss_fn": next_character_loss,
    "optimizer": lambda parameters: torch.optim.AdamW(parameters, lr=1e-4, fused=True),
}
layers = [model.embedding, *model.blocks, model.norm, model.head]
with sw.Pipeline(layers, **options) as listed, sw.Pipeline(model, **options) as unmodified:
    times = {listed: [], unmodified: []}
    for _ in range(WARM_UP + ROUNDS):
        for pipe, own in times.items():
            start = time.perf_counter()
            pipe.train_step(text[:, :-1], target=text[:, 1:])
            own.append(time.perf_counter() - start)
as_list, as_module = (own[WARM_UP:] for own in times.values())
ratio = statistics.median(b / a for a, b in zip(as_list, as_module, strict=True))
print(f"list {1e3 * statistics.median(as_list):.1f} ms, module {1e3 * statistics.median(as_module):.1f} ms")
print(f"the module's step over the list's just before it, median: {ratio:.3f}")
