"""A step shows in torch's profiler, and the decisions that lead to it in the log."""

import logging
import os
import traceback

import torch
from oracle import mlp, pipeline, rows, sgd
from processes import job, write

import stagewise as sw
from stagewise.runtime.autograd import split_layers


def test_actions_and_transfers_are_named_ranges(tmp_path):
    script = """
        import os, torch
        from oracle import mlp, pipeline, rows, sgd
        torch.manual_seed(0)
        (x, y), rank = rows(), int(os.environ["RANK"])
        with pipeline(mlp(), "zb_h1", launch="torchrun", microbatches=4, optimizer=sgd) as pipe:
            pipe.train_step(x, target=y)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
                pipe.train_step(x, target=y)
        ranges = [event for event in profiler.events() if event.name.startswith("stagewise: ")]
        forwards = [event for event in ranges if "forward" in event.name]
        expected = [f"stagewise: the forward (F) of stage {rank}, microbatch {index}" for index in range(4)]
        assert [event.name for event in forwards] == expected, forwards
        assert all(event.cpu_children for event in forwards)
        for word in ("send", "receive"):
            assert sum(word in event.name for event in ranges) == 4, [event.name for event in ranges]
        print("named")
    """
    assert job(write(tmp_path, script), 2).count("named") == 2


def test_decisions_are_logged_below_the_default_level(caplog):
    x, y = rows()
    with caplog.at_level(logging.DEBUG, "stagewise"), pipeline(mlp(), "auto", optimizer=sgd) as pipe:
        pipe.train_step(x, target=y)
        records = list(caplog.records)
        caplog.clear()
        pipe.train_step(x, target=y)
        assert not caplog.records  # an ordinary step decides nothing
    assert any("Rank 1 now runs stages" in record.getMessage() for record in records)
    assert all(record.levelno < logging.WARNING for record in records)


def test_a_list_s_matrix_products_lie_at_most_20_of_our_frames_deep(monkeypatch):
    """Each frame is one more that a reader of a traceback or a profile has to understand."""
    source, depths = os.path.dirname(sw.__file__), []

    def linear(*args):
        depths.append(sum(frame.filename.startswith(source) for frame in traceback.extract_stack()))
        return torch.nn.functional.linear(*args)

    monkeypatch.setattr(split_layers._Linear, "compute_output", staticmethod(linear))
    x, y = rows()
    with pipeline([torch.nn.Linear(6, 6), torch.nn.Linear(6, 6)], optimizer=sgd) as pipe:
        pipe.train_step(x, target=y)
        depths.clear()
        pipe.train_step(x, target=y)
    assert depths and max(depths) <= 20
