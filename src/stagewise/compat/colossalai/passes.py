"""Mark the cuts in an fx graph, and cut it there."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx, nn

import stagewise as sw
from stagewise.compat.pipelining import partition
from stagewise.compat.pipelining.microbatch import leaves


class Topology(NamedTuple):
    """How the partitions of one model fit together."""

    routes: list[partition.Route]
    ties: list[list[partition.Place]]
    defaults: dict[str, Any]
    """Of the model's inputs."""


def balanced_split_pass(gm: fx.GraphModule, pp_size: int) -> fx.GraphModule:
    """Cut where the modules called since the last cut hold their share of the parameters."""
    return _marked(gm, pp_size, _size(gm), lambda node: _size(_called(gm, node)))


def balanced_split_pass_v2(gm: fx.GraphModule, pp_size: int) -> fx.GraphModule:
    """Count each node's outputs too, if shapes have been propagated through the graph."""
    if "tensor_meta" not in next(iter(gm.graph.nodes)).meta:
        return balanced_split_pass(gm, pp_size)
    sizes = {node: getattr(node, "node_size", _size(_called(gm, node)) + _outputs(node)) for node in gm.graph.nodes}
    return _marked(gm, pp_size, sum(sizes.values()), sizes.__getitem__)


def uniform_split_pass(gm: fx.GraphModule, pp_size: int) -> fx.GraphModule:
    """Cut by the number of the model's direct children; or by parameters, if it has too few."""
    if len(children := set(gm.children())) < pp_size:
        return balanced_split_pass(gm, pp_size)
    return _marked(gm, pp_size, len(children), lambda node: _called(gm, node) in children)


def avgnode_split_pass(gm: fx.GraphModule, pp_size: int) -> fx.GraphModule:
    """Cut by the number of nodes, of which each cut is one."""
    return _marked(gm, pp_size, len(gm.graph.nodes), lambda node: 1, of_cut=1)


def split_with_split_nodes_pass(
    annotated_gm: fx.GraphModule, merge_output: bool = False
) -> tuple[fx.GraphModule, list[fx.GraphModule]]:
    """The module that calls the partitions; and a list of that module and then the partitions."""
    top, routes = partition.split(annotated_gm, partition.runs(annotated_gm.graph), _flat_names(), merge_output)
    defaults = {node.name: node.args[0] for node in annotated_gm.graph.find_nodes(op="placeholder") if node.args}
    topology = Topology(routes, partition.ties(top), defaults)
    modules = [module for module in (top, *top.children()) if isinstance(module, fx.GraphModule)]
    for module in modules:
        module.meta["topology"] = vars(module)["_topo"] = topology  # a copy keeps the first, and a pickle the second
    return top, modules


def get_fx_topology(top_module: nn.Module) -> Topology:
    if (topology := topology_of(top_module)) is None:
        raise sw.ConfigError("The module has no partitions. Give the first result of split_with_split_nodes_pass.")
    return topology


def topology_of(module: nn.Module) -> Topology | None:
    """A program may also attach `_topo` itself."""
    return getattr(module, "_topo", module.meta.get("topology") if isinstance(module, fx.GraphModule) else None)


def _marked(
    gm: fx.GraphModule, stages: int, total: int, weight: Callable[[fx.Node], int], of_cut: int = 0
) -> fx.GraphModule:
    graph, lacking, load = gm.graph, stages - 1, 0
    for node in list(graph.nodes)[:-1]:
        load += weight(node)
        if lacking and load >= total // stages:
            _cut_before(node if node.next.op == "output" else node.next)
            lacking, load = lacking - 1, of_cut
    spare = [node for node in graph.nodes if node.op != "placeholder"][1::2]
    if lacking > len(spare):
        raise sw.ConfigError(f"The graph has too few nodes for {stages} partitions. Ask for fewer.")
    for node in spare[:lacking]:
        _cut_before(node)
    gm.recompile()
    return gm


def _cut_before(node: fx.Node) -> None:
    with node.graph.inserting_before(node):
        node.graph.call_function(partition.pipe_split)


def _called(gm: fx.GraphModule, node: fx.Node) -> nn.Module | None:
    return operator.attrgetter(str(node.target))(gm) if node.op == "call_module" else None


def _size(module: nn.Module | None) -> int:
    return 0 if module is None else sum(parameter.numel() for parameter in module.parameters())


def _outputs(node: fx.Node) -> int:
    """An entry of `tensor_meta` is a named tuple with a shape."""
    shapes = [leaf for leaf in leaves(node.meta.get("tensor_meta")) if isinstance(leaf, tuple)]
    return 0 if node.op == "output" else sum(map(math.prod, shapes))


def _flat_names() -> partition.Namer:
    """A partition has `layers.0` as `layers_0`."""
    paths: dict[str, str] = {}

    def name(path: str, user: fx.Node) -> str:
        flat = path.replace(".", "_")
        while paths.setdefault(flat, path) != path:
            flat += "_"
        return flat

    return name
