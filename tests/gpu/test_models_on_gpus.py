"""Unmodified models on GPUs, under each option, against the unsplit model."""

import architectures
import generating
import language_models
import pytest
import simulated_cuda
import torch
import torch.nn.functional as F
from grids import adam
from language_models import FAMILIES, assert_matches_unsplit, assert_replays_as_eager, batch, on_gpus
from oracle import pipeline
from torch import nn

from stagewise.runtime.tracing.no_randomness import NoRandomness
from stagewise.utils import switches

OPTIONS = {
    "planned": {"schedule": "auto", "microbatches": "auto"},
    "recomputed": {"recompute": "always"},
    "offloaded": {"recompute": "offload"},
    "replicas": {"replicas": 2},
    "ZeRO-1": {"replicas": 2, "shard": "optimizer"},
    "ZeRO-2": {"replicas": 2, "shard": "gradients"},
    "ZeRO-3": {"replicas": 2, "shard": "parameters"},
    "tensor parallel": {"tensor_parallel": 2},
}


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "name",
    ["bert", "t5", "bart", "vit", "swin", "convnext", "resnet", "whisper", "mamba", "mixtral", "llava", "clip"],
)
def test_architecture(name):
    architectures.compare(architectures.build(name), device="cuda")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_language_model(family, checkpointing):
    model = language_models.build(family, checkpointing=checkpointing)
    with on_gpus(model) as pipe:
        for arguments in (batch(), batch(padded=0), batch(7, 9, padded=2)):
            assert_matches_unsplit(pipe, model, arguments)
        assert_matches_unsplit(pipe, model, {name: value.cuda() for name, value in batch().items()})


@pytest.mark.parametrize("option", OPTIONS)
def test_option(option):
    model = language_models.build("llama", tie_word_embeddings=True)
    with on_gpus(model, optimizer=adam, clip_norm=1.0, **OPTIONS[option]) as pipe:
        for _ in range(2):
            assert_matches_unsplit(pipe, model, batch())
            pipe.optimizer_step()
            model.load_state_dict(pipe.state_dict())


@pytest.mark.parametrize("option", ["planned", "recomputed", "ZeRO-3", "tensor parallel"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_with_dropout(option, precision):
    model = language_models.build(
        "llama" if option == "tensor parallel" else "gpt2", 0.1 * (option != "tensor parallel")
    )
    with on_gpus(model, optimizer=adam, precision=precision, **OPTIONS[option]) as pipe:
        arguments = batch()
        losses = [pipe.train_step(**arguments).loss for _ in range(8)]
        assert losses[-1] < losses[0]
        assert pipe.verify(**arguments).reference == "the whole batch"


def test_weights_in_16_bits():
    with on_gpus(language_models.build("qwen3").bfloat16(), "auto") as pipe:
        assert pipe.verify(**batch()).reference == "the whole batch"
        assert not pipe.plan.remarks


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}, {"cache_implementation": "static"}])
def test_generate(settings):
    model, prompts = language_models.build("llama").eval(), batch(3, 5, padded=0)
    arguments = {"attention_mask": prompts["attention_mask"], "max_new_tokens": 5, "do_sample": False} | settings
    expected = model.generate(prompts["input_ids"], **arguments)
    with on_gpus(model) as pipe:
        assert torch.equal(pipe.generate(prompts["input_ids"], **arguments).cpu(), expected)


@pytest.mark.parametrize("options", [{}, {"schedule": "1f1b"}, {"tensor_parallel": 2}, {"launch": "local"}], ids=str)
def test_generate_in_groups(options):
    """The prompts are long enough to run in parts, and the rows finish at different times."""
    model = generating.llama().float()
    inputs = generating.prompts(24, 350) | {"max_new_tokens": 5, "eos_token_id": generating.ENDS}
    with on_gpus(model, seed=1, **options) as pipe, on_gpus(model, "1f1b", seed=1, ranks=1) as alone:
        assert torch.equal(pipe.generate(**inputs, do_sample=True), alone.generate(**inputs, do_sample=True))
        generating.assert_same_tokens(pipe, model, **inputs)


class Recurrent(nn.Module):
    """Its layers run on cuDNN."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(kind(64, 64, 2, batch_first=True, dropout=0.1) for kind in (nn.LSTM, nn.GRU))

    def forward(self, x):
        for layer in self.layers:
            x, _ = layer(x)
        return x


def convolutional():
    return [nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.GroupNorm(4, 64), nn.GELU()) for _ in range(4)]


def encoder():
    return [nn.TransformerEncoderLayer(64, 4, 256, batch_first=True, activation=F.gelu) for _ in range(4)]


TORCH_MODELS = [(Recurrent, (16, 12, 64)), (convolutional, (16, 64, 16, 16)), (encoder, (16, 32, 64))]


@pytest.mark.filterwarnings("ignore:RNN module weights are not part of single contiguous chunk")
@pytest.mark.parametrize(("make", "shape"), TORCH_MODELS)
@pytest.mark.parametrize("fixtures", [[], ["tf32"]], ids=["defaults", "tf32"])
def test_tf32_is_not_taken_for_a_fault(request, make, shape, fixtures):
    """By default, cuDNN computes in TF32, whose rounding is a thousand times float32's."""
    if make is Recurrent and simulated_cuda.is_active():
        pytest.skip("the simulated device has no cuDNN")
    for name in fixtures:
        request.getfixturevalue(name)
    torch.set_default_dtype(torch.float32)
    (x, y), before = torch.randn(2, *shape), switches.read()
    with pipeline(make(), device="cuda", microbatches=4) as pipe:
        assert pipe.verify(x, target=y).reference == "the whole batch"
        assert pipe.forward_backward(x, target=y).loss > 0
        assert not pipe.plan.remarks
    assert switches.read() == before


def test_tf32_does_not_fail_a_right_tensor_parallel_plan(tf32):
    with on_gpus(language_models.build("llama", hidden_size=256, head_dim=64), tensor_parallel=2) as pipe:
        assert pipe.verify(**batch()).reference == "the whole batch"


def test_dropout_that_is_held_still_drops_nothing():
    """A GPU draws from (0, 1] and keeps what is below 1 - p, so it takes many elements to show one that is dropped."""
    ones = torch.ones(2**10 if simulated_cuda.is_active() else 2**29, dtype=torch.float16, device="cuda")
    with NoRandomness():
        kept = F.dropout(ones.requires_grad_(), 0.5)
        (gradient,) = torch.autograd.grad(kept, ones, ones)
    assert kept.min() == kept.max() == gradient.min() == gradient.max() == 1


@pytest.mark.skipif(simulated_cuda.is_active(), reason="the simulated device has no fused attention")
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_kernel_of_attention_with_dropout(kernel):
    model, arguments = language_models.build("gpt2", 0.3).bfloat16(), batch(padded=0)
    with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, kernel)):
        with on_gpus(model) as pipe:
            assert pipe.verify(**arguments).reference == "the whole batch"
        assert_replays_as_eager(model, [arguments] * 3, 2e-2)
