import gc

import pytest
import torch

pytest.register_assert_rewrite("oracle", "cases", "processes")
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or every collection goes through all of torch and transformers


@pytest.fixture(autouse=True)
def _seeded_and_precise():
    """In float64, a wrong gradient cannot hide among rounding errors."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
