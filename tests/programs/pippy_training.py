"""Compare PiPPy's adapter with the plain model, in three processes."""

import copy
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from pippy import (
    ArgsChunkSpec,
    KwargsChunkSpec,
    PipelineStage,
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
    ScheduleLoopedBFS,
    SplitPoint,
    pipe_split,
    pipeline,
)
from pippy.ManualPipelineStage import ManualPipelineStage
from pippy.microbatch import TensorChunkSpec
from torch import nn
from torch.testing import assert_close

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
rank, device = int(os.environ["RANK"]), torch.device("cpu")
dist.init_process_group(rank=rank, world_size=3)


class Tagger(nn.Module):
    """The embedding is tied to the head, and its result and the mask skip the stages between."""

    def __init__(self, depth):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(depth))
        self.head.weight = self.embed.weight

    def forward(self, tokens, mask, scale=1.0):
        hidden = first = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head((hidden + first) * mask[..., None] * scale)


def loss_fn(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def batch():
    return torch.randint(11, (12, 4)), torch.rand(12, 4), torch.randint(11, (12, 4))


def traced(kind, laps):
    model = Tagger(3 * laps)
    plain, (tokens, mask, _) = copy.deepcopy(model), batch()
    points = {f"blocks.{i}": SplitPoint.BEGINNING for i in range(1, 3 * laps)}
    pipe = pipeline(model, 6, example_args=(tokens,), example_kwargs={"mask": mask, "scale": 0.5}, split_spec=points)
    stages = [PipelineStage(pipe, index, device) for index in range(rank, pipe.num_stages, 3)]
    schedule = kind(stages if laps > 1 else stages[0], 6, loss_fn=loss_fn)
    optimizers = [torch.optim.SGD(module.parameters(), 0.05, 0.9) for module in (plain, *(s.submod for s in stages))]
    for _ in range(3):
        (tokens, mask, labels), losses = batch(), ["stale"]
        expected = plain(tokens, mask, 0.5)
        expected_losses = list(map(loss_fn, expected.chunk(6), labels.chunk(6)))
        sum(expected_losses).backward()
        if rank == 2:
            assert_close(schedule.step(target=labels, losses=losses), expected)
            assert_close(losses, expected_losses)
        else:
            assert (schedule.step() if rank else schedule.step(tokens, mask=mask, scale=0.5)) is None
        for name, parameter in (entry for stage in stages for entry in stage.submod.named_parameters()):
            assert_close(parameter, plain.get_parameter(name))
            assert_close(parameter.grad, plain.get_parameter(name).grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def by_hand():
    """Run uneven microbatches, fewer than there are stages, and add up their gradients over two steps."""
    plain = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 5), nn.Linear(5, 2))
    module, x, y = copy.deepcopy(plain[rank]), torch.randn(7, 4), torch.randn(7, 2)
    stage = ManualPipelineStage(module, rank, 3, device, 2, torch.empty(4, module.in_features))
    schedule = Schedule1F1B(stage, 2, nn.L1Loss())
    schedule._compute_loss = lambda output, target: F.mse_loss(output, target, reduction="sum")
    for _ in range(2):
        if rank == 0:
            schedule.step(x)
        elif rank == 2:
            schedule.step(target=y)
        else:
            schedule.step()
        F.mse_loss(plain(x), y, reduction="sum").backward()
    assert_close([p.grad for p in module.parameters()], [p.grad for p in plain[rank].parameters()])


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, gate):
        early = self.a(x).cumsum(0)
        pipe_split()
        x = self.b(early)
        pipe_split()
        return x * gate.T, early


def inference():
    model, x, gate = TimeFirst(), torch.randn(5, 8, 4), torch.randn(4, 8)
    with ArgsChunkSpec((1,)), KwargsChunkSpec({"gate": 1}):
        pipe = pipeline(model, 4, (x,), {"gate": gate})
    schedule = ScheduleGPipe(PipelineStage(pipe, rank, device), 4, output_merge_spec=(TensorChunkSpec(1),) * 2)
    output = schedule.step(x, gate=gate) if rank == 0 else schedule.step()
    assert_close(output, model(x, gate) if rank == 2 else None)
    assert all(parameter.grad is None for parameter in model.parameters())
    try:
        if rank == 0:
            schedule.step(x[:3], gate=gate)
        else:
            schedule.step()
    except ValueError as error:
        assert "tracing fixed it as a tensor of shape [5, 2, 4]" in str(error)
    else:
        raise AssertionError("Another shape was taken.")


def wrong_schedules():
    stages = [ManualPipelineStage(nn.Tanh(), index, 6, device, 4, torch.empty(1)) for index in (rank, rank + 3)]
    for local_stages, message in [(stages, "a multiple of 3"), (stages[:1], "at least 2")]:
        try:
            ScheduleInterleaved1F1B(local_stages, 4)
        except ValueError as error:
            assert message in str(error)
        else:
            raise AssertionError(message)


for kind, laps in [(ScheduleGPipe, 1), (Schedule1F1B, 1), (ScheduleInterleaved1F1B, 2), (ScheduleLoopedBFS, 2)]:
    traced(kind, laps)
by_hand()
inference()
wrong_schedules()
print(f"rank {rank} matches")
