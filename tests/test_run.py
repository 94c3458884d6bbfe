"""`Pipeline.run`, with `clip_grad_norm` and `optimizer_step(settings=)`: the calls on which the trainers stand."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from oracle import mlp, pipeline, rows, sgd
from torch import nn

import stagewise as sw


class Net(nn.Module):
    def __init__(self, *extra):
        super().__init__()
        self.blocks = nn.ModuleList([*mlp(2), *extra, *mlp(2)])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def runner(model, schedule="1f1b", ranks=2, **options):
    return pipeline(model, schedule, ranks, loss_fn=None, **options)


def step(model, batch, context):
    output = model(batch[0])
    loss = F.mse_loss(output, batch[1]) + output.std(0).sum() + model.blocks[-1][0].weight.square().sum()
    return loss, {"largest": output.max().item(), "output": output}


def accumulated(model, batches, function=step, factor=1.0):
    """The values and the gradients of plain gradient accumulation."""
    model, values = copy.deepcopy(model), []
    for batch in batches:
        loss, value = function(model, batch, None)
        (factor * loss).backward()
        values.append(value)
    return values, {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"schedule": "auto"},
        {"schedule": "zb_v"},
        {"schedule": "dualpipe_v"},
        {"recompute": "always"},
        {"launch": "local"},
        {"replicas": 2},
        {"replicas": 2, "shard": "parameters"},
    ],
    ids=str,
)
def test_the_batches_losses_add_up(options):
    model, batches = Net(), [rows(count) for count in (3, 5, 2, 4, 7)]
    values, gradients = accumulated(model, batches, factor=1 / options.get("replicas", 1))
    with runner(model, **options) as pipe:
        torch.testing.assert_close(pipe.run(step, batches, backward=False).values, values)
        assert not pipe.gradients()
        torch.testing.assert_close(pipe.run(step, batches).values, values)
        torch.testing.assert_close(pipe.gradients(), gradients)


@pytest.mark.parametrize("backward", [True, False])
def test_a_single_batch_is_cut_and_its_value_is_still_the_whole_batchs(backward):
    model, batch = Net(), rows(12)
    values, gradients = accumulated(model, [batch])
    with runner(model) as pipe:
        result = pipe.run(step, [batch], backward=backward, cut_as="step")
        assert result.microbatches == 8
        torch.testing.assert_close(result.values, values)
        torch.testing.assert_close(pipe.gradients(), gradients if backward else {})
        assert pipe.run(step, [batch], backward=backward).microbatches == 1


def test_a_cut_computes_a_value_on_which_no_loss_depends():
    def predict(model, x, context):
        return None, model(x).softmax(0)

    model, (x, _) = Net(), rows(12)
    with runner(model) as pipe:
        result = pipe.run(predict, [x], backward=False, cut_as="predict")
    assert result.microbatches == 8
    torch.testing.assert_close(result.values, [model(x).softmax(0)])


def mixup(model, batch, context):
    return step(model, (batch[0] + batch[0].flip(0), batch[1]), context)


@pytest.mark.parametrize(("extra", "function"), [([nn.BatchNorm1d(6, dtype=torch.float64)], step), ([], mixup)])
def test_a_batch_is_not_cut_where_rows_mix(extra, function):
    model, batch = Net(*extra), rows(12)
    values, gradients = accumulated(model, [batch], function)
    with runner(model) as pipe:
        result = pipe.run(function, [batch], cut_as="step")
        assert result.microbatches == 1
        torch.testing.assert_close((result.values, pipe.gradients()), (values, gradients))


def test_noise_that_goes_into_the_model_and_the_loss_is_the_same_in_both():
    def denoise(model, x, context):
        noise = torch.randn_like(x)
        return F.mse_loss(model(x + noise), noise), noise

    model, (x, _) = Net(), rows(12)
    with runner(model) as pipe:
        (noise,) = pipe.run(denoise, [x], cut_as="denoise").values
        torch.testing.assert_close(pipe.gradients(), accumulated(model, [(x + noise, noise)], plain_mse)[1])


def plain_mse(model, batch, context):
    return F.mse_loss(model(batch[0]), batch[1]), None


def test_modules_run_in_the_modes_that_the_callers_model_has():
    def modes(model, x, context):
        return model(x).sum(), [model.training, model.blocks[0].training, model.blocks[3].training]

    model, (x, _) = Net(), rows()
    with runner(model) as pipe:
        pipe(x)
        model.blocks[3].eval()
        assert pipe.run(modes, [x], backward=False).values == [[True, True, False]]
        model.eval()
        assert pipe.run(modes, [x]).values == [[False, False, False]]


def gathering(model, batch, context):
    count = sum(context.all_gather(len(batch[0])))  # before the first cut
    hidden = model.blocks[0](batch[0])
    largest = max(context.all_gather(hidden.max()))  # later stages replay this one
    for block in model.blocks[1:]:
        hidden = block(hidden)
    if context.index == 1 and batch[1].isnan().any() and not context.is_trial:
        raise ValueError("bad target")
    total = sum(context.all_gather(hidden.sum()))
    return hidden.square().sum() * total * largest / count, total


@pytest.mark.parametrize("options", [{}, {"recompute": "always"}, {"launch": "local"}], ids=str)
def test_replicas_gather_within_a_step_and_one_that_fails_leaves_none_waiting(options):
    model, batches = Net(), [rows(count) for count in (3, 5, 2, 4)]
    reference, totals = copy.deepcopy(model), []
    for pair in zip(batches[:2], batches[2:], strict=True):
        x = torch.cat([x for x, _ in pair])
        totals.append(reference(x).sum().detach())
        (reference(x).square().sum() * totals[-1] * reference.blocks[0](x).max().detach() / len(x) / 2).backward()
    with runner(model, replicas=2, **options) as pipe:
        with pytest.raises(sw.RankError, match="bad target"):
            pipe.run(gathering, [batches[0], (batches[1][0], batches[1][1] * math.nan), *batches[2:]])
        with pytest.raises(sw.PipelineError, match="Only some replicas call all_gather"):
            pipe.run(gathering, batches[:3])
        torch.testing.assert_close(pipe.run(gathering, batches).values, 2 * totals)
        torch.testing.assert_close(pipe.gradients(), {name: p.grad for name, p in reference.named_parameters()})


@pytest.mark.parametrize("options", [{}, {"replicas": 2, "shard": "gradients"}], ids=str)
def test_clipping_and_settings_between_backward_and_the_step(options):
    model, (x, y) = Net(), rows()
    reference = copy.deepcopy(model)
    F.mse_loss(reference(x), y).backward()
    norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
    torch.optim.SGD(reference.parameters(), lr=0.5, weight_decay=0.1).step()
    with pipeline(model, optimizer=sgd, **options) as pipe:
        pipe.forward_backward(x, target=y)
        assert pipe.clip_grad_norm(math.inf) == pipe.clip_grad_norm(0.01) == pytest.approx(float(norm))
        with pytest.raises(sw.ConfigError, match="each of the optimizer's 1 groups"):
            pipe.optimizer_step(settings=[{}, {}])
        with pytest.raises(sw.ConfigError, match="not a positive number"):
            pipe.clip_grad_norm(0)
        pipe.optimizer_step(settings=[{"lr": 0.5, "weight_decay": 0.1}])
        torch.testing.assert_close(pipe.state_dict(), dict(reference.state_dict()))


@pytest.mark.parametrize(
    ("model", "options", "function", "count", "message"),
    [
        (mlp, {}, step, 1, "a forward of its own"),
        (Net, {"loss_fn": F.mse_loss}, step, 1, "Leave out loss_fn"),
        (Net, {}, step, 0, "no batches"),
        (Net, {}, lambda model, batch, _: model(batch[0]).sum(), 1, r"Return a pair"),
        (Net, {}, lambda model, batch, _: (model(batch[0]), None), 1, "one element"),
    ],
)
def test_what_is_refused(model, options, function, count, message):
    with pipeline(model(), **{"loss_fn": None} | options) as pipe, pytest.raises(sw.ConfigError, match=message):
        pipe.run(function, [rows()] * count)


def test_a_cut_batch_updates_a_buffer_that_planning_has_not_seen_used():
    def counting(model, x, context):
        model.count += (model(x) > 0).sum()
        return None, None

    model, batch = Net(), rows(12)
    model.register_buffer("count", torch.zeros(()))
    with runner(model) as pipe, pytest.warns(UserWarning, match="uses count"):
        pipe.run(step, [batch, batch])
        for _ in range(2):
            assert pipe.run(counting, [batch[0]], backward=False, cut_as="counting").microbatches > 1
        assert pipe.state_dict()["count"] == 2 * (model(batch[0]) > 0).sum()


def test_a_step_may_end_before_the_last_stage_begins():
    def first_block(model, x, context):
        return None, model.blocks[0](x)

    model, batch = Net(), rows()
    with runner(model) as pipe:
        pipe.run(step, [batch, batch])
        torch.testing.assert_close(pipe.run(first_block, batch[:1], backward=False).values, [model.blocks[0](batch[0])])
