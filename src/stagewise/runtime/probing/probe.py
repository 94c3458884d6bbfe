"""Decide how to cut batches of one form and how to put their loss together, so that the result is the unsplit model's.

For each way of reading the batch in turn, a few rows are run apart and together. The first of these that holds is used:

1. The loss is a function of sums over rows, which the microbatches add up (`Sums`).
2. The layers keep the rows apart, and the loss runs once on their joined results (`Join`).
3. The batch runs as one microbatch.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from stagewise.batch.arguments import Batch, Whole
from stagewise.batch.readings import UNCUT, Reading, readings, unchecked
from stagewise.batch.rows import Rows
from stagewise.errors import ConfigError
from stagewise.model.scope import LOSS_FN
from stagewise.options import Options
from stagewise.runtime.losses.joining import Join
from stagewise.runtime.losses.sums import Sums
from stagewise.runtime.probing.analysis import Analysis, MixesRows, lines_in
from stagewise.runtime.probing.comparison import Assumption
from stagewise.runtime.probing.forwards import Forwards
from stagewise.runtime.probing.join_trial import join_for
from stagewise.runtime.probing.rows import MOST_ROWS, Experiment, LayersMix, tolerance_of
from stagewise.runtime.tracing.samples import Layout
from stagewise.values.nested import map_tensors, tensors_in

_LARGEST_GROUP = 16  # rows
_OUTPUT_MIXES = "the model's output mixes the rows of the batch"

Purpose = Literal["loss", "output", "pause"]
"""What a call needs: the loss, the output, or the output and the `add_loss` terms of a step that pauses."""


@dataclasses.dataclass(frozen=True)
class Decision:
    """How batches of one form are run."""

    reading: Reading
    method: Sums | Join | None = None
    """None if the loss is a weighted mean of the microbatches' losses."""
    state: str = ""
    """What sees one microbatch at a time if the user has chosen the microbatches, and else forbids a cut."""
    obstacle: str = ""
    """What else forbids a cut."""
    group: int = 1
    """The number of consecutive rows that belong together, and that no cut may part."""
    least_rows: int = 1
    """In a microbatch. One row alone may lose its dimension to `squeeze`."""
    users_cut: bool = False
    """Whether the user has made the microbatches, or has made the model for them."""
    unsteady: bool = False
    """Whether the model draws from Python's or NumPy's generator."""
    outputs: tuple[Layout | None, ...] = ()
    """How to join each tensor of the output, where the call returns that and the probe has seen how."""
    lasting: bool = True
    """Whether it holds for later batches. It does not if the model failed, or if the batch had nothing for the loss."""
    failure: str = ""
    """How the model has failed in the probe, if it has on all rows that were tried."""
    documents_mix: bool = False
    """Whether the batch is one row of flattened documents, which the model does not keep apart."""
    output_only: bool = False
    """Whether the obstacle is only that the output cannot be joined, which is no news for inference."""

    def uncut_because(self, options: Options) -> str:
        """Return why the batch must run as one microbatch, or "" if it may be cut."""
        return self.obstacle or ("" if options.state_by_microbatch or self.users_cut else self.state)


