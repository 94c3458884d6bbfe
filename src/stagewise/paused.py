"""The caller's side of a step that pauses between its forwards and its backwards."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stagewise.errors import ConfigError
from stagewise.runtime.calls import outputs
from stagewise.runtime.calls.pauses import Output
from stagewise.values.message import Message, unpack
from stagewise.values.nested import map_tensors, tensors_in


class PausedStep:
    """Compute any loss of `output`, call its `backward()`, and then this step's. `Pipeline.forward` makes one."""

    def __init__(
        self, made: list[Output], device: torch.device, share: float, finish: Callable[[dict[int, list[Message]]], None]
    ) -> None:
        self._made, self._share = made, share
        self._finish: Callable[[dict[int, list[Message]]], None] | None = finish
        self._leaves: list[list[Tensor]] = []
        self._joined: list[tuple[Tensor, Tensor]] = []
        self.outputs: list[Any] = []
        """Each microbatch's output."""
        for message in (own.message for own in made):
            note: Any = message.note
            tensors = [t.detach().to(device).requires_grad_(on) for t, on in zip(message.tensors, note[0], strict=True)]
            self._leaves.append(list(itertools.compress(tensors, note[0])))
            self.outputs.append(unpack(message._replace(tensors=tensors)))

    @functools.cached_property
    def output(self) -> Any:
        """The whole batch's output. Its tensors are leaves, and their `.grad` is what `backward` carries on."""

        def leaf(joined: Tensor) -> Tensor:
            self._joined.append((joined, joined.detach().requires_grad_(joined.requires_grad)))
            return self._joined[-1][1]

        rows, layouts = [own.rows for own in self._made], self._made[0].layouts if self._made else ()
        try:
            with torch.enable_grad():
                return map_tensors(leaf, outputs.join(self.outputs or [None], rows, layouts))
        except outputs.Unjoinable:
            raise ConfigError("The microbatches' outputs cannot be joined. Use .outputs, which has each.") from None

    def backward(self) -> None:
        """Run the stages' backwards, and add to the pending gradients."""
        finish, self._finish = self._finish, None
        if finish is None:
            raise ConfigError("This step's backward has run already. Call forward again.")
        if pairs := [(joined, leaf.grad) for joined, leaf in self._joined if leaf.grad is not None]:
            torch.autograd.backward(tensors_in([joined for joined, _ in pairs]), [gradient for _, gradient in pairs])
        answers: dict[int, list[Message]] = {}
        for made, leaves in zip(self._made, self._leaves, strict=True):
            found = [
                leaf.grad if self._share == 1 else leaf.grad * self._share for leaf in leaves if leaf.grad is not None
            ]
            exists = tuple(leaf.grad is not None for leaf in leaves)
            answers.setdefault(made.replica, []).append(Message(b"", found, exists))
        finish(answers)
