"""How much of a model each of 4 workers and their parent ever holds, above its idle size. Needs Linux's /proc.

The idle size is that of a process which has run the same calls on a tiny model of the same kind.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, LlamaConfig, LlamaForCausalLM

import stagewise as sw


def peak(pid):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def write(folder, width):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 8}
    LlamaForCausalLM(LlamaConfig(vocab_size=4096, num_hidden_layers=20, **sizes)).save_pretrained(
        folder, max_shard_size="300MB"
    )


def peaks(folder):
    """Of the parent and each worker, after loading and planning, and after saving."""
    with torch.device("meta"):
        model = LlamaForCausalLM(AutoConfig.from_pretrained(folder))
    ids = torch.randint(4096, (8, 16))
    with sw.Pipeline(model, ranks=4, weights=folder, device="cpu", example={"input_ids": ids, "labels": ids}) as pipe:
        pids = [os.getpid(), *pipe.on_ranks(lambda *_: os.getpid())]
        planned = [peak(pid) for pid in pids]
        pipe.save_pretrained(Path(folder, "saved"))
        return planned, [peak(pid) for pid in pids]


if sys.argv[1:]:  # making the checkpoint would count against this process
    write(sys.argv[1], int(sys.argv[2]))
else:
    with tempfile.TemporaryDirectory() as tiny, tempfile.TemporaryDirectory() as large:
        for folder, width in ((tiny, 16), (large, 1024)):
            subprocess.run([sys.executable, __file__, folder, str(width)], check=True, capture_output=True)
        size = sum(file.stat().st_size for file in Path(large).glob("*.safetensors"))
        idle, _ = peaks(tiny)
        print(f"{size / 2**30:.2f} GiB of weights. Peak shares of the parent and of ranks 0 to 3:")
        for phase, found in zip(("loading and planning", "and saving"), peaks(large), strict=True):
            print(f"{phase:22}", *(f"{(a - b) / size:5.0%}" for a, b in zip(found, idle, strict=True)))
