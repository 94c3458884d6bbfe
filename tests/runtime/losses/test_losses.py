"""However the loss averages, uneven microbatches must give the whole batch's result."""

import copy
import functools
import warnings

import losses
import pytest
import torch
import torch.nn.functional as F
from cases import language_model, token_loss, tokens
from oracle import SCHEDULES, assert_matches, assert_same, check, gradients_of, mlp, pipeline, plain, rows
from processes import job, write
from torch import nn
from torch.utils.checkpoint import checkpoint

import stagewise as sw


def padded(ignore=-100):
    """The first microbatch has no padding, the second no label, and the third loses one in the shift."""
    labels = torch.randint(1, 11, (9, 7))
    return labels.masked_fill(torch.arange(7) >= torch.tensor([7, 7, 7, 0, 0, 1, 5, 0, 2])[:, None], ignore)


def channels_first(loss):
    return lambda logits, labels: loss(logits.transpose(1, 2), labels)


def masked_by_hand(logits, labels):
    picked = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return -(picked * (labels >= 0)).sum() / (labels >= 0).sum()


CLASSES = torch.linspace(0.1, 3, 11, dtype=torch.float64)
LOSSES = {
    "plain": (token_loss, -100),
    "shifted": (lambda out, y: token_loss(out[:, :-1], y[:, 1:]), -100),
    "shifted by padding": (lambda out, y: token_loss(out, F.pad(y, (0, 1), value=-100)[..., 1:].contiguous()), -100),
    "own index": (channels_first(nn.CrossEntropyLoss(ignore_index=0)), 0),
    "class weights": (channels_first(nn.CrossEntropyLoss(CLASSES, label_smoothing=0.1)), -100),
    "nll": (channels_first(lambda out, y: F.nll_loss(out.log_softmax(1), y, CLASSES, ignore_index=0)), 0),
    "sum": (channels_first(nn.CrossEntropyLoss(reduction="sum")), -100),
    "own division": (lambda out, y: F.cross_entropy(out.mT, y, ignore_index=0, reduction="sum") / (y > 0).sum(), 0),
    "by hand": (masked_by_hand, -100),
    "labels made inside": (lambda out, y: token_loss(out, y.masked_fill(y == 0, -100)), 0),
    "labels changed in place": (lambda out, y: token_loss(out, y.clone().masked_fill_(y == 0, -100)), 0),
    "labels picked out": (lambda out, y: F.cross_entropy(out[y > 0], y[y > 0]), 0),
    "two means": (lambda out, y: token_loss(out, y) + 2 * token_loss(out[:, 2:], y[:, :-2].flip(1)), -100),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("recompute", ["never", "always"])
def test_token_losses(name, recompute):
    loss_fn, ignore = LOSSES[name]
    options = {"loss_fn": loss_fn, "microbatches": 4, "recompute": recompute}
    plan = check(language_model(), tokens(9, 7), padded(ignore), "zb_v", **options)
    assert not plan.remarks


@pytest.mark.parametrize(
    "loss_fn",
    [nn.MSELoss(), nn.L1Loss(reduction="sum"), functools.partial(F.huber_loss, reduction="sum"), nn.CrossEntropyLoss()],
)
def test_losses_over_rows(loss_fn):
    check(mlp(), *rows(7), loss_fn=loss_fn, microbatches=3)


def test_the_models_own_loss_on_labels_that_travel_with_it():
    class First(nn.Embedding):
        def forward(self, ids, labels):
            return super().forward(ids), labels

    class Last(nn.Linear):
        def forward(self, value):
            return token_loss(super().forward(value[0])[:, :-1], value[1][:, 1:])

    model, x, y = plain([First(11, 6), Last(6, 11)]), tokens(9, 7), padded()
    with pipeline(model, loss_fn=None, microbatches=4) as pipe:
        loss = model[1](model[0](x, y))
        assert pipe.eval_step(x, y).loss == pytest.approx(loss.item())
        assert_matches(pipe, model, loss, ids=x, labels=y)


@pytest.mark.parametrize("kind", ["value", "selection", "slice", "shape"])
def test_a_loss_that_is_plain_in_the_first_microbatch_alone(kind):
    """Only one microbatch of each shape is watched, unless the loss could go by the values."""

    def loss_fn(output, target):
        if kind == "selection":
            return F.mse_loss(output[target < 50], target[target < 50])
        if kind == "slice":
            return F.mse_loss(output[:, : 6 - (target > 50).any().long()], target[:, : 6 - (target > 50).any().long()])
        if (target > 50).any() if kind == "value" else output.shape[1] > 6:
            return F.mse_loss(output, target, reduction="sum")
        return F.mse_loss(output, target)

    model, (x, y) = plain([nn.Tanh(), nn.PReLU()]), rows()
    with pipeline(model, loss_fn=loss_fn, microbatches=4) as pipe:
        assert_matches(pipe, model, loss_fn(model(x), y), x, target=y)
        x, y = rows(width=7 if kind == "shape" else 6)
        y[5, 0] = 100
        assert_matches(pipe, model, loss_fn(model(x), y), x, target=y)


def test_loss_weight():
    def loss_fn(out, target):
        return ((out - target["y"]).square() * target["mask"]).sum() / target["mask"].sum()

    (x, y), mask = rows(), torch.arange(6) < torch.tensor([6, 5, 0, 0, 1, 1, 2, 6])[:, None]
    options = {"loss_fn": loss_fn, "microbatches": 4}
    check(mlp(), x, {"y": y, "mask": mask}, loss_weight=lambda target: target["mask"].sum(), **options)
    with pytest.raises(sw.ConfigError, match="loss_weight returned -1"):
        check(mlp(), x, {"y": y, "mask": mask}, loss_weight=lambda target: -1, **options)


def test_a_batch_without_a_label_makes_no_nan():
    with pipeline(language_model(), loss_fn=token_loss) as pipe:
        assert pipe.forward_backward(tokens(4, 3), target=torch.full((4, 3), -100)).loss == 0
        gradients = pipe.gradients()
        assert len(gradients) == 14 and not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("name", LOSSES)
def test_the_same_losses_within_a_modules_forward(name):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = plain(language_model())

        def forward(self, ids, labels):
            return {"loss": LOSSES[name][0](self.layers(ids), labels)}

    model, x, y = Model(), tokens(9, 7), padded(LOSSES[name][1])
    with pipeline(model, "zb_v", loss_fn=None, microbatches=4) as pipe:
        assert_matches(pipe, model, model(x, y)["loss"], x, labels=y)


KINDS = {name: kind for kind in ("LINEAR", "NONLINEAR", "MIXING") for name in getattr(losses, kind)}
ALL = losses.LINEAR | losses.NONLINEAR | losses.MIXING


def forwards_of(model):
    """Return a list that gets the rows of each forward of the model's first layer, in inline copies too."""
    seen = []

    class Counting(nn.Linear):
        def forward(self, x):
            seen.append(len(x))
            return super().forward(x)

    model.blocks[0].linear = Counting(losses.WIDTH, losses.WIDTH)
    return seen


@pytest.mark.filterwarnings("error:The batch runs as one")
@pytest.mark.parametrize("place", losses.PLACES)
@pytest.mark.parametrize("name", ALL)
def test_any_loss_in_any_place_and_what_it_costs(name, place):
    """The first batch has no padding, and later ones have other shapes."""
    model, count = losses.Model(ALL[name], place), 2 if name in ("groups of four", "dpo") else 4
    seen, kind = forwards_of(model), KINDS[name]
    if name == "groups of four" and place in ("add_loss", "a block"):  # there, the groups decide the cut
        kind = "LINEAR"
    with model.pipeline(microbatches=count) as pipe:
        for shape in ((8, 5, False), (8, 5), (16 if count == 2 else 10, 7)):
            model.check(pipe, *losses.batch(*shape))
        x, target = losses.batch(8, 4)
        if name == "skips empty":  # it is a sum over rows until a microbatch takes the other branch
            target["mask"][:2] = False
            model.check(pipe, x, target)
        seen.clear()
        pipe.forward_backward(**model.arguments(x, target))
        assert seen == [8 // count] * count * (1 if kind == "LINEAR" else 2)
        said = " ".join(pipe.plan.remarks)
        assert ("forward" in said) == (kind != "LINEAR")
        assert ("on the whole batch" in said) == (kind == "MIXING")
        if place == "forward":
            assert pipe.eval_step(x, target) == pytest.approx(model(x, target).item(), rel=1e-9)
            assert pipe.verify(x, target).reference == "the whole batch"


ONE_OF_EACH = ["two counts", "dice", "contrastive"]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_under_every_schedule(name, schedule):
    model = losses.Model(ALL[name], "add_loss")
    with model.pipeline(schedule, microbatches=4, recompute="except_last") as pipe:
        model.check(pipe, *losses.batch(9))


@pytest.mark.parametrize(
    "options",
    [
        {"replicas": 3},
        {"replicas": 2, "shard": "gradients", "launch": "local"},
        {"replicas": 2, "shard": "parameters"},
        {"tensor_parallel": 2, "tensor_plan": {"blocks.*.linear": "colwise_gather_output"}},
        {"loss_scale": sw.LossScale(8.0)},
        {"copy": False},
    ],
    ids=lambda options: " ".join(map(str, options.values())),
)
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_with_replicas_slices_and_loss_scaling(name, schedule, options):
    """The second batch leaves a replica without rows."""
    model = losses.Model(ALL[name], "a block")
    reference = copy.deepcopy(model)
    with model.pipeline(schedule, microbatches=2, **options) as pipe:
        for x, target in (losses.batch(7), losses.batch(2)):
            reference.check(pipe, x, target)
        assert pipe.eval_step(x, target) == pytest.approx(reference.expected(x, target).item(), rel=1e-9)


def test_replicas_that_pass_their_own_shares(tmp_path):
    source = """
        import losses, torch
        from oracle import assert_matches
        torch.set_default_dtype(torch.float64)
        for loss in (losses.grpo, losses.dice, losses.dpo):
            torch.manual_seed(0)
            model = losses.Model(loss, "loss_fn")
            with model.pipeline(replicas=2, microbatches=2, launch="torchrun", data="replica") as pipe:
                for first in (3, 0, 6):
                    x, target = losses.batch(8)
                    local_rows = slice(first, None) if pipe.replica else slice(first)
                    share = model.arguments(x[local_rows], {key: value[local_rows] for key, value in target.items()})
                    assert_matches(pipe, model, model.expected(x, target), **share)
        print("all exact")
    """
    assert job(write(tmp_path, source), 4).count("all exact") == 4


def test_the_planner_holds_activations_unless_they_do_not_fit():
    layers = [nn.Sequential(nn.Linear(8, 2048), nn.Tanh(), nn.Linear(2048, 8)) for _ in range(4)]
    x, y = torch.randn(512, 8), torch.randn(512, 8)

    def in_batch_negatives(out, y):
        return F.cross_entropy(out @ y.T, torch.arange(len(y)))

    options = {"loss_fn": in_batch_negatives, "microbatches": 16, "recompute": "never"}
    roomy = check(layers, x, y, "auto", **options)
    assert roomy.schedule == "gpipe" and "hold all activations" in " ".join(roomy.remarks)
    limit = max(memory.total for memory in roomy.predicted.memory) // 2
    tight = check(layers, x, y, "auto", memory_limit=limit, **options)
    assert tight.schedule != "gpipe" and "a second forward" in " ".join(tight.remarks)


@pytest.mark.parametrize("place", losses.PLACES)
def test_later_batches_take_other_paths_through_the_loss(place):
    paths = [losses.focal, losses.grpo, losses.dice, losses.contrastive, losses.grpo]
    model = losses.Model(lambda out, target: paths[target["path"]](out, target), place)
    with model.pipeline(microbatches=4) as pipe, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Stage . uses")
        for path in (0, 1, 0, 2, 3, 4):
            x, target = losses.batch()
            model.check(pipe, x, target | {"path": path})


def test_a_first_batch_for_regression_and_a_later_one_with_labels():
    def loss_fn(out, y):
        return F.mse_loss(out, y) if y.is_floating_point() else F.cross_entropy(out.mT, y)

    model, (x, target) = plain(layers := mlp(3)), losses.batch(12)
    with pipeline(layers, loss_fn=loss_fn) as pipe:
        for y in (target["y"], target["labels"]):
            assert_matches(pipe, model, loss_fn(model(x), y), x, target=y)


def test_a_term_that_only_a_later_batch_adds():
    class Sometimes(nn.Linear):
        def forward(self, x):
            out = super().forward(x)
            if x.shape[1] > 3:
                sw.add_loss(out.sum().square())
            return out

    model = plain(layers := [Sometimes(6, 6), *mlp(3)])
    with pipeline(layers, microbatches=3) as pipe:
        for x, y in (torch.randn(2, 7, length, 6) for length in (3, 4, 3)):
            term = layers[0](x).sum().square() * (x.shape[1] > 3)
            assert_matches(pipe, model, F.mse_loss(model(x), y) + term, x, target=y)


@pytest.mark.parametrize("name", ["mse", "masked mean", "times one over numel", "rmse", "dice by class"])
def test_ragged_microbatches_count_by_their_sums(name):
    loss_fn = ALL.get(name, lambda out, target: F.mse_loss(out, target["y"]))
    model, parts = plain(layers := mlp(3)), [losses.batch(*shape) for shape in ((2, 3), (1, 7), (3, 4))]
    out = torch.cat([model(x).flatten(0, 1) for x, _ in parts])[None]
    target = {key: torch.cat([part[key].flatten(0, 1) for _, part in parts])[None] for key in ("y", "mask")}
    inputs, targets = map(sw.Microbatches, zip(*parts, strict=True))
    with pipeline(layers, loss_fn=loss_fn) as pipe:
        assert_matches(pipe, model, loss_fn(out, target), inputs, target=targets)
        assert "shapes differ" in pipe.verify(inputs, target=targets).reference


def test_ragged_microbatches_with_a_loss_that_mixes_rows():
    parts = [losses.batch(*shape) for shape in ((2, 3), (3, 4))]
    inputs, targets = map(sw.Microbatches, zip(*parts, strict=True))
    with pipeline(mlp(3), loss_fn=losses.contrastive) as pipe:
        with pytest.raises(sw.ConfigError, match=r"the loss needs the whole batch.*shapes"):
            pipe.forward_backward(inputs, target=targets)


@pytest.mark.parametrize("name", ["selection", "selected mse", "masked mean", "grpo"])
def test_an_empty_selection_makes_no_nan(name):
    model, (x, target) = losses.Model(ALL[name], "loss_fn"), losses.batch()
    empty = target | {"mask": torch.zeros_like(target["mask"])}
    with model.pipeline() as pipe:
        assert pipe.forward_backward(**model.arguments(x, empty)).loss == 0
        assert [bool(gradient.any()) for gradient in pipe.gradients().values()] == [False] * 8
        model.check(pipe, x, target)


def test_a_gradient_that_is_zero_is_not_absent():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.extra, self.last = (nn.Linear(4, 4) for _ in range(3))

        def forward(self, x, flag):
            h = self.first(x)
            return self.last(h + self.extra(h) * flag[:, None] if flag.any() else h)

    model, x, flag, y = Net(), torch.randn(2, 4), torch.tensor([False, True]), torch.tensor([1, -100])
    with pipeline(model, loss_fn=F.cross_entropy) as pipe, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Stage . uses")
        assert_matches(pipe, model, F.cross_entropy(model(x, flag), y), x, flag, target=y)
        assert not pipe.gradients()["extra.bias"].any()


def test_metrics_that_share_the_losss_count_are_the_whole_batchs():
    def loss_fn(out, target):
        mask, count = target["mask"], target["mask"].sum()
        correct = ((out.argmax(-1) == target["labels"]) * mask).sum()
        loss = (losses.errors(out, target) * mask).sum() / count
        for name, value in {"loss": loss, "accuracy": correct / count, "read": correct.item() / count.item()}.items():
            sw.log_metric(name, value)
        return loss

    model, (x, target) = losses.Model(loss_fn, "loss_fn"), losses.batch()
    accuracy = ((model(x, target).argmax(-1) == target["labels"]).sum() / target["mask"].sum()).item()
    with model.pipeline(microbatches=4) as pipe:
        result = model.check(pipe, x, target)
        assert result.metrics == pytest.approx({"loss": result.loss, "accuracy": accuracy, "read": accuracy})
        assert pipe.eval_step(**model.arguments(x, target)).weight == target["mask"].sum()


class HandWritten(torch.autograd.Function):
    @staticmethod
    def forward(context, out, mask):
        context.save_for_backward(2 * out * mask / mask.sum())
        return (out.square() * mask).sum() / mask.sum()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0], None


WITH_OWN_BACKWARD = {
    "custom function": lambda out, t: HandWritten.apply(out, t["mask"][..., None]),
    "checkpointed sum": lambda out, t: checkpoint(ALL["sum"], out, t, use_reentrant=False) / t["mask"].sum(),
    "checkpointed dice": lambda out, t: checkpoint(losses.dice, out, t, use_reentrant=False),
    "reentrant": lambda out, t: checkpoint(lambda out: ALL["masked mean"](out, t), out, use_reentrant=True),
}


@pytest.mark.parametrize("name", WITH_OWN_BACKWARD)
@pytest.mark.parametrize("place", ["loss_fn", "forward"])
def test_a_loss_whose_backward_is_not_autograds(name, place):
    model = losses.Model(WITH_OWN_BACKWARD[name], place)
    with model.pipeline(microbatches=4) as pipe:
        model.check(pipe, *losses.batch())


@pytest.mark.parametrize("name", ["masked mean", "balance", "contrastive"])
def test_a_term_that_travels_through_a_list(name):
    class Carrying(nn.Linear):
        def forward(self, value):
            x, target, term = value
            out = super().forward(x).tanh()
            return out, target, term + ALL[name](out, target)

    model, (x, target) = (
        plain(layers := [lambda value: value, *(Carrying(6, 6) for _ in range(3)), lambda value: value[2]]),
        losses.batch(),
    )
    with pipeline(layers, loss_fn=None, microbatches=4) as pipe:
        assert_matches(pipe, model, model((x, target, 0.0)), (x, target, 0.0))


def test_a_step_that_pauses_adds_the_whole_batchs_terms():
    model, (x, target) = losses.Model(losses.dice, "loss_fn"), losses.batch()
    model.blocks[1].loss = losses.dice
    term = losses.dice(model.blocks[1](model.blocks[0](x, target), target), target)
    with model.pipeline(microbatches=4) as pipe:
        step = pipe.forward(x, target)
        losses.dpo(step.output, target).backward()
        step.backward()
        assert_same(pipe.gradients(), gradients_of(model, losses.dpo(model(x, target), target) + term))


@pytest.mark.parametrize("name", ["sized by hand", "masked mean", "contrastive"])
def test_a_model_that_takes_only_two_rows(name):
    class Fixed(nn.Linear):
        def forward(self, x):
            return super().forward(x.view(2, 5, 6))

    model, (x, target) = plain(layers := [Fixed(6, 6), *mlp(3)]), losses.batch()
    with pipeline(layers, loss_fn=ALL[name], microbatches=4) as pipe:
        assert_matches(pipe, model, ALL[name](torch.cat([model(two) for two in x.split(2)]), target), x, target=target)


def test_verify_raises_where_loss_weight_is_not_true():
    model, (x, target) = losses.Model(losses.grpo, "loss_fn"), losses.batch(2)
    with model.pipeline(loss_weight=lambda _: 1) as pipe:
        with pytest.raises(sw.PipelineError, match=r"the loss \(.*blocks.0.linear.weight.*loss_weight"):
            pipe.verify(**model.arguments(x, target))


def test_without_the_survey_microbatches_of_unequal_lengths_need_a_loss_weight():
    """Their rows and their labels give different weights, and only the probe could tell which the loss averages."""

    def loss_fn(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    model = nn.Sequential(nn.Embedding(5, 6), nn.Linear(6, 5))
    parts = [torch.randint(5, (4, 2)), torch.randint(5, (2, 8))]
    ids = sw.Microbatches(parts)
    with pipeline(model, loss_fn=loss_fn, survey=False) as pipe, pytest.raises(sw.ConfigError, match="loss_weight="):
        pipe.forward_backward(ids, target=ids)
    whole = torch.cat([part.flatten() for part in parts])[None]
    with pipeline(model, loss_fn=loss_fn, survey=False, loss_weight=torch.numel) as pipe:
        assert_matches(pipe, model, loss_fn(model(whole), whole), ids, target=ids)
