"""A plain training loop on the unsplit model, beside which a pipeline trains."""

import copy
import itertools

import pytest
import torch
from cases import language_model, token_loss, tokens
from grids import SHARDS
from oracle import assert_same, pipeline, plain
from torch import nn

GRIDS = [{"ranks": 3}, *({"replicas": 2, "shard": shard} for shard in SHARDS)]
SLICED = {"tensor_parallel": 2, "tensor_plan": {"*.up": "colwise", "*.down": "rowwise"}}
on_grids = pytest.mark.parametrize("grid", GRIDS, ids=lambda grid: "-".join(map(str, grid.values())))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 8), nn.Linear(8, 6)

    def forward(self, x):
        return self.down(self.up(x).tanh())


def tied_model():
    embedding, *_, head = language_model(tied=True)
    return nn.Sequential(embedding, Block(), Block(), Block(), head)


def batch():
    return tokens(6, 3), tokens(6, 3)


class Loop:
    """Has its own copy of the model, and takes the same options as the pipelines that it makes."""

    def __init__(self, model=None, **options):
        self.original, self.options = plain(model or tied_model()), options
        self.model = copy.deepcopy(self.original)
        built = options["optimizer"](self._groups())
        self.optimizers = built if isinstance(built, list | tuple) else [built]
        self.schedulers = list(map(options["lr_scheduler"], self.optimizers)) if "lr_scheduler" in options else []

    def _groups(self):
        if "param_groups" not in self.options:
            return list(self.model.parameters())
        rule = self.options["param_groups"]
        return [{"params": [p], **rule(name, p)} for name, p in self.model.named_parameters()]

    def pipeline(self, **options):
        return pipeline(self.original, **{"loss_fn": token_loss, "microbatches": 2} | self.options | options)

    def step(self, x, y):
        token_loss(self.model(x), y).backward()
        for stepper in itertools.chain(self.optimizers, self.schedulers):
            if not isinstance(stepper, torch.optim.lr_scheduler.ReduceLROnPlateau):
                stepper.step()
        self.model.zero_grad()

    def train_with(self, pipe, steps=2):
        for _ in range(steps):
            x, y = batch()
            self.step(x, y)
            pipe.train_step(x, target=y)

    def assert_same_weights(self, pipe):
        assert_same(pipe.state_dict(), self.model.state_dict())
