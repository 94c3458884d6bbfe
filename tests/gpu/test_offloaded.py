"""`offload=` on GPUs: the results, where the tensors are, how often they travel, and the peak."""

import functools
import gc

import language_models
import peft
import pytest
import torch
from gpu_jobs import over_nccl
from grids import adam, gradients_match, llama, padded, small_llama
from mastered import Mastered, masters_of
from offload_cases import CASES, LAYOUTS, half_frozen, lora_and_generation, train, writes_through_a_raw_pointer
from oracle import assert_same, dense, gradients_of, mlp, pipeline, plain, rows
from quantized_models import loaded, save_base

import stagewise as sw
from stagewise.model.state.offloaded import OffloadedWeights
from stagewise.runtime.autograd import offload

on_gpus = functools.partial(pipeline, device="cuda")


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_inline(name, layout):
    CASES[name](functools.partial(on_gpus, **layout))


@pytest.mark.parametrize("case", [small_llama, functools.partial(lora_and_generation, checkpointing=True)])
def test_tensor_parallelism_and_the_models_own_checkpoints(case):
    case(functools.partial(on_gpus, offload="all", tensor_parallel=2 if case is small_llama else 1))


def test_a_write_through_a_raw_pointer_is_refused_unless_it_is_announced():
    writes_through_a_raw_pointer(on_gpus)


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


@pytest.mark.parametrize("way", ["never", "optimizer", "frozen", "all"])
def test_where_the_tensors_are(way):
    def devices(modules, optimizer):
        found = {(p.requires_grad, p.device.type) for p in modules.parameters()}
        return found | {("state", state["exp_avg"].device.type) for state in optimizer.state.values()}

    with on_gpus(half_frozen(), optimizer=adam, offload=way) as pipe:
        pipe.train_step(rows()[0], target=rows()[1])
        frozen, state = ("cpu" if way in (kind, "all") else "cuda" for kind in ("frozen", "optimizer"))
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


@pytest.mark.parametrize("recompute", ["never", "always", "offload"])
def test_the_plan_counts_what_each_part_keeps_of_a_module(monkeypatch, recompute):
    """The model's forward holds its embeddings and rotations throughout, so those cross every cut too."""
    monkeypatch.setattr(offload, "SMALLEST", 0)
    model = language_models.build("llama", hidden_size=256, head_dim=64, num_hidden_layers=8, use_cache=False)
    model, batch = peft.get_peft_model(model, peft.LoraConfig(r=2)), language_models.batch(16, 64)
    gc.collect()
    torch.nn.functional.linear(*[torch.ones(64, 64, device="cuda", requires_grad=True)] * 2).sum().backward()
    workspaces = torch.cuda.memory_allocated()
    options = {"ranks": 1, "microbatches": 8, "offload": "frozen", "recompute": recompute}
    with language_models.on_gpus(model, "gpipe", **options) as pipe:
        pipe.forward_backward(**batch)
        torch.cuda.reset_peak_memory_stats()
        pipe.forward_backward(**batch)
        planned, peak = pipe.plan.predicted.memory[0].total, torch.cuda.max_memory_allocated() - workspaces
    assert 0.6 * planned <= peak <= planned


def test_a_model_larger_than_the_limit_is_read_from_files_and_generates(tmp_path):
    folder = save_base(tmp_path, "llama", hidden_size=256, intermediate_size=1024, num_hidden_layers=16)
    model = loaded(folder).requires_grad_(False).eval()
    with torch.device("meta"):
        hollow = type(model)(model.config).requires_grad_(False).eval()
    limit = sum(parameter.nbytes for parameter in model.parameters()) // 2
    prompt = {"input_ids": torch.randint(3, 60, (2, 4)), "max_new_tokens": 3, "do_sample": False}
    gc.collect()
    torch.nn.functional.linear(*[torch.ones(64, 64, device="cuda")] * 2)
    torch.cuda.reset_peak_memory_stats()
    workspaces = torch.cuda.memory_allocated()
    with language_models.on_gpus(hollow, "1f1b", ranks=1, weights=folder, memory_limit=limit) as pipe:
        assert torch.equal(pipe.generate(**prompt).cpu(), model.generate(**prompt))
        pipe.save_pretrained(tmp_path / "saved")
    assert torch.cuda.max_memory_allocated() - workspaces < limit
    assert_same(loaded(tmp_path / "saved").state_dict(), model.state_dict(), exact=True)


def test_a_paused_step_and_lazy_layers():
    def frozen():
        return torch.nn.Linear(6, 6).requires_grad_(False)

    with on_gpus([sw.Lazy(layer) for layer in [dense, frozen] * 3], loss_fn=None, offload="frozen") as pipe:
        model, (x, y) = plain([layer() for layer in [dense, frozen] * 3]), rows()
        model.load_state_dict(pipe.state_dict())
        paused = pipe.forward(x)
        torch.nn.functional.mse_loss(paused.output.cpu(), y).backward()
        paused.backward()
        assert_same(pipe.gradients(), gradients_of(model, torch.nn.functional.mse_loss(model(x), y)))


def test_sliced_frozen_weights():
    model, batch = llama(), dict(zip(("input_ids", "labels"), padded(4), strict=True))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("norm" in name)
    with on_gpus(model, loss_fn=None, offload="frozen", tensor_parallel=2, microbatches=2) as pipe:
        gradients_match(pipe, model, **batch)
        assert_same(pipe.state_dict(), model.state_dict(), exact=True)


def test_an_optimizer_that_needs_a_gpu_is_not_offloaded_unasked():
    with on_gpus(mlp(), optimizer=functools.partial(torch.optim.AdamW, capturable=True)) as pipe:
        pipe.train_step(rows()[0], target=rows()[1])
        assert pipe.plan.machine.host_update is None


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
