"""A rank's side of `verify`: compare the pipeline's loss and gradients with those of the unsplit model.

Global rank 0 assembles that model from the workers' weights, and runs it under plain autograd. The reference is one
forward of the whole batch. Where microbatches cannot give that result, as with batch norm, it is a loop over them.
"""

import contextlib
import dataclasses
import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from stagewise.batch.arguments import Batch, copy_to_device
from stagewise.batch.joining import joined
from stagewise.errors import ConfigError, PipelineError, listing
from stagewise.model.scope import Scope
from stagewise.model.state import absent
from stagewise.model.state.gradients import is_narrow, set_dtype
from stagewise.model.state.tensors import Tensors
from stagewise.results import Verification
from stagewise.runtime.engine.step import StepInputs
from stagewise.runtime.losses.joining import JoinObjective, WholeRun
from stagewise.runtime.losses.objective import StopForward
from stagewise.runtime.losses.output import add_main_loss
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import passes
from stagewise.runtime.steps.intake import LocalBatch, in_one_piece
from stagewise.runtime.surveying.remote_weights import Borrow, run_on_rank_zero, throwaway_copy
from stagewise.runtime.tracing.no_randomness import NoRandomness
from stagewise.runtime.tracking.snapshot import Snapshot
from stagewise.utils import switches


class _Expected(NamedTuple):
    """The results of the unsplit model."""

    loss: float
    gradients: dict[str, Tensor | None]
    dtypes: set[torch.dtype]
    """The dtypes of the weights and of the losses. They may differ, since transformers computes a loss in float32."""


def verify(rank: RankState, local_batch: LocalBatch, step_inputs: StepInputs) -> Verification | passes.Replan:
    """Run the pass and the unsplit model, and raise an error if they differ. All workers must call this."""
    if rank.options.precision:  # next to autocast's rounding, TF32's does not matter
        return _verify(rank, local_batch, step_inputs)
    if rank.options.cuda_graphs:  # a graph is replayed only under the switches that it was captured under
        replayed = _verify(rank, local_batch, step_inputs, allows_tf32=True)
        if not isinstance(replayed, Verification):
            return replayed
    with switches.full_precision():
        return _verify(rank, local_batch, step_inputs)


def _verify(
    rank: RankState, local_batch: LocalBatch, step_inputs: StepInputs, allows_tf32: bool = False
) -> Verification | passes.Replan:
    model, context, decision = rank.model, rank.context, local_batch.decision
    speaks_for_replica = context.pp_rank == 0 and context.tp_rank == 0
    by_worker = context.world_group.gather_object(step_inputs.microbatches if speaks_for_replica else [])
    microbatches = [microbatch for sent in by_worker for microbatch in sent]
    expected: list[_Expected] = []  # only global rank 0 fills this, and the last entry counts

    def run_whole_batch(borrow: Borrow) -> tuple[str, bool]:
        """Return why a loop is needed after all, or "", and whether the model draws random numbers."""
        try:
            batch = in_one_piece(rank, local_batch) or joined(microbatches, decision.reading, model.front.root)
        except ConfigError:
            return "their shapes differ", False
        unsplit = _UnsplitModel(rank, borrow)
        with NoRandomness() as no_randomness:
            expected.append(unsplit.run_batch(batch, step_inputs))
        if not rank.options.survey and unsplit.has_changed_buffers():  # with a probe, `decision.state` says so
            return "the model changes its buffers", False
        return "", no_randomness.drew

    def run_loop(borrow: Borrow) -> None:
        expected.append(_UnsplitModel(rank, borrow).run_loop(microbatches, step_inputs))

    is_cut = sum(step_inputs.counts) > 1
    why_loop, draws = "", False
    if is_cut and (decision.state or decision.unsteady):
        why_loop = decision.state or "the model draws from Python's or NumPy's generator"
    elif is_cut:
        why_loop, draws = run_on_rank_zero(model, "verify", run_whole_batch)
    # A whole batch would draw other numbers than its microbatches, so both sides then hold randomness still.
    outcome = passes.attempt(rank, dataclasses.replace(step_inputs, no_randomness=draws), commit_state=False)
    if not isinstance(outcome, passes.Outcome):
        return outcome
    if why_loop or not is_cut:
        run_on_rank_zero(model, "verify", run_loop)
    with context.activity.long_timeout():
        local = {name: outcome.gradients.get(name) for name in model.param_placement.owned()}
        shares = context.world_group.gather_object(model.param_placement.gather(local))
        gradients = {name: gradient for share in shares for name, gradient in share.items()}
        reference = f"a loop over the microbatches, because {why_loop}" if why_loop else "the whole batch"
        if allows_tf32 and expected and torch.float32 in expected[-1].dtypes:
            expected[-1].dtypes.add(torch.float16)  # which has as many digits
        return context.broadcast("verify", lambda: _compare(rank, outcome.loss, gradients, expected[-1], reference))


