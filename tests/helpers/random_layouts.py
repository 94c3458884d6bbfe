"""Train one model under a seeded series of random layouts, with a checkpoint between each two and faults within.

All processes of a job draw the same numbers. `make` builds the pipeline, so that this runs inline and in processes.
"""

import copy
import itertools
import os
import random
import re
import threading
from collections.abc import Iterator
from typing import ClassVar

import torch
from cases import token_loss
from grids import SHARDS, adam, padded, resharding, step_plain
from mixtures import Mlps
from oracle import SCHEDULES, assert_same
from torch import nn

import stagewise as sw

TENSOR_PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise", "head": "colwise_gather_output"}


class Fault:
    """Raises on one worker, when it has passed a block's middle so many times, forwards or backwards."""

    countdown: ClassVar[dict[str, Iterator[int]]] = {}

    @classmethod
    def passed(cls, _=None):
        worker = os.environ.get("RANK") or threading.current_thread().name.removeprefix("rank ")
        if worker in cls.countdown and next(cls.countdown[worker]) == 0:
            raise ArithmeticError("injected")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(7, 12), nn.Linear(12, 7)
        self.rare, self.never = nn.Linear(7, 7), nn.Linear(7, 7)
        self.scale, self.frozen = nn.Parameter(torch.ones(())), nn.Parameter(torch.randn(7), requires_grad=False)

    def forward(self, x, is_rare):
        hidden = self.up(x).tanh()
        Fault.passed()
        if hidden.requires_grad:
            hidden.register_hook(Fault.passed)
        x = x + self.scale * self.down(hidden) * self.frozen
        return torch.where(is_rare[:, None, None], self.rare(x), x) if is_rare.any() else x


class FaultyMlps(Mlps):
    def compute(self, tokens, counts):
        Fault.passed()
        return super().compute(tokens, counts) / 20


class MixtureBlock(Block):
    """Its experts run only for the rare rows, so the replicas call them unequally often."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(7, 12), FaultyMlps(12, 7)

    def forward(self, x, is_rare):
        if is_rare.any():
            weights, index = self.router(x).softmax(-1).topk(2)
            x = x + self.experts(x, index, weights) * is_rare[:, None, None]
        return super().forward(x, is_rare)


class Tower(nn.Module):
    """Its sizes divide unevenly. Some parameters are tied, frozen, unused, or used only for a few rows."""

    def __init__(self, block=Block):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(12, 7), nn.ModuleList(block() for _ in range(8))
        self.head = nn.Linear(7, 12)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, tokens[:, 0] < 2)
        return self.head(x)


def random_layout(rng, workers):
    ranks = rng.choice([ranks for ranks in (1, 2, 2, 3, 4) if workers % ranks == 0 and ranks < workers])
    slices = rng.choice([slices for slices in (1, 1, 2, 3, 4) if workers // ranks % slices == 0])
    return {
        "ranks": ranks,
        "replicas": workers // ranks // slices,
        "tensor_parallel": slices,
        "tensor_plan": TENSOR_PLAN,
        "shard": rng.choice(SHARDS),
        "schedule": rng.choice(SCHEDULES),
        "recompute": rng.choice(["never", "never", "always", "offload"]),
        "microbatches": rng.randint(1, 4),
    }


def train(seed, make, folder, workers, layouts=4, experts=False):
    """Return the number of faults that struck. `workers` lists the sizes of job to choose from."""
    rng, faults = random.Random(seed), 0
    torch.manual_seed(seed)
    model = Tower(MixtureBlock if experts else Block)
    fresh, optimizer = copy.deepcopy(model), adam(model.parameters())
    for position in range(layouts):
        size = rng.choice(workers)
        layout, reshard = random_layout(rng, size), rng.choice([0, 2, 16])
        if experts:
            replicas = size // layout["ranks"]
            counts = [count for count in (2, 3, 4, 6) if replicas % count == 0]
            layout |= {"replicas": replicas, "tensor_parallel": 1, "expert_parallel": rng.choice(counts)}
        with resharding(reshard), make(fresh, loss_fn=token_loss, optimizer=adam, clip_norm=0.05, **layout) as pipe:
            if position:
                pipe.load(folder)
            for turn in range(4):
                victim = rng.randrange(size) if turn % 2 == position % 2 else None
                faults += not _accumulate(pipe, model, padded(rng.randint(1, 9)), victim, rng.randrange(8))
                pending = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
                assert_same(pipe.gradients(), pending)
                if turn == 1:
                    pipe.optimizer_step()
                    step_plain(model, optimizer, torch.zeros((), requires_grad=True))
            assert_same(pipe.state_dict(), model.state_dict())
            pipe.save(folder)
    return faults


def _accumulate(pipe, model, batch, victim, countdown):
    """Add a batch's gradients to the pipeline's and the model's. Return False if the pipeline failed at that."""
    x, y = batch
    Fault.countdown = {str(victim): itertools.count(countdown, -1)}
    try:
        pipe.forward_backward(x, target=y)
    except sw.PipelineError as error:
        assert re.search(f"Rank {victim} failed in .*injected", str(error)), error
        return False
    finally:
        Fault.countdown = {}
    token_loss(model(x), y).backward()
    return True
