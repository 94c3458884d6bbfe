"""Test the FairScale adapter: whole programs run in real processes, and single parts run in this process."""

import copy
import pickle
import warnings

import pytest
import torch
from processes import TESTS, job, python
from torch import nn
from torch.testing import assert_close

from stagewise.compat import fairscale
from stagewise.compat.fairscale import Namespace, pop, skippable, stash, verify_skippables

PROGRAMS = TESTS / "programs"


@pytest.mark.parametrize(("program", "processes", "reports"), [("remote", 2, 1), ("stages", 4, 4), ("ampnet", 3, 3)])
def test_a_program_matches_the_plain_model(tmp_path, program, processes, reports):
    output = job("-m", processes, "stagewise.compat", PROGRAMS / f"fairscale_{program}.py", tmp_path)
    assert output.count("all alike") == reports


def test_torch_spawn_runs_a_test_in_processes_and_passes_a_skip_on():
    output = python("-m", "stagewise.compat", "-m", "pytest", "--noconftest", "-rs", PROGRAMS / "fairscale_spawned.py")
    assert "1 skipped" in output and "the ranks got to the end" in output


@pytest.mark.parametrize("kind", [fairscale.MultiProcessPipe, fairscale.AsyncPipe])
def test_wrong_arguments(kind):
    model = nn.Sequential(layer := nn.Linear(1, 1), nn.ReLU())
    for balance in (None, [1], [3], [0, 2], [-1, 3]):
        with pytest.raises(ValueError, match=r"fairscale\.nn\.pipe\.balance"):
            kind(model, balance)
    for options in ({"chunks": 0}, {"checkpoint": "sometimes"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            kind(model, [2], **options)
    with pytest.raises(ValueError, match="duplicate children"):
        kind(nn.Sequential(layer, layer), [2])
    for wrong in (layer, [layer, torch.relu], nn.Sequential(skipping(["a"], [], stash("a", None)))):
        with pytest.raises(TypeError):
            kind(wrong, [1])
    with pytest.raises(AssertionError, match="initialize_model_parallel"):
        kind(model, [2])


def test_the_later_classes_take_fewer_arguments():
    with pytest.raises(TypeError, match="retain_graph"):
        fairscale.AsyncPipe([], [], retain_graph=True)
    with pytest.raises(TypeError, match="positional"):
        fairscale.AMPnetPipe([], [])


def test_what_is_not_covered_points_to_the_native_way():
    with pytest.raises(AttributeError, match=r"fairscale\.nn\.Pipe is not covered.*stagewise\.Pipeline"):
        _ = fairscale.nn.Pipe


def skipping(stashes, pops, *commands):
    """Return a skippable layer that yields the commands, and adds each popped value to its input."""

    @skippable(stashes, pops)
    class Layer(nn.Module):
        def forward(self, x):
            for command in commands:
                x = x + ((yield command) or 0)
            return x

    return Layer()


def test_skips_work_without_a_pipe():
    space = Namespace()
    outer, inner = (skipping(["a", name], [], stash("a", n), stash(name, 0)) for n, name in ((1, "b"), (10, "c")))
    readers = [skipping([], ["a", name], pop("a"), pop(name)) for name in "cb"]
    model = nn.Sequential(outer, inner.isolate(space, only=["a"]), readers[0].isolate(space, only=["a"]), readers[1])
    verify_skippables(model)
    assert model(0) == 11 and model[:3](0) == 10 and type(outer.module).__name__ == type(outer).__name__ == "Layer"


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda space: pickle.loads(pickle.dumps(space))])
def test_a_copy_of_a_namespace_is_the_same_namespace(duplicate):
    space, writer, reader = Namespace(), skipping(["a"], [], stash("a", 5)), skipping([], ["a"], pop("a"))
    model = nn.Sequential(writer.isolate(space), reader.isolate(duplicate(space)))
    verify_skippables(model)
    assert model(1) == 6
    reader.isolate(Namespace())
    with pytest.raises(TypeError, match="no earlier layer stashes it"):
        verify_skippables(model)


def test_a_skippable_layer_s_methods_may_be_overridden():
    class Doubling(type(skipping(["a"], [], stash("a", 5)))):
        def namespaced(self, name):
            return None, "b"

        def dispatch(self, input, handle_stash, handle_pop):
            return super().dispatch(input, lambda name, value: handle_stash(name, 2 * value), handle_pop)

    model = nn.Sequential(Doubling(), skipping([], ["b"], pop("b")))
    verify_skippables(model)
    assert model(1) == 11


