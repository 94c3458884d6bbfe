"""ZeRO (`shard=`): how tensors are divided, when weights are gathered, and what needs whole parameters."""

import contextlib
import dataclasses
import functools
import random

import grids
import pytest
import torch
import torch.nn.functional as F
from grids import SHARDS, adam, collectives_of, mse, optimizers_of, resharding
from oracle import SCHEDULES, assert_matches, assert_same, gradients_of, mlp, pipeline, plain, rows
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

import stagewise as sw
from stagewise.model.state import absent
from stagewise.parallel.shards import Division
from stagewise.runtime.optim.optimizer import _ELEMENTWISE

zero_stages = pytest.mark.parametrize("shard", SHARDS[1:])
doubled = functools.partial(pipeline, replicas=2)


@pytest.fixture(params=[0, 16], ids=["whole for the step", "resharding"])
def either_way(request):
    with resharding(request.param):
        yield


def assert_trains_alike(model, batch, factory, **options):
    optimizer, (x, y) = factory(model.parameters()), batch
    with doubled(model, optimizer=factory, **options) as pipe:
        for _ in range(3):
            assert_matches(pipe, model, mse(model, x, y), x, target=y)
            pipe.optimizer_step()
            mse(model, x, y).backward()
            optimizer.step()
        assert_same(pipe.state_dict(), model.state_dict())
        return [[p.shape for group in o.param_groups for p in group["params"]] for o in optimizers_of(pipe)]


@pytest.mark.parametrize("seed", range(40))
def test_shards_are_cut_packed_and_joined_again(seed):
    rng = random.Random(seed)
    count, shape = rng.randint(2, 7), [rng.randint(1, 9) for _ in range(rng.randint(0, 2))]
    shape.insert(rng.randint(0, len(shape)), rng.randint(count, 70))
    whole, division = torch.randn(shape), Division.of(torch.Size(shape), count)
    shards = [division.cut(whole, rank) for rank in range(count)]
    assert torch.equal(division.joined(shards), whole)
    packed = torch.empty(count, division.padded_size)
    for in_rows, in_whole in division.pairs(packed, whole):
        in_rows.copy_(in_whole)
    assert all(torch.equal(division.in_row(packed[rank], rank), shard) for rank, shard in enumerate(shards))


@zero_stages
def test_a_replica_s_share_falls_below_the_largest_parameter(shard):
    model = nn.Sequential(nn.Linear(6, 61, bias=False), nn.Linear(61, 6, bias=False))
    shapes = assert_trains_alike(model, rows(), adam, shard=shard, ranks=1, replicas=8)
    assert shapes == [[(8, 6), (6, 8)]] * 5 + [[(7, 6), (6, 7)]] * 3


@pytest.mark.parametrize("name", _ELEMENTWISE)
def test_each_elementwise_optimizer_updates_shards(name):
    shapes = assert_trains_alike(plain(mlp(2)), rows(), getattr(torch.optim, name), shard="optimizer")
    assert shapes == [[(3, 6), (3,)]] * 4


