"""`MultiProcessPipe` and `AsyncPipe`, in which each process holds one stage and the program starts the backward.

The two styles differ in where an earlier stage runs its backward:

                     earlier stages                       final stage
    MultiProcess     output = pipe(x)                     output = pipe(x)
                     pipe.back_helper(output)             loss(output).backward()

    AsyncSchedule    pipe(x), which also waits for        output = pipe(x)
                     the backward and runs it             loss(output).backward()
"""

import enum
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import stagewise as sw
from stagewise.compat.fairscale.checkpointing import checked_mode
from stagewise.compat.fairscale.chunks import Value, checked_count, tensors_of
from stagewise.compat.fairscale.groups import get_pipeline_parallel_group
from stagewise.compat.fairscale.multiprocess.batch_norm import DeferredBatchNorm
from stagewise.compat.fairscale.multiprocess.calls import Call
from stagewise.compat.fairscale.multiprocess.driver import Driver, Settings
from stagewise.compat.fairscale.multiprocess.layout import checked_balance, route_of
from stagewise.compat.overrides import Guard, OverrideError

_LAYERS = "Replace layers within pipe.partition, or choose the cuts with stagewise.Pipeline(model, split=...)."


class PipelineStyle(enum.Enum):
    """The styles of `MultiProcessPipe`. Only `AsyncSchedule` keeps a repeated layer on one rank."""

    MultiProcess = enum.auto()
    AsyncSchedule = enum.auto()


class MultiProcessPipe(nn.Module):
    """This process's stage of a model. Every process of `group` calls the pipe, and the final stage gets the output.

    `balance` gives each stage's number of layers, and `chunks` the number of microbatches. `checkpoint` says which
    microbatches are recomputed: "always", "except_last" or "never". `group` defaults to the pipeline-parallel group of
    `initialize_model_parallel`. `input_device` is the device of a stage that has no parameters or buffers.
    `worker_map`, `pipelined_backward`, `retain_graph` and `loss_fn` are kept as attributes, and have no effect.
    """

    MultiProcess = PipelineStyle.MultiProcess
    AsyncSchedule = PipelineStyle.AsyncSchedule

    def __init__(
        self,
        module: nn.Sequential | list[Any],
        balance: Iterable[int] | None = None,
        *,
        style: PipelineStyle = PipelineStyle.MultiProcess,
        group: dist.ProcessGroup | None = None,
        worker_map: dict[int, str] | None = None,
        input_device: int | str | torch.device | None = None,
        chunks: int = 1,
        checkpoint: str = "except_last",
        deferred_batch_norm: bool = False,
        pipelined_backward: bool | None = None,
        retain_graph: bool = False,
        loss_fn: Any = None,
    ) -> None:
        super().__init__()
        self.style = PipelineStyle(style)
        self.balance = checked_balance(balance)
        self.chunks = checked_count(chunks)
        self.checkpoint = checked_mode(checkpoint)
        self.worker_map = worker_map
        self.input_device = input_device
        self.loss_fn = loss_fn
        self.pipelined_backward = pipelined_backward
        self.retain_graph = retain_graph
        route = route_of(module, self.balance, reuse=style is self.AsyncSchedule)
        self.group = get_pipeline_parallel_group() if group is None else group
        rank = self.group.rank()
        stages = len(self.balance)
        if self.group.size() < stages:
            raise IndexError(f"There are too few ranks, {self.group.size()}, for {stages} stages. Shorten the balance.")
        if rank >= stages:
            warnings.warn(f"More ranks than partitions, so rank {rank} has no layers.", stacklevel=2)
        self.final_stage = rank == stages - 1
        may_skip = isinstance(module, nn.Sequential)
        local = {partition: partition.build(may_skip) for partition in dict.fromkeys(route) if partition.rank == rank}
        self.partitions = list(local.values())
        for index, layers in enumerate(self.partitions):
            if deferred_batch_norm:
                DeferredBatchNorm.convert_deferred_batch_norm(layers, self.chunks)
            self.add_module(str(index), layers)
        self.register_load_state_dict_pre_hook(_drop_duplicate_keys)
        self.pipeline = Driver(route, local, dist.get_process_group_ranks(self.group)[:stages]) if local else None
        _GUARD.fix(self)

    @property
    def partition(self) -> nn.Sequential | None:
        """This process's first partition, or None on a rank without layers."""
        return self.partitions[0] if self.partitions else None

    def __iter__(self) -> Iterator[nn.Module]:
        return itertools.chain.from_iterable(self.partitions)

    def __len__(self) -> int:
        return sum(map(len, self.partitions))

    def __getitem__(self, index: int) -> nn.Module:
        return list(self)[index]

    def forward(self, input: Value) -> Any:
        """Run a batch through all stages. The data of the first stage's `input` is used.

        The final stage returns the output, and an earlier stage returns a list to pass to `back_helper`.
        A rank without layers returns `input`.
        """
        check_unchanged(self)
        tensors_of(input)  # This raises TypeError for anything but tensors.
        if self.pipeline is None:
            return input
        # In the asynchronous style, earlier stages wait in this call for the backward. An evaluation may never start
        # one, so it must not build a graph.
        is_async = self.style is self.AsyncSchedule and len(self.pipeline.processes) > 1
        grad_enabled = torch.is_grad_enabled() and (self.training or not is_async)
        own = Settings(self.chunks, self.checkpoint if self.training else "never", is_async and grad_enabled)
        settings = self.pipeline.agree(own)
        call = Call(self.pipeline.stages, device_of(self, input), settings.checkpoint, grad_enabled)
        count = call.forward(self.pipeline.pipeline_for(settings, device_of(self, ())), input, settings.chunks)
        if self.final_stage:
            return call.output()
        if settings.waits_for_backward:
            call.help_backward()
        return [call] * count  # FairScale returns one item for each microbatch.

    def back_helper(self, output: Any) -> None:
        """Run an earlier stage's part of the backward that the final stage starts.

        `output` is what the pipe returned. In the asynchronous style this does nothing, as `forward` did the work.
        """
        if self.final_stage:
            raise sw.ConfigError("back_helper is for non-final stages. On the final one, call loss.backward().")
        if self.pipeline is not None and self.style is self.MultiProcess:
            output[0].help_backward()


