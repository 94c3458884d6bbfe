"""A model that keeps state in Python either gives the unsplit model's results or is refused.

Inline ranks share their globals, which may hide a fault, so the cases also run in worker processes.
"""

import copy
import random
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches, dense, mlp, pipeline, plain, rows
from torch import nn

import stagewise as sw
from stagewise import private

launches = pytest.mark.parametrize("launch", ["inline", "local"])
BOOST = 1.0


class Calling(nn.Linear):
    """Passes its output through a function."""

    def __init__(self, function):
        super().__init__(6, 6)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


class Chain(nn.Module):
    """Runs the layers in order as `nn.Sequential` does, but from a forward of its own, which later stages replay."""

    def __init__(self, *layers):
        super().__init__()
        self.blocks = nn.ModuleList(layers)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


forms = pytest.mark.parametrize("form", [nn.Sequential, Chain])


def is_rare(x):
    return bool(x.abs().max() > 50)


def rare_rows():
    """Return a batch in which only the second of four microbatches takes the rare branch."""
    x, y = rows()
    x[2] *= 1e4
    return x, y


def loop(model, x, y, parts=4):
    """Return the loss of the unsplit model, run on one microbatch after the other."""
    return F.mse_loss(torch.cat([model(part) for part in x.chunk(parts)]), y)


def trains(pipe, model, x, y):
    assert_matches(pipe, model, loop(model, x, y), x, target=y)


@launches
@pytest.mark.parametrize("way", ["in place", "through data", "numpy"])
def test_a_value_in_a_large_tensor_bars_the_cut(way, launch):
    scratch = np.zeros(50_000) if way == "numpy" else torch.zeros(50_000)

    def write(x):
        (scratch.data if way == "through data" else scratch)[1001] = x.shape[1]
        return x

    layers, (x, y) = [Calling(write), Calling(lambda x: x + float(scratch[1001]))], rows()
    with pipeline(layers, launch=launch, microbatches=4) as pipe:
        with pytest.raises(sw.ConfigError, match="unit 0 changes the variable scratch"):
            pipe.forward_backward(x, target=y)


def test_the_planner_cuts_around_a_large_tensor_that_only_some_units_need():
    scratch = torch.zeros(5000)

    def work(x):
        scratch[: x.numel()] = x.detach().flatten()
        return x * scratch[: x.numel()].clone().view_as(x)

    model = plain([Calling(work), Calling(work)])
    with pipeline(model, launch="local", microbatches=4) as pipe:
        trains(pipe, model, *rows())


def written_on_a_branch():
    def write(x):
        global BOOST
        if is_rare(x):
            BOOST = 2.0
        return x

    return write, lambda x: x * BOOST


def class_attribute_on_a_branch():
    class Settings:
        scale = 1.0

    def write(x):
        if is_rare(x):
            Settings.scale = 2.0
        return x

    return write, lambda x: x * Settings.scale


def nonlocal_on_a_branch():
    scale = 1.0

    def write(x):
        nonlocal scale
        if is_rare(x):
            scale = 2.0
        return x

    return write, lambda x: x * scale


def read_on_a_branch():
    state = {"mean": 0.0}

    def write(x):
        state["mean"] = x.abs().mean().item() + 1
        return x

    return write, lambda x: x * state["mean"] if is_rare(x) else x


def flag_for_one_microbatch():
    state = types.SimpleNamespace(rare=None)

    def write(x):
        state.rare = is_rare(x)
        return x

    return write, lambda x: x * 2 if state.rare else x


def queue_on_a_branch():
    queue = []

    def write(x):
        if is_rare(x):
            queue.append(x.detach().tanh())
        return x

    return write, lambda x: x + queue.pop() if queue else x


def tensor_on_a_branch():
    scratch = torch.zeros(5000)

    def write(x):
        if is_rare(x):
            scratch[777] = 3
        return x

    return write, lambda x: x + scratch[777]


