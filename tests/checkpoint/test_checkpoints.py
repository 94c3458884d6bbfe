"""Training that resumes from a checkpoint goes on as if it had never stopped."""

import copy
import functools
import math
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, dense, mlp, pipeline, plain, rows, sgd
from safetensors.torch import save_file
from torch import nn
from torch.optim import lr_scheduler as schedulers

import stagewise as sw
from stagewise.checkpoint import shards


def train(pipe, batches):
    return [pipe.train_step(x, target=y).loss for x, y in batches]


def resumes(path, build, batches=None, before=("1f1b", 4), after=("zb_v", 2), **options):
    """Save one pipeline, load it into one with another model, seed and plan, and compare their next three steps."""
    batches, options = batches or [rows() for _ in range(6)], {"optimizer": sgd, "microbatches": 2} | options
    with pipeline(build(), *before, **options) as first, pipeline(build(), *after, **options) as second:
        train(first, batches[:3])
        first.save(path)
        expected = train(first, batches[3:])
        for _ in range(2):  # Load before any batch, and then again over later state.
            assert second.load(path) is None and second.steps == 3
            assert train(second, batches[3:]) == pytest.approx(expected, rel=1e-12)
            assert_same(*(dict(sorted(pipe.state_dict().items())) for pipe in (second, first)))
            assert second.lr == first.lr


def tied():
    layers = [nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.3)) for _ in range(8)]
    layers[-1][0].weight = layers[0][0].weight
    layers[2].requires_grad_(False)
    return layers


@pytest.mark.parametrize("after", [("zb_v", 2), ("gpipe", 1), ("auto", 3)])
def test_ties_frozen_layers_statistics_and_dropout_under_another_plan(tmp_path, after):
    groups = lambda name, parameter: {"weight_decay": 0.0, "lr": 0.02} if name.endswith("bias") else {}  # noqa: E731
    optimizer = functools.partial(torch.optim.AdamW, eps=1e-3)  # Biases before a norm would amplify rounding.
    resumes(tmp_path, tied, after=after, optimizer=optimizer, param_groups=groups, clip_norm=0.5)


@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [
        (sgd, lambda o: schedulers.MultiStepLR(o, [2, 4, 4])),
        (sgd, lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 2, mode="triangular2")),
        (torch.optim.Adam, lambda o: schedulers.OneCycleLR(o, 0.1, 10)),
        (torch.optim.NAdam, lambda o: schedulers.LambdaLR(o, lambda step: np.cos(step / 10))),
        (torch.optim.Adagrad, lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2, 2)),
        (torch.optim.Adafactor, lambda o: schedulers.ChainedScheduler([schedulers.StepLR(o, 2)] * 2)),
        (lambda p: torch.optim.Adam(p, lr=torch.tensor(0.01)), lambda o: schedulers.ExponentialLR(o, 0.9)),
        (
            torch.optim.ASGD,
            lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.MultiStepLR(o, [1])], [4]),
        ),
    ],
)
def test_optimizers_and_schedulers(tmp_path, optimizer, scheduler):
    resumes(tmp_path, lambda: mlp(4), optimizer=optimizer, lr_scheduler=scheduler)


