"""Run one process's stages on an `sw.Pipeline`, which trains their modules in place.

Each process has different modules and passes different arguments, so the layers read their arguments from the `Step`.
The pipeline's batch only says how many microbatches there are.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import stagewise as sw
from stagewise.compat.ambient import Autocast
from stagewise.compat.nested import map_tensors
from stagewise.compat.pipelining import ties, wrappers
from stagewise.compat.pipelining.microbatch import split_value
from stagewise.compat.pipelining.partition import tied_parameters
from stagewise.compat.pipelining.stage import Stage, TracedStage
from stagewise.compat.resident import Resident, lazy, weighted

logger = logging.getLogger(__name__)

Arguments = tuple[list[tuple[Any, ...]], list[dict[str, Any]]]
"""These are each microbatch's positional arguments, and each one's keywords."""


@dataclass
class Step:
    """Holds one process's arguments for one step, and collects the outputs and losses of its microbatches."""

    count: int
    split_arguments: Callable[[], Arguments]
    """The stages call this inside the pipeline, so that a batch that cannot be cut fails in every process."""
    target: Any
    loss_fn: Callable[..., Tensor] | None
    loss_kwargs: dict[str, Any] | None
    training: bool
    sums_gradients: bool
    keeps_outputs: bool
    has_new_modules: bool = False
    outputs: list[Any] = field(default_factory=list)
    losses: list[Tensor] = field(default_factory=list)

    @functools.cached_property
    def arguments(self) -> Arguments:
        return self.split_arguments()

    @functools.cached_property
    def targets(self) -> list[Any]:
        return split_value(self.target, self.count)

    def finish(self, microbatch: int, output: Any) -> Tensor:
        """Record the last stage's output and loss. Return the loss for the backward, or zero in an evaluation."""
        if self.keeps_outputs:
            self.outputs.append(map_tensors(Tensor.detach, output))
        if self.loss_fn is not None:
            keywords = () if self.loss_kwargs is None else (self.loss_kwargs,)  # An override may not take them.
            loss = self.loss_fn(output, self.targets[microbatch], *keywords)
            self.losses.append(map_tensors(Tensor.detach, loss))
            if self.training:
                return weighted(loss, self.count if self.sums_gradients else 1)
        return torch.zeros(())


class _Replaced(sw.ConfigError):
    """A process has another `submod` than its runner. The pipeline raises this in all, so that all start anew."""


class _StageLayer(Resident):
    """Presents one of the program's stages to the pipeline as a layer.

    It does not refer to the stage, which keeps the runner, so that dropping the stage closes the pipeline at once.
    """

    def __init__(self, stage: Stage) -> None:
        super().__init__(wrappers.unwrap(stage.submod, stage.stage_index))
        self._index = stage.stage_index
        self._is_last = stage.is_last
        self._info = stage.pipe_info if isinstance(stage, TracedStage) else None

    def ties(self) -> dict[Hashable, nn.Parameter]:
        return tied_parameters(self._info.ties if self._info else (), self._index, self.module)

    @contextlib.contextmanager
    def running(self, step: Step, autocast: Autocast) -> Iterator[None]:
        """Let the forwards in this context take their arguments from `step`, and run under the caller's autocast."""
        self._current = step, iter(range(step.count)), autocast
        try:
            yield
        finally:
            del self._current

    def forward(self, received: Any) -> Any:
        step, microbatches, autocast = self._current
        if step.has_new_modules:
            raise _Replaced("A stage's submod has been replaced.")
        microbatch = next(microbatches)  # Every schedule runs a stage's forwards in the order of the microbatches.
        args, kwargs = step.arguments
        if self._index == 0:
            received = args[microbatch]
        self.vary_draws()
        with autocast.resumed():
            if self._info:
                result = self._info.run_stage(self._index, self.module, received, kwargs[microbatch])
            else:
                result = self.module(*received, **kwargs[microbatch])
            if self._is_last:
                return step.finish(microbatch, result)
        return tuple(result) if type(result) in (tuple, list) else (result,)


class Runner:
    """Owns the pipeline on which this process's stages run under one schedule. All processes create it together."""

    def __init__(self, stages: Sequence[Stage], schedule: sw.Schedule) -> None:
        first = stages[0]
        self._layers = {stage.stage_index: _StageLayer(stage) for stage in stages}
        self.submods = [stage.submod for stage in stages]
        self.has_trained = False
        tied = first.pipe_info.ties if isinstance(first, TracedStage) else []
        self._has_ties = bool(tied)
        self._ddp_wrappers = [stage.submod for stage in stages if isinstance(stage.submod, DistributedDataParallel)]
        self._ties = ties.LocalCopies(tied, {index: layer.module for index, layer in self._layers.items()})
        for index, layer in self._layers.items():
            if any(parameter.is_meta for parameter in layer.parameters()):
                raise sw.ConfigError(f"Stage {index} is on the meta device. Give it weights before the first step.")
        with self._ties.retied():
            self._pipeline = sw.Pipeline(
                [lazy(self._layers.get(index)) for index in range(first.num_stages)],
                split=[1] * first.num_stages,
                schedule=schedule,
                recompute="never",
                copy=False,
                device=first.device,
                launch="torchrun",
                processes=dist.get_process_group_ranks(first.group),
                seed=torch.initial_seed(),
                survey=False,
            )
        ties.warn_of_lost_ties(self._pipeline)

    def run(self, step: Step, has_trained: bool) -> None:
        """Run `step`, which collects the results. `has_trained` says whether an optimizer may have run before."""
        for wrapper in self._ddp_wrappers:
            wrappers.broadcast_buffers(wrapper)
        autocast = Autocast()
        with autocast.lifted(), self._ties.retied(), contextlib.ExitStack() as stack:
            for layer in self._layers.values():
                stack.enter_context(layer.running(step, autocast))
            if has_trained and self._has_ties:
                # Each process clips and updates by itself, so the copies of a tied weight may have drifted apart.
                # Any `on_ranks` call gives them the first holder's value.
                self._pipeline.on_ranks(lambda *_: None)
            batch = sw.Microbatches(range(step.count))
            if step.training:
                self._pipeline.forward_backward(batch)
            else:
                self._pipeline.eval_step(batch)
        self._ties.sync_copies()
        for wrapper in self._ddp_wrappers:
            if step.training and wrapper.require_backward_grad_sync:
                wrappers.average_gradients(wrapper)
        self.has_trained |= step.training


def run(step: Step, stages: Sequence[Stage], schedule: sw.Schedule, key: Hashable) -> None:
    """Run a step on the stages' runner for `schedule`, which `key` identifies.

    A runner starts at its first step, because until then a program may wrap a stage's module or give it weights.
    """
    runners: dict[Hashable, Runner] = stages[0]._stagewise_runners
    has_trained = any(runner.has_trained for runner in runners.values())
    if key in runners:
        step.has_new_modules = runners[key].submods != [stage.submod for stage in stages]
        with contextlib.suppress(_Replaced):
            runners[key].run(step, has_trained)
            return
        step.has_new_modules = False
    logger.debug("Starting a pipeline for the schedule %s", key)
    runners[key] = Runner(stages, schedule)
    runners[key].run(step, has_trained)
