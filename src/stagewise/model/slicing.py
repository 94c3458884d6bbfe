"""Read a tensor-parallel plan: how each layer is sliced, and along which dimension each of its parameters is cut."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from stagewise import private
from stagewise.errors import ConfigError, unknown
from stagewise.model import huggingface
from stagewise.model.state.tensors import Tensors

_CUTS: dict[str, dict[str, int]] = {
    "colwise": {"weight": 0, "bias": 0},
    "colwise_gather_output": {"weight": 0, "bias": 0},
    "rowwise": {"weight": 1},
    "rowwise_split_input": {"weight": 1},
    "embedding_rowwise": {"weight": 0},
    "sliced_dropout": {},
    "replicated_with_grad_allreduce": {},
    "whole": {},
}
"""The styles, mostly under the names that transformers has for them."""

_SYNONYMS = {
    "colwise_rep": "colwise_gather_output",
    "rowwise_rep": "rowwise_split_input",
    **dict.fromkeys(("replicate", "embedding_colwise"), "whole"),
    # Experts that are not sliced take and give what all slices have, so leaving them whole is exact.
    **dict.fromkeys(("moe_tp_experts", "moe_identity_expert", "ep_dispatch_experts", "ep_router"), "whole"),
}

Styles = dict[str, str]
"""By the module's name."""


def styles(root: nn.Module, tensor_plan: Mapping[str, Any] | None, slices: int) -> Styles:
    """The model's own plan, if it has one, with `tensor_plan` laid over it."""
    if slices == 1:
        return {}
    modules, found = dict(root.named_modules()), Styles()
    for pattern, style in _own_plan(modules).items():
        found |= dict.fromkeys(_matching(pattern, modules), style)
    # A style that is unknown here bears on the layer's neighbours too, so all of them stay whole, which is exact.
    odd = tuple({name[: name.rfind(".") + 1] for name in found if _SYNONYMS.get(found[name], found[name]) not in _CUTS})
    found = {name: style for name, style in found.items() if not name.startswith(odd)}
    for pattern, style in (tensor_plan or {}).items():
        if not (names := _matching(pattern, modules)):
            raise ConfigError(unknown("module in tensor_plan:", pattern, filter(None, modules)))
        found |= dict.fromkeys(names, style)
    found = {name: _style(name, modules[name], style) for name, style in found.items()}
    found = dict(part for name, style in found.items() if style != "whole" for part in _parts(name, modules, style))
    if not found:
        raise ConfigError(
            f"tensor_parallel={slices} needs a plan, and the model has none of its own. Say which layers to slice: "
            'tensor_plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}.'
        )
    found |= _tied_embeddings(modules, found)
    if faults := [fault for name, style in found.items() for fault in _faults(name, modules, style, slices)]:
        raise ConfigError("\n".join(faults[:8]))
    return found


def cuts(root: nn.Module, tensor_plan: Mapping[str, Any] | None, slices: int) -> dict[str, int]:
    """The dimension along which each sliced parameter is cut."""
    chosen = styles(root, tensor_plan, slices)
    names, ways = Tensors(root).names if chosen else {}, dict[str, dict[str, int | None]]()
    first = {id(module): name for name, module in root.named_modules()}
    for alias, name in names.items():
        path, _, key = alias.rpartition(".")
        ways.setdefault(name, {})[alias] = _CUTS[chosen.get(first[id(root.get_submodule(path))], "whole")].get(key)
    for own in ways.values():
        if len(set(own.values())) > 1:
            raise ConfigError(
                f"{' and '.join(own)} are one parameter, but the tensor-parallel plan slices them differently. "
                'Give their layers the same style in tensor_plan, or the style "whole".'
            )
    return {name: way for name, own in ways.items() if (way := next(iter(own.values()))) is not None}


def _matching(pattern: str, modules: dict[str, nn.Module]) -> list[str]:
    return list(filter(re.compile(re.escape(pattern).replace(r"\*", "[^.]*")).fullmatch, modules))


def _own_plan(modules: dict[str, nn.Module]) -> dict[str, str]:
    """That of the outermost transformers models, which includes those of the models within them."""
    plan, outer = dict[str, str](), list[str]()
    for name, module in modules.items():
        if huggingface.is_pretrained(module) and not name.startswith(tuple(outer)):
            outer.append(prefix := f"{name}." if name else "")
            for pattern, style in private.transformers.tensor_parallel_plan(module).items():
                plan[prefix + pattern] = style
    return plan


