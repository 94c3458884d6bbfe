"""Hold back `on_train_batch_end` until a batch's step has run, so that it gets the step's real outputs."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

from lightning.pytorch import Callback, LightningModule, Trainer

_HOOK = "on_train_batch_end"


class BatchEnds:
    """Within the context, the hook of the module and of the user's callbacks is called for a whole window at its end.

    Lightning's own callbacks, such as the progress bar, do not read the outputs, and are left alone.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        owners = [*trainer.callbacks, trainer.lightning_module]
        self._owners = [owner for owner in owners if not getattr(owner, _HOOK).__module__.startswith("lightning.")]
        self._waiting: list[Any] = []
        """The batches of this window, with their indices."""
        self._outputs: list[Any] | None = None
        """Their outputs, once they have run."""

    def __enter__(self) -> Self:
        for owner in self._owners:
            vars(owner)[_HOOK] = _Held(owner, self._hold)
        return self

    def __exit__(self, *_: object) -> None:
        for owner in self._owners:
            del vars(owner)[_HOOK]

    def note(self, results: list[Any]) -> None:
        """Take the results of `training_step` for the batches so far, or none if the latest has only been queued."""
        self._outputs = list(map(self._as_outputs, results))

    def _hold(self, owner: Callback | LightningModule, *arguments: Any) -> None:
        """Take the place of each owner's hook. The last owner's call makes all the real ones, in Lightning's order."""
        if owner is not self._owners[-1]:
            return
        *_, outputs, batch, batch_idx = arguments
        results, self._outputs = self._outputs, None
        if results is None:  # there was no step, as for a batch of None
            self._call_hooks(outputs, batch, batch_idx)
            return
        self._waiting.append((batch, batch_idx))
        if results:
            waiting, self._waiting = self._waiting[-len(results) :], []
            for outputs, (batch, batch_idx) in zip(results, waiting, strict=True):
                self._call_hooks(outputs, batch, batch_idx)

    def _call_hooks(self, *arguments: Any) -> None:
        module = self._trainer.lightning_module
        for owner in self._owners:
            leading = () if owner is module else (self._trainer, module)
            getattr(type(owner), _HOOK)(owner, *leading, *arguments)

    def _as_outputs(self, result: Any) -> dict[str, Any]:
        """Return a step's result as Lightning passes it on, with the loss divided among the window's batches."""
        if result is None:
            return {}
        outputs = dict(result) if isinstance(result, Mapping) else {"loss": result}
        return outputs | {"loss": outputs["loss"] / self._trainer.accumulate_grad_batches}


class _Held:
    """An owner's hook while it is held back. A copy of the owner gets its class's hook."""

    def __init__(self, owner: Any, hold: Callable[..., None]) -> None:
        self._owner, self._hold = owner, hold

    def __call__(self, *arguments: Any) -> None:
        self._hold(self._owner, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (getattr(type(self._owner), _HOOK), self._owner)
