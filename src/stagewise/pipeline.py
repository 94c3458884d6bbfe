"""The user's object."""

import collections
import contextlib
import functools
import itertools
import numbers
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from stagewise.batch.arguments import Batch
from stagewise.changes.original import Original
from stagewise.checkpoint.folders import absolute
from stagewise.checkpoint.weights import survey_files
from stagewise.errors import ConfigError, RankLost, listing
from stagewise.fit.history import History
from stagewise.fit.reports import EvalReport, FitResult, StepReport
from stagewise.fit.run import Run
from stagewise.fit.settings import Settings
from stagewise.launch import choose
from stagewise.launch.devices import Device
from stagewise.launch.mesh import mesh_of
from stagewise.launch.torchrun import job
from stagewise.model.choose import check_tensors, front_for
from stagewise.model.state.tensors import Tensors
from stagewise.options import Options
from stagewise.options.loss_scale import LossScale
from stagewise.paused import PausedStep
from stagewise.plan.plan import Plan
from stagewise.plan.profile import Profile
from stagewise.plan.schedule import Schedule
from stagewise.results import EvalResult, StepResult, Verification
from stagewise.runtime.autoplan import startup
from stagewise.runtime.saving.checkpoints import Request
from stagewise.runtime.worker import Worker
from stagewise.values.nested import map_tensors, tensors_in


