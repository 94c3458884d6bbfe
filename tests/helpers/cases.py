"""Hard cases for lists of layers. Each takes `make(layers, **options)`, so it runs under any schedule and launch.

Every model has eight layers or more, so that it fills two stages on each of four ranks.
"""

import copy
import dataclasses
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches, assert_same, dense, gradients_of, mlp, plain, rows, sgd
from torch import nn

import stagewise as sw

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def same(make, layers, x, y, loss_fn=F.mse_loss, **options):
    model = plain(layers)
    with make(layers, loss_fn=loss_fn, **options) as pipe:
        assert_matches(pipe, model, loss_fn(model(copy.deepcopy(x)), y), x, target=y)


def token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def language_model(tied=False):
    layers = [nn.Embedding(11, 6), *mlp(6), nn.Linear(6, 11, bias=False)]
    if tied:
        layers[-1].weight = layers[0].weight
    return layers


def tokens(*shape):
    return torch.randint(11, shape)


@case
def lengths_change_within_and_between_steps(make):
    model = plain(layers := language_model())
    with make(layers, loss_fn=token_loss, microbatches=3) as pipe:
        xs, ys = ([tokens(2, length) for length in (5, 9, 3)] for _ in range(2))
        loss = F.cross_entropy(torch.cat([model(x).flatten(0, 1) for x in xs]), torch.cat([y.flatten() for y in ys]))
        assert_matches(pipe, model, loss, sw.Microbatches(xs), target=sw.Microbatches(ys))
        for length in (8, 9, 8):
            x, y = tokens(6, length), tokens(6, length)
            assert_matches(pipe, model, token_loss(model(x), y), x, target=y)


@case
def uneven_and_few_rows(make):
    model = plain(layers := mlp())
    with make(layers, microbatches=3) as pipe:
        for count in (8, 1, 2, 3):
            x, y = rows(count)
            assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)


class Carry(nn.Linear):
    """Checks everything that travels with the activations."""

    def forward(self, value):
        pair, box = value["nested"][1]
        assert (value["none"], value["flag"], value["three"]) == (None, True, 3)
        assert (value["mask"].dtype, value["indices"].dtype) == (torch.bool, torch.int64)
        assert value["nested"][0] is value["x"]
        assert isinstance(pair, value["types"][0]) and isinstance(box, value["types"][1]) and box.label == "box"
        x = super().forward(value["x"].gather(1, value["indices"]) * value["mask"] + pair.left * box.content).tanh()
        return value | {"x": x, "nested": (x, (pair, box))}


@case
def nested_values_cross_intact(make):
    Pair = namedtuple("Pair", "left right")

    @dataclasses.dataclass
    class Box:
        content: torch.Tensor
        label: str

    def wrap(x):
        extras = {"none": None, "flag": True, "three": 3, "mask": x > -0.5, "indices": x.argsort(1)}
        return {"x": x, "nested": (x, (Pair(x.sin(), 2.5), Box(x.cos(), "box"))), "types": (Pair, Box), **extras}

    same(make, [nn.Sequential(dense(), plain([wrap])), *(Carry(6, 6) for _ in range(6)), lambda v: v["x"]], *rows())


class Odd(nn.Linear):
    def forward(self, value):
        if isinstance(value, tuple):
            transposed, sliced, expanded, channels_last, empty, scalar = value
            assert transposed.stride(1) == 1 and expanded.stride(1) == 0 and scalar.ndim == 0
            assert channels_last.is_contiguous(memory_format=torch.channels_last)
            parts = transposed.flatten(1), sliced.repeat(1, 2), expanded.sum(1), channels_last.sum(2).flatten(1)
            value = sum(parts) * scalar + empty.sum()
        x = super().forward(value).tanh()
        image = torch.stack([x.view(-1, 2, 3), x.view(-1, 2, 3).sin()], 2).contiguous(memory_format=torch.channels_last)
        expanded = x[:, None].expand(-1, 4, -1)
        return x.view(-1, 2, 3).transpose(1, 2), x[:, ::2], expanded, image, x[:, :0], self.bias.sum()


@case
def odd_layouts_cross(make):
    x, y = rows()
    same(make, [Odd(6, 6) for _ in range(8)], x, y, lambda out, y: F.mse_loss(out[0].flatten(1), y))


@case
def stages_begin_in_place_and_end_with_a_view(make):
    blocks = [
        nn.Sequential(nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(6, 6), nn.Unflatten(1, (2, 3))) for _ in range(8)
    ]
    x, y = torch.randn(8, 2, 3), torch.randn(8, 2, 3)
    before = x.clone()
    same(make, blocks, x, y, recompute="except_last")
    assert torch.equal(x, before)


class WithTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, value):
        x, table, _ = value if isinstance(value, tuple) else (value, torch.linspace(0, 1, 6).to(value.device), None)
        assert not table.requires_grad
        return self.used(x + table).tanh(), table, self.unused(x)


@case
def constants_and_unused_outputs(make):
    same(make, [WithTable() for _ in range(8)], *rows(), lambda out, y: F.mse_loss(out[0], y))


