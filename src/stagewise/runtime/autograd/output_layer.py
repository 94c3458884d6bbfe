"""Put off the output layer until it is known what the model does with the logits.

The layer returns lazy logits, behind which stands its input. If the model takes a cross-entropy of them, the two are
computed together (`chunked_loss.py`). If it reads them in any other way first, the layer runs then.

Some uses show too late that the logits were needed: a read after the loss, a backward within the forward, or logits
that the model keeps. The stage then *gives up*: it raises, and the pass runs again with the layer left as it is.
"""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.model import scope
from stagewise.model.front import FrontEnd
from stagewise.model.lazy_logits import Elementwise, LazyLogits, LogitsSource, Part, TensorFn
from stagewise.model.state import absent, blueprint
from stagewise.options import Options
from stagewise.runtime.autograd.chunked_loss import CrossEntropy

SMALLEST = 2**24
"""With fewer logits in a microbatch, the chunks would cost more time than their memory is worth."""


def find(front: FrontEnd, options: Options) -> nn.Linear | None:
    """Return the linear layer with the most outputs, if the options let it be put off. The last one wins a tie.

    It need not really be an output layer, since lazy logits are exact for any use.
    """
    # An asynchronous schedule cannot run a pass again, and tensor parallelism has lazy logits of its own.
    if options.asynchronous or options.tensor_parallel > 1:
        return None
    if any(map(_is_compiled, blueprint.reachable(options.loss_fn))):  # the compiler cannot trace lazy logits
        return None
    layers: list[Any] = [module for module in front.root.modules() if type(module).forward is nn.Linear.forward]
    widest = max(reversed(layers), key=lambda layer: getattr(layer, "out_features", 0), default=None)
    if getattr(widest, "out_features", 0) <= getattr(widest, "in_features", 0):  # its input would be kept instead
        return None
    is_compiled = options.compile and not any(widest is layer for layer in front.layers().values())
    return None if is_compiled else widest


