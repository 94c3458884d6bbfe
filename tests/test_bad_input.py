"""Each mistake is named with its values and a remedy, before any weight changes."""

import threading

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches, assert_same, check, dense, mlp, pipeline, plain, rows, sgd
from torch import nn

import stagewise as sw


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 8}, "needs 8 stages, but the model has only 7 units. Use fewer ranks"),
        ({"ranks": 4, "schedule": "zb_v"}, 'needs 8 stages.*only 7.*schedule="1f1b"'),
        ({"split": [3, 1]}, r"split=\[3, 1\] places 4 units, but the model has 7. Give counts that add up to 7"),
        ({"split": [3, 1, 3]}, "makes 3 stages.*has 2"),
        ({"split": [7, 0]}, "counts from 1 up"),
        ({"split": ["44"]}, "Did you mean '4'"),
        ({"split": ["0"]}, "leaves a stage empty"),
        ({"split": "uniformly"}, "Did you mean 'uniform'"),
        ({"schedule": "zbv"}, "Did you mean 'zb_v'"),
        ({"launch": "locale"}, "Did you mean 'local'"),
        ({"launch": "torchrun"}, "Start it with torchrun"),
        ({"device": "gpu"}, "Unknown device 'gpu'"),
        ({"device": "cuda:99"}, "torch finds"),
        ({"device": ["cpu"]}, "1 devices, but there are 2 workers"),
        ({"keep_eval": ["3.00"]}, "Did you mean '3.0'"),
        ({"ranks": 0, "clip_norm": -1, "recompute": True}, "(?s)ranks=0.*clip_norm=-1.*recompute True"),
        ({"microbatches": 2.5}, "whole number"),
        ({"optimizer": sgd(dense().parameters())}, "optimizer=lambda parameters"),
        ({"optimizer": lambda _: sgd(dense().parameters())}, "not the pipeline's"),
        ({"optimizer": torch.optim.LBFGS}, "LBFGS"),
        ({"lr_scheduler": lambda optimizer: None}, "needs an optimizer"),
        ({"loss_fn": nn.MSELoss}, r"MSELoss\(\)"),
        ({"copy": False, "launch": "local"}, "copy_to"),
        ({"schedule": sw.Schedule([[("F", 0, 0), ("BW", 0, 0)]])}, "for 1 ranks.*ranks=2"),
    ],
)
def test_options(options, message):
    with pytest.raises(sw.ConfigError, match=message) as caught:
        pipeline(mlp(7), **options)
    assert isinstance(caught.value, ValueError) and isinstance(caught.value, sw.PipelineError)


def aliased():
    layers = [nn.Linear(6, 6), nn.Linear(6, 6)]
    layers[1].weight = nn.Parameter(layers[0].weight)
    return layers


def locked():
    layers = mlp(2)
    layers[0].lock = threading.Lock()
    return layers


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (list, "no layers"),
        (lambda: "gpt2", "is a str"),
        (lambda: [dense(), 3], "Layer 1 is 3"),
        (lambda: [dense(), nn.ReLU], "Layer 1 is <class"),
        (lambda: [dense(), sw.Lazy(dense())], "sw.Lazy.lambda"),
        (lambda: [dense(), sw.Lazy(lambda: None)], "layer 1 returned a NoneType"),
        (lambda: [dense(), nn.LazyLinear(3)], "no shape yet: 1.weight"),
        (lambda: [dense(), nn.Linear(6, 6, device="meta")], "meta device: 1.weight"),
        (aliased, "0.weight and 1.weight are two parameters on the same memory"),
        (locked, "cannot be copied.*lock"),
    ],
)
def test_models(model, message):
    with pytest.raises(sw.ConfigError, match=message):
        pipeline(model())


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (lambda x, y: ([x], {"target": y[:5]}), "argument 0 has 8, target has 5.*sw.Whole"),
        (lambda x, y: ([x[:0]], {"target": y[:0]}), "argument 0, target has no rows"),
        (lambda x, y: ([], {}), "no arguments"),
        (lambda x, y: ([x], {}), "no target"),
        (lambda x, y: ([x, y], {}), "2 positional arguments.*as target="),
        (lambda x, y: ([sw.Microbatches([x])], {"target": sw.Microbatches([y, y])}), "number of parts"),
    ],
)
def test_batches(batch, message, planned):
    model, (x, y) = plain(mlp()), rows()
    args, kwargs = batch(x, y)
    with pipeline(model, optimizer=sgd, example=(x, y) if planned else None) as pipe:
        with pytest.raises(sw.ConfigError, match=message):
            pipe.train_step(*args, **kwargs)
        assert_same(pipe.state_dict(), model.state_dict(), exact=True)
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_fn": nn.MSELoss(reduction="none")}, r"scalar tensor, but returned a tensor of shape \[1, 6\]"),
        ({"loss_fn": lambda out, y: 1.0}, "returned a float"),
        ({"optimizer": None}, "train_step needs an optimizer"),
        ({"loss_fn": None}, "only if there is a loss_fn"),
    ],
)
def test_steps(options, message):
    model, (x, y) = plain(mlp()), rows()
    with pipeline(model, **{"optimizer": sgd} | options) as pipe:
        with pytest.raises(sw.ConfigError, match=message):
            pipe.train_step(x, target=y)
        assert pipe.gradients() == {}
        assert_same(pipe.state_dict(), model.state_dict(), exact=True)


