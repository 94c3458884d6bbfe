"""Descriptions of layers, so that a process need not hold the layers of other stages."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from stagewise.compat.deepspeed.errors import ConfigRuntimeError


class LayerSpec:
    """A module's class and arguments, from which the stage that gets the layer builds it."""

    def __init__(self, typename: type[nn.Module], *module_args: Any, **module_kwargs: Any) -> None:
        if not (isinstance(typename, type) and issubclass(typename, nn.Module)):
            raise ConfigRuntimeError(f"LayerSpec got {typename!r}. Give a subclass of torch.nn.Module.")
        self.typename = typename
        self.module_args = module_args
        self.module_kwargs = module_kwargs

    def __repr__(self) -> str:
        keywords = [f"{key}={value!r}" for key, value in self.module_kwargs.items()]
        return f"{self.typename.__name__}({', '.join([*map(repr, self.module_args), *keywords])})"

    def build(self, log: bool = False) -> nn.Module:
        return self.typename(*self.module_args, **self.module_kwargs)


class TiedLayerSpec(LayerSpec):
    """A layer that shares its weights with the other layers of the same `key`.

    A stage builds one module for each key, and the stages keep the attributes in `tied_weight_attr` equal. With a
    `forward_fn`, the layer runs `forward_fn(module, input)` in place of the module.
    """

    def __init__(
        self,
        key: str,
        typename: type[nn.Module],
        *module_args: Any,
        forward_fn: Callable[[Any, Any], Any] | None = None,
        tied_weight_attr: str | Sequence[str] = ("weight",),
        **module_kwargs: Any,
    ) -> None:
        super().__init__(typename, *module_args, **module_kwargs)
        self.key = key
        self.forward_fn = forward_fn
        self.tied_weight_attr = [tied_weight_attr] if isinstance(tied_weight_attr, str) else list(tied_weight_attr)
