"""`deepspeed_checks.py FOLDER`, on 4 processes, checks the engine against the plain model and prints what passed."""

import contextlib
import copy
import functools
import itertools
import json
import os
import random
import sys
import threading
import time
import types
import warnings
from pathlib import Path
from unittest import mock

import deepspeed
import deepspeed.comm as dist
import deepspeed_model as model
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from deepspeed.pipe import DualPipeVModule, LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.module import PipelineError
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology, ProcessTopology
from deepspeed.utils import RepeatingLoader
from torch import nn
from torch.testing import assert_close

import stagewise as sw
from stagewise.utils import locks

FOLDER = Path(sys.argv[1])
SGD = {"optimizer": {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}}}
ZERO, BF16 = {"zero_optimization": {"stage": 1}}, {"bf16": {"enabled": True}}


class Plain(nn.Module):
    """The layers of deepspeed_model as one unsplit module, with a PipelineModule's names and seeds."""

    def __init__(self):
        super().__init__()
        self.tied_modules = nn.ModuleDict()
        for position, spec in enumerate(model.specs()[:-1]):
            torch.manual_seed(1234 + position)
            if isinstance(spec, LayerSpec):
                (self if position else self.tied_modules).add_module(str(position or "words"), spec.build())

    def forward(self, x):
        words, (first, *others) = self.tied_modules["words"], list(self.children())[1:]
        return model.scores(words, nn.Sequential(*others)(first(words(x)).tanh()))

    def mean_loss(self, replicas, step):
        shares = [itertools.islice(model.microbatches(r, step), model.MICROBATCHES) for r in range(replicas)]
        return torch.stack([model.loss(self(x), y) for x, y in itertools.chain(*shares)]).mean()


@contextlib.contextmanager
def precise():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def assert_same_weights(engine, plain):
    state = engine.module.state_dict()
    assert_close(state, {name: plain.state_dict()[name] for name in state})


def assert_trains_as_plain(engine, optimizer, limit=None, steps=3):
    plain = Plain()
    optimizer = optimizer(model.groups(plain))
    for step in range(steps):
        loss = engine.train_batch(model.microbatches(engine.grid.get_data_parallel_rank(), step))
        (expected := plain.mean_loss(engine.dp_world_size, step)).backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), limit or 1e9)
        optimizer.step()
        optimizer.zero_grad()
        assert_close(loss, expected.detach().float())
        assert engine.get_global_grad_norm() == pytest.approx(norm.item()) and norm > (limit or 0)
    assert_same_weights(engine, plain)


def sgd(groups):
    return torch.optim.SGD(groups, 0.1, 0.9)


@precise()
def check_ties_replicas_and_clipping():
    for stages in (1, 2, 4):
        with mock.patch.dict(model.SIZES):
            del model.SIZES["gradient_clipping"]
            assert_trains_as_plain(model.engine(SGD, num_stages=stages), sgd, limit=1.0)


@precise()
def check_zero():
    engine = model.engine(model.ADAM | ZERO | {"gradient_clipping": 0.5})
    assert_trains_as_plain(engine, lambda groups: torch.optim.AdamW(groups, 0.02, weight_decay=0.1), limit=0.5)
    dist.all_reduce(states := torch.tensor(len(engine.optimizer.state)))
    assert states == len(list(Plain().parameters()))


@precise()
def check_other_topologies():
    topology = ProcessTopology(["data", "pipe"], [2, 2])
    engine = model.engine(SGD, topology=topology)
    assert (engine.grid.get_data_parallel_rank(), engine.stage_id) == divmod(dist.get_rank(), 2)
    assert_trains_as_plain(engine, sgd)


