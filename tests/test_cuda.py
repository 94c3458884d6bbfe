"""The hard cases on GPUs. With one GPU, NCCL is told that each rank is on a host of its own."""

import functools

import pytest
import torch
from cases import CASES
from oracle import mlp, pipeline, rows
from processes import TESTS, torchrun, write

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("schedule", ["auto", "zb_v"])
def test_inline(name, schedule):
    CASES[name](functools.partial(pipeline, schedule=schedule, device="cuda"))


@pytest.mark.parametrize("device", ["cuda", ["cuda", "cpu"]])
def test_local_workers(device):
    CASES["uneven_and_few_rows"](functools.partial(pipeline, launch="local", device=device))


def test_the_callers_generator_is_left_alone():
    before, (x, y) = torch.cuda.get_rng_state(), rows()
    with pipeline([*mlp(), torch.nn.Dropout()], device="cuda") as pipe:
        pipe.forward_backward(x, target=y)
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.timeout(400)
@pytest.mark.parametrize("ranks", [2, 4])
def test_nccl(tmp_path, ranks):
    script = write(
        tmp_path,
        f"""
        import os, runpy, torch
        if torch.cuda.device_count() < {ranks}:
            os.environ.update(NCCL_HOSTID=f"host{{os.environ['RANK']}}", NCCL_IB_DISABLE="1")
        runpy.run_path({str(TESTS / "all_cases.py")!r})
        """,
    )
    output = torchrun(script, ranks, "cuda", "zb_v", timeout=380, NCCL_SOCKET_IFNAME="lo")
    assert output.count("finished on nccl") == ranks