@launches
@forms
@pytest.mark.parametrize(
    ("case", "name"),
    [
        (written_on_a_branch, "the global BOOST"),
        (class_attribute_on_a_branch, "Settings.scale"),
        (nonlocal_on_a_branch, "the variable scale"),
        (read_on_a_branch, "the variable state"),
        (flag_for_one_microbatch, "the variable state"),
        (queue_on_a_branch, "the variable queue"),
        (tensor_on_a_branch, "the variable scratch"),
    ],
)
def test_state_on_a_branch_that_planning_did_not_take_is_refused(case, name, form, launch, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "BOOST", 1.0)
    model = form(*map(Calling, case()))
    with pipeline(model, launch=launch, microbatches=4) as pipe:
        for _ in range(2):
            trains(pipe, model, *rows())
        pipe.zero_grad()
        x, y = rare_rows()
        for _ in range(2):
            with pytest.raises(sw.ConfigError, match=f"changes {name} in stage 0.*another stage depends"):
                pipe.forward_backward(x, target=y)
        assert not pipe.gradients()
        trains(pipe, model, *rows())


class Sharing(nn.Linear):
    def __init__(self, shared, writes):
        super().__init__(6, 6)
        self.shared, self.writes = shared, writes

    def forward(self, x):
        if self.writes and is_rare(x):
            self.shared["scale"] = 2.0
        return super().forward(x) * self.shared.get("scale", 1.0)


@pytest.mark.parametrize("recompute", ["never", "always"])
def test_an_attribute_that_two_layers_share_is_refused_on_a_branch(recompute):
    shared = {}
    model = plain([Sharing(shared, True), Sharing(shared, False)])
    with pipeline(model, microbatches=4, recompute=recompute) as pipe:
        trains(pipe, model, *rows())
        x, y = rare_rows()
        with pytest.raises(sw.ConfigError, match="shared in stage 0"):
            pipe.forward_backward(x, target=y)


class Remembering(Chain):
    scale = 1.0

    def forward(self, x):
        x = super().forward(x * self.scale)
        if is_rare(x):
            self.scale = 0.5
        return x


def test_an_attribute_for_the_next_forward_is_refused_on_a_branch():
    model = Remembering(nn.Linear(6, 6), nn.Linear(6, 6))
    with pipeline(model, microbatches=4) as pipe:
        trains(pipe, model, *rows())
        x, y = rare_rows()
        with pytest.raises(sw.ConfigError, match="an attribute of the model in stage 1"):
            pipe.forward_backward(x, target=y)


class Flagging(Chain):
    """Its last stage writes to a layer of its first, and after the next microbatch nothing shows that it did."""

    def forward(self, x):
        x = super().forward(x)
        self.blocks[0].doubles = is_rare(x)
        return x


