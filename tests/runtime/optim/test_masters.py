"""Float32 master weights and float32 sums of gradients, against plain PyTorch.

A collective rounds the gradients to 16 bits. So where there is one, the gradients are compared up to that rounding,
and the plain optimizer then steps on the pipeline's own, after which all must be equal to the bit.
"""

import copy

import pytest
import torch
from cases import token_loss
from grids import SHARDS, resharding
from loops import SLICED, batch, on_grids, tied_model
from mastered import Mastered, masters_of, squared_error
from oracle import assert_same, gradients_of, mlp, pipeline, plain, rows
from rules import OPTIMIZERS, Plain
from torch import nn

import stagewise as sw
from stagewise.checkpoint.manifest import Checkpoint
from stagewise.parallel import buckets
from stagewise.plan.programs.streams import ASYNCHRONOUS
from stagewise.runtime.optim import masters as masters_module

ROUNDING = 4 * torch.finfo(torch.bfloat16).eps


def adam(parameters):
    return torch.optim.Adam(parameters, lr=3e-4)


class Whole(torch.optim.SGD):
    """ZeRO cannot divide its parameters."""


def narrow_rows(count=128, dtype=torch.bfloat16):
    """With 64 rows in a microbatch, a linear layer's weight gradient does not wait to be joined with the next."""
    return [tensor.to(dtype) for tensor in rows(count)]


def train_exactly(loop, pipe, steps=2):
    for _ in range(steps):
        x, y = narrow_rows(dtype=loop.dtype)
        loop.backward(x, y, 2, pipe.loss_scale)
        loop.step()
        pipe.train_step(x, target=y)


class Following(Mastered):
    """Steps on the pipeline's gradients, once it has found them close to its own."""

    def __init__(self, optimizer=adam, model=None):
        super().__init__(model or tied_model(), optimizer, loss_fn=token_loss)

    def train_with(self, pipe, steps=2):
        for _ in range(steps):
            self.add_batch(pipe)
            self.step()
            pipe.optimizer_step()

    def add_batch(self, pipe):
        x, y = batch()
        assert pipe.forward_backward(x, target=y).loss == pytest.approx(self.backward(x, y), rel=ROUNDING)
        gradients = pipe.gradients()
        for name, master in self.masters.named_parameters():
            assert (name in gradients) == (master.grad is not None)
            if name in gradients:
                assert (gradients[name] - master.grad).norm() <= ROUNDING * master.grad.norm(), name
                master.grad = gradients[name]

    def check(self, pipe, folder):
        pipe.save(folder, keep=None)
        self.assert_same_weights(pipe)
        self.assert_same_masters(saved(folder, "masters"))
        for share in pipe.on_ranks(lambda modules, _: dict(modules.state_dict())):  # the copies of ties and replicas
            for name, weight in share.items():
                expected = self.model.state_dict()[name]
                assert weight.shape != expected.shape or torch.equal(weight, expected), name


def saved(folder, section):
    return Checkpoint(max(folder.glob("save-*"))).section(section)


