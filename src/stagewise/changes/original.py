"""The caller's side: what has been changed in the model and the loss that the pipeline was given."""

import sys
import traceback
import types
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from stagewise import private
from stagewise.changes import holders
from stagewise.changes.holders import ARRAYS, ATOMS, COLLECTIONS, Bound, Deleted, Hook, Path, Root
from stagewise.changes.watch import Change, Entry, Watch, is_mode, is_plain, may_be_meant
from stagewise.changes.weights import Weights
from stagewise.errors import listing
from stagewise.model import code, huggingface
from stagewise.model.front import Front
from stagewise.model.state import blueprint
from stagewise.model.state.tensors import Tensors
from stagewise.options import Options
from stagewise.values.message import pack

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_PROBLEMS = {
    "hook": "The hooks of {} have changed since the pipeline copied the model, and the copy does not follow that. "
    "Register a hook before making the pipeline, or within pipe.on_ranks(fn).",
    "structure": "The pipeline has copied the model, and does not follow the addition, removal or replacement of "
    "{}. Make a new pipeline. For new values alone, call pipe.load_state_dict(model.state_dict()).",
    "value": "The new value of {} refers to the original model or cannot be copied, so the pipeline keeps the old "
    "one. Set it within pipe.on_ranks(fn).",
    "state": "The pipeline does not follow the change to {}, because running the model or the loss may change that "
    "too, and each copy keeps its own. To set it, use pipe.on_ranks(fn).",
    "weights": "The original's {} changed after the pipeline copied the model, and the pipeline keeps its own weights. "
    "If the new ones are meant for it, call pipe.load_state_dict(model.state_dict()).",
}


