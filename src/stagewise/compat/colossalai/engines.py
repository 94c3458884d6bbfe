"""ColossalAI's pipeline engines. A single process drives an engine, which starts worker processes of its own."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import stagewise as sw
from stagewise.compat.colossalai import worker
from stagewise.compat.nested import leaves, map_leaves
from stagewise.compat.overrides import Guard


class _Engine(nn.Module):
    """Runs the modules that `partition_fn(stage, chunk, stages)` builds, with `chunk` stages on each worker.

    `stage_num` is the number of workers. A wrong call raises `AssertionError` wherever it does in ColossalAI.
    """

    _stagewise_schedules: tuple[str, str]
    """The names of the schedules for one stage on each worker, and for several."""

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
        self.stage_num = stage_num
        self.num_microbatches = num_microbatches
        self.device = device
        self.chunk = chunk
        self.partition_fn = partition_fn
        self.criterion = criterion
        self.metric = metric
        self.checkpoint = checkpoint
        self.data_process_func = data_process_func
        self.optimizer_class: Callable[..., torch.optim.Optimizer] | None = None
        _GUARD.fix(self)
        plain, interleaved = self._stagewise_schedules
        if chunk == 1:
            schedule = sw.make_schedule(plain, stage_num, num_microbatches)
        else:
            schedule = sw.make_schedule(interleaved, stage_num, num_microbatches, laps=chunk)
        recipe = worker.Recipe(partition_fn, chunk, stage_num * chunk, criterion, metric, data_process_func)
        self.__pipeline = sw.Pipeline(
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

    def forward_backward(self, batch: Any, labels: Any = None, forward_only: bool = False) -> list[tuple[Any, ...]]:
        """Run a batch, and end with an optimizer step if it trains and `initialize_optimizer` has been called.

        The result has a tuple for each output of the model, with one value for each microbatch. With a criterion,
        it has two tuples: the losses and the metrics.
        """
        _GUARD.check(self)
        has_optimizer = self.optimizer_class is not None
        if labels is not None and not (forward_only or has_optimizer):
            raise AssertionError("Training with labels needs an optimizer. Call initialize_optimizer first.")
        ranges = _row_ranges(batch, self.num_microbatches)
        inputs = sw.Microbatches([_take_rows(batch, rows) for rows in ranges])
        targets = sw.Microbatches([(index, len(ranges), _take_rows(labels, rows)) for index, rows in enumerate(ranges)])
        if forward_only:
            self.__pipeline.eval_step(inputs, targets)
        else:
            self.__pipeline.forward_backward(inputs, targets)
            if has_optimizer:
                self.step()
        results = self.__pipeline.on_ranks(worker.take_results)[-1]
        return list(zip(*results[: len(ranges)], strict=True))

    def initialize_optimizer(self, optimizer_class: Callable[..., torch.optim.Optimizer], **kwargs: Any) -> None:
        """Make an optimizer in each worker. From now on, every `forward_backward` that trains ends with a step."""
        _GUARD.check(self)
        factory = functools.partial(optimizer_class, **kwargs)
        self.__pipeline.on_ranks(functools.partial(worker.make_optimizer, factory))
        self.optimizer_class = optimizer_class
        _GUARD.fix(self)

    def step(self) -> None:
        """Step every worker's optimizer, and clear the gradients."""
        _GUARD.check(self)
        if self.optimizer_class is None:
            raise sw.ConfigError("step() needs an optimizer. Call initialize_optimizer first.")
        self.__pipeline.on_ranks(worker.step)

    def remote_parameters(self) -> dict[int, list[Tensor]]:
        """Return CPU copies of each stage's parameters, by stage."""
        return self.__fetch_tensors(gradients=False)

    def remote_grad(self) -> dict[int, list[Tensor]]:
        """Return CPU copies of each stage's gradients, by stage, with None for a parameter that has none."""
        return self.__fetch_tensors(gradients=True)

    def _get_actual_stage_num(self) -> int:
        return self.stage_num * self.chunk

    def __fetch_tensors(self, gradients: bool) -> dict[int, list[Tensor]]:
        by_rank = self.__pipeline.on_ranks(functools.partial(worker.copy_tensors, gradients))
        stages = [by_rank[stage % self.stage_num][stage] for stage in range(self._get_actual_stage_num())]
        # Only one worker has a tied weight's gradient.
        tied = {key: tensor for entries in stages for key, tensor in entries if key is not None and tensor is not None}
        return {stage: [tied.get(key, tensor) for key, tensor in entries] for stage, entries in enumerate(stages)}


_GUARD = Guard(
    _Engine,
    unused={
        """get_input_pp_ranks get_output_pp_ranks pp_rank_to_module_partition_id pp_rank_to_rpc_worker_id use_1F1B
        _consume_constraint _create_pp_rank_to_module_partition_id _create_pp_rank_to_rpc_worker_id
        _get_actual_stage_num""": "Place and order the stages with stagewise.Pipeline(model, schedule=...).",
        """pp_rank_to_worker_rref virtual_stage_num worker_type _check_argument _collect_forward_result
        _create_ret_future _ensure_backward _init_worker _reset_worker _set_input _set_labels _subscribe_forward""": (
            "Override forward_backward, or use stagewise.Pipeline(model), whose on_ranks reaches the workers."
        ),
    },
    fixed={
        "checkpoint chunk criterion data_process_func device metric num_microbatches partition_fn stage_num": (
            "Make a new engine, or use stagewise.Pipeline(model), which follows changes to its model and loss."
        ),
        "optimizer_class": "Call initialize_optimizer, or give stagewise.Pipeline optimizer=.",
    },
)


class OneFOneBPipelineEngine(_Engine):
    """Runs the 1F1B schedule, which is interleaved if `chunk` is above 1."""

    _stagewise_schedules = "1f1b", "interleaved"


class FillDrainPipelineEngine(_Engine):
    """Runs all forwards and then all backwards, as GPipe does."""

    _stagewise_schedules = "gpipe", "breadth_first"


class ChimeraPipelineEngine(OneFOneBPipelineEngine):
    """Runs 1F1B in place of Chimera's two pipelines. That gives the same results with one copy of the model."""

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
    """Return a graph in which each partition feeds the next, and the last one also gets the graph's second input."""
    graph = sw.Graph()
    value = graph.input()
    target = graph.input()
    for stage in range(recipe.stages):
        layer = sw.Lazy(functools.partial(worker.Partition, recipe, stage), ties=worker.Partition.ties)
        value = graph.add(layer, value, target if stage == recipe.stages - 1 else None)
    return graph


def _row_ranges(batch: Any, count: int) -> list[slice]:
    """Return the rows of each microbatch. All have the same size, except that the last may be smaller.

    If that uses up the rows early, the result has fewer than `count` entries, so that no microbatch is empty.
    """
    rows = next((len(leaf) for leaf in leaves(_as_dict(batch)) if _has_rows(leaf)), 0)
    if rows < count:
        raise AssertionError(f"The batch has {rows} rows for {count} microbatches. Give at least one for each.")
    size = math.ceil(rows / count)
    return [slice(start, start + size) for start in range(0, rows, size)]


def _take_rows(value: Any, rows: slice) -> Any:
    return map_leaves(lambda leaf: leaf.detach()[rows] if _has_rows(leaf) else leaf, _as_dict(value))


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _as_dict(value: Any) -> Any:
    """Turn a mapping, such as a tokenizer's result, into a dict. Return any other value as it is."""
    return dict(value) if isinstance(value, Mapping) else value
