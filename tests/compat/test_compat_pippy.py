"""Test PiPPy's adapter. test_compat_pipelining.py tests the code that it shares with the adapter for pipelining."""

import itertools

import pytest
import torch
from processes import TESTS, job
from torch import nn

from stagewise.compat import pippy


def sizes(policy, widths):
    """Cut a chain of linear layers with `policy`, and return the sizes of each stage's parameters."""
    model = nn.Sequential(*(nn.Linear(a, b, bias=False) for a, b in itertools.pairwise(widths)))
    x = torch.randn(4, widths[0])
    pipe = pippy.pipeline(model, 2, (x,), split_policy=policy)
    torch.testing.assert_close(pipe(x), (model(x),))
    return [[parameter.numel() for parameter in stage.parameters()] for stage in pipe.split_gm.children()]


def test_a_program_matches_the_plain_model():
    assert job("-m", 3, "stagewise.compat", TESTS / "programs/pippy_training.py").count("matches") == 3


def test_policies():
    assert sizes(pippy.split_on_size_threshold(10), [2, 2, 2, 8, 1, 1]) == [[4, 4], [16], [8, 1]]
    assert sizes(pippy.split_into_equal_size(2), [2] * 6) == [[4, 4], [4, 4, 4]]
    assert sizes(pippy.split_into_equal_size(3), [50, 2, 2, 2]) == [[100], [4], [4]]
    with pytest.raises(ValueError, match="Only 2 operations have weights"):
        sizes(pippy.split_into_equal_size(3), [2, 2, 2])


def test_the_first_microbatch_is_traced():
    model, seen = nn.Linear(3, 3), []
    model.register_forward_pre_hook(lambda _, args: seen.append(tuple(args[0].shape)))
    with pippy.ArgsChunkSpec((1,)):
        pippy.pipeline(model, 2, (torch.randn(7, 4, 3),))
    pippy.pipeline(model, 2, (torch.randn(7, 4, 3),))
    assert seen == [(7, 2, 3), (4, 4, 3)]


def test_from_tracing_takes_the_whole_batch_and_the_class_s_chunk_spec(monkeypatch):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), torch.randn(7, 4, 3)
    pippy.annotate_split_points(model, {"1": pippy.SplitPoint.BEGINNING})
    monkeypatch.setattr(pippy.Pipe, "args_chunk_spec", (pippy.microbatch.TensorChunkSpec(1),))
    pipe = pippy.Pipe.from_tracing(model, 2, example_args=(x,))
    assert isinstance(pipe, pippy.Pipe) and pipe.num_stages == 2
    torch.testing.assert_close(pipe(x[:, :2]), (model(x[:, :2]),))
    with pytest.raises(ValueError, match=r"tracing fixed it as a tensor of shape \[7, 2, 3\]"):
        pipe.info().run_stage(0, pipe.get_stage_module(0), (x,), {})
    monkeypatch.setattr(pippy.Pipe, "from_tracing", lambda *_: "the patch's")
    assert pippy.pipeline(model, 2, (x,)) == "the patch's"


def test_split_by_graph_replaces_the_model_s_split_points():
    model, x = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4))), torch.randn(4, 2)
    pippy.annotate_split_points(model, {"0": pippy.SplitPoint.END})
    pipe = pippy.pipeline(model, 1, (x,), split_policy=pippy.split_by_graph(2))
    assert [len(list(stage.parameters())) for stage in pipe.split_gm.children()] == [4, 4]
    torch.testing.assert_close(pipe(x), (model(x),))


def test_the_later_module_names():
    from stagewise.compat.pippy._IR import pipeline
    from stagewise.compat.pippy._PipelineStage import PipelineStage
    from stagewise.compat.pippy.ManualPipelineStage import ManualPipelineStage

    assert pipeline is pippy.pipeline and PipelineStage is pippy.PipelineStage
    assert isinstance(ManualPipelineStage, type) and ManualPipelineStage is pippy.ManualPipelineStage


def test_other_names_are_refused():
    from stagewise.compat.pippy.PipelineStage import PipelineStage

    assert pippy.PipelineStage is PipelineStage
    with pytest.raises(ImportError, match=r"pippy\.PipelineDriver is not covered.*stagewise\.Pipeline"):
        from stagewise.compat.pippy import PipelineDriver  # noqa: F401
