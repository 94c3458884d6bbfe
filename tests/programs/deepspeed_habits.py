"""`deepspeed_habits.py FILE`, on 4 processes, does what real projects do to DeepSpeed, and records the results.

It runs on the original and on the adapter alike. To renew the original's record:

    torchrun --standalone --nproc-per-node 4 tests/programs/deepspeed_habits.py tests/data/deepspeed-0.20.3.json
"""

import argparse
import json
import logging
import logging.handlers
import math
import sys
from pathlib import Path
from unittest import mock

import deepspeed
import deepspeed_model as model
import torch
import torch.distributed as dist
from deepspeed.pipe import DualPipeVModule, LayerSpec, PipelineModule
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.pipe.engine import PipelineEngine
from deepspeed.runtime.pipe.topology import PipeDataParallelTopology
from deepspeed.utils.logging import log_dist, logger
from torch import nn

OPTIONS = {"num_stages": 2, "loss_fn": model.loss, "seed_layers": True, "seed_fn": torch.manual_seed}
HABITS = []


def habit(function):
    HABITS.append(function)
    return function


def build(kind=PipelineModule, layers=None, **options):
    return kind(layers or model.specs(), **OPTIONS | {"partition_method": "uniform"} | options)


def sgd(parameters, lr=0.3):
    return torch.optim.SGD(parameters, lr, momentum=0.5)


def start(module=None, optimizer=sgd, **settings):
    return deepspeed.initialize(model=module or build(), optimizer=optimizer, config=model.SIZES | settings)[0]


def data(engine):
    return model.microbatches(engine.grid.get_data_parallel_rank(), engine.global_steps)


def trained(engine, steps=2, batches=None):
    """Return the losses of some steps, and then the first numbers of each weight."""
    batches = batches or data(engine)
    losses = [engine.train_batch(batches).item() for _ in range(steps)]
    return [losses, [weight.flatten()[:2].tolist() for weight in engine.module.parameters()]]


def outcome(call):
    """Return the result, or "ValueError" for any kind of that."""
    try:
        return call()
    except ValueError:
        return "ValueError"


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(model.WIDTH, model.WIDTH)

    def forward(self, x):
        return x * self.linear(x).sigmoid()


def with_middle(*layers):
    first, *_, last = model.specs()
    return [first, *layers, last]


@habit
def the_local_rank_in_the_arguments():
    arguments = argparse.Namespace(local_rank=-1)
    deepspeed.initialize(arguments, build(), sgd, config=model.SIZES)
    return arguments.local_rank


@habit
def an_optimizer_assigned_to_an_engine_without_one():
    engine = start(optimizer=None)
    engine.optimizer = sgd(engine.module.parameters())
    return trained(engine)


@habit
def an_optimizer_configured_later():
    engine = start(optimizer=None)
    engine._configure_optimizer(sgd, [weight for weight in engine.module.parameters() if weight.ndim > 1])
    engine.lr_scheduler = torch.optim.lr_scheduler.StepLR(engine.optimizer, 1, 0.5)
    return [engine.get_lr(), trained(engine), engine.get_lr()]


@habit
def optimizers_that_take_turns():
    engine = start()
    optimizers = [sgd(engine.module.parameters(), 0.0), engine.optimizer, sgd(engine.module.parameters(), 0.1)]
    results = []
    for engine.optimizer in optimizers * 2:
        results += trained(engine, 1)[0]
    return [results, trained(engine, 1)]


@habit
def an_optimizer_replaced_on_one_stage():
    engine = start(build(layers=[LayerSpec(nn.Embedding, model.WORDS, 4), LayerSpec(nn.Linear, 4, model.WORDS)]))
    trained(engine, 1)
    if engine.is_last_stage():
        engine.optimizer = sgd(engine.module.parameters(), 0.0)
    return trained(engine)


@habit
def the_wrapper_of_zero():
    engine = start(optimizer=torch.optim.Adam, zero_optimization={"stage": 1})
    wrapper = inner = engine.optimizer
    while hasattr(inner, "optimizer"):
        inner = inner.optimizer
    inner.param_groups[0]["lr"] = 0.05
    return [
        isinstance(inner, torch.optim.Adam),
        trained(engine),
        wrapper.overflow,
        wrapper.cur_scale == wrapper.loss_scale,
    ]


