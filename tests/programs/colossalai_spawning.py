"""A program that spawns and sets up its processes itself, with the calls that ColossalAI's own test helper makes."""

import colossalai
import torch
from colossalai.logging import disable_existing_loggers
from colossalai.pipeline.pipeline_process_group import ppg
from colossalai.pipeline.rpc import OneFOneBPipelineEngine
from colossalai.testing import assert_close
from torch import nn


class Layer(nn.Linear):
    """In a spawned process, the script's classes and functions belong to `__mp_main__`, which workers cannot import."""


def layer(stage, chunk=1, stages=2):
    torch.manual_seed(stage)
    return Layer(3, 3, dtype=torch.float64)


def total(output, labels):
    return output.sum()


def main(rank):
    disable_existing_loggers()
    colossalai.launch({}, rank, 2, "localhost", 29020, "gloo", verbose=False)
    ppg.set_global_info(rank=rank, world_size=2, num_worker_threads=4, device="cpu")
    assert torch.initial_seed() == 1024
    if rank == 0:
        plain, x = nn.Sequential(layer(0), layer(1)), torch.randn(4, 3, dtype=torch.float64)
        engine = OneFOneBPipelineEngine(layer, 2, 2, "cpu", criterion=total)
        engine.forward_backward(x)
        plain(x).sum().backward()
        assert_close(engine.remote_grad(), {stage: [p.grad for p in plain[stage].parameters()] for stage in range(2)})
        print("the engine matches")


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
