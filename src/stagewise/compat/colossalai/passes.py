"""ColossalAI's split passes.

A pass such as `balanced_split_pass` inserts `pipe_split` nodes into an fx graph, in place.
`split_with_split_nodes_pass` then cuts the graph at those nodes.
"""

import logging
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx, nn

import stagewise as sw
from stagewise.compat.nested import leaves
from stagewise.compat.pipelining import partition
from stagewise.compat.pipelining.ties import Ties, find_ties

logger = logging.getLogger(__name__)


class Topology(NamedTuple):
    """Describes how the partitions of one model fit together."""

    routes: list[partition.Route]
    """The values that each partition receives and passes on."""
    ties: list[Ties]
    """The parameters of each partition that others use too."""
    defaults: dict[str, Any]
    """The default values of the model's inputs."""


def balanced_split_pass(gm: fx.GraphModule, pp_size: int) -> fx.GraphModule:
    """Cut where the modules called since the last cut hold their share of the parameters."""
    return _insert_cuts(gm, pp_size, _parameter_count(gm), lambda node: _parameter_count(_called_module(gm, node)))


def balanced_split_pass_v2(gm: fx.GraphModule, pp_size: int) -> fx.GraphModule:
    """Balance the sizes of parameters and outputs together, if shapes have been propagated through the graph."""
    if "tensor_meta" not in next(iter(gm.graph.nodes)).meta:
        logger.info("Balancing by parameters alone, since no shapes have been propagated through the graph.")
        return balanced_split_pass(gm, pp_size)
    sizes = {}
    for node in gm.graph.nodes:
        sizes[node] = getattr(node, "node_size", _parameter_count(_called_module(gm, node)) + _output_elements(node))
    return _insert_cuts(gm, pp_size, sum(sizes.values()), sizes.__getitem__)


def uniform_split_pass(gm: fx.GraphModule, pp_size: int) -> fx.GraphModule:
    """Give each partition equally many of the model's direct children. Balance by parameters if it has too few."""
    children = set(gm.children())
    if len(children) < pp_size:
        logger.info("Balancing by parameters, since the model has %s children for %s stages.", len(children), pp_size)
        return balanced_split_pass(gm, pp_size)
    return _insert_cuts(gm, pp_size, len(children), lambda node: _called_module(gm, node) in children)


def avgnode_split_pass(gm: fx.GraphModule, pp_size: int) -> fx.GraphModule:
    """Give each partition equally many nodes. The `pipe_split` node before a partition counts as one of them."""
    return _insert_cuts(gm, pp_size, len(gm.graph.nodes), lambda node: 1, cut_weight=1)


def split_with_split_nodes_pass(
    annotated_gm: fx.GraphModule, merge_output: bool = False
) -> tuple[fx.GraphModule, list[fx.GraphModule]]:
    """Cut the graph at its `pipe_split` nodes.

    Returns the top module, which calls the partitions in turn, and a list of the top module followed by the
    partitions. With `merge_output`, the last partition returns all of the model's outputs.
    """
    top, routes = partition.split(annotated_gm, partition.runs(annotated_gm.graph), _flat_names(), merge_output)
    defaults = {node.name: node.args[0] for node in annotated_gm.graph.find_nodes(op="placeholder") if node.args}
    topology = Topology(routes, find_ties(list(top.children())), defaults)
    modules = [module for module in (top, *top.children()) if isinstance(module, fx.GraphModule)]
    for module in modules:
        # A deep copy of a GraphModule keeps only its `meta`, and a pickle keeps only the plain attribute.
        module.meta["topology"] = vars(module)["_topo"] = topology
    return top, modules


def get_fx_topology(top_module: nn.Module) -> Topology:
    """Return the topology of a module from `split_with_split_nodes_pass`."""
    topology = topology_of(top_module)
    if topology is None:
        raise sw.ConfigError("The module has no partitions. Give the first result of split_with_split_nodes_pass.")
    return topology


def topology_of(module: nn.Module) -> Topology | None:
    """Return the topology that the split pass or the program (as `_topo`) has attached to `module`, if any."""
    from_meta = module.meta.get("topology") if isinstance(module, fx.GraphModule) else None
    return getattr(module, "_topo", from_meta)


def _insert_cuts(
    gm: fx.GraphModule, stages: int, total: int, weight: Callable[[fx.Node], int], cut_weight: int = 0
) -> fx.GraphModule:
    """Insert a cut each time that the weights of the nodes since the last cut reach `total // stages`.

    `cut_weight` is what a cut adds to the partition after it. If that gives too few cuts, the rest go before every
    second node from the start of the graph.
    """
    graph = gm.graph
    cuts_left = stages - 1
    load = 0
    for node in list(graph.nodes)[:-1]:
        load += weight(node)
        if cuts_left and load >= total // stages:
            partition.cut_before(node if node.next.op == "output" else node.next)
            cuts_left -= 1
            load = cut_weight
    spare = [node for node in graph.nodes if node.op != "placeholder"][1::2]
    if cuts_left > len(spare):
        raise sw.ConfigError(f"The graph has too few nodes for {stages} partitions. Ask for fewer.")
    if cuts_left:
        logger.info("Balancing gave %s cuts too few, which go near the start of the graph.", cuts_left)
    for node in spare[:cuts_left]:
        partition.cut_before(node)
    gm.recompile()
    return gm


def _called_module(gm: fx.GraphModule, node: fx.Node) -> nn.Module | None:
    return operator.attrgetter(str(node.target))(gm) if node.op == "call_module" else None


def _parameter_count(module: nn.Module | None) -> int:
    return 0 if module is None else sum(parameter.numel() for parameter in module.parameters())


def _output_elements(node: fx.Node) -> int:
    """Count the elements of a node's outputs. The leaves of `tensor_meta` that are tuples are their shapes."""
    shapes = [leaf for leaf in leaves(node.meta.get("tensor_meta")) if isinstance(leaf, tuple)]
    return 0 if node.op == "output" else sum(map(math.prod, shapes))


def _flat_names() -> partition.Namer:
    """Return a function that gives each submodule a unique name without dots, so `layers.0` becomes `layers_0`."""
    paths: dict[str, str] = {}

    def name(path: str, user: fx.Node) -> str:
        flat = path.replace(".", "_")
        while paths.setdefault(flat, path) != path:
            flat += "_"
        return flat

    return name
