"""Run one program on PyTorch's pipelining and on the adapter, and compare partitions, losses, gradients and weights."""

import pytest
import torch
from processes import TESTS, job

pytestmark = pytest.mark.differential
LIBRARIES = "torch.distributed.pipelining", "stagewise.compat.pipelining"


def test_every_schedule_traced_and_by_hand(tmp_path):
    for library in LIBRARIES:
        job(TESTS / "programs/pipelining_either.py", 2, library, tmp_path)
    for rank in range(2):
        original, adapter = (torch.load(tmp_path / f"{library}-{rank}.pt") for library in LIBRARIES)
        assert len(original) == 12
        for case in original:
            assert adapter[case].pop("partition", None) == original[case].pop("partition", None), case
        torch.testing.assert_close(adapter, original)
