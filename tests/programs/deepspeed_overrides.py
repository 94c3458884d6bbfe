"""`deepspeed_overrides.py FOLDER`, in one process, replaces each name that DeepSpeed uses, and prints what passed."""

import contextlib
import functools
import sys
from unittest import mock

import deepspeed
import deepspeed_model as model
import pytest
import torch
from deepspeed.pipe import DualPipeVModule, LayerSpec, PipelineModule
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.pipe.topology import PipelineParallelGrid, ProcessTopology
from deepspeed_names import CALLED, names

from stagewise.compat.deepspeed import guards
from stagewise.compat.overrides import OverrideError

CYCLE = {"scheduler": {"type": "OneCycle", "params": {"cycle_min_lr": 0.01, "cycle_max_lr": 0.1}}}
LION = {"optimizer": {"type": "Lion"}}


def listed(table):
    return " ".join(table).split()


def refused(name):
    return pytest.raises(OverrideError, match=rf"replace[sd] [\w.]+\.{name}, which .* would ignore\. \w")


def check_each_unused_or_fixed_name_is_refused():
    engine = model.engine(LION | CYCLE | {"zero_optimization": {"stage": 1}}, num_stages=1)
    for target, unused, fixed in (
        (engine, guards.ENGINE_UNUSED, guards.ENGINE_FIXED),
        (engine.module, guards.MODULE_UNUSED, guards.MODULE_FIXED),
        (engine.grid, guards.GRID_UNUSED, guards.GRID_FIXED),
        (engine.optimizer, guards.WRAPPER_UNUSED | guards.KERNEL_UNUSED, guards.WRAPPER_FIXED),
        (engine.lr_scheduler, guards.SCHEDULER_UNUSED, {}),
    ):
        data = model.microbatches(0)
        for name in listed(unused):
            with mock.patch.object(type(target), name, print, create=True), refused(name):
                engine.train_batch(data)
        for name in listed(unused) + listed(fixed):
            with mock.patch.dict(vars(target), {name: mock.MagicMock()}), refused(name):
                engine.train_batch(data)
    assert engine.train_batch(data).isfinite()


def check_each_call_refuses():
    engine = model.engine(LION, num_stages=1)
    engine.save_checkpoint(sys.argv[1])
    engine._take_model_step = print
    for call, argument in (
        (engine.eval_batch, None),
        (engine.save_checkpoint, "."),
        (engine.load_checkpoint, sys.argv[1]),
    ):
        with refused("_take_model_step"):
            call(argument)
    with refused("_index_tied_modules"):
        type("Custom", (PipelineModule,), {"_index_tied_modules": print})(model.specs(), 1)
    with pytest.raises(AttributeError, match=r"_exec_schedule is not covered.*sw\.Schedule"):
        engine._exec_schedule(None)


def check_edits_of_the_configuration_count_as_in_the_original():
    """DeepSpeed reads its settings once, but makes a later optimizer from the program's own dict of "params"."""
    engine = model.engine({"optimizer": {"type": "SGD", "params": {"lr": 0.1}}}, num_stages=1)
    engine.config["gradient_clipping"] = 0.5
    engine.config["optimizer"]["params"]["lr"] = 0.2
    model.train(engine, 1)
    assert (engine.gradient_clipping(), engine.get_lr()) == (0, [0.1, 0.1])
    engine._configure_optimizer(None, list(engine.module.parameters()))
    assert engine.get_lr() == [0.2]
    engine.save_checkpoint(sys.argv[1])
    assert engine.load_checkpoint(sys.argv[1])[1]["ds_config"]["gradient_clipping"] == 0.5


def check_patches_of_modules_are_refused():
    for module, name in (
        (deepspeed.runtime.engine, "clip_grad_norm_"),
        (deepspeed.runtime.utils, "partition_balanced"),
        (deepspeed.comm, "all_reduce"),
        (deepspeed.checkpointing, "checkpoint"),
        (deepspeed, "PipelineEngine"),
    ):
        with refused(name):
            setattr(module, name, print)
    with mock.patch.object(deepspeed, "initialize", print):  # Only the program itself looks this one up.
        assert deepspeed.initialize is print


def check_each_override_that_is_not_refused_is_called():
    def spy(kind, name, method):
        @functools.wraps(method)
        def spying(*args, **kwargs):
            called[kind].add(name)
            return method(*args, **kwargs)

        return spying

    classes = {
        "engine": [deepspeed.PipelineEngine],
        "module": [DualPipeVModule],
        "grid": [PipelineParallelGrid],
        "topology": [ProcessTopology],
        "scheduler": [lr_schedules.WarmupLR, lr_schedules.WarmupCosineLR, lr_schedules.OneCycle],
        "spec": [LayerSpec],
    }
    called = {kind: set() for kind in classes}
    with contextlib.ExitStack() as stack:
        for kind, owners in classes.items():
            for owner in owners:
                for name in names(CALLED, kind) & set(dir(owner)):
                    stack.enter_context(mock.patch.object(owner, name, spy(kind, name, getattr(owner, name))))
        cosine = {"scheduler": {"type": "WarmupCosineLR", "params": {"total_num_steps": 9}}}
        for schedule, method in ((CYCLE, "parameters"), (model.WARMUP, "type:linear"), (cosine, "uniform")):
            options = {"loss_fn": model.loss, "partition_method": method, "activation_checkpoint_interval": 1}
            module = DualPipeVModule(model.specs(), 1, **options)
            rows = [(x[0], y[0]) for (x, y), _ in zip(model.microbatches(0), range(6), strict=False)]
            config = model.SIZES | model.ADAM | schedule
            engine = deepspeed.initialize(model=module, config=config, training_data=rows)[0]
            engine.train_batch()
            engine.eval_batch(model.microbatches(0))
            engine.save_checkpoint(sys.argv[1])
            engine.load_checkpoint(sys.argv[1])
        engine.get_lr()
        engine.compile("eager")
    assert called == {kind: names(CALLED, kind) for kind in classes}


if __name__ == "__main__":
    model.start()
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
            print("passed", name)
    torch.distributed.destroy_process_group()
