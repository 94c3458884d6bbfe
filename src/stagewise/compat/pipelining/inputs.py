"""Map a traced model's arguments to the inputs of its graph.

The graph has one input for each leaf of the arguments. Tracing fixes each tensor's shape and every other leaf's value.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import stagewise as sw


class Inputs:
    """Remembers the structure, shapes and plain values of the example arguments with which a model was traced."""

    chunk_specs: tuple[Any, Any] = None, None
    """PiPPy's `pipeline` stores here how the positional arguments and the keywords are to be cut."""

    def __init__(
        self,
        model: nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        program: torch.export.ExportedProgram,
        names: Sequence[str],
    ) -> None:
        """Record the example `args` and `kwargs`. `names` lists the graph's inputs in order."""
        parameters = inspect.signature(model.forward).parameters.values()
        declared = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
        positional = [declared[i] if i < len(declared) else f"argument {i}" for i in range(len(args))]
        trees = [tree for group in program.call_spec.in_spec.children() for tree in group.children()]
        remaining_names = iter(names)
        # Each argument's name maps to its pytree structure and to the graph inputs that take its leaves.
        self._arguments = {
            argument: (tree, [next(remaining_names) for _ in range(tree.num_leaves)])
            for argument, tree in zip([*positional, *kwargs], trees, strict=True)
        }
        self._expected = {name: _describe(value) for name, value in self.bind(args, kwargs).items()}

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments' leaves under the names of the graph's inputs. Arguments may be left out."""
        if len(args) > len(self._arguments) or kwargs.keys() - list(self._arguments)[len(args) :]:
            raise sw.ConfigError(
                f"The model was traced with the arguments {list(self._arguments)}, but got {len(args)} positional "
                f"ones and the keywords {list(kwargs)}. Pass them as in the example."
            )
        values: dict[str, Any] = {}
        for argument, value in [*zip(self._arguments, args, strict=False), *kwargs.items()]:
            tree, names = self._arguments[argument]
            values.update(zip(names, tree.flatten_up_to(value), strict=True))
        return values

    def check(self, values: Mapping[str, Any]) -> None:
        """Raise `sw.ConfigError` if a graph input among `values` has another shape or plain value than the example."""
        for name, value in values.items():
            if name in self._expected and _describe(value) != self._expected[name]:
                raise sw.ConfigError(
                    f"The input {name} of a microbatch is {_describe(value)}, but tracing fixed it as "
                    f"{self._expected[name]}. Pass batches that are cut into microbatches like the example. "
                    "stagewise.Pipeline(model) does not trace, and takes any shapes."
                )


def _describe(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
