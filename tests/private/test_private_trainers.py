"""One test for each private name that the trainers' integrations use."""

import inspect
import warnings

import lightning as L
import lightning_runs
import pytest
import torch
import transformers
from accelerate import Accelerator
from lightning.fabric.plugins.environments import LightningEnvironment
from processes import job, write
from torch import nn

from stagewise import private
from stagewise.integrations.transformers.trainer import PipelinedTrainer


def test_set_child_table():
    module, child = nn.Module(), nn.Linear(1, 1)
    private.set_child_table(module, {"child": child})
    assert module.child is child


def test_note_optimizer_step():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    private.note_optimizer_step(optimizer)
    with warnings.catch_warnings(action="error"):
        scheduler.step()


def test_the_arguments_device_and_gpus(tmp_path):
    args = transformers.TrainingArguments(tmp_path, use_cpu=True)
    private.transformers.set_device(args, torch.device("meta"))
    assert args.device.type == "meta"
    args._n_gpu = 4
    assert args.train_batch_size == 32
    private.transformers.use_one_gpu(args)
    assert args.train_batch_size == 8


def test_note_prepared():
    accelerator, model = Accelerator(cpu=True), nn.Linear(1, 1)
    private.transformers.note_prepared(accelerator, model)
    assert accelerator._models == [model]
    assert "accelerator._models" in inspect.getsource(transformers.Trainer.evaluation_loop)


@pytest.mark.parametrize(
    "name",
    [
        *("_move_model_to_device", "_save_optimizer_and_scheduler", "_save_rng_state"),
        *("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_best_model"),
    ],
)
def test_the_trainer_calls_the_methods_that_are_overridden(name):
    assert name in vars(PipelinedTrainer) and f"self.{name}(" in inspect.getsource(transformers.Trainer)


def test_lightnings_launcher():
    assert private.lightning.subprocess_launcher(LightningEnvironment(), 4, 1).num_processes == 4


def test_is_accumulating(tmp_path):
    class Noting(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            seen.append(private.lightning.is_accumulating(trainer))

    seen = []
    lightning_runs.outcome(lightning_runs.trainer_for(tmp_path, callbacks=[Noting()], max_epochs=1))
    assert seen == [True, True, False, True, True, False, True, False]


def test_placement():
    module = L.LightningModule()
    vars(module).update(private.lightning.placement("a trainer", torch.device("meta")))
    assert (module.trainer, module.device.type) == ("a trainer", "meta")


def test_lightnings_all_reduce(tmp_path):
    source = """
        import torch, torch.distributed as dist
        from stagewise import private

        dist.init_process_group("gloo")
        assert private.lightning.all_reduce(torch.tensor(float(dist.get_rank())), "mean") == 0.5
    """
    job(write(tmp_path, source), 2)
