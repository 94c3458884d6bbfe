"""A step waits for the device a fixed number of times, so the host can run ahead of it."""

import language_models
import pytest
import torch
import torch.nn.functional as F
from graph_cases import Reporting, steps
from grids import adam
from language_models import FAMILIES, batch, on_gpus
from oracle import mlp, pipeline
from torch import nn
from waits import waits_in

from stagewise.runtime.autograd import offload
from stagewise.runtime.engine.executor import Executor

OPTIONS = [{}, {"recompute": "always"}, {"recompute": "offload"}, {"cuda_graphs": True}]


@pytest.fixture(autouse=True)
def _offload_everything(monkeypatch):
    monkeypatch.setattr(offload, "SMALLEST", 0)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("home", ["cuda", "cpu"])
def test_no_action_waits_for_the_device(monkeypatch, options, home):
    counts = []

    def counting(executor, program, run=Executor.run):
        counts.append(waits_in(lambda: run(executor, program)))

    monkeypatch.setattr(Executor, "run", counting)
    with pipeline(mlp(), "zb_v", ranks=1, device="cuda", **options) as pipe:
        for x, y in steps():
            pipe.forward_backward(x.to(home), target=y.to(home))
    assert counts == [0] * 4


def assert_fixed(make, arguments, most):
    """`make(schedule, microbatches)` builds a pipeline of one rank, which has one stage or two."""
    counts = set()
    for schedule, microbatches in [("1f1b", 2), ("zb_v", 8)]:
        with make(schedule, microbatches) as pipe:
            for _ in range(3):
                pipe.train_step(**arguments)
            counts.add(waits_in(lambda: pipe.train_step(**arguments)))
    assert len(counts) == 1 and 0 < min(counts) <= most, counts


def assert_fixed_for(model, arguments, most=2, **options):
    def make(schedule, microbatches):
        return on_gpus(model, schedule, ranks=1, microbatches=microbatches, optimizer=adam, **options)

    assert_fixed(make, arguments, most)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("masked", [True, False])
def test_a_language_model_waits_only_for_its_loss_and_its_gradient_norm(family, masked):
    arguments = {name: value for name, value in batch(padded=3).items() if masked or name != "attention_mask"}
    assert_fixed_for(language_models.build(family, 0.1, use_cache=masked), arguments)


@pytest.mark.parametrize("options", [*OPTIONS[1:], {"precision": "fp16", "clip_norm": 1.0}], ids=str)
def test_so_it_does_under_each_option(options):
    assert_fixed_for(language_models.build("llama", 0.1, checkpointing=True), batch(padded=3), **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"cuda_graphs": True}, {"loss_weight": lambda y: (y >= 0).sum()}],
    ids=["eager", "graphs", "loss_weight"],
)
def test_a_batch_on_the_gpu_is_read_twice_more(options):
    arguments = {name: value.cuda() for name, value in batch(padded=3).items()}
    assert_fixed_for(language_models.build("llama"), arguments, most=4, **options)


class Masked(nn.Module):
    """It has metrics, buffers that change, and a loss whose count is in the batch."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), Reporting()) for _ in range(4))

    def forward(self, x, y, mask):
        for block in self.blocks:
            x = block(x)
        return (F.mse_loss(x, y, reduction="none") * mask).sum() / mask.sum()


def test_metrics_buffers_and_counts_are_read_together():
    x, y, mask = torch.randn(32, 6), torch.randn(32, 6), torch.rand(32, 6).round()
    assert_fixed_for(Masked(), {"x": x, "y": y, "mask": mask})
