"""TRL's SFTTrainer on a pipeline, beside `pipe.train_step` and the same trainer under DDP, on 2 processes.

torchrun --standalone --nproc-per-node 2 benchmarks/trainers.py

It downloads SmolLM2-135M-Instruct. Every contender takes the same steps of 8 rows of 128 tokens, clips, and uses AdamW.
The trainer gives the model an output layer that does more arithmetic, so a second race gives `train_step` that too.
"""

import argparse
import gc
import itertools
import math
import statistics
import tempfile
import time
from pydoc_data.topics import topics

import datasets
import huggingface_hub.constants
import torch
import torch.distributed as dist
import transformers
import trl
from trl.trainer.utils import add_fused_lm_head
from workloads import join, ratio

import stagewise as sw
from stagewise.integrations.transformers import pipelined

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, TOKENS, MICROBATCHES, STEPS, RATE = 8, 128, 4, 3, 1e-5


def load():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


class Clock(transformers.TrainerCallback):
    """Notes when each step ends, so that the time between two has all that the trainer does for a step."""

    def on_train_begin(self, *_, **__):
        self.times = []

    def on_step_end(self, *_, **__):
        self.times.append(time.perf_counter())


def with_trainer(cls, replicas, rows, folder):
    args = trl.SFTConfig(
        folder,
        per_device_train_batch_size=ROWS // MICROBATCHES,
        gradient_accumulation_steps=MICROBATCHES // replicas,
        train_sampling_strategy="sequential",
        max_steps=STEPS,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        ddp_find_unused_parameters=False,
        logging_steps=STEPS,  # only a logged loss is averaged over DDP's processes
        save_strategy="no",
        use_cpu=True,
        bf16=False,
    )
    data, clock = datasets.Dataset.from_dict({"input_ids": rows.tolist()}), Clock()
    trainer = cls(load(), args, train_dataset=data, callbacks=[clock])
    trainer.remove_callback(transformers.ProgressCallback)
    return lambda: (trainer.train().training_loss, clock.times)


def with_own_loop(rows, with_trl_layer=False):
    def optimizer(parameters):
        return torch.optim.AdamW(parameters, RATE, weight_decay=0, fused=True)

    def train():
        losses, times = [], []
        for batch in rows.split(ROWS):
            losses.append(pipe.train_step(input_ids=batch, labels=batch, use_cache=False, **keywords).loss)
            times.append(time.perf_counter())
        return statistics.mean(losses), times

    model, keywords, options = load(), {}, {}
    if with_trl_layer:
        add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
        keywords["fused_lm_head"] = True
        options["loss_weight"] = len  # or the layer's tiles of rows would make the loss run on the whole batch
    pipe = sw.Pipeline(model, microbatches=MICROBATCHES, optimizer=optimizer, clip_norm=1.0, device="cpu", **options)
    return train


def race(contenders, rounds):
    """Print each contender's step time over the first one's."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds):
        losses = []
        for name, train in contenders.items():
            dist.barrier()
            loss, times = train()
            losses.append(loss)
            seconds[name] += [end - start for start, end in itertools.pairwise(times)]  # not the first, which plans
        if not math.isclose(min(losses), max(losses), rel_tol=2e-3):
            raise RuntimeError(f"The contenders' losses differ: {losses}.")
    first, *others = contenders
    for name in others if dist.get_rank() == 0 else ():
        print(f"{name}: a step takes {ratio(seconds[name], seconds[first]):.2f} times that of {first}", flush=True)


def main(rounds, folder):
    text = "\n".join(topics.values())[:50_000]
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL, model_max_length=10**6)(text, return_tensors="pt")
    rows = tokens["input_ids"][0, : STEPS * ROWS * TOKENS].view(-1, TOKENS)

    def ours():
        return {"pipelined SFTTrainer": with_trainer(pipelined(trl.SFTTrainer), 1, rows, folder)}

    race({"train_step with TRL's output layer": with_own_loop(rows, with_trl_layer=True)} | ours(), rounds)
    gc.collect()
    ddp = {"SFTTrainer under DDP": with_trainer(trl.SFTTrainer, 2, rows, folder)}
    race({"train_step": with_own_loop(rows)} | ours() | ddp, rounds)


huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # or TRL reports each trainer that is made
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=3)
join()
transformers.logging.disable_progress_bar()
datasets.disable_progress_bars()
with tempfile.TemporaryDirectory() as folder:
    main(parser.parse_args().rounds, folder)
