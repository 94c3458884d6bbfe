"""Sum one pass's gradients over the replicas and over the holders of tied weights.

Every worker gives every trained parameter to its collective, with zeros if it has no gradient for it. So a replica may
have no rows, take another branch, or have failed. Afterwards the workers agree, once and on the host, on which
gradients exist at all. The others are dropped, since an optimizer must leave their weights alone.

A gradient travels in its parameter's dtype. So a 16-bit parameter's float32 sum is rounded for the collective, and the
result is widened again before anything is added to it.
"""

import functools
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from stagewise import private
from stagewise.model.state.gradients import dtype_of, pop_all
from stagewise.parallel import buckets, replicas
from stagewise.parallel.buckets import Named, Pending
from stagewise.parallel.context import ParallelContext
from stagewise.parallel.placement import ParameterPlacement
from stagewise.plan.plan import Plan
from stagewise.plan.programs.collectives import Stages


class Presence(NamedTuple):
    """The gradients that some workers lack or have left over. In an ordinary step there are none of either."""

    missing: dict[int, frozenset[str]] = {}  # noqa: RUF012
    """By pipeline rank, the names that none of its workers has had a gradient for. A rank that is left out has all."""
    unreduced: frozenset[str] = frozenset()
    """The gradients that no collective has taken: sparse ones, and those that the plan did not foresee."""

    def merged(self, other: "Presence", of_one_rank: bool) -> "Presence":
        """Return what holds for both sets of workers, which are of the same pipeline rank or of different ones."""
        missing = self.missing | other.missing
        if of_one_rank:
            missing = {rank: names & other.missing.get(rank, frozenset()) for rank, names in self.missing.items()}
        return Presence(missing, self.unreduced | other.unreduced)


