"""One test for each private name of torch in use, so that a release which changes a name fails that name's test."""

import datetime
import pickle
import weakref

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from stagewise import private


class Recorder(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls += 1
        return function(*args, **(kwargs or {}))


def test_has_step_hooks():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        assert not private.has_step_hooks(optimizer)
        with register(lambda *_: None):
            assert private.has_step_hooks(optimizer)


def test_version():
    tensor = torch.zeros(3)
    tensor[1:].add_(1)
    assert private.version(tensor) == 1


def test_accumulating():
    x, seen = torch.ones((), requires_grad=True), []
    (y := 2 * x).register_hook(lambda _: seen.append(private.accumulating()))
    torch.autograd.grad(y, x, retain_graph=True)
    y.backward()
    assert seen == [False, True]


def test_gradient_hooks():
    x = torch.ones((), requires_grad=True)
    assert private.gradient_hooks(x) == ([], [])
    x.register_hook(print), x.register_post_accumulate_grad_hook(repr)
    assert private.gradient_hooks(x) == ([print], [repr])


def test_tables():
    norm = nn.BatchNorm1d(2)
    assert list(private.parameter_table(norm)) == ["weight", "bias"]
    assert private.buffer_table(norm)["running_mean"] is norm.running_mean
    assert private.child_table(nn.Sequential(norm, norm)) == {"0": norm, "1": norm}


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_has_hooks(kind):
    module = nn.Tanh()
    assert not private.has_hooks(module)
    getattr(module, f"register_{kind}_hook")(print)
    assert private.has_hooks(module)


@pytest.mark.parametrize("context", [private.plain_tensors, private.no_modes])
def test_modes_rest(context):
    with Recorder() as recorder:
        with context():
            torch.ones(())
        torch.ones(())
    assert recorder.calls == 1


def test_no_saved_tensor_hooks():
    x, saved = torch.ones((), requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, print):
        with private.no_saved_tensor_hooks():
            x.sin()
        x.sin()
    assert len(saved) == 1


def test_a_tensor_without_storage_is_asked_for_its_gradient_hooks():
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            asked.append(function)

        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            raise NotImplementedError

    asked, tensor = [], private.without_storage(Hollow, (2**20, 2**20), torch.float16, torch.device("cpu"))
    assert not private.has_gradient_hooks(tensor) and asked == private.GRADIENT_HOOK_GETTERS
    with private.plain_tensors():
        assert (tensor.shape, tensor.dtype) == ((2**20, 2**20), torch.float16)


def test_all_gather_and_reduce_scatter():
    options = private.gloo_options("127.0.0.1", datetime.timedelta(seconds=30))
    group = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options)
    for start in (private.all_gather, private.reduce_scatter):
        start(group, output := torch.zeros(3), torch.arange(3.0)).wait()
        assert output.tolist() == [0, 1, 2]


def test_transforming():
    seen = [private.transforming()]
    torch.vmap(lambda x: (seen.append(private.transforming()), x)[1])(torch.ones(2))
    assert seen == [False, True]


