"""The checker: proof that programs finish even if no message is ever buffered.

It shares no logic with lowering. It plays the programs under the strictest rule that a transport may
have: a send and its receive complete together, and both ranks stand still until then. Programs have no
branches and each instruction names its peer, so one play-through speaks for every timing.
"""

from collections.abc import Sequence

from stagewise.errors import PipelineError, listing
from stagewise.plan.actions import Edge, Weights
from stagewise.plan.programs.lowering import Change, Compute, Program, Receive, Send, Transfer


class ProgramError(PipelineError):
    """Programs would hang, or would not do each piece of work exactly once."""


def check(programs: Sequence[Program], edges: Sequence[Edge], stages: int, microbatches: int, backward: bool) -> None:
    """Raise `ProgramError` unless the programs run every stage on every microbatch and leave nothing over."""
    checker = Checker(len(programs), edges, forgets=False)
    checker.play(programs)
    parts = "FBW" if backward else "F"
    wanted = {(part, stage, i) for part in parts for stage in range(stages) for i in range(microbatches)}
    if wrong := wanted ^ checker.done.keys():
        raise ProgramError(f"Work is missing or surplus: {listing(f'{s}{part}{i}' for part, s, i in sorted(wrong))}.")
    checker.finish()


class Checker:
    """It may play one window of a stream after another, and then `forgets` each microbatch after its backward."""

    def __init__(self, ranks: int, edges: Sequence[Edge], forgets: bool = True) -> None:
        self.left: list[Program] = []
        self.forgets = forgets
        self.held: list[set[Transfer]] = [set() for _ in range(ranks)]
        self.updates = [0] * ranks
        self.copies: list[set[Weights]] = [set() for _ in range(ranks)]
        self.most_copies = [0] * ranks
        self.done: dict[tuple[str, int, int], int] = {}
        self.linked: dict[int, set[int]] = {}
        for source, reader in edges:
            self.linked.setdefault(source, set()).add(reader)
            self.linked.setdefault(reader, set()).add(source)

    def finish(self) -> None:
        for rank, held in enumerate(self.held):
            if held:
                raise ProgramError(f"Rank {rank} ends with {listing(sorted(held))} left over.")
        if self.forgets and self.done:
            raise ProgramError(f"Backwards are missing for {listing(f'{s}F{i}' for _, s, i in sorted(self.done))}.")

    def play(self, programs: Sequence[Program]) -> None:
        self.left = [list(reversed(program)) for program in programs]
        awake = list(range(len(self.left)))
        while awake:
            awake += self.step(awake.pop())
        if stuck := [f"rank {rank} at {left[-1]}" for rank, left in enumerate(self.left) if left]:
            raise ProgramError(f"The programs deadlock: {', '.join(stuck)}.")

    def step(self, rank: int) -> list[int]:
        """Run the rank's next instruction if it can run, and return the ranks that moved."""
        if not self.left[rank]:
            return []
        instruction = self.left[rank][-1]
        if isinstance(instruction, Compute | Change):
            self.compute(rank, instruction) if isinstance(instruction, Compute) else self.change(rank, instruction)
            self.left[rank].pop()
            return [rank]
        sender, receiver = (rank, instruction.peer) if isinstance(instruction, Send) else (instruction.peer, rank)
        match self.left[sender][-1:], self.left[receiver][-1:]:
            case [Send(sent, to)], [Receive(expected, origin)] if (origin, to) == (sender, receiver):
                if sent != expected:
                    raise ProgramError(f"Rank {sender} sends {sent} where rank {receiver} expects {expected}.")
                self.use(sender, {sent}, instruction)
                self.held[receiver].add(sent)
                self.left[sender].pop()
                self.left[receiver].pop()
                return [sender, receiver]
        return []

    def compute(self, rank: int, instruction: Compute) -> None:
        kind, stage, microbatch = instruction.action
        for part in kind:
            if (part, stage, microbatch) in self.done:
                raise ProgramError(f"Rank {rank} repeats work at {instruction}.")
            if part != "F" and self.done.get(("F" if part == "B" else "B", stage, microbatch)) != rank:
                raise ProgramError(f"Rank {rank} runs {instruction} before the action that it continues.")
            self.done[part, stage, microbatch] = rank
        linked = self.linked.get(stage, set()) if kind != "W" else set()
        upstream = {other for other in linked if (other < stage) == (kind == "F")}
        takes = {Transfer(other, stage, microbatch) for other in upstream}
        gives = {Transfer(stage, other, microbatch) for other in linked - upstream}
        if (set(instruction.takes), set(instruction.gives)) != (takes, gives):
            raise ProgramError(f"{instruction} does not take and give what the model's edges call for.")
        self.use(rank, takes, instruction)
        self.held[rank] |= gives
        if instruction.weights not in (None, self.updates[rank], *self.copies[rank]):
            raise ProgramError(f"Rank {rank} lacks the weights {instruction.weights!r} at {instruction}.")
        for part in "FBW" if self.forgets and kind[-1] == "W" else ():
            del self.done[part, stage, microbatch]

    def change(self, rank: int, instruction: Change) -> None:
        (kind, _, number), copies = instruction.action, self.copies[rank]
        weights: Weights = kind[1:] or number
        if (kind == "S" and number != self.updates[rank]) or (
            kind[0] in "SPR" and (weights in copies) != (kind[0] == "R")
        ):
            raise ProgramError(f"Rank {rank} has the copies [{listing(copies)}] at {instruction}.")
        self.updates[rank] += kind == "U"
        if kind[0] in "SPR":
            copies ^= {weights}
        self.most_copies[rank] = max(self.most_copies[rank], len(copies))

    def use(self, rank: int, transfers: set[Transfer], instruction: object) -> None:
        if absent := transfers - self.held[rank]:
            raise ProgramError(f"Rank {rank} lacks {listing(sorted(absent))} at {instruction}.")
        self.held[rank] -= transfers
