"""Generation on 2 ranks: one sequence after prompts of growing length, and a batch against the plain model."""

import statistics
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import stagewise as sw


def llama(hidden, intermediate, layers):
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers}
    return LlamaForCausalLM(LlamaConfig(vocab_size=2048, num_attention_heads=4, **sizes)).eval()


def timed(model, prompts, **settings):
    """Return the seconds that a generation takes, and its tokens."""
    start = time.perf_counter()
    tokens = model.generate(prompts, attention_mask=torch.ones_like(prompts), pad_token_id=0, **settings)
    return time.perf_counter() - start, tokens


def per_token(pipe, length, cache, tokens):
    """The prompt's own forward is taken off."""
    prompt = torch.randint(3, 2048, (1, length))
    long, short = (
        min(timed(pipe, prompt, max_new_tokens=count, min_new_tokens=count, use_cache=cache)[0] for _ in range(3))
        for count in (1 + tokens, 1)
    )
    return 1e3 * (long - short) / tokens


def speedup(pipe, model, rows, length, **settings):
    """Return the plain model's time divided by the pipeline's. The two take turns, and must give the same tokens."""
    ratios = []
    for _ in range(3):
        prompts = torch.randint(3, 2048, (rows, length))
        (plain, expected), (piped, tokens) = timed(model, prompts, **settings), timed(pipe, prompts, **settings)
        assert torch.equal(tokens, expected)
        ratios.append(plain / piped)
    return statistics.median(ratios)


torch.manual_seed(0)
torch.set_num_threads(1)
with sw.Pipeline(llama(256, 688, 6), ranks=2) as pipe:
    print("context  ms/token  without the cache")
    for length in (16, 128, 512):
        print(f"{length:7}  {per_token(pipe, length, True, 24):8.1f}  {per_token(pipe, length, False, 3):8.1f}")

model = llama(512, 1408, 8)
with sw.Pipeline(model, ranks=2, device="cpu") as pipe:
    timed(pipe, torch.randint(3, 2048, (4, 4)), max_new_tokens=1)  # the first batch is probed
    print("\nspeed-up over the plain model on one thread")
    for name, rows, length, settings in [
        ("4 prompts of 16 tokens, 24 new", 4, 16, {"max_new_tokens": 24, "min_new_tokens": 24}),
        ("64 prompts of 16 tokens, 24 new", 64, 16, {"max_new_tokens": 24, "min_new_tokens": 24}),
        ("32 prompts of 128 tokens, 1 new", 32, 128, {"max_new_tokens": 1}),
        (
            "64 prompts of 4 tokens, an eighth ends at each step",
            64,
            4,
            {"max_new_tokens": 32, "eos_token_id": list(range(1, 2048, 8))},
        ),
    ]:
        print(f"{speedup(pipe, model, rows, length, **settings):5.2f}  {name}")
