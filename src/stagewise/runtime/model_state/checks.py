"""What a pass does about the model's state beyond its weights: before it, around each action, and after it."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from stagewise.runtime.engine.stage import Messages
from stagewise.runtime.model_state.replica_buffers import ReplicaBuffers
from stagewise.runtime.model_state.rerun import Around, Rerun, Start
from stagewise.runtime.model_state.shared_state import SharedState
from stagewise.runtime.tracking.attributes import Attributes, stores_of
from stagewise.runtime.tracking.generators import Generators
from stagewise.runtime.tracking.snapshot import Snapshot
from stagewise.values import mutable

if TYPE_CHECKING:
    from stagewise.runtime.rank import RankState


class StateChecks:
    def __init__(self, part: "RankState") -> None:
        self._part = part
        self.generators = Generators(part.front, part.options.loss_fn)
        self._buffers = ReplicaBuffers(part)
        self._pieces: list[Any] = []
        self._shared: SharedState | None = None
        self._stores: list[Any] = []

    def begin(self, attributes: Attributes, undone: bool = False, repeated: bool = False) -> Start:
        """Note the state in which a pass finds the model. `undone`: the pass will be undone even if it succeeds."""
        part = self._part
        if self._pieces is not part.pieces:  # the plan has changed
            self._pieces, self._shared = part.pieces, None
            self._stores = stores_of(filter(mutable.may_write, part.front.root.modules()))
            if part.options.survey and len(part.plan.stages) > 1:
                self._shared = SharedState(part)
        watch = attributes.watch
        if not attributes and undone:
            watch = mutable.Watch(stores_of(part.front.root.modules()))
        elif not attributes and part.options.survey and (self._shared or part.context.dp_size > 1):
            watch = mutable.Watch(self._stores)
        start = Start(Snapshot(part.tensors, part.param_placement.held), watch)
        if self._shared and not repeated:
            self._shared.begin()
        return start

    def watching(self, attributes: Attributes) -> Around | None:
        """Return the context for the actions of a real pass, if they need one."""
        if not self._shared:
            return None
        return functools.partial(self._shared.watching, attributes)

    def has_news(self) -> bool:
        """Return whether this rank needs an audit of the pass."""
        return self._shared is not None and self._shared.has_news()

    def end(self, rerun: Rerun | None, start: Start, counts: tuple[int, ...], audit: bool, keep: bool) -> None:
        """Check a pass that has succeeded, and undo it if it is refused. All workers call this.

        `counts` are the replicas' numbers of microbatches, and `audit` is whether any worker had news.
        """
        try:
            if audit and rerun is not None and self._shared is not None:
                self._shared.audit(rerun)
            if keep:
                self._align(start, counts, rerun)
        except BaseException:
            start.restore()
            raise

    def _align(self, start: Start, counts: tuple[int, ...], rerun: Rerun | None) -> None:
        """Give all workers the same buffers and generators."""
        part, context = self._part, self._part.context
        if context.dp_size == 1 and not (self.generators.initial and part.options.survey):
            return

        def changes() -> tuple[int, list[str], dict[str, bytes]]:
            changed = self._buffers.changed(start) if context.dp_size > 1 else []
            moved = start.snapshot.moved(self.generators.current()) if part.options.survey else {}
            return max((piece.index for piece in part.pieces), default=0), changed, moved

        found = context.all_gather("comparing buffers", changes)
        in_order = sorted(range(context.world_size), key=lambda worker: found[worker][0])
        self.generators.align((context.coordinates_of(worker)[1], found[worker][2]) for worker in in_order)
        if any(changed for _, changed, _ in found):
            ours = sorted({name for worker in context.dp_group.members for name in found[worker][1]})
            if part.options.survey:
                self._buffers.merge(ours, start, counts, rerun)
            else:
                self._buffers.keep_first(found[context.global_rank][1])


def surrounded(stages: Mapping[int, Any], around: Around | None) -> Mapping[int, Any]:
    """Return the stages with each forward and backward run in that context."""
    if around is None:
        return stages
    return {index: _Surrounded(stage, index, around) for index, stage in stages.items()}


class _Surrounded:
    def __init__(self, stage: Any, index: int, around: Around) -> None:
        self._stage, self._index, self._around = stage, index, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def forward(self, microbatch: int, inputs: Messages) -> Messages:
        with self._around(self._index, microbatch, False):
            return self._stage.forward(microbatch, inputs)

    def backward(self, microbatch: int, gradients: Messages, split: bool) -> Messages:
        with self._around(self._index, microbatch, True):
            return self._stage.backward(microbatch, gradients, split)