class Original:
    def __init__(self, front: Front, options: Options) -> None:
        tensors = Tensors(front.root)
        statistics = {id(tensor) for name, tensor in tensors.items() if name.rpartition(".")[2] in _STATISTICS}
        self._watch = Watch(holders.roots(front, options), statistics | set(map(id, tensors.parameters.values())))
        self._watch.ignore_unread()
        self._modules = weakref.WeakValueDictionary(front.root.named_modules())
        self._weights = Weights(tensors.parameters, options.copy, may_freeze_all=bool(front.lazy()))
        self._named: set[tuple[str, str]] = set()
        self.journal: dict[Path, Change] = {}
        """The latest change at each path, the caller's or by `on_ranks`, for workers that start anew."""
        if options.launch in ("local", "ray"):
            self.note(own for own in self._judged(self._watch.imported()) if not (own.problem or own.doubtful))

    def changes(self, training: bool) -> list[Change]:
        """Return what the workers must follow before the next call. Only training needs `requires_grad`."""
        flags = self._weights.flags() if training else []
        self.warn(self._weights.look(training))
        changes = self._judged(self._watch.changes())
        if any(change.problem == "structure" for change in changes):  # the model's settings are for the new parts
            changes = [change for change in changes if change.problem or change.path[0].kind != "module"]
        if any(map(is_mode, changes)):
            changes = [change for change in changes if not is_mode(change)] + self._modes()
        return [*flags, *changes]

    def settle(self, changes: list[Change], problems: list[tuple[str, Path]]) -> None:
        """Remember the changes that the workers have followed, and name the others, unless their kind is empty."""
        refused = {path for _, path in problems}
        self.note(
            change._replace(doubtful=False) for change in changes if change.path not in refused and not change.problem
        )
        self.warn((kind, holders.describe(path)) for kind, path in problems if kind)

    def note(self, changes: Iterable[Change]) -> None:
        for change in changes:
            self.journal.pop(change.path, None)
            self.journal[change.path] = change

    def forget_weights(self) -> None:
        """Stop comparing the original's weights, since the pipeline's have been loaded or trained."""
        self._weights.forget_values()

    def close(self) -> None:
        """Let go of the original, and of the copies of its values."""
        self._watch = Watch({}, set())
        self._weights, self.journal = Weights({}, False, True), {}

    def warn(self, problems: Iterable[tuple[str, str]]) -> None:
        """Name, once, each change that the workers cannot follow. Each is a kind of problem and a name."""
        names: dict[str, list[str]] = {}
        for kind, name in problems:
            if (kind, name) not in self._named:
                self._named.add((kind, name))
                names.setdefault(kind, []).append(name)
        for kind, own in names.items():
            warnings.warn(_PROBLEMS[kind].format(listing(own, 3)), stacklevel=_callers_level())

    def _modes(self) -> list[Change]:
        """Return all modules' modes, since one means something only beside the root's."""
        modules = dict(self._modules)
        changes = [
            Change((Root("module", name), "training"), own.training, holder=id(own)) for name, own in modules.items()
        ]
        if "" not in modules:  # a list of layers is in eval mode if they all are
            changes.append(Change((Root("module", ""), "training"), any(own.training for own in modules.values())))
        return changes

    def _judged(self, found: Iterable[tuple[Entry, Change]]) -> list[Change]:
        judged = (change if is_mode(change) else self._judge(entry, change) for entry, change in found)
        return [change for change in judged if change is not None]

    def _judge(self, entry: Entry, change: Change) -> Change | None:
        """Mark a change with what the workers must know of it, or return None if it does not concern them."""
        holder, key, value, uses = entry.holder(), change.path[-1], change.value, self._watch.uses
        in_model, unread = change.path[0].kind == "module", not self._is_read(entry, change)
        if (unread and not in_model) or key == private.BACKWARD_HOOK_KIND:
            return None
        if uses.changes(change.path[1:], entry.classes):
            return _unfollowed(change, "state") if may_be_meant(change) else None
        if isinstance(key, Hook):
            return None if huggingface.is_output_hook(value) else _unfollowed(change, "hook")
        doubtful = False
        module = self._modules.get(change.path[0].name) if in_model and len(change.path) == 2 else None
        if module is not None and isinstance(value, Tensor) and key in private.buffer_table(module):
            # What has been loaded or cast along with the parameters is a weight too.
            if key in _STATISTICS or self._weights.moved:
                return None
            if self._weights.written and value.numel() > 1:
                return _unfollowed(change, "weights") if may_be_meant(change) else None
            doubtful = code.is_library(type(module).__module__) or uses.mentions("batch_norm")
        if isinstance(value, Tensor) and (value.is_meta or value.grad_fn is not None):
            return None
        is_gone = (
            change.before == "_Unheld"
            and (value is None or value is Deleted)
            and not callable(getattr(holder, str(key), None))
        )
        if module is not None and (isinstance(value, nn.Module | nn.Parameter) or is_gone):
            return _unfollowed(change, "structure")
        if isinstance(value, types.MethodType) and id(value.__self__) in self._watch.modules:
            name = next(name for name, own in self._modules.items() if own is value.__self__)
            value = Bound(Root("module", name), value.__func__)
        if isinstance(value, ATOMS) or value is Deleted or self._is_portable(value):
            return change._replace(value=value, doubtful=doubtful, unread=unread)
        is_used = change.in_place or not isinstance(key, str) or (uses.mentions(key) and key[0] != "_")
        return _unfollowed(change, "value") if is_used else None

    def _is_read(self, entry: Entry, change: Change) -> bool:
        """A trainer whose method is the loss has many attributes that the loss has nothing to do with."""
        holder = entry.holder()
        is_data = isinstance(holder, (dict, *COLLECTIONS, *ARRAYS))
        if not is_plain(entry.classes[-1] if is_data and entry.classes else type(holder)):
            return True  # code that is not looked into may read it
        keys = change.path[-1:]
        if is_data:
            keys += tuple(key for own in (entry, *entry.aliases) for key in own.path)
        names = [key for key in keys if isinstance(key, str)]
        return not names or any(map(self._watch.uses.may_read, names))

    def _is_portable(self, value: Any) -> bool:
        """Return whether a copy of the value would mean the same in a worker. That of a hook's handle would not."""
        parts = self._watch.modules | set(map(id, self._weights.alive().values()))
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


def _unfollowed(change: Change, problem: str) -> Change:
    return change._replace(value=None, problem=problem)
