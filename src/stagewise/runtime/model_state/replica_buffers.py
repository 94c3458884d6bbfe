"""Give every replica the buffers that one loop over all replicas' microbatches would leave.

Each replica changes its own copy, and the values alone do not say how to merge those: equal values may be two counts
that must be added, or one cache. So the first time that a buffer changes, the loop is played for real: the pass is
run again, with each replica starting where the one before it ended. That gives the right values, shows whether the
results depend on them, and tells which rules of merging give the same. Later passes use those rules, as long as they
agree with each other.
"""

import functools
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stagewise import private
from stagewise.errors import ConfigError, PipelineError, RankLost, listing
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.model_state.batch_norm import NORMS, STATISTICS
from stagewise.runtime.model_state.rerun import Rerun
from stagewise.runtime.model_state.rollback import Rollback
from stagewise.runtime.tracking.snapshot import is_writable, same
from stagewise.values.message import pack

Moves = list[tuple[Any, Any]]
"""The value before and after the pass, in each replica that has changed it."""


def _total(moves: Moves) -> Any:
    return sum((end - start for start, end in moves[1:]), moves[0][1])


def _last(moves: Moves) -> Any:
    return moves[-1][1]


def _longest(moves: Moves) -> Any:
    return max((end for _, end in moves), key=Tensor.numel)


def _highest(moves: Moves) -> Any:
    return functools.reduce(torch.maximum, (end for _, end in moves))


def _lowest(moves: Moves) -> Any:
    return functools.reduce(torch.minimum, (end for _, end in moves))


_RULES: list[Callable[[Moves], Any]] = [_total, _last, _longest, _highest, _lowest]
_CHECKED = {8**power for power in range(16)}
"""The loop is played again at these counts of changes, in case the model has begun to use a buffer in another way."""


