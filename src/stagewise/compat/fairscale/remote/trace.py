"""`make_graph`. fx's own tracer lists all submodules, which a `RemoteModule` refuses, so this uses its proxies only."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Iterator
from typing import Any

from torch import fx, nn
from torch.distributed.nn import RemoteModule

from stagewise.compat.fairscale.remote.graph import Node, PipelineModulesGraph, Source


def make_graph(module: nn.Module) -> PipelineModulesGraph:
    """The graph of a module whose forward does nothing but call `RemoteModule`s and index their results."""
    remotes, graph = list(dict.fromkeys(_remotes(module))), PipelineModulesGraph()
    nodes: dict[fx.Node, Node] = {}
    sources: dict[Any, Source] = {}
    for position, step in enumerate(_trace(module, remotes).nodes):
        match step.op, step.args:
            case "placeholder", _:
                sources[step] = Source(None, position)
            case "call_module", args if not step.kwargs and all(isinstance(arg, fx.Node) for arg in args):
                graph.nodes.append(node := Node(remotes[int(step.target)], [sources[arg] for arg in args]))
                nodes[step], sources[step] = node, Source(node, 0)
            case _, (fx.Node() as whole, int(index)) if _indexes(whole) and whole in nodes and index >= 0:
                nodes[whole].num_outputs = max(nodes[whole].num_outputs or 0, index + 1)
                sources[step] = Source(nodes[whole], index)
            case "output", (fx.Node() as result,) if nodes and sources[result] == (graph.nodes[-1], 0):
                pass
            case _:
                raise _refusal(step.format_node())
    return graph


def _trace(module: nn.Module, remotes: list[RemoteModule]) -> fx.Graph:
    """Each call of a remote module is a node whose target is its position in `remotes`."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def record(position: int, /, *args: Any, **kwargs: Any) -> fx.Proxy:
        return tracer.create_proxy("call_module", str(position), args, kwargs)

    names = inspect.signature(module.forward).parameters
    with contextlib.ExitStack() as stack:
        for position, remote in enumerate(remotes):
            stack.callback(setattr, remote, "forward", remote.forward)
            remote.forward = functools.partial(record, position)
        try:
            result = module.forward(*(tracer.create_proxy("placeholder", name, (), {}) for name in names))
            graph.output(tracer.create_arg(result))
        except (fx.proxy.TraceError, NotImplementedError) as error:
            raise _refusal(error) from error
    return graph


def _remotes(module: nn.Module) -> Iterator[RemoteModule]:
    for child in module.children():
        yield from [child] if isinstance(child, RemoteModule) else _remotes(child)


def _indexes(step: fx.Node) -> bool:
    """Whether its result is used only through its parts."""
    return all(user.target is operator.getitem for user in step.users)


def _refusal(found: object) -> AssertionError:
    return AssertionError(
        "make_graph takes a forward that passes its arguments, RemoteModules' results or parts of those to "
        f"RemoteModules by position, and returns the last result. It found: {found}. Put that into a RemoteModule."
    )
