"""The next call follows what the caller has changed in the model and the loss, or names what it cannot follow."""

import argparse
import copy
import dataclasses
import functools
import gc
import os
import signal
import sys
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches, assert_same, dense, mlp, pipeline, plain, rows, sgd
from processes import job, write
from torch import nn

import stagewise as sw

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
launches = pytest.mark.parametrize("launch", ["inline", "local"])
COEFFICIENT = 1.0


def matches(pipe, model, loss_fn=F.mse_loss):
    x, y = rows()
    assert_matches(pipe, model, loss_fn(model(x), y), x, target=y)


@dataclasses.dataclass(slots=True)
class Slotted:
    beta: float = 1.0


class Trainer:
    def __init__(self):
        self.beta, self.status, self.history = 1.0, "", []

    def loss(self, output, target):
        return F.mse_loss(output, target) + self.beta * output.abs().mean()


def with_a_global(output, target):
    return COEFFICIENT * F.mse_loss(output, target)


def a_closure_variable():
    beta = 0.0

    def change(value):
        nonlocal beta
        beta = value

    return lambda output, target: F.mse_loss(output, target) + beta * output.abs().mean(), change


def a_global_of_an_imported_module():
    return with_a_global, functools.partial(setattr, sys.modules[__name__], "COEFFICIENT")


def an_attribute_of_a_trainer():
    trainer = Trainer()

    def change(value):
        trainer.beta, trainer.status = value, f"at {value}"
        trainer.history.append(value)
        if len(trainer.history) > 1:  # by now the pipeline has its copy
            trainer.unpicklable = (step for step in trainer.history)

    return trainer.loss, change


def an_attribute_of_a_torch_loss():
    loss_fn = nn.HuberLoss()
    return loss_fn, lambda value: setattr(loss_fn, "delta", 0.1 + value)


def a_keyword_of_a_partial():
    loss_fn = functools.partial(F.huber_loss, delta=1.0)
    return loss_fn, lambda value: loss_fn.keywords.update(delta=0.1 + value)


def an_attribute_of_the_function():
    def loss_fn(output, target):
        return loss_fn.beta * F.mse_loss(output, target)

    return loss_fn, functools.partial(setattr, loss_fn, "beta")


class Schedule:
    scale = 1.0

    def __getitem__(self, step):
        return self.scale / step


class Settings(dict):
    def __setattr__(self, name, value):
        self[name] = vars(self)[name] = value


def in_a_default_argument():
    settings = {"beta": 1.0}
    return (
        lambda output, target, defaults=settings: defaults["beta"] * F.mse_loss(output, target),
        lambda v: settings.update(beta=v),
    )


def held_in(holder, read, change):
    return lambda output, target: F.mse_loss(output, target) * (1 + read(holder)), functools.partial(change, holder)


def a_reference_model():
    teacher = nn.Linear(6, 6).requires_grad_(False)
    return lambda output, target: F.mse_loss(output, teacher(target)), lambda value: teacher.bias.add_(value)


LOSSES = {
    "closure": a_closure_variable,
    "global": a_global_of_an_imported_module,
    "function": an_attribute_of_the_function,
    "trainer": an_attribute_of_a_trainer,
    "torch's loss": an_attribute_of_a_torch_loss,
    "partial": a_keyword_of_a_partial,
    "teacher": a_reference_model,
    "dict": lambda: held_in({"a": {"b": 1.0}}, lambda d: d["a"]["b"], lambda d, v: d["a"].update(b=v)),
    "new dict": lambda: held_in({"a": {"b": 1.0}}, lambda d: d["a"]["b"], lambda d, v: d.update(a={"b": v})),
    "list": lambda: held_in([1.0], sum, list.append),
    "namespace": lambda: held_in(argparse.Namespace(b=1.0), lambda n: n.b, lambda n, v: setattr(n, "b", v)),
    "slots": lambda: held_in(Slotted(), lambda s: s.beta, lambda s, v: setattr(s, "beta", v)),
    "default": in_a_default_argument,
    "operator": lambda: held_in(Schedule(), lambda s: s[2], lambda s, v: setattr(s, "scale", v)),
    "dict with attributes": lambda: held_in(Settings(), lambda s: s.beta, lambda s, v: setattr(s, "beta", v)),
    "tensor": lambda: held_in(torch.tensor(1.0), lambda t: t, lambda t, v: t.data.fill_(v)),
    "array": lambda: held_in(torch.ones(2).numpy(), lambda a: a[1], lambda a, v: a.fill(v)),
}


