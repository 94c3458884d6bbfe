"""Split policies that cut a traced model by the number of elements in its parameters and buffers."""

import logging
import operator
from collections.abc import Iterator

from torch import Tensor, fx

import stagewise as sw
from stagewise.compat.pipelining.partition import cut_before, is_cut
from stagewise.compat.pipelining.tracing import Policy

logger = logging.getLogger(__name__)


def split_on_size_threshold(threshold: int) -> Policy:
    """Return a policy that begins a new stage wherever the current one would exceed `threshold` elements."""
    return lambda traced: _cut_before(traced, list(_stage_starts(traced, threshold)))


def split_into_equal_size(nstages: int = 1) -> Policy:
    """Return a policy that fills each of `nstages` stages up to an equal share. The last stage takes the rest."""

    def policy(traced: fx.GraphModule) -> fx.GraphModule:
        total = sum(tensor.numel() for tensor in (*traced.parameters(), *traced.buffers()))
        starts = list(_stage_starts(traced, total // nstages))[: nstages - 1]
        missing = nstages - 1 - len(starts)
        if missing > 0:
            # A few weights are most of the model. The last operations with weights then begin the missing stages.
            operations = _weight_sizes(traced)
            candidates = [node for node in operations if node not in starts][1:]
            if missing > len(candidates):
                raise sw.ConfigError(f"Only {len(operations)} operations have weights. Ask for no more stages.")
            logger.info(
                "Equal shares give only %s of %s stages, so more cuts go near the end", len(starts) + 1, nstages
            )
            starts += candidates[-missing:]
        return _cut_before(traced, starts)

    return policy


def split_by_graph(nstages: int) -> Policy:
    """Return a policy that replaces the model's split points by those of `split_into_equal_size`.

    PiPPy solves an integer program for these cuts. The results of a step do not depend on them.
    """

    def policy(traced: fx.GraphModule) -> fx.GraphModule:
        for node in list(filter(is_cut, traced.graph.nodes)):
            traced.graph.erase_node(node)
        return split_into_equal_size(nstages)(traced)

    return policy


def _stage_starts(traced: fx.GraphModule, threshold: int) -> Iterator[fx.Node]:
    """Yield the operations that begin a new stage. An operation that exceeds `threshold` alone gets a whole stage."""
    stage_sizes: dict[str, int] = {}
    for node, sizes in _weight_sizes(traced).items():
        adds_weights = bool(sizes.keys() - stage_sizes)
        if stage_sizes and adds_weights and sum((stage_sizes | sizes).values()) > threshold:
            yield node
            stage_sizes = {}
        stage_sizes |= sizes


def _weight_sizes(traced: fx.GraphModule) -> dict[fx.Node, dict[str, int]]:
    """Map each operation that uses parameters or buffers to their names and numbers of elements."""
    weights: dict[fx.Node, int] = {}
    for node in traced.graph.find_nodes(op="get_attr"):
        attribute = operator.attrgetter(str(node.target))(traced)
        if isinstance(attribute, Tensor) and attribute.numel():
            weights[node] = attribute.numel()
    by_operation = {}
    for node in traced.graph.nodes:
        sizes = {str(read.target): weights[read] for read in node.all_input_nodes if read in weights}
        if sizes and node.op != "output":
            by_operation[node] = sizes
    return by_operation


def _cut_before(traced: fx.GraphModule, starts: list[fx.Node]) -> fx.GraphModule:
    for node in starts:
        cut_before(node)
    traced.recompile()
    return traced
