"""Run one program on FairScale 0.4.13 and on the adapter, and compare partitions, losses, hook calls and weights."""

import json
from pathlib import Path

import pytest
from processes import environment, job
from torch.testing import assert_close

pytestmark = pytest.mark.differential
PROGRAM = Path(__file__).with_name("fairscale_program.py")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """Return what each process recorded, first on the original and then on the adapter."""
    pytest.importorskip("fairscale")
    original, adapter = tmp_path_factory.mktemp("original"), tmp_path_factory.mktemp("adapter")
    job(PROGRAM, 3, original, TP_SOCKET_IFNAME=environment()["GLOO_SOCKET_IFNAME"])
    job("-m", 3, "stagewise.compat", PROGRAM, adapter)
    return [[json.loads((folder / f"{r}.json").read_text()) for r in range(3)] for folder in (original, adapter)]


@pytest.mark.parametrize("part", ["remote", "stages", "ampnet", "prediction"])
def test_the_adapter_does_as_the_original(seen, part):
    original, adapter = ([record[part] for record in run] for run in seen)
    assert_close(adapter, original, rtol=1e-10, atol=1e-12)
