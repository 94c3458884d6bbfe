"""Real jobs on a pretrained model, beside DDP and FSDP2. `make bench` runs it under torchrun, on 2 processes.

It downloads SmolLM2-135M-Instruct. The texts are docstrings of Python's standard library, padded to a batch's longest.
"""

import argparse
import collections
import inspect
import math
import random

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from workloads import join, peak_mebibytes, ratio, take_turns

import stagewise as sw

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MICROBATCHES = 4


def load(lora=False):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")) if lora else model


def encoded(rows, tokens, side):
    """An endless series of batches, which is the same every time."""
    members = (member for module in (argparse, collections, inspect, random) for member in vars(module).values())
    texts = sorted({inspect.getdoc(member) or "" for member in members if callable(member)} - {""})
    tokenizer, draws = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side=side), random.Random(0)
    while True:
        chosen = draws.sample(texts, rows)
        yield dict(tokenizer(chosen, padding=True, truncation=True, max_length=tokens, return_tensors="pt"))


def training_batches():
    for batch in encoded(8, 128, "right"):
        yield batch | {"labels": batch["input_ids"].where(batch["attention_mask"].bool(), -100)}


def optimizer(parameters):
    return torch.optim.AdamW(filter(lambda parameter: parameter.requires_grad, parameters), 1e-5, fused=True)


def accumulating(model, replicas=1):
    """A loop over this replica's microbatches, with the whole batch's count of labels."""
    stepper, batches = optimizer(model.train().parameters()), training_batches()

    def step():
        batch, total = next(batches), torch.zeros(())
        labels = (batch["labels"][:, 1:] != -100).sum()
        own = range(dist.get_rank() % replicas, MICROBATCHES, replicas)
        for index in own:
            part = {key: value.chunk(MICROBATCHES)[index] for key, value in batch.items()}
            if isinstance(model, DistributedDataParallel):
                model.require_backward_grad_sync = index == own[-1]
            loss = model(**part, use_cache=False, num_items_in_batch=labels).loss
            (replicas * loss).backward()  # the replicas' gradients are averaged
            total += loss.detach()
        stepper.step()
        stepper.zero_grad()
        if replicas > 1:
            dist.all_reduce(total)
        return total.item()

    return step


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in model.get_decoder().layers:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def pipelined(model):
    pipe, batches = sw.Pipeline(model, microbatches=MICROBATCHES, optimizer=optimizer, device="cpu"), training_batches()
    return lambda: pipe.train_step(**next(batches), use_cache=False).loss


def training(lora):
    return {
        "plain": accumulating(load(lora)),
        "DDP": accumulating(DistributedDataParallel(load(lora), gradient_as_bucket_view=True), 2),
        "FSDP2": accumulating(sharded(load(lora)), 2),
        "Stagewise": pipelined(load(lora)),
    }


def generating(model):
    batches = encoded(64, 16, "left")
    return lambda: model.generate(**next(batches), min_new_tokens=16, max_new_tokens=16, do_sample=False).tolist()


JOBS = {
    "sft": lambda: training(lora=False),
    "lora": lambda: training(lora=True),
    "generate": lambda: {"plain": generating(load()), "Stagewise": generating(sw.Pipeline(load(), device="cpu"))},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
parser.add_argument("--rounds", type=int, default=5)
arguments, rank = parser.parse_args(), join()
transformers.logging.disable_progress_bar()
for job in arguments.jobs:
    steps = JOBS[job]()
    seconds, results = take_turns(steps, arguments.rounds)
    for name, found in results.items():
        for own, plain in zip(found, results["plain"], strict=True):
            if not (own == plain or (isinstance(own, float) and math.isclose(own, plain, rel_tol=2e-3))):
                raise RuntimeError(f"On {job}, {name} gives {own}, and the plain loop {plain}.")
    peaks = peak_mebibytes(steps)
    if rank == 0:
        print(f"\n{job}")
        for name, own in seconds.items():
            print(
                f"  {name:24} efficiency {ratio(seconds['plain'], own) / 2:.2f}, peak {peaks[name]:5.0f} MiB",
                flush=True,
            )
