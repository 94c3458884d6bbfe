"""The `sw.Pipeline` behind an engine.

The pipeline spans the topology's "pipe" and "data" axes. If there is a "model" axis, each tensor-parallel rank has a
pipeline of its own, and the program's layers communicate between those.
"""

import collections
import functools
import logging
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

import stagewise as sw
from stagewise.compat.deepspeed.config.settings import Config
from stagewise.compat.deepspeed.execution.stage import EXHAUSTED, LocalBatch, StageLayer
from stagewise.compat.deepspeed.execution.weights import Weights
from stagewise.compat.deepspeed.execution.wrapper import publish
from stagewise.compat.deepspeed.model.dualpipev import DualPipeVModule
from stagewise.compat.deepspeed.model.module import PipelineModule
from stagewise.compat.deepspeed.model.ties import ties_of

logger = logging.getLogger(__name__)

_PRECISIONS: dict[torch.dtype | None, str] = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_TIMEOUT = 1800
"""The seconds that DeepSpeed's processes wait for each other. A forward includes loading its data, and compiling."""


class StepSummary(NamedTuple):
    """The outcome of a training step, which is the same in every process of a pipeline."""

    loss: float
    grad_norm: float | None
    skipped: bool
    metrics: dict[str, float]


class Driver:
    """Runs an engine's batches on a pipeline that has one layer for each stage, and trains the module in place."""

    def __init__(
        self, module: PipelineModule, optimizer: Optimizer | None, config: Config, device: torch.device, seed: int
    ) -> None:
        self.module = module
        self.given_optimizer = optimizer
        # An engine without an optimizer can still evaluate, and a stage that trains nothing may have an empty one.
        if optimizer is None or not optimizer.param_groups:
            optimizer = torch.optim.SGD([{"params": []}])
        self.optimizer = optimizer
        self.config = config
        self.device = device
        self.grid = grid = module.mpu()
        if grid.dp.size > 1:
            for parameter in module.parameters():
                dist.broadcast(parameter.detach(), grid.dp.global_ranks[0], grid.dp.process_group)
        self._whole_groups = [(group, group["params"]) for group in optimizer.param_groups]
        self.weights = Weights(module, optimizer, config)
        self.sharded = config.zero_stage > 0 and grid.dp.size > 1
        if config.zero_stage and not self.sharded:
            logger.info("ZeRO shards nothing, since there is only one replica.")
        self._layers = [StageLayer(tree, phase) for phase, tree in enumerate(self.weights.trees)]
        # The pipeline takes every module and parameter that a factory refers to as common to all processes. That is
        # right for the tied weights, but not for this process's stages, which weak references therefore hide.
        tied_weights = self._tied_weights()
        factories = [functools.partial(_existing_layer, weakref.ref(layer), tied_weights) for layer in self._layers]
        layers = [sw.Lazy(factory) for factory in factories for _ in range(grid.pp.size)]
        self.pipe = sw.Pipeline(
            layers,
            ranks=grid.pp.size,
            replicas=grid.dp.size,
            processes=[process for stage in range(grid.pp.size) for process in self._replicas_of(stage)],
            shard="optimizer" if self.sharded else None,
            microbatches=config.microbatches,
            schedule="dualpipe_v" if isinstance(module, DualPipeVModule) else "1f1b",
            split=[1] * len(layers),
            recompute="never",
            offload="optimizer" if config.offload_optimizer else "auto",
            survey=False,
            loss_fn=self._layers[-1].loss,
            optimizer=lambda _: optimizer,
            clip_norm=config.clip_norm if config.clip_norm and grid.tp.size == 1 else None,
            precision=_PRECISIONS.get(config.dtype),
            loss_scale=config.loss_scale,
            copy=False,
            data="replica",
            device=device,
            launch="torchrun",
            seed=seed,
            timeout=_TIMEOUT,
        )
        self.publish_loss_scale()

    def train(self, batch: LocalBatch) -> StepSummary:
        """Run forward, backward and the optimizer's step."""
        step = self._plain_step if self.grid.tp.size == 1 else self._tensor_parallel_step
        summary = self._run(step, batch)
        self.publish_loss_scale(summary.skipped)
        return summary

    def evaluate(self, batch: LocalBatch) -> None:
        """Run the microbatches without gradients. The last stage's `batch` collects the results."""
        self._run(self.pipe.eval_step, batch)

    def publish_loss_scale(self, overflow: bool = False) -> None:
        publish(self.optimizer, self.config, self.pipe.loss_scale, overflow)

    def with_optimizer(self, optimizer: Optimizer | None, seed: int) -> "Driver":
        """End this driver, and return one that goes on from its master weights. All processes must call this."""
        masters = self.masters()
        self.pipe.close()
        for group, parameters in self._whole_groups:  # The program may come back to this optimizer.
            group["params"] = parameters
        successor = Driver(self.module, optimizer, self.config, self.device, seed)
        # The program may have put another parameter under a name.
        old, new = self.weights.parameters, successor.weights.parameters
        masters = {name: master for name, master in masters.items() if new.get(name) is old[name]}
        successor.on_masters(lambda: successor.write_masters(masters))
        return successor

    def owned_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the name and tensor of each weight that this process's optimizer updates.

        A tied weight is updated on its first stage only. Under ZeRO, each replica updates only its shard.
        """
        in_optimizer = {parameter for group in self.optimizer.param_groups for parameter in group["params"]}
        return ((name, tensor) for name, tensor in self.weights.parameters.items() if tensor in in_optimizer)

    def on_masters(self, function: Callable[[], None]) -> None:
        """Call `function` while the `owned_weights` are as the optimizer's step sees them. All processes must."""
        if self.config.dtype or self.config.offload_optimizer:
            self.pipe.on_ranks(lambda *_: function(), masters=True)
        else:
            function()

    def masters(self) -> dict[str, Tensor]:
        """Return the fp32 masters of the `owned_weights` that have one. All processes must call this."""
        narrow = {name: tensor for name, tensor in self.owned_weights() if tensor.dtype == self.config.dtype}
        masters: dict[str, Tensor] = {}
        self.on_masters(lambda: masters.update({name: t.data for name, t in narrow.items() if t.itemsize == 4}))
        return masters

    def write_masters(self, masters: dict[str, Tensor]) -> None:
        """Copy in those of `masters` that belong to this process's weights. Call this within `on_masters`."""
        for name in masters.keys() & self.weights.parameters.keys():
            self.weights.parameters[name].data.copy_(masters[name].detach())

    def _run(self, step: Callable[..., Any], batch: LocalBatch) -> Any:
        """Call `step` with the microbatches' indices as both input and target. stage.py explains why."""
        indices = sw.Microbatches(list(range(batch.count)))
        for layer in self._layers:
            layer.batch = batch
        try:
            with batch.autocast.lifted():
                return step(indices, target=indices)
        except sw.RankError as error:
            # The first stage may have read further than the last. If the program goes on, they must be level again.
            with batch.generators.resumed():
                batch.read(batch.count)
            # A program expects its iterator's own exception. Other processes recognize the data's end by the text.
            if batch.failure and not isinstance(batch.failure, StopIteration):
                raise batch.failure from None
            if EXHAUSTED in str(error):
                raise StopIteration(EXHAUSTED) from None
            raise
        finally:
            batch.generators.hand_back()
            for layer in self._layers:
                del layer.batch

    def _plain_step(self, *args: Any, **kwargs: Any) -> StepSummary:
        result = self.pipe.train_step(*args, **kwargs)
        return StepSummary(result.loss, result.grad_norm, result.skipped, result.metrics)

    def _tensor_parallel_step(self, *args: Any, **kwargs: Any) -> StepSummary:
        """Train as `train_step` does, but clip by one norm over the pipelines of all tensor-parallel ranks."""
        self.pipe.forward_backward(*args, **kwargs)
        norm = self._global_grad_norm()
        if math.isfinite(norm):
            limit = self.config.clip_norm or math.inf
            factor = min(1.0, limit / (norm + 1e-6))
        else:
            factor = math.nan  # This spreads an overflow to every pipeline, so that all of them skip the step.
        for tensor in self.weights.parameters.values():
            if tensor.grad is not None:
                tensor.grad.mul_(factor)
        result = self.pipe.optimizer_step()
        return StepSummary(result.loss, norm, result.skipped, result.metrics)

    def _global_grad_norm(self) -> float:
        """Return the gradient norm over all processes, in which each weight counts once."""
        copies = 1 if self.sharded else self.grid.dp.size
        squares = torch.zeros((), device=self.device)
        for name, tensor in self.owned_weights():
            counts_here = self.grid.tp.rank == 0 or _is_tensor_parallel(self.weights.parameters[name])
            if tensor.grad is not None and counts_here:
                squares += tensor.grad.square().sum() / copies
        dist.all_reduce(squares)
        return math.sqrt(squares)

    def _replicas_of(self, stage: int) -> list[int]:
        """Return the global ranks of the replicas of `stage` that have this process's tensor-parallel rank."""
        return [self.grid.stage_to_global(stage, data=replica) for replica in range(self.grid.dp.size)]

    def _tied_weights(self) -> list[Tensor]:
        """Return each weight that several stages have, with a placeholder for any that this stage lacks."""
        pp = self.grid.pp
        ties = [tie for tie in ties_of(self.module) if len(tie.stages) > 1]
        local = {index: tie.weight(self.module) for index, tie in enumerate(ties) if pp.rank in tie.stages}
        specs = {index: (weight.shape, weight.dtype, weight.requires_grad) for index, weight in local.items()}
        specs_by_stage: list[Any] = [None] * pp.size
        dist.all_gather_object(specs_by_stage, specs, pp.process_group)
        all_specs = collections.ChainMap(*specs_by_stage)
        return [local[index] if index in local else _placeholder(*all_specs[index]) for index in range(len(ties))]


def _existing_layer(reference: Callable[[], Any], tied_weights: list[Tensor]) -> StageLayer:
    """Return this process's stage. `tied_weights` is an argument only so that the factory refers to them."""
    return reference()


def _placeholder(shape: torch.Size, dtype: torch.dtype, requires_grad: bool) -> Tensor:
    """Return a parameter of that shape which takes the memory of a single element."""
    return nn.Parameter(torch.empty((), dtype=dtype).expand(shape), requires_grad)


def _is_tensor_parallel(parameter: Tensor) -> bool:
    """Return whether `parameter` has one of the attributes with which Megatron's layers mark a sharded weight."""
    return any(getattr(parameter, mark, False) for mark in ("model_parallel", "tensor_model_parallel"))
