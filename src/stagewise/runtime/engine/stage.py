"""A stage's three actions, and what it keeps for each microbatch between them.

    F  `forward`            runs the units and keeps the two ends of their autograd graph
    B  `backward`           finds the gradients of the inputs, and queues those of the weights
    W  `weight_gradients`   works off that queue

A schedule's `BW` is a `B` that queues nothing. The messages that an action takes are keyed by the stage that sent them,
and those that it returns are keyed by the stage that is to get them.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.batch.arguments import copy_to_device
from stagewise.model import huggingface
from stagewise.model.front import FrontEnd
from stagewise.model.scope import Scope
from stagewise.model.state.tensors import Tensors
from stagewise.plan.plan import Plan
from stagewise.runtime.autograd.boundary import Entrance, Exit, storage_of
from stagewise.runtime.autograd.grad_pool import GradBufferPool
from stagewise.runtime.autograd.offload import Offload
from stagewise.runtime.autograd.split_layers import DeferredWeightGrad
from stagewise.runtime.autograd.weight_gradients import WeightGradients
from stagewise.runtime.engine.host_values import HostValues, Question
from stagewise.runtime.engine.step import StepInputs, StepOutputs
from stagewise.runtime.losses.objective import StopForward
from stagewise.runtime.losses.output import add_main_loss
from stagewise.runtime.tracking.snapshot import Snapshot, is_writable
from stagewise.runtime.weights.provider import WeightProvider
from stagewise.values.message import Message

T = TypeVar("T")

Messages = dict[int, Message]
"""Messages by the stage that sent them or is to get them."""

Wrapper = Callable[..., Any]
"""A feature's wrapper of an action: `wrapper(action, *arguments)`. See `runtime/features.py` for the arguments."""

_OUTSIDE = -1
"""Stands in place of a stage for a loss that runs outside the stages: on the whole batch, or in the caller."""


class _Graph(NamedTuple):
    """The two ends of one forward's autograd graph."""

    entrances: dict[int, Entrance]
    exits: dict[int, Exit]
    loss: Tensor | None


class _Checkpoint(NamedTuple):
    """What activation recomputation keeps in place of the graph."""

    inputs: Messages
    state: Snapshot


class Stage:
    """A run of consecutive units under one plan. It holds what stays the same from one pass to the next."""

    def __init__(self, front: FrontEnd, tensors: Tensors, plan: Plan, index: int, grad_pool: GradBufferPool) -> None:
        self.front, self.tensors, self.plan, self.index, self.grad_pool = front, tensors, plan, index, grad_pool
        self.last = index == len(plan.stages) - 1
        self.layers = [front.layer(plan.units[position].name) for position in plan.stages[index]]
        nested = [module for layer in self.layers if isinstance(layer, nn.Module) for module in layer.modules()]
        self.modules = list(dict.fromkeys(nested))
        self.names = [name for name, stages in plan.users.items() if index in stages]
        """The parameters and buffers that the stage uses."""
        self.run = front.stage(plan, index)
        """Runs the units, and returns what each later stage reads and the model's output."""
        self.bw_microbatches = functools.lru_cache(32)(functools.partial(_bw_microbatches, plan, index))

    def recomputes(self, microbatch: int, step_inputs: StepInputs) -> bool:
        """Return whether the microbatch's backward runs its forward again, instead of keeping the activations."""
        count = len(step_inputs.microbatches)
        return step_inputs.goal == "gradients" and self.plan.recomputes(self.index, microbatch, count)

    def trained_parameters(self) -> list[Tensor]:
        parameters = (self.tensors.parameters.get(name) for name in self.names)
        return [parameter for parameter in parameters if parameter is not None and parameter.requires_grad]


def _bw_microbatches(plan: Plan, stage: int, microbatches: int) -> set[int]:
    """Return the microbatches for which the schedule gives the stage one `BW`, and not a `B` and a `W`."""
    return {action.microbatch for order in plan.orders(microbatches) for action in order if action[:2] == ("BW", stage)}


