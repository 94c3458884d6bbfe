"""Start the `sw.Pipeline`s behind one pipe, and choose the same one in every process for each call.

A FairScale program manages its layers itself: it moves them, sets their mode, hooks them and steps their optimizer, and
they may call collectives. So a pipeline never sees the layers. They run under plain autograd, which also makes a single
chunk equal the unsplit model bit for bit. The pipeline schedules, transfers and recomputes. It sees only the parameters
that several stages use, so that it sums their gradients.
"""

import itertools
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

import stagewise as sw
from stagewise.compat import nodes
from stagewise.compat.fairscale.checkpointing import MODES, checked_mode
from stagewise.compat.fairscale.chunks import checked_count, tensors_of
from stagewise.compat.fairscale.multiprocess.layout import Partition
from stagewise.compat.fairscale.multiprocess.skips import Key, call_with_skips, open_skips
from stagewise.compat.fairscale.seeds import seed_of
from stagewise.compat.nested import map_tensors
from stagewise.compat.pipelining.ties import find_ties, tied_parameters
from stagewise.compat.resident import lazy

logger = logging.getLogger(__name__)


class Settings(NamedTuple):
    """Says how one call of a pipe runs."""

    chunks: int
    checkpoint: str
    waits_for_backward: bool


class Stage(NamedTuple):
    """One visit of a local partition, with the skip connections that come from earlier stages and go to later ones."""

    layers: Any
    pops: list[Key]
    stashes: list[Key]

    def run(self, value: Any, popped: tuple[Any, ...], device: torch.device) -> tuple[Any, ...]:
        """Move the inputs to `device` and run the layers. Return their result, followed by what they stashed."""
        value, popped = map_tensors(lambda tensor: tensor.to(device), (value, popped))
        skip_table = dict(zip(self.pops, popped, strict=True))
        value = call_with_skips(self.layers, value, skip_table)
        tensors_of(value)  # This raises TypeError if the layers returned anything but tensors.
        return value, *(skip_table[key] for key in self.stashes)


class Driver:
    """Owns a pipe's pipelines. Each starts at its first use, since a program moves the layers after construction.

    Their model is an `sw.Graph` with one node for each entry of the route. Its inputs are a microbatch's index and the
    number of microbatches. A node gets `(microbatch, count, value, *popped)` and returns `(value, *stashed)`, where
    `value` is the previous node's result, or None at the first node.
    """

    def __init__(self, route: list[Partition], local: Mapping[Partition, nn.Sequential], processes: list[int]) -> None:
        """`local` has this process's built partitions. Nothing is kept of the others, so their layers can be freed."""
        self.processes = processes
        self.modules = list(local.values())
        self.stages: dict[int, Stage] = {}
        self._ranks = [partition.rank for partition in route]
        self._serials = itertools.count()
        self._pipelines: dict[tuple[int, str], sw.Pipeline] = {}
        self._control: sw.Pipeline | None = None
        """The settings travel through this pipeline, because `on_ranks` would end the open steps of the others."""
        visible = {partition: partition.built_layers() for partition in route}
        ties = dict(zip(visible, find_ties(list(visible.values())), strict=True))
        self.shares_weights = len(route) > len(processes) or any(ties.values())
        self._nodes: dict[int, nodes.Node] = {}
        self._graph = graph = sw.Graph()
        inputs = graph.input(), graph.input()
        value = None
        in_flight: dict[Key, Any] = {}
        for index, partition in enumerate(route):
            pops, stashes = open_skips(visible[partition])
            popped = {key: in_flight.pop(key) for key in pops if key in in_flight}
            if partition in local:
                tied = tied_parameters(ties[partition], visible[partition])
                shared = local[partition].parameters() if route.count(partition) > 1 else tied.values()
                self._nodes[index] = nodes.Node(index, nn.ParameterList(shared), tied)
                self.stages[index] = Stage(local[partition], list(popped), stashes)
            layer = lazy(self._nodes.get(index))
            value, *stashed = graph.add(layer, *inputs, value, *popped.values(), outputs=1 + len(stashes))
            in_flight.update(zip(stashes, stashed, strict=True))
        graph.output(value)

    def agree(self, own: Settings) -> Settings:
        """Return the settings of all stages: the first one's `chunks`, and the most recomputation that any asks for.

        The program may set each process's pipe differently, but a pipeline's options must be the same everywhere.
        """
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
            self._pipelines[key] = self.start(device=device, schedule=self._schedule(chunks), recompute=checkpoint)
        return self._pipelines[key]

    def start(self, **options: Any) -> sw.Pipeline:
        """Start a new pipeline on the graph."""
        return self._start(self._graph, len(self._ranks), seed=seed_of(next(self._serials)), **options)

    def _start(self, model: Any, stages: int, **options: Any) -> sw.Pipeline:
        return nodes.start(model, stages, ranks=len(self.processes), processes=self.processes, data="ends", **options)

    def _schedule(self, chunks: int) -> sw.Schedule:
        """Return a schedule that runs all forwards, and then all backwards in reverse order.

        The schedule also places the stages. Placing the graph's nodes with `rank=` would merge neighbouring nodes into
        one stage, and so change the order in which a reused layer's gradients are summed.
        """
        forwards = [("F", stage, microbatch) for stage in range(len(self._ranks)) for microbatch in range(chunks)]
        backwards = [("BW", stage, microbatch) for _, stage, microbatch in reversed(forwards)]
        orders: list[list[tuple[str, int, int]]] = [[] for _ in self.processes]
        for kind, stage, microbatch in forwards + backwards:
            orders[self._ranks[stage]].append((kind, stage, microbatch))
        return sw.Schedule(orders)
