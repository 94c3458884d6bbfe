import copy
import itertools
import math
import time

import pytest
import torch
import torch.nn.functional as F
from cases import language_model, token_loss
from grids import assert_near, llama, padded
from oracle import assert_same, mlp, pipeline, plain, rows, sgd
from rules import OPTIMIZERS, Plain
from torch import nn

import stagewise as sw
from stagewise.plan.actions import chain
from stagewise.plan.programs import streams
from stagewise.plan.programs.check import Checker, ProgramError
from stagewise.plan.programs.lowering import Change
from stagewise.plan.programs.streams import ASYNCHRONOUS, Stream

pytestmark = pytest.mark.filterwarnings("ignore:These weights lack")
named = pytest.mark.parametrize("name", ASYNCHRONOUS)


def streaming(layers, name, **options):
    return pipeline(layers, name, **{"ranks": len(layers), "optimizer": OPTIMIZERS[name], "microbatches": 4} | options)


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def train_both(pipe, rule, counts):
    """Batches of so many microbatches of two rows."""
    for count in counts:
        x, y = rows(2 * count)
        losses = [rule.feed(*pair) for pair in zip(x.chunk(count), y.chunk(count), strict=True)]
        result = pipe.train_step(sw.Microbatches(x.chunk(count)), target=y)
        assert (result.loss, result.grad_norm) == (pytest.approx(sum(losses) / count, rel=1e-9), None)


@named
@pytest.mark.parametrize(("ranks", "every"), [(2, None), (3, None), (4, None), (1, None), (3, 2), (4, 3)])
def test_the_weights_follow_the_rule(name, ranks, every):
    layers = mlp(ranks)
    with streaming(layers, name, update_every=every) as pipe:
        rule = Plain(name, layers, every or (4 if name == "pipedream_2bw" else 1))
        for counts in ([4, 4, 4], [1], [1, 1, 5, 2, 1, 1], [3, 4]):
            train_both(pipe, rule, counts)
            assert pipe.lr and pipe.plan and pipe.steps  # these leave it full
            rule.drain()
            assert_same(pipe.state_dict(), plain(layers).state_dict())


@named
def test_with_replicas_it_is_the_rule_on_their_joined_microbatches(name):
    layers = mlp(3)
    with streaming(layers, name, replicas=2, microbatches=2, update_every=3) as pipe:
        rule = Plain(name, layers, 3)
        for count in (8, 8, 1, 2, 0, 8, 8, 8):
            if not count:
                pipe.drain()
                rule.drain()
                continue
            x, y = rows(count)
            pipe.train_step(x, target=y)
            for slot in ([0, 1, 4, 5], [2, 3, 6, 7]) if count == 8 else [slice(None)]:
                rule.feed(x[slot], y[slot])
        rule.drain()
        assert_same(pipe.state_dict(), plain(layers).state_dict())


@pytest.mark.parametrize("name", ["pipedream", "pipedream_2bw"])
@pytest.mark.parametrize("recompute", ["always", "offload"])
def test_recomputation_has_the_stashed_weights_and_the_batch_as_it_was(name, recompute):
    layers = mlp(3)
    with streaming(layers, name, recompute=recompute) as pipe:
        rule, (x, y) = Plain(name, layers, 4 if name == "pipedream_2bw" else 1), rows()
        for _ in range(4):
            pipe.train_step(x.normal_(), target=y)
            for pair in zip(x.clone().chunk(4), y.chunk(4), strict=True):
                rule.feed(*pair)
        rule.drain()
        assert_same(pipe.state_dict(), plain(layers).state_dict())


@named
def test_an_unmodified_model_learns_and_resumes(name, tmp_path):
    model, batch = llama(tied=False), dict(zip(("input_ids", "labels"), padded(6), strict=True))
    options = {
        "loss_fn": None,
        "optimizer": lambda p: torch.optim.SGD(p, 0.02, 0.5) if name != "xpipe" else torch.optim.Adam(p, 0.003),
        "lr_scheduler": lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        "microbatches": 3,
        "update_every": 2,
    }
    with pipeline(model, name, 3, **options) as pipe, pipeline(model, name, 3, **options) as resumed:
        first, rate = pipe.eval_step(**batch), pipe.lr
        pipe.fit([batch] * 3, progress=False)
        pipe.save(tmp_path)
        resumed.load(tmp_path)
        for own, _ in itertools.product((pipe, resumed), range(2)):
            own.train_step(**batch)
        assert_same(resumed.state_dict(), pipe.state_dict(), exact=True)
        assert pipe.eval_step(**batch) < 0.9 * first
        assert pipe.on_ranks(lambda _, optimizer: optimizer.param_groups[0]["lr"]) == [pytest.approx(rate * 0.9**5)] * 3