@launches
@pytest.mark.parametrize("name", LOSSES)
def test_a_value_that_the_loss_reads(name, launch):
    (loss_fn, change), model = LOSSES[name](), plain(mlp(2))
    change(3.0)  # a worker that imports the module would not know this
    with pipeline(model, launch=launch, loss_fn=loss_fn) as pipe:
        matches(pipe, model, loss_fn)
        for value in (0.0, 5.0, 0.5):
            change(value)
            matches(pipe, model, loss_fn)


class Scale(nn.Module):
    shift = 0.0

    def __init__(self, config):
        super().__init__()
        self.config, self.factors, self.kind, self.activation = config, [1.0], "plain", torch.tanh
        self.register_buffer("tau", torch.tensor(1.0))

    def forward(self, x):
        x = self.activation(x * self.config.gain * sum(self.factors) / self.tau + self.shift)
        return x.square() if self.kind == "square" else x


class Net(nn.Module):
    backwards = False

    def __init__(self):
        super().__init__()
        self.config, self.temperature = argparse.Namespace(gain=1.0), 1.0
        self.blocks = nn.ModuleList(nn.Sequential(dense(), Scale(self.config)) for _ in range(4))

    def forward(self, x):
        for block in reversed(self.blocks) if self.backwards else self.blocks:
            x = block(x) / self.temperature
        return x


@pytest.mark.parametrize(
    "options", [{"launch": "local"}, {"replicas": 2, "shard": "parameters"}, {"recompute": "always"}, {"copy": False}]
)
def test_attributes_of_the_models_modules(options, monkeypatch):
    changes = [
        lambda model: setattr(model, "temperature", 0.5),
        lambda model: setattr(model.config, "gain", 2.0),
        lambda model: model.blocks[3][1].factors.append(0.5),
        lambda model: setattr(model.blocks[3][1], "factors", [0.25]),
        lambda model: model.blocks[3][1].factors.append(0.5),
        lambda model: setattr(model.blocks[0][1], "kind", "square"),
        lambda model: setattr(model.blocks[2][1], "activation", F.gelu),
        lambda model: model.blocks[2][1].tau.fill_(3.0),
        lambda model: setattr(model.blocks[3][1], "tau", torch.tensor(0.5)),
        lambda model: monkeypatch.setattr(Scale, "shift", 0.3),
        lambda model: setattr(model.blocks[1][1], "shift", 0.1),
        lambda model: delattr(model.blocks[1][1], "shift"),
        lambda model: setattr(model, "config", argparse.Namespace(gain=0.5)),
        lambda model: setattr(model.blocks[0][1].config, "gain", 1.5),
        lambda model: [setattr(block[1], "config", model.config) for block in model.blocks[2:]],
        lambda model: setattr(model.config, "gain", 0.7),
    ]
    model = Net()
    reference = copy.deepcopy(model)
    with pipeline(model, **options) as pipe:
        for change in changes:
            change(model), change(reference)
            matches(pipe, reference)


def test_a_layer_that_is_a_function_and_a_model_that_only_the_pipeline_has():
    settings, gain = argparse.Namespace(gain=1.0), 1.0
    with pipeline([Scale(settings), lambda x: x * gain], launch="local") as pipe:
        x, settings.gain, gain = rows()[0], 2.0, 3.0
        torch.testing.assert_close(pipe(x), 3 * torch.tanh(2 * x))


