"""Compute a loss that is a function of sums over rows, one microbatch at a time.

The loss's own code runs for each microbatch, but each sum over the rows is replaced as soon as it is computed:

    a count, such as mask.sum() or len(x)      becomes the whole batch's
    a sum in which the loss is linear          is divided by the microbatch's weight
    any other sum                              becomes the whole batch's, with the gradient of the microbatch's part

The weighted mean of the microbatches' losses is then the batch's loss, and so is its gradient. The totals must be
known beforehand, from the batch or from an earlier forward. Every pass also reports the sums that it really found,
and is run again if they differ from the ones that it assumed.
"""

import collections
import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.batch.arguments import copy_to_device
from stagewise.errors import PipelineError
from stagewise.model.scope import LOSS_FN, Call, Observer, Scope
from stagewise.runtime.losses import lookalikes
from stagewise.runtime.losses.counts import Formula, Size, Step
from stagewise.runtime.losses.objective import NEGLIGIBLE, Objective, shares
from stagewise.runtime.tracing import means
from stagewise.runtime.tracing.watching import Line, Site, Watcher
from stagewise.values.nested import leaves, map_leaves, tensors_in

Key = tuple[Site, str | int]
"""Identifies an amount: a site, with "sum", "count", or the position of a Python number among its arguments."""
Amounts = dict[Key, Any]
"""One microbatch's sums and counts, as numbers or tensors."""


class Sum(NamedTuple):
    """An operation that sums over the rows."""

    mean: bool
    """Whether the operation is one of torch's built-in means, which also divides by a count."""
    derived: bool
    """Whether the sum depends on the weights, rather than on the batch alone."""
    divisor: bool = False
    """Whether the loss uses the sum only as a divisor."""
    nested: bool = False
    """Whether the summed values may depend on another total, so that a pass finds the sum only once it knows that."""


@dataclass(frozen=True)
class Sums:
    """The probe's recipe for a loss that is a function of sums over rows."""

    sums: dict[Site, Sum]
    numbers: dict[Site, dict[int, int]]
    """The Python numbers that change with the rows, by position among the arguments: 1 for a count, -1 for 1/count."""
    linear: bool
    """Whether the loss is linear in the sums that depend on the weights."""
    terms: int
    """The number of terms that a forward adds to the loss."""
    lines: dict[str, frozenset[Line]]
    """The lines that run in each watched place. A forward that runs any other line there has taken another path."""
    repeats: dict[Line, int]
    """How often each line with a sum or a number runs. In a loop over classes, it runs more than once."""
    units: frozenset[str]
    """The watched places that are units."""
    branches: dict[Site, bool]
    """The answer wherever the loss asks a tensor whether it is true. Any other answer means another path."""
    formulas: dict[Key, Formula] = field(default_factory=dict, compare=False)
    """The formulas for those `needed` amounts that can be computed from the batch alone."""

    def needed(self) -> list[Key]:
        """Return the amounts whose totals must be known before a microbatch's loss can be computed."""
        keys: list[Key] = []
        for site, kind in self.sums.items():
            if kind.mean:
                keys.append((site, "count"))
            if not (self.linear and kind.derived):
                keys.append((site, "sum"))
        return keys + [(site, position) for site, positions in self.numbers.items() for position in positions]

    def is_predictable(self) -> bool:
        """Return whether the batch alone gives all needed totals, so that no extra forward must find them."""
        return all(key in self.formulas for key in self.needed())

    def __str__(self) -> str:
        if not self.linear:
            return "The loss is not linear in its sums over rows, so an extra forward finds their totals."
        if not self.is_predictable():
            return "The loss has a count that the batch alone does not tell, so an extra forward finds it."
        return ""


class UnprobedPath(PipelineError):
    """A microbatch has taken a path through the loss that the probe did not see. The argument is its index."""


class Miscounted(PipelineError):
    """The pass assumed other totals than it found. The argument has each microbatch's real amounts."""


class _Record(NamedTuple):
    """What one stage observed in the forward of one microbatch."""

    amounts: Amounts
    lines: dict[Line, int]
    """How often each line has run."""
    terms: int


