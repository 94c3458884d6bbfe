"""Ordinary modules, with their own forward."""

import copy
import dataclasses
import logging
import random
import sys
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches, assert_same, check, dense, everywhere, mlp, pipeline, rows, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

import stagewise as sw
from stagewise.runtime.autograd.boundary import Exit


class Net(nn.Module):
    """Six blocks, and whatever outer code a test gives it."""

    def __init__(self, outer, block=dense):
        super().__init__()
        self.outer, self.gain = outer, nn.Parameter(torch.rand(6))
        self.blocks = nn.ModuleList(block() for _ in range(6))
        self.register_buffer("offset", torch.rand(6))

    def forward(self, x):
        return self.outer(self, x)


def through(net, x, call=lambda block, x: block(x)):
    for block in net.blocks:
        x = call(block, x)
    return x


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(()))
        self.down, self.up = nn.ModuleList(mlp(4)), nn.ModuleList(nn.Linear(12, 6) for _ in range(4))

    def forward(self, x, settings, y):
        skips = []
        for block in self.down:
            x = x + self.scale * block(x)
            skips.append(x)
            x = x.relu() if self.scale * settings.gain > 1 and x.isfinite().all() else x.sin()
        for block in self.up:
            x = self.scale * block(torch.cat([x, skips.pop()], 1))
        return types.SimpleNamespace(loss=F.mse_loss(x, y), prediction=x)


@everywhere
def test_a_hand_written_unet(schedule, ranks):
    model = UNet()
    with pipeline(model, schedule, ranks, loss_fn=None, recompute="except_last") as pipe:
        for count, gain in ((8, 0.0), (5, 100.0)):
            (x, y), settings = rows(count), types.SimpleNamespace(gain=gain)
            assert_matches(pipe, model, model(x, settings, y).loss, x, settings, y=y)
        torch.testing.assert_close(pipe(x, settings, y).prediction, model(x, settings, y).prediction)


def test_the_unet_cut_at_every_block_and_in_real_processes():
    model, (x, y), settings = UNet(), rows(), types.SimpleNamespace(gain=100.0)
    names = [f"{side}.{i}" for side in ("down", "up") for i in range(4)]
    for options in ({"ranks": 8}, {"ranks": 4, "schedule": "zb_v", "launch": "local"}):
        with pipeline(model, split=names[1:], loss_fn=None, **options) as pipe:
            assert_matches(pipe, model, model(x, settings, y).loss, x, settings, y)
            assert [unit.name for unit in pipe.plan.units] == names


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x, copy):
        return x * 1 if copy else x

    @staticmethod
    def backward(context, gradient):
        return -2 * gradient, None


class Inject(torch.autograd.Function):
    """Gives a loss a gradient without reading the loss's data."""

    @staticmethod
    def forward(context, x, loss):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, gradient.sum(1)


class Storing(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)

    def forward(self, x, shared=None):
        x = super().forward(x).tanh()
        self.penalty = x.square().mean(1)
        if isinstance(shared, dict):
            x, shared["key"] = x + shared.get("key", 0), x.cos()
        elif shared is not None:
            shared.items.append(x)
            shared.count += 1
            x = x * shared.count + shared.items[0]
        return x


@dataclasses.dataclass
class Shared:
    items: list
    count: int = 0


def filled_in_place(net, x):
    buffer = torch.zeros(6, *x.shape)
    first = buffer[0]
    for i, block in enumerate(net.blocks):
        buffer[i] = x = block(x)
        buffer[i].mul_(2)
    return buffer.sum(0) + first


def with_hooks(net, x):
    outputs = []
    handles = [
        block[0].register_forward_hook(lambda _, __, out: outputs.append(out) or out * 2) for block in net.blocks
    ]
    try:
        return through(net, x) + sum(outputs)
    finally:
        for handle in handles:
            handle.remove()


