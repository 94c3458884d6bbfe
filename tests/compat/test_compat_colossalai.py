"""ColossalAI's adapter."""

import argparse
import copy
import itertools
import logging
import pickle
import sys

import pytest
import torch
from processes import TESTS, forked, python
from torch import fx, nn
from torch.fx.passes.shape_prop import ShapeProp
from torch.testing import assert_close

from stagewise.compat import colossalai
from stagewise.compat.colossalai import ColoTracer, split_with_split_nodes_pass


def traced(model, **examples):
    return fx.GraphModule(model, ColoTracer().trace(model, meta_args={k: v.to("meta") for k, v in examples.items()}))


def parts(split_pass, widths, count, shapes=False):
    """Split a chain of linear layers, and return the names of the layers in each partition."""
    model = nn.Sequential(*(nn.Linear(a, b, bias=False) for a, b in itertools.pairwise(widths)))
    module = traced(model, input=(x := torch.randn(50, widths[0])))
    if shapes:
        ShapeProp(module).propagate(x)
    assert split_pass(module, count) is module
    top, modules = split_with_split_nodes_pass(module)
    assert modules == [top, *top.children()]
    assert_close(top(x), model(x))
    return ["".join(name for name, _ in part.named_children()) for part in modules[1:]]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x, twice=False):
        early = self.a(x)
        rows, width = early.shape
        x = self.b(early + torch.ones(rows, width)) if early.dim() == 2 and rows > 1 else early
        return 2 * x if twice else x, early


def test_a_program_matches_the_plain_model():
    program = TESTS / "programs/colossalai_training.py"
    assert "match" in python("-m", "stagewise.compat", program, "--device", "cpu", "--chunk", 3, "--use_checkpoint")


def test_a_program_with_its_own_helper():
    assert "the engine matches" in forked("-m", "stagewise.compat", TESTS / "programs/colossalai_spawning.py")


def test_the_calls_of_such_a_helper():
    with pytest.raises(ValueError, match=r"config is not covered.*stagewise\.Pipeline"):
        colossalai.launch({"parallel": {"tensor": 2}}, 0, 2, "localhost", 0)
    ppg = colossalai.legacy.pipeline.pipeline_process_group.ppg
    with pytest.raises(ValueError, match=r"dp_degree=2.*replicas="):
        ppg.set_global_info(0, 4, dp_degree=2)
    with pytest.raises(AttributeError, match=r"ppg\.get_local_pp_rank is not covered"):
        ppg.get_local_pp_rank()
    loggers = [logging.getLogger(f"test_compat_colossalai_{name}") for name in "ab"]
    colossalai.logging.disable_existing_loggers(include=[loggers[0].name])
    assert [logger.level for logger in loggers] == [logging.WARNING, logging.NOTSET]
    colossalai.testing.assert_close(torch.ones(2), torch.full((2,), 1.01), 0.1, 0)
    with pytest.raises(AssertionError, match="not close"):
        colossalai.testing.assert_close(torch.ones(2), torch.full((2,), 1.01))


def test_a_subclass_of_the_tracer():
    class Own(ColoTracer):
        _values = _meta = _evaluate = _function = _recording = "the subclass's"

        def is_leaf_module(self, module, name):
            return name == "a"

    model, x = Branching(), torch.randn(4, 3)
    graph = (tracer := Own()).trace(model, meta_args={"x": x.to("meta")})
    assert [node.target for node in graph.nodes if node.op == "call_module"] == ["a"]
    assert_close(fx.GraphModule(model, graph)(x), model(x))
    tracer.proxy_cls = fx.Proxy
    with pytest.raises(ValueError, match=r"ColoTracer\.proxy_cls,.*stagewise\.Pipeline"):
        tracer.trace(model)


class Idioms(nn.Module):
    def forward(self, x):
        rows = more = len(x[0]) * x.size(0) // 3
        more += 1
        same = hidden = x + torch.full((rows, 3), 2.0) + torch.eye(rows, 3) + torch.randint(1, (rows, 3))
        hidden += more
        return same.clamp(max=torch.finfo(x.dtype).max) * rows


