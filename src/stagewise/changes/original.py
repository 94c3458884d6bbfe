"""Decide, in the caller's process, which changes to the original model and loss the workers must follow.

`runtime/model_state/following.py` applies the changes in the workers.
"""

import logging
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
from stagewise.changes.watch import Change, Entry, Watch, is_mode, is_plain, may_be_deliberate
from stagewise.changes.weights import Weights
from stagewise.errors import listing
from stagewise.model import code, huggingface
from stagewise.model.front import FrontEnd
from stagewise.model.state import blueprint
from stagewise.model.state.tensors import Tensors
from stagewise.options import Options
from stagewise.values.message import pack

logger = logging.getLogger(__name__)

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
    """Watches the model and the loss that the pipeline was given.

    Before each call, the pipeline sends the result of `changes` to the workers, and passes their replies to `settle`.
    """

    def __init__(self, front: FrontEnd, options: Options) -> None:
        tensors = Tensors(front.root)
        statistics = {id(tensor) for name, tensor in tensors.items() if name.rpartition(".")[2] in _STATISTICS}
        self._watch = Watch(holders.roots(front, options), statistics | set(map(id, tensors.parameters.values())))
        self._watch.ignore_unread()
        self._modules = weakref.WeakValueDictionary(front.root.named_modules())
        self._weights = Weights(tensors.parameters, options.copy, may_freeze_all=bool(front.lazy()))
        self._warned: set[tuple[str, str]] = set()
        self.journal: dict[Path, Change] = {}
        """The latest change at each path, made by the caller or by `on_ranks`. Restarted workers replay these."""
        if options.launch in ("local", "ray"):
            # These workers import the user's modules afresh, and so miss what has been set there since the import.
            imported = self._classify_all(self._watch.imported())
            self.note(change for change in imported if not (change.problem or change.doubtful))

    def changes(self, training: bool) -> list[Change]:
        """Return the changes since the last call. Changes to `requires_grad` wait for a training call."""
        flags = self._weights.requires_grad_changes() if training else []
        self.warn(self._weights.check(training))
        changes = self._classify_all(self._watch.changes())
        if any(change.problem == "structure" for change in changes):
            # The model's other changes are meant for its new submodules or parameters, which the workers lack.
            changes = [change for change in changes if change.problem or change.path[0].kind != "module"]
        if any(map(is_mode, changes)):
            changes = [change for change in changes if not is_mode(change)] + self._modes()
        return [*flags, *changes]

    def settle(self, changes: list[Change], problems: list[tuple[str, Path]]) -> None:
        """Record the changes that the workers followed, and warn of the `problems` that they reported.

        A problem is a key of `_PROBLEMS` and a path. One with an empty key gets no warning.
        """
        refused = {path for _, path in problems}
        self.note(
            change._replace(doubtful=False) for change in changes if change.path not in refused and not change.problem
        )
        self.warn((kind, holders.describe(path)) for kind, path in problems if kind)

    def note(self, changes: Iterable[Change]) -> None:
        """Put the changes at the end of the journal, in place of earlier ones at the same paths."""
        for change in changes:
            self.journal.pop(change.path, None)
            self.journal[change.path] = change

    def in_eval_mode(self) -> set[str]:
        """Return the names of the original's modules that are in eval mode."""
        return {name for name, module in self._modules.items() if not module.training}

    def stop_comparing_weights(self) -> None:
        """Stop comparing the original's weights, since the pipeline's have been loaded or trained."""
        self._weights.forget_values()

    def close(self) -> None:
        """Drop all references to the original and to the values that were remembered from it."""
        self._watch = Watch({}, set())
        self._weights = Weights({}, copied=False, may_freeze_all=True)
        self.journal = {}

    def warn(self, problems: Iterable[tuple[str, str]]) -> None:
        """Warn once of each change that the workers cannot follow, given as a key of `_PROBLEMS` and a name."""
        names: dict[str, list[str]] = {}
        for kind, name in problems:
            if (kind, name) not in self._warned:
                self._warned.add((kind, name))
                names.setdefault(kind, []).append(name)
        for kind, new_names in names.items():
            warnings.warn(_PROBLEMS[kind].format(listing(new_names, 3)), stacklevel=_callers_level())

    def _modes(self) -> list[Change]:
        """Return a change for every module's train or eval mode, since each counts only relative to the root's."""
        modules = dict(self._modules)
        changes = [
            Change((Root("module", name), "training"), module.training, holder=id(module))
            for name, module in modules.items()
        ]
        if "" not in modules:  # a list of layers is in eval mode if they all are
            changes.append(
                Change((Root("module", ""), "training"), any(module.training for module in modules.values()))
            )
        return changes

    def _classify_all(self, changes: Iterable[tuple[Entry, Change]]) -> list[Change]:
        classified = (change if is_mode(change) else self._classify(entry, change) for entry, change in changes)
        return [change for change in classified if change is not None]

    def _classify(self, entry: Entry, change: Change) -> Change | None:
        """Return the change as the workers need it, or None if it does not concern them.

        A change that cannot be followed comes back with its `problem` set.
        """
        key, value = change.path[-1], change.value
        in_model = change.path[0].kind == "module"
        unread = not self._is_read(entry, change)
        if (unread and not in_model) or key == private.BACKWARD_HOOK_KIND:
            return None
        uses = self._watch.uses
        if uses.changes(change.path[1:], entry.classes):
            return _unfollowed(change, "state") if may_be_deliberate(change) else None
        if isinstance(key, Hook):
            return None if huggingface.is_output_hook(value) else _unfollowed(change, "hook")
        doubtful = False
        module = self._modules.get(change.path[0].name) if in_model and len(change.path) == 2 else None
        if module is not None and isinstance(value, Tensor) and key in private.buffer_table(module):
            # A buffer that was loaded or cast along with the parameters counts as a weight.
            if key in _STATISTICS or self._weights.moved:
                return None
            if self._weights.written and value.numel() > 1:
                return _unfollowed(change, "weights") if may_be_deliberate(change) else None
            doubtful = code.is_library(type(module).__module__) or uses.mentions("batch_norm")
        if isinstance(value, Tensor) and (value.is_meta or value.grad_fn is not None):
            return None
        was_removed = (
            change.before == "_IdOnly"  # the old value was or held a module or a parameter
            and (value is None or value is Deleted)
            and not callable(getattr(entry.holder(), str(key), None))
        )
        if module is not None and (isinstance(value, nn.Module | nn.Parameter) or was_removed):
            return _unfollowed(change, "structure")
        if isinstance(value, types.MethodType) and id(value.__self__) in self._watch.modules:
            name = next(name for name, candidate in self._modules.items() if candidate is value.__self__)
            value = Bound(Root("module", name), value.__func__)
        if isinstance(value, ATOMS) or value is Deleted or self._is_portable(value):
            return change._replace(value=value, doubtful=doubtful, unread=unread)
        is_used = change.in_place or not isinstance(key, str) or (uses.mentions(key) and key[0] != "_")
        return _unfollowed(change, "value") if is_used else None

    def _is_read(self, entry: Entry, change: Change) -> bool:
        """Return whether the forward or the loss may read the changed value.

        If the loss is a trainer's method, for example, most of the trainer's attributes have nothing to do with it.
        """
        holder = entry.holder()
        is_data = isinstance(holder, (dict, *COLLECTIONS, *ARRAYS))
        if not is_plain(entry.classes[-1] if is_data and entry.classes else type(holder)):
            return True  # a library's code, which is not inspected, may read it
        keys = change.path[-1:]
        if is_data:
            keys += tuple(key for alias in (entry, *entry.aliases) for key in alias.path)
        names = [key for key in keys if isinstance(key, str)]
        return not names or any(map(self._watch.uses.may_read, names))

    def _is_portable(self, value: Any) -> bool:
        """Return whether a copy of the value would mean the same in a worker.

        It would not if it refers to the original's modules or parameters, or to a hook's handle.
        """
        model_ids = self._watch.modules | set(map(id, self._weights.alive().values()))
        if any(id(item) in model_ids or isinstance(item, RemovableHandle) for item in blueprint.reachable(value)):
            return False
        try:
            pack(value, stranger=True)
        except Exception as error:  # pickling fails in many ways, and the caller's warning gives the remedy
            logger.debug("A changed %s cannot be sent to the workers: %s", type(value).__name__, type(error).__name__)
            return False
        return True


def _callers_level() -> int:
    """Return the `stacklevel` at which a warning from the calling function points at the user's line."""
    for level, (frame, _) in enumerate(traceback.walk_stack(sys._getframe(1)), start=1):
        if not frame.f_globals.get("__name__", "").startswith("stagewise."):
            return level
    return 1


def _unfollowed(change: Change, problem: str) -> Change:
    return change._replace(value=None, problem=problem)
