"""Set the stages and the executor up for one pass, by wrapping their actions in the features that the pass needs.

Every feature does that in the same way: it adds a wrapper to a list. A wrapper is called as
`wrapper(action, *arguments)`, and the first of a list is the outermost. The five lists of a `StageRun` nest like this,
and the first of their arguments is the microbatch:

    F:  around_forward ( around_units ( the units and the loss ) )
    B:  around_backward ( around_units ( the recomputation, if any ), around_autograd ( backward ) )
    W:  around_weight_gradients ( the deferred weight gradients )

Around all three lies the executor's `around_actions`, whose arguments are the executor and the instruction. It is for
what other workers wait for, and so must happen even if this one skips the action or fails in it.

Most wrappers run their action `within` a context. Those of CUDA graphs (`cuda_graphs/replay.py`) may replay the action
instead. Other files add wrappers once `stage_run` has returned. `steps/passes.py` adds deferred batch norm at the end
of a list, and the checks of shared state at its front. `steps/async_updates.py` also adds its wrappers at the front.
An asynchronous schedule makes its own executor, which has no `around_actions`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from stagewise.parallel.exchange import ReplicaExchange
from stagewise.parallel.gradients import GradientReducer
from stagewise.plan.programs.lowering import Compute
from stagewise.runtime.autograd.boundary import storage_of
from stagewise.runtime.autograd.offload import Offload
from stagewise.runtime.autograd.output_layer import OutputLayer
from stagewise.runtime.compiling import Compiler
from stagewise.runtime.engine.executor import Executor
from stagewise.runtime.engine.stage import Stage, StageRun, within
from stagewise.runtime.engine.step import StepInputs, StepOutputs
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.tracing.no_randomness import NoRandomness
from stagewise.runtime.tracking.attributes import Attributes, Writes
from stagewise.runtime.weights.provider import WeightProvider

_Compute = Callable[[Executor, Compute], None]


def executor(model: LocalModel, step_inputs: StepInputs, reducer: GradientReducer) -> Executor:
    """Return the executor for one pass."""
    provider = step_inputs.weight_provider
    executor = Executor(model.context, reducer, provider, spans=step_inputs.spans)
    if provider:
        executor.around_actions.append(functools.partial(_await_weights, provider))
    if model.param_placement.tensor_parallel.cuts:
        executor.around_actions.append(functools.partial(_end_all_reduces, model))
    if step_inputs.exchange:
        executor.around_actions.append(functools.partial(_end_exchange, model, step_inputs.exchange))
    if model.context.ep_size > 1:
        executor.around_actions.append(functools.partial(_serve_experts, model))
    return executor


def stage_run(
    model: LocalModel,
    compiler: Compiler | None,
    stage: Stage,
    step_inputs: StepInputs,
    step_outputs: StepOutputs,
    attributes: Attributes,
) -> StageRun:
    """Return the stage's run for one pass. The wrappers must not refer to it, or its tensors would outlive the pass."""
    options = model.options
    if step_inputs.no_randomness or step_inputs.objective.watches_units:  # every operation must be seen
        compiler = None
    if compiler:
        stage = compiler.compiled(stage)
    autocast = functools.partial(options.autocast, step_inputs.rng_key.device, step_inputs.mixed)
    run = StageRun(stage, step_inputs, step_outputs, options.loss_fn, autocast, options.cuda_graphs)
    if attributes.is_watching:
        _isolate_attribute_writes(run, stage, step_inputs, attributes)
    if step_inputs.no_randomness:
        run.around_forward.append(within(lambda _: NoRandomness()))
        run.around_backward.append(within(lambda _: NoRandomness()))
    _apply_lazy_logits(run, model, stage, step_inputs)
    _apply_saved_tensor_hooks(run, stage, step_inputs)
    if model.param_placement.cuts:
        # Autograd has one thread for each GPU, which an inline rank would block while it waits in a collective.
        run.around_autograd.append(within(lambda _: torch.autograd.set_multithreading_enabled(False)))
    if step_inputs.goal == "gradients" and "offload" in stage.plan.recompute:
        _free_offloaded_activations(run, step_outputs)
    if compiler:
        compiler.apply(run)
    return run


def _await_weights(provider: WeightProvider, compute: _Compute, executor: Executor, instruction: Compute) -> None:
    """Wait for the weights that are being gathered or fetched. A `W` needs only their shapes."""
    if instruction.action.kind != "W":
        provider.await_weights(instruction.action.stage)
    compute(executor, instruction)


