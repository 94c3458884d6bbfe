"""Run a finished pass again from where it began, to see whether some state has a bearing on its results."""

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
"""The context for an action, given its stage, whether it is a backward, and its microbatch."""


class Results:
    """Enough of a pass's loss, outputs and gradients on one worker to tell that another pass's differ."""

    def __init__(self, loss: float, tensors: Any) -> None:
        self._loss = loss
        self._parts: list[Tensor] = []
        self._tolerance = 0.0
        for tensor in tensors_in(tensors):
            dense = tensor.detach().to_dense()
            self._parts.append(Sketch.of(dense, 4093).values.to(torch.complex128))
            if dense.is_floating_point():
                self._parts.append(torch.linalg.vector_norm(dense).cpu())
                # Some GPU kernels are not repeatable.
                self._tolerance = max(self._tolerance, torch.finfo(dense.dtype).eps ** (0.75 if dense.is_cpu else 0.5))
        self._parts = [part.nan_to_num(0.0, 0.0, 0.0) for part in self._parts]

    def matches(self, other: "Results") -> bool:
        both_nan = math.isnan(self._loss) and math.isnan(other._loss)
        if not (both_nan or math.isclose(self._loss, other._loss, rel_tol=self._tolerance or 1e-6)):
            return False
        if [part.shape for part in self._parts] != [part.shape for part in other._parts]:
            return False
        pairs = zip(self._parts, other._parts, strict=True)
        return all((a - b).norm() <= self._tolerance * a.norm() for a, b in pairs)


class Rerun(NamedTuple):
    """A pass that can be run again. All workers must do so together."""

    model: LocalModel
    start: Rollback
    results: Callable[[], Results]
    """Returns those of the real pass."""
    run: Callable[[Around | None], Results]
    """Runs the pass from the model's present state, with no checks."""

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Within this the model is as the pass found it. Afterwards it is as the pass left it, logs and all."""
        model = self.model
        end = Rollback(model)
        with preserved(variables(model.front.root, [*model.front.layers().values(), model.options.loss_fn])):
            model.context.all_gather_pp("repeating the step", lambda: None)  # inline ranks share their globals
            writes = self.start.attributes.revert()
            self.start.snapshot.restore()
            try:
                yield
            finally:
                self.start.attributes.revert()
                self.start.attributes.apply(writes)
                end.restore()
        model.context.all_gather_pp("repeating the step", lambda: None)
