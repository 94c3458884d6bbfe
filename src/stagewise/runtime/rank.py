"""The state of one worker, in three parts that change at different times."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, MutableMapping
from typing import Any

from torch import Tensor, nn

from stagewise import private
from stagewise.model.randomness import RngKey
from stagewise.model.state import gradients
from stagewise.model.state.view import RankModules
from stagewise.options import Options
from stagewise.options.loss_scale import LossScale
from stagewise.parallel import moving, ties
from stagewise.parallel.gradients import GradientReducer
from stagewise.plan.plan import Plan
from stagewise.runtime.compiling import Compiler
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.model_state.checks import StateChecks
from stagewise.runtime.model_state.following import ChangeFollower
from stagewise.runtime.model_state.replica_buffers import ReplicaBuffers
from stagewise.runtime.optim.scaler import Scaler
from stagewise.runtime.partition import Partition
from stagewise.runtime.tracking.meter import bytes_in
from stagewise.runtime.training_state import TrainingState

logger = logging.getLogger(__name__)


class RankState:
    """`model` is fixed at start-up, `partition` is replaced with each plan, and `training` changes with each step.

    `following` applies the caller's changes to the model. An argument called `rank` in `runtime/` is usually this
    object. A rank's number has a name such as `pp_rank`, `dp_rank` or `global_rank`.
    """

    def __init__(self, model: LocalModel, plan: Plan) -> None:
        self.model, self.context = model, model.context
        options = model.options
        self.training = TrainingState(Scaler(options.loss_scale or LossScale()) if options.scales_loss else None)
        self.following = ChangeFollower(model, self.training)
        self._compiler = Compiler(options, self.context.activity) if options.compile else None
        self._replica_buffers = ReplicaBuffers(model)
        self._is_loaded = False
        self.adopt(plan, seeds_python_rng=True)

    @property
    def options(self) -> Options:
        return self.model.options

    @property
    def plan(self) -> Plan:
        """The plan as it runs. Under resharding it has more stages than `partition.chosen`."""
        return self.partition.plan

    @property
    def microbatches(self) -> int:
        """The number of microbatches to cut a batch into: the user's, or else the plan's."""
        return self.options.microbatches if isinstance(self.options.microbatches, int) else self.plan.microbatches

    def adopt(self, plan: Plan, seeds_python_rng: bool) -> None:
        """Move the tensors and their optimizer state to where a new plan wants them. All workers must call this."""
        if plan.grid != self.options.grid():
            plan = dataclasses.replace(plan, grid=self.options.grid())
        with self.undivided(), self.following.external_changes():
            moving.move(self.model.param_placement, self.context, plan, self._optimizer_state())
            self._narrow()
            self._place_optimizer(plan)
        state_checks = functools.partial(StateChecks, self.model, replica_buffers=self._replica_buffers)
        self.partition = Partition(self.model, plan, state_checks, self._compiler, seeds_python_rng)
        indices = [stage.index for stage in self.partition.stages]
        logger.info("Rank %d now runs stages %s of %d.", self.context.global_rank, indices, len(self.plan.stages))

    def begin_training(self) -> None:
        """Fit the optimizer to this worker, and let ZeRO divide the weights, now that they are loaded."""
        self._is_loaded = True
        if self.options.copy or self.training.optimization:  # otherwise the caller's optimizer reads `.grad`
            gradients.keep_wide(self.model.tensors.parameters.values())
        self._narrow()
        self._place_optimizer(self.plan)
        self._divide()

    @contextlib.contextmanager
    def undivided(self) -> Iterator[None]:
        """For the block, give each parameter, its gradient and its optimizer state whole to its owner under ZeRO.

        All workers must enter this, and the block must fail on all of them or on none.
        """
        if self.model.param_placement.divides:
            with self.following.external_changes():
                self.model.param_placement.undivide(self._optimizer_state())
            self._narrow()
        with ties.afterwards(self._divide):
            yield

    def _divide(self) -> None:
        placement, optimization = self.model.param_placement, self.training.optimization
        if not (self._is_loaded and placement.shard):
            return
        placement.share_memory_orders()
        # The caller's own parameters must keep their `.grad`.
        is_possible = not placement.in_place and (optimization is None or optimization.can_update_shards())
        if self.context.all_reduce("dividing weights", lambda: is_possible, min):
            with self.following.external_changes():
                placement.divide(self._optimizer_state())
            self._narrow()
        else:
            logger.info("ZeRO gives each parameter whole to one replica, since the optimizer or copy=False needs that.")

    def _narrow(self) -> None:
        """Restrict the optimizer to the parameters and shards that this worker updates. All workers must call this."""
        placement, optimization = self.model.param_placement, self.training.optimization
        if optimization:
            edits = [groups.edits() for groups in optimization.groups]
            everyones = self.context.all_gather("the optimizer's groups", lambda: edits)
            for index, groups in enumerate(optimization.groups):
                groups.merge(edits[index], [worker[index] for worker in everyones])
            optimization.narrow({placement.parameters[name]: part for name, part in placement.updated.items()})

    def _place_optimizer(self, plan: Plan) -> None:
        if self.training.optimization:
            self.training.optimization.set_offloaded(plan.offloads_optimizer)

    def _optimizer_state(self) -> MutableMapping[Tensor, Any]:
        return self.training.optimization.state() if self.training.optimization else {}

    def gradient_reducer(self) -> GradientReducer:
        """Return a reducer for one pass, or for one update of an asynchronous schedule."""
        allocate = functools.partial(self.partition.grad_pool.flat, device=self.context.device)
        return GradientReducer(self.model.param_placement, self.context, self.plan, self.following.trained, allocate)

    def rng_key(self, dp_rank: int | None = None) -> RngKey:
        """Return the key that seeds the current batch's randomness on this replica, or on the one with `dp_rank`."""
        if dp_rank is None:
            dp_rank = self.context.dp_rank
        key = self.options.seed, self.training.calls, dp_rank
        return RngKey(key, self.context.device, self.partition.seeds_python_rng)

    def held_bytes(self, with_offloaded: bool = False) -> int:
        """Return the bytes that this worker's weights, buffers, gradients and optimizer state take on its device.

        `with_offloaded` adds what a backup of the optimizer's step would copy from host memory.
        """
        placement = self.model.param_placement
        pending = [tensor.grad for tensor in placement.local.values()]
        state, device = list(self._optimizer_state().values()), self.context.device
        return bytes_in([placement.stored(), pending], device) + bytes_in(state, None if with_offloaded else device)

    def modules(self) -> nn.ModuleDict:
        """Return this rank's modules, and the tensors that it holds outside them, under the unsplit model's names."""
        root, tensors, placement = self.model.front.root, self.model.tensors, self.model.param_placement
        view, by_name = RankModules(root), dict(root.named_modules(remove_duplicate=False))
        for stage in self.partition.stages:
            for position in self.plan.stages[stage.index]:
                name = self.plan.units[position].name.partition("#")[0]  # a module's later calls have numbers
                if name in by_name:
                    private.child_table(view)[name] = by_name[name]
        inside = {name for module in view.values() for name in tensors.within(module)}
        for name in [*placement.held, *placement.parameters]:
            if name not in inside:
                table: Any = private.parameter_table if name in tensors.parameters else private.buffer_table
                table(view)[name] = tensors[name]
        return view
