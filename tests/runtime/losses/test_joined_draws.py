"""A loss on the whole batch must see the same random numbers as the layers have."""

import random

import pytest
import torch
from oracle import pipeline, rows
from torch import nn


class Identity(nn.Module):
    """Its loss mixes the rows, and is 0 only if the layers have had the same noise as the loss."""

    def __init__(self, noisy):
        super().__init__()
        self.noisy, self.blocks = noisy, nn.ModuleList(nn.Linear(6, 6, bias=False) for _ in range(2))
        for block in self.blocks:
            nn.init.eye_(block.weight)

    def forward(self, x):
        x = self.noisy(x)
        output = self.blocks[1](self.blocks[0](x))
        return (output @ output.T - x @ x.T).square().mean()


@pytest.mark.parametrize(
    "noisy", [lambda x: x + torch.randn_like(x), nn.Dropout(0.5), lambda x: x * random.random()], ids=range(3)
)
def test_noise_for_both_the_layers_and_the_loss_keeps_the_batch_whole(noisy):
    with pipeline(Identity(noisy), loss_fn=None) as pipe, pytest.warns(UserWarning, match="one microbatch"):
        assert pipe.forward_backward(rows(16)[0]).loss == pytest.approx(0, abs=1e-20)
