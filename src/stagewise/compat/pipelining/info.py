"""`PipeInfo`, with which a process runs its stages of a traced model.

The graph has one input for each leaf of the arguments. Tracing fixes each tensor's shape and every other leaf's value.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import stagewise as sw
from stagewise.compat.pipelining.partition import Route
from stagewise.compat.pipelining.ties import Ties


class PipeInfo:
    """Holds what a traced stage needs to know of the whole `Pipe` and of its example arguments, without any weights."""

    chunk_specs: tuple[Any, Any] = None, None
    """PiPPy's `pipeline` stores here how the positional arguments and the keywords are to be cut."""

    def __init__(
        self,
        model: nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        program: torch.export.ExportedProgram,
        routes: list[Route],
        ties: list[Ties],
    ) -> None:
        self.routes = routes
        self.ties = ties
        self.num_stages = len(routes)
        parameters = inspect.signature(model.forward).parameters.values()
        declared = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
        positional = [declared[i] if i < len(declared) else f"argument {i}" for i in range(len(args))]
        trees = [tree for group in program.call_spec.in_spec.children() for tree in group.children()]
        remaining_names = iter(routes[0].arrives)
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

    def run_stage(self, index: int, module: nn.Module, received: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one microbatch, with the keywords of this process's call. Return what the stage sends, or the output."""
        route = self.routes[index]
        if index == 0:
            from_caller = self.bind(received, kwargs)
            values = dict.fromkeys(route.arrives)  # An input that is left out travels as None until a stage fills it.
        else:
            from_caller = self.bind((), kwargs)
            values = dict(zip(route.arrives, received, strict=True))
        values |= from_caller
        for name in (*from_caller, *route.inputs):
            if name in self._expected and _describe(values[name]) != self._expected[name]:
                raise sw.ConfigError(
                    f"The input {name} of a microbatch is {_describe(values[name])}, but tracing fixed it as "
                    f"{self._expected[name]}. Pass batches that are cut into microbatches like the example. "
                    "stagewise.Pipeline(model) does not trace, and takes any shapes."
                )
        return route.run(module, values)


def _describe(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