def with_shared(shared):
    return lambda net, x: (lambda state: through(net, x, lambda block, x: block(x, shared=state)))(shared())


def in_place(net, x):
    x *= 2
    return through(net, x, lambda block, x: (block(x) + 0).add_(net.gain).unsqueeze_(0).squeeze_(0))


def under_a_device(net, x):
    with torch.device("cpu"):
        x = net.blocks[0][0](x)
    return through(net, x)


OUTER = {
    "a root parameter and buffer": lambda net, x: through(net, x, lambda block, x: block(x) * net.gain + net.offset),
    "another block's weight": lambda net, x: through(net, x @ net.blocks[5][0].weight) @ net.blocks[0][0].weight.t(),
    "python values": lambda net, x: through(net, x, lambda b, x: b(x) * net.gain.sum().item() * len(x.tolist()[0])),
    "several results": lambda net, x: through(net, x, lambda b, x: torch.cat(b(x).sort(1).values.chunk(2, 1)[::-1], 1)),
    "in place": in_place,
    "a tensor in a slice": lambda net, x: through(net, x, lambda b, x: b(x[:, : net.gain.ceil().sum().long()])),
    "filled in place": filled_in_place,
    "a custom function": lambda net, x: through(net, x, lambda block, x: Reverse.apply(block(x), True)),
    "a custom identity": lambda net, x: through(net, x, lambda block, x: Reverse.apply(block(x), False)),
    "checkpoints": lambda net, x: through(net, x, lambda block, x: checkpoint(block, x, use_reentrant=False)),
    "forward called directly": lambda net, x: through(net, x, lambda block, x: block.forward(x)),
    "a block's layer": lambda net, x: through(net, x, lambda block, x: net.blocks[0][0](block(block[0](x)))),
    "a block's layer under a mode": under_a_device,
    "no_grad": lambda net, x: through(net, torch.no_grad()(through)(net, x)),
    "backwards, twice": lambda net, x: through(net, nn.Sequential(*net.blocks[::-1])(x)),
    "hooks": with_hooks,
    "a gradient hook": lambda net, x: through(
        net, x, lambda b, x: (y := b(x), y.requires_grad and y.register_hook(torch.neg))[0]
    ),
}
STORING = {
    "attributes": lambda net, x: through(net, x) + sum(block.penalty for block in net.blocks)[:, None],
    "an attribute that is never read": lambda net, x: Inject.apply(through(net, x), net.blocks[0].penalty),
    "a dict": with_shared(dict),
    "an object": with_shared(lambda: Shared([])),
}


@pytest.mark.parametrize("name", [*OUTER, *STORING])
@pytest.mark.parametrize(
    ("schedule", "ranks", "options"),
    [("1f1b", 6, {}), ("zb_v", 2, {"recompute": "except_last"}), ("auto", 3, {"copy": False})],
)
def test_outer_code(name, schedule, ranks, options):
    model = Net(OUTER[name]) if name in OUTER else Net(STORING[name], Storing)
    reference = copy.deepcopy(model)
    with pipeline(model, schedule, ranks, microbatches=3, **options) as pipe:
        for x, y in (rows(7), rows(4)):
            assert_matches(pipe, reference, F.mse_loss(reference(x.clone()), y), x, target=y)
        torch.testing.assert_close(pipe(x), reference(x.clone()))
    assert not any(key in vars(module) for module in model.modules() for key in ("forward", "_compiled_call_impl"))


@pytest.mark.parametrize("owner", [0, 3, 5])
@pytest.mark.parametrize(("schedule", "ranks"), [("1f1b", 3), ("zb_v", 2)])
@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda: nn.Embedding(2, 6), lambda layer, x: x * layer((x[:, 0] > 0).long())),
        (lambda: nn.Conv1d(6, 6, 1), lambda layer, x: layer(x[..., None])[..., 0]),
    ],
)
def test_outer_code_calls_a_layer_within_a_block(make, use, schedule, ranks, owner):
    model = Net(lambda net, x: through(net, use(net.blocks[owner][0].extra, x)))
    model.blocks[owner][0].extra = make()
    check(model, *rows(), schedule=schedule, ranks=ranks)


