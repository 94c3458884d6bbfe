"""What can be tested of `cuda_graphs=True` without a device. The rest is in tests/gpu."""

import contextlib

import pytest
import torch
from graph_cases import eager_stages, follow
from oracle import mlp, pipeline, rows

from stagewise.runtime.cuda_graphs.audit import Audit, Uncapturable


def test_without_a_gpu_the_plan_says_so():
    with pipeline(layers := mlp(), cuda_graphs=True, microbatches=4) as pipe:
        assert eager_stages(pipe) == ["stages 0, 1 run eagerly: there is no GPU."]
        follow(pipe, layers, [rows()] * 3)
        assert eager_stages(pipe) == ["stages 0, 1 run eagerly: there is no GPU."]


def test_only_an_empty_tensor_may_be_made_on_the_host():
    with Audit(torch.device("cuda"), contextlib.nullcontext):
        torch.empty((0,), requires_grad=True)
        with pytest.raises(Uncapturable, match="host's memory"):
            torch.empty(1)
