"""`ReduceLROnPlateau` steps on a given value, or on `fit`'s evaluation."""

import functools

import pytest
import torch
from cases import token_loss
from loops import Loop, batch, tied_model
from oracle import Function, sgd
from torch.optim.lr_scheduler import ReduceLROnPlateau

import stagewise as sw

plateau = functools.partial(ReduceLROnPlateau, factor=0.5, patience=1, threshold=0.2)


@pytest.mark.parametrize("launch", ["inline", "local"])
def test_given_values_and_resuming(launch, tmp_path):
    loop = Loop(optimizer=lambda p: [sgd(p[:3]), sgd(p[3:])], lr_scheduler=plateau)

    def train(pipe, values):
        for value in values:
            loop.train_with(pipe, 1)
            pipe.scheduler_step(value)
            for scheduler in loop.schedulers:
                scheduler.step(value)

    with loop.pipeline(launch=launch) as pipe:
        train(pipe, [3.0, torch.tensor(2.0), 2.5])
        assert pipe.lr == 0.1
        pipe.save(tmp_path)
    with loop.pipeline(replicas=2, shard="optimizer") as pipe:
        pipe.load(tmp_path)
        train(pipe, [2.1, 2.2])  # the first is the second bad one in a row
        assert pipe.lr == 0.05
        loop.assert_same_weights(pipe)


def test_fit_steps_it_after_each_evaluation_also_when_resumed(tmp_path):
    loop, data, held_out = Loop(optimizer=sgd, lr_scheduler=plateau), [batch(), batch()], batch()
    for _ in range(4):
        for x, y in data:
            loop.step(x, y)
        loop.schedulers[0].step(token_loss(loop.model(held_out[0]), held_out[1]).item())
    for epochs in (2, 4):
        with loop.pipeline() as pipe:
            pipe.fit(data, epochs=epochs, eval_data=[held_out], checkpoints=tmp_path)
            rate, state = pipe.lr, pipe.state_dict()
    assert rate == loop.optimizers[0].param_groups[0]["lr"] == 0.05
    torch.testing.assert_close(state, loop.model.state_dict(), rtol=1e-9, atol=1e-12)


def test_fit_monitors_a_metric_or_nothing():
    def log(x):
        sw.log_metric("score", 7.0)
        return x

    def best(pipe):
        return pipe._launch._workers[0]._training.optimization.schedulers[0].best

    model, data = torch.nn.Sequential(*tied_model(), Function(log)), [batch()]
    with Loop(model, optimizer=sgd, lr_scheduler=functools.partial(plateau, mode="max")).pipeline() as pipe:
        for options, message in [
            ({}, "Add eval_data"),
            ({"eval_data": data}, 'mode="max"'),
            ({"eval_data": data, "monitor": 3}, "not a name"),
            ({"eval_data": data, "monitor": "scores"}, "'score'"),
        ]:
            with pytest.raises(sw.ConfigError, match=message):
                pipe.fit(data, **options)
        pipe.fit(data, eval_data=data, monitor=None, on_eval=lambda _: pipe.scheduler_step(2))
        assert best(pipe) == 2
        pipe.fit(data, eval_data=data, monitor="score")
        assert best(pipe) == pytest.approx(7)


def test_scheduler_step_refuses_what_it_cannot_use():
    with Loop(optimizer=sgd).pipeline() as pipe:
        with pytest.raises(sw.ConfigError, match="is for ReduceLROnPlateau"):
            pipe.scheduler_step(1.0)
        for value in ("1", None, torch.ones(2)):
            with pytest.raises(sw.ConfigError, match="not a number"):
                pipe.scheduler_step(value)
