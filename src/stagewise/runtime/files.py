"""A rank's side of reading weights from files and of `save_pretrained`."""

import contextlib
from pathlib import Path

import torch

from stagewise.checkpoint import adapters, locks, pretrained
from stagewise.checkpoint.weights import WeightFiles
from stagewise.checkpoint.writing import saving_to
from stagewise.errors import ConfigError
from stagewise.model import huggingface
from stagewise.model.scope import Scope
from stagewise.model.tensors import Tensors
from stagewise.runtime import state
from stagewise.runtime.loans import Borrow, Loans, on_first_rank, throwaway_copy
from stagewise.runtime.part import Part


def read(part: Part, path: str, names: set[str]) -> None:
    """Read those of `names` that this rank holds."""
    seen, unsliced = set(), throwaway_copy(part)[0] if part.holdings.slices.cuts else part.front
    for name, tensor in WeightFiles(path, unsliced.root, names).read(names.intersection(part.holdings.held)):
        own = part.holdings.slices.own(name, tensor)
        if name in seen and not torch.equal(part.tensors[name], own.to(part.tensors[name])):
            raise ConfigError(f"The model ties {name} to another weight, but in {path} the two differ. Untie them.")
        part.holdings.store(name, own)
        seen.add(name)


def save_pretrained(part: Part, path: str) -> None:
    team, root, folder = part.team, part.front.root, Path(path)
    if not (huggingface.is_pretrained(root) or huggingface.is_peft(root)):
        raise ConfigError(
            f"save_pretrained is for transformers and PEFT, not a {type(root).__name__}. Use state_dict()."
        )

    def publish() -> None:
        with saving_to(folder), locks.for_save(folder, part.options.timeout):
            pretrained.publish(scratch, folder)

    with contextlib.ExitStack() as held:
        scratch = team.lead("save_pretrained", lambda: held.enter_context(pretrained.scratch_in(folder)))
        (_write_adapter if huggingface.is_peft(root) else _write_model)(part, scratch)
        team.lead("save_pretrained", publish)


def _write_model(part: Part, scratch: Path) -> None:
    def write() -> pretrained.Shards:
        keys = huggingface.saved_keys(part.front.root, state.contents(part).names)
        tensors = {key: owned[name] for key, name in keys.items() if name in owned}
        with saving_to(scratch.parent):
            return pretrained.write_shards(scratch, part.team.worker, tensors)

    def describe() -> None:
        with saving_to(scratch.parent):
            pretrained.write_index(scratch, shards)
            huggingface.save_configuration(part.front.root, str(scratch))

    owned = part.holdings.slices.whole(part.holdings.owned())
    shards = {name: sizes for own in part.team.everyone("writing shards", write) for name, sizes in own.items()}
    part.team.lead("writing the index", describe)


def _write_adapter(part: Part, scratch: Path) -> None:
    """PEFT decides what belongs to an adapter, and rank 0 borrows just what it touches."""

    def write(borrow: Borrow) -> None:
        root = throwaway_copy(part)[0].root
        with Scope(part.draws()) as scope, torch.no_grad(), saving_to(scratch.parent):
            scope.supply = Loans(Tensors(root), borrow, part.team.device).take  # type: ignore[method-assign]
            embeddings = {"save_embedding_layers": True} if adapters.carries_embeddings(root) else {}
            root.save_pretrained(str(scratch), state_dict=root.state_dict(keep_vars=True), **embeddings)  # type: ignore[operator]

    on_first_rank(part, "writing the adapter", write)
