"""The cut is checked: where layers mix rows or keep state, the batch is cut rightly, left whole, or refused."""

import copy
import logging
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches, assert_same, mlp, pipeline, plain, rows, sgd
from torch import nn

import stagewise as sw

pytestmark = pytest.mark.filterwarnings("error:The batch runs as one")


class Net(nn.Module):
    """Two linear layers with `between` in the outer code, which also gets the further arguments."""

    def __init__(self, between, width=8):
        super().__init__()
        self.first, self.between, self.last = nn.Linear(width, width), between, nn.Linear(width, width)

    def forward(self, x, *more):
        return self.last(self.between(self.first(x), *more).tanh())


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def is_cut(model, args, y, count, **options):
    with pipeline(model, **options) as pipe:
        assert_matches(pipe, model, F.mse_loss(model(*args), y), *args, target=y)
        assert pipe.plan.microbatches == count
        torch.testing.assert_close(pipe(*args), model(*args))
        assert pipe.verify(*args, target=y).reference == "the whole batch"
        return pipe.plan


@pytest.mark.parametrize("microbatches", [None, 2])
def test_an_lstm_in_its_default_layout_is_cut_along_dimension_1(microbatches):
    x, y = torch.randn(16, 4, 8), torch.randn(16, 4, 8)
    plan = is_cut(Net(Recurrent(8, 8)), [x], y, microbatches or 4, microbatches=microbatches)
    assert "cut along dimension 1" in " ".join(plan.remarks)


def test_a_step_that_pauses_joins_its_output_along_dimension_1():
    model, x = Net(Recurrent(8, 8)), torch.randn(2, 4, 8)
    with pipeline(model, microbatches=2) as pipe:
        torch.testing.assert_close(pipe.forward(x).output, model(x))


@pytest.mark.parametrize("lengths", [[3] * 8, [1, 5, 2, 4, 3, 5, 1, 2]])
def test_a_list_with_an_entry_for_each_row(lengths):
    model = Net(lambda h, lengths: torch.stack([row[n - 1] for row, n in zip(h, lengths, strict=False)]))
    x, y, later = torch.randn(8, 5, 8), torch.randn(8, 8), [5, 4, 3, 2, 1, 1, 2, 3]
    with pipeline(model) as pipe:
        for entries in (lengths, later):
            assert_matches(pipe, model, F.mse_loss(model(x, entries), y), x, entries, target=y)


def test_a_list_that_is_as_long_as_the_rows_by_chance():
    model = Net(lambda h, scales: h * torch.tensor(scales))
    is_cut(model, [torch.randn(8, 8), [0.1 * n for n in range(8)]], torch.randn(8, 8), 8)


@pytest.mark.parametrize("count", [8, 6])
def test_a_square_mask_goes_whole(count):
    model = Net(lambda h, mask: F.scaled_dot_product_attention(h, h, h, attn_mask=mask))
    x, y = torch.randn(count, 8, 8), torch.randn(count, 8, 8)
    assert "argument 1 whole" in " ".join(is_cut(model, [x, torch.ones(8, 8).tril().bool()], y, count).remarks)


