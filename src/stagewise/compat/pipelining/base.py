"""What all schedule classes do: check the stages, and run a step on them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import stagewise as sw
from stagewise.compat.pipelining.microbatch import merge_chunks, split_args_kwargs_into_chunks
from stagewise.compat.pipelining.runner import Runner, Step
from stagewise.compat.pipelining.stage import Stage

Loss = Callable[..., Tensor]


class Schedule:
    _name = ""
    """Stagewise's name for it."""
    _loops = False
    """Whether a process may have any number of stages."""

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
        self._n_microbatches, self._loss_fn, self.scale_grads = n_microbatches, loss_fn, scale_grads
        self._chunk_specs, self._output_merge_spec = (args_chunk_spec, kwargs_chunk_spec), output_merge_spec
        first = self._stages[0]
        laps = len(stages) if self._loops else None
        self._schedule = sw.make_schedule(self._name, first.group_size, n_microbatches, laps=laps)
        self._check_placement(first)
        self._check_microbatches(n_microbatches, first.group_size, first.num_stages)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Run a batch, and with a `loss_fn` add its gradients. The process of the last stage gets the output.

        The keywords `target`, `losses`, `return_outputs` and `loss_kwargs` are the schedule's; others go to the stages.
        """
        if self._loss_fn is not None and not torch.is_grad_enabled():
            raise RuntimeError("step() runs backward, so it cannot be called under torch.no_grad(). Call eval().")
        return self._run(self._loss_fn is not None, *args, **kwargs)

    def eval(self, *args: Any, **kwargs: Any) -> Any:
        """As `step`, without gradients. The modules stay in their mode."""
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
        count, first = self._n_microbatches, self._stages[0]
        args = args if first.is_first else ()
        inputs = functools.partial(split_args_kwargs_into_chunks, args, kwargs, count, *self._chunk_specs)
        loss_fn = None if self._loss_fn is None else functools.partial(self._loss_fn, **loss_kwargs or {})
        step = Step(count, inputs, target, loss_fn, training, not self.scale_grads, return_outputs)
        self._runner().run(step, first.has_trained)
        first.has_trained |= training
        if losses is not None and self._stages[-1].is_last:
            losses[:] = step.losses
        return merge_chunks(step.outputs, self._output_merge_spec) if step.outputs else None

    def _runner(self) -> Runner:
        """Made at the first step, because until then a program may wrap a stage's module or give it weights."""
        runners, key = self._stages[0].runners, (self._name, self._n_microbatches, *(s.submod for s in self._stages))
        if key not in runners:
            runners[key] = Runner(self._stages, self._schedule)
        return runners[key]

    def _check_placement(self, first: Stage) -> None:
        given = [stage.stage_index for stage in self._stages]
        wanted = [stage for stage, rank in enumerate(self._schedule.placement) if rank == first.group_rank]
        if (given, first.num_stages) != (wanted, self._schedule.stages):
            raise sw.ConfigError(
                f"{type(self).__name__} on {first.group_size} processes runs {self._schedule.stages} stages, with "
                f"{wanted} on rank {first.group_rank}; but it got {given} of {first.num_stages}. "
                "Give each process those stages, or choose another schedule."
            )

    def _check_microbatches(self, count: int, ranks: int, stages: int) -> None:
        """Stagewise takes any count, but programs may rely on the original's errors."""
