"""Test FairScale's `DistributedPipeline` in two processes. Process 0 drives the pipeline, and is a worker too."""

import copy
import os
import sys

import pytest
import torch
import torch.distributed.autograd as dist_autograd
from fairscale.experimental.nn.distributed_pipeline import DistributedLoss, DistributedPipeline, PipelineModulesGraph
from fairscale.experimental.nn.distributed_pipeline.trace import make_graph
from fairscale.nn.pipe import is_checkpointing, is_recomputing
from fairscale.utils.testing import dist_init, teardown
from torch import nn
from torch.distributed import rpc
from torch.distributed.nn import RemoteModule
from torch.distributed.optim import DistributedOptimizer
from torch.testing import assert_close

HERE, THERE = "Test0/cpu", "Test1/cpu"
MODES = ("never", "except_last", "always")


class Halves(nn.Module):
    def forward(self, x):
        return x.chunk(2, dim=1)


class Join(nn.Module):
    def forward(self, *parts):
        return torch.cat(parts, dim=1)


class First(nn.Module):
    def forward(self, used, ignored):
        return used


class Phases(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        if is_checkpointing():
            self.seen.append("first")
        elif is_recomputing():
            self.seen.append("again")
        else:
            self.seen.append("once")
        return x.sin()


class Branches(nn.Module):
    """With local layers this is the plain model, and with remote layers it is the model to trace."""

    def __init__(self, *layers):
        super().__init__()
        self.trunk, self.halves, self.left, self.right, self.join = layers

    def forward(self, x, extra):
        left, right = self.halves(self.trunk(x))
        return self.join(self.left(left), self.right(right), extra)


def branches():
    return [
        RemoteModule(HERE, nn.Linear, (4, 4)),
        RemoteModule(HERE, Halves),
        RemoteModule(HERE, nn.Linear, (2, 2)),
        RemoteModule(THERE, nn.Linear, (2, 2)),
        RemoteModule(THERE, Join),
    ]


def copies(remotes):
    """Return a local copy of each remote module. A module that is listed twice gets one copy."""
    local = {remote: copy.deepcopy(remote.get_module_rref().to_here()) for remote in remotes}
    return [local[remote] for remote in remotes]


def sequence(*remotes, **options):
    graph = PipelineModulesGraph()
    graph.add_sequence(remotes, [0])
    return DistributedPipeline(graph, **options)


def positions(pipe, graph):
    return [[graph.nodes.index(node) for node in partition.nodes] for partition in pipe.partitions]


def trains_alike(pipe, plain, inputs, **tolerance):
    """Compare three training steps. With a learning rate of 1, any wrong gradient shows in the weights."""
    references, criterion = pipe.parameter_rrefs(), DistributedLoss(nn.MSELoss, reduction="mean")
    ours, theirs = DistributedOptimizer(torch.optim.SGD, references, lr=1), torch.optim.SGD(plain.parameters(), lr=1)
    target = torch.randn_like(copy.deepcopy(plain)(*inputs))
    for _ in range(3):
        with dist_autograd.context() as context:
            loss = criterion(pipe(*inputs), rpc.RRef(target))
            loss.backward(context)
            ours.step(context)
        theirs.zero_grad()
        expected = nn.functional.mse_loss(plain(*inputs), target)
        expected.backward()
        theirs.step()
        assert_close(loss.to_here(), expected, **tolerance)
        assert_close([reference.to_here() for reference in references], list(plain.parameters()), **tolerance)


def an_output_that_is_a_tuple():
    layers = RemoteModule(THERE, nn.LSTM, (4, 4), {"batch_first": True}), RemoteModule(HERE, nn.Flatten)
    graph, (lstm, _), x = PipelineModulesGraph(), copies(layers), torch.randn(4, 3, 4)
    graph.add_layer(layers[0], [0], 2)
    graph.add_layer(layers[1], [(layers[0], 0)])
    assert_close(DistributedPipeline(graph, chunks=2)(x).to_here(), lstm(x)[0].flatten(1))


def graphs():
    for mode in MODES:
        trunk, halves, left, right, join = layers = branches()
        graph = PipelineModulesGraph()
        graph.add_sequence([trunk, halves], [0], 2)
        graph.add_layer(left, [(halves, 0)])
        graph.add_layer(right, [(halves, 1)])
        graph.add_layer(join, [left, right, 1])
        pipe = DistributedPipeline(graph, chunks=4, checkpoint=mode)
        assert positions(pipe, graph) == [[0, 1], [2], [3], [4]]
        # Five rows in four chunks make three microbatches.
        trains_alike(pipe, Branches(*copies(layers)), (torch.randn(5, 4), torch.randn(5, 1)))


def tracing():
    layers = branches()
    graph = make_graph(Branches(*layers))
    pipe = DistributedPipeline(graph, chunks=2)
    assert positions(pipe, graph) == [[0, 1], [2], [3], [4]]
    trains_alike(pipe, Branches(*copies(layers)), (torch.randn(4, 4), torch.randn(4, 1)))
    assert layers[0](torch.randn(1, 4)).shape == (1, 4)
    for local in (nn.ReLU(), nn.Linear(4, 4)):
        with pytest.raises(AssertionError, match="Put that into a RemoteModule"):
            make_graph(Branches(local, *layers[1:]))


def one_chunk_is_exact():
    for mode in MODES:
        layers = [RemoteModule(HERE, nn.Linear, (4, 4)), RemoteModule(THERE, nn.ReLU, (True,))]
        layers += [RemoteModule(THERE, nn.BatchNorm1d, (4,)), RemoteModule(HERE, nn.Linear, (4, 2))]
        plain = nn.Sequential(*copies(layers))
        trains_alike(sequence(*layers, checkpoint=mode), plain, (torch.randn(6, 4),), rtol=0, atol=0)
        assert_close(copies(layers)[2].state_dict(), plain[2].state_dict(), rtol=0, atol=0)


def more_chunks_than_threads_and_a_reused_layer():
    reused = RemoteModule(HERE, nn.Linear, (3, 3))
    layers = [reused, RemoteModule(THERE, nn.Tanh), reused, RemoteModule(THERE, nn.Linear, (3, 3))]
    trains_alike(sequence(*layers, chunks=20), nn.Sequential(*copies(layers)), (torch.randn(20, 3),))


def unused_values_cost_no_gradient():
    trunk, aside, dead = (RemoteModule(place, nn.Linear, (3, 3)) for place in (HERE, THERE, THERE))
    graph = PipelineModulesGraph()
    graph.add_layer(trunk, [0])
    graph.add_layer(aside, [trunk])
    graph.add_layer(dead, [trunk])
    graph.add_layer(RemoteModule(HERE, First), [trunk, aside])
    pipe, x, (plain,) = DistributedPipeline(graph, chunks=2), torch.randn(4, 3), copies([trunk])
    plain(x).sum().backward()
    with dist_autograd.context() as context:
        dist_autograd.backward(context, [pipe(x).to_here().sum()])
        weight = trunk.get_module_rref().local_value().weight
        assert_close(dist_autograd.get_gradients(context)[weight], plain.weight.grad)


def checkpoint_modes():
    for mode, training, checkpoints in (*zip(MODES, [True] * 3, (0, 2, 3), strict=True), ("always", False, 0)):
        phases = RemoteModule(THERE, Phases)
        pipe = sequence(RemoteModule(HERE, nn.Linear, (2, 2)), phases, chunks=3, checkpoint=mode).train(training)
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [pipe(torch.randn(3, 2)).to_here().sum()])
        (layer,) = copies([phases])
        assert layer.seen == ["first"] * checkpoints + ["once"] * (3 - checkpoints) + ["again"] * checkpoints
        assert layer.training == training


