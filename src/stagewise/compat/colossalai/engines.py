"""The engines. One process drives them, and each starts its own workers."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import stagewise as sw
from stagewise.compat.colossalai import worker
from stagewise.compat.colossalai.ties import Ties
from stagewise.compat.pipelining.microbatch import leaves, map_leaves


class _Engine(nn.Module):
    """A wrong call raises `AssertionError` wherever it does in the original."""

    _schedules: tuple[str, str]
    """For one stage on each worker, and for several."""

    def __init__(
        self,
        partition_fn: Callable[[int, int, int], nn.Module],
        stage_num: int,
        num_microbatches: int,
        device: str,
        chunk: int = 1,
        criterion: Callable[[Any, Any], Tensor] | None = None,
        metric: Callable[[Any, Any], Any] | None = None,
        checkpoint: bool = False,
        data_process_func: Callable[[int, Any], Any] | None = None,
    ) -> None:
        super().__init__()
        if chunk > 1 and num_microbatches % stage_num:
            raise AssertionError(f"With chunk={chunk}, {num_microbatches=} must be a multiple of {stage_num=}.")
        self.stage_num, self.num_microbatches, self.device, self.chunk = stage_num, num_microbatches, device, chunk
        self._has_optimizer = False
        schedule = sw.make_schedule(
            self._schedules[chunk != 1], stage_num, num_microbatches, laps=None if chunk == 1 else chunk
        )
        recipe = worker.Recipe(partition_fn, chunk, schedule.stages, criterion, metric, data_process_func)
        self._pipeline = sw.Pipeline(
            _chain(recipe),
            split=[1] * recipe.stages,
            schedule=schedule,
            loss_weight=lambda _: 1,
            recompute="always" if checkpoint else "never",
            device=torch.device(device).type,
            launch="local",
            seed=torch.initial_seed(),
            survey=False,
        )
        self._ties = Ties(self._pipeline)

    def forward_backward(self, batch: Any, labels: Any = None, forward_only: bool = False) -> list[tuple[Any, ...]]:
        """A tuple for each output, with each microbatch's value. With a criterion: the losses and the metrics."""
        if labels is not None and not (forward_only or self._has_optimizer):
            raise AssertionError("Training with labels needs an optimizer. Call initialize_optimizer first.")
        rows = _slices(batch, self.num_microbatches)
        inputs = sw.Microbatches(_sliced(batch, own) for own in rows)
        endings = sw.Microbatches((index, len(rows), _sliced(labels, own)) for index, own in enumerate(rows))
        if forward_only:
            self._pipeline.eval_step(inputs, endings)
        else:
            with self._ties.summing():
                self._pipeline.forward_backward(inputs, endings)
            if self._has_optimizer:
                self.step()
        return list(zip(*self._pipeline.on_ranks(worker.results)[-1][: len(rows)], strict=True))

    def initialize_optimizer(self, optimizer_class: Callable[..., torch.optim.Optimizer], **kwargs: Any) -> None:
        """From now on, each training call ends with a step."""
        self._pipeline.on_ranks(functools.partial(worker.make_optimizer, functools.partial(optimizer_class, **kwargs)))
        self._has_optimizer = True

    def step(self) -> None:
        if not self._has_optimizer:
            raise sw.ConfigError("step() needs an optimizer. Call initialize_optimizer first.")
        self._pipeline.on_ranks(worker.step)

    def remote_parameters(self) -> dict[int, list[Tensor]]:
        """Copies, on the CPU, by stage."""
        return self._tensors(gradients=False)

    def remote_grad(self) -> dict[int, list[Tensor]]:
        """As `remote_parameters`, with None for a parameter that has no gradient."""
        return self._tensors(gradients=True)

    def _get_actual_stage_num(self) -> int:
        return self.stage_num * self.chunk

    def _tensors(self, gradients: bool) -> dict[int, list[Tensor]]:
        shares = self._pipeline.on_ranks(functools.partial(worker.tensors, gradients))
        return {stage: shares[stage % self.stage_num][stage] for stage in range(self._get_actual_stage_num())}


class OneFOneBPipelineEngine(_Engine):
    _schedules = "1f1b", "interleaved"


class FillDrainPipelineEngine(_Engine):
    _schedules = "gpipe", "breadth_first"


class ChimeraPipelineEngine(OneFOneBPipelineEngine):
    """Runs 1F1B, which gives the same results with one copy of the model."""

    def __init__(
        self,
        partition_fn: Callable[[int, int, int], nn.Module],
        stage_num: int,
        num_microbatches: int,
        device: str,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(partition_fn, stage_num, num_microbatches, device, 1, *args, **kwargs)


def _chain(recipe: worker.Recipe) -> sw.Graph:
    graph = sw.Graph()
    value, ending = graph.input(), graph.input()
    for stage in range(recipe.stages):
        layer = sw.Lazy(functools.partial(worker.Partition, recipe, stage))
        value = graph.add(layer, value, ending if stage == recipe.stages - 1 else None)
    return graph


def _slices(batch: Any, count: int) -> list[slice]:
    """Equal but for the last. Where that uses up the rows early, there are fewer than `count`, and no empty one."""
    rows = next((len(leaf) for leaf in leaves(_plain(batch)) if isinstance(leaf, Tensor) and leaf.ndim), 0)
    if rows < count:
        raise AssertionError(f"The batch has {rows} rows for {count} microbatches. Give at least one for each.")
    size = math.ceil(rows / count)
    return [slice(start, start + size) for start in range(0, rows, size)]


def _sliced(value: Any, rows: slice) -> Any:
    return map_leaves(lambda x: x.detach()[rows] if isinstance(x, Tensor) and x.ndim else x, _plain(value))


def _plain(value: Any) -> Any:
    """A tokenizer's result is a mapping, but no dict."""
    return dict(value) if isinstance(value, Mapping) else value
