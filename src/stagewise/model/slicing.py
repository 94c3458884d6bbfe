"""Read a tensor-parallel plan: each layer's style, and the dimension along which each parameter is sharded."""

import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from stagewise import private
from stagewise.errors import ConfigError, unknown
from stagewise.model import huggingface
from stagewise.model.state.tensors import Tensors

logger = logging.getLogger(__name__)

_SHARDED_DIMS: dict[str, dict[str, int]] = {
    "colwise": {"weight": 0, "bias": 0},
    "colwise_gather_output": {"weight": 0, "bias": 0},
    "rowwise": {"weight": 1},
    "rowwise_split_input": {"weight": 1},
    "embedding_rowwise": {"weight": 0},
    "sliced_dropout": {},
    "replicated_with_grad_allreduce": {},
    "whole": {},
}
"""For each style, the dimension along which it shards each parameter. Most styles have transformers' names."""

_SYNONYMS = {
    "colwise_rep": "colwise_gather_output",
    "rowwise_rep": "rowwise_split_input",
    **dict.fromkeys(("replicate", "embedding_colwise"), "whole"),
    # Unsharded experts take and return tensors that all tensor-parallel ranks have, so leaving them whole is exact.
    **dict.fromkeys(("moe_tp_experts", "moe_identity_expert", "ep_dispatch_experts", "ep_router"), "whole"),
}

Styles = dict[str, str]
"""The style of each module, by the module's name."""


def styles(root: nn.Module, tensor_plan: Mapping[str, Any] | None, slices: int) -> Styles:
    """Return the style of each module that is not left whole, for `slices` tensor-parallel ranks.

    The model's built-in plan applies, if it has one, and `tensor_plan` overrides it. A plan that is empty, or that
    cannot be carried out, raises `ConfigError`.
    """
    if slices == 1:
        return {}
    modules = dict(root.named_modules())
    plan = _builtin_plan(modules)
    for pattern, style in (tensor_plan or {}).items():
        if not (names := _matching(pattern, modules)):
            raise ConfigError(unknown("module in tensor_plan:", pattern, filter(None, modules)))
        plan |= dict.fromkeys(names, style)
    plan = {name: _normalized_style(name, modules[name], style) for name, style in plan.items()}
    plan = dict(part for name, style in plan.items() if style != "whole" for part in _lora_parts(name, modules, style))
    if not plan:
        raise ConfigError(
            f"tensor_parallel={slices} needs a plan, and the model has none of its own. Say which layers to slice: "
            'tensor_plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}.'
        )
    plan |= _tied_embeddings(modules, plan)
    if faults := [fault for name, style in plan.items() for fault in _faults(name, modules, style, slices)]:
        raise ConfigError("\n".join(faults[:8]))
    return plan


def cuts(root: nn.Module, tensor_plan: Mapping[str, Any] | None, slices: int) -> dict[str, int]:
    """Return the dimension along which each sharded parameter is cut, by the parameter's name."""
    if not (plan := styles(root, tensor_plan, slices)):
        return {}
    module_names = {id(module): name for name, module in root.named_modules()}
    dims: dict[str, dict[str, int | None]] = {}  # for each tensor, under each of its aliases
    for alias, name in Tensors(root).names.items():
        path, _, key = alias.rpartition(".")
        style = plan.get(module_names[id(root.get_submodule(path))], "whole")
        dims.setdefault(name, {})[alias] = _SHARDED_DIMS[style].get(key)
    for by_alias in dims.values():
        if len(set(by_alias.values())) > 1:
            raise ConfigError(
                f"{' and '.join(by_alias)} are one parameter, but the tensor-parallel plan slices them differently. "
                'Give their layers the same style in tensor_plan, or the style "whole".'
            )
    return {name: dim for name, by_alias in dims.items() for dim in by_alias.values() if dim is not None}


def _matching(pattern: str, modules: dict[str, nn.Module]) -> list[str]:
    """Return the names of the modules that match a pattern, in which `*` stands for any text without a dot."""
    return list(filter(re.compile(re.escape(pattern).replace(r"\*", "[^.]*")).fullmatch, modules))


def _builtin_plan(modules: dict[str, nn.Module]) -> Styles:
    """Return the styles that the outermost transformers models declare. They cover the models within them too."""
    plan: Styles = {}
    prefixes: list[str] = []
    for name, module in modules.items():
        if huggingface.is_pretrained(module) and not name.startswith(tuple(prefixes)):
            prefixes.append(f"{name}." if name else "")
            for pattern, style in private.transformers.tensor_parallel_plan(module).items():
                plan |= dict.fromkeys(_matching(prefixes[-1] + pattern, modules), style)
    # A style that is unknown here affects the layer's siblings too, so all of them stay whole, which is exact.
    unsupported = [name for name, style in plan.items() if _SYNONYMS.get(style, style) not in _SHARDED_DIMS]
    if unsupported:
        logger.info("These layers and their siblings stay whole, since their style is unknown: %s", unsupported)
    parents = tuple({name[: name.rfind(".") + 1] for name in unsupported})
    return {name: style for name, style in plan.items() if not name.startswith(parents)}


