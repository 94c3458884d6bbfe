"""Run a finished pass again from its start, to see whether some state has a bearing on its results."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagewise.parallel.sketches import Sketch
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.model_state.rollback import Rollback
from stagewise.runtime.tracking.variables import preserved, variables
from stagewise.values.nested import tensors_in

Around = Callable[[int, bool, int], contextlib.AbstractContextManager[Any]]
"""Makes the context for an action, given its stage, whether it is a backward, and its microbatch."""


class Results:
    """A digest of a pass's loss, outputs and gradients on one worker: samples and the norm of each tensor."""

    def __init__(self, loss: float, tensors: Any) -> None:
        self._loss = loss
        self._tolerance = 0.0
        digests: list[Tensor] = []
        for tensor in tensors_in(tensors):
            dense = tensor.detach().to_dense()
            digests.append(Sketch.of(dense, 4093).values.to(torch.complex128))
            if dense.is_floating_point():
                digests.append(torch.linalg.vector_norm(dense).cpu())
                # A GPU gets more tolerance, since some of its kernels are not deterministic.
                self._tolerance = max(self._tolerance, torch.finfo(dense.dtype).eps ** (0.75 if dense.is_cpu else 0.5))
        self._digests = [digest.nan_to_num(0.0, 0.0, 0.0) for digest in digests]

    def matches(self, other: "Results") -> bool:
        """Return whether two passes have given the same results, up to rounding."""
        both_nan = math.isnan(self._loss) and math.isnan(other._loss)
        if not (both_nan or math.isclose(self._loss, other._loss, rel_tol=self._tolerance or 1e-6)):
            return False
        return len(self._digests) == len(other._digests) and all(
            a.shape == b.shape and (a - b).norm() <= self._tolerance * a.norm()
            for a, b in zip(self._digests, other._digests, strict=True)
        )


class Rerun(NamedTuple):
    """A finished pass that can be run again. All workers must do so together."""

    model: LocalModel
    start: Rollback
    """The state in which the real pass found the model."""
    results: Callable[[], Results]
    """Returns the results of the real pass."""
    run: Callable[[Around | None], Results]
    """Runs the pass from the model's present state, with no checks."""

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Rewind the buffers, generators and attributes to the start of the pass, for the length of the block.

        Afterwards everything is as the real pass left it, including globals and closures, such as a log.
        """
        model = self.model
        end = Rollback(model)
        # Inline ranks share their globals, so the two barriers keep each from changing what another has yet to handle.
        with preserved(variables(model.front.root, [*model.front.layers().values(), model.options.loss_fn])):
            model.context.all_gather_pp("repeating the step", lambda: None)
            writes = self.start.attributes.revert()
            self.start.snapshot.restore()
            try:
                yield
            finally:
                self.start.attributes.revert()
                self.start.attributes.apply(writes)
                end.restore()
        model.context.all_gather_pp("repeating the step", lambda: None)
