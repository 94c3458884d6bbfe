"""transformers' and TRL's trainers on a pipeline that one process drives, against the unmodified ones."""

import copy
import math

import peft
import pytest
import torch
import transformers
import trl
from torch import nn
from trainers import KINDS, assert_same_outcome, llama, outcome, records, trainer_for

import stagewise as sw
from stagewise.integrations import residents
from stagewise.integrations.transformers import pipelined

INLINE = {"launch": "inline"}
pytestmark = pytest.mark.filterwarnings("error:The (accumulation batches|pipeline|hooks|original|new value)|Stage ")


def check(kind, folder, options=INLINE, tolerance=2e-5, make_inputs=dict, **settings):
    plain = trainer_for(kind, folder / "plain", inputs=make_inputs(), **settings)
    expected = outcome(plain)
    piped = trainer_for(kind, folder / "piped", options, inputs=make_inputs(), **settings)
    assert_same_outcome(outcome(piped), expected, tolerance)
    return plain, piped


def test_worker_processes_run_a_users_subclass(tmp_path):
    plain, piped = check("subclass", tmp_path, {})
    assert repr(piped.pipe) == "<Pipeline: ranks=2, launch='local'>"
    assert piped.pipe.plan.microbatches == 4
    assert piped.history == pytest.approx(plain.history, rel=1e-5)
    piped.close_pipeline()


@pytest.mark.parametrize("kind", KINDS)
def test_each_trainer_with_lora_and_gradient_checkpointing(kind, tmp_path):
    check(kind, tmp_path, INLINE | {"schedule": "zb_v"}, lora=True, gradient_checkpointing=True)


@pytest.mark.parametrize("kind", ["classifier", "subclass", "sft", "grpo"])
def test_rows_are_cut_when_there_are_too_few_batches(kind, tmp_path, monkeypatch):
    counts, run = [], sw.Pipeline.run

    def counting(pipe, step, batches, backward, **options):
        result = run(pipe, step, batches, backward=backward, **options)
        counts.extend([result.microbatches] * backward)
        return result

    monkeypatch.setattr(sw.Pipeline, "run", counting)
    check(kind, tmp_path, gradient_accumulation_steps=1, per_device_train_batch_size=4)
    assert counts == [4] * 4


def test_batches_that_cannot_be_cut_are_the_microbatches_however_few(tmp_path):
    check("dpo", tmp_path, INLINE | {"ranks": 3}, gradient_accumulation_steps=2)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("language", {"label_smoothing_factor": 0.1, "max_grad_norm": 0, "include_num_input_tokens_seen": "all"}),
        ("language", {"optim": "adafactor", "lr_scheduler_type": "cosine", "eval_on_start": True}),
        ("language", {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"}),
        ("language", {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "runtime", "max_steps": 2}),
        ("sft", {"loss_type": "dft", "padding_free": True, "max_length": None}),
        ("dpo", {"sync_ref_model": True, "ref_model_sync_steps": 2}),
        ("grpo", {"steps_per_generation": 2, "num_iterations": 1, "loss_type": "grpo", "entropy_coef": 0.1}),
    ],
    ids=str,
)
def test_settings(kind, settings, tmp_path):
    check(kind, tmp_path, **settings)


