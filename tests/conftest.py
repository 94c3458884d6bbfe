import gc
import signal
import subprocess
import sys

import pytest
import torch
from forks import Forked, workers_from

pytest.register_assert_rewrite("oracle", "cases", "processes")
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a job in the background with it ignored


def pytest_collection_finish():
    gc.freeze()  # or every collection goes through all of torch and transformers


@pytest.fixture(autouse=True)
def _seeded_and_precise():
    """In float64, a wrong gradient cannot hide among rounding errors."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(autouse=True)
def _forked_workers(request):
    """Local workers are new interpreters only in tests that are marked `cold`, and on a GPU."""
    cold = request.node.get_closest_marker("cold") or torch.cuda.is_available() or sys.platform != "linux"
    with workers_from(subprocess.Popen if cold else Forked):
        yield