@launches
def test_a_change_that_makes_the_loss_or_a_layer_mix_rows(launch):
    class Centre(nn.Module):
        amount = 0.0

        def forward(self, x):
            return x - self.amount * x.mean(0)

    def loss_fn(output, target):
        contrast = F.cross_entropy(output @ target.T, torch.arange(len(output)))
        return (
            F.mse_loss(output, target) + weights["contrast"] * contrast + weights["root"] * output.square().sum().sqrt()
        )

    model, weights = plain([dense(), Centre(), dense()]), {"contrast": 0.0, "root": 0.0}
    with pipeline(model, launch=launch, loss_fn=loss_fn) as pipe:
        for weights["root"], weights["contrast"] in [(0.0, 0.0), (1e-12, 0.0), (1.0, 0.0), (0.0, 1.0)]:
            matches(pipe, model, loss_fn)
        model[1].amount = 1.0
        with pytest.warns(UserWarning, match="unit 1 mixes the rows"):
            matches(pipe, model, loss_fn)


def test_another_ignore_index():
    model, loss_fn, x = plain(mlp(2)), nn.CrossEntropyLoss(), rows()[0]
    labels = torch.tensor([1, 2, 3, 1, 4, 4, 4, 2])
    with pipeline(model, loss_fn=loss_fn, microbatches=4) as pipe:
        for loss_fn.ignore_index in (5, 4):
            assert_matches(pipe, model, loss_fn(model(x), labels), x, target=labels)


@launches
def test_a_module_that_is_put_into_eval_mode_and_back(launch):
    model = plain([dense(), nn.BatchNorm1d(6), dense()])
    with pipeline(model, launch=launch) as pipe:
        pipe.eval_step(rows()[0], target=rows()[1])
        model[1].eval()
        matches(pipe, model)
        model.eval()  # as a reference might be, which says nothing about training
        matches(pipe, model)
        model.train()
        with pytest.warns(UserWarning, match="batch norm in train mode"):
            matches(pipe, model)


@pytest.mark.parametrize(
    "options",
    [{"launch": "local", "schedule": "auto"}, {"schedule": "zb_v"}, {"replicas": 2, "shard": "optimizer"}],
)
def test_gradual_unfreezing(options):
    model = plain(mlp(4))
    model[3][0].weight = model[0][0].weight
    model[:3].requires_grad_(False)
    reference = copy.deepcopy(model)
    optimizer = sgd(reference.parameters())
    with pipeline(model, optimizer=sgd, **options) as pipe:
        for layer, flag in [(3, True), (2, True), (0, True), (2, False), (2, True)]:
            model[layer].requires_grad_(flag), reference[layer].requires_grad_(flag)
            x, y = rows()
            optimizer.zero_grad()
            F.mse_loss(reference(x), y).backward()
            optimizer.step()
            pipe.train_step(x, target=y)
        assert_same(pipe.state_dict(), reference.state_dict())


def test_freezing_drains_an_asynchronous_schedule():
    model, batches = plain(mlp(2)), [rows() for _ in range(2)]
    states = []
    for by_hand in (True, False):
        original = copy.deepcopy(model)
        with pipeline(original, "pipedream", optimizer=sgd, microbatches=4) as pipe:
            pipe.train_step(batches[0][0], target=batches[0][1])
            if by_hand:
                pipe.on_ranks(lambda modules, _: modules["0"].requires_grad_(False) if "0" in modules else None)
            else:
                original[0].requires_grad_(False)
            pipe.train_step(batches[1][0], target=batches[1][1])
            states.append(pipe.state_dict())
    assert_same(*states, exact=True)