class Normalised(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad /= parameter.grad.norm()
        super().step()


@zero_stages
@pytest.mark.parametrize("factory", [torch.optim.Adafactor, torch.optim.Muon, Normalised])
def test_any_other_optimizer_gets_whole_parameters(shard, factory, either_way):
    model = nn.Sequential(*(nn.Linear(6, 6, bias=False) for _ in range(4)))
    assert assert_trains_alike(model, rows(), factory, shard=shard) == [[(6, 6)]] * 4


def normalise(optimizer, *_):
    for parameter in optimizer.param_groups[0]["params"]:
        if parameter.grad is not None:
            parameter.grad /= parameter.grad.norm()


def add_hook(optimizer):
    optimizer.register_step_pre_hook(normalise)


def drop_biases(optimizer):
    group = optimizer.param_groups[0]
    group["params"] = [parameter for parameter in group["params"] if parameter.ndim > 1]


@pytest.mark.parametrize("change", [add_hook, drop_biases])
def test_an_optimizer_that_is_changed_gets_whole_parameters_from_then_on(change):
    model, (x, y) = plain(mlp(4)), rows()
    optimizer = adam(model.parameters())
    with doubled(model, shard="parameters", optimizer=adam) as pipe:
        for _ in range(2):
            pipe.train_step(x, target=y)
            grids.step_plain(model, optimizer, mse(model, x, y), clip=1e9)
            pipe.on_ranks(lambda _, optimizer: change(optimizer))
            change(optimizer)
        assert_same(pipe.state_dict(), model.state_dict())


def append_biases(optimizer, biases):
    optimizer.param_groups[0]["params"] += biases


def add_biases_as_a_group(optimizer, biases):
    optimizer.add_param_group({"params": biases, "lr": 0.3, "tag": lambda: None})


@pytest.mark.parametrize("shard", SHARDS)
@pytest.mark.parametrize("add", [append_biases, add_biases_as_a_group])
def test_changed_groups_follow_their_parameters_to_other_ranks(shard, add):
    model, (x, y) = plain(mlp(4)), rows()
    for layer in model:
        layer[0].bias.requires_grad_(False)

    def factory(parameters):
        return adam([parameter for parameter in parameters if parameter.requires_grad])

    def unfreeze(modules, optimizer):
        add(optimizer, [parameter.requires_grad_() for parameter in modules.parameters() if parameter.ndim == 1])

    optimizer = factory(model.parameters())
    with doubled(model, shard=shard, optimizer=factory) as pipe:
        pipe.on_ranks(unfreeze)
        unfreeze(model, optimizer)
        for split in ((1, 3), (3, 1)):
            pipe.train_step(x, target=y)
            grids.step_plain(model, optimizer, mse(model, x, y), clip=1e9)
            plan = pipe.plan.with_split(split)
            pipe._launch.call(lambda worker, plan=plan: worker._rank.adopt(plan, False))
        pipe.train_step(x, target=y)
        grids.step_plain(model, optimizer, mse(model, x, y), clip=1e9)
        assert_same(pipe.state_dict(), model.state_dict())
        assert {len(own.param_groups) for own in optimizers_of(pipe)} == {len(optimizer.param_groups)}


def test_a_global_hook_that_comes_late_gets_whole_parameters():
    model, (x, y) = plain(mlp(4)), rows()
    optimizer = adam(model.parameters())
    with doubled(model, shard="parameters", optimizer=adam) as pipe, contextlib.ExitStack() as hooks:
        for _ in range(2):
            pipe.train_step(x, target=y)
            grids.step_plain(model, optimizer, mse(model, x, y), clip=1e9)
            hooks.enter_context(register_optimizer_step_pre_hook(normalise))
        assert_same(pipe.state_dict(), model.state_dict())


@pytest.mark.parametrize(("wraps", "shapes"), [(False, {(3, 6), (3,)}), (True, {(6, 6), (6,)})])
def test_only_torch_s_own_scheduler_may_wrap_the_step_of_shards(wraps, shapes):
    def scheduler(optimizer):
        made = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        if wraps:
            optimizer.step = functools.wraps(step := optimizer.step)(lambda: normalise(optimizer) or step())
        return made

    with doubled(mlp(4), shard="optimizer", optimizer=adam, lr_scheduler=scheduler) as pipe:
        assert {p.shape for p in optimizers_of(pipe)[0].param_groups[0]["params"]} == shapes


class Clamped(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


def test_a_forward_s_write_to_a_gathered_weight_s_data_is_kept(either_way):
    assert_trains_alike(nn.Sequential(*(Clamped(6, 6) for _ in range(4))), rows(), adam, shard="parameters")


@pytest.mark.parametrize("shard", SHARDS)
@pytest.mark.parametrize("factory", [adam, functools.partial(torch.optim.Adafactor, lr=0.1)], ids=["shards", "owners"])
def test_such_a_write_reaches_a_replica_without_rows(either_way, shard, factory):
    assert_trains_alike(nn.Sequential(*(Clamped(6, 6) for _ in range(4))), rows(1), factory, shard=shard)


@zero_stages
def test_channels_last_weights_with_a_fused_optimizer(shard):
    model = nn.Sequential(*(nn.Conv2d(3, 3, 3, padding=1) for _ in range(2))).to(memory_format=torch.channels_last)
    fused = functools.partial(torch.optim.AdamW, fused=True, eps=1e-3)
    assert_trains_alike(model, torch.randn(2, 8, 3, 4, 4), fused, shard=shard)


@pytest.mark.parametrize("shard", SHARDS)
def test_sparse_gradients(shard):
    model = nn.Sequential(nn.Embedding(9, 6, sparse=True), *mlp(3))
    assert_trains_alike(model, (torch.randint(9, (8,)), rows()[1]), torch.optim.SGD, shard=shard)


@pytest.mark.parametrize(
    ("shard", "weights", "gradients"), [("optimizer", 8, 8), ("gradients", 8, 1), ("parameters", 1, 1)]
)
def test_resharding_takes_a_stage_s_layers_one_at_a_time(shard, weights, gradients):
    model, (x, y), whole = plain(mlp(16)), rows(), []
    for layer in model:
        layer.root = [model]
        layer.register_forward_pre_hook(lambda module, _: count_whole(module.root[0]))

    def count_whole(root):
        if counting:
            whole.append(sum(not absent.is_absent(layer[0].weight) for layer in root))

    counting = False
    with resharding(16), doubled(model, shard=shard, optimizer=adam, microbatches=4) as pipe:
        pipe.train_step(x, target=y)
        counting = True
        calls = collectives_of(lambda: pipe.train_step(x, target=y))
        assert ("resharded" in repr(pipe.plan)) == (shard != "optimizer")
    assert max(whole) == weights
    assert max(size for name, size, _ in calls if name == "reduce_scatter") == gradients * (6 * 6 + 6)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_resharding_under_every_schedule(schedule):
    with resharding(16):
        grids.tied_and_clipped(functools.partial(doubled, schedule=schedule, shard="parameters"))


def test_the_parts_of_a_stage_do_not_show():
    model, (x, y) = plain(mlp()), rows()
    with resharding(16), doubled(model, shard="parameters", microbatches=2) as pipe:
        step = pipe.forward(x)
        F.mse_loss(step.output, y).backward()
        step.backward()
        assert_same(pipe.gradients(), gradients_of(model, mse(model, x, y)))
        assert pipe.plan.split == (4, 4)
        assert pipe.on_ranks(lambda modules, _: "".join(modules)) == ["0123"] * 2 + ["4567"] * 2
        spans = pipe.profile(x, target=y).measured.spans
        assert [[span.action for span in row if span.action] for row in spans] == list(map(list, pipe.plan.orders(2)))


@pytest.mark.parametrize(
    ("shard", "expected"),
    [
        (None, ["all_reduce"]),
        ("optimizer", ["reduce_scatter", "all_gather"]),
        ("gradients", ["reduce_scatter", "all_gather"]),
        ("parameters", ["all_gather", "reduce_scatter"]),
    ],
)
def test_where_memory_allows_weights_and_gradients_travel_once_a_step(shard, expected):
    x, y = rows(16)
    with doubled(mlp(), "zb_h1", shard=shard, optimizer=adam, microbatches=4) as pipe:
        pipe.train_step(x, target=y)
        calls = collectives_of(lambda: pipe.train_step(x, target=y))
        assert [name for name, *_ in calls] == expected and len(calls) == pipe.plan.forecast.traffic(0).calls


def test_a_saved_plan_keeps_its_resharding():
    model, (x, y) = plain(mlp()), rows()
    with doubled(model, shard="parameters", example=(x, y)) as pipe:
        plan = sw.Plan.from_json(dataclasses.replace(pipe.plan, reshard=2).to_json())
    with doubled(model, "auto", shard="parameters", plan=plan) as pipe:
        assert_matches(pipe, model, mse(model, x, y), x, target=y)
        assert pipe.plan.reshard == 2


class Regularised(nn.Linear):
    def __call__(self, x):
        return super().__call__(x) * self.weight.square().sum()


@pytest.mark.parametrize(("kind", "narrow"), [(nn.Linear, 4 * 36), (Regularised, 0)])
def test_weights_are_gathered_in_16_bits_if_only_autocast_reads_them(kind, narrow, either_way):
    torch.set_default_dtype(torch.float32)
    model, (x, y) = nn.Sequential(*(kind(6, 6) for _ in range(4))), rows()
    options = {"precision": "bf16", "microbatches": 1, "ranks": 1}
    with doubled(model, shard="parameters", **options) as pipe, doubled(model, **options) as unsharded:
        assert pipe.forward_backward(x, target=y).loss == unsharded.forward_backward(x, target=y).loss
        assert_same(pipe.gradients(), unsharded.gradients(), exact=True)
        calls = collectives_of(lambda: pipe.eval_step(x, target=y))
        assert sum(size for _, size, dtype in calls if dtype == torch.bfloat16) == narrow


class Giving(nn.Linear):
    def forward(self, x):
        return super().forward(x), self.weight


class Passing(nn.Linear):
    def forward(self, x, weight):
        return super().forward(x), weight


class Taking(nn.Linear):
    def forward(self, x, weight):
        return super().forward(x) @ weight


class Handing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Giving(6, 6), Passing(6, 6), Passing(6, 6), Taking(6, 6)])

    def forward(self, x):
        values = (x,)
        for layer in self.layers:
            values = layer(*values)
        return values


