"""Prove that the ranks' programs finish even if no message is ever buffered.

The checker shares no logic with lowering. It plays the programs under the strictest rule that a transport may have:
a send and its receive complete together, and both ranks block until then. Programs have no branches and each
instruction names its peer, so one play-through speaks for every timing.

A collective likewise blocks until all its members have reached it. Those between the replicas need no partner here:
all replicas run this same program, so if one replica can reach such a collective, all do.
"""

from collections import defaultdict
from collections.abc import Sequence

from stagewise.errors import PipelineError, listing
from stagewise.plan.actions import Edge, Weights
from stagewise.plan.programs.collectives import Gather, Reduce, ReduceTied, Release, Stages, WeightGroups
from stagewise.plan.programs.lowering import Change, Compute, Program, Receive, Send, Transfer


class ProgramError(PipelineError):
    """The programs would hang, or would not do each piece of work exactly once."""


def check(programs: Sequence[Program], edges: Sequence[Edge], stages: int, microbatches: int, backward: bool) -> None:
    """Raise `ProgramError` unless the programs run every stage on every microbatch and leave nothing over."""
    checker = Checker(len(programs), edges, forgets=False)
    checker.play(programs)
    parts = "FBW" if backward else "F"
    expected = {(part, stage, i) for part in parts for stage in range(stages) for i in range(microbatches)}
    if wrong := expected ^ checker.done.keys():
        raise ProgramError(f"Work is missing or surplus: {listing(f'{s}{part}{i}' for part, s, i in sorted(wrong))}.")
    checker.finish()


def check_weights(program: Program, rank: int, groups: WeightGroups) -> None:
    """Raise `ProgramError` unless each action finds its weights gathered, and all that it adds is reduced."""
    to_gather, to_reduce = _by_stage(groups.gathered()), _by_stage(groups.reduced())
    gathered: set[Stages] = set()
    unreduced: set[Stages] = set()
    unflushed: set[int] = set()
    tied = {ranks for ranks in groups.ties() if rank in ranks}
    untied: set[tuple[int, ...]] = set()
    for instruction in program:
        if isinstance(instruction, Compute):
            kind, stage, _ = instruction.action
            if kind != "W" and not gathered >= to_gather[stage]:
                raise ProgramError(f"Rank {rank} has not gathered the weights for {instruction}.")
            if kind != "F":
                unreduced |= to_reduce[stage]
                untied = set(tied)
            if instruction.flushes:
                unflushed.discard(stage)
            elif kind[-1] == "W":
                unflushed.add(stage)
        elif isinstance(instruction, Gather | Release):
            if (instruction.stages in gathered) == isinstance(instruction, Gather):
                raise ProgramError(f"Rank {rank} has gathered [{listing(sorted(gathered))}] at {instruction}.")
            gathered ^= {instruction.stages}
        elif isinstance(instruction, Reduce):
            if unflushed.intersection(instruction.stages):
                raise ProgramError(f"Rank {rank} still has weight gradients to add at {instruction}.")
            unreduced.discard(instruction.stages)
        elif isinstance(instruction, ReduceTied) and not unreduced:
            untied.discard(instruction.ranks)
    if gathered or unreduced or untied:
        left = [*map(Release, gathered), *map(Reduce, unreduced), *map(ReduceTied, untied)]
        raise ProgramError(f"Rank {rank} ends without {listing(left)}.")


def _by_stage(groups: Sequence[Stages]) -> defaultdict[int, set[Stages]]:
    by_stage = defaultdict(set)
    for group in groups:
        for stage in group:
            by_stage[stage].add(group)
    return by_stage