@pytest.mark.parametrize("divides_later", [False, True])
@pytest.mark.parametrize("has_filter", [True, False])
def test_the_nan_filter_replaces_only_the_batch_whose_loss_is_not_finite(has_filter, divides_later, tmp_path):
    class Spoiling(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            is_spoilt = self.state.global_step > 0 and inputs["input_ids"][0, 0] % 2 == 0
            return model(**inputs).loss + (math.nan if is_spoilt else 0)

        def training_step(self, *args, **kwargs):
            return super().training_step(*args, **kwargs) / (4 if divides_later else 1)

    settings = {"logging_nan_inf_filter": has_filter, "logging_steps": 2, "eval_strategy": "no"}
    plain, _ = check("language", tmp_path, cls=Spoiling, **settings)
    assert math.isfinite(plain.state.log_history[-1]["train_loss"]) == has_filter


def test_precomputed_reference(tmp_path):
    def from_disk():  # TRL keeps the results beside the data set's files
        return {"train_dataset": data, "eval_dataset": data}

    data = trainer_for("dpo", tmp_path).train_dataset.select_columns(["prompt", "chosen", "rejected"])
    expected = outcome(trainer_for("dpo", tmp_path, inputs=from_disk()))
    piped = trainer_for("dpo", tmp_path, INLINE, inputs=from_disk(), precompute_ref_log_probs=True)
    assert_same_outcome(outcome(piped), expected)


@pytest.mark.parametrize("kind", ["language", "sft"])
def test_mixed_precision(kind, tmp_path):
    plain, piped = (trainer_for(kind, tmp_path, options, bf16=True) for options in (None, INLINE))
    in_float32 = trainer_for(kind, tmp_path / "float32")
    # The first step's rate is 0, and until the second, the weights are still the same to the bit.
    logs = [outcome(trainer)[1][1] for trainer in (plain, piped, in_float32)]
    assert logs[1]["loss"] == pytest.approx(logs[0]["loss"], rel=1e-6)
    assert logs[1]["loss"] != pytest.approx(logs[2]["loss"], rel=1e-5)
    assert logs[1]["grad_norm"] == pytest.approx(logs[0]["grad_norm"], rel=2**-8)


@pytest.mark.parametrize("kind", ["classifier", "seq2seq", "sft"])
def test_evaluating_and_predicting_before_and_after_training(kind, tmp_path):
    results = []
    for options in (None, INLINE):
        trainer = trainer_for(kind, tmp_path, options, max_steps=2)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        with torch.no_grad():
            next(trainer.model.parameters()).mul_(2)
        prediction = trainer.predict(trainer.eval_dataset)
        results.append((before, prediction.metrics["test_loss"], prediction.predictions, prediction.label_ids))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"save_only_model": True}, {"lora": True}], ids=str)
def test_early_stopping_the_best_model_and_saving(settings, tmp_path):
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": False}
    settings |= {"save_strategy": "steps", "save_steps": 1, "eval_steps": 1, "save_total_limit": 1, "max_steps": 6}
    stopping = lambda: {"callbacks": [transformers.EarlyStoppingCallback(2)]}  # noqa: E731
    plain, piped = check("language", tmp_path, make_inputs=stopping, warmup_steps=0, **settings)
    assert piped.state.global_step == plain.state.global_step < 6
    piped.save_model(tmp_path / "saved")
    for folder in (tmp_path / "saved", piped.state.best_model_checkpoint):
        torch.testing.assert_close(loaded(folder, "lora" in settings), plain.model.state_dict())


def loaded(folder, lora):
    if lora:
        return peft.PeftModel.from_pretrained(llama(), folder).state_dict()
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


@pytest.mark.parametrize("saved_by", [None, INLINE], ids=["plain", "pipelined"])
@pytest.mark.parametrize("optim", ["adamw_torch", "schedule_free_adamw"])
def test_resuming_on_other_ranks(saved_by, optim, tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 2, "eval_steps": 1, "optim": optim}
    expected = outcome(trainer_for("language", tmp_path / "first", saved_by, **settings))
    resumed = trainer_for("language", tmp_path / "second", INLINE | {"ranks": 3}, **settings)
    weights, logs = outcome(resumed, str(tmp_path / "first" / "checkpoint-2"))
    assert_same_outcome((weights, logs[:-1]), (expected[0], expected[1][:-1]))


def test_a_plain_trainer_does_not_resume_without_the_optimizers_state(tmp_path):
    outcome(trainer_for("language", tmp_path, INLINE, save_strategy="steps", save_steps=2))
    with pytest.raises(KeyError, match="state"):
        outcome(trainer_for("language", tmp_path), str(tmp_path / "checkpoint-2"))


@pytest.mark.parametrize(("kind", "lora"), [("sft", False), ("dpo", False), ("grpo", False), ("sft", True)])
def test_a_model_given_by_name_stays_on_the_meta_device(kind, lora, tmp_path):
    expected = outcome(plain := trainer_for(kind, tmp_path / "plain", by_name=True, lora=lora))
    piped = trainer_for(kind, tmp_path / "piped", INLINE, by_name=True, lora=lora)
    assert_same_outcome(outcome(piped), expected)
    for model in filter(None, (piped.model, getattr(piped, "ref_model", None))):
        assert all(parameter.is_meta for name, parameter in model.named_parameters() if "lora" not in name)
    piped.save_model(tmp_path / "saved")
    torch.testing.assert_close(loaded(tmp_path / "saved", lora), expected[0], rtol=2e-5, atol=2e-5)
    prompt = {"input_ids": torch.tensor([[3, 4, 5]]), "max_new_tokens": 3}
    assert torch.equal(piped.model.generate(**prompt), plain.model.generate(**prompt))