def _end_all_reduces(model: LocalModel, compute: _Compute, executor: Executor, instruction: Compute) -> None:
    """After a failure, make up for the all-reduces in which the other tensor-parallel ranks wait."""
    activity, tensor_parallel = model.context.activity, model.param_placement.tensor_parallel
    compute(executor, instruction)
    if executor.is_abandoned or activity.alarm == activity.round:
        tensor_parallel.abandon()
    tensor_parallel.end_action()


def _end_exchange(
    model: LocalModel, exchange: ReplicaExchange, compute: _Compute, executor: Executor, instruction: Compute
) -> None:
    """Let a step function's forward exchange values with the other replicas, and wait until theirs have ended too."""
    if instruction.action.kind != "F":
        compute(executor, instruction)
        return
    exchange.begin_forward()
    compute(executor, instruction)
    exchange.end_forward(lambda: executor.attempt(instruction, model.experts.end))


def _serve_experts(model: LocalModel, compute: _Compute, executor: Executor, instruction: Compute) -> None:
    """Lend this worker's experts to the other replicas until their forward or backward has ended too."""
    compute(executor, instruction)
    if instruction.action.kind != "W":
        executor.attempt(instruction, model.experts.end)


def _isolate_attribute_writes(run: StageRun, stage: Stage, step_inputs: StepInputs, attributes: Attributes) -> None:
    """Let the stage see only its own writes to the modules' attributes, and a recomputation only the earlier ones."""
    before_forward: dict[int, Writes] = {}

    @contextlib.contextmanager
    def forward(microbatch: int) -> Iterator[None]:
        with attributes.forward(stage.index) as writes:
            if stage.recomputes(microbatch, step_inputs):
                before_forward[microbatch] = writes
            yield

    def backward(microbatch: int) -> contextlib.AbstractContextManager[None]:
        if microbatch in before_forward:
            return attributes.in_backward(before_forward.pop(microbatch), True)
        return attributes.in_backward(attributes.writes[stage.index], False)

    run.around_forward.append(within(forward))
    run.around_backward.append(within(backward))


def _apply_lazy_logits(run: StageRun, model: LocalModel, stage: Stage, step_inputs: StepInputs) -> None:
    """Let the last unit's logits stay sliced, or be computed in chunks, if nothing but a loss leaves the stage."""
    only_loss = step_inputs.goal != "output" and not step_inputs.pauses and step_inputs.objective.computes_loss
    unit = stage.plan.units[-1].name if only_loss else None
    if model.context.tp_size > 1:
        sliced = unit if model.slices_logits and stage.last else None
        run.around_units.append(within(lambda _: model.sliced_layers.in_forward(sliced)))
    elif (layer := model.lazy_output_layer(step_inputs.goal, unit)) and stage.last:
        _apply_output_layer(run, layer, stage, step_inputs)


def _apply_output_layer(run: StageRun, layer: OutputLayer, stage: Stage, step_inputs: StepInputs) -> None:
    """Put off the output layer. A chunked loss finds gradients in the forward, but only if that graph is to be used."""
    begun: set[int] = set()

    def layer_for(microbatch: int) -> OutputLayer:
        will_run_again = microbatch not in begun and stage.recomputes(microbatch, step_inputs)
        begun.add(microbatch)
        layer.has_backward = step_inputs.goal == "gradients" and not will_run_again
        return layer

    run.around_units.append(within(layer_for))


def _apply_saved_tensor_hooks(run: StageRun, stage: Stage, step_inputs: StepInputs) -> None:
    """Offload activations, and let backward find weights that have moved. Autograd has one hook for both."""
    provider, offloads = step_inputs.weight_provider or WeightProvider(), run.offloads
    offloading = step_inputs.goal == "gradients" and stage.plan.recompute[stage.index] == "offload"

    def saving(microbatch: int) -> contextlib.AbstractContextManager[None]:
        if offloading:
            tensors = (stage.tensors[name] for name in stage.names)
            weights = {storage_of(tensor) for tensor in tensors if tensor is not None} | provider.stationary()
            offloads[microbatch] = Offload(step_inputs.rng_key.device, weights)
        return provider.saving(offloads.get(microbatch))

    if offloading or step_inputs.weight_provider:
        run.around_units.append(within(saving))


def _free_offloaded_activations(run: StageRun, step_outputs: StepOutputs) -> None:
    """Free a forward's offloaded activations on the device at the end of the rank's next F or B, as the plan assumes.

    The copies in `step_outputs.departures` keep that memory alive, so replacing the list frees it.
    """
    offloads = run.offloads

    @contextlib.contextmanager
    def action(microbatch: int) -> Iterator[None]:
        yield
        step_outputs.departures = offloads[microbatch].take_departures() if microbatch in offloads else []

    run.around_forward.append(within(action))
    run.around_backward.append(within(action))
