"""Test losses built at random from maps, masks, operations that mix rows, reductions and arithmetic."""

import random

import losses
import pytest
import torch
import torch.nn.functional as F

# Each function takes and returns a tensor of [rows, length, width].
MAPS = {
    "square": lambda x, t: x.square(),
    "error": lambda x, t: x - t["y"],
    "softmax": lambda x, t: x.softmax(-1),
    "running sum": lambda x, t: x.cumsum(1),
    "centred row": lambda x, t: x - x.mean(1, keepdim=True),
    "reward": lambda x, t: x * t["reward"][:, None, None],
    "hinge": lambda x, t: (x - 0.3).relu(),
    "flattened and back": lambda x, t: (
        x.transpose(0, 1).flatten(0, 1).sin().view(-1, len(x), x.shape[2]).transpose(0, 1)
    ),
    "ratio to itself": lambda x, t: (x - x.detach()).exp(),
    "masked": lambda x, t: x * t["mask"][..., None],
    "filled": lambda x, t: x.masked_fill(~t["mask"][..., None], 0.5),
    "over the count": lambda x, t: x / (1 + t["mask"].sum()),
}
MIXES = {
    "roll": lambda x, t: x * x.roll(1, 0),
    "flip": lambda x, t: x.flip(0) * t["y"],
    "centred": lambda x, t: x - x.mean(0),
    "softmax over rows": lambda x, t: x.softmax(0),
    "running sum over rows": lambda x, t: x.cumsum(0),
    "first row": lambda x, t: x * x[0],
    "rolled mask": lambda x, t: x * t["mask"].roll(1, 0)[..., None],
    "by position": lambda x, t: x * torch.arange(len(x))[:, None, None],
    "over len": lambda x, t: x / len(x),
    "longest": lambda x, t: x / t["mask"].sum(1).max(),
    "attention over rows": lambda x, t: (x[:, 0] @ x[:, 1].T).softmax(-1).matmul(x.flatten(1)).view_as(x),
    "detached mean": lambda x, t: x * x.detach().mean(),
}
REDUCTIONS = {
    "mean": lambda x, t: x.mean(),
    "sum": lambda x, t: x.sum() / 50,
    "over len": lambda x, t: x.sum() / x.shape[0],
    "masked mean": lambda x, t: (x * t["mask"][..., None]).sum() / t["mask"].sum(),
    "count as a number": lambda x, t: x[t["mask"]].sum() / int(t["mask"].sum()),
    "selection": lambda x, t: x[t["mask"]].mean(),
    "own selection": lambda x, t: x[t["y"] + x > 0].mean(),
    "cross-entropy": lambda x, t: F.cross_entropy(x.mT, t["labels"], label_smoothing=0.1),
    "weighted cross-entropy": lambda x, t: F.cross_entropy(x.mT, t["labels"], torch.linspace(0.5, 2, x.shape[2])),
    "huber": lambda x, t: F.huber_loss(x, t["y"]),
    "columns": lambda x, t: x.mean((0, 1)).square().sum(),
    "maximum": lambda x, t: x.amax(),
    "log-sum-exp": lambda x, t: x.sum((1, 2)).logsumexp(0),
    "deviation": lambda x, t: (x + t["y"]).std(),
}
COMBINATIONS = {
    "first": lambda a, b: a,
    "sum": lambda a, b: a + 0.3 * b,
    "product": lambda a, b: a * b,
    "ratio": lambda a, b: a / (1 + b.square()),
    "larger": lambda a, b: torch.maximum(a, b),
    "log": lambda a, b: a.square().log1p() - b,
    "scaled by its value": lambda a, b: a / (1 + abs(b.item())),
    "branch": lambda a, b: a if b > 0.1 else 2 * a,
}


def random_loss(choose):
    """Return a loss and the names of its parts."""
    terms = []
    for _ in range(2):
        steps = [choose.choice([*MAPS.items()]) for _ in range(choose.randint(0, 3))]
        if choose.random() < 0.25:
            steps.insert(choose.randint(0, len(steps)), choose.choice([*MIXES.items()]))
        terms.append([*steps, choose.choice([*REDUCTIONS.items()])])
    name, combination = choose.choice([*COMBINATIONS.items()])

    def loss(out, target):
        values = []
        for steps in terms:
            value = out
            for _, step in steps:
                value = step(value, target)
            values.append(value)
        return combination(*values)

    return loss, [name, *([step for step, _ in steps] for steps in terms)]


def check_seed(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    loss, parts = random_loss(choose)
    model = losses.Model(loss, choose.choice(losses.PLACES))
    options = {"microbatches": choose.choice([None, 2, 3, 5]), "replicas": choose.choice([1, 1, 2])}
    schedule = choose.choice(["1f1b", "gpipe", "zb_v", "interleaved"])
    print(parts, model.place, schedule, options)
    with model.pipeline(schedule, recompute=choose.choice(["never", "always"]), **options) as pipe:
        for shape in ((choose.randint(2, 9), 4, choose.random() < 0.5), (7, 5), (10, 3)):
            model.check(pipe, *losses.batch(*shape))


@pytest.mark.filterwarnings("ignore:Stage . uses")
@pytest.mark.parametrize("seed", [*range(60), *(pytest.param(s, marks=pytest.mark.thorough) for s in range(60, 600))])
def test_a_random_loss_is_the_whole_batchs(seed):
    check_seed(seed)
