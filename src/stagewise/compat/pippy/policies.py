"""Split policies that go by the number of elements in parameters and buffers."""

import operator
from collections.abc import Iterator

from torch import Tensor, fx

import stagewise as sw
from stagewise.compat.pipelining.partition import CUT
from stagewise.compat.pipelining.tracing import Policy


def split_on_size_threshold(threshold: int) -> Policy:
    """Begin a stage wherever the last one would come to hold more than `threshold` elements."""
    return lambda whole: _cut_before(whole, list(_starts(whole, threshold)))


def split_into_equal_size(nstages: int = 1) -> Policy:
    """Fill each stage up to its share of the model; the last takes the rest."""

    def policy(whole: fx.GraphModule) -> fx.GraphModule:
        total = sum(tensor.numel() for tensor in (*whole.parameters(), *whole.buffers()))
        starts = list(_starts(whole, total // nstages))[: nstages - 1]
        # Where a few weights are most of the model, the shares make too few stages.
        spare = [node for node in _weights(whole) if node not in starts][1:]
        if (lacking := nstages - 1 - len(starts)) > len(spare):
            raise sw.ConfigError(f"Only {len(_weights(whole))} operations have weights. Ask for no more stages.")
        return _cut_before(whole, starts + spare[len(spare) - lacking :])

    return policy


def _starts(whole: fx.GraphModule, threshold: int) -> Iterator[fx.Node]:
    """An operation that is too large for any stage gets one to itself."""
    held: dict[str, int] = {}
    for node, weights in _weights(whole).items():
        if held and weights.keys() - held and sum((held | weights).values()) > threshold:
            yield node
            held = {}
        held |= weights


def _weights(whole: fx.GraphModule) -> dict[fx.Node, dict[str, int]]:
    """The sizes of what each operation uses, by name."""
    tensors = {
        node: tensor
        for node in whole.graph.find_nodes(op="get_attr")
        if isinstance(tensor := operator.attrgetter(str(node.target))(whole), Tensor) and tensor.numel()
    }
    sizes = {
        node: {str(read.target): tensors[read].numel() for read in node.all_input_nodes if read in tensors}
        for node in whole.graph.nodes
        if node.op != "output"
    }
    return {node: own for node, own in sizes.items() if own}


def _cut_before(whole: fx.GraphModule, starts: list[fx.Node]) -> fx.GraphModule:
    for node in starts:
        with whole.graph.inserting_before(node):
            whole.graph.call_function(CUT)
    whole.recompile()
    return whole
