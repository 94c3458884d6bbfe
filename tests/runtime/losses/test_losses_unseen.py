"""Test losses and layers that look like sums over rows on the probe's few rows, but are not."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import Function, assert_matches, pipeline, plain
from torch import nn
from torch.nn.utils import rnn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import stagewise as sw
from stagewise.runtime.probing import experiment as experiments
from stagewise.runtime.tracing.no_randomness import NoRandomness


def row_losses(output, labels):
    return F.cross_entropy(output, labels % 4, reduction="none")


def mined_pairs(output, labels):
    first, second = ((labels[:, None] == labels[None]).triu(1)).nonzero().T
    if not len(first):
        return output.sum() * 0
    return (output[first] - output[second]).square().mean()


def guarded_pairs(output, labels):
    same = (labels[:, None] == labels[None]).triu(1)
    return row_losses(output, labels).mean() + (torch.cdist(output, output)[same].mean() if same.any() else 0)


def grouped_in_python(output, labels):
    listed = labels.tolist()
    return (row_losses(output, labels) * torch.tensor([1 / listed.count(label) for label in listed])).mean()


def weights_from_numpy(output, labels):
    return (row_losses(output, labels) / torch.from_numpy(np.bincount(labels.numpy())[labels.numpy()])).mean()


def trimmed(output, labels):
    values, dropped = row_losses(output, labels), len(output) // 10
    return (values.sum() - values.topk(dropped).values.sum()) / (len(values) - dropped)


def normalised_gradient(output, labels):
    output = output * 1
    if output.requires_grad:
        output.register_hook(lambda gradient: gradient / gradient.norm())
    return row_losses(output, labels).mean()


def invariance_penalty(output, labels):
    scale = torch.ones((), requires_grad=True)
    return torch.autograd.grad(row_losses(output * scale, labels).mean(), scale, create_graph=True)[0].square()


def over_itself(output, labels):
    loss = row_losses(output, labels).mean()
    return loss / loss.detach()


LOSSES = {
    **{loss.__name__: loss for loss in (mined_pairs, guarded_pairs, grouped_in_python, weights_from_numpy, trimmed)},
    **{loss.__name__: loss for loss in (normalised_gradient, invariance_penalty, over_itself)},
    "at least one": lambda output, labels: row_losses(output, labels).sum() / max(1, len((labels % 7 == 3).nonzero())),
    "at least eight": lambda output, labels: row_losses(output, labels).sum() / max(len(labels), 8),
    "the first eight": lambda output, labels: row_losses(output, labels)[:8].mean(),
    "only if many": lambda output, labels: (
        row_losses(output, labels).mean() + (output.square().mean() if len(output) >= 8 else 0)
    ),
}


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.filterwarnings("error:The batch runs as one")
def test_a_loss(name, large, monkeypatch):
    """The first batch has no two rows of one class, and in the second they are in different microbatches."""
    if large:  # as for a model that is too large to be probed on the whole batch
        monkeypatch.setattr(experiments, "_affordable", lambda forward, rows: 128 * (not forward.trace.units.get("2")))
    model, loss_fn = plain([nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 4)]), LOSSES[name]
    with pipeline(model, loss_fn=loss_fn) as pipe:
        for labels in (torch.arange(24), torch.arange(24) % 12):
            x = torch.randn(24, 6)
            assert_matches(pipe, model, loss_fn(model(x), labels), x, target=labels)


def test_a_later_batch_with_more_rows_is_probed():
    model, loss_fn = plain([nn.Linear(6, 6), nn.Linear(6, 4)]), LOSSES["only if many"]
    with pipeline(model, loss_fn=loss_fn, microbatches=2) as pipe:
        for count in (4, 12):
            x, labels = torch.randn(count, 6), torch.arange(count)
            assert_matches(pipe, model, loss_fn(model(x), labels), x, target=labels)


def test_a_loss_that_squeezes_gets_no_microbatch_of_one_row():
    def loss_fn(output, target):
        return F.binary_cross_entropy_with_logits(output.squeeze(), target)

    model = plain([nn.Linear(6, 6), nn.Linear(6, 1)])
    with pipeline(model, loss_fn=loss_fn) as pipe:
        for count in (16, 9, 3, 2):
            x, y = torch.randn(count, 6), torch.rand(count)
            assert_matches(pipe, model, loss_fn(model(x), y), x, target=y)


def with_capacity(x):
    """This layer acts like a router that drops the rows beyond an expert's capacity, which has a minimum."""
    chosen = x[:, :1] > 0
    return x * (~chosen | (chosen.cumsum(0) <= max(5, len(x) // 4)))


def with_a_hook(x):
    x = x.tanh()
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient / gradient.norm())
    return x


@pytest.mark.parametrize("layer", [with_capacity, with_a_hook, lambda x: x - x.mean(0) + x.mean(0).detach()])
def test_a_layer_that_mixes_only_many_rows_or_only_gradients(layer):
    model, x, y = plain([nn.Linear(6, 6), Function(layer), nn.Linear(6, 6)]), torch.randn(24, 6), torch.randn(24, 6)
    with pipeline(model) as pipe, pytest.warns(UserWarning, match="unit 1 mixes the rows"):
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.recurrent, self.head = nn.Linear(6, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 4)

    def forward(self, x, lengths, labels):
        packed = rnn.pack_padded_sequence(self.encoder(x), lengths, batch_first=True, enforce_sorted=False)
        scores = self.head(rnn.pad_packed_sequence(self.recurrent(packed)[0], batch_first=True)[0])
        valid = torch.arange(scores.shape[1]) < lengths[:, None]
        return F.cross_entropy(scores[valid], labels[:, : scores.shape[1]][valid])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.filterwarnings("ignore:The batch runs as one")
def test_packed_sequences(seed):
    torch.manual_seed(seed)
    model, batch = Tagger(), (torch.randn(16, 7, 6), torch.randint(1, 8, (16,)), torch.randint(4, (16, 7)))
    with pipeline(model, "auto", loss_fn=None) as pipe:
        assert_matches(pipe, model, model(*batch), *batch)


class TwoViews(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(6, 8), nn.Linear(8, 4)

    def forward(self, first, second):
        first, second = self.head(self.encoder(torch.cat([first, second])).tanh()).chunk(2)
        return F.cross_entropy(first @ second.T, torch.arange(len(first)))


def test_two_views_that_are_encoded_together_stay_pipelined():
    model, batch = TwoViews(), (torch.randn(16, 6), torch.randn(16, 6))
    with pipeline(model, loss_fn=None, microbatches=4) as pipe:
        assert_matches(pipe, model, model(*batch), *batch)


def test_a_step_is_refused_if_the_model_fails_in_the_probe_alone():
    def shy(x):
        if any(isinstance(mode, NoRandomness) for mode in _get_current_dispatch_mode_stack()):
            raise ValueError("not while watched")
        return x

    with pipeline([nn.Linear(6, 4), shy], loss_fn=LOSSES["at least eight"], microbatches=2) as pipe:
        with pytest.raises(sw.ConfigError, match=r"cannot find out how the loss adds up.*not while watched"):
            pipe.forward_backward(torch.randn(8, 6), target=torch.arange(8))
        assert not pipe.gradients()
