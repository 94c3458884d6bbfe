"""One worker's side of every call of a pipeline.

A launch does no more than start a `Worker` for each device and call the same method on all of them. The public
methods here are that protocol: callers name them as `Worker.train_step`, so mypy checks their arguments and results.
"""

import dataclasses
import functools
import math
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from stagewise.batch.arguments import Batch
from stagewise.changes.watch import Change
from stagewise.errors import ConfigError, PipelineError, RankError, RankLost
from stagewise.model.front import FrontEnd
from stagewise.model.state import gradients
from stagewise.options import Options
from stagewise.parallel.context import ParallelContext, rank_error
from stagewise.plan.plan import Plan
from stagewise.plan.profile import Profile
from stagewise.results import EvalResult, StepResult, Verification
from stagewise.runtime.autoplan import startup
from stagewise.runtime.calls import on_ranks, step_functions
from stagewise.runtime.calls.decisions import CallSpec
from stagewise.runtime.calls.inference import Inference
from stagewise.runtime.calls.pauses import Output, Pauses
from stagewise.runtime.calls.profiling import profile
from stagewise.runtime.calls.runner import BatchRunner
from stagewise.runtime.calls.verify import verify
from stagewise.runtime.engine.step import StepInputs
from stagewise.runtime.generation.call import generate, try_tensor_plan
from stagewise.runtime.model_state.rollback import Backup
from stagewise.runtime.optim.optimizer import Optimization
from stagewise.runtime.saving import files, nonfinite, saved_optimizer, state_dict
from stagewise.runtime.saving.checkpoints import Checkpoints, Loaded, SaveRequest
from stagewise.runtime.steps import asynchronous, intake, optimizer_trial, passes, switching, update
from stagewise.runtime.steps.example import batch_of
from stagewise.runtime.steps.intake import LocalBatch
from stagewise.runtime.steps.passes import Outcome, Replan
from stagewise.runtime.tracking.release import drop_tracebacks
from stagewise.runtime.weights import stash
from stagewise.transport.base import Transport
from stagewise.utils import accelerator
from stagewise.values.message import Message
from stagewise.values.nested import map_tensors

T = TypeVar("T")


