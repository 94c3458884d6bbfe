"""The torchrun launch: a job's processes act as one, and name a process that disagrees, is stuck or leaves."""

import pytest
from processes import TESTS, job, torchrun, write


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("ranks", "schedules", "setting", "transport"),
    [
        (2, ["auto", "zb_v"], "auto", "shared memory"),
        (4, ["1f1b"], "auto", "shared memory"),
        (2, ["gpipe"], "gloo", "gloo"),
        (4, ["zb_v"], "gloo", "gloo"),
    ],
)
def test_every_hard_case(ranks, schedules, setting, transport):
    output = job(TESTS / "helpers/all_cases.py", ranks, "cpu", *schedules, timeout=380, STAGEWISE_TRANSPORT=setting)
    assert output.count(f"finished on {transport}") == ranks


PRELUDE = """
    import os, signal, time, pytest, torch, torch.distributed as dist, torch.nn.functional as F, stagewise as sw
    from oracle import *
    torch.set_default_dtype(torch.float64)
    rank = int(os.environ["RANK"])
    torch.manual_seed(0)
    layers, (x, y) = mlp(), rows()
    model = plain(layers)
    def make(layers=layers, **options):
        return sw.Pipeline(layers, **{"loss_fn": F.mse_loss, "device": "cpu", "timeout": 60} | options)
"""


def test_processes_act_as_one(tmp_path):
    script = write(
        tmp_path,
        PRELUDE
        + """
    # Process 0's weights and seed count.
    torch.manual_seed(rank)
    other = [nn.Sequential(nn.Dropout(0.5), dense()) for _ in range(4)]
    with make(other, data="first") as pipe:
        torch.manual_seed(0)
        first = [nn.Sequential(nn.Dropout(0.5), dense()) for _ in range(4)]
        with make(first, launch="inline", ranks=1, microbatches=8) as reference:
            got = pipe.forward_backward(x, target=y) if rank == 0 else pipe.forward_backward()
            assert got.loss == pytest.approx(reference.forward_backward(x, target=y).loss)
            assert_same(pipe.gradients(), reference.gradients())

    # Two pipelines, and a group of the user's own that is made between them.
    a = make(optimizer=sgd)
    dist.init_process_group("gloo")
    b = make(schedule="zb_v")
    for pipe in (a, b, a):
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
        dist.all_reduce(count := torch.ones(()))
        assert count == 2
    if rank == 0:  # these need no other process
        assert "2 ranks" in str(a.plan) and a.lr == 0.1
    assert a.on_ranks(lambda modules, optimizer: rank) == [0, 1]

    # In place, each process's model has its own stages trained.
    mine = plain(copy.deepcopy(layers))
    with make(mine, copy=False, optimizer=sgd, split=[3, 5]) as pipe:
        pipe.train_step(x, target=y)
        changed = [not torch.equal(new[0].weight, old[0].weight) for new, old in zip(mine, model)]
        assert changed == [(position < 3) == (rank == 0) for position in range(8)]
        pipe.copy_to(mine)
        assert pipe.eval_step(x, target=y) == pytest.approx(F.mse_loss(mine(x), y).item())

    # Disagreements show both values.
    with pytest.raises(sw.ConfigError, match="microbatches: 2 on rank 0, 3 on rank 1"):
        make(microbatches=2 + rank)
    with pytest.raises(sw.ConfigError, match=r"0.0.weight: .6, 6.*on rank 0, .7, 7.*on rank 1"):
        make(mlp(4, 6 + rank))
    os.environ["STAGEWISE_SECRET"] = str(rank)
    with pytest.raises(sw.ConfigError, match="different values of STAGEWISE_SECRET"):
        make()
    del os.environ["STAGEWISE_SECRET"]
    with pytest.raises(sw.ConfigError, match="ranks=3, but the job has 2"):
        make(ranks=3)
    with pytest.raises(sw.ConfigError, match='(?s)disagree on the batch.*data="first".*target'):
        a.train_step(x, target=y + rank)
    with pytest.raises(sw.ConfigError, match=r"target: shape .8, 6.*on rank 0, shape .7, 6"):
        a.train_step(x, target=y[rank:])
    assert_matches(a, model, F.mse_loss(model(x), y), x, target=y)
    with pytest.raises(sw.RankError, match="out of step"):
        (b.eval_step if rank else b.forward_backward)(x, target=y)

    # A process that is late for a call is not at fault.
    with make(timeout=2) as pipe:
        time.sleep(4 * rank)
        pipe.forward_backward(x, target=y)
    print("finished")
    """,
    )
    assert torchrun(script, 2).count("finished") == 2


@pytest.mark.parametrize("transport", ["auto", "gloo"])
def test_a_stuck_rank_and_one_that_leaves_are_named(tmp_path, transport):
    script = write(
        tmp_path,
        PRELUDE
        + """
    def dawdle(x):
        if len(x) == 3:
            time.sleep(8)
        return x

    with make([dense(), dense(), dawdle], microbatches=1, timeout=2) as pipe:
        pipe.forward_backward(x, target=y)
        with pytest.raises(sw.RankError, match="(?s)forward .F. of stage 2.*in dawdle") as caught:
            pipe.forward_backward(x[:3], target=y[:3])
        assert caught.value.rank == 2
        with pytest.raises(sw.RankError, match="earlier call"):
            pipe.zero_grad()

    with make() as pipe:
        pipe.forward_backward(x, target=y)
        if rank == 1:
            print("finished", flush=True)
            os._exit(0)
        with pytest.raises(sw.RankError) as caught:
            pipe.forward_backward(x, target=y)
        assert caught.value.rank == 1
    print("finished", flush=True)
    """,
    )
    assert job(script, 3, STAGEWISE_TRANSPORT=transport).count("finished") == 3


def test_a_lost_process_is_named_by_its_number_in_the_job(tmp_path):
    """`fit` notices the loss while it waits for the other process to begin a call."""
    script = write(
        tmp_path,
        PRELUDE
        + """
    with make(processes=[1, 0], optimizer=sgd) as pipe:
        if rank == 1:
            os._exit(0)
        with pytest.raises(sw.RankError) as caught:
            pipe.fit([(x, y)])
        assert caught.value.rank == 1 and str(caught.value).count("Here ranks count") == 1
    print("finished", flush=True)
    """,
    )
    assert job(script, 2).count("finished") == 1


def test_a_failure_in_one_process_of_fit_is_raised_in_all(tmp_path):
    """The process that fails gets its own exception, and the other one an error with that process's number."""
    script = write(
        tmp_path,
        PRELUDE
        + """
    def on_step(report):
        if rank == 1:
            raise failure
    for schedule in ("1f1b", "pipedream"):
        with make(processes=[1, 0], optimizer=sgd, schedule=schedule) as pipe:
            for failure in (KeyError("gone"), sw.ConfigError("wrong")):
                with pytest.raises(type(failure) if rank == 1 else sw.RankError) as caught:
                    pipe.fit([(x, y)], on_step=on_step)
                if rank == 1:
                    assert caught.value is failure
                else:
                    assert caught.value.rank == 1 and "Here ranks count" not in str(caught.value)
                    assert str(caught.value).startswith(f"Rank 1 failed in on_step: {type(failure).__name__}")
            assert pipe.fit([(x, y)] * 2).steps == 2
    print("finished")
    """,
    )
    assert job(script, 2).count("finished") == 2
