"""Run a unit, or an operation on derived tensors, and write down what a later stage needs in order to replay it."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor

from stagewise import private
from stagewise.model import randomness
from stagewise.model.module import journal
from stagewise.model.module.blocks import HookKey
from stagewise.model.module.ledger import Ledger
from stagewise.model.module.watching import Watched
from stagewise.values import mutable
from stagewise.values.nested import children, rebuilt, tensors_in

logger = logging.getLogger(__name__)


class Recorder:
    """Writes the journal of one forward.

    With `caching`, a tensor that a unit changes in place within one of its arguments is taken for that unit's cache,
    and stays on the unit's rank.
    """

    def __init__(self, ledger: Ledger, codec: journal.Codec, caching: bool) -> None:
        self._ledger, self._codec, self._caching = ledger, codec, caching
        self._entries: list[journal.Entry] = []
        self.region: object = None
        """The activation checkpoint within which the latest entry was made or replayed."""

    def begin(self, rng_key: randomness.RngKey) -> None:
        """Note the state of the random generators at the start of the forward."""
        self._rng_tracker = randomness.RngTracker(rng_key)

    def catch_up_with(self, entry: journal.Entry) -> None:
        """Go on from an entry that has been replayed, with the generators as that entry left them."""
        self._rng_tracker.apply(*entry.rng_changes)
        self.region = private.checkpoint_region()

    def take_piece(self) -> bytes:
        """Return the entries that were recorded since the last call, as one piece of a journal."""
        entries, self._entries = self._entries, []
        return journal.dumps(entries)

    def is_derived(self, tensor: Tensor) -> bool:
        """Return whether a tensor is a parameter or a buffer, or depends on one."""
        return tensor in self._ledger or id(tensor) in self._codec.keys

    def record(self, name: str, inputs: journal.Inputs, watched: list[Watched], run: Callable[[], Any]) -> Any:
        """Run a unit or an operation, and record its result and what it changed in `inputs`.

        Only a unit can change containers, so for an operation nothing is `watched`.
        """
        with private.plain_tensors():
            local = [(path, t) for path, t in inputs.values() if isinstance(t, Tensor) and not self.is_derived(t)]
            versions = [private.version(tensor) for _, tensor in local]
        result = run()
        with private.plain_tensors():
            adopted = self._adopt_written(local, versions, result, inputs) if local else ()
            result = self._wrap(result, inputs)
            try:
                changes = [change for part in watched for change in part.changes()]
                encoded = self._codec.encode(result, inputs)
                writes = [write for change in changes for write in self._codec.encode_change(*change, inputs)]
                entry = journal.Entry(name, encoded, None, tuple(writes), adopted)
            except Exception as error:  # it matters only if a later stage replays the entry, and that stage raises
                _log_unpicklable(name, repr(error))
                entry = journal.Entry(name, None, adopted=adopted)
            self._append(entry, with_python_rng=bool(watched))
        return result

    def record_hook(self, unit: str, inputs: journal.Inputs, key: HookKey, arguments: Any) -> Any:
        """Record the arguments of a forward hook within a unit, and return them as the outer code is to get them."""
        with private.plain_tensors():
            arguments = self._wrap(arguments, inputs)
            try:
                encoded = self._codec.encode(arguments, inputs)
            except Exception as error:  # as in `record`
                _log_unpicklable(unit, repr(error))
                encoded = None
            self._append(journal.Entry(unit, encoded, hook=key), with_python_rng=True)
        return arguments

    def _adopt_written(
        self, local: list[tuple[mutable.Path, Tensor]], versions: list[int], result: Any, inputs: journal.Inputs
    ) -> tuple[Any, ...]:
        """Let the ledger adopt each local input that has become derived, and return their paths and descriptions.

        `out = torch.zeros(...); out[i] = block(x)` makes `out` derived. So does a result that is a view of it, since
        later code may write to `out` through that view.
        """
        viewed = {id(private.base(tensor)) for tensor in tensors_in(result) if id(tensor) not in inputs}
        adopted = []
        for (path, tensor), version in zip(local, versions, strict=True):
            if private.version(tensor) != version or id(private.base(tensor)) in viewed:
                is_cache = self._caching and len(path) > 1
                adopted.append((path, self._ledger.adopt(tensor, place=journal.place_of(path) if is_cache else "")))
        return tuple(adopted)

    def _append(self, entry: journal.Entry, with_python_rng: bool) -> None:
        """Add an entry to the journal, with the generators' state, since a stage that replays it draws nothing."""
        changes = self._rng_tracker.changes(with_python_rng)
        if any(changes):
            entry = entry._replace(rng_changes=changes)
        elif entry.result is not None and not (entry.hook or entry.writes or entry.adopted):
            pickled, descriptions = entry.result
            if not pickled:  # the result is a single derived tensor
                entry = journal.Entry(entry.name, entry.result, lone_result=descriptions[0])
        self._entries.append(entry)
        self.region = private.checkpoint_region()

    def _wrap(self, value: Any, inputs: journal.Inputs) -> Any:
        """Replace newly computed tensors with handles. Lists and dicts keep their identity, and change in place."""
        if isinstance(value, Tensor):
            on_every_stage = id(value) in self._codec.keys or (id(value) in inputs and value not in self._ledger)
            return value if on_every_stage else self._ledger.wrap(value)
        if id(value) in inputs or not tensors_in(value):
            return value
        if isinstance(value, tuple):
            return rebuilt(value, [self._wrap(item, inputs) for item in value])
        if isinstance(value, list | dict):
            for key, item in children(value) or ():
                value[key] = self._wrap(item, inputs)
        return value


@functools.lru_cache(1024)  # so that the line is logged once, and not for every microbatch
def _log_unpicklable(name: str, reason: str) -> None:
    logger.debug("No later stage can replay %s, since what it returns or stores cannot be pickled: %s", name, reason)
