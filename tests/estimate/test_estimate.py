"""Plans from counted operations, against real surveys, closed formulas and real pipelines."""

import copy
import dataclasses
import inspect
import random
import re
import resource
import textwrap

import pytest
import torch
import torch.nn.functional as F
from grids import optimizers_of
from oracle import assert_matches, mlp, plain, rows
from torch import nn

import stagewise as sw
from stagewise.estimate import counts
from stagewise.model.state.tensors import Tensors
from stagewise.plan.units import total

ARITHMETIC = sw.Hardware("abacus", memory=1e15, flops=1, bandwidth=1e30, link=1e30, overhead=0)
"""This device does one operation a second, and nothing else takes time on it."""
CALLS = 0


def estimate(model, example, **options):
    return sw.make_plan(model, example, **{"ranks": 2, "microbatches": 2, "hardware": "H100"} | options)


def on_meta(model):
    """Return a copy on the meta device. `Module.to` would untie tied weights."""
    tensors = Tensors(model := copy.deepcopy(model))
    for name, tensor in dict(tensors).items():
        empty = tensor.detach().to("meta")
        empty = nn.Parameter(empty, tensor.requires_grad) if name in tensors.parameters else empty
        for table, key in tensors.places[name]:
            table[key] = empty
    return model


def assert_like_a_survey(plan, model, loss_fn, *args, **kwargs):
    options = {"microbatches": 2, "schedule": "1f1b", "split": "uniform", "launch": "inline", "device": "cpu"}
    with sw.Pipeline(model, ranks=2, loss_fn=loss_fn, **options) as pipe:
        pipe.forward_backward(*args, **kwargs)
        measured = pipe.plan.units
    for ours, real in zip(plan.units, measured, strict=True):
        assert dataclasses.replace(ours, cost=real.cost, footprint=real.footprint) == real
        assert ours.footprint.saved == pytest.approx(real.footprint.saved, rel=0.05), ours.name
        assert ours.footprint.result == real.footprint.result


class Block(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), dropout
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=self.dropout, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """Its outer code has the output layer, which is tied, and the loss."""

    def __init__(self, width=16, depth=3, vocabulary=50, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(F.linear(self.norm(x), self.embedding.weight).flatten(0, 1), tokens.flatten())


def tokens(count, length):
    return torch.randint(50, (count, length))


def test_a_list_with_a_tie_a_stash_and_running_statistics():
    def keep(x):
        sw.stash("skip", x)
        return x

    shared, (x, y) = nn.Linear(6, 6), rows()
    model = plain([shared, keep, nn.BatchNorm1d(6), *mlp(2), lambda x: x + sw.pop("skip"), shared])
    for variant in (model, on_meta(model)):
        plan = estimate(variant, (x, y), loss_fn=F.mse_loss)
        assert [unit.stateful for unit in plan.units] == [False, False, True, False, False, False, False]
        assert_like_a_survey(plan, model, F.mse_loss, x, target=y)


def test_an_ordinary_module_runs_exactly_under_its_estimated_plan():
    model, batch = Transformer(), tokens(8, 12)
    assert_like_a_survey(estimate(on_meta(model), batch), model, None, batch)
    plan = estimate(on_meta(model), batch.to("meta"), microbatches="auto")
    assert plan.machine.assumed == "H100" and not plan.remarks
    with sw.Pipeline(model, plan=plan, launch="inline", device="cpu") as pipe:
        assert_matches(pipe, model, model(batch), batch)
        assert (pipe.plan.split, pipe.plan.tuned) == (plan.split, plan.tuned)


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "mixtral"])
def test_transformers(name):
    pytest.importorskip("transformers")
    import architectures

    case = architectures.build(name)
    plan = estimate(on_meta(case.model), case.batches[0])
    assert_like_a_survey(plan, case.model, None, **case.batches[0])
    architectures.compare(case, plan=plan, ranks=2, split="auto", schedule="auto")


def test_the_arithmetic_of_a_transformer():
    width, length, vocabulary, count = 1024, 2048, 32000, 3 * 2048
    with torch.device("meta"):
        model = Transformer(width, 3, vocabulary)
    embedding, *blocks, rest = (unit.cost for unit in estimate(model, tokens(6, length), hardware=ARITHMETIC).units)
    linear, attention, head = 24 * count * width**2, 2 * count * length * width, 2 * count * width * vocabulary
    assert embedding == pytest.approx((0, 0, 0, 0))
    for block in blocks:
        both = 2 * linear + 2.5 * attention
        assert block == pytest.approx((linear + attention, both - linear, linear, both))
    assert rest == pytest.approx((head, 2 * head, 0, 2 * head))


