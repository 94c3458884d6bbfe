"""Let the survey put off the output layer as the last stage will, and find what it then costs.

A unit's rehearsal does not show what later code makes of its lazy logits. So the survey notes that, and when the unit
is closed, it rehearses what a step will really run: the chunked loss, or the plain layer.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.model.lazy_logits import LogitsSource, TensorFn, whole
from stagewise.model.scope import LOSS_FN, Scope
from stagewise.runtime.autograd.output_layer import OutputLayer

_INPUTS_BESIDE = 4
"""How many tensors like the layer's input a chunked loss finds alive: it, a copy, the selected rows and embeddings."""


class LateCall(nn.Module):
    """Wraps a computation that the layer has put off in a module, so that a rehearsal can split its backward."""

    def __init__(self, layer: nn.Linear, function: TensorFn) -> None:
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, input: Tensor) -> Tensor:
        return self.function(input)


class Use(NamedTuple):
    """One computation of the layer, with or without a loss."""

    call: LateCall
    input: Tensor
    plain_loss: Callable[[], Tensor] | None
    is_rehearsed: bool
    """Whether it ran within a unit, whose rehearsal has covered it."""
    result_bytes: int

    def bytes_beside(self) -> int:
        """Return the bytes of the tensors that are alive at a chunked loss's peak, although autograd saves none."""
        return _INPUTS_BESIDE * self.input.numel() * max(4, self.input.itemsize) if self.plain_loss else 0


class _RehearsedLayer(OutputLayer):
    """The output layer in a rehearsal, which keeps no record of its lazy logits and never has to start again."""

    def add(self, source: LogitsSource) -> None:
        pass

    def give_up(self) -> None:
        pass


class SurveyedLayer(OutputLayer):
    """The output layer in a survey. Where a step would start again with whole logits, a survey only notes that.

    `around(run, is_chunked)` makes each of the layer's computations in the survey's real pass.
    """

    def __init__(self, module: nn.Linear, around: Callable[[Callable[[], Tensor], bool], Tensor]) -> None:
        super().__init__(module)
        self._around = around
        self._uses: list[Use] = []
        self._has_given_up = self._rehearses_lazily = False
        self._scope: Any = None

    def begin_unit(self) -> None:
        """Note whether the unit's real call could put the layer off. A rehearsal has no hooks and no checkpoint."""
        self._rehearses_lazily = not self.must_run_at_once()

    def owner_of_call(self, running: Scope) -> OutputLayer | None:
        if not running.is_trial:
            return _RehearsedLayer(self.module) if self._rehearses_lazily else None
        self._scope = running
        return self

    def give_up(self) -> None:
        self._has_given_up = True

    def run(self, function: TensorFn, input: Tensor, plain_loss: Callable[[], Tensor] | None = None) -> Tensor:
        result = self._around(lambda: function(input), plain_loss is not None)
        is_rehearsed = self._scope.unit not in ("", LOSS_FN)
        self._uses.append(Use(LateCall(self.module, function), input, plain_loss, is_rehearsed, result.nbytes))
        return result

    def needs_whole(self) -> bool:
        """Return whether a step will make the logits whole, as far as the forward has shown."""
        return self._has_given_up or any(source.is_whole for source in self.sources)

    def is_held(self) -> bool:
        """Return whether the model holds any lazy logits."""
        return any(source.alive() for source in self.sources)

    def make_whole(self) -> None:
        """Turn the lazy logits that the model holds into plain tensors, and take any loss as a step then will."""
        for logits in [logits for source in self.sources for logits in source.alive()]:
            with torch.enable_grad():
                real = whole(logits)
                private.become(logits, real.view_as(real))
            vars(logits).clear()
        for use in list(self._uses):
            if use.plain_loss:
                use.plain_loss()
        self._uses = [use for use in self._uses if not use.plain_loss]

    def close(self) -> None:
        """Forget the survey. Its loss leads here, and the garbage collector misses a cycle through a graph."""
        self.take_uses()
        del self._around

    def take_uses(self) -> list[Use]:
        """Return the computations that a step will make and that no rehearsal has covered, and forget all."""
        uses = [use for use in self._uses if not use.is_rehearsed]
        self._uses, self.sources, self._has_given_up, self._scope = [], [], False, None
        return uses