def test_two_buffered_weights_give_a_model_s_gradient_one_batch_late():
    model, batches = llama(tied=False), [dict(zip(("input_ids", "labels"), padded(6), strict=True)) for _ in range(4)]
    with pipeline(model, "pipedream_2bw", 3, loss_fn=None, optimizer=sgd, microbatches=3) as pipe:
        optimizer, old = sgd(model.parameters()), copy.deepcopy(model)
        for batch in batches:
            pipe.train_step(**batch)
            found, old = torch.autograd.grad(old(**batch).loss, list(old.parameters())), copy.deepcopy(model)
            for parameter, gradient in zip(model.parameters(), found, strict=True):
                parameter.grad = gradient
            optimizer.step()
        assert_near(pipe.state_dict(), model.state_dict(), 1e-4)


@named
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_stays_near_the_rule(name, precision):
    torch.set_default_dtype(torch.float32)
    layers, scale = mlp(3), sw.LossScale(256, window=1) if precision == "fp16" else None
    with streaming(layers, name, precision=precision, loss_scale=scale, update_every=3) as pipe:
        rule, before = Plain(name, layers, 3), copy.deepcopy(plain(layers).state_dict())
        for x, y in [rows(64)] * 3:
            assert not pipe.train_step(x, target=y).skipped
            for pair in zip(x.chunk(4), y.chunk(4), strict=True):
                rule.feed(*pair)
        rule.drain()
        moved = [{k: state[k] - before[k] for k in before} for state in (pipe.state_dict(), plain(layers).state_dict())]
        assert_near(*moved, 0.25 if precision == "bf16" else 0.03)


def test_an_overflow_skips_that_microbatch_s_updates():
    layers, (x, y) = mlp(2), rows()
    with streaming(layers, "pipedream", loss_scale=sw.LossScale(8)) as pipe:
        assert pipe.train_step(x, target=y.index_fill(0, torch.tensor(2), math.inf)).skipped
        assert pipe.loss_scale == 4
        assert all(value.isfinite().all() for value in pipe.state_dict().values())


def test_closing_drains_into_the_caller_s_model():
    ours, theirs = (layers := mlp(3)), copy.deepcopy(layers)
    with streaming(ours, "pipedream", copy=False) as pipe:
        train_both(pipe, rule := Plain("pipedream", theirs, 1), [2, 2])
    rule.drain()
    assert_same(plain(ours).state_dict(), plain(theirs).state_dict())


@pytest.mark.parametrize("replicas", [1, 2])
def test_after_a_failure_training_goes_on_only_from_loaded_weights(replicas):
    (x, y), options = padded(8), {"loss_fn": token_loss, "optimizer": sgd, "lr_scheduler": halving}
    with pipeline(language_model(), "pipedream", 3, replicas=replicas, **options) as pipe:
        pipe.train_step(x, target=y)
        with pytest.raises(sw.RankError, match="index out of range"):
            pipe.train_step(x.index_fill(0, torch.tensor(6), 99), target=y)
        with pytest.raises(sw.RankError, match="An earlier call failed"):
            pipe.train_step(x, target=y)
        pipe.load_state_dict(pipe.state_dict())
        assert math.isfinite(pipe.train_step(x, target=y).loss)
        assert len(set(pipe.on_ranks(lambda _, optimizer: optimizer.param_groups[0]["lr"]))) == 1


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("spectrain", {"optimizer": torch.optim.SGD}, "from SGD's momentum, which this SGD does not keep"),
        ("xpipe", {"optimizer": sgd}, "from Adam's moments"),
        ("pipedream", {"clip_norm": 1.0}, "does not go with clip_norm"),
        ("pipedream", {"optimizer": None}, "updates the weights as it goes"),
        ("pipedream", {"replicas": 2, "shard": "optimizer"}, "does not go with shard"),
        ("ampnet", {"recompute": "always"}, "the weights have changed by then"),
        ("pipedream_2bw", {"update_every": 2}, "update_every=3 or more"),
        ("ampnet", {"update_every": 0}, "takes a count"),
    ],
)
def test_refusals(name, options, message):
    with pytest.raises(sw.ConfigError, match=message):
        streaming(mlp(4), name, **options)