class _UnsplitModel:
    """A throwaway copy of the whole model, with the pipeline's weights. It serves for one run."""

    def __init__(self, rank: RankState, borrow: Borrow) -> None:
        self._rank, self._device = rank, rank.context.device
        self._front, self._options = throwaway_copy(rank.model)
        self._tensors = Tensors(self._front.root)
        for name, tensor in self._tensors.items():
            if absent.is_absent(tensor):
                absent.fill(tensor, borrow(name).to(self._device, copy=True))
        for parameter in filter(is_narrow, self._tensors.parameters.values()):
            set_dtype(parameter, torch.float32)  # or else a loop's own error would grow with the microbatches
        self._before = Snapshot(self._tensors, self._tensors)
        self._scale = rank.training.scaler.scale if rank.training.scaler else 1.0
        self._loss = 0.0
        self._dtypes = {parameter.dtype for parameter in self._tensors.parameters.values()}

    def run_batch(self, batch: Batch, step_inputs: StepInputs) -> _Expected:
        """Run one forward and one backward of the whole batch."""
        self._backward(self._forward(batch, Scope(step_inputs.rng_key_of(0)), with_loss=True), 1.0)
        return self._results()

    def run_loop(self, microbatches: list[Batch], step_inputs: StepInputs) -> _Expected:
        """Run all replicas' microbatches in turn, with the pipeline's RNG keys, and combine the losses as it does."""
        objective = step_inputs.objective
        rng_keys = [
            dataclasses.replace(step_inputs, rng_key=self._rank.rng_key(dp_rank)).rng_key_of(index)
            for dp_rank, count in enumerate(step_inputs.counts)
            for index in range(count)
        ]
        loss_inputs = []
        for index, microbatch in enumerate(microbatches):
            scope = Scope(rng_keys[index])
            scope.observer = objective.observer(scope, True, index)
            scope.watches = scope.observer is not None
            self._backward(
                self._forward(microbatch, scope, objective.computes_loss), step_inputs.all_loss_weights[index]
            )
            loss_inputs.append(objective.hand_over(scope))
            scope.observer = None  # it refers to the scope, and the cycle would keep the activations
        if isinstance(objective, JoinObjective):
            scope = Scope(step_inputs.rng_key_of("whole"))
            with self._options.autocast(self._device):
                whole_run = WholeRun(self._front, scope, objective.join, loss_inputs, self._tensors)
                whole_run.run(
                    objective.whole or objective.rejoin(microbatches), step_inputs.rows, self._options.loss_fn
                )
            self._backward(scope.losses, 1.0)
        return self._results()

    def has_changed_buffers(self) -> bool:
        return bool(self._before.changed(self._tensors.keys() - self._tensors.parameters))

    def _forward(self, batch: Batch, scope: Scope, with_loss: bool) -> list[Tensor]:
        """Run the model, and return the terms of its loss."""
        with scope, self._options.autocast(self._device), contextlib.suppress(StopForward):
            output = self._front.run_whole(batch.call(self._device), scope)
            if scope.observer:
                scope.observer.end(output)
            if with_loss:
                add_main_loss(scope, output, copy_to_device(batch.target, self._device), self._options.loss_fn)
        return scope.losses

    def _backward(self, losses: list[Tensor], weight: float) -> None:
        """Add the weighted sum of the terms to the loss, and run its backward under the pipeline's loss scale."""
        if not (losses and weight):
            return
        self._dtypes |= {loss.dtype for loss in losses}
        loss = functools.reduce(torch.add, losses)
        loss = weight * loss.to(torch.promote_types(loss.dtype, torch.float32))
        if loss.requires_grad:
            (self._scale * loss).backward()
        self._loss += loss.item()

    def _results(self) -> _Expected:
        """Return the loss and the gradients, from which the loss scale is taken out again."""
        gradients = {
            name: None if parameter.grad is None else parameter.grad.div_(self._scale)
            for name, parameter in self._tensors.parameters.items()
        }
        return _Expected(self._loss, gradients, self._dtypes)


def _compare(
    rank: RankState, loss: float, gradients: dict[str, Tensor | None], expected: _Expected, reference: str
) -> Verification:
    """Raise an error that lists what differs by more than rounding. `reference` says how the unsplit model was run."""
    dtypes = expected.dtypes | {rank.options.autocast_dtype or torch.float64}
    tolerance = max(map(_tolerance, dtypes)) if expected.gradients else 1e-4
    errors = _relative_errors(gradients, expected.gradients)
    faults = [f"{name} ({error:.1e})" for name, error in errors.items() if not error <= tolerance]  # NaN is a fault
    if not math.isclose(loss, expected.loss, rel_tol=tolerance, abs_tol=tolerance * 1e-2):
        faults.insert(0, f"the loss ({loss:.8g} for {expected.loss:.8g})")
    if faults:
        hint = " Check that the loss is a mean over what loss_weight gives." if rank.options.loss_weight else ""
        raise PipelineError(
            f"The pipeline differs from the unsplit model in: {listing(faults, 40)}. "
            f"The reference was {reference}.{hint}"
        )
    return Verification(loss, len(errors), max(errors.values(), default=0.0), reference)


def _tolerance(dtype: torch.dtype) -> float:
    """Return the relative error that rounding explains, with room for sums in another order: 1e-4 for float32."""
    return 0.3 * math.sqrt(torch.finfo(dtype).eps) if dtype.is_floating_point or dtype.is_complex else 0.0


def _relative_errors(gradients: dict[str, Tensor | None], expected: dict[str, Tensor | None]) -> dict[str, float]:
    """Return each gradient's relative error, which is infinite if only one side has that gradient.

    A gradient that is zero but for rounding is measured against a hundredth of the largest gradient.
    """

    def norm(tensor: Tensor) -> float:
        dense = tensor.to_dense()
        return float(torch.linalg.vector_norm(dense.abs().float() if dense.itemsize < 4 else dense))

    floor = 1e-2 * max((norm(gradient) for gradient in expected.values() if gradient is not None), default=0.0)
    errors = {}
    for name, reference in expected.items():
        gradient = gradients[name]
        if gradient is not None and reference is not None:
            difference = gradient.to_dense().to(reference.device) - reference.to_dense()
            errors[name] = norm(difference) / (max(norm(reference), floor) or 1.0)
        elif gradient is not reference:
            errors[name] = math.inf
    return errors