class GradientReducer:
    """Takes the gradients off the parameters as they are reduced. All workers must agree on the `trained` names.

    `allocate` provides the buckets of an all-reduce.
    """

    def __init__(
        self,
        placement: ParameterPlacement,
        context: ParallelContext,
        plan: Plan,
        trained: Collection[str],
        allocate: buckets.Allocate,
    ) -> None:
        self._placement, self._context, self._plan, self._trained = placement, context, plan, trained
        self._allocate = allocate
        self._buckets: dict[Stages, buckets.GradientBuckets] = {}
        self._pending: list[Pending] = []
        self._sums: Named = {}
        self._seen: set[str] = set()
        """The parameters for which this worker has given a real gradient."""

    def memory_for(self, weight: Tensor) -> Tensor | None:
        """Return the part of an all-reduce's bucket in which to compute a weight's first gradient, if it has one."""
        name = self._all_reduced.pop(id(weight), None)
        if name is None or not weight.is_contiguous() or dtype_of(weight) != weight.dtype:
            return None
        return self._buckets_of(self._plan.users[name]).memory(name)

    def reduce(self, stages: Stages) -> None:
        """Carry out a `Reduce` instruction."""
        if self._plan.reshards:  # so that at most two groups' whole gradients exist at once
            self.wait()
        with private.plain_tensors():
            names = self._dense(self._groups.get(stages, ()))
            if not self._placement.shard:
                self._pending.append(self._buckets_of(stages).all_reduce(self._take))
                del self._buckets[stages]
                for name in names:
                    self._all_reduced.pop(id(self._placement.parameters[name]), None)
                names = self._placement.by_replicas(names).get(self._context.expert_dp_group, [])
            self._pending.append(replicas.reduce(self._placement, self._context, names, self._take))

    def reduce_tied(self, holders: tuple[int, ...]) -> None:
        """Carry out a `ReduceTied` instruction. The caller's own parameters get the sum on every holder."""
        placement, context = self._placement, self._context
        names = [name for name in self._dense(placement.ties.get(holders, ())) if placement.is_kept(name)]
        if not names:
            return
        take = self._take
        if placement.shard:
            self.wait()
            take = self._take_sum
        root = None if placement.in_place else 0
        with private.plain_tensors():
            specs = buckets.specs_of({name: placement.local[name] for name in names})
            sums = buckets.reduce(context.tie_collectives[holders], specs, context.device, take, root)()
            if context.dp_size > 1 and not placement.shard:  # this comes last, so that all replicas get the same bits
                self._pending.append(replicas.reduce(placement, context, list(sums), sums.pop))
            else:
                self._add(sums)

    def wait(self) -> None:
        """Wait for the collectives that are under way."""
        while self._pending:
            self._add(self._pending.pop(0)())

    def presence(self) -> Presence:
        """Return this worker's part of what `finish` needs."""
        shared = self._shared()
        missing = frozenset(self._dense(shared)) - self._seen
        with private.plain_tensors():
            unreduced = frozenset(name for name in shared if self._placement.parameters[name].grad is not None)
        return Presence({self._context.pp_rank: missing} if missing else {}, unreduced)

    def finish(self, presence: Presence) -> Named:
        """Return this worker's part of each gradient that exists, given all workers' `presence`."""
        placement = self._placement
        gradients, self._sums = self._sums, {}
        for name in presence.missing.get(self._context.pp_rank, ()):
            if all(name in presence.missing.get(holder, ()) for holder in placement.holders[name]):
                gradients.pop(name, None)
        rest = pop_all(placement.parameters)
        if presence.unreduced:
            rest = self._summed_as_objects(rest, presence.unreduced)
        return _added(gradients, rest)

    def _add(self, reduced: Named) -> None:
        """Move a collective's results to the sums, one at a time, so that a 16-bit bucket is freed once it is read."""
        for name in list(reduced):
            if name in self._sums:
                self._sums[name].add_(reduced.pop(name))
            else:
                self._sums[name] = reduced.pop(name).to(dtype_of(self._placement.parameters[name]))

    def _summed_as_objects(self, gradients: Named, unreduced: frozenset[str]) -> Named:
        """Sum the gradients that no bucket has taken with any other workers', and return this worker's part of each."""
        placement, context = self._placement, self._context
        sums: Named = {}
        for group, names in placement.by_replicas(placement.parameters).items():
            existing = {name: gradients[name] for name in names if name in gradients}
            sums |= group.all_reduce_object("summing gradients", existing, _added, bulk=True)
        for holders, names in placement.ties.items():
            if unreduced.isdisjoint(names):
                continue
            tied = {name: sums.pop(name) for name in names if name in sums}
            tied = context.pp_group.subgroup(holders).all_reduce_object("summing gradients", tied, _added, bulk=True)
            if placement.in_place or holders[0] == context.pp_rank:
                sums |= tied
        return {name: placement.cut(name, gradient) for name, gradient in sums.items() if placement.is_kept(name)}

    @functools.cached_property
    def _groups(self) -> dict[Stages, list[str]]:
        groups: dict[Stages, list[str]] = {}
        for name in self._placement.parameters:
            groups.setdefault(self._plan.users.get(name, ()), []).append(name)
        return groups

    @functools.cached_property
    def _all_reduced(self) -> dict[int, str]:
        """By id, the names of the parameters that a `Reduce` will all-reduce, and that have no memory in it yet."""
        placement = self._placement
        if self._context.dp_size == 1 or placement.shard:
            return {}
        untied = (name for name in placement.parameters if len(self._plan.holders.get(name, ())) == 1)
        return {id(placement.parameters[name]): name for name in self._replicated(untied)}

    def _buckets_of(self, stages: Stages) -> buckets.GradientBuckets:
        if stages not in self._buckets:
            names = self._replicated(self._groups.get(stages, ()))
            parameters = {name: self._placement.parameters[name] for name in names}
            group, specs = self._context.dp_collectives, buckets.specs_of(parameters)
            self._buckets[stages] = buckets.GradientBuckets(group, specs, self._context.device, self._allocate)
        return self._buckets[stages]

    def _shared(self) -> list[str]:
        """Return the names of this rank's parameters that other workers have gradients for too."""
        if self._context.dp_size > 1:
            return list(self._placement.parameters)
        return [name for names in self._placement.ties.values() for name in names]

    def _dense(self, names: Iterable[str]) -> list[str]:
        """Return those of the names whose gradients go into buckets."""
        return [name for name in names if name in self._trained and name not in self._placement.sparse]

    def _replicated(self, names: Iterable[str]) -> list[str]:
        """Return those of the names whose gradients go into buckets that all replicas share."""
        return self._placement.by_replicas(self._dense(names)).get(self._context.dp_group, [])

    def _take(self, name: str) -> Tensor:
        """Take a dense gradient off its parameter for a collective, or return zeros if it has none."""
        parameter = self._placement.parameters[name]
        gradient = parameter.grad
        if gradient is None or gradient.is_sparse:
            return torch.zeros(parameter.shape, dtype=parameter.dtype, device=self._context.device)
        self._seen.add(name)
        parameter.grad = None
        return gradient.detach().to(parameter.dtype).resolve_conj()

    def _take_sum(self, name: str) -> Tensor:
        """Hand over this replica's part of a sum, or zeros if the rank has run no microbatch of a spread stage."""
        part = self._placement.local[name]
        return self._sums.pop(name).to(part.dtype) if name in self._sums else torch.zeros_like(part)


def _added(first: Named, second: Named) -> Named:
    """Add gradients by name. Torch adds a sparse tensor to a dense one only in that order."""
    sums = first | second
    for name in first.keys() & second.keys():
        a, b = first[name], second[name]
        sums[name] = b + a if a.is_sparse and not b.is_sparse else a + b
    return sums