def test_ties_and_calls_that_need_one_gradient_are_refused():
    with pytest.raises(sw.ConfigError, match=r"cannot share 0\.weight"):
        streaming(language_model(tied=True), "pipedream", ranks=2)
    with pytest.raises(sw.ConfigError, match="update_every=2 takes"):
        pipeline(mlp(), update_every=2)
    x, y = rows()
    with streaming(mlp(2), "ampnet") as pipe:
        for call in (pipe.verify, pipe.forward_backward, pipe.profile):
            with pytest.raises(sw.ConfigError, match="does not apply to ampnet, which updates the weights between"):
                call(x, target=y)


@named
def test_schedules_and_plans_keep_their_rule_when_stored(name):
    schedule, layers, (x, y) = sw.make_schedule(name, 3, 4), [nn.Linear(6, 6) for _ in range(3)], rows()
    assert sw.Schedule.from_json(schedule.to_json()) == schedule != sw.make_schedule("1f1b", 3, 4)
    with pipeline(layers, schedule, 3, optimizer=OPTIMIZERS[name], update_every=2, example=(x, y)) as pipe:
        plan = sw.Plan.from_json(pipe.plan.to_json())
        assert plan.stream == Stream(name, 3, 2) and "Asynchronous, with an update for every 2" in str(plan)
        sizes = [(1 + plan.stream.copies(rank)) * 42 * 8 for rank in range(3)]
        assert [memory.weights for memory in plan.predicted.memory] == sizes
        with sw.Pipeline(layers, plan=plan, launch="inline", loss_fn=F.mse_loss, optimizer=OPTIMIZERS[name]) as other:
            for own, _ in itertools.product((pipe, other), range(2)):
                own.train_step(x, target=y)
            assert_same(other.state_dict(), pipe.state_dict(), exact=True)


class CountingChecker(Checker):
    """Also notes the most copies of its weights that each rank has had at once."""

    def __init__(self, ranks, edges):
        super().__init__(ranks, edges)
        self.most_copies = [0] * ranks

    def _change(self, rank, instruction):
        super()._change(rank, instruction)
        self.most_copies[rank] = max(self.most_copies[rank], len(self._copies[rank]))


@named
def test_every_window_passes_the_checker_with_as_many_copies_as_the_plan_counts(name):
    for ranks, every, size in itertools.product(range(1, 6), range(1, 6), (1, 3)):
        if name != "pipedream_2bw" or every >= ranks - 1:
            edges = [*chain(ranks), *[(0, ranks - 1)] * (ranks > 2)]
            stream, checker = Stream(name, ranks, every, origin=size % every), CountingChecker(ranks, edges)
            cuts = list(range(stream.origin, 18, size))
            for start, stop in itertools.pairwise([*cuts, cuts[-1]]):
                checker.play(stream.programs(stream.window(start, stop), edges))
            checker.finish()
            assert checker.most_copies == [stream.copies(rank) for rank in range(ranks)]
    assert [Stream("pipedream", 4, 1).copies(rank) for rank in range(4)] == [3, 2, 1, 0]


@pytest.mark.parametrize(
    ("name", "kind"), [("pipedream", "S"), ("pipedream", "U"), ("spectrain", "PF"), ("xpipe", "RF")]
)
def test_the_checker_misses_no_change_of_weights(name, kind):
    stream = Stream(name, 3, 1)
    programs = stream.programs(stream.window(0, 6), chain(3))
    programs[0].remove(next(i for i in programs[0] if isinstance(i, Change) and i.action.kind == kind))
    with pytest.raises(ProgramError, match=r"lacks the weights|has the copies"):
        Checker(3, chain(3)).play(programs)


def test_the_timetable_in_the_module_s_docstring():
    orders = Stream("pipedream", 2, 1).window(2, 4, ends={1, 3})
    assert all(f"rank {rank}  {' '.join(map(repr, order))}\n" in streams.__doc__ for rank, order in enumerate(orders))


