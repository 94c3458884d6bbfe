"""Test cases for `offload=`. Each takes `make(model, **options)`, which builds a pipeline that offloads."""

import copy
import tempfile

import language_models
import peft
import pytest
import torch
import torch.nn.functional as F
from cases import language_model, token_loss
from grids import adam, assert_near, padded, step_plain
from oracle import assert_matches, assert_same, mlp, plain, rows
from torch import nn

import stagewise as sw

UNSEEN_BY_PLANNING = {"survey": False, "microbatches": 1, "recompute": "never", "replicas": 1, "shard": None}
"""A weight that planning sees a forward write to would not be offloaded."""


def half_frozen(count=8):
    """Return layers of which only the biases and every fourth weight are trained."""
    layers = mlp(count)
    for index, layer in enumerate(layers):
        layer[0].weight.requires_grad_(index % 4 == 1)
    return layers


def train(pipe, model, optimizer, steps=2, loss_fn=F.mse_loss, batch=rows):
    """Compare the loss, every gradient, the norm and the weights with the plain model's, at each step."""
    for _ in range(steps):
        x, y = batch(8)
        assert_matches(pipe, model, loss_fn(model(x), y), x, target=y)
        norm = step_plain(model, optimizer, loss_fn(model(x), y))
        assert pipe.optimizer_step().grad_norm == pytest.approx(norm)
        assert_same(pipe.state_dict(), model.state_dict())


def every_call(make):
    model = plain(layers := half_frozen())
    with make(layers, optimizer=adam, clip_norm=0.05) as pipe:
        x, y = rows()
        torch.testing.assert_close(pipe(x).cpu(), model(x))
        train(pipe, model, optimizer := adam(model.parameters()))
        assert pipe.eval_step(x, target=y) == pytest.approx(F.mse_loss(model(x), y).item())
        pipe.verify(x, target=y)
        pipe.profile(x, target=y)
        train(pipe, model, optimizer)


def tied_weights(make):
    for frozen in (True, False):
        model = plain(layers := language_model(tied=True))
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not frozen or name.endswith("bias"))
        with make(layers, loss_fn=token_loss, optimizer=adam, clip_norm=0.05) as pipe:
            train(pipe, model, adam(model.parameters()), loss_fn=token_loss, batch=padded)


def freezing_and_unfreezing(make):
    model = plain(layers := half_frozen())
    optimizer = adam(model.parameters())
    with make(layers, optimizer=adam, clip_norm=0.05, ema=0.5) as pipe:
        train(pipe, model, optimizer)
        for index in (0, 1, 5, 6):
            weight = layers[index][0].weight
            weight.requires_grad_(not weight.requires_grad)
        train(pipe, model, optimizer)
        layers[1][0].weight.requires_grad_(True)
        train(pipe, model, optimizer)


def loading_and_on_ranks(make):
    def halve(modules, _):
        for parameter in modules.parameters():
            parameter.data.mul_(0.5)

    model = plain(layers := half_frozen())
    optimizer = adam(model.parameters())
    with make(layers, optimizer=adam, clip_norm=0.05) as pipe:
        train(pipe, model, optimizer, steps=1)
        model.load_state_dict(plain(mlp()).state_dict())
        pipe.load_state_dict(model.state_dict())
        train(pipe, model, optimizer, steps=1)
        halve(model, None)
        pipe.on_ranks(halve)
        train(pipe, model, optimizer, steps=1)


def resuming_with_and_without(make):
    layers, batches = half_frozen(), [rows() for _ in range(3)]
    model = copy.deepcopy(plain(layers))
    optimizer = adam(model.parameters())
    average = copy.deepcopy(model.state_dict())
    with tempfile.TemporaryDirectory() as folder:
        for step, (x, y) in enumerate(batches):
            with make(
                layers, optimizer=adam, clip_norm=0.05, ema=0.5, **{"offload": "never"} if step == 1 else {}
            ) as pipe:
                if step:
                    pipe.load(folder)
                pipe.train_step(x, target=y)
                pipe.save(folder)
                step_plain(model, optimizer, F.mse_loss(model(x), y))
                assert_same(pipe.state_dict(), model.state_dict())
                average = {name: (average[name] + value) / 2 for name, value in model.state_dict().items()}
                with pipe.averaged():
                    assert_same(pipe.state_dict(), average)


class Decaying(nn.Module):
    """Changes a frozen weight in each forward, as a codebook's moving average does."""

    def __init__(self, way):
        super().__init__()
        self.way, self.scale = way, nn.Parameter(torch.ones(6), requires_grad=False)

    def forward(self, x):
        if self.way == "in place":
            self.scale.mul_(0.9)
        elif self.way == "through data":
            self.scale.data.mul_(0.9)
        else:
            self.scale.data = self.scale.detach() * 0.9
        return x + self.scale


def forwards_that_write_to_frozen_weights(make):
    layers = half_frozen(4) + [Decaying(way) for way in ("in place", "through data", "by assignment")] + mlp(1)
    model = copy.deepcopy(plain(layers))
    with make(layers, **UNSEEN_BY_PLANNING) as pipe:
        for _ in range(3):
            x, y = rows()
            assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
            assert_same(pipe.state_dict(), model.state_dict())


class Shrinking(nn.Linear):
    """Replaces its weight's data after it has used it, so backward needs the earlier data."""

    def forward(self, x):
        output = super().forward(x)
        self.weight.data = self.weight.data * 0.5
        return output


class Normalising(nn.Module):
    """Keeps its running statistics in frozen parameters."""

    def __init__(self):
        super().__init__()
        self.mean, self.variance = (nn.Parameter(torch.ones(6), requires_grad=False) for _ in range(2))

    def forward(self, x):
        return F.batch_norm(x, self.mean, self.variance, training=True)


