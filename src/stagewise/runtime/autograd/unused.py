"""Keep absent the gradients that only a compiled graph's unused results lead to.

A compiled graph is one node for autograd, which puts zeros for the gradients of unused results, and so finds zeros
where eager code finds None. An optimizer would then decay weights that it should leave alone.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.autograd.graph import get_gradient_edge

from stagewise import private

Reach = list[set[int]]
"""For each of a graph's results, which of its tensor arguments a gradient gets to."""


def reach_of(graph: fx.GraphModule) -> Reach | None:
    """Read off the histories of the tensors that were traced with. None if the graph has subgraphs, which hide them."""
    if any(graph.children()):
        return None
    given = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
    histories = [_history(value) for value in given if isinstance(value, Tensor)]
    results = [_history(getattr(node, "meta", {}).get("example_value")) for node in graph.graph.output_node().args[0]]  # type: ignore[union-attr]
    return [{i for i, history in enumerate(histories) if history & result} for result in results]


def masked(compiled: Callable[..., Sequence[Any]], reach: Reach | None) -> Callable[..., Sequence[Any]]:
    def run(*args: Any) -> Sequence[Any]:
        earlier = [arg.grad_fn for arg in args if isinstance(arg, Tensor)]
        results = compiled(*args)
        given = {id(private.base(arg)) for arg in args if isinstance(arg, Tensor)}
        node: Any = None
        outputs: dict[int, set[int]] = {}
        for result, reached in zip(results, reach or (), strict=True):
            if reached and id(base := private.base(result)) not in given and private.is_compiled(base.grad_fn):
                node = base.grad_fn
                outputs[base.output_nr] = outputs.get(base.output_nr, set()) | reached
        if node and _takes(node, earlier):
            node.register_hook(functools.partial(_mask, outputs))
        return results

    return run if reach and any(reach) else compiled


def _takes(node: Any, earlier: list[Any]) -> bool:
    """Whether the node has an edge for each argument in turn. Those that share memory may have been merged."""
    edges = [following for following, _ in node.next_functions]
    return len(edges) == len(earlier) and all(
        old is None or old is new for old, new in zip(earlier, edges, strict=True)
    )


def _mask(outputs: dict[int, set[int]], found: Sequence[Any], given: Sequence[Any]) -> Any:
    used = [i for i, gradient in enumerate(given) if gradient is not None]
    if len(used) == len(given) or not all(i in outputs for i in used):
        return None
    reached = set().union(*(outputs[i] for i in used))
    return tuple(gradient if i in reached else None for i, gradient in enumerate(found))


def _history(value: Any) -> set[Any]:
    found: set[Any] = set()
    left: list[Any] = [get_gradient_edge(value).node] if isinstance(value, Tensor) and value.requires_grad else []
    while left:
        if (node := left.pop()) is not None and node not in found:
            found.add(node)
            left += [following for following, _ in node.next_functions]
    return found
