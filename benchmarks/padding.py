"""Learnt tokens a second on paragraphs of uneven length: `stagewise train`, beside TRL's SFTTrainer under DDP.

python benchmarks/padding.py [--rounds 3] [--batch-size 8]

It downloads SmolLM2-135M-Instruct. Each contender runs in 2 processes of one thread, and they take turns run by run.
"padded" is the command as it would be if every row were padded to the batch's longest.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, STEPS, WARM_UP = 128, 10, 2
CONTENDERS = {
    "padded": ["stagewise"],
    "stagewise train": ["stagewise"],
    "stagewise train --pack": ["stagewise", "--pack"],
    "SFTTrainer, DDP": ["trl"],
    "SFTTrainer, DDP, padding_free": ["trl", "padding_free"],
    "SFTTrainer, DDP, packing": ["trl", "packing"],
}


def paragraphs():
    """Return paragraphs of Python's manual, cut so that each fits a row."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    found = sorted({" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n")})
    chosen = random.Random(0).sample([paragraph for paragraph in found if len(paragraph) > 60], 800)
    return tokenizer.batch_decode(tokenizer(chosen, truncation=True, max_length=LENGTH - 1).input_ids)


def with_stagewise(name, folder, rows, *flags):
    """Return the learnt tokens and the end of each step."""
    from stagewise.cli.app import app
    from stagewise.cli.data import packing
    from stagewise.cli.tuning.monitor import Monitor

    def noting(monitor, report):
        stepped(monitor, report)
        steps.append((int((report.batch["labels"] != -100).sum()), time.perf_counter()))

    steps, stepped = [], Monitor.stepped
    dealt = (lambda batch, *_: batch) if name == "padded" else packing.dealt
    options = ["--steps", STEPS, "--batch-size", rows, "--max-length", LENGTH, "--precision", "fp32", "--overwrite"]
    arguments = ["train", MODEL, folder / "data.jsonl", "--output", folder / "out", *options, *flags]
    with mock.patch.object(Monitor, "stepped", noting), mock.patch.object(packing, "dealt", dealt):
        app(list(map(str, arguments)), standalone_mode=False)
    return steps


def with_trl(name, folder, rows, *switches):
    import datasets
    import transformers
    import trl

    class Counting(trl.SFTTrainer):
        def get_batch_samples(self, *args):
            batches, labels = super().get_batch_samples(*args)  # of both processes
            counts.append(int(labels))
            return batches, labels

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    counts, ends = [], []
    settings = {"max_steps": STEPS, "per_device_train_batch_size": rows // 2, "save_strategy": "no", "report_to": []}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "ddp_find_unused_parameters": False}
    settings |= {"max_length": None if "padding_free" in switches else LENGTH} | dict.fromkeys(switches, True)
    data = datasets.Dataset.from_list(list(map(json.loads, (folder / "data.jsonl").read_text().splitlines())))
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    Counting(model, trl.SFTConfig(folder / "trl", **settings), train_dataset=data, callbacks=[Clock()]).train()
    return list(zip(counts, ends, strict=False))


def in_a_process(given):
    kind, *flags = CONTENDERS[given.contender]
    steps = {"stagewise": with_stagewise, "trl": with_trl}[kind](
        given.contender, given.folder, given.batch_size, *flags
    )
    timed = [(tokens, end - start) for (_, start), (tokens, end) in itertools.pairwise(steps)][WARM_UP - 1 :]
    if os.environ["RANK"] == "0":
        (given.folder / "speed").write_text(str(sum(tokens for tokens, _ in timed) / sum(time for _, time in timed)))


def race(given, folder):
    (folder / "data.jsonl").write_text("".join(f"{json.dumps({'text': text})}\n" for text in paragraphs()))
    job = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node=2",
    ]
    speeds = {name: [] for name in given.only}
    for _, name in itertools.product(range(given.rounds), speeds):
        arguments = [__file__, "--contender", name, "--folder", folder, "--batch-size", str(given.batch_size)]
        run = subprocess.run([*job, *arguments], capture_output=True, text=True, timeout=900)
        if run.returncode:
            raise RuntimeError(f"{name} has failed:\n{run.stderr}")
        speeds[name].append(float((folder / "speed").read_text()))
    first = next(iter(speeds.values()))
    for name, own in speeds.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(own, first, strict=True))
        print(f"{name:32}{statistics.median(own):6.0f} learnt tokens a second, {ratio:.2f} times the first")


os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", USE_HUB_KERNELS="0")
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
parser.add_argument("--contender", help=argparse.SUPPRESS)
parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
if (given := parser.parse_args()).contender:
    in_a_process(given)
else:
    with tempfile.TemporaryDirectory() as folder:
        race(given, Path(folder))
