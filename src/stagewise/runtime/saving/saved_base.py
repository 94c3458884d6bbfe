"""Read the files of `weights=`. An adapter's checkpoint leaves those frozen weights out, and names the files instead.

Nothing tells of every way in which a tensor may change, such as a write to its `.data`. So each tensor's values are
compared, by their SHA-256, with those that were read. Only a tensor that is still the same is left out, and only while
the files are as they were. A load reads the files only if the pipeline does not have those values already.
"""

import hashlib
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from stagewise.checkpoint.manifest import BASE, Checkpoint
from stagewise.checkpoint.weights import WeightFiles
from stagewise.errors import ConfigError, listing
from stagewise.model import huggingface
from stagewise.model.state import absent
from stagewise.runtime.rank import RankState
from stagewise.runtime.surveying.remote_weights import throwaway_copy
from stagewise.utils.weight_files import Stamps, stamps_of

Digests = dict[str, str]
"""The SHA-256 of whole tensors, by their names."""


class Base(NamedTuple):
    """Tensors that can be read from the weight files at `path`. This is also a checkpoint's section "base"."""

    path: str
    digests: Digests


class SavedBase:
    """Knows which of the model's tensors came from files. All workers call its methods together."""

    def __init__(self, rank: RankState) -> None:
        self._rank, self._context = rank, rank.context
        self._read = Base("", {})
        """What this worker has read, whichever workers hold those tensors now."""
        self._stamps: Stamps = {}

    def read(self, path: str, names: set[str]) -> None:
        """Fill the tensors among `names` from the weight files at `path`, and note those of an adapter's base."""
        model, placement, ep_rank = self._rank.model, self._rank.model.param_placement, self._context.ep_rank
        has_adapter = huggingface.adapter_configs(model.front.root)
        weight_files = self._files_at(path, names)
        # A replica reads only its own experts, unless it needs the whole tensors for their digests.
        shares = {
            name: (range(division.start(ep_rank), division.start(ep_rank + 1)), division.shape[0])
            for name, division in placement.experts.divisions.items()
            if not has_adapter
        }
        seen, digests = set(), {}
        for name, tensor in weight_files.read(names.intersection(placement.held), self._context.device, shares):
            shard = placement.shard_of(name, tensor)
            if name in seen and not torch.equal(model.tensors[name], shard.to(model.tensors[name])):
                raise ConfigError(
                    f"The model ties {name} to another weight, but in {weight_files.path} the two differ. Untie them."
                )
            placement.store(name, shard)
            seen.add(name)
            if has_adapter and name in model.tensors.parameters and not model.tensors[name].requires_grad:
                digests[name] = _digest(tensor.to(model.tensors[name].dtype))
        self._read, self._stamps = Base(path, digests), weight_files.stamps

    def unchanged(self) -> Base:
        """Return the tensors that a checkpoint may leave out."""
        base = self._in_files()
        present = self._present(base.digests)
        return Base(base.path, {name: digest for name, digest in present.items() if digest == base.digests[name]})

    def check(self, checkpoint: Checkpoint) -> Base | None:
        """Return what a load must read of the checkpoint's base, if anything. Refuse files with other values."""
        if not checkpoint.names(BASE):
            return None
        base = Base(**checkpoint.section(BASE))
        if self._present(base.digests) == base.digests:
            return None
        if base.digests.items() <= (in_files := self._in_files()).digests.items():
            base = base._replace(path=in_files.path)

        def verify() -> None:
            for _ in self._verified(checkpoint, base):
                pass

        self._context.run_on_all("checking the base", verify)
        return base

    def load(self, checkpoint: Checkpoint, base: Base) -> None:
        """Load the tensors that this worker stores of a base that `check` has returned."""
        placement = self._rank.model.param_placement
        shards = placement.stored_shards()
        for name, tensor in self._verified(checkpoint, base, remember=True):
            if name in shards:
                shards[name].data.copy_(placement.cut(name, placement.shard_of(name, tensor)))
            else:
                placement.store(name, tensor)

    def _files_at(self, path: str, names: Collection[str]) -> WeightFiles:
        """Match the weight files at `path` to this worker's model. They must have the tensors `names`."""
        model = self._rank.model
        # Split parameters are smaller than in the files, whereas a copy has their whole shapes.
        unsharded = throwaway_copy(model)[0] if model.param_placement.cuts else model.front
        return WeightFiles(path, unsharded.root, names)

    def _verified(self, checkpoint: Checkpoint, base: Base, remember: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Read the tensors of which this worker stores any part, and raise `ConfigError` at one that differs.

        With `remember`, these files are the pipeline's base from then on.
        """
        model = self._rank.model
        wanted = base.digests.keys() & {*model.param_placement.held, *model.param_placement.stored_shards()}
        try:
            weight_files = self._files_at(base.path, base.digests)
            if missing := sorted(base.digests.keys() - weight_files.names):
                raise ConfigError(f"It lacks {listing(missing)}.")
            for name, tensor in weight_files.read(wanted, self._context.device):
                if _digest(tensor.to(model.tensors[name].dtype)) != base.digests[name]:
                    raise ConfigError(f"Its {name} has other values, or is quantised with other bits here.")
                yield name, tensor
                self._context.activity.begin("reading the base")
        except ConfigError as error:
            raise ConfigError(
                f"The checkpoint {checkpoint.folder} needs the base model that was in {base.path}, which has moved or "
                f"changed, so nothing was loaded. Give the pipeline that base with weights=, or put it back. {error}"
            ) from None
        if remember:
            self._read, self._stamps = base, weight_files.stamps

    def _in_files(self) -> Base:
        """Return what all workers have read, unless a file has been changed or removed since."""

        def local() -> tuple[Digests, bool]:
            return self._read.digests, not self._read.digests or stamps_of(self._stamps) == self._stamps

        shares, intact = zip(*self._context.all_gather("looking at the base", local), strict=True)
        if all(intact):
            return Base(self._read.path, _merged(shares))
        if self._context.global_rank == 0:
            warnings.warn(
                f"{self._read.path} has changed or gone since it was read, so checkpoints will now contain the whole "
                "base model. Earlier ones still need that base.",
                stacklevel=1,
            )
        self._read = Base("", {})
        return self._read

    def _present(self, names: Collection[str]) -> Digests:
        """Return the digests of the pipeline's tensors with these names, except those that are not loaded yet."""
        placement = self._rank.model.param_placement

        def local() -> Digests:
            digests = {}
            for name, part in placement.owned().items():
                if name in names and not absent.is_absent(part):
                    if name in (gathered := placement.gather({name: part.detach()})):
                        digests[name] = _digest(gathered[name])
                    self._context.activity.begin("comparing the base")
            return digests

        return _merged(self._context.all_gather("comparing the base", local)) if names else {}


def _merged(shares: Iterable[Digests]) -> Digests:
    return {name: digest for share in shares for name, digest in share.items()}


def _digest(tensor: Tensor) -> str:
    data = tensor.to_dense().cpu().contiguous().view(-1).view(torch.uint8)
    return hashlib.sha256(data.numpy().data).hexdigest()
