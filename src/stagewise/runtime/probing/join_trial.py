"""For a loss that mixes rows, find the results that it needs, and check that it comes out the same from just those."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.batch.arguments import Batch
from stagewise.model.scope import LOSS_FN, Call, Observer, Scope
from stagewise.runtime.losses.joining import OUTPUT, Join, Result, WholeRun
from stagewise.runtime.probing.experiment import Experiment, LayersMix
from stagewise.runtime.probing.forwards import Forwards
from stagewise.runtime.surveying.failures import MayFail
from stagewise.runtime.tracing.no_randomness import NoRandomness
from stagewise.runtime.tracing.samples import SAME, Layout
from stagewise.values.message import pack
from stagewise.values.nested import leaves

Layouts = dict[str, tuple[Layout | None, ...]]
"""For each unit, the layout of each tensor in its result. See `Join.layouts`."""


class _Reference(Observer):
    """Keeps every result and every loss term of an ordinary forward on `batch`."""

    def __init__(self, scope: Scope, batch: Batch) -> None:
        self.scope, self.batch = scope, batch
        self.results: dict[str, Result] = {}
        self.losses: list[tuple[str, Tensor]] = []
        """Each term, after the place where it was added."""
        self.without_graph: set[str] = set()
        """The units whose results have no autograd graph, since they run within a custom autograd function."""

    def run_unit(self, name: str, layer: Any, call: Call, run: Callable[[], Any]) -> Any:
        result = run()
        if name != LOSS_FN:
            self._keep(name, result)
        if private.in_custom_function():
            self.without_graph.add(name)
        return result

    def end(self, output: Any) -> None:
        self._keep(OUTPUT, output)

    def add_loss(self, loss: Tensor) -> bool:
        with private.plain_tensors():
            self.losses.append((self.scope.place, loss.detach().clone()))
        return True

    def _keep(self, name: str, result: Any) -> None:
        with private.plain_tensors(), torch.no_grad():
            self.results[name] = Result.of(result, lambda index: True)


def join_for(forwards: Forwards, experiment: Experiment, why: str, by_shape: bool) -> Join:
    """Return how to compute the loss on the whole batch, or raise `LayersMix` if the layers stand in the way.

    `why` is the reason that the loss needs the whole batch. See `Experiment.layouts` for `by_shape`.
    """
    traces = [forward.trace for forward in experiment.forwards]
    units: Layouts = {}
    for name in experiment.together.trace.units:
        if layouts := experiment.layouts([trace.units.get(name, []) for trace in traces], by_shape):
            units[name] = layouts
    if not any(layout not in (None, SAME) for layouts in units.values() for layout in layouts):
        raise LayersMix(experiment.culprit())
    reference = _run_reference(forwards, experiment)
    places = [place for place, _ in reference.losses]
    # If only `loss_fn` makes the loss, try joining the model's output first. Otherwise join the units' results.
    candidates = []
    if places == [LOSS_FN] and (output := experiment.layouts([trace.outputs for trace in traces], by_shape)):
        candidates.append({OUTPUT: output})
    if not forwards.loss_alone:
        candidates.append({name: units[name] for name in reference.results if name in units and name not in places})
    for candidate in candidates:
        join = _narrow(forwards, experiment, reference, candidate)
        if join and _reproduces_loss(forwards, experiment, reference, join):
            return dataclasses.replace(join, why=why)
    a_unit_mixes = any(layouts[0] is None for layouts in units.values())
    raise LayersMix(experiment.culprit() if experiment.error or a_unit_mixes else why)


def sizes_to_try(rows: int, least: int) -> list[int]:
    """Return numbers of rows that a loss may accept: the divisors of `rows` from `least` up, and last `rows` itself.

    A loss that pairs or groups its rows takes a divisor of them all.
    """
    return [*(size for size in range(least, rows) if rows % size == 0), rows]


def _run_reference(forwards: Forwards, experiment: Experiment) -> _Reference:
    """Run an ordinary forward on the experiment's rows or, if the model fails on those, on the fewest that it takes."""
    larger_batches = (experiment.rows.take(range(size)) for size in sizes_to_try(experiment.rows.count, 4))
    batches = larger_batches if experiment.together.error else experiment.batches[2:]
    for batch in batches:
        with forwards.survey() as survey:
            reference = survey.observer = _Reference(survey, batch)
            with MayFail(f"The model or its loss does not take {batch.rows} rows"), NoRandomness():
                survey.run(batch, forwards.goal, with_loss=True)
                return reference
    raise LayersMix(experiment.culprit())