class Gated(nn.Module):
    """It mixes rows on a branch that starts at zero, and so shows nothing in its first output."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(8))

    def forward(self, x):
        return x + self.gate * x.mean(0)


MIXING = {
    "attention": (lambda: lambda h: (h @ h.T).softmax(-1) @ h, "before unit last mixes"),
    "roll": (lambda: lambda h: h + h.roll(1, 0), "before unit last mixes"),
    "position": (lambda: lambda h: h + torch.arange(len(h))[:, None], "before unit last mixes"),
    "zero gate": (Gated, "unit between mixes"),
    "lstm": (lambda: Recurrent(8, 8), "unit between mixes"),
}


@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize("replicas", [1, 2])
def test_layers_that_mix_rows_run_as_one_microbatch_with_one_warning(name, replicas):
    make, cause = MIXING[name]
    model = Net(make())
    with pipeline(model, replicas=replicas) as pipe, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x, y in (rows(7, 8), rows(12, 8)):
            assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
            assert pipe.eval_step(x, target=y) == pytest.approx(F.mse_loss(model(x), y).item())
            torch.testing.assert_close(pipe(x), model(x))
        assert "one microbatch" in " ".join(pipe.plan.remarks)
    assert len(caught) == 1 and cause in str(caught[0].message) and "sw.Microbatches" in str(caught[0].message)


@pytest.mark.parametrize("name", MIXING)
def test_with_microbatches_they_are_refused_by_name(name):
    make, cause = MIXING[name]
    model, (x, y) = Net(make()), rows(7, 8)
    with pipeline(model, microbatches=3) as pipe:
        with pytest.raises(sw.ConfigError, match=f"{cause}.*Leave out microbatches="):
            pipe.forward_backward(x, target=y)
        parts, targets = x.split([3, 4]), y.split([3, 4])
        loss = F.mse_loss(torch.cat([model(part) for part in parts]), y)
        assert_matches(pipe, model, loss, sw.Microbatches(parts), target=sw.Microbatches(targets))
        assert cause in pipe.verify(sw.Microbatches(parts), target=sw.Microbatches(targets)).reference


@pytest.mark.parametrize("count", [7, 1])
def test_a_dummy_first_batch_hides_nothing(count):
    first = torch.zeros(count, 8)
    model, (x, y) = Net(lambda h: h + h.roll(1, 0)), rows(7, 8)
    with pytest.warns(UserWarning, match="mixes"), pipeline(model, example=(first, first)) as pipe:
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)


def test_an_output_that_mixes_rows_is_the_whole_batchs():
    model, x = plain(layers := [*mlp(3), lambda h: h.softmax(0)]), rows()[0]
    with pipeline(layers, microbatches=4) as pipe, pytest.warns(UserWarning, match="unit 3 mixes"):
        torch.testing.assert_close(pipe(x), model(x))


def test_pairs_of_neighbours_stay_together():
    model = Net(lambda h: h.view(-1, 2, 8).flip(1).flatten(0, 1) * h)
    with pipeline(model, microbatches=4) as pipe:
        for x, y in (rows(12, 8), rows(6, 8)):
            assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
            torch.testing.assert_close(pipe(x), model(x))


def test_arguments_that_cannot_be_cut_run_as_one_microbatch():
    model = Net(lambda h, edges: h.index_add(0, edges[0], h[edges[1]]))
    (x, y), edges = rows(7, 8), torch.randint(7, (2, 11))
    with pipeline(model) as pipe, pytest.warns(UserWarning, match="one microbatch.*argument 1 has 2"):
        assert_matches(pipe, model, F.mse_loss(model(x, edges), y), x, edges, target=y)
    with pipeline(model, microbatches=2) as pipe, pytest.raises(sw.ConfigError, match="argument 1 has 2"):
        pipe.forward_backward(x, edges, target=y)


class Warming(nn.Linear):
    """It counts its forwards in a buffer or in an attribute, and uses the count only later."""

    def __init__(self, in_buffer):
        super().__init__(8, 8)
        self.register_buffer("steps", torch.tensor(0)) if in_buffer else setattr(self, "steps", 0)

    def forward(self, x):
        self.steps += 1
        return super().forward(x) * (2 if self.steps > 2 else 1)


STATEFUL = {
    "batch norm": (lambda: nn.BatchNorm1d(8), "unit between has batch norm"),
    "batch norm without statistics": (lambda: nn.BatchNorm1d(8, track_running_stats=False), "has batch norm"),
    "spectral norm": (lambda: nn.utils.spectral_norm(nn.Linear(8, 8)), "between.weight_. changes"),
    "parametrized": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), "changes with each forward"),
    "counter in a buffer": (lambda: Warming(True), "between.steps changes"),
    "counter in an attribute": (lambda: Warming(False), "between.steps changes"),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_state_sees_the_whole_batch_by_default(name):
    make, cause = STATEFUL[name]
    model = Net(make())
    optimizer = sgd(model.parameters())
    with pipeline(model, optimizer=sgd) as pipe, pytest.warns(UserWarning, match=f"{cause}.*give microbatches="):
        for x, y in [rows(8, 8) for _ in range(4)]:
            assert pipe.verify(x, target=y).reference == "the whole batch"
            loss = F.mse_loss(model(x), y)
            assert pipe.train_step(x, target=y).loss == pytest.approx(loss.item(), rel=1e-9)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        assert_same(pipe.state_dict(), model.state_dict())


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize("loss_fn", [F.mse_loss, lambda o, y: F.mse_loss(o, y).sqrt(), lambda o, y: (o @ y.T).amax()])
def test_state_sees_each_microbatch_once_if_the_user_chooses_them(name, loss_fn):
    model, (x, y) = Net(STATEFUL[name][0]()), rows(9, 8)
    with pipeline(model, microbatches=3, loss_fn=loss_fn) as pipe:
        assert pipe.verify(x, target=y).reference.startswith("a loop over the microbatches, because")
        assert_matches(pipe, model, loss_fn(torch.cat([model(part) for part in x.chunk(3)]), y), x, target=y)
        assert_same(pipe.state_dict(), model.state_dict())


def test_batch_norm_in_images_of_one_row_a_microbatch():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)]
    model, x, y = plain(layers), torch.randn(8, 3, 8, 8), torch.randint(3, (8,))
    with pipeline(layers, loss_fn=F.cross_entropy) as pipe, pytest.warns(UserWarning, match="unit 1 has batch norm"):
        assert_matches(pipe, model, F.cross_entropy(model(x), y), x, target=y)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("positive", torch.zeros(8))

    def forward(self, x):
        self.positive += (x > 0).sum(0)
        return super().forward(x)


class Sorting(nn.Linear):
    def forward(self, x):
        order = x[:, 0].argsort()
        return super().forward(x[order])[order.argsort()]


@pytest.mark.parametrize(
    "make",
    [Counting, lambda: Sorting(8, 8), lambda: nn.BatchNorm1d(8).eval(), lambda: nn.InstanceNorm1d(8, affine=True)],
    ids=["a count of rows", "sorted and put back", "frozen batch norm", "instance norm"],
)
def test_what_only_looks_like_mixing_is_still_cut(make):
    model = Net(make())
    shape = (8, 8, 8) if isinstance(model.between, nn.InstanceNorm1d) else (8, 8)
    x, y, reference = torch.randn(shape), torch.randn(shape), copy.deepcopy(model)
    with pipeline(model) as pipe:
        assert_matches(pipe, reference, F.mse_loss(reference(x), y), x, target=y)
        assert_same(pipe.state_dict(), reference.state_dict())
        assert pipe.plan.microbatches == 8


NOISE = {
    "dropout": lambda h: F.dropout(h, 0.5),
    "normal": lambda h: h + torch.randn_like(h),
    "steps": lambda h: h * torch.randint(1, 9, (len(h), 1)),
    "attention": lambda h: F.scaled_dot_product_attention(*[h[..., None]] * 3, dropout_p=0.3)[..., 0],
    "numpy": lambda h: h * torch.from_numpy(np.random.rand(len(h), 1)),
}


@pytest.mark.parametrize("name", NOISE)
def test_random_draws_are_not_taken_for_mixing(name):
    x, y = rows(8, 8)
    with pipeline(Net(NOISE[name]), recompute="always") as pipe:
        assert ("whole batch" in pipe.verify(x, target=y).reference) == (name != "numpy")
        assert pipe.plan.microbatches == 8


@pytest.mark.parametrize("name", NOISE)
def test_random_draws_do_not_hide_mixing(name):
    x, y = rows(8, 8)
    with pipeline(Net(lambda h: NOISE[name](h) + h.mean(0)), microbatches=2) as pipe:
        with pytest.raises(sw.ConfigError, match="mixes the rows"):
            pipe.forward_backward(x, target=y)


class WithPenalty(torch.autograd.Function):
    """It passes its input on, and in backward lets a penalty count as if it had been added to the loss."""

    @staticmethod
    def forward(context, x, penalty):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, gradient.new_ones(())


def test_a_backward_that_adds_a_gradient_of_its_own():
    class Router(nn.Linear):
        def forward(self, x):
            return WithPenalty.apply(x, 1e-3 * super().forward(x).softmax(-1).mean(0).square().sum())

    model, (x, y) = Net(Router(8, 4)), rows(8, 8)
    with pipeline(model) as pipe, pytest.warns(UserWarning, match="unit between adds a gradient"):
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)


@pytest.mark.parametrize(
    ("between", "loss_fn", "message"),
    [
        (torch.tanh, F.mse_loss, "along dimension 0. Any loss is put together from sums over rows."),
        (torch.tanh, lambda output, y: (output @ y.T).amax(), "Any loss is computed once, on the whole batch."),
        (lambda h: h + h.roll(1, 0), F.mse_loss, "one microbatch, because the code before unit last mixes"),
    ],
)
def test_the_decision_is_logged(between, loss_fn, message, caplog):
    x, y = rows(7, 8)
    warnings.filterwarnings("ignore", "The batch runs as one")
    with caplog.at_level(logging.INFO, "stagewise"), pipeline(Net(between), loss_fn=loss_fn) as pipe:
        pipe.forward_backward(x, target=y)
    assert message in caplog.text