class SumsObjective(Objective):
    """Puts the whole batch's totals into each microbatch's loss, and checks them after the pass.

    `rows` and `assumed` have an entry for every microbatch of every replica. If `assumed` is None, the pass replaces
    nothing and only finds the amounts, which `check` reports by raising `Miscounted`.
    """

    def __init__(self, recipe: Sums, rows: list[int], assumed: list[Amounts] | None) -> None:
        self.recipe, self.rows, self.assumed = recipe, rows, assumed
        self.checked = True
        """Whether a pass is abandoned if it takes another path or finds other totals than it assumed."""
        self.watches_units = bool(recipe.units)
        self.weights = shares(rows)
        self.size = float(sum(rows))
        self.shares: dict[Site, list[float]] = {}
        """For each mean, each microbatch's share of its count."""
        self.totals: Amounts = {}
        self._is_loss_fn_alone = recipe.terms == 1 and recipe.lines.keys() == {LOSS_FN}
        self.skippable: set[int] = set()
        """The microbatches that need no watching once one with the same signature has been watched."""
        self.watched_signatures: set[Hashable] = set()
        """The `lookalikes.signature_of` each such microbatch that has been watched."""
        if assumed is None:
            return
        self.totals = {key: sum(amounts[key] for amounts in assumed) for key in recipe.needed()}
        for site, kind in recipe.sums.items():
            if kind.mean:
                self.shares[site] = shares([float(amounts[site, "count"]) for amounts in assumed])
        self._weigh_by_count(assumed)

    def observer(self, scope: Scope, last_stage: bool, microbatch: int) -> Observer | None:
        return _TotalSubstituter(scope, self, microbatch) if self._watches(last_stage) else None

    def record(self, scope: Scope) -> _Record | int | None:
        """Return what the forward was seen to do, or only the number of its loss terms if it was not watched.

        Return None if `loss_fn` gives the only term and that number is as expected, so that nothing needs to be sent.
        """
        observer = scope.observer
        if isinstance(observer, _TotalSubstituter) and not observer.skipped:
            return _Record(observer.amounts, observer.lines, len(scope.losses))
        if self._is_loss_fn_alone and len(scope.losses) == (0 if observer is None else 1):
            return None
        return len(scope.losses)

    def check(self, records: dict[tuple[int, int], _Record | int], stages: int) -> None:
        """Raise `UnprobedPath` if a microbatch left the probed path, or `Miscounted` if a total was not as assumed."""
        if not self.checked:
            return
        actual = []
        watching = sum(self._watches(stage == stages - 1) for stage in range(stages))
        terms: dict[int, list[int]] = collections.defaultdict(list)
        seen: dict[int, list[_Record]] = collections.defaultdict(list)
        for (_, microbatch), record in records.items():
            if self.is_final() and self._is_loss_fn_alone and (isinstance(record, int) or record.terms != 1):
                raise UnprobedPath(microbatch)
            if isinstance(record, _Record):
                seen[microbatch].append(record)
            terms[microbatch].append(record if isinstance(record, int) else record.terms)
        for microbatch in range(len(self.weights)):
            if self.is_final() and len(terms[microbatch]) == stages and sum(terms[microbatch]) != self.recipe.terms:
                raise UnprobedPath(microbatch)
            if self.assumed is not None and len(seen[microbatch]) < watching:
                actual.append(self.assumed[microbatch])
                continue
            actual.append({key: value for record in seen[microbatch] for key, value in record.amounts.items()})
            if self.is_final() and not self._took_known_path(seen[microbatch], actual[-1]):
                raise UnprobedPath(microbatch)
        if self.assumed is None or not self._matches_assumed(actual):
            raise Miscounted([dict.fromkeys(self.recipe.needed(), 0.0) | amounts for amounts in actual])

    def spare_lookalikes(self) -> None:
        """Watch only one microbatch of each shape, if `loss_fn` is simple enough (see `lookalikes`)."""
        if self.recipe.lines.keys() == {LOSS_FN}:
            self.skippable = self._unchanged

    def leave_units_unwatched(self) -> None:
        """Stop watching the units, so that they can be compiled, if nothing in them needs to be replaced.

        That holds if their only sums are means whose counts follow from shapes, in proportion to the microbatches'
        weights.
        """
        recipe = self.recipe
        if any(site.line.place in recipe.units for site in recipe.branches):
            return
        inside = [site for site in (*recipe.sums, *recipe.numbers) if site.line.place in recipe.units]
        for site in inside:
            by_shape = isinstance(recipe.formulas.get((site, "count")), Size) and (site, "sum") not in self.totals
            if not (by_shape and all(map(math.isclose, self.shares[site], self.weights))):
                return
        self.watches_units = False
        self.recipe = dataclasses.replace(
            recipe,
            sums={site: kind for site, kind in recipe.sums.items() if site not in inside},
            lines={place: lines for place, lines in recipe.lines.items() if place not in recipe.units},
            repeats={line: count for line, count in recipe.repeats.items() if line.place not in recipe.units},
        )

    def is_final(self) -> bool:
        """Return whether the code must take the probed path.

        While the totals are unknown, it may branch differently, since it sees the microbatch's own sums.
        """
        return self.checked and self.assumed is not None

    def is_sum(self) -> bool:
        return bool(self.recipe.sums) and not self.recipe.needed()

    def can_replay(self, last_stage: bool, microbatch: int) -> bool:
        return not self._watches(last_stage) or microbatch in self._unchanged

    def for_capture(self) -> Objective:
        watching_all = copy.copy(self)
        watching_all.skippable = set()
        return watching_all

    def records_like(self, other: Objective) -> bool:
        return isinstance(other, SumsObjective) and (other.recipe is self.recipe or other.recipe == self.recipe)

    @functools.cached_property
    def _unchanged(self) -> set[int]:
        """The microbatches in whose loss nothing needs to be replaced."""
        recipe = self.recipe
        if recipe.numbers or not (recipe.linear and all(kind.mean and kind.derived for kind in recipe.sums.values())):
            return set()
        unchanged = set(range(len(self.weights)))
        for mean_shares in self.shares.values():
            unchanged = {microbatch for microbatch in unchanged if mean_shares[microbatch] == self.weights[microbatch]}
        return unchanged

    def _watches(self, last_stage: bool) -> bool:
        """Return whether a stage has any code to watch. Only the last stage runs `loss_fn`."""
        return last_stage or self.recipe.lines.keys() != {LOSS_FN}

    def _weigh_by_count(self, assumed: list[Amounts]) -> None:
        """Weigh the microbatches by the loss's first count, so that a plain mean needs no change."""
        keys = [key for key in self.recipe.needed() if isinstance(key[1], str)]
        if not (self.recipe.linear and keys) or any(getattr(amounts[keys[0]], "ndim", 0) for amounts in assumed):
            return
        counts = [float(amounts[keys[0]]) for amounts in assumed]
        if not all(0 <= count < math.inf for count in counts):
            return
        formula = self.recipe.formulas.get(keys[0])
        if isinstance(assumed[0][keys[0]], Tensor) or isinstance(formula, Step):  # it counts labels, not a shape
            self.size = sum(counts)
        one_term = sum(kind.derived for kind in self.recipe.sums.values()) == 1
        if all(counts) or (one_term and any(counts)):
            self.weights = [share or NEGLIGIBLE for share in shares(counts)]

    def _took_known_path(self, records: list[_Record], amounts: Amounts) -> bool:
        ran = {line: count for record in records for line, count in record.lines.items()}
        return (
            all(key in amounts for key in self.recipe.needed())
            and all(ran.get(line) == count for line, count in self.recipe.repeats.items())
            and all(lines <= ran.keys() for place, lines in self.recipe.lines.items() if place not in self.recipe.units)
        )

    def _matches_assumed(self, actual: list[Amounts]) -> bool:
        for key in self.recipe.needed():
            site, what = key
            if what == "count" and (site, "sum") not in self.totals:  # the pass has used only the count's shares
                actual_shares = shares([float(amounts[key]) for amounts in actual])
                if not all(map(math.isclose, actual_shares, self.shares[site])):
                    return False
            elif not _close([amounts[key] for amounts in actual], self.totals[key], self._slack(key)):
                return False
        return True

    def _slack(self, key: Key) -> float:
        """Return the relative error that is allowed in a total.

        A sum that depends on the weights gets more, since a second forward may round differently from the first, and in
        16 bits a router may then choose differently. A nested sum does not, since its error may be a real one.
        """
        site, what = key
        may_round = what == "sum" and self.recipe.sums[site].derived and not self.recipe.sums[site].nested
        return 1e-2 if may_round else 1e-6


