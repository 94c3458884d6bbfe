"""Answer the outer code's questions about the batch on the host, so that it need not wait for the GPU.

A model often looks at its batch to choose a path. transformers asks in every forward whether the attention mask has any
padding, since it can use a faster kernel if not. On a GPU each such look would drain the queue of kernels, on every
stage and for every microbatch. But the host has the batch too. So the integer operations of the outer code are noted as
they run on the GPU, and when the code asks for a value, the few that lead to it are repeated on the CPU.

A CUDA graph has its answers built in. It may be replayed for any microbatch that gives the same ones.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stagewise import private
from stagewise.batch.arguments import SMALL_BYTES, Batch, copy_to_device
from stagewise.model.scope import Call, LocalOperations
from stagewise.runtime.losses.counts import Argument, Formula, Step
from stagewise.runtime.tracing.watching import name_of
from stagewise.utils import accelerator
from stagewise.values.nested import children, rebuilt, tensors_in

_QUESTIONS = {"__bool__", "__int__", "__index__", "__contains__", "item", "tolist", "equal", "is_nonzero"}
_EXACT = {
    *("arange", "ones", "zeros", "full", "ones_like", "zeros_like", "full_like", "new_ones", "new_zeros"),
    *("to", "bool", "long", "int", "clone", "contiguous", "getitem", "view", "reshape", "flatten", "squeeze"),
    *("unsqueeze", "expand", "repeat", "cat", "pad", "where", "masked_fill"),
    *("eq", "ne", "lt", "le", "gt", "ge", "invert", "and", "or", "logical_not", "logical_and", "logical_or"),
    *("add", "radd", "sub", "rsub", "mul", "rmul", "diff", "sum", "cumsum", "all", "any", "min", "max"),
}
"""The operations whose integer results are the same on every device, by their names without underscores."""
_CONSTANTS = {type(None), type(...), bool, int, float, str, torch.Size, torch.dtype, torch.device, torch.memory_format}
_UNSEEN_WRITES = {"data", "data_ptr", "untyped_storage", "storage", "__dlpack__", "__cuda_array_interface__"}
"""Through these, code can change a tensor without changing its version."""
_MAX_DEPTH = 50  # operations in a row; a loop may make a chain that would take longer to repeat than to wait for


class _NotOnHost(Exception):
    """The host cannot compute a value, so the GPU must."""


class Question(NamedTuple):
    """A value that the outer code has asked of the batch."""

    formula: Formula
    answer: Any

    def has_same_answer(self, microbatch: Batch, known: dict[int, Any]) -> bool:
        """Ask another microbatch, which must be on the host. For `known`, see `Formula.value`."""
        try:
            return bool(_evaluate(self.formula, microbatch, known) == self.answer)
        except _NotOnHost:
            return False


class _Origin(NamedTuple):
    """How the host can compute a tensor that is on the GPU."""

    formula: Formula
    version: int
    """The tensor's version then. A later change in place makes the formula void."""
    depth: int


class HostValues(LocalOperations):
    """Follows one forward's outer code. `on_host` returns the microbatch as `arguments.on_host` gives it."""

    def __init__(self, on_host: Callable[[], Batch]) -> None:
        self._on_host = on_host
        self._origins = WeakIdKeyDictionary()
        self._known: dict[int, Any] = {}
        self._evaluated: list[Formula] = []  # `_known` goes by their ids, so they must stay alive
        self.questions: list[Question] = []

    def follow(self, microbatch: Batch, device: torch.device) -> Call:
        """Return the forward's own copy of the microbatch, and follow its tensors from now on."""
        call = microbatch.call(device)
        for path, leaf in Batch(*call).leaves().items():
            if _is_followed(leaf) and not leaf.requires_grad:
                self._origins[leaf] = _Origin(Argument(path), private.version(leaf), 0)
        return call

    def knows(self, tensor: Tensor) -> bool:
        with private.plain_tensors():
            origin = self._origins.get(tensor)
            return origin is not None and origin.version == private.version(tensor)

    def notice(self, function: Callable[..., Any]) -> None:
        if name_of(function) in _UNSEEN_WRITES or getattr(function, "__name__", "") == "__set__":
            self._origins.clear()

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self.notice(function)
        name = name_of(function)
        is_question = name in _QUESTIONS
        name = name[2:-2] if name.startswith("__") else name
        if not (is_question or name in _EXACT) or "out" in kwargs:
            return function(*args, **kwargs)
        try:
            formula = self._formula_of(function, args, kwargs)
            if is_question:
                self.questions.append(Question(formula, self._value_of(formula)))
                return copy.deepcopy(self.questions[-1].answer)  # the code may change a list
            # torch would wait while it copies a list of indices to the GPU.
            copies_list = name == "getitem" and _has_list(args[1]) and not accelerator.is_capturing(args[0].device)
            on_host = self._value_of(formula) if copies_list else None
        except _NotOnHost:
            return function(*args, **kwargs)
        result = function(*args, **kwargs) if on_host is None else copy_to_device(on_host, args[0].device)
        tensors = tensors_in((args, kwargs))
        depth = 1 + max((self._origins[tensor].depth for tensor in tensors), default=0)
        if _is_followed(result) and not (result.is_floating_point() or result.is_complex()) and depth <= _MAX_DEPTH:
            self._origins[result] = _Origin(formula, private.version(result), depth)
        return result

    def _value_of(self, formula: Formula) -> Any:
        self._evaluated.append(formula)
        return _evaluate(formula, self._on_host(), self._known)

    def _formula_of(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Formula:
        """Return the formula for a call, with nothing in it that the code could change afterwards."""

        def frozen(item: Any) -> Any:
            if isinstance(item, Tensor) and self.knows(item):
                return self._origins[item].formula
            if isinstance(item, str) and item.startswith("cuda"):
                return torch.device(item)  # which a formula replaces by the CPU
            if type(item) in _CONSTANTS:
                return item
            if type(item) in (tuple, list, slice):
                return rebuilt(item, [frozen(inner) for _, inner in children(item) or ()])
            raise _NotOnHost

        if isinstance(kwargs.get("device"), int) or (function is Tensor.to and int in map(type, args)):
            raise _NotOnHost
        return Step(function, frozen(tuple(args)), {key: frozen(value) for key, value in kwargs.items()})


def _evaluate(formula: Formula, microbatch: Batch, known: dict[int, Any]) -> Any:
    try:
        with private.no_modes(), private.no_dispatch_modes():
            return formula.value(microbatch, known)
    except (RuntimeError, IndexError, TypeError, ValueError) as error:  # the GPU has the last word on what is wrong
        raise _NotOnHost from error


def _is_followed(value: Any) -> bool:
    """Return whether a value is a small, dense tensor on a GPU, whose changes in place can be seen."""
    if type(value) is not Tensor or not value.is_cuda or value.layout != torch.strided or value.is_nested:
        return False
    return value.nbytes <= SMALL_BYTES and not value.is_inference()


def _has_list(index: Any) -> bool:
    return isinstance(index, list) or (isinstance(index, tuple) and any(isinstance(item, list) for item in index))