def test_a_unit_that_is_a_linear_layer_has_its_weight_gradient_put_off_unless_it_is_frozen():
    class Chain(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = nn.Linear(6, 6), nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 6)

        def forward(self, x):
            return self.c(self.b(self.a(x))).sum()

    units, product = estimate(Chain(), rows()[0], hardware=ARITHMETIC).units, 2 * 4 * 6 * 6
    assert [round(seconds / product) for unit in units for seconds in unit.cost[:3]] == [1, 0, 1, 1, 1, 0, 1, 1, 1]


def test_an_operation_takes_its_bytes_time_and_the_overhead():
    device = sw.Hardware("slow", memory="1GB", flops=1e30, bandwidth=100, link=1, overhead=7)
    plan = estimate([nn.Linear(6, 6), torch.tanh], rows()[0], hardware=device)
    seconds = plan.units[1].cost.F
    assert seconds == pytest.approx(7 + 2 * (4 * 6 * 8) / 100)
    assert "no loss" in plan.remarks[0]


@pytest.mark.parametrize("kind", ["function", "module"])
def test_attention_keeps_no_matrix_even_with_dropout(kind):
    def saved(length):
        layer = Block(16, 0.1) if kind == "function" else nn.TransformerEncoderLayer(16, 4, 32, 0.1, batch_first=True)
        return estimate([nn.Linear(16, 16), layer], torch.ones(2, length, 16)).units[1].footprint.saved

    assert saved(4096) == 4 * saved(1024)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_experts_are_counted_by_the_tokens_routed(implementation):
    transformers = pytest.importorskip("transformers")

    def block(chosen):
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 8}
        config = transformers.MixtralConfig(num_experts_per_tok=chosen, experts_implementation=implementation, **sizes)
        with torch.device("meta"):
            model = transformers.MixtralForCausalLM(config).float()
        return estimate(model, {"input_ids": tokens(2, 40)}, hardware=ARITHMETIC).units[1].cost

    one, three, expert = block(1), block(3), 3 * 2 * 40 * 64 * 96
    forward, backward = three.F - one.F, three.BW - one.BW
    assert (forward, backward) == pytest.approx((2 * expert, 4 * expert))


def test_identical_blocks_are_counted_once(monkeypatch):
    counted, count = [], counts.CountedCosts._measure
    monkeypatch.setattr(counts.CountedCosts, "_measure", lambda *args: counted.append(type(args[2])) or count(*args))
    estimate(Transformer(depth=5), tokens(4, 8))
    assert counted == [nn.Embedding, Block, nn.LayerNorm]


@pytest.mark.parametrize(
    ("optimizer", "state"),
    [
        (torch.optim.AdamW, 2),
        (lambda parameters: torch.optim.Adam(parameters, amsgrad=True), 3),
        (lambda parameters: torch.optim.SGD(parameters, momentum=0.9), 1),
        (torch.optim.SGD, 0),
    ],
)
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_the_optimizers_state(optimizer, state, precision):
    """A rank has 42 weights. Their gradients are in float32, and the matrix's 36 count twice."""
    plan = estimate(on_meta(plain(mlp(2))).bfloat16(), rows()[0].bfloat16(), optimizer=optimizer, precision=precision)
    expected = 2 * 42, 4 * (42 + 36), 4 * 42 * (state + 1) if precision else 2 * 42 * state
    assert [(m.weights, m.gradients, m.optimizer) for m in plan.predicted.memory] == [expected] * 2
    assert plan.machine.update.byte_seconds > (3 + 2 * state) / sw.Hardware.named("H100").bandwidth


def test_masters_are_sharded_and_only_trained_weights_have_them():
    def first_rank(model, **options):
        plan = estimate(model, rows()[0].bfloat16(), precision="bf16", replicas=2, shard="optimizer", **options)
        return plan.predicted.memory[0].optimizer, plan.forecast.traffic(0).bytes

    model = on_meta(plain(mlp(2))).bfloat16()
    assert first_rank(model) == (0, 2 * 42)
    assert first_rank(model, optimizer=torch.optim.AdamW, ema=0.9) == (4 * 4 * 21, 2 * 42)
    model[0][0].weight.requires_grad_(False)
    assert first_rank(model, optimizer=torch.optim.AdamW) == (3 * 4 * 3, 2 * 6)


