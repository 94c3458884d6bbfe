"""A step that pauses between its forwards and its backwards."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from cases import language_model, tokens
from grids import assert_near, llama
from oracle import assert_same, gradients_of, mlp, pipeline, plain, rows, sgd
from torch import nn

import stagewise as sw


def contrastive(output):
    """Return a loss that compares all rows, so that no microbatch could compute it alone."""
    flat = output.flatten(1)
    return F.cross_entropy(flat @ flat.T, torch.arange(len(flat)).roll(1))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"schedule": "auto", "ranks": 4},
        {"schedule": "zb_v", "recompute": "always"},
        {"replicas": 3, "shard": "parameters"},
    ],
)
def test_a_loss_of_two_whole_batches(options):
    model, batches = plain(layers := language_model(tied=True)), [tokens(7, 3), tokens(2, 3)]
    with pipeline(layers, loss_fn=None, **options) as pipe:
        steps = [pipe.forward(reused := x.clone()) for x in batches]
        reused.zero_()
        pipe(batches[0])
        contrastive(torch.cat([step.output for step in steps])).backward()
        for step in steps:
            step.backward()
        assert_same(pipe.gradients(), gradients_of(model, contrastive(model(torch.cat(batches)))))


def test_an_unmodified_model_and_each_microbatch_s_output():
    model, x = llama(), tokens(4, 5)
    with pipeline(model, loss_fn=None, microbatches=2) as pipe:
        step = pipe.forward(x, labels=x)
        (step.outputs[1].loss + contrastive(step.outputs[0].logits)).backward()
        step.backward()
        loss = model(x[2:], labels=x[2:]).loss + contrastive(model(x[:2]).logits)
        assert_near(pipe.gradients(), gradients_of(model, loss))
        with pytest.raises(sw.ConfigError, match=r"cannot be joined\. Use \.outputs"):
            _ = step.output
        with pytest.raises(sw.ConfigError, match="has run already"):
            step.backward()


def test_a_dropped_step_is_freed():
    alive, layers, (x, _) = weakref.WeakSet(), mlp(4), rows()
    layers[0].register_forward_hook(lambda module, args, output: alive.add(output.untyped_storage()))
    with pipeline(layers, microbatches=2) as pipe:
        for _ in range(3):
            pipe.forward(x)
            gc.collect()
        assert len(alive) == 2


def test_deferred_statistics_are_updated_once():
    model, (x, _) = nn.Sequential(nn.BatchNorm1d(6), *mlp(3)), rows()
    with pipeline(model, batch_norm="deferred", microbatches=2, recompute="always") as pipe:
        step = pipe.forward(x)
        step.output.sum().backward()
        step.backward()
        model(x)
        assert_same(pipe.state_dict(), model.state_dict())


def test_a_paused_step_recomputes_in_training_mode_after_an_evaluation():
    layers, (x, y) = [nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.5)) for _ in range(2)], rows()
    gradients = []
    for evaluate in (False, True):
        with pipeline(layers, recompute="always", seed=0) as pipe:
            step = pipe.forward(x)
            if evaluate:
                pipe(x)
            F.mse_loss(step.output, y).backward()
            step.backward()
            gradients.append(pipe.gradients())
    assert_same(*gradients)


@pytest.mark.parametrize("change", ["step", "load", "on_ranks"])
def test_a_paused_step_whose_weights_have_changed_is_refused(change):
    x, y = rows()
    with pipeline(mlp(4), optimizer=sgd) as pipe:
        pipe.train_step(x, target=y)
        step = pipe.forward(x)
        if change == "step":
            pipe.train_step(x, target=y)
        elif change == "on_ranks":
            pipe.on_ranks(lambda modules, _: [parameter.data.zero_() for parameter in modules.parameters()])
        else:
            pipe.load_state_dict(plain(mlp(4)).state_dict())
        F.mse_loss(step.output, y).backward()
        with pytest.raises(sw.ConfigError, match="may have changed the weights"):
            step.backward()
