"""The base of all schedule classes, which checks a process's stages and runs a step on them.

The attributes and methods with one leading underscore are the original's, since programs assign and override those.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import stagewise as sw
from stagewise.compat.nested import map_tensors
from stagewise.compat.overrides import Guard
from stagewise.compat.pipelining import originals, runner
from stagewise.compat.pipelining.microbatch import merge_chunks, split_args_kwargs_into_chunks, split_value
from stagewise.compat.pipelining.stage import STAGE_GUARD, Stage
from stagewise.compat.resident import weighted

Loss = Callable[..., Tensor]


class Kind(NamedTuple):
    """Says which of Stagewise's schedules a schedule class runs."""

    name: str
    """`sw.make_schedule` knows the schedule by this name."""
    loops: bool = False
    """This is true if a process may have any number of stages."""
    check_microbatches: Callable[[str, int, Stage], None] | None = None
    """Stagewise can run any number of microbatches, but programs may rely on the errors that the original raises."""


class Schedule:
    """Runs this process's stages under one of Stagewise's named schedules, which a subclass chooses.

    The chunk specs say along which dimensions the arguments are cut, and `output_merge_spec` how the outputs are
    joined. With `scale_grads` the microbatches' gradients are averaged, and without it they are summed.
    """

    _stagewise_kind: Kind | None = None

    def __init__(
        self,
        stages: Sequence[Stage],
        n_microbatches: int,
        loss_fn: Loss | None = None,
        args_chunk_spec: Any = None,
        kwargs_chunk_spec: Any = None,
        output_merge_spec: Any = None,
        scale_grads: bool = True,
    ) -> None:
        name, kind = type(self).__name__, self._stagewise_kind
        if kind is None:
            raise sw.ConfigError(f"{name} is not one of the schedules that are covered. {originals.OWN_ORDER}")
        self._stages = stages
        self.__stages = sorted(stages, key=lambda stage: stage.stage_index)
        self._n_microbatches = n_microbatches
        self._loss_fn = loss_fn
        self._has_backward = loss_fn is not None
        self._args_chunk_spec = args_chunk_spec
        self._kwargs_chunk_spec = kwargs_chunk_spec
        self._output_merge_spec = output_merge_spec
        self.scale_grads = scale_grads
        _GUARD.fix(self)
        first = self.__stages[0]
        laps = len(stages) if kind.loops else None
        self.__schedule = sw.make_schedule(kind.name, first.group_size, n_microbatches, laps=laps)
        _check_placement(name, self.__schedule, self.__stages)
        if kind.check_microbatches:
            kind.check_microbatches(name, n_microbatches, first)

    def step(
        self,
        /,
        *args: Any,
        target: Any = None,
        losses: list[Tensor] | None = None,
        return_outputs: bool = True,
        loss_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Run a batch, and accumulate its gradients if there is a `loss_fn`.

        The process with the last stage returns the output, and the others return None. Positional arguments go to the
        first stage, and keywords to this process's stages, except for these four:

        - `target` is the second argument of `loss_fn`, and `loss_kwargs` holds its keywords.
        - `losses` is a list, which the last stage overwrites with each microbatch's loss.
        - `return_outputs=False` discards the outputs.
        """
        _GUARD.check(self)
        for stage in self.__stages:
            STAGE_GUARD.check(stage)
        if self._has_backward and not torch.is_grad_enabled():
            raise RuntimeError("step() runs backward, so it cannot be called under torch.no_grad(). Call eval().")
        if not isinstance(losses, list | None):
            raise TypeError(f"losses is a {type(losses).__name__}. Give a list, which will be overwritten.")
        if not self.__stages[0].is_first:
            args = ()
        # The stages call these inside the pipeline, so that a batch that cannot be cut fails in every process.
        arguments = functools.cache(lambda: self._split_inputs(args, kwargs))
        targets = functools.cache(lambda: split_value(target, self._n_microbatches))
        outputs: list[Any] = []
        step_losses: list[Tensor] = []

        def forward(stage: Stage, module: nn.Module, microbatch: int, received: Any) -> Any:
            """Return what a stage sends. On the last, that is the loss for the backward, or zero in an evaluation."""
            args_chunks, kwargs_chunks = arguments()
            if stage.is_first:
                received = args_chunks[microbatch]
            if stage.pipe_info:
                output = stage.pipe_info.run_stage(stage.stage_index, module, received, kwargs_chunks[microbatch])
            else:
                output = module(*received, **kwargs_chunks[microbatch])
            if not stage.is_last:
                return tuple(output) if type(output) in (tuple, list) else (output,)
            if return_outputs:
                outputs.append(map_tensors(Tensor.detach, output))
            if self._loss_fn is not None:
                keywords = () if loss_kwargs is None else (loss_kwargs,)  # An override may not take them.
                loss = self._compute_loss(output, targets()[microbatch], *keywords)
                step_losses.append(map_tensors(Tensor.detach, loss))
                if self._has_backward:
                    return weighted(loss, 1 if self.scale_grads else self._n_microbatches)
            return torch.zeros(())

        runner.run(self.__stages, self.__schedule, forward, training=self._has_backward)
        if losses is not None and self.__stages[-1].is_last:
            losses[:] = step_losses
        return self._merge_outputs(outputs) if outputs else None

    def eval(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run a batch as `step` does, but without gradients. The modules stay in their train or eval mode."""
        has_backward = self._has_backward
        self._has_backward = False
        try:
            return self.step(*args, **kwargs)
        finally:
            self._has_backward = has_backward

    def _split_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> tuple[list[Any], list[Any]]:
        specs = self._args_chunk_spec, self._kwargs_chunk_spec
        return split_args_kwargs_into_chunks(args, kwargs, self._n_microbatches, *specs)

    def _compute_loss(self, output: Any, target: Any, loss_kwargs: dict[str, Any] | None = None) -> Tensor:
        assert self._loss_fn is not None
        return self._loss_fn(output, target, **(loss_kwargs or {}))

    def _merge_outputs(self, output_chunks: list[Any]) -> Any:
        return merge_chunks(output_chunks, self._output_merge_spec)


_GUARD = Guard(Schedule, originals.SCHEDULE_UNUSED, originals.SCHEDULE_FIXED)


def _check_placement(name: str, schedule: sw.Schedule, stages: Sequence[Stage]) -> None:
    """Raise `sw.ConfigError` unless this process has exactly the stages that the schedule runs on its rank."""
    first = stages[0]
    ranks = {stage: rank for rank, order in enumerate(schedule.orders) for _, stage, _ in order}
    expected = sorted(stage for stage, rank in ranks.items() if rank == first.group_rank)
    actual = [stage.stage_index for stage in stages]
    if actual != expected or first.num_stages != len(ranks):
        raise sw.ConfigError(
            f"{name} on {first.group_size} processes runs {len(ranks)} stages, with "
            f"{expected} on rank {first.group_rank}; but it got {actual} of {first.num_stages}. "
            "Give each process those stages, or choose another schedule."
        )