def test_a_model_on_the_meta_device_with_weights(tmp_path):
    def hollow():
        with torch.device("meta"):
            return {"model": llama()}

    expected = outcome(trainer_for("language", tmp_path / "plain"))
    llama().save_pretrained(tmp_path / "base")
    with pytest.raises(sw.ConfigError, match="Give the pipeline weights="):
        trainer_for("language", tmp_path, INLINE, inputs=hollow())
    piped = trainer_for("language", tmp_path, INLINE | {"weights": tmp_path / "base"}, inputs=hollow())
    assert_same_outcome(outcome(piped), expected)


class Watching(transformers.TrainerCallback):
    """It generates, copies the model, and reads and changes weights."""

    def __init__(self):
        self.seen = []

    def on_step_end(self, args, state, control, model, **_):
        prompt = torch.tensor([[3, 4, 5]])
        self.seen.append(model.generate(prompt, max_new_tokens=3))
        self.copy = getattr(self, "copy", None) or copy.deepcopy(model)
        with torch.no_grad():
            self.seen += [model(prompt).logits, self.copy(prompt).logits, model.lm_head.weight.norm()]
            model.model.norm.weight.mul_(0.9)


def test_callbacks_see_the_current_model(tmp_path):
    trainers = check("language", tmp_path, make_inputs=lambda: {"callbacks": [Watching()]}, warmup_steps=0)
    torch.testing.assert_close(*(trainer.pop_callback(Watching).seen for trainer in trainers), rtol=1e-4, atol=1e-4)


class Following(transformers.TrainerCallback):
    """It moves the teacher towards the model."""

    def on_step_end(self, args, state, control, model, **_):
        for theirs, ours in zip(self.teacher.parameters(), model.parameters(), strict=True):
            theirs.data.lerp_(ours.data, 0.5)


@pytest.mark.parametrize("large", [0, 2**30], ids=["kept in the workers", "sent with each batch"])
def test_the_workers_follow_a_teacher(large, tmp_path, monkeypatch):
    monkeypatch.setattr(residents, "LARGE", large)
    outcomes = []
    for options in (None, INLINE if large else {}):
        trainer = trainer_for("subclass", tmp_path, options, inputs={"callbacks": [following := Following()]})
        following.teacher = trainer.teacher
        outcomes.append(outcome(trainer))
    trainer.close_pipeline()
    assert_same_outcome(*outcomes)


