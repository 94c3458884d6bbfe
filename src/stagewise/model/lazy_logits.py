"""The result of an output layer, which is never made whole if the model only takes a cross-entropy of it.

The logits cost more memory than any other tensor. So the model gets a `LazyLogits`, which has their shape but no data.
Behind it stands a smaller tensor that differs from the logits only along the classes: a tensor-parallel rank's slice
(`parallel/sliced_logits.py`), or the layer's input (`runtime/autograd/output_layer.py`). Reshaping and indexing work on
that tensor. Casts, scaling, soft-capping and cross-entropy are left to its `LogitsSource`. Any other operation makes
the logits whole first, by repeating all that has been done to them.
"""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stagewise import private
from stagewise.model.state.absent import SHAPE_QUERIES
from stagewise.values.nested import map_tensors, tensors_in

TensorFn = Callable[[Tensor], Tensor]

_COPIES = {Tensor.contiguous, Tensor.clone}
_CASTS = {Tensor.float, Tensor.double, Tensor.to}
_ARITHMETIC = {Tensor.tanh, torch.tanh, Tensor.mul, Tensor.__mul__, Tensor.__rmul__, Tensor.div, Tensor.__truediv__}
_QUERIES = SHAPE_QUERIES | {Tensor.requires_grad.__get__}  # type: ignore[attr-defined]
_ASKING_FOR_GRADIENTS = {torch.autograd.grad, torch.autograd.backward, Tensor.register_hook, Tensor.retain_grad}


class Elementwise(NamedTuple):
    """An operation that treats each logit by itself."""

    function: TensorFn
    only_widens: bool
    """Whether it is a cast that changes no value."""


class Part(NamedTuple):
    """What stands behind a `LazyLogits`."""

    local: Tensor
    dim: int
    """The dimension in which the logits have their classes."""
    dtype: torch.dtype
    """The dtype of the logits."""
    pending: tuple[Elementwise, ...] = ()
    """The operations that the source has put off."""


class Step:
    """A way to compute one result whole, from that of the `parent` step if there is one."""

    def __init__(self, function: Callable[..., Tensor], parent: "Step | None" = None) -> None:
        self._function, self._parent, self._with_grad = function, parent, torch.is_grad_enabled()
        self._whole: Tensor | None = None

    def whole(self) -> Tensor:
        if self._whole is None:
            arguments = [self._parent.whole()] if self._parent else []
            with torch.set_grad_enabled(self._with_grad):
                self._whole = self._function(*arguments)
            self._parent = None  # so that a result which the model has dropped is freed
        return self._whole


class LogitsSource(ABC):
    """One call of the output layer, and all that has been computed from its result."""

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.is_whole = False
        self.has_loss = False
        """Whether a loss has bypassed the whole logits, which will therefore miss its gradient."""
        self._results: list[weakref.ref[LazyLogits]] = []

    @abstractmethod
    def compute_whole(self) -> Tensor:
        """Return what the layer itself would have returned."""

    @abstractmethod
    def elementwise(self, part: Part, operation: Elementwise, dtype: torch.dtype) -> Part:
        """Return the part that stands for an operation's result, which has that dtype."""

    @abstractmethod
    def cross_entropy(self, logits: "LazyLogits", target: Tensor, options: dict[str, Any]) -> Tensor | None:
        """Return `F.cross_entropy` of class indices, or None if it needs whole logits. All `options` are given."""

    @abstractmethod
    def link(self, part: Part) -> tuple[Callable[[Tensor], Tensor | None], list[Tensor]]:
        """Return what turns the logits' gradient into that of `part.local`, and any other tensors they depend on."""

    @abstractmethod
    def give_up(self) -> None:
        """Raise `AbsentTensorUsed`, so that the pass runs again with whole logits. In a survey, this returns."""

    def may_stay_lazy(self) -> bool:
        """Return whether an operation that is called now can do without the whole logits."""
        return not (self.is_whole or private.in_custom_function())

    def logits(self, part: Part, step: Step | None = None) -> "LazyLogits":
        """Return a lazy result. Without a `step`, it is that of the layer itself."""
        shape = [self.classes if dim == part.dim else size for dim, size in enumerate(part.local.shape)]
        backward, others = self.link(part)
        with private.plain_tensors():
            logits = _Wrap.apply(part.local, shape, part.dtype, backward, *others)
        logits.source, logits.part, logits.step = self, part, step or Step(self.compute_whole)
        self._results.append(weakref.ref(logits))
        return logits

    def alive(self) -> list["LazyLogits"]:
        """Return the lazy results that the model still holds."""
        return [logits for result in self._results if isinstance(logits := result(), LazyLogits)]

    def make_whole(self) -> None:
        """Compute all results that are alive. They are made at once, since the model may change one in place."""
        if not self.is_whole:
            self.is_whole = True
            with private.no_modes():
                for logits in self.alive():
                    logits.step.whole()