@precise()
def check_layers_that_the_program_slices():
    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            dist.all_reduce(x := x.clone(), group=module.mpu().get_slice_parallel_group())
            return x

        @staticmethod
        def backward(_, gradient):
            return gradient

    torch.manual_seed(0)
    plain, part = (
        nn.Sequential(nn.Linear(4, 6, bias=False), nn.Linear(6, 3, bias=False), nn.Linear(3, 2)),
        dist.get_rank() % 2,
    )
    layers = copy.deepcopy(plain)
    for axis in (0, 1):
        layers[axis].weight = nn.Parameter(plain[axis].weight.detach().chunk(2, axis)[part].clone())
        layers[axis].weight.tensor_model_parallel = True
    topology = PipeModelDataParallelTopology(num_pp=2, num_mp=2, num_dp=1)
    module = PipelineModule([*layers[:2], Sum.apply, layers[2]], None, topology, F.mse_loss, partition_method="uniform")
    engine = deepspeed.initialize(model=module, config=SGD | {"train_batch_size": 5, "gradient_clipping": 0.1})[0]
    optimizer, x, y = sgd(plain.parameters()), torch.randn(5, 4), torch.randn(5, 2)
    for _ in range(3):
        (expected := F.mse_loss(plain(x), y)).backward()
        assert_close(engine.train_batch(iter([(x, y)])), expected.detach().float())
        assert engine.get_global_grad_norm() == pytest.approx(nn.utils.clip_grad_norm_(plain.parameters(), 0.1).item())
        optimizer.step()
        optimizer.zero_grad()
    engine.save_checkpoint(FOLDER / "slices", "t")
    engine.load_checkpoint(FOLDER / "slices")
    saved = torch.load(FOLDER / f"slices/t/layer_01-model_0{part}-model_states.pt")["weight"]
    assert_close(saved, plain[1].weight.chunk(2, 1)[part])


@precise()
def check_recomputation():
    reentrant = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True)
    for options, calls in (
        ({}, 1),  # The function is alone in its group and has no parameters, so it is not recomputed.
        ({"activation_checkpoint_interval": 4}, 2),
        ({"checkpointable_layers": ["function", "LayerNorm"], "activation_checkpoint_func": reentrant}, 2),
    ):
        seen, options = [], {"activation_checkpoint_interval": 1, "num_stages": 1} | options
        engine = model.engine(SGD, model.specs(lambda x, seen=seen: seen.append(x) or x.tanh()), **options)
        assert_trains_as_plain(engine, sgd, steps=1)
        assert len(seen) == calls * model.MICROBATCHES


@precise()
def check_the_programs_own_optimizer_and_layers():
    """The layers cannot be copied, a stage has no parameters, and the optimizer has those of all stages and more."""

    class Pair(nn.Linear):
        def forward(self, pair):
            assert type(pair) is tuple
            return super().forward(pair[0]), pair[1]

    torch.manual_seed(0)
    net, scale = nn.Sequential(Pair(3, 3), Pair(3, 3)), nn.Parameter(torch.ones(3))
    plain, plain_scale = copy.deepcopy((net, scale))
    net[0].lock, net[1].lock, draws = threading.Lock(), threading.Lock(), []
    layers = [
        net[0],
        lambda pair: draws.append(random.random()) or pair,
        net[1],
        lambda pair: pair[0] * scale + pair[1],
    ]
    module = PipelineModule(layers, 4, loss_fn=lambda out, y: F.mse_loss(out, y[0]), partition_method="uniform")
    optimizer, reference = sgd([*net.parameters(), scale]), sgd([*plain.parameters(), plain_scale])
    halving = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    overridden = {"optimizer": {"type": "Adam", "params": {"lr": "auto"}}} | model.WARMUP
    config = overridden | {"train_batch_size": 2, "gradient_clipping": 0}
    engine, same, _, _ = deepspeed.initialize(model=module, optimizer=optimizer, lr_scheduler=halving, config=config)
    for step, rows in enumerate((2, 5, 1)):
        x, counts, y = torch.randn(rows, 3), torch.arange(3), torch.randn(rows, 3)
        (expected := F.mse_loss(plain((x, counts))[0] * plain_scale + counts, y)).backward()
        reference.param_groups[0]["lr"] = 0.1 / 2**step
        reference.step()
        reference.zero_grad()
        assert_close(engine.train_batch(iter([[[x, counts], [y]]])), expected.detach().float())
    assert same is optimizer and engine.get_lr() == [0.0125] and len(set(draws)) == 3 * (engine.stage_id == 1)


