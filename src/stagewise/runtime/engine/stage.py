"""One stage during one pass: its actions, and what it keeps between them."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.batch.arguments import Batch, own_copy
from stagewise.model import huggingface
from stagewise.model.front import Front
from stagewise.model.scope import Scope
from stagewise.model.state.tensors import Tensors
from stagewise.options import Options
from stagewise.plan.plan import Plan
from stagewise.runtime.autograd.boundary import Entrance, Exit, storage_of
from stagewise.runtime.autograd.grad_pool import GradBufferPool
from stagewise.runtime.autograd.offload import Offload
from stagewise.runtime.autograd.split_layers import DeferredWeightGrad
from stagewise.runtime.autograd.weight_gradients import WeightGradients
from stagewise.runtime.engine.batch_norm import DeferredStatistics
from stagewise.runtime.engine.step import StepInputs, StepOutputs
from stagewise.runtime.losses.objective import Stop
from stagewise.runtime.losses.output import add_main_loss
from stagewise.runtime.tracing.stillness import Stillness
from stagewise.runtime.tracking.attributes import Attributes, Writes
from stagewise.runtime.tracking.snapshot import Snapshot
from stagewise.runtime.weights.provider import WeightProvider
from stagewise.values.message import Message

Messages = dict[int, Message]
"""By the stage at the other end."""

_CALLER = -1
"""In place of a stage, for what a forward hands over to a loss that is computed outside the stages."""


class _Graph(NamedTuple):
    """The two ends of one forward's autograd graph."""

    entrances: dict[int, Entrance]
    exits: dict[int, Exit]
    loss: Tensor | None


class _Recipe(NamedTuple):
    """What it takes to run a forward again."""

    inputs: Messages
    state: Snapshot
    writes: Writes


class Stage:
    """What stays the same about a stage from one pass to the next."""

    def __init__(self, front: Front, tensors: Tensors, plan: Plan, index: int, grad_pool: GradBufferPool) -> None:
        self.front, self.tensors, self.plan, self.index, self.grad_pool = front, tensors, plan, index, grad_pool
        self.last = index == len(plan.stages) - 1
        layers = self.layers = [front.layer(plan.units[position].name) for position in plan.stages[index]]
        self.modules = list({m: None for layer in layers if isinstance(layer, nn.Module) for m in layer.modules()})
        self.names = [name for name, stages in plan.users.items() if index in stages]
        self.run = front.stage(plan, index)
        self.whole = functools.lru_cache(32)(functools.partial(_whole, plan, index))

    def snapshot(self) -> Snapshot:
        return Snapshot(self.tensors, self.names)


def _whole(plan: Plan, stage: int, microbatches: int) -> set[int]:
    """The microbatches whose backward is not split."""
    return {action.microbatch for order in plan.orders(microbatches) for action in order if action[:2] == ("BW", stage)}