class LazyLogits(Tensor):
    """A tensor without storage, which stands for a result of a `LogitsSource`."""

    source: LogitsSource
    part: Part
    step: Step

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _QUERIES:
            with private.plain_tensors():
                return function(*args, **kwargs)
        if args and isinstance(args[0], cls) and args[0].source.may_stay_lazy():
            with private.no_modes():
                result = _lazily(function, args[0], args[1:], kwargs)
            if result is not None:
                return result
        for tensor in tensors_in((args, kwargs)):
            if function in _ASKING_FOR_GRADIENTS and isinstance(tensor, cls) and tensor.source.has_loss:
                tensor.source.give_up()
                if function is torch.autograd.grad:  # a survey goes on, and needs no true values
                    kwargs = kwargs | {"allow_unused": True, "materialize_grads": True}
        args, kwargs = map_tensors(whole, (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Serve code that bypasses Python, such as TorchScript."""
        args, kwargs = map_tensors(lambda t: whole(t).detach() if isinstance(t, cls) else t, (args, kwargs or {}))
        return function(*args, **kwargs)


class _Wrap(torch.autograd.Function):
    """Gives a `LazyLogits` a history, for a custom autograd function that takes it as an argument."""

    @staticmethod
    def forward(context: Any, local: Tensor, shape: list[int], dtype: torch.dtype, backward: Any, *_: Tensor) -> Tensor:
        context.to_local = backward
        return private.without_storage(LazyLogits, shape, dtype, local.device)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return context.to_local(gradient), *[None] * (len(context.needs_input_grad) - 1)


def whole(tensor: Tensor) -> Tensor:
    """Return the real tensor that lazy logits stand for. Any other tensor is returned as it is."""
    if not isinstance(tensor, LazyLogits):
        return tensor
    tensor.source.make_whole()
    return tensor.step.whole()


def behind(tensor: Tensor) -> Tensor:
    """Return the smaller tensor that stands behind lazy logits. Any other tensor is returned as it is."""
    return tensor.part.local if isinstance(tensor, LazyLogits) else tensor


def _lazily(function: Any, logits: LazyLogits, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Return the result of a call, or None if that needs the whole logits."""
    source, part = logits.source, logits.part
    tensors = tensors_in((args, kwargs))
    if any(type(tensor) is not Tensor for tensor in tensors):
        return None
    if function is F.cross_entropy:
        loss = source.cross_entropy(logits, args[0], kwargs) if _takes_indices(part, args[0], kwargs) else None
        source.has_loss |= loss is not None
        return loss
    if function is Tensor.__getitem__:
        args = map_tensors(torch.clone, args)  # the model may change an index before the step is repeated

    def call(tensor: Tensor) -> Tensor:
        return function(tensor, *args, **kwargs)

    if function in _CASTS or function in _ARITHMETIC:
        if tensors or "out" in kwargs:
            return None
        sample = call(part.local.new_empty([0] * part.local.ndim, dtype=part.dtype))
        if sample.device != part.local.device or not sample.is_floating_point():
            return None
        only_widens = function in _CASTS and (sample.dtype == part.dtype or sample.itemsize > part.dtype.itemsize)
        part = source.elementwise(part, Elementwise(call, only_widens), sample.dtype)
    elif function not in _COPIES:
        if kwargs or (moved := _rearranged(function, logits, args)) is None:
            return None
        part = part._replace(local=moved[0], dim=moved[1] % moved[0].ndim)
    return source.logits(part, Step(call, logits.step))


def _rearranged(function: Any, logits: LazyLogits, args: Any) -> tuple[Tensor, int] | None:
    """Rearrange the tensor behind the logits as the call would them, and return it with its classes' dimension.

    Return None unless the call is known to leave each row of classes together.
    """
    local, dim = logits.part[:2]
    if dim != local.ndim - 1 or not args:
        return None
    numbers = list(args[0] if isinstance(args[0], tuple | list) else args)
    if function is Tensor.__getitem__:
        return (local[args[0]], -1) if _spares_last_dimension(args[0], local.ndim) else None
    if not all(type(number) is int for number in numbers):
        return None
    if function in (Tensor.view, Tensor.reshape) and len(numbers) > 1:
        *rows, classes = numbers
        if classes == logits.source.classes or (classes == -1 and math.prod(rows) == math.prod(local.shape[:-1])):
            return local.reshape([*rows, local.shape[-1]]), -1
    elif function is Tensor.flatten and len(numbers) == 2 and numbers[1] not in (-1, dim):
        return local.flatten(*numbers), -1
    elif function is Tensor.transpose and len(others := [d for d in numbers if d not in (-1, dim)]) == 1:
        return local.transpose(*numbers), others[0]
    elif function is Tensor.permute:
        return local.permute(numbers), [d % local.ndim for d in numbers].index(dim)
    return None


def _spares_last_dimension(index: Any, ndim: int) -> bool:
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(type(item) in (int, slice, type(...), Tensor) for item in items):
        return False
    masks = (item for item in items if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8))
    used = len(items) + sum(mask.ndim - 1 for mask in masks)
    if used < ndim and not any(item is ... for item in items):
        return True
    return isinstance(items[-1], slice) and items[-1] == slice(None)


def _takes_indices(part: Part, target: Any, options: dict[str, Any]) -> bool:
    """Return whether a call of `F.cross_entropy` is a valid one with class indices, and has no deprecated option."""
    local = part.local
    return (
        part.dim == 1
        and isinstance(target, Tensor)
        and (target.dtype, target.device) == (torch.int64, local.device)
        and target.shape == local.shape[:1] + local.shape[2:]
        and options["size_average"] is None
        and options["reduce"] is None
        and options["reduction"] in ("none", "sum", "mean")
    )
