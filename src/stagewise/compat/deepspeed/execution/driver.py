"""The `sw.Pipeline` behind an engine. With a "model" axis, each slice has a pipeline of its own."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

import stagewise as sw
from stagewise.compat.deepspeed.config.settings import Config
from stagewise.compat.deepspeed.execution.stage import EXHAUSTED, Run, Stage
from stagewise.compat.deepspeed.execution.weights import Weights
from stagewise.compat.deepspeed.model.module import PipelineModule


class Driver:
    def __init__(self, module: PipelineModule, optimizer: Optimizer, config: Config, device: torch.device) -> None:
        self.module, self.optimizer, self.config, self.device = module, optimizer, config, device
        self.grid = grid = module.mpu()
        for parameter in module.parameters() if grid.replicas.size > 1 else ():
            dist.broadcast(parameter.detach(), grid.replicas.ranks[0], grid.replicas.group)
        self.weights = Weights(module, optimizer, config)
        self.sharded = bool(config.zero_stage) and grid.replicas.size > 1
        self._stage = Stage(self.weights.tree)
        # All that a factory refers to counts as common to the processes, which is true of the ties, but not the stage.
        factory = functools.partial(_existing, weakref.ref(self._stage), self._ties())
        self.pipe = sw.Pipeline(
            [sw.Lazy(factory) for _ in grid.stages.ranks],
            ranks=grid.stages.size,
            replicas=grid.replicas.size,
            processes=[process for stage in range(grid.stages.size) for process in self._replicas_of(stage)],
            shard="optimizer" if self.sharded else None,
            microbatches=config.microbatches,
            schedule="1f1b",
            split=[1] * grid.stages.size,
            recompute="never",
            survey=False,
            loss_fn=self._stage.loss,
            optimizer=lambda _: optimizer,
            clip_norm=config.clip_norm if config.clip_norm and grid.slices.size == 1 else None,
            loss_scale=config.loss_scale,
            copy=False,
            data="replica",
            device=device,
            launch="torchrun",
            seed=torch.initial_seed(),
        )
        self.show_scale()

    def train(self, run: Run, count: int) -> Any:
        result = self._call(self.pipe.train_step if self.grid.slices.size == 1 else self._sliced_step, run, count)
        self.weights.round_to_module()
        self.show_scale(result.skipped)
        return result

    def show_scale(self, overflow: bool = False) -> None:
        """Programs read these from the optimizer, which DeepSpeed wraps for 16 bits."""
        if self.config.loss_scale:
            scale = self.pipe.loss_scale
            vars(self.optimizer).update(cur_scale=scale, loss_scale=scale, overflow=overflow)

    def evaluate(self, run: Run, count: int) -> None:
        self._call(self.pipe.eval_step, run, count)

    def updated(self) -> Iterator[tuple[str, Tensor]]:
        """What this process's optimizer updates: a tie on its first stage only, and under ZeRO a share."""
        own = {parameter for group in self.optimizer.param_groups for parameter in group["params"]}
        return ((name, tensor) for name, tensor in self.weights.trained.items() if tensor in own)

    def _call(self, step: Callable[..., Any], run: Run, count: int) -> Any:
        numbers = sw.Microbatches(list(range(count)))
        self._stage.run = run
        try:
            with run.autocast.lifted():
                return step(numbers, target=numbers)
        except sw.RankError as error:
            if run.failure or EXHAUSTED in str(error):
                raise run.failure or StopIteration(EXHAUSTED) from None
            raise
        finally:
            del self._stage.run

    def _sliced_step(self, *args: Any, **kwargs: Any) -> Any:
        """The slices are one model, so they clip by one norm, and all skip a step if one has an overflow."""
        self.pipe.forward_backward(*args, **kwargs)
        squares = torch.zeros((), device=self.device)
        for name, tensor in self.updated():
            if tensor.grad is not None and (
                self.grid.slices.position == 0 or _is_sliced(self.weights.parameters[name])
            ):
                squares += tensor.grad.square().sum() / (1 if self.sharded else self.grid.replicas.size)
        dist.all_reduce(squares)
        norm, limit = math.sqrt(squares), self.config.clip_norm or math.inf
        factor = min(1.0, limit / (norm + 1e-6)) if math.isfinite(norm) else math.nan
        for tensor in self.weights.trained.values():
            if tensor.grad is not None:
                tensor.grad.mul_(factor)
        return dataclasses.replace(self.pipe.optimizer_step(), grad_norm=norm)

    def _replicas_of(self, stage: int) -> list[int]:
        process = self.grid.stage_to_global(stage)
        return next(ranks for ranks in self.grid.topology().groups_along("data") if process in ranks)

    def _ties(self) -> list[Tensor]:
        """The weights that several stages have, with an empty one in place of each that this stage lacks."""
        module, stages = self.module, self.grid.stages
        ties = {i: tie for i, tie in enumerate(module.ties()) if len(tie.stages) > 1}
        own = {i: self.weights.master(module.tied_weight(t)) for i, t in ties.items() if stages.position in t.stages}
        views: list[Any] = [None] * stages.size
        dist.all_gather_object(views, {i: (w.shape, w.dtype, w.requires_grad) for i, w in own.items()}, stages.group)
        return [own[i] if i in own else _hollow(*views[tie.stages[0]][i]) for i, tie in ties.items()]


def _existing(stage: Callable[[], Any], ties: list[Tensor]) -> Stage:
    return stage()


def _hollow(shape: torch.Size, dtype: torch.dtype, requires_grad: bool) -> Tensor:
    return nn.Parameter(torch.empty((), dtype=dtype).expand(shape), requires_grad)


def _is_sliced(parameter: Tensor) -> bool:
    """By the marks that Megatron's layers put on their weights."""
    return any(getattr(parameter, mark, False) for mark in ("model_parallel", "tensor_model_parallel"))
