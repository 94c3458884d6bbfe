"""Seeded series of random layouts, with checkpoints and injected faults. tests/gpu runs them over NCCL."""

import pytest
import random_layouts
from oracle import pipeline
from processes import job, write


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(6, 60))])
def test_inline(seed, tmp_path):
    assert random_layouts.train(seed, pipeline, tmp_path, workers=(2, 3, 4, 6, 8))


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(3, 20))])
def test_with_expert_parallelism(seed, tmp_path):
    assert random_layouts.train(seed, pipeline, tmp_path, workers=(2, 4, 6, 8), experts=True)


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("transport", "seed"), [("auto", 100), ("gloo", 101)])
def test_in_processes(transport, seed, tmp_path):
    source = f"""
        import functools, sys, random_layouts, torch
        from oracle import pipeline
        torch.set_default_dtype(torch.float64)
        make = functools.partial(pipeline, launch="torchrun")
        assert random_layouts.train({seed}, make, sys.argv[1], workers=(4,), layouts=6)
        """
    job(write(tmp_path, source), 4, tmp_path / "checkpoint", timeout=280, STAGEWISE_TRANSPORT=transport)
