"""Find out which results a loss that mixes rows needs, and try whether running it on just those gives the same loss."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.batch.arguments import Batch
from stagewise.errors import RankLost
from stagewise.model.scope import LOSS_FN, Call, Observer
from stagewise.runtime.losses.joining import OUTPUT, Join, Result, WholeRun
from stagewise.runtime.probing.forwards import Forwards
from stagewise.runtime.probing.rows import Experiment, LayersMix
from stagewise.runtime.tracing.samples import SAME, Layout
from stagewise.runtime.tracing.stillness import Stillness

Layouts = dict[str, tuple[Layout | None, ...]]


class _Keeping(Observer):
    """Keeps every result of an ordinary forward."""

    def __init__(self, place: Callable[[], str]) -> None:
        self._place = place
        self.results: dict[str, Result] = {}
        self.losses: list[tuple[str, Tensor]] = []
        self.out_of_reach: set[str] = set()
        """The units whose results have no history, since they run within a custom autograd function."""

    def run_unit(self, name: str, layer: Any, call: Call, run: Callable[[], Any]) -> Any:
        result = run()
        if name != LOSS_FN:
            self._keep(name, result)
        if private.in_custom_function():
            self.out_of_reach.add(name)
        return result

    def end(self, output: Any) -> None:
        self._keep(OUTPUT, output)

    def add_loss(self, loss: Tensor) -> bool:
        with private.plain_tensors():
            self.losses.append((self._place(), loss.detach().clone()))
        return True

    def _keep(self, name: str, result: Any) -> None:
        with private.plain_tensors(), torch.no_grad():
            self.results[name] = Result.of(result, lambda at: True)


def join_for(forwards: Forwards, experiment: Experiment, why: str, by_shape: bool) -> Join:
    """Return how to compute the loss on the whole batch, or raise `LayersMix` if the layers stand in the way."""
    traces = [forward.trace for forward in experiment.forwards]
    units: Layouts = {}
    for name in traces[2].units:
        if layouts := experiment.layouts([trace.units.get(name, []) for trace in traces], by_shape):
            units[name] = layouts
    if not any(layout not in (None, SAME) for layouts in units.values() for layout in layouts):
        raise LayersMix(experiment.culprit())
    batch, kept = _ordinary_forward(forwards, experiment)
    places = [place for place, _ in kept.losses]
    candidates = []
    if places == [LOSS_FN] and (output := experiment.layouts([trace.outputs for trace in traces], by_shape)):
        candidates.append({OUTPUT: output})
    if not forwards.loss_alone:
        candidates.append({name: units[name] for name in kept.results if name in units and name not in places})
    for candidate in candidates:
        if join := _tried(forwards, experiment, batch, kept, candidate):
            return dataclasses.replace(join, why=why)
    raise LayersMix(experiment.culprit() if experiment.error or _has_mixed_unit(units) else why)


def _has_mixed_unit(units: Layouts) -> bool:
    return any(layouts[0] is None for layouts in units.values())


def sizes_to_try(rows: int, least: int) -> Iterator[int]:
    """Yield numbers of rows that a loss may accept. One that pairs or groups its rows takes a divisor of them all."""
    yield from (size for size in range(least, rows) if rows % size == 0)
    yield rows


def _ordinary_forward(forwards: Forwards, experiment: Experiment) -> tuple[Batch, _Keeping]:
    rows = experiment.rows
    batches = (rows.take(range(size)) for size in sizes_to_try(rows.count, 4))
    for batch in batches if experiment.together.error else experiment.batches[2:]:
        with forwards.copy() as copy:
            survey = forwards.survey(copy)
            kept = survey.observer = _Keeping(functools.partial(getattr, survey, "place"))
            try:
                with Stillness():
                    survey.run(batch, forwards.goal, with_loss=True)
            except RankLost:
                raise
            except Exception:  # it may take more rows
                continue
        return batch, kept
    raise LayersMix(experiment.culprit())


def _tried(forwards: Forwards, experiment: Experiment, batch: Batch, kept: _Keeping, layouts: Layouts) -> Join | None:
    """Move units into the loss until it uses only results that can be joined, and then run it on those alone."""
    used = frozenset((name, at) for name, own in layouts.items() for at in range(len(own)))
    while True:
        whole = _whole_run(forwards, batch, kept, Join(layouts, used)) if layouts else None
        if whole is None:
            return None
        unjoinable = {name for name, at in whole.used if layouts[name][at] is None or name in kept.out_of_reach}
        if not unjoinable:
            break
        if OUTPUT in unjoinable or any(_is_layer(forwards, experiment, name) for name in unjoinable):
            return None
        layouts = {name: own for name, own in layouts.items() if name not in unjoinable}
    if any(_is_layer(forwards, experiment, name) for name in whole.units if name not in layouts):
        return None
    sizes = [kept.results[name].tensors[at].nbytes for name, at in whole.used]
    join = Join(layouts, frozenset(whole.used), "", tuple(sorted(whole.weights)), sum(sizes) // batch.rows)
    whole = _whole_run(forwards, batch, kept, join)
    if whole is None or len(whole.scope.losses) != len(kept.losses):
        return None
    pairs = zip(whole.scope.losses, kept.losses, strict=True)
    if not all(experiment.comparison.tolerance.close(loss.detach(), expected) for loss, (_, expected) in pairs):
        return None
    return join


def _is_layer(forwards: Forwards, experiment: Experiment, unit: str) -> bool:
    """Return whether a unit has weights and returns rows that it has mixed, which makes it more than a loss."""
    rank, results = forwards.rank, experiment.together.trace.units.get(unit)
    weights = [rank.model.tensors[name] for name in rank.model.tensors.within(rank.model.front.layer(unit))]
    if not any(weight is not None and weight.ndim > 1 for weight in weights):
        return False
    comparison = experiment.comparison
    return results is None or any(comparison.grows(node) and not comparison.layout(node) for node in results)


def _whole_run(forwards: Forwards, batch: Batch, kept: _Keeping, join: Join) -> WholeRun | None:
    with forwards.copy() as copy:
        survey = forwards.survey(copy)
        whole = WholeRun(copy.front, survey, join, [kept.results], copy.remote_weights.tensors)
        try:
            with Stillness(), copy.options.autocast(survey.rng_key.device, forwards.mixed):
                with torch.set_grad_enabled(forwards.goal == "gradients"):
                    whole.run(batch, batch.rows, copy.options.loss_fn)
        except RankLost:
            raise
        except Exception:  # the code needs more of its units than their results, such as what their hooks collect
            return None
    return whole
