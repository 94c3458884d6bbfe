"""`compile=True`. Inductor is slow, so most tests use the `aot_eager` backend, which has the same autograd."""

import copy
import functools
import gc
import threading

import pytest
import torch
import torch.nn.functional as F
from cases import CASES
from oracle import SCHEDULES, assert_matches, assert_same, dense, mlp, pipeline, plain, rows
from torch import nn
from torch.utils.checkpoint import checkpoint

import stagewise as sw
from stagewise import private

compiled = functools.partial(pipeline, schedule="zb_v", compile=True)


@pytest.fixture
def graphs(monkeypatch):
    """Replace Inductor, and return a dict that counts the calls of each graph that gets compiled."""
    calls = {}

    def backend(graph, inputs):
        calls[graph] = 0
        run = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def counted(*args):
            calls[graph] += 1
            return run(*args)

        return counted

    monkeypatch.setattr(private, "inductor", backend)
    return calls


def test_inductor_draws_as_eager_code_does():
    layers, (x, y) = [nn.Linear(6, 6), *(nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.3)) for _ in range(3))], rows()
    with (
        compiled(layers, recompute="except_last", microbatches=2, seed=1) as pipe,
        pipeline(layers, seed=1, microbatches=2) as eager,
    ):
        assert pipe.verify(x, target=y)
        assert pipe.forward_backward(x, target=y).loss == pytest.approx(eager.forward_backward(x, target=y).loss)
        assert_same(pipe.gradients(), eager.gradients())


def test_a_layer_that_the_user_has_compiled_is_compiled_once():
    class Block(nn.Sequential):
        def forward(self, x):
            return self[0](x).tanh()

    seen, layers, (x, y) = [], [Block(nn.Linear(6, 6))], rows()
    model = copy.deepcopy(plain(layers))
    layers[0].compile(backend=lambda graph, _: seen.append(graph) or graph)
    with pipeline(layers, "1f1b", ranks=1, microbatches=2, copy=False, survey=False) as pipe:
        for _ in range(3):
            assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
            gc.collect()  # compiled code that depends on a pass's patches is dropped with them
    assert len(seen) == 1


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_compiles_like_blocks_once(graphs, schedule):
    model, (x, y) = plain(layers := [nn.Linear(6, 6), *mlp(11)]), rows()
    with compiled(layers, schedule=schedule, ranks=2 if schedule == "zb_v" else 1, microbatches=4) as pipe:
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
        assert "With compile=True, compiled units compute their weight gradients in B." in pipe.plan.remarks
        assert len(graphs) == pipe.plan.ranks and sum(graphs.values()) == 11 * 4


@pytest.mark.parametrize(
    "name",
    [
        "lengths_change_within_and_between_steps",
        "constants_and_unused_outputs",
        "tied_weights_are_summed_and_stay_identical",
        "a_function_uses_another_layers_weight",
        "batch_norm_is_updated_once_per_microbatch",
        "a_failed_step_is_abandoned_whole",
    ],
)
def test_hard_cases(graphs, name):
    CASES[name](compiled)
    assert graphs


def test_evaluation_and_inference(graphs):
    model, (x, y) = plain(layers := [nn.Sequential(nn.Dropout(), dense()) for _ in range(2)]).eval(), rows()
    with compiled(layers, schedule="1f1b", ranks=1, microbatches=1) as pipe:
        assert pipe.eval_step(x, target=y).loss == pytest.approx(F.mse_loss(model(x), y).item())
        torch.testing.assert_close(pipe(x), model(x))
    assert sum(graphs.values()) == 4


class Fork(nn.Linear):
    def forward(self, x):
        return super().forward(x), x.tanh()


def test_a_graphs_branch_that_leads_nowhere_has_no_gradient(graphs):
    graph, (x, y) = sw.Graph(), rows()
    side = graph.add(dense(), hidden := graph.add(nn.Linear(6, 6), graph.input()))
    unused, _ = graph.add(Fork(6, 6), side, outputs=2)
    graph.output(graph.add(lambda a, b: (a.sin(), b.cos()), hidden, unused)[0])
    with compiled(graph, schedule="1f1b", ranks=1) as pipe:
        assert_matches(pipe, graph, F.mse_loss(graph(x), y), x, target=y)
        assert list(pipe.gradients()) == ["0.weight", "0.bias"] and len(graphs) == 3


class Reporting(nn.Linear):
    def forward(self, x):
        x = super().forward(x + sw.pop("skip") if self.pops else x).tanh()
        if self.stashes:
            sw.stash("skip", x)
        sw.add_loss(x.square().mean())
        sw.log_metric("size", x.abs().mean())
        return x


def test_units_report_and_stash(graphs):
    layers, (x, y) = [Reporting(6, 6) for _ in range(6)], rows()
    for position, layer in enumerate(layers):
        layer.stashes, layer.pops = position == 1, position == 5
    with compiled(layers) as pipe, pipeline(layers) as eager:
        got, expected = pipe.forward_backward(x, target=y), eager.forward_backward(x, target=y)
        assert (got.loss, got.metrics) == (pytest.approx(expected.loss), pytest.approx(expected.metrics))
        assert_same(pipe.gradients(), eager.gradients())
    assert 0 < len(graphs) <= 8


class Indexed(nn.Linear):
    def forward(self, x):
        return super().forward(x) * [0.5, 2.0][self.index % 2]


def test_more_unlike_blocks_than_the_compilers_own_limit(graphs):
    model, (x, y) = plain(layers := [Indexed(6, 6) for _ in range(4)]), rows()
    for index, layer in enumerate(layers):
        layer.index = index
    before, twin = [dict(vars(module)) for module in model.modules()], copy.deepcopy(model)
    with torch.compiler.config.patch(recompile_limit=2), compiled(model, schedule="1f1b", ranks=1, copy=False) as pipe:
        assert_matches(pipe, twin, F.mse_loss(twin(x), y), x, target=y)
        assert before == [vars(module) for module in model.modules()] and torch.compiler.config.recompile_limit == 2
    assert sum(graphs.values()) == 4 * 4


class WithOuterCode(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks = nn.Linear(6, 6), nn.ModuleList(mlp(4))

    def forward(self, x):
        self.seen = []
        x = self.first(x)
        for block in self.blocks:
            x = x + checkpoint(block, x, use_reentrant=False)
        return x + sum(self.seen)


def test_outer_code_checkpoints_and_hooks(graphs):
    model, (x, y) = WithOuterCode(), rows()
    model.blocks[1][0].register_forward_hook(lambda module, args, output: model.seen.append(output))
    with compiled(model, microbatches=2) as pipe:
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
        assert "With compile=True, units that have hooks within them run eagerly: blocks.1." in pipe.plan.remarks
    assert graphs


def test_an_unmodified_language_model(graphs):
    import transformers as hf

    torch.set_default_dtype(torch.float32)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True))
    ids = torch.randint(50, (4, 6))
    with compiled(model, loss_fn=None, microbatches=2) as pipe:
        assert pipe.verify(input_ids=ids, labels=ids).loss == pytest.approx(model(ids, labels=ids).loss.item())
    assert graphs


def test_compiling_does_not_count_against_the_timeout(monkeypatch):
    def slow(graph, inputs):
        waits.append(threading.Event().wait(1.5))
        return graph.forward

    monkeypatch.setattr(private, "inductor", slow)
    waits = []
    model, (x, y) = plain(layers := mlp(1)), rows()
    with compiled(layers, schedule="1f1b", ranks=1, timeout=1) as pipe:
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
    assert waits
