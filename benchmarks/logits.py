"""The memory and time of the output layer and its loss, in chunks and with whole logits.

    python tests/helpers/simulated_cuda python benchmarks/logits.py memory    # or on a GPU, without the simulation
    python benchmarks/logits.py time

The model is a Qwen2 with tied weights and no blocks, so that nearly all of the work is the output layer's. Memory
is given in units of one microbatch's float32 logits. It leaves out the weights, their gradients and 16-bit copies.
"""

import argparse
import contextlib
import gc
import statistics
import time
from unittest import mock

import torch
import transformers

import stagewise as sw
from stagewise.runtime.autograd import output_layer

CASES = {
    "fp32": {},
    "fp32, soft-capped": {"family": "gemma2"},
    "fp32, frozen head": {"frozen": True},
    "bf16": {"precision": "bf16"},
    "bf16, frozen head": {"precision": "bf16", "frozen": True},
}


def logits_as(way):
    return mock.patch.object(output_layer, "SMALLEST", float("inf")) if way == "whole" else contextlib.nullcontext()


def pipeline(given, device, family="qwen2", frozen=False, **options):
    sizes = {"vocab_size": given.words, "hidden_size": given.width, "num_hidden_layers": 0}
    config = transformers.AutoConfig.for_model(family, **sizes, tie_word_embeddings=True, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    model.lm_head.requires_grad_(not frozen)  # the final norm is trained in any case
    options |= {"schedule": "1f1b", "recompute": "never", "split": "uniform"}
    return sw.Pipeline(model, ranks=1, microbatches=2, launch="inline", device=device, **options)


def memory(given, batch, case):
    """Return the counted peak and the plan's, with whole logits and then in chunks."""
    figures = []
    for way in ("whole", "chunks"):
        with logits_as(way), pipeline(given, "cuda", **case) as pipe:
            pipe.forward_backward(**batch)
            pipe.zero_grad()
            gc.collect()  # or earlier pipelines would count
            torch.cuda.reset_peak_memory_stats()
            pipe.forward_backward(**batch)
            planned = pipe.plan.predicted.memory[0]
            fixed, logits = planned.weights + planned.gradients, 4 * given.tokens * given.words
            figures += [(peak - fixed) / logits for peak in (torch.cuda.max_memory_allocated(), planned.total)]
    return figures


def seconds(given, batch, case):
    """Return the median seconds of a step with whole logits and in chunks, which take turns, and their ratio."""
    device, times = "cuda" if torch.cuda.is_available() else "cpu", {"whole": [], "chunks": []}
    clock = time.process_time if device == "cpu" else time.perf_counter  # a step waits for its loss
    with pipeline(given, device, **case) as pipe:
        for _ in range(1 + given.repeats):
            for way, taken in times.items():
                with logits_as(way):
                    start = clock()
                    pipe.forward_backward(**batch)
                    taken.append(clock() - start)
                pipe.zero_grad()
    whole, chunks = (statistics.median(taken[1:]) for taken in times.values())
    return whole, chunks, chunks / whole


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("figure", choices=["memory", "time"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tokens", type=int, default=2048, help="tokens in a microbatch")
    parser.add_argument("--width", type=int, default=896)
    parser.add_argument("--words", type=int, default=151936)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    ids = torch.randint(given.words, (2 * given.tokens // 128, 128))
    measure, titles = seconds, ["whole, s", "chunks, s", "ratio"]
    if given.figure == "memory":
        measure, titles = memory, ["whole", "its plan", "chunks", "its plan"]
    print(f"{'':20}", *(f"{title:>10}" for title in titles))
    for name in given.cases:
        figures = measure(given, {"input_ids": ids, "labels": ids}, CASES[name])
        print(f"{name:20}", *(f"{figure:10.2f}" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
