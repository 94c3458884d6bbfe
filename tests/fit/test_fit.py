import io
import itertools
import os
import random
import signal
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cases import language_model, token_loss
from grids import padded
from oracle import assert_same, dense, mlp, pipeline, plain, rows, sgd
from processes import job, write
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, RandomSampler

import stagewise as sw


def new(**options):
    """Return a pipeline with dropout, which has the same weights each time."""
    torch.manual_seed(0)
    return pipeline([dense(), nn.Dropout(0.2), dense()], **{"optimizer": sgd, "microbatches": 2} | options)


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(mlp(2))

    def forward(self, x, labels=None):
        for block in self.blocks:
            x = block(x)
        return F.mse_loss(x, x.detach() * 0 if labels is None else labels)


@pytest.mark.parametrize(
    ("build", "loss_fn", "form", "loss"),
    [
        (lambda: plain(mlp(2)), F.mse_loss, lambda x, y: (x, y), lambda m, x, y: F.mse_loss(m(x), y)),
        (lambda: plain(mlp(2)), F.mse_loss, lambda x, y: {"target": y, "a": x}, lambda m, x, y: F.mse_loss(m(x), y)),
        (Named, None, lambda x, y: {"labels": y, "x": x}, lambda m, x, y: m(x, y)),
        (Named, None, lambda x, y: [x, y], lambda m, x, y: m(x, y)),
        (Named, None, lambda x, y: x, lambda m, x, y: m(x)),
    ],
)
def test_it_is_the_plain_loop(build, loss_fn, form, loss):
    model, batches, reports = build(), [rows(), rows(), rows(3)], []
    with pipeline(model, loss_fn=loss_fn, optimizer=sgd) as pipe:
        result = pipe.fit([form(*batch) for batch in batches], steps=5, on_step=reports.append)
        optimizer = sgd(model.parameters())
        for report, batch in zip(reports, batches + batches[:2], strict=True):
            (value := loss(model, *batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            assert report.result.loss == pytest.approx(value.item()) and report.rows == len(batch[0])
        assert_same(pipe.state_dict(), model.state_dict())
    assert [(report.step, report.epoch) for report in reports] == [(1, 0), (2, 0), (3, 0), (4, 1), (5, 1)]
    assert (result.steps, result.loss, result.evaluation) == (5, reports[-1].result.loss, None)


@pytest.mark.parametrize(
    ("options", "steps", "evaluated"),
    [
        ({}, 3, [3]),
        ({"epochs": 2}, 6, [3, 6]),
        ({"epochs": 2, "steps": 4}, 4, [3, 4]),
        ({"epochs": 2, "steps": 9, "eval_every": 4}, 6, [4, 6]),
        ({"steps": 9, "on_step": lambda report: report.step == 2 or 1}, 2, [2]),
    ],
)
def test_when_it_evaluates_and_ends(options, steps, evaluated):
    def logging(x):
        sw.log_metric("mean", x.mean())
        return x

    (x, y), reports = rows(7), []
    with pipeline([logging, *mlp(2)], optimizer=sgd) as pipe:
        held_out = [(x[:5], y[:5]), (x[5:], y[5:])]
        result = pipe.fit([rows()] * 3, eval_data=held_out, on_eval=reports.append, **options)
        assert result.steps == pipe.steps == steps and [report.step for report in reports] == evaluated
        assert result.evaluation == reports[-1] and reports[-1].loss == pytest.approx(pipe.eval_step(x, target=y))
        assert reports[-1].metrics == pytest.approx({"mean": x.mean().item()})


class Noisy(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        x = torch.arange(6.0).add(index).sin()
        return x + 0.1 * (torch.randn(6) + random.random() + np.random.rand()), x


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[random.randrange(12)] for _ in range(12))


def own_generator():
    return torch.Generator().manual_seed(1)


SOURCES = {
    "shuffled": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "generator": lambda: DataLoader(Noisy(), 4, shuffle=True, generator=own_generator()),
    "sampler": lambda: DataLoader(Noisy(), 4, sampler=RandomSampler(Noisy(), generator=own_generator())),
    "set_epoch": lambda: DataLoader(Noisy(), 4, sampler=DistributedSampler(Noisy(), 1, 0)),
    "workers": lambda: DataLoader(Noisy(), 4, shuffle=True, num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(Stream(), 4),
    "iterator": lambda: (rows(4) for _ in itertools.count()),
}


class Crash(Exception):
    pass


def crashing_at(step):
    def on_step(report):
        torch.rand(report.step)  # this draw must not change the data
        if report.step == step:
            raise Crash

    return on_step


@pytest.mark.parametrize("source", SOURCES)
def test_resuming_gives_the_uninterrupted_run(tmp_path, source):
    def fit(pipe, **options):
        data = SOURCES[source]()
        held_out = DataLoader(Noisy(), 12, generator=getattr(data, "generator", None))
        return pipe.fit(data, steps=8, eval_data=held_out, eval_every=2, **options)

    seen = []
    with new() as pipe:
        state = torch.get_rng_state()
        result, expected = fit(pipe, on_step=lambda report: seen.append(report.batch[1])), pipe.state_dict()
        assert torch.equal(torch.get_rng_state(), state) and not torch.equal(seen[0], seen[3])
    options = {"checkpoints": tmp_path, "save_every": 1, "background": True}
    for step, seed in [(4, {}), (6, {"seed": 1})]:  # so it resumes at an epoch's end, and within one
        with new(**seed) as pipe, pytest.raises(Crash):
            fit(pipe, on_step=crashing_at(step), **options)
    for steps in ([6, 7, 8], []):
        with new(seed=2, ranks=3) as pipe:
            reports = []
            assert fit(pipe, on_step=reports.append, **options) == result
            assert [report.step for report in reports] == steps
            assert_same(pipe.state_dict(), expected, exact=True)
    assert len(list(tmp_path.iterdir())) == 2


def test_extra_state_goes_back_with_the_run(tmp_path):
    def on_step(report):
        extra["steps"].append(report.step)
        crashing_at(crash)(report)

    extra, data = {"steps": []}, [rows()] * 5
    with new() as pipe, new() as reference:
        for crash in (2, 4):  # noqa: B007 (before the first periodic checkpoint, and after it)
            with pytest.raises(Crash):
                pipe.fit(data, checkpoints=tmp_path, save_every=3, on_step=on_step, extra=extra)
        crash = None
        pipe.fit(data, checkpoints=tmp_path, on_step=on_step, extra=extra)
        assert extra == pipe.load(tmp_path) == {"steps": [1, 2, 3, 4, 5]}
        reference.fit(data)
        assert_same(pipe.state_dict(), reference.state_dict(), exact=True)


def test_a_run_that_failed_at_once_does_not_bind_the_mended_script(tmp_path):
    with pipeline(mlp(2, width=5), optimizer=sgd) as pipe, pytest.raises(sw.RankError):
        pipe.fit([rows()], checkpoints=tmp_path)
    with new() as pipe:
        assert pipe.fit([rows()], checkpoints=tmp_path).steps == 1
    assert sorted(os.listdir(tmp_path)) == ["save-000002", "save-000003"]  # nor does its untrained model stay


@pytest.mark.parametrize(("sent", "raised"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_a_signal_saves(tmp_path, sent, raised):
    before, data = signal.getsignal(sent), [rows() for _ in range(4)]
    with new() as pipe, new() as other:
        with pytest.raises(raised):
            pipe.fit(data, checkpoints=tmp_path, on_step=lambda report: report.step == 2 and os.kill(os.getpid(), sent))
        assert signal.getsignal(sent) == before
        other.load(tmp_path)
        assert other.steps == pipe.steps == 2


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    with new() as pipe, pytest.raises(KeyboardInterrupt):
        pipe.fit([rows()], checkpoints=tmp_path, on_step=lambda _: [signal.raise_signal(signal.SIGINT) for _ in "12"])
    assert len(list(tmp_path.iterdir())) == 1


def test_progress_is_shown_on_a_terminal_only(capsys, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    with new() as pipe:
        pipe.fit([rows()] * 3)
        assert capsys.readouterr() == ("", "")
        monkeypatch.setattr(sys, "stderr", terminal := Terminal())
        monkeypatch.setenv("COLUMNS", "80")
        pipe.fit([rows()], progress=False)
        assert not terminal.getvalue()
        result = pipe.fit([rows()] * 3, epochs=2, eval_data=[rows()])
    words = "6/6", f"loss {result.loss:.4f}", "rows/s", f"eval {result.evaluation.loss:.4f}"
    assert all(word in terminal.getvalue() for word in words)


def test_replicas_under_every_data_mode(tmp_path):
    script = write(
        tmp_path,
        """
        import os, sys, warnings, pytest, stagewise as sw
        from oracle import *
        from torch.utils.data import DataLoader, TensorDataset
        torch.set_default_dtype(torch.float64)
        torch.manual_seed(0)
        process, tables, held_out = int(os.environ["RANK"]), [rows(5), rows(11)], [[], [rows(3), rows(2)]]

        def loader(replica):
            generator = torch.Generator().manual_seed(replica)
            return DataLoader(TensorDataset(*tables[replica]), 4, shuffle=True, generator=generator)

        def new(mode):
            torch.manual_seed(1)
            return pipeline(mlp(2), launch="torchrun", replicas=2, data=mode, optimizer=sgd, microbatches=2)

        # Replica 0 runs out after two of an epoch's three batches, and has nothing to evaluate on.
        loaders, batches = [loader(0), loader(1)], []
        for first, second in [map(list, loaders) for _ in range(2)]:
            batches += [list(map(torch.cat, zip(*pair))) for pair in zip(first, second)] + second[2:]
        torch.manual_seed(1)
        optimizer = sgd((model := plain(mlp(2))).parameters())
        for x, y in batches:
            F.mse_loss(model(x), y).backward()
            optimizer.step(), optimizer.zero_grad()
        x, y = map(torch.cat, zip(*held_out[1]))

        for mode in ("batch", "first", "replica", "ends"):
            reports = []
            for steps in (4, 6) if mode == "replica" else (6,):  # the second resumes within an epoch
                with new(mode) as pipe, warnings.catch_warnings(action="error"):
                    data = (loader(pipe.replica), held_out[pipe.replica])
                    data = (batches, held_out[1]) if mode in ("batch", "first") else data
                    data, evaluation = (None, None) if mode == "first" and process else data
                    options = {"checkpoints": f"{sys.argv[1]}/{mode}", "on_step": reports.append}
                    result, state = pipe.fit(data, steps=steps, eval_data=evaluation, **options), pipe.state_dict()
            assert_same(state, model.state_dict())
            assert [report.rows for report in reports] == [8, 5, 3] * 2
            assert result.evaluation.loss == pytest.approx(F.mse_loss(model(x), y).item(), rel=1e-9)

        with new("ends") as pipe:
            with pytest.raises(sw.ConfigError, match="ends after 1 batches on rank 3, but goes on on rank 1"):
                pipe.fit(batches[: 1 if process == 3 else 2])
            with pytest.raises(sw.ConfigError, match="eval_data: given on rank 0, None on rank 1"):
                pipe.fit(batches, eval_data=None if process == 1 else batches)
        if process:  # a middle stage needs no data, and the pipeline need not have the job's first process
            torch.manual_seed(1)
            layers = mlp(2)
            options = {"launch": "torchrun", "processes": [3, 1, 2], "data": "ends", "optimizer": sgd}
            with pipeline([layers[0], nn.Identity(), layers[1]], ranks=3, **options) as pipe:
                pipe.fit(None if process == 1 else batches, checkpoints=f"{sys.argv[1]}/part")
                torch.testing.assert_close(list(pipe.state_dict().values()), list(model.state_dict().values()))
        """,
    )
    job(script, 4, tmp_path)


def test_skipped_steps_are_counted_across_resumptions(tmp_path):
    torch.set_default_dtype(torch.float32)
    (x, y), reports = rows(), []
    data = [(x, y), (x, 1e30 * y), (x, y), (x, 1e30 * y)]
    for steps, skipped in [(3, 1), (4, 2)]:
        with new(precision="fp16", loss_scale=sw.LossScale(initial=8)) as pipe:
            assert pipe.fit(data, steps=steps, checkpoints=tmp_path, on_step=reports.append).skipped == skipped
    assert [report.result.skipped for report in reports] == [False, True, False, True]


def test_mistakes(tmp_path):
    data = [rows()]
    with new() as pipe:
        pipe.save(tmp_path)
        for given, options, message in [
            (data, {"steps": 0, "epochs": 1.5}, "steps=0 is not a count.*\nepochs=1.5"),
            (data, {"keep": -1}, "keep=-1"),
            (data, {"on_step": []}, "on_step must be a function"),
            (data, {"extra": []}, "extra is a list"),
            (data, {"eval_every": 2}, "Add eval_data="),
            (data, {"eval_data": iter(data)}, "eval_data is an iterator"),
            (iter(data), {"epochs": 2}, "data is an iterator"),
            (data, {"checkpoints": tmp_path}, "was not saved by fit"),
            (data, {"checkpoints": tmp_path / "new", "extra": {"f": len}}, "Nothing was saved"),
            (torch.ones(3), {}, "data is a Tensor"),
            (None, {}, "data is a NoneType"),
            ([], {"steps": 3}, "no batches for epoch 0"),
        ]:
            with pytest.raises(sw.ConfigError, match=message):
                pipe.fit(given, **options)
        assert pipe.steps == 0
        with pytest.raises(sw.ConfigError, match="no batches for epoch 1, after 1 steps"):
            pipe.fit(iter(data), steps=2)
    with new(optimizer=None) as pipe, pytest.raises(sw.ConfigError, match="fit needs an optimizer"):
        pipe.fit(data)


def test_evaluation_is_the_mean_over_all_valid_labels():
    model, (x, y) = plain(layers := language_model()), padded(6)
    batches = [(x[:1], y[:1]), (x[1:2], torch.full_like(y[1:2], -100)), (x[2:], y[2:])]
    with pipeline(layers, loss_fn=token_loss, optimizer=lambda p: torch.optim.SGD(p, 0.0)) as pipe:
        result = pipe.fit([(x, y)], eval_data=batches, progress=False)
    assert result.evaluation.loss == pytest.approx(token_loss(model(x), torch.cat([own for _, own in batches])).item())
