"""The parts of the DeepSpeed adapter that need no process group."""

import base64
import functools
import math
import os

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import stagewise as sw
from stagewise.compat.deepspeed import LayerSpec
from stagewise.compat.deepspeed.config.settings import configure
from stagewise.compat.deepspeed.distributed.topology import PipeDataParallelTopology, PipeModelDataParallelTopology
from stagewise.compat.deepspeed.model.partition import (
    partition,
    partition_balanced,
    partition_uniform,
    positions_of_type,
    trainable_elements,
)
from stagewise.compat.deepspeed.optim import schedulers
from stagewise.compat.deepspeed.optim.factories import make_optimizer, make_scheduler
from stagewise.compat.deepspeed.saving import layout

TOTAL, ROWS, COUNT = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
TEXT = """{
  # größer
  "train_batch_size": 16, // all replicas'
  /* and so 4 microbatches */ "train_micro_batch_size_per_gpu": 2,
  "optimizer": {"type": "Adam", "params": {"lr": 1e-3, "eps": "1e-6", "betas": [0.0, 0.9,],},},
}"""


def config(**settings):
    return configure({TOTAL: 2} | settings, 1)


def optimizer(name, module, **params):
    return make_optimizer(None, config(optimizer={"type": name, "params": params}), module, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_configuration_as_people_save_it(tmp_path, encoding):
    (file := tmp_path / "config.json").write_text(TEXT, encoding=encoding, newline="\r\n")
    parsed = configure(file, 2)
    assert (parsed.micro_batch_size, parsed.microbatches, parsed.clip_norm, parsed.dtype) == (2, 4, 1.0, None)
    assert make_optimizer(None, parsed, nn.Linear(1, 1), None).defaults["betas"] == (0.0, 0.9)
    assert parsed.raw == configure(base64.urlsafe_b64encode(TEXT.encode()).decode(), 2).raw


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ('{"train_batch_size": 2, "fp16": {"enabled": true, "enabled": false}}', "Duplicate keys"),
        ('{"train_batch_size": 2 /* open', "cannot be read"),
        ('{"train_batch_size": [2}', "line 1"),
        ("[" * 10_000, "cannot be read"),
        ("[1]", "no settings"),
        (" " * 2**21, "larger than"),
        ('{\n"train_batch_size": 2,\n"fp16": {\n"enabled": False,\n}\n}', "fp16.enabled is 'False,'"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_configuration(tmp_path, text, fault):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(sw.ConfigError, match=fault):
        configure(str(tmp_path / "config.json"), 1)


@pytest.mark.parametrize("name", ["absent.json", "conf", "."])
def test_a_configuration_that_is_not_there(name):
    with pytest.raises(sw.ConfigError, match="cannot be opened"):
        configure(name, 1)


def test_two_batch_sizes_give_the_third():
    whole = {TOTAL: 24, ROWS: 3, COUNT: 4}
    cases = [({key: value for key, value in whole.items() if key != left}, (3, 4)) for left in (*whole, None)]
    for sizes, expected in [*cases, ({TOTAL: 24}, (12, 1)), ({ROWS: 3}, (3, 1))]:
        parsed = configure(sizes, 2)
        assert (parsed.micro_batch_size, parsed.microbatches) == expected
    for sizes in ({COUNT: 4}, whole | {TOTAL: 12}, {TOTAL: 7}, {TOTAL: 8, ROWS: 3}, {TOTAL: 0}, {ROWS: 1, COUNT: 0}):
        with pytest.raises(AssertionError, match="batch size"):
            configure(sizes, 2)


@pytest.mark.parametrize(
    ("settings", "error", "text"),
    [
        ({TOTAL: "auto"}, TypeError, "Trainer"),
        ({"gradient_clipping": "auto"}, TypeError, "gradient_clipping"),
        ({"optimizer": {"type": "SGD", "params": {"nesterov": "False,"}}}, TypeError, "optimizer.params.nesterov"),
        ({"optimizer": {"params": {"lr": 1}}}, TypeError, "optimizer.type is missing"),
        ({"gradient_clipping": None}, TypeError, "gradient_clipping is None"),
        ({"gradient_clipping": math.nan}, TypeError, "gradient_clipping is nan"),
        ({COUNT: math.inf}, TypeError, f"{COUNT} is inf"),
        ({"scheduler": None}, TypeError, "scheduler is None"),
        ({"fp16": {"enabled": True, "loss_scale": None}}, TypeError, "fp16.loss_scale is None"),
        ({"optimizer": {"type": "Adam", "params": {"lr": None}}}, TypeError, "optimizer.params.lr is None"),
        ({"optimizer": {"type": "Lion", "params": {"lr": math.inf}}}, TypeError, "optimizer.params.lr is inf"),
        ({"optimizer": {"type": "Lion", "params": {"lr": "NaN,"}}}, TypeError, "optimizer.params.lr is 'NaN,'"),
        ({"optimizer": {"type": "Lamb", "params": {"betas": [0.9, math.nan]}}}, TypeError, "optimizer.params.betas"),
        ({"zero_optimization": {"offload_optimizer": {"device": "disk"}}}, ValueError, "offload_optimizer.device"),
        ({"fp16": {"enabld": True}}, ValueError, "fp16.enabld"),
        ({"fp16": {"enabled": True}, "bfloat16": {"enabled": True}}, AssertionError, "Both"),
        ({"zero_optimization": {"stage": 2}}, AssertionError, "shard="),
        ({"amp": {"enabled": True}, "sparse_attention": {"mode": "fixed"}}, ValueError, "amp, sparse_attention"),
        ({"curriculum_learning": {"enabled": True}}, ValueError, "curriculum_learning"),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, ValueError, "zero_quantized_gradients"),
        ({"communication_data_type": "fp16"}, ValueError, "communication_data_type"),
        ({"gradient_allreduce_op": "sum"}, ValueError, "gradient_allreduce_op"),
        ({"optimizer": {"type": "Adam", "params": {"max_grad_norm": 1}}}, ValueError, "gradient_clipping"),
        ({"optimizer": {"type": "Adam", "params": {"bias_correction": False}}}, ValueError, "bias"),
        ({"optimizer": {"type": "Adam", "params": {"rate": 1}}}, ValueError, "Correct optimizer.params"),
        ({"optimizer": {"type": "Muon", "params": {"per_head_muon": True}}}, ValueError, "per_head_muon"),
        ({"optimizer": {"type": "OneBitAdam"}}, ValueError, "not supported"),
        ({"optimizer": {"type": "sgd"}}, ValueError, "exact name"),
        ({"optimizer": {"type": "SGD"}, "scheduler": {"type": "warmup"}}, AssertionError, "WarmupLR"),
    ],
)
def test_settings_that_are_refused(settings, error, text):
    with pytest.raises(error, match=text) as raised:
        parsed = config(**settings)
        make_scheduler(None, parsed, make_optimizer(None, parsed, nn.Linear(1, 1), None))
    assert isinstance(raised.value, sw.ConfigError)


def test_settings_that_change_no_result():
    zero = {"stage": "auto", "stage3_prefetch_bucket_size": "auto", "offload_optimizer": {"device": "none"}}
    fp16 = {"enabled": True, "hysteresis": "auto"}
    parsed = config(mine=1, amp={"enabled": False, "opt_level": "O1"}, zero_optimization=zero, fp16=fp16)
    assert (parsed.zero_stage, parsed.loss_scale) == (0, sw.LossScale(2**16, window=1000, hysteresis=2))
    with pytest.warns(UserWarning, match="no effect.*tensorboard"):
        config(tensorboard={"enabled": True})


def test_values_that_mean_no_limit_or_the_default():
    assert {config(gradient_clipping=value).clip_norm for value in (0, -1, False, math.inf)} == {0}
    assert optimizer("Lamb", nn.Linear(1, 1), max_coeff=math.inf).defaults["max_coeff"] == math.inf
    adam = optimizer("Adam", nn.Linear(1, 1), torch_adam=True, foreach=None, lr=0.5)
    warmup = config(scheduler={"type": "WarmupLR", "params": {"warmup_max_lr": None}})
    assert make_scheduler(None, warmup, adam).max_lrs == [0.5]


def test_the_settings_that_offload_the_optimizer():
    offloading = [{"cpu_offload": True}, *({"offload_optimizer": {"device": device}} for device in ("cpu", "nvme"))]
    staying = [{}, {"offload_optimizer": None}, {"offload_optimizer": {"pin_memory": True}}]
    found = [config(zero_optimization={"stage": 1} | zero).offload_optimizer for zero in offloading + staying]
    assert found == [True] * 3 + [False] * 3


def test_partitions():
    assert [partition_balanced(weights, 2) for weights in ([5, 0, 5, 0], [1, 1, 1])] == [[0, 2, 4], [0, 2, 3]]
    assert (partition_uniform(7, 3), partition_balanced([9, 1], 4)) == ([0, 3, 5, 7], [0, 1, 2, 2, 2])
    layers = [nn.Linear(9, 9).requires_grad_(False), LayerSpec(nn.Linear, 2, 2), torch.relu, nn.ReLU(), nn.Linear(2, 2)]
    assert [*map(trainable_elements, layers)] == [0, 6, 0, 0, 6]
    find = functools.partial(positions_of_type, layers)
    assert [partition(method, 5, 2, list, find) for method in ("Uniform", "type:relu$")] == [[0, 3, 5]] * 2
    for method, error in (("type:conv", RuntimeError), ("profile", NotImplementedError)):
        with pytest.raises(error):
            partition(method, 5, 2, list, find)
    with pytest.raises(RuntimeError, match="subclass"):
        LayerSpec(int)


def test_topologies():
    assert PipeDataParallelTopology(num_pp=2, num_dp=3).get_axis_comm_lists("pipe") == [[0, 3], [1, 4], [2, 5]]
    topology = PipeModelDataParallelTopology(2, 3, 4)
    assert topology.get_rank(pipe=1, data=2, model=1) == (1 * 4 + 2) * 3 + 1
    assert (topology.get_coord(19).data, topology.world_size(), topology.get_dim("other")) == (2, 24, 0)
    assert topology.filter_match(pipe=0, model=2) == [2, 5, 8, 11]
    with pytest.raises(ValueError, match="filter_match"):
        topology.get_rank(pipe=0)


def stepped(factory, steps=3):
    """Return the weights of a layer after some steps on seeded gradients."""
    torch.manual_seed(0)
    layer = nn.Linear(5, 3)
    optim = factory(layer)
    for _ in range(steps):
        for parameter in layer.parameters():
            parameter.grad = torch.randn_like(parameter)
        optim.step()
    return layer.state_dict()


@pytest.mark.parametrize(
    ("name", "params", "kind", "decay"),
    [
        ("adam", {}, torch.optim.AdamW, 0),
        ("Adam", {"weight_decay": 0.3}, torch.optim.AdamW, 0.3),
        ("Adam", {"weight_decay": 0.3, "adam_w_mode": False}, torch.optim.Adam, 0.3),
        ("ADAMW", {"weight_decay": 0.3, "adam_w_mode": False}, torch.optim.AdamW, 0.3),
        ("Adam", {"torch_adam": True}, torch.optim.AdamW, 0.01),
        ("adagrad", {}, torch.optim.Adagrad, 0),
        ("RMSprop", {}, torch.optim.RMSprop, 0),
    ],
)
def test_optimizers_that_torch_has(name, params, kind, decay):
    expected = stepped(lambda layer: kind(layer.parameters(), weight_decay=decay))
    assert_close(stepped(lambda layer: optimizer(name, layer, **params)), expected)


def test_lamb_and_lion():
    def after(name, gradients, **params):
        layer = nn.Linear(2, 1, bias=False)
        layer.weight.data = torch.tensor([[3.0, 4.0]])
        optim = optimizer(name, layer, lr=0.1, betas=[0.5, 0.75], **params)
        for gradient in gradients:
            layer.weight.grad = torch.tensor([gradient])
            optim.step()
        return layer.weight[0].tolist()

    # Lamb's first direction is the gradient's sign, and its step a tenth of the weight's length.
    assert after("Lamb", [[1.0, -9.0]]) == pytest.approx([3 - 0.5 / 2**0.5, 4 + 0.5 / 2**0.5])
    assert after("lamb", [[1.0, -9.0]], max_coeff=2) == pytest.approx([2.8, 4.2])
    # Lion's momentum is 1 after the first step, which outweighs -0.9 and not -1.1.
    assert after("Lion", [[4.0, 4.0], [-0.9, -1.1]], weight_decay=1) == pytest.approx([2.24, 3.25])


def test_muon():
    weights = stepped(lambda layer: optimizer("muon", layer, muon_lr=0.1, adam_lr=0.01))
    matrix = stepped(lambda layer: torch.optim.Muon([layer.weight], 0.1, weight_decay=0))
    vector = stepped(lambda layer: torch.optim.Adam([layer.bias], 0.01, (0.9, 0.95), 1e-10))
    assert_close(weights["weight"], matrix["weight"], rtol=0, atol=5e-3)  # torch's orthogonalizes in bf16
    assert_close(weights["bias"], vector["bias"])


@pytest.mark.parametrize(
    ("name", "params", "rates"),
    [
        ("WarmupLR", {"warmup_num_steps": 3}, [0, 0, math.log(2, 3), 1, 1]),
        ("WarmupLR", {"warmup_num_steps": 1, "warmup_type": "linear", "warmup_min_lr": 0.5}, [0.5, 0.5, 0.75, 1]),
        ("WarmupDecayLR", {"warmup_num_steps": 2, "total_num_steps": 4}, [0, 0, 1e-3, 1e-3, 5e-4, 0, 0]),
        ("WarmupCosineLR", {"warmup_num_steps": 2, "total_num_steps": 4}, [0, 0, 1, 0.50005, 1e-4, 1e-4]),
        ("LRRangeTest", {"lr_range_test_step_size": 2, "lr_range_test_staircase": True}, [1e-3, 1e-3, 2e-3, 2e-3]),
        ("StepLR", {"step_size": 2}, [1, 1, 0.1]),
        (
            "OneCycle",
            {
                "cycle_min_lr": 1,
                "cycle_max_lr": 3,
                "cycle_first_step_size": 2,
                "decay_step_size": 1,
                "decay_lr_rate": 1,
            },
            [1, 2, 3, 2, 1, 1 / 2, 1 / 3],
        ),
    ],
)
def test_schedulers(name, params, rates):
    optim = optimizer("Adam", nn.Linear(1, 1), lr=1)
    scheduler = make_scheduler(None, config(scheduler={"type": name, "params": params}), optim)
    for rate in rates:
        assert optim.param_groups[0]["lr"] == pytest.approx(rate) == scheduler.get_last_lr()[0]
        optim.step()
        scheduler.step()


def test_one_cycle_moves_momentum_the_other_way():
    optim = optimizer("Adam", nn.Linear(1, 1))
    momenta = []
    scheduler = schedulers.OneCycle(optim, 1, 3, cycle_first_step_size=2)
    for _ in range(4):
        scheduler.step()
        momenta.append(optim.param_groups[0]["betas"][0])
    assert momenta == pytest.approx([0.85, 0.8, 0.85, 0.9])


def test_a_checkpoint_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"client": Trap()}, tmp_path / "file.pt")
    with pytest.raises(sw.ConfigError, match="mkdir, which could run code"):
        layout.read(tmp_path / "file.pt")
    assert not (tmp_path / "sprung").exists()


def test_a_checkpoint_that_is_cut_short_or_newer(tmp_path):
    torch.save({"stagewise": {"version": 2}}, file := tmp_path / "file.pt")
    with pytest.raises(sw.ConfigError, match="Upgrade"):
        layout.read(file)
    for size in (200, 0):
        os.truncate(file, size)
        with pytest.raises(sw.ConfigError, match="damaged"):
            layout.read(file)