class Worker:
    """Serves a pipeline's calls on one device. Unless a method says otherwise, all workers must call it together.

    All of them raise the same `PipelineError` and can go on afterwards, except after a `RankLost`.
    """

    def __init__(self, transport: Transport, front: FrontEnd, options: Options) -> None:
        self.context = ParallelContext(transport, options.replicas, options.tensor_parallel, options.expert_parallel)
        self._front, self._options = front, options
        self._stream: asynchronous.AsyncStream | None = None
        """The microbatches that an asynchronous schedule has under way."""
        self._is_averaged = False
        """Whether the moving average stands in the place of the weights."""

    def call(self, method: Callable[..., T], *args: Any) -> T:
        """Call one of the methods below. An error that only this worker knows of ends the pipeline."""
        activity, earlier_error = self.context.activity, sys.exception()
        try:
            activity.call = method.__name__
            with torch.inference_mode(False):
                if self._options.asynchronous:
                    self._prepare_asynchronous(method)
                return method(self, *args)
        except PipelineError as error:
            self.context.check_device(error, method.__name__)
            drop_tracebacks(error, earlier_error)
            raise
        except Exception as error:  # the other workers do not know of it, and so are out of step
            self.context.check_device(error, method.__name__)
            raise rank_error(self.context.global_rank, method.__name__, error, RankLost) from error
        finally:
            activity.call = ""

    # Starting and closing

    def start(self) -> state_dict.Contents:
        """Make a first plan, and return the list of tensors for the caller to load."""
        with self.context.activity.long_timeout():
            rank = self._rank = startup.start(self._front, self._options, self.context)
        self._model, self._training = rank.model, rank.training
        self._runner, self._inference = BatchRunner(rank), Inference(rank)
        self._checkpoints, self._pauses = Checkpoints(rank), Pauses(rank)
        return self.contents()

    def complete(self) -> None:
        """Build and check the optimizer, now that the weights are loaded."""
        rank, options = self._rank, self._rank.options
        with self.context.activity.long_timeout():
            if options.optimizer is not None:
                build = functools.partial(Optimization, options, self._model.tensors.parameters, self.context.device)
                self._training.optimization = self.context.run_on_all("optimizer=", build)
                optimizer_trial.check(rank)
            rank.begin_training()
        optimizer_trial.check_placement(rank)
        if options.asynchronous and self._training.optimization:
            stash.check_optimizers(options.asynchronous, self._training.optimization.optimizers)
            asynchronous.check_ties(rank)
        self._initial_settings = saved_optimizer.settings(rank)

    def plan_with(self, example: Any) -> None:
        """Plan with the user's `example=`."""
        self._runner.local_batch(CallSpec("planning", "gradients", may_lack_target=True), self.batch_of(example))

    def close(self) -> list[weakref.ref[Any]]:
        """Let go of all tensors, and return references to the weights and the optimizer, which should now be gone."""
        owned: list[Any] = list(self._front.root.parameters()) if self._options.copy else []
        if rank := vars(self).get("_rank"):
            if rank.training.optimization:
                owned += rank.training.optimization.optimizers
                if not self._options.copy:  # the caller's own optimizer may be next to read `.grad`
                    for parameter in filter(gradients.is_narrow, rank.model.tensors.parameters.values()):
                        gradients.set_dtype(parameter, parameter.dtype)
            # The traceback of an error that the caller has kept may still lead to these.
            for state in (rank.model, rank.training, rank):
                vars(state).clear()
        vars(self).clear()
        return [weakref.ref(item) for item in owned]

    # Training

    def train_step(self, batch: Batch) -> StepResult:
        """Run the forwards and backwards of a batch, and update the weights."""
        optimization, spec = self._optimization("train_step"), CallSpec("train_step", "gradients")
        update.check_not_torn(self._rank)
        self._use_live_weights("train_step", training=True)
        if self._options.asynchronous:
            # Parameters cannot be frozen or unfrozen while microbatches are under way.
            if self._stream and any(self.context.all_gather("train_step", self._rank.following.has_waiting_flags)):
                self.drain()
            return self._runner.run(spec, batch, self._feed)
        backup, earlier_result = None, self._training.last_result

        def attempt(_: LocalBatch, step_inputs: StepInputs) -> Outcome | Replan:
            nonlocal backup
            optimizer_trial.check_placement(self._rank)  # planning or unfreezing may have changed it
            if not optimization.has_stepped:  # if its first step fails, the batch is undone too
                backup = Backup(self._model, None, copy_gradients=True)
            return passes.attempt(self._rank, step_inputs)

        self._count_batch(self._runner.run(spec, batch, attempt))
        try:
            return self._update()
        except RankError:
            if backup:
                backup.restore()
                self._training.calls -= 1
                self._training.last_result = earlier_result
            else:
                gradients.pop_all(self._model.param_placement.local)
            raise

    def forward_backward(self, batch: Batch) -> StepResult:
        """Add a batch's gradients to those that have accumulated."""
        self._use_live_weights("forward_backward", training=True)
        spec = CallSpec("forward_backward", "gradients")
        self._count_batch(self._runner.run(spec, batch, lambda _, inputs: passes.attempt(self._rank, inputs)))
        return self._training.last_result

    def run(self, request: step_functions.Request) -> step_functions.Values:
        """Run a step function on some batches, and add the gradients if it was asked to run their backwards."""
        if request.backward:
            self._use_live_weights("run with backward=True", training=True)
        else:
            self._use_eval_weights()
        outcome, values = step_functions.run(self._rank, self._runner, request)
        if request.backward:
            self._count_batch(outcome)
        return values._replace(by_index=map_tensors(state_dict.on_cpu, values.by_index))

    def forward(self, batch: Batch, key: int, dropped: list[int]) -> tuple[float, list[Output]]:
        """Run the forwards of a step that pauses; see `Pauses.forward`."""
        self._use_live_weights("forward", training=True)
        spec = CallSpec("forward", "gradients", purpose="pause", may_lack_target=True)
        result = self._runner.run(spec, batch, functools.partial(self._pauses.forward, key, dropped))
        self._training.calls += 1
        return result

    def backward(self, key: int, output_gradients: dict[int, list[Message]]) -> None:
        """Run the backwards of a step that has paused; see `Pauses.backward`."""
        self._check_not_averaged("backward")
        self._accumulate(self._pauses.backward(key, output_gradients))

    def clip_grad_norm(self, limit: float) -> float:
        """Clip the accumulated gradients, and return their norm before that."""
        norm = update.gradient_norm(self._rank)
        if math.isfinite(limit):
            gradients.clip(self._model.param_placement.local.values(), norm, limit)
        return norm

    def optimizer_step(self, settings: Sequence[Mapping[str, Any]] | None) -> StepResult:
        """Update the weights from the accumulated gradients, after giving the optimizer's groups any `settings`."""
        optimization = self._optimization("optimizer_step")

        def check() -> None:
            update.check_not_torn(self._rank)
            if settings is not None:
                optimization.check_settings(settings)

        # This also makes sure that nothing changes unless all workers make this call.
        self.context.all_gather_pp("optimizer_step", check)
        self._use_live_weights("optimizer_step", training=True)
        if settings is not None:
            optimization.apply_settings(settings)
        optimizer_trial.check_placement(self._rank)
        return self._update()

    def zero_grad(self) -> None:
        self.context.all_gather_pp("zero_grad", lambda: None)
        self._training.pending = 0
        gradients.pop_all(self._model.param_placement.local)

    def drain(self) -> None:
        """Finish the microbatches that an asynchronous schedule has under way."""
        stream, self._stream = self._stream, None
        if stream:
            self._training.pending = stream.drain()

    # Calls that leave the weights as they are

    def eval_step(self, batch: Batch) -> EvalResult:
        def attempt(_: LocalBatch, step_inputs: StepInputs) -> EvalResult | Replan:
            outcome = passes.attempt(self._rank, step_inputs)
            if not isinstance(outcome, Outcome):
                return outcome
            result = EvalResult(outcome.loss)
            result.metrics, result.weight = outcome.metrics, step_inputs.size
            return result

        self._use_eval_weights()
        return self._runner.run(CallSpec("eval_step", "loss"), batch, attempt)

    def infer(self, batch: Batch) -> dict[int, Any]:
        """Return the model's output, for `pipe(...)`; see `Inference.run`."""
        self._use_eval_weights()
        return self._inference.run(self._runner.local_batch(CallSpec("pipe(...)", "output", purpose="output"), batch))

    def verify(self, batch: Batch) -> Verification:
        self._check_not_averaged("verify")
        return self._runner.run(CallSpec("verify", "gradients"), batch, functools.partial(verify, self._rank))

    def profile(self, batch: Batch) -> Profile:
        self._use_live_weights("profile", training=True)
        return profile(self._rank, self._runner, batch)

    def generate(self, batch: Batch) -> Any:
        """Return what the model's own `generate` does, or None on a replica that was given no rows."""
        self._use_eval_weights()
        local_batch = intake.cut_batch(self._rank, "generate", batch, training=False, decision_for=None)
        assert isinstance(local_batch, LocalBatch)
        probe = functools.partial(self._runner.local_batch, CallSpec("generate", "output", purpose="output"))
        if self._options.tensor_plan and self.context.tp_size > 1 and not self._runner.planning.begun:
            try_tensor_plan(self._rank, local_batch.given, probe)
        self._training.generations += 1
        return generate(self._rank, local_batch, probe)

    # Weights and checkpoints

    def set_averaged(self, averaged: bool) -> None:
        """Put the moving average in the place of the weights, or put the live weights back."""
        average = self._optimization("averaged").average
        assert average is not None
        self._is_averaged = averaged
        switching.rewrite(self._rank, "averaged", average.swap_in if averaged else average.swap_out)

    def read_weights(self, source: tuple[str, set[str]]) -> None:
        """Fill this worker's tensors from weight files; see `SavedBase.read`."""
        with self.context.activity.long_timeout(), self._rank.following.external_changes():
            self.context.all_gather_pp("reading weights", lambda: self._checkpoints.base.read(*source))

    def save_pretrained(self, path: str) -> None:
        self._use_eval_weights()
        with self.context.activity.long_timeout():
            files.save_pretrained(self._rank, path)

    def save(self, request: SaveRequest) -> None:
        """Write a checkpoint, or begin to if the request is for the background."""
        update.check_not_torn(self._rank)
        self._use_live_weights("save", training=False)
        self._checkpoints.save(request)

    def wait_for_save(self) -> None:
        self._checkpoints.wait()

    def restore(self, path: Path, model_only: bool) -> Loaded:
        """Load the latest checkpoint at `path`."""
        self._use_live_weights("load", training=False)
        with self._rank.following.external_changes():
            loaded = self._checkpoints.load(path, model_only, self._resume)
        self._note_loaded_weights()
        self._rank.following.after_load()
        return loaded

    def contents(self) -> state_dict.Contents:
        """Return the keys and shapes of the whole model's state dict."""
        return self.context.run_on_all("listing the model's state", lambda: state_dict.contents(self._rank))

    def state(self) -> dict[str, Any]:
        """Return this worker's share of the state dict."""
        self._use_eval_weights()
        return self.context.run_on_all("state_dict", lambda: state_dict.share(self._rank))

    def load(self, values: dict[str, Any]) -> None:
        """Load this worker's share of a state dict. The moving average begins anew at those weights."""
        self._use_live_weights("load_state_dict", training=False)
        with self.context.activity.long_timeout(), self._rank.undivided(), self._rank.following.external_changes():
            state_dict.load(self._rank, values)
        if self._training.optimization and self._training.optimization.average:
            self._training.optimization.average.values.clear()
        self._note_loaded_weights()

    def gradients(self) -> dict[str, Tensor]:
        """Return this worker's share of the accumulated gradients, on the CPU."""
        placement = self._model.param_placement
        whole = placement.gather(
            {name: part.grad for name, part in placement.owned().items() if name in placement.local}
        )
        return {name: state_dict.on_cpu(gradient) for name, gradient in whole.items() if gradient is not None}

    def nonfinite(self) -> dict[str, bool]:
        """Return what all workers have found of NaN and infinite values; see `nonfinite.find`."""
        shares = self.context.all_gather("looking for NaN", lambda: nonfinite.find(self._model))
        return {finding: unsound for share in shares for finding, unsound in share.items()}

    # Settings, and functions that the caller runs on the workers

    def set_loss_scale(self, scale: float) -> None:
        if self._training.scaler is None:
            raise ConfigError('The pipeline does not scale its loss. Give it precision="fp16" or loss_scale=.')
        self._training.scaler.scale = self.context.broadcast("setting loss_scale", lambda: scale)

    def set_lr(self, rate: float) -> None:
        rates = self.context.all_gather("setting lr", lambda: {"lr": repr(rate)})
        self.context.check_same("the learning rate", rates, "Set the same.")
        self._optimization("lr").lr = rate

    def scheduler_step(self, value: float) -> None:
        """Give a metric to the schedulers that step on one."""
        if not (schedulers := self._optimization("scheduler_step").on_plateau):
            raise ConfigError(
                "scheduler_step is for ReduceLROnPlateau, which lr_scheduler= has not returned. Leave the call out, "
                "since any other scheduler steps with the optimizer."
            )
        values = self.context.all_gather("scheduler_step", lambda: {"value": repr(value)})
        self.context.check_same("the scheduler's metric", values, "Give each the same.")
        for scheduler in schedulers:
            scheduler.step(value)

    def on_ranks(self, function: Callable[[Any, Any], Any], masters: bool) -> tuple[Any, list[Change]]:
        """Call the user's function with this rank's modules and optimizer. Return its result and what it has set."""
        self._training.weights_version += 1  # the function may change weights
        return on_ranks.run(self._rank, function, masters)

    def share(self, topic: str, outcome: Callable[[], T]) -> list[T]:
        """Return every worker's `outcome()`. If that raises on any worker, raise on all."""
        return self.context.all_gather(topic, outcome)

    # Calls that one worker can answer alone

    def follow(self, changes: list[Change]) -> list[tuple[str, Any]]:
        """Apply what the caller has changed in the model and the loss, and return what cannot be followed."""
        return self._rank.following.follow(changes, defer_flags=self._stream is not None)

    def initial_settings(self) -> dict[str, str]:
        """Return the optimizer's and the scheduler's settings as they were before any step or load."""
        return self._initial_settings

    def plateau_modes(self) -> set[str]:
        """Return the `mode`, "min" or "max", of each scheduler that steps on a metric."""
        return {scheduler.mode for scheduler in self._optimization("fit").on_plateau}

    def batch_of(self, example: Any) -> Batch:
        """Return an example, or an item of `fit`'s data, as the model's arguments and the loss's target."""
        return batch_of(example, self._front, takes_target=self._options.loss_fn is not None)

    def steps(self) -> int:
        return self._training.steps

    def plan(self) -> Plan:
        return self._rank.partition.chosen

    def transport(self) -> str:
        return self.context.pp_group.name

    def peak_memory(self) -> int:
        return accelerator.peak_memory(self.context.device)

    def device_type(self) -> str:
        return self.context.device.type

    def lr(self) -> float:
        if self._stream and self._options.lr_scheduler:
            return self._stream.lr
        return self._optimization("lr").lr

    def loss_scale(self) -> float:
        return self._training.scaler.scale if self._training.scaler else 1.0

    def _prepare_asynchronous(self, method: Callable[..., Any]) -> None:
        """Refuse a call in `_SYNCHRONOUS_ONLY`. Drain before any other, unless it is in `_WITHOUT_DRAINING`."""
        schedule = self._options.asynchronous
        if method in _SYNCHRONOUS_ONLY:
            raise ConfigError(
                f"{method.__name__} does not apply to {schedule}, which updates the weights between microbatches, "
                "so that a batch has no one gradient. Use train_step, or a synchronous schedule for this."
            )
        # A rank that still owes its scheduler a step would take that step from the new rate.
        if method not in _WITHOUT_DRAINING or (method is Worker.set_lr and self._options.lr_scheduler):
            self.drain()
        if method in (Worker.state, Worker.save_pretrained) and self._training.pending and not self.context.global_rank:
            warnings.warn(
                f"These weights lack the last {self._training.pending} microbatches, whose gradients wait for enough "
                f"others to make an update of {schedule}. A checkpoint keeps them.",
                stacklevel=1,
            )

    def _check_not_averaged(self, call: str) -> None:
        if self._is_averaged:
            raise ConfigError(f"{call} needs the live weights. Call it outside the block of `with pipe.averaged()`.")

    def _use_live_weights(self, call: str, training: bool) -> None:
        """Refuse the call within `averaged()`, and give a schedule-free optimizer the mode that the call needs."""
        self._check_not_averaged(call)
        if switching.switch_mode(self._rank, training):
            self._training.weights_version += 1

    def _use_eval_weights(self) -> None:
        """Prepare for a call that only reads the weights: the average, or else the live ones in eval mode."""
        if not self._is_averaged and switching.switch_mode(self._rank, training=False):
            self._training.weights_version += 1

    def _feed(self, _: LocalBatch, step_inputs: StepInputs) -> StepResult:
        """Add a batch to the stream of an asynchronous schedule."""
        training = self._training
        stream = self._stream or asynchronous.AsyncStream(self._rank, step_inputs)
        self._stream, training.pending = None, 0  # a failure loses all that is under way
        training.last_result = stream.feed(step_inputs)
        self._stream = stream
        training.calls += 1
        training.steps += 1
        return training.last_result

    def _accumulate(self, outcome: Outcome) -> None:
        for name, gradient in outcome.gradients.items():
            gradients.accumulate(self._model.param_placement.local[name], gradient)

    def _count_batch(self, outcome: Outcome) -> None:
        """Add a pass's gradients to `.grad`, count its batch, and keep its loss and metrics for the step's result."""
        self._accumulate(outcome)
        self._training.calls += 1
        self._training.last_result = StepResult(outcome.loss, metrics=outcome.metrics)

    def _update(self) -> StepResult:
        norm, skipped = update.update(self._rank)
        self._training.weights_version += 1
        self._training.steps += 1
        return StepResult(self._training.last_result.loss, norm, skipped, self._training.last_result.metrics)

    def _note_loaded_weights(self) -> None:
        self._training.weights_version += 1
        update.set_torn(self._rank, None)

    def _resume(self, saved: dict[str, Any]) -> None:
        """Go on from a checkpoint's "training" section, which `Checkpoints` has written."""
        training = self._training
        training.steps = saved["steps"]
        training.calls = saved["training_calls"]
        training.generations = saved["generations"]
        training.pending = saved.get("pending", 0)
        training.last_result = StepResult(saved["loss"], metrics=saved["metrics"])
        if training.scaler and "loss_scale" in saved:
            training.scaler.resume(saved["loss_scale"])
        options = dataclasses.replace(self._model.options, seed=saved["seed"])
        if options.microbatches == "auto" and training.calls and not self._rank.plan.machine:
            # Random draws depend on the count, as does batch norm if it was given, so planning must keep it.
            given = saved.get("microbatches_given", False)
            options = dataclasses.replace(options, microbatches=saved["microbatches"], microbatches_given=given)
        self._model.options = options

    def _optimization(self, call: str) -> Optimization:
        if self._training.optimization is None:
            raise ConfigError(
                f"{call} needs an optimizer. Give the pipeline optimizer=lambda parameters: "
                "torch.optim.AdamW(parameters), or use forward_backward for the gradients alone."
            )
        return self._training.optimization


_SYNCHRONOUS_ONLY = {
    *(Worker.forward_backward, Worker.run, Worker.clip_grad_norm, Worker.optimizer_step),
    *(Worker.forward, Worker.verify, Worker.profile),
}
_WITHOUT_DRAINING = {
    *(Worker.start, Worker.train_step, Worker.share, Worker.batch_of, Worker.wait_for_save, Worker.follow),
    *(Worker.set_lr, Worker.set_loss_scale, Worker.lr, Worker.loss_scale, Worker.plan, Worker.steps),
    *(Worker.transport, Worker.device_type, Worker.nonfinite, Worker.initial_settings, Worker.plateau_modes),
    Worker.peak_memory,
}
