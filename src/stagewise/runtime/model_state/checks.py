"""What a pass does about the model's state other than its weights: before it, around each action, and after it.

An *audit* runs a pass again, to see whether a change to a variable that several stages can reach affects the results.
"""

import functools
from typing import Any

from stagewise import private
from stagewise.errors import ConfigError, listing
from stagewise.plan.plan import Plan
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.model_state.replica_buffers import ReplicaBuffers
from stagewise.runtime.model_state.rerun import Around, Rerun
from stagewise.runtime.model_state.rollback import Rollback
from stagewise.runtime.model_state.shared_state import SharedState
from stagewise.runtime.tracking.attributes import Attributes, stores_of
from stagewise.runtime.tracking.snapshot import Snapshot
from stagewise.values import mutable


class StateChecks:
    """The checks of one rank's passes under one plan."""

    def __init__(self, model: LocalModel, plan: Plan, replica_buffers: ReplicaBuffers) -> None:
        self._model, self._plan, self._replica_buffers = model, plan, replica_buffers
        self._kept_watch: mutable.Watch | None = None
        self._children = mutable.Watch(())
        """Watches which submodules there were when `_kept_watch` was made."""
        self._shared_buffers = [
            name
            for name, users in plan.users.items()
            if name not in model.tensors.parameters and max(len(users), len(plan.holders[name])) > 1
        ]

    @functools.cached_property
    def _shared(self) -> SharedState | None:
        """The watch over variables that several stages can reach. It starts with the first pass under the plan."""
        if self._model.options.survey and len(self._plan.stages) > 1:
            return SharedState(self._model, self._plan)
        return None

    @functools.cached_property
    def _stores(self) -> list[Any]:
        return stores_of(filter(mutable.may_write, self._model.front.root.modules()))

    def watch_attributes(self) -> mutable.Watch:
        """Return a watch on all the modules' attributes. One serves for as long as none of them changes."""
        if self._kept_watch is None or self._kept_watch.changed() or self._children.changed():
            modules = list(self._model.front.root.modules())
            self._kept_watch = mutable.Watch(stores_of(modules))
            self._children = mutable.Watch(map(private.child_table, modules))
        return self._kept_watch

    def begin(self, attributes: Attributes, undone: bool = False, repeated: bool = False) -> Rollback:
        """Note the state in which a pass finds the model.

        An `undone` pass is rolled back even if it succeeds. A `repeated` one is run by the checks of another.
        """
        model, shared, watch = self._model, self._shared, attributes.watch
        if not attributes.is_watching and undone:
            watch = self.watch_attributes()
        elif not attributes.is_watching and model.options.survey and (shared or model.context.dp_size > 1):
            watch = mutable.Watch(self._stores)
        start = Rollback(model, watch)
        if shared and not repeated:
            shared.begin()
        return start

    def watching(self, attributes: Attributes) -> Around | None:
        """Return the context for the actions of a real pass, if they need one."""
        return functools.partial(self._shared.watching, attributes) if self._shared else None

    def needs_audit(self) -> bool:
        """Return whether the pass has changed shared variables on this rank in a way that no audit has covered."""
        return self._shared is not None and self._shared.has_news()

    def check_shared_buffers(self, before: Snapshot) -> None:
        """Refuse a pass that has changed a buffer which several stages use. Planning may not have seen it change."""

        def check() -> None:
            held = self._model.param_placement.held
            for name in before.changed(name for name in self._shared_buffers if name in held):
                stages, ranks = self._plan.users[name], self._plan.holders[name]
                users = f"stages {listing(stages)}" if len(stages) > 1 else f"ranks {listing(ranks)}"
                raise ConfigError(
                    f"The buffer {name} changes during forward, and {users} all use it, so they would see it at "
                    "different times than the unsplit model. Give a split that keeps its users in one stage."
                )

        if self._shared_buffers:
            self._model.context.all_gather_pp("the check of shared buffers", check)

    def end(self, rerun: Rerun | None, start: Rollback, counts: tuple[int, ...], audit: bool, keep: bool) -> None:
        """Check a pass that has succeeded, and roll it back if it is refused. All workers call this.

        `counts` are the replicas' numbers of microbatches, and `audit` is whether any worker needs an audit.
        """
        try:
            if audit and rerun is not None and self._shared is not None:
                self._shared.audit(rerun)
            if keep:
                self._align(start, counts, rerun)
        except BaseException:
            start.restore()
            raise
        if self._kept_watch and self._kept_watch.changed():  # it would keep the old values alive
            self._kept_watch = None

    def _align(self, start: Rollback, counts: tuple[int, ...], rerun: Rerun | None) -> None:
        """Give all replicas the same buffers, and all workers the same states of the model's own generators."""
        context, generators, surveyed = self._model.context, self._model.generators, self._model.options.survey
        if context.dp_size == 1 and not (generators.initial and surveyed):
            return

        def changes() -> tuple[int, list[str], dict[str, bytes]]:
            stages = [stage for stage, ranks in enumerate(self._plan.stage_ranks) if context.pp_rank in ranks]
            changed = self._replica_buffers.changed(start) if context.dp_size > 1 else []
            moved = start.snapshot.moved(generators.current()) if surveyed else {}
            return max(stages, default=0), changed, moved

        last_stages, changed, moved = zip(*context.all_gather("comparing buffers", changes), strict=True)
        in_order = sorted(range(context.world_size), key=last_stages.__getitem__)
        generators.align((context.coordinates_of(worker)[1], moved[worker]) for worker in in_order)
        if any(changed) and surveyed:
            names = sorted({name for worker in context.dp_group.members for name in changed[worker]})
            self._replica_buffers.merge(names, start, counts, rerun)
        elif any(changed):
            self._replica_buffers.keep_first(changed[context.global_rank])
