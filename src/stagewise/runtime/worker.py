"""One rank's side of every call. Each launch does no more than start one of these per rank and call them all."""

import functools
import sys
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stagewise.batch.arguments import Batch
from stagewise.changes.watch import Change
from stagewise.errors import ConfigError, PipelineError, RankError, RankLost
from stagewise.model import huggingface
from stagewise.model.front import Front
from stagewise.model.randomness import RngKey
from stagewise.model.scope import Call
from stagewise.options import Options
from stagewise.parallel import gradients, replicas, ties
from stagewise.parallel.context import ParallelContext, rank_error
from stagewise.plan.plan import Plan
from stagewise.plan.profile import Profile
from stagewise.plan.step import Step
from stagewise.results import EvalResult, StepResult, Verification
from stagewise.runtime.autoplan import startup
from stagewise.runtime.calls.decisions import Need
from stagewise.runtime.calls.generation import generate
from stagewise.runtime.calls.inference import Inference
from stagewise.runtime.calls.pauses import Output, Pauses
from stagewise.runtime.calls.preparation import Calls
from stagewise.runtime.calls.profiling import profile
from stagewise.runtime.calls.verify import verify
from stagewise.runtime.engine.step import StepInputs
from stagewise.runtime.losses.sums import SumsObjective
from stagewise.runtime.optim.optimizer import Optimization
from stagewise.runtime.saving import files, nonfinite, state_dict
from stagewise.runtime.saving.checkpoints import Checkpoints, Loaded, Request
from stagewise.runtime.saving.saved_optimizer import settings
from stagewise.runtime.steps import intake, optimizer_trial, passes, streaming
from stagewise.runtime.steps.backup import Backup
from stagewise.runtime.steps.example import batch_of
from stagewise.runtime.steps.intake import LocalBatch
from stagewise.runtime.steps.tensor_parallel_checks import WrongPlan
from stagewise.runtime.steps.update import check_whole, mend, update
from stagewise.runtime.tracking.release import drop_tracebacks
from stagewise.runtime.weights import stash
from stagewise.transport.base import Transport
from stagewise.values.message import Message

_SYNCHRONOUS = {"forward_backward", "optimizer_step", "forward", "verify", "profile"}
_KEEPING_FULL = {
    *("start", "train_step", "share", "reading", "wait_for_save", "set_lr", "set_loss_scale", "follow"),
    *("plan", "lr", "steps", "transport", "loss_scale", "device_type", "nonfinite", "initial_settings"),
}


