"""A rank's side of `save_pretrained`, which writes the weights in Hugging Face's format."""

import contextlib
import warnings
from pathlib import Path

import torch

from stagewise.checkpoint import adapters, pretrained
from stagewise.checkpoint.libraries import Library, library_of
from stagewise.checkpoint.writing import saving_to
from stagewise.errors import ConfigError, listing
from stagewise.model import huggingface
from stagewise.model.scope import Scope
from stagewise.model.state import quantized
from stagewise.runtime.rank import RankState
from stagewise.runtime.saving import state_dict
from stagewise.runtime.surveying.remote_weights import Borrow, RemoteWeights, run_on_rank_zero, throwaway_copy
from stagewise.utils import locks, weight_files


def save_pretrained(rank: RankState, path: str) -> None:
    """Write the model, or its PEFT adapter, to a scratch folder, and then move the files to `path`.

    All workers must call this.
    """
    context, root, folder = rank.context, rank.model.front.root, Path(path)
    library = library_of(root)
    if not (library or huggingface.is_peft(root)):
        raise ConfigError(
            f"save_pretrained is for transformers, diffusers and PEFT, not a {type(root).__name__}. Use state_dict()."
        )

    def publish(scratch: Path) -> None:
        with saving_to(folder), locks.for_save(folder, rank.options.timeout):
            pretrained.publish(scratch, folder, library.file_names if library else weight_files.TRANSFORMERS)

    with contextlib.ExitStack() as stack:
        scratch = context.broadcast("save_pretrained", lambda: stack.enter_context(pretrained.scratch_in(folder)))
        if library and not huggingface.adapter_configs(root):
            _write_model(rank, scratch, library)
        else:
            _write_adapter(rank, scratch, library)
        context.broadcast("save_pretrained", lambda: publish(scratch))


def _write_model(rank: RankState, scratch: Path, library: Library) -> None:
    """Let each worker write the tensors that it owns. Global rank 0 then adds the index and the configuration."""
    context, root, placement = rank.context, rank.model.front.root, rank.model.param_placement
    owned = placement.gather(placement.owned())

    def write_shards() -> pretrained.Shards:
        contents = state_dict.contents(rank)
        if wrappers := [key for key, form in contents.forms.items() if form.is_wrapper]:
            raise ConfigError(
                f"save_pretrained cannot write {wrappers[0]}, which is a {contents.forms[wrappers[0]].name}. "
                "Use copy_to, and then the model's own save_pretrained."
            )
        keys = library.saved_keys(root, contents.names)
        tensors = {key: owned[name] for key, name in keys.items() if name in owned}
        tensors |= {key: tensors[key].detach().cpu() for key in tensors.keys() & contents.forms}
        tensors = quantized.unpacked_state(tensors, contents.forms)
        with saving_to(scratch.parent):
            return pretrained.write_shards(scratch, context.global_rank, tensors)

    written = context.all_gather("writing shards", write_shards)

    def write_index() -> None:
        with saving_to(scratch.parent):
            all_shards = {name: sizes for shards in written for name, sizes in shards.items()}
            pretrained.write_index(scratch, all_shards, library.file_names)
            library.save_configuration(root, str(scratch))

    context.broadcast("writing the index", write_index)


def _write_adapter(rank: RankState, scratch: Path, library: Library | None) -> None:
    """Save the adapter from a copy of the model on global rank 0, which borrows only the tensors that are saved.

    `library` is None for a PEFT wrapper, which saves itself.
    """

    def write(borrow: Borrow) -> None:
        root = throwaway_copy(rank.model)[0].root
        weights = RemoteWeights(root, borrow, rank.context.device)
        with Scope(rank.rng_key()) as scope, torch.no_grad(), saving_to(scratch.parent):
            scope.supply = weights.take  # type: ignore[method-assign]
            if library:
                config, tensors = adapters.active(root)
                library.save_adapter(root, config, pretrained.for_safetensors(tensors.items()), scratch)
            else:
                embeddings = {"save_embedding_layers": True} if adapters.carries_embeddings(root) else {}
                root.save_pretrained(str(scratch), state_dict=root.state_dict(keep_vars=True), **embeddings)  # type: ignore[operator]
        trained = [name for name, weight in root.named_parameters() if weight.requires_grad]
        if left_out := [name for name in trained if name not in weights.borrowed]:
            warnings.warn(
                f"save_pretrained writes only the adapter, and leaves out these trained weights: {listing(left_out)}. "
                "Keep them with save() or state_dict().",
                stacklevel=1,
            )

    run_on_rank_zero(rank.model, "writing the adapter", write)
