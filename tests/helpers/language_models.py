"""The language models that people train, at a tiny size in float32, and padded batches for them."""

import pytest
import torch
import transformers
from graph_cases import eager_stages
from grids import assert_near
from oracle import gradients_of, pipeline

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gpt2"]
WORDS = 64


def build(family, dropout=0.0, checkpointing=False, **settings):
    """The heads have 16 features, so that a GPU takes its fused kernels for attention."""
    torch.set_default_dtype(torch.float32)  # for the rest of the test
    sizes = {"vocab_size": WORDS, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
    sizes |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.1}
    if family == "gpt2":
        sizes |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    else:
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16, "attention_dropout": dropout}
    config = transformers.AutoConfig.for_model(family, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    return model


def batch(rows=8, length=16, padded=None):
    """The first `padded` rows, by default all, end in padding of different lengths."""
    lengths = torch.randint(length // 2, length, (rows, 1))
    lengths[rows if padded is None else padded :] = length
    mask = torch.arange(length) < lengths
    ids = torch.randint(3, WORDS, (rows, length)) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def on_gpus(model, schedule="zb_v", **options):
    return pipeline(model, schedule, **{"loss_fn": None, "device": "cuda", "microbatches": 4} | options)


def assert_matches_unsplit(pipe, model, arguments, tolerance=5e-5):
    """Compare the loss and every gradient with those of the unsplit model on the whole batch, on the CPU."""
    loss = model(**{name: value.cpu() for name, value in arguments.items()}).loss
    pipe.zero_grad()
    assert pipe.forward_backward(**arguments).loss == pytest.approx(loss.item(), rel=tolerance)
    assert_near(pipe.gradients(), gradients_of(model, loss), tolerance)


def assert_replays_as_eager(model, batches, tolerance=5e-5, **options):
    """Compare a pipeline with CUDA graphs to one without, for a model that draws random numbers."""
    with on_gpus(model, cuda_graphs=True, seed=1, **options) as pipe, on_gpus(model, seed=1, **options) as eager:
        for arguments in batches:
            got, expected = pipe.forward_backward(**arguments), eager.forward_backward(**arguments)
            assert got.loss == pytest.approx(expected.loss, rel=tolerance)
            assert_near(pipe.gradients(), eager.gradients(), tolerance)
            pipe.zero_grad()
            eager.zero_grad()
        assert not eager_stages(pipe)