class Pipeline:
    """A model cut into stages on several ranks, which gives the unsplit model's results.

    The pipeline trains its own copy, and `model` is left as it was. docs/api.md describes every option.
    Under torchrun, every process makes the same calls in the same order; only reading a property other than
    `mesh` is free of that.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[Any] | torch.export.ExportedProgram,
        *,
        ranks: int | None = None,
        microbatches: int | str | None = None,
        example: Any = None,
        survey: bool = True,
        plan: Plan | str | os.PathLike[str] | None = None,
        schedule: str | Schedule = "auto",
        update_every: int | None = None,
        split: str | Sequence[int] | Sequence[str] = "auto",
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
        loss_weight: Callable[[Any], float | Tensor] | None = None,
        optimizer: Callable[[Any], torch.optim.Optimizer] | None = None,
        lr_scheduler: Callable[[torch.optim.Optimizer], Any] | None = None,
        param_groups: Callable[[str, nn.Parameter], dict[str, Any] | None] | None = None,
        keep_eval: str | Iterable[str] | None = None,
        clip_norm: float | None = None,
        recompute: str = "auto",
        memory_limit: float | str | Sequence[float | str] | None = None,
        batch_norm: str = "microbatch",
        precision: str | None = None,
        loss_scale: LossScale | None = None,
        replicas: int = 1,
        shard: str | None = None,
        tensor_parallel: int = 1,
        tensor_plan: Mapping[str, Any] | None = None,
        processes: Iterable[int] | None = None,
        copy: bool = True,
        device: Device | Sequence[Device] = "auto",
        launch: str = "auto",
        data: str = "batch",
        weights: str | os.PathLike[str] | None = None,
        compile: bool = False,
        cuda_graphs: bool = False,
        seed: int | None = None,
        timeout: float = 600,
    ) -> None:
        plan = plan if plan is None or isinstance(plan, Plan) else Plan.load(plan)
        front = front_for(model, plan or split, copy)
        check_tensors(Tensors(front.root), from_file=weights is not None)
        if weights is not None and (not copy or front.lazy()):
            raise ConfigError("weights= fills a copy of a model on the meta device. Leave out copy=False and sw.Lazy.")
        if batch_norm == "deferred" and isinstance(model, torch.export.ExportedProgram):
            raise ConfigError('batch_norm="deferred" needs the modules, which export removes. Give the model itself.')
        path = None if weights is None else os.path.abspath(os.path.expanduser(weights))
        stored, rebuilt = (set(), {}) if path is None else survey_files(path, front.root)
        own = plan or (schedule if isinstance(schedule, Schedule) else None)
        processes = None if processes is None else tuple(processes)
        launch = ("torchrun" if job() else "local") if launch == "auto" else launch
        if ranks is None:
            ranks = choose.ranks(
                launch, device, processes, own.ranks if own else front.ranks(), replicas, tensor_parallel
            )
        microbatches_given = isinstance(microbatches, int) or isinstance(schedule, Schedule)
        if microbatches is None or (own and microbatches == "auto"):
            microbatches = own.microbatches if own else 4 * ranks if isinstance(ranks, int) and ranks > 0 else 1
        self._options = options = Options(
            ranks=ranks,
            microbatches=microbatches,
            plan=plan,
            schedule=schedule,
            split=split,
            loss_fn=loss_fn,
            loss_weight=loss_weight,
            optimizer=optimizer,
            lr_scheduler=lr_scheduler,
            param_groups=param_groups,
            keep_eval=(keep_eval,) if isinstance(keep_eval, str) else tuple(keep_eval or ()),
            clip_norm=clip_norm,
            recompute=recompute,
            memory_limit=memory_limit,
            batch_norm=batch_norm,
            copy=copy,
            launch=launch,
            data=data,
            from_files=weights is not None,
            compile=compile,
            cuda_graphs=cuda_graphs,
            seed=int(torch.randint(2**62, (), device="cpu")) if seed is None else seed,
            timeout=timeout,
            replicas=replicas,
            shard=shard,
            tensor_parallel=tensor_parallel,
            tensor_plan=tensor_plan,
            precision=precision,
            loss_scale=loss_scale,
            processes=processes,
            survey=survey,
            update_every=update_every,
            microbatches_given=microbatches_given,
        )
        if launch != "torchrun":  # fail before processes start; in a job, the processes first compare their options
            startup.check(front, options)
        self._original = Original(front, options)
        self._launch = choose.launch(front, options, device)
        self._finalizer = weakref.finalize(self, self._launch.finish)
        self._pauses, self._dropped = itertools.count(), list[int]()
        self._example, self._history = example, History()
        try:
            given = {name: tensor for name, tensor in Tensors(front.root).items() if name not in stored} | rebuilt
            self._start(given, (path, stored) if path else None, example)
        except BaseException:
            self._finalizer()
            raise
        self._launch.started = True

    def train_step(self, /, *args: Any, **kwargs: Any) -> StepResult:
        """Forward, backward, clip, optimizer, scheduler, and clear the gradients. `target=` goes to `loss_fn`."""
        with self._launch.uninterrupted("train_step"):
            return self._launch.call(Worker.train_step, self._batch(args, kwargs, training=True))

    def forward_backward(self, /, *args: Any, **kwargs: Any) -> StepResult:
        """Add the gradient of this batch's loss to what is pending, as `.backward()` does."""
        with self._launch.uninterrupted("forward_backward"):
            return self._launch.call(Worker.forward_backward, self._batch(args, kwargs, training=True))

    def forward(self, /, *args: Any, **kwargs: Any) -> PausedStep:
        """Run a training batch's forwards and pause, for a loss that needs the whole batch's output."""
        with self._launch.uninterrupted("forward"):
            options, launch, key = self._options, self._launch, next(self._pauses)
            if options.scales_loss:
                raise ConfigError(
                    'forward() cannot scale a loss that it does not see. Use precision="bf16", or train_step.'
                )
            dropped, self._dropped[:] = self._dropped[:], []
            call = self._batch(args, kwargs, training=True, loss=False), key, dropped
            found = (
                [launch.call(Worker.forward, *call)]
                if options.own_shares and options.data == "ends"
                else launch.gather(Worker.forward, *call)
            )
            made = sorted((output for _, own in found for output in own), key=lambda output: output.replica)
            share = found[launch.caller % len(found)][0] if options.own_shares else 1.0
            made = [output for output in made if not options.own_shares or output.replica == self.replica]
            step = PausedStep(made, _device_of((args, kwargs, made)), share, functools.partial(self._backward, key))
            weakref.finalize(step, self._dropped.append, key)
            return step

    def optimizer_step(self) -> StepResult:
        """Clip, optimizer, scheduler, and clear the gradients. The result's loss is the latest batch's."""
        return self._launch.call(Worker.optimizer_step)

    def zero_grad(self) -> None:
        """Drop the pending gradients."""
        self._launch.call(Worker.zero_grad)

    def drain(self) -> None:
        """Under an asynchronous schedule, run the backwards and updates that are still to come."""
        self._launch.call(Worker.drain)

    def eval_step(self, /, *args: Any, **kwargs: Any) -> EvalResult:
        """The loss in eval mode, without gradients."""
        with self._launch.uninterrupted("eval_step"):
            return self._launch.call(Worker.eval_step, self._batch(args, kwargs))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's output for the whole batch, in eval mode, without gradients, on the inputs' device."""
        with self._launch.uninterrupted("pipe(...)"):
            found = collections.ChainMap(*self._launch.gather(Worker.infer, self._batch(args, kwargs, loss=False)))
            return _beside(found.get(self.replica if self._options.own_shares else 0), (args, kwargs))

    def generate(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's own `generate`, with its arguments. Each rank keeps the cache of its own layers."""
        with self._launch.uninterrupted("generate"):
            return _beside(self._launch.call(Worker.generate, self._batch(args, kwargs, loss=False)), (args, kwargs))

    def verify(self, /, *args: Any, **kwargs: Any) -> Verification:
        """Compare the loss and every gradient with the unsplit model's, and raise with the names that differ.

        The reference is the whole batch, unless the result's `reference` says otherwise. It changes nothing.
        Rank 0 needs the memory for the whole model and two sets of gradients.
        """
        with self._launch.uninterrupted("verify"):
            return self._launch.call(Worker.verify, self._batch(args, kwargs, training=True, trial=True))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Measure a training step on this batch, to be shown beside the plan's prediction. It changes nothing.

        Some real steps are taken and undone, for which each rank copies its weights and optimizer state to the host.
        """
        with self._launch.uninterrupted("profile"):
            return self._launch.call(Worker.profile, self._batch(args, kwargs, training=True, trial=True))

    @property
    def plan(self) -> Plan:
        """What was chosen and why. Print it."""
        return self._launch.call(Worker.plan)

    @property
    def transport(self) -> str:
        """What carries values: "inline", "shared memory", "gloo", "shared memory and gloo" or "nccl"."""
        return self._launch.call(Worker.transport)

    @property
    def replica(self) -> int:
        """Under torchrun, the replica that this process is part of. Else 0."""
        return self._launch.caller // self._options.tensor_parallel % self._options.replicas

    @functools.cached_property
    def mesh(self) -> DeviceMesh:
        """The workers, in the dimensions "pp", "dp" and "tp". Only that of a whole job has process groups."""
        return mesh_of(self._launch, self._options)

    @property
    def loss_scale(self) -> float:
        """What the loss is multiplied by for backward: 1 unless `precision="fp16"`."""
        return self._launch.call(Worker.loss_scale)

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        with self._launch.uninterrupted("loss_scale"):
            self._launch.call(Worker.set_loss_scale, float(LossScale(scale).initial))

    @property
    def lr(self) -> float:
        """The learning rate. Setting it keeps the rates that `param_groups` gave in proportion."""
        return self._launch.call(Worker.lr)

    @lr.setter
    def lr(self, rate: float) -> None:
        with self._launch.uninterrupted("lr"):
            if not isinstance(rate, numbers.Real) or not float(rate) >= 0:
                raise ConfigError(f"lr={rate!r} is not a learning rate. Give a number, 0 or more.")
            self._launch.call(Worker.set_lr, float(rate))
            self._history.lr = float(rate)

    def on_ranks(self, fn: Callable[[nn.ModuleDict, Any], Any]) -> list[Any]:
        """Call `fn(modules, optimizer)` on each rank, its modules under their original names; return the results."""
        with self._launch.uninterrupted("on_ranks"):
            self._follow()
            found = self._launch.gather(Worker.on_ranks, fn)
            self._original.note(found[0][1])
            return [result for result, _ in found]

    def gradients(self) -> dict[str, Tensor]:
        """The pending gradients on the CPU, named as in `named_parameters()`. A parameter without one is absent."""
        with self._launch.uninterrupted("gradients"):
            found = {
                name: gradient for share in self._launch.gather(Worker.gradients) for name, gradient in share.items()
            }
            return {name: found[name] for name in self._names if name in found}

    def state_dict(self) -> dict[str, Any]:
        """The whole model on the CPU, under the unsplit model's keys."""
        with self._launch.uninterrupted("state_dict"):
            self._follow()
            return self._launch.call(Worker.contents).joined(self._launch.gather(Worker.state))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the whole model, or nothing if a key or shape is wrong. Under torchrun, process 0's `state` counts."""
        with self._launch.uninterrupted("load_state_dict"):
            self._original.forget_weights()
            self._follow()
            contents = self._launch.call(Worker.contents)
            self._launch.scatter(Worker.load, lambda: contents.divided(state, self._options.workers))
            self._history.new_weights = True

    def copy_to(self, model: nn.Module | Sequence[Any]) -> None:
        """Write the weights and buffers into a plain model of the same structure."""
        with self._launch.uninterrupted("copy_to"):
            state, root = self.state_dict(), model if isinstance(model, nn.Module) else front_for(model).root
            shapes = [
                {key: list(getattr(value, "shape", ())) for key, value in d.items()} for d in (state, root.state_dict())
            ]
            if wrong := [key for key in shapes[0] | shapes[1] if shapes[0].get(key) != shapes[1].get(key)]:
                found = listing(
                    f"{key} ({shapes[1].get(key, 'absent')} for {shapes[0].get(key, 'absent')})" for key in wrong
                )
                raise ConfigError(f"The model differs from the pipeline's in {found}. Give one built in the same way.")
            if any(tensor.is_meta for tensor in Tensors(root).values()):
                raise ConfigError(
                    "The model is on the meta device, so it cannot take weights. Give one on a real device."
                )
            root.load_state_dict(state)

    @property
    def steps(self) -> int:
        """How many steps the optimizer has made, those before a loaded checkpoint included."""
        return self._launch.call(Worker.steps)

    def save(
        self, path: str | os.PathLike[str], *, extra: Any = None, keep: int | None = 1, background: bool = False
    ) -> None:
        """Write all that is needed to go on training, and `extra`. The folder keeps this run's last `keep`."""
        with self._launch.uninterrupted("save"):
            self._follow()
            self._launch.save(Request(absolute(path), {"extra": extra}, keep, background))

    def wait_for_save(self) -> None:
        """Wait for a save in the background, and raise its failure. So do `save`, `load` and `close`."""
        self._launch.wait_for_save()

    def load(self, path: str | os.PathLike[str], *, model_only: bool = False) -> Any:
        """Go on from the latest checkpoint at `path`, whatever plan wrote it, and return its `extra`."""
        with self._launch.uninterrupted("load"):
            self._original.forget_weights()
            self._follow()
            loaded = self._launch.call(Worker.restore, absolute(path), model_only)
            self._history.note_load(loaded, model_only)
            return loaded.caller["extra"]

    def fit(
        self,
        data: Iterable[Any] | None,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        eval_data: Iterable[Any] | None = None,
        eval_every: int | None = None,
        on_step: Callable[[StepReport], object] | None = None,
        on_eval: Callable[[EvalReport], object] | None = None,
        checkpoints: str | os.PathLike[str] | None = None,
        save_every: int | None = 500,
        keep: int | None = 2,
        background: bool = False,
        extra: dict[Any, Any] | None = None,
        restarts: int = 3,
        progress: bool = True,
    ) -> FitResult:
        """Train on `data`, from the latest of `checkpoints` if there is one. See docs/checkpoints.md."""
        path = None if checkpoints is None else absolute(checkpoints)
        settings = Settings(
            steps, epochs, eval_every, on_step, on_eval, path, save_every, keep, background, extra, restarts, progress
        )
        self._follow()
        return Run(self, self._launch, self._options, settings, self._restart, self._history).fit(data, eval_data)

    def save_pretrained(self, path: str | os.PathLike[str]) -> None:
        """Write a folder that `from_pretrained` loads; for a PEFT model, the adapter's."""
        with self._launch.uninterrupted("save_pretrained"):
            self._follow()
            self._launch.call(Worker.save_pretrained, os.path.abspath(os.path.expanduser(path)))

    def close(self) -> None:
        """End the workers. That also happens on leaving `with`, at exit, and when this process dies."""
        try:
            if self._options.asynchronous and self._finalizer.alive:
                with contextlib.suppress(RankLost, ConfigError):  # it has ended already
                    self.drain()
        finally:
            self._end()

    def __repr__(self) -> str:
        options = self._options
        sizes = {"ranks": options.ranks, "replicas": options.replicas, "tensor_parallel": options.tensor_parallel}
        shown = "".join(f"{name}={size}, " for name, size in sizes.items() if size > 1 or name == "ranks")
        return f"<Pipeline: {shown}launch={options.launch!r}{'' if self._finalizer.alive else ', closed'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._end() if kind else self.close()  # after an exception, other processes may not come to drain

    def _end(self) -> None:
        self._example = None
        self._original.close()
        self._finalizer()

    def _restart(self, checkpoint: Path) -> None:
        try:
            self._launch.restart()
            self._start({}, None, self._example, checkpoint)
        except BaseException:
            self._launch.close()
            raise

    def _start(
        self, weights: dict[str, Tensor], source: tuple[str, set[str]] | None, example: Any, saved: Path | None = None
    ) -> None:
        contents = self._launch.call(Worker.start)
        self._names = list(contents.takers)
        given = {contents.aliases[name]: tensor.detach() for name, tensor in weights.items()}
        self._launch.scatter(Worker.load, lambda: contents.shared_out(given, self._options.workers))
        if source:
            self._launch.call(Worker.read_weights, source)
        if saved:
            self._launch.call(Worker.restore, saved, True)
        self._launch.call(Worker.complete)
        if known := list(self._original.journal.values()):
            self._launch.call(Worker.follow, known)
        if (example := self._first(example)) is not None:
            self._launch.call(Worker.plan_with, example)

    def _batch(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        training: bool = False,
        loss: bool = True,
        trial: bool = False,
    ) -> Batch:
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            raise ConfigError(
                "torch.autocast around a call does not reach the ranks. Give precision=, or put it inside the model."
            )
        if training and any(tensor.grad_fn is not None for tensor in tensors_in((args, kwargs))):
            warnings.warn("No gradient flows from the pipeline back into its arguments; detach them.", stacklevel=3)
        self._follow(training)
        if training and not trial:
            self._original.forget_weights()
        target = kwargs.pop("target", None) if loss and self._options.loss_fn is not None else None
        return self._first(Batch(args, kwargs, target))

    def _follow(self, training: bool = False) -> None:
        """Give the workers what has been changed in the original model and loss since the last call."""
        if changes := self._original.changes(training):
            problems = [problem for own in self._launch.each(Worker.follow, changes) for problem in own]
            self._original.settle(changes, problems)

    def _backward(self, key: int, answers: Any) -> None:
        with self._launch.uninterrupted("backward"):
            self._follow()  # a recomputation must find the model as the caller has it, whatever calls came between
            self._launch.call(Worker.backward, key, answers)

    def _first(self, value: Any) -> Any:
        return self._launch.broadcast(value) if self._options.data == "first" else value


def _beside(output: Any, inputs: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to(_device_of(inputs)), output)


def _device_of(value: Any) -> torch.device:
    return next((tensor.device for tensor in tensors_in(value)), torch.device("cpu"))
