"""This program runs in three processes, on FairScale 0.4.13 or on the adapter. Each process saves its results."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
from fairscale.experimental.nn.ampnet_pipe.pipe import AMPnetPipe
from fairscale.experimental.nn.distributed_pipeline import DistributedLoss, DistributedPipeline, PipelineModulesGraph
from fairscale.fair_dev.testing.testing import dist_init, get_worker_map
from fairscale.nn.model_parallel import initialize_model_parallel
from fairscale.nn.pipe import AsyncPipe, LazyModule
from torch import nn
from torch.distributed import rpc
from torch.distributed.nn import RemoteModule
from torch.distributed.optim import DistributedOptimizer

RANK = int(os.environ["RANK"])
OPTIONS = {"checkpoint": "never", "input_device": "cpu"}


class Seeded(nn.Linear):
    def reset_parameters(self):
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5, generator=torch.Generator().manual_seed(self.in_features))


class Halves(nn.Module):
    def forward(self, x):
        return x[:, ::2].clone(), x[:, 1::2].clone()


class Join(nn.Module):
    def forward(self, left, right):
        return torch.hstack([left, right])


class Recorder(torch.optim.Optimizer):
    """Serves both as a plain SGD optimizer and as the hooks of `interleave`, and records the calls that it gets."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.calls = []

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.1 * parameter.grad

    def update_weight_using_future_predictions(self, *args, forward):
        self.calls.append([*args, forward])

    def transform_input(self, batch):
        return batch[0]

    def transform_target(self, batch):
        return batch[1]

    def transform_output_before_loss(self, output):
        return 2 * output

    def log_loss(self, batch, loss, count):
        self.calls.append([count, loss.item()])

    def check_and_save_weights(self, num_gradients):
        self.calls.append([num_gradients])


def state_of(pipe):
    """Return the pipe's state as lists, without the second copy of partition 0 that the original saves."""
    return {key: value.tolist() for key, value in pipe.state_dict().items() if not key.startswith("partition.")}


def remote():
    graph, x = PipelineModulesGraph(), torch.randn(8, 4)
    trunk = [RemoteModule("Test1/cpu", Seeded, (4, 6)), RemoteModule("Test1/cpu", Halves)]
    graph.add_sequence(trunk, [0], 2)
    branches = [RemoteModule(f"Test{1 + i}/cpu", Seeded, (3, 2)) for i in range(2)]
    for i, branch in enumerate(branches):
        graph.add_layer(branch, [(trunk[1], i)])
    graph.add_sequence([RemoteModule("Test2/cpu", Join), RemoteModule("Test2/cpu", nn.Tanh)], branches)
    pipe, losses = DistributedPipeline(graph, chunks=4, checkpoint="never"), []
    optimizer = DistributedOptimizer(torch.optim.SGD, pipe.parameter_rrefs(), lr=0.1)
    for _ in range(3):
        with dist_autograd.context() as context:
            loss = DistributedLoss(nn.MSELoss)(pipe(x), rpc.RRef(x))
            loss.backward(context)
            optimizer.step(context)
        losses.append(loss.to_here().item())
    partitions = [[graph.nodes.index(node) for node in partition.nodes] for partition in pipe.partitions]
    return partitions, losses, [reference.to_here().tolist() for reference in pipe.parameter_rrefs()]


def stages(batches):
    layers = [nn.Linear(4, 4), LazyModule(lambda: nn.Linear(4, 4)), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4)]
    pipe = AsyncPipe(layers, [1, 3, 1], worker_map=get_worker_map(), chunks=2, deferred_batch_norm=True, **OPTIONS)
    optimizer, losses = Recorder(pipe.parameters()), []
    for x, y in batches:
        output = pipe(x)
        if pipe.final_stage:
            loss = nn.functional.mse_loss(output, y)
            loss.backward()
            losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return len(pipe), losses, state_of(pipe), torch.rand(1).item()


def ampnet(batches, **options):
    model = nn.Sequential(*(layer for _ in range(3) for layer in (Seeded(4, 4), nn.Tanh())))
    pipe = AMPnetPipe(module=model, balance=[2, 2, 2], worker_map=get_worker_map(), chunks=2, **OPTIONS)
    recorder = Recorder(pipe.parameters())
    for _ in range(2):
        pipe.interleave(batches, nn.MSELoss(), recorder, recorder, **options)
    return recorder.calls, state_of(pipe)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    dist_init(RANK, 3, f"{folder}/group", f"{folder}/rpc")
    initialize_model_parallel(1, 3)
    batches = torch.randn(7, 2, 6, 4)
    seen = {"stages": stages(batches), "ampnet": ampnet(batches, min_update_interval=3)}
    seen["prediction"] = ampnet(batches, weight_prediction=True)
    seen["remote"] = remote() if RANK == 0 else None
    (folder / f"{RANK}.json").write_text(json.dumps(seen))
    rpc.shutdown()
    dist.destroy_process_group()
