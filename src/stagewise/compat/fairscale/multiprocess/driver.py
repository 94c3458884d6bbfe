"""Start the `sw.Pipeline`s behind one pipe, and choose the same one in every process for each call.

Each process has its own pipe object, whose mode and options the program may set differently. A pipeline's options must
be the same everywhere, so the processes compare their settings before each call.
"""

import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

import stagewise as sw
from stagewise.compat.fairscale.checkpointing import MODES, checked_mode
from stagewise.compat.fairscale.chunks import checked_count
from stagewise.compat.fairscale.multiprocess.calls import visit_current_call
from stagewise.compat.fairscale.multiprocess.layout import Partition
from stagewise.compat.fairscale.multiprocess.nodes import graph_of, schedule_of
from stagewise.compat.fairscale.seeds import seed_of

logger = logging.getLogger(__name__)


class Settings(NamedTuple):
    """Says how one call of a pipe runs."""

    chunks: int
    checkpoint: str
    waits_for_backward: bool


class Driver:
    """Owns a pipe's pipelines. Each starts at its first use, since a program moves the layers after construction."""

    def __init__(self, route: list[Partition], processes: list[int]) -> None:
        self.route = route
        self.shares_weights = len(route) > len(processes) or any(partition.ties for partition in route)
        for partition in route:
            if partition.module is None:  # Otherwise the other stages' layers would stay in memory.
                partition.ties.clear()
            partition.layers.clear()
        self.processes = processes
        self._serials = itertools.count()
        self._pipelines: dict[tuple[int, str], sw.Pipeline] = {}
        self._control: sw.Pipeline | None = None
        """The settings travel through this pipeline, because `on_ranks` would end the open steps of the others."""

    def agree(self, own: Settings) -> Settings:
        """Return the settings of all stages: the first one's `chunks`, and the most recomputation that any asks for."""
        if self._control is None:
            layers = [nn.Identity() for _ in self.processes]
            self._control = self._start(layers, len(layers), schedule="gpipe", device="cpu", seed=0)
        by_stage: list[Settings] = self._control.on_ranks(lambda *_: own)
        waiting = [stage for stage, settings in enumerate(by_stage) if settings.waits_for_backward]
        if 0 < len(waiting) < len(by_stage):
            raise sw.ConfigError(
                f"Only the stages {waiting} are in train mode with gradients enabled. In the asynchronous style, that "
                "decides whether a stage runs a backward, so it must be the same in all. To switch one stage's dropout "
                "off, call pipe.partition.eval() there. To freeze it, call pipe.requires_grad_(False)."
            )
        checkpoint = max((checked_mode(settings.checkpoint) for settings in by_stage), key=MODES.index)
        return own._replace(chunks=checked_count(by_stage[0].chunks), checkpoint=checkpoint)

    def pipeline_for(self, settings: Settings, device: torch.device) -> sw.Pipeline:
        """Return the pipeline that runs a `Call` with these settings."""
        key = chunks, checkpoint = settings.chunks, settings.checkpoint
        if key not in self._pipelines:
            logger.debug("Starting a pipeline for checkpoint=%r and chunks=%s", checkpoint, chunks)
            schedule = schedule_of(self.route, chunks)
            self._pipelines[key] = self.start(visit_current_call, device, schedule=schedule, recompute=checkpoint)
        return self._pipelines[key]

    def start(self, visit: Callable[..., Any], device: torch.device, **options: Any) -> sw.Pipeline:
        """Start a new pipeline whose stages call `visit`."""
        graph, nodes = graph_of(self.route, visit)
        return self._start(graph, len(nodes), device=device, seed=seed_of(next(self._serials)), **options)

    def _start(self, model: nn.Module | Sequence[nn.Module], stages: int, **options: Any) -> sw.Pipeline:
        return sw.Pipeline(
            model,
            split=[1] * stages,
            ranks=len(self.processes),
            processes=self.processes,
            launch="torchrun",
            data="ends",
            copy=False,
            survey=False,
            **options,
        )
