"""If a new bitsandbytes, torchao or PyTorch changes how a quantised weight is kept, one of these tests says so."""

import copy

import pytest
import torch
from torch import nn

from stagewise.private import bitsandbytes, wrappers

bnb = pytest.importorskip("bitsandbytes")
LAYERS = {
    "nf4": lambda: bnb.nn.Linear4bit(128, 64, quant_type="nf4", compute_dtype=torch.bfloat16),
    "fp4": lambda: bnb.nn.Linear4bit(128, 64, compress_statistics=False),
    "int8": lambda: bnb.nn.Linear8bitLt(128, 64, has_fp16_weights=False),
}


@pytest.fixture(autouse=True)
def _float32():
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("method", LAYERS)
def test_a_weight_is_its_parts_and_its_entries(method):
    layer = LAYERS[method]()
    assert bitsandbytes.is_layer(layer) and bitsandbytes.is_weight(layer.weight)
    early_parts, _ = bitsandbytes.flatten(layer.weight)
    layer.to("cpu")(torch.randn(2, 128))
    parts, settings = bitsandbytes.flatten(layer.weight, layer)
    torch.testing.assert_close(early_parts, parts, rtol=0, atol=0)
    meta_parts = {name: part.to("meta") for name, part in parts.items()}
    torch.testing.assert_close(bitsandbytes.outline(settings), meta_parts)

    entries = bitsandbytes.to_entries("weight", bitsandbytes.unflatten(parts, settings))
    torch.testing.assert_close(entries | {"bias": layer.bias}, dict(layer.state_dict()), rtol=0, atol=0)
    assert entries.keys() <= {"weight", *bitsandbytes.companion_keys("weight")}
    again, _ = bitsandbytes.flatten(bitsandbytes.from_entries("weight", entries))
    torch.testing.assert_close(again, parts, rtol=0, atol=0)


@pytest.mark.parametrize("method", LAYERS)
def test_a_stateless_layer_keeps_nothing(method):
    layer, x = LAYERS[method]().to("cpu"), torch.randn(2, 128)
    original = copy.deepcopy(layer)
    vars(layer).update(bitsandbytes.stateless_attributes(layer))
    assert torch.equal(layer(x), original(x))
    layer.requires_grad_(False).eval()(x)
    assert not bitsandbytes.is_repacked(layer.weight)
    holders = [layer, *filter(None, map(vars(layer).get, bitsandbytes.LAYER_STATE))]
    assert not any(isinstance(value, torch.Tensor) for holder in holders for value in vars(holder).values())


def test_the_repacking_for_cpus_is_seen():
    layer = LAYERS["nf4"]().to("cpu").eval()
    if not getattr(layer, "support_avx512bf16_for_cpu", False):
        pytest.skip("bitsandbytes has no such kernel for this CPU")
    layer(torch.randn(2, 128))
    assert bitsandbytes.is_repacked(layer.weight)


def test_a_wrapper_is_its_parts():
    from torch.testing._internal.two_tensor import TwoTensor

    a, b, c, d = (torch.randn(2, 3) for _ in range(4))
    wrapper = TwoTensor(TwoTensor(a, b), TwoTensor(c, d))
    assert wrappers.is_wrapper(wrapper) and wrappers.can_flatten(wrapper) and not wrappers.is_wrapper(nn.Parameter(a))
    parts, settings = wrappers.flatten(wrapper)
    assert list(parts) == ["a.a", "a.b", "b.a", "b.b"]
    assert wrappers.unflatten(parts, settings).b.a is c


def test_a_module_takes_another_table():
    layer, weight = LAYERS["nf4"]().to("cpu"), nn.Parameter(torch.ones(3))
    vars(layer).update(wrappers.attributes_for_table(layer, {"weight": weight}))
    assert layer.weight is weight and list(layer.state_dict()) == ["weight"]
