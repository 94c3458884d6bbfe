"""Check a tensor-parallel plan, by comparing one forward of the first replica with the unsplit model's."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.batch.arguments import Batch
from stagewise.errors import RankError, RankLost
from stagewise.parallel.sketches import Sketch, sketches
from stagewise.parallel.tensor_parallel import total_of
from stagewise.runtime.engine.step import StepInputs
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.model_state.tensor_parallel_checks import resembles, tolerance_of, wrong_plan
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import passes
from stagewise.runtime.surveying.failures import MayFail
from stagewise.runtime.surveying.remote_weights import Borrow, RemoteWeights, run_on_rank_zero, throwaway_copy
from stagewise.runtime.surveying.survey import Survey
from stagewise.utils import switches


@dataclasses.dataclass
class _Expected:
    """What the unsplit model has computed."""

    autocast: bool
    """Whether the `precision` option applied."""
    output: list[Sketch] = dataclasses.field(default_factory=list)
    inputs: dict[tuple[str, int], list[Sketch]] = dataclasses.field(default_factory=dict)
    """By the name of a rowwise layer and a tensor-parallel rank, the input that this rank should get in each call."""
    dtypes: set[torch.dtype] = dataclasses.field(default_factory=set)
    """The dtypes that the rowwise layers computed in, which an autocast within the model may have chosen."""


@switches.full_precision()
def run(rank: RankState, sample: Batch | None) -> None:
    """Raise `WrongPlan` unless the pipeline computes what the unsplit model does. All workers must call this together.

    Only the first replica's `sample` is used.
    """
    context, model = rank.context, rank.model
    microbatches = [] if context.dp_rank or sample is None else [sample]
    counts = (1, *[0] * (context.dp_size - 1))
    step_inputs = StepInputs("output", microbatches, [1.0], rank.rng_key(), counts, context.dp_rank)

    def run_unsplit(borrow: Borrow, autocast: bool) -> _Expected:
        front, options = throwaway_copy(model)
        expected = _Expected(autocast)
        for name in model.sliced_layers.rowwise:
            hook = functools.partial(_as_rowwise, expected, name, context.tp_size)
            front.root.get_submodule(name).register_forward_hook(hook, with_kwargs=True, prepend=True)
        remote_weights = RemoteWeights(front.root, borrow, context.device)
        survey = Survey(front, options, step_inputs.rng_key_of(0), remote_weights, autocast=autocast)
        survey.run(microbatches[0], "output", with_loss=False)
        expected.output = sketches(survey.output)
        return expected

    def lead(borrow: Borrow) -> _Expected:
        if rank.options.precision:  # try without autocast first, since its rounding would hide a small fault
            with MayFail("The model needs autocast, so the tensor-parallel plan is checked less closely"):
                return run_unsplit(borrow, autocast=False)
        return run_unsplit(borrow, autocast=bool(rank.options.precision))

    expected = run_on_rank_zero(model, "planning", lead)
    step_inputs.mixed = expected.autocast
    inputs = model.sliced_layers.inputs = {}
    try:
        output = passes.run(rank, step_inputs, commit_state=False).outputs.get(0)
    except RankLost:
        raise
    except RankError as error:
        raise wrong_plan(f"the model fails, though it runs unsplit ({str(error).splitlines()[0]})") from error
    finally:
        model.sliced_layers.inputs = None
    context.all_gather_pp("planning", lambda: _compare(model, expected, output, inputs))


def _as_rowwise(
    expected: _Expected, name: str, tp_size: int, layer: Any, args: Any, kwargs: Any, output: Tensor
) -> Tensor:
    """A forward hook for an unsplit rowwise layer, which records the input that each tensor-parallel rank should get.

    In 16 bits it also rounds each rank's term as that rank will. Otherwise a later router might choose other experts.
    """
    input = [*args, *kwargs.values()][0]
    with private.no_modes():
        for tp_rank, shard in enumerate(input.chunk(tp_size, -1)):
            expected.inputs.setdefault((name, tp_rank), []).append(Sketch.of(shard))
    expected.dtypes.add(output.dtype)
    if output.itemsize > 2:
        return output
    total = total_of(list(map(nn.functional.linear, input.chunk(tp_size, -1), layer.weight.chunk(tp_size, -1))))
    return total if layer.bias is None else total + layer.bias.to(total.dtype)


def _compare(model: LocalModel, expected: _Expected, output: Any, inputs: dict[str, Sketch]) -> None:
    """Compare this worker's output, and the first inputs of its rowwise layers, with the unsplit model's."""
    tolerance = tolerance_of(model, expected.autocast, expected.dtypes)
    # The inputs show a fault that a layer whose weights start at zero hides. In 16 bits, rounding hides it there too.
    if tolerance < 1e-2:
        for name, actual in inputs.items():
            calls = expected.inputs.get((name, model.context.tp_rank), [])
            candidates = [sketch for sketch in calls if sketch.shape == actual.shape]
            if candidates and not any(resembles(sketch, actual, tolerance) for sketch in candidates):
                raise wrong_plan(f"the input of {name} is not the unsplit model's")
    # After the first tensor, one of another shape is no fault: a cache, for example, may well be sharded.
    pairs = enumerate(zip(expected.output, sketches(output), strict=False))
    if not all(resembles(a, b, tolerance) for index, (a, b) in pairs if index == 0 or a.shape == b.shape):
        raise wrong_plan("the model's output is not the unsplit model's")
