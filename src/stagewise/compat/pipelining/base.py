"""The base of all schedule classes, which checks a process's stages and runs a step on them."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import stagewise as sw
from stagewise.compat.pipelining.microbatch import merge_chunks, split_args_kwargs_into_chunks
from stagewise.compat.pipelining.runner import Runner, Step
from stagewise.compat.pipelining.stage import Stage

logger = logging.getLogger(__name__)

Loss = Callable[..., Tensor]


class Schedule:
    """Runs this process's stages under one of Stagewise's named schedules, which a subclass chooses.

    The chunk specs say along which dimensions the arguments are cut, and `output_merge_spec` how the outputs are
    joined. With `scale_grads` the microbatches' gradients are averaged, and without it they are summed.
    """

    _name = ""
    """`sw.make_schedule` knows the schedule by this name."""
    _loops = False
    """This is true if a process may have any number of stages."""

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
        if not self._name or hasattr(self, "_step_microbatches"):
            raise sw.ConfigError(
                f"{type(self).__name__} is not one of the schedules that are covered. "
                "Give your own order of actions as stagewise.Pipeline(model, schedule=stagewise.Schedule(orders))."
            )
        self._stages = sorted(stages, key=lambda stage: stage.stage_index)
        self._n_microbatches = n_microbatches
        self._loss_fn = loss_fn
        self.scale_grads = scale_grads
        self._chunk_specs = args_chunk_spec, kwargs_chunk_spec
        self._output_merge_spec = output_merge_spec
        first = self._stages[0]
        laps = len(stages) if self._loops else None
        self._schedule = sw.make_schedule(self._name, first.group_size, n_microbatches, laps=laps)
        self._check_placement(first)
        self._check_microbatches(n_microbatches, first.group_size, first.num_stages)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Run a batch, and accumulate its gradients if there is a `loss_fn`.

        The process with the last stage returns the output, and the others return None. Positional arguments go to the
        first stage, and keywords to this process's stages, except for these four:

        - `target` is the second argument of `loss_fn`, and `loss_kwargs` holds its keywords.
        - `losses` is a list, which the last stage overwrites with each microbatch's loss.
        - `return_outputs=False` discards the outputs.
        """
        if self._loss_fn is not None and not torch.is_grad_enabled():
            raise RuntimeError("step() runs backward, so it cannot be called under torch.no_grad(). Call eval().")
        return self._run(self._loss_fn is not None, *args, **kwargs)

    def eval(self, *args: Any, **kwargs: Any) -> Any:
        """Run a batch as `step` does, but without gradients. The modules stay in their train or eval mode."""
        return self._run(False, *args, **kwargs)

    def _run(
        self,
        training: bool,
        /,
        *args: Any,
        target: Any = None,
        losses: list[Tensor] | None = None,
        return_outputs: bool = True,
        loss_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        if not isinstance(losses, list | None):
            raise TypeError(f"losses is a {type(losses).__name__}. Give a list, which will be overwritten.")
        count = self._n_microbatches
        first = self._stages[0]
        if not first.is_first:
            args = ()
        loss_fn = self._loss_fn
        if loss_fn is not None:
            loss_fn = functools.partial(loss_fn, **(loss_kwargs or {}))
        step = Step(
            count=count,
            split_arguments=functools.partial(split_args_kwargs_into_chunks, args, kwargs, count, *self._chunk_specs),
            target=target,
            loss_fn=loss_fn,
            training=training,
            sums_gradients=not self.scale_grads,
            keeps_outputs=return_outputs,
        )
        self._runner().run(step, first.has_trained)
        first.has_trained |= training
        if losses is not None and self._stages[-1].is_last:
            losses[:] = step.losses
        return merge_chunks(step.outputs, self._output_merge_spec) if step.outputs else None

    def _runner(self) -> Runner:
        """Return the runner for these stages and this schedule.

        It is created at the first step, because until then a program may wrap a stage's module or give it weights.
        """
        runners = self._stages[0].runners
        key = self._name, self._n_microbatches, *(stage.submod for stage in self._stages)
        if key not in runners:
            logger.debug("Starting a pipeline for the schedule %s, %s microbatches", self._name, self._n_microbatches)
            runners[key] = Runner(self._stages, self._schedule)
        return runners[key]

    def _check_placement(self, first: Stage) -> None:
        """Raise `sw.ConfigError` unless this process has exactly the stages that the schedule runs on its rank."""
        ranks = {stage: rank for rank, order in enumerate(self._schedule.orders) for _, stage, _ in order}
        expected = sorted(stage for stage, rank in ranks.items() if rank == first.group_rank)
        actual = [stage.stage_index for stage in self._stages]
        if actual != expected or first.num_stages != len(ranks):
            raise sw.ConfigError(
                f"{type(self).__name__} on {first.group_size} processes runs {len(ranks)} stages, with "
                f"{expected} on rank {first.group_rank}; but it got {actual} of {first.num_stages}. "
                "Give each process those stages, or choose another schedule."
            )

    def _check_microbatches(self, count: int, ranks: int, stages: int) -> None:
        """Refuse a number of microbatches that the original class refuses.

        Stagewise can run any number, but programs may rely on the original's errors.
        """
