"""This pytest file is written in the style of FairScale's tests, which start their processes with `torch_spawn`."""

import copy

import pytest
import torch
from fairscale.fair_dev.testing.testing import get_worker_map, torch_spawn
from fairscale.nn.pipe import AsyncPipe, LazyModule
from torch import nn
from torch.distributed import rpc


@torch_spawn([2])
@pytest.mark.parametrize("chunks", [2])
def one_stage_and_a_surplus_rank(chunks):
    norm, x = nn.BatchNorm2d(3), torch.rand(4, 3, 10, 10)
    piped = copy.deepcopy(norm)
    pipe = AsyncPipe([LazyModule(lambda: piped)], [1], chunks=chunks, deferred_batch_norm=True)
    assert rpc.get_worker_info().name == get_worker_map()[pipe.group.rank()]
    if pipe.final_stage:
        pipe(x).mean().backward()
        norm(x)
        assert torch.allclose(pipe[0].running_var, norm.running_var, atol=1e-4) and piped.weight.grad is not None
        pytest.skip("the ranks got to the end")
    assert pipe(x) is x
