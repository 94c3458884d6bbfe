"""Under `torch.compile`, keep a gradient None if only unused results of the compiled graph depend on its tensor.

A compiled graph is one autograd node, which takes the gradient of an unused result to be zeros, and so returns zeros
where eager code returns None. An optimizer would then decay weights that it should leave alone.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, fx
from torch.autograd.graph import get_gradient_edge

from stagewise import private

Reach = list[set[int]]
"""For each result of a graph, the positions among the tensor arguments that the result's gradient reaches."""


def reach_of(graph: fx.GraphModule) -> Reach | None:
    """Read the graph's `Reach` off the autograd histories of its example values.

    Return None if the graph has subgraphs, which hide the histories.
    """
    if any(graph.children()):
        return None
    arguments = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
    histories = [_history(value) for value in arguments if isinstance(value, Tensor)]
    results = [_history(getattr(node, "meta", {}).get("example_value")) for node in graph.graph.output_node().args[0]]  # type: ignore[union-attr]
    return [{i for i, history in enumerate(histories) if history & result} for result in results]


def masked(compiled: Callable[..., Sequence[Any]], reach: Reach | None) -> Callable[..., Sequence[Any]]:
    """Wrap a compiled graph, so that its backward returns None for each argument that no used result reaches."""

    def run(*args: Any) -> Sequence[Any]:
        argument_nodes = [arg.grad_fn for arg in args if isinstance(arg, Tensor)]
        results = compiled(*args)
        argument_bases = {id(private.base(arg)) for arg in args if isinstance(arg, Tensor)}
        node: Any = None
        reach_by_output: dict[int, set[int]] = {}
        for result, reached in zip(results, reach or (), strict=True):
            base = private.base(result) if reached else None
            if base is not None and id(base) not in argument_bases and private.is_compiled(base.grad_fn):
                node = base.grad_fn
                reach_by_output.setdefault(base.output_nr, set()).update(reached)
        if node and _has_edge_per_argument(node, argument_nodes):
            node.register_hook(functools.partial(_mask_gradients, reach_by_output))
        return results

    return run if reach and any(reach) else compiled


def walk_graph(roots: Iterable[Any], visited: set[Any]) -> Iterator[Any]:
    """Yield the autograd nodes that `roots` lead to, and add them to `visited`. The walk stops at visited nodes."""
    stack = list(roots)
    while stack:
        node = stack.pop()
        if node is not None and node not in visited:
            visited.add(node)
            stack += [next_node for next_node, _ in node.next_functions]
            yield node


def _has_edge_per_argument(node: Any, argument_nodes: list[Any]) -> bool:
    """Return whether the node's edges match the arguments in order. The compiler may merge those that share memory."""
    edges = [next_node for next_node, _ in node.next_functions]
    return len(edges) == len(argument_nodes) and all(
        expected is None or expected is edge for expected, edge in zip(argument_nodes, edges, strict=True)
    )


def _mask_gradients(
    reach_by_output: dict[int, set[int]], grad_inputs: Sequence[Any], grad_outputs: Sequence[Any]
) -> Any:
    used = [i for i, gradient in enumerate(grad_outputs) if gradient is not None]
    if len(used) == len(grad_outputs) or not all(i in reach_by_output for i in used):
        return None
    reached = set().union(*(reach_by_output[i] for i in used))
    return tuple(gradient if i in reached else None for i, gradient in enumerate(grad_inputs))


def _history(value: Any) -> set[Any]:
    """Return all autograd nodes that a gradient of the value would pass through."""
    if not (isinstance(value, Tensor) and value.requires_grad):
        return set()
    return set(walk_graph([get_gradient_edge(value).node], visited=set()))