class Skipping(nn.Linear):
    def forward(self, value):
        older, newer = value if isinstance(value, tuple) else (0, value)
        return newer, super().forward(older + newer).tanh()


@case
def a_value_passes_through_a_stage(make):
    same(make, [Skipping(6, 6) for _ in range(8)], *rows(), lambda out, y: F.mse_loss(out[0] + out[1], y))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(6, 2, batch_first=True)

    def forward(self, value):
        x, padding = value
        return x + self.attention(x, x, x, key_padding_mask=padding)[0], padding


@case
def every_stage_sees_the_mask(make):
    padding = torch.arange(5) < torch.tensor([0, 3, 1, 4, 2, 0])[:, None]
    x, y = (torch.randn(6, 5, 6), padding), torch.randn(6, 6)
    same(make, [Attention() for _ in range(8)], x, y, lambda out, y: F.mse_loss(out[0][:, -1], y))


class Bags(nn.EmbeddingBag):
    def forward(self, value):
        return super().forward(value["ids"], value["offsets"])


@case
def packed_rows(make):
    model = plain(layers := [Bags(11, 6), *mlp(7)])
    ids, y = tokens(12), torch.randn(5, 6)
    whole = {"ids": ids, "offsets": torch.tensor([0, 2, 7, 8, 11])}
    parts = [{"ids": ids[:7], "offsets": torch.tensor([0, 2])}, {"ids": ids[7:], "offsets": torch.tensor([0, 1, 4])}]
    with make(layers, microbatches=2) as pipe:
        with pytest.raises(sw.ConfigError, match=r"\['offsets'\] has 5"):
            pipe.forward_backward(whole, target=y)
        target = sw.Microbatches(y.split([2, 3]))
        assert_matches(pipe, model, F.mse_loss(model(whole), y), sw.Microbatches(parts), target=target)


def only_one_trains(make, position):
    model = plain(layers := [*mlp(4), nn.Tanh(), nn.Identity(), *mlp(2)])
    model.requires_grad_(False)[position].requires_grad_(True)
    x, y = rows()
    with make(layers, optimizer=lambda p: torch.optim.AdamW(p, weight_decay=0.5)) as pipe:
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
        pipe.optimizer_step()
        moved = [name for name, value in pipe.state_dict().items() if not torch.equal(value, model.state_dict()[name])]
    assert moved == [f"{position}.0.weight", f"{position}.0.bias"]


@case
def only_the_first_trains(make):
    only_one_trains(make, 0)


@case
def only_the_middle_trains(make):
    only_one_trains(make, 3)


@case
def only_the_last_trains(make):
    only_one_trains(make, 7)


@case
def tied_weights_are_summed_and_stay_identical(make):
    model = plain(layers := language_model(tied=True))
    layers[4][0].weight = layers[1][0].weight
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with make(layers, loss_fn=token_loss, optimizer=lambda p: torch.optim.Adam(p, lr=0.01)) as pipe:
        for _ in range(3):
            x, y = tokens(6, 4), tokens(6, 4)
            assert_matches(pipe, model, token_loss(model(x), y), x, target=y)
            pipe.optimizer_step()
            token_loss(model(x), y).backward()
            optimizer.step()
        found = pipe.on_ranks(lambda modules, _: dict(modules.state_dict()))
    copies = {name: value.cpu() for share in found for name, value in share.items()}
    assert torch.equal(copies["0.weight"], copies["7.weight"])
    assert torch.equal(copies["1.0.weight"], copies["4.0.weight"])


@case
def a_layer_is_reused(make):
    layers = mlp()
    layers[3] = layers[5] = layers[0]
    same(make, layers, *rows())


@case
def a_function_uses_another_layers_weight(make):
    embedding = nn.Embedding(11, 6)
    same(make, [embedding, *mlp(6), lambda x: F.linear(x, embedding.weight)], tokens(6, 4), tokens(6, 4), token_loss)


@case
def very_uneven_padding(make):
    y = tokens(8, 9).masked_fill(torch.arange(9) >= torch.tensor([9, 8, 0, 0, 1, 0, 2, 9])[:, None], -100)
    same(make, language_model(), tokens(8, 9), y, token_loss, microbatches=4)


class Penalised(nn.Linear):
    def forward(self, x):
        x = super().forward(x).tanh()
        sw.add_loss(0.1 * x.mean(0).square().sum())
        sw.log_metric("size", x.abs().mean())
        return x


@case
def every_stage_adds_a_penalty(make):
    model = plain(layers := [Penalised(6, 6) for _ in range(8)])
    (x, y), loss, size = rows(), 0, 0
    h = x
    for layer in layers:
        h = layer(h)
        loss = loss + 0.1 * h.mean(0).square().sum()
        size += h.abs().mean().item() / 8
    loss = loss + F.mse_loss(h, y)
    with make(layers, microbatches=3, recompute="always") as pipe:
        assert assert_matches(pipe, model, loss, x, target=y).metrics == {"size": pytest.approx(size)}


