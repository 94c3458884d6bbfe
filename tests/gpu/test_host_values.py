"""Outer code that reads its batch gets the answers that the GPU would give, with and without CUDA graphs."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches, mlp, pipeline, rows
from torch import nn


def changed_through_data(x, counts):
    counts.data.clamp_(max=3)
    return x * counts.max().item()


def given_other_data(x, counts):
    counts.data = counts.data * 0 + 1
    return x * counts.max().item()


def changed_through_its_base(x, counts):
    column = counts[:, None]
    counts.zero_()
    return x * (1 + column.max().item())


def made_on_a_device_that_is_text(x, counts):
    mask = torch.arange(6, device=str(x.device)) < counts[:, None]
    return x if mask.all() else x * mask


def made_from_a_list_that_changes(x, counts):
    shape = [1]
    ones = counts.new_ones(shape)
    shape[0] = 5
    return x * ones.sum().item()


def picked_by_an_array_that_changes(x, counts):
    index = np.array([1])
    picked = torch.arange(6, device=x.device)[index]
    index += 3
    return x * picked.sum().item()


def picked_by_a_list(x, counts):
    return x * torch.arange(6, device=x.device)[[1, 2]].sum()


class Reading(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.blocks, self.read = nn.ModuleList(mlp(4)), read

    def forward(self, x, counts):
        x = self.read(x, counts)
        for block in self.blocks:
            x = block(x)
        return x


@pytest.mark.parametrize(
    "read",
    [
        changed_through_data,
        given_other_data,
        changed_through_its_base,
        made_on_a_device_that_is_text,
        made_from_a_list_that_changes,
        picked_by_an_array_that_changes,
        picked_by_a_list,
    ],
)
@pytest.mark.parametrize("graphs", [False, True])
def test_a_value(read, graphs):
    model, counts = Reading(read), torch.tensor([4, 5] * 4)
    with pipeline(model, device="cuda", microbatches=2, cuda_graphs=graphs) as pipe:
        for x, y in (rows() for _ in range(3)):
            assert_matches(pipe, model, F.mse_loss(model(x, copy.deepcopy(counts)), y), x, counts, target=y)


class Annealed(nn.Module):
    """It reads the batch within the code of its loss, which the objective watches."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(mlp(4))

    def forward(self, x, labels, temperature):
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(x / temperature.item(), labels)


def test_a_value_that_the_loss_reads_is_not_built_into_a_graph():
    model = Annealed()
    with pipeline(model, loss_fn=None, device="cuda", microbatches=4, cuda_graphs=True) as pipe:
        for temperature in torch.tensor([2.0, 2.0, 2.0, 0.5]):
            arguments = rows()[0], torch.randint(6, (8,)), temperature
            assert_matches(pipe, model, model(*arguments), *arguments)
