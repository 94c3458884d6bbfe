"""Expert parallelism: a worker's memory, and a SIMULATED job of DeepSeek-V3 on 256 H100s.

python benchmarks/experts.py memory
python benchmarks/experts.py estimate

`slow_link.py --experts` shows how much of the exchange overlaps computation.
"""

import argparse
import functools

import torch
import transformers

import stagewise as sw

ADAMW = functools.partial(torch.optim.AdamW, lr=1e-5, fused=True)
SMALL = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}


def memory():
    """Train a Mixtral with 16 experts on 4 local workers, and count the tensors of a step."""
    config = transformers.MixtralConfig(**SMALL, num_local_experts=16, num_attention_heads=8, use_cache=False)
    model, ids = transformers.MixtralForCausalLM(config), torch.randint(SMALL["vocab_size"], (16, 64))
    options = {"ranks": 1, "replicas": 4, "microbatches": 2, "schedule": "1f1b", "optimizer": ADAMW, "device": "cpu"}
    for count in (1, 2, 4):
        with sw.Pipeline(model, expert_parallel=count, **options) as pipe:
            pipe.train_step(input_ids=ids, labels=ids)
            profile = pipe.profile(input_ids=ids, labels=ids)
        counted, planned = (step.memory[0].total / 2**20 for step in (profile.measured, profile.predicted))
        print(f"expert_parallel={count}: {counted:.0f} MiB counted, {planned:.0f} MiB planned", flush=True)


def estimate():
    with torch.device("meta"):
        config = transformers.DeepseekV3Config(use_cache=False)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ids = torch.zeros(512, 4096, dtype=torch.long)
    layout = {"ranks": 4, "replicas": 64, "expert_parallel": 64, "shard": "parameters", "microbatches": 8}
    plan = sw.make_plan(
        model, {"input_ids": ids, "labels": ids}, hardware="H100", optimizer=ADAMW, precision="bf16", **layout
    )
    print(plan)
    print(f"{model.num_parameters() / 1e9:.0f} billion parameters, recompute={set(plan.recompute)}")
    print(f"Simulated: {ids.numel() / plan.predicted.seconds / 256:,.0f} tokens a second for each GPU")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figures", choices=["memory", "estimate"])
    {"memory": memory, "estimate": estimate}[parser.parse_args().figures]()
