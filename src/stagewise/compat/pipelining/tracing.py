"""Trace a model with `torch.export`, and cut it at its split points."""

import contextlib
import enum
import logging
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.hooks import RemovableHandle

import stagewise as sw
from stagewise.compat.nested import leaves, map_tensors
from stagewise.compat.pipelining import partition
from stagewise.compat.pipelining.info import PipeInfo
from stagewise.compat.pipelining.ties import find_ties

logger = logging.getLogger(__name__)

Policy = Callable[[fx.GraphModule], fx.GraphModule]
"""A split policy inserts calls of `pipe_split` into a traced model, and returns that model."""


class SplitPoint(enum.Enum):
    """Says whether a new stage begins just before a submodule or just after it."""

    BEGINNING = 1
    END = 2


def annotate_split_points(mod: nn.Module, spec: Mapping[str, SplitPoint]) -> None:
    """Add lasting hooks that call `pipe_split` before or after each submodule that `spec` names."""
    _add_split_hooks(mod, spec)


@contextlib.contextmanager
def split_points(module: nn.Module, spec: Mapping[str, SplitPoint] | None, policy: Policy | None) -> Iterator[None]:
    """Give `module` the split points of `spec` for the length of this context. `policy` is its alternative."""
    if spec is not None and policy is not None:
        raise sw.ConfigError("Both split_spec and split_policy are given. Leave one of them out.")
    with contextlib.ExitStack() as hooks:
        for hook in _add_split_hooks(module, spec or {}):
            hooks.enter_context(hook)
        yield


def trace(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], policy: Policy | None
) -> tuple[fx.GraphModule, PipeInfo]:
    """Export `module` with one example microbatch and cut it. Return the arguments for a `Pipe`."""
    with module.register_forward_hook(_flatten_caches):
        program = _export(module, args, kwargs)
    traced = program.module(check_guards=False)
    _refuse_nested_cuts(traced)
    traced.training = module.training
    if policy:
        traced = policy(traced)
    # A model without any operation still needs one stage.
    stages = [nodes for nodes in partition.runs(traced.graph) if nodes] or [[]]
    logger.info("Cut the traced model into stages of %s operations", [len(nodes) for nodes in stages])
    split_gm, routes = partition.split(traced, stages, _original_names(module), merge_output=True)
    return split_gm, PipeInfo(module, args, kwargs, program, routes, find_ties(list(split_gm.children())))


def _refuse_nested_cuts(traced: fx.GraphModule) -> None:
    subgraphs = [module for module in traced.modules() if module is not traced and isinstance(module, fx.GraphModule)]
    if any(partition.is_cut(node) for subgraph in subgraphs for node in subgraph.graph.nodes):
        raise sw.ConfigError(
            "A split point lies within autocast, no_grad or a torch.cond, which export keeps in one piece. "
            "Move it out, put autocast around the schedule's step, or use stagewise.Pipeline(model)."
        )


def _add_split_hooks(model: nn.Module, spec: Mapping[str, SplitPoint]) -> list[RemovableHandle]:
    """Check all of `spec` first, so that a mistake leaves no hook behind, and then add the hooks."""
    points = [(_submodule(model, name), point) for name, point in spec.items()]
    for _, point in points:
        if not isinstance(point, SplitPoint):
            raise sw.ConfigError(f"{point!r} is not a split point. Give SplitPoint.BEGINNING or SplitPoint.END.")
    return [
        module.register_forward_hook(_cut) if point is SplitPoint.END else module.register_forward_pre_hook(_cut)
        for module, point in points
    ]


def _submodule(model: nn.Module, name: str) -> nn.Module:
    try:
        return operator.attrgetter(name)(model)
    except AttributeError as error:
        raise AttributeError(f"The split point {name!r} is not a submodule of the model: {error}.") from None


def _cut(*_: Any) -> None:
    sw.cut()


def _flatten_caches(model: nn.Module, args: Any, output: Any) -> Any:
    """Replace an output that contains a transformers cache, which export rejects, by a flat tuple.

    The cache's keys and values become outputs, as they were before transformers had cache objects.
    """
    output_leaves = leaves(output)
    if not any(map(is_cache, output_leaves)):
        return None  # A forward hook that returns None leaves the output alone.
    flat: list[Any] = []
    for leaf in output_leaves:
        if is_cache(leaf):
            flat += [tensor for layer in leaf for tensor in layer if isinstance(tensor, Tensor) and tensor.ndim]
        else:
            flat.append(leaf)
    return tuple(flat)


def is_cache(value: Any) -> bool:
    """Return whether `value` is a key-value cache of transformers, without importing that library."""
    return hasattr(type(value), "get_seq_length")


def _export(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.export.ExportedProgram:
    # Export would treat a tensor that is passed twice, as in `labels=input_ids`, as one input. Views keep them apart.
    args, kwargs = map_tensors(lambda tensor: tensor.view_as(tensor), (args, kwargs))
    try:
        return torch.export.export(model, args, kwargs)
    except Exception as error:
        raise RuntimeError(
            f"torch.export cannot trace the model: {type(error).__name__}: {error}\n"
            "Make the stages by hand, or use stagewise.Pipeline(model), which does not trace."
        ) from error


def _original_names(model: nn.Module) -> partition.Namer:
    """Return a `Namer` that calls a tied weight by its name in the innermost module that uses it.

    Export keeps only one of a tied weight's names, but each stage's `state_dict` should have the original model's keys.
    """
    tensors = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    aliases: dict[int, list[str]] = {}
    for path, tensor in tensors.items():
        aliases.setdefault(id(tensor), []).append(path)

    def name(path: str, user: fx.Node) -> str:
        # The stack lists the running modules from the outermost inwards. A repeated call has a suffix such as "@1".
        module_stack = [module.partition("@")[0] for module, _ in user.meta.get("nn_module_stack", {}).values()]
        names = aliases.get(id(tensors.get(path)), [path])
        for module in reversed(module_stack):
            for alias in names:
                if alias.startswith(f"{module}."):
                    return alias
        return names[0]

    return name
