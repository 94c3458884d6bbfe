"""Take the results of earlier stages' units and operations from their journal, in place of computing them."""

from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

from stagewise import private
from stagewise.errors import ConfigError, PipelineError
from stagewise.model.module import journal
from stagewise.model.module.blocks import HookKey
from stagewise.model.module.ledger import Ledger
from stagewise.model.module.recording import Recorder
from stagewise.model.scope import Scope
from stagewise.values import mutable


class Handover(NamedTuple):
    """What one stage sends to the next."""

    journal: list[bytes]
    """The pickled entries, in one piece for each stage that wrote some."""
    tensors: dict[int, Tensor]
    """The derived tensors that are still needed, by their numbers in the ledger."""
    resume: str
    """The unit at which the sender stopped."""


class Replay:
    """Plays handovers back within one forward. It tells the forward's `recorder` how far they have got."""

    def __init__(self, scope: Scope, ledger: Ledger, codec: journal.Codec, recorder: Recorder) -> None:
        self._scope, self._ledger, self._codec, self._recorder = scope, ledger, codec, recorder
        self.entries: deque[journal.Entry] = deque()
        """The entries that are still to be replayed."""
        self.resume = ""
        """The unit at which the replay must end. It is empty unless a replay is under way."""
        self._received: dict[int, Tensor] | None = None
        """The handover's tensors, until they have filled the stand-ins."""

    def start(self, handover: Handover) -> None:
        """Begin to replay what another stage has handed over."""
        for piece in handover.journal:
            self.entries += journal.loads(piece)
        self._received, self.resume = handover.tensors, handover.resume
        self._scope.muted = True

    def take_lone_result(self, name: str) -> Tensor | None:
        """Take the next entry and return its stand-in, if it is for `name` and needs nothing else done.

        Otherwise return None, and the caller uses `take`. This is the fast path for most entries. The journal's last
        entry never takes it, since `take` must then note the checkpoint region and fill the stand-ins.
        """
        entries = self.entries
        if len(entries) < 2 or entries[0].name != name or (description := entries[0].lone_result) is None:
            return None
        entries.popleft()
        with private.plain_tensors():
            return self._ledger.resolve(description)

    def next_hook(self, unit: str) -> HookKey | None:
        """Return the hook whose arguments the next entry has, if that hook fired within this unit."""
        return self.entries[0].hook if self.entries[0].name == unit else None

    def take(self, name: str, roots: dict[Hashable, Any]) -> Any:
        """Take the next entry, which must be for `name`, repeat its writes to `roots`, and return its result."""
        if not self.entries or self.entries[0].name != name:
            raise self._diverged(name)
        entry = self.entries.popleft()
        with private.plain_tensors():
            for path, description in entry.adopted:
                self._ledger.replay_adoption(mutable.follow(roots, path), description)
            result = self._codec.decode(entry.result, name, roots)
            self._codec.repeat_writes(entry, roots)
            self._recorder.catch_up_with(entry)
            self.fill_stand_ins()
        return result

    def finish(self, unit: str) -> None:
        """End the replay, if one is under way, at this unit. That must be where the sender stopped."""
        if self.resume:
            if self.entries or self.resume != unit:
                raise self._diverged(unit)
            self.fill_stand_ins()
            self.resume = ""
            self._scope.muted = False

    def fill_stand_ins(self) -> None:
        """Give the stand-ins the received tensors, if the journal has run out.

        This cannot wait for the stage's first unit, since a checkpoint saves its arguments before it calls the unit.
        """
        if self._received is not None and not self.entries and not private.in_custom_function():
            received, self._received = self._received, None
            with private.plain_tensors():
                self._ledger.fill_stand_ins(received)
            received.clear()

    def _diverged(self, reached: str) -> PipelineError:
        expected = self.entries[0].name if self.entries else self.resume
        return ConfigError(
            f"The model's forward ran differently on two stages: one came to {expected} where the other came to "
            f"{reached}. Its control flow must depend only on the batch, the weights and seeded random draws, not on "
            "the time, the process, state that a later part of the forward changes, or an exception that it catches "
            "between its blocks. Move such code into a block."
        )
