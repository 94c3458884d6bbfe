"""Pass each forward of a generation from rank to rank.

Every rank makes every forward. One rank at a time, the *leader*, computes its units, and sends its journal to all
others, which replay it. So each rank's KV cache has real tensors for its own layers, and stand-ins of the right length
for the rest. All ranks end with the same logits, from which they choose the same tokens.

The ranks go in *rounds*. Each runs every task that can go on, and then one all-gather exchanges all handovers. At most
one forward begins in a round, which staggers the groups. For two groups A and B, with their prompts in two parts each:

    round     1          2          3          4          5          6          7
    rank 0    A part 1   B part 1   A part 2   B part 2   A token    B token    A token
    rank 1               A part 1   B part 1   A part 2   B part 2   A token    B token
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from torch import nn

from stagewise.errors import ConfigError, PipelineError
from stagewise.model.module.front import ModuleFrontEnd
from stagewise.model.module.replay import Handover
from stagewise.model.module.run import JournalledForward
from stagewise.model.module.watching import lasting
from stagewise.model.randomness import RngKey
from stagewise.model.scope import Call, Scope
from stagewise.runtime.generation.sizes import rounds_in_lap
from stagewise.runtime.generation.tasks import Tasks
from stagewise.runtime.rank import RankState
from stagewise.runtime.weights.from_host import FetchingScope

TOPIC = "generate"
DIVERGED = "The ranks chose different tokens. To sample, give all ranks the same kind of device."

ForwardId = tuple[int, int, int]
"""The number of a forward within its group, its part of the group's rows, and the group. The lowest begins first."""


class SharedFailure(BaseException):
    """Carries an error that all ranks already know of out through the model's code, which must not catch it.

    The argument is a list with the error. The handler pops it, so that no reference cycle keeps the frames alive.
    """