def _normalized_style(name: str, module: nn.Module, style: Any) -> str:
    """Return the key of `_SHARDED_DIMS` for a style, which is a name or one of torch's `ParallelStyle` objects."""
    kind = type(style).__name__
    if kind in ("ColwiseParallel", "RowwiseParallel"):
        layouts = style.input_layouts[0], style.output_layouts[0]
        input_dim, output_dim = (layout.dim if layout.is_shard() else None for layout in layouts)
        style = {
            ("ColwiseParallel", None, -1): "colwise",
            ("ColwiseParallel", None, None): "colwise_gather_output",
            ("RowwiseParallel", -1, None): "rowwise",
            ("RowwiseParallel", None, None): "rowwise_split_input",
        }.get((kind, input_dim, output_dim), kind)
    style = _SYNONYMS.get(style, style) if isinstance(style, str) else kind
    if style not in _SHARDED_DIMS:
        raise ConfigError(unknown(f"tensor-parallel style for {name}:", style, _SHARDED_DIMS))
    return "embedding_rowwise" if isinstance(module, nn.Embedding) and style.startswith("rowwise") else style


def _lora_parts(name: str, modules: dict[str, nn.Module], style: str) -> list[tuple[str, str]]:
    """Return the modules that carry out a layer's style, with their styles. Without LoRA, that is the layer itself.

    A LoRA layer is its base layer plus a product of two factors, only one of which has the sharded dimension.
    """
    if not (_SHARDED_DIMS[style] and style != "embedding_rowwise" and f"{name}.lora_A" in modules):
        return [(name, style)]
    if getattr(modules[name], "lora_magnitude_vector", None):
        raise ConfigError(f"{name} uses DoRA, whose norms need whole weights. Use plain LoRA, or no tensor_parallel.")
    factor = f"{name}.lora_{'B' if style.startswith('colwise') else 'A'}"
    layers = [f"{name}.base_layer", *(f"{factor}.{adapter}" for adapter, _ in modules[factor].named_children())]
    parts = [(layer, style) for layer in layers]
    if style == "rowwise":  # the adapter's dropout then gets a sharded input
        parts += [
            (f"{name}.lora_dropout.{adapter}", "sliced_dropout")
            for adapter, dropout in modules[f"{name}.lora_dropout"].named_children()
            if isinstance(dropout, nn.Dropout)
        ]
    return parts


def _tied_embeddings(modules: dict[str, nn.Module], plan: Styles) -> Styles:
    """Return a style for each embedding that is tied to a sharded output layer, so that both shard the weight alike."""
    sharded = {id(getattr(modules[name], "weight", None)) for name in plan if plan[name] == "colwise_gather_output"}
    return {
        name: "embedding_rowwise"
        for name, module in modules.items()
        if isinstance(module, nn.Embedding) and id(module.weight) in sharded
    }


def _faults(name: str, modules: dict[str, nn.Module], style: str, slices: int) -> Iterator[str]:
    """Yield an error message for each reason why a module cannot be sharded in this style."""
    module = modules[name]
    remedy = f'or leave it whole with tensor_plan={{"{name}": "whole"}}'
    if style == "sliced_dropout" and type(module) is not nn.Dropout:
        yield f"{name} is a {type(module).__name__}, but {style} is for an nn.Dropout. Name one."
    if not _SHARDED_DIMS[style]:
        return
    if style == "embedding_rowwise":
        plain = isinstance(module, nn.Embedding) and not (module.max_norm or module.sparse or module.scale_grad_by_freq)
    else:
        plain = type(module).forward is nn.Linear.forward
    if not plain or "weight" not in dict(module.named_parameters(recurse=False)):
        wanted = "nn.Embedding" if style == "embedding_rowwise" else "nn.Linear"
        kind = type(module)
        actual = kind.__name__ if kind.__module__.startswith("torch.") else f"{kind.__module__}.{kind.__name__}"
        yield f"{name} is a {actual}, but {style} slices a plain {wanted}. Name one, {remedy}."
        return
    size = module.get_parameter("weight").shape[_SHARDED_DIMS[style]["weight"]]
    parent = re.sub(r"\.(base_layer|lora_[AB]\.[^.]+)$", "", name).rpartition(".")[0]
    head_dim = getattr(modules[parent], "head_dim", None) if style in ("colwise", "rowwise") else None
    count, noun = size, "features"
    if isinstance(head_dim, int) and not size % head_dim:
        count, noun = size // head_dim, "heads"
        # The remedy names the whole attention, since unsharded keys would not fit sharded queries.
        pattern = ".".join("*" if word.isdigit() else word for word in [*parent.split("."), "*"]).lstrip(".")
        remedy = f'or leave the attention whole with tensor_plan={{"{pattern}": "whole"}}'
    if count % slices:
        yield f"{name} has {count} {noun}, which {slices} slices cannot share. Lower tensor_parallel, {remedy}."
