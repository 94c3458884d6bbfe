"""When the planner offloads, and what it expects that to cost."""

import dataclasses

import pytest
import torch
from torch import nn

import stagewise as sw

WIDTH, LAYERS = 4096, 16
RANKS_WEIGHTS = LAYERS // 2 * WIDTH * WIDTH * 4
CARD = sw.Hardware.named("RTX4090")


def planned(frozen, limit, rows=64, hardware=CARD, **options):
    """`limit` is a multiple of a rank's weights. With `frozen`, only the biases are trained."""
    torch.set_default_dtype(torch.float32)
    with torch.device("meta"):
        layers, x = [nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)], torch.empty(rows, WIDTH)
    for layer in layers:
        layer.weight.requires_grad_(not frozen)
    options |= {"loss_fn": nn.MSELoss(), "optimizer": lambda p: torch.optim.AdamW(p, fused=True), "hardware": hardware}
    return sw.make_plan(layers, (x, x), ranks=2, microbatches=8, memory_limit=limit * RANKS_WEIGHTS, **options)


@pytest.mark.parametrize(
    ("frozen", "limit", "offload"),
    [(False, 4.5, "never"), (False, 2.5, "optimizer"), (True, 1.5, "never"), (True, 0.5, "frozen")],
)
def test_it_offloads_only_to_fit(frozen, limit, offload):
    plan = planned(frozen, limit)
    assert plan.offload == offload and any(plan.predicted.host_memory) == (offload != "never")
    assert max(memory.total for memory in plan.predicted.memory) <= limit * RANKS_WEIGHTS


def test_recomputation_wins_where_it_is_quicker_than_an_optimizer_on_the_host():
    options = {"rows": 2**14, "schedule": "gpipe", "hardware": dataclasses.replace(CARD, host_link=1e8)}
    plan = planned(False, 5.5, **options)
    assert plan.offload == "never" and "always" in plan.recompute
    quick_host = dataclasses.replace(CARD, host_link=1e13, host_bandwidth=1e13)
    assert "always" not in planned(False, 5.5, **options | {"hardware": quick_host}).recompute


def test_copies_of_frozen_weights_hide_behind_long_actions():
    def slowdown(rows):
        seconds = [
            planned(True, 99, rows, offload=way, schedule="1f1b").predicted.seconds for way in ("frozen", "never")
        ]
        return seconds[0] / seconds[1]

    assert slowdown(64) > 5 and slowdown(2**17) < 1.05


def test_the_hosts_memory_is_checked():
    need = sum(planned(False, 2.5).predicted.host_memory)
    assert need >= 2 * 4 * RANKS_WEIGHTS  # the weights, their gradients and two moments
    with pytest.raises(sw.ConfigError, match="of host memory for rank"):
        planned(False, 2.5, hardware=dataclasses.replace(CARD, host_memory=0.9 * need))


def test_the_refusal_names_offloading_if_it_was_ruled_out():
    with pytest.raises(sw.ConfigError, match='offload="auto"'):
        planned(False, 2.5, offload="never")
