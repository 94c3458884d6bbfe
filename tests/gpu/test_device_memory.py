"""A GPU's memory: it stays flat over the steps, and the plan counts it."""

import language_models
import pytest
import torch
from gpu_jobs import over_nccl
from grids import adam
from language_models import batch, on_gpus
from leak_cases import collector_off
from oracle import mlp, pipeline, rows

from stagewise.runtime.autograd import offload
from stagewise.runtime.steps import update
from stagewise.runtime.surveying import calibration

OPTIONS = [
    {},
    {"precision": "bf16"},
    {"precision": "fp16", "recompute": "always"},
    {"precision": "bf16", "recompute": "offload"},
    {"precision": "bf16", "cuda_graphs": True},
    {"precision": "bf16", "replicas": 2, "shard": "parameters"},
]


def allocated():
    return sum(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_memory_is_flat_over_many_steps_without_the_collector(monkeypatch, options):
    monkeypatch.setattr(offload, "SMALLEST", 0)
    model, arguments, sizes = language_models.build("llama", num_hidden_layers=2), batch(), []
    with collector_off(), on_gpus(model, "1f1b", optimizer=adam, **options) as pipe:
        for _ in range(14):
            pipe.train_step(**arguments)
            sizes.append(allocated())
    assert len(set(sizes[4:])) == 1 and sizes[-1] > 0, sizes


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "1f1b"},
        {"schedule": "zb_v", "precision": "bf16"},
        {"schedule": "gpipe", "recompute": "always"},
        {"schedule": "gpipe", "recompute": "offload"},
        {"schedule": "zb_v", "cuda_graphs": True},
    ],
    ids=str,
)
def test_the_plan_counts_the_peak(tmp_path, options):
    """With graphs, a batch of another shape comes last, and runs eagerly while the graphs keep their memory."""
    source = f"""
        import language_models, simulated_cuda
        from graph_cases import eager_stages
        from grids import adam
        from stagewise.plan import forecast
        scale = 1 if simulated_cuda.is_active() else 8  # a GPU's workspaces and rounding would dwarf the smaller model
        if simulated_cuda.is_active():  # it has no workspaces
            forecast._SLOT_OVERHEAD = 0
        weight = torch.ones(64, 64, device=RANK % torch.cuda.device_count(), requires_grad=True)
        torch.nn.functional.linear(weight, weight, weight[0]).sum().backward()
        workspaces = torch.cuda.memory_allocated(weight.device)  # the plan leaves a margin for these
        model = language_models.build("llama", hidden_size=128 * scale, intermediate_size=384 * scale, use_cache=False)
        batches = [language_models.batch(16, length * scale) for length in (64, 64, 64, 64, 63)]
        with make(model, loss_fn=None, optimizer=adam, microbatches=4, **{options}) as pipe:
            pipe.train_step(**batches[0])
            torch.cuda.reset_peak_memory_stats()
            for arguments in batches[1:-1]:
                pipe.train_step(**arguments)
            torch.cuda.empty_cache()
            unallocated = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            kept_by_graphs = unallocated if pipe.plan.grid.cuda_graphs else 0
            pipe.train_step(**batches[-1])
            planned, peak = pipe.plan.predicted.memory[RANK].total, torch.cuda.max_memory_allocated() + kept_by_graphs
            peak -= workspaces
            print(f"planned {{planned}}, counted {{peak}}", flush=True)
            assert 0.7 * planned <= peak <= 1.1 * planned, (planned, peak)
            assert not eager_stages(pipe)
            finished(pipe)
        """
    over_nccl(tmp_path, 2, source)


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "bf16", "ema": 0.9},
        {},
        pytest.param({"precision": "bf16", "replicas": 2}, marks=pytest.mark.thorough),
        pytest.param({"precision": "bf16", "replicas": 2, "shard": "parameters"}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_the_plan_counts_masters_and_float32_gradients(tmp_path, options):
    """The weights dwarf the activations, and a fused optimizer has no workspace in which an omission could hide."""
    source = f"""
        import language_models, simulated_cuda
        scale = 1 if simulated_cuda.is_active() else 16
        sizes = dict(hidden_size=128 * scale, intermediate_size=384 * scale, vocab_size=1024 * scale)
        model = language_models.build("llama", use_cache=False, **sizes).bfloat16()
        adam = lambda parameters: torch.optim.Adam(parameters, fused=True)
        with make(model, loss_fn=None, optimizer=adam, microbatches=2, schedule="1f1b", **{options}) as pipe:
            pipe.train_step(**language_models.batch(4, 8))
            torch.cuda.reset_peak_memory_stats()
            pipe.train_step(**language_models.batch(4, 8))
            planned = pipe.plan.predicted.memory[RANK % pipe.plan.ranks].total
            peak = torch.cuda.max_memory_allocated()
            print(f"planned {{planned}}, counted {{peak}}", flush=True)
            assert 0.8 * planned <= peak <= planned, (planned, peak)
            finished(pipe)
        """
    over_nccl(tmp_path, 2, source)


def test_the_plans_limit_leaves_out_what_others_have_taken(monkeypatch):
    """Other tests may be using a real GPU at the same time, so the free memory is held still."""
    total = torch.cuda.mem_get_info()[1]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device=None: (2**30, total))
    x, y = rows()
    with pipeline(mlp(), "auto", ranks=1, device="cuda") as pipe:
        pipe.forward_backward(x, target=y)
        weights = 8 * 42 * 8
        assert pipe.plan.machine.limits == (int(0.92 * 2**30) + weights,)


@pytest.mark.parametrize(("host_memory", "copies"), [(2**30, 2), (2**10, 0)])
def test_the_first_update_is_backed_up_only_if_the_host_has_room(monkeypatch, host_memory, copies):
    backups = []
    monkeypatch.setattr(calibration, "host_memory", lambda: host_memory)
    monkeypatch.setattr(update, "Backup", lambda *_: backups.append(None))
    x, y = rows()
    with pipeline(mlp(), device="cuda", optimizer=adam) as pipe:
        pipe.train_step(x, target=y)
    assert len(backups) == copies


def test_offloaded_memory_is_not_left_to_record_stream(monkeypatch):
    """It would be freed only once the GPU had caught up with the host. The simulation checks that it is not needed."""
    monkeypatch.setattr(offload, "SMALLEST", 0)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: pytest.fail("record_stream was called"))
    x, y = rows()
    with pipeline(mlp(), "zb_v", device="cuda", recompute="offload") as pipe:
        assert pipe.verify(x, target=y).gradients == 16
