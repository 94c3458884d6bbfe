"""The package as a user gets it."""

import runpy
import shutil
import sys

import pytest
import torch
from commands import continued, loss_on
from processes import TESTS, python, run, write

ROOT = TESTS.parent
TRAINING = """
    import pathlib, sys, torch, stagewise as sw
    assert pathlib.Path(sw.__file__).is_relative_to(sys.argv[1]), sw.__file__
    x, layers = torch.randn(16, 4), [torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)]
    optimizer = lambda parameters: torch.optim.SGD(parameters, lr=0.1)
    with sw.Pipeline(layers, loss_fn=torch.nn.MSELoss(), optimizer=optimizer, device="cpu", launch="inline") as pipe:
        losses = [pipe.train_step(x, target=x).loss for _ in range(5)]
    assert losses == sorted(set(losses), reverse=True), losses
"""


@pytest.fixture
def project(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "project" / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "project")
    return tmp_path / "project"


def installed(requirement, folder):
    """The options that make a process use it."""
    run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder / "site", requirement])
    options = {"cwd": folder, "PYTHONPATH": str(folder / "site")}
    assert python("-c", "import stagewise; print(stagewise.__file__)", **options).startswith(str(folder / "site"))
    assert (folder / "site" / "stagewise" / "py.typed").exists()
    return options


@pytest.mark.download
@pytest.mark.timeout(600)
def test_the_wheels_command_tunes_a_model_on_worker_processes(tmp_path, project):
    torch.set_default_dtype(torch.float32)
    run([sys.executable, "-m", "build", "--outdir", tmp_path, project])
    options, command = installed(*tmp_path.glob("*.whl"), tmp_path), tmp_path / "site" / "bin" / "stagewise"
    name, text = "distilbert/distilgpt2", "Every zorp sings at dawn."
    (tmp_path / "my notes.txt").write_text(text)
    settings = ["--steps", 3, "--batch-size", 1, "--lr", 3e-4]
    output = run([command, "train", name, "my notes.txt", "--output", "tuned", *settings], 400, **options)
    assert "step 3/3" in output and "tokens/s" in output
    assert loss_on(tmp_path / "tuned", text) < 0.5 * loss_on(name, text)
    output = run([command, "generate", "tuned", "Every z", "--max-new-tokens", 3, "--ranks", 1], stderr=None, **options)
    assert output == f"{continued(tmp_path / 'tuned', 'Every z', 3)}\n"


@pytest.mark.timeout(400)
def test_it_trains_when_installed_from_git(tmp_path, project):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run(["git", *command], cwd=project)
    python(write(tmp_path, TRAINING), tmp_path / "site", **installed(f"git+{project.as_uri()}", tmp_path))


def test_the_demo():
    output = python("-m", "stagewise", "demo", "--steps", "6")
    losses = [float(line.split()[3]) for line in output.splitlines() if line.startswith("step")]
    assert len(losses) == 6 and losses[-1] < losses[0] - 1
    assert all(text in output for text in ("zb_v on", "gradients match the unsplit model's", "Speed-up: "))


def test_the_demo_is_also_a_module(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo", "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("stagewise.cli.demo", run_name="__main__")
    assert "--steps" in capsys.readouterr().out
