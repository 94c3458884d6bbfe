"""The arguments of a traced model. Its graph takes their leaves, and has their shapes and plain values fixed in it."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import stagewise as sw


class Inputs:
    chunk_specs: tuple[Any, Any] = None, None
    """How the positional arguments and the keywords are cut, where tracing was told."""

    def __init__(
        self,
        model: nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        program: torch.export.ExportedProgram,
        names: Sequence[str],
    ) -> None:
        """`names` are those of the graph's inputs."""
        parameters = inspect.signature(model.forward).parameters.values()
        named = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        positional = [named[i] if i < len(named) else f"argument {i}" for i in range(len(args))]
        trees = [tree for group in program.call_spec.in_spec.children() for tree in group.children()]
        left = iter(names)
        self._arguments = {
            argument: (tree, [next(left) for _ in range(tree.num_leaves)])
            for argument, tree in zip([*positional, *kwargs], trees, strict=True)
        }
        self._forms = {name: _form(value) for name, value in self.bind(args, kwargs).items()}

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the graph's inputs that are given."""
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
        for name, value in values.items():
            if name in self._forms and _form(value) != self._forms[name]:
                raise sw.ConfigError(
                    f"The input {name} of a microbatch is {_form(value)}, but tracing fixed it as {self._forms[name]}. "
                    "Pass batches that are cut into microbatches like the example. stagewise.Pipeline(model) does "
                    "not trace, and takes any shapes."
                )


def _form(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
