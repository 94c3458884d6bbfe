"""Layers that only their own stage builds."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from stagewise.compat.deepspeed.errors import ConfigRuntimeError


class LayerSpec:
    def __init__(self, typename: type[nn.Module], *module_args: Any, **module_kwargs: Any) -> None:
        if not (isinstance(typename, type) and issubclass(typename, nn.Module)):
            raise ConfigRuntimeError(f"LayerSpec got {typename!r}. Give a subclass of torch.nn.Module.")
        self.typename, self.module_args, self.module_kwargs = typename, module_args, module_kwargs

    def __repr__(self) -> str:
        keywords = [f"{key}={value!r}" for key, value in self.module_kwargs.items()]
        return f"{self.typename.__name__}({', '.join([*map(repr, self.module_args), *keywords])})"

    def build(self, log: bool = False) -> nn.Module:
        return self.typename(*self.module_args, **self.module_kwargs)


class TiedLayerSpec(LayerSpec):
    """Each stage has one module for each `key`, and the stages share the attributes in `tied_weight_attr`."""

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
        self.key, self.forward_fn = key, forward_fn
        self.tied_weight_attr = [tied_weight_attr] if isinstance(tied_weight_attr, str) else list(tied_weight_attr)
