"""One program on DeepSpeed and on the adapter, compared process by process and step by step."""

import json
import os

import pytest
from processes import TESTS, job

pytestmark = [pytest.mark.differential, pytest.mark.timeout(400)]
os.environ.setdefault("DS_ACCELERATOR", "cpu")

PROGRAM = TESTS / "programs/deepspeed_scenes.py"
EXACT = ["adam", "four stages", "one stage", "by type", "unseeded", "dropout", "recomputed", "zero"]
# The original adds up bf16 gradients in bf16, and orthogonalizes in fp16 on a CPU that has it.
TOLERANCES = dict.fromkeys([*EXACT, "evaluations", "exchange"], 1e-5) | {"bf16": 1e-3, "muon": 1e-3}
TOLERANCES |= {"schedules": 1e-12, "partitions": 0, "topology": 0}


@pytest.fixture(scope="module")
def notes(tmp_path_factory):
    pytest.importorskip("deepspeed")
    folder = tmp_path_factory.mktemp("deepspeed")
    job("-m", 4, "stagewise.compat", PROGRAM, folder / "adapter")
    job(PROGRAM, 4, folder / "original", timeout=300, TORCHDYNAMO_DISABLE="1")
    return [
        [json.loads((folder / f"{on}/{rank}.json").read_text()) for rank in range(4)] for on in ("adapter", "original")
    ]


def flat(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, item in items for at, leaf in flat(item, f"{path}/{key}").items()}


@pytest.mark.parametrize(("scene", "tolerance"), TOLERANCES.items())
def test_the_same_as_the_original(notes, scene, tolerance):
    adapter, original = (flat([process[scene] for process in processes]) for processes in notes)
    close = {at: pytest.approx(x, tolerance, tolerance / 10) for at, x in original.items() if isinstance(x, float)}
    assert original and adapter == original | close
