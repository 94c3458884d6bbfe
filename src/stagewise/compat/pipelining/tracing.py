"""From a model and its split points to a `Pipe`."""

import contextlib
import enum
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.hooks import RemovableHandle

import stagewise as sw
from stagewise.compat.pipelining import partition
from stagewise.compat.pipelining.inputs import Inputs
from stagewise.compat.pipelining.microbatch import leaves, map_leaves
from stagewise.compat.pipelining.pipe import Pipe

Policy = Callable[[fx.GraphModule], fx.GraphModule]
"""Inserts calls of `pipe_split` into a graph."""


class SplitPoint(enum.Enum):
    BEGINNING = 1
    END = 2


def annotate_split_points(mod: nn.Module, spec: Mapping[str, SplitPoint]) -> None:
    """Have `pipe_split` called before or after each submodule named."""
    _mark(mod, spec)


def pipeline(
    module: nn.Module,
    mb_args: tuple[Any, ...],
    mb_kwargs: dict[str, Any] | None = None,
    split_spec: Mapping[str, SplitPoint] | None = None,
    split_policy: Policy | None = None,
) -> Pipe:
    """Export `module` with one microbatch, and cut it into stages, which share its parameters."""
    if split_spec is not None and split_policy is not None:
        raise sw.ConfigError("Both split_spec and split_policy are given. Leave one of them out.")
    args, kwargs = tuple(mb_args), dict(mb_kwargs or {})
    with contextlib.ExitStack() as hooks:
        for hook in [*_mark(module, split_spec or {}), module.register_forward_hook(_with_open_caches)]:
            hooks.enter_context(hook)
        program = _export(module, args, kwargs)
    whole = program.module(check_guards=False)
    for inner in (own for own in whole.modules() if own is not whole and isinstance(own, fx.GraphModule)):
        if any(map(partition.is_cut, inner.graph.nodes)):
            raise sw.ConfigError(
                "A split point lies within autocast, no_grad or a torch.cond, which export keeps in one piece. "
                "Move it out, put autocast around the schedule's step, or use stagewise.Pipeline(model)."
            )
    whole.training = module.training
    inputs = Inputs(module, args, kwargs, program, [node.name for node in whole.graph.find_nodes(op="placeholder")])
    whole = split_policy(whole) if split_policy else whole
    stages = [nodes for nodes in partition.runs(whole.graph) if nodes] or [[]]
    return Pipe(*partition.split(whole, stages, _original_names(module), merge_output=True), inputs)


def _mark(model: nn.Module, spec: Mapping[str, SplitPoint]) -> list[RemovableHandle]:
    points = [(_submodule(model, name), point) for name, point in spec.items()]
    if wrong := [point for _, point in points if not isinstance(point, SplitPoint)]:
        raise sw.ConfigError(f"{wrong[0]!r} is not a split point. Give SplitPoint.BEGINNING or SplitPoint.END.")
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


def _with_open_caches(model: nn.Module, args: Any, output: Any) -> Any:
    """Export rejects transformers' cache objects. Their keys and values become outputs, as they once were."""

    def opened(leaf: Any) -> list[Any]:
        if not is_cache(leaf):
            return [leaf]
        return [tensor for layer in leaf for tensor in layer if isinstance(tensor, Tensor) and tensor.ndim]

    found = leaves(output)
    return tuple(item for leaf in found for item in opened(leaf)) if any(map(is_cache, found)) else None


def is_cache(value: Any) -> bool:
    return hasattr(type(value), "get_seq_length")


def _export(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.export.ExportedProgram:
    # Export takes a tensor that is passed twice, such as `labels=input_ids`, for one input.
    args, kwargs = map_leaves(lambda leaf: leaf.view_as(leaf) if isinstance(leaf, Tensor) else leaf, (args, kwargs))
    try:
        return torch.export.export(model, args, kwargs)
    except Exception as error:
        raise RuntimeError(
            f"torch.export cannot trace the model: {type(error).__name__}: {error}\n"
            "Make the stages by hand, or use stagewise.Pipeline(model), which does not trace."
        ) from error


def _original_names(model: nn.Module) -> partition.Namer:
    """Export knows a tied weight by one name. A stage knows it by its name in the module that uses it."""
    tensors = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    aliases: dict[int, list[str]] = {}
    for path, tensor in tensors.items():
        aliases.setdefault(id(tensor), []).append(path)

    def name(path: str, user: fx.Node) -> str:
        running = [module.partition("@")[0] for module, _ in user.meta.get("nn_module_stack", {}).values()]
        names = aliases.get(id(tensors.get(path)), [path])
        within = (own for module in reversed(running) for own in names if own.startswith(f"{module}."))
        return next(within, names[0])

    return name