def check_data():
    pulled, ends = [], dist.get_rank() in (0, 3)
    engine = model.engine(SGD, num_stages=4)
    engine.set_batch_fn(lambda item: pulled.append(item) or item)
    with pytest.raises((sw.ConfigError, sw.RankError), match="NoneType"):
        engine.train_batch()
    pulled.clear()
    engine.train_batch(itertools.islice(model.microbatches(0), 9))
    engine.eval_batch(model.microbatches(1), num_micro_batches=1)
    engine.set_train_batch_size(10)
    engine.train_batch()
    assert len(pulled) == ends * (3 + 1 + 5) and (engine.global_steps, engine.global_samples) == (2, 16)
    before = copy.deepcopy(engine.module.state_dict())
    with pytest.raises(StopIteration):
        engine.train_batch()
    assert_close(engine.module.state_dict(), before)
    assert engine.train_batch(model.microbatches(0)).isfinite() and engine.global_steps == 3


def check_training_data():
    for drop_last, expected in ((False, [[0, 2], [4], [0, 2]]), (True, [[0, 2]] * 3)):
        module = PipelineModule([nn.Linear(1, 1), nn.Linear(1, 1)], 2, loss_fn=F.mse_loss)
        config = SGD | {"train_batch_size": 4, "dataloader_drop_last": drop_last}
        args = types.SimpleNamespace(deepspeed_config="overridden.json")
        engine, _, loader, _ = deepspeed.initialize(args, module, training_data=range(6), config=config)
        assert [(next(loader) - engine.grid.get_data_parallel_rank()).tolist() for _ in range(3)] == expected


@precise()
def check_evaluation():
    engine, plain = model.engine({}, num_stages=4), Plain()
    last, loss = engine.is_last_stage(), plain.mean_loss(1, 0)
    outputs = [plain(x) for x, _ in itertools.islice(model.microbatches(0), 3)]
    shared = loss.float() if last else loss.float().reshape(1)
    for options, expected in (
        ({}, shared),
        ({"bcast_loss": False}, loss if last else None),
        ({"compute_loss": False}, sum(outputs) / 3 if last else None),
        ({"compute_loss": False, "reduce_output": None}, outputs if last else None),
        ({"return_logits": True}, (shared, outputs[-1] if last else None)),
    ):
        assert_close(engine.eval_batch(model.microbatches(0), **options), expected)
    assert not engine.module.training
    with pytest.raises((AssertionError, sw.RankError), match="no optimizer"):
        engine.train_batch(model.microbatches(0))