def test_freezing_everything_is_refused_until_it_is_undone():
    model, (x, y) = plain(mlp(2)), rows()
    with pipeline(model, optimizer=sgd) as pipe:
        model.requires_grad_(False)
        torch.testing.assert_close(pipe(x), model(x))
        for _ in range(2):
            with pytest.raises(sw.ConfigError, match="pass the pipeline a copy"):
                pipe.train_step(x, target=y)
        model.requires_grad_(True)
        matches(pipe, model)


class Annealing(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.calls, self.log, self.stats = 0, [], {"rows": 0}
        self.register_buffer("mean", torch.zeros(6))

    def forward(self, x):
        self.note(x)
        return super().forward(x) / (self.calls + len(self.log) + self.stats["rows"]) + self.mean.clone()

    def note(self, x):
        self.calls += 1
        self.log.append(x.detach())
        self.stats["rows"] += len(x)
        self.mean.data.add_(x.detach().mean(0))


@launches
def test_the_original_trains_beside_the_pipeline_as_a_reference(launch):
    model = plain([dense(), nn.BatchNorm1d(6), Annealing()])
    optimizer = sgd(model.parameters())
    named = pytest.warns(UserWarning, match=r"does not follow the change to model\.2\.calls")
    with pipeline(model, launch=launch, optimizer=sgd, microbatches=1) as pipe, named as caught:
        for _ in range(3):
            x, y = rows()
            optimizer.zero_grad()
            (loss := F.mse_loss(model(x), y)).backward()
            assert pipe.train_step(x, target=y).loss == pytest.approx(loss.item(), rel=1e-9)
            optimizer.step()
        assert_same(pipe.state_dict(), model.state_dict())
    assert len(caught) == 1


def average_into(average, value):
    average.lerp_(value, 0.5)


class Averaging(nn.Linear):
    """This layer's code does not show that it changes `mean`, and seems to show that it changes `tau`."""

    def __init__(self):
        super().__init__(6, 6)
        self.register_buffer("mean", torch.zeros(6))
        self.register_buffer("table", torch.arange(6.0))
        self.tau, self.criterion = torch.tensor(1.0), nn.BCEWithLogitsLoss(pos_weight=torch.ones(6))

    def forward(self, x):
        average_into(self.mean, x.detach().mean(0))
        self.tau = self.tau.to(x.device)
        return super().forward(x) * self.table * self.criterion.pos_weight / self.tau


@pytest.mark.parametrize("use", ["run", "load", "empty", "cast"])
def test_the_originals_buffers_do_not_replace_the_pipelines(use):
    model, (x, y) = plain([dense(), Averaging()]), rows()
    with pipeline(model, microbatches=1) as pipe:
        pipe.forward_backward(x, target=y)
        expected = pipe.state_dict()
        if use == "run":
            model(100 * x)
        elif use == "load":
            model.load_state_dict({name: value + 1 for name, value in expected.items()})
        elif use == "empty":
            model.to_empty(device="cpu")
        else:
            model.bfloat16()
        with warnings.catch_warnings(action="ignore"):
            assert_same(pipe.state_dict(), expected, exact=True)


def test_a_tensor_that_the_forward_turns_out_to_leave_alone():
    model = plain([dense(), Averaging()])
    reference = copy.deepcopy(model)
    with pipeline(model, microbatches=1) as pipe:
        matches(pipe, reference)
        for twin in (model, reference):
            twin[1].tau = torch.tensor(3.0)
            twin[1].criterion.pos_weight.fill_(2.0)
        matches(pipe, reference)


def test_layers_that_are_all_put_into_eval_mode_still_train():
    layers = [dense(), nn.BatchNorm1d(6)]
    reference = copy.deepcopy(plain(layers))
    with pipeline(layers, microbatches=1) as pipe:
        plain(layers).eval()
        matches(pipe, reference)


def test_what_no_forward_reads_is_not_probed_again():
    model, seen = Net(), []
    model.history, model.best = {}, float("nan")
    model.blocks[0].register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    with pipeline(model, microbatches=2) as pipe:
        for step in range(3):
            seen.clear()
            model.history[step], model.status = 1.0, f"step {step}"
            pipe.forward_backward(rows()[0], target=rows()[1])
    assert set(seen) == {4}


def test_a_class_that_is_defined_again():
    def settings_with(factor):
        class Redefined:
            def beta(self):
                return factor

        return Redefined()

    def loss_fn(output, target):
        return settings.beta() * F.mse_loss(output, target)

    model, settings = plain(mlp(2)), settings_with(1.0)
    with pipeline(model, launch="local", loss_fn=loss_fn) as pipe:
        settings = settings_with(2.0)
        matches(pipe, model, loss_fn)


@launches
def test_hooks_from_on_ranks_are_neither_doubled_nor_take_anothers_place(launch):
    def add_hook(modules, optimizer=None):
        for module in modules.modules():
            if isinstance(module, nn.Tanh):
                module.register_forward_hook(lambda *args: 2 * args[2])

    shared = nn.Tanh()
    shared._forward_hooks.update(dict.fromkeys(range(4), lambda *args: args[2] + 1))  # a new process's first numbers
    model = plain([nn.Linear(6, 6), shared, nn.Linear(6, 6), shared])
    reference = copy.deepcopy(model)
    with pipeline(model, launch=launch) as pipe:
        pipe.on_ranks(add_hook)
        reference[1]._forward_hooks[-1] = lambda *args: 2 * args[2]
        matches(pipe, reference)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model[1].register_forward_hook(lambda *_: None), r"hooks of model\.1 .*pipe\.on_ranks"),
        (lambda model: model[1].register_full_backward_hook(lambda *_: None), r"hooks of model\.1 "),
        (lambda model: model.load_state_dict(plain(mlp(2)).state_dict()), r"0\.0\.weight.*pipe\.load_state_dict"),
        (lambda model: model[1][0].weight.data[4, 1:3].zero_(), r"original's 1\.0\.weight changed"),
        (lambda model: model[1][0].bias.register_hook(torch.neg), r"hooks of model\.1\.0\.bias"),
        (lambda model: model[1].__setitem__(1, nn.ReLU()), r"replacement of model\.1\.1\. Make a new pipeline"),
        (lambda model: setattr(model[0], "forward", lambda x: model[1](x)), r"model\.0\.forward refers to the orig"),
    ],
)
def test_what_cannot_be_followed_is_named_once(change, message):
    model, (x, y) = plain(mlp(2)), rows()
    expected = F.mse_loss(model(x), y).item()
    with pipeline(model) as pipe:
        change(model)
        with pytest.warns(UserWarning, match=message) as caught:
            losses = [pipe.forward_backward(x, target=y).loss for _ in range(2)]
    assert [warning.filename for warning in caught] == [__file__]
    assert losses == pytest.approx([expected] * 2)


