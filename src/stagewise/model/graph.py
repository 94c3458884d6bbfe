"""`Graph`: a model given as nodes and the values between them, and its front end."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from stagewise import private
from stagewise.errors import ConfigError, listing
from stagewise.model.front import Forward, Front, Lazy, check_layer
from stagewise.model.scope import Call, Scope
from stagewise.plan.plan import Plan
from stagewise.plan.units import Unit, Value
from stagewise.values.nested import leaves, map_leaves, tensors_in

_ARGUMENTS = -1


@dataclasses.dataclass(frozen=True)
class Node:
    """Stands for a node's result, or an input of the graph, while the graph is built. `node[key]` is a part of it."""

    owner: object = dataclasses.field(compare=False, repr=False)
    """The graph's token. The graph itself would be in a cycle with its nodes, and its weights would outlast it."""
    position: int
    keys: tuple[int | str, ...] = ()

    def __getitem__(self, key: int | str) -> "Node":
        return Node(self.owner, self.position, (*self.keys, key))

    def __iter__(self) -> Iterator["Node"]:
        raise ConfigError("A node can be unpacked only if its results are counted. Give add() outputs=, or index it.")

    @property
    def value(self) -> Value:
        return Value(self.position, "".join(f"[{key!r}]" for key in self.keys))


class _Step(NamedTuple):
    name: str
    call: Call
    rank: int | None


class Graph(nn.Module):
    """A model whose branches can run side by side on different ranks. It is an ordinary module too.

        graph = sw.Graph()
        hidden = graph.add(nn.Linear(8, 8), graph.input())
        left, right = graph.add(lambda x: x.chunk(2, dim=1), hidden, outputs=2)
        halves = graph.add(nn.Linear(4, 4), left), graph.add(nn.Linear(4, 4), right, rank=1)
        graph.add(torch.cat, halves, 1)

    Its result is the last node's, unless `output` says otherwise.
    """

    def __init__(self) -> None:
        super().__init__()
        self._token = object()
        self._inputs: list[str | None] = []
        self._steps: list[_Step] = []
        self._layers: dict[str, Any] = {}
        self._output: Any = None

    def input(self, name: str | None = None) -> Node:
        """The graph's next argument, which may also be passed by `name`."""
        self._inputs.append(name)
        return Node(self._token, _ARGUMENTS, (len(self._inputs) - 1,))

    def add(
        self,
        layer: Any,
        /,
        *args: Any,
        name: str | None = None,
        rank: int | None = None,
        outputs: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """Add a node that calls `layer`: a module, a function or an `sw.Lazy`. Its arguments may hold nodes.

        `name`, by default the node's position, prefixes its parameters. `rank` places it by hand; once any node
        is placed, one without a rank stays with the node before. `outputs=n` returns n nodes, one for each result.
        """
        name = str(len(self._steps)) if name is None else name
        if not name or "." in name or name in self._layers or hasattr(self, name):
            raise ConfigError(
                f"A node cannot be named {name!r}. Give a name without dots that the graph does not use yet."
            )
        if rank is not None and not (isinstance(rank, int) and rank >= 0):
            raise ConfigError(f"Node {name} has rank={rank!r}. Give a whole number from 0 up.")
        check_layer(name, layer)
        self._check_own((args, kwargs))
        node = self._append(name, layer, Call(args, kwargs), rank)
        return node if outputs is None else tuple(node[i] for i in range(outputs))

    def output(self, value: Any) -> None:
        """Set the graph's result: a node, or tuples, lists and dicts of them."""
        self._check_own(value)
        self._output = value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(layer, Lazy) for layer in self._layers.values()):
            raise ConfigError("A graph with lazy layers runs only in a pipeline, which builds them.")
        values = self._bound(Call(args, kwargs))
        for position, step in enumerate(self._steps):
            args, kwargs = _filled(step.call, values)
            values[Value(position)] = self._layers[step.name](*args, **kwargs)
        return _filled(self._result(), values)

    def _append(self, name: str, layer: Any, call: Call, rank: int | None) -> Node:
        self._steps.append(_Step(name, call, rank))
        self._set(name, layer)
        return Node(self._token, len(self._steps) - 1)

    def _set(self, name: str, layer: Any) -> None:
        self._layers[name] = layer
        if isinstance(layer, nn.Module | Lazy):
            private.child_table(self)[name] = layer if isinstance(layer, nn.Module) else None

    def _result(self) -> Any:
        return Node(self._token, len(self._steps) - 1) if self._output is None else self._output

    def _bound(self, call: Call) -> dict[Value, Any]:
        rest = self._inputs[len(call.args) :]
        if len(call.args) > len(self._inputs) or set(rest) != set(call.kwargs):
            raise ConfigError(
                f"The graph's inputs are {listing(name or 'one without a name' for name in self._inputs)}, but it got "
                f"{len(call.args)} positional arguments and the keywords {list(call.kwargs)}. Pass each input once."
            )
        return {Value(_ARGUMENTS): [*call.args, *(call.kwargs[str(name)] for name in rest)]}

    def _check_own(self, value: Any) -> None:
        if any(node.owner is not self._token for node in _nodes(value)):
            raise ConfigError(
                "A node of another graph was given. Use only what this graph's input() and add() returned."
            )


