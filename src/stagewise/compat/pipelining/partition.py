"""Cut an fx graph into one module for each stage, and work out which values each stage sends to the next."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

import stagewise as sw

pipe_split = sw.cut
CUT = torch.ops.stagewise.cut.default
"""`torch.export` records a call of `pipe_split` as this operator, which loading `sw.cut` has registered."""

Namer = Callable[[str, fx.Node], str]
"""A namer takes the path of a module or tensor and a node that uses it, and returns its path in that node's stage."""


class Route(NamedTuple):
    """Names the values that pass through one stage.

    A stage sends only to the next one, so a value for a later stage is handed on by the stages in between:

        arrives --+--> inputs --> module --> outputs --+--> sent
                  +------------------------------------+
    """

    arrives: tuple[str, ...]
    """The previous stage sends these values. At the first stage, they are the model's inputs."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    sent: tuple[str, ...] | None
    """The next stage receives these values. This is None at the last stage."""

    def run(self, module: Callable[..., Any], values: dict[str, Any]) -> Any:
        """Call `module` on its inputs among `values`. Return the values to send, or at the last stage its result."""
        result = module(*[values[name] for name in self.inputs])
        if self.sent is None:
            return result
        results = (result,) if len(self.outputs) == 1 else result
        values.update(zip(self.outputs, results, strict=True))
        return tuple([values[name] for name in self.sent])


def is_cut(node: fx.Node) -> bool:
    """Return whether the node is a split point, either recorded by export or inserted as a call of `pipe_split`."""
    return node.target is pipe_split or node.target is CUT


def cut_before(node: fx.Node) -> None:
    """Insert a split point before the node."""
    with node.graph.inserting_before(node):
        node.graph.call_function(pipe_split)


def runs(graph: fx.Graph) -> list[list[fx.Node]]:
    """Divide the graph's operations at the split points. Some of the resulting lists may be empty.

    The `get_attr` nodes are left out, because every stage that uses a weight fetches it by itself.
    """
    stages: list[list[fx.Node]] = [[]]
    for node in graph.nodes:
        if is_cut(node):
            stages.append([])
        elif node.op.startswith("call_"):
            stages[-1].append(node)
    return stages


def split(
    whole: fx.GraphModule, stages: Sequence[list[fx.Node]], name: Namer, merge_output: bool
) -> tuple[fx.GraphModule, list[Route]]:
    """Return a module that computes `whole` by calling one child `submod_<i>` for each stage, and the stages' routes.

    With `merge_output`, the last stage returns every output of the model, even those that earlier stages compute.
    """
    model_inputs = whole.graph.find_nodes(op="placeholder")
    (output,) = whole.graph.find_nodes(op="output")
    last_stage = set(stages[-1])
    results = [node for node in output.all_input_nodes if merge_output or node in last_stage or node.op == "get_attr"]

    top = fx.Graph()
    in_top = {node: top.node_copy(node) for node in model_inputs}  # This maps the nodes of `whole` to those of `top`.
    modules = {}
    routes = []
    arrives = list(model_inputs)
    for index, nodes in enumerate(stages):
        is_last = index == len(stages) - 1
        read_later = _read_by(node for stage in stages[index + 1 :] for node in stage)
        if is_last:
            outputs = results
        else:
            computed = set(nodes)
            outputs = [node for node in dict.fromkeys(read_later + output.all_input_nodes) if node in computed]
        needed = dict.fromkeys(_read_by(nodes) + outputs)
        if index == 0:  # The first stage takes its inputs in the model's order, and the others in the order of use.
            inputs = [node for node in model_inputs if node in needed]
        else:
            inputs = [node for node in needed if node in arrives]
        sent = [node for node in arrives + outputs if node in read_later or node in results]

        modules[f"submod_{index}"] = _stage_module(whole, nodes, inputs, outputs, name)
        call = top.call_module(f"submod_{index}", tuple(in_top[node] for node in inputs))
        for position, node in enumerate(outputs):
            in_top[node] = call if len(outputs) == 1 else top.call_function(operator.getitem, (call, position))
        routes.append(Route(_names(arrives), _names(inputs), _names(outputs), None if is_last else _names(sent)))
        arrives = sent
    top.output(fx.node.map_arg(output.args[0], in_top.__getitem__))
    return fx.GraphModule(modules, top), routes


def _stage_module(
    whole: fx.GraphModule, nodes: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node], name: Namer
) -> fx.GraphModule:
    """Copy `nodes` into a new module, which shares the submodules and tensors that they use with `whole`."""
    graph = fx.Graph()
    attributes = {}
    copies = {node: graph.placeholder(node.name) for node in inputs}

    def add_attribute(path: str, user: fx.Node) -> str:
        stage_path = name(path, user)
        attributes[stage_path] = operator.attrgetter(path)(whole)
        return stage_path

    def copy_of(node: fx.Node, user: fx.Node) -> fx.Node:
        if node in copies:
            return copies[node]
        return graph.create_node("get_attr", add_attribute(str(node.target), user))

    for node in nodes:
        copies[node] = graph.node_copy(node, functools.partial(copy_of, user=node))
        if node.op == "call_module":
            copies[node].target = add_attribute(str(node.target), node)
    results = tuple(copy_of(node, node) for node in outputs)
    graph.output(results[0] if len(results) == 1 else results)
    # A GraphModule that is built from a dict orders its parameters by the depth of their paths. Building a second one
    # from the first orders them by their use.
    module = fx.GraphModule(fx.GraphModule(attributes, graph), graph)
    module.training = whole.training
    return module


def _read_by(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """Return the values that `nodes` read, without weights, in the order of their first use."""
    return list(dict.fromkeys(read for node in nodes for read in node.all_input_nodes if read.op != "get_attr"))


def _names(nodes: list[fx.Node]) -> tuple[str, ...]:
    return tuple(node.name for node in nodes)
