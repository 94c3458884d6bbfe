"""Which workers store each parameter and buffer, whole or in parts.

A tensor's *holders* are the pipeline ranks whose stages use it. Under ZeRO, a parameter also has an *owner* among the
replicas, which alone has its gradient and its optimizer state. That layout is used for loading, for moving to a new
plan and for `on_ranks`, which all deal in whole tensors. For training, `divide` gives each replica a shard instead,
unless the optimizer needs whole parameters.
"""

import contextlib
import functools
import operator
import zlib
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.model.state import absent
from stagewise.model.state.gradients import accumulate, keep_wide, laid_out_like, set_data
from stagewise.model.state.offloaded import OffloadedWeights
from stagewise.model.state.tensors import Tensors
from stagewise.parallel.context import ParallelContext
from stagewise.parallel.group import Group
from stagewise.parallel.shards import Division, SplitParameters
from stagewise.parallel.tensor_parallel import TensorParallel
from stagewise.plan.plan import Plan
from stagewise.utils import heap
from stagewise.values.nested import map_tensors
from stagewise.values.regions import Region

Holders = dict[str, tuple[int, ...]]
"""The pipeline ranks that hold each tensor. The first updates and saves it. A weight with several holders is tied."""


class ParameterPlacement:
    """One worker's record of where every tensor of the model is.

    `shard` is the ZeRO stage: "optimizer" (1), "gradients" (2), "parameters" (3) or None. With `in_place`, the tensors
    are the caller's own (`copy=False`), so none is ever emptied. With `one_model`, all ranks moreover share the same
    tensor objects, as inline ranks then do. `sparse` names the parameters that are known to get sparse gradients.
    """

    def __init__(
        self,
        tensors: Tensors,
        context: ParallelContext,
        tensor_parallel: TensorParallel,
        experts: SplitParameters,
        shard: str | None,
        in_place: bool,
        one_model: bool,
        sparse: set[str],
    ) -> None:
        self.tensors, self._context, self.tensor_parallel = tensors, context, tensor_parallel
        self.experts = experts
        """The experts' parameters that expert parallelism splits among the replicas. ZeRO leaves those alone."""
        self.cuts = {**tensor_parallel.cuts, **experts.cuts}
        self.whole_shapes = tensor_parallel.shapes | experts.shapes
        """These two give the dimension and the whole shape of each parameter that is split in either way."""
        self.shard = shard if context.dp_size > 1 else None
        self.in_place, self.one_model, self.sparse = in_place, one_model, sparse
        self.holders: Holders = {}
        self.owners: dict[str, int] = {}
        """Under ZeRO, the data-parallel rank that owns each parameter. One that is itself sparse has no owner."""
        self.divides = False
        self.divisions: dict[str, Division] = {}
        """How this rank's parameters are divided among the replicas, if it `divides`. The smallest are not."""
        self.memory_orders: dict[str, tuple[int, ...]] = {}
        """The order of each parameter's dimensions in memory, which a copy that is gathered must have too."""
        self.held: list[str] = []
        """The names of the parameters and buffers whose data this worker stores whole."""
        self.parameters: dict[str, Tensor] = {}
        """The parameters of this pipeline rank. Under ZeRO-3, they have no data unless this replica owns them whole."""
        self.local: dict[str, Tensor] = {}
        """By a parameter's name, the tensor that has its `.grad`: this replica's shard, or else the parameter."""
        self.updated: dict[str, Tensor] = {}
        """Those of the `local` tensors that this worker's optimizer updates."""
        self.ties: dict[tuple[int, ...], list[str]] = {}
        """The names of this rank's tied weights, by their holders."""
        self.offloaded = OffloadedWeights(tensors, context.device)

    def holders_under(self, plan: Plan) -> Holders:
        """Return the holders that the plan calls for. A tensor that no stage uses stays with its first holder."""
        limit = 1 if self.one_model else None
        return {name: plan.holders.get(name, ())[:limit] or self.holders.get(name, (0,))[:1] for name in self.tensors}

    def owners_under(self, plan: Plan) -> dict[str, int]:
        """Return the data-parallel rank that owns each parameter under the plan."""
        if not self.shard:
            return {}
        with private.plain_tensors():
            dense = [name for name, parameter in self.tensors.parameters.items() if parameter.layout == torch.strided]
        return {name: plan.owners.get(name, 0) for name in dense if name not in self.experts.cuts}

    def assign(self, holders: Holders, owners: dict[str, int]) -> None:
        """Record a new placement, and free the tensors that this worker no longer stores. Nothing is transferred."""
        self.holders, self.owners = holders, owners
        on_rank = [name for name, ranks in holders.items() if self._context.pp_rank in ranks]
        self.parameters = {name: self.tensors[name] for name in on_rank if name in self.tensors.parameters}
        self.ties = {}
        for name in sorted(self.parameters, key=holders.__getitem__):
            if len(holders[name]) > 1:
                self.ties.setdefault(holders[name], []).append(name)
        self._set_local({}, {})
        for name in holders.keys() - self.held:
            self.release(name)

    def by_replicas(self, names: Iterable[str]) -> dict[Group, list[str]]:
        """Sort tensors by the group of replicas that have the same one: all, or those that have the same experts."""
        groups: dict[Group, list[str]] = {}
        for name in names:
            group = self._context.expert_dp_group if name in self.experts.cuts else self._context.dp_group
            groups.setdefault(group, []).append(name)
        return groups

    def source(self, name: str) -> int:
        """Return the data-parallel rank whose whole copy of a tensor counts: its owner if it has one, or else 0.

        For experts, it is the first replica that has the same ones as this replica.
        """
        return self._context.ep_rank if name in self.experts.cuts else self.owners.get(name, 0)

    def sources(self, name: str) -> Sequence[int]:
        """Return the `source` of each part of a tensor."""
        return range(self._context.ep_size) if name in self.experts.cuts else [self.source(name)]

    def shard_of(self, name: str, value: Any) -> Any:
        """Return the part of a whole value that tensor parallelism or expert parallelism leaves to this worker."""
        return self.experts.shard_of(name, self.tensor_parallel.shard_of(name, value))

    def is_kept(self, name: str) -> bool:
        """Return whether this replica keeps a parameter's gradient, or a shard of it."""
        return name in self.divisions or self.owners.get(name, self._context.dp_rank) == self._context.dp_rank

    def is_zero3_sharded(self, name: str) -> bool:
        """Return whether a tensor must be gathered before its use, as every dense parameter must under ZeRO-3."""
        return self.shard == "parameters" and name in self.owners

    def owned(self) -> dict[str, Tensor]:
        """Return the tensors and shards that this worker contributes to a checkpoint or a state dict.

        Over pipeline ranks and replicas, each element occurs once. All tensor-parallel ranks get the same names.
        """
        self.refresh_shards()
        pp_rank, dp_rank = self._context.pp_rank, self._context.dp_rank
        return {
            name: self.local[name] if name in self.local else self.tensors[name]
            for name, holders in self.holders.items()
            if holders[0] == pp_rank and (name in self.divisions or self.source(name) == dp_rank)
        }

    def counted(self) -> list[Tensor]:
        """Return this worker's part of the gradient norm: over all workers, each parameter element occurs once."""
        context = self._context

        def counts(name: str) -> bool:
            if name in self.experts.cuts:
                return self.source(name) == context.dp_rank
            # The replicas divide up what they all update. Of the tensor-parallel ranks, the first counts it.
            in_replica = name in self.owners or zlib.crc32(name.encode()) % context.dp_size == context.dp_rank
            return in_replica and (context.tp_rank == 0 or name in self.tensor_parallel.cuts)

        return [tensor for name, tensor in self.updated.items() if counts(name)]

    def cut(self, name: str, value: Any) -> Any:
        """Return this replica's shard of a value that has the parameter's shape on this tensor-parallel rank."""
        return self.divisions[name].cut(value, self._context.dp_rank) if name in self.divisions else value

    def region(self, name: str, of_replica: bool = True) -> Region | None:
        """Return which part of a parameter `local[name]` is, or None if it is all of it.

        With `of_replica=False`, leave out ZeRO's division among the replicas.
        """
        cuts = [
            (self.tensor_parallel.divisions, self._context.tp_rank),
            (self.experts.divisions, self._context.ep_rank),
        ]
        if of_replica:
            cuts.append((self.divisions, self._context.dp_rank))
        region = None
        for divisions, rank in cuts:
            if division := divisions.get(name):
                offset = list(region.offset if region else [0] * len(division.shape))
                offset[division.dim] += division.start(rank)
                region = Region(region.whole if region else division.shape, tuple(offset), division.shard_shape(rank))
        return region

    def join(self, name: str, value: Any) -> Any:
        """Undo `cut`: return the whole value on the parameter's `source` replica, and None on the others."""
        if name not in self.divisions:
            return value
        shards = self._context.dp_group.gather_object([value], self.source(name))
        return self.divisions[name].joined(shards)[0] if shards else None

    def join_weight(self, name: str) -> Tensor | None:
        """Like `join` for a divided parameter's data under ZeRO-3, which gets back its order in memory."""
        data = self.join(name, self.local[name].data)
        if data is None or _memory_order(data) == self.memory_orders[name]:
            return data
        return self.empty_whole(name, data.dtype).copy_(data)

    def gather(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Given a value for each name that is `owned`, make each whole on one worker, and return this worker's."""
        gathered: dict[str, Any] = {}
        for name, value in values.items():
            whole = self.join(name, value)
            if self.source(name) == self._context.dp_rank:
                if name in self.divisions:  # the device may have no room for all that this replica gets
                    whole = map_tensors(Tensor.cpu, whole)
                split = self.experts if name in self.experts.cuts else self.tensor_parallel
                gathered |= split.gather(name, whole)
        return gathered

    def refresh_shards(self) -> None:
        """Under ZeRO-1 and ZeRO-2, give each shard its parameter's present values. Mostly it is a view of them."""
        if self.shard != "parameters":
            for name, division in self.divisions.items():
                set_data(
                    self.local[name], division.view(self.parameters[name].data, self._context.dp_rank).contiguous()
                )

    def settle_offloaded(self) -> None:
        """Put each weight in host memory or on the device, as the plan and its `requires_grad` now say."""
        if self.offloaded.settle(self.local):
            self.refresh_shards()

    def release_gathered(self, name: str) -> None:
        """Free a weight that ZeRO-3 has gathered. The model may have written to its `.data`, so its shard is kept."""
        parameter = self.parameters[name]
        if name in self.divisions and absent.lowered(parameter) is None:
            self.local[name].data.copy_(self.divisions[name].view(parameter.data, self._context.dp_rank))
        absent.empty(parameter, name, self._context.device)

    def divide(self, state: MutableMapping[Tensor, Any]) -> None:
        """Let each owner scatter its parameters' gradients and optimizer `state`, and under ZeRO-3 their data."""
        context, divisions = self._context, {}
        shards: dict[str, Tensor] = {}
        for name, parameter in self.parameters.items():
            if name not in self.owners or not (division := Division.of(parameter.shape, context.dp_size)):
                continue
            is_owner, is_sharded = self.owners[name] == context.dp_rank, self.is_zero3_sharded(name)
            whole = [parameter.data if is_owner and is_sharded else None, parameter.grad, state.pop(parameter, None)]
            data, gradient, entry = context.dp_group.scatter_object(
                functools.partial(division.cut, whole), self.owners[name]
            )
            del whole
            parameter.grad = None
            if is_sharded:
                self.release(name)
            else:
                data = division.view(parameter.data, context.dp_rank).contiguous()
            divisions[name], shards[name] = division, nn.Parameter(data, parameter.requires_grad)
            keep_wide([shards[name]])
            shards[name].grad = gradient
            if entry is not None:
                state[shards[name]] = entry
        self.divides = True
        self._set_local(divisions, shards)
        heap.return_memory()

    def undivide(self, state: MutableMapping[Tensor, Any]) -> None:
        """Undo `divide`, one parameter at a time."""
        for name in self.divisions:
            shard, parameter = self.local[name], self.parameters[name]
            data = self.join_weight(name) if self.is_zero3_sharded(name) else None
            whole = self.join(name, [shard.grad, state.pop(shard, None)])
            shard.data, shard.grad = shard.new_empty(0), None  # the optimizer still refers to it
            if whole is None:
                continue
            gradient, entry = whole
            if data is not None:
                absent.fill(parameter, data)
            if gradient is not None:
                accumulate(parameter, gradient)
            if entry is not None:
                state[parameter] = laid_out_like(parameter, entry)
        self.divides = False
        self._set_local({}, {})

    def share_memory_orders(self) -> None:
        """Learn from each parameter's `source` how it lies in memory, if it has been loaded. None may be divided."""
        context = self._context
        present = self.present(name for name in self.parameters if self.source(name) == context.dp_rank)
        orders = {name: _memory_order(data) for name, data in present if data.layout == torch.strided}
        self.memory_orders = context.dp_group.all_reduce_object("comparing layouts", orders, operator.or_)

    def empty_whole(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return memory for a copy of a parameter that is not divided among the replicas."""
        shape, order = self.parameters[name].shape, self.memory_orders[name]
        return torch.empty_permuted(shape, order, dtype=dtype, device=self._context.device)

    def _set_local(self, divisions: dict[str, Division], shards: dict[str, Tensor]) -> None:
        """Record how the parameters are divided, and with that what this worker holds whole and what it updates."""
        pp_rank = self._context.pp_rank
        self.divisions, self.local = divisions, self.parameters | shards
        self.held = [
            name
            for name, ranks in self.holders.items()
            if pp_rank in ranks and (not self.is_zero3_sharded(name) or (self.is_kept(name) and name not in divisions))
        ]
        self.updated = {
            name: tensor
            for name, tensor in self.local.items()
            if self.holders[name][0] == pp_rank and self.is_kept(name)
        }

    def present(self, names: Iterable[str]) -> list[tuple[str, Tensor]]:
        """Return the name and data of each named tensor that has data on this worker."""
        named = ((name, self.tensors[name]) for name in names)
        return [(name, tensor.data) for name, tensor in named if tensor is not None and not absent.is_absent(tensor)]

    def stored(self) -> list[Tensor]:
        """Return all data of weights and buffers that this worker keeps between calls."""
        return [data for _, data in self.present(self.held)] + [shard.data for shard in self.stored_shards().values()]

    def stored_shards(self) -> dict[str, Tensor]:
        """Return the shards that are all that this worker has of their parameters, as under ZeRO-3."""
        return {name: self.local[name] for name in self.divisions if self.is_zero3_sharded(name)}

    def store(self, name: str, data: Tensor) -> None:
        """Give a tensor new data, which it may keep without a copy. Whole data is cut to this worker's part."""
        tensor = self.tensors[name]
        data = self.shard_of(name, data)
        if (
            absent.is_absent(tensor)
            or (tensor.device, tensor.shape) != (self.offloaded.device_for(tensor), data.shape)
            or data.is_sparse
        ):
            absent.fill(tensor, self.offloaded.placed(tensor, data))
        else:
            tensor.data.copy_(data)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Make any use of another rank's tensor, or of one in host memory, raise as it does for an emptied tensor.

        With `in_place`, the tensors that other ranks train keep their data outside the block, although it is stale.
        """
        stale = self.holders.keys() - self.held if self.in_place and not self.one_model else set()
        stale |= self.experts.cuts.keys() & self.held  # only the exchange may use them, since they are not whole
        for name in stale:
            absent.guard(self.tensors[name], name, self.experts.shapes.get(name))
        try:
            with self.offloaded.away():
                yield
        finally:
            for name in stale:
                absent.unguard(self.tensors[name])

    def release(self, name: str) -> None:
        """Free a tensor that this worker no longer stores. Of the caller's own tensor, only the gradient is freed."""
        if not self.in_place:
            absent.empty(self.tensors[name], name, self._context.device)
        elif not self.one_model:
            self.tensors[name].grad = None


def _memory_order(data: Tensor) -> tuple[int, ...]:
    return tuple(range(data.ndim)) if data.is_contiguous() else data.dim_order()
