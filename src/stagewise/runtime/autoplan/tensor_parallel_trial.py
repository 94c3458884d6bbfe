"""Try a tensor-parallel plan: one forward of the first replica, against the unsplit model's."""

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.batch.arguments import Batch
from stagewise.errors import RankError, RankLost
from stagewise.model.state.tensors import Tensors
from stagewise.parallel.sketches import Sketch, sketches
from stagewise.parallel.tensor_parallel import total_of
from stagewise.runtime.engine.step import StepInputs
from stagewise.runtime.model_state.tensor_parallel_checks import resembles, tolerance_of, wrong_plan
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import passes
from stagewise.runtime.surveying.remote_weights import Borrow, RemoteWeights, on_first_rank, throwaway_copy
from stagewise.runtime.surveying.survey import Survey


class _Expected(NamedTuple):
    """What the unsplit model computes."""

    output: list[Sketch]
    inputs: dict[tuple[str, int], list[Sketch]]
    """Of each call of a rowwise layer, by its name and the slice that should get them."""
    mixed: bool
    """Whether it ran under autocast."""
    dtypes: set[torch.dtype]
    """Those that the rowwise layers computed in, which the model's own autocast may choose."""


def run(rank: RankState, sample: Batch | None) -> None:
    context, layers = rank.context, rank.model.sliced_layers
    own = [] if context.dp_rank or sample is None else [sample]
    step_inputs = StepInputs("output", own, [1.0], rank.rng_key(), (1, *[0] * (context.dp_size - 1)), context.dp_rank)

    def attempt(borrow: Borrow, mixed: bool) -> _Expected:
        (front, options), rng_key = throwaway_copy(rank.model), step_inputs.rng_key_of(0)
        survey = Survey(front, options, rng_key, RemoteWeights(Tensors(front.root), borrow, rng_key.device))
        survey.mixed, inputs = mixed, _noting_inputs(rank, front.root)
        dtypes = _rounding_alike(rank, front.root)
        survey.run(own[0], "output", False)
        return _Expected(sketches(survey.output), inputs, mixed, dtypes)

    def unsplit(borrow: Borrow) -> _Expected:
        """Without autocast if the model can do without, since its rounding would hide a small fault."""
        try:
            return attempt(borrow, mixed=False)
        except Exception:
            if not rank.options.precision:
                raise
            return attempt(borrow, mixed=True)

    expected = on_first_rank(rank.model, "planning", unsplit)
    step_inputs.mixed, layers.inputs = expected.mixed, (inputs := dict[str, Sketch]())
    try:
        output = passes.run(rank, step_inputs, keep_buffers=False).outputs.get(0)
    except RankLost:
        raise
    except RankError as error:
        raise wrong_plan(f"the model fails, though it runs unsplit ({str(error).splitlines()[0]})") from error
    finally:
        layers.inputs = None
    context.all_gather_pp("planning", lambda: _compare(rank, expected, output, inputs))


def _sliced_input(rank: RankState, args: Any, kwargs: Any) -> tuple[Tensor, ...]:
    """What each slice would get of a rowwise layer's call."""
    return [*args, *kwargs.values()][0].chunk(rank.context.tp_size, -1)


def _noting_inputs(rank: RankState, unsliced: nn.Module) -> dict[tuple[str, int], list[Sketch]]:
    """Hook a throwaway copy, so that a forward fills `_Expected.inputs`."""

    def note(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        with private.no_modes():
            for position, own in enumerate(_sliced_input(rank, args, kwargs)):
                found[name, position].append(Sketch.of(own))

    found: dict[tuple[str, int], list[Sketch]] = defaultdict(list)
    for name in rank.model.sliced_layers.rowwise:
        unsliced.get_submodule(name).register_forward_pre_hook(functools.partial(note, name), with_kwargs=True)
    return found


def _rounding_alike(rank: RankState, unsliced: nn.Module) -> set[torch.dtype]:
    """Let a throwaway copy round each slice's term in 16 bits, or a router might choose other experts there."""

    def in_terms(layer: Any, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        dtypes.add(output.dtype)
        if output.itemsize > 2:
            return output
        inputs, weights = _sliced_input(rank, args, kwargs), layer.weight.chunk(rank.context.tp_size, -1)
        total = total_of([*map(nn.functional.linear, inputs, weights)])
        return total if layer.bias is None else total + layer.bias.to(total.dtype)

    dtypes: set[torch.dtype] = set()
    for name in rank.model.sliced_layers.rowwise:
        unsliced.get_submodule(name).register_forward_hook(in_terms, with_kwargs=True, prepend=True)
    return dtypes


def _compare(rank: RankState, expected: _Expected, output: Any, inputs: dict[str, Sketch]) -> None:
    """The inputs show what a layer that starts at zero hides. In 16 bits their own rounding would hide more."""
    tolerance = tolerance_of(rank.model, expected.mixed, expected.dtypes)
    for name, found in inputs.items() if tolerance < 1e-2 else ():
        calls = [own for own in expected.inputs[name, rank.context.tp_rank] if own.shape == found.shape]
        if calls and not any(resembles(own, found, tolerance) for own in calls):
            raise wrong_plan(f"the input of {name} is not the unsplit model's")
    # Later tensors of other shapes, such as caches, may well be sliced.
    pairs = enumerate(zip(expected.output, sketches(output), strict=False))
    if not all(resembles(a, b, tolerance) for at, (a, b) in pairs if not at or a.shape == b.shape):
        raise wrong_plan("the model's output is not the unsplit model's")