@habit
def a_clipping_method_that_is_patched():
    calls = []
    engine = start(gradient_clipping=1.0)
    owner = deepspeed.runtime.engine.DeepSpeedEngine
    with mock.patch.object(owner, "clip_fp32_gradients", lambda _: calls.append(1), create=True):
        trained(engine)
    return len(calls)


@habit
def an_engine_with_a_schedule_of_its_own():
    class Custom(PipelineEngine):
        def _exec_schedule(self, schedule):
            super()._exec_schedule(schedule)

    return trained(own_engine(Custom))


@habit
def an_engine_subclass():
    class Custom(PipelineEngine):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self._settings = self._driver = self._report = "the subclass's own"

        def _next_batch(self):
            inputs, labels = super()._next_batch()
            return inputs.flip(1), labels

    return trained(own_engine(Custom))


def own_engine(kind):
    module = build()
    settings = DeepSpeedConfig(model.SIZES, module.mpu())
    return kind(args=None, model=module, optimizer=sgd, mpu=module.mpu(), config=model.SIZES, config_class=settings)


@habit
def a_module_subclass():
    class Custom(PipelineModule):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self._seed = self._run_layers = self.ties = self.local_modules = "the subclass's own"

        def _find_layer_type(self, layername):
            return [0, 1]

        def get_additional_losses(self):
            return {"forwards": torch.tensor(float(self.micro_offset))}

        def _build(self):
            super()._build()
            for weight in self.parameters():
                weight.data.mul_(0.5)

    engine = start(build(Custom, partition_method="type:anything"))
    return [list(map(int, engine.module.parts)), trained(engine), engine.get_additional_losses()["forwards"].item()]


@habit
def processes_in_an_order_of_their_own():
    topology = PipeDataParallelTopology(2, 2)
    topology.mapping = dict(zip(topology.mapping, [0, 1, 3, 2], strict=True))
    layers = [LayerSpec(nn.Embedding, model.WORDS, 4), LayerSpec(nn.Linear, 4, model.WORDS)]
    engine = start(build(layers=layers, topology=topology))
    return [engine.stage_id, engine.grid.get_data_parallel_rank(), trained(engine)]


def compilations(compile):
    """Count the graphs that are compiled and the calls that run them, in three steps."""
    graphs, calls = [], []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return lambda *inputs: calls.append(1) or graph(*inputs)

    torch.compiler.reset()
    module = build(layers=with_middle(LayerSpec(Gated), LayerSpec(Gated)), seed_layers=False)
    engine = compile(module, backend)
    for _ in range(3):
        trained(engine, 1)
    return [len(graphs), len(calls)]


@habit
def a_compiled_module():
    return compilations(lambda module, backend: module.compile(backend=backend) or start(module))


@habit
def a_compiled_engine():
    return compilations(lambda module, backend: (engine := start(module)).compile(backend) or engine)


@habit
def a_batch_function_that_leaves_a_value_for_a_layer():
    current, seen = {}, []

    def unpack(item):
        current["index"], batch = item
        return batch

    def note(x):
        seen.append(current["index"])
        return x

    engine = start(build(layers=with_middle(note, note)))
    engine.set_batch_fn(unpack)
    engine.train_batch(enumerate(data(engine)))
    engine.eval_batch(enumerate(data(engine), 10))
    return seen


@habit
def data_from_the_global_generator():
    def draw(_):
        words = torch.randint(model.WORDS, (model.ROWS, 5))
        return words[:, :-1], words[:, 1:]

    engine = start(build(seed_layers=False))
    engine.set_batch_fn(draw)
    torch.manual_seed(engine.grid.get_data_parallel_rank())
    return [trained(engine), torch.rand(()).item()]


@habit
def noise_in_evaluation():
    module = build(layers=with_middle(lambda x: x + torch.randn_like(x), lambda x: x * torch.rand_like(x)))
    module.seed_layers = False
    engine, losses = start(module, lambda parameters: sgd(parameters, 0.0)), []
    for _ in range(2):
        torch.manual_seed(5)
        losses += [engine.eval_batch(model.microbatches(0)).item() for _ in range(2)]
        trained(engine, 1)
    assert losses[:2] == losses[2:] and losses[0] != losses[1]
    return losses