def check_a_model_without_a_loss():
    torch.manual_seed(0)
    plain, x = nn.Sequential(*[nn.Linear(4, 4) for _ in range(5)], nn.Linear(4, 1)), torch.randn(1, 4)
    with mock.patch.object(PipelineModule, "to", mock.MagicMock()):
        module = PipelineModule(layers=copy.deepcopy(plain), num_stages=4)
    module._topo = PipeModelDataParallelTopology(module.num_stages, 1, dist.get_world_size(module.world_group) // 4)
    dist.all_reduce(count := torch.tensor(sum(parameter.numel() for parameter in module.parameters())))
    engine = deepspeed.initialize(model=module, config=model.ADAM | {"train_batch_size": 1})[0]
    assert count == 105 and module.topology().get_dim("model") == 1
    assert torch.allclose(engine.eval_batch(data_iter=iter(RepeatingLoader([(x, 0)]))), plain(x))
    assert torch.allclose(engine.train_batch(iter([(x, 0)])), plain(x))
    assert engine.eval_batch(iter([(x, 0)])) < plain(x)


def check_mistakes():
    engine = model.engine(SGD)
    for call in (engine, engine.backward, engine.step):
        with pytest.raises(PipelineError, match="train_batch"):
            call(torch.zeros(1))
    for error, text, call in (
        (RuntimeError, "eval_batch", torch.no_grad()(engine.train_batch)),
        (RuntimeError, "num_stages or topology", lambda: PipelineModule(model.specs())),
        (RuntimeError, "does not divide", lambda: PipelineModule(model.specs(), 3)),
        (ValueError, "multiple of 4", lambda: engine.set_train_batch_size(6)),
        (ValueError, "no data", engine.train_batch),
        (AttributeError, "not covered", lambda: engine.save_16bit_model),
        (AssertionError, "no configuration", lambda: deepspeed.initialize(model=engine.module)),
        (AssertionError, "mpu", lambda: deepspeed.initialize(model=engine.module, mpu=engine.grid, config={})),
        (AssertionError, "zero_allow_untested_optimizer", lambda: model.engine(SGD | ZERO)),
        (NotImplementedError, "stagewise.Pipeline", lambda: deepspeed.initialize(model=nn.ReLU(), config={})),
    ):
        with pytest.raises(error, match=text):
            call()
    with pytest.warns(UserWarning, match="TiedLayerSpec"):
        PipelineModule([nn.Linear(1, 1)] * 2, 2)


def check_bf16_keeps_small_updates():
    """Each update is far smaller than the gap between 1 and the next bf16 number."""
    layers = [nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)]
    for layer in layers:
        nn.init.ones_(layer.weight)
    module = PipelineModule(layers, 2, loss_fn=lambda output, _: output.sum())
    config = {"optimizer": {"type": "SGD", "params": {"lr": 2**-11}}, "train_batch_size": 2, "gradient_clipping": 0}
    engine = deepspeed.initialize(model=module, config=config | BF16)[0]
    for _ in range(8):
        engine.train_batch(iter([(torch.ones(1, 1), None)]))
    assert_close(next(module.parameters()), torch.tensor([[1 - 2**-8]]).bfloat16(), rtol=0, atol=0)


def check_fp16_skips_overflows():
    """The replicas' gradients for each weight add up to 5, which overflows at any scale from 2**14."""
    layers = [nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)]
    for layer in layers:
        nn.init.ones_(layer.weight)
    module = PipelineModule(layers, 2, loss_fn=lambda output, _: output.sum())
    fp16 = {"enabled": True, "initial_scale_power": 17, "loss_scale_window": 2}
    config = SGD | {"fp16": fp16, "train_batch_size": 2, "scheduler": {"type": "LRRangeTest"}}
    engine, _, _, scheduler = deepspeed.initialize(model=module, config=config)
    scales = []
    for _ in range(8):
        engine.train_batch(iter([(5 * torch.ones(1, 1).half(), None)]))
        scales.append(engine.optimizer.cur_scale / 2**13)
    assert scales == [16, 8, 4, 2, 1, 1, 2, 2] and not engine.was_step_applied(), scales
    assert (engine.global_steps, engine.skipped_steps, scheduler.last_batch_iteration) == (8, 6, 1)
    assert next(module.parameters()).dtype == torch.float16 and next(module.parameters()) < 1


