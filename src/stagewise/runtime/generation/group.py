"""Run the model's `generate` on one group of prompts.

Each call that `generate` makes of the model is intercepted, and goes to the relay with the rows that still need it.
"""

import contextlib
import contextvars
import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.errors import PipelineError
from stagewise.model import huggingface
from stagewise.model.randomness import RngKey, RngTracker
from stagewise.model.scope import Call
from stagewise.runtime.generation import caches, sampling
from stagewise.runtime.generation.prompts import Prompts
from stagewise.runtime.generation.relay import Relay
from stagewise.runtime.generation.sizes import LEAST_ROWS
from stagewise.runtime.generation.tasks import Tasks
from stagewise.utils.overrides import Overrides
from stagewise.values.nested import map_tensors, tensors_in

_BY_ROW = {
    *("input_ids", "attention_mask", "position_ids", "token_type_ids"),
    *("decoder_input_ids", "decoder_attention_mask", "decoder_position_ids"),
}
"""The arguments of a forward that have a row for each sequence, or one row for all."""

_current: contextvars.ContextVar["Group | None"] = contextvars.ContextVar("stagewise.group", default=None)
"""The group whose `generate` is running. It is None within a forward."""


def relaying(modules: list[nn.Module]) -> Overrides:
    """Return a context in which a group relays each call that its `generate` makes of one of these modules."""

    def call(module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (group := _current.get()) is None:
            return inner(*args, **kwargs)
        token = _current.set(None)
        try:
            with sampling.paused():
                return group.forward(module, Call(args, kwargs))
        finally:
            _current.reset(token)

    def goes_on(inner: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
        group, is_unfinished = _current.get(), inner(*args, **kwargs)
        return group.goes_on(is_unfinished) if group else is_unfinished

    name = private.transformers.LOOP_CONDITION
    calls = [(m, private.CALL, functools.partial(call, m, private.call_of(m))) for m in modules]
    loops = [(m, name, functools.partial(goes_on, getattr(m, name))) for m in modules if hasattr(type(m), name)]
    return Overrides(calls + loops)


class DrawsRandomNumbers(PipelineError):
    """A forward on some of the rows has drawn from torch's generators, so its result depends on which rows it had."""


class Wave:
    """Some groups that run at the same time, and that all take as many steps as the longest, or `steps` if more.

    The plain model goes on computing scores for a finished row until the batch's last row has finished.
    """

    def __init__(self, tasks: Tasks, groups: range, steps: int) -> None:
        self._tasks, self._unfinished = tasks, set(groups)
        self.steps = steps
        """The number of steps that are known to be needed."""

    def goes_on(self, group: int, steps_taken: int, is_unfinished: bool) -> bool:
        """Return whether a group takes another step. The answer does not depend on the order of the groups' turns."""
        if is_unfinished:
            self.steps = max(self.steps, steps_taken + 1)
        else:
            self._unfinished.discard(group)
            self._tasks.wait(lambda: self.steps > steps_taken or not self._unfinished)
        return self.steps > steps_taken


class Group:
    """Generates for some rows, and runs each forward just as `generate` asks for it.

    `first_row` is the index of its first sequence in the whole batch, or None if the batch may not be cut.
    """

    def __init__(self, relay: Relay, rng_key: RngKey, index: int = 0, first_row: int | None = None) -> None:
        self._relay, self._rng_key, self._index, self._first_row = relay, rng_key, index, first_row
        self._forwards = self._steps = 0
        self.wave: Wave | None = None
        """The groups with which this one must keep going, if the output has values for the finished rows."""

    def generate(self, root: Any, call: Call) -> Any:
        """Return the result of `root.generate`, without its KV cache."""
        self._rng_key.reseed(f"group {self._index}")
        token = _current.set(self)
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(self._relay.new_scope(self._rng_key))
                if huggingface.is_pretrained(huggingface.unwrapped(root)):
                    stack.enter_context(sampling.KeyedSampling(self._rng_key, self._first_row or 0))
                return huggingface.without_cache(root.generate(*call.args, **call.kwargs))
        finally:
            _current.reset(token)

    def goes_on(self, is_unfinished: bool) -> bool:
        """Return whether `generate` takes another step, given whether some row of this group needs one."""
        if self.wave is None:
            return is_unfinished
        self._steps += 1
        return self.wave.goes_on(self._index, self._steps - 1, is_unfinished)

    def forward(self, module: nn.Module, call: Call) -> Any:
        output = self._output_of(module, call)
        self._rng_key.reseed(f"group {self._index}, forward {self._forwards}")  # all ranks must draw alike
        self._forwards += 1
        return output

    def _output_of(self, module: nn.Module, call: Call) -> Any:
        return self._relayed(module, call)

    def _relayed(self, module: nn.Module, call: Call, part: int = 0) -> Any:
        draws = RngTracker(self._rng_key._replace(seeds_python_rng=False))  # the journal shows them to all ranks
        scope = self._relay.new_scope(self._rng_key)
        output = self._relay.forward((self._forwards, part, self._index), scope, module, call)
        if self._first_row is not None and any(draws.changes(with_python_rng=False)):
            raise DrawsRandomNumbers
        return output


class SeparableGroup(Group):
    """A group whose rows do not affect each other, so that a forward may run on some of them.

    The prompts' forward runs in `parts`, which follow each other through the ranks. Later forwards leave out the rows
    that have finished, which `generate` would only pad.
    """

    def __init__(self, relay: Relay, rng_key: RngKey, index: int, first_row: int, prompts: Prompts, parts: int) -> None:
        super().__init__(relay, rng_key, index, first_row)
        self._prompts, self._parts = prompts, parts
        self._early_stops: Any = None
        self._finished: Tensor | None = None
        """Whether each row has finished."""
        self._kept: Tensor | None = None
        """The rows that the cache has. It is None as long as it has all."""
        self._was_plain = False
        """Whether the latest forward has left nothing behind but its logits and a plain cache."""

    def generate(self, root: Any, call: Call) -> Any:
        self._early_stops = self._prompts.early_stops(call)
        if self._early_stops:
            call = Call(call.args, call.kwargs | {"stopping_criteria": type(self._early_stops)([self._note_stops])})
        return super().generate(root, call)

    def _note_stops(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        """Serve as a stopping criterion, which repeats those of `generate` to learn which rows have finished."""
        stops = self._early_stops(input_ids, scores, **kwargs)
        self._finished = stops if self._finished is None else self._finished | stops
        return stops

    def _output_of(self, module: nn.Module, call: Call) -> Any:
        if module is not self._prompts.model:
            return self._relayed(module, call)
        if not self._forwards and self._parts > 1 and (output := self._in_parts(module, call)) is not None:
            self._was_plain = True
            return output
        if self._finished is not None and self._finished.any() and self._may_leave_out_rows(call):
            return self._without_finished(module, call, self._finished)
        output = self._relayed(module, call)
        self._was_plain = self._is_plain(output)
        return output

    def _may_leave_out_rows(self, call: Call) -> bool:
        return self._kept is not None or (self._was_plain and _is_separable(call))

    def _is_plain(self, output: Any) -> bool:
        return _has_only_logits(output) and not self._relay.tasks.has_stored_tensors()

    def _without_finished(self, module: nn.Module, call: Call, finished: Tensor) -> Any:
        """Run a forward on the unfinished rows, and return an output in which the logits of those left out are zero."""
        if self._kept is None:
            self._kept = torch.arange(len(finished), device=finished.device)
        is_finished = finished[self._kept]
        count = max(len(self._kept) - int(is_finished.sum()), LEAST_ROWS)  # a finished row may have to stay
        positions = is_finished.int().argsort(stable=True)[:count].sort().values
        if len(positions) < len(self._kept):
            self._kept = self._kept[positions]
            for cache in filter(caches.is_cache, call.kwargs.values()):
                cache.reorder_cache(positions)
        output = self._relayed(module, _take(call, self._kept, len(finished)))
        last = output.logits[:, -1:]
        output.logits = last.new_zeros(len(finished), *last.shape[1:]).index_copy_(0, self._kept, last)
        return output

    def _in_parts(self, module: nn.Module, call: Call) -> Any:
        """Run the prompts' forward in parts and join them, or return None if it must run whole."""
        names = [name for name, value in call.kwargs.items() if caches.is_cache(value)]
        if len(names) != 1 or not _is_separable(call):
            return None
        name, rows = names[0], len(call.kwargs["input_ids"])
        cache = call.kwargs[name]
        part_caches = [copy.deepcopy(cache) for _ in range(self._parts)]

        def run(part: int, cut: range) -> Any:
            self._rng_key.reseed(f"group {self._index}, part {part}")
            kwargs = _take(call, slice(cut.start, cut.stop), rows).kwargs | {name: part_caches[part]}
            attributes = self._relay.tasks.watch_attributes()  # what a part writes to them would be lost
            output = self._relayed(module, Call((), kwargs), 1 + part)
            has_plain_cache = output.get(name) is kwargs[name] and caches.is_plain(kwargs[name])
            if attributes.changed() or not (has_plain_cache and self._is_plain(output)):
                return None
            output.logits = output.logits[:, -1:].clone()
            return output

        functions = [functools.partial(run, *item) for item in enumerate(even_ranges(rows, self._parts))]
        outputs = self._relay.tasks.map(functions, at_once=self._parts)
        if any(output is None for output in outputs):
            return None
        caches.join(cache, part_caches)
        return type(outputs[0])(logits=torch.cat([output.logits for output in outputs]), **{name: cache})


def even_ranges(rows: int, count: int) -> list[range]:
    """Cut the rows into `count` ranges whose sizes differ by at most one."""
    return [range(*ends) for ends in itertools.pairwise(rows * index // count for index in range(count + 1))]


def _is_separable(call: Call) -> bool:
    """Return whether `_take` knows where each argument of a forward has its rows."""
    for name, value in call.kwargs.items():
        if isinstance(value, Tensor):
            is_known = name == "cache_position" or (name in _BY_ROW and value.ndim == 2)
        elif name == "encoder_outputs":
            is_known = list(value) == ["last_hidden_state"]
        else:
            is_known = name == "tokenizer" or isinstance(value, int | None) or caches.is_plain(value)
        if not is_known:
            return False
    return not call.args


def _has_only_logits(output: Any) -> bool:
    """Return whether the next forward can get no tensor from this output. It has the encoder's from elsewhere."""
    return not tensors_in(
        [value for key, value in output.items() if key not in ("logits", "encoder_last_hidden_state")]
    )


def _take(call: Call, index: Tensor | slice, rows: int) -> Call:
    """Return a separable call for some of its `rows` rows. The cache stays as it is."""

    def take(tensor: Tensor) -> Tensor:
        return tensor[index] if tensor.ndim > 1 and len(tensor) == rows else tensor

    return Call((), map_tensors(take, call.kwargs))