class Normalizing(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        logits = model(**inputs).logits
        return self.norm(logits.flatten(0, 1))[0].square().mean()


def test_a_steps_changes_to_a_module_of_the_trainer_come_back_or_are_refused(tmp_path, monkeypatch):
    def trained(options):
        trainer = trainer_for("language", tmp_path, options, cls=Normalizing, eval_strategy="no")
        trainer.norm = nn.BatchNorm1d(32, affine=False)
        trainer.train()
        return trainer.norm.state_dict()

    torch.testing.assert_close(trained(INLINE), trained(None), rtol=1e-4, atol=1e-4)
    monkeypatch.setattr(residents, "LARGE", 0)
    with pytest.raises(sw.ConfigError, match=r"changes self\.norm, which is too large"):
        trained(INLINE)


def test_a_callback_between_the_batches(tmp_path):
    class Stopping(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 2

    with pytest.warns(UserWarning, match="one at a time, since Stopping.on_substep_end"):
        check("language", tmp_path, make_inputs=lambda: {"callbacks": [Stopping()]})


def test_the_optimizer_does_not_step_with_the_models_own_gradients_afterwards(tmp_path):
    trainer = trainer_for("language", tmp_path, INLINE, max_steps=1)
    trainer.train()
    trainer.model(torch.tensor([[3, 4]])).logits.sum().backward()
    with pytest.raises(sw.ConfigError, match="steps on a pipeline"):
        trainer.optimizer.step()


@pytest.mark.filterwarnings("ignore:Stage ")
def test_kto_calls_its_reference_within_the_step(tmp_path):
    def make(text):
        return {"prompt": text(), "completion": text(), "label": len(text()) % 2 == 0}

    inputs = lambda: {"train_dataset": records(16, make), "eval_dataset": None}  # noqa: E731
    settings = {"cls": trl.KTOTrainer, "config": trl.KTOConfig, "eval_strategy": "no", "max_steps": 2}
    check("dpo", tmp_path, make_inputs=inputs, **settings)


def test_a_sequential_model_with_model_init_and_a_subclass_of_the_pipelined_class(tmp_path):
    def compute_loss(self, model, inputs, **_):
        return model(inputs["x"]).square().mean()

    weights = []
    for base in (transformers.Trainer, pipelined(transformers.Trainer, **INLINE)):
        args = transformers.TrainingArguments(
            tmp_path, use_cpu=True, max_steps=2, gradient_accumulation_steps=2, remove_unused_columns=False
        )
        trainer = type("Own", (base,), {"compute_loss": compute_loss})(
            model_init=lambda: nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))),
            args=args,
            train_dataset=[{"x": row} for row in torch.arange(128.0).view(32, 4).sin()],
        )
        for _ in range(2):
            trainer.train()
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights)


def test_training_goes_on_after_a_step_has_failed(tmp_path):
    def failing(outputs, labels, num_items_in_batch):
        return outputs.logits.square().mean() / (1 if len(calls) != 1 else int("x"))

    class Failing(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            calls.append(None)

    calls, inputs = [], {"compute_loss_func": failing, "callbacks": [Failing()]}
    trainer = trainer_for("language", tmp_path, INLINE, inputs=inputs, warmup_steps=0)
    with pytest.raises(sw.RankError, match="invalid literal"):
        trainer.train()
    assert not torch.equal(trainer.model.lm_head.weight, llama().lm_head.weight)
    calls.append(None)
    assert math.isfinite(trainer.train().training_loss)


class Rooting(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch):
        loss = self.compute_loss(model, inputs).square()
        self.accelerator.backward(loss)
        return loss.detach()


class Calling(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch):
        return model.train()(**inputs).loss


def test_a_training_step_may_use_a_single_batchs_loss_in_any_way(tmp_path):
    check("language", tmp_path, cls=Rooting, gradient_accumulation_steps=1)


@pytest.mark.parametrize(
    ("cls", "message"), [(Rooting, "on the same multiple of its loss"), (Calling, "within compute_loss have gradients")]
)
def test_training_steps_that_are_refused(cls, message, tmp_path):
    with pytest.raises(sw.ConfigError, match=message):
        trainer_for("language", tmp_path, INLINE, cls=cls).train()


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("language", "deepspeed", "config.json"),
        ("language", "fsdp", True),
        ("language", "auto_find_batch_size", True),
        ("language", "optim", "galore_adamw_layerwise"),
        ("sft", "activation_offloading", True),
        ("grpo", "use_vllm", True),
    ],
)
def test_arguments_that_are_refused_at_construction(kind, name, value, tmp_path):
    cls, config, *_ = KINDS[kind]()
    args = config(tmp_path, use_cpu=True)
    setattr(args, name, value)
    with pytest.raises(sw.ConfigError, match=f"{value if name == 'optim' else name} .*\\. "):
        pipelined(cls)(model=llama(), args=args)


def test_other_refusals(tmp_path, monkeypatch):
    with pytest.raises(sw.ConfigError, match="takes a Trainer class"):
        pipelined(trl.SFTConfig)
    with pytest.raises(sw.ConfigError, match="in charge of the optimizer"):
        pipelined(trl.SFTTrainer, optimizer=torch.optim.AdamW)
    with pytest.raises(sw.ConfigError, match="Start the script with torchrun"):
        trainer_for("language", tmp_path, {"replicas": 2})
    args = transformers.TrainingArguments(tmp_path, use_cpu=True)
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(sw.ConfigError, match="ACCELERATE_USE_FSDP"):
        pipelined(transformers.Trainer)(llama(), args)
