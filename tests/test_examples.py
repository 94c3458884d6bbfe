import functools
import runpy
import sys

import pytest
import torch
from processes import TESTS, python

import stagewise as sw
import stagewise.integrations.transformers  # before a test replaces `sw.Pipeline`, which its annotations name

EXAMPLES = TESTS.parent / "examples"


def assert_the_loss_falls(output):
    losses = [float(line.split()[1]) for line in output.splitlines() if line.startswith("loss ")]
    assert losses[-1] < 0.8 * losses[0]


def test_an_example_as_a_script():
    assert_the_loss_falls(python(EXAMPLES / "vision.py"))


@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", ["graph", pytest.param("finetune", marks=pytest.mark.download)])
def test_an_example_with_its_ranks_in_this_process(name, tmp_path, monkeypatch, capsys):
    """Each worker process would take longer to import its libraries than the example takes to run."""
    torch.set_default_dtype(torch.float32)
    monkeypatch.setattr(sw, "Pipeline", functools.partial(sw.Pipeline, launch="inline"))
    monkeypatch.setattr(sys, "argv", [name, str(tmp_path / "tuned")])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert_the_loss_falls(capsys.readouterr().out)
    assert (tmp_path / "tuned" / "config.json").exists() == (name == "finetune")


@pytest.mark.download
@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", ["dpo", "embeddings"])
def test_a_loss_over_the_whole_batch_follows_plain_pytorch(name):
    output = python(EXAMPLES / f"{name}.py", timeout=380)
    steps = [line.split() for line in output.splitlines() if line.startswith("loss ")]
    assert len(steps) == 4
    assert [float(step[1]) for step in steps] == pytest.approx([float(step[3]) for step in steps], abs=1e-3)
    assert_the_loss_falls(output)
    assert "on 2 ranks, 4 microbatches" in output and "The loss runs once, on the whole batch" in output


def test_the_lightning_example(tmp_path):
    output = python(EXAMPLES / "lightning_module.py", tmp_path)
    assert_the_loss_falls(output)
    assert "tensor([0, 1, 2, 3])" in output


@pytest.mark.download
@pytest.mark.timeout(400)
@pytest.mark.parametrize(("name", "saved"), [("sft", "config"), ("dpo", "adapter_config"), ("grpo", "config")])
def test_a_trl_example_with_its_ranks_in_this_process(name, saved, tmp_path, monkeypatch):
    torch.set_default_dtype(torch.float32)
    monkeypatch.setattr(sw, "Pipeline", functools.partial(sw.Pipeline, launch="inline"))
    monkeypatch.setattr(sys, "argv", [name, str(tmp_path)])
    trainer = runpy.run_path(str(EXAMPLES / f"trl_{name}.py"), run_name="__main__")["trainer"]
    first, *_, last, _ = trainer.state.log_history
    assert last["grad_norm"] > 0 if name == "grpo" else last["loss"] < 0.8 * first["loss"]
    assert (tmp_path / f"{saved}.json").exists()
