"""`MultiProcessPipe` and `AsyncPipe`: each process holds one stage, and the user calls `backward`."""

import enum
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import stagewise as sw
from stagewise.compat.fairscale.checkpointing import checked_mode
from stagewise.compat.fairscale.chunks import Value, checked_count, tensors_of
from stagewise.compat.fairscale.groups import get_pipeline_parallel_group
from stagewise.compat.fairscale.multiprocess.batch_norm import DeferredBatchNorm
from stagewise.compat.fairscale.multiprocess.calls import Call, visit
from stagewise.compat.fairscale.multiprocess.layout import counts_of, route_of
from stagewise.compat.fairscale.multiprocess.nodes import graph_of, schedule_of
from stagewise.compat.fairscale.multiprocess.ties import Ties
from stagewise.compat.fairscale.seeds import seed_of


class PipelineStyle(enum.Enum):
    MultiProcess = enum.auto()
    AsyncSchedule = enum.auto()


class MultiProcessPipe(nn.Module):
    """This process's stage of a model. All processes of `group` call it, and the final stage gets the output.

    `worker_map`, `pipelined_backward`, `retain_graph` and `loss_fn` are kept as attributes, and change nothing.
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
        self.style, self.balance = PipelineStyle(style), counts_of(balance)
        self.chunks, self.checkpoint = checked_count(chunks), checked_mode(checkpoint)
        self.worker_map, self.input_device, self.loss_fn = worker_map, input_device, loss_fn
        self.pipelined_backward, self.retain_graph = pipelined_backward, retain_graph
        self._route = route_of(module, self.balance, reuse=style is self.AsyncSchedule)
        self.group = get_pipeline_parallel_group() if group is None else group
        rank, stages = self.group.rank(), len(self.balance)
        if self.group.size() < stages:
            raise IndexError(f"There are too few ranks, {self.group.size()}, for {stages} stages. Shorten the balance.")
        if rank >= stages:
            warnings.warn(f"More ranks than partitions, so rank {rank} has no layers.", stacklevel=2)
        self.final_stage = rank == stages - 1
        self._processes = dist.get_process_group_ranks(self.group)[:stages]
        own = [partition for partition in dict.fromkeys(self._route) if partition.rank == rank]
        self.partitions = [partition.build(may_skip=isinstance(module, nn.Sequential)) for partition in own]
        for number, layers in enumerate(self.partitions):
            if deferred_batch_norm:
                DeferredBatchNorm.convert_deferred_batch_norm(layers, self.chunks)
            self.add_module(str(number), layers)
        self._ties = Ties(self._route, rank)
        for partition in self._route:
            partition.layers.clear()  # or the other stages' would stay in memory
        self.register_load_state_dict_pre_hook(_drop_repetition)
        self.pipeline: dict[tuple[str, int], sw.Pipeline] | None = {} if own else None
        """By checkpoint mode and chunks. Each starts when it is first needed, after the user has moved the layers."""

    @property
    def partition(self) -> nn.Sequential | None:
        return self.partitions[0] if self.partitions else None

    def __iter__(self) -> Iterator[nn.Module]:
        return itertools.chain.from_iterable(self.partitions)

    def __len__(self) -> int:
        return sum(map(len, self.partitions))

    def __getitem__(self, index: int) -> nn.Module:
        return list(self)[index]

    def forward(self, input: Value) -> Any:
        """The output on the final stage, a list for `back_helper` on earlier ones, and `input` on surplus ranks."""
        tensors_of(input)
        if self.pipeline is None:
            return input
        # In this style, earlier stages wait here for the backward, and so there is none after an evaluation.
        waits = self.style is self.AsyncSchedule and len(self.balance) > 1
        grad = torch.is_grad_enabled() and (self.training or not waits)
        checkpoint = self.checkpoint if self.training else "never"
        if (key := (checkpoint, self.chunks)) not in self.pipeline:
            schedule = schedule_of(self._route, self.chunks)
            self.pipeline[key] = self._start(visit, len(self.pipeline), schedule=schedule, recompute=checkpoint)
            self._ties.align(self.pipeline[key])
        call = Call(self._route, self._ties, self._device(input), checkpoint, grad)
        count = call.forward(self.pipeline[key], input, self.chunks)
        if self.final_stage:
            return call.output()
        if waits and grad:
            call.help_backward()
        return [call] * count

    def back_helper(self, output: Any) -> None:
        """An earlier stage's part in the backward that the final stage starts. `output` is what the pipe returned."""
        if self.final_stage:
            raise sw.ConfigError("back_helper is for non-final stages. On the final one, call loss.backward().")
        if self.pipeline is not None and self.style is self.MultiProcess:
            output[0].help_backward()

    def _start(self, visit: Callable[..., Any], serial: int, **options: Any) -> sw.Pipeline:
        return sw.Pipeline(
            graph_of(self._route, visit),
            split=[1] * len(self._route),
            ranks=len(self._processes),
            processes=self._processes,
            launch="torchrun",
            data="ends",
            copy=False,
            survey=False,
            device=self._device(()),
            seed=seed_of(serial),
            **options,
        )

    def _device(self, input: Value) -> torch.device:
        """Where this stage's input belongs."""
        own = next(itertools.chain(self.parameters(), self.buffers()), None)
        if own is None and self.input_device is not None:
            return torch.device(self.input_device)
        return next((tensor.device for tensor in (own, *tensors_of(input)) if tensor is not None), torch.device("cpu"))


class AsyncPipe(MultiProcessPipe):
    """The later form of `style=MultiProcessPipe.AsyncSchedule`."""

    def __init__(self, module: nn.Sequential | list[Any], balance: Iterable[int] | None = None, **options: Any) -> None:
        if gone := options.keys() & {"style", "pipelined_backward", "retain_graph", "loss_fn"}:
            raise TypeError(f"AsyncPipe does not take {sorted(gone)}. Leave that out, or use MultiProcessPipe.")
        super().__init__(module, balance, style=self.AsyncSchedule, **options)


def _drop_repetition(pipe: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """FairScale's last releases saved partition 0 a second time, under this name."""
    for key in [key for key in state if key.startswith(f"{prefix}partition.")]:
        del state[key]
