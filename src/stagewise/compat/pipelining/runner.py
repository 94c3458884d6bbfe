"""Run one process's stages on an `sw.Pipeline`, whose batch only says how many microbatches there are."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import stagewise as sw
from stagewise.compat import nodes
from stagewise.compat.ambient import Autocast
from stagewise.compat.pipelining import ties, wrappers
from stagewise.compat.pipelining.stage import Stage
from stagewise.compat.resident import lazy

logger = logging.getLogger(__name__)

Forward = Callable[[Stage, nn.Module, int, Any], Any]
"""This takes a stage, its unwrapped module, a microbatch's index and what has arrived, and returns what is sent on."""


class _Replaced(sw.ConfigError):
    """A process has another `submod` than its runner. The pipeline raises this in all, so that all start anew."""


class Runner:
    """Owns the pipeline on which this process's stages run under one schedule. All processes create it together.

    It does not refer to the stages, which keep it, so that dropping them closes the pipeline at once.
    """

    def __init__(self, stages: Sequence[Stage], schedule: sw.Schedule) -> None:
        logger.debug("Starting a pipeline for %s microbatches", schedule.microbatches)
        first = stages[0]
        self.has_trained = False
        self._microbatches = range(schedule.microbatches)
        self._submods = [stage.submod for stage in stages]
        modules = {stage.stage_index: wrappers.unwrap(stage.submod, stage.stage_index) for stage in stages}
        self._ties = first.pipe_info.ties if first.pipe_info else [{}] * first.num_stages
        self._copies = ties.LocalCopies(self._ties, modules)
        with self._copies.retied():
            local = {}
            for index, module in modules.items():
                if any(parameter.is_meta for parameter in module.parameters()):
                    raise sw.ConfigError(f"Stage {index} is on the meta device. Give it weights before the first step.")
                local[index] = nodes.Node(index, module, ties.tied_parameters(self._ties[index], module))
            self._pipeline = nodes.start(
                [lazy(local.get(index)) for index in range(first.num_stages)],
                first.num_stages,
                schedule=schedule,
                recompute="never",
                device=first.device,
                processes=dist.get_process_group_ranks(first.group),
                seed=torch.initial_seed(),
            )
        ties.warn_of_lost_ties(self._pipeline)

    def run(self, stages: Sequence[Stage], forward: Forward, training: bool) -> None:
        """Run one step, in which the pipeline calls `forward` for each of this process's stages and microbatches."""
        is_replaced = self._submods != [stage.submod for stage in stages]
        has_trained = any(runner.has_trained for runner in stages[0]._stagewise_runners.values())
        # Every schedule runs a stage's forwards in the order of the microbatches.
        progress = {stage.stage_index: (stage, iter(self._microbatches)) for stage in stages}
        autocast = Autocast()

        def visit(node: nodes.Node, received: Any) -> Any:
            if is_replaced:
                raise _Replaced("A stage's submod has been replaced.")
            stage, microbatches = progress[node.index]
            node.vary_draws()
            with autocast.resumed():
                return forward(stage, node.module, next(microbatches), received)

        ddp_wrappers = [submod for submod in self._submods if isinstance(submod, DistributedDataParallel)]
        for wrapper in ddp_wrappers:
            wrappers.broadcast_buffers(wrapper)
        with nodes.visiting(visit), self._copies.retied():
            if has_trained and any(self._ties):
                # Each process clips and updates by itself, so the copies of a tied weight may have drifted apart.
                # Any `on_ranks` call gives them the first holder's value.
                self._pipeline.on_ranks(lambda *_: None)
            if training:
                self._pipeline.forward_backward(sw.Microbatches(self._microbatches))
            else:
                self._pipeline.eval_step(sw.Microbatches(self._microbatches))
        self._copies.sync_copies()
        for wrapper in ddp_wrappers:
            if training and wrapper.require_backward_grad_sync:
                wrappers.average_gradients(wrapper)
        self.has_trained |= training


def run(stages: Sequence[Stage], schedule: sw.Schedule, forward: Forward, training: bool) -> None:
    """Run a step on the stages' runner for `schedule`.

    A runner starts at its first step, because until then a program may wrap a stage's module or give it weights.
    """
    runners = stages[0]._stagewise_runners
    if schedule in runners:
        with contextlib.suppress(_Replaced):
            runners[schedule].run(stages, forward, training)
            return
    runners[schedule] = Runner(stages, schedule)
    runners[schedule].run(stages, forward, training)
