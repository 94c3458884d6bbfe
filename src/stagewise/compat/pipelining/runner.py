"""Run one process's stages on a pipeline, in place.

Each process has its own modules and passes its own arguments, so the layers read those from the `Step`. The pipeline's
batch only says how many microbatches there are.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import stagewise as sw
from stagewise.compat.ambient import Autocast
from stagewise.compat.pipelining import ties, wrappers
from stagewise.compat.pipelining.microbatch import cut, detached
from stagewise.compat.pipelining.resident import Resident, weighted
from stagewise.compat.pipelining.stage import Stage


@dataclass
class Step:
    """What one process gives to a step, and what it gets."""

    count: int
    inputs: Callable[[], tuple[list[tuple[Any, ...]], list[dict[str, Any]]]]
    """Cuts the arguments. The stages call it, so that a batch which cannot be cut fails in every process."""
    target: Any
    loss_fn: Callable[[Any, Any], Tensor] | None
    training: bool
    summed: bool
    keeps_outputs: bool
    outputs: list[Any] = field(default_factory=list)
    losses: list[Tensor] = field(default_factory=list)

    @functools.cached_property
    def arguments(self) -> tuple[list[tuple[Any, ...]], list[dict[str, Any]]]:
        return self.inputs()

    @functools.cached_property
    def targets(self) -> list[Any]:
        return cut(self.target, self.count)

    def finish(self, microbatch: int, output: Any) -> Tensor:
        """Keep what the caller wants of the last stage's output, and return what is to be differentiated."""
        if self.keeps_outputs:
            self.outputs.append(detached(output))
        if self.loss_fn is not None:
            loss = self.loss_fn(output, self.targets[microbatch])
            self.losses.append(detached(loss))
            if self.training:
                return weighted(loss, self.count if self.summed else 1)
        return torch.zeros(())


class _Layer(Resident):
    def __init__(self, stage: Stage) -> None:
        super().__init__(wrappers.bare(stage.submod, stage.stage_index))
        self._stage = copy.copy(stage)
        self._stage.runners = {}  # with no cycle, dropping the stage closes the pipeline at once

    @contextlib.contextmanager
    def taking(self, step: Step, autocast: Autocast) -> Iterator[None]:
        self._work = step, iter(range(step.count)), autocast
        try:
            yield
        finally:
            del self._work

    def forward(self, received: Any) -> Any:
        stage, (step, microbatches, autocast) = self._stage, self._work
        microbatch, (args, kwargs) = next(microbatches), step.arguments  # every schedule runs its forwards in order
        self.vary_draws()
        with autocast.resumed():
            result = stage.run(self.module, args[microbatch] if stage.is_first else received, kwargs[microbatch])
            return step.finish(microbatch, result) if stage.is_last else result


class Runner:
    def __init__(self, stages: Sequence[Stage], schedule: sw.Schedule) -> None:
        first = stages[0]
        self._layers = {stage.stage_index: _Layer(stage) for stage in stages}
        self._wrapped = [stage.submod for stage in stages if isinstance(stage.submod, DistributedDataParallel)]
        self._ties = ties.Shared(first.ties, {index: layer.module for index, layer in self._layers.items()})
        if empty := [i for i, layer in self._layers.items() if any(own.is_meta for own in layer.parameters())]:
            raise sw.ConfigError(f"Stage {empty[0]} is on the meta device. Give it weights before the first step.")
        # What the factories refer to, the pipeline takes for common to all processes: so the ties, and not the layers.
        factory = functools.partial(_layer, weakref.ref(self), self._ties.parameters)
        with self._ties.as_one():
            self._pipeline = sw.Pipeline(
                [sw.Lazy(functools.partial(factory, index)) for index in range(schedule.stages)],
                split=[1] * schedule.stages,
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
        for wrapper in self._wrapped:
            wrappers.share_buffers(wrapper)
        with contextlib.ExitStack() as stack:
            stack.enter_context((autocast := Autocast()).lifted())
            stack.enter_context(self._ties.as_one())
            for layer in self._layers.values():
                stack.enter_context(layer.taking(step, autocast))
            if has_trained and self._ties.parameters:
                # Each process's own clipping or optimizer may have let replicas drift. This resets them to the first.
                self._pipeline.on_ranks(lambda *_: None)
            call = self._pipeline.forward_backward if step.training else self._pipeline.eval_step
            call(sw.Microbatches(range(step.count)))
        self._ties.hand_round()
        for wrapper in self._wrapped if step.training else ():
            if wrapper.require_backward_grad_sync:
                wrappers.average_gradients(wrapper)


def _layer(runner: Callable[[], Any], tied: list[nn.Parameter], index: int) -> nn.Module:
    return runner()._layers[index]