def _style(name: str, module: nn.Module, style: Any) -> str:
    if (kind := type(style).__name__) in ("ColwiseParallel", "RowwiseParallel"):
        ends = [layouts[0] for layouts in (style.input_layouts, style.output_layouts)]
        sharded = tuple(end.is_shard() and end.dim for end in ends)
        style = {
            ("ColwiseParallel", False, -1): "colwise",
            ("ColwiseParallel", False, False): "colwise_gather_output",
            ("RowwiseParallel", -1, False): "rowwise",
            ("RowwiseParallel", False, False): "rowwise_split_input",
        }.get((kind, *sharded) if all(s is False or s == -1 for s in sharded) else None, kind)  # type: ignore[arg-type]
    style = _SYNONYMS.get(style, style) if isinstance(style, str) else kind
    if style not in _CUTS:
        raise ConfigError(unknown(f"tensor-parallel style for {name}:", style, _CUTS))
    return "embedding_rowwise" if isinstance(module, nn.Embedding) and style.startswith("rowwise") else style


def _parts(name: str, modules: dict[str, nn.Module], style: str) -> list[tuple[str, str]]:
    """A LoRA layer is its base and a product of two, of which one has the sliced dimension."""
    if not (_CUTS[style] and style != "embedding_rowwise" and f"{name}.lora_A" in modules):
        return [(name, style)]
    if getattr(modules[name], "lora_magnitude_vector", None):
        raise ConfigError(f"{name} uses DoRA, whose norms need whole weights. Use plain LoRA, or no tensor_parallel.")
    factor = f"{name}.lora_{'B' if style.startswith('colwise') else 'A'}"
    layers = [f"{name}.base_layer", *(f"{factor}.{adapter}" for adapter, _ in modules[factor].named_children())]
    drops = modules[f"{name}.lora_dropout"].named_children() if style == "rowwise" else ()
    dropouts = [f"{name}.lora_dropout.{adapter}" for adapter, drop in drops if isinstance(drop, nn.Dropout)]
    return [*((layer, style) for layer in layers), *((dropout, "sliced_dropout") for dropout in dropouts)]


def _tied_embeddings(modules: dict[str, nn.Module], found: Styles) -> Styles:
    """An embedding follows the output layer that it is tied to."""
    outputs = {id(getattr(modules[name], "weight", None)) for name in found if found[name] == "colwise_gather_output"}
    tied = (
        name for name, module in modules.items() if isinstance(module, nn.Embedding) and id(module.weight) in outputs
    )
    return dict.fromkeys(tied, "embedding_rowwise")


def _faults(name: str, modules: dict[str, nn.Module], style: str, slices: int) -> Iterator[str]:
    module, remedy = modules[name], f'or leave it whole with tensor_plan={{"{name}": "whole"}}'
    if style == "sliced_dropout" and type(module) is not nn.Dropout:
        yield f"{name} is a {type(module).__name__}, but {style} is for an nn.Dropout. Name one."
    if not _CUTS[style]:
        return
    if style == "embedding_rowwise":
        plain = isinstance(module, nn.Embedding) and not (module.max_norm or module.sparse or module.scale_grad_by_freq)
    else:
        plain = type(module).forward is nn.Linear.forward
    if not plain or "weight" not in dict(module.named_parameters(recurse=False)):
        wanted = "nn.Embedding" if style == "embedding_rowwise" else "nn.Linear"
        kind = type(module)
        found = kind.__name__ if kind.__module__.startswith("torch.") else f"{kind.__module__}.{kind.__name__}"
        yield f"{name} is a {found}, but {style} slices a plain {wanted}. Name one, {remedy}."
        return
    size = module.get_parameter("weight").shape[_CUTS[style]["weight"]]
    parent = re.sub(r"\.(base_layer|lora_[AB]\.[^.]+)$", "", name).rpartition(".")[0]
    head = getattr(modules[parent], "head_dim", None) if style in ("colwise", "rowwise") else None
    count, what = (size // head, "heads") if isinstance(head, int) and not size % head else (size, "features")
    if what == "heads":  # whole keys would not suit sliced queries
        pattern = ".".join("*" if word.isdigit() else word for word in [*parent.split("."), "*"]).lstrip(".")
        remedy = f'or leave the attention whole with tensor_plan={{"{pattern}": "whole"}}'
    if count % slices:
        yield f"{name} has {count} {what}, which {slices} slices cannot share. Lower tensor_parallel, {remedy}."