def test_a_deferred_batch_norm_s_methods_may_be_overridden():
    class Eager(fairscale.DeferredBatchNorm):
        def _track(self, input):
            return not super()._track(input)

    norm, x = Eager(2, momentum=1.0, chunks=9), torch.randn(4, 2, 3)
    norm(x)
    assert_close(norm.running_mean, x.mean((0, 2)))


@pytest.mark.parametrize(
    ("layer", "error", "text"),
    [
        (skipping([], [], stash("x", None)), RuntimeError, "declared as stashable"),
        (skipping([], [], pop("x")), RuntimeError, "declared as poppable"),
        (skipping(["x"], []), RuntimeError, "must be stashed"),
        (skipping([], ["x"]), RuntimeError, "must be popped"),
        (skipping([], ["x"], pop("x")), RuntimeError, "has not been stashed"),
        (skipping([], [], "x"), TypeError, "yielded 'x'"),
    ],
)
def test_wrong_yields(layer, error, text):
    with pytest.raises(error, match=text):
        layer(0)


@pytest.mark.parametrize(
    ("layers", "text"),
    [
        (["s"], "no module declared 'x' as poppable"),
        (["p", "s"], "'0' declared 'x' as poppable"),
        (["s", "s", "p"], "'1' redeclared 'x' as stashable"),
        (["s", "p", "p"], "'2' redeclared 'x' as poppable"),
        (["sp"], "both"),
    ],
)
def test_unmatched_skips(layers, text):
    with pytest.raises(TypeError, match=text):
        verify_skippables(nn.Sequential(*map(declaring, layers)))


def declaring(roles):
    """Return a layer that declares "x" as stashable if `roles` has an "s", and as poppable if it has a "p"."""
    return skipping(["x"] if "s" in roles else [], ["x"] if "p" in roles else [])


def stepped(optimizer, gradient):
    """Step the optimizer's only parameter with `gradient`, and return a copy of its new value."""
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = gradient
    optimizer.step()
    return weight.detach().clone()


def test_spectrain_predicts_from_the_true_weights():
    start, gradient = torch.randn(2, 5)
    optimizer = fairscale.SpectrainSGDMomentum([weight := nn.Parameter(start.clone())], lr=0.5)
    assert_close(true := stepped(optimizer, gradient), start - 0.5 * 0.1 * gradient)
    for forward, ahead in ((True, 3), (True, 3), (False, 1)):
        optimizer.update_weight_using_future_predictions(2, 5, 0, 1, forward=forward)
        assert_close(weight.data, true - 0.5 * ahead * 0.1 * gradient)
    assert_close(stepped(optimizer, gradient), true - 0.5 * 0.19 * gradient)


@pytest.mark.parametrize("amsgrad", [False, True])
def test_xpipe_is_adamw_whatever_it_predicts(amsgrad):
    weight, options = nn.Parameter(torch.randn(5)), {"lr": 0.1, "eps": 1e-30, "weight_decay": 0.2, "amsgrad": amsgrad}
    theirs, ours = torch.optim.AdamW([copy.deepcopy(weight)], **options), fairscale.XpipeAdam([weight], **options)
    for gradient in torch.randn(5) * torch.tensor([[1], [0.01], [-2]]):
        assert_close(stepped(ours, gradient), stepped(theirs, gradient))
        ours.update_weight_using_future_predictions(0, 4, 0, 1, forward=True)


def test_xpipe_predicts_once_for_each_group():
    optimizer = fairscale.XpipeAdam([weight := nn.Parameter(torch.randn(5))], lr=0.1, eps=1e-30)
    true = stepped(optimizer, gradient := torch.randn(5))
    for item in (2, 3):
        for forward, ahead in ((True, 3), (False, 1)):
            optimizer.update_weight_using_future_predictions(4, 8, item, 2, forward=forward)
            assert_close(weight.data, true - 0.1 * ahead * gradient.sign())
        stepped(optimizer, -gradient)


def test_the_scaler_takes_fp16_gradients():
    with warnings.catch_warnings(action="ignore"):
        assert fairscale.GradScaler().is_enabled() == torch.cuda.is_available()
    weight, scaler = nn.Parameter(torch.ones(1).half()), fairscale.GradScaler(8.0, device="cpu")
    scaler.scale(weight.sum()).backward()
    scaler.step(fairscale.MySGD([weight], lr=0.25))
    assert weight == 0.75
