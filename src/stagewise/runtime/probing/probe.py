"""Decide how to cut batches of one form and how to put their loss together, so that the result is the unsplit model's.

For each way of reading the batch in turn, a few rows are run apart and together. The first of these that holds is used:

1. The loss is a function of sums over rows, which the microbatches add up (`Sums`).
2. The layers keep the rows apart, and the loss runs once on their joined results (`Join`).
3. The batch runs as one microbatch.

`MixesRows` rules out the first, and `LayersMix` the first two. docs/probe.md describes the method and its limits.
"""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from torch import Tensor

from stagewise.batch.arguments import Batch, Whole
from stagewise.batch.cuts import Reading
from stagewise.batch.readings import UNCUT, form_and_rows, readings, unchecked
from stagewise.batch.rows import Rows
from stagewise.errors import ConfigError
from stagewise.model.scope import LOSS_FN
from stagewise.options import Options
from stagewise.runtime.losses.joining import Join
from stagewise.runtime.losses.sums import Sums
from stagewise.runtime.probing import reads
from stagewise.runtime.probing.analysis import Analysis, MixesRows, lines_in
from stagewise.runtime.probing.comparison import Assumption
from stagewise.runtime.probing.experiment import MOST_ROWS, Experiment, LayersMix, tolerance_of
from stagewise.runtime.probing.forwards import Forward, Forwards
from stagewise.runtime.probing.join_trial import join_for
from stagewise.runtime.surveying.failures import MayFail
from stagewise.runtime.tracing.samples import Layout
from stagewise.runtime.tracing.watching import Site
from stagewise.values.nested import map_tensors, tensors_in

logger = logging.getLogger(__name__)

_LARGEST_GROUP = 16  # rows
_OUTPUT_MIXES = "the model's output mixes the rows of the batch"
_OTHER_PATHS = "its code takes other paths for some microbatches"
_METHODS = {
    Sums: "put together from sums over rows",
    Join: "computed once, on the whole batch",
    type(None): "a weighted mean of the microbatches' losses",
}

Purpose = Literal["loss", "output", "pause"]
"""What a call needs: the loss, the output, or the output and the `add_loss` terms of a step that pauses."""


@dataclasses.dataclass(frozen=True)
class Decision:
    """How batches of one form are run."""

    reading: Reading
    """How the arguments are cut."""
    method: Sums | Join | None = None
    """How the loss is put together. None means that it is a weighted mean of the microbatches' losses."""
    state: str = ""
    """What would see one microbatch at a time, such as batch norm. It forbids a cut unless the user asks for one."""
    obstacle: str = ""
    """What forbids a cut in any case, such as a layer that mixes rows."""
    group: int = 1
    """The number of consecutive rows that belong together, and that no cut may part."""
    least_rows: int = 1
    """The fewest rows that a microbatch may have. A single row may lose its dimension to `squeeze`."""
    users_cut: bool = False
    """Whether the user has made the microbatches, or has made the model for them."""
    unsteady: bool = False
    """Whether the model draws from Python's or NumPy's generator."""
    outputs: tuple[Layout | None, ...] = ()
    """How to join each tensor of the output, if the call returns the output and the probe has seen how."""
    lasting: bool = True
    """Whether the decision holds for later batches. It does not if the model failed, or if there was no loss to see."""
    failure: str = ""
    """How the model has failed in the probe, if it has on all rows that were tried."""
    documents_mix: bool = False
    """Whether the batch is one row of flattened documents, which the model does not keep apart."""
    output_only: bool = False
    """Whether the only obstacle is that the output cannot be joined, which is not worth a warning."""

    def uncut_because(self, options: Options) -> str:
        """Return why the batch must run as one microbatch, or "" if it may be cut."""
        return self.obstacle or ("" if options.state_by_microbatch or self.users_cut else self.state)


