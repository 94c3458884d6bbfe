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


def test_other_names_are_refused():
    from stagewise.compat.pippy.PipelineStage import PipelineStage

    assert pippy.PipelineStage is PipelineStage
    with pytest.raises(ImportError, match=r"pippy\.PipelineDriver is not covered.*stagewise\.Pipeline"):
        from stagewise.compat.pippy import PipelineDriver  # noqa: F401
