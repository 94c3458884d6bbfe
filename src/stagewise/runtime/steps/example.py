"""Match arguments to the model's signature: read `example=`, and refuse a batch that the model cannot take."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from stagewise.batch.arguments import Batch
from stagewise.errors import ConfigError
from stagewise.model.front import FrontEnd


def batch_of(example: Any, front: FrontEnd, takes_target: bool) -> Batch:
    """Read an example, or an item of `fit`'s data, as the model's arguments and the loss's target.

    It may be a mapping of keywords, a pair `(args, kwargs)`, a sequence of arguments that may end with the target, or
    one argument. The first reading that fits the model's signature is returned. If none fits, the first of all is, for
    `check_arguments` to refuse.
    """

    def with_keywords(args: Any, keywords: Mapping[str, Any]) -> Batch:
        kwargs = dict(keywords)
        target = kwargs.pop("target", None) if takes_target else None
        return Batch(tuple(args), kwargs, target)

    readings = []
    if isinstance(example, Mapping):
        readings.append(with_keywords((), example))
        if len(readings[0].kwargs) == 1:  # a list of layers takes its one argument by position
            readings.append(Batch(tuple(readings[0].kwargs.values()), {}, readings[0].target))
    elif isinstance(example, tuple | list) and example:
        if len(example) == 2 and isinstance(example[0], tuple | list) and isinstance(example[1], Mapping):
            readings.append(with_keywords(*example))
        if takes_target and len(example) > 1:
            readings.append(Batch(tuple(example[:-1]), {}, example[-1]))
        readings.append(Batch(tuple(example), {}))
    readings.append(Batch((example,), {}))
    return next((reading for reading in readings if not _mismatch(front, reading)), readings[0])


def check_arguments(front: FrontEnd, batch: Batch, takes_target: bool) -> None:
    """Raise a `ConfigError` if the batch's arguments do not fit the model's signature."""
    if not batch.has_step and (mismatch := _mismatch(front, batch)):
        hint = " target= goes to the loss only if there is a loss_fn." if "target" in batch.kwargs else ""
        if takes_target and batch.target is None and len(batch.args) > 1:
            hint = " What is meant for loss_fn goes by keyword, as target=."
        raise ConfigError(
            f"The model cannot be called with {len(batch.args)} positional arguments and the keywords "
            f"{list(batch.kwargs)}: {mismatch}. Pass what its forward takes.{hint}"
        )


def _mismatch(front: FrontEnd, batch: Batch) -> str:
    """Return why the arguments do not fit the model's signature, or "" if they do."""
    entry = front.entry()
    try:
        signature = inspect.signature(entry.forward if isinstance(entry, nn.Module) else entry, follow_wrapped=False)
        signature.bind(*batch.args, **batch.kwargs)
    except TypeError as error:
        return str(error)
    except ValueError:  # a built-in function may have no signature, and then any arguments pass
        pass
    return ""