def check_saving_and_resuming():
    fp16 = {"fp16": {"enabled": True, "initial_scale_power": 18, "hysteresis": 1}}
    for name, more in {"fp32": {}, "bf16": BF16 | ZERO, "fp16": fp16}.items():
        config, folder = model.ADAM | model.WARMUP | more, FOLDER / name
        engine = model.engine(config)
        model.train(engine, 6)
        assert engine.save_checkpoint(folder, client_state={"stage": engine.stage_id, "order": np.arange(3)}) is True
        resumed = model.engine(config, base_seed=1)
        path, client = resumed.load_checkpoint(folder)
        assert path == str(folder / f"global_step6/mp_rank_0{engine.stage_id}_model_states.pt")
        assert (client["stage"], client["order"].tolist()) == (engine.stage_id, [0, 1, 2])
        assert model.train(resumed, 3) == model.train(engine, 3) and resumed.skipped_steps == engine.skipped_steps
        assert_same_weights(resumed, engine.module)
    layers = [f"layer_0{position}-model_states.pt" for position in (0, 1, 3, 4, 5)]
    stages = [f"mp_rank_0{stage}_model_states.pt" for stage in (0, 1)]
    shards = [f"bf16_zero_pp_rank_{replica}_mp_rank_0{stage}_optim_states.pt" for replica in (0, 1) for stage in (0, 1)]
    assert sorted(os.listdir(FOLDER / "bf16/global_step6")) == shards + layers + stages
    assert (FOLDER / "bf16/latest").read_text() == "global_step6"


@precise()
def check_resuming_on_other_stages():
    engine, other = model.engine(model.ADAM | ZERO), model.engine(model.ADAM, num_stages=4, base_seed=1)
    model.train(engine, 2)
    engine.save_checkpoint(FOLDER / "resplit", tag=2, save_latest=False)
    with pytest.warns(UserWarning, match="latest"):
        assert other.load_checkpoint(FOLDER / "resplit") == (None, None)
    other.load_checkpoint(FOLDER / "resplit", tag=2)
    data, same = model.microbatches(0), model.microbatches(0)
    assert_close([other.train_batch(data) for _ in range(3)], [engine.train_batch(same) for _ in range(3)])


def check_what_has_no_layer_file():
    def engine(seed):
        layers = [TiedLayerSpec("tied", nn.Linear, 2, 2, forward_fn=lambda layer, x: layer(x))] * 2
        return model.engine({}, [*layers[:1], LayerSpec(nn.Linear, 2, 2), *layers[1:]], base_seed=seed)

    saved, resumed = engine(1), engine(7)
    saved.save_checkpoint(FOLDER / "tied")
    resumed.load_checkpoint(FOLDER / "tied")
    assert_same_weights(resumed, saved.module)


def check_a_tied_weight_with_two_names_and_unequal_copies():
    class Aliased(nn.Linear):
        def __init__(self):
            super().__init__(1, 1, bias=False)
            self.alias = nn.init.ones_(self.weight)

    layers = [TiedLayerSpec("tied", Aliased, tied_weight_attr=["weight", "alias"])] * 2
    module = PipelineModule(layers, 2, loss_fn=lambda output, _: output.sum())
    nn.init.constant_(module.tied_modules["tied"].weight, 1 + module.stage_id)
    engine = deepspeed.initialize(model=module, config=model.SIZES | SGD)[0]
    engine.train_batch(itertools.repeat((torch.ones(1, 1), None)))
    assert_close(list(engine.module.parameters()), [torch.tensor([[1 - 0.1 * 2]])])
    module = PipelineModule(layers, 2).requires_grad_(engine.is_last_stage())
    with pytest.raises(sw.ConfigError, match="copies of a tied weight differ"):
        deepspeed.initialize(model=module, config=model.SIZES | SGD)


def check_a_save_waits_for_another_jobs():
    def finish():
        time.sleep(0.5)
        seen.extend(path.name for path in folder.glob("[!.]*"))
        lock.release()

    engine, folder, seen = model.engine({}), FOLDER / "shared", []
    if engine.global_rank == 0:
        lock = locks.for_save(folder, 0)
        threading.Thread(target=finish).start()
    engine.save_checkpoint(folder, "t")
    assert engine.global_rank or (seen, sorted(os.listdir(folder))) == ([], ["latest", "t"])


def check_no_process_sees_the_lock_after_a_save():
    def slow_release(lock, release=locks.Lock.release):
        time.sleep(0.3)
        release(lock)

    with mock.patch.object(locks.Lock, "release", slow_release):
        model.engine({}).save_checkpoint(FOLDER / "unlocked", "t")
    assert sorted(os.listdir(FOLDER / "unlocked")) == ["latest", "t"]


