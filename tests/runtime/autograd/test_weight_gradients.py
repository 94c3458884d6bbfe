"""Splitting backward must never change a gradient, whatever a layer does."""

import copy
import re

import mixtures
import pytest
import torch
import torch.nn.functional as F
import transformers
from oracle import assert_same, check, dense, gradients_of, mlp, pipeline, plain, rows
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import stagewise as sw
from stagewise.runtime.autograd.weight_gradients import WeightGradients


class Wrapped(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer or nn.Linear(6, 6)

    def forward(self, x):
        return self.function(self.layer, x)


def with_inner_gradient(layer, x):
    out = layer(x).tanh()
    return out + torch.autograd.grad(out.sum(), x, create_graph=True)[0]


def with_gradient_in_a_hook(layer, x):
    """Differentiate an inner graph during backward, as implicit layers do. That must not reach the weights."""
    probe = x.detach().requires_grad_()
    inner, out = layer(probe), layer(x)
    out.register_hook(lambda gradient: gradient + torch.autograd.grad(inner, probe, gradient)[0])
    return out


def hooked():
    layer = nn.Linear(6, 6)
    layer.weight.register_hook(lambda gradient: 3 * gradient)
    return layer


def transposed():
    layer = nn.Linear(6, 6)
    layer.weight = nn.Parameter(torch.randn(6, 6).t())
    return layer


def image(layer, x):
    return layer(x.view(len(x), 2, 3, 1).expand(-1, -1, -1, 4))[..., 0].flatten(1)


class Positioned(nn.Linear):
    """A layer in which the gradient of `position` is a view of the one that a deferred weight gradient needs."""

    def __init__(self):
        super().__init__(6, 6)
        self.inner, self.position = nn.Linear(6, 6), nn.Parameter(torch.randn(6))

    def forward(self, x):
        return self.inner(x) + self.position[None]


LAYERS = {
    "three dimensions, then in place": lambda: Wrapped(lambda layer, x: layer(x[:, None]).relu_()[:, 0]),
    "twice": lambda: Wrapped(lambda layer, x: layer(layer(x).tanh())),
    "also read directly": lambda: Wrapped(lambda layer, x: layer(x) @ layer.weight),
    "by keyword": lambda: Wrapped(lambda layer, x: layer(input=x)),
    "output unused": lambda: Wrapped(lambda layer, x: (layer(x), x)[1]),
    "under no_grad": lambda: Wrapped(lambda layer, x: x + torch.no_grad()(layer)(x)),
    "checkpoint": lambda: Wrapped(lambda layer, x: checkpoint(layer, x, use_reentrant=False), dense()),
    "reentrant checkpoint": lambda: Wrapped(lambda layer, x: checkpoint(layer, x, use_reentrant=True), dense()),
    "inner gradient": lambda: Wrapped(with_inner_gradient),
    "gradient in a hook": lambda: Wrapped(with_gradient_in_a_hook),
    "vmap": lambda: Wrapped(lambda layer, x: torch.vmap(layer)(x)),
    "hook on the weight": hooked,
    "transposed weight": transposed,
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)),
    "convolution": lambda: Wrapped(image, nn.Conv2d(2, 2, 3, (1, 2), 1, groups=2)),
    "reflected convolution": lambda: Wrapped(image, nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect")),
    "embedding": lambda: Wrapped(lambda e, x: x + e((x[:, 0] > 0).long()), nn.Embedding(2, 6, padding_idx=1)),
    "sparse embedding": lambda: Wrapped(lambda e, x: x + e((x[:, 0] > 0).long()), nn.Embedding(2, 6, sparse=True)),
    "stolen gradient": Positioned,
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("schedule", ["zb_v", "1f1b", "auto"])
def test_layer(name, schedule):
    layers = [dense(), LAYERS[name](), LAYERS[name](), LAYERS[name]()]
    check(layers, *rows(), schedule, microbatches=8, recompute="except_last")


@pytest.mark.parametrize("name", LAYERS)
def test_layer_that_counts_as_large_in_an_unsplit_backward(name, monkeypatch):
    monkeypatch.setattr("stagewise.runtime.autograd.weight_gradients.LARGE", 0)
    check([dense(), LAYERS[name](), LAYERS[name](), LAYERS[name]()], *rows(300), "1f1b", microbatches=4)


class Prototypes(nn.Module):
    """A linear layer reads a buffer that each forward has just changed in place."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)
        self.register_buffer("prototypes", torch.randn(64, 6))

    def forward(self, x):
        self.prototypes.mul_(0.5).add_(x.detach().mean(0))
        return x * self.layer(self.prototypes).mean(0)


@pytest.mark.parametrize("schedule", ["zb_h1", "zb_h2"])
def test_a_weight_gradient_uses_the_buffer_as_its_recomputation_had_it(schedule):
    model, (x, y) = plain([dense(), Prototypes(), dense(), Prototypes()]), rows()
    with pipeline(copy.deepcopy(model), schedule, microbatches=4, recompute="always") as pipe:
        pipe.forward_backward(x, target=y)
        for inputs, target in zip(x.chunk(4), y.chunk(4), strict=True):
            (F.mse_loss(model(inputs), target) / 4).backward()
        assert_same(pipe.gradients(), {name: parameter.grad for name, parameter in model.named_parameters()})


def test_small_microbatches_give_the_same_bits_under_every_schedule():
    layers, (x, y), gradients = [LAYERS[name]() for name in ("twice", "convolution", "embedding", "twice")], rows(), []
    for schedule in ("1f1b", "zb_h2", "zb_v"):
        with pipeline(layers, schedule) as pipe:
            pipe.forward_backward(x, target=y)
            gradients.append(pipe.gradients())
        assert_same(gradients[-1], gradients[0], exact=True)


def test_large_weight_gradients_are_not_batched_and_still_right():
    check(mlp(4), *rows(600), "zb_v", microbatches=4)


def test_the_weight_gradient_is_deferred_and_computed_once():
    layer, x = nn.Linear(64, 64, bias=False), torch.randn(128, 64, requires_grad=True)
    deferral = WeightGradients([layer])
    with deferral.patched(will_split=True):
        loss = F.mse_loss(layer(x), x)
    with FlopCounterMode(display=False) as first:
        products = deferral.collect(loss.backward, split=True)
    assert layer.weight.grad is None
    with FlopCounterMode(display=False) as second:
        deferral.apply(products)
    assert first.get_total_flops() == second.get_total_flops() == 2 * 128 * 64**2


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "gpt2"])
def test_all_matrix_products_of_a_transformers_block_are_put_off(family):
    """Mixtral's experts transpose their weights, gpt-oss's do not, and GPT-2 has `Conv1D` for its linear layers."""
    if family == "gpt2":
        config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
        model = transformers.GPT2LMHeadModel(config).eval()
    else:
        model = mixtures.language_model(family)
    expected = gradients_of(model, model(**mixtures.text(20)).loss)
    weight_gradients = WeightGradients(model.modules())
    with weight_gradients:
        loss = model(**mixtures.text(20)).loss
    deferred = weight_gradients.collect(loss.backward, split=True)
    matrices = [p for name, p in model.named_parameters() if p.ndim > 1 and not re.search("bias|gate.w|router", name)]
    assert len(matrices) > 8 and all(matrix.grad is None for matrix in matrices)
    weight_gradients.apply(deferred)
    weight_gradients.flush()
    mixtures.assert_close({name: p.grad for name, p in model.named_parameters()}, expected)


def test_a_conv1d_may_get_no_rows():
    def on_no_rows(layer, x):
        return x.index_add(0, torch.arange(0), layer(x[:0]))

    check([dense(), Wrapped(on_no_rows, transformers.Conv1D(6, 6)), dense(), dense()], *rows(), "zb_h1")


def test_a_checkpoint_within_experts():
    class Checkpointed(sw.Experts):
        def __init__(self):
            super().__init__(2)
            self.weight = nn.Parameter(torch.randn(2, 8, 8, dtype=torch.float32))

        def compute(self, tokens, counts):
            offsets = counts.cumsum(0).int()
            return checkpoint(lambda x: F.grouped_mm(x, self.weight, offs=offsets).tanh(), tokens, use_reentrant=False)

    layer, x = Checkpointed(), torch.randn(4, 8, dtype=torch.float32, requires_grad=True)
    call = x, torch.tensor([[0], [1], [1], [0]]), torch.ones(4, 1)
    expected = gradients_of(layer, layer(*call).sum())
    weight_gradients = WeightGradients([layer])
    with weight_gradients:
        loss = layer(*call).sum()
    weight_gradients.apply(weight_gradients.collect(loss.backward, split=True))
    assert_same({"weight": layer.weight.grad}, expected)