def test_a_huge_model_takes_no_memory_and_does_not_fit():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    layers = [sw.Lazy(lambda: nn.Linear(2**17, 2**17, bias=False)) for _ in range(2)]
    example = torch.empty(2**14, 2**17, device="meta")
    with pytest.raises(sw.ConfigError, match=r"No plan fits in memory.*128\.0 GiB for weights.*What would help"):
        estimate(layers, example)
    assert estimate(layers, example, memory_limit="1TiB").units[1].footprint.saved == 2**33
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.5 * before


def test_a_memory_limit_brings_recomputation():
    model, batch, options = Transformer(depth=6), tokens(64, 64), {"microbatches": 8, "schedule": "gpipe"}
    free = estimate(model, batch, hardware=ARITHMETIC, **options)
    limit = max(memory.total for memory in free.predicted.memory) // 2
    tight = estimate(model, batch, hardware=dataclasses.replace(ARITHMETIC, memory=limit), **options)
    assert (free.recompute, tight.recompute) == (("never",) * 2, ("always",) * 2)


TENSOR_PLAN = {"blocks.*.mlp.0": "colwise", "blocks.*.mlp.2": "rowwise"}


def state_bytes(optimizer):
    state = [tensor for entry in optimizer.state.values() for tensor in entry.values() if tensor.ndim]
    return sum(tensor.nbytes for tensor in state)


@pytest.mark.parametrize("grid", [{"shard": "gradients"}, {"shard": "optimizer", "tensor_parallel": 2}])
def test_the_optimizers_state_is_that_of_a_real_grids_fullest_worker(grid):
    model, batch = Transformer(depth=2), tokens(12, 4)
    grid = grid | {"replicas": 2, "tensor_plan": TENSOR_PLAN, "optimizer": torch.optim.Adam}
    plan = estimate(on_meta(model), batch, schedule="1f1b", **grid)
    assert len(plan.grid.sliced) == 6 * (plan.grid.slices > 1)
    assert plan.units[1].footprint.result == 3 * 4 * 16 * 8, "a microbatch of one replica, from the whole block"
    with sw.Pipeline(model, plan=plan, launch="inline", device="cpu", **grid) as pipe:
        assert pipe.train_step(batch).loss == pytest.approx(model(batch).item())
        real = torch.tensor([state_bytes(optimizer) for optimizer in optimizers_of(pipe)]).view(2, -1).amax(1)
    assert [memory.optimizer for memory in plan.predicted.memory] == real.tolist()


@pytest.mark.parametrize(
    ("replicas", "slices", "per_host", "links"),
    [
        (1, 1, 2, (9, 0, 0)),
        (1, 1, 1, (1, 0, 0)),
        (2, 2, 9, (9, 9, 9)),
        (2, 2, 4, (1, 9, 9)),
        (2, 2, 6, (1, 1, 9)),
        (2, 2, 3, (1, 1, 1)),
    ],
)
def test_each_kind_of_traffic_takes_the_network_only_if_it_leaves_a_host(replicas, slices, per_host, links):
    device = dataclasses.replace(ARITHMETIC, link=9, network=1, devices_per_host=per_host)
    grid = {"replicas": replicas, "tensor_parallel": slices, "tensor_plan": {"0": "colwise_gather_output"}}
    machine = estimate([nn.Linear(6, 6), torch.tanh], rows()[0], hardware=device, schedule="1f1b", **grid).machine
    assert (machine.link, machine.replica_link, machine.slice_link) == links


def test_mixed_precision_has_narrow_products_and_one_copy_of_the_weights():
    def block(precision, length=1024, frozen=False):
        model.blocks[0].requires_grad_(not frozen)
        plan = estimate(model, tokens(2, length), hardware=device, precision=precision, schedule="1f1b")
        return plan.units[1], sum(memory.weights for memory in plan.predicted.memory)

    device = dataclasses.replace(ARITHMETIC, flops=10, float32_flops=1)
    with torch.device("meta"):
        model = Transformer(1024, depth=1).float()
    (wide, weights), (mixed, with_copies) = block(None), block("bf16")
    assert mixed.cost == pytest.approx([seconds / 10 for seconds in wide.cost])
    assert with_copies == 1.5 * weights
    assert mixed.footprint.saved == 4 * block("bf16", 256)[0].footprint.saved < 0.6 * wide.footprint.saved
    assert block("bf16", 8, frozen=True)[0].footprint.saved > 2 * 12 * 1024**2, "autograd keeps a frozen layer's copy"


