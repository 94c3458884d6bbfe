"""A `LightningModule` under `PipelineStrategy`, against the same under Lightning's own strategies."""

import copy
import json
import warnings

import lightning as L
import lightning_runs
import pytest
import torch
import torch.nn.functional as F
from language_models import batch, build
from lightning.pytorch import callbacks
from lightning_runs import Classifier, assert_same_outcome, loader, outcome, trainer_for
from processes import job, python
from safetensors.torch import save_file
from torch import nn

import stagewise as sw
from stagewise.integrations.lightning import PipelineStrategy

INLINE = {"launch": "inline"}
pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


def check(folder, options=INLINE, module=Classifier, make_callbacks=list, tolerance=1e-9, **settings):
    expected = outcome(trainer_for(folder / "plain", callbacks=make_callbacks(), **settings), module())
    trainer = trainer_for(folder / "piped", options, callbacks=make_callbacks(), **settings)
    assert_same_outcome(outcome(trainer, module()), expected, tolerance)
    return trainer


@pytest.mark.filterwarnings("error:The accumulation batches")
def test_fit_test_and_predict_on_worker_processes(tmp_path):
    def best():
        return [callbacks.ModelCheckpoint(monitor="val_loss", mode="max"), callbacks.LearningRateMonitor()]

    plain, piped = trainer_for(tmp_path / "a", callbacks=best()), trainer_for(tmp_path / "b", {}, callbacks=best())
    assert_same_outcome(outcome(piped), outcome(plain))
    assert repr(piped.strategy.pipe) == "<Pipeline: ranks=2, launch='local'>"
    assert piped.strategy.pipe.plan.microbatches == 3
    for path in (None, "best"):
        results = [
            (trainer.test(trainer.model, loader(9), path, verbose=False), trainer.predict(trainer.model, loader(9)))
            for trainer in (plain, piped)
        ]
        torch.testing.assert_close(*results)
    saved = [torch.load(trainer.checkpoint_callback.best_model_path) for trainer in (plain, piped)]
    torch.testing.assert_close(*(checkpoint["optimizer_states"][0]["state"] for checkpoint in saved))
    loaded = Classifier.load_from_checkpoint(piped.checkpoint_callback.best_model_path)
    torch.testing.assert_close(loaded.state_dict(), saved[0]["state_dict"])
    piped.strategy.close_pipeline()


@pytest.mark.parametrize(
    "settings",
    [
        {"accumulate_grad_batches": 1},
        {"accumulate_grad_batches": 2, "devices": 3},
        {"gradient_clip_algorithm": "value", "gradient_clip_val": 0.01},
        {"precision": "64-true", "val_check_interval": 2},
    ],
    ids=str,
)
def test_settings(tmp_path, settings):
    expected = outcome(trainer_for(tmp_path / "plain", **settings | {"devices": 1}))
    assert_same_outcome(outcome(trainer_for(tmp_path / "piped", INLINE, **settings)), expected)


def test_mixed_precision(tmp_path):
    torch.set_default_dtype(torch.float32)
    check(tmp_path, precision="bf16-mixed", tolerance=1e-3, max_epochs=1)


class Unfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.blocks)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.blocks, optimizer)


class HeadFirst(Classifier):
    """Its temperature has gradients, but is not in the optimizer, and so does not count for clipping."""

    def configure_optimizers(self):
        optimizer = torch.optim.Adagrad(self.head.parameters(), lr=0.5)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}


