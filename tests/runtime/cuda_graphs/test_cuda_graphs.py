"""`cuda_graphs=True`, with a stand-in for CUDA's graphs. tests/runtime/test_cuda.py runs `GRAPH_CASES` on real ones."""

import functools

import pytest
import torch
import torch.nn.functional as F
from graph_cases import GRAPH_CASES, eager_stages, follow
from oracle import SCHEDULES, mlp, pipeline, rows
from stand_in_graphs import Recorder

from stagewise import private
from stagewise.runtime.cuda_graphs import recorder
from stagewise.runtime.cuda_graphs.audit import Audit, Uncapturable

graphed = functools.partial(pipeline, cuda_graphs=True, microbatches=4)


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(recorder, "Recorder", Recorder)
    monkeypatch.setattr(Recorder, "replays", 0)
    monkeypatch.setattr("gc.collect", lambda *_: 0)  # a collection takes longer than the rest of a test


def test_without_a_gpu_the_plan_says_so():
    with graphed(layers := mlp()) as pipe:
        assert eager_stages(pipe) == ["stages 0, 1 run eagerly: there is no GPU."]
        follow(pipe, layers, [rows()] * 3)
        assert eager_stages(pipe) == ["stages 0, 1 run eagerly: there is no GPU."]


@pytest.mark.parametrize(
    ("name", "schedule"), [*((name, "zb_v") for name in GRAPH_CASES), *((name, "1f1b") for name in [*GRAPH_CASES][:3])]
)
def test_case(stand_in, name, schedule):
    GRAPH_CASES[name](functools.partial(graphed, schedule=schedule))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_replays_every_action(stand_in, schedule):
    with graphed(layers := mlp(), schedule) as pipe:
        follow(pipe, layers, [rows() for _ in range(3)])
        # A graph for each unit, and in each stage one for what comes before its units, one for B and one for W.
        assert Recorder.replays == 4 * (8 + 1 + 3 * len(pipe.plan.stages)) and not eager_stages(pipe)


def test_only_an_empty_tensor_may_be_made_on_the_host():
    with Audit(torch.device("cuda"), Recorder.allowing_sync):
        torch.empty((0,), requires_grad=True)
        with pytest.raises(Uncapturable, match="host's memory"):
            torch.empty(1)


def test_only_a_few_shapes_are_captured(stand_in):
    with graphed(layers := mlp(2), ranks=1, microbatches=1) as pipe:
        follow(pipe, layers, [rows(count) for count in range(1, 7)] * 3)
        assert eager_stages(pipe) == ["stage 0 runs eagerly: only the first 4 shapes that recur are captured."]
    assert Recorder.replays == 4 * 6


def test_compiled_units_are_captured(stand_in, monkeypatch):
    monkeypatch.setattr(private, "inductor", torch._dynamo.lookup_backend("aot_eager"))
    with graphed(layers := [torch.nn.Linear(6, 6), *mlp(2)], ranks=1, compile=True) as pipe:
        follow(pipe, layers, [rows() for _ in range(4)], F.mse_loss)
        assert not eager_stages(pipe) and Recorder.replays