class Mastered(torch.optim.Optimizer):
    """An optimizer that keeps wider copies of its weights, and a count outside `state`."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.count = 0

    def step(self):
        self.count += 1
        for parameter in self.param_groups[0]["params"]:
            (master,) = self.state[parameter].setdefault("master", [parameter.detach().float()])
            parameter.data.copy_(master.sub_(parameter.grad, alpha=0.3 / self.count))

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_bf16_weights_with_wider_optimizer_state(tmp_path):
    batches = [[part.bfloat16() for part in rows()] for _ in range(6)]
    resumes(tmp_path, lambda: plain(mlp(4)).bfloat16(), batches, after=("1f1b", 2), optimizer=Mastered)


def test_a_fused_optimizer_on_channels_last_weights(tmp_path):
    def build():
        return plain([nn.Conv2d(3, 3, 3, padding=1) for _ in range(4)]).to(memory_format=torch.channels_last)

    batches = [(torch.randn(4, 3, 5, 5), torch.randn(4, 3, 5, 5)) for _ in range(6)]
    resumes(tmp_path, build, batches, optimizer=functools.partial(torch.optim.Adam, fused=True))


def test_sparse_optimizer_state(tmp_path):
    batches = [(torch.randint(9, (8,)), torch.randn(8, 6)) for _ in range(6)]
    resumes(tmp_path, lambda: [nn.Embedding(9, 6, sparse=True), *mlp(3)], batches)


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.register_buffer("mean", torch.zeros(6), persistent=False)
        self.register_buffer("history", torch.zeros(0))
        self.register_buffer("first", None)
        self.calls = Counter()

    def forward(self, x):
        self.calls[len(x)] += 1
        self.mean.lerp_(x.detach().mean(0), 0.5)
        self.history = torch.cat([self.history, x.detach().mean()[None]])
        if self.first is None and len(self.history) > 3:
            self.first = x.detach().mean()
        if len(self.history) > 9 and not hasattr(self, "late"):
            self.register_buffer("late", x.detach().std(), persistent=False)
        shift = self.mean + self.history.mean() + (self.first or 0) + getattr(self, "late", 0)
        return super().forward(x + shift)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Remembering() for _ in range(4))
        self.gain = nn.Parameter(torch.rand(()))

    def forward(self, x):
        for block in self.blocks:
            x = block(x) * self.gain
        return x


@pytest.mark.parametrize("build", [lambda: [Remembering() for _ in range(4)], Outer])
def test_what_modules_keep_besides_their_weights(tmp_path, build):
    resumes(tmp_path, build)


def test_lazy_layers(tmp_path):
    resumes(tmp_path, lambda: [sw.Lazy(dense) for _ in range(4)])


def test_a_model_on_the_meta_device(tmp_path):
    def build():
        save_file(plain(mlp(4)).state_dict(), tmp_path / "weights.safetensors")
        with torch.device("meta"):
            return plain(mlp(4))

    resumes(tmp_path / "run", build, weights=tmp_path / "weights.safetensors")


def test_training_in_place(tmp_path):
    resumes(tmp_path, tied, copy=False)


def test_pending_gradients_and_a_layer_thawed_on_the_way(tmp_path):
    (x, y), layers = rows(), mlp(4)
    layers[2][0].weight = layers[0][0].weight
    layers[3].requires_grad_(False)
    model = plain(copy.deepcopy(layers)).requires_grad_()
    with pipeline(layers, ranks=4, optimizer=sgd) as first, pipeline(layers, optimizer=sgd) as second:
        first.on_ranks(lambda modules, _: bool(modules.requires_grad_()))
        loss = first.forward_backward(x, target=y).loss
        first.save(tmp_path)
        second.load(tmp_path)
        second.train_step(y, target=x)
        second.load(tmp_path)
        assert second.optimizer_step().loss == loss
        second.load(tmp_path)
        second.train_step(y, target=x)
        (F.mse_loss(model(x), y) + F.mse_loss(model(y), x)).backward()
        sgd(model.parameters()).step()
        assert_same(second.state_dict(), model.state_dict())


def test_a_chosen_count_of_microbatches_is_kept(tmp_path):
    batches = [rows(12) for _ in range(2)]
    with pipeline(tied(), optimizer=sgd, microbatches=5) as first:
        train(first, batches[:1])
        first.save(tmp_path)
        with pipeline(tied(), "auto", optimizer=sgd, microbatches="auto") as second:
            second.load(tmp_path)
            assert train(second, batches[1:]) == pytest.approx(train(first, batches[1:]), rel=1e-12)


def test_a_model_that_is_built_with_other_frozen_layers_keeps_them(tmp_path):
    (x, y), layers = rows(), mlp(2)
    with pipeline(layers) as pipe:
        pipe.save(tmp_path)
    layers[0].requires_grad_(False)
    with pipeline(layers) as pipe:
        pipe.load(tmp_path)
        pipe.forward_backward(x, target=y)
        assert list(pipe.gradients()) == ["1.0.weight", "1.0.bias"]


def test_the_model_alone(tmp_path):
    with pipeline(mlp(), optimizer=sgd) as first:
        train(first, [rows()])
        first.save(tmp_path, extra="note")
        with pipeline(mlp(), optimizer=torch.optim.Adam) as other, pipeline(mlp()) as serving:
            assert other.load(tmp_path, model_only=True) == serving.load(tmp_path) == "note"
            assert (other.steps, other.lr) == (0, 1e-3)
            for pipe in (other, serving):
                assert_same(pipe.state_dict(), first.state_dict(), exact=True)


def test_extra_state_comes_back_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 100)  # The tensors are then stored in several slices.
    values = [
        *(None, True, 2**80, -0.0, 0.1, math.inf, -math.inf, math.nan, 1j, "é\ud800\n", b"\0\xff"),
        *((1, [2, (3,)]), {3}, frozenset([(1, 2)]), deque([1], 3), {}, {1: "a", "1": "b", (2, None): {}}),
        *({"$tensor": "x"}, Counter({3: 2}), OrderedDict(b=1, a=2), defaultdict(list, a=[1])),
        *(torch.Size([2]), torch.bfloat16, torch.device("cpu"), np.float32(0.1), np.bool_(True), np.eye(2)[::-1]),
    ]
    base = torch.randn(3, 40)
    tensors = {
        "a/b": base,
        "a": {"b": base.t()},
        "views": [
            base[:, ::2],
            base[0, :1].expand(4),
            base[:0],
            base[0, 0],
            torch.randn(9, dtype=torch.cdouble).conj(),
        ],
        "dtypes": [base.abs().to(dtype) for dtype in shards.DTYPES.values()],
        "sparse": base.relu().to_sparse(),
    }
    with pipeline(mlp(2)) as pipe:
        pipe.save(tmp_path, extra=(values, tensors))
        got = pipe.load(tmp_path)
    assert repr(got[0]) == repr(values) and list(map(type, got[0])) == list(map(type, values))
    torch.testing.assert_close(got[1], tensors, rtol=0, atol=0)
    assert max(file.stat().st_size for file in tmp_path.glob("*/*.safetensors")) < base.nbytes


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (threading.Lock(), "extra/a/0 is of type lock"),
        (namedtuple("Pair", "x y")(1, 2), "is of type Pair"),
        (np.array([None]), "is of type ndarray"),
        (defaultdict(lambda: 1), "is of type defaultdict"),
        (torch.empty(2, device="meta"), "on meta"),
        (cycle(), "contains itself"),
    ],
)
def test_what_cannot_be_held_is_refused_before_anything_is_written(tmp_path, value, message):
    with pipeline(mlp(2)) as pipe, pytest.raises(sw.ConfigError, match=message):
        pipe.save(tmp_path / "run", extra={"a": [value]})
    assert not list(tmp_path.iterdir())


def test_optimizer_state_that_cannot_be_held(tmp_path):
    def spoil(change):
        pipe.on_ranks(lambda modules, optimizer: "1" in modules and change(optimizer, modules["1"][0].bias))

    with pipeline(mlp(2), optimizer=sgd) as pipe:
        spoil(lambda optimizer, bias: optimizer.state[bias].update(rule=len))
        with pytest.raises(sw.ConfigError, match=r"optimizer_state/1\.0\.bias/rule is of type builtin_function"):
            pipe.save(tmp_path)
        spoil(lambda optimizer, _: optimizer.param_groups[0].update(lr=0.5))
        with pytest.raises(sw.ConfigError, match=r"lr of parameter group 0 differs between ranks \(0.1, 0.5\)"):
            pipe.save(tmp_path)
    assert not list(tmp_path.iterdir())
