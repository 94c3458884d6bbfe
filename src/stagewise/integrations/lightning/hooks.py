"""Find the hooks that run between two accumulation batches, and so may depend on the steps or affect them."""

import dis
import inspect
from typing import Any

from lightning.pytorch import Trainer

_BETWEEN_BATCHES = (
    *("on_train_batch_start", "on_train_batch_end", "on_before_zero_grad"),
    *("on_before_backward", "backward", "on_after_backward"),
)
_HARMLESS = ("lightning.pytorch.core.", "lightning.pytorch.callbacks.")
"""The packages of the defaults, and of the callbacks that only show progress or wait for the optimizer's step."""
_WAYS_TO_THE_STEP = {"lightning_module", "model", "strategy", "callback_metrics", "logged_metrics"}


def between_batches(trainer: Trainer) -> str:
    """Return the name of a hook that needs each step to have run before the next batch, or "" if there is none."""
    for owner in (trainer.lightning_module, *trainer.callbacks):
        for name in _BETWEEN_BATCHES:
            hook = getattr(owner, name, None)
            is_unknown = hook is not None and not getattr(hook, "__module__", "").startswith(_HARMLESS)
            if is_unknown and (owner is trainer.lightning_module or _may_reach_the_step(hook)):
                return f"{type(owner).__name__}.{name}"
    return ""


def _may_reach_the_step(hook: Any) -> bool:
    """Return whether a callback's hook uses the module, the loss or the outputs, or assigns a global."""
    if (code := getattr(inspect.unwrap(hook), "__code__", None)) is None or code.co_argcount < 3:
        return True
    harmless = {*code.co_varnames[:2], "batch", "batch_idx"}  # the first two are the callback and the trainer
    others = set(inspect.signature(hook).parameters) - harmless
    for instruction in dis.get_instructions(code):
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if instruction.opname == "STORE_GLOBAL" or not (others | _WAYS_TO_THE_STEP).isdisjoint(names):
            return True
    return False