@pytest.mark.parametrize(
    "options",
    [
        *({"schedule": "1f1b"}, {"schedule": "zb_v"}, {"recompute": "always"}, {"copy": False}),
        pytest.param({"launch": "local"}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_it_is_the_plain_loop_to_the_bit(options):
    loop = Mastered([*mlp(4), nn.LayerNorm(6)], adam)
    with loop.pipeline(**options) as pipe:
        train_exactly(loop, pipe, 3)
        loop.assert_same_weights(pipe)
        loop.assert_same_masters(masters_of(pipe))
    loop.original(narrow_rows()[0]).sum().backward()
    adam(loop.original.parameters()).step()  # the caller's model is fit for its own optimizer


def test_fp16_with_a_skipped_step():
    loop = Mastered(mlp(4), adam, torch.float16)
    with loop.pipeline(loss_scale=sw.LossScale(initial=1024)) as pipe:
        train_exactly(loop, pipe)
        x, y = narrow_rows(dtype=torch.float16)
        assert pipe.train_step(x, target=1e4 * y).skipped and pipe.loss_scale == 512
        train_exactly(loop, pipe)
        loop.assert_same_masters(masters_of(pipe))


def test_several_calls_of_each_kind_add_up_in_float32_and_are_clipped():
    loop = Mastered(Backwards(*mlp(5)), lambda parameters: torch.optim.SGD(parameters, lr=0.01))
    with loop.pipeline(microbatches=1, loss_fn=None) as pipe:
        x, y = narrow_rows(64)
        for pair in (x, y), (y, x):
            pipe.run(lambda model, pair, _: (squared_error(model(pair[0]), pair[1]), None), [pair])
        step = pipe.forward(x)
        squared_error(step.output, -y).backward()
        step.backward()
        for pair in (x, y), (y, x), (x, -y):
            loop.backward(*pair)
        assert_same(pipe.gradients(), {name: p.grad for name, p in loop.masters.named_parameters()}, exact=True)
        norm = torch.nn.utils.clip_grad_norm_(loop.masters.parameters(), 0.1)
        assert pipe.clip_grad_norm(0.1) == pytest.approx(norm.item(), rel=1e-6) and norm > 0.1
        pipe.optimizer_step()
        loop.step()
        torch.testing.assert_close(masters_of(pipe), loop.masters.state_dict(), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    "grid",
    [{"schedule": "1f1b"}, {"schedule": "zb_h1"}, {"copy": False}, {"replicas": 2, "shard": "gradients"}],
    ids=str,
)
def test_without_precision_the_error_does_not_grow_with_the_microbatches(grid):
    """In float32, equal 16-bit terms add up exactly. In 16 bits, their sum would be off by several percent."""
    model = nn.Sequential(nn.Embedding(64, 6), nn.LayerNorm(6), nn.Conv1d(64, 64, 1), nn.Linear(6, 6)).bfloat16()
    x, y, count = torch.arange(64)[None], torch.randn(1, 64, 6), 64
    expected = gradients_of(model, squared_error(model(x), y))
    options = {"loss_fn": squared_error, "microbatches": count // grid.get("replicas", 1)} | grid
    with pipeline(model, **options) as pipe:
        pipe.forward_backward(x.expand(count, -1), target=y.expand(count, -1, -1))
        gradients = pipe.gradients()
    dtype = torch.bfloat16 if "copy" in grid else torch.float32  # without an optimizer, the caller's reads `.grad`
    assert_same(gradients, {name: gradient.to(dtype) for name, gradient in expected.items()}, exact=True)


def test_without_precision_the_optimizer_steps_the_weights_themselves():
    model = plain(mlp(4)).bfloat16()
    sums = Mastered(copy.deepcopy(model), adam)
    optimizer = adam(sums.model.parameters())
    with pipeline(model, loss_fn=squared_error, optimizer=adam, microbatches=2) as pipe:
        for _ in range(2):
            x, y = narrow_rows()
            pipe.train_step(x, target=y)
            sums.backward(x, y, 2)
            for weight, total in zip(sums.model.parameters(), sums.masters.parameters(), strict=True):
                weight.grad, total.grad = total.grad.bfloat16(), None
            optimizer.step()
            optimizer.zero_grad()
        sums.assert_same_weights(pipe)
        assert not masters_of(pipe)


def follows_and_resumes(grid, folder, optimizer=adam):
    loop = Following(optimizer)
    with loop.pipeline(**grid) as pipe:
        loop.train_with(pipe)
        loop.add_batch(pipe)
        loop.check(pipe, folder)
    with loop.pipeline(replicas=2, shard="gradients", schedule="auto") as pipe:
        pipe.load(folder)
        loop.train_with(pipe)
        loop.check(pipe, folder)


@on_grids
def test_on_each_grid_and_resumed_under_another(grid, tmp_path):
    follows_and_resumes(grid, tmp_path)


@pytest.mark.parametrize("shard", ["gradients", "parameters"])
def test_with_resharding(shard, tmp_path):
    loop = Following()
    with resharding(2), loop.pipeline(replicas=2, shard=shard) as pipe:
        loop.train_with(pipe)
        assert pipe.plan.reshards
        loop.check(pipe, tmp_path)


def test_verify_adds_up_its_own_loop_in_float32():
    """Batch norm makes it loop over the microbatches, and it would find fault with its own sums in 16 bits."""
    x, y = (tensor.repeat(512, 1) for tensor in narrow_rows(4))
    with Mastered([nn.BatchNorm1d(6), nn.Linear(6, 6)], adam).pipeline(ranks=1, microbatches=512) as pipe:
        assert "a loop" in pipe.verify(x, target=y).reference


def test_with_tensor_parallelism(tmp_path):
    follows_and_resumes(SLICED | {"replicas": 2, "shard": "parameters"}, tmp_path)


def test_with_whole_parameters_and_several_optimizers(tmp_path):
    def both(parameters):
        return [Whole(parameters[:4], 0.01, momentum=0.9), torch.optim.Adagrad(parameters[4:], 1e-3)]

    follows_and_resumes({"replicas": 2, "shard": "parameters"}, tmp_path, both)


@pytest.mark.parametrize("shard", SHARDS)
def test_traffic_has_16_bits(monkeypatch, shard):
    loop, dtypes, in_buckets = Following(), set(), buckets._buckets

    def noting(specs, *args, **kwargs):
        dtypes.update(spec.dtype for spec in specs.values())
        return in_buckets(specs, *args, **kwargs)

    monkeypatch.setattr(buckets, "_buckets", noting)
    with loop.pipeline(replicas=2, shard=shard) as pipe:
        loop.train_with(pipe, 1)
    assert dtypes == {torch.bfloat16}


def test_a_frozen_weight_gets_its_master_once_it_is_trained_and_masters_follow_a_new_plan(tmp_path):
    loop = Following()
    frozen = [model[index] for model in (loop.original, loop.model, loop.masters) for index in (1, 2)]
    for layer in frozen:
        layer.requires_grad_(False)
    with loop.pipeline(replicas=2, shard="optimizer") as pipe:
        loop.train_with(pipe)
        loop.check(pipe, tmp_path)
        assert not any(name.startswith(("1.", "2.")) for name in saved(tmp_path, "masters"))
        for layer in frozen:
            layer.requires_grad_(True)
        loop.train_with(pipe)
        loop.check(pipe, tmp_path)


class Backwards(nn.Sequential):
    """It calls its blocks in another order than it lists them, so the first batch moves them between ranks."""

    def forward(self, x):
        for index in (0, 3, 2, 1, 4):
            x = self[index](x)
        return x


def test_masters_and_pending_gradients_move_with_a_new_plan(tmp_path):
    loop = Following(model=Backwards(*tied_model()))
    with loop.pipeline() as pipe:
        loop.train_with(pipe)
        loop.add_batch(pipe)
        pipe.save(tmp_path)
    with loop.pipeline(replicas=2, shard="parameters") as pipe:
        pipe.load(tmp_path)
        first = pipe.plan.holders["1.up.weight"]
        loop.train_with(pipe)
        assert pipe.plan.holders["1.up.weight"] != first
        loop.check(pipe, tmp_path)


@pytest.mark.parametrize("shard", [None, "optimizer", "parameters"])
def test_a_write_counts_and_what_is_written_back_unchanged_keeps_its_low_bits(monkeypatch, tmp_path, shard):
    monkeypatch.setattr(masters_module, "MASTER_CHUNK", 7)
    loop = Following()

    def write(modules, _):
        for name, parameter in modules.named_parameters():
            if name == "1.up.weight":
                parameter.data[0] = 0.5

    with loop.pipeline(replicas=2, shard=shard) as pipe:
        loop.train_with(pipe, 1)
        pipe.on_ranks(write)
        state = pipe.state_dict()
        state["3.down.weight"][:, 1] = 0.25
        pipe.load_state_dict(state)
        write(loop.masters, None)
        loop.masters[3].down.weight.data[:, 1] = 0.25
        loop.write_back()
        loop.train_with(pipe, 1)
        loop.check(pipe, tmp_path)


def test_masters_that_on_ranks_writes_stay_equal_between_replicas():
    def disturb(modules, _):
        for parameter in modules.parameters():
            parameter.data.mul_(1 + 1e-4 * torch.rand(()))

    with Mastered(mlp(2), adam).pipeline(ranks=1, replicas=2) as pipe:
        pipe.on_ranks(disturb, masters=True)
        first, second = pipe.on_ranks(lambda modules, _: copy.deepcopy(modules.state_dict()), masters=True)
    assert_same(first, second, exact=True)
    assert not torch.equal(first["0.0.weight"], first["0.0.weight"].bfloat16().float())


def test_an_optimizer_loads_its_state_dict_without_rounding():
    loop = Mastered(mlp(4), adam)
    with loop.pipeline() as pipe:
        train_exactly(loop, pipe)
        pipe.on_ranks(lambda _, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())))
        train_exactly(loop, pipe)
        loop.assert_same_masters(masters_of(pipe))


def test_the_average_is_that_of_the_masters(tmp_path):
    loop = Mastered(mlp(4), adam)
    average = copy.deepcopy(loop.masters.state_dict())
    with loop.pipeline(ema=0.75) as pipe:
        for _ in range(3):
            train_exactly(loop, pipe, 1)
            for name, master in loop.masters.state_dict().items():
                average[name].lerp_(master, 0.25)
            with pipe.averaged():
                assert_same(pipe.state_dict(), {name: value.bfloat16() for name, value in average.items()}, exact=True)
        pipe.save(tmp_path)
        loop.assert_same_masters(masters_of(pipe))
    assert_same(saved(tmp_path, "average"), average, exact=True)


def test_a_schedule_free_optimizer_switches_the_masters():
    schedulefree = pytest.importorskip("schedulefree")
    loop = Mastered(mlp(4), lambda parameters: schedulefree.AdamWScheduleFree(parameters, lr=0.01))
    with loop.pipeline() as pipe:
        for _ in range(2):
            loop.optimizers[0].train()
            loop.write_back()
            train_exactly(loop, pipe, 3)
            loop.optimizers[0].eval()
            loop.write_back()
            loop.assert_same_weights(pipe)
        loop.assert_same_masters(masters_of(pipe))


@pytest.mark.parametrize("name", ASYNCHRONOUS)
@pytest.mark.filterwarnings("ignore:These weights lack")
def test_an_asynchronous_schedule_follows_its_rule(name):
    loop = Mastered(mlp(3, width=8), OPTIMIZERS[name])
    rule = Plain(name, loop.masters, 2, torch.bfloat16)
    with loop.pipeline(schedule=name, ranks=3, microbatches=4, update_every=2) as pipe:
        for _ in range(3):
            x, y = (tensor.bfloat16() for tensor in rows(256, width=8))
            pipe.train_step(x, target=y)
            for pair in zip(x.chunk(4), y.chunk(4), strict=True):
                rule.feed(*pair)
        rule.drain()
        loop.assert_same_masters(masters_of(pipe))


def test_a_failed_first_step_leaves_the_weights_as_they_were():
    class Failing(torch.optim.Adam):
        fails = False

        def step(self):
            super().step()
            if self.fails:
                raise MemoryError

    loop = Mastered(mlp(4), lambda parameters: Failing(parameters, lr=0.01))
    with loop.pipeline() as pipe:
        pipe.on_ranks(lambda modules, optimizer: setattr(optimizer, "fails", "0" in modules))
        x, y = narrow_rows()
        with pytest.raises(sw.RankError, match="MemoryError"):
            pipe.train_step(x, target=y)
        pipe.on_ranks(lambda _, optimizer: setattr(optimizer, "fails", False))
        train_exactly(loop, pipe)
        loop.assert_same_masters(masters_of(pipe))


def test_checkpoints_load_with_and_without_masters(tmp_path):
    loop, (x, y) = Mastered(mlp(4), adam), narrow_rows()

    def moments(pipe):
        return set().union(*pipe.on_ranks(lambda _, optimizer: {s["exp_avg"].dtype for s in optimizer.state.values()}))

    with loop.pipeline() as mixed, loop.pipeline(precision=None) as pure:
        train_exactly(loop, mixed)
        mixed.save(tmp_path)
        with pytest.warns(UserWarning, match="has float32 master weights"):
            pure.load(tmp_path)
        loop.assert_same_weights(pure)
        pure.train_step(x, target=y)
        pure.save(tmp_path)
        mixed.load(tmp_path)
        assert_same(masters_of(mixed), {name: w.float() for name, w in pure.state_dict().items()}, exact=True)
        mixed.train_step(x, target=y)
        assert (moments(pure), moments(mixed)) == ({torch.bfloat16}, {torch.float32})
