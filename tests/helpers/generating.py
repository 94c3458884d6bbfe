"""Small language models and prompts for the tests of generation, and a record of what the ranks compute."""

import functools
import threading

import torch
import transformers as hf
from oracle import pipeline

piped = functools.partial(pipeline, loss_fn=None)

SIZES = {"vocab_size": 30, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 6, "pad_token_id": 0}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.5}
ENDS = [3, 4, 5, 6]
"""With this many tokens that end a row, the rows finish at all times."""


def llama(**settings):
    settings = SIZES | HEADS | {"tie_word_embeddings": True} | settings
    return hf.LlamaForCausalLM(hf.LlamaConfig(**settings)).eval()


def prompts(rows=13, length=6, left=True):
    """Return padded prompts. The first has no padding, and the second is nearly all padding."""
    padding = torch.randint(length - 1, (rows, 1))
    padding[:2, 0] = torch.tensor([0, length - 1])[:rows]
    mask = torch.arange(length) >= padding
    mask = mask if left else mask.flip(1)
    return {"input_ids": torch.randint(7, 30, (rows, length)) * mask, "attention_mask": mask.long()}


def assert_same_tokens(pipe, model, **arguments):
    """Compare a generation with the plain model's, and return it."""
    expected = model.generate(**arguments)
    assert pipe.generate(**arguments).tolist() == expected.tolist()
    return expected


def assert_no_threads_are_left():
    assert not [thread for thread in threading.enumerate() if thread.name == "generate"]
