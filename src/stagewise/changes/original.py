"""The caller's side: what has been changed in the model and the loss that the pipeline was given."""

import sys
import traceback
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from stagewise import private
from stagewise.changes import holders
from stagewise.changes.holders import ARRAYS, ATOMS, COLLECTIONS, Deleted, Hook, Path, Root
from stagewise.changes.watch import Change, Entry, Watch, is_mode, is_weight, unwatched_tensors
from stagewise.errors import ConfigError, listing
from stagewise.model import blueprint, code, huggingface
from stagewise.model.front import Front
from stagewise.model.tensors import Tensors
from stagewise.options import Options
from stagewise.values.parcel import pack

_PLAIN = ("builtins", "types", "argparse", "abc", "typing")
"""The modules of the classes that do nothing with their instances' attributes."""

_PROBLEMS = {
    "hook": "The hooks of {} have changed since the pipeline copied the model, and the copy does not follow that. "
    "Register a hook before making the pipeline, or within pipe.on_ranks(fn).",
    "structure": "The pipeline has copied the model, and does not follow the addition, removal or replacement of "
    "{}. Make a new pipeline. For new values alone, call pipe.load_state_dict(model.state_dict()).",
    "value": "The new value of {} refers to the original model or cannot be copied, so the pipeline keeps the old "
    "one. Set it within pipe.on_ranks(fn).",
    "state": "The pipeline does not follow the change to {}, because running the model or the loss changes that "
    "too, and each copy keeps its own. To set it, use pipe.on_ranks(fn).",
    "weights": "The original's {} changed after the pipeline copied the model, and the pipeline keeps its own weights. "
    "If the new ones are meant for it, call pipe.load_state_dict(model.state_dict()).",
}


