"""Save and load the model's sections of a checkpoint: its tensors, pending gradients and the modules' other state.

The other state is what `get_extra_state` returns, and the buffers that modules have registered since they were built.
"""

from collections.abc import Container, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from stagewise import private
from stagewise.checkpoint.manifest import Checkpoint, Sections
from stagewise.checkpoint.shards import dtype_name
from stagewise.errors import ConfigError, refuse_faults
from stagewise.model.state import absent, gradients, quantized
from stagewise.runtime.rank import RankState


class SavedModel:
    """Records the model as it was built, to tell what training has changed from what makes it another model."""

    def __init__(self, rank: RankState) -> None:
        self._rank, self._tensors, self._placement = rank, rank.model.tensors, rank.model.param_placement
        self._modules = dict(rank.model.front.root.named_modules())
        self._outline = {name: self._describe(name, tensor) for name, tensor in self._tensors.items()}
        self._ties = {alias: name for alias, name in self._tensors.names.items() if alias != name}
        self._trainable = {name: parameter.requires_grad for name, parameter in self._tensors.parameters.items()}
        self._declared_buffers = {path: set(private.buffer_table(module)) for path, module in self._modules.items()}
        """The names of each module's buffers, including those that were registered as None."""
        self._with_extra_state = [
            path
            for path, module in self._modules.items()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        ]

    def claims(self) -> set[str]:
        """Return the paths of the modules that this rank runs."""
        running = {id(module) for module in self._rank.modules().modules()}
        return {path for path, module in self._modules.items() if id(module) in running}

    def sections(self, claims: Sequence[list[str]], left_out: Container[str]) -> Sections:
        """Return the entries that this worker writes, given every worker's `claims` and the tensors `left_out`.

        A module's other state comes from the last pipeline rank that runs it. For a module outside all units, that is
        the last stage's rank, which runs all outer code.
        """
        context, owned = self._rank.context, self._placement.owned()
        if gone := [name for name, tensor in owned.items() if tensor is None]:
            raise ConfigError(f"Nothing was saved: the buffer {gone[0]} has become None. Leave an empty tensor in it.")
        candidates = [context.global_rank_of(pp_rank, 0, 0) for pp_rank in range(context.pp_size)]
        writers = {path: worker for worker in candidates for path in claims[worker]}
        last_stage = candidates[self._rank.plan.placement[-1]]
        paths = [path for path in self._modules if writers.get(path, last_stage) == context.global_rank]
        parameters = {name: tensor for name, tensor in self._placement.updated.items() if name in owned}
        return {
            "outline": self._outline if context.global_rank == 0 else {},
            "ties": self._ties if context.global_rank == 0 else {},
            "model": {name: tensor for name, tensor in owned.items() if name not in left_out},
            "gradients": {name: tensor.grad for name, tensor in parameters.items() if tensor.grad is not None},
            "requires_grad": {
                name: self._tensors[name].requires_grad
                for name in parameters
                if self._tensors[name].requires_grad != self._trainable[name]
            },
            "new_buffers": {name: entry for path in paths for name, entry in self._new_buffers(path)},
            "extra_state": {
                path: self._modules[path].get_extra_state() for path in self._with_extra_state if path in paths
            },
        }

    def check(self, checkpoint: Checkpoint, gradients_too: bool) -> None:
        """Refuse a checkpoint of another model, and verify the checksums of the entries that this worker will load."""
        refuse_faults(
            f"The checkpoint {checkpoint.folder} does not fit the model, so nothing was loaded. "
            "Build the model as it was when it was saved.",
            self._faults(checkpoint),
        )
        placement = self._placement
        checkpoint.check("model", placement.held, lambda name: placement.region(name, of_replica=False))
        checkpoint.check("model", placement.stored_shards(), placement.region)
        checkpoint.check("gradients", self._with_gradients() if gradients_too else (), placement.region)
        for section in ("new_buffers", "extra_state"):
            checkpoint.check(section, checkpoint.names(section))

    def load(self, checkpoint: Checkpoint) -> None:
        """Load the tensors that this worker holds, and all modules' other state, which a new plan would not move."""
        device, saved = self._rank.context.device, checkpoint.names("model")  # the others are those of the base
        for name in filter(saved.__contains__, self._placement.held):
            if (form := quantized.form_of(self._tensors[name])) and self._lacks_scales(checkpoint, name):
                form.views(self._tensors[name].data)["data"].copy_(checkpoint.read("model", name))
            elif name in self._tensors.parameters:
                region = self._placement.region(name, of_replica=False)
                self._placement.store(name, checkpoint.read("model", name, region))
            else:  # a buffer is replaced, since it may have changed its dtype or become a view of another tensor
                absent.fill(self._tensors[name], checkpoint.read("model", name).to(device))
        for name, shard in self._placement.stored_shards().items():
            if name in saved:
                shard.data.copy_(checkpoint.read("model", name, self._placement.region(name)))
        for path, module in self._modules.items():
            for name, _ in list(self._new_buffers(path)):
                key = name.rpartition(".")[2]
                if key in self._declared_buffers[path]:
                    setattr(module, key, None)
                else:
                    delattr(module, key)
        for name, entry in checkpoint.section("new_buffers").items():
            path, _, key = name.rpartition(".")
            vars(self._modules[path]).pop(key, None)  # `register_buffer` refuses to replace a plain attribute
            self._modules[path].register_buffer(key, entry["tensor"].to(device), entry["persistent"])
        for path in self._with_extra_state:
            self._modules[path].set_extra_state(checkpoint.read("extra_state", path))

    def load_gradients(self, checkpoint: Checkpoint) -> None:
        """Load the pending gradients, and `requires_grad` where the saved run had changed it.

        Every other parameter goes back to the `requires_grad` with which this model was built.
        """
        changed = checkpoint.section("requires_grad")
        for name, parameter in self._tensors.parameters.items():
            parameter.requires_grad_(changed.get(name, self._trainable[name]))
        self._placement.settle_offloaded()
        for name, parameter in self._with_gradients().items():
            parameter.grad = None
            if name in checkpoint.names("gradients"):
                gradient = checkpoint.read("gradients", name, self._placement.region(name))
                if gradient.is_sparse:  # it is read whole, whatever the region
                    gradient = self._placement.cut(name, gradient)
                gradients.accumulate(parameter, gradient.to(parameter.device))

    def _with_gradients(self) -> dict[str, Tensor]:
        """Return the parameters, or their shards, whose gradients this worker keeps.

        Only the first holder keeps a tied weight's gradient, unless the parameters are the caller's own and unsharded.
        """
        placement = self._placement
        return placement.parameters if placement.in_place and not placement.shard else placement.updated

    def _describe(self, name: str, tensor: Tensor) -> dict[str, Any]:
        """Return a tensor's entry in the "outline" section."""
        kind = "parameter" if name in self._tensors.parameters else "buffer"
        shape = self._placement.whole_shapes.get(name, tensor.shape)
        entry = {"kind": kind, "dtype": dtype_name(tensor.dtype), "shape": list(shape)}
        return entry | {"quantized": form.summary()} if (form := quantized.form_of(tensor)) else entry

    def _lacks_scales(self, checkpoint: Checkpoint, name: str) -> bool:
        """Return whether the checkpoint has only the data of a weight from bitsandbytes, as earlier releases saved."""
        form = quantized.form_of(self._tensors[name])
        if form is None or form.is_wrapper:
            return False
        data = form.parts["data"]
        entry = {"kind": "parameter", "dtype": dtype_name(data.dtype), "shape": list(data.shape)}
        return checkpoint.read("outline", name) == entry

    def _new_buffers(self, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the name and entry of each buffer that a module has made since it was built. These have no holders."""
        module = self._modules[path]
        for key, tensor in private.buffer_table(module).items():
            name = f"{path}.{key}".lstrip(".")
            if tensor is not None and name not in self._tensors.names:
                yield name, {"tensor": tensor, "persistent": key in module.state_dict(keep_vars=True)}

    def _faults(self, checkpoint: Checkpoint) -> dict[str, list[str]]:
        """Return the names in which the checkpoint differs from this model, by the kind of difference."""
        outline, ties = checkpoint.section("outline"), checkpoint.section("ties")
        saved = dict.fromkeys([*outline, *ties, *map(_extra_key, checkpoint.names("extra_state"))])
        built = dict.fromkeys([*self._outline, *self._ties, *map(_extra_key, self._with_extra_state)])
        no_module = [name for name in checkpoint.names("new_buffers") if name.rpartition(".")[0] not in self._modules]
        return {
            "missing": [name for name in built if name not in saved],
            "not in the model": [name for name in saved if name not in built] + no_module,
            "tied otherwise": [name for name in built if name in saved and ties.get(name) != self._ties.get(name)],
            "different": [
                f"{name} ({_brief(outline[name])} for {_brief(entry)})"
                for name, entry in self._outline.items()
                if outline.get(name, entry) != entry and not self._lacks_scales(checkpoint, name)
            ],
        }


def _extra_key(path: str) -> str:
    return f"the extra state of {path or 'the model'}"


def _brief(entry: dict[str, Any]) -> str:
    return entry.get("quantized") or f"{entry['dtype']} {entry['kind']} {entry['shape']}"