def statistics_and_replaced_data_in_frozen_weights(make):
    layers = [*mlp(1), Shrinking(6, 6).requires_grad_(False), *half_frozen(4), Normalising(), *mlp(1)]
    model = copy.deepcopy(plain(layers))
    with make(layers, **UNSEEN_BY_PLANNING) as pipe:
        for _ in range(2):
            x, y = rows()
            assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
            assert_same(pipe.state_dict(), model.state_dict())


class Conditioned(nn.Module):
    """Keeps its running statistics in the rows of a frozen matrix, which batch norm's kernel changes unannounced."""

    def __init__(self, announces, rows):
        super().__init__()
        self.announces, self.statistics = announces, nn.Parameter(torch.ones(rows, 6), requires_grad=False)

    def forward(self, x):
        output = F.batch_norm(x, self.statistics[0], self.statistics[1], training=True)
        if self.announces:
            torch.autograd.graph.increment_version(self.statistics)
        return output.detach() + x


def writes_through_a_raw_pointer(make):
    options = UNSEEN_BY_PLANNING | {"offload": "frozen"}
    x, y = rows()
    for size in (2, 200):  # the checksum treats a tensor's last bytes apart
        with make([*half_frozen(4), Conditioned(False, size), *mlp(1)], **options) as pipe:
            with pytest.raises(sw.ConfigError, match=r"writes to 4\.statistics .*increment_version"):
                pipe.forward_backward(x, target=y)
    layers = [*half_frozen(4), Conditioned(True, 2), *mlp(1)]
    model = copy.deepcopy(plain(layers))
    with make(layers, **options) as pipe:
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
        assert_same(pipe.state_dict(), model.state_dict())


class Positioned(nn.Module):
    """Uses a view of a frozen weight between all of its blocks."""

    def __init__(self):
        super().__init__()
        self.positions = nn.Parameter(torch.randn(3, 6), requires_grad=False)
        self.blocks = nn.ModuleList(half_frozen(6))

    def forward(self, x):
        position = self.positions[1]
        for block in self.blocks:
            x = block(x) * position
        return x


def a_view_of_a_frozen_weight_crosses_the_cuts(make):
    with make(model := Positioned(), optimizer=adam, clip_norm=0.05) as pipe:
        train(pipe, model, adam(model.parameters()))


class Caching(nn.Linear):
    transposed = None

    def forward(self, x):
        if self.transposed is None:
            self.transposed = self.weight.t()
        return x @ self.transposed + self.bias


def a_kept_view_of_a_frozen_weight_follows_a_load(make):
    def layers():
        caching = Caching(6, 6)
        caching.weight.requires_grad_(False)
        return [*half_frozen(2), caching, *half_frozen(2)]

    x = rows()[0]
    with make(layers(), replicas=1, shard=None) as pipe:
        for _ in range(2):
            pipe(x)
            pipe.load_state_dict((model := plain(layers())).state_dict())
            torch.testing.assert_close(pipe(x).cpu(), model(x))


def a_loss_on_the_whole_batch(make):
    def contrastive(output, target):
        return F.cross_entropy(output @ target.T, torch.arange(len(output), device=output.device))

    model = plain(layers := half_frozen())
    with make(layers, loss_fn=contrastive, optimizer=adam, clip_norm=0.05) as pipe:
        train(pipe, model, adam(model.parameters()), loss_fn=contrastive)


def a_failed_step(make):
    def picky(x):
        if x.isnan().any():
            raise ValueError("not a number")
        return x

    layers = half_frozen()
    model = plain(layers := [*layers[:5], picky, *layers[5:]])
    with make(layers, optimizer=adam, clip_norm=0.05) as pipe:
        train(pipe, model, optimizer := adam(model.parameters()), steps=1)
        x, y = rows()
        with pytest.raises(sw.RankError, match="not a number"):
            pipe.train_step(x.index_fill(0, torch.tensor(5), torch.nan), target=y)
        train(pipe, model, optimizer, steps=1)


def lora_and_generation(make, **settings):
    base = language_models.build("llama", tie_word_embeddings=True, **settings)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    with make(model, loss_fn=None, optimizer=adam, microbatches=2) as pipe:
        for _ in range(2):
            language_models.assert_matches_unsplit(pipe, model, arguments := language_models.batch())
        prompt = {"input_ids": arguments["input_ids"][:, :4], "max_new_tokens": 3, "do_sample": False}
        prompt["attention_mask"] = torch.ones_like(prompt["input_ids"])
        assert torch.equal(pipe.generate(**prompt).cpu(), model.eval().generate(**prompt))
        assert_near(pipe.state_dict(), model.state_dict())
    torch.set_default_dtype(torch.float64)


CASES = {
    case.__name__: case
    for case in (
        every_call,
        tied_weights,
        freezing_and_unfreezing,
        loading_and_on_ranks,
        resuming_with_and_without,
        forwards_that_write_to_frozen_weights,
        statistics_and_replaced_data_in_frozen_weights,
        a_view_of_a_frozen_weight_crosses_the_cuts,
        a_kept_view_of_a_frozen_weight_follows_a_load,
        a_loss_on_the_whole_batch,
        a_failed_step,
        lora_and_generation,
    )
}
LAYOUTS = [
    {"offload": "all", "schedule": "zb_v"},
    {"offload": "frozen", "schedule": "1f1b", "recompute": "always"},
    {"offload": "optimizer", "schedule": "1f1b", "replicas": 2, "shard": "parameters"},
    {"offload": "all", "schedule": "gpipe", "replicas": 2, "recompute": "offload"},
    {"offload": "all", "schedule": "1f1b", "replicas": 2, "shard": "gradients"},
]
