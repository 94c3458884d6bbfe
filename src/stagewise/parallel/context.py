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
from stagewise.parallel.group import Group
from stagewise.transport.base import Transport
from stagewise.values.message import pack

T = TypeVar("T")


class ParallelContext:
    """One worker's view of them all. Every worker must make the same collective calls in the same order."""

    def __init__(self, transport: Transport, replicas: int = 1, slices: int = 1) -> None:
        self.global_rank, self.world_size, self.device = transport.rank, transport.ranks, transport.device
        self.pp_size, self.dp_size, self.tp_size = self.world_size // (replicas * slices), replicas, slices
        self.pp_rank, self.dp_rank, self.tp_rank = rank, replica, slice_ = self.coordinates_of(self.global_rank)
        self.activity = transport.activity
        self.world_group = Group(transport, range(self.world_size))
        self.pp_group = Group(transport, [self.global_rank_of(other, replica, slice_) for other in range(self.pp_size)])
        """Among the ranks of this replica and slice."""
        self.dp_group = Group(transport, [self.global_rank_of(rank, other, slice_) for other in range(replicas)])
        self.tp_group = Group(transport, [self.global_rank_of(rank, replica, other) for other in range(slices)])
        self._sides = [group for group in (self.tp_group, self.dp_group) if group.partners]

    def global_rank_of(self, rank: int, replica: int, slice_: int) -> int:
        return (rank * self.dp_size + replica) * self.tp_size + slice_

    def coordinates_of(self, worker: int) -> tuple[int, int, int]:
        """Its rank, replica and slice."""
        return *divmod(worker // self.tp_size, self.dp_size), worker % self.tp_size

    def all_gather(self, topic: str, work: Callable[[], T], bulk: bool = False) -> list[T]:
        """Run `work` on every worker and return all results. If it fails anywhere, raise that everywhere."""
        return self._compare(topic, work, [*self._sides, self.pp_group], (), bulk)

    def all_gather_pp(self, topic: str, work: Callable[[], T], apart: bool = False) -> list[T]:
        """The same, but with the results of this replica's and slice's ranks only. `apart`: without other replicas."""
        sides = [group for group in self._sides if not (apart and group is self.dp_group)]
        return self._compare(topic, work, [self.pp_group], sides, False)

    def run_on_all(self, topic: str, work: Callable[[], T]) -> T:
        """The same, but each worker keeps its result to itself."""
        own: list[T] = []
        self.all_gather_pp(topic, lambda: own.append(work()))
        return own[0]

    def broadcast(self, topic: str, work: Callable[[], T]) -> T:
        """Run `work` on the first worker, and give all its result or its failure."""
        return self.all_gather(topic, lambda: None if self.global_rank else work())[0]  # type: ignore[return-value]

    def report_failure(self, error: BaseException, doing: object) -> PipelineError:
        """The error for all workers to raise. Until they compare outcomes, they may as well stop working."""
        self.activity.raise_alarm()
        return error if isinstance(error, PipelineError) else rank_error(self.global_rank, doing, error)

    def check_same(self, what: str, summaries: Sequence[dict[str, str]], remedy: str, by_replica: bool = False) -> None:
        """Refuse summaries that differ between workers, or between those of one replica, showing both values."""
        for worker, own in enumerate(summaries):
            first = self.global_rank_of(0, self.coordinates_of(worker)[1], 0) if by_replica else 0
            keys = [key for key in {**summaries[first], **own} if own.get(key) != summaries[first].get(key)]
            lines = [f"{k}: {summaries[first].get(k)} on rank {first}, {own.get(k)} on rank {worker}" for k in keys]
            if lines:
                raise ConfigError("\n  ".join([f"The processes disagree on {what}. {remedy}", *lines[:8]]))

    @contextlib.contextmanager
    def within_action(self) -> Iterator[None]:
        """Around a wait for others in the middle of one. Inline, they take their turns with the same generators."""
        inline = self.pp_group.name == "inline"
        with self.activity.waiting(), randomness.preserved([self.device]) if inline else contextlib.nullcontext():
            yield

    def _compare(
        self, topic: str, work: Callable[[], T], carrying: Sequence[Group], others: Sequence[Group], bulk: bool
    ) -> list[T]:
        """One axis after the other, so that a worker talks to few others however many there are."""
        cause = None
        try:
            self.activity.begin(topic)
            message = pack([None, [work()]])
        except RankLost:
            raise
        except (Exception, Missing) as error:
            message, cause = pack([self.report_failure(error, topic), []]), error
        finally:
            self.activity.end()
        results: list[Any] = []
        failure: Any = None
        for position, group in enumerate([*carrying, *others]):
            message = pack([failure, results if group in carrying else []]) if position else message
            outcomes = group.exchange(topic, message, bulk)
            failure = next((own for own, _ in outcomes if own is not None), None)
            results = [result for _, own in outcomes for result in own] if group in carrying else results
        if len(carrying) + len(others) > len(self._sides):  # all took part
            self.activity.round += 1
        if failure is not None:
            try:
                raise failure from (cause if getattr(failure, "rank", None) == self.global_rank else None)
            finally:  # the traceback has this frame, and the cycle would keep the tensors of the frames that called it
                del failure, cause, outcomes
        return results


def rank_error(rank: int, doing: object, error: BaseException, kind: type[RankError] = RankError) -> RankError:
    trace = "".join(traceback.format_exception(error))
    return kind(rank, f"Rank {rank} failed in {doing}: {type(error).__name__}: {error}\n\n{trace}")