class Clamping(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        module.head.weight.data.clamp_(-0.2, 0.2)


@pytest.mark.parametrize(
    ("module", "make_callbacks"),
    [
        (Classifier, lambda: [callbacks.EarlyStopping("val_loss", mode="max", patience=1)]),
        (Classifier, lambda: [callbacks.GradientAccumulationScheduler({0: 4, 1: 1, 2: 2})]),
        (Classifier, lambda: [callbacks.WeightAveraging()]),
        (Classifier, lambda: [Clamping()]),
        (HeadFirst, lambda: [Unfreezing()]),
    ],
    ids=["early stopping", "accumulation", "averaging", "writing weights", "unfreezing"],
)
def test_callbacks(tmp_path, module, make_callbacks):
    accumulation = 1 if isinstance(make_callbacks()[0], callbacks.GradientAccumulationScheduler) else 3
    check(tmp_path, module=module, make_callbacks=make_callbacks, max_epochs=3, accumulate_grad_batches=accumulation)


class Counting(Classifier):
    """Each step's input depends on the last step's loss."""

    scale = 1.0

    def training_step(self, batch, batch_idx):
        output = super().training_step((batch[0] * self.scale, batch[1]), batch_idx)
        self.scale = output["loss"].item()
        return output


def test_steps_that_depend_on_each_other_run_in_order(tmp_path):
    with pytest.warns(UserWarning, match="one at a time, since the step reads self.scale"):
        check(tmp_path, {}, Counting).strategy.close_pipeline()


class Hooked(Classifier):
    """Its hooks set what the next step reads, and use what the last one has left."""

    def on_train_batch_start(self, batch, batch_idx):
        self.penalty = batch_idx

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append([outputs["loss"].item(), outputs["largest"].item(), self.accuracy.compute().item()])
        self.accuracy.reset()
        self.head.bias.data.mul_(0.5)


class Printing(L.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        print(trainer.global_step, batch_idx)


class Reading(L.Callback):
    def on_before_backward(self, trainer, module, loss):
        trainer.logger.log_metrics({"read": loss.item()}, trainer.global_step)


def test_hooks_between_the_batches_see_each_step(tmp_path):
    with pytest.warns(UserWarning, match="one at a time, since Hooked.on_train_batch_start runs between"):
        check(tmp_path / "module", module=Hooked, max_epochs=1)
    with pytest.warns(UserWarning, match="one at a time, since Reading.on_before_backward runs between"):
        check(tmp_path / "callback", make_callbacks=lambda: [Reading()], max_epochs=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The accumulation")
        check(tmp_path / "harmless", make_callbacks=lambda: [Printing()], max_epochs=1)


class Skipping(Classifier):
    def training_step(self, batch, batch_idx):
        output = super().training_step(batch, batch_idx)
        return None if batch_idx in (1, 2, 6, 7) else output

    def on_train_batch_end(self, *_):
        pass


class Normalizing(Classifier):
    """It has buffers that training and validation change, and a child that a hook replaces."""

    def __init__(self):
        super().__init__()
        self.blocks[1].append(nn.BatchNorm1d(6))
        self.register_buffer("correct", torch.zeros(()), persistent=False)
        self.teacher = copy.deepcopy(self.head).requires_grad_(False)

    def forward(self, x):
        return super().forward(x) + self.teacher(x)

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.correct += (self.outputs[-1].argmax(-1) == batch[1]).sum()

    def on_validation_end(self):
        self.seen.append([self.correct.item()])
        self.correct.mul_(0.5)

    def on_train_epoch_end(self):
        self.teacher = copy.deepcopy(self.head).requires_grad_(False)


def test_steps_that_return_none(tmp_path):
    check(tmp_path, module=Skipping)


@pytest.mark.filterwarnings("error:The pipeline does not follow")
def test_buffers_and_children_with_validation_between_two_batches(tmp_path):
    check(tmp_path, module=Normalizing, val_check_interval=4)


def test_stochastic_weight_averaging_ends_with_forwards_alone(tmp_path):
    class Plain(Normalizing):
        def configure_optimizers(self):
            return torch.optim.SGD(self.blocks.parameters(), lr=0.1, momentum=0.9)

    check(tmp_path, module=Plain, make_callbacks=lambda: [callbacks.StochasticWeightAveraging(0.05, 1, 1, device=None)])


def test_the_learning_rate_finder(tmp_path):
    class Tunable(Classifier):
        lr = 0.1

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.lr)

    finder = lambda: [callbacks.LearningRateFinder(num_training_steps=14, early_stop_threshold=None)]  # noqa: E731
    Tunable.penalty = 1
    check(tmp_path, module=Tunable, make_callbacks=finder, max_epochs=5, accumulate_grad_batches=2, tolerance=1e-7)


def test_fitting_again_after_an_error_between_two_batches(tmp_path):
    class Failing(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            assert batch_idx != 4

    results = []
    for options in (None, INLINE):
        module = Classifier()
        with pytest.raises(AssertionError):
            outcome(trainer_for(tmp_path, options, callbacks=[Failing()]), module)
        results.append(outcome(trainer_for(tmp_path, options, max_epochs=1), module)[0])
    torch.testing.assert_close(*results)


class Language(L.LightningModule):
    def __init__(self):
        import peft

        super().__init__()
        torch.manual_seed(0)
        self.model = peft.get_peft_model(build("llama", checkpointing=True), peft.LoraConfig(init_lora_weights=False))

    def training_step(self, batch):
        self.log("loss", loss := self.model(**batch).loss)
        self.logger.experiment.append(batch["input_ids"].sum().item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_a_language_model_with_lora_and_gradient_checkpointing(tmp_path):
    batches, results = [batch(2, length) for length in range(8, 14)], []
    for options in (None, INLINE):
        trainer, module = trainer_for(tmp_path, options, max_epochs=1, enable_checkpointing=False), Language()
        trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
        results.append((dict(module.state_dict()), trainer.logger.logs, trainer.logger.experiment))
    assert len(results[0][2]) == 6
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("resumed_by", [None, INLINE | {"ranks": 3}], ids=["plain", "other ranks"])
def test_a_checkpoint_resumes(tmp_path, resumed_by):
    expected = outcome(trainer_for(tmp_path / "plain"), shuffle=False)
    first = trainer_for(tmp_path / "first", INLINE, max_epochs=1)
    outcome(first, shuffle=False)
    path = first.checkpoint_callback.best_model_path
    weights, _, _ = outcome(trainer_for(tmp_path / "second", resumed_by), resume=path, shuffle=False)
    torch.testing.assert_close(weights, expected[0])


def test_a_module_on_the_meta_device(tmp_path):
    def hollow():
        module = Classifier()
        for part in (module.blocks, module.head):
            part.to("meta")
        return module

    expected = outcome(trainer_for(tmp_path / "plain"), shuffle=False)
    save_file(Classifier().state_dict(), tmp_path / "weights.safetensors")
    options, path = INLINE | {"weights": tmp_path / "weights.safetensors"}, None
    for epochs in (1, 2):
        trainer = trainer_for(tmp_path / "piped", options, max_epochs=epochs)
        trainer.fit(module := hollow(), loader(30), loader(10), ckpt_path=path)
        path = trainer.checkpoint_callback.best_model_path
    assert module.head.weight.is_meta
    torch.testing.assert_close(dict(Classifier.load_from_checkpoint(path).state_dict()), expected[0])
    with pytest.raises(sw.ConfigError, match="only on the pipeline's ranks"):
        module.temperature.item()


def saved(folder, name, process=0):
    return torch.load(folder / f"{name}-{process}.pt")


@pytest.mark.timeout(400)
def test_two_replicas_are_ddp_and_resume_in_a_job_of_other_ranks(tmp_path):
    def runs(*runs):
        return [tmp_path, *map(json.dumps, runs)]

    script, ddp = lightning_runs.__file__, {"strategy": "ddp", "devices": 2}
    job(script, 2, *runs({"name": "ddp"} | ddp, {"name": "longer", "max_epochs": 3} | ddp))
    python(script, *runs({"name": "piped", "options": {"replicas": 2}}), timeout=300)  # Lightning starts 3 more
    for process in range(4):
        torch.testing.assert_close(saved(tmp_path, "piped", process)[::2], saved(tmp_path, "ddp", process % 2)[::2])
    assert_same_outcome(saved(tmp_path, "piped"), saved(tmp_path, "ddp"))
    resumed = {"name": "resumed", "options": {"replicas": 2}, "max_epochs": 3, "resume": str(tmp_path / "piped.ckpt")}
    job(script, 2, *runs(resumed))
    torch.testing.assert_close(saved(tmp_path, "resumed")[0], saved(tmp_path, "longer")[0])


def test_a_job_without_replicas_is_one_process(tmp_path):
    job(lightning_runs.__file__, 2, tmp_path, json.dumps({"name": "piped", "options": {}}))
    assert_same_outcome(saved(tmp_path, "piped"), outcome(trainer_for(tmp_path)))


class Manual(Classifier):
    automatic_optimization = False


class Iterating(Classifier):
    def training_step(self, dataloader_iter):
        pass


class Nested(Classifier):
    def __init__(self):
        super().__init__()
        self.head.metric = copy.deepcopy(self.accuracy)


class Norms(Classifier):
    def on_before_optimizer_step(self, optimizer):
        L.pytorch.utilities.grad_norm(self, 2)


class Curious(Classifier):
    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1]) * len(self.trainer.callbacks)


class Foreign(Classifier):
    def configure_optimizers(self):
        return torch.optim.SGD([*self.parameters(), nn.Parameter(torch.ones(1))])


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Manual, "manual optimization cannot work"),
        (Iterating, "cannot give training_step a dataloader_iter"),
        (Nested, "head holds both weights and a metric"),
        (Norms, "gradients are on the pipeline's ranks"),
        (Curious, "trainer.callbacks cannot be used within a pipelined step"),
        (Foreign, "1 parameters that are not the model's"),
    ],
)
def test_modules_that_are_refused(tmp_path, module, message):
    with pytest.raises(sw.ConfigError, match=message):
        outcome(trainer_for(tmp_path, INLINE), module())


def test_options_that_are_refused(tmp_path):
    with pytest.raises(sw.ConfigError, match="in charge of the clipping"):
        PipelineStrategy(clip_norm=1.0)
    with pytest.raises(sw.ConfigError, match="replicas"):
        PipelineStrategy(replica=2)
    with pytest.raises(sw.ConfigError, match="Leave out expert_parallel"):
        PipelineStrategy(replicas=2, expert_parallel=2)
    with pytest.raises(sw.ConfigError, match="sync_batchnorm"):
        trainer_for(tmp_path, {}, sync_batchnorm=True)
