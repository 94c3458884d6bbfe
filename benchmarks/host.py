"""The Python that a deep pipeline adds to an unmodified model, which on a GPU sets the pace of small microbatches.

The Llama is too narrow for its arithmetic to matter. Inline ranks take turns, so a step takes all their time together.
"""

import statistics
import timeit

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import stagewise as sw

torch.set_num_threads(1)
config = LlamaConfig(vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=32, num_attention_heads=2)
model, tokens = LlamaForCausalLM(config), torch.randint(64, (16, 4))


def arguments(ids):
    return {"input_ids": ids, "labels": ids, "attention_mask": ids.new_ones(ids.shape), "use_cache": False}


def plain():
    for ids in tokens.chunk(16):
        model(**arguments(ids)).loss.backward()


for ranks, schedule in ((1, "1f1b"), (2, "zb_v"), (8, "zb_v")):
    with sw.Pipeline(model, ranks=ranks, schedule=schedule, microbatches=16, launch="inline", device="cpu") as pipe:
        steps = lambda: pipe.forward_backward(**arguments(tokens)), plain
        rounds = [[timeit.timeit(step, number=1) for step in steps] for _ in range(10)]
        ratio = statistics.median(ours / theirs for ours, theirs in rounds[1:])
        print(f"{len(pipe.plan.stages):2} stages: {ratio:.2f} times the plain loop's time", flush=True)
