"""Train FairScale's `AMPnetPipe` in three processes, and compare it with the same epochs computed without a pipe."""

import copy
import os
import sys

import pytest
import torch
import torch.distributed as dist
from fairscale.experimental.nn.ampnet_pipe.pipe import AMPnetPipe
from fairscale.nn.model_parallel import initialize_model_parallel
from fairscale.optim import MySGD, SpectrainSGDMomentum, XpipeAdam
from torch import nn
from torch.testing import assert_close

RANK, STAGES = int(os.environ["RANK"]), 3


class Delegate:
    def __init__(self):
        self.log = []

    def transform_input(self, batch):
        assert RANK == 0
        return batch["x"]

    def transform_target(self, batch):
        assert RANK == STAGES - 1
        return batch["y"]

    def transform_output_before_loss(self, output):
        return output.flatten()

    def log_loss(self, batch, loss, count):
        self.log.append((count, loss.item(), batch["y"]))

    def check_and_save_weights(self, num_gradients):
        self.log.append((num_gradients,))


def by_hand(layers, optimizers, batches, interval, chunks):
    """Train stages `tanh(x @ weight.T)` for an epoch without autograd. Return what each stage's delegate should log."""
    inputs, outputs, gradients, logs = {}, {}, {}, [[] for _ in layers]

    def predict(stage, item, forward):
        if chunks:
            optimizers[stage].update_weight_using_future_predictions(stage, STAGES, item, chunks, forward=forward)

    def forward(stage, item):
        predict(stage, item, True)
        inputs[stage, item] = outputs[stage - 1, item] if stage else batches[item]["x"]
        outputs[stage, item] = (inputs[stage, item] @ layers[stage].weight.data.T).tanh()

    def backward(stage, item):
        predict(stage, item, False)
        weight, output, target = layers[stage].weight, outputs[stage, item], batches[item]["y"]
        error = output - target.view_as(output)
        inner = gradients.get((stage + 1, item), 2 * error / error.numel()) * (1 - output**2)
        gradients[stage, item] = inner @ weight.data
        weight.grad = inner.T @ inputs[stage, item] + (0 if weight.grad is None else weight.grad)
        if (item + 1) % interval == 0:
            optimizers[stage].step()
            weight.grad = None
            logs[stage].append((item + 1,))
        if stage == STAGES - 1:
            logs[stage].append((item + 1, error.square().mean().item(), target))

    for tick in range(len(batches) + STAGES - 1):
        if tick < len(batches):
            for stage in range(STAGES):
                forward(stage, tick)
        for stage in reversed(range(STAGES)):
            item = tick - (STAGES - 1 - stage)
            if 0 <= item < len(batches):
                backward(stage, item)
    if chunks:
        for optimizer in optimizers:
            optimizer.restore_weights()
    return logs


def trains_alike(kind, interval=1, chunks=None):
    linears = [nn.Linear(3, 3, bias=False) for _ in range(STAGES)]
    plain = copy.deepcopy(linears)
    model = nn.Sequential(*(layer for linear in linears for layer in (linear, nn.Tanh())))
    pipe = AMPnetPipe(module=model, balance=[2] * STAGES, chunks=chunks or 4)
    ours, theirs = kind(pipe.parameters(), lr=0.3), [kind(linear.parameters(), lr=0.3) for linear in plain]
    for items in (8, 1):  # The second epoch is shorter than the pipeline, and inherits the first one's last gradients.
        batches = [{"x": torch.randn(2 + i, 3), "y": torch.randn(6 + 3 * i)} for i in range(items)]
        delegate, before = Delegate(), torch.get_rng_state()
        assert pipe.interleave(batches, nn.MSELoss(), ours, delegate, interval, weight_prediction=bool(chunks)) is None
        assert_close(delegate.log, by_hand(plain, theirs, batches, chunks or interval, chunks)[RANK])
        assert_close([pipe[0].weight, pipe[0].weight.grad], [plain[RANK].weight, plain[RANK].weight.grad])
        assert torch.equal(torch.get_rng_state(), before)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/meeting", rank=RANK, world_size=STAGES)
    initialize_model_parallel(1, STAGES)
    trains_alike(MySGD)
    trains_alike(torch.optim.Adam, interval=3)
    trains_alike(SpectrainSGDMomentum, chunks=1)
    trains_alike(XpipeAdam, chunks=3)
    layer = nn.Linear(1, 1)
    reusing = AMPnetPipe(module=[layer, nn.ReLU(), layer, nn.ReLU()], balance=[1, 1, 1])
    with pytest.raises(ValueError, match="reused layers"):
        reusing.interleave([], nn.MSELoss(), None, Delegate())
    dist.barrier()
    print("all alike")
    dist.destroy_process_group()
