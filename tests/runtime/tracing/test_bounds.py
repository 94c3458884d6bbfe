"""The checks of bounds refuse just what torch's CPU kernels refuse."""

import pytest
import torch
import torch.nn.functional as F

from stagewise import private
from stagewise.runtime.tracing import bounds

CALLS = {
    "index": lambda x, i: x[:, i],
    "index after a mask": lambda x, i: x[None][torch.ones(1, 3, dtype=torch.bool), i[:1]],
    "index_put": lambda x, i: x.index_put((i,), x[0]),
    "index_select": lambda x, i: x.index_select(-1, i),
    "index_add": lambda x, i: x.index_add(0, i, x),
    "index_copy": lambda x, i: x.index_copy(0, i, x),
    "index_fill": lambda x, i: x.index_fill(1, i, 0),
    "gather": lambda x, i: x.gather(1, i[:, None]),
    "scatter": lambda x, i: x.scatter(1, i[:, None], 1),
    "scatter_add_": lambda x, i: x.scatter_add_(1, i[:, None], x.clone()),
    "take": lambda x, i: x.take(3 * i),
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "cross_entropy": lambda x, i: F.cross_entropy(x, i, ignore_index=-2),
    "cross_entropy of images": lambda x, i: F.cross_entropy(x.t()[None, :, None], i[None, None]),
    "masked_scatter": lambda x, i: x.masked_scatter(x < 100, x.new_ones(12 + int(i[0]))),
    "binary_cross_entropy": lambda x, i: F.binary_cross_entropy(i / 4, i.abs() / 9),
}


class Checking(private.DispatchMode):
    """Notes whether the check has refused an operation, and runs it all the same."""

    refused = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        try:
            bounds.check(function, args, kwargs or {})
        except IndexError:
            self.refused = True
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", CALLS)
def test_the_check_agrees_with_the_kernel(name):
    outcomes = set()
    for first in range(-6, 7):
        x, index, failed = torch.randn(3, 4), torch.tensor([first, 0, 1]), False
        with Checking() as checking:
            try:
                CALLS[name](x, index)
            except (IndexError, RuntimeError):
                failed = True
        assert checking.refused == failed, first
        outcomes.add(failed)
    assert outcomes == {False, True}
