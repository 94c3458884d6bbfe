"""Hold a model's randomness still, so that forwards on different numbers of rows can be compared.

A seed will not do, since a generator gives a row other numbers when other rows come before it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stagewise import private

_LEFT_RANDOM = ("randperm",)  # it cannot be constant, and over rows it does mix them


class Stillness(private.DispatchMode):
    """Within this, dropout keeps everything and other draws are constants.

    `on_batch_norm` is called at each batch norm in train mode. If it returns True, that norm ignores the other rows.
    """

    def __init__(self, on_batch_norm: Callable[[], bool] | None = None) -> None:
        super().__init__()
        self._on_batch_norm = on_batch_norm
        self.drew = False
        """Whether anything has been held still."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in getattr(function, "tags", ()):
            return self._drawn(function, _by_name(function, args, kwargs))
        if self._on_batch_norm and "batch_norm" in function.__name__:
            named = _by_name(function, args, kwargs)
            # Instance norm comes here too, with all its rows laid side by side in one.
            if named.get("training") and len(args[0]) > 1 and self._on_batch_norm():
                like = named["weight"] if named["weight"] is not None else args[0]
                mean, variance = like.new_zeros(args[0].shape[1]), like.new_full((args[0].shape[1],), 2.0)
                normalized = torch.ops.aten.native_batch_norm.default(
                    args[0], named["weight"], named["bias"], mean, variance, False, 0.0, 1e-5
                )
                return (*normalized, args[0].new_empty(0)) if "cudnn" in function.__name__ else normalized
        return function(*args, **kwargs)

    def _drawn(self, function: Any, named: dict[str, Any]) -> Any:
        name = function.__name__.partition(".")[0].rstrip("_")
        rates = ["p"] if name == "native_dropout" else ["dropout_p", "dropout"]
        if rate := next((key for key in rates if key in private.argument_names(function)), None):
            self.drew |= bool(named.get(rate))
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
            return result.fill_(1)
        if name == "uniform":
            return result.fill_((named.get("from", 0.0) + named.get("to", 1.0)) / 2)
        if name.startswith(("randint", "random")):
            return result.fill_(named.get("low", named.get("from", 0)))
        return result.fill_(0.5)


def _by_name(function: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(private.argument_names(function), args, strict=False)) | kwargs