class _TotalSubstituter(Watcher):
    """Watches one forward of one microbatch, records its sums and counts, and replaces them by the totals."""

    def __init__(self, scope: Scope, objective: SumsObjective, microbatch: int) -> None:
        super().__init__(scope)
        self._objective, self._recipe, self._microbatch = objective, objective.recipe, microbatch
        self.amounts: Amounts = {}
        self.lines: dict[Line, int] = {}
        self.skipped = False
        """Whether `loss_fn` ran unwatched, because a microbatch with the same signature had been watched."""
        self._is_skippable = microbatch in objective.skippable
        self.sees_units = bool(objective.recipe.units)

    def run_unit(self, name: str, layer: Any, call: Call, run: Callable[[], Any]) -> Any:
        if not self._is_skippable:
            return super().run_unit(name, layer, call, run)
        signature = lookalikes.signature_of(call.args)
        if signature in self._objective.watched_signatures:
            self.skipped = True
            return run()
        result = super().run_unit(name, layer, call, run)
        if signature is not None and self._is_skippable:
            self._objective.watched_signatures.add(signature)
        return result

    def watches(self, place: str) -> bool:
        return place in self._recipe.lines

    def apply(self, site: Site, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        line = site.line
        if not self.scope.muted:
            self.lines[line] = site.repeat + 1
        if line.source and line not in self._recipe.lines[line.place] and self._objective.is_final():
            raise UnprobedPath(self._microbatch)
        if site in self._recipe.numbers:
            args, kwargs = self._with_whole_numbers(site, (args, kwargs))
        if site not in self._recipe.sums:
            self._is_skippable = self._is_skippable and lookalikes.has_fixed_shape(line.function, args)
            result = function(*args, **kwargs)
            if site in self._recipe.branches and result != self._recipe.branches[site] and self._objective.is_final():
                raise UnprobedPath(self._microbatch)
            return result
        kind = self._recipe.sums[site]
        count = means.count_of(function, args, kwargs) if kind.mean else 1
        result = function(*args, **kwargs)
        if kind.mean:
            self.amounts[site, "count"] = count
        if not (self._recipe.linear and kind.derived):
            value = _widened(result.detach())
            self.amounts[site, "sum"] = torch.where(_as_tensor(count) > 0, value * count, 0) if kind.mean else value
        if self._objective.assumed is None:
            return result
        replaced = self._replaced(site, kind, result)
        if replaced is not result and any(result is tensor for tensor in tensors_in((args, kwargs))):
            return result.copy_(replaced)  # the operation works in place, as `scatter_add_` does
        return replaced

    def _replaced(self, site: Site, kind: Sum, result: Tensor) -> Tensor:
        """Return what the loss gets in place of one microbatch's sum, as the table at the top of this file says."""
        objective = self._objective
        weight = objective.weights[self._microbatch]
        share = objective.shares[site][self._microbatch] if kind.mean else 1.0
        part = result if share else result.nan_to_num()  # the mean of nothing is NaN, though its gradient is zero
        if share != weight:
            if weight == NEGLIGIBLE and part.itemsize < 4:  # float16 can hold neither this weight nor its reciprocal
                part = part.float()
            part = part * (share / weight)
        if self._recipe.linear and kind.derived:
            return part
        total = _as_tensor(objective.totals[site, "sum"])
        if kind.mean:
            total = total / (float(objective.totals[site, "count"]) or 1.0)
        if kind.divisor:  # if nothing was selected in the whole batch, divide by 1, so that the loss is 0 and not NaN
            total = total + (total == 0)
        total = copy_to_device(total.to(result.dtype), result.device).expand_as(result).clone()
        return total + (part - part.detach()) if result.requires_grad else total

    def _with_whole_numbers(self, site: Site, arguments: Any) -> Any:
        """Record the Python numbers among the arguments that count rows, and replace them by the whole batch's."""
        powers = self._recipe.numbers[site]
        if len(list(leaves(arguments))) <= max(powers):
            raise UnprobedPath(self._microbatch)
        positions = itertools.count()

        def replace(leaf: Any) -> Any:
            position = next(positions)
            if position not in powers:
                return leaf
            self.amounts[site, position] = leaf if powers[position] == 1 else 1 / leaf
            if self._objective.assumed is None:
                return leaf
            total = self._objective.totals[site, position]
            if powers[position] == -1:
                return 1 / total
            return round(total) if isinstance(leaf, int) else total

        return map_leaves(replace, arguments)


def _as_tensor(amount: Any) -> Tensor:
    return amount if isinstance(amount, Tensor) else torch.tensor(amount, dtype=torch.float64, device="cpu")


def _widened(value: Tensor) -> Tensor:
    return value.to(torch.promote_types(value.dtype, torch.float64), copy=True)


def _close(parts: list[Any], total: Any, slack: float) -> bool:
    """Return whether the parts add up to the total, within `slack` times the size of the largest part."""
    tensors = [_as_tensor(part) for part in parts]
    total = _as_tensor(total)
    if total.ndim and any(tensor.shape != total.shape for tensor in tensors):
        return False
    size = max(float(_widened(tensor).abs().nan_to_num().sum()) for tensor in tensors)
    return torch.allclose(_widened(sum(tensors)), _widened(total), 0, slack * size, equal_nan=True)  # type: ignore[arg-type]