@habit
def labels_of_the_programs_own_class():
    class Labels(dict):
        def words(self):
            return self["words"]

    engine = start(build(loss_fn=lambda output, labels: model.loss(output, labels.words())))
    return trained(engine, batches=((x, Labels(words=y)) for x, y in data(engine)))


@habit
def tuples_of_one_tensor_under_checkpointing():
    class Wrapping(Gated):
        def forward(self, x):
            return (super().forward(x),)

    layers = with_middle(*[LayerSpec(Wrapping)] * 4)
    engine = start(build(layers=layers, activation_checkpoint_interval=1, checkpointable_layers=["Wrapping"]))
    return [trained(engine), engine.eval_batch(data(engine)).item()]


@habit
def settings_that_mean_off():
    off = [{"gradient_clipping": value} for value in (-1, False, math.inf)]
    off += [{"hybrid_engine": {"max_out_tokens": 512}, "data_efficiency": {"seed": 1}}]
    off += [{"train_batch_size": None, "steps_per_print": None, "bf16": None, "communication_data_type": None}]
    return [trained(start(**settings))[0] for settings in off]


@habit
def an_offloaded_optimizer():
    zero = {"stage": 1, "offload_optimizer": {"device": "cpu", "pin_memory": False}}
    return trained(start(optimizer=torch.optim.Adam, zero_optimization=zero, zero_force_ds_cpu_optimizer=False))


@habit
def dualpipe_v():
    engine = start(build(DualPipeVModule, seed_layers=True), gradient_accumulation_steps=5)
    places = [list(map(int, engine.module.parts)), engine.num_stages, engine.is_first_stage(), engine.is_last_stage()]
    return [places, list(engine.module.state_dict()), trained(engine), engine.eval_batch(data(engine)).item()]


@habit
def small_names():
    records = logging.handlers.BufferingHandler(10)
    with mock.patch.object(logger, "handlers", [records]):
        log_dist("below the level", ranks=[0])
        deepspeed.utils.set_log_level_from_string("INFO")
        for ranks in ([1], [-1], None):
            deepspeed.utils.log_dist(f"100% for {ranks}", ranks=ranks)
        deepspeed.utils.set_log_level_from_string("warning")
    deepspeed.checkpointing.configure(None, partition_activations=False)
    deepspeed.checkpointing.reset()
    deepspeed.runtime.utils.see_memory_usage("not forced")
    with deepspeed.zero.Init(enabled=False):
        engine = start()
    engine.set_has_attention_mask(False)
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters()), modifier_rank=0):
        flags = [engine.wall_clock_breakdown(), engine.is_gradient_accumulation_boundary()]
    found = [int(deepspeed.get_accelerator().current_device()), engine.module._find_layer_type("norm|TANH")]
    return [[record.getMessage() for record in records.buffer], flags, found]


@habit
def the_edges_of_the_schedulers():
    class Squared(lr_schedules.WarmupDecayLR):
        def _get_gamma(self):
            return super()._get_gamma() ** 2

    def adam():
        return torch.optim.Adam([torch.zeros(1)])

    cycle = lr_schedules.OneCycle(adam(), 0.01, 0.1, cycle_first_step_size=2)
    cosine = lr_schedules.WarmupCosineLR(adam(), 5, warmup_num_steps=2, warmup_min_ratio=0.1)
    squared, seen = Squared(adam(), 5, warmup_num_steps=3), []
    for _ in range(5):
        seen += [*cycle.get_mom()[0], *cycle.optimizer.param_groups[0]["betas"], cosine.get_lr_ratio()]
        seen += squared.get_lr()
        for scheduler in (cycle, cosine, squared):
            scheduler.step()
    negative = outcome(lambda: lr_schedules.OneCycle(adam(), 0.01, 0.1, cycle_second_step_size=-3))
    return [seen, negative, outcome(lambda: lr_schedules.WarmupLR(adam(), warmup_num_steps=None))]


def result_of(function):
    torch.manual_seed(0)
    try:
        return function()
    except NotImplementedError as refusal:
        return {"refused": str(refusal)}


if __name__ == "__main__":
    model.start()
    record = {}
    for function in HABITS:
        record[function.__name__] = [None] * dist.get_world_size()
        dist.all_gather_object(record[function.__name__], result_of(function))
    if dist.get_rank() == 0:
        rounded = json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.8g}"))
        lines = [f"{json.dumps(name)}: {json.dumps(results)}" for name, results in rounded.items()]
        Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
