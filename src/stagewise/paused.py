"""The caller's side of a step that pauses between its forwards and its backwards."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from stagewise.errors import ConfigError
from stagewise.runtime.calls.outputs import Unjoinable, join
from stagewise.runtime.calls.pauses import Output
from stagewise.values.message import Message, unpack
from stagewise.values.nested import map_tensors

RunBackwards = Callable[[dict[int, list[Message]]], None]
"""Runs the stages' backwards. For each replica, it takes a message with each microbatch's output gradients."""


class PausedStep:
    """A training step whose forwards have run, and whose backwards wait for your loss. `Pipeline.forward` returns one.

    Compute any loss from `output` or `outputs`, call that loss's `backward()`, and then call this step's `backward()`.

    Attributes:
        output: The whole batch's output.
        outputs: A list with each microbatch's output. Its tensors are leaves, like those of `output`.
    """

    def __init__(self, microbatches: list[Output], device: torch.device, share: float, resume: RunBackwards) -> None:
        """`share` scales the gradients. It is this replica's fraction of all rows if each passes its own, or else 1."""
        self._microbatches = microbatches
        self._share = share
        self._resume: RunBackwards | None = resume
        self._leaves: list[list[torch.Tensor]] = []
        self._joined: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Each tensor that was joined from the microbatches' leaves, with the leaf that stands for it in `output`."""
        self.outputs: list[Any] = []
        for microbatch in microbatches:
            note: Any = microbatch.message.note  # its first entry says which tensors require gradients
            tensors = [
                tensor.detach().to(device).requires_grad_(requires_grad)
                for tensor, requires_grad in zip(microbatch.message.tensors, note[0], strict=True)
            ]
            self._leaves.append(list(itertools.compress(tensors, note[0])))
            self.outputs.append(unpack(microbatch.message._replace(tensors=tensors)))

    @functools.cached_property
    def output(self) -> Any:
        """The whole batch's output. Its tensors are leaves, whose `.grad` the step's `backward` carries on.

        Under torchrun with `data="ends"`, it is None except in the last stage's process.

        Raises:
            ConfigError: The microbatches' outputs cannot be joined, as when each has a scalar. Use `outputs` then.
        """

        def as_leaf(joined: torch.Tensor) -> torch.Tensor:
            leaf = joined.detach().requires_grad_(joined.requires_grad)
            self._joined.append((joined, leaf))
            return leaf

        rows = [microbatch.rows for microbatch in self._microbatches]
        layouts = self._microbatches[0].layouts if self._microbatches else ()
        try:
            with torch.enable_grad():
                return map_tensors(as_leaf, join(self.outputs or [None], rows, layouts))
        except Unjoinable:
            raise ConfigError("The microbatches' outputs cannot be joined. Use .outputs, which has each.") from None

    def backward(self) -> None:
        """Carry the outputs' `.grad` back through the stages, and add the result to the pending gradients.

        The terms of `sw.add_loss` are added too. Under torchrun, the gradients in the last stage's process count.

        Raises:
            ConfigError: This step's backward has run already, or the weights may have changed since its forward.
            RankError: A backward failed on a rank.
        """
        resume, self._resume = self._resume, None
        if resume is None:
            raise ConfigError("This step's backward has run already. Call forward again.")
        # First carry the gradients of `output` back to the leaves of `outputs`.
        if pairs := [(joined, leaf.grad) for joined, leaf in self._joined if leaf.grad is not None]:
            torch.autograd.backward([joined for joined, _ in pairs], [gradient for _, gradient in pairs])
        by_replica: dict[int, list[Message]] = {}
        for microbatch, leaves in zip(self._microbatches, self._leaves, strict=True):
            gradients = [
                leaf.grad if self._share == 1 else leaf.grad * self._share for leaf in leaves if leaf.grad is not None
            ]
            has_gradient = tuple(leaf.grad is not None for leaf in leaves)
            by_replica.setdefault(microbatch.replica, []).append(Message(b"", gradients, has_gradient))
        resume(by_replica)