class Original:
    def __init__(self, front: Front, options: Options) -> None:
        self._copied = options.copy
        self._watch = Watch(holders.roots(front, options), unwatched_tensors(front.root))
        self._modules = weakref.WeakValueDictionary(front.root.named_modules())
        tensors = Tensors(front.root)
        self._parameters = {name: weakref.ref(parameter) for name, parameter in tensors.parameters.items()}
        self._trained = {name: parameter.requires_grad for name, parameter in tensors.parameters.items()}
        self._samples: dict[str, tuple[weakref.ref[Tensor], int, Tensor]] = {}
        """Until the first step, each weight with its version and a few of its values."""
        for name, parameter in tensors.parameters.items():
            if options.copy and (sample := _sample(parameter)) is not None:
                self._samples[name] = weakref.ref(parameter), private.version(parameter), sample
        self._named: set[tuple[str, str]] = set()
        self._calls = 0
        self.journal: dict[Path, Change] = {}
        """The latest change at each path, the caller's or by `on_ranks`, for workers that start anew."""
        if options.launch in ("local", "ray"):
            self.note(own for own in self._judged(self._watch.imported()) if not own.problem)

    def changes(self, training: bool) -> list[Change]:
        """Return what the workers must follow before the next call. Only training needs `requires_grad`."""
        found = self._trainability() if training else []
        changes = self._judged(self._watch.changes())
        if any(is_mode(change) for change in changes):
            changes = [change for change in changes if not is_mode(change)]
            # A module's mode means something only beside the root's, so all of them are sent.
            for name, module in self._modules.items():
                changes.append(Change((Root("module", name), "training"), module.training, holder=id(module)))
        self._check_weights(training)
        self.note(own for own in (*found, *changes) if not own.problem)
        return [*found, *changes]

    def note(self, changes: Iterable[Change]) -> None:
        for change in changes:
            self.journal.pop(change.path, None)
            self.journal[change.path] = change

    def forget_weights(self) -> None:
        """Stop comparing the original's weights, since the pipeline's have been loaded or trained."""
        self._samples = {}

    def close(self) -> None:
        """Let go of the original, and of the copies of its values."""
        self._watch = Watch({}, set())
        self._parameters, self._samples, self.journal = {}, {}, {}

    def warn(self, problems: Iterable[tuple[str, str]]) -> None:
        """Name, once, each change that the workers cannot follow. Each is a kind of problem and a name."""
        names: dict[str, list[str]] = {}
        for kind, name in problems:
            if (kind, name) not in self._named:
                self._named.add((kind, name))
                names.setdefault(kind, []).append(name)
        for kind, own in names.items():
            warnings.warn(_PROBLEMS[kind].format(listing(own, 3)), stacklevel=_callers_level())

    def _trainability(self) -> list[Change]:
        alive = {name: parameter for name, own in self._parameters.items() if (parameter := own()) is not None}
        changed = {name: own.requires_grad for name, own in alive.items() if own.requires_grad != self._trained[name]}
        if changed and self._copied and not any((self._trained | changed).values()):
            raise ConfigError(
                "All parameters of the model have been frozen since the pipeline was made, and the pipeline follows "
                "that, so nothing would be trained. To use the original as a frozen reference, pass the pipeline a "
                "copy: sw.Pipeline(copy.deepcopy(model), ...). If an adapter is switched off, train outside that block."
            )
        self._trained |= changed
        return [Change((Root("requires_grad", name),), flag, holder=id(alive[name])) for name, flag in changed.items()]

    def _check_weights(self, training: bool) -> None:
        """After the first step, the original's weights are free to change, as they do in a reference that trains."""
        changed, thorough = [], training or not self._calls
        for name, (reference, version, sample) in self._samples.items():
            parameter = reference()
            if parameter is not None and (thorough or private.version(parameter) != version):
                now = _sample(parameter)
                if now is not None and not (now.shape == sample.shape and torch.allclose(now, sample, 0, 0, True)):
                    changed.append(name)
        self._calls += 1
        if changed:
            self.forget_weights()
        self.warn(("weights", name) for name in changed)

    def _judged(self, found: Iterable[tuple[Entry, Change]]) -> list[Change]:
        """Leave out what no code reads and what is the model's own state, and mark what cannot be followed."""
        changes = []
        for entry, change in found:
            problem = "" if is_mode(change) else self._problem(entry, change)
            if problem:
                changes.append(change._replace(value=None, problem=problem))
            elif problem is not None:
                changes.append(change)
        return changes

    def _problem(self, entry: Entry, change: Change) -> str | None:
        """Return the kind of problem, "" if the change can be followed, or None if it does not concern the pipeline."""
        holder, key, value, uses = entry.holder(), change.path[-1], change.value, self._watch.uses
        if not self._is_read(entry, change):
            return None
        if uses.changes(change.path[1:], entry.classes):
            return "state" if isinstance(value, ATOMS) and not str(key).startswith("_") else None
        if key == private.BACKWARD_HOOK_KIND:
            return None
        if isinstance(key, Hook):
            return None if huggingface.is_output_hook(value) else "hook"
        if id(holder) in self._watch.modules and isinstance(key, str):
            if isinstance(value, Tensor) and (value.is_meta or is_weight(holder, key)):
                return "structure" if isinstance(value, nn.Parameter) and not value.is_meta else None
            if isinstance(value, nn.Module) or change.before == "_Unheld":
                return "structure"
        if isinstance(value, Tensor) and value.grad_fn is not None:  # it is left over from a forward
            return None
        if isinstance(value, ATOMS) or value is Deleted or self._is_portable(value):
            return ""
        return "value" if change.in_place or not isinstance(key, str) or uses.mentions(key) else None

    def _is_read(self, entry: Entry, change: Change) -> bool:
        """A trainer whose method is the loss has many attributes that the loss has nothing to do with."""
        holder = entry.holder()
        is_data = isinstance(holder, (dict, *COLLECTIONS, *ARRAYS))
        owner = entry.classes[-1] if is_data and entry.classes else type(holder)
        if any(code.is_library(cls.__module__) and cls.__module__ not in _PLAIN for cls in owner.__mro__):
            return True  # code that is not looked into may read it
        keys = change.path[-1:]
        if is_data:
            keys += tuple(key for own in (entry, *entry.aliases) for key in own.path)
        names = [key for key in keys if isinstance(key, str)]
        return not names or any(map(self._watch.uses.may_read, names))

    def _is_portable(self, value: Any) -> bool:
        """Return whether a copy of the value would mean the same in a worker. That of a hook's handle would not."""
        parts = self._watch.modules | {id(own()) for own in self._parameters.values() if own() is not None}
        if any(id(item) in parts or isinstance(item, RemovableHandle) for item in blueprint.reachable(value)):
            return False
        try:
            pack(value, stranger=True)
        except Exception:  # pickling fails in many ways, and the warning has the remedy
            return False
        return True


def _callers_level() -> int:
    """Return the `stacklevel` at which a warning from the calling function points at the user's line."""
    level = 1
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if not frame.f_globals.get("__name__", "").startswith("stagewise."):
            break
        level += 1
    return level


def _sample(parameter: Tensor) -> Tensor | None:
    """Return a few of a parameter's values, if it is an ordinary one."""
    if type(parameter) is not nn.Parameter or parameter.is_meta or parameter.layout != torch.strided:
        return None
    flat = parameter.detach().reshape(-1)
    return flat[:: len(flat) // 7 + 1].to("cpu", torch.complex128 if flat.is_complex() else torch.float64, copy=True)
