"""A program for ColossalAI's RPC pipeline. It compares everything with the plain model."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from colossalai.fx import ColoTracer
from colossalai.fx.passes.adding_split_node_pass import split_with_split_nodes_pass, uniform_split_pass
from colossalai.legacy.pipeline.rpc import FillDrainPipelineEngine
from colossalai.pipeline.middleware.adaptor import get_fx_topology
from colossalai.pipeline.rpc._pipeline_schedule import OneFOneBPipelineEngine
from rpc_test_utils import MLP, parse_args, rpc_run
from torch import nn
from torch.testing import assert_close

torch.set_default_dtype(torch.float64)


class Net(nn.Module):
    """The first layer's result and the second input skip stages, and that layer's weight is also the last one's."""

    def __init__(self, depth):
        super().__init__()
        for index in range(depth):
            self.add_module(f"layer{index}", nn.Linear(6, 6))
        self.get_submodule(f"layer{depth - 1}").weight = self.layer0.weight

    def forward(self, x, gate, scale=0.5):
        first, *rest = self.children()
        x = early = first(x)
        for layer in rest:
            x = layer(x.tanh())
        return (x + early) * gate * scale, early


def build(depth):
    torch.manual_seed(1)
    return Net(depth)


def traced(example, stage, chunk, stages):
    model = build(stages)
    graph = ColoTracer().trace(model, meta_args={name: value.to("meta") for name, value in example.items()})
    marked = uniform_split_pass(torch.fx.GraphModule(model, graph), stages)
    top, modules = split_with_split_nodes_pass(marked, merge_output=True)
    modules[stage + 1]._topo = get_fx_topology(top)
    return modules[stage + 1]


def criterion(outputs, labels):
    return F.mse_loss(outputs[0], labels) + outputs[1].mean()


def metric(outputs, labels):
    return (outputs[0] > labels).sum()


def without_labels(outputs, labels):
    return outputs[0].square().sum()


class OwnEngine(FillDrainPipelineEngine):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._pipeline = self._ties = self._has_optimizer = self._fetch_tensors = "the subclass's"


def fails(kind, call, *args):
    try:
        call(*args)
    except kind:
        return True
    return False


def train_traced(args):
    plain, batch = build(args.world_size * args.chunk), {"x": torch.randn(14, 6), "gate": torch.randn(14, 6)}
    partition = functools.partial(traced, batch)
    engine = OneFOneBPipelineEngine(
        partition, args.world_size, 4, args.device, args.chunk, criterion, metric, checkpoint=args.use_checkpoint
    )
    labels, optimizer = torch.randn(14, 6), torch.optim.Adam(plain.parameters(), lr=0.01)
    assert fails(AssertionError, engine.forward_backward, batch, labels)
    engine.initialize_optimizer(torch.optim.Adam, lr=0.01)
    for forward_only in (False, True, False, False):
        outputs = list(map(plain, batch["x"].split(4), batch["gate"].split(4)))
        losses = list(map(criterion, outputs, labels.split(4)))
        results = engine.forward_backward({"one": batch["x"], "two": batch["gate"]}, labels, forward_only)
        assert_close(results[0], tuple(loss.item() for loss in losses))
        assert results[1] == tuple(figure.item() for figure in map(metric, outputs, labels.split(4)))
        if not forward_only:
            sum(losses).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(engine.remote_parameters(), dict(enumerate(list(layer.parameters()) for layer in plain.children())))


class Part(nn.Module):
    def __init__(self, stage, chunk, stages):
        super().__init__()
        torch.manual_seed(stage)
        self.mlp, self.dropout, self.last = MLP(6, 2), nn.Dropout().eval(), stage == stages - 1

    def forward(self, x, bias):
        x = self.dropout(self.mlp(x)) + bias
        return x.square().sum() if self.last else (x, bias * 2)


def tied_gradients(args):
    """Without an optimizer, each copy of the tied weight shows the gradients of both batches and of both stages."""
    plain, batch = build(2), {"x": torch.randn(4, 6), "gate": torch.randn(4, 6)}
    engine = OwnEngine(functools.partial(traced, batch), 2, 2, args.device, criterion=without_labels)
    for _ in range(2):
        engine.forward_backward(batch)
        without_labels(plain(**batch), None).backward()
    assert_close(
        engine.remote_grad(), dict(enumerate([p.grad for p in layer.parameters()] for layer in plain.children()))
    )
    for name in ("criterion", "num_microbatches", "optimizer_class", "get_input_pp_ranks", "_set_input"):
        with (
            mock.patch.object(engine, name, print, create=True),
            pytest.raises(ValueError, match=rf"\.{name},.*stagewise"),
        ):
            engine.forward_backward(batch)


def train_by_hand(args):
    """With no criterion and no optimizer, gradients add up. Nine rows fill only three of four microbatches."""
    plain, x, bias = [Part(stage, 1, 2) for stage in range(2)], torch.randn(9, 6), torch.randn(9, 6)
    state = torch.get_rng_state()
    engine = FillDrainPipelineEngine(partition_fn=Part, stage_num=2, num_microbatches=4, device=args.device)
    for forward_only in (False, False, True):
        expected = tuple(plain[1](*plain[0](*pair)) for pair in zip(x.split(3), bias.split(3), strict=True))
        assert_close(engine.forward_backward({"bias": bias, "x": x}, forward_only=forward_only), [expected])
        if not forward_only:
            sum(expected).backward()
    assert_close(engine.remote_grad(), {i: [p.grad for p in part.parameters()] for i, part in enumerate(plain)})
    assert fails(AssertionError, engine.forward_backward, (x[:3], bias[:3]))
    assert torch.equal(state, torch.get_rng_state())


def main(args):
    train_traced(args)
    tied_gradients(args)
    train_by_hand(args)
    print("the engines match")


if __name__ == "__main__":
    rpc_run(parse_args(), main)
