"""Make a model's random operations deterministic, so that forwards on different numbers of rows can be compared.

A seed is not enough, since the numbers that a generator gives to a row depend on how many rows come before it.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.runtime.tracing.means import arguments_of

_LEFT_RANDOM = ("randperm", "_cudnn_init_dropout_state")
"""The operators that stay random.

A permutation cannot be constant, and if it permutes the rows, it really does mix them. torch would keep a constant
dropout state of cuDNN's for the real steps.
"""


class NoRandomness(private.DispatchMode):
    """A dispatch mode in which dropout changes nothing, and other random operations return constants.

    Dropout does not scale either, since fused attention at a rate of 0 does not, and a model may take either kernel.

    `on_batch_norm` is called at each batch norm in train mode. If it returns True, that norm uses fixed statistics, so
    that each row's result is independent of the other rows.
    """

    def __init__(self, on_batch_norm: Callable[[], bool] | None = None) -> None:
        super().__init__()
        self._on_batch_norm = on_batch_norm
        self._noise: Callable[[], Tensor | None] = lambda: None
        """Returns the result of the latest Bernoulli draw."""
        self.drew = False
        """Whether the model has called a random operation. Dropout with a rate of 0 does not count."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # The backwards of some fused kernels repeat their forward's dropout, and are not tagged as random.
        if torch.Tag.nondeterministic_seeded in getattr(function, "tags", ()) or _rate_argument(function):
            return self._without_randomness(function, arguments_of(function, args, kwargs))
        if function is torch.ops.aten.div_.Scalar and self._noise() is args[0]:  # the CPU's dropout scales its mask
            return args[0]
        if function is torch.ops.aten.native_dropout_backward.default:
            return function(**arguments_of(function, args, kwargs) | {"scale": 1.0})
        if self._on_batch_norm and "batch_norm" in function.__name__:
            named = arguments_of(function, args, kwargs)
            # Instance norm also calls batch norm, but with all its rows folded into one, so the length excludes it.
            if named.get("training") and len(args[0]) > 1 and self._on_batch_norm():
                like = named["weight"] if named["weight"] is not None else args[0]
                mean, variance = like.new_zeros(args[0].shape[1]), like.new_full((args[0].shape[1],), 2.0)
                normalized = torch.ops.aten.native_batch_norm.default(
                    args[0], named["weight"], named["bias"], mean, variance, False, 0.0, 1e-5
                )
                return (*normalized, args[0].new_empty(0)) if "cudnn" in function.__name__ else normalized
        return function(*args, **kwargs)

    def _without_randomness(self, function: Any, named: dict[str, Any]) -> Any:
        name = function.__name__.partition(".")[0].rstrip("_")
        if rate := _rate_argument(function):
            self.drew |= bool(named.get(rate))
            if name == "native_dropout":  # even at a rate of 0, a GPU's kernel drops a few elements in 100 million
                named["train"] = False
            if "dropout_state" in named:  # cuDNN's recurrent layers refuse one if there is no dropout
                named["dropout_state"] = None
            return function(**named | {rate: 0.0})
        self.drew = True
        if name == "rrelu_with_noise":
            return function(**named | {"training": False})
        if name == "multinomial":
            return named["self"].topk(named["num_samples"]).indices
        result = function(**named)
        if name in _LEFT_RANDOM or not isinstance(result, Tensor):
            return result
        if name == "normal" and not function.__name__.startswith("normal_"):
            return result.fill_(0.5).mul_(named.get("std", 1.0)).add_(named.get("mean", 0.0))
        if name == "bernoulli":
            self._noise = weakref.ref(result)
            return result.fill_(1)
        if name == "uniform":
            return result.fill_((named.get("from", 0.0) + named.get("to", 1.0)) / 2)
        if name.startswith(("randint", "random")):
            return result.fill_(named.get("low", named.get("from", 0)))
        return result.fill_(0.5)


@functools.cache
def _rate_argument(function: Any) -> str:
    """Return the name of the argument that gives an operator's rate of dropout, or "" if it has none."""
    name = function.__name__.partition(".")[0]
    if name in _LEFT_RANDOM:
        return ""
    rates = ["p"] if name == "native_dropout" else ["dropout_p", "dropout"]
    return next((key for key in rates if key in private.argument_names(function)), "")
