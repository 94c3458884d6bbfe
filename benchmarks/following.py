"""What looking for the caller's changes costs when there are none, as a share of a LoRA step on a pretrained model."""

import statistics
import time

import peft
import torch
from transformers import AutoModelForCausalLM

import stagewise as sw


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main():
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    ids = torch.randint(model.config.vocab_size, (8, 128))
    with sw.Pipeline(model, optimizer=torch.optim.AdamW) as pipe:
        pipe.train_step(input_ids=ids, labels=ids)
        looks, steps = [], []
        for _ in range(7):
            looks.append(seconds(lambda: pipe._send_changes(training=True)))
            steps.append(seconds(lambda: pipe.train_step(input_ids=ids, labels=ids)))
    look, step = statistics.median(looks), statistics.median(steps)
    print(f"{1e3 * look:.1f} ms of a step's {1e3 * step:.0f} ms, or {look / step:.2%}")


if __name__ == "__main__":
    main()