def test_a_faster_rank_gets_more():
    devices = [ARITHMETIC, dataclasses.replace(ARITHMETIC, name="quick", flops=3)]
    plan = estimate(mlp(8), rows(32), loss_fn=F.mse_loss, hardware=devices, microbatches=16, schedule="1f1b")
    assert plan.machine.speeds == pytest.approx((1, 3))
    assert (plan.split, plan.machine.assumed) == ((2, 6), "abacus, quick")


def test_auto_scales_to_each_count_what_a_survey_of_that_count_finds():
    model, batch = Transformer(), tokens(64, 8)
    plan = estimate(model, batch, hardware=ARITHMETIC, microbatches="auto")
    direct = estimate(model, batch, hardware=ARITHMETIC, microbatches=plan.microbatches)
    assert total(u.cost for u in plan.units) == pytest.approx(total(u.cost for u in direct.units))


def test_the_model_the_globals_and_the_generators_are_left_alone():
    def counting(x):
        global CALLS
        CALLS += 1
        return x * random.random()

    model, (x, y) = plain([nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(), counting]).eval(), rows()
    before, generators = copy.deepcopy(model.state_dict()), (torch.get_rng_state().tolist(), random.getstate())
    with torch.inference_mode():
        assert estimate(model, (x, y), loss_fn=F.mse_loss, optimizer=torch.optim.AdamW).units[0].cost.W
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not (model.training or CALLS or model[0].weight.grad)
    assert (torch.get_rng_state().tolist(), random.getstate()) == generators


@pytest.mark.parametrize(
    "layer", [lambda x: x if x.sum() > 0 else -x, lambda x: x[x > 0], lambda x: x * x.tolist()[0][0]]
)
def test_values_that_an_estimate_lacks(layer):
    with pytest.raises(sw.ConfigError, match=r"Unit 1 calls .* does not have.*sw\.Pipeline\(model, example"):
        estimate([nn.Linear(6, 6), layer], rows()[0])
    assert len(estimate([layer, torch.tanh], rows()[0]).units) == 2, "the example's own values are known"


def test_a_fault_in_the_model_names_the_unit():
    with pytest.raises(sw.ConfigError, match="Unit 1 failed"):
        estimate([nn.Linear(6, 5), nn.Linear(6, 6)], rows()[0])


@pytest.mark.parametrize(
    "options",
    [
        *({"ranks": 0}, {"microbatches": 0}, {"schedule": "zb"}, {"split": [1, 1]}, {"memory_limit": "a lot"}),
        *({"ranks": 9}, {"replicas": 0}, {"shard": "all"}, {"precision": "fp8"}, {"tensor_parallel": 2}),
        {"tensor_parallel": 4, "tensor_plan": {"0.0": "colwise"}},
    ],
)
def test_mistakes_are_reported_as_by_a_pipeline(options):
    with pytest.raises(sw.ConfigError) as expected:
        sw.Pipeline(mlp(), launch="inline", device="cpu", **{"ranks": 2, "microbatches": 2} | options)
    with pytest.raises(sw.ConfigError) as got:
        estimate(mlp(), rows()[0], **options)
    assert str(got.value) == str(expected.value)


def test_mistakes_in_the_hardware():
    for hardware, message in [("H10", "Choose from: A100-40GB, A100, H100"), (["H100"], "each of the 2"), (3, "name")]:
        with pytest.raises(sw.ConfigError, match=message):
            estimate(mlp(), rows()[0], hardware=hardware)
    with pytest.raises(sw.ConfigError, match=r"(?s)memory='much'.*flops=0.*link=nan.*overhead=-1"):
        sw.Hardware("mine", memory="much", flops=0, bandwidth=1, link=float("nan"), overhead=-1)
    with pytest.raises(sw.ConfigError, match=r"(?s)devices_per_host=0.*network=0"):
        dataclasses.replace(ARITHMETIC, network=0, devices_per_host=0)
    assert sw.Hardware.named("h100") == sw.Hardware.named("H100")


@pytest.mark.parametrize("call", [sw.make_plan, sw.Hardware, sw.Hardware.named])
def test_each_parameter_is_documented(call):
    entries = re.findall(r"^    ([a-z0-9_]+): ", inspect.getdoc(call), re.MULTILINE)
    assert entries == list(inspect.signature(call).parameters)


def test_the_documented_example_runs():
    example = inspect.getdoc(sw.make_plan).partition("Example:\n")[2].partition("\nArgs:")[0]
    exec(textwrap.dedent(example), {"torch": torch, "sw": sw})
