"""`offload=` on GPUs: the results, where the tensors are, how often they travel, and the peak."""

import functools

import pytest
import torch
from gpu_jobs import over_nccl
from grids import adam, small_llama
from mastered import Mastered, masters_of
from offload_cases import CASES, LAYOUTS, half_frozen, lora_and_generation, train
from oracle import assert_same, mlp, pipeline, plain, rows

from stagewise.model.state.offloaded import OffloadedWeights

on_gpus = functools.partial(pipeline, device="cuda")


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_inline(name, layout):
    CASES[name](functools.partial(on_gpus, **layout))


@pytest.mark.parametrize("case", [small_llama, functools.partial(lora_and_generation, checkpointing=True)])
def test_tensor_parallelism_and_the_models_own_checkpoints(case):
    case(functools.partial(on_gpus, offload="all", tensor_parallel=2 if case is small_llama else 1))


def test_over_nccl(tmp_path):
    source = """
        from offload_cases import CASES
        for name in ("tied_weights", "loading_and_on_ranks"):
            CASES[name](functools.partial(make, offload="all"))
            CASES[name](functools.partial(make, offload="all", replicas=2, shard="optimizer"))
        with make(mlp()) as pipe:
            finished(pipe)
        """
    over_nccl(tmp_path, 2, source)


@pytest.mark.parametrize("offload", ["never", "optimizer", "frozen", "all"])
def test_where_the_tensors_are(offload):
    def devices(modules, optimizer):
        found = {(p.requires_grad, p.device.type) for p in modules.parameters()}
        return found | {("state", state["exp_avg"].device.type) for state in optimizer.state.values()}

    with on_gpus(half_frozen(), optimizer=adam, offload=offload) as pipe:
        pipe.train_step(rows()[0], target=rows()[1])
        frozen, state = ("cpu" if offload in (kind, "all") else "cuda" for kind in ("frozen", "optimizer"))
        assert pipe.on_ranks(devices) == [{(True, "cuda"), (False, frozen), ("state", state)}] * 2


@pytest.mark.parametrize("fused", [False, True])
def test_masters_step_on_the_host(fused):
    torch.set_default_dtype(torch.float32)
    loop = Mastered(mlp(4), functools.partial(torch.optim.AdamW, lr=1e-3, fused=fused))
    with loop.pipeline(device="cuda", offload="optimizer") as pipe:
        for _ in range(3):
            x, y = (tensor.bfloat16() for tensor in rows())
            pipe.forward_backward(x, target=y)
            for name, gradient in pipe.gradients().items():  # a GPU's 16-bit kernels round otherwise than a CPU's
                loop.masters.get_parameter(name).grad = gradient
            pipe.optimizer_step()
            loop.step()
        loop.assert_same_weights(pipe)
        loop.assert_same_masters(masters_of(pipe))


def test_a_schedule_free_optimizer_is_switched_on_the_host():
    schedulefree = pytest.importorskip("schedulefree")
    factory = functools.partial(schedulefree.AdamWScheduleFree, lr=0.01, eps=1e-3)
    model, (x, y) = plain(layers := half_frozen()), rows()
    optimizer = factory(model.parameters())
    with on_gpus(layers, optimizer=factory, offload="all") as pipe:
        for _ in range(3):
            optimizer.train()
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.eval()
            pipe.train_step(x, target=y)
            assert_same(pipe.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("options", "most"),
    [({"schedule": "1f1b"}, 16), ({"schedule": "breadth_first", "split": [2] * 8}, 2)],
    ids=str,
)
def test_weights_come_once_for_the_microbatches_that_follow_each_other(monkeypatch, options, most):
    fetch, fetched = OffloadedWeights.fetch, []
    monkeypatch.setattr(OffloadedWeights, "fetch", lambda self, name: fetched.append(name) or fetch(self, name))
    model = plain(layers := half_frozen(16))
    with on_gpus(layers, optimizer=adam, clip_norm=0.05, offload="frozen", microbatches=8, **options) as pipe:
        train(pipe, model, adam(model.parameters()), steps=1)
        fetched.clear()
        pipe.forward_backward(rows()[0], target=rows()[1])
    assert len(set(fetched)) == 12 and max(map(fetched.count, fetched)) == most


@pytest.mark.parametrize(("lora", "share", "chosen"), [(True, 0.5, "frozen"), (False, 0.6, "optimizer")])
def test_the_planner_offloads_to_fit_and_the_peak_stays_within_the_limit(tmp_path, lora, share, chosen):
    """The limit also holds while the weights, and then a checkpoint, are loaded."""
    source = f"""
        import gc, language_models, peft, simulated_cuda
        from grids import assert_near
        scale = 1 if simulated_cuda.is_active() else 8  # a GPU's workspaces would dwarf the smaller model
        sizes = dict(hidden_size=192 * scale, intermediate_size=768 * scale, num_hidden_layers=20)
        model = language_models.build("llama", use_cache=False, **sizes)
        if {lora}:
            model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))
        batch, folder = language_models.batch(4, 8), sys.argv[1]
        options = dict(loss_fn=None, microbatches=2, optimizer=lambda p: torch.optim.Adam(p, eps=1e-3, fused=True))
        with make(model, **options) as pipe:
            pipe.train_step(**batch)
            pipe.save(folder)
            loss, weights = pipe.train_step(**batch).loss, pipe.state_dict()
            assert pipe.plan.offload == "never"
            limit = int({share} * max(memory.total for memory in pipe.plan.predicted.memory))
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        workspaces = torch.cuda.memory_allocated()
        with make(model, memory_limit=limit, **options) as pipe:
            pipe.load(folder)
            assert abs(pipe.train_step(**batch).loss - loss) < 1e-5 * loss
            assert_near(pipe.state_dict(), weights)
            overall = torch.cuda.max_memory_allocated() - workspaces
            torch.cuda.reset_peak_memory_stats()
            pipe.train_step(**batch)
            planned, peak = pipe.plan.predicted.memory[RANK].total, torch.cuda.max_memory_allocated() - workspaces
            print(pipe.plan, f"planned {{planned}}, counted {{peak}} and {{overall}}, limit {{limit}}", flush=True)
            assert pipe.plan.offload == "{chosen}"
            assert 0.7 * planned <= peak <= planned and overall <= limit
            finished(pipe)
        """
    over_nccl(tmp_path, 2, source, str(tmp_path / "checkpoint"))
