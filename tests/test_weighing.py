"""However the loss averages, uneven microbatches must give the whole batch's result."""

import functools

import pytest
import torch
import torch.nn.functional as F
from cases import language_model, token_loss, tokens
from oracle import assert_matches, check, mlp, pipeline, plain, rows
from torch import nn

import stagewise as sw


def padded(ignore=-100):
    """The first microbatch has no padding, the second no label, and the third loses one in the shift."""
    labels = torch.randint(1, 11, (9, 7))
    return labels.masked_fill(torch.arange(7) >= torch.tensor([7, 7, 7, 0, 0, 1, 5, 0, 2])[:, None], ignore)


def channels_first(loss):
    return lambda logits, labels: loss(logits.transpose(1, 2), labels)


def masked_by_hand(logits, labels):
    picked = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return -(picked * (labels >= 0)).sum() / (labels >= 0).sum()


CLASSES = torch.linspace(0.1, 3, 11, dtype=torch.float64)
LOSSES = {
    "plain": (token_loss, -100),
    "shifted": (lambda out, y: token_loss(out[:, :-1], y[:, 1:]), -100),
    "shifted by padding": (lambda out, y: token_loss(out, F.pad(y, (0, 1), value=-100)[..., 1:].contiguous()), -100),
    "own index": (channels_first(nn.CrossEntropyLoss(ignore_index=0)), 0),
    "class weights": (channels_first(nn.CrossEntropyLoss(CLASSES, label_smoothing=0.1)), -100),
    "nll": (channels_first(lambda out, y: F.nll_loss(out.log_softmax(1), y, CLASSES, ignore_index=0)), 0),
    "sum": (channels_first(nn.CrossEntropyLoss(reduction="sum")), -100),
    "own division": (lambda out, y: F.cross_entropy(out.mT, y, ignore_index=0, reduction="sum") / (y > 0).sum(), 0),
    "by hand": (masked_by_hand, -100),
    "labels made inside": (lambda out, y: token_loss(out, y.masked_fill(y == 0, -100)), 0),
    "labels changed in place": (lambda out, y: token_loss(out, y.clone().masked_fill_(y == 0, -100)), 0),
    "labels picked out": (lambda out, y: F.cross_entropy(out[y > 0], y[y > 0]), 0),
    "two means": (lambda out, y: token_loss(out, y) + 2 * token_loss(out[:, 2:], y[:, :-2].flip(1)), -100),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("recompute", ["never", "always"])
def test_token_losses(name, recompute):
    loss_fn, ignore = LOSSES[name]
    options = {"loss_fn": loss_fn, "microbatches": 4, "recompute": recompute}
    plan = check(language_model(), tokens(9, 7), padded(ignore), "zb_v", **options)
    assert ("extra forward" in str(plan)) == name.startswith(("labels", "two"))


@pytest.mark.parametrize(
    "loss_fn",
    [nn.MSELoss(), nn.L1Loss(reduction="sum"), functools.partial(F.huber_loss, reduction="sum"), nn.CrossEntropyLoss()],
)
def test_losses_over_rows(loss_fn):
    check(mlp(), *rows(7), loss_fn=loss_fn, microbatches=3)


def test_the_models_own_loss_on_labels_that_travel_with_it():
    class First(nn.Embedding):
        def forward(self, ids, labels):
            return super().forward(ids), labels

    class Last(nn.Linear):
        def forward(self, value):
            return token_loss(super().forward(value[0])[:, :-1], value[1][:, 1:])

    model, x, y = plain([First(11, 6), Last(6, 11)]), tokens(9, 7), padded()
    with pipeline(model, loss_fn=None, microbatches=4) as pipe:
        loss = model[1](model[0](x, y))
        assert pipe.eval_step(x, y).loss == pytest.approx(loss.item())
        assert_matches(pipe, model, loss, ids=x, labels=y)


def test_loss_weight():
    def loss_fn(out, target):
        return ((out - target["y"]).square() * target["mask"]).sum() / target["mask"].sum()

    (x, y), mask = rows(), torch.arange(6) < torch.tensor([6, 5, 0, 0, 1, 1, 2, 6])[:, None]
    options = {"loss_fn": loss_fn, "microbatches": 4}
    check(mlp(), x, {"y": y, "mask": mask}, loss_weight=lambda target: target["mask"].sum(), **options)
    with pytest.raises(sw.ConfigError, match="loss_weight returned -1"):
        check(mlp(), x, {"y": y, "mask": mask}, loss_weight=lambda target: -1, **options)


def test_a_batch_without_a_label_makes_no_nan():
    with pipeline(language_model(), loss_fn=token_loss) as pipe:
        assert pipe.forward_backward(tokens(4, 3), target=torch.full((4, 3), -100)).loss == 0
        assert pipe.gradients() == {}


@pytest.mark.parametrize("name", LOSSES)
def test_the_same_losses_within_a_modules_forward(name):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = plain(language_model())

        def forward(self, ids, labels):
            return {"loss": LOSSES[name][0](self.layers(ids), labels)}

    model, x, y = Model(), tokens(9, 7), padded(LOSSES[name][1])
    with pipeline(model, "zb_v", loss_fn=None, microbatches=4) as pipe:
        assert_matches(pipe, model, model(x, y)["loss"], x, labels=y)
