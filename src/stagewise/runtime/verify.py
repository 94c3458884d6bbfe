"""Compare the pipeline with the unsplit model, which rank 0 puts together and runs under plain autograd."""

import contextlib
import dataclasses
import functools
import math
import warnings
from typing import Any

import torch
from torch import Tensor

from stagewise.batch.arguments import Batch, own_copy
from stagewise.batch.readings import unchecked
from stagewise.batch.rows import Rows
from stagewise.errors import PipelineError, listing
from stagewise.model import absent
from stagewise.model.front import Front
from stagewise.model.scope import Scope
from stagewise.model.tensors import Tensors
from stagewise.options import Options
from stagewise.results import Verification
from stagewise.runtime import outputs, passes
from stagewise.runtime.intake import Portion
from stagewise.runtime.loans import throwaway_copy
from stagewise.runtime.loss import loss_of
from stagewise.runtime.part import Part
from stagewise.runtime.snapshot import Snapshot
from stagewise.runtime.work import Work
from stagewise.values.nested import map_tensors


def verify(part: Part, portion: Portion, work: Work) -> Verification:
    team, job = part.team, part.team.job
    outcome = passes.run(part, work, keep_buffers=False)
    own = {name: (tensor.detach(), outcome.gradients.get(name)) for name, tensor in part.holdings.owned().items()}
    with team.activity.unhurried():
        found = part.holdings.slices.whole(own)
        microbatches = [] if team.rank or team.slice else list(work.microbatches)
        if team.worker:
            job.give(0, (found, microbatches))
        else:
            found = {name: (data.clone(), gradient) for name, (data, gradient) in found.items()}
            for tensors, more in map(job.take, range(1, team.workers)):
                found |= tensors
                microbatches += more
        whole = dataclasses.replace(work, microbatches=microbatches, weights=work.all_weights)
        draws = [part.draws(replica) for replica in range(team.replicas)]
        places = [own._replace(key=(*own.key, i)) for own, n in zip(draws, work.counts, strict=True) for i in range(n)]
        vars(whole)["draws_of"] = places.__getitem__
        batch = None if part.options.own_shares and team.replicas > 1 else portion.given
        found = map_tensors(lambda tensor: tensor.to(team.device), found)
        return team.lead("verify", lambda: _compare(part, batch, whole, outcome.loss, found))


def _compare(part: Part, batch: Batch | None, work: Work, loss: float, found: dict[str, Any]) -> Verification:
    front, options = throwaway_copy(part)
    tensors = Tensors(front.root)
    for name, (data, _) in found.items():
        absent.fill(tensors[name], data)
    oracle, before = (
        _Oracle(front, options, work, part.scaler.scale if part.scaler else 1.0),
        Snapshot(tensors, tensors),
    )
    expected = oracle.loop()
    dtypes = {tensor.dtype for tensor in tensors.parameters.values()} | {options.autocast_dtype or torch.float64}
    tolerance = max(map(_tolerance, dtypes | oracle.dtypes)) if tensors.parameters else 1e-4
    errors = _errors({name: (found[name][1], parameter.grad) for name, parameter in tensors.parameters.items()})
    faults = [f"{name} ({error:.1e})" for name, error in errors.items() if not error <= tolerance]
    if not _close(loss, expected, tolerance):
        faults.insert(0, f"the loss ({loss:.8g} for {expected:.8g})")
    if faults:
        raise PipelineError(f"The pipeline differs from the unsplit model in: {listing(faults, 40)}.")
    stateful = any(before.changed(name) for name in tensors.keys() - tensors.parameters)
    if batch is not None and len(work.microbatches) > 1 and not stateful:
        oracle.check_weights(batch, tolerance)
    return Verification(loss, len(errors), max(errors.values(), default=0.0))


class _Oracle:
    def __init__(self, front: Front, options: Options, work: Work, scale: float) -> None:
        self._front, self._loss_fn, self._work, self._scale = front, options.loss_fn, work, scale
        self._autocast = functools.partial(options.autocast, work.draws.device)
        self.dtypes: set[torch.dtype] = set()
        """Of the losses, which transformers computes in float32 whatever the model's is."""
        self._main = 0.0  # the loss without what `add_loss` added

    def loop(self) -> float:
        """The microbatches in turn, which is the reference even where rows interact or draws are random."""
        total = 0.0
        for index, (microbatch, weight) in enumerate(zip(self._work.microbatches, self._work.weights, strict=True)):
            with self._work.around(0, index) if self._work.around else contextlib.nullcontext():
                main, added = self._losses(microbatch, index)
            self.dtypes.add(main.dtype)
            if weight:
                loss = weight * sum(added, main)
                if loss.requires_grad:
                    (self._scale * loss).backward()
                total += loss.item()
                self._main += weight * main.item()
        for parameter in self._front.root.parameters():
            parameter.grad = None if parameter.grad is None else parameter.grad / self._scale
        return total

    @torch.no_grad()
    def check_weights(self, batch: Batch, tolerance: float) -> None:
        """The loop shares the pipeline's weights, so check those against the whole batch."""
        whole = Rows(batch, unchecked(batch, self._front.root), self._front.root).cut(1)
        if len(whole) > 1 or not any(self._work.weights):
            return
        if self._loss_fn is None:
            loss = self._losses(whole[0], 0)[0].item()
            if loss == self._losses(whole[0], 1)[0].item() and not _close(self._main, loss, tolerance):
                warnings.warn(f"{self._disagreement(loss)} That is to be expected if rows interact.", stacklevel=1)
            return
        parts = [self._output(microbatch, index)[0] for index, microbatch in enumerate(self._work.microbatches)]
        try:
            output = outputs.join(parts, [microbatch.rows for microbatch in self._work.microbatches])
        except outputs.Unjoinable:
            return
        with self._autocast():
            loss = loss_of(output, own_copy(whole[0].target, self._work.draws.device), self._loss_fn).item()
        if not _close(self._main, loss, tolerance):
            raise PipelineError(self._disagreement(loss))

    def _disagreement(self, loss: float) -> str:
        return (
            f"The loss of the whole batch is {loss:.8g}, but the microbatches' losses come to {self._main:.8g}. "
            "The loss must be a mean; say what it is a mean over with loss_weight=."
        )

    def _output(self, microbatch: Batch, index: int) -> tuple[Any, Scope]:
        with Scope(self._work.draws_of(index)) as scope, self._autocast():
            return self._front.run_whole(microbatch.call(scope.draws.device), scope), scope

    def _losses(self, microbatch: Batch, index: int) -> tuple[Tensor, list[Tensor]]:
        output, scope = self._output(microbatch, index)
        with scope, self._autocast():
            scope.draws.reseed("loss")
            return loss_of(output, own_copy(microbatch.target, scope.draws.device), self._loss_fn), scope.losses


def _tolerance(dtype: torch.dtype) -> float:
    """Rounding, with room for sums in another order: 1e-4 for float32."""
    return 0.3 * math.sqrt(torch.finfo(dtype).eps) if dtype.is_floating_point or dtype.is_complex else 0.0


def _close(a: float, b: float, tolerance: float) -> bool:
    return math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance * 1e-2)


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
            errors[name] = norm(got.to_dense() - expected.to_dense()) / (max(norm(expected), floor) or 1.0)
        elif got is not expected:
            errors[name] = math.inf
    return errors