class Nodes(Front):
    """Each node is a unit. A stage takes the graph's inputs from the batch, and other values from their makers."""

    def __init__(self, graph: Graph, copy: bool) -> None:
        if not graph._steps:
            raise ConfigError("The graph has no nodes. Add at least one for each rank.")
        self.root = self._graph = graph
        if not copy and self.lazy():
            raise ConfigError("A graph with lazy layers cannot be trained in place. Leave copy=False out.")

    def layers(self) -> dict[str, Any]:
        return self._graph._layers

    def built(self, name: str, layer: Any) -> None:
        self._graph._set(name, layer)

    def entry(self) -> Callable[..., Any]:
        return self._graph

    def ranks(self) -> int | None:
        return max((step.rank + 1 for step in self._graph._steps if step.rank is not None), default=None)

    def link(self, units: Sequence[Unit]) -> list[Unit]:
        return [
            dataclasses.replace(unit, reads=(*unit.reads, *(node.value for node in self._read_by(i))), rank=step.rank)
            for i, (unit, step) in enumerate(zip(units, self._graph._steps, strict=True))
        ]

    def run_whole(self, call: Call, scope: Scope) -> Any:
        values = self._bound(call)
        self._run(range(len(self._graph._steps)), values, scope)
        return self._result(values)

    def stage(self, plan: Plan, stage: int) -> Forward:
        nodes = {node.value: node for i in range(plan.stages[stage].stop, len(plan.units)) for node in self._read_by(i)}

        def forward(call: Callable[[], Call], received: dict[int, Any], scope: Scope) -> tuple[dict[int, Any], Any]:
            values = self._bound(call()) | self.arrived(plan, stage, received, scope)
            self._run(plan.stages[stage], values, scope)
            sent = self.leaving(plan, stage, lambda value: _filled(nodes[value], values), scope)
            return sent, self._result(values) if stage == len(plan.stages) - 1 else None

        return forward

    def _bound(self, call: Call) -> dict[Value, Any]:
        return self._graph._bound(call)

    def _result(self, values: dict[Value, Any]) -> Any:
        return _filled(self._graph._result(), values)

    def _read_by(self, position: int) -> list[Node]:
        """The last unit also reads the graph's result."""
        return [node for node in self._needs(position) if _ARGUMENTS < node.position < position]

    def _needs(self, position: int) -> list[Node]:
        last = position == len(self._graph._steps) - 1
        return _nodes((self._graph._steps[position].call, self._graph._result() if last else None))

    def _run(self, positions: range, values: dict[Value, Any], scope: Scope) -> None:
        steps = self._graph._steps
        versions = {(id(t), _ARGUMENTS): private.version(t) for t in tensors_in(values[Value(_ARGUMENTS)])}
        for position in positions:
            step = steps[position]
            for node in self._needs(position) if scope.watches else ():
                read = tensors_in(_filled(node, values)) if node.position < position else ()
                if any(private.version(tensor) != versions.get((id(tensor), node.position), 0) for tensor in read):
                    source = steps[node.position].name if node.position >= 0 else ""
                    why = f"a node changes in place what node {step.name} reads later. Let it work on a clone."
                    scope.keep_together(source, why)
            scope.rng_key.reseed(step.name)
            result = values[Value(position)] = scope.run_unit(
                step.name, self.layers()[step.name], _filled(step.call, values)
            )
            if scope.watches:
                versions |= {(id(tensor), position): private.version(tensor) for tensor in tensors_in(result)}


def _nodes(value: Any) -> list[Node]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, Node)]


def _filled(template: Any, values: dict[Value, Any]) -> Any:
    def fetch(leaf: Any) -> Any:
        if not isinstance(leaf, Node):
            return leaf
        if leaf.value in values:
            return values[leaf.value]
        value = values[Value(leaf.position)]
        for key in leaf.keys:
            value = value[key]
        return value

    return map_leaves(fetch, template)
