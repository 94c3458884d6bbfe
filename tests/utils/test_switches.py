"""torch's switches for a whole process: workers follow the script's, and comparisons run without TF32."""

import threading

import pytest
import torch
from oracle import mlp, pipeline
from torch.nn.attention import SDPBackend, sdpa_kernel

from stagewise.utils import switches

backends = torch.backends
SETTERS = {
    "defaults": lambda: None,
    "the older interface": lambda: torch.set_float32_matmul_precision("medium"),
    "the newer interface": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "one operation of cuDNN": lambda: setattr(backends.cudnn.rnn, "fp32_precision", "ieee"),
}


@pytest.fixture(autouse=True)
def _restored():
    before = switches.read()
    yield
    switches.apply(before)
    assert switches.read() == before


def precisions(*_):
    operations = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
    return [operation.fp32_precision for operation in operations]


@pytest.mark.parametrize("how", SETTERS)
def test_full_precision_switches_tf32_off_for_a_while(how):
    SETTERS[how]()
    before = switches.read()
    with switches.full_precision():
        assert set(precisions()) <= {"none", "ieee"}
    assert switches.read() == before


def test_threads_may_leave_in_the_order_in_which_they_entered():
    before, entered, left = precisions(), threading.Event(), threading.Event()
    seen = []

    def second():
        with switches.full_precision():
            entered.set()
            left.wait(10)
            seen.extend(precisions())

    thread = threading.Thread(target=second)
    with switches.full_precision():
        thread.start()
        entered.wait(10)
    left.set()
    thread.join(10)
    assert seen and "tf32" not in seen and precisions() == before


@pytest.mark.parametrize("how", SETTERS)
def test_workers_follow_the_scripts_switches(how):
    def read(*_):
        from torch.backends import cuda, cudnn

        return [kind.fp32_precision for kind in (cuda.matmul, cudnn.conv, cudnn.rnn)], cuda.flash_sdp_enabled()

    with pipeline(mlp(2), launch="local") as pipe:
        SETTERS[how]()
        with sdpa_kernel(SDPBackend.MATH):
            assert pipe.on_ranks(read) == [(precisions()[:3], False)] * 2
        assert pipe.on_ranks(read) == [(precisions()[:3], True)] * 2