def test_setting_lr_in_a_full_pipeline_keeps_the_ranks_rates_equal(tmp_path):
    x, y = rows()
    with pipeline(mlp(2), "pipedream", optimizer=sgd, lr_scheduler=halving) as pipe:
        pipe.train_step(x, target=y)
        pipe.lr = 0.01
        pipe.train_step(x, target=y)
        assert pipe.lr == 0.005  # though rank 0 still owes its scheduler that step
        assert pipe.on_ranks(lambda _, optimizer: optimizer.param_groups[0]["lr"]) == [0.005, 0.005]
        pipe.save(tmp_path)


class Slow(nn.Linear):
    slow = None

    def forward(self, x):
        if self.position == Slow.slow:
            time.sleep(0.01)
        return super().forward(x).tanh()


@named
def test_an_asynchronous_run_does_not_depend_on_what_planning_measures(name):
    layers, (x, y), found = [Slow(6, 6) for _ in range(4)], rows(), []
    for position, layer in enumerate(layers):
        layer.position = position
    for Slow.slow in (0, 3):
        with pipeline(layers, name, optimizer=OPTIMIZERS[name], split="auto", seed=0) as pipe:
            for pipe.lr in (0.01, 0.02):  # earlier ranks take the first batch's last update at the second rate
                pipe.train_step(x, target=y)
            found.append(pipe.state_dict())
    assert_same(*found)


@pytest.mark.parametrize(("name", "count", "replicas"), [("pipedream_2bw", 8, 1), ("pipedream", 1, 2)])
def test_one_overflow_lowers_an_asynchronous_scale_once(name, count, replicas):
    x, y = rows(count)
    with streaming(mlp(3), name, replicas=replicas, loss_scale=sw.LossScale(8)) as pipe:
        for factor in (1, torch.inf, 1, 1, 1):
            pipe.train_step(x, target=y * factor)
        assert pipe.loss_scale == 4


def test_stashing_parameters_that_share_a_storage():
    parameters, (x, y) = list(plain(layers := mlp(3)).parameters()), rows()
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(parameters).detach(), parameters)
    with (
        pipeline(layers, "pipedream", 3, optimizer=sgd) as copied,
        pipeline(layers, "pipedream", 3, optimizer=sgd, copy=False) as pipe,
    ):
        for own in (copied, pipe):
            own.train_step(x, target=y)
        assert_same(pipe.state_dict(), copied.state_dict())


@pytest.mark.filterwarnings("error:Detected call")
def test_a_short_first_batch_does_not_set_the_interval():
    layers = mlp(2)
    with streaming(layers, "pipedream_2bw", lr_scheduler=lambda o: torch.optim.lr_scheduler.StepLR(o, 99)) as pipe:
        train_both(pipe, rule := Plain("pipedream_2bw", layers, 4), [1, 4, 4, 2])
        rule.drain()
        with pytest.warns(UserWarning, match="lack the last 3 microbatches"):
            assert_same(pipe.state_dict(), plain(layers).state_dict())


class Centred(nn.Module):
    """It initialises itself from its first input."""

    def __init__(self):
        super().__init__()
        self.shift, self.ready = nn.Parameter(torch.zeros(6)), nn.Buffer(torch.tensor(False))

    def forward(self, x):
        if not self.ready:
            self.shift.data.copy_(-x.mean(0)), self.ready.fill_(True)
        return x + self.shift


@named
def test_a_layer_may_initialise_itself(name):
    x, y = rows()
    with streaming([Centred(), nn.Linear(6, 6)], name) as pipe:
        for _ in range(2):
            pipe.train_step(x + 100, target=y)
        assert pipe.state_dict()["0.shift"].max() < -90


@pytest.mark.parametrize("name", ["pipedream_2bw", "spectrain", "xpipe"])
def test_a_write_to_a_copy_of_a_weight_is_refused(name):
    with streaming([nn.Embedding(8, 6, max_norm=1.0), nn.Linear(6, 6)], name) as pipe:
        with pytest.raises(sw.PipelineError, match=r"changes 0\.weight during forward"):
            for _ in range(3):
                pipe.train_step(torch.arange(8), target=rows()[1])
