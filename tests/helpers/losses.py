"""Losses as people write them, and the three places in which a model may have one."""

import torch
import torch.nn.functional as F
from oracle import assert_matches, pipeline
from torch import nn

import stagewise as sw

WIDTH = 6


def batch(rows=8, length=5, padded=True):
    """Return inputs and a target that has all that the losses below read. Some rows have no valid position."""
    lengths = torch.tensor([length, length - 1, 0, 0, 1, 2, length, 3, 0, 2, 4, 1] * rows)[:rows]
    mask = torch.arange(length) < (lengths if padded else torch.full((rows,), length))[:, None]
    labels = torch.randint(WIDTH, (rows, length)).masked_fill(~mask, -100)
    target = {"y": torch.randn(rows, length, WIDTH), "mask": mask, "labels": labels, "reward": torch.randn(rows)}
    return torch.randn(rows, length, WIDTH), target


def errors(out, t):
    return (out - t["y"]).square().sum(-1)


def cross_entropy(out, t, **options):
    return F.cross_entropy(out.flatten(0, 1), t["labels"].flatten(), **options)


def focal(out, t):
    losses = cross_entropy(out, t, reduction="none")
    return ((1 - torch.exp(-losses)) ** 2 * losses).mean()


def grpo(out, t):
    chosen = out.log_softmax(-1).gather(-1, t["labels"].clamp(min=0)[..., None])[..., 0]
    return (-(chosen - chosen.detach()).exp() * t["reward"][:, None] * t["mask"]).sum() / t["mask"].sum()


def guarded(out, t):
    count = t["mask"].sum()
    if count == 0:
        return out.sum() * 0
    return (errors(out, t) * t["mask"]).sum() / count


def sized_by_hand(out, t):
    rows, length, width = out.shape
    return F.cross_entropy(out.reshape(rows * length, width), t["labels"].view(rows * length))


def changed_in_place(out, t):
    losses = errors(out, t)
    losses[~t["mask"]] = 0
    total = losses.sum()
    total /= t["mask"].sum()
    return total


def dice(out, t, dims=(0, 1, 2)):
    predicted, wanted = out.sigmoid(), (t["y"] > 0).to(out.dtype)
    return (1 - (2 * (predicted * wanted).sum(dims) + 1) / (predicted.sum(dims) + wanted.sum(dims) + 1)).mean()


def balance(out, t):
    probabilities = out.flatten(0, 1).softmax(-1)
    chosen = F.one_hot(probabilities.argmax(-1), WIDTH).to(out.dtype)
    return WIDTH * (chosen.mean(0) * probabilities.mean(0)).sum()


def contrastive(out, t):
    scores = F.normalize(out[:, 0], dim=-1) @ F.normalize(out[:, 1], dim=-1).T
    return F.cross_entropy(5 * scores, torch.arange(len(scores)))


def dpo(out, t):
    chosen, rejected = (out.log_softmax(-1)[..., 0] * t["mask"]).sum(1).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def whitened(out, t):
    advantages = (t["reward"] - t["reward"].mean()) / t["reward"].std()
    return (errors(out, t).mean(1) * advantages).mean()


def groups_of_four(out, t):
    scores = errors(out, t).mean(1).view(-1, 4)
    return (scores.log_softmax(1) * t["reward"].view(-1, 4)).mean()


def skips_empty(out, t):
    if not t["mask"].any():
        return out.mean()
    return errors(out, t)[t["mask"]].mean()


