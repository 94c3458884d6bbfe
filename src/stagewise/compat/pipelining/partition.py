"""Cut an fx graph into one module for each stage, and say how values travel between those."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

import stagewise as sw

pipe_split = sw.cut
CUT = torch.ops.stagewise.cut.default
"""What export makes of `pipe_split`."""

Namer = Callable[[str, fx.Node], str]
"""From the path of a module or tensor, and a node that uses it, its path in that node's stage."""


class Route(NamedTuple):
    """One stage's values, by name. What a later stage needs is handed on through those between."""

    arrives: tuple[str, ...]
    """From the stage before; at the first, the model's inputs."""
    takes: tuple[str, ...]
    gives: tuple[str, ...]
    leaves: tuple[str, ...] | None
    """None at the last stage."""

    def run(self, module: Callable[..., Any], values: dict[str, Any]) -> Any:
        """What leaves; or at the last stage, the module's result."""
        result = module(*[values[name] for name in self.takes])
        if self.leaves is None:
            return result
        values.update(zip(self.gives, (result,) if len(self.gives) == 1 else result, strict=True))
        return tuple([values[name] for name in self.leaves])


class Place(NamedTuple):
    """Where a parameter is."""

    stage: int
    name: str


def is_cut(node: fx.Node) -> bool:
    return node.target is pipe_split or node.target is CUT


def runs(graph: fx.Graph) -> list[list[fx.Node]]:
    """The operations between the cuts. A weight is none: each stage that uses it fetches it."""
    found: list[list[fx.Node]] = [[]]
    for node in graph.nodes:
        if is_cut(node):
            found.append([])
        elif node.op.startswith("call_"):
            found[-1].append(node)
    return found


def split(
    whole: fx.GraphModule, stages: Sequence[list[fx.Node]], name: Namer, merge_output: bool
) -> tuple[fx.GraphModule, list[Route]]:
    """A module that calls its children `submod_<i>`. With `merge_output`, the last of them returns every output."""
    inputs, (output,) = whole.graph.find_nodes(op="placeholder"), whole.graph.find_nodes(op="output")
    top, modules, routes = fx.Graph(), {}, []
    made = {node: top.node_copy(node) for node in inputs}
    last = set(stages[-1])
    results = [node for node in output.all_input_nodes if merge_output or node in last or node.op == "get_attr"]
    arrives = list(inputs)
    for index, nodes in enumerate(stages):
        own, later = set(nodes), _read_by(node for stage in stages[index + 1 :] for node in stage)
        is_last = index == len(stages) - 1
        gives = results if is_last else [node for node in dict.fromkeys(later + output.all_input_nodes) if node in own]
        read = dict.fromkeys(_read_by(nodes) + gives)
        takes = [node for node in (read if index else inputs) if node in read and node in arrives]
        leaves = [node for node in arrives + gives if node in later or node in results]
        modules[f"submod_{index}"] = _stage(whole, nodes, takes, gives, name)
        call = top.call_module(f"submod_{index}", tuple(made[node] for node in takes))
        for position, node in enumerate(gives):
            made[node] = call if len(gives) == 1 else top.call_function(operator.getitem, (call, position))
        routes.append(Route(_names(arrives), _names(takes), _names(gives), None if is_last else _names(leaves)))
        arrives = leaves
    top.output(fx.node.map_arg(output.args[0], made.__getitem__))
    return fx.GraphModule(modules, top), routes


def ties(top: nn.Module) -> list[list[Place]]:
    """The places of each parameter that several stages have."""
    places: dict[int, list[Place]] = {}
    for stage, module in enumerate(top.children()):
        for name, parameter in module.named_parameters(remove_duplicate=False):
            places.setdefault(id(parameter), []).append(Place(stage, name))
    return [tie for tie in places.values() if tie[0].stage != tie[-1].stage]


def _stage(
    whole: fx.GraphModule, nodes: list[fx.Node], takes: list[fx.Node], gives: list[fx.Node], name: Namer
) -> fx.GraphModule:
    graph, held = fx.Graph(), {}
    made = {node: graph.placeholder(node.name) for node in takes}

    def hold(path: str, user: fx.Node) -> str:
        held[own := name(path, user)] = operator.attrgetter(path)(whole)
        return own

    def fetch(node: fx.Node, user: fx.Node) -> fx.Node:
        return made[node] if node in made else graph.create_node("get_attr", hold(str(node.target), user))

    for node in nodes:
        made[node] = graph.node_copy(node, lambda argument, user=node: fetch(argument, user))  # type: ignore[misc]
        if node.op == "call_module":
            made[node].target = hold(str(node.target), node)
    results = tuple(fetch(node, node) for node in gives)
    graph.output(results[0] if len(results) == 1 else results)
    # Taken from a dict, the parameters come in the order of their depth; from a module, in that of their use.
    module = fx.GraphModule(fx.GraphModule(held, graph), graph)
    module.training = whole.training
    return module


def _read_by(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return list(dict.fromkeys(read for node in nodes for read in node.all_input_nodes if read.op != "get_attr"))


def _names(nodes: list[fx.Node]) -> tuple[str, ...]:
    return tuple(node.name for node in nodes)