def test_outer_code_checkpoints_a_layer_within_a_block():
    def again(block, x):
        return checkpoint(block[0], x, use_reentrant=False)

    check(Net(lambda net, x: again(net.blocks[5], through(net, x))), *rows(), schedule="zb_h1", ranks=2)
    with pytest.raises(sw.ConfigError, match="ran differently"):
        check(Net(lambda net, x: through(net, again(net.blocks[0], x))), *rows(), schedule="zb_h1", ranks=2)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_what_units_stored_in_inference_does_not_trouble_planning():
    model, (x, y) = Net(through, lambda: nn.utils.weight_norm(nn.Linear(6, 6))), rows()
    with pipeline(model, "zb_v", split="auto") as pipe:
        torch.testing.assert_close(pipe(x), model(x))
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
        assert pipe.verify(x, target=y).gradients == 18


def test_only_what_is_still_needed_crosses(monkeypatch):
    sent, release = [], Exit.release
    monkeypatch.setattr(Exit, "release", lambda self: (sent.append(len(self.message.tensors)), release(self))[1])
    check(Net(lambda net, x: through(net, x, lambda block, x: x + block(x)), Storing), *rows(), ranks=6, microbatches=2)
    assert sent == [1] * 10


def test_outer_code_reports_once():
    def outer(net, x):
        return through(
            net, x, lambda block, x: (sw.add_loss((y := block(x)).mean()), sw.log_metric("m", y.mean()), y)[2]
        )

    model, (x, y) = Net(outer), rows()
    means = [nn.Sequential(*model.blocks[: i + 1])(x).mean() for i in range(6)]
    with pipeline(model, "zb_v", 3) as pipe:
        result = assert_matches(pipe, model, F.mse_loss(model(x), y) + sum(means), x, target=y)
    assert result.metrics == {"m": pytest.approx(sum(means).item() / 6)}


def test_random_outer_code_and_layer_drop():
    def outer(net, x):
        noise = torch.randn_like(x) * np.random.rand()
        for block in net.blocks:
            if torch.rand(()) > 0.4:
                x = checkpoint(block, F.dropout(x, 0.2) + noise * random.random(), use_reentrant=False)
        return x * net.gain

    model, (x, y), gradients = Net(outer, lambda: nn.Sequential(nn.Dropout(0.2), dense())), rows(), []
    for schedule, ranks in [("auto", 1), ("1f1b", 6), ("zb_v", 3)]:
        with pipeline(model, schedule, ranks, microbatches=8, seed=2) as pipe:
            pipe.verify(x, target=y)
            pipe.forward_backward(x, target=y)
            gradients.append(pipe.gradients())
    assert_same(gradients[1], gradients[0])
    assert_same(gradients[2], gradients[0])


def test_units_in_another_order_than_planned():
    model = Net(lambda net, x: nn.Sequential(*net.blocks[:: -1 if len(x) == 3 else 1])(x))
    with pipeline(model, ranks=3, microbatches=1, optimizer=sgd) as pipe:
        (x, y), (u, v) = rows(), rows(3)
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
        with pytest.warns(UserWarning, match="planning did not see"):
            assert_matches(pipe, model, F.mse_loss(model(u), v), u, target=v)


@pytest.mark.parametrize("schedule", ["1f1b", "zb_v"])
def test_state_that_is_written_before_the_first_unit_is_right(schedule):
    def outer(net, x):
        net.calls += 1
        net.offset += 1
        return through(net, x + net.offset, lambda block, x: block(x) * net.calls)

    model, (x, y) = Net(outer), rows()
    model.calls = 0
    with pipeline(model, schedule, microbatches=2, recompute="always") as pipe:
        for _ in range(2):
            loss = sum(F.mse_loss(model(a), b) for a, b in zip(x.chunk(2), y.chunk(2), strict=True)) / 2
            assert_matches(pipe, model, loss, x, target=y)


