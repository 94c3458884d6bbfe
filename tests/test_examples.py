import pytest
from processes import TESTS, python


@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", ["graph", "vision", pytest.param("finetune", marks=pytest.mark.download)])
def test_the_loss_falls(name, tmp_path):
    output = python(TESTS.parent / "examples" / f"{name}.py", tmp_path / "tuned", timeout=380)
    losses = [float(line.split()[1]) for line in output.splitlines() if line.startswith("loss ")]
    assert losses[-1] < 0.8 * losses[0]
    assert (tmp_path / "tuned" / "config.json").exists() == (name == "finetune")
