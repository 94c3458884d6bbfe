"""The unsplit model as the oracle, and the small models that many tests share."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stagewise as sw
from stagewise.plan.named import RECIPES

SCHEDULES = ["auto", *RECIPES]
_USUAL = {*zip(SCHEDULES, itertools.cycle((4, 2))), *itertools.product(("auto", "1f1b", "zb_v"), (2, 4))}
LAYOUTS = [
    pytest.param(*layout, marks=() if layout in _USUAL else pytest.mark.thorough)
    for layout in itertools.product(SCHEDULES, (2, 4))
]
everywhere = pytest.mark.parametrize(("schedule", "ranks"), LAYOUTS)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def plain(model):
    if isinstance(model, nn.Module):
        return model
    return nn.Sequential(*(layer if isinstance(layer, nn.Module) else Function(layer) for layer in model))


def as_graph(layers):
    graph = sw.Graph()
    node = graph.input()
    for layer in layers:
        node = graph.add(layer, node)
    return graph


def dense(width=6):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh())


def mlp(count=8, width=6):
    return [dense(width) for _ in range(count)]


def rows(count=8, width=6):
    return torch.randn(count, width), torch.randn(count, width)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def pipeline(model, schedule="1f1b", ranks=2, **options):
    """Unless told otherwise: inline, and with a uniform split, so that a test knows where its cuts are."""
    defaults = {"launch": "inline", "device": "cpu", "loss_fn": F.mse_loss, "timeout": 60}
    split = "auto" if schedule == "auto" else "uniform"
    return sw.Pipeline(model, schedule=schedule, ranks=ranks, **defaults | {"split": split} | options)


def gradients_of(model, loss):
    model.zero_grad()
    if loss.requires_grad:
        loss.backward()
    found = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    model.zero_grad()
    return found


def assert_same(got, expected, exact=False):
    assert list(got) == list(expected)
    tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-9, "atol": 1e-12}
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            message = lambda text, name=name: f"{name}: {text}"  # noqa: E731
            torch.testing.assert_close(got[name].to_dense(), value.to_dense().cpu(), **tolerance, msg=message)
        else:
            assert got[name] == value, name


def assert_matches(pipe, model, loss, *args, **kwargs):
    """`loss` is the unsplit `model`'s. Compare it and every raw gradient with the pipeline's."""
    pipe.zero_grad()
    result = pipe.forward_backward(*args, **kwargs)
    assert result.loss == pytest.approx(loss.item(), rel=1e-9, abs=1e-12)
    assert_same(pipe.gradients(), gradients_of(model, loss))
    return result


def check(layers, x, y, *layout, loss_fn=F.mse_loss, **options):
    """One step of a new pipeline against the whole batch."""
    model = plain(layers)
    with pipeline(layers, *layout, loss_fn=loss_fn, **options) as pipe:
        assert_matches(pipe, model, loss_fn(model(copy.deepcopy(x)), y), x, target=y)
        return pipe.plan
