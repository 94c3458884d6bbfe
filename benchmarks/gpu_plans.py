"""How well plans predict a step's time and peak memory on one GPU:    python benchmarks/gpu_plans.py

The model is a Llama of 1.2 billion parameters, with bf16 autocast and fused AdamW, in two stages on the one GPU.
`sw.make_plan` estimates it from its configuration, and the pipeline plans it from measurements.
"""

import argparse
import functools
import gc
import statistics
import time

import torch
import transformers

import stagewise as sw

adamw = functools.partial(torch.optim.AdamW, lr=1e-5, fused=True)


def figures(step):
    return f"{1e3 * step.seconds:8.0f}{step.memory[0].total / 2**30:8.1f}"


def measure(model, batch, **options):
    """Return the plan, the median seconds of a step, and the peak of allocated bytes after planning."""
    gc.collect()
    seconds = []
    with sw.Pipeline(model, launch="inline", device="cuda", **options) as pipe:
        pipe.train_step(**batch)
        torch.cuda.reset_peak_memory_stats()
        for _ in range(3):
            torch.cuda.synchronize()
            start = time.perf_counter()
            pipe.train_step(**batch)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        return pipe.plan, statistics.median(seconds), torch.cuda.max_memory_allocated()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hardware", default="H100", help="the built-in name of this GPU")
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--tokens", type=int, default=4096, help="tokens in a row")
    parser.add_argument("--words", type=int, default=128256)
    given = parser.parse_args()
    sizes = {"hidden_size": given.width, "intermediate_size": 4 * given.width, "vocab_size": given.words}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 16}
    config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True, use_cache=False)
    with torch.device("cuda"):  # where drawing the weights is quick
        model = transformers.LlamaForCausalLM(config).train()
    model.cpu()
    ids = torch.randint(given.words, (4, given.tokens))
    batch = {"input_ids": ids, "labels": ids}
    common = {"ranks": 1, "microbatches": 4, "schedule": "interleaved", "precision": "bf16", "optimizer": adamw}
    print(f"{torch.cuda.get_device_name()}; 4 microbatches of {given.tokens} tokens; ms and GiB")
    print(f"{'recompute':12}{'estimated':>16}{'planned':>16}{'measured':>16}")
    for recompute in ("never", "always", "offload"):
        plan, seconds, peak = measure(model, batch, recompute=recompute, **common)
        estimate = sw.make_plan(model, batch, hardware=given.hardware, recompute=recompute, split=plan.split, **common)
        measured = f"{1e3 * seconds:8.0f}{peak / 2**30:8.1f}"
        print(f"{recompute:12}{figures(estimate.predicted)}{figures(plan.predicted)}{measured}", flush=True)


if __name__ == "__main__":
    main()