SCALE, CALLS = 1.0, []


class Talking(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)

    def forward(self, x):
        global SCALE
        x, SCALE = super().forward(x) * SCALE, x.detach().abs().mean().item()
        return x


class Logging(Talking):
    def forward(self, x):
        CALLS.append(len(x))
        return nn.Linear.forward(self, x)


def late(write):
    def outer(net, x):
        x = through(net, x + net.offset + getattr(net, "memory", 0))
        write(net, x.detach().mean(0))
        return x

    return outer


def with_callback(net, x):
    outputs = []
    return through(net, x, lambda block, x: block(x, outputs.append)) + sum(outputs)


class Calling(Talking):
    def forward(self, x, callback):
        callback(nn.Linear.forward(self, x))
        return x.sin()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: Net(through, Talking), "unit blocks.0 changes the global SCALE"),
        (lambda: [Talking() for _ in range(4)], "unit 0 changes the global SCALE"),
        (lambda: Net(late(lambda net, value: net.offset.copy_(value))), "buffer offset changes.*blocks.0, blocks.5"),
        (lambda: Net(late(lambda net, value: setattr(net, "offset", value))), "buffer offset changes"),
        (lambda: Net(late(lambda net, value: setattr(net, "memory", value))), "attribute of the model.*next forward"),
        (lambda: Net(with_callback, Calling), "Near blocks.5.*a callback"),
        (lambda: Net(lambda net, x: checkpoint(through, net, x, use_reentrant=False)), "blocks.1: a checkpoint spans"),
        (
            lambda: Net(lambda net, x: through(net, x * net.gain, lambda b, x: checkpoint(b, x, use_reentrant=True))),
            "use_reentrant=False",
        ),
    ],
)
def test_what_cannot_be_cut_exactly_is_refused(model, message):
    x, y = rows()
    with pipeline(model()) as pipe, pytest.raises(sw.ConfigError, match=message):
        pipe.forward_backward(x, target=y)


class Locking(nn.Linear):
    def forward(self, x):
        self.lock = threading.Lock()
        return super().forward(x)


def test_a_unit_that_stores_something_unpicklable_is_logged_once(caplog):
    model, (x, y) = Net(through), rows()
    model.blocks[5] = Locking(6, 6)
    with caplog.at_level(logging.DEBUG, "stagewise.model.module.recording"), pipeline(model, microbatches=4) as pipe:
        pipe.forward_backward(x, target=y)
    (message,) = [record.getMessage() for record in caplog.records if record.name == "stagewise.model.module.recording"]
    assert "blocks.5" in message and "_thread.lock" in message


def test_harmless_global_state_is_allowed_and_planning_leaves_none():
    CALLS.clear()
    check(Net(through, Logging), *rows(), "auto", microbatches=2)
    assert sorted(CALLS) == [4] * 12 + [8] * 6


def test_outer_code_that_differs_between_stages_is_refused():
    coin = iter([0] * 3 + [1, 0] * 20)
    model, (x, y) = Net(lambda net, x: through(net, x * net.gain if next(coin) else x)), rows()
    with pipeline(model, microbatches=1) as pipe, pytest.raises(sw.ConfigError, match="ran differently on two stages"):
        for _ in range(3):
            pipe.forward_backward(x, target=y)


