"""One program on DeepSpeed and on the adapter, compared process by process and step by step."""

import json
import os

import pytest
from deepspeed_records import ORIGINAL, REFUSED, assert_same_record
from processes import TESTS, job

pytestmark = [pytest.mark.differential, pytest.mark.timeout(400)]
os.environ.setdefault("DS_ACCELERATOR", "cpu")

PROGRAM = TESTS / "programs/deepspeed_scenes.py"
DIFFUSION = TESTS / "programs/deepspeed_diffusion.py"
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


@pytest.mark.parametrize(("scene", "tolerance"), TOLERANCES.items())
def test_the_same_as_the_original(notes, scene, tolerance):
    adapter, original = ([process[scene] for process in processes] for processes in notes)
    assert_same_record(adapter, original, tolerance)


def test_the_habits_of_real_projects(tmp_path):
    """The default tests compare the adapter with a stored record, which this shows to be the original's."""
    pytest.importorskip("deepspeed")
    program = TESTS / "programs/deepspeed_habits.py"
    job("-m", 4, "stagewise.compat", program, tmp_path / "adapter")
    job(program, 4, tmp_path / "original", timeout=300)
    adapter, original = (json.loads((tmp_path / name).read_text()) for name in ("adapter", "original"))
    assert_same_record(original, ORIGINAL)
    assert_same_record(adapter, original | {habit: adapter[habit] for habit in REFUSED})


@pytest.mark.parametrize(
    "command", [["-m", 4, "stagewise.compat", DIFFUSION], [DIFFUSION, 4]], ids=["adapter", "original"]
)
def test_lora_training_in_the_manner_of_diffusion_pipe(command):
    pytest.importorskip("deepspeed")
    assert job(*command, timeout=300).count("LoRA weights match") == 4
