"""Compare the pipeline with the unsplit model, which rank 0 puts together and runs under plain autograd."""

import contextlib
import dataclasses
import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.batch.arguments import Batch, own_copy
from stagewise.batch.readings import UNCUT
from stagewise.batch.rows import Rows, joined
from stagewise.errors import ConfigError, PipelineError, listing
from stagewise.model.randomness import RngKey
from stagewise.model.scope import Scope
from stagewise.model.state import absent
from stagewise.model.state.tensors import Tensors
from stagewise.results import Verification
from stagewise.runtime.engine.step import StepInputs
from stagewise.runtime.losses.joining import JoinObjective, WholeRun
from stagewise.runtime.losses.objective import Stop
from stagewise.runtime.losses.output import add_main_loss
from stagewise.runtime.rank import RankState
from stagewise.runtime.steps import passes
from stagewise.runtime.steps.intake import LocalBatch
from stagewise.runtime.surveying.remote_weights import Borrow, on_first_rank, throwaway_copy
from stagewise.runtime.tracing.stillness import Stillness
from stagewise.runtime.tracking.snapshot import Snapshot


class _Expected(NamedTuple):
    loss: float
    gradients: dict[str, Tensor | None]
    dtypes: set[torch.dtype]
    """Of the weights and the losses, which transformers computes in float32 whatever the model's is."""


def verify(rank: RankState, local_batch: LocalBatch, step_inputs: StepInputs) -> Verification | passes.Replan:
    """Run the pass and the unsplit model, and raise if they differ. Every worker must call it."""
    context, expected = rank.context, list[_Expected]()
    microbatches = _on_first_worker(
        rank, list(step_inputs.microbatches) if not (context.pp_rank or context.tp_rank) else []
    )
    loop = _why_a_loop(rank, local_batch, step_inputs)

    def whole(borrow: Borrow) -> tuple[str, bool]:
        """Return why the whole batch cannot be the reference after all, if it cannot, and whether the model draws."""
        try:
            batch = _whole_batch(rank, local_batch, [own for share in microbatches for own in share])
        except ConfigError:
            return "their shapes differ", False
        reference, stillness = _Reference(rank, borrow), Stillness()
        with stillness:
            expected.append(reference.of_batch(batch, step_inputs.rng_key_of(0)))
        if not rank.options.survey and reference.changed_buffers():
            return "the model changes its buffers", False
        return "", stillness.drew

    draws = False
    if not loop and sum(step_inputs.counts) > 1:
        loop, draws = on_first_rank(rank.model, "verify", whole)
    outcome = passes.attempt(rank, dataclasses.replace(step_inputs, still=draws), keep_buffers=False)
    if not isinstance(outcome, passes.Outcome):
        return outcome
    if loop or sum(step_inputs.counts) == 1:
        on_first_rank(
            rank.model,
            "verify",
            lambda borrow: expected.append(_Reference(rank, borrow).of_loop(microbatches, step_inputs)),
        )
    with context.activity.unhurried():
        own = {name: outcome.gradients.get(name) for name in rank.model.param_placement.owned()}
        shares = _on_first_worker(rank, rank.model.param_placement.tensor_parallel.whole(own))
        found = {name: gradient for share in shares for name, gradient in share.items()}
        reference = f"a loop over the microbatches, because {loop}" if loop else "the whole batch"
        return context.broadcast("verify", lambda: _compare(rank, outcome.loss, found, expected[-1], reference))


def _why_a_loop(rank: RankState, local_batch: LocalBatch, step_inputs: StepInputs) -> str:
    if sum(step_inputs.counts) == 1:
        return ""
    if local_batch.decision.state:
        return local_batch.decision.state
    if local_batch.decision.unsteady:
        return "the model draws from Python's or NumPy's generator"
    return ""


def _on_first_worker(rank: RankState, value: Any) -> list[Any]:
    """Return all workers' values on the first, and nothing on the others."""
    job = rank.context.world_group
    if job.rank:
        job.give(0, value)
        return []
    return [value, *map(job.take, range(1, job.ranks))]


def _whole_batch(rank: RankState, local_batch: LocalBatch, microbatches: list[Batch]) -> Batch:
    """Return the batch as the caller passed it, wherever it was passed in one piece."""
    parts = Rows(local_batch.given, UNCUT, rank.model.front.root).cut(1) if local_batch.microbatches else []
    if len(parts) == 1 and not (rank.options.own_shares and rank.context.dp_size > 1):
        return parts[0]
    return joined(microbatches, local_batch.decision.reading, rank.model.front.root)


