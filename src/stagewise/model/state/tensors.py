"""A model's parameters and buffers, by the names that the unsplit model gives them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from stagewise import private
from stagewise.model.state import quantized
from stagewise.plan.units import Size

Place = tuple[dict[str, Any], str]
"""A module's table of parameters or buffers, and a key in it."""


class Tensors(Mapping[str, Tensor]):
    """Maps names to a model's parameters and buffers.

    A tensor that has several names appears only under the first. Each look-up reads the module's table, since a module
    may replace a buffer.
    """

    def __init__(self, root: nn.Module) -> None:
        self.places: dict[str, list[Place]] = {}
        """Every place where a module holds the tensor, by the tensor's first name."""
        self.parameters: dict[str, Tensor] = {}
        self.layers: dict[str, nn.Module] = {}
        """The first module that holds each tensor."""
        self.names: dict[str, str] = {}
        """Maps each name of a tensor to its first name."""
        self.rewritten: set[str] = set()
        """The parameters that planning has seen a forward update, as a codebook. They are state, as buffers are."""
        self.generators: Callable[[], dict[str, Any]] = dict
        """Returns the model's own random number generators, once a rank has looked for them."""
        self._of_module: dict[int, dict[str, None]] = {}
        first_names: dict[int, str] = {}
        for prefix, module in root.named_modules(remove_duplicate=False):
            for table in (private.parameter_table(module), private.buffer_table(module)):
                for key, tensor in table.items():
                    if tensor is not None:
                        path = f"{prefix}.{key}" if prefix else key
                        name = self.names[path] = first_names.setdefault(id(tensor), path)
                        self.places.setdefault(name, []).append((table, key))
                        self.layers.setdefault(name, module)
                        self._of_module.setdefault(id(module), {})[name] = None
                        if table is private.parameter_table(module):
                            self.parameters[name] = tensor

    def __getitem__(self, name: str) -> Tensor:
        table, key = self.places[name][0]
        return dict.__getitem__(table, key)  # this leaves a packed weight packed

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)

    def state_among(self, names: Iterable[str]) -> list[str]:
        """Return those of the tensors that a forward may change: the buffers, and the `rewritten` parameters."""
        return [name for name in names if name not in self.parameters or name in self.rewritten]

    def forms(self) -> dict[str, quantized.Form]:
        """Return the form of each quantised weight, whether or not it is packed."""
        forms = {name: quantized.form_of(weight, self.layers[name]) for name, weight in self.parameters.items()}
        return {name: form for name, form in forms.items() if form}

    def for_workers(self, name: str) -> Tensor:
        """Return a tensor of the caller's model as the workers store it, which for a quantised weight is packed."""
        form = quantized.form_of(self[name], self.layers[name])
        return form.pack(self[name], self.layers[name]) if form else self[name]

    def within(self, layer: object) -> list[str]:
        """Return the names of the tensors in a module. A function has none, unless it lists them in `weight_names`."""
        if isinstance(layer, nn.Module):
            return list({name: None for module in layer.modules() for name in self._of_module.get(id(module), ())})
        return list({self.names[name]: None for name in getattr(layer, "weight_names", ()) if name in self.names})

    def sizes(self, names: Iterable[str]) -> dict[str, Size]:
        """Return the sizes of these tensors, in the form of `Unit.tensors`."""

        def size(name: str) -> Size:
            tensor, is_parameter = self[name], name in self.parameters
            if tensor is None:  # a buffer that its module has since set to None
                return Size(0, 0, False)
            if form := quantized.form_of(tensor, self.layers[name]):
                return Size(form.shape.numel(), form.bytes, False)
            elements = tensor.numel()
            return Size(
                elements if is_parameter else 0, elements * tensor.itemsize, is_parameter and tensor.requires_grad
            )

        with private.plain_tensors():
            return {name: size(name) for name in names}
