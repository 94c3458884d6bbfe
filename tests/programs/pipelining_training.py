"""Compare the adapter for PyTorch's pipelining with the plain model, on two pipelines of two processes each."""

import copy
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from stagewise.compat.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, SplitPoint, build_stage, pipeline
from stagewise.compat.pipelining.originals import SCHEDULE_FIXED, SCHEDULE_UNUSED, STAGE_FIXED, STAGE_UNUSED
from stagewise.compat.pipelining.schedules import get_schedule_class

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
group, (rank, replica) = mesh.get_group("pp"), mesh.get_coordinate()
PLACES = {
    "GPipe": [rank],
    "1F1B": [rank],
    "Interleaved1F1B": [rank, rank + 2, rank + 4],
    "LoopedBFS": [rank],
    "InterleavedZeroBubble": [rank, rank + 2],
    "ZBVZeroBubble": [rank, 3 - rank],
    "DualPipeV": [rank, 3 - rank],
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)

    def forward(self, x, shift=0.0):
        return self.linear(x).tanh() + shift


def batch():
    """Return an input and a target, which differ between the replicas."""
    return torch.randn(2, 2, 8, 6)[replica]


def stage_of(module, index=rank, count=2):
    return PipelineStage(module, index, count, "cpu", group=group)


def step(call, local_stages, count, x, y, **kwargs):
    args = [x] if 0 in local_stages else []
    return call(*args, target=y if count - 1 in local_stages else None, **kwargs)


def assert_same_gradients(module, plain):
    for name, parameter in module.named_parameters():
        assert_close(parameter.grad, plain.get_parameter(name).grad)


def by_hand(name, local_stages):
    """Each process passes a different value for a keyword, and gradients add up over two steps."""
    count, kind = 2 * len(local_stages), get_schedule_class(name)
    plain, shifts = [Block() for _ in range(count)], torch.randn(2, 8, 6)
    stages = [stage_of(copy.deepcopy(plain[index]), index, count) for index in local_stages]
    schedule = kind(stages[0] if name in ("GPipe", "1F1B") else stages, 4, loss_fn=F.mse_loss)
    for call in (schedule.step, schedule.eval, schedule.step):
        (x, y), losses = batch(), []
        expected = x
        for index, block in enumerate(plain):
            expected = block(expected, shifts[rank if index in local_stages else 1 - rank])
        if call == schedule.step:
            F.mse_loss(expected, y).backward()
        output = step(call, local_stages, count, x, y, losses=losses, shift=shifts[rank])
        assert_close(output, expected if count - 1 in local_stages else None)
        assert_close(losses, list(map(F.mse_loss, expected.chunk(4), y.chunk(4))) if count - 1 in local_stages else [])
        for stage in stages:
            assert_same_gradients(stage.submod, plain[stage.stage_index])


def tied(name, local_stages):
    """Tie a weight in three stages, two of which may share a process. Only the first copy is stepped; all follow it."""
    model = nn.Sequential(*(Block() for _ in range(4)))
    model[1].linear.weight = model[3].linear.weight = model[0].linear.weight
    plain = copy.deepcopy(model)
    pipe = pipeline(model, (batch()[0][:2],), split_spec=dict.fromkeys("012", SplitPoint.END))
    stages = [pipe.build_stage(index, "cpu", group) for index in local_stages]
    schedule = get_schedule_class(name)(stages, 4, loss_fn=F.mse_loss, scale_grads=False)
    optimizers = [torch.optim.SGD(module.parameters(), 0.1) for module in (model, plain)]
    for _ in range(3):
        x, y = batch()
        (4 * F.mse_loss(plain(x), y)).backward()
        step(schedule.step, local_stages, 4, x, y)
        for stage in stages:
            assert_same_gradients(stage.submod, plain)
        for optimizer in optimizers:
            optimizer.step()
        pipe.zero_grad()
        plain.zero_grad()