class Relay:
    """Runs the forwards of one call of `generate` on this rank, together with the other ranks of its replica.

    Enter `tasks` around all of them. `is_alone` says that there is only one group.
    """

    def __init__(self, rank: RankState, front: ModuleFrontEnd, is_alone: bool) -> None:
        self._rank, self._context, self._front, self._is_alone = rank, rank.context, front, is_alone
        self.tasks = Tasks(front.root.modules(), rank.context.device, self._require_round)
        self.scope: Scope | None = None
        """The scope of the forward that has run last, which tells where an error has come from."""
        self._outbox: list[tuple[ForwardId, int, Handover]] = []
        self._inbox: defaultdict[ForwardId, deque[tuple[int, Handover]]] = defaultdict(deque)
        """The handovers that have yet to be replayed, each with the rank that leads after it."""
        self._leaders: dict[ForwardId, int] = {}
        """The pipeline rank that is computing each forward that is under way."""
        self._lap = rounds_in_lap(rank.plan.placement)
        self._phase = 0
        """The number of this round within a lap."""
        self._phases: dict[ForwardId, int] = {}
        """On the first rank, the phase in which each forward that is under way began, and comes back in each lap."""
        self._has_begun = False
        """Whether a forward has begun in this round."""
        self._unit_ranks = [rank.plan.unit_ranks, _with_last_unit_shared(rank)]
        """Where the units run, for the even groups and for the odd ones."""

    def new_scope(self, rng_key: RngKey) -> Scope:
        return FetchingScope(rng_key, self._rank.model) if self._rank.plan.offloads_frozen else Scope(rng_key)

    def forward(self, forward_id: ForwardId, scope: Scope, module: nn.Module, call: Call) -> Any:
        """Run an outermost call of the model, or of a part such as its encoder, on all ranks in turn."""
        pp_rank, first_leader = self._context.pp_rank, self._rank.plan.placement[0]
        if pp_rank == first_leader:
            self._wait(scope, self._may_begin, priority=forward_id)
            self._has_begun, self._phases[forward_id] = True, self._phase
        self.scope, self._leaders[forward_id] = scope, first_leader
        run: JournalledForward = self._front.start(
            scope, lambda unit: self._before_unit(forward_id, scope, run, unit), caching=True
        )
        try:
            if pp_rank != first_leader:
                self._receive(forward_id, scope, run)
            with scope, self._rank.model.sliced_layers.in_forward(logits_unit=None), lasting(call.kwargs.values()):
                output = run.call(module, call)
            if self._leaders[forward_id] == pp_rank:
                self._outbox.append((forward_id, pp_rank, run.make_handover("", self._front.wanted)))
        finally:
            run.close()
        del self._leaders[forward_id]
        self._inbox.pop(forward_id, None)
        self._phases.pop(forward_id, None)
        # A handover refers to live tensors, so wait until it has been sent if they might change. With a single group,
        # an unknown `generate` may change the output in place. If stored tensors are sent, the next forward may too.
        if self._outbox and (self._is_alone or self._front.wanted):
            self._wait(scope, lambda: not self._outbox)
        return output

    def finish(self) -> None:
        """Take part in the rounds until no rank has anything left to send."""
        while self._round():
            pass

    def _may_begin(self) -> bool:
        """Return whether a forward that began now would have its ranks to itself, in later laps too."""
        return not self._has_begun and self._phase not in self._phases.values()

    def _before_unit(self, forward_id: ForwardId, scope: Scope, run: JournalledForward, unit: str) -> None:
        """Pass the lead on if the unit is another rank's. A rank that does not lead waits for the next journal."""
        pp_rank, unit_ranks = self._context.pp_rank, self._unit_ranks[forward_id[2] % 2]
        if self._leaders[forward_id] == pp_rank:
            # A module's later calls have numbers. If the plan lacks one, it runs where the first call does.
            unit_rank = unit_ranks.get(unit, unit_ranks.get(unit.partition("#")[0], pp_rank))
            if unit_rank == pp_rank:
                return
            self._outbox.append((forward_id, unit_rank, run.make_handover(unit, self._front.wanted)))
        self._receive(forward_id, scope, run)

    def _receive(self, forward_id: ForwardId, scope: Scope, run: JournalledForward) -> None:
        inbox = self._inbox[forward_id]
        self._wait(scope, functools.partial(bool, inbox))
        self._leaders[forward_id], handover = inbox.popleft()
        run.replay.start(handover)

    def _wait(self, scope: Scope, condition: Callable[[], bool], priority: tuple[int, ...] = ()) -> None:
        self.tasks.wait(condition, priority)
        self.scope = scope
        self._context.activity.begin(TOPIC)

    def _require_round(self) -> None:
        """Go through a round that this rank is waiting for. If nothing is sent in it, nothing ever will be."""
        if not self._round():
            raise ConfigError(DIVERGED)

    def _round(self) -> bool:
        """End the round by exchanging its handovers, and return whether there were any."""
        outgoing, self._outbox, self._has_begun = self._outbox, [], False
        self._phase = (self._phase + 1) % self._lap
        self._rank.model.param_placement.tensor_parallel.end_action()

        def end_round() -> list[tuple[ForwardId, int, Handover]]:
            self._rank.model.experts.end()  # another replica may need them before its own round can end
            return outgoing

        try:
            by_rank = self._context.all_gather_pp(TOPIC, end_round, apart=True)
        except PipelineError as error:
            raise SharedFailure([error]) from None
        self._context.activity.begin(TOPIC)
        for sender, handovers in enumerate(by_rank):
            if sender != self._context.pp_rank:
                for forward_id, leader, handover in handovers:
                    self._inbox[forward_id].append((leader, handover))
        return any(by_rank)


def _with_last_unit_shared(rank: RankState) -> dict[str, int]:
    """Return the units' ranks, with the last unit on the first rank if that holds its weights anyway.

    For one token, a tied output layer takes as long as many other layers, but for a prompt almost no time, so no split
    suits both. If every other group runs it on the first rank, its two holders run it in the same round.
    """
    plan, holders = rank.plan, rank.model.param_placement.holders
    last, first_rank = plan.units[-1], plan.placement[0]
    is_tied = bool(last.tensors) and all(first_rank in holders.get(name, ()) for name in last.tensors)
    if is_tied and not (last.joined or last.stateful):
        return plan.unit_ranks | {last.name: first_rank}
    return plan.unit_ranks
