"""Derive a `PipelineModulesGraph` from a module's forward.

`fx.Tracer` lists all submodules, which a `RemoteModule` refuses. So this module uses only fx's proxies.
"""

import functools
import inspect
import operator
from collections.abc import Iterator
from typing import Any

from torch import fx, nn
from torch.distributed.nn import RemoteModule

from stagewise.compat.fairscale.remote.graph import Node, PipelineModulesGraph, Source
from stagewise.utils.overrides import Overrides


def make_graph(module: nn.Module) -> PipelineModulesGraph:
    """Trace a module whose forward only calls `RemoteModule`s and indexes their results, and return its graph.

    Any other operation raises `AssertionError`.
    """
    remotes = list(dict.fromkeys(_remote_modules(module)))
    graph = PipelineModulesGraph()
    nodes: dict[fx.Node, Node] = {}
    sources: dict[Any, Source] = {}
    for position, traced in enumerate(_trace(module, remotes).nodes):
        match traced.op, traced.args:
            case "placeholder", _:
                sources[traced] = Source(None, position)
            case "call_module", args if not traced.kwargs and all(isinstance(arg, fx.Node) for arg in args):
                node = Node(remotes[int(traced.target)], [sources[arg] for arg in args])
                graph.nodes.append(node)
                nodes[traced] = node
                sources[traced] = Source(node, 0)
            case _, (fx.Node() as call, int(index)) if _is_only_indexed(call) and call in nodes and index >= 0:
                # This is `result[index]`, which shows that the module returns a tuple.
                nodes[call].num_outputs = max(nodes[call].num_outputs or 0, index + 1)
                sources[traced] = Source(nodes[call], index)
            case "output", (fx.Node() as result,) if nodes and sources[result] == (graph.nodes[-1], 0):
                pass
            case _:
                raise _untraceable(traced.format_node())
    return graph


def _trace(module: nn.Module, remotes: list[RemoteModule]) -> fx.Graph:
    """Run the forward on proxies. A remote module's call becomes a node whose target is its position in `remotes`."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def record(position: int, /, *args: Any, **kwargs: Any) -> fx.Proxy:
        return tracer.create_proxy("call_module", str(position), args, kwargs)

    names = inspect.signature(module.forward).parameters
    with Overrides((remote, "forward", functools.partial(record, position)) for position, remote in enumerate(remotes)):
        try:
            result = module.forward(*(tracer.create_proxy("placeholder", name, (), {}) for name in names))
            graph.output(tracer.create_arg(result))
        except (fx.proxy.TraceError, NotImplementedError) as error:
            raise _untraceable(error) from error
    return graph


def _remote_modules(module: nn.Module) -> Iterator[RemoteModule]:
    for child in module.children():
        if isinstance(child, RemoteModule):
            yield child
        else:
            yield from _remote_modules(child)


def _is_only_indexed(node: fx.Node) -> bool:
    """Return whether every use of the node's result is an indexing."""
    return all(user.target is operator.getitem for user in node.users)


def _untraceable(culprit: object) -> AssertionError:
    return AssertionError(
        "make_graph takes a forward that passes its arguments, RemoteModules' results or parts of those to "
        f"RemoteModules by position, and returns the last result. It found: {culprit}. Put that into a RemoteModule."
    )