class Worker:
    """A `PipelineError` from here is raised on all ranks alike, and they can go on; unless it is a `RankLost`."""

    def __init__(self, transport: Transport, front: Front, options: Options) -> None:
        self.context, self._front, self._options = (
            ParallelContext(transport, options.replicas, options.tensor_parallel),
            front,
            options,
        )

    def call(self, method: str | Callable[..., Any], *args: Any) -> Any:
        method = method if isinstance(method, str) else method.__name__
        activity, earlier = self.context.activity, sys.exception()
        try:
            activity.call = method
            with torch.inference_mode(False):
                if self._options.asynchronous:
                    self._before(method)
                return getattr(self, method)(*args)
        except PipelineError as error:
            drop_tracebacks(error, earlier)
            raise
        except Exception as error:  # only this rank knows of it, so the ranks are out of step
            raise rank_error(self.context.global_rank, method, error, RankLost) from error
        finally:
            activity.call = ""

    def close(self) -> list[weakref.ref[Any]]:
        """Let go of all tensors, and return references to the weights and the optimizer, which should now be gone."""
        owned: list[Any] = list(self._front.root.parameters()) if self._options.copy else []
        if part := vars(self).get("_part"):
            owned += [part.optimization.optimizer] if part.optimization else []
            vars(part).clear()  # many of its members refer back to it, so dropping it would not do
        vars(self).clear()
        return [weakref.ref(item) for item in owned]

    def start(self) -> state_dict.Contents:
        with self.context.activity.unhurried():
            self._part = startup.start(self._front, self._options, self.context)
        self._calls, self._inference = Calls(self._part), Inference(self._part)
        self._checkpoints, self._pauses = Checkpoints(self._part), Pauses(self._part)
        return self.contents()

    def complete(self) -> None:
        """Once the weights are loaded."""
        part = self._part
        if part.options.optimizer is not None:
            with self.context.activity.unhurried():
                part.optimization = self.context.run_on_all(
                    "optimizer=", lambda: Optimization(part.options, part.tensors.parameters)
                )
                optimizer_trial.check(part)
            part.optimization.narrow(part.param_placement.updated)
            optimizer_trial.check_placement(part)
        if part.optimization and part.options.asynchronous:
            stash.check_optimizer(part.options.asynchronous, part.optimization.optimizer)
            streaming.check_ties(part)
        self._initial_settings = settings(part)

    def plan_with(self, example: Any) -> None:
        self._calls.local_batch(Need("planning", "gradients", example=True), self.reading(example))

    def train_step(self, batch: Batch) -> StepResult:
        part, optimization = self._part, self._optimization("train_step")
        check_whole(part)
        if part.options.asynchronous:
            return self._feed(batch)
        before, plan = None, part.plan

        def attempt(_: LocalBatch, step_inputs: StepInputs) -> passes.Outcome:
            nonlocal before, plan
            plan = part.plan  # a pass may yet move tensors, after which there is no going back
            before = None if optimization.proven else Backup(part, weights=False, gradients=True)
            return passes.run(part, step_inputs)

        self._keep(self._calls.run(Need("train_step", "gradients"), batch, attempt))
        try:
            return self._update()
        except RankError:
            before.restore() if before and part.plan is plan else gradients.take(part.param_placement.parameters)
            raise

    def forward_backward(self, batch: Batch) -> StepResult:
        self._keep(self._calls.run(Need("forward_backward", "gradients"), batch, self._pass))
        return self._part.last

    def forward(self, batch: Batch, key: int, dropped: list[int]) -> tuple[float, list[Output]]:
        """The replica's share of all rows, and the outputs that this worker has."""

        def attempt(local_batch: LocalBatch, step_inputs: StepInputs) -> tuple[float, list[Output]]:
            rows = sum(microbatch.rows for microbatch in step_inputs.microbatches)
            return rows / step_inputs.rows, self._pauses.forward(
                key, step_inputs, local_batch.decision.outputs, dropped
            )

        found = self._calls.run(Need("forward", "gradients", "pause", example=True), batch, attempt)
        self._part.training_calls += 1
        return found

    def backward(self, key: int, answers: dict[int, list[Message]]) -> None:
        self._accumulate(self._pauses.backward(key, answers))

    def optimizer_step(self) -> StepResult:
        self._optimization("optimizer_step")
        self.context.all_gather_pp(
            "optimizer_step", lambda: check_whole(self._part)
        )  # nothing changes unless all make this call
        return self._update()

    def zero_grad(self) -> None:
        self.context.all_gather_pp("zero_grad", lambda: None)
        self._part.pending = 0
        gradients.take(self._part.param_placement.parameters)

    def drain(self) -> None:
        if own := self._part.streaming:
            self._part.streaming = None
            own.drain()

    def eval_step(self, batch: Batch) -> EvalResult:
        def attempt(_: LocalBatch, step_inputs: StepInputs) -> EvalResult:
            outcome = passes.run(self._part, step_inputs)
            result = EvalResult(outcome.loss)
            result.metrics, result.weight = outcome.metrics, step_inputs.size
            return result

        return self._calls.run(Need("eval_step", "loss"), batch, attempt)

    def infer(self, batch: Batch) -> dict[int, Any]:
        return self._inference.run(self._calls.local_batch(Need("pipe(...)", "output", "output"), batch))

    def verify(self, batch: Batch) -> Verification:
        return self._calls.run(Need("verify", "gradients"), batch, functools.partial(verify, self._part))

    def profile(self, batch: Batch) -> Profile:
        def attempt(local_batch: LocalBatch, _: StepInputs) -> Step:
            return profile(self._part, lambda: self._calls.weighing.step_inputs(local_batch, "gradients"))

        measured = self._calls.run(Need("profile", "gradients"), batch, attempt)
        return Profile(self._part.plan, measured)

    def generate(self, batch: Batch) -> Any:
        part, device = self._part, self.context.device
        local_batch = intake.take(part, "generate", batch, training=False, decided=None)
        assert isinstance(local_batch, LocalBatch)
        batch = local_batch.given
        if self._options.tensor_plan and self.context.tp_size > 1 and not self._calls.planning.begun:
            self._try_slices(Batch(*huggingface.prompt_of(part.front.root, batch.args, batch.kwargs)))
        part.generations += 1
        rng_key = RngKey(
            (*part.rng_key(None if self._options.own_shares else 0).key, "generate", part.generations), device
        )
        kwargs = dict(batch.kwargs)
        # A streamer is not copied, and where the ranks share one caller, only the first feeds it.
        streamer = {"streamer": kwargs.pop("streamer")} if "streamer" in kwargs else {}
        streamer = streamer if self.context.global_rank == 0 or self._options.launch == "torchrun" else {}

        def attempt() -> Any:
            call = Batch(batch.args, kwargs).call(device)
            return generate(
                part, Call(call.args, call.kwargs | streamer) if local_batch.microbatches else None, rng_key
            )

        return passes.supplying(part, attempt)

    def read_weights(self, source: tuple[str, set[str]]) -> None:
        with self.context.activity.unhurried(), self._part.following.from_outside():
            self.context.all_gather_pp("reading weights", lambda: files.read(self._part, *source))

    def save_pretrained(self, path: str) -> None:
        with self.context.activity.unhurried():
            files.save_pretrained(self._part, path)

    def save(self, request: Request) -> None:
        check_whole(self._part)
        self._checkpoints.save(request)

    def wait_for_save(self) -> None:
        self._checkpoints.wait()

    def restore(self, path: Path, model_only: bool) -> Loaded:
        with self._part.following.from_outside():
            found = self._checkpoints.load(path, model_only)
        mend(self._part)
        self._part.following.after_load()
        return found

    def nonfinite(self) -> dict[str, bool]:
        found = self.context.all_gather("looking for NaN", lambda: nonfinite.find(self._part))
        return {finding: unsound for share in found for finding, unsound in share.items()}

    def initial_settings(self) -> dict[str, str]:
        return self._initial_settings

    def share(self, topic: str, value: Any) -> list[Any]:
        return self.context.all_gather(topic, lambda: value)

    def reading(self, example: Any) -> Batch:
        return batch_of(example, self._front, takes_target=self._options.loss_fn is not None)

    def steps(self) -> int:
        return self._part.steps

    def plan(self) -> Plan:
        return self._part.plan

    def transport(self) -> str:
        return self.context.pp_group.name

    def device_type(self) -> str:
        return self.context.device.type

    def lr(self) -> float:
        own = self._part.streaming
        return own.lr if own and self._options.lr_scheduler else self._optimization("lr").lr

    def loss_scale(self) -> float:
        return self._part.scaler.scale if self._part.scaler else 1.0

    def set_loss_scale(self, scale: float) -> None:
        if self._part.scaler is None:
            raise ConfigError('The pipeline does not scale its loss. Give it precision="fp16" or loss_scale=.')
        self._part.scaler.scale = self.context.broadcast("setting loss_scale", lambda: scale)

    def set_lr(self, rate: float) -> None:
        self.context.check_same(
            "the learning rate", self.context.all_gather("setting lr", lambda: {"lr": repr(rate)}), "Set the same."
        )
        self._optimization("lr").lr = rate

    def on_ranks(self, function: Callable[[Any, Any], Any]) -> tuple[Any, list[Change]]:
        optimization = self._part.optimization
        optimizer = optimization.optimizer if optimization else None
        param_placement = self._part.param_placement
        self._part.changes += 1  # the function may change weights
        with (
            ties.refreshed(param_placement, self.context, frozen_too=True),
            replicas.gathered(param_placement, self.context),
        ):
            return self._part.following.sharing(lambda: function(self._part.modules(), optimizer))

    def follow(self, changes: list[Change]) -> list[tuple[str, Any]]:
        """Apply the caller's changes, and return those that cannot be followed. No other worker takes part."""
        return self._part.following.follow(changes)

    def contents(self) -> state_dict.Contents:
        return self.context.run_on_all("listing the model's state", lambda: state_dict.contents(self._part))

    def state(self) -> dict[str, Any]:
        return self.context.run_on_all("state_dict", lambda: state_dict.share(self._part))

    def load(self, values: dict[str, Any]) -> None:
        with self.context.activity.unhurried(), self._part.following.from_outside():
            state_dict.load(self._part, values)
        mend(self._part)

    def gradients(self) -> dict[str, Tensor]:
        owned = self._part.param_placement.owned()
        held = {
            name: parameter.grad for name, parameter in self._part.param_placement.parameters.items() if name in owned
        }
        whole = self._part.param_placement.tensor_parallel.whole(held)
        return {name: state_dict.on_cpu(gradient) for name, gradient in whole.items() if gradient is not None}

    def _before(self, method: str) -> None:
        """Under an asynchronous schedule."""
        if method in _SYNCHRONOUS:
            raise ConfigError(
                f"{method} does not apply to {self._options.asynchronous}, which updates the weights between "
                "microbatches, so that a batch has no one gradient. Use train_step, or a synchronous schedule for this."
            )
        # A rank that still owes its scheduler a step would take that from the new rate.
        if method not in _KEEPING_FULL or (method == "set_lr" and self._options.lr_scheduler):
            self.drain()
        if method in ("state", "save_pretrained") and self._part.pending and self.context.global_rank == 0:
            warnings.warn(
                f"These weights lack the last {self._part.pending} microbatches, whose gradients wait for enough "
                f"others to make an update of {self._options.asynchronous}. A checkpoint keeps them.",
                stacklevel=1,
            )

    def _feed(self, batch: Batch) -> StepResult:
        part, local_batch = self._part, self._calls.local_batch(Need("train_step", "gradients"), batch)
        if part.streaming is None:  # a tied weight may have been unfrozen
            streaming.check_ties(part)
        step_inputs = self._calls.weighing.step_inputs(local_batch, "gradients")
        if isinstance(step_inputs.objective, SumsObjective):
            step_inputs.objective.checked = False  # an update may follow any microbatch, so nothing can be done again
        part.streaming = part.streaming or streaming.Streaming(part, step_inputs)
        part.last = part.streaming.feed(step_inputs, summed=step_inputs.objective.is_sum())
        part.training_calls, part.steps = part.training_calls + 1, part.steps + 1
        return part.last

    def _accumulate(self, outcome: passes.Outcome) -> None:
        for name, gradient in outcome.gradients.items():
            gradients.accumulate(self._part.param_placement.parameters[name], gradient)

    def _pass(self, _: LocalBatch, step_inputs: StepInputs) -> passes.Outcome:
        return passes.run(self._part, step_inputs)

    def _keep(self, outcome: passes.Outcome) -> None:
        self._accumulate(outcome)
        self._part.training_calls += 1
        self._part.last = StepResult(outcome.loss, metrics=outcome.metrics)

    def _update(self) -> StepResult:
        (norm, skipped), last = update(self._part), self._part.last
        self._part.steps += 1
        return StepResult(last.loss, norm, skipped, last.metrics)

    def _optimization(self, call: str) -> Optimization:
        if self._part.optimization is None:
            raise ConfigError(
                f"{call} needs an optimizer. Give the pipeline optimizer=lambda parameters: "
                "torch.optim.AdamW(parameters), or use forward_backward for the gradients alone."
            )
        return self._part.optimization

    def _try_slices(self, prompt: Batch) -> None:
        """The prompt is a guess at what forward takes. If the unsplit model refuses it, a later call tries the plan."""
        try:
            self._calls.local_batch(Need("generate", "output", "output"), prompt)
        except (WrongPlan, RankLost):
            raise
        except PipelineError:
            pass
