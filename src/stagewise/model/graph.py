"""`sw.Graph`, a model that is given as nodes and the values between them, and its front end."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from stagewise import private
from stagewise.errors import ConfigError, listing
from stagewise.model.front import Forward, FrontEnd, Lazy, check_layer
from stagewise.model.scope import Call, Scope
from stagewise.plan.plan import Plan
from stagewise.plan.units import Unit, Value
from stagewise.values.nested import leaves, map_leaves, tensors_in

_ARGUMENTS = -1
"""The position that stands for the list of the graph's inputs."""


@dataclasses.dataclass(frozen=True)
class Node:
    """Stands for a node's result, or an input of the graph, while the graph is built. `node[key]` is a part of it."""

    owner: object = dataclasses.field(compare=False, repr=False)
    """The graph's token. A reference to the graph itself would make a cycle, which would keep its weights alive."""
    position: int
    keys: tuple[int | str, ...] = ()

    def __getitem__(self, key: int | str) -> "Node":
        return Node(self.owner, self.position, (*self.keys, key))

    def __iter__(self) -> Iterator["Node"]:
        raise ConfigError("A node can be unpacked only if its results are counted. Give add() outputs=, or index it.")

    @property
    def value(self) -> Value:
        """The name under which a plan knows this result."""
        return Value(self.position, "".join(f"[{key!r}]" for key in self.keys))


class _Step(NamedTuple):
    """One call of `Graph.add`. The arguments in `call` may hold nodes."""

    name: str
    call: Call
    rank: int | None


class Graph(nn.Module):
    """A model that is built node by node, and whose branches can run side by side on different ranks.

    Declare the inputs with `input`, and add the nodes in the order of their execution with `add`. The result is the
    last node's, unless `output` sets another. A graph is also an ordinary module: calling it returns the result, with
    no pipeline. The constructor takes no arguments.

    Raises:
        ConfigError: When the graph is called, if the arguments do not match its inputs, or if it has `sw.Lazy` layers,
            which only a pipeline builds.

    Example:
        graph = sw.Graph()
        hidden = graph.add(nn.Linear(8, 8), graph.input())
        left, right = graph.add(lambda x: x.chunk(2, dim=1), hidden, outputs=2)
        halves = graph.add(nn.Linear(4, 4), left), graph.add(nn.Linear(4, 4), right, rank=1)
        graph.add(torch.cat, halves, 1)
        pipe = sw.Pipeline(graph, loss_fn=F.mse_loss)
    """

    def __init__(self) -> None:
        super().__init__()
        self._token = object()
        self._inputs: list[str | None] = []
        self._steps: list[_Step] = []
        self._layers: dict[str, Any] = {}
        self._output: Any = None

    def input(self, name: str | None = None) -> Node:
        """Declare the graph's next argument.

        Args:
            name: A keyword by which the argument may be passed too.

        Returns:
            A node that stands for the argument in `add` and `output`.
        """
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
        """Add a node that calls `layer(*args, **kwargs)`.

        Args:
            layer: A module, a function or an `sw.Lazy`.
            *args: The layer's arguments. Each node among them, also within tuples, lists and dicts, is replaced by its
                value when the graph runs.
            name: The node's name, which prefixes the names of its parameters. By default it is the node's position.
            rank: The pipeline rank to place the node on. Once any node is placed, a node without a rank stays with the
                node before it.
            outputs: The number of results that the layer returns, to get a node for each.
            **kwargs: The layer's keyword arguments, which may hold nodes too.

        Returns:
            A node that stands for the layer's result, or a tuple of `outputs` nodes. `node[key]` stands for a part of
            the result, and only that part is sent to another rank.

        Raises:
            ConfigError: If `name` is empty, has a dot or is taken, `rank` is not a whole number from 0 up, `layer` is
                not a layer, or an argument is a node of another graph.
        """
        name = str(len(self._steps)) if name is None else name
        if not name or "." in name or name in self._layers or hasattr(self, name):
            raise ConfigError(
                f"A node cannot be named {name!r}. Give a name without dots that the graph does not use yet."
            )
        if rank is not None and not (isinstance(rank, int) and rank >= 0):
            raise ConfigError(f"Node {name} has rank={rank!r}. Give a whole number from 0 up.")
        check_layer(name, layer)
        self._check_nodes((args, kwargs))
        node = self._append(name, layer, Call(args, kwargs), rank)
        return node if outputs is None else tuple(node[i] for i in range(outputs))

    def output(self, value: Any) -> None:
        """Set the graph's result, in place of the last node's.

        Args:
            value: A node, or tuples, lists and dicts of nodes.

        Raises:
            ConfigError: If a node belongs to another graph.
        """
        self._check_nodes(value)
        self._output = value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(layer, Lazy) for layer in self._layers.values()):
            raise ConfigError("A graph with lazy layers runs only in a pipeline, which builds them.")
        values = self._bind_inputs(Call(args, kwargs))
        for position, step in enumerate(self._steps):
            args, kwargs = _substitute(step.call, values)
            values[Value(position)] = self._layers[step.name](*args, **kwargs)
        return _substitute(self._result(), values)

    def _append(self, name: str, layer: Any, call: Call, rank: int | None) -> Node:
        self._steps.append(_Step(name, call, rank))
        self._set_layer(name, layer)
        return Node(self._token, len(self._steps) - 1)

    def _set_layer(self, name: str, layer: Any) -> None:
        self._layers[name] = layer
        if isinstance(layer, nn.Module | Lazy):  # a Lazy reserves its place in the order of parameters
            private.child_table(self)[name] = layer if isinstance(layer, nn.Module) else None

    def _with_same_layers(self) -> "Graph":
        """Return a copy that shares the layers, and in which a layer can be set without changing this graph."""
        twin = copy.copy(self)
        twin._layers = dict(self._layers)
        private.set_child_table(twin, dict(private.child_table(self)))
        return twin

    def _result(self) -> Any:
        return Node(self._token, len(self._steps) - 1) if self._output is None else self._output

    def _bind_inputs(self, call: Call) -> dict[Value, Any]:
        """Return the values that a run starts with: the call's arguments, in the order of the graph's inputs."""
        by_keyword = self._inputs[len(call.args) :]
        if len(call.args) > len(self._inputs) or set(by_keyword) != set(call.kwargs):
            raise ConfigError(
                f"The graph's inputs are {listing(name or 'one without a name' for name in self._inputs)}, but it got "
                f"{len(call.args)} positional arguments and the keywords {list(call.kwargs)}. Pass each input once."
            )
        return {Value(_ARGUMENTS): [*call.args, *(call.kwargs[str(name)] for name in by_keyword)]}

    def _check_nodes(self, value: Any) -> None:
        if any(node.owner is not self._token for node in _nodes(value)):
            raise ConfigError(
                "A node of another graph was given. Use only what this graph's input() and add() returned."
            )