class OutputLayer:
    """Makes a linear layer return lazy logits when `unit` calls it. `weight` is the name of its weight.

    Enter it around a forward and its loss, and drop the model's output before leaving.
    """

    def __init__(self, module: nn.Linear, weight: str = "", unit: str = "") -> None:
        self.module, self._weight, self._unit = module, weight, unit
        self.sources: list[LogitsSource] = []
        """The layer's calls in the forward that is running."""
        self.has_backward = True
        """Whether a backward will use the graph of the forward that is running."""
        self._has_patched = False

    def __enter__(self) -> None:
        attributes = vars(self.module)
        self._has_patched = "forward" not in attributes and private.CALL not in attributes
        if self._has_patched:
            attributes[private.CALL] = functools.partial(self._call, private.call_of(self.module))

    def __exit__(self, error_class: type[BaseException] | None, *_: object) -> None:
        if self._has_patched:
            del vars(self.module)[private.CALL]
        sources, self.sources = self.sources, []
        if sources and error_class is None and any(source.alive() for source in sources):
            self.give_up()

    def add(self, source: LogitsSource) -> None:
        self.sources.append(source)

    def give_up(self) -> None:
        raise scope.AbsentTensorUsed(self._weight)

    def check_backward(self) -> None:
        """Give up if the model itself has begun a backward, which it may repeat or differentiate."""
        if self.sources:
            self.give_up()

    def run(self, function: TensorFn, input: Tensor, plain_loss: Callable[[], Tensor] | None = None) -> Tensor:
        """Compute the layer, or with a `plain_loss`, the chunked form of that loss. The survey overrides this."""
        return function(input)

    def must_run_at_once(self) -> bool:
        return private.has_hooks(self.module) or private.has_global_hooks() or _is_run_again()

    def owner_of_call(self, running: scope.Scope) -> "OutputLayer | None":
        """Return the object that takes charge of a call of the layer in this scope, or None if it is to run at once."""
        return self if running.unit == self._unit else None

    def _call(self, call: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if kwargs or len(args) != 1 or torch.compiler.is_compiling() or self._has_few_logits(args[0]):
            return call(*args, **kwargs)
        running = scope.current()
        owner = self.owner_of_call(running) if running and not (running.outer or self.must_run_at_once()) else None
        with private.plain_tensors():
            if owner and (dtype := self._dtype_if_lazy(args[0])):
                # This is a copy, since the model may go on to change the input in place.
                input = args[0].to(dtype, copy=True, memory_format=torch.contiguous_format)
                owner.add(source := _ChunkedSource(owner, input))
                return source.logits(Part(input, input.ndim - 1, dtype))
        return call(*args)

    def _has_few_logits(self, input: Any) -> bool:
        weight = private.parameter_table(self.module).get("weight")
        if weight is None or type(input) is not Tensor or input.is_nested:
            return False
        return (input.shape[:-1] + weight.shape[:1]).numel() < SMALLEST

    def _dtype_if_lazy(self, input: Any) -> torch.dtype | None:
        """Return the dtype of the logits for this input, or None if they must be computed at once."""
        table = private.parameter_table(self.module)
        weight, bias = table.get("weight"), table.get("bias")
        if weight is None or type(input) is not Tensor or input.is_nested or input.ndim < 2 or weight.ndim != 2:
            return None
        if input.shape[-1] != weight.shape[1]:
            return None
        if "bias" not in table or (bias is not None and bias.shape != weight.shape[:1]):
            return None
        parameters = [weight] if bias is None else [weight, bias]
        if any(absent.true_class(parameter) is not nn.Parameter for parameter in parameters):
            return None
        if any(t.layout != torch.strided or t.device != input.device for t in (input, *parameters)):
            return None
        dtypes = {_dtype_in_linear(tensor) for tensor in (input, *parameters)}
        return dtypes.pop() if len(dtypes) == 1 and input.is_floating_point() else None


class _ChunkedSource(LogitsSource):
    """One call of the layer that has been put off."""

    def __init__(self, owner: OutputLayer, input: Tensor) -> None:
        self._owner, self._input, self._module = owner, input, owner.module
        self._weight, self._bias = owner.module.weight, owner.module.bias
        super().__init__(len(self._weight))
        self._with_grad, self._autocast = torch.is_grad_enabled(), torch.is_autocast_enabled(input.device.type)
        self._state = self._state_of_parameters()

    def may_stay_lazy(self) -> bool:
        return not (self.is_whole or _is_run_again()) and torch.is_grad_enabled() == self._with_grad

    def compute_whole(self) -> Tensor:
        # After a loss, the matrix product would be made twice, and the whole logits would miss that loss's gradient.
        if self.has_loss or _is_run_again() or self._state != self._state_of_parameters():
            self.give_up()
        return self._owner.run(self._layer, self._input)

    def elementwise(self, part: Part, operation: Elementwise, dtype: torch.dtype) -> Part:
        return part._replace(dtype=dtype, pending=(*part.pending, operation))

    def link(self, part: Part) -> tuple[Callable[[Tensor], None], list[Tensor]]:
        give_up = self._owner.give_up  # a gradient comes this way only from code that has bypassed Python
        return lambda _: give_up(), [self._weight] if self._bias is None else [self._weight, self._bias]

    def give_up(self) -> None:
        self._owner.give_up()

    def cross_entropy(self, logits: LazyLogits, target: Tensor, options: dict[str, Any]) -> Tensor | None:
        part, step, class_weights = logits.part, logits.step, options["weight"]
        if self.has_loss or self._state != self._state_of_parameters() or not 0 <= options["label_smoothing"] <= 1:
            return None
        if class_weights is not None and (class_weights.requires_grad or class_weights.shape != (self.classes,)):
            return None
        loss = CrossEntropy(target.flatten(), options, part.pending, part.dtype, self._owner.check_backward)
        result = self._owner.run(
            lambda rows: loss.of_layer(rows, self._weight, self._bias, self._layer, self._owner.has_backward),
            part.local.movedim(1, -1).flatten(0, -2),
            lambda: nn.functional.cross_entropy(step.whole(), target, **options),
        )
        if options["reduction"] == "none":
            result = result.view(target.shape).clone()
        return result if torch.is_autocast_enabled(target.device.type) else result.to(part.dtype)

    def _layer(self, input: Tensor) -> Tensor:
        """Run the layer as it would have run when it was called: within its unit, and under the same autocast."""
        running, device = scope.current(), input.device.type
        with contextlib.ExitStack() as stack:
            if running is not None:
                stack.callback(setattr, running, "outer", running.outer)
                running.outer = False
            lowers = self._autocast and input.itemsize == 2
            stack.enter_context(torch.autocast(device, input.dtype if lowers else None, enabled=lowers))
            return self._module.forward(input)

    def _state_of_parameters(self) -> list[tuple[int, int, bool]]:
        with private.plain_tensors():
            parameters = private.parameter_table(self._module).values()
            return [(id(p), private.version(p), p.requires_grad) for p in parameters if p is not None]


def _is_compiled(item: object) -> bool:
    """Return whether this is a function that `torch.compile` has returned."""
    return isinstance(item, types.FunctionType) and "_dynamo" in item.__code__.co_filename


def _is_run_again() -> bool:
    """Return whether the running code is within a checkpoint, another custom function or a `torch.func` transform."""
    return private.in_custom_function() or private.checkpoint_region() is not None or private.transforming()


def _dtype_in_linear(tensor: Tensor) -> torch.dtype:
    if tensor.is_floating_point() and tensor.itemsize < 8 and torch.is_autocast_enabled(tensor.device.type):
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype
