"""The hard cases on GPUs. With one GPU, NCCL is told that each rank is on a host of its own."""

import functools

import pytest
import torch
from cases import CASES
from graph_cases import GRAPH_CASES, eager_stages, follow, steps
from oracle import SCHEDULES, assert_same, check, mlp, pipeline, plain, rows, sgd
from processes import TESTS, python, torchrun, write
from rules import OPTIMIZERS, Plain
from torch import nn

from stagewise.runtime.autograd import offload
from stagewise.runtime.engine.executor import Executor

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
graphed = functools.partial(pipeline, device="cuda", cuda_graphs=True, microbatches=4)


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


@pytest.mark.parametrize("name", GRAPH_CASES)
@pytest.mark.parametrize("schedule", ["1f1b", "zb_v"])
def test_graphs(name, schedule):
    GRAPH_CASES[name](functools.partial(graphed, schedule=schedule))


def test_graphs_of_compiled_units():
    with graphed(layers := mlp(), "zb_v", compile=True) as pipe:
        follow(pipe, layers, steps())
        assert not eager_stages(pipe)


class Synchronizing(nn.Module):
    """It spoils a capture in a way that only CUDA notices."""

    def forward(self, x):
        torch.cuda.current_stream().query()
        return x


def test_all_goes_on_after_a_capture_that_cuda_refuses():
    with graphed([nn.Dropout(), *mlp(6), Synchronizing()]) as pipe:
        for x, y in steps():
            pipe.verify(x, target=y)
        assert eager_stages(pipe)[0].startswith("stage 1 runs eagerly: capturing failed")


@pytest.mark.parametrize("options", [{}, {"recompute": "always"}, {"recompute": "offload"}, {"cuda_graphs": True}])
@pytest.mark.parametrize("home", ["cuda", "cpu"])
def test_no_action_waits_for_the_device(monkeypatch, options, home):
    def strictly(executor, program, run=Executor.run):
        torch.cuda.set_sync_debug_mode("error")
        try:
            run(executor, program)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(offload, "SMALLEST", 0)
    monkeypatch.setattr(Executor, "run", strictly)
    with pipeline(mlp(), "zb_v", ranks=1, device="cuda", **options) as pipe:
        for x, y in steps():
            assert pipe.forward_backward(x.to(home), target=y.to(home)).loss > 0


def over_nccl(folder, ranks, source, *arguments):
    start = f"""
        import os, runpy, torch
        if torch.cuda.device_count() < {ranks}:
            os.environ.update(NCCL_HOSTID=f"host{{os.environ['RANK']}}", NCCL_IB_DISABLE="1")
        """
    output = torchrun(write(folder, start + source), ranks, *arguments, timeout=380, NCCL_SOCKET_IFNAME="lo")
    assert output.count("finished on nccl") == ranks


@pytest.mark.timeout(400)
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_hard_cases_over_nccl(tmp_path, ranks):
    over_nccl(tmp_path, ranks, f"runpy.run_path({str(TESTS / 'helpers/all_cases.py')!r})", "cuda", "zb_v")


@pytest.mark.timeout(400)
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("options", [{}, {"recompute": "offload"}, {"cuda_graphs": True}])
def test_every_schedule_over_nccl(tmp_path, ranks, options):
    source = f"""
        from graph_cases import eager_stages, follow, steps
        from oracle import mlp, pipeline
        from stagewise.runtime.autograd import offload
        offload.SMALLEST = 0
        torch.set_default_dtype(torch.float64)
        for schedule in {SCHEDULES}:
            torch.manual_seed(0)
            layers, batches = mlp(), steps()
            with pipeline(layers, schedule, {ranks}, launch="torchrun", device="cuda", **{options}) as pipe:
                follow(pipe, layers, batches)
                assert not eager_stages(pipe)
                transport = pipe.transport
        print("finished on " + transport, flush=True)
        """
    over_nccl(tmp_path, ranks, source)


@pytest.mark.timeout(400)
@pytest.mark.parametrize("processes", [4, 8])
def test_replicas_and_slices_over_nccl(tmp_path, processes):
    source = f"""
        import functools, grids
        from oracle import mlp, pipeline
        torch.manual_seed(0)
        torch.set_default_dtype(torch.float64)
        make = functools.partial(pipeline, schedule="zb_v", launch="torchrun", device="cuda")
        for shard in grids.SHARDS:
            grids.tied_and_clipped(functools.partial(make, replicas={processes // 2}, shard=shard))
        grids.small_llama(functools.partial(make, replicas={processes // 4}, shard="parameters", tensor_parallel=2))
        with make(mlp(), replicas={processes // 2}) as pipe:
            print("finished on " + pipe.transport, flush=True)
        """
    over_nccl(tmp_path, processes, source)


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
