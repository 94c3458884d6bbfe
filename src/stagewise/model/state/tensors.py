"""A model's parameters and buffers, by the names that the unsplit model gives them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from stagewise import private
from stagewise.plan.units import Size

Place = tuple[dict[str, Any], str]
"""A module's table of parameters or buffers, and a key in it."""


class Tensors(Mapping[str, Tensor]):
    """A shared tensor has its first name only. Look-ups are live, since a module may replace a buffer."""

    def __init__(self, root: nn.Module) -> None:
        self.places: dict[str, list[Place]] = {}
        self.parameters: dict[str, Tensor] = {}
        self.names: dict[str, str] = {}
        """Every name of a tensor, to its first."""
        self.generators: Callable[[], dict[str, Any]] = dict
        """Returns the model's own random number generators, once a rank has looked for them."""
        self._of_module: dict[int, dict[str, None]] = {}
        first: dict[int, str] = {}
        for prefix, module in root.named_modules(remove_duplicate=False):
            for table in (private.parameter_table(module), private.buffer_table(module)):
                for key, tensor in table.items():
                    if tensor is not None:
                        path = f"{prefix}.{key}" if prefix else key
                        name = self.names[path] = first.setdefault(id(tensor), path)
                        self.places.setdefault(name, []).append((table, key))
                        self._of_module.setdefault(id(module), {})[name] = None
                        if table is private.parameter_table(module):
                            self.parameters[name] = tensor

    def __getitem__(self, name: str) -> Tensor:
        table, key = self.places[name][0]
        return table[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)

    def within(self, layer: object) -> list[str]:
        """The tensors of a module and its descendants. A function has none, unless it lists them as `weight_names`."""
        if not isinstance(layer, nn.Module):
            return list(
                dict.fromkeys(self.names[name] for name in getattr(layer, "weight_names", ()) if name in self.names)
            )
        modules = layer.modules()
        return list({name: None for module in modules for name in self._of_module.get(id(module), ())})

    def sizes(self, names: Iterable[str]) -> dict[str, Size]:
        """The form that `Unit.tensors` has."""

        def size(tensor: Tensor | None, parameter: bool) -> Size:
            if tensor is None:
                return Size(0, 0, False)
            return Size(
                tensor.numel() * parameter, tensor.numel() * tensor.itemsize, parameter and tensor.requires_grad
            )

        with private.plain_tensors():
            return {name: size(self[name], name in self.parameters) for name in names}
