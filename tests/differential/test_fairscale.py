"""Run one program on FairScale 0.4.13 and on the adapter, and compare partitions, losses, hook calls and weights."""

import json
from pathlib import Path

import pytest
from original_classes import members, refused
from processes import environment, job
from torch.testing import assert_close

from stagewise.compat.fairscale.multiprocess import pipes
from stagewise.compat.fairscale.remote import pipeline

pytestmark = pytest.mark.differential
PROGRAM = Path(__file__).with_name("fairscale_program.py")

REMOTE = "experimental/nn/distributed_pipeline"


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


@pytest.mark.parametrize(
    ("file", "name", "guards", "followed"),
    [
        ("nn/pipe/async_pipe", "AsyncPipe", [pipes._GUARD], "forward back_helper chunks checkpoint input_device"),
        (
            "nn/pipe/skip/skippable",
            "Skippable",
            [],
            "module namespaces namespaced stashable poppable isolate dispatch forward",
        ),
        (
            f"{REMOTE}/pipeline",
            "DistributedPipeline",
            [pipeline._GUARD],
            "forward parameter_rrefs chunks graph cpu cuda to",
        ),
        (f"{REMOTE}/graph", "PipelineModulesGraph", [pipeline._GRAPH_GUARD], "add_layer add_sequence nodes"),
    ],
)
def test_each_name_in_the_original_s_classes_is_followed_or_refused(file, name, guards, followed):
    pytest.importorskip("fairscale")
    no_effect = {"balance", "worker_map"}  # The original reads these only during construction.
    assert members("fairscale", f"{file}.py", name) - refused(*guards) - no_effect == set(followed.split())
