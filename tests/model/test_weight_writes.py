"""Code between the blocks that writes to a parameter."""

import pytest
import torch
import transformers as hf
from oracle import assert_matches, mlp, pipeline, rows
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
    ],
    ids=range(5),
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
