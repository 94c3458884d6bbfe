"""The model's sections of a checkpoint: tensors, pending gradients, and what modules keep besides."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from stagewise import private
from stagewise.checkpoint.manifest import Checkpoint, Sections
from stagewise.checkpoint.shards import dtype_name
from stagewise.errors import ConfigError, listing
from stagewise.model.state import absent
from stagewise.parallel import gradients
from stagewise.runtime.rank import RankState


class SavedModel:
    """Notes how the model was built, to tell what training has changed from what makes it another model."""

    def __init__(self, rank: RankState) -> None:
        self._rank, tensors = rank, rank.model.tensors
        self._modules = dict(rank.model.front.root.named_modules())
        self._outline = {name: self._describe(name, tensor) for name, tensor in tensors.items()}
        self._ties = {alias: name for alias, name in tensors.names.items() if alias != name}
        self._trainable = {name: parameter.requires_grad for name, parameter in tensors.parameters.items()}
        self._slots = {path: set(private.buffer_table(module)) for path, module in self._modules.items()}
        self._stateful = [path for path, module in self._modules.items() if _has_extra_state(module)]

    def claims(self) -> set[str]:
        """The modules that this rank runs."""
        own = {id(module) for module in self._rank.modules().modules()}
        return {path for path, module in self._modules.items() if id(module) in own}

    def sections(self, claims: list[set[str]]) -> Sections:
        """What this rank speaks for. Modules outside all units are the last stage's, which runs all outer code."""
        rank, owned = self._rank, self._rank.model.param_placement.owned()
        if gone := [name for name, tensor in owned.items() if tensor is None]:
            raise ConfigError(f"Nothing was saved: the buffer {gone[0]} has become None. Leave an empty tensor in it.")
        context = rank.context
        speakers = {
            path: pp_rank
            for pp_rank in range(context.pp_size)
            for path in claims[context.global_rank_of(pp_rank, 0, 0)]
        }
        last = rank.plan.placement[-1]
        own = [
            path
            for path in self._modules
            if context.global_rank_of(speakers.get(path, last), 0, 0) == context.global_rank
        ]
        parameters = {name: tensor for name, tensor in rank.model.param_placement.updated.items() if name in owned}
        return {
            "outline": {} if context.global_rank else self._outline,
            "ties": {} if context.global_rank else self._ties,
            "model": owned,
            "gradients": {name: tensor.grad for name, tensor in parameters.items() if tensor.grad is not None},
            "requires_grad": {
                name: tensor.requires_grad
                for name, tensor in parameters.items()
                if tensor.requires_grad != self._trainable[name]
            },
            "new_buffers": {name: entry for path in own for name, entry in self._new_buffers(path)},
            "extra_state": {path: self._modules[path].get_extra_state() for path in self._stateful if path in own},
        }

    def check(self, checkpoint: Checkpoint, gradients_too: bool) -> None:
        if found := [f"{what}: {listing(names)}" for what, names in self._faults(checkpoint).items() if names]:
            advice = "does not fit the model, so nothing was loaded. Build the model as it was when it was saved."
            raise ConfigError("\n  ".join([f"The checkpoint {checkpoint.folder} {advice}", *found]))
        checkpoint.check("model", self._rank.model.param_placement.held)
        checkpoint.check("gradients", self._with_gradients() if gradients_too else ())
        for section in ("new_buffers", "extra_state"):
            checkpoint.check(section, checkpoint.names(section))

    def load(self, checkpoint: Checkpoint) -> None:
        """Every rank takes what modules keep besides their tensors, since planning would not move it."""
        rank, device = self._rank, self._rank.context.device
        for name in rank.model.param_placement.held:
            if name in self._trainable:
                rank.model.param_placement.store(name, checkpoint.read("model", name))
            else:  # it may have changed its dtype, or have become a view of something else
                absent.fill(rank.model.tensors[name], checkpoint.read("model", name).to(device))
        for path, module in self._modules.items():
            for name, _ in list(self._new_buffers(path)):
                key = name.rpartition(".")[2]
                setattr(module, key, None) if key in self._slots[path] else delattr(module, key)
        for name, entry in checkpoint.section("new_buffers").items():
            path, _, key = name.rpartition(".")
            vars(self._modules[path]).pop(key, None)
            self._modules[path].register_buffer(key, entry["tensor"].to(device), entry["persistent"])
        for path in self._stateful:
            self._modules[path].set_extra_state(checkpoint.read("extra_state", path))

    def load_gradients(self, checkpoint: Checkpoint) -> None:
        """And what was frozen or thawed since the model was built. Otherwise this model's own choice stands."""
        changed = checkpoint.section("requires_grad")
        for name, parameter in self._rank.model.tensors.parameters.items():
            parameter.requires_grad_(changed.get(name, self._trainable[name]))
        for name, parameter in self._with_gradients().items():
            parameter.grad = None
            if checkpoint.has("gradients", name):
                gradient = self._rank.model.param_placement.tensor_parallel.own(
                    name, checkpoint.read("gradients", name)
                )
                gradients.accumulate(parameter, gradient.to(parameter.device))

    def _with_gradients(self) -> dict[str, Tensor]:
        """A tie's gradient is with its first holder, unless the parameters are the caller's own."""
        param_placement = self._rank.model.param_placement
        return (
            param_placement.parameters
            if param_placement.in_place and not param_placement.shard
            else param_placement.updated
        )

    def _describe(self, name: str, tensor: Tensor) -> dict[str, Any]:
        kind = "parameter" if name in self._rank.model.tensors.parameters else "buffer"
        shape = self._rank.model.param_placement.tensor_parallel.shapes.get(name, tensor.shape)
        return {"kind": kind, "dtype": dtype_name(tensor.dtype), "shape": list(shape)}

    def _new_buffers(self, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Those that a module has made since it was built, and that so have no holders."""
        module = self._modules[path]
        for key, tensor in private.buffer_table(module).items():
            if tensor is not None and (name := f"{path}.{key}".lstrip(".")) not in self._rank.model.tensors.names:
                yield name, {"tensor": tensor, "persistent": key in module.state_dict(keep_vars=True)}

    def _faults(self, checkpoint: Checkpoint) -> dict[str, list[str]]:
        outline, ties = checkpoint.section("outline"), checkpoint.section("ties")
        saved = dict.fromkeys([*outline, *ties, *map(_extra_key, checkpoint.names("extra_state"))])
        own = dict.fromkeys([*self._outline, *self._ties, *map(_extra_key, self._stateful)])
        homeless = [name for name in checkpoint.names("new_buffers") if name.rpartition(".")[0] not in self._modules]
        return {
            "missing": [name for name in own if name not in saved],
            "not in the model": [name for name in saved if name not in own] + homeless,
            "tied otherwise": [name for name in own if name in saved and ties.get(name) != self._ties.get(name)],
            "different": [
                f"{name} ({_brief(outline[name])} for {_brief(entry)})"
                for name, entry in self._outline.items()
                if outline.get(name, entry) != entry
            ],
        }


def _has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def _extra_key(path: str) -> str:
    return f"the extra state of {path or 'the model'}"


def _brief(entry: dict[str, Any]) -> str:
    return f"{entry['dtype']} {entry['kind']} {entry['shape']}"