def test_a_sharded_weight_may_travel_with_the_activations(either_way):
    model, (x, y) = Handing(), rows()
    with pipeline(model, replicas=2, shard="parameters") as pipe:
        assert_matches(pipe, model, mse(model, x, y), x, target=y)
        torch.testing.assert_close(pipe(x), model(x))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(6, 6), nn.Parameter(torch.randn(6), requires_grad=False)

    def forward(self, x):
        return self.linear(x).tanh() * self.scale


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Scaled() for _ in range(8))

    def forward(self, x):
        for start in (0, 4):
            x = checkpoint(nn.Sequential(*self.layers[start : start + 4]), x, use_reentrant=False)
        return x


def test_sharded_frozen_weights_within_a_checkpoint_of_several_units(either_way):
    model, (x, y) = Checkpointed(), rows()
    with pipeline(model, replicas=2, shard="parameters") as pipe:
        assert_matches(pipe, model, mse(model, x, y), x, target=y)


class Viewing(nn.Module):
    """Autograd saves views of its weights that have another dtype, or are conjugated."""

    def __init__(self):
        super().__init__()
        self.pairs, self.complex = nn.Parameter(torch.randn(6, 2)), nn.Parameter(torch.randn(6, dtype=torch.cdouble))

    def forward(self, x):
        x = torch.fft.ifft(torch.fft.fft(x) * torch.view_as_complex(self.pairs)).real
        return ((x * self.complex.conj()).imag + x.tanh() * self.complex.conj().imag + x * self.complex.real).tanh()


def test_a_zero_3_weight_keeps_the_form_in_which_it_was_saved(either_way):
    model, (x, y) = plain(layers := [nn.Linear(6, 6), *(Viewing() for _ in range(3))]), rows()
    with doubled(layers, shard="parameters") as pipe:
        assert_matches(pipe, model, mse(model, x, y), x, target=y)


class Hooked(nn.LayerNorm):
    def __init__(self, pack):
        super().__init__(6)
        self.pack = pack

    def forward(self, x):
        with torch.autograd.graph.saved_tensors_hooks(self.pack, lambda tensor: tensor):
            return super().forward(x)


@pytest.mark.parametrize("pack", [torch.clone, torch.detach, lambda tensor: tensor])
@pytest.mark.parametrize("schedule", ["1f1b", "zb_h1"])
def test_a_layer_s_own_hooks_may_keep_a_zero_3_weight(pack, schedule, either_way):
    model, (x, y) = plain(layers := [*mlp(2), Hooked(pack), Hooked(pack)]), rows()
    with doubled(layers, schedule, shard="parameters") as pipe:
        assert_matches(pipe, model, mse(model, x, y), x, target=y)
