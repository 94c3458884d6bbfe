"""A wrong tensor-parallel plan raises no error by itself, so its first results are checked.

A norm or a dropout between a colwise and a rowwise layer gives another output than the unsplit model's, and a
whole parameter there gets another gradient on each slice.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stagewise.errors import ConfigError, listing
from stagewise.runtime.part import Part
from stagewise.runtime.work import Report
from stagewise.values.nested import tensors_in
from stagewise.values.parcel import pack

Sketch = tuple[torch.Size, Tensor]
"""A tensor's shape, and some of its values."""


def sketches(value: Any) -> list[Sketch]:
    dense = [tensor.detach() for tensor in tensors_in(value) if tensor.layout == torch.strided]
    return [(t.shape, t.reshape(-1)[:: t.numel() // 4093 + 1].to("cpu", copy=True)) for t in dense]


def check_output(part: Part, expected: list[Sketch], found: list[Sketch]) -> None:
    """`expected` is the unsplit model's. Later tensors of other shapes, such as caches, may well be sliced."""
    pairs = [(a, b) for at, (a, b) in enumerate(zip(expected, found, strict=False)) if not at or a[0] == b[0]]
    if not all(_alike(part, *pair) for pair in pairs):
        raise ConfigError(
            "With this tensor-parallel plan, the model's output is not the unsplit model's. A colwise layer needs a "
            "rowwise one after it, and nothing between them may mix features or draw at random, as a norm or a "
            'dropout does. Give an nn.Dropout there the style "sliced_dropout", or use "colwise_gather_output" and '
            '"rowwise_split_input".'
        )


def check_whole(part: Part, output: Any) -> None:
    """Refuse an output of which each slice has another part. All slices of its rank must call this."""
    first, *others = part.team.across_slices.exchange("comparing outputs", pack([sketches(output)]))
    if not all(_alike(part, a, b) for (other,) in others for a, b in zip(first[0], other, strict=True)):
        raise ConfigError(
            "A part of the output, such as attention weights, is divided among the tensor-parallel slices. "
            "Do not ask the model for it."
        )


def check_reports(part: Part, reports: list[Report]) -> None:
    """Every worker's. A rank's slices must have found the same loss and metrics."""
    slices, tolerance = part.team.slices, 1e-12 if part.team.device.type == "cpu" else 1e-2  # GPUs sum in any order
    for worker, own in enumerate(reports if slices > 1 else ()):
        first = reports[worker - worker % slices]
        figures = {name: (total, first.metrics[name][0]) for name, (total, _) in own.metrics.items()}
        for name, (a, b) in (figures | {"the loss": (own.loss, first.loss)}).items():
            if abs(a - b) > tolerance * abs(b):
                raise ConfigError(
                    f"The slices of rank {part.team.place(worker)[0]} find different values for {name}: it uses sliced "
                    'features, or a sliced weight outside its layer. Leave that layer "whole" in tensor_plan.'
                )


def finish_gradients(part: Part) -> None:
    """Sum the terms that the plan says a whole parameter has. After a plan's first pass, look for others."""
    slices, axis = part.holdings.slices, part.team.across_slices
    if not axis.partners:
        return
    whole = {n: p for n, p in part.holdings.parameters.items() if n not in slices.cuts and p.grad is not None}
    for parameter in (parameter for parameter in whole.values() if id(parameter) in part.sliced_layers.summed):
        parameter.grad = slices.sum(parameter.grad)  # type: ignore[arg-type]

    def check() -> None:
        if wrong := [n for n in own if not all(all(map(alike, found[0][0][n], other[n])) for (other,) in found)]:
            raise ConfigError(
                f"The slices get different gradients for {listing(wrong, 4)}, which lies between a colwise and a "
                'rowwise layer. Give its module the style "replicated_with_grad_allreduce" in tensor_plan.'
            )

    def alike(a: Sketch, b: Sketch) -> bool:
        return _alike(part, a, b)

    if not part.slices_agree:
        own = {name: sketches(parameter.grad) for name, parameter in whole.items()}
        found = axis.exchange("comparing gradients", pack([own]))
        part.team.share("comparing gradients", check)
        part.slices_agree = True


def check_optimizer(factory: Callable[[Any], torch.optim.Optimizer], kind: str) -> None:
    """Try whether it treats each element by itself, so that a slice's update is its part of the whole one."""
    generator = torch.Generator().manual_seed(0)
    start, *gradients = torch.randn(3, 8, 8, generator=generator, dtype=torch.float32, device="cpu")

    def trained(count: int, dimension: int) -> Tensor:
        pieces = [nn.Parameter(piece.clone().contiguous()) for piece in start.chunk(count, dimension)]
        optimizers = [factory([piece]) for piece in pieces]
        for gradient in gradients:
            for piece, optimizer, own in zip(pieces, optimizers, gradient.chunk(count, dimension), strict=True):
                piece.grad = own.clone().contiguous()
                optimizer.step()
        return torch.cat([*pieces], dimension).detach() - start

    whole = trained(1, 0)
    if not all((trained(2, dimension) - whole).norm() <= 1e-3 * whole.norm() + 1e-6 for dimension in (0, 1)):
        raise ConfigError(
            f"{kind} looks at a whole parameter at once, of which tensor_parallel gives each slice a part. "
            "Use one that treats each element by itself, such as AdamW, or use replicas with shard=."
        )


def _alike(part: Part, a: Sketch, b: Sketch) -> bool:
    if a[0] != b[0] or not a[1].is_floating_point():
        return a[0] == b[0]
    dtypes = [a[1].dtype, part.options.autocast_dtype, *{p.dtype for p in part.tensors.parameters.values()}]
    rounding = max(torch.finfo(dtype).eps for dtype in dtypes if dtype and dtype.is_floating_point)
    x, y = (values.double().nan_to_num(0.0, 0.0, 0.0) for _, values in (a, b))
    return bool((x - y).norm() <= math.sqrt(rounding) * x.norm())