def test_factories_follow_the_rows_and_a_write_reaches_every_name():
    module, x = traced(Idioms(), x=torch.ones(8, 3)), torch.randn(2, 3)
    assert_close([module(x), pickle.loads(pickle.dumps(module))(x)], [Idioms()(x)] * 2)


def test_an_assignment_unpacks_a_value_that_has_no_example():
    class Unpacking(nn.Module):
        def forward(self, x):
            left, right = x.chunk(2)
            return left - right

    class Looping(nn.Module):
        def forward(self, x):
            return [part.sum() for part in x.chunk(2)]

    x = torch.randn(4, 3)
    assert_close(traced(Unpacking())(x), Unpacking()(x))
    with pytest.raises(fx.proxy.TraceError, match="meta_args do not settle"):
        traced(Looping())


def test_passes():
    assert parts(colossalai.balanced_split_pass, [2] * 7, 3) == ["01", "23", "45"]
    assert parts(colossalai.balanced_split_pass, [1, 1, 1, 1, 1, 99], 3) == ["0", "123", "4"]
    assert parts(colossalai.uniform_split_pass, [9, 1, 1, 1, 1, 1], 2) == ["01", "234"]
    assert parts(colossalai.avgnode_split_pass, [2] * 8, 3) == ["01", "23", "456"]
    assert parts(colossalai.balanced_split_pass_v2, [9, 1, 1, 1, 1, 1], 2) == ["0", "1234"]
    assert parts(colossalai.balanced_split_pass_v2, [1, 1, 1, 9, 1, 1], 2, shapes=True) == ["012", "34"]
    with pytest.raises(ValueError, match="too few nodes"):
        parts(colossalai.balanced_split_pass, [2, 2], 9)


@pytest.mark.parametrize("merge_output", [False, True])
def test_branches_on_shapes_and_early_outputs(merge_output):
    model, x = Branching(), torch.randn(4, 3)
    top, _ = split_with_split_nodes_pass(colossalai.balanced_split_pass(traced(model, x=x), 2), merge_output)
    assert colossalai.get_fx_topology(copy.deepcopy(top.submod_1)) == colossalai.get_fx_topology(top)
    top = pickle.loads(pickle.dumps(top))
    assert_close(top(x[:2]), model(x[:2]))
    assert colossalai.get_fx_topology(top.submod_1) == colossalai.get_fx_topology(top)
    assert_close(top.submod_1(model.a(x)), model(x) if merge_output else model(x)[0])
    with pytest.raises(ValueError, match=r"Tracing fixed a bool\(\) in the model as True"):
        top(x[:1])


def test_the_tracer_s_arguments():
    model, x = Branching(), torch.randn(4, 3)
    graph = ColoTracer().trace(model, {"twice": True}, {"x": x.to("meta")})
    assert_close(fx.GraphModule(model, graph)(x), model(x, True))
    with pytest.raises(KeyError, match="no argument y"):
        traced(model, y=x)
    with pytest.raises(AssertionError, match="x is misplaced"):
        ColoTracer().trace(model, meta_args={"x": x})
    with pytest.raises(fx.proxy.TraceError, match="meta_args do not settle"):
        traced(model)


@pytest.mark.parametrize("family", ["gpt2", "opt", "llama"])
def test_language_models_are_traced(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.randint(20, (4, 5))
    top, _ = split_with_split_nodes_pass(colossalai.balanced_split_pass(traced(model, input_ids=tokens), 2))
    assert_close(top(tokens[:2])["logits"], model(tokens[:2]).logits)


def test_helpers(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["program"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    args, seen = colossalai.parse_args(), []
    assert (args.world_size, args.num_microbatches, args.device, args.master_port) == (2, 2, "cuda", "29020")
    with pytest.warns(UserWarning, match="no GPU"):
        colossalai.rpc_run(args, seen.append)
    assert [received.device for received in seen] == ["cpu"]
    with pytest.raises(AssertionError, match="cannot fill 3 workers"):
        colossalai.rpc_run(argparse.Namespace(world_size=3, num_microbatches=2), print)
    with pytest.raises(AssertionError, match="must be a multiple of stage_num=2"):
        colossalai.OneFOneBPipelineEngine(print, 2, 3, "cpu", chunk=2)
