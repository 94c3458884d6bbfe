"""transformers' and TRL's trainers on a pipeline that one process drives, against the unmodified ones."""

import pytest
from trainers import KINDS, assert_same_outcome, outcome, trainer_for

INLINE = {"launch": "inline"}


def check(kind, folder, options=INLINE, tolerance=2e-5, **settings):
    expected = outcome(trainer_for(kind, folder / "plain", **settings))
    trainer = trainer_for(kind, folder / "piped", options, **settings)
    assert_same_outcome(outcome(trainer), expected, tolerance)
    return trainer


@pytest.mark.parametrize("kind", KINDS)
def test_on_worker_processes(kind, tmp_path):
    check(kind, tmp_path, {})


@pytest.mark.parametrize("kind", ["language", "subclass", "sft", "dpo", "grpo"])
def test_with_lora_and_gradient_checkpointing(kind, tmp_path):
    check(kind, tmp_path, lora=True, gradient_checkpointing=True)