class _Reference:
    """The unsplit model, with the pipeline's weights."""

    def __init__(self, rank: RankState, borrow: Borrow) -> None:
        self._rank, (self._front, self._options) = rank, throwaway_copy(rank.model)
        self._tensors = Tensors(self._front.root)
        for name, tensor in self._tensors.items():
            if absent.is_absent(tensor):
                absent.fill(tensor, borrow(name).to(rank.context.device, copy=True))
        self._before = Snapshot(self._tensors, self._tensors)
        self._scale = rank.training.scaler.scale if rank.training.scaler else 1.0
        self._autocast = functools.partial(self._options.autocast, rank.context.device)
        self._loss, self._dtypes = 0.0, {parameter.dtype for parameter in self._tensors.parameters.values()}

    def of_batch(self, batch: Batch, rng_key: RngKey) -> _Expected:
        self._backward(self._forward(batch, Scope(rng_key), with_loss=True), 1.0)
        return self._expected()

    def of_loop(self, shares: list[list[Batch]], step_inputs: StepInputs) -> _Expected:
        """Run the microbatches in turn, with the pipeline's draws, and put their loss together as it does."""
        rank, objective = self._rank, step_inputs.objective
        microbatches = [microbatch for share in shares for microbatch in share]
        rng_key = [rank.rng_key(replica) for replica in range(rank.context.dp_size)]
        keys = [
            own._replace(key=(*own.key, at))
            for own, count in zip(rng_key, step_inputs.counts, strict=True)
            for at in range(count)
        ]
        results = []
        for at, microbatch in enumerate(microbatches):
            scope = Scope(keys[at])
            scope.observer = objective.observer(scope, True, at)
            scope.watches = scope.observer is not None
            self._backward(self._forward(microbatch, scope, objective.computes_loss), step_inputs.all_weights[at])
            results.append(objective.hand_over(scope))
            scope.observer = None  # it refers to the scope
        if isinstance(objective, JoinObjective):
            scope = Scope(step_inputs.rng_key_of("whole"))
            with self._autocast():
                whole = WholeRun(self._front, scope, objective.join, results, self._tensors)
                whole.run(objective.whole or objective.rejoin(microbatches), step_inputs.rows, self._options.loss_fn)
            self._backward(scope.losses, 1.0)
        return self._expected()

    def changed_buffers(self) -> bool:
        return any(self._before.changed(name) for name in self._tensors.keys() - self._tensors.parameters)

    def _forward(self, batch: Batch, scope: Scope, with_loss: bool) -> list[Tensor]:
        with scope, self._autocast(), contextlib.suppress(Stop):
            output = self._front.run_whole(batch.call(scope.rng_key.device), scope)
            if scope.observer:
                scope.observer.end(output)
            if with_loss:
                add_main_loss(scope, output, own_copy(batch.target, scope.rng_key.device), self._options.loss_fn)
        return scope.losses

    def _backward(self, losses: list[Tensor], weight: float) -> None:
        if not (losses and weight):
            return
        self._dtypes |= {loss.dtype for loss in losses}
        loss = functools.reduce(torch.add, losses)
        loss = weight * loss.to(torch.promote_types(loss.dtype, torch.float32))
        if loss.requires_grad:
            (self._scale * loss).backward()
        self._loss += loss.item()

    def _expected(self) -> _Expected:
        gradients = {name: parameter.grad for name, parameter in self._tensors.parameters.items()}
        for gradient in gradients.values():
            if gradient is not None:
                gradient.div_(self._scale)
        return _Expected(self._loss, gradients, self._dtypes)


def _compare(rank: RankState, loss: float, found: dict[str, Any], expected: _Expected, reference: str) -> Verification:
    dtypes = expected.dtypes | {rank.options.autocast_dtype or torch.float64}
    tolerance = max(map(_tolerance, dtypes)) if expected.gradients else 1e-4
    errors = _errors({name: (found[name], gradient) for name, gradient in expected.gradients.items()})
    faults = [f"{name} ({error:.1e})" for name, error in errors.items() if not error <= tolerance]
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
    """Rounding, with room for sums in another order: 1e-4 for float32."""
    return 0.3 * math.sqrt(torch.finfo(dtype).eps) if dtype.is_floating_point or dtype.is_complex else 0.0


def _errors(pairs: dict[str, tuple[Tensor | None, Tensor | None]]) -> dict[str, float]:
    """Relative differences. A gradient that is zero but for rounding is measured against the largest one."""

    def norm(tensor: Tensor) -> float:
        return float(
            torch.linalg.vector_norm(tensor.to_dense().abs().float() if tensor.itemsize < 4 else tensor.to_dense())
        )

    floor = 1e-2 * max((norm(expected) for _, expected in pairs.values() if expected is not None), default=0.0)
    errors = {}
    for name, (got, expected) in pairs.items():
        if got is not None and expected is not None:
            errors[name] = norm(got.to_dense().to(expected.device) - expected.to_dense()) / (
                max(norm(expected), floor) or 1.0
            )
        elif got is not expected:
            errors[name] = math.inf
    return errors