class GraphFrontEnd(FrontEnd):
    """The front end for a `Graph`: each node is a unit.

    Every stage takes the graph's inputs from the batch, and any other value from the stage that computed it.
    """

    def __init__(self, graph: Graph, copy: bool) -> None:
        if not graph._steps:
            raise ConfigError("The graph has no nodes. Add at least one for each rank.")
        self.root = self._graph = graph
        if not copy and self.lazy():  # the caller's graph keeps its lazy layers, as a list does
            self.root = self._graph = graph._with_same_layers()

    def layers(self) -> dict[str, Any]:
        return self._graph._layers

    def built(self, name: str, layer: Any) -> None:
        self._graph._set_layer(name, layer)

    def entry(self) -> Callable[..., Any]:
        return self._graph

    def ranks(self) -> int | None:
        return max((step.rank + 1 for step in self._graph._steps if step.rank is not None), default=None)

    def link(self, units: Sequence[Unit]) -> list[Unit]:
        return [
            dataclasses.replace(
                unit, reads=(*unit.reads, *(node.value for node in self._earlier_nodes_used_by(i))), rank=step.rank
            )
            for i, (unit, step) in enumerate(zip(units, self._graph._steps, strict=True))
        ]

    def run_whole(self, call: Call, scope: Scope) -> Any:
        values = self._bind_inputs(call)
        self._run(range(len(self._graph._steps)), values, scope)
        return self._result(values)

    def stage(self, plan: Plan, stage: int) -> Forward:
        nodes = {
            node.value: node
            for i in range(plan.stages[stage].stop, len(plan.units))
            for node in self._earlier_nodes_used_by(i)
        }

        def forward(get_call: Callable[[], Call], received: dict[int, Any], scope: Scope) -> tuple[dict[int, Any], Any]:
            values = self._bind_inputs(get_call()) | self.unpack_received(plan, stage, received, scope)
            self._run(plan.stages[stage], values, scope)
            sent = self.pack_outgoing(plan, stage, lambda value: _substitute(nodes[value], values), scope)
            return sent, self._result(values) if stage == len(plan.stages) - 1 else None

        return forward

    def _bind_inputs(self, call: Call) -> dict[Value, Any]:
        return self._graph._bind_inputs(call)

    def _result(self, values: dict[Value, Any]) -> Any:
        return _substitute(self._graph._result(), values)

    def _earlier_nodes_used_by(self, position: int) -> list[Node]:
        """Return the nodes that a unit reads from earlier units, and so may have to receive from another stage."""
        return [node for node in self._nodes_used_by(position) if _ARGUMENTS < node.position < position]

    def _nodes_used_by(self, position: int) -> list[Node]:
        """Return the nodes among a unit's arguments. The last unit also uses those in the graph's result."""
        last = position == len(self._graph._steps) - 1
        return _nodes((self._graph._steps[position].call, self._graph._result() if last else None))

    def _run(self, positions: range, values: dict[Value, Any], scope: Scope) -> None:
        """Run the nodes at these positions, and add their results to `values`."""
        # The version counter of each tensor when a node returned it, which shows later changes in place.
        versions = {(id(t), _ARGUMENTS): private.version(t) for t in tensors_in(values[Value(_ARGUMENTS)])}
        for position in positions:
            step = self._graph._steps[position]
            if scope.watches:
                self._bar_cuts_after_writes(position, values, versions, scope)
            scope.rng_key.reseed(step.name)
            result = values[Value(position)] = scope.run_unit(
                step.name, self.layers()[step.name], _substitute(step.call, values)
            )
            if scope.watches:
                versions |= {(id(tensor), position): private.version(tensor) for tensor in tensors_in(result)}

    def _bar_cuts_after_writes(
        self, position: int, values: dict[Value, Any], versions: dict[tuple[int, int], int], scope: Scope
    ) -> None:
        """Keep a node in one stage with the source of any input that has been changed in place since it was made."""
        steps = self._graph._steps
        for node in self._nodes_used_by(position):
            inputs = tensors_in(_substitute(node, values)) if node.position < position else []
            if any(private.version(tensor) != versions.get((id(tensor), node.position), 0) for tensor in inputs):
                source = steps[node.position].name if node.position >= 0 else ""
                why = f"a node changes in place what node {steps[position].name} reads later. Let it work on a clone."
                scope.keep_together(source, why)


def _nodes(value: Any) -> list[Node]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, Node)]


def _substitute(template: Any, values: dict[Value, Any]) -> Any:
    """Return `template` with each node in it replaced by the node's value."""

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