class ReplicaBuffers:
    """All buffers but the statistics of batch norm, whose rule is known.

    The numbers among the attributes of a changing buffer's module go with it, as the length of a cached table does.
    """

    def __init__(self, model: LocalModel) -> None:
        self._model = model
        self._owners: dict[str, dict[str, Any]] = {}
        """The attributes of each buffer's module."""
        for path, module in model.front.root.named_modules():
            for key in private.buffer_table(module):
                name = model.tensors.names.get(f"{path}.{key}".lstrip("."))
                if name and not (isinstance(module, NORMS) and key in STATISTICS):
                    self._owners.setdefault(name, vars(module))
        self._rules: dict[str, list[Callable[[Moves], Any]]] = {}
        self._changes = Counter[str]()
        self._warned = False

    def changed(self, start: Rollback) -> list[str]:
        """Return the names of the buffers that the pass has changed on this worker."""
        return [
            name for name in self._model.param_placement.held if name in self._owners and start.snapshot.changed(name)
        ]

    def merge(self, changed: list[str], start: Rollback, counts: tuple[int, ...], rerun: Rerun | None) -> None:
        """Merge the buffers that any replica of this rank has changed. All workers call this.

        `counts` are the replicas' numbers of microbatches. Without `rerun`, only rules that are known can be used.
        """
        context = self._model.context
        places = self._places(changed, start)
        own = {name: (old, self._read(name)) for name, old in places.items()}
        own = {name: (old, new) for name, (old, new) in own.items() if not _equal(old, new)}
        shares = [share for (share,) in context.dp_group.exchange("merging buffers", pack([own]))]
        names = sorted({name for share in shares for name in share})
        moves = {name: [share[name] for share in shares if name in share] for name in names}
        # What only the last replica with rows changes, no other would have seen.
        last = max((replica for replica, count in enumerate(counts) if count), default=0)
        contested = [name for name in names if any(name in share for share in shares[:last])]
        merged = {name: _last(moves[name]) for name in names}
        unknown = []
        for name in contested:
            self._changes[name] += 1
            values = [_apply(rule, moves[name]) for rule in self._rules.get(name, ())]
            due = rerun is not None and self._changes[name] in _CHECKED
            if values and all(_equal(values[0], value) for value in values) and not due:
                merged[name] = values[0]
            elif rerun is None and _is_resized(moves[name]):
                merged[name] = _longest(moves[name])
            else:
                unknown.append(name)
        if rerun is None:  # a table's length follows the table
            unknown = [name for name in unknown if name in self._owners]
        doubtful = sorted(set().union(*context.all_gather("merging buffers", lambda: unknown)))
        if doubtful and rerun is None:
            raise ConfigError(
                f"Several replicas change {listing(doubtful, 3)}, and this call cannot be repeated to find out how to "
                "merge their values. Use train_step under a synchronous schedule, or replicas=1."
            )
        if doubtful and rerun is not None:
            merged = self._play_loop(names, rerun, doubtful)
            self._learn({name: moves[name] for name in contested}, merged)
        for name, value in merged.items():
            self._write(name, value)

    def keep_first(self, changed: list[str]) -> None:
        """Give all replicas the first one's saved buffers, as DistributedDataParallel does."""
        model = self._model
        modules = model.front.root.named_modules()
        saved = {f"{path}.{key}".lstrip(".") for path, own in modules for key in private.persistent_buffers(own)}
        own = {name: self._read(name) for name in changed if name in saved}
        shares = [share for (share,) in model.context.dp_group.exchange("merging buffers", pack([own]))]
        for share in reversed(shares):
            for name, value in share.items():
                self._write(name, value)
        several = [name for name in own if sum(name in share for share in shares) > 1]
        if several and not model.context.dp_rank and not model.context.tp_rank:
            warnings.warn(
                f"Several replicas change {listing(several, 3)}, and only the first one's counts.", stacklevel=1
            )

    def _play_loop(self, names: list[str], rerun: Rerun, doubtful: list[str]) -> dict[str, Any]:
        """Return the values at the end of the loop. Each round gives one more replica its right start."""
        context = self._model.context
        ends, begin = {name: self._read(name) for name in names}, {}
        try:
            for replica in range(1, context.dp_size):
                (previous,) = context.dp_group.exchange("merging buffers", pack([ends]))[replica - 1]
                if context.dp_rank == replica:
                    begin = previous
                with rerun.rewound():
                    for name, value in begin.items():
                        self._write(name, value)
                    results = rerun.run(None)
                    ends = {name: self._read(name) for name in names}
            agree = results.matches(rerun.results())
        except RankLost:
            raise
        except PipelineError:
            agree = False
        if not all(context.all_gather("merging buffers", lambda: agree)):
            self._rules.clear()
            raise ConfigError(
                f"The model changes {listing(doubtful, 3)} during forward, and its results depend on that. Replicas "
                "run side by side, so none sees what the others' rows did, as the unsplit model would. Use replicas=1, "
                "put the module in eval mode, or let the forward read a copy that on_ranks updates between steps."
            )
        (ends,) = context.dp_group.exchange("merging buffers", pack([ends]))[-1]
        return ends

    def _learn(self, moves: dict[str, Moves], merged: dict[str, Any]) -> None:
        for name, own in moves.items():
            rules = self._rules.get(name, _RULES)
            self._rules[name] = [rule for rule in rules if _close(_apply(rule, own), merged[name], own)]
        slow = [name for name in moves if not self._rules[name]]
        if slow and not self._warned and not self._model.context.dp_rank and not self._model.context.tp_rank:
            self._warned = True
            warnings.warn(
                f"The replicas' changes to {listing(slow, 3)} cannot be added up, so each pass is run once for each "
                "replica to get them right. To go faster, let forward only add to buffers, and average in on_ranks.",
                stacklevel=1,
            )

    def _places(self, changed: list[str], start: Rollback) -> dict[str, Any]:
        """Return what the buffers, and their modules' numbers, were at the start."""
        found = {name: start.snapshot.value(name) for name in changed}
        before = dict(zip(map(id, start.attributes.stores), start.attributes.before, strict=True))
        for attributes, name in {id(self._owners[name]): name for name in reversed(changed)}.items():
            for key, value in before.get(attributes, {}).items():
                if type(value) in (int, float) and type(self._owners[name].get(key)) in (int, float):
                    found[f"{name} and its module's {key}"] = _as_tensor(value)
        return found

    def _read(self, name: str) -> Tensor | None:
        buffer, _, key = name.partition(" and its module's ")
        if key:
            return _as_tensor(self._owners[buffer][key])
        tensor = self._model.tensors[name]
        return None if tensor is None else tensor.detach().clone()

    def _write(self, name: str, value: Any) -> None:
        buffer, _, key = name.partition(" and its module's ")
        if key:
            self._owners[buffer][key] = value.item()
            return
        tensor = self._model.tensors[name]
        if value is not None and is_writable(tensor) and (tensor.shape, tensor.dtype) == (value.shape, value.dtype):
            tensor.data.copy_(value)
            return
        copy = None if value is None else value.clone()
        for table, place in self._model.tensors.places[name]:
            table[place] = copy


def _as_tensor(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.int64 if isinstance(number, int) else torch.float64, device="cpu")


def _apply(rule: Callable[[Moves], Any], moves: Moves) -> Any:
    """Return the merged value, or `NotImplemented` if the rule does not suit the shapes or the dtype."""
    try:
        return rule(moves)
    except (RuntimeError, TypeError):
        return NotImplemented


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.dtype == b.dtype and same(a, b)
    return a is None and b is None


def _close(value: Any, right: Any, moves: Moves) -> bool:
    """Return whether the value is the right one, but for the rounding of a sum in another order."""
    if _equal(value, right):
        return True
    if not (isinstance(value, Tensor) and isinstance(right, Tensor)):
        return False
    if value.shape != right.shape or not right.is_floating_point():
        return False
    size = max(float(end.double().norm()) for end in (right, *(end for _, end in moves if end is not None)))
    return float((value - right).double().norm()) <= min(64 * torch.finfo(right.dtype).eps, 0.02) * size


def _is_resized(moves: Moves) -> bool:
    """Return whether each replica has made a table of another size, as a cache does and a count does not."""
    return all(start is not None and end is not None and start.shape != end.shape for start, end in moves)