class Probe:
    """With `only_join`, the loss is known not to be one function of sums for all microbatches."""

    def __init__(self, forwards: Forwards, purpose: Purpose, only_join: bool = False) -> None:
        self._forwards, self._purpose, self._only_join = forwards, purpose, only_join
        self._rank, self._root = forwards.rank, forwards.rank.model.front.root
        forwards.computes_loss = purpose == "loss"

    def decide(self, batch: Batch, around: int | None = None) -> Decision:
        """Probe the batch. `around` is the number of a microbatch to take the rows from."""
        candidates = readings(batch, self._root)
        if Rows(batch, candidates[0], self._root).given:
            return self._for_parts(batch, around or 0)
        faults = []
        for reading in candidates:
            rows = Rows(batch, reading, self._root)
            try:
                decision = self._under(reading, rows, around, users_cut=False)
            except LayersMix as fault:
                faults.append(str(fault))
                continue
            packed = rows.count == 1 < Rows(batch, candidates[0], self._root).count
            return dataclasses.replace(decision, documents_mix=packed)
        usual = next((reading for reading in candidates if not reading.guessed), None)
        obstacle = faults[0] if usual else candidates[0].doubt
        if " fails on " not in faults[0] or not self._forwards.run(Rows(batch, UNCUT, self._root).cut(1)[0]).error:
            reading = usual or dataclasses.replace(UNCUT, doubt=obstacle)
            return Decision(reading, obstacle=obstacle, output_only=obstacle == _OUTPUT_MIXES)
        if usual is None:
            raise ConfigError(obstacle)
        # The model does not take the whole batch, so it has been made for microbatches, or it is at fault.
        return self._for_fixed_size(self._microbatches(Rows(batch, usual, self._root))[0], usual)

    def _for_parts(self, batch: Batch, around: int) -> Decision:
        """Probe on the rows of one of the user's own microbatches."""
        reading = unchecked(batch, self._root)
        parts = Rows(batch, reading, self._root).cut(1)
        microbatch = parts[around % len(parts)]
        try:
            own = unchecked(microbatch, self._root)
            rows = Rows(microbatch, own, self._root)
        except ConfigError:  # it is packed in a way of its own
            return self._for_fixed_size(microbatch, reading)
        if not tensors_in(microbatch[:2]):
            return self._for_fixed_size(microbatch, reading)
        try:
            return dataclasses.replace(self._under(own, rows, None, users_cut=True), reading=reading)
        except LayersMix:
            return self._for_fixed_size(microbatch, reading)

    def _under(self, reading: Reading, rows: Rows, around: int | None, users_cut: bool) -> Decision:
        """Return the decision for one reading, or raise `LayersMix`."""
        sizes = [microbatch.rows for microbatch in self._microbatches(rows)]
        among: Sequence[int] = range(rows.count)
        if around is not None and around < len(sizes) and sizes[around] > 1:
            among = range(sum(sizes[:around]), sum(sizes[: around + 1]))
        more, least_rows = len(sizes) > 1 or users_cut, 1
        # One row may be all that fits in memory. But it can lose its dimension to `squeeze`, so it has no last word.
        if min(sizes) == 1:
            experiment = Experiment(self._forwards, rows, reading, (1, 2), among, more)
            with contextlib.suppress(MixesRows, LayersMix):
                return self._tried(experiment, users_cut, may_join=False)
            least_rows = 2
        experiment = Experiment(self._forwards, rows, reading, (2, 3) if len(among) % 2 else (3, 2), among, more)
        # A layer may take 2 or 3 rows for the channels of a single image.
        if experiment.failed_in_unit() and not experiment.together.error:
            other = Experiment(self._forwards, rows, reading, (1, 4), among)
            experiment = experiment if other.error else other
        try:
            decision = self._tried(experiment, users_cut, may_join=True)
            return (
                decision if isinstance(decision.method, Join) else dataclasses.replace(decision, least_rows=least_rows)
            )
        except LayersMix:
            # The model may take its rows in pairs or groups, which microbatches must then keep whole.
            groups = [size for size in range(2, min(rows.count // 2, _LARGEST_GROUP) + 1) if rows.count % size == 0]
            for group in groups if experiment.error and not (users_cut or reading.guessed) else ():
                grouped = Experiment(self._forwards, rows, reading, (group, group), range(2 * group))
                if not grouped.error:
                    return dataclasses.replace(self._tried(grouped, users_cut, may_join=True), group=group)
            raise

    def _tried(self, experiment: Experiment, users_cut: bool, may_join: bool) -> Decision:
        reading = experiment.reading
        if reading.guessed and not reading.doubt and not experiment.error and experiment.repeats_work():
            raise LayersMix("the cut would repeat a part of the model's work")
        unsteady = experiment.together.beyond_torch
        decision = Decision(reading, state=experiment.state(), users_cut=users_cut, unsteady=unsteady)
        if decision.uncut_because(self._rank.options):
            return decision
        try:
            return self._judged(experiment, decision, users_cut)
        except MixesRows as fault:
            if not may_join:
                raise
            return self._joined(experiment, decision, str(fault))

    def _judged(self, experiment: Experiment, decision: Decision, users_cut: bool) -> Decision:
        """Return the decision if no more than sums are needed. Else raise `MixesRows` or `LayersMix`."""
        try:
            return self._by_sums(experiment, decision, trusts_units=False)
        except (MixesRows, LayersMix):
            if experiment.error or not self._trusts_units(experiment, users_cut):
                raise
        trusting = self._by_sums(experiment, decision, trusts_units=True)
        return dataclasses.replace(trusting, state=decision.state or (experiment.culprit() if users_cut else ""))

    def _by_sums(self, experiment: Experiment, decision: Decision, trusts_units: bool) -> Decision:
        options, trace = self._rank.options, experiment.together.trace
        if self._purpose == "loss" and not options.loss_weight:
            if experiment.error:
                raise MixesRows(experiment.error)
            if experiment.together.has_loss:
                return dataclasses.replace(decision, method=self._sums(experiment, trusts_units))
        if not trusts_units:
            self._check_apart(experiment)
        if self._purpose == "loss":
            return dataclasses.replace(decision, lasting=options.loss_weight is not None)
        outputs = experiment.layouts([forward.trace.outputs for forward in experiment.forwards], by_shape=False)
        decision = dataclasses.replace(decision, outputs=outputs or ())
        if self._purpose == "pause" and trace.losses and not options.loss_weight:
            return dataclasses.replace(decision, method=self._sums(experiment, trusts_units))
        return decision

    def _check_apart(self, experiment: Experiment) -> None:
        """Raise `LayersMix` unless the layers keep the rows apart, and the output too if that is what is wanted."""
        trace, comparison = experiment.together.trace, experiment.comparison
        if experiment.error and (experiment.failed_in_unit() or self._purpose != "loss" or not trace.units):
            raise LayersMix(experiment.error)
        ends = [*trace.outputs, *(node for _, node in trace.losses)]
        experiment.check_apart(ends or list(trace.units.values())[-1])
        output_mixes = any(comparison.grows(node) and not comparison.layout(node) for node in trace.outputs)
        if output_mixes and self._purpose != "loss":
            raise LayersMix(_OUTPUT_MIXES)

    def _sums(self, experiment: Experiment, trusts_units: bool) -> Sums:
        if self._only_join:
            raise MixesRows("its code takes other paths for some microbatches")
        into_units = Analysis(experiment.comparison, trusts_units).needs_units()
        if into_units:
            experiment.again(into_units)
        if not experiment.error and (reads := Analysis(experiment.comparison, trusts_units).counts_read()):
            experiment.again(into_units, reads)
        if experiment.error:
            raise MixesRows(experiment.error)
        recipe = Analysis(experiment.comparison, trusts_units).recipe(experiment.batches)
        if recipe.lines.keys() == {LOSS_FN} and not self._forwards.loss_alone:
            self._check_on_all_rows(experiment)
        if self._rank.options.precision and not self._forwards.mixed:  # code may branch on a dtype
            self._forwards.mixed = True
            calls = self._forwards.run(experiment.batches[0], into_units, reads).trace.calls
            self._forwards.mixed = False
            if not reads:
                recipe = dataclasses.replace(recipe, lines=lines_in(recipe.lines, calls))
        return recipe

    def _check_on_all_rows(self, experiment: Experiment) -> None:
        """Try `loss_fn` alone on repeats of the output, where the model is too large to be tried on all rows."""
        output, some, rows = experiment.together.trace.output, experiment.batches[2].rows, experiment.rows
        count = min(rows.count, MOST_ROWS)
        if count <= some or not all(tensor.shape[:1] == (some,) for tensor in tensors_in(output)):
            return
        repeats = map_tensors(lambda tensor: tensor.detach()[[row % some for row in range(count)]], output)
        if tensors_in(repeats) and isinstance(method := self._for_loss_alone(repeats, rows.take(range(count))), Join):
            raise MixesRows(method.why)

    def _joined(self, experiment: Experiment, decision: Decision, why: str) -> Decision:
        if self._purpose == "pause":
            raise LayersMix(f"a term of sw.add_loss needs the whole batch, since {why}")
        if self._rank.options.asynchronous or not (experiment.together.has_loss or self._forwards.with_loss):
            self._check_apart(experiment)
            return dataclasses.replace(decision, lasting=self._forwards.with_loss)
        if experiment.error and not experiment.failed_in_unit():
            why = "it takes only some numbers of rows, as a loss over pairs does"
        by_shape = not experiment.error and self._trusts_units(experiment, decision.users_cut)
        return dataclasses.replace(decision, method=join_for(self._forwards, experiment, why, by_shape))

    def _trusts_units(self, experiment: Experiment, users_cut: bool) -> bool:
        """Return whether the units' results may differ apart and together without that being a fault."""
        if users_cut or (self._rank.options.state_by_microbatch and experiment.mixes_by_state()):
            return True
        return experiment.together.beyond_torch and experiment.ignores_other_rows()

    def _for_fixed_size(self, microbatch: Batch, reading: Reading) -> Decision:
        """Decide for a model that cannot be run on other rows than its user's microbatches have."""
        forwards, options = self._forwards, self._rank.options
        forwards.mixed = True
        forward = forwards.run(microbatch, into_units=True)
        decision = Decision(reading, state="the model takes only microbatches", users_cut=True)
        if forward.error:  # the step will report that
            return Decision(reading, lasting=False, failure=forward.error)
        if self._purpose == "output" or options.loss_weight or not forward.trace.losses:
            return dataclasses.replace(decision, lasting=self._purpose != "loss" or forwards.with_loss)
        why = "its code takes other paths for some microbatches"
        try:
            recipe = Analysis(Assumption(forward.trace, tolerance_of(forwards, forward))).recipe([microbatch])
        except MixesRows as fault:
            recipe, why = None, str(fault)
        in_loss_fn = [place for place, _ in forward.trace.losses] == [LOSS_FN]
        in_loss_fn &= recipe is None or recipe.lines.keys() == {LOSS_FN}
        if in_loss_fn and (method := self._for_loss_alone(forward.trace.output, microbatch)):
            return dataclasses.replace(decision, method=method)
        # A sum that is divided by a plain number may be a mean over just these rows.
        if recipe and not self._only_join and (recipe.needed() or all(s.line.function != "sum" for s in recipe.sums)):
            return dataclasses.replace(decision, method=recipe)
        raise ConfigError(
            "The model runs only on microbatches like the given ones, so Stagewise cannot find out how its loss adds "
            f"up over them{f': {why}' if recipe is None or self._only_join else ''}. "
            "If the loss is a mean, say what it is a mean over with loss_weight=."
        )

    def _for_loss_alone(self, output: object, microbatch: Batch) -> Sums | Join | None:
        """Probe `loss_fn` on the rows of the model's output."""
        count = next((len(tensor) for tensor in tensors_in(output) if tensor.ndim), 0)

        def marked(tensor: Tensor) -> Tensor | Whole:
            return tensor.detach() if tensor.ndim and len(tensor) == count else Whole(tensor.detach())

        batch = Batch((map_tensors(marked, output),), {}, map_tensors(marked, microbatch.target))
        old = self._forwards
        probe = Probe(Forwards(self._rank, old.borrow, old.goal, True, loss_alone=True), "loss", self._only_join)
        try:
            reading = unchecked(batch, None)
            return probe._under(reading, Rows(batch, reading, None), None, users_cut=True).method
        except (LayersMix, ConfigError):
            return None

    def _microbatches(self, rows: Rows) -> list[Batch]:
        options = self._rank.options
        replicas = 1 if options.own_shares else options.replicas
        return [own for replica in range(replicas) for own in rows.cut_for(replica, replicas, self._rank.microbatches)]