def check_a_failed_load_changes_nothing():
    saved, engine = model.engine(model.ADAM | model.WARMUP), model.engine(model.ADAM | model.WARMUP, base_seed=1)
    model.train(saved, 3)
    if saved.is_last_stage():
        saved.module.get_submodule("5").bias.requires_grad_(False)
    saved.save_checkpoint(FOLDER / "frozen", exclude_frozen_parameters=True)
    before = copy.deepcopy(engine.module.state_dict()), engine.get_lr()
    with pytest.raises((RuntimeError, sw.RankError), match="layer 5 does not fit"):
        engine.load_checkpoint(FOLDER / "frozen")
    with pytest.raises(AssertionError, match="no checkpoint"):
        engine.load_checkpoint(FOLDER / "frozen", "other")
    assert_close((engine.module.state_dict(), engine.get_lr()), before)
    engine.load_checkpoint(FOLDER / "frozen", load_module_strict=False, load_module_only=True)
    assert_close(engine.module.tied_modules.state_dict(), saved.module.tied_modules.state_dict())
    assert not engine.optimizer.state and (engine.global_steps, engine.get_lr()) == (0, before[1])


def check_what_the_program_has_around_a_batch():
    def refilling(x, y):
        for value in itertools.count():
            yield x.fill_(value), y.fill_(3 * value)

    def note(x):
        seen.append((x.dtype, torch.rand(()).item()))
        return x

    layers, seen = [nn.Linear(2, 2), note, nn.Linear(2, 2), note], []
    for layer in layers[::2]:
        nn.init.eye_(layer.weight)
        nn.init.zeros_(layer.bias)
    module = PipelineModule(layers, 2, loss_fn=F.l1_loss, partition_method="uniform")
    config = {"train_batch_size": 4, "train_micro_batch_size_per_gpu": 1} | SGD
    engine, data = deepspeed.initialize(model=module, config=config)[0], refilling(*torch.empty(2, 1, 2))
    assert [engine.eval_batch(data).item() for _ in range(2)] == [1, 5]  # the means of 2 * value
    with torch.autocast("cpu", torch.bfloat16):
        assert engine.train_batch(data) == 9
    assert len(set(seen)) == 6 and [dtype for dtype, _ in seen[3:5]] == [torch.float32, torch.bfloat16]
    engine.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "lr": 0.5})
    assert engine.get_lr() == [0.1, 0.5]


def check_checkpoints_of_the_original():
    for kind, notes in json.loads((FOLDER / "original/notes.json").read_text()).items():
        engine = model.engine(notes["config"], base_seed=1)
        _, client = engine.load_checkpoint(FOLDER / "original" / kind)
        assert (client["epoch"], client["args"].seed, client["order"].tolist()) == (7, 1, [0, 1, 2])
        assert (engine.global_steps, engine.get_lr()) == (8, notes["lr"])
        assert kind != "fp16-zero" or engine.optimizer.cur_scale == notes["scale"] > 2**6
        losses = model.train(engine, 4)
        assert losses == pytest.approx(notes["losses"], rel={"bf16": 1e-3, "fp16": 1e-4}.get(kind[:4], 1e-5)), kind
    engine = model.engine(model.ADAM, num_stages=4)
    with pytest.raises(sw.ConfigError, match="another number of stages"):
        engine.load_checkpoint(FOLDER / "original/fp32")
    engine.load_checkpoint(FOLDER / "original/fp32", load_optimizer_states=False)
    engine.load_checkpoint(FOLDER / "original/zero")
    assert len(engine.optimizer.state) == sum(len(group["params"]) for group in engine.optimizer.param_groups)


