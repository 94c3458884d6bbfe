"""Models with a wide output layer, and the things that people do with its logits."""

from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from stagewise.runtime.autograd import chunked_loss, output_layer

CLASSES = 31


def chunk_small_heads(monkeypatch):
    monkeypatch.setattr(output_layer, "SMALLEST", 0)
    monkeypatch.setattr(chunked_loss, "_FEWEST_ROWS", 7)
    monkeypatch.setattr(chunked_loss, "_PIECES", 5)


class Head(nn.Module):
    """Calls `loss(module, logits, labels)` between its units."""

    def __init__(self, loss, width=6, bias=True):
        super().__init__()
        self.first, self.body = nn.Linear(6, 6), nn.Linear(6, width)
        self.head, self.loss = nn.Linear(width, CLASSES, bias), loss

    def forward(self, x, labels):
        return self.loss(self, self.head(self.body(self.first(x).tanh())), labels)


def tokens(rows=4, length=11):
    x, labels = torch.randn(rows, length, 6), torch.randint(CLASSES, (rows, length))
    labels[0, 2:] = -100
    return x, labels


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def class_weights(logits):
    return torch.arange(1, CLASSES + 1, dtype=logits.dtype, device=logits.device)


def masked_mean(_, logits, labels):
    mask = labels > 3
    return (F.cross_entropy(logits.permute(0, 2, 1), labels, reduction="none") * mask).sum() / mask.sum()


def keeping(module, logits, labels):
    module.latest = logits
    return flat(logits, labels)


def hooking_afterwards(_, logits, labels):
    loss = flat(logits, labels)
    if logits.requires_grad:
        logits.register_hook(lambda gradient: 2 * gradient)
    return loss


def penalising(_, logits, labels):
    loss = flat(logits, labels, reduction="sum")
    if not loss.requires_grad:
        return loss
    return loss + torch.autograd.grad(loss, logits, create_graph=True)[0].square().sum()


def penalising_the_weight(module, logits, labels):
    loss = flat(logits, labels, reduction="sum")
    return loss + torch.autograd.grad(loss, module.head.weight, create_graph=True)[0].sum(0).square().sum()


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, tensor: 2 * tensor)


CHUNKED = {
    "plain": lambda _, logits, labels: F.cross_entropy(logits.view(-1, CLASSES), labels.view(-1)),
    "transposed": lambda _, logits, labels: F.cross_entropy(logits.transpose(1, 2), labels),
    "shifted": lambda _, logits, labels: flat(logits[..., :-1, :].contiguous().double(), labels[:, 1:]),
    "soft-capped": lambda _, logits, labels: flat(torch.tanh(logits / 3) * 3, labels),
    "ends in tanh": lambda _, logits, labels: flat((2 * logits).tanh(), labels),
    "selected": lambda _, logits, labels: F.cross_entropy(logits[labels > 3], labels[labels > 3]),
    "summed": lambda _, logits, labels: flat(logits, labels.clamp(min=0), reduction="sum", ignore_index=0) / 7,
    "smoothed": lambda _, logits, labels: flat(logits, labels, label_smoothing=0.1),
    "weighted": lambda _, logits, labels: flat(logits, labels, weight=class_weights(logits)),
    "both": lambda _, logits, labels: flat(logits * 2, labels, weight=class_weights(logits), label_smoothing=0.2),
    "masked mean": masked_mean,
    "perplexity": lambda _, logits, labels: flat(logits, labels).exp(),
}
WHOLE = {
    "read before": lambda _, logits, labels: logits.logsumexp(-1).square().mean() + flat(logits, labels),
    "read after": lambda _, logits, labels: flat(logits, labels) + logits.logsumexp(-1).square().mean(),
    "two losses": lambda _, logits, labels: flat(logits, labels) + flat(logits, labels.flip(1)),
    "some classes": lambda _, logits, labels: flat(logits[..., 1:], labels.clamp(max=9)),
    "probabilities": lambda _, logits, labels: F.cross_entropy(logits.flatten(0, 1), logits.flatten(0, 1).softmax(1)),
    "in place": lambda _, logits, labels: flat(logits[:].mul_(2) + logits, labels),
    "custom function": lambda _, logits, labels: flat(Doubled.apply(logits), labels),
    "checkpointed": lambda _, logits, labels: checkpoint(flat, logits, labels, use_reentrant=False),
    "kept": keeping,
    "hooked afterwards": hooking_afterwards,
    "gradient of the logits": penalising,
    "gradient of the weight": penalising_the_weight,
}


def ways_of(call):
    """Return the ways in which a call has computed a chunked loss. A mock would keep the arguments' graphs alive."""
    ways = set()

    def noting(function, way):
        apply = function.apply
        return mock.patch.object(function, "apply", lambda *arguments: ways.add(way) or apply(*arguments))

    with noting(chunked_loss._InBlocks, "in blocks"), noting(chunked_loss._InPlace, "in place"):
        call()
    return ways
