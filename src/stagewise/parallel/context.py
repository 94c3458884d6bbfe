"""The grid of workers, and the collective calls that either succeed on all workers or fail on all.

A worker has a global rank and three coordinates: its pipeline rank (`pp_rank`), its data-parallel rank or replica
(`dp_rank`), and its tensor-parallel rank (`tp_rank`). Tensor-parallel ranks communicate the most and replicas the next
most, so they get neighbouring global ranks, which the launches keep on one host. For a grid of 2 x 2 x 2:

                 dp_rank 0    dp_rank 1
    tp_rank        0   1        0   1
    pp_rank 0      0   1        2   3
    pp_rank 1      4   5        6   7
"""

import contextlib
import copy
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from stagewise.errors import ConfigError, PipelineError, RankError, RankLost
from stagewise.model import randomness
from stagewise.model.scope import AbsentTensorUsed
from stagewise.parallel.group import Group, listed, merged, table_of
from stagewise.transport.base import Transport
from stagewise.transport.collectives.base import Collectives, Wait
from stagewise.utils import accelerator

T = TypeVar("T")


class PeerLeftAction(PipelineError):
    """A tensor-parallel rank has given up its action because of a failure elsewhere, which is raised instead."""


class ParallelContext:
    """One worker's place in the grid, and its process groups.

    Every worker must make the same collective calls in the same order. Each call has a `topic`, which names it in
    error messages and shows when workers are in different calls.

    The groups exchange Python objects. For tensors, each axis with more than one member also has `Collectives`.
    """

    dp_collectives: Collectives
    tp_collectives: Collectives
    ep_collectives: Collectives
    expert_dp_collectives: Collectives

    def __init__(self, transport: Transport, dp_size: int = 1, tp_size: int = 1, ep_size: int = 1) -> None:
        self.global_rank, self.world_size, self.device = transport.rank, transport.ranks, transport.device
        self.pp_size, self.dp_size, self.tp_size = self.world_size // (dp_size * tp_size), dp_size, tp_size
        self.pp_rank, self.dp_rank, self.tp_rank = pp_rank, dp_rank, tp_rank = self.coordinates_of(self.global_rank)
        self.activity, self._transport = transport.activity, transport
        self.world_group = Group(transport, range(self.world_size))
        self.pp_group = Group(transport, [self.global_rank_of(pp, dp_rank, tp_rank) for pp in range(self.pp_size)])
        self.dp_group = Group(transport, [self.global_rank_of(pp_rank, dp, tp_rank) for dp in range(dp_size)])
        self.tp_group = Group(transport, [self.global_rank_of(pp_rank, dp_rank, tp) for tp in range(tp_size)])
        self.ep_size, self.ep_rank = ep_size, dp_rank % ep_size
        self.ep_group = self.dp_group.subgroup(range(dp_rank - self.ep_rank, dp_rank - self.ep_rank + ep_size))
        """The neighbouring replicas that divide one set of experts."""
        self.expert_dp_group = self.dp_group.subgroup(range(self.ep_rank, dp_size, ep_size))
        """The replicas that have the same experts as this one."""
        self._inner_groups = [group for group in (self.tp_group, self.dp_group) if group.ranks > 1]
        """The tensor-parallel and the data-parallel group, in that order, if they have more than one member."""
        self.tie_collectives: dict[tuple[int, ...], Collectives] = {}
        """The collectives between the pipeline ranks that hold a tied weight, by those ranks."""
        self.unawaited: list[Wait] = []
        """Collectives whose results nobody needs. They are waited for when the workers next meet."""

    def connect(self) -> None:
        """Connect the collectives of each axis. All workers must call this."""
        if self.tp_size > 1:
            self.tp_collectives = self._transport.collectives(self.tp_group.members)
            self.activity.log.group = self.tp_group.members[0]
        if self.dp_size > 1:
            self.dp_collectives = self._transport.collectives(self.dp_group.members)
        if self.ep_size > 1:
            self.ep_collectives = self._transport.collectives(self.ep_group.members)
        if 1 < self.ep_size < self.dp_size:
            self.expert_dp_collectives = self._transport.collectives(self.expert_dp_group.members)

    def connect_ties(self, ties: Iterable[tuple[int, ...]]) -> None:
        """Connect each set of pipeline ranks that is not connected yet. All workers must call this."""
        for holders in sorted(ties):
            if holders not in self.tie_collectives:
                self.tie_collectives[holders] = self._transport.collectives(self.pp_group.subgroup(holders).members)

    def global_rank_of(self, pp_rank: int, dp_rank: int, tp_rank: int) -> int:
        return (pp_rank * self.dp_size + dp_rank) * self.tp_size + tp_rank

    def coordinates_of(self, global_rank: int) -> tuple[int, int, int]:
        """Return a worker's `(pp_rank, dp_rank, tp_rank)`."""
        return *divmod(global_rank // self.tp_size, self.dp_size), global_rank % self.tp_size

    def all_gather(self, topic: str, work: Callable[[], T], bulk: bool = False) -> list[T]:
        """Run `work` on every worker, and return the results by global rank. If it fails anywhere, raise everywhere.

        Equal results travel once, and are one object in the list unless they are `bulk`.
        """
        table = self.all_reduce(topic, lambda: table_of(self.global_rank, work()), merged, bulk)
        return listed(table, self.world_size, distinct=bulk)

    def all_reduce(self, topic: str, work: Callable[[], T], merge: Callable[[T, T], T], bulk: bool = False) -> T:
        """Like `all_gather`, but merge the results, which must be plain data, so that they do not grow with the grid.

        They are merged over the tensor-parallel ranks, then over the replicas, and then over the pipeline ranks.
        """
        return self._run_everywhere(topic, work, merge, [*self._inner_groups, self.pp_group], (), bulk)

    def all_gather_pp(self, topic: str, work: Callable[[], T], apart: bool = False) -> list[T]:
        """Like `all_gather`, but return only the results of this worker's pipeline group, by `pp_rank`.

        A failure still reaches every worker. With `apart=True`, only this replica takes part in the call.
        """
        failure_groups = [group for group in self._inner_groups if not (apart and group is self.dp_group)]
        table = self._run_everywhere(
            topic, lambda: table_of(self.pp_rank, work()), merged, [self.pp_group], failure_groups, False
        )
        return listed(table, self.pp_size)

    def run_on_all(self, topic: str, work: Callable[[], T]) -> T:
        """Run `work` on every worker, and return this worker's result. If it fails anywhere, raise everywhere."""
        results: list[T] = []
        self.all_gather_pp(topic, lambda: results.append(work()))
        return results[0]

    def broadcast(self, topic: str, work: Callable[[], T]) -> T:
        """Run `work` on global rank 0, and return its result, or raise its failure, on every worker."""
        return self.all_gather(topic, lambda: None if self.global_rank else work())[0]  # type: ignore[return-value]

    def report_failure(self, error: BaseException, doing: object) -> PipelineError:
        """Raise the alarm, so that the other workers can skip their work, and return the error for all to raise."""
        self.check_device(error, doing)
        self.activity.raise_alarm()
        return error if isinstance(error, PipelineError) else rank_error(self.global_rank, doing, error)

    def check_device(self, error: BaseException, doing: object) -> None:
        """After an error, raise `RankLost` if this worker's GPU has become unusable, so that no step can be undone."""
        if fault := accelerator.fault(self.device):
            raise RankLost(
                self.global_rank,
                f"Rank {self.global_rank} cannot use {self.device} any more, as it found in {doing}: {fault}\n"
                "A device-side assert mostly means an index that is out of range, such as a token or a label. The "
                'kernel may have been launched earlier: CUDA_LAUNCH_BLOCKING=1 or device="cpu" shows where. Go on '
                "from a checkpoint, in new processes.",
            ) from error

    def check_same(self, what: str, summaries: Sequence[dict[str, str]], remedy: str, by_replica: bool = False) -> None:
        """Raise a `ConfigError` that shows both values if the workers' summaries, listed by global rank, differ.

        With `by_replica=True`, only the workers of the same replica must agree.
        """
        for rank, summary in enumerate(summaries):
            first = self.global_rank_of(0, self.coordinates_of(rank)[1], 0) if by_replica else 0
            if summary is summaries[first]:
                continue
            keys = [key for key in {**summaries[first], **summary} if summary.get(key) != summaries[first].get(key)]
            lines = [f"{k}: {summaries[first].get(k)} on rank {first}, {summary.get(k)} on rank {rank}" for k in keys]
            if lines:
                raise ConfigError("\n  ".join([f"The processes disagree on {what}. {remedy}", *lines[:8]]))

    @contextlib.contextmanager
    def collective_in_action(self) -> Iterator[None]:
        """Enter this around a collective in the middle of a forward or backward.

        The wait does not count towards the action's timeout. Inline ranks share the global generators, and other ranks
        run during the wait, so the generators' state is restored afterwards.
        """
        keep_rng = randomness.preserved([self.device]) if self.pp_group.name == "inline" else contextlib.nullcontext()
        with self.activity.waiting(), keep_rng:
            yield

    def _run_everywhere(
        self,
        topic: str,
        work: Callable[[], T],
        merge: Callable[[T, T], T],
        result_groups: Sequence[Group],
        failure_groups: Sequence[Group],
        bulk: bool,
    ) -> T:
        """Run `work` and all-reduce its outcome, so that all workers either return or raise the same error.

        Results and failures are merged over `result_groups`, and then only failures over `failure_groups`.
        """

        def merge_outcomes(first: tuple[Any, Any], second: tuple[Any, Any]) -> tuple[Any, Any]:
            if first[0] is None and second[0] is None:
                return None, None if first[1] is None else merge(first[1], second[1])
            is_cause = first[0] is not None and not isinstance(first[0], PeerLeftAction)
            return first if is_cause or second[0] is None else second

        failure: Any = None
        result: Any = None
        cause = None
        try:
            self.activity.begin(topic)
            result = work()
        except RankLost:
            raise
        except (Exception, AbsentTensorUsed) as error:
            failure, cause = copy.copy(self.report_failure(error, topic)), error
        finally:
            self.activity.end()
        for group in result_groups:
            failure, result = group.all_reduce_object(topic, (failure, result), merge_outcomes, bulk)
        for group in failure_groups:
            failure, _ = group.all_reduce_object(topic, (failure, None), merge_outcomes)
        if len(result_groups) + len(failure_groups) > len(self._inner_groups):  # every worker took part
            self.activity.round += 1
        if self.tp_size > 1:
            self.activity.log.restart()
            while self.unawaited:
                self.unawaited.pop()()
        if failure is not None:
            try:
                raise failure from (cause if getattr(failure, "rank", None) == self.global_rank else None)
            finally:  # the traceback has this frame, and the cycle would keep the tensors of the frames that called it
                del failure, cause
        return result


def rank_error(rank: int, doing: object, error: BaseException, kind: type[RankError] = RankError) -> RankError:
    """Wrap a worker's exception in an error that can be sent to other processes, with the traceback in its text."""
    trace = "".join(traceback.format_exception(error))
    return kind(rank, f"Rank {rank} failed in {doing}: {type(error).__name__}: {error}\n\n{trace}")