def dropout_is_recomputed_alike():
    layers = RemoteModule(HERE, nn.Dropout), RemoteModule(THERE, nn.Dropout)
    pipe, x = sequence(*layers, chunks=4, checkpoint="always"), torch.ones(4, 200, requires_grad=True)
    before = torch.get_rng_state()
    with dist_autograd.context() as context:
        output = pipe(x).to_here()
        dist_autograd.backward(context, [output.sum()])
        assert torch.equal(dist_autograd.get_gradients(context)[x], output)
    assert len(output.unique(dim=0)) == 4 and not torch.equal(pipe(x).to_here(), output)
    assert torch.equal(torch.get_rng_state(), before)


def mistakes():
    layer = RemoteModule(THERE, nn.Linear, (2, 2))
    pipe = sequence(layer, chunks=2)
    for move in (
        pipe.cuda,
        pipe.cpu,
        lambda: pipe.to("cpu"),
        lambda: pipe.to(device=0),
        lambda: pipe.to(torch.ones(1)),
    ):
        with pytest.raises(TypeError, match="cannot be moved"):
            move()
    for inputs in (("text",), ([torch.ones(2, 2)],), ()):
        with pytest.raises(TypeError):
            pipe(*inputs)
    for options in ({"chunks": 0}, {"checkpoint": "sometimes"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            sequence(layer, **options)
    with pytest.raises(ValueError, match="not in the graph"):
        PipelineModulesGraph().add_layer(layer, [layer])
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        pipe(torch.ones(2, 3))
    assert pipe.to(torch.float64)(torch.ones(2, 2)).to_here().shape == (2, 2)
    for name in ("partitions", "input_consumers"):
        setattr(pipe := sequence(layer), name, [])
        with pytest.raises(ValueError, match=rf"DistributedPipeline\.{name},.*stagewise\.Graph"):
            pipe(torch.ones(2, 2))
    pipe.graph.partition_graph = list
    with pytest.raises(ValueError, match=r"PipelineModulesGraph\.partition_graph,.*stagewise\.Graph"):
        DistributedPipeline(pipe.graph)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(rank := int(os.environ["RANK"]))
    dist_init(rank, 2, f"{sys.argv[1]}/meeting")
    if rank == 0:
        graphs()
        an_output_that_is_a_tuple()
        tracing()
        one_chunk_is_exact()
        more_chunks_than_threads_and_a_reused_layer()
        unused_values_cost_no_gradient()
        checkpoint_modes()
        dropout_is_recomputed_alike()
        mistakes()
        print("all alike")
    teardown()
