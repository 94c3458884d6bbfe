"""`stagewise doctor` with CUDA devices."""

import re
import sys

import pytest
import torch
from processes import python, torchrun, write

pytestmark = pytest.mark.timeout(400)


def assert_all_passed(output):
    assert "\nOK: 13 passed.\n" in output, output
    assert torch.cuda.get_device_name(0) in output and "cuda:0" in output
    assert "activations offloaded" in output and "graphs replayed" in output


def test_this_machine():
    assert_all_passed(python("-m", "stagewise", "doctor", "--timeout", 300, timeout=330))


def test_a_job_over_nccl(tmp_path):
    """NCCL lets two ranks share a GPU if it takes them to be on different hosts."""
    source = f"""
        import os
        os.environ.update(NCCL_HOSTID="rank-" + os.environ["RANK"], NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        os.execv({sys.executable!r}, [{sys.executable!r}, "-m", "stagewise", "doctor", "--timeout", "300"])
    """
    output = torchrun(write(tmp_path, source), 2, timeout=330)
    assert_all_passed(output)
    assert re.search(r"^transport +passed .* nccl, ", output, re.MULTILINE)