def with_ddp():
    model = nn.Sequential(Block(), Block())
    plain, (x, y) = copy.deepcopy(model), torch.randn(2, 2, 8, 6)
    pipe = pipeline(model, (x[0, :2],), split_spec={"1": SplitPoint.BEGINNING})
    wrapped = DistributedDataParallel(pipe.get_stage_module(rank), process_group=mesh.get_group("dp"))
    schedule = Schedule1F1B(build_stage(wrapped, rank, pipe.info(), "cpu", group), 4, F.mse_loss)
    for _ in range(2):
        step(schedule.step, [rank], 2, x[replica], y[replica])
        F.mse_loss(plain(x), y).backward()
        assert_same_gradients(wrapped.module, plain)
    with pytest.raises(ValueError, match=r'has FSDP .*shard="parameters"'):
        ScheduleGPipe(stage_of(fully_shard(Block(), mesh=mesh["dp"])), 4).step(x)


def left_as_it_is():
    """A step leaves the modes and the generator alone, and runs an unpicklable module once for each microbatch."""
    module, x, calls = nn.Sequential(nn.BatchNorm1d(6).eval(), nn.Dropout()), torch.randn(64, 6), []
    module.lock = threading.Lock()
    module.register_forward_hook(lambda *_: calls.append(1))
    stage, state = stage_of(module), torch.get_rng_state()
    outputs = [ScheduleGPipe(stage, 2, loss).step(x, target=x) for loss in (F.mse_loss, F.mse_loss, None, None)]
    assert [layer.training for layer in module] == [False, True] and not module[0].num_batches_tracked
    assert torch.equal(state, torch.get_rng_state()) and len(calls) == 8
    assert rank == 0 or len({output.sum().item() for output in outputs}) == 4


def under_autocast():
    plain, x = nn.Sequential(Block(), Block()).float(), torch.randn(8, 6).float()
    module = copy.deepcopy(plain[rank])
    schedule = ScheduleGPipe(stage_of(module), 1, lambda output, _, power: output.float().pow(power).sum())
    with torch.autocast("cpu"):
        schedule.step(x, loss_kwargs={"power": 2}, return_outputs=False)
        plain(x).float().pow(2).sum().backward()
    assert_same_gradients(module, plain[rank])


class OwnSchedule(Schedule1F1B):
    """It overrides what the original lets a subclass override, and has private names of its own."""

    _name = _run = _runner = _schedule = "the subclass's"
    steps = 0

    def step(self, *args, **kwargs):
        self.steps += 1
        return super().step(*args, **kwargs)

    def _split_inputs(self, args, kwargs=None):
        return super()._split_inputs(tuple(2 * arg for arg in args), kwargs)

    def _compute_loss(self, output, target, loss_kwargs=None):
        return 3 * super()._compute_loss(output, target, loss_kwargs)

    def _merge_outputs(self, output_chunks):
        return super()._merge_outputs(output_chunks[::-1])


def overrides_take_effect():
    plain, (x, y) = nn.Sequential(Block(), Block()), batch()
    stage = stage_of(copy.deepcopy(plain[rank]))
    stage.run = stage.ties = stage.runners = "the program's"
    schedule = OwnSchedule(stage, 2, F.l1_loss)
    schedule._loss_fn = F.mse_loss
    for replaced in ([], [0], [1], [0, 1]):  # A process may replace its module while the other keeps its own.
        for index in replaced:
            plain[index] = Block()
        if rank in replaced:
            stage.submod = copy.deepcopy(plain[rank])
        output, expected = step(schedule.step, [rank], 2, x, y), plain(2 * x)
        (3 * F.mse_loss(expected, y)).backward()
        assert_close(output, expected.roll(4, 0) if rank else None)
        assert_same_gradients(stage.submod, plain[rank])
    step(schedule.eval, [rank], 2, x, y)
    schedule._has_backward = False
    step(schedule.step, [rank], 2, x, y)
    assert schedule.steps == 6
    assert_same_gradients(stage.submod, plain[rank])