class StageRun:
    def __init__(
        self, piece: Stage, step_inputs: StepInputs, step_outputs: StepOutputs, attributes: Attributes, options: Options
    ) -> None:
        self._piece, self._step_inputs, self._step_outputs, self._attributes = (
            piece,
            step_inputs,
            step_outputs,
            attributes,
        )
        self.last = piece.last
        self._loss_fn, self._training = options.loss_fn, step_inputs.goal == "gradients"
        self._way = piece.plan.recompute[piece.index] if self._training else "never"
        self._weight_provider = step_inputs.weight_provider or WeightProvider()
        self._autocast = functools.partial(options.autocast, step_inputs.rng_key.device, step_inputs.mixed)
        self._weight_gradients = WeightGradients(piece.modules if self._training else (), piece.grad_pool)
        if step_inputs.weight_provider:
            self._weight_gradients.added = step_inputs.weight_provider.added
        if options.cuda_graphs or self._weight_provider.moves_weights:
            self._weight_gradients.forget_casts()
        deferred = self._training and options.batch_norm == "deferred"
        self.statistics = DeferredStatistics(piece.front.root.modules() if deferred else ())
        self._bare = not (
            deferred or attributes or step_inputs.still or step_inputs.weight_provider or self._way != "never"
        )
        # A captured microbatch stands for all, and its Python costs nothing.
        self._whole = piece.whole(step_inputs.count) if self._training and not options.cuda_graphs else set()
        last_unit = step_inputs.objective.last_unit
        self._idle = last_unit is not None and piece.plan.unit_stages.get(last_unit, piece.index) < piece.index
        """Whether all its units belong to a loss that runs on the whole batch."""
        self._kept: dict[int, _Graph | _Recipe] = {}
        self._offloads: dict[int, Offload] = {}
        self._products: dict[int, list[DeferredWeightGrad]] = {}
        parameters = [piece.tensors.parameters.get(name) for name in piece.names]
        self._untouched = [parameter for parameter in parameters if parameter is not None and parameter.requires_grad]
        self.scope: Scope | None = None
        self.seed: Callable[[Tensor, float], Tensor] = torch.full_like
        """Makes the loss's gradient from the microbatch's weight."""

    def has(self, microbatch: int) -> bool:
        return microbatch < len(self._step_inputs.microbatches)

    def forward(self, microbatch: int, inputs: Messages) -> Messages:
        weight, recipe = self._step_inputs.weights[microbatch], None
        if self._bare:
            graph, scope = self._run(microbatch, inputs)
        else:
            with self._attributes.forward(self._piece.index) as writes, self.statistics.gathering():
                recipe = self._recipe(microbatch, inputs, writes)
                with self._stillness(), self._weight_provider.saving(self._offload(microbatch)):
                    graph, scope = self._run(microbatch, inputs)
        if self._training:
            self._kept[microbatch] = recipe or graph
        if scope.metrics and weight:
            self._step_outputs.metrics += [(weight, name, value) for name, value in scope.metrics]
        if graph.loss is not None:
            # A copy, since torch's elementwise losses return their mean in a storage as large as their input.
            self._step_outputs.losses.append((weight, graph.loss.detach().clone()))
        if (record := self._step_inputs.objective.record(scope)) is not None:
            self._step_outputs.records[self._piece.index, self._step_inputs.first + microbatch] = record
        scope.observer = None  # it refers to the scope, and the cycle would keep the forward's tensors
        made = {reader: exit.release() for reader, exit in graph.exits.items()}
        if _CALLER in made:
            self._step_outputs.handed[self._piece.index, microbatch] = made.pop(_CALLER)
        return made

    def expect_backward(self, microbatch: int) -> None:
        if microbatch in self._offloads:
            self._offloads.pop(microbatch).fetch()

    def backward(self, microbatch: int, gradients: Messages, split: bool) -> Messages:
        """The input gradients. The weight gradients that were put off wait for `weight_gradients`."""
        kept = self._kept.pop(microbatch)
        if answer := self._step_inputs.answers.pop((self._piece.index, microbatch), None):
            tensors = [tensor.to(self._step_inputs.rng_key.device, copy=True) for tensor in answer.tensors]
            gradients = gradients | {_CALLER: answer._replace(tensors=tensors)}
        if self._bare:
            return self._backward(microbatch, kept, gradients, split)  # type: ignore[arg-type]
        self.expect_backward(microbatch)
        writes = kept.writes if isinstance(kept, _Recipe) else self._attributes.writes[self._piece.index]
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._attributes.looking_back(writes, isinstance(kept, _Recipe)))
            stack.enter_context(self._stillness())
            if isinstance(kept, _Recipe):
                stack.callback(self._piece.snapshot().restore)
                kept.state.restore()
                with self._weight_provider.saving(None):
                    kept, scope = self._run(microbatch, kept.inputs)
                scope.observer = None
            stack.enter_context(self._weight_provider.in_backward(self._step_inputs.rng_key_of(microbatch)))
            return self._backward(microbatch, kept, gradients, split)

    def weight_gradients(self, microbatch: int, last: bool) -> None:
        self._weight_gradients.apply(self._products.pop(microbatch))
        if last:
            self.flush()

    def flush(self) -> None:
        self._weight_gradients.flush()

    def finish(self) -> None:
        assert not self._kept and not self._products, "The checker proved that nothing would be left over."

    def _run(self, microbatch: int, inputs: Messages) -> tuple[_Graph, Scope]:
        piece, step_inputs = self._piece, self._step_inputs
        entrances = {source: Entrance(message) for source, message in inputs.items()}
        received = {source: entrance.release() for source, entrance in entrances.items()}
        returns_output = step_inputs.goal == "output" or step_inputs.pauses
        self.scope = scope = self._weight_provider.scope(step_inputs.rng_key_of(microbatch), returns_output)
        scope.observer = step_inputs.objective.observer(scope, piece.last, step_inputs.first + microbatch)
        with scope, self._weight_gradients.stepping_in(microbatch not in self._whole), self._autocast():
            values, output = self._run_units(step_inputs.microbatches[microbatch], received, scope)
            values = self._weight_provider.leaving(values)
            if handed := step_inputs.objective.hand_over(scope):
                values[_CALLER] = handed
            elif piece.last and step_inputs.pauses:
                values[_CALLER] = huggingface.without_cache(output)
            elif piece.last and returns_output:
                self._step_outputs.outputs[microbatch] = output
            elif piece.last and step_inputs.objective.computes_loss:
                target = own_copy(step_inputs.microbatches[microbatch].target, scope.rng_key.device)
                add_main_loss(scope, output, target, self._loss_fn)
        self.scope = None
        for entrance in entrances.values():
            entrance.check()
        # Where `loss_weight` gives 0, the loss may be NaN, which must not reach a gradient even times zero.
        loss = functools.reduce(torch.add, scope.losses) if scope.losses and step_inputs.weights[microbatch] else None
        if loss is not None and loss.itemsize < 4:  # its seed, with the loss scale, may be beyond 16 bits
            loss = loss.float()
        return _Graph(entrances, {reader: Exit(value) for reader, value in values.items()}, loss), scope

    def _run_units(self, batch: Batch, received: dict[int, Any], scope: Scope) -> tuple[dict[int, Any], Any]:
        """Return what each later stage reads, and the model's output if this is the last stage."""
        piece = self._piece
        if not self._idle:
            with contextlib.suppress(Stop):
                values, output = piece.run(functools.partial(batch.call, scope.rng_key.device), received, scope)
                if piece.last and scope.observer:
                    scope.observer.end(output)
                return values, output
        return {reader: () for source, reader in piece.plan.crossings if source == piece.index}, None

    def _backward(self, microbatch: int, graph: _Graph, gradients: Messages, split: bool) -> Messages:
        roots: list[Any] = []
        seeds: list[Tensor] = []
        for reader, exit in graph.exits.items():
            roots += exit.roots(gradients[reader])
            seeds += gradients[reader].tensors
        if graph.loss is not None and graph.loss.requires_grad:
            roots.append(graph.loss)
            seeds.append(self.seed(graph.loss, self._step_inputs.weights[microbatch]))
        run, everywhere = functools.partial(private.backward, roots, seeds), microbatch not in self._whole
        products = self._products[microbatch] = self._weight_gradients.collect(run, split, everywhere) if roots else []
        answers = {source: entrance.answer() for source, entrance in graph.entrances.items()}
        if self._untouched:
            self._unshare(products, seeds, answers)
        return answers

    def _recipe(self, microbatch: int, inputs: Messages, writes: Writes) -> _Recipe | None:
        piece = self._piece
        if not (self._training and piece.plan.recomputes(piece.index, microbatch, len(self._step_inputs.microbatches))):
            return None
        # The forward may change its input in place.
        copies = {source: p._replace(tensors=[t.clone() for t in p.tensors]) for source, p in inputs.items()}
        return _Recipe(copies, piece.snapshot(), writes)

    def _stillness(self) -> contextlib.AbstractContextManager[Any]:
        return Stillness() if self._step_inputs.still else contextlib.nullcontext()

    def _offload(self, microbatch: int) -> Offload | None:
        if self._way != "offload":
            return None
        tensors = (self._piece.tensors[name] for name in self._piece.names)
        weights = {storage_of(tensor) for tensor in tensors if tensor is not None}
        self._offloads[microbatch] = Offload(self._step_inputs.rng_key.device, weights)
        return self._offloads[microbatch]

    def _unshare(self, products: list[DeferredWeightGrad], seeds: list[Tensor], answers: Messages) -> None:
        """Autograd may take a view of a gradient as a parameter's first `.grad`, and later adds to it in place."""
        fresh = [(parameter, parameter.grad) for parameter in self._untouched if parameter.grad is not None]
        if fresh:
            self._untouched = [parameter for parameter in self._untouched if parameter.grad is None]
            products = [*products, *self._weight_gradients.waiting()]
            needed = [*(p.gradient for p in products), *seeds, *(t for a in answers.values() for t in a.tensors)]
            storages = set(map(storage_of, needed)) - {0}
            for parameter, gradient in fresh:
                if storage_of(gradient) in storages:
                    parameter.grad = gradient.clone()
