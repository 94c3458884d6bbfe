"""The helpers that ColossalAI's example programs import from its tests."""

import argparse
import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.compat.colossalai.job import check_degrees

_INTEGER_DEFAULTS = {
    "epoch": 1,
    "world_size": 2,
    "batch_size": 16,
    "dp_degree": 1,
    "tp_degree": 1,
    "num_microbatches": 2,
    "chunk": 1,
    "num_worker_threads": 128,
}


class MLP(nn.Module):
    """A chain of square linear layers, without biases or activations."""

    def __init__(self, dim: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(dim, dim, bias=False) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


def parse_args() -> argparse.Namespace:
    """Parse the command-line options of ColossalAI's example programs."""
    parser = argparse.ArgumentParser()
    for name, default in _INTEGER_DEFAULTS.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--use_checkpoint", action="store_true")
    parser.add_argument("--optimizer", choices=["SGD", "Adam", "RMSprop"], default="SGD")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--master_addr", default="localhost")
    parser.add_argument("--master_port", default="29020")
    return parser.parse_args()


def rpc_run(args: Any, master_func: Callable[[Any], object]) -> None:
    """Call `master_func(args)` in this process. No RPC is needed, because an engine starts its own workers."""
    if args.num_microbatches < args.world_size:
        raise AssertionError(f"{args.num_microbatches} microbatches cannot fill {args.world_size} workers. Give more.")
    check_degrees(getattr(args, "dp_degree", 1), getattr(args, "tp_degree", 1))
    if getattr(args, "device", None) == "cuda" and not torch.cuda.is_available():
        warnings.warn('There is no GPU, so args.device is "cpu".', stacklevel=2)
        args = copy.copy(args)
        args.device = "cpu"
    master_func(args)
