"""Let rank 0 run the whole model without ever holding it.

Rank 0 makes a throwaway copy of the model in which every tensor is absent. The copy borrows each tensor from the worker
that holds it when it is used, and frees it again when the unit is done.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.model.front import FrontEnd
from stagewise.model.state import absent, blueprint
from stagewise.model.state.checksums import checksum
from stagewise.model.state.tensors import Tensors
from stagewise.options import Options
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.tracking.snapshot import same
from stagewise.utils import heap

_LARGE = 2**20  # after freeing more elements than this, the memory is returned to the system

T = TypeVar("T")
Borrow = Callable[[str], Tensor]
"""Returns a copy of the whole parameter or buffer with that name, from whichever workers hold it."""


def run_on_rank_zero(model: LocalModel, topic: str, function: Callable[[Borrow], T]) -> T:
    """Run `function` on global rank 0 while the others lend it tensors, and return its result on every worker.

    All workers must call this together. Afterwards, the throwaway copies that were made can no longer be used, and
    all workers know which parameters have turned out to be state.
    """
    context, world, placement = model.context, model.context.world_group, model.param_placement
    cuts = placement.cuts

    def lenders(name: str) -> list[int]:
        tp_ranks = range(context.tp_size if name in cuts else 1)
        pp_rank = placement.holders[name][0]
        return [context.global_rank_of(pp_rank, dp, tp) for dp in placement.sources(name) for tp in tp_ranks]

    def local_part(name: str) -> Any:
        """Return what this worker has of a tensor, once the lender's replicas have given it their shards."""
        if context.pp_rank != placement.holders[name][0] or (context.tp_rank > 0 and name not in cuts):
            return None
        if name in placement.divisions and placement.is_zero3_sharded(name):
            return placement.join_weight(name)
        return model.tensors[name].detach() if context.dp_rank == placement.source(name) else None

    def borrow(name: str) -> Tensor:
        if lenders(name) != [0] or placement.is_zero3_sharded(name):
            world.broadcast_object(topic, name)
        part = local_part(name)
        parts = [world.recv_object(lender) if lender else part.clone() for lender in lenders(name)]
        whole = torch.cat(parts, cuts[name]) if name in cuts else parts[0]
        return whole.to(context.device) if placement.offloaded.enabled else whole

    def lead() -> Any:
        try:
            return function(borrow), model.tensors.rewritten
        finally:
            world.broadcast_object(topic, None)

    def lend() -> None:
        while (name := world.broadcast_object(topic, None)) is not None:
            part = local_part(name)
            if context.global_rank in lenders(name):
                world.send_object(0, part)

    with context.activity.long_timeout():
        outcomes: list[Any] = context.all_gather(topic, lend if context.global_rank else lead)
    result, rewritten = outcomes[0]
    model.tensors.rewritten.update(rewritten)
    # Free the copies now. A model is often in a reference cycle, as when one of its methods is a hook.
    for module in list(model.throwaways):
        vars(module).clear()
    return result


def throwaway_copy(model: LocalModel) -> tuple[FrontEnd, Options]:
    """Copy the model, with every tensor absent and in its whole shape.

    The options are copied too, since their functions, such as `loss_fn`, may refer to the model.
    """
    recipe = blueprint.for_this_process((model.front, model.options), model.tensors, model.front.root.modules())
    front, options = recipe.build(blueprint.copier(model.context.device))
    model.throwaways.update(set(front.root.modules()) - set(model.front.root.modules()))
    whole_shapes = model.param_placement.whole_shapes
    for name, tensor in Tensors(front.root).items():
        if name in whole_shapes:
            absent.fill(tensor, absent.placeholder(whole_shapes[name], tensor.dtype, "cpu"))
        if name in whole_shapes or absent.is_absent(tensor):
            absent.empty(tensor, name, model.context.device)  # the model may ask a weight for its device
    return front, options


class RemoteWeights:
    """Fills and frees the tensors of a throwaway copy, whose outermost module is `root`.

    A tensor that the copy has changed is never freed, since its holder has only the old value.
    """

    def __init__(self, root: nn.Module, borrow: Borrow, device: torch.device) -> None:
        self.tensors, self._borrow, self._device = Tensors(root), borrow, device
        self._remote = {name for name, tensor in self.tensors.items() if absent.is_absent(tensor)}
        """The tensors that have a holder. A buffer that a module has made for itself has none."""
        self._buffers = {name: self.tensors[name] for name in sorted(self._remote - self.tensors.parameters.keys())}
        self.borrowed: dict[str, Tensor | None] = {}
        """The tensors in use since the last `release`, each with its `_fingerprint` as it was at first."""
        self.written: set[str] = set()
        """The buffers and parameters that the copy has changed."""

    def take(self, name: str) -> None:
        """Make a tensor usable until the next `release`."""
        with private.plain_tensors():
            tensor = self.tensors[name]
            if absent.is_absent(tensor) and name in self.written:
                absent.unguard(tensor)
            elif absent.is_absent(tensor):
                absent.fill(tensor, self._borrow(name))
            if name not in self.borrowed and name in self._remote:
                self.borrowed[name] = self._fingerprint(name)

    def release(self) -> list[str]:
        """Make all tensors absent again, and return the names of those that were used or replaced."""
        replaced = [name for name, buffer in self._buffers.items() if self.tensors[name] is not buffer]
        used = list(dict.fromkeys([*self.borrowed, *replaced]))
        with private.plain_tensors():
            for name in used:
                tensor, before = self.tensors[name], self.borrowed.get(name)
                if name in replaced:
                    self.written.add(name)
                    self._buffers[name] = tensor
                elif before is not None and (now := self._fingerprint(name)) is not None and not same(now, before):
                    self.written.add(name)
                if tensor is not None and name in self.written:
                    absent.guard(tensor, name)
                elif tensor is not None:
                    absent.empty(tensor, name, self._device)
        self.borrowed.clear()
        if sum(size.parameters for size in self.tensors.sizes(used).values()) > _LARGE:
            heap.return_memory()
        return used

    def _fingerprint(self, name: str) -> Tensor | None:
        """Return what would show a change: a buffer's values, or a parameter's checksum. A sparse one has neither."""
        tensor = self.tensors[name]
        if tensor.layout != torch.strided:
            return None
        if name not in self.tensors.parameters:
            return tensor.detach().clone()
        return checksum(tensor) if type(tensor) is nn.Parameter else None