def _narrow(forwards: Forwards, experiment: Experiment, reference: _Reference, layouts: Layouts) -> Join | None:
    """Return a `Join` that hands over only the results that the loss uses, or None if there is none.

    If the loss uses a result that cannot be joined, the unit that returns it becomes part of the loss, and the trial
    is repeated. A real layer of the model may not become part of the loss.
    """
    everything = frozenset((name, index) for name in layouts for index in range(len(layouts[name])))
    while layouts and (whole := _run_on_results(forwards, reference, Join(layouts, everything))):
        unjoinable = {name for name, i in whole.used if layouts[name][i] is None or name in reference.without_graph}
        if OUTPUT in unjoinable:
            return None
        in_loss = unjoinable or [name for name in whole.units if name not in layouts]
        if any(_is_layer(forwards, experiment, name) for name in in_loss):
            return None
        if not unjoinable:
            size = sum(reference.results[name].tensors[index].nbytes for name, index in whole.used)
            return Join(layouts, frozenset(whole.used), "", tuple(sorted(whole.weights)), size // reference.batch.rows)
        layouts = {name: layouts[name] for name in layouts if name not in unjoinable}
    return None


def _reproduces_loss(forwards: Forwards, experiment: Experiment, reference: _Reference, join: Join) -> bool:
    """Return whether the loss's terms and any step's value come out as in the reference, from what `join` uses."""
    whole = _run_on_results(forwards, reference, join)
    if whole is None:
        return False

    def is_close(got: Any, expected: Any) -> bool:
        if not (isinstance(got, Tensor) and isinstance(expected, Tensor)):
            return pack([got]).structure == pack([expected]).structure
        return experiment.comparison.tolerance.close(got.detach(), expected)

    got = [leaf for _, leaf in leaves([whole.scope.losses, whole.scope.value])]
    expected = [leaf for _, leaf in leaves([[loss for _, loss in reference.losses], reference.scope.value])]
    return len(got) == len(expected) and all(map(is_close, got, expected))


def _is_layer(forwards: Forwards, experiment: Experiment, unit: str) -> bool:
    """Return whether a unit has a weight matrix and returns rows that it has mixed, which makes it more than a loss."""
    model = forwards.model
    weights = [model.tensors[name] for name in model.tensors.within(model.front.layer(unit))]
    if not any(weight is not None and weight.ndim > 1 for weight in weights):
        return False
    results = experiment.together.trace.units.get(unit)
    return results is None or any(map(experiment.is_mixed, results))


def _run_on_results(forwards: Forwards, reference: _Reference, join: Join) -> WholeRun | None:
    """Run the model with the reference's results in place of its units, as a step would. Return None on failure."""
    with forwards.survey() as survey:
        whole = WholeRun(survey.front, survey, join, [reference.results], survey.weights.tensors)
        # The code may need more of its units than their results, such as what their hooks collect.
        with MayFail("The loss cannot be computed from the units' results alone"), NoRandomness():
            with survey.options.autocast(survey.rng_key.device, forwards.autocast):
                with torch.set_grad_enabled(forwards.goal == "gradients"):
                    whole.run(reference.batch, reference.batch.rows, survey.options.loss_fn)
            return whole
    return None
