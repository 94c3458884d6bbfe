import functools
import weakref

import pytest
import torch
import torch.nn.functional as F
from cases import CASES
from oracle import assert_matches, dense, everywhere, mlp, pipeline, plain, rows
from torch import nn


@everywhere
@pytest.mark.parametrize("name", CASES)
def test_inline(name, schedule, ranks):
    CASES[name](functools.partial(pipeline, schedule=schedule, ranks=ranks))


@pytest.mark.parametrize("schedule", ["auto", "gpipe", "1f1b"])
def test_seven_layers_on_three_ranks_each_run_once(schedule):
    calls, (x, y) = [], rows()
    layers = mlp(7)
    for position, layer in enumerate(layers):
        layer.register_forward_hook(lambda *_, position=position: calls.append(position))
    model = plain(layers)
    loss = F.mse_loss(model(x), y)
    with pipeline(layers, schedule, 3, microbatches=1, example=(x, y)) as pipe:
        calls.clear()
        assert_matches(pipe, model, loss, x, target=y)
    assert calls == list(range(7))


@pytest.mark.parametrize(("schedule", "flat"), [("1f1b", True), ("zb_v", True), ("gpipe", False)])
@pytest.mark.parametrize("ranks", [2, 4])
def test_activations_do_not_pile_up_with_the_microbatches(schedule, flat, ranks):
    alive, counts = weakref.WeakSet(), []

    def track(module, args, output):
        alive.update(tensor.untyped_storage() for tensor in (*args, output))
        counts.append(len(alive))

    layers = [*(dense(64) for _ in range(7)), nn.Linear(64, 500)]
    for layer in layers:
        layer.register_forward_hook(track)

    def peak(microbatches):
        with pipeline(layers, schedule, ranks, microbatches=microbatches, loss_fn=F.cross_entropy) as pipe:
            counts.clear()
            pipe.forward_backward(torch.randn(64 * microbatches, 64), target=torch.randint(500, (64 * microbatches,)))
        return max(counts)

    few, many = peak(2 * ranks), peak(64)
    assert many <= 1.25 * few if flat else many > 4 * few