class Shift(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.slope, self.weight = slope, nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + self.slope * self.weight


@case
def clipping_takes_the_whole_models_norm(make):
    layers = [
        Shift(1.0),
        Shift(4.0),
        *(nn.Identity() for _ in range(2)),
        Shift(2.0),
        *(nn.Identity() for _ in range(3)),
    ]
    layers[4].weight = layers[0].weight
    options = {
        "loss_fn": lambda out, _: out.mean(),
        "optimizer": lambda p: torch.optim.SGD(p, lr=1.0),
        "clip_norm": 1.0,
    }
    with make(layers, **options) as pipe:
        assert pipe.train_step(torch.zeros(8)).grad_norm == pytest.approx(5.0)
        weights = {name: value.item() for name, value in pipe.state_dict().items()}
    assert weights == pytest.approx({"0.weight": -0.6, "1.weight": -0.8, "4.weight": -0.6}, rel=1e-6)


@case
def dropout_does_not_depend_on_the_layout(make):
    layers, (x, y) = [nn.Sequential(nn.Dropout(0.3), dense()) for _ in range(8)], rows()
    common = {"loss_fn": F.mse_loss, "microbatches": 4, "seed": 7}
    with (
        make(layers, ranks=1, launch="inline", schedule="1f1b", **common) as reference,
        make(layers, recompute="except_last", **common) as pipe,
    ):
        losses = [(reference.forward_backward(x, target=y).loss, pipe.forward_backward(x, target=y).loss) for _ in "12"]
        assert_same(pipe.gradients(), reference.gradients())
    assert all(a == b for a, b in losses) and losses[0] != losses[1]


@case
def batch_norm_is_updated_once_per_microbatch(make):
    layers = [nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh()) for _ in range(8)]
    model, (x, y) = plain(layers), rows(12)
    with make(layers, microbatches=3, recompute="always") as pipe:
        loss = sum(F.mse_loss(model(a), b) for a, b in zip(x.chunk(3), y.chunk(3), strict=True)) / 3
        assert_matches(pipe, model, loss, x, target=y)
        assert_same(pipe.state_dict(), model.state_dict())
    assert model[0][1].num_batches_tracked == 3


@case
def evaluation_leaves_training_alone(make):
    layers = [nn.Sequential(nn.Dropout(0.2), dense()) for _ in range(8)]
    batches, (x, y), model = [rows() for _ in range(3)], rows(5), copy.deepcopy(plain(layers)).eval()
    options = {"optimizer": sgd, "seed": 3, "microbatches": 4}
    with (
        make(layers, ranks=1, launch="inline", schedule="auto", **options) as undisturbed,
        make(layers, **options) as pipe,
    ):
        for inputs, target in batches:
            pipe.copy_to(model)
            assert pipe.eval_step(x, target=y) == pytest.approx(F.mse_loss(model(x), y).item())
            torch.testing.assert_close(pipe(x), model(x))
            pipe.verify(x, target=y)
            pipe.train_step(inputs, target=target)
            undisturbed.train_step(inputs, target=target)
        assert_same(pipe.state_dict(), undisturbed.state_dict())


class Fussy(nn.Linear):
    def forward(self, value):
        x, poison = value
        if poison.any() and self.fussy:
            raise ArithmeticError("a poisoned row")
        self.seen += 1
        return super().forward(x), poison


@case
def a_failed_step_is_abandoned_whole(make):
    model = plain(layers := [Fussy(6, 6) for _ in range(8)])
    for position, layer in enumerate(layers):
        layer.fussy = position == 4
        layer.register_buffer("seen", torch.tensor(0))
    (x, y), clean = rows(), torch.zeros(8, dtype=torch.bool)
    with make(layers, microbatches=4, loss_fn=lambda out, y: F.mse_loss(out[0], y), optimizer=sgd) as pipe:
        pipe.forward_backward((x, clean), target=y)
        state, pending = pipe.state_dict(), pipe.gradients()
        with pytest.raises(sw.RankError, match=r"(?s)microbatch 2, unit 4.*a poisoned row.*in forward") as caught:
            pipe.train_step((x, torch.arange(8) == 5), target=y)
        assert caught.value.rank == pipe.plan.unit_ranks["4"]
        assert_same(pipe.state_dict(), state, exact=True)
        assert_same(pipe.gradients(), pending, exact=True)
        pipe.forward_backward((x, clean), target=y)
        assert_same(pipe.gradients(), gradients_of(model, 2 * F.mse_loss(model((x, clean))[0], y)))


@case
def lazy_layers_start_alike_everywhere(make):
    def layers():
        return [sw.Lazy(dense) for _ in range(8)]

    x, y = rows()
    with (
        sw.Pipeline(layers(), ranks=1, launch="inline", device="cpu", seed=5) as reference,
        make(layers(), seed=5) as pipe,
    ):
        assert_same(pipe.state_dict(), reference.state_dict(), exact=True)
        pipe.copy_to(model := plain(mlp()))
        assert not torch.equal(model[0][0].weight, model[1][0].weight)
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