def test_default_store(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert private.clone_store(private.default_store()).add("count", 2) == 2
    finally:
        dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a build of torch with NCCL")
def test_nccl_options():
    assert private.nccl_options(datetime.timedelta(days=1))._timeout == datetime.timedelta(days=1)


def test_forward_hooks_and_the_call():
    module = nn.Tanh()
    module.register_forward_hook(hook := lambda *call: 2 * call[-1])
    assert [list(table.values()) for table in private.forward_hooks(module)] == [[], [hook]]
    inner = private.call_of(module)
    vars(module)[private.CALL] = lambda x: inner(x) + 1
    assert module(torch.tensor(100.0)) == 3


def test_base_and_become():
    x, other = torch.ones(4, requires_grad=True), torch.zeros(1)
    view = x[:2]
    assert private.base(view) is x and private.base(x) is x
    reference = weakref.ref(other)
    private.become(other, 3 * x)
    reference().sum().backward()
    assert x.grad.tolist() == [3] * 4


def test_where_a_forward_is():
    def look(x):
        seen.append((private.in_custom_function(), private.checkpoint_region() is not None))
        return x.sin()

    seen, x = [], torch.ones((), requires_grad=True)
    with torch.no_grad():
        look(x)
    checkpoint(look, x, use_reentrant=True), checkpoint(look, x, use_reentrant=False)
    assert seen == [(False, False), (True, False), (False, True)]


def test_innermost_mode():
    with Recorder(), Recorder() as inner:
        assert private.innermost_mode() is inner


def test_exported_programs():
    class Model(nn.Module):
        def forward(self, x, *, a, b):
            return {"sum": x + a + b}

    x = torch.ones(2)
    program = torch.export.export(Model(), (x,), {"a": x + 1, "b": x + 2})
    inputs, outputs = private.portable_specs(program)
    assert private.flatten_call(inputs, ("x",), {"b": "b", "a": "a"}) == ["x", "a", "b"]
    assert private.flatten_call(inputs, ("x",), {"a": "a"}) is None
    assert private.unflatten(outputs, ["y"]) == {"sum": "y"}
    assert private.argument_names(torch.ops.aten.dropout.default) == ["input", "p", "train"]
    guard = pickle.loads(cloudpickle.dumps(private.bare_guard(next(program.module().children()))))
    with pytest.raises(AssertionError):
        guard(torch.ones(3), x, x)


def test_written_arguments():
    aten = torch.ops.aten
    assert private.written_arguments(aten.add.Tensor, ("a", "b"), {}) == []
    assert private.written_arguments(aten.add_.Tensor, ("a", "b"), {}) == ["a"]
    assert private.written_arguments(aten.add.out, ("a", "b"), {"out": "c"}) == ["c"]


def test_flop_formula():
    a, b = torch.ones(2, 3), torch.ones(3, 5)
    assert private.flop_formula(torch.ops.aten.mm.default)(a, b, out_val=a @ b) == 60
    assert private.flop_formula(torch.ops.aten.add.Tensor) is None


def test_the_kernels_of_grouped_products_and_attention():
    seen = set()

    class Kernels(private.DispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function)
            return function(*args, **(kwargs or {}))

    x = torch.ones(2, 2, 8, 8, dtype=torch.float32, requires_grad=True)
    with Kernels():
        nn.functional.grouped_mm(x[0, 0], x[0], offs=torch.tensor([4, 8], dtype=torch.int32))
        nn.functional.scaled_dot_product_attention(x, x, x).sum().backward()
    assert {private.GROUPED_PRODUCT, private.CPU_ATTENTION, private.CPU_ATTENTION_BACKWARD} <= seen


def test_has_gradient_hooks():
    before, after, neither = (torch.ones(1, requires_grad=True) for _ in range(3))
    before.register_hook(print), after.register_post_accumulate_grad_hook(print)
    assert list(map(private.has_gradient_hooks, (before, after, neither))) == [True, True, False]


def test_backward():
    x = torch.ones(2, requires_grad=True)
    private.backward([torch.autograd.graph.get_gradient_edge(2 * x), 3 * x], [torch.ones(2), torch.arange(2.0)])
    assert x.grad.tolist() == [2, 5]


def test_dispatch_mode():
    class Listing(private.DispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    seen, loss = [], torch.ones((), requires_grad=True).sin()
    with Listing():
        loss.backward()
    assert torch.ops.aten.cos.default in seen


def test_compiler_settings():
    starts, before = [], torch.compiler.config.recompile_limit
    with private.compiler_settings(before + 1, lambda: starts.append(torch.compiler.config.recompile_limit)):
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    torch.compile(lambda x: x + 2, backend="eager")(torch.ones(1))
    assert starts == [before + 1] and torch.compiler.config.recompile_limit == before


def test_inductor_is_given_torchs_random_kernels(monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, inputs, config_patches: config_patches)
    assert private.inductor(None, []) == {"fallback_random": True} and not torch._inductor.config.fallback_random


def test_is_compiled():
    x = torch.ones(1, requires_grad=True)
    assert private.is_compiled(torch.compile(lambda x: x.sin(), backend="aot_eager")(x).grad_fn)
    assert not private.is_compiled(x.sin().grad_fn)


def test_is_compiled_module():
    in_place, by_forward, eager = nn.ReLU(), nn.ReLU(), nn.ReLU()
    in_place.compile(backend="eager")
    by_forward.forward = torch.compile(by_forward.forward, backend="eager")
    assert all(map(private.is_compiled_module, [in_place, by_forward, torch.compile(eager, backend="eager")]))
    assert not private.is_compiled_module(eager)


def test_never_compile():
    def inner(x):
        return x + torch.compiler.is_dynamo_compiling()

    private.never_compile(inner)
    assert torch.compile(lambda x: inner(x * 1), backend="eager")(torch.zeros(())) == 0


def test_has_global_hooks():
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert private.has_global_hooks()
    assert not private.has_global_hooks()


def test_no_dispatch_modes():
    class Blind(private.DispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            raise AssertionError

    with Blind(), private.no_dispatch_modes():
        one = torch.ones(())
    assert one == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_state_that_a_capture_leaves():
    x = torch.ones(8, 8, device="cuda")
    x = x @ x
    before = torch.cuda.memory_allocated()
    private.drop_blas_workspaces()
    assert torch.cuda.memory_allocated() < before
    with pytest.raises(RuntimeError):
        private.stop_allocating_to(x.device, torch.cuda.graph_pool_handle())


def test_the_tables_of_a_module():
    module = torch.nn.Linear(2, 2)
    assert [vars(module)[name] for name in private.MODULE_TABLES[:3]] == [dict(module.named_parameters()), {}, {}]
    module.register_forward_pre_hook(print, with_kwargs=True)
    module.register_forward_hook(print, with_kwargs=True, always_call=True)
    module.register_full_backward_pre_hook(print)
    assert vars(module)[private.BACKWARD_HOOK_KIND] is None
    module.register_full_backward_hook(print)
    assert [len(table) for table in private.hook_tables(module)] == [1] * 7
    assert vars(module)[private.BACKWARD_HOOK_KIND] is True


def test_is_wrapped():
    wrapped = []
    torch.vmap(lambda row: wrapped.append(private.is_wrapped(row)) or row)(torch.ones(2, 2))
    assert wrapped == [True] and not private.is_wrapped(torch.ones(2))


def test_norms():
    norms = private.norms([torch.tensor([3e4, 4e4]).half(), torch.zeros(0).half()], torch.float64)
    assert [(norm.item(), norm.dtype) for norm in norms] == [(5e4, torch.float64), (0, torch.float64)]


def test_running_ddp():
    assert private.running_ddp() is None  # tests/programs/fairscale_stages.py has one that runs


def test_profiler_enabled():
    assert not private.profiler_enabled()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert private.profiler_enabled()


def test_zero_all():
    tensors = [torch.ones(2), torch.ones(3, dtype=torch.float16)]
    private.zero_all(tensors)
    assert not any(tensor.any() for tensor in tensors)


def test_hooks_of():
    module, hooks = nn.ReLU(), [lambda *_: None for _ in range(4)]
    kinds = "forward_pre", "forward", "full_backward_pre", "full_backward"
    for kind, hook in zip(kinds, hooks, strict=True):
        getattr(module, f"register_{kind}_hook")(hook)
    assert private.hooks_of(module) == hooks


def test_rng_wrapper_on_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda: "the state")
    operators = torch.ops.higher_order
    assert private.rng_wrapper_on_gpu(operators.run_and_save_rng_state)(abs, -1) == ("the state", 1)
    assert private.rng_wrapper_on_gpu(operators.run_with_rng_state)
    assert private.rng_wrapper_on_gpu(torch.ops.aten.add.Tensor) is None