def test_a_change_that_the_copy_cannot_take_leaves_the_pipeline_alive():
    model, (x, y) = plain(mlp(2)), rows()
    model[0].table = torch.ones(2).numpy().copy()
    with pipeline(model) as pipe:
        model[0].table.resize(3, refcheck=False)
        with pytest.warns(UserWarning, match=r"model\.0\.table .* cannot be copied"):
            assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)


def test_weights_that_are_given_to_the_pipeline_too_are_not_named():
    model = plain(mlp(2))
    with pipeline(model) as pipe:
        model.load_state_dict(plain(mlp(2)).state_dict())
        pipe.load_state_dict(model.state_dict())
        matches(pipe, model)


def test_the_pipeline_does_not_keep_the_original_alive():
    model = Net()
    model.blocks[0].append(nn.RNNCell(6, 6))
    model.favourites = [model.blocks[0]]
    weights = [weakref.ref(parameter) for parameter in model.parameters()]
    with pipeline(model) as pipe:
        pipe.forward_backward(rows()[0], target=rows()[1])
        del model
        gc.collect()
        assert not any(weight() is not None for weight in weights)
        pipe.forward_backward(rows()[0], target=rows()[1])


def test_a_paused_step_recomputes_with_the_values_of_its_forward():
    model, (x, y) = Net(), rows()
    with pipeline(model, recompute="always") as pipe:
        step = pipe.forward(x)
        model.temperature = 5.0
        pipe(x)
        model.temperature = 1.0
        F.mse_loss(step.output, y).backward()
        step.backward()
        F.mse_loss(model(x), y).backward()
        assert_same(pipe.gradients(), {name: parameter.grad for name, parameter in model.named_parameters()})


