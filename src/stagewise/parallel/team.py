"""All workers of a pipeline, and the calls that they make together.

They form a grid of ranks, replicas and slices. The slices of one rank and replica talk the most, and its
replicas the next most, so those have neighbouring numbers, which launches keep on one host.

                replica 0    replica 1
    slice        0    1       0    1
    rank 0       0    1       2    3
    rank 1       4    5       6    7
"""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from stagewise.errors import ConfigError, PipelineError, RankError, RankLost
from stagewise.model import randomness
from stagewise.model.scope import Missing
from stagewise.parallel.axis import Axis
from stagewise.transport.base import Transport
from stagewise.values.parcel import pack

T = TypeVar("T")


class Team:
    """One worker's view of them all. Every worker must make the same collective calls in the same order."""

    def __init__(self, transport: Transport, replicas: int = 1, slices: int = 1) -> None:
        self.worker, self.workers, self.device = transport.rank, transport.ranks, transport.device
        self.ranks, self.replicas, self.slices = self.workers // (replicas * slices), replicas, slices
        self.rank, self.replica, self.slice = rank, replica, slice_ = self.place(self.worker)
        self.activity = transport.activity
        self.job = Axis(transport, range(self.workers))
        self.transport = Axis(transport, [self.number(other, replica, slice_) for other in range(self.ranks)])
        """Among the ranks of this replica and slice."""
        self.across_replicas = Axis(transport, [self.number(rank, other, slice_) for other in range(replicas)])
        self.across_slices = Axis(transport, [self.number(rank, replica, other) for other in range(slices)])
        self._sides = [axis for axis in (self.across_slices, self.across_replicas) if axis.partners]

    def number(self, rank: int, replica: int, slice_: int) -> int:
        return (rank * self.replicas + replica) * self.slices + slice_

    def place(self, worker: int) -> tuple[int, int, int]:
        """Its rank, replica and slice."""
        return *divmod(worker // self.slices, self.replicas), worker % self.slices

    def everyone(self, topic: str, work: Callable[[], T], bulk: bool = False) -> list[T]:
        """Run `work` on every worker and return all results. If it fails anywhere, raise that everywhere."""
        return self._compare(topic, work, [*self._sides, self.transport], (), bulk)

    def share(self, topic: str, work: Callable[[], T], apart: bool = False) -> list[T]:
        """The same, but with the results of this replica's and slice's ranks only. `apart`: without other replicas."""
        sides = [axis for axis in self._sides if not (apart and axis is self.across_replicas)]
        return self._compare(topic, work, [self.transport], sides, False)

    def agree(self, topic: str, work: Callable[[], T]) -> T:
        """The same, but each worker keeps its result to itself."""
        own: list[T] = []
        self.share(topic, lambda: own.append(work()))
        return own[0]

    def lead(self, topic: str, work: Callable[[], T]) -> T:
        """Run `work` on the first worker, and give all its result or its failure."""
        return self.everyone(topic, lambda: None if self.worker else work())[0]  # type: ignore[return-value]

    def blame(self, error: BaseException, doing: object) -> PipelineError:
        """The error for all workers to raise. Until they compare outcomes, they may as well stop working."""
        self.activity.raise_alarm()
        return error if isinstance(error, PipelineError) else rank_error(self.worker, doing, error)

    def same(self, what: str, summaries: Sequence[dict[str, str]], remedy: str, by_replica: bool = False) -> None:
        """Refuse summaries that differ between workers, or between those of one replica, showing both values."""
        for worker, own in enumerate(summaries):
            first = self.number(0, self.place(worker)[1], 0) if by_replica else 0
            keys = [key for key in {**summaries[first], **own} if own.get(key) != summaries[first].get(key)]
            lines = [f"{k}: {summaries[first].get(k)} on rank {first}, {own.get(k)} on rank {worker}" for k in keys]
            if lines:
                raise ConfigError("\n  ".join([f"The processes disagree on {what}. {remedy}", *lines[:8]]))

    @contextlib.contextmanager
    def within_action(self) -> Iterator[None]:
        """Around a wait for others in the middle of one. Inline, they take their turns with the same generators."""
        inline = self.transport.name == "inline"
        with self.activity.waiting(), randomness.preserved([self.device]) if inline else contextlib.nullcontext():
            yield

    def _compare(
        self, topic: str, work: Callable[[], T], carrying: Sequence[Axis], others: Sequence[Axis], bulk: bool
    ) -> list[T]:
        """One axis after the other, so that a worker talks to few others however many there are."""
        cause = None
        try:
            self.activity.begin(topic)
            parcel = pack([None, [work()]])
        except RankLost:
            raise
        except (Exception, Missing) as error:
            parcel, cause = pack([self.blame(error, topic), []]), error
        finally:
            self.activity.end()
        results: list[Any] = []
        failure: Any = None
        for position, axis in enumerate([*carrying, *others]):
            parcel = pack([failure, results if axis in carrying else []]) if position else parcel
            outcomes = axis.exchange(topic, parcel, bulk)
            failure = next((own for own, _ in outcomes if own is not None), None)
            results = [result for _, own in outcomes for result in own] if axis in carrying else results
        if len(carrying) + len(others) > len(self._sides):  # all took part
            self.activity.round += 1
        if failure is not None:
            try:
                raise failure from (cause if getattr(failure, "rank", None) == self.worker else None)
            finally:  # the traceback has this frame, and the cycle would keep the tensors of the frames that called it
                del failure, cause, outcomes
        return results


def rank_error(rank: int, doing: object, error: BaseException, kind: type[RankError] = RankError) -> RankError:
    trace = "".join(traceback.format_exception(error))
    return kind(rank, f"Rank {rank} failed in {doing}: {type(error).__name__}: {error}\n\n{trace}")