_GUARD = Guard(
    MultiProcessPipe,
    unused={
        "instantiate_partition partition _skip_layout": _LAYERS,
        "create_pipeline lock": "Give your own order of actions as stagewise.Pipeline(model, schedule=...).",
    },
    fixed={
        "partitions": _LAYERS,
        "final_stage group pipeline style": "Make a new pipe, or give stagewise.Pipeline other processes=.",
    },
)
_PIPELINE_GUARD = Guard(
    Driver,
    unused={
        "checkpoint_stop final_stage group input_device partitions run skip_layout transport": (
            "Set the pipe's checkpoint or input_device, or use stagewise.Pipeline(model, schedule=..., recompute=...)."
        )
    },
)


class AsyncPipe(MultiProcessPipe):
    """A `MultiProcessPipe` with `style=AsyncSchedule`, which FairScale's later releases made a separate class."""

    def __init__(self, module: nn.Sequential | list[Any], balance: Iterable[int] | None = None, **options: Any) -> None:
        if removed := options.keys() & {"style", "pipelined_backward", "retain_graph", "loss_fn"}:
            raise TypeError(f"AsyncPipe does not take {sorted(removed)}. Leave that out, or use MultiProcessPipe.")
        super().__init__(module, balance, style=self.AsyncSchedule, **options)


def check_unchanged(pipe: MultiProcessPipe) -> None:
    """Raise `OverrideError` if the program has replaced something in the pipe that the adapter does not follow."""
    _GUARD.check(pipe)
    if pipe.pipeline is not None:
        _PIPELINE_GUARD.check(pipe.pipeline)
        if pipe.partitions != pipe.pipeline.modules:
            raise OverrideError(f"The program has changed MultiProcessPipe.partitions, which are fixed. {_LAYERS}")


def device_of(pipe: MultiProcessPipe, input: Value) -> torch.device:
    """Return the device to which the inputs of this process's stage must be moved."""
    state = next(itertools.chain(pipe.parameters(), pipe.buffers()), None)
    if state is not None:
        return state.device
    if pipe.input_device is not None:
        return torch.device(pipe.input_device)
    tensors = tensors_of(input)
    return tensors[0].device if tensors else torch.device("cpu")


def _drop_duplicate_keys(pipe: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Drop the second copy of partition 0, which FairScale's last releases saved under `partition.`."""
    for key in [key for key in state if key.startswith(f"{prefix}partition.")]:
        del state[key]