class StageRun:
    """One stage during one pass. With `for_capture`, its actions may be recorded as CUDA graphs."""

    def __init__(
        self,
        stage: Stage,
        step_inputs: StepInputs,
        step_outputs: StepOutputs,
        loss_fn: Callable[..., Any] | None,
        autocast: Callable[[], contextlib.AbstractContextManager[Any]],
        for_capture: bool,
    ) -> None:
        self.stage, self._inputs, self._outputs = stage, step_inputs, step_outputs
        self._loss_fn, self._autocast = loss_fn, autocast
        self._training = step_inputs.goal == "gradients"
        self._provider = step_inputs.weight_provider or WeightProvider()
        self._weight_gradients = WeightGradients(stage.modules if self._training else (), stage.grad_pool)
        if for_capture or self._provider.moves_weights:
            self._weight_gradients.disable_cast_cache()
        # A captured microbatch stands for all, so it must be ready for a split backward.
        self._bw_microbatches = (
            stage.bw_microbatches(step_inputs.count) if self._training and not for_capture else set()
        )
        last_unit = step_inputs.objective.last_unit
        self._idle = last_unit is not None and stage.plan.unit_stages.get(last_unit, stage.index) < stage.index
        """Whether all of the stage's units belong to a loss that runs once, on the whole batch."""
        self._returns_output = step_inputs.goal == "output" or step_inputs.pauses
        self._follows_host_values = step_inputs.rng_key.device.type != "cpu" and stage.front.has_outer_code
        self._kept: dict[int, _Graph | _Checkpoint] = {}
        self._deferred: dict[int, list[DeferredWeightGrad]] = {}
        self._awaiting_first_grad = stage.trained_parameters()
        self.offloads: dict[int, Offload] = {}
        """The activations in host memory, by microbatch."""
        self.questions: dict[int, list[Question]] = {}
        """What the outer code has asked of each microbatch's values."""
        self.around_forward: list[Wrapper] = []
        self.around_backward: list[Wrapper] = []
        self.around_weight_gradients: list[Wrapper] = []
        self.around_units: list[Wrapper] = []
        self.around_autograd: list[Wrapper] = []
        self.scope: Scope | None = None
        """The scope of the forward that is running or has failed, which knows the unit that it had reached."""
        self.loss_gradient = lambda loss, microbatch: torch.full_like(loss, step_inputs.loss_weights[microbatch])
        """Makes the gradient that a microbatch's backward starts from."""

    def has(self, microbatch: int) -> bool:
        """Return False for a microbatch that only other replicas have."""
        return microbatch < len(self._inputs.microbatches)

    def forward(self, microbatch: int, inputs: Messages) -> Messages:
        """Run the units on one microbatch, note its loss and metrics, and return what later stages read."""
        return wrapped(self._forward, self.around_forward)(microbatch, inputs)

    def expect_backward(self, microbatch: int) -> None:
        """Start to bring the microbatch's offloaded activations back to the device."""
        if microbatch in self.offloads:
            # Free the activations that are on their way to the host. The plan has room for one microbatch in transit.
            self._outputs.departures = []
            self.offloads.pop(microbatch).fetch()

    def backward(self, microbatch: int, gradients: Messages, split: bool) -> Messages:
        """Return the gradients of the inputs. If `split`, the weights' gradients wait for `weight_gradients`."""
        return wrapped(self._backward, self.around_backward)(microbatch, gradients, split)

    def weight_gradients(self, microbatch: int) -> None:
        """Add the weight gradients that the microbatch's backward queued. Small ones may wait for `flush`."""
        wrapped(self._add_deferred, self.around_weight_gradients)(microbatch)

    def work_ahead(self) -> bool:
        """Compute one layer's weight gradient ahead of its `W`, and return whether any was queued."""
        return self._weight_gradients.apply_one(self._deferred.values())

    def flush(self) -> None:
        """Add the small weight gradients that were waiting to be computed together with later ones."""
        self._weight_gradients.flush()

    @property
    def is_finished(self) -> bool:
        """Whether every forward has had its backward and its weight gradients."""
        return not self._kept and not self._deferred

    def _forward(self, microbatch: int, inputs: Messages) -> Messages:
        stage, weight, checkpoint = self.stage, self._inputs.loss_weights[microbatch], None
        if stage.recomputes(microbatch, self._inputs):
            copies = {source: _cloned(message) for source, message in inputs.items()}  # a unit may work in place
            checkpoint = _Checkpoint(copies, Snapshot(stage.tensors, stage.names))
        graph, scope = wrapped(self._run_units, self.around_units)(microbatch, inputs)
        if self._training:
            self._kept[microbatch] = checkpoint or graph
        if scope.value and self.stage.last:
            self._outputs.outputs[microbatch] = scope.value.pop()
        if scope.metrics and weight:
            self._outputs.metrics += [(weight, name, value) for name, value in scope.metrics]
        if graph.loss is not None:
            # A copy, since torch's elementwise losses return their mean in a storage as large as their input.
            self._outputs.losses.append((weight, graph.loss.detach().clone()))
        if (record := self._inputs.objective.record(scope)) is not None:
            self._outputs.records[stage.index, self._inputs.first + microbatch] = record
        scope.observer = None  # it refers to the scope, and the cycle would keep the forward's tensors
        messages = {reader: exit.release() for reader, exit in graph.exits.items()}
        if _OUTSIDE in messages:
            self._outputs.loss_inputs[stage.index, microbatch] = messages.pop(_OUTSIDE)
        return messages

    def _backward(self, microbatch: int, gradients: Messages, split: bool) -> Messages:
        kept = self._kept.pop(microbatch)
        if from_loss := self._inputs.loss_input_gradients.pop((self.stage.index, microbatch), None):
            tensors = [tensor.to(self._inputs.rng_key.device, copy=True) for tensor in from_loss.tensors]
            gradients = gradients | {_OUTSIDE: from_loss._replace(tensors=tensors)}
        self.expect_backward(microbatch)
        run_autograd = wrapped(self._run_autograd, self.around_autograd)
        if isinstance(kept, _Graph):
            return run_autograd(microbatch, kept, gradients, split)
        latest = Snapshot(self.stage.tensors, self.stage.names)
        try:
            kept.state.restore()
            kept, scope = wrapped(self._run_units, self.around_units)(microbatch, kept.inputs)
            scope.observer = None
            input_gradients = run_autograd(microbatch, kept, gradients, split)
            self._finish_reading_buffers(microbatch)
            return input_gradients
        finally:
            latest.restore()

    def _finish_reading_buffers(self, microbatch: int) -> None:
        """After a recomputation, compute the queued weight gradients at once if any has a buffer as its layer's input.

        The recomputation has rewound the buffers, and `_backward` is about to overwrite them with their latest values.
        """
        tensors = self.stage.tensors
        buffers = [tensors[name] for name in tensors.state_among(self.stage.names)]
        storages = {storage_of(buffer) for buffer in buffers if is_writable(buffer)}
        pending = [*self._deferred[microbatch], *self._weight_gradients.waiting()]
        if any(storage_of(deferred.input) in storages for deferred in pending):
            self._weight_gradients.apply(self._deferred[microbatch])
            self.flush()

    def _add_deferred(self, microbatch: int) -> None:
        self._weight_gradients.apply(self._deferred.pop(microbatch))

    def _run_units(self, microbatch: int, inputs: Messages) -> tuple[_Graph, Scope]:
        """Run the units and the loss, for a forward or for its recomputation."""
        stage, step_inputs, objective = self.stage, self._inputs, self._inputs.objective
        batch, device = step_inputs.microbatches[microbatch], step_inputs.rng_key.device
        entrances, received = {}, {}
        for source, message in inputs.items():
            entrances[source] = Entrance(message)
            received[source] = entrances[source].release()
        self.scope = scope = Scope(step_inputs.rng_key_of(microbatch), self._returns_output)
        scope.observer = objective.observer(scope, stage.last, step_inputs.first + microbatch)
        if step_inputs.exchange:
            scope.all_gather = step_inputs.exchange.all_gather_for(stage.index, microbatch)
        will_split = microbatch not in self._bw_microbatches
        get_call = functools.partial(batch.call, device)
        if self._follows_host_values:
            scope.local_operations = host_values = HostValues(lambda: step_inputs.host_microbatches[microbatch])
            self.questions[microbatch] = host_values.questions
            get_call = functools.partial(host_values.follow, batch, device)
        with scope, self._weight_gradients.patched(will_split), self._autocast():
            try:
                if self._idle:
                    raise StopForward
                values, output = stage.run(get_call, received, scope)
                if stage.last and scope.observer:
                    scope.observer.end(output)
            except StopForward:  # the rest of the model is left to a loss on the whole batch
                values = {reader: () for source, reader in stage.plan.crossings if source == stage.index}
                output = None
            values = self._provider.leaving(values)
            if loss_inputs := objective.hand_over(scope):
                values[_OUTSIDE] = loss_inputs
            elif stage.last and step_inputs.pauses:
                values[_OUTSIDE] = huggingface.without_cache(output)
            elif stage.last and self._returns_output:
                self._outputs.outputs[microbatch] = output
            elif stage.last and objective.computes_loss:
                add_main_loss(scope, output, copy_to_device(batch.target, device), self._loss_fn)
        self.scope = None
        for entrance in entrances.values():
            entrance.check()
        loss = _total(scope.losses, step_inputs.loss_weights[microbatch])
        return _Graph(entrances, {reader: Exit(value) for reader, value in values.items()}, loss), scope

    def _run_autograd(self, microbatch: int, graph: _Graph, gradients: Messages, split: bool) -> Messages:
        roots: list[Any] = []
        root_gradients: list[Tensor] = []
        for reader, exit in graph.exits.items():
            roots += exit.roots(gradients[reader])
            root_gradients += gradients[reader].tensors
        if graph.loss is not None and graph.loss.requires_grad:
            roots.append(graph.loss)
            root_gradients.append(self.loss_gradient(graph.loss, microbatch))
        run = functools.partial(private.backward, roots, root_gradients)
        will_split = microbatch not in self._bw_microbatches  # as the forward has assumed
        deferred = self._weight_gradients.collect(run, split, will_split) if roots else []
        self._deferred[microbatch] = deferred
        input_gradients = {source: entrance.input_gradients() for source, entrance in graph.entrances.items()}
        if self._awaiting_first_grad:
            self._copy_aliased_grads(deferred, root_gradients, input_gradients)
        return input_gradients

    def _copy_aliased_grads(
        self, deferred: list[DeferredWeightGrad], root_gradients: list[Tensor], sent: Messages
    ) -> None:
        """Copy each parameter's first `.grad` if it shares memory with a gradient that is still needed.

        Autograd may take a view of such a gradient as the first `.grad`, and later adds to it in place.
        """
        first = [(parameter, parameter.grad) for parameter in self._awaiting_first_grad if parameter.grad is not None]
        if first:
            self._awaiting_first_grad = [parameter for parameter in self._awaiting_first_grad if parameter.grad is None]
            needed = [pending.gradient for pending in [*deferred, *self._weight_gradients.waiting()]]
            needed += [tensor for message in sent.values() for tensor in message.tensors]
            storages = set(map(storage_of, needed + root_gradients)) - {0}
            for parameter, gradient in first:
                if storage_of(gradient) in storages:
                    parameter.grad = gradient.clone()


def within(context_for: Callable[[int], contextlib.AbstractContextManager[Any]]) -> Wrapper:
    """Return a wrapper that runs its action within `context_for(microbatch)`."""

    def wrapper(action: Callable[..., Any], microbatch: int, *arguments: Any) -> Any:
        with context_for(microbatch):
            return action(microbatch, *arguments)

    return wrapper


def wrapped(action: Callable[..., T], wrappers: list[Wrapper]) -> Callable[..., T]:
    """Return the action within its wrappers, of which the first is the outermost."""
    for wrapper in reversed(wrappers):
        action = functools.partial(wrapper, action)
    return action


def _cloned(message: Message) -> Message:
    return message._replace(tensors=[tensor.clone() for tensor in message.tensors])


def _total(losses: list[Tensor], weight: float) -> Tensor | None:
    """Add up a forward's loss terms. A microbatch of weight 0 has none, since they may be NaN, and 0 x NaN is NaN."""
    if not (losses and weight):
        return None
    loss = functools.reduce(torch.add, losses)
    return loss.float() if loss.itemsize < 4 else loss  # with the loss scale, its gradient may not fit 16 bits