def adjust(modules, optimizer=None):
    modules.temperature = 0.5
    for module in modules.modules():
        if isinstance(module, Scale):
            module.kind = "square"
            module.handle = module.register_forward_hook(lambda module, _, output: output * module.tau * 1.5)
        elif isinstance(module, nn.Linear):
            module.bias.requires_grad_(False)


def remove_hooks(modules, optimizer=None):
    for module in modules.modules():
        if isinstance(module, Scale):
            module.handle.remove()


@launches
def test_what_on_ranks_sets_survives_planning(launch):
    model = Net()
    model.backwards = True  # only a batch shows that the blocks run in another order than they are declared in
    with pipeline(model, launch=launch) as pipe:
        before = pipe.plan.unit_ranks
        pipe.on_ranks(adjust)
        adjust(reference := copy.deepcopy(model))
        matches(pipe, reference)
        assert pipe.plan.unit_ranks != before
        pipe.on_ranks(remove_hooks)
        remove_hooks(reference)
        matches(pipe, reference)


def test_changes_survive_a_restart(tmp_path):
    def on_step(report):
        if report.step == 1:
            model.config.gain = 2.0
        if report.step == 4:  # the checkpoint of this step has the block frozen
            model.blocks[1].requires_grad_(True)
        if report.step == 5 and doomed:
            os.kill(doomed.pop(), signal.SIGKILL)

    first, data, states = Net(), [rows() for _ in range(6)], []
    first.blocks[1].requires_grad_(False)
    for launch in ("inline", "local"):
        model = copy.deepcopy(first)
        with pipeline(model, launch=launch, optimizer=sgd) as pipe, pytest.warns(UserWarning) as caught:
            pipe.on_ranks(adjust)
            doomed = pipe.on_ranks(lambda *_: os.getpid())[1:] if launch == "local" else []
            model.blocks[0].register_forward_hook(lambda *_: None)
            pipe.fit(data, on_step=on_step, checkpoints=tmp_path / launch, save_every=2, progress=False)
            states.append(pipe.state_dict())
    assert any("Rank 1 has gone" in str(warning.message) for warning in caught)
    assert_same(*states, exact=True)


def test_under_torchrun(tmp_path):
    script = """
        import os, pytest, torch, stagewise as sw
        from test_changes import *
        torch.set_default_dtype(torch.float64)
        torch.manual_seed(0)
        model, (loss_fn, change), rank = Net(), a_closure_variable(), int(os.environ["RANK"])
        model.blocks[0].requires_grad_(False)
        with pipeline(model, launch="torchrun", loss_fn=loss_fn) as pipe:
            for value in (0.0, 2.0):
                change(value)
                model.temperature = 1 + value
                if rank == 0:
                    model.label = f"only here, at {value}"
                matches(pipe, model, loss_fn)
            model.blocks[0].requires_grad_(rank == 0)
            with pytest.raises(sw.ConfigError, match="disagree on requires_grad"):
                matches(pipe, model, loss_fn)
            model.blocks[0].requires_grad_(True)
            matches(pipe, model, loss_fn)
        print("finished")
    """
    assert job(write(tmp_path, script), 2).count("finished") == 2
