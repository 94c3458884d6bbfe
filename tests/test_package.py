"""The package as a user gets it."""

import shutil
import sys

import pytest
from processes import TESTS, python, run, write

ROOT = TESTS.parent
TRAINING = """
    import pathlib, sys, torch, stagewise as sw
    assert pathlib.Path(sw.__file__).is_relative_to(sys.argv[1]), sw.__file__
    assert pathlib.Path(sw.__file__).with_name("py.typed").exists()
    x, layers = torch.randn(16, 4), [torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)]
    optimizer = lambda parameters: torch.optim.SGD(parameters, lr=0.1)
    with sw.Pipeline(layers, loss_fn=torch.nn.MSELoss(), optimizer=optimizer, device="cpu") as pipe:
        losses = [pipe.train_step(x, target=x).loss for _ in range(5)]
    assert losses == sorted(set(losses), reverse=True), losses
"""


@pytest.mark.timeout(400)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_when_installed_outside_the_checkout(tmp_path, source):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run([sys.executable, "-m", "build", "--outdir", tmp_path, project])
        (requirement,) = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
            run(["git", *command], cwd=project)
        requirement = f"git+{project.as_uri()}"
    run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", requirement])
    python(write(tmp_path, TRAINING), tmp_path / "site", cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))


def test_the_demo():
    output = python("-m", "stagewise.cli.demo", "--steps", "6")
    losses = [float(line.split()[3]) for line in output.splitlines() if line.startswith("step")]
    assert len(losses) == 6 and losses[-1] < losses[0] - 1
    assert all(text in output for text in ("zb_v on", "gradients match the unsplit model's", "Speed-up: "))
