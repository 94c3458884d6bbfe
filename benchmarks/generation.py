"""The time of each generated token after prompts of growing length, with the cache and without, on 2 ranks."""

import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import stagewise as sw

config = LlamaConfig(
    vocab_size=2048, hidden_size=256, intermediate_size=688, num_hidden_layers=6, num_attention_heads=4
)


def seconds(pipe, length, tokens, cache):
    prompt, start = torch.randint(3, 2048, (1, length)), time.perf_counter()
    pipe.generate(prompt, max_new_tokens=tokens, min_new_tokens=tokens, use_cache=cache, pad_token_id=0)
    return time.perf_counter() - start


def per_token(pipe, length, cache, tokens):
    """The prompt's own forward is taken off."""
    long, short = (min(seconds(pipe, length, count, cache) for _ in range(3)) for count in (1 + tokens, 1))
    return 1e3 * (long - short) / tokens


with sw.Pipeline(LlamaForCausalLM(config), ranks=2) as pipe:
    print("context  ms/token  without the cache")
    for length in (16, 128, 512):
        print(f"{length:7}  {per_token(pipe, length, True, 24):8.1f}  {per_token(pipe, length, False, 3):8.1f}")
