"""A wrong tensor-parallel plan raises no error by itself, so its first results are checked.

A norm or a dropout between a colwise and a rowwise layer gives other values than the unsplit model's. Whatever is
whole and meets sliced features gets another gradient on each slice.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from stagewise.errors import ConfigError, listing
from stagewise.parallel.sketches import Sketch, sketches
from stagewise.runtime.engine.step import Report
from stagewise.runtime.local_model import LocalModel
from stagewise.values.message import pack

BETWEEN_SLICES = 1e-2  # they do the same arithmetic, though a GPU sums in any order


class WrongPlan(ConfigError):
    """The sliced model does not compute what the unsplit one does."""


def wrong_plan(symptom: str) -> WrongPlan:
    return WrongPlan(
        f"With this tensor-parallel plan, {symptom}. A colwise layer needs a rowwise one after it, and nothing between "
        "them may mix features or draw at random, as a norm or a dropout does. Give an nn.Dropout there the style "
        '"sliced_dropout", use "colwise_gather_output" and "rowwise_split_input", or leave those layers "whole".'
    )


def check_whole(model: LocalModel, output: Any, tokens: Any = None) -> None:
    """Refuse an output of which each slice has another part. All slices of its rank must call this."""
    (first, chosen), *others = model.context.tp_group.exchange("comparing outputs", pack([sketches(output), tokens]))
    if any(own != chosen for _, own in others):
        raise wrong_plan("the slices choose different tokens")
    if not all(resembles(a, b, tolerance_of(model)) for own, _ in others for a, b in zip(first, own, strict=True)):
        raise ConfigError(
            "A part of the output, such as attention weights, is divided among the tensor-parallel slices. "
            "Do not ask the model for it."
        )


def check_reports(model: LocalModel, reports: Sequence[Report]) -> None:
    """Every worker's. A rank's slices must have found the same loss and metrics."""
    slices, tolerance = (
        model.context.tp_size,
        1e-12 if model.context.device.type == "cpu" else 1e-2,
    )  # GPUs sum in any order
    for worker, own in enumerate(reports if slices > 1 else ()):
        first = reports[worker - worker % slices]
        figures = {name: (total, first.metrics[name][0]) for name, (total, _) in own.metrics.items()}
        for name, (a, b) in (figures | {"the loss": (own.loss, first.loss)}).items():
            if abs(a - b) > tolerance * abs(b):
                raise ConfigError(
                    f"The slices of rank {model.context.coordinates_of(worker)[0]} find different "
                    f"values for {name}: it uses sliced "
                    'features, or a sliced weight outside its layer. Leave that layer "whole" in tensor_plan.'
                )


def finish_gradients(model: LocalModel) -> bool:
    """Sum the terms that the plan says a whole parameter has. Look for others, until a pass has shown them all.

    Return whether later passes need not look again.
    """
    slices, layers = model.param_placement.tensor_parallel, model.sliced_layers
    if model.context.tp_size == 1:
        return True
    whole = {n: p for n, p in model.param_placement.parameters.items() if n not in slices.cuts and p.grad is not None}
    for parameter in (parameter for parameter in whole.values() if id(parameter) in layers.summed):
        parameter.grad = slices.sum(parameter.grad)  # type: ignore[arg-type]
    if layers.gradients is None:
        return True
    own = {name: sketch for name, parameter in whole.items() for sketch in sketches(parameter.grad)}, layers.gradients
    found = model.context.tp_group.exchange("comparing gradients", pack(own))
    tolerance = min(tolerance_of(model), BETWEEN_SLICES)

    def differing(kind: int) -> list[str]:
        first = found[0][kind]
        return [name for name in first if not all(first[name].resembles(o[kind][name], tolerance) for o in found)]

    def check() -> bool:
        if wrong := differing(1):  # in the order of backward
            raise ConfigError(
                f"The slices get different gradients for the output of {wrong[0]}: a later layer is whole, and yet "
                'feeds sliced features, as whole keys do sliced heads. Slice it, or leave its neighbours "whole" too.'
            )
        if wrong := differing(0):
            raise ConfigError(
                f"The slices get different gradients for {listing(wrong, 4)}, which lies between a colwise and a "
                'rowwise layer. Give its module the style "replicated_with_grad_allreduce" in tensor_plan.'
            )
        return all(sketch.is_telling for kind in own for sketch in kind.values())

    return all(model.context.all_gather("comparing gradients", check))


def tolerance_of(model: LocalModel, mixed: bool = True, seen: Iterable[torch.dtype] = ()) -> float:
    held = {parameter.dtype for parameter in model.tensors.parameters.values()}
    dtypes = [model.options.autocast_dtype if mixed else None, *held, *seen]
    return math.sqrt(max((torch.finfo(own).eps for own in dtypes if own and own.is_floating_point), default=0.0))


def resembles(a: Sketch, b: Sketch, tolerance: float) -> bool:
    """Parts of a model may compute in fewer bits than its weights have, as transformers' norms do in float32."""
    dtype = a.values.dtype if a.values.is_floating_point() else torch.float32
    return a.resembles(b, max(tolerance, *(math.sqrt(torch.finfo(own).eps) for own in (dtype, torch.float32))))
