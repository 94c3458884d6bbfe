"""The hard cases on GPUs."""

import functools

import pytest
import torch
from cases import CASES
from graph_cases import Noisy, steps
from oracle import assert_same, check, mlp, pipeline, plain, rows, sgd
from processes import python, write
from rules import OPTIMIZERS, Plain
from torch import nn

from stagewise.runtime.autograd import offload
from stagewise.runtime.probing.forwards import Forwards


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("schedule", ["auto", "zb_v"])
def test_inline(name, schedule):
    CASES[name](functools.partial(pipeline, schedule=schedule, device="cuda"))


@pytest.mark.parametrize("device", ["cuda", ["cuda", "cpu"]])
def test_local_workers(device):
    CASES["uneven_and_few_rows"](functools.partial(pipeline, launch="local", device=device))


def test_a_pipeline_may_be_the_first_to_use_cuda(tmp_path):
    python(write(tmp_path, "from oracle import mlp, pipeline; pipeline(mlp(), device='cuda').close()"))


def test_planning_sees_the_device_of_a_weight_that_it_has_yet_to_borrow():
    layers = mlp()
    check([lambda x: x + torch.ones(6, device=layers[-1][0].weight.device), *layers], *rows(), device="cuda")


@pytest.mark.parametrize("launch", ["inline", "local"])
def test_class_weights_follow_the_model(launch):
    loss_fn = nn.CrossEntropyLoss(torch.rand(6))
    check(mlp(), rows()[0], torch.randint(6, (8,)), loss_fn=loss_fn, launch=launch, device="cuda")


def test_a_plain_tensor_on_the_gpu_reaches_a_local_worker_there():
    (x, y), shift = rows(), torch.ones(6, device="cuda")
    with pipeline([*mlp(), lambda x: x + shift], launch="local", device="cuda") as pipe:
        pipe.verify(x, target=y)


def test_slices_take_an_optimizer_that_runs_only_on_a_gpu():
    options = {"tensor_parallel": 2, "tensor_plan": {"0.0": "colwise_gather_output"}, "device": "cuda"}
    pipeline(mlp(), optimizer=functools.partial(torch.optim.AdamW, capturable=True), **options).close()


def test_the_callers_generator_is_left_alone():
    before, (x, y) = torch.cuda.get_rng_state(), rows()
    with pipeline([*mlp(), torch.nn.Dropout()], device="cuda") as pipe:
        pipe.forward_backward(x, target=y)
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("schedule", ["1f1b", "zb_v"])
def test_offloading(monkeypatch, schedule):
    monkeypatch.setattr(offload, "SMALLEST", 0)
    check(mlp(width=256), *rows(4096, 256), schedule, device="cuda", recompute="offload")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("options", [{}, {"cuda_graphs": True}, {"replicas": 2, "shard": "parameters"}])
def test_mixed_precision(precision, options):
    torch.set_default_dtype(torch.float32)
    with pipeline(mlp(), "zb_v", device="cuda", precision=precision, optimizer=sgd, **options) as pipe:
        for x, y in steps():
            pipe.train_step(x, target=y)
        assert pipe.verify(x, target=y).gradients == 16


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_asynchronous_schedules(name):
    layers, options = mlp(3), {"optimizer": OPTIMIZERS[name], "microbatches": 1, "update_every": 2}
    with pipeline(layers, name, 3, device="cuda", **options) as pipe:
        rule = Plain(name, layers, 2)
        for x, y in [rows() for _ in range(8)]:
            assert pipe.train_step(x, target=y).loss == pytest.approx(rule.feed(x, y))
        rule.drain()
        assert_same(pipe.state_dict(), plain(layers).state_dict())


def test_a_checkpoint_around_a_block_draws_alike_on_any_split():
    """It saves the generator of the GPU that its arguments are on, which is another on each rank."""
    model, (x, y), gradients = Noisy(0.3), rows(), []
    for ranks in (1, 4):
        with pipeline(model, ranks=ranks, device="cuda", microbatches=2, seed=1) as pipe:
            pipe.forward_backward(x, target=y)
            gradients.append(pipe.gradients())
    assert_same(*gradients)


class Locating(nn.Linear):
    def forward(self, x):
        return super().forward(x), x.device


class Located(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Locating(6, 6) for _ in range(4))

    def forward(self, x):
        x, device = self.blocks[0](x)
        for block in self.blocks[1:]:
            x = block(x)[0]
        return x + torch.ones(6, device=device)


@pytest.mark.parametrize("device", ["cuda", ["cuda", "cpu"], ["cpu", "cuda"]], ids=str)
def test_a_device_that_an_earlier_stage_has_told_is_this_stages(device):
    check(Located(), *rows(), device=device)


def test_inline_ranks_work_on_the_callers_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        check(mlp(), *rows(), device="cuda")
    torch.cuda.synchronize()


def test_the_probe_trips_no_assert_on_the_device(monkeypatch):
    """Labels that point to other rows are out of range for the few rows that the probe tries."""
    errors = []

    def run_on(*arguments, run=Forwards.run_on):
        forward = run(*arguments)
        errors.extend(filter(None, [forward.error]))
        return forward

    def in_batch_negatives(output, labels):
        return torch.nn.functional.cross_entropy(output[:, :3] @ output[:, 3:].T, labels)

    monkeypatch.setattr(Forwards, "run_on", run_on)
    check(mlp(), rows()[0], torch.arange(8), loss_fn=in_batch_negatives, device="cuda", microbatches=4)
    assert errors and all("nll_loss_forward is given" in error for error in errors)


def test_dropout_between_sliced_layers_is_verified():
    layers = [nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.3), nn.Linear(8, 6)) for _ in range(2)]
    plan, (x, y) = {"*.0": "colwise", "*.1": "sliced_dropout", "*.2": "rowwise"}, rows()
    with pipeline(layers, device="cuda", tensor_parallel=2, tensor_plan=plan) as pipe:
        assert pipe.verify(x, target=y).gradients == 8


@pytest.mark.parametrize("dropout", [nn.Dropout(), nn.Dropout(inplace=True), nn.Dropout1d()], ids=str)
def test_dropout_is_held_still_alike_on_a_gpu_and_a_cpu(dropout):
    layers, (x, y) = [*mlp(3), nn.Linear(6, 6), nn.Unflatten(1, (2, 3)), dropout, nn.Flatten()], rows()
    with pipeline(layers, device=["cuda", "cpu"]) as pipe:
        assert pipe.verify(x, target=y).loss == pytest.approx(torch.nn.MSELoss()(plain(layers).eval()(x), y).item())