LINEAR = {
    "masked mean": lambda out, t: (errors(out, t) * t["mask"]).sum() / t["mask"].sum(),
    "clamped count": lambda out, t: (errors(out, t) * t["mask"]).sum() / t["mask"].sum().clamp(min=1),
    "count as a number": lambda out, t: (errors(out, t) * t["mask"]).sum() / max(t["mask"].sum().item(), 1),
    "count with epsilon": lambda out, t: (errors(out, t) * t["mask"]).sum() / (t["mask"].float().sum() + 1e-3),
    "mask over its count": lambda out, t: (errors(out, t) * (t["mask"] / t["mask"].sum().clamp(min=1))).sum(),
    "expanded mask": lambda out, t: (out * t["mask"][..., None]).sum() / t["mask"][..., None].expand_as(out).sum(),
    "selection": lambda out, t: errors(out, t)[t["mask"]].mean(),
    "selected mse": lambda out, t: F.mse_loss(out[t["mask"]], t["y"][t["mask"]]),
    "sum": lambda out, t: errors(out, t).sum(),
    "sum over a constant": lambda out, t: errors(out, t).sum() / 72,
    "sum over len": lambda out, t: errors(out, t).sum() / len(out),
    "times one over numel": lambda out, t: (1 / out.numel()) * errors(out, t).sum(),
    "sum plus a constant": lambda out, t: 3 + 0.5 * errors(out, t).sum(),
    "dot product": lambda out, t: torch.einsum("bl,b->", errors(out, t), t["reward"]),
    "mean of row means": lambda out, t: ((errors(out, t) * t["mask"]).sum(1) / t["mask"].sum(1).clamp(min=1)).mean(),
    "two counts": lambda out, t: cross_entropy(out, t) + 0.1 * out.logsumexp(-1).square().mean(),
    "picked by position": lambda out, t: -out[torch.arange(len(out)), 0, t["labels"][:, 0].clamp(min=0)].mean(),
    "time first": lambda out, t: F.cross_entropy(out.transpose(0, 1).flatten(0, 1), t["labels"].T.flatten()),
    "batchmean": lambda out, t: F.kl_div(out.log_softmax(-1), t["y"].softmax(-1), reduction="batchmean"),
    "over the target's energy": lambda out, t: errors(out, t).mean() / t["y"].square().mean(),
    "focal": focal,
    "grpo": grpo,
    "guarded": guarded,
    "sized by hand": sized_by_hand,
    "changed in place": changed_in_place,
}
NONLINEAR = {
    "rmse": lambda out, t: F.mse_loss(out, t["y"]).sqrt(),
    "capped": lambda out, t: errors(out, t).mean().clamp(max=7.0),
    "larger of two": lambda out, t: torch.maximum(out[..., 0].mean(), out[..., 1].mean()),
    "selected by the output": lambda out, t: out[out > 0.4].square().mean(),
    "dice": dice,
    "dice by class": lambda out, t: dice(out, t, (0, 1)),
    "balance": balance,
    "second moments": lambda out, t: (out[:, 0].T @ out[:, 0] / len(out) - torch.eye(WIDTH)).square().sum(),
}
MIXING = {
    "contrastive": contrastive,
    "dpo": dpo,
    "hard mining": lambda out, t: errors(out, t).flatten().topk(out.numel() // WIDTH // 4).values.mean(),
    "maximum": lambda out, t: errors(out, t).max(),
    "softmax over rows": lambda out, t: (out.softmax(0) * t["y"]).sum(),
    "rolled negatives": lambda out, t: (out * out.roll(1, 0)).mean(),
    "flipped mask": lambda out, t: (errors(out, t) * t["mask"].flip(0)).mean(),
    "variance": lambda out, t: (out - out.mean(0)).square().mean(),
    "norm": lambda out, t: (out - t["y"]).norm(),
    "root of the rows": lambda out, t: errors(out, t).sum() / len(out) ** 0.5,
    "loop over rows": lambda out, t: sum(row.square().mean() for row in out) / len(out),
    "whitened": whitened,
    "groups of four": groups_of_four,
    "skips empty": skips_empty,
}
PLACES = ["loss_fn", "forward", "add_loss", "a block"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.loss = nn.Linear(WIDTH, WIDTH), None

    def forward(self, x, target):
        out = self.linear(x).tanh()
        if self.loss:
            sw.add_loss(self.loss(out, target))
        return out


class Model(nn.Module):
    """It has `loss` in one of `PLACES`."""

    def __init__(self, loss, place):
        super().__init__()
        self.blocks, self.loss, self.place = nn.ModuleList(Block() for _ in range(4)), loss, place
        if place == "a block":
            self.blocks[1].loss = loss

    def forward(self, x, given):
        for position, block in enumerate(self.blocks):
            x = block(x, given)
            if position == 1 and self.place == "add_loss":
                sw.add_loss(self.loss(x, given))
        if self.place == "loss_fn":
            return x
        return self.loss(x, given) if self.place == "forward" else x.sin().mean()

    def expected(self, x, target):
        """Return the whole batch's loss, with the term that `add_loss` drops outside a pipeline."""
        if self.place == "loss_fn":
            return self.loss(self(x, target), target)
        if self.place == "forward":
            return self(x, target)
        return self(x, target) + self.loss(self.blocks[1](self.blocks[0](x, target), target), target)

    def pipeline(self, *layout, **options):
        return pipeline(self, *layout, loss_fn=self.loss if self.place == "loss_fn" else None, **options)

    def arguments(self, x, target):
        return {"x": x, "given": target} | ({"target": target} if self.place == "loss_fn" else {})

    def check(self, pipe, x, target):
        return assert_matches(pipe, self, self.expected(x, target), **self.arguments(x, target))
