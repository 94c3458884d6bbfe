"""The `sw.Pipeline` behind an engine.

The pipeline spans the topology's "pipe" and "data" axes. If there is a "model" axis, each tensor-parallel rank has a
pipeline of its own, and the program's layers communicate between those.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

import stagewise as sw
from stagewise.compat.deepspeed.accelerator import local_device
from stagewise.compat.deepspeed.config.settings import Config
from stagewise.compat.deepspeed.data import map_tensors
from stagewise.compat.deepspeed.errors import ConfigAssertionError, NotCoveredError
from stagewise.compat.deepspeed.execution.stage import EXHAUSTED, LocalBatch, StageLayer
from stagewise.compat.deepspeed.execution.weights import Weights
from stagewise.compat.deepspeed.execution.wrapper import publish
from stagewise.compat.deepspeed.model.dualpipev import DualPipeVModule, last_rank
from stagewise.compat.deepspeed.model.module import PipelineModule
from stagewise.compat.resident import lazy

_PRECISIONS: dict[torch.dtype | None, str] = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_TIMEOUT = 1800
"""The seconds that DeepSpeed's processes wait for each other. A forward includes loading its data, and compiling."""


class Driver:
    """Runs an engine's batches on a pipeline that has one layer for each stage, and trains the module in place."""

    def __init__(self, module: PipelineModule, optimizer: Optimizer | None, config: Config, seed: int) -> None:
        self.module = module
        self.given_optimizer = optimizer
        # An engine without an optimizer can still evaluate, and a stage that trains nothing may have an empty one.
        if optimizer is None or not optimizer.param_groups:
            optimizer = torch.optim.SGD([{"params": []}])
        self.optimizer = optimizer
        self.config = config
        self.device = local_device()
        self.grid = grid = module.mpu()
        if grid.dp.size > 1:  # Under ZeRO, the pipeline would start each weight from the replica that owns it.
            for parameter in module.parameters():
                dist.broadcast(parameter.detach(), grid.dp.global_ranks[0], grid.dp.process_group)
        self._whole_groups = [(group, group["params"]) for group in optimizer.param_groups]
        self.weights = Weights(module, optimizer, config)
        self._layers = [StageLayer(tree, phase, self.weights.tied) for phase, tree in enumerate(self.weights.trees)]
        layers = [lazy(layer) for layer in self._layers for _ in range(grid.pp.size)]
        places = itertools.product(range(grid.pp.size), range(grid.dp.size))
        self.pipe = sw.Pipeline(
            layers,
            ranks=grid.pp.size,
            replicas=grid.dp.size,
            processes=[grid.stage_to_global(stage, data=replica) for stage, replica in places],
            shard="optimizer" if config.zero_stage else None,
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
            device=self.device,
            launch="torchrun",
            seed=seed,
            timeout=_TIMEOUT,
        )
        self.publish_loss_scale()

    def check_trainable(self, optimizer: Optimizer | None, dtype: torch.dtype | None) -> None:
        """Refuse the module as it is now, unless `optimizer` can train it with gradients that travel as `dtype`."""
        trained = {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}
        if optimizer is None and trained:
            raise ConfigAssertionError("There is no optimizer. Name one in the configuration, or pass one.")
        known = set(self.weights.parameters.values())
        new = [name for name, weight in trained.items() if weight not in known]
        if new and optimizer is self.given_optimizer:
            raise sw.ConfigError(
                f"The parameter {new[0]} is newer than the engine's optimizer. Assign a new optimizer to "
                "engine.optimizer after adding or replacing parameters."
            )
        if dtype not in (None, torch.float32) and any(weight.dtype != dtype for weight in trained.values()):
            raise NotCoveredError(f"engine.communication_data_type is {dtype}. Give that of the trained weights.")

    def train(self, batch: LocalBatch) -> Any:
        """Run forward, backward and the optimizer's step, and return what `sw.Pipeline.train_step` does."""
        step = self.pipe.train_step if self.grid.tp.size == 1 else self._tensor_parallel_step
        result = self._run(step, batch)
        self.publish_loss_scale(result.skipped)
        return result

    def evaluate(self, batch: LocalBatch, average: bool, broadcast: bool) -> Any:
        """Return the last stage's results or their mean. The other stages get None, unless `broadcast` is set."""
        self._run(self.pipe.eval_step, batch)
        result = None
        if batch.has_last_stage:
            result = self._mean(batch.results) if average else batch.results
        if not broadcast:
            return result
        message = [map_tensors(Tensor.cpu, result)]
        pp = self.grid.pp
        dist.broadcast_object_list(message, pp.global_ranks[last_rank(self.module)], pp.process_group)
        # As in DeepSpeed, the result is in fp32, and a scalar has the shape [1] on the other stages.
        prepare = Tensor.detach if batch.has_last_stage else torch.atleast_1d
        received = map_tensors(lambda tensor: prepare(tensor).to(self.device, torch.float32), message[0])
        return list(received) if isinstance(received, tuple) else received

    def publish_loss_scale(self, overflow: bool = False) -> None:
        publish(self.optimizer, self.config, self.pipe.loss_scale, overflow)

    def with_optimizer(self, optimizer: Optimizer | None, seed: int) -> "Driver":
        """End this driver, and return one that goes on from its master weights. All processes must call this."""
        masters = self.masters()
        self.pipe.close()
        for group, parameters in self._whole_groups:  # The program may come back to this optimizer.
            group["params"] = parameters
        successor = Driver(self.module, optimizer, self.config, seed)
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
            batch.generators.swap()
            for layer in self._layers:
                del layer.batch

    def _mean(self, results: list[Any]) -> Any:
        """Average over microbatches and replicas. Results that are tuples give a list of means."""
        if not isinstance(results[0], Tensor):
            return [self._mean(list(column)) for column in zip(*results, strict=True)]
        mean = (sum(results[1:], results[0]) / (len(results) * self.grid.dp.size)).contiguous()
        if self.grid.dp.size > 1:
            dist.all_reduce(mean, group=self.grid.dp.process_group)
        return mean

    def _tensor_parallel_step(self, *args: Any, **kwargs: Any) -> Any:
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
        return dataclasses.replace(self.pipe.optimizer_step(), grad_norm=norm)

    def _global_grad_norm(self) -> float:
        """Return the gradient norm over all processes, in which each weight counts once."""
        copies = 1 if self.config.zero_stage else self.grid.dp.size
        squares = torch.zeros((), device=self.device)
        for _, tensor in self.owned_weights():
            counts_here = self.grid.tp.rank == 0 or _is_tensor_parallel(tensor)
            if tensor.grad is not None and counts_here:
                squares += tensor.grad.square().sum() / copies
        dist.all_reduce(squares)
        return math.sqrt(squares)


def _is_tensor_parallel(parameter: Tensor) -> bool:
    """Return whether `parameter` has one of the attributes with which Megatron's layers mark a sharded weight."""
    return any(getattr(parameter, mark, False) for mark in ("model_parallel", "tensor_model_parallel"))
