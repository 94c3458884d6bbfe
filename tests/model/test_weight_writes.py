"""A forward that writes to a parameter: between the blocks, or within one."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from oracle import assert_matches, assert_same, dense, mlp, pipeline, plain, rows
from torch import nn

import stagewise as sw


class Writing(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write, self.blocks, self.scale = write, nn.ModuleList(mlp(4)), nn.Parameter(torch.tensor(5.0))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        with torch.no_grad():
            self.write(self.blocks[0][0].weight, self.scale)
        return (x * self.scale).square().mean()


@pytest.mark.parametrize(
    "write",
    [
        lambda weight, _: setattr(weight, "data", weight.data * 0.5),
        lambda weight, _: weight.data.mul_(0.5),
        lambda weight, _: weight[0].zero_(),
        lambda weight, _: weight.clamp_(-0.1, 0.1),
        lambda weight, scale: torch._foreach_mul_([scale.data], 0.5),
        lambda weight, _: torch.lerp(weight, torch.zeros_like(weight), 0.5, out=weight),
        lambda weight, _: nn.init.constant_(weight, 0.5),
        lambda weight, _: F.relu(weight, inplace=True),
    ],
    ids=range(8),
)
def test_a_write_is_refused(write):
    model = Writing(write)
    with pipeline(model, loss_fn=None) as pipe:
        with pytest.raises(sw.ConfigError, match="writes to the parameter"):
            pipe.forward_backward(rows()[0])
        torch.testing.assert_close(pipe.state_dict(), dict(model.state_dict()))


@pytest.mark.parametrize(
    "write",
    [lambda _, scale: scale.data.clamp_(0, 2), lambda _, scale: setattr(scale, "data", scale.data.clamp(0, 2))],
    ids=range(2),
)
def test_a_temperature_may_be_clamped(write):
    model, (x, _) = Writing(write), rows()
    with pipeline(model, loss_fn=None) as pipe:
        assert_matches(pipe, model, model(x), x)
        assert pipe.state_dict()["scale"] == 2


def test_rwkv_is_refused_where_it_would_rescale_its_weights():
    config = hf.RwkvConfig(vocab_size=30, hidden_size=16, num_hidden_layers=4, rescale_every=1)
    tokens = torch.randint(30, (8, 5))
    with pipeline(hf.RwkvForCausalLM(config), loss_fn=None) as pipe, pytest.raises(sw.ConfigError, match="writes to"):
        pipe.eval_step(input_ids=tokens, labels=tokens)


class Codebook(nn.Module):
    """Keeps a moving average of its inputs in a parameter, as some vector quantisers do."""

    def __init__(self, way):
        super().__init__()
        self.way, self.book = way, nn.Parameter(torch.ones(3, 6), requires_grad=way == "trained")

    def forward(self, x):
        output = x * self.book[0].clone()
        with torch.no_grad():
            new = 0.9 * self.book + 0.1 * x.mean(0)
            if self.way == "by assignment":
                self.book.data = new
            elif self.way == "through data":
                self.book.data.copy_(new)
            else:
                self.book.copy_(new)
        return output


def with_codebook(way="through data"):
    return [dense(), Codebook(way), *mlp(3)]


WAYS = pytest.mark.parametrize("way", ["in place", "through data", "by assignment", "trained"])


@WAYS
@pytest.mark.parametrize("options", [{}, {"recompute": "always"}, {"offload": "frozen"}], ids=str)
def test_a_parameter_that_a_unit_updates_is_state(way, options):
    model = copy.deepcopy(plain(layers := with_codebook(way)))
    with pipeline(layers, microbatches=None, **options) as pipe, pytest.warns(match=r"1\.book changes with each"):
        for _ in range(2):
            x, y = rows()
            assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
            assert_same(pipe.state_dict(), model.state_dict())


@WAYS
@pytest.mark.parametrize("recompute", ["never", "always"])
def test_it_sees_each_microbatch_once_if_their_number_is_given(way, recompute):
    model, (x, y) = copy.deepcopy(plain(layers := with_codebook(way))), rows(8)
    loss = sum(F.mse_loss(model(a), b) for a, b in zip(x.chunk(4), y.chunk(4), strict=True)) / 4
    with pipeline(layers, microbatches=4, recompute=recompute) as pipe:
        assert_matches(pipe, model, loss, x, target=y)
        assert_same(pipe.state_dict(), model.state_dict())


def test_a_failed_step_and_verify_leave_it_as_it_was():
    x, y = rows()
    with pipeline([*with_codebook(), lambda x: x if x.isfinite().all() else 1 / 0], microbatches=2) as pipe:
        pipe.forward_backward(x, target=y)
        before = pipe.state_dict()
        pipe.verify(x, target=y)
        with pytest.raises(sw.RankError, match="ZeroDivisionError"):
            pipe.forward_backward(x * torch.nan, target=y)
        assert_same(pipe.state_dict(), before)


def test_it_is_refused_with_replicas():
    x, y = rows(16)
    with pipeline(with_codebook(), replicas=2, microbatches=2) as pipe:
        with pytest.raises(sw.ConfigError, match=r"parameter 1\.book changes with each forward"):
            pipe.forward_backward(x, target=y)


def test_no_cut_falls_between_its_users():
    book, (x, y) = Codebook("through data"), rows()
    with pipeline([book, dense(), book, dense()], split=[2, 2], microbatches=1) as pipe:
        with pytest.raises(sw.ConfigError, match=r"parameter 0\.book changes during forward"):
            pipe.forward_backward(x, target=y)


@pytest.mark.filterwarnings("error")
def test_an_embedding_with_max_norm_is_still_cut():
    model = copy.deepcopy(plain(layers := [nn.Embedding(20, 6, max_norm=1.0), *mlp(3)]))
    x, y = torch.randint(20, (16,)), rows(16)[1]
    with pipeline(layers, microbatches=None) as pipe:
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)
        assert_same(pipe.state_dict(), model.state_dict())
