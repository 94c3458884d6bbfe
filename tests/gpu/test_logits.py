"""The chunked output layer on a GPU: its results, its peak of memory, and the plan's."""

import gc

import language_models
import pytest
import torch
from language_models import assert_matches_unsplit, assert_replays_as_eager, batch, on_gpus
from leak_cases import collector_off
from logit_cases import chunk_small_heads, flat, ways_of
from oracle import pipeline
from torch import nn

from stagewise.runtime.autograd import chunked_loss, offload, output_layer


def tiny(family="llama"):
    return language_models.build(family, num_hidden_layers=2, vocab_size=128, tie_word_embeddings=True, use_cache=False)


@pytest.mark.parametrize(("rows", "way"), [(4, "in place"), (12, "in blocks")])
def test_soft_capped_logits_with_offloaded_activations(monkeypatch, rows, way):
    chunk_small_heads(monkeypatch)
    monkeypatch.setattr(offload, "SMALLEST", 0)
    model, arguments = tiny("gemma2"), batch(rows)
    with on_gpus(model, "zb_h1", microbatches=2, recompute="offload") as pipe:
        assert ways_of(lambda: assert_matches_unsplit(pipe, model, arguments)) == {way}


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}], ids=str)
def test_in_cuda_graphs(monkeypatch, options):
    chunk_small_heads(monkeypatch)
    batches = [batch(12, padded=0) for _ in range(4)]
    assert ways_of(lambda: assert_replays_as_eager(tiny(), batches, schedule="1f1b", microbatches=2, **options))


def soft_capped(logits, labels):
    return flat(30 * torch.tanh(logits / 30), labels)


def with_z_loss(logits, labels):
    return flat(logits, labels) + logits.logsumexp(-1).square().mean()


@pytest.mark.parametrize(
    ("loss_fn", "precision", "most"),
    [(flat, None, 0.75), (soft_capped, None, 0.75), (flat, "bf16", 0.75), (with_z_loss, None, None)],
    ids=["fp32", "soft-capped", "bf16", "read after the loss"],
)
def test_the_peak_is_below_the_logits_and_within_the_plan(monkeypatch, loss_fn, precision, most):
    """The width is to the tokens nearly as Qwen's 896 is to 2,048."""
    tokens, width, classes = 256, 104, 8192
    monkeypatch.setattr(output_layer, "SMALLEST", 0)
    monkeypatch.setattr(chunked_loss, "_FEWEST_ROWS", tokens // 8)
    torch.set_default_dtype(torch.float32)
    layers = [nn.Linear(6, width), nn.Linear(width, classes, bias=False)]
    x, labels = torch.randn(16, tokens // 8, 6), torch.randint(classes, (16, tokens // 8))
    options = {"ranks": 1, "microbatches": 2, "precision": precision, "recompute": "never"}
    with pipeline([nn.Linear(6, 6)], device="cuda", **options) as pipe:  # a GPU then has its workspaces
        pipe.forward_backward(x, target=x)
    gc.collect()
    before = torch.cuda.memory_allocated()
    with collector_off(), pipeline(layers, device="cuda", loss_fn=loss_fn, **options) as pipe:
        pipe.forward_backward(x, target=labels)
        pipe.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        pipe.forward_backward(x, target=labels)
        peak, planned = torch.cuda.max_memory_allocated() - before, pipe.plan.predicted.memory[0]
    batch_bytes = x.nbytes + labels.nbytes  # the plan leaves these out
    assert 0.8 * planned.total <= peak - batch_bytes <= planned.total
    assert most is None or peak - planned.weights - planned.gradients <= most * 4 * tokens * classes
