"""Run a script as a job whose ranks use NCCL, also if they have to share a GPU."""

import textwrap

from processes import job, write

START = """
import functools, os, sys
import torch
from oracle import mlp, pipeline, rows

RANK = int(os.environ["RANK"])
os.environ["NCCL_SOCKET_IFNAME"] = "lo"
if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):  # NCCL refuses two ranks on one GPU of one host
    os.environ.update(NCCL_HOSTID=f"host{RANK}", NCCL_IB_DISABLE="1")
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)

def make(model, schedule="1f1b", **options):
    return pipeline(model, schedule, None, launch="torchrun", device="cuda", **options)

def finished(pipe):
    print("finished on " + pipe.transport, flush=True)
"""


def over_nccl(folder, ranks, source, *arguments):
    """Each rank must print "finished on nccl". `START` says what the script can use."""
    output = job(write(folder, START + textwrap.dedent(source)), ranks, *arguments, timeout=380)
    print(output)
    assert output.count("finished on nccl") == ranks