class Doubling(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.doubles = False

    def forward(self, x):
        return super().forward(x) * (1 + self.doubles)


def test_a_write_to_another_stages_layer_is_refused_even_if_it_lasts_for_one_microbatch():
    model = Flagging(Doubling(), nn.Linear(6, 6))
    with pipeline(model, microbatches=4) as pipe:
        trains(pipe, model, *rows())
        x, y = rare_rows()
        with pytest.raises(sw.ConfigError, match=r"in stage 1.*another stage depends"):
            pipe.forward_backward(x, target=y)


def test_an_attribute_that_the_journal_carries_is_exact_on_a_branch():
    shared = {}
    model = Chain(Sharing(shared, True), Sharing(shared, False))
    with pipeline(model, microbatches=4) as pipe:
        for x, y in (rows(), rare_rows(), rows()):
            trains(pipe, model, x, y)


@launches
def test_state_that_passes_only_in_backward_is_refused(launch):
    state = {"norm": 1.0}

    def early(x):
        x.register_hook(lambda gradient: gradient / state["norm"])
        return x

    def late(x):
        x.register_hook(lambda gradient: state.update(norm=gradient.norm().item()))
        return x

    x, y = rows()
    with pipeline([Calling(early), Calling(late)], launch=launch, microbatches=4) as pipe:
        with pytest.raises(sw.ConfigError, match="the variable state in stage 1"):
            pipe.forward_backward(x, target=y)


@forms
def test_logs_and_counters_are_allowed_and_count_each_forward_once(form, monkeypatch):
    log, counts = [], {"calls": 0}

    def note(x):
        counts["calls"] += 1
        if is_rare(x) or counts["calls"] % 2:
            log.append(x)
        return x

    model = form(Calling(note), Calling(note))
    with pipeline(model, microbatches=4) as pipe:
        for x, y in (rows(), rare_rows(), rows()):
            trains(pipe, model, x, y)
        assert counts["calls"] == 2 * 3 * 8
        monkeypatch.delattr("stagewise.runtime.model_state.rerun.Rerun.rewound")
        trains(pipe, model, *rare_rows())


def test_state_within_one_stage_is_exact_on_a_branch():
    write, read = queue_on_a_branch()
    model = Chain(Calling(lambda x: read(write(x))), Calling(lambda x: x))
    with pipeline(model, launch="local", microbatches=4) as pipe:
        for x, y in (rows(), rare_rows()):
            trains(pipe, model, x, y)


def test_a_log_is_allowed_in_compiled_layers(monkeypatch):
    monkeypatch.setattr(private, "inductor", lambda graph, _: graph)
    log = []

    def note(x):
        log.append(len(x))
        return x

    model = plain([Calling(note), Calling(note)])
    with pipeline(model, microbatches=4, compile=True) as pipe:
        for _ in range(3):
            trains(pipe, model, *rows())


class Noise(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        makers = {"python": random.Random, "numpy": np.random.default_rng, "legacy": np.random.RandomState}
        self.generator = None if kind == "late" else makers.get(kind, torch.Generator().manual_seed)(0)

    def forward(self, x):
        if self.generator is None:
            self.generator = torch.Generator(x.device).manual_seed(0)
        if isinstance(self.generator, torch.Generator):
            return x * torch.rand(x.shape, generator=self.generator)
        return x * self.generator.random()


kinds = pytest.mark.parametrize("kind", ["torch", "late", "python", "numpy", "legacy"])


@kinds
@forms
def test_a_layers_own_generator_under_recomputation(kind, form):
    model = form(dense(), Noise(kind), dense(), Noise(kind))
    with pipeline(model, recompute="always", microbatches=4) as pipe:
        for _ in range(2):
            trains(pipe, model, *rows())


@launches
def test_a_generator_in_a_closure_under_recomputation(launch):
    def layers():
        torch.manual_seed(1)
        generator = torch.Generator().manual_seed(0)
        return plain([dense(), Calling(lambda x: x * torch.rand(x.shape, generator=generator)), *mlp(2)])

    model = layers()
    with pipeline(layers(), recompute="always", microbatches=4, launch=launch) as pipe:
        for _ in range(2):
            trains(pipe, model, *rows())


@kinds
def test_a_pass_that_is_undone_puts_the_generator_back(kind):
    model = plain([*mlp(3), Noise(kind)])
    with pipeline(model, microbatches=1) as pipe:
        x, y = rows()
        pipe.verify(x, target=y)
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)


def test_every_rank_knows_how_far_a_generator_has_got():
    model, (x, y) = plain([*mlp(3), Noise("torch")]), rows()
    with pipeline(model, microbatches=1) as pipe:
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
        pipe.verify(x, target=y)  # rank 0 runs its own copy of the last layer


class Masking(Chain):
    def forward(self, x):
        mask = torch.rand(x.shape, generator=self.generator)
        return super().forward(x * mask) * mask


def test_a_generator_of_outer_code_with_two_stages_on_a_rank():
    model = Masking(*mlp(4))
    model.generator = torch.Generator().manual_seed(0)
    with pipeline(model, "zb_v", microbatches=4, recompute="always") as pipe:
        for _ in range(2):
            trains(pipe, model, *rows())


def test_a_generator_that_two_stages_share_is_refused():
    first, (x, y) = Noise("torch"), rows()
    with pipeline([first, copy.copy(first)], microbatches=4) as pipe:
        with pytest.raises(sw.ConfigError, match="generator"):
            pipe.forward_backward(x, target=y)


@pytest.mark.parametrize("kind", ["torch", "late"])
def test_a_generator_is_refused_with_replicas(kind):
    x, y = rows()
    with pipeline([Noise(kind), *mlp(3)], replicas=2, microbatches=2) as pipe:
        with pytest.raises(sw.ConfigError, match=r"its own generator, 0.generator"):
            pipe.forward_backward(x, target=y)
