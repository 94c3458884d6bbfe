"""Try a tensor-parallel plan: one forward of the first replica, against the unsplit model's."""

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.batch.arguments import Batch
from stagewise.errors import RankError, RankLost
from stagewise.model.tensors import Tensors
from stagewise.parallel.sketches import Sketch, sketches
from stagewise.parallel.slices import total_of
from stagewise.runtime import passes
from stagewise.runtime.loans import Borrow, Loans, on_first_rank, throwaway_copy
from stagewise.runtime.part import Part
from stagewise.runtime.slice_checks import resembles, tolerance_of, wrong_plan
from stagewise.runtime.surveying.survey import Survey
from stagewise.runtime.work import Work


class _Expected(NamedTuple):
    """What the unsplit model computes."""

    output: list[Sketch]
    inputs: dict[tuple[str, int], list[Sketch]]
    """Of each call of a rowwise layer, by its name and the slice that should get them."""
    mixed: bool
    """Whether it ran under autocast."""
    dtypes: set[torch.dtype]
    """Those that the rowwise layers computed in, which the model's own autocast may choose."""


def run(part: Part, sample: Batch | None) -> None:
    team, layers = part.team, part.sliced_layers
    own = [] if team.replica or sample is None else [sample]
    work = Work("output", own, [1.0], part.draws(), (1, *[0] * (team.replicas - 1)), team.replica)

    def attempt(borrow: Borrow, mixed: bool) -> _Expected:
        (front, options), draws = throwaway_copy(part), work.draws_of(0)
        survey = Survey(front, options, draws, Loans(Tensors(front.root), borrow, draws.device))
        survey.mixed, inputs = mixed, _noting_inputs(part, front.root)
        dtypes = _rounding_alike(part, front.root)
        survey.run(own[0], "output", False)
        return _Expected(sketches(survey.output), inputs, mixed, dtypes)

    def unsplit(borrow: Borrow) -> _Expected:
        """Without autocast if the model can do without, since its rounding would hide a small fault."""
        try:
            return attempt(borrow, mixed=False)
        except Exception:
            if not part.options.precision:
                raise
            return attempt(borrow, mixed=True)

    expected = on_first_rank(part, "planning", unsplit)
    work.mixed, layers.inputs = expected.mixed, (inputs := dict[str, Sketch]())
    try:
        output = passes.run(part, work, keep_buffers=False).outputs.get(0)
    except RankLost:
        raise
    except RankError as error:
        raise wrong_plan(f"the model fails, though it runs unsplit ({str(error).splitlines()[0]})") from error
    finally:
        layers.inputs = None
    team.share("planning", lambda: _compare(part, expected, output, inputs))


def _sliced_input(part: Part, args: Any, kwargs: Any) -> tuple[Tensor, ...]:
    """What each slice would get of a rowwise layer's call."""
    return [*args, *kwargs.values()][0].chunk(part.team.slices, -1)


def _noting_inputs(part: Part, unsliced: nn.Module) -> dict[tuple[str, int], list[Sketch]]:
    """Hook a throwaway copy, so that a forward fills `_Expected.inputs`."""

    def note(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        with private.no_modes():
            for position, own in enumerate(_sliced_input(part, args, kwargs)):
                found[name, position].append(Sketch.of(own))

    found: dict[tuple[str, int], list[Sketch]] = defaultdict(list)
    for name in part.sliced_layers.rowwise:
        unsliced.get_submodule(name).register_forward_pre_hook(functools.partial(note, name), with_kwargs=True)
    return found


def _rounding_alike(part: Part, unsliced: nn.Module) -> set[torch.dtype]:
    """Let a throwaway copy round each slice's term in 16 bits, or a router might choose other experts there."""

    def in_terms(layer: Any, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        dtypes.add(output.dtype)
        if output.itemsize > 2:
            return output
        inputs, weights = _sliced_input(part, args, kwargs), layer.weight.chunk(part.team.slices, -1)
        total = total_of([*map(nn.functional.linear, inputs, weights)])
        return total if layer.bias is None else total + layer.bias.to(total.dtype)

    dtypes: set[torch.dtype] = set()
    for name in part.sliced_layers.rowwise:
        unsliced.get_submodule(name).register_forward_hook(in_terms, with_kwargs=True, prepend=True)
    return dtypes


def _compare(part: Part, expected: _Expected, output: Any, inputs: dict[str, Sketch]) -> None:
    """The inputs show what a layer that starts at zero hides. In 16 bits their own rounding would hide more."""
    tolerance = tolerance_of(part, expected.mixed, expected.dtypes)
    for name, found in inputs.items() if tolerance < 1e-2 else ():
        calls = [own for own in expected.inputs[name, part.team.slice] if own.shape == found.shape]
        if calls and not any(resembles(own, found, tolerance) for own in calls):
            raise wrong_plan(f"the input of {name} is not the unsplit model's")
    # Later tensors of other shapes, such as caches, may well be sliced.
    pairs = enumerate(zip(expected.output, sketches(output), strict=False))
    if not all(resembles(a, b, tolerance) for at, (a, b) in pairs if not at or a.shape == b.shape):
        raise wrong_plan("the model's output is not the unsplit model's")