def a_subclass_may_repeat_its_arguments():
    class Looped(get_schedule_class("LoopedBFS")):
        def __init__(self, stages):
            super().__init__(stages, 2)
            self._stages, self._n_microbatches, self.rank = stages, 2, rank

    device, (x, y) = torch.device("cpu"), batch()
    stages = [PipelineStage(nn.Tanh(), index, 4, device, group=group) for index in (rank + 2, rank)]
    stages[0].device = device
    assert_close(step(Looped(stages).step, [rank], 2, x, y), x.tanh().tanh().tanh().tanh() if rank else None)


def other_overrides_are_refused():
    pipe = pipeline(nn.Sequential(Block(), Block()), (batch()[0],), split_spec={"0": SplitPoint.END})
    for owner, tables in (("Schedule", (SCHEDULE_UNUSED, SCHEDULE_FIXED)), ("Stage", (STAGE_UNUSED, STAGE_FIXED))):
        for name in (name for table in tables for names in table for name in names.split()):
            schedule = ScheduleGPipe(stage := pipe.build_stage(rank, "cpu", group), 1)
            vars(schedule if owner == "Schedule" else stage)[name] = "the program's"
            with pytest.raises(ValueError, match=rf"replaced {owner}\.{name},"):
                schedule.step()
    with pytest.raises(ValueError, match=r"Schedule\._step_microbatches,.*stagewise\.Schedule"):
        type("Own", (ScheduleGPipe,), {"_step_microbatches": print})(stage_of(Block()), 1)
    with pytest.raises(ValueError, match=r"Stage\.forward_one_chunk,.*stagewise\.Pipeline"):
        type("Own", (PipelineStage,), {"forward_one_chunk": print})(Block(), rank, 2, "cpu", group=group)
    pipe.split_gm = copy.deepcopy(pipe.split_gm)
    with pytest.raises(ValueError, match=r"Pipe\.split_gm,.*stagewise\.Pipeline"):
        pipe.build_stage(rank, "cpu", group)


def mistakes():
    schedule, x = ScheduleGPipe(stage_of(Block()), 4, F.mse_loss), torch.randn(8, 6)
    with pytest.raises(ValueError, match="cannot be cut into 4 microbatches"):
        step(schedule.step, [rank], 2, x[:3], x)
    with pytest.raises(Exception, match=r"failed in .*mat1 and mat2"):
        step(schedule.step, [rank], 2, x[:, :5], x)
    assert (step(schedule.step, [rank], 2, x, x) is None) == (rank == 0)
    with pytest.raises(RuntimeError, match="Call eval"), torch.no_grad():
        schedule.step()
    with pytest.raises(ValueError, match="1 microbatches for 2 stages"):
        Schedule1F1B(stage_of(Block()), 1)
    with pytest.raises(ValueError, match="runs 4 stages"):
        get_schedule_class("ZBVZeroBubble")([stage_of(Block(), index, 4) for index in (rank, rank + 2)], 4)
    with pytest.raises(ValueError, match=r"stagewise\.Schedule"):
        get_schedule_class("PipelineScheduleSingle")(stage_of(Block()), 4)
    embedding, head = nn.Embedding(9, 6), nn.Linear(6, 9)
    head.weight = embedding.weight
    with pytest.warns(UserWarning, match="weight of stage 0 and weight of stage 1 have the same values"):
        ScheduleGPipe(stage_of([embedding, head][rank]), 2).step(torch.arange(4))


warnings.filterwarnings("error", ".*same values")
for name, local_stages in PLACES.items():
    by_hand(name, local_stages)
for name in ("InterleavedZeroBubble", "ZBVZeroBubble"):
    tied(name, PLACES[name])
with_ddp()
left_as_it_is()
under_autocast()
overrides_take_effect()
a_subclass_may_repeat_its_arguments()
other_overrides_are_refused()
mistakes()
dist.barrier()
dist.destroy_process_group()
print(f"rank {rank} matches")