@precise()
def check_dualpipe_v():
    """The tied embedding is in both stages of rank 0. With 4 ranks, the last stage has only the loss."""

    def engine(config, stages, **options):
        options |= {"loss_fn": model.loss, "seed_layers": True, "seed_fn": torch.manual_seed}
        module = DualPipeVModule(model.specs(), stages, partition_method="uniform", **options)
        return deepspeed.initialize(model=module, model_parameters=model.groups(module), config=model.SIZES | config)[0]

    for stages in (1, 2, 4):
        clipped = engine(SGD | {"gradient_clipping": 0.5}, stages, activation_checkpoint_interval=stages % 2)
        assert_trains_as_plain(clipped, sgd, limit=0.5)
    saved, line = engine(model.ADAM | ZERO, 2), model.engine(model.ADAM, base_seed=1)
    assert_trains_as_plain(saved, lambda groups: torch.optim.AdamW(groups, 0.02, weight_decay=0.1))
    saved.save_checkpoint(FOLDER / "v")
    resumed = engine(model.ADAM, 2, base_seed=1)
    for other in (line, resumed):
        other.load_checkpoint(FOLDER / "v")
    assert_close([model.train(line, 2), model.train(resumed, 2)], [model.train(saved, 2)] * 2)


def check_batch_norm_in_both_phases():
    torch.manual_seed(0)
    plain, x = nn.Sequential(*[nn.BatchNorm1d(2) for _ in range(8)]), torch.randn(4, 2)
    module = DualPipeVModule(copy.deepcopy(plain), 4, loss_fn=F.mse_loss)
    engine = deepspeed.initialize(model=module, config=SGD | {"train_batch_size": 4, "gradient_clipping": 0})[0]
    engine.train_batch(iter([(x, x)]))
    F.mse_loss(plain(x), x).backward()
    sgd(plain.parameters()).step()
    assert_same_weights(engine, plain)


def check_a_new_optimizer_keeps_the_master_weights():
    """As in `check_bf16_keeps_small_updates`. The weight is rounded to 1 whenever the optimizer is replaced."""
    layers = [nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)]
    for layer in layers:
        nn.init.ones_(layer.weight)
    module = PipelineModule(layers, 2, loss_fn=lambda output, _: output.sum())
    engine = deepspeed.initialize(model=module, config={"train_batch_size": 2, "gradient_clipping": 0} | BF16)[0]
    for _ in range(4):
        engine._configure_optimizer(lambda parameters: torch.optim.SGD(parameters, 2**-10), None)
        engine.train_batch(iter([(torch.ones(1, 1), None)]))
    assert next(module.parameters()).item() == 1 - 2**-8


@precise()
def check_parameters_that_are_added_later():
    engine = model.engine(SGD)
    if engine.is_last_stage():
        layer = engine.module.get_submodule("5")
        layer.bias = nn.Parameter(layer.bias.detach().clone())
    with pytest.raises((sw.ConfigError, sw.RankError), match=r"5\.bias is newer than the engine's optimizer"):
        model.train(engine, 1)
    engine.optimizer = sgd(model.groups(engine.module))
    assert_trains_as_plain(engine, sgd)


def check_inputs_and_labels_stay_paired():
    """Both ends shuffle with the global generator, while only one has dropout, and after a step that failed."""

    def fail_once(x):
        if failures and failures.pop():
            raise ArithmeticError("once")
        return x

    def paired(output, labels):
        assert torch.equal(output[1], labels)
        return output[0].sum()

    failures = [True]
    layers = [lambda x: (F.dropout(x), x), fail_once, lambda pair: pair, lambda pair: pair]
    module = PipelineModule(layers, 4, loss_fn=paired, partition_method="uniform")
    engine = deepspeed.initialize(model=module, config=model.SIZES)[0]
    torch.manual_seed(0)
    data = RepeatingLoader(torch.utils.data.DataLoader([(x, x) for x in torch.arange(8.0)], 2, shuffle=True))
    with pytest.raises(sw.RankError, match="once"):
        engine.train_batch(data)
    assert all(engine.train_batch(data).isfinite() for _ in range(4))


if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)
    model.start()
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
            dist.barrier()
            if dist.get_rank() == 0:
                print("passed", name, flush=True)