class Probe:
    """Makes a `Decision` on rank 0. Pass `only_join` if a real step has shown that sums do not serve for this loss."""

    def __init__(self, forwards: Forwards, purpose: Purpose, only_join: bool = False) -> None:
        self._forwards, self._purpose, self._only_join = forwards, purpose, only_join
        self._options, self._root = forwards.model.options, forwards.model.front.root
        forwards.wants_loss = purpose == "loss"

    def decide(self, batch: Batch, around: int | None = None) -> Decision:
        """Probe the batch. If `around` is given, take the rows from the microbatch with that index."""
        candidates = readings(batch, self._root)
        if Rows(batch, candidates[0], self._root).is_precut:
            decision = self._for_users_microbatches(batch, around or 0)
        else:
            decision = self._for_first_valid_reading(batch, candidates, around)
        if why := decision.uncut_because(self._options):
            logger.info("The probe leaves the batch as one microbatch, because %s.", why)
        else:
            cut = str(decision.reading) or "Tensors are cut along dimension 0."
            logger.info("The probe accepts the cut. %s Any loss is %s.", cut, _METHODS[type(decision.method)])
        return decision

    def decide_for_step(self, batch: Batch) -> Decision:
        """Probe the one batch of a step function, which is cut only if the code after its last unit sees all rows."""
        with MayFail("The step's batch cannot be cut into rows", ConfigError):
            if form_and_rows(batch, self._root)[1] not in (None, 1):
                decision = self.decide(batch)
                if isinstance(decision.method, Join) and not decision.unsteady:
                    method = dataclasses.replace(decision.method, why="the step's value is that of all its rows")
                    return dataclasses.replace(decision, method=method)
        return Decision(UNCUT, obstacle="a cut of the step's batch would not be exact")

    def _for_first_valid_reading(self, batch: Batch, candidates: list[Reading], around: int | None) -> Decision:
        faults = []
        for reading in candidates:
            rows = Rows(batch, reading, self._root)
            try:
                decision = self._for_reading(reading, rows, around, users_cut=False)
                is_packed = rows.count == 1 < Rows(batch, candidates[0], self._root).count
                return dataclasses.replace(decision, documents_mix=is_packed)
            except LayersMix as fault:
                faults.append(str(fault))
                logger.info("The probe rejects a way to cut the batch, because %s.", faults[-1])
        usual = next((reading for reading in candidates if not reading.guessed), None)
        obstacle = faults[0] if usual else candidates[0].doubt
        failed_on_few_rows = " fails on " in faults[0]  # see `Forward.error`
        if not (failed_on_few_rows and self._forwards.run(Rows(batch, UNCUT, self._root).cut(1)[0]).error):
            reading = usual or dataclasses.replace(UNCUT, doubt=obstacle)
            return Decision(reading, obstacle=obstacle, output_only=obstacle == _OUTPUT_MIXES)
        if usual is None:
            raise ConfigError(obstacle)
        # The model fails on the whole batch too, so either it has been made for microbatches, or it has a fault.
        return self._for_fixed_size(self._microbatches(Rows(batch, usual, self._root))[0], usual)

    def _for_users_microbatches(self, batch: Batch, around: int) -> Decision:
        """Decide for a batch with `sw.Microbatches`, by probing on the rows of one of its parts."""
        reading = unchecked(batch, self._root)
        parts = Rows(batch, reading, self._root).cut(1)
        microbatch = parts[around % len(parts)]
        try:
            inner_reading = unchecked(microbatch, self._root)
            rows = Rows(microbatch, inner_reading, self._root)
        except ConfigError:  # the part is packed in a way of its own, and has no rows to take
            return self._for_fixed_size(microbatch, reading)
        if tensors_in(microbatch[:2]):
            with MayFail("The user's microbatch cannot be cut further, so the probe runs it as it is", LayersMix):
                decision = self._for_reading(inner_reading, rows, None, users_cut=True)
                return dataclasses.replace(decision, reading=reading)
        return self._for_fixed_size(microbatch, reading)

    def _for_reading(self, reading: Reading, rows: Rows, around: int | None, users_cut: bool) -> Decision:
        """Choose the rows to experiment with under one reading, and return the decision, or raise `LayersMix`."""
        sizes = [microbatch.rows for microbatch in self._microbatches(rows)]
        among: Sequence[int] = range(rows.count)
        if around is not None and around < len(sizes) and sizes[around] > 1:
            among = range(sum(sizes[:around]), sum(sizes[: around + 1]))
        more = len(sizes) > 1 or users_cut
        # One row may be all that fits in memory, so try that first. But a single row can lose its dimension to
        # `squeeze`, so a failure is not final.
        if min(sizes) == 1:
            experiment = Experiment(self._forwards, rows, reading, (1, 2), among, more)
            with MayFail("Sums do not serve for a single row, so the probe tries more", (MixesRows, LayersMix)):
                return self._from_experiment(experiment, users_cut, may_join=False)
        experiment = Experiment(self._forwards, rows, reading, (2, 3) if len(among) % 2 else (3, 2), among, more)
        # A layer may take 2 or 3 rows for the channels of a single image.
        if experiment.failed_in_unit and not experiment.together.error:
            retry = Experiment(self._forwards, rows, reading, (1, 4), among)
            if not retry.error:
                experiment = retry
        try:
            decision = self._from_experiment(experiment, users_cut, may_join=True)
        except LayersMix:
            if not experiment.error or users_cut or reading.guessed:
                raise
            # The model may take its rows in pairs or groups, which microbatches must then keep whole.
            groups = [size for size in range(2, min(rows.count // 2, _LARGEST_GROUP) + 1) if rows.count % size == 0]
            for group in groups:
                grouped = Experiment(self._forwards, rows, reading, (group, group), range(2 * group))
                if not grouped.error:
                    return dataclasses.replace(self._from_experiment(grouped, users_cut, may_join=True), group=group)
            raise
        if min(sizes) == 1 and not isinstance(decision.method, Join):  # single rows have failed above
            return dataclasses.replace(decision, least_rows=2)
        return decision

    def _from_experiment(self, experiment: Experiment, users_cut: bool, may_join: bool) -> Decision:
        """Return the decision, or raise `LayersMix`. Unless `may_join`, raise `MixesRows` if sums do not serve."""
        reading = experiment.reading
        if reading.guessed and not reading.doubt and not experiment.error and experiment.repeats_work():
            raise LayersMix("the cut would repeat a part of the model's work")
        experiment.note_written_parameters()
        unsteady = experiment.together.seeds_python_rng
        decision = Decision(reading, state=experiment.state(), users_cut=users_cut, unsteady=unsteady)
        if decision.uncut_because(self._options):
            return decision
        try:
            return self._without_join(experiment, decision)
        except MixesRows as fault:
            if not may_join:
                raise
            return self._with_join(experiment, decision, str(fault))

    def _without_join(self, experiment: Experiment, decision: Decision) -> Decision:
        """Try `_with_sums` strictly, and then, if that is justified, trusting the units."""
        try:
            return self._with_sums(experiment, decision, trusts_units=False)
        except (MixesRows, LayersMix):
            if experiment.error or not self._trusts_units(experiment, decision.users_cut):
                raise
        trusting = self._with_sums(experiment, decision, trusts_units=True)
        if decision.users_cut and not decision.state:
            return dataclasses.replace(trusting, state=experiment.culprit())
        return trusting

    def _with_sums(self, experiment: Experiment, decision: Decision, trusts_units: bool) -> Decision:
        """Complete the decision if the call needs no more than sums. Otherwise raise `MixesRows` or `LayersMix`."""
        if self._purpose == "loss" and not self._options.loss_weight:
            if experiment.error:
                raise MixesRows(experiment.error)
            if experiment.together.has_loss:
                return dataclasses.replace(decision, method=self._find_sums(experiment, trusts_units))
        if not trusts_units:
            self._check_apart(experiment)
        if self._purpose == "loss":  # either the user has said how the loss adds up, or the batch has none
            return dataclasses.replace(decision, lasting=self._options.loss_weight is not None)
        outputs = experiment.layouts([forward.trace.outputs for forward in experiment.forwards], by_shape=False)
        decision = dataclasses.replace(decision, outputs=outputs or ())
        if self._purpose == "pause" and experiment.together.trace.losses and not self._options.loss_weight:
            return dataclasses.replace(decision, method=self._find_sums(experiment, trusts_units))
        return decision

    def _check_apart(self, experiment: Experiment) -> None:
        """Raise `LayersMix` unless the layers keep the rows apart, and so does the output if the call returns it."""
        trace = experiment.together.trace
        if experiment.error and (experiment.failed_in_unit or self._purpose != "loss" or not trace.units):
            raise LayersMix(experiment.error)
        experiment.check_apart()
        if self._purpose != "loss" and any(map(experiment.is_mixed, trace.outputs)):
            raise LayersMix(_OUTPUT_MIXES)

    def _find_sums(self, experiment: Experiment, trusts_units: bool) -> Sums:
        """Return the loss as a function of sums over rows, or raise `MixesRows`."""
        if self._only_join:
            raise MixesRows(_OTHER_PATHS)
        into_units = Analysis(experiment.comparison, trusts_units).needs_units()
        if into_units:
            experiment.retrace(into_units)
        if not experiment.error and (counts := Analysis(experiment.comparison, trusts_units).counts_read()):
            experiment.retrace(into_units, counts)
        if experiment.error:
            raise MixesRows(experiment.error)
        analysis = Analysis(experiment.comparison, trusts_units)
        sums = analysis.recipe(experiment.batches)

        def run_with(answers: Mapping[Site, Any]) -> Forward:
            return self._forwards.run(experiment.batches[0], into_units, {**counts, **answers})

        if sums.linear:  # otherwise a step gives the code the whole batch's values
            reads.check_losses(experiment.forwards[0].trace, analysis.losses_read(), run_with)
        if sums.lines.keys() == {LOSS_FN} and not self._forwards.loss_alone:
            self._check_loss_on_all_rows(experiment)
        # A real step checks which lines run, and the code may branch on a dtype, so record the lines under autocast.
        if self._options.precision and not self._forwards.autocast and not counts:
            self._forwards.autocast = True
            calls = self._forwards.run(experiment.batches[0], into_units).trace.calls
            self._forwards.autocast = False
            sums = dataclasses.replace(sums, lines=lines_in(sums.lines, calls))
        return sums

    def _check_loss_on_all_rows(self, experiment: Experiment) -> None:
        """If the model was too large to run on all rows, try `loss_fn` alone on that many repeats of the output."""
        output, probed = experiment.together.trace.output, experiment.batches[2].rows
        count = min(experiment.rows.count, MOST_ROWS)
        tensors = tensors_in(output)
        if count <= probed or not tensors or not all(tensor.shape[:1] == (probed,) for tensor in tensors):
            return
        repeated = map_tensors(lambda tensor: tensor.detach()[[row % probed for row in range(count)]], output)
        method = self._for_loss_alone(repeated, experiment.rows.take(range(count)))
        if isinstance(method, Join):
            raise MixesRows(method.why)

    def _with_join(self, experiment: Experiment, decision: Decision, why: str) -> Decision:
        """Complete the decision for a loss that needs the whole batch because of `why`, or raise `LayersMix`."""
        if self._purpose == "pause":
            raise LayersMix(f"a term of sw.add_loss needs the whole batch, since {why}")
        # An asynchronous schedule never has a whole batch at once, and an example may have no loss.
        if self._options.asynchronous or not (experiment.together.has_loss or self._forwards.with_loss):
            self._check_apart(experiment)
            return dataclasses.replace(decision, lasting=self._forwards.with_loss)
        if experiment.error and not experiment.failed_in_unit:
            why = "it takes only some numbers of rows, as a loss over pairs does"
        by_shape = not experiment.error and self._trusts_units(experiment, decision.users_cut)
        return dataclasses.replace(decision, method=join_for(self._forwards, experiment, why, by_shape))

    def _trusts_units(self, experiment: Experiment, users_cut: bool) -> bool:
        """Return whether the units' results may differ apart and together without that being a fault."""
        if users_cut or (self._options.state_by_microbatch and experiment.mixes_by_state()):
            return True
        return experiment.together.seeds_python_rng and experiment.ignores_other_rows()

    def _for_fixed_size(self, microbatch: Batch, reading: Reading) -> Decision:
        """Decide from a single forward, for a model that runs only on rows like those of its user's microbatches."""
        self._forwards.autocast = True
        forward = self._forwards.run(microbatch, into_units=True)
        if forward.error:  # the real step will report the error
            logger.info("The probe learns nothing, because %s.", forward.error)
            return Decision(reading, lasting=False, failure=forward.error)
        decision = Decision(reading, state="the model takes only microbatches", users_cut=True)
        if self._purpose == "output" or self._options.loss_weight or not forward.trace.losses:
            return dataclasses.replace(decision, lasting=self._purpose != "loss" or self._forwards.with_loss)
        why = _OTHER_PATHS
        try:
            sums = Analysis(Assumption(forward.trace, tolerance_of(self._forwards, forward))).recipe([microbatch])
        except MixesRows as fault:
            sums, why = None, str(fault)
        in_loss_fn = [place for place, _ in forward.trace.losses] == [LOSS_FN]
        in_loss_fn &= sums is None or sums.lines.keys() == {LOSS_FN}
        if in_loss_fn and (method := self._for_loss_alone(forward.trace.output, microbatch)):
            return dataclasses.replace(decision, method=method)
        # A sum that is divided by a plain number may be a mean over just these rows.
        if sums and not self._only_join and (sums.needed() or all(site.line.function != "sum" for site in sums.sums)):
            return dataclasses.replace(decision, method=sums)
        reason = f": {why}" if sums is None or self._only_join else ""
        raise ConfigError(
            "The model runs only on microbatches like the given ones, so Stagewise cannot find out how its loss adds "
            f"up over them{reason}. If the loss is a mean, say what it is a mean over with loss_weight=."
        )

    def _for_loss_alone(self, output: object, microbatch: Batch) -> Sums | Join | None:
        """Probe `loss_fn` without the model, on the rows of the model's output. Return None if that shows nothing."""
        count = next((len(tensor) for tensor in tensors_in(output) if tensor.ndim), 0)

        def as_argument(tensor: Tensor) -> Tensor | Whole:
            return tensor.detach() if tensor.ndim and len(tensor) == count else Whole(tensor.detach())

        batch = Batch((map_tensors(as_argument, output),), {}, map_tensors(as_argument, microbatch.target))
        forwards = Forwards(self._forwards.rank, self._forwards.borrow, self._forwards.goal, True, loss_alone=True)
        probe = Probe(forwards, "loss", self._only_join)
        with MayFail("loss_fn cannot be probed without the model", (LayersMix, ConfigError)):
            reading = unchecked(batch, None)
            return probe._for_reading(reading, Rows(batch, reading, None), None, users_cut=True).method
        return None

    def _microbatches(self, rows: Rows) -> list[Batch]:
        """Return the microbatches that a real step would cut these rows into, those of all replicas in order."""
        replicas = 1 if self._options.batch_per_replica else self._options.replicas
        count = self._forwards.rank.microbatches
        return [microbatch for dp_rank in range(replicas) for microbatch in rows.cut_for(dp_rank, replicas, count)]
