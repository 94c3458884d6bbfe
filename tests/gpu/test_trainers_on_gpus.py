"""The trainers on a pipeline of GPUs, against the unmodified ones on the CPU."""

import lightning_runs
import pytest
import torch
import trainers

import stagewise as sw

ON_GPUS = {"launch": "inline", "device": "cuda", "ranks": 2}


@pytest.mark.parametrize("kind", ["subclass", "sft", "dpo", "grpo"])
def test_a_trainer(kind, tmp_path):
    expected = trainers.outcome(trainers.trainer_for(kind, tmp_path / "plain"))
    piped = trainers.trainer_for(kind, tmp_path / "piped", ON_GPUS, use_cpu=False, optim="adamw_torch")
    assert piped.args.device.type == "cuda"
    trainers.assert_same_outcome(trainers.outcome(piped), expected, tolerance=2e-4)
    assert piped.pipe.on_ranks(lambda modules, _: next(modules.parameters()).is_cuda) == [True, True]


def test_a_trainer_skips_the_steps_that_overflow_in_fp16(tmp_path):
    options = ON_GPUS | {"loss_scale": sw.LossScale(initial=2.0**40)}
    trainer = trainers.trainer_for("language", tmp_path, options, use_cpu=False, fp16=True, optim="adamw_torch")
    weights, logs = trainers.outcome(trainer)
    assert {log["learning_rate"] for log in logs if "learning_rate" in log} == {0}  # the warm-up has not begun
    torch.testing.assert_close(weights, dict(trainers.llama().state_dict()), rtol=0, atol=0)
    assert trainer.pipe.loss_scale == 2.0**36


def test_lightning(tmp_path):
    expected = lightning_runs.outcome(lightning_runs.trainer_for(tmp_path / "plain"))
    trainer = lightning_runs.trainer_for(tmp_path / "piped", ON_GPUS, accelerator="cuda", devices=1)
    lightning_runs.assert_same_outcome(lightning_runs.outcome(trainer), expected, tolerance=1e-7)
    assert trainer.strategy.pipe.on_ranks(lambda modules, _: next(modules.parameters()).is_cuda) == [True, True]
