"""Test the adapter for `torch.distributed.pipelining`."""

import copy
import operator
from types import SimpleNamespace

import pytest
import torch
from processes import TESTS, job
from torch import nn
from torch.testing import assert_close

from stagewise.compat.pipelining import Pipe, SplitPoint, annotate_split_points, pipe_split, pipeline
from stagewise.compat.pipelining.microbatch import (
    TensorChunkSpec,
    merge_chunks,
    split_args_kwargs_into_chunks,
    sum_reducer,
)


def names(pipe):
    """Return the names of each stage's parameters."""
    return [[name for name, _ in pipe.get_stage_module(i).named_parameters()] for i in range(pipe.num_stages)]


def chain():
    return nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(3)))


def test_a_program_matches_the_plain_model():
    assert job("-m", 4, "stagewise.compat", TESTS / "programs/pipelining_training.py").count("matches") == 4


def test_split_points_make_no_empty_stage_and_leave_no_trace():
    model, x = chain(), torch.randn(2, 3)
    points = {"0": SplitPoint.END, "1": SplitPoint.BEGINNING, "2": SplitPoint.END}
    state, pipe = torch.get_rng_state(), pipeline(model, (x,), split_spec=points)
    assert torch.equal(state, torch.get_rng_state())
    assert names(pipe) == [["0.weight"], ["1.weight", "2.weight"]]
    assert pipe.split_gm.submod_0.get_parameter("0.weight") is model[0].weight and "submod_1" in str(pipe)
    assert pipeline(model, (x,)).num_stages == 1
    annotate_split_points(model, {"2": SplitPoint.BEGINNING})
    pipe = pipeline(model, (x,))
    assert names(pipe) == [["0.weight", "1.weight"], ["2.weight"]]
    assert_close(pipe(x), (model(x),))
    assert names(Pipe.from_tracing(model, (x,))) == names(pipe)


def test_a_policy_may_insert_pipe_split():
    def policy(module):
        with module.graph.inserting_after(next(node for node in module.graph.nodes if node.op == "call_function")):
            module.graph.call_function(pipe_split)
        return module

    assert pipeline(chain(), (torch.randn(2, 3),), split_policy=policy).num_stages == 2


def test_mistakes():
    model, x = chain(), torch.randn(2, 3)
    with pytest.raises(AttributeError, match=r"'1\.absent' is not a submodule"):
        pipeline(model, (x,), split_spec={"0": SplitPoint.END, "1.absent": SplitPoint.END})
    with pytest.raises(ValueError, match="Both split_spec and split_policy"):
        pipeline(model, (x,), split_spec={}, split_policy=lambda module: module)
    with pytest.raises(RuntimeError, match="cannot trace the model"):
        pipeline(model, (torch.randn(2, 4),), split_spec={"0": SplitPoint.END})
    with pytest.raises(ValueError, match="There is no stage 1"):
        pipeline(model, (x,)).get_stage_module(1)


def test_a_language_model_with_a_cache_and_a_tied_head():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(20, (2, 5))
    plain, points = copy.deepcopy(model), {"transformer.h.1": SplitPoint.BEGINNING}
    pipe = pipeline(model, (), {"input_ids": tokens, "labels": tokens}, points)
    assert {*names(pipe)[0], *names(pipe)[1]} == set(model.state_dict())
    assert pipe.replicated_params == [{"submod_0": "transformer.wte.weight", "submod_1": "lm_head.weight"}]
    labels = tokens.flip(1)
    (loss, logits, *cache), expected = pipe(labels=labels, input_ids=tokens), plain(tokens, labels=labels)
    assert_close((loss, logits, cache[2]), (expected.loss, expected.logits, expected.past_key_values.layers[1].keys))
    (loss + expected.loss).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_cutting_and_joining():
    x = torch.arange(10).view(2, 5)
    specs = TensorChunkSpec.from_tuple((1, None)), None
    args, kwargs = split_args_kwargs_into_chunks((x, x), {"pair": [x, "text"], "scalar": x[0, 0]}, 2, *specs)
    assert_close(args, [(x[:, :3], x), (x[:, 3:], x)])
    assert_close(merge_chunks(args, specs[0]), (x, x))
    assert merge_chunks(kwargs)["pair"][1] == "text" and torch.equal(merge_chunks(kwargs)["pair"][0], x)
    assert merge_chunks([{"loss": torch.tensor(n)} for n in (1.0, 2.0)], {"loss": sum_reducer}) == {"loss": 3}


def test_specs_from_pytorch_s_own_module_are_followed():
    """These objects stand for PyTorch's specs, whose module is slow to import."""
    x, specs = torch.arange(8).view(2, 4), (SimpleNamespace(split_dim=1), SimpleNamespace(split_dim=None))
    args, _ = split_args_kwargs_into_chunks((x, x), {}, 2, specs)
    assert_close(args, [(x[:, :2], x), (x[:, 2:], x)])
    assert_close(merge_chunks(args, specs), (x, x))
    assert merge_chunks([1, 2], SimpleNamespace(init_value=0, reduce_fn=operator.add)) == 3


class Mixed(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x)


def test_a_split_point_that_export_hides_is_refused():
    with pytest.raises(ValueError, match="within autocast"):
        pipeline(Mixed(*chain()), (torch.randn(2, 3),), split_spec={"1": SplitPoint.END})
