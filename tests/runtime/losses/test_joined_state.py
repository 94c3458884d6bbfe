"""What the code around a loss on the whole batch keeps in the model must come from the layers' real results."""

import copy

import pytest
import torch
from oracle import assert_matches, mlp, pipeline, rows
from torch import nn

KEEPS = {
    "a buffer, assigned": lambda model, value: setattr(model, "buffer", value),
    "a buffer, averaged": lambda model, value: setattr(model, "buffer", 0.9 * model.buffer + 0.1 * value),
    "a buffer, in place": lambda model, value: model.buffer.copy_(value),
    "an attribute, assigned": lambda model, value: setattr(model, "plain", value),
    "an attribute, in place": lambda model, value: model.plain.copy_(value),
    "a list": lambda model, value: model.history.append(value),
}


class Keeping(nn.Module):
    """It keeps a statistic of a hidden layer that the loss does not read, and the next step's loss uses that."""

    def __init__(self, keep):
        super().__init__()
        self.keep, self.blocks = keep, nn.ModuleList(mlp(4))
        self.plain, self.history = torch.zeros(()), []
        self.register_buffer("buffer", torch.zeros(()))

    def forward(self, x):
        hidden = []
        for block in self.blocks:
            x = block(x)
            hidden.append(x)
        loss = (x @ x.T).logsumexp(1).mean() * (1 + self.buffer + self.plain + sum(self.history))
        self.keep(self, hidden[1].detach().std())
        return loss


@pytest.mark.filterwarnings("ignore:The batch runs as one microbatch")
@pytest.mark.parametrize("microbatches", [4, "auto"])
@pytest.mark.parametrize("name", KEEPS)
def test_a_statistic_of_an_earlier_block(name, microbatches):
    model = Keeping(KEEPS[name])
    plain = copy.deepcopy(model)
    with pipeline(model, loss_fn=None, microbatches=microbatches) as pipe:
        for _ in range(3):
            x = torch.randn_like(rows()[0])
            assert_matches(pipe, plain, plain(x), x)