def test_a_model_without_a_loss():
    with pipeline(mlp(), loss_fn=None) as pipe, pytest.raises(sw.ConfigError, match=r"no scalar loss.*\[1, 6\]"):
        pipe.forward_backward(rows()[0])


def test_a_closed_pipeline_and_autocast():
    with pipeline(mlp()) as pipe, torch.autocast("cpu"), pytest.raises(sw.ConfigError, match="autocast"):
        pipe(rows()[0])
    pipe.close()
    with pytest.raises(sw.ConfigError, match="closed"):
        pipe.state_dict()


@pytest.mark.parametrize("schedule", ["1f1b", "auto"])
def test_a_layer_that_fails_in_planning_names_its_rank(schedule):
    with pytest.raises(sw.RankError, match=r"(?s)unit 1.*shapes cannot be multiplied.*Traceback") as caught:
        with pipeline([dense(), nn.Linear(3, 3)], schedule) as pipe:
            pipe.forward_backward(*rows()[:1], target=rows()[1])
    assert caught.value.rank == 1


class TestRefusals:
    def test_a_parameter_outside_the_model(self):
        outside = nn.Linear(6, 6)
        with pytest.raises(sw.ConfigError, match=r"Unit 1 uses a trainable parameter.*not part of the model"):
            check([dense(), lambda x: outside(x)], *rows())
        outside.requires_grad_(False)
        check([dense(), lambda x: outside(x)], *rows())

    def test_a_changing_buffer_in_two_stages(self):
        norm = nn.BatchNorm1d(6)
        layers = [dense(), norm, dense(), norm, dense()]
        with pytest.raises(sw.ConfigError, match=r"cannot begin at 2.*buffer 1\.\w+ changes.*units 1, 3"):
            check(layers, *rows(), split=[2, 3], microbatches=1)
        assert check(layers, *rows(), "auto", microbatches=1).split in [(1, 4), (4, 1)]

    def test_a_buffer_that_changes_only_after_planning(self):
        class Sometimes(nn.Linear):
            def forward(self, x):
                self.count += len(x) == 3
                return super().forward(x) + self.count

        layer, (x, y) = Sometimes(6, 6), rows()
        layer.register_buffer("count", torch.zeros(()))
        with pipeline([layer, layer], microbatches=1) as pipe:
            pipe.forward_backward(x, target=y)
            with pytest.raises(sw.ConfigError, match=r"buffer 0\.count changes.*stages 0, 1"):
                pipe.forward_backward(x[:3], target=y[:3])
            assert pipe.state_dict()["0.count"] == 0

    def test_a_write_to_one_of_two_overlapping_views(self):
        def write(views):
            return views[0].relu_().repeat(1, 2) + views[1].repeat(1, 2)

        check([nn.Linear(6, 6), lambda x: (x[:, :3], x[:, 3:]), write], *rows())
        with pytest.raises(sw.ConfigError, match="another view of the same tensor"):
            check([nn.Linear(6, 6), lambda x: (x[:, :3], x[:, 2:5]), write], *rows())

    def test_differentiating_across_a_cut(self):
        def energy(pair):
            return torch.autograd.grad(pair[1].sum(), pair[0], create_graph=True)[0]

        with pytest.raises(sw.ConfigError, match="differentiates, at 2, through an earlier unit"):
            check([dense(), lambda x: (x, x.sin()), energy], *rows())


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_a_scripted_layer_is_refused_by_name():
    with pytest.raises(sw.ConfigError, match="2 is a TorchScript module"):
        pipeline([*mlp(2), torch.jit.script(torch.nn.Linear(6, 6))])