class Checker:
    """Plays programs without running them, and raises `ProgramError` at the first fault.

    It keeps its state between calls of `play`, so it can check one window of an asynchronous schedule after another.
    With `forgets`, it drops its record of each microbatch after the backward, so that the state stays bounded.
    """

    def __init__(self, ranks: int, edges: Sequence[Edge], forgets: bool = True) -> None:
        self._forgets = forgets
        self._held: list[set[Transfer]] = [set() for _ in range(ranks)]
        self._versions = [0] * ranks
        self._copies: list[set[Weights]] = [set() for _ in range(ranks)]
        """The stashed or predicted copies of its weights that each rank has."""
        self.done: dict[tuple[str, int, int], int] = {}
        """The rank that ran each `(F, B or W, stage, microbatch)`."""
        self._neighbours: dict[int, set[int]] = defaultdict(set)
        for source, reader in edges:
            self._neighbours[source].add(reader)
            self._neighbours[reader].add(source)

    def play(self, programs: Sequence[Program]) -> None:
        """Play each rank's program to its end."""
        stacks = [list(reversed(program)) for program in programs]
        awake = list(range(len(stacks)))
        while awake:
            for rank in self._advance(awake.pop(), stacks):
                stacks[rank].pop()
                awake.append(rank)
        if stuck := [f"rank {rank} at {stack[-1]}" for rank, stack in enumerate(stacks) if stack]:
            raise ProgramError(f"The programs deadlock: {', '.join(stuck)}.")

    def finish(self) -> None:
        """Check that no value is left unused, and that no forward still waits for its backward."""
        for rank, held in enumerate(self._held):
            if held:
                raise ProgramError(f"Rank {rank} ends with {listing(sorted(held))} left over.")
        if self._forgets and self.done:
            raise ProgramError(f"Backwards are missing for {listing(f'{s}F{i}' for _, s, i in sorted(self.done))}.")

    def _advance(self, rank: int, stacks: list[Program]) -> list[int]:
        """Play the instruction on top of the rank's stack if it can run. Return the ranks that completed one."""
        if not stacks[rank]:
            return []
        instruction = stacks[rank][-1]
        if isinstance(instruction, Compute):
            self._compute(rank, instruction)
            return [rank]
        if isinstance(instruction, Change):
            self._change(rank, instruction)
            return [rank]
        if isinstance(instruction, ReduceTied):
            has_met = all(stacks[holder][-1:] == [instruction] for holder in instruction.ranks)
            return list(instruction.ranks) if has_met and rank in instruction.ranks else []
        if not isinstance(instruction, Send | Receive):
            return [rank]
        sender, receiver = (rank, instruction.peer) if isinstance(instruction, Send) else (instruction.peer, rank)
        match stacks[sender][-1:], stacks[receiver][-1:]:
            case [Send(sent, to)], [Receive(expected, origin)] if (origin, to) == (sender, receiver):
                if sent != expected:
                    raise ProgramError(f"Rank {sender} sends {sent} where rank {receiver} expects {expected}.")
                self._consume(sender, {sent}, instruction)
                self._held[receiver].add(sent)
                return [sender, receiver]
        return []

    def _compute(self, rank: int, instruction: Compute) -> None:
        kind, stage, microbatch = instruction.action
        for part in kind:
            if (part, stage, microbatch) in self.done:
                raise ProgramError(f"Rank {rank} repeats work at {instruction}.")
            if part != "F" and self.done.get(("F" if part == "B" else "B", stage, microbatch)) != rank:
                raise ProgramError(f"Rank {rank} runs {instruction} before the action that it continues.")
            self.done[part, stage, microbatch] = rank
        neighbours = self._neighbours[stage] if kind != "W" else set()
        upstream = {neighbour for neighbour in neighbours if (neighbour < stage) == (kind == "F")}
        takes = {Transfer(source, stage, microbatch) for source in upstream}
        gives = {Transfer(stage, target, microbatch) for target in neighbours - upstream}
        if (set(instruction.takes), set(instruction.gives)) != (takes, gives):
            raise ProgramError(f"{instruction} does not take and give what the model's edges call for.")
        self._consume(rank, takes, instruction)
        self._held[rank] |= gives
        if instruction.weight_version not in (None, self._versions[rank], *self._copies[rank]):
            raise ProgramError(f"Rank {rank} lacks the weights {instruction.weight_version!r} at {instruction}.")
        if self._forgets and kind in ("W", "BW"):
            del self.done["F", stage, microbatch], self.done["B", stage, microbatch], self.done["W", stage, microbatch]

    def _change(self, rank: int, instruction: Change) -> None:
        """Check that only the live version is stashed, that a new copy is new, and that a released copy exists."""
        kind, _, number = instruction.action
        if kind == "U":
            self._versions[rank] += 1
        elif kind != "L":
            weights: Weights = kind[1:] or number
            if (kind == "S" and number != self._versions[rank]) or (weights in self._copies[rank]) != (kind[0] == "R"):
                raise ProgramError(f"Rank {rank} has the copies [{listing(self._copies[rank])}] at {instruction}.")
            self._copies[rank] ^= {weights}

    def _consume(self, rank: int, transfers: set[Transfer], instruction: object) -> None:
        if absent := transfers - self._held[rank]:
            raise ProgramError(f"Rank {rank} lacks {listing(sorted(absent))} at {instruction}.")
        self._held[rank] -= transfers
