"""The functions that call a trainer's methods in the workers, on its stand-in."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from accelerate.utils import convert_outputs_to_fp32
from torch import Tensor
from transformers import Cache

from stagewise import private
from stagewise.integrations.stand_in import Deferred, Invocation
from stagewise.integrations.transformers.accelerators import WorkersAccelerator
from stagewise.utils.overrides import Overrides

PROVIDED = frozenset(("model", "model_wrapped", "args", "state", "accelerator", "optimizer", "log"))
"""What `as_in_trainer` gives each stand-in."""


class Given(NamedTuple):
    """The parts of a trainer that go to the workers with each batch, and that a step does not change."""

    args: Any
    state: Any
    accelerator: WorkersAccelerator
    settings: list[dict[str, Any]]
    """The optimizer's groups, without their parameters."""

    @classmethod
    def of(cls, trainer: Any) -> "Given":
        state = dataclasses.replace(trainer.state, log_history=[], stateful_callbacks={})
        del state.log_history  # it grows with every log, and a step must not take it for empty
        groups = trainer.optimizer.param_groups if trainer.optimizer else []
        settings = [{key: value for key, value in group.items() if key != "params"} for group in groups]
        return cls(trainer.args, state, WorkersAccelerator(trainer.accelerator), settings)


def compute_loss(call: Invocation) -> tuple[Tensor, Any]:
    """Call `compute_loss`, and return the loss, and the loss with any outputs."""
    args, kwargs = call.arguments
    with as_in_trainer(call):
        result = type(call.host).compute_loss(call.host, call.model, *args, **kwargs)
    if isinstance(result, Tensor):
        return result, result
    return result[0], (result[0], _without_cache(result[1]))


def forward(call: Invocation) -> tuple[None, Any]:
    """Call the model."""
    args, kwargs = call.arguments
    with as_in_trainer(call):
        return None, _without_cache(call.model(*args, **kwargs))


@contextlib.contextmanager
def as_in_trainer(call: Invocation) -> Iterator[None]:
    """Complete the stand-in, and let autocast cover the model's forward alone, as accelerate does."""
    given, model, device = call.given, call.model, call.context.device
    given.accelerator.context = call.context
    args = copy.copy(given.args)
    private.transformers.set_device(args, device)
    call.provide(model=model, model_wrapped=model, args=args, state=given.state, accelerator=given.accelerator)
    call.provide(optimizer=_Optimizer(given.settings), log=Deferred(call.calls, "log"))
    with contextlib.ExitStack() as stack:
        if given.accelerator.dtype is not None:
            forward = convert_outputs_to_fp32(given.accelerator.autocast()(model.forward))
            stack.enter_context(overridden(model, {"forward": forward}))
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def overridden(instance: object, methods: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Return a context within which an object has these methods."""
    return Overrides((instance, name, method) for name, method in methods.items())


class _Optimizer(NamedTuple):
    param_groups: list[dict[str, Any]]


def _without_cache(output: Any) -> Any:
    """Drop the key-value cache from a model's output, since each rank has only its own layers' part of it."""
    if isinstance(output, Mapping) and any(isinstance(value, Cache) for value in output.values()):
        return type(output)(**{key: value for key, value in output.items() if not isinstance(value, Cache)})
    return output
