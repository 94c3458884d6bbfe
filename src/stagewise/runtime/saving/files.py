"""A rank's side of reading weights from files and of `save_pretrained`."""

import contextlib
from pathlib import Path

import torch

from stagewise.checkpoint import adapters, pretrained
from stagewise.checkpoint.weights import WeightFiles
from stagewise.checkpoint.writing import saving_to
from stagewise.errors import ConfigError
from stagewise.model import huggingface
from stagewise.model.scope import Scope
from stagewise.model.state.tensors import Tensors
from stagewise.runtime.rank import RankState
from stagewise.runtime.saving import state_dict
from stagewise.runtime.surveying.remote_weights import Borrow, RemoteWeights, on_first_rank, throwaway_copy
from stagewise.utils import locks


def read(rank: RankState, path: str, names: set[str]) -> None:
    """Read those of `names` that this rank holds."""
    seen, unsliced = (
        set(),
        throwaway_copy(rank.model)[0] if rank.model.param_placement.tensor_parallel.cuts else rank.model.front,
    )
    for name, tensor in WeightFiles(path, unsliced.root, names).read(
        names.intersection(rank.model.param_placement.held)
    ):
        own = rank.model.param_placement.tensor_parallel.own(name, tensor)
        if name in seen and not torch.equal(rank.model.tensors[name], own.to(rank.model.tensors[name])):
            raise ConfigError(f"The model ties {name} to another weight, but in {path} the two differ. Untie them.")
        rank.model.param_placement.store(name, own)
        seen.add(name)


def save_pretrained(rank: RankState, path: str) -> None:
    context, root, folder = rank.context, rank.model.front.root, Path(path)
    if not (huggingface.is_pretrained(root) or huggingface.is_peft(root)):
        raise ConfigError(
            f"save_pretrained is for transformers and PEFT, not a {type(root).__name__}. Use state_dict()."
        )

    def publish() -> None:
        with saving_to(folder), locks.for_save(folder, rank.options.timeout):
            pretrained.publish(scratch, folder)

    with contextlib.ExitStack() as held:
        scratch = context.broadcast("save_pretrained", lambda: held.enter_context(pretrained.scratch_in(folder)))
        (_write_adapter if huggingface.is_peft(root) else _write_model)(rank, scratch)
        context.broadcast("save_pretrained", publish)


def _write_model(rank: RankState, scratch: Path) -> None:
    def write() -> pretrained.Shards:
        keys = huggingface.saved_keys(rank.model.front.root, state_dict.contents(rank).names)
        tensors = {key: owned[name] for key, name in keys.items() if name in owned}
        with saving_to(scratch.parent):
            return pretrained.write_shards(scratch, rank.context.global_rank, tensors)

    def describe() -> None:
        with saving_to(scratch.parent):
            pretrained.write_index(scratch, shards)
            huggingface.save_configuration(rank.model.front.root, str(scratch))

    owned = rank.model.param_placement.tensor_parallel.whole(rank.model.param_placement.owned())
    shards = {name: sizes for own in rank.context.all_gather("writing shards", write) for name, sizes in own.items()}
    rank.context.broadcast("writing the index", describe)


def _write_adapter(rank: RankState, scratch: Path) -> None:
    """PEFT decides what belongs to an adapter, and rank 0 borrows just what it touches."""

    def write(borrow: Borrow) -> None:
        root = throwaway_copy(rank.model)[0].root
        with Scope(rank.rng_key()) as scope, torch.no_grad(), saving_to(scratch.parent):
            scope.supply = RemoteWeights(Tensors(root), borrow, rank.context.device).take  # type: ignore[method-assign]
            embeddings = {"save_embedding_layers": True} if adapters.carries_embeddings(root) else {}
            root.save_pretrained(str(scratch), state_dict=root.state_dict(keep_vars=True), **embeddings)  # type: ignore[operator]

    on_first_rank(rank.model, "writing the adapter", write)