def test_split_takes_module_names_and_markers():
    x, y = rows()
    assert check(Net(through), x, y, split=["blocks.4"]).split == (4, 2)
    assert list(check(Net(through), x, y, split=["blocks.0.1"]).unit_ranks.items())[:2] == [
        ("blocks.0.0", 0),
        ("blocks.0.1", 1),
    ]
    marked = Net(lambda net, x: through(net, x, lambda block, x: (block is net.blocks[1] and sw.cut(), block(x))[1]))
    assert check(marked, x, y, "auto").split == (1, 5)
    with pytest.raises(sw.ConfigError, match=r"Did you mean 'blocks\.4'"):
        pipeline(Net(through), split=["block.4"])
    with pytest.raises(sw.ConfigError, match="needs 7 stages, but the model has only 6"):
        pipeline(Net(through), ranks=7)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("as_list", [True, False])
def test_deferred_batch_norm_has_the_whole_batchs_statistics(momentum, as_list):
    class Beside(nn.Module):
        """Every norm sees inputs that no other norm has changed, so the whole batch's statistics are known."""

        def __init__(self):
            super().__init__()
            self.linear, self.norm = nn.Linear(6, 6), nn.BatchNorm1d(6, momentum=momentum)

        def forward(self, x):
            x = self.linear(x)
            return x + 0 * self.norm(x)

    model = nn.Sequential(*(Beside() for _ in range(4))) if as_list else Net(through, Beside)
    with pipeline(model, "zb_v", microbatches=3, batch_norm="deferred", recompute="always") as pipe:
        for x, y in (rows(11), rows(7)):
            assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
        assert_same(pipe.state_dict(), model.state_dict())


class Transposing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(mlp(4))

    def forward(self, x):
        weight = self.layers[0][0].weight.T
        for layer in self.layers:
            x = layer(x)
        return x @ weight


def test_a_view_of_a_weight_crosses_a_cut_without_gradients():
    model, (x, _) = Transposing(), rows()
    with pipeline(model) as pipe:
        torch.testing.assert_close(pipe(x), model(x))


def test_a_later_patch_of_a_block_s_class_takes_effect(monkeypatch):
    class Block(nn.Linear):
        pass

    model, (x, y) = Net(through, lambda: Block(6, 6)), rows()
    with pipeline(model, copy=False) as pipe:
        pipe.eval_step(x, target=y)
        monkeypatch.setattr(Block, "forward", lambda self, x: F.linear(x, self.weight).tanh())
        assert pipe.eval_step(x, target=y) == pytest.approx(F.mse_loss(model(x), y).item())


def test_replaying_a_block_takes_only_a_few_calls():
    def calls_in_last_stage(earlier):
        counts = []

        def counted(net, x):
            calls = []
            sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
            try:
                return through(net, x)
            finally:
                sys.setprofile(None)
                counts.append(len(calls))

        model, (x, y) = Net(counted), rows()
        model.blocks = nn.ModuleList(dense() for _ in range(earlier + 1))
        with pipeline(model, split=[earlier, 1], microbatches=1, copy=False) as pipe:
            for _ in range(2):
                pipe.eval_step(x, target=y)
        return counts[-1]

    assert 0 < (calls_in_last_stage(22) - calls_in_last_stage(2)) / 20 <= 12


def test_a_submodule_that_is_added_later_is_watched_too():
    class Count(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x + self.calls

    model, (x, y) = Net(lambda net, x: through(net, getattr(net, "extra", torch.clone)(x))), rows()
    with pipeline(model, copy=False, microbatches=1) as pipe:
        for _ in range(2):
            pipe.eval_step(x, target=y)
        model.extra = Count()
        expected = F.mse_loss(copy.deepcopy(model)(x), y).item()
        assert pipe.eval_step(x, target=y) == pytest.approx(expected) and model.extra.calls == 1


def test_a_block_that_the_user_has_compiled_whole():
    class Block(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    model, (x, y) = Net(through, lambda: Block(6, 6)), rows()
    expected = F.mse_loss(model(x), y).item()
    with pipeline(model, copy=False) as pipe:
        pipe.eval_step(x, target=y)
        model.blocks[1].compile(fullgraph=True, backend="eager")
        assert pipe.eval_step(x, target=y) == pytest.approx(expected)
