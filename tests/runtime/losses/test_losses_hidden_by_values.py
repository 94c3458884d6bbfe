"""Test losses whose values hide from the probe, or from a step's checks, how they depend on the whole batch."""

import losses
import pytest
import torch
from losses import errors

import stagewise as sw


def nested(out, t):
    """The count barely changes the mean, so the mean that is found without it is nearly right."""
    return (errors(out, t) + 1 / (50 + t["mask"].sum())).mean().sqrt()


def nested_through_python(out, t):
    return (errors(out, t) + 1 / (50 + t["mask"].sum().item())).mean().sqrt()


def ratio_of_mixed_rows(out, t):
    """Its value is 1 for any rows, and only its gradient shows the mixing."""
    mixed = out.cumsum(0)
    return ((mixed - mixed.detach()).exp() * t["y"]).mean()


def scaled_when_large(out, t):
    loss = (errors(out, t) * t["reward"][:, None].square()).mean()
    return loss / max(20.0, loss.item())


def chosen_by_spread(out, t):
    first, second = errors(out, t).mean(), out.abs().mean()
    return first if t["reward"].max() - t["reward"].min() < 8 else second


def chosen_by_maximum(out, t):
    first, second = errors(out, t).mean(), out.abs().mean()
    return first if t["reward"].max() < 4 else second


def chosen_by_count(out, t):
    first, second = errors(out, t).mean(), errors(out, t)[t["mask"]].mean()
    return first if (t["reward"] > 4).sum() == 0 else second


def chosen_by_read_count(out, t):
    first, second = errors(out, t).mean(), errors(out, t)[t["mask"]].mean()
    return 0.5 * (second if (t["reward"] > 4).sum().item() else first)


def chosen_by_read_value(out, t):
    first, second = (errors(out, t) * t["reward"][:, None].square()).mean(), out.abs().mean()
    return 0.5 * (first if first.item() < 20 else second)


def check_plain_and_then_unusual_batch(loss, place):
    model = losses.Model(loss, place)
    with model.pipeline(microbatches=4) as pipe:
        model.check(pipe, *losses.batch(8, 5, padded=False))
        x, target = losses.batch(8, 5)
        target["reward"][0], target["reward"][-1] = 5, -5
        model.check(pipe, x, target)


@pytest.mark.parametrize("place", losses.PLACES)
@pytest.mark.parametrize("loss", [nested, nested_through_python])
def test_a_sum_that_depends_on_another_total(loss, place):
    check_plain_and_then_unusual_batch(loss, place)


@pytest.mark.parametrize("place", losses.PLACES)
def test_rows_that_are_mixed_in_the_gradient_alone(place):
    check_plain_and_then_unusual_batch(ratio_of_mixed_rows, place)


@pytest.mark.parametrize("place", losses.PLACES)
def test_a_value_that_is_read_and_goes_back_into_the_loss(place):
    check_plain_and_then_unusual_batch(scaled_when_large, place)


@pytest.mark.filterwarnings("ignore:Stage . uses")
@pytest.mark.parametrize("place", losses.PLACES)
@pytest.mark.parametrize(
    "loss", [chosen_by_spread, chosen_by_maximum, chosen_by_count, chosen_by_read_count, chosen_by_read_value]
)
def test_a_branch_that_runs_no_other_code(loss, place):
    check_plain_and_then_unusual_batch(loss, place)


def chosen_by_large_count(out, t):
    first, second = errors(out, t).mean(), errors(out, t)[t["mask"]].mean()
    return second if (t["reward"] > 100).sum().item() > 2 else first


def scaled_when_huge(out, t):
    loss = (errors(out, t) * t["reward"][:, None].square()).mean()
    return loss / max(1e4, loss.item())


@pytest.mark.filterwarnings("ignore:Stage . uses")
@pytest.mark.parametrize("place", losses.PLACES)
@pytest.mark.parametrize("loss", [chosen_by_large_count, scaled_when_huge])
def test_a_threshold_far_from_the_first_batchs_values(loss, place):
    model = losses.Model(loss, place)
    with model.pipeline(microbatches=4) as pipe:
        x, target = losses.batch()
        model.check(pipe, x, target)
        target["reward"][:3] = 500
        model.check(pipe, x, target)


class EarlyTerm(losses.Block):
    """It adds its term to the loss before it computes its result."""

    def forward(self, x, target):
        sw.add_loss(self.loss(x, target))
        return self.linear(x).tanh()


@pytest.mark.filterwarnings("ignore:Stage . uses")
@pytest.mark.parametrize("loss", [chosen_by_spread, chosen_by_maximum, chosen_by_count])
def test_a_branch_before_the_units_last_operation(loss):
    model = losses.Model(loss, "a block")
    model.blocks[1].__class__ = EarlyTerm
    model.expected = lambda x, target: model(x, target) + loss(model.blocks[0](x, target), target)
    x, target = losses.batch()
    with model.pipeline(microbatches=4) as pipe:
        model.check(pipe, x, target)
        target["reward"][0], target["reward"][-1] = 5, -5
        model.check(pipe, x, target)


@pytest.mark.parametrize("rows", range(4, 10))
@pytest.mark.parametrize("mix", [lambda kept: kept.roll(1), lambda kept: kept.cummax(0).values], ids=["roll", "cummax"])
def test_a_mixed_mask_with_one_entry_for_each_row(mix, rows):
    model = losses.Model(lambda out, t: (errors(out, t).mean(1) * mix(t["reward"] > 0)).mean(), "loss_fn")
    with model.pipeline(microbatches=2) as pipe:
        x, target = losses.batch(rows)
        model.check(pipe, x, target | {"reward": torch.ones(rows)})
        model.check(pipe, x, target | {"reward": torch.eye(rows)[rows // 2 - 1] + torch.eye(rows)[(rows - 1) // 2]})


def logs_its_value(out, t):
    loss = errors(out, t).mean()
    assert loss.item() < 1000
    return 0.5 * loss


def logs_an_accuracy(out, t):
    sw.log_metric("accuracy", (out.argmax(-1) == t["labels"]).double().mean())
    return (errors(out, t) * t["mask"]).sum() / t["mask"].sum().item()


@pytest.mark.parametrize("loss", [logs_its_value, logs_an_accuracy])
def test_a_value_that_is_only_read_costs_no_second_forward(loss):
    model = losses.Model(loss, "loss_fn")
    with model.pipeline(microbatches=4) as pipe:
        model.check(pipe, *losses.batch())
        assert not pipe.plan.remarks
