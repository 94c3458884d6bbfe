"""One rank's part of the model, under the current plan."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import nn

from stagewise import private
from stagewise.errors import listing
from stagewise.model import slicing
from stagewise.model.front import Front
from stagewise.model.randomness import RngKey
from stagewise.model.state.modes import Modes
from stagewise.model.state.tensors import Tensors
from stagewise.model.state.view import RankModules
from stagewise.options import Options
from stagewise.options.loss_scale import LossScale
from stagewise.parallel.context import ParallelContext
from stagewise.parallel.placement import Holders, ParameterPlacement
from stagewise.parallel.sliced_layers import SlicedLayers
from stagewise.parallel.tensor_parallel import TensorParallel
from stagewise.plan.plan import Plan
from stagewise.plan.programs.lowering import Program, Receive, Send
from stagewise.plan.units import Size
from stagewise.results import StepResult
from stagewise.runtime import compiling
from stagewise.runtime.autograd.grad_pool import GradBufferPool
from stagewise.runtime.compiling import Compiler
from stagewise.runtime.cuda_graphs.cache import CudaGraphCache
from stagewise.runtime.engine.stage import Stage, StageRun
from stagewise.runtime.engine.step import StepInputs, StepOutputs
from stagewise.runtime.model_state.checks import StateChecks
from stagewise.runtime.model_state.following import Following
from stagewise.runtime.optim.optimizer import Optimization
from stagewise.runtime.optim.scaler import Scaler
from stagewise.runtime.tracking.attributes import Attributes

if TYPE_CHECKING:
    from stagewise.runtime.steps.streaming import Streaming


class RankState:
    def __init__(self, front: Front, options: Options, context: ParallelContext, plan: Plan, origins: Holders) -> None:
        """`origins` names the ranks that have built tensors of their own; all others are still to be loaded."""
        self.front, self.options, self.context = front, options, context
        self.tensors = Tensors(front.root)
        one_model = not options.copy and options.launch == "inline"
        arguments = front.root, options.tensor_plan, context.tp_size
        styles, slices = slicing.styles(*arguments), TensorParallel(context, self.tensors, slicing.cuts(*arguments))
        self.sliced_layers = SlicedLayers(front.root, styles, slices, context.tp_rank, context.tp_size)
        self.param_placement = ParameterPlacement(
            self.tensors, context, slices, options.shard, not options.copy, one_model
        )
        plan = dataclasses.replace(plan, grid=options.grid())
        self.param_placement.settle(self.param_placement.under(plan) | origins, self.param_placement.owners_under(plan))
        self.scaler = Scaler(options.loss_scale or LossScale()) if options.scales_loss else None
        self.optimization: Optimization | None = None
        self.steps = self.training_calls = self.generations = 0
        self.changes = 0
        """How often the weights have been updated, loaded or given to `on_ranks`."""
        self.streaming: Streaming | None = None
        self.pending = 0
        """Under an asynchronous schedule, the microbatches whose gradients a drain has left without an update."""
        self.last = StepResult(math.nan)
        self.built_lazily = bool(origins)
        self.beyond_torch = True
        self.modes = Modes(front.root, options.keep_eval)
        self._compiler = Compiler(options, context.activity) if options.compile else None
        self.graphs: CudaGraphCache | None = None
        self.throwaways = weakref.WeakSet[nn.Module]()
        """The modules of the model's throwaway copies."""
        self.state_checks = StateChecks(self)
        self.tensors.generators = self.state_checks.generators.current
        self.following = Following(self)
        self.adopt(plan)

    @property
    def microbatches(self) -> int:
        """How many to cut a batch into."""
        return self.options.microbatches if isinstance(self.options.microbatches, int) else self.plan.microbatches

    def adopt(self, plan: Plan) -> None:
        """Follow another plan from now on. Every rank must."""
        optimization = self.optimization
        plan = plan if plan.grid == self.options.grid() else dataclasses.replace(plan, grid=self.options.grid())
        with self.following.from_outside():
            self.param_placement.move(plan, optimization.optimizer.state if optimization else {})
        if optimization:
            optimization.narrow(self.param_placement.updated)
        self.plan, self.slices_agree = plan, False
        self.shared_buffers = {
            name: f"stages {listing(users)}" if len(users) > 1 else f"ranks {listing(plan.holders[name])}"
            for name, users in plan.users.items()
            if name not in self.tensors.parameters and max(len(users), len(plan.holders[name])) > 1
        }
        stages = [stage for stage, ranks in enumerate(plan.stage_ranks) if self.context.pp_rank in ranks]
        self.grad_pool = GradBufferPool(keeping=self.context.dp_size == 1)
        self.pieces = [Stage(self.front, self.tensors, plan, stage, self.grad_pool) for stage in stages]
        self.program = functools.lru_cache(32)(functools.partial(_program, plan, self.context.pp_rank))
        self.halves = functools.lru_cache(8)(functools.partial(_halves, plan, self.context.pp_rank))
        if self._compiler:
            self._compiler.adopt(self.pieces)
        self.remark("compile", compiling.remarks(plan, self.front.layer, self.options) if self._compiler else ())
        if self.options.cuda_graphs:
            self.graphs = CudaGraphCache(self.pieces, self.stage, self.options, self.context, self.param_placement)
        self.remark("cuda_graphs", self.graphs.remarks() if self.graphs else ())

    def remark(self, option: str, remarks: Iterable[str]) -> None:
        """Replace what the plan says about an option."""
        start = f"With {option}=True, "
        new = [start + remark for remark in remarks]
        if new != [remark for remark in self.plan.remarks if remark.startswith(start)]:
            others = [remark for remark in self.plan.remarks if not remark.startswith(start)]
            self.plan = dataclasses.replace(self.plan, remarks=(*others, *new))

    def stage(
        self, piece: Stage, step_inputs: StepInputs, step_outputs: StepOutputs, attributes: Attributes
    ) -> StageRun:
        return (self._compiler.stage if self._compiler else StageRun)(
            piece, step_inputs, step_outputs, attributes, self.options
        )

    def tie(self, names: list[str], stage: int) -> None:
        """Let a stage use more tensors."""
        units, first = list(self.plan.units), self.plan.stages[stage].start
        units[first] = dataclasses.replace(units[first], tensors=units[first].tensors | self.whole_sizes(names))
        self.adopt(dataclasses.replace(self.plan, units=tuple(units)))

    def whole_sizes(self, names: Iterable[str]) -> dict[str, Size]:
        """Return the tensors' sizes as a plan knows them, which is before they are sliced."""
        sizes = self.tensors.sizes(names)
        for name in sizes.keys() & self.param_placement.tensor_parallel.cuts:
            parameters, size, trained = sizes[name]
            sizes[name] = Size(parameters * self.context.tp_size, size * self.context.tp_size, trained)
        return sizes

    def rng_key(self, replica: int | None = None) -> RngKey:
        replica = self.context.dp_rank if replica is None else replica
        return RngKey((self.options.seed, self.training_calls, replica), self.context.device, self.beyond_torch)

    def set_mode(self, training: bool) -> None:
        self.front.check_mode(training)
        self.modes.set(training)

    def modules(self) -> nn.ModuleDict:
        """This rank's modules, and what it holds outside them, under the unsplit model's names."""
        view, paths = RankModules(self.front.root), dict(self.front.root.named_modules(remove_duplicate=False))
        for position in (position for piece in self.pieces for position in self.plan.stages[piece.index]):
            if (name := self.plan.units[position].name.partition("#")[0]) in paths:
                private.child_table(view)[name] = paths[name]
        inside = {name for module in view.values() for name in self.tensors.within(module)}
        for name in (
            name for name in [*self.param_placement.held, *self.param_placement.parameters] if name not in inside
        ):
            table: Any = private.parameter_table if name in self.tensors.parameters else private.buffer_table
            table(view)[name] = self.tensors[name]
        return view


def _program(plan: Plan, rank: int, microbatches: int, backward: bool) -> Program:
    return plan.programs(microbatches, backward)[rank]


def _halves(plan: Plan, rank: int, microbatches: int) -> tuple[Program, Program]:
    """Return all forwards and all backwards. No forward waits for a backward, so each half needs no buffering."""
    forwards, backwards = [], []
    for step in dataclasses.replace(plan, schedule="gpipe", tuned=None).programs(microbatches)[rank]:
        if isinstance(step, Send | Receive):
            is_forward = step.transfer.source < step.transfer.target
        else:
            is_forward = step.action.kind == "F"
        if is_forward:
            forwards.append(step)
        else:
            backwards.append(step)
    return forwards, backwards
