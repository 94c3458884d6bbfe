"""`Pipeline`, the object that the user works with.

It checks the options, starts the workers through a `Launch`, and turns each public call into calls of `Worker` methods.
"""

import collections
import contextlib
import functools
import itertools
import logging
import numbers
import os
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from stagewise.batch.arguments import Batch
from stagewise.changes.original import Original
from stagewise.checkpoint.folders import absolute
from stagewise.checkpoint.weights import check_weight_files
from stagewise.errors import ConfigError, PipelineError, RankLost, listing
from stagewise.fit.resuming import History
from stagewise.fit.run import Run
from stagewise.fit.settings import Settings
from stagewise.launch import choose
from stagewise.launch.devices import Device
from stagewise.launch.torchrun import job
from stagewise.model.choose import check_tensors, front_for
from stagewise.model.module.step import StepFunction
from stagewise.model.state.tensors import Tensors
from stagewise.options import OptimizerFactory, Options
from stagewise.options.loss_scale import LossScale
from stagewise.paused import PausedStep
from stagewise.plan.plan import Plan
from stagewise.plan.profile import Profile
from stagewise.plan.schedule import Schedule
from stagewise.results import EvalReport, EvalResult, FitResult, RunResult, StepReport, StepResult, Verification
from stagewise.runtime.autoplan import startup
from stagewise.runtime.calls.step_functions import Request
from stagewise.runtime.saving.checkpoints import SaveRequest
from stagewise.runtime.saving.state_dict import copy_into
from stagewise.runtime.worker import Worker
from stagewise.values.nested import map_tensors, tensors_in

logger = logging.getLogger(__name__)


class Pipeline:
    """Train and run a model with pipeline parallelism, and get the results of the unsplit model.

    The model is divided into *units* (layers or blocks), and consecutive units form *stages*. Each pipeline *rank*
    holds one or more stages. A batch is cut into *microbatches*, which pass through the stages in the order of a
    *schedule*. The first training batch is measured to make a *plan*: the split, the schedule and the recomputation.
    There are `ranks * replicas * tensor_parallel` *workers*, each a process with a device.

    The pipeline trains its own copy and leaves `model` as it was. It does follow what you change in `model` between
    calls, such as a coefficient or `requires_grad`. Take the weights back with `copy_to` or `state_dict`.

    Under torchrun, every process must make the same calls in the same order. The one exception is that a process may
    read any property other than `mesh` by itself.

    Example:
        layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(8)))
        x, y = torch.randn(64, 32), torch.randn(64, 32)
        with sw.Pipeline(layers, ranks=2, loss_fn=torch.nn.MSELoss(), optimizer=torch.optim.AdamW) as pipe:
            for _ in range(10):
                print(pipe.train_step(x, target=y).loss)
            pipe.copy_to(layers)

    Args:
        model: An `nn.Module`, a list of layers, an `sw.Graph` or an exported program.
        ranks: The depth of the pipeline. A plan, an `sw.Schedule`, a placed graph or a list of devices also sets it. By
            default the workers fill the job's processes, or else the GPUs. Without either, there are 2 ranks.
        microbatches: How many parts each replica's batch is cut into, by default `4 * ranks`. `"auto"` lets the planner
            choose. There are fewer if the rows run out, and one if a cut would change the result. Giving a number lets
            batch norm and other state see one microbatch at a time.
        example: A batch to plan with at once, in place of the first training batch: `x`, `(x, target)`, or a dict of
            keywords.
        survey: `False` skips the pass in which planning measures and checks the model, for a list or graph that you
            have split yourself. Then give `loss_weight`, unless the loss is a mean over rows or over labels other than
            -100. `sw.stash` then stays within a stage.
        plan: An `sw.Plan`, or the file that it was saved to, in place of planning.
        schedule: A name, such as `"gpipe"`, `"1f1b"`, `"zb_h1"` or `"zb_v"`, or an `sw.Schedule`. `"auto"` lets the
            planner choose.
        update_every: Under an asynchronous schedule, the number of microbatches for each update of the weights.
        split: Where the stages begin. `"auto"` splits by measured cost, or at `sw.cut()`. The other choices are
            `"uniform"`, `"parameters"`, the number of units in each stage (`[3, 1, 1]`), and the names of the modules
            that begin each stage after the first.
        loss_fn: `(output, target) -> loss`, written for the whole batch. Without it, the model's own loss counts: its
            output's `.loss` or `["loss"]`, or a scalar output.
        loss_weight: `(target) -> number`. It states that the loss is the mean of the microbatches' losses with these
            weights. Without `loss_fn` it gets `labels`, or else all keywords. By default, Stagewise finds out by itself
            how to compute the whole batch's loss.
        optimizer: `(parameters) -> Optimizer`, which each worker calls. It may return a list or tuple of optimizers
            that have no parameter in common. An optimizer that couples its parameters, by a global norm or step size,
            is refused unless one worker updates all that are trained. A schedule-free optimizer, which has `train()`
            and `eval()`, is switched to the mode that each call needs.
        lr_scheduler: `(optimizer) -> scheduler`, which is called for each optimizer. The scheduler is stepped with the
            optimizer, except for a `ReduceLROnPlateau`, which `scheduler_step` or `fit`'s evaluation steps.
        param_groups: `(name, parameter) -> dict` of optimizer settings for that parameter, or None for the defaults.
        keep_eval: The names of modules that stay in eval mode during training. If `model` is in train mode, its modules
            that are in eval mode stay so anyway, except in a transformers model with trainable weights. A model that is
            in eval mode trains in train mode.
        clip_norm: The limit on the whole model's gradient norm, as in `clip_grad_norm_`.
        ema: The decay of an exponential moving average of the weights, such as 0.999. It begins at the first weights,
            is updated after each step that is not skipped, and is saved in checkpoints. Use it with `averaged`.
        recompute: Activation checkpointing (activation recomputation). `"auto"` uses it only to fit `memory_limit`. The
            other choices are `"never"`, `"always"`, `"except_last"` (all but the last microbatch), and `"offload"`,
            which keeps the activations in host memory.
        offload: What waits in host memory instead of on a GPU. With `"optimizer"`, the optimizer's state and the master
            weights live and step there. With `"frozen"`, frozen weights come to the GPU just before their use. `"all"`
            is both, `"never"` is neither, and `"auto"` uses them only to fit `memory_limit`.
        memory_limit: The memory that the plan may use on each rank: bytes, text such as `"20GiB"`, or a list with one
            of those for each rank. The default is the device's memory.
        batch_norm: `"microbatch"` updates running statistics with each microbatch. `"deferred"` updates them once a
            batch, from all microbatches.
        precision: `"bf16"` or `"fp16"` for mixed precision, which runs the model and the loss under autocast, and
            gives trained 16-bit weights float32 masters. `"fp16"` also scales the loss.
        loss_scale: An `sw.LossScale` that sets how the loss is scaled. It also turns scaling on without `precision`.
        replicas: The degree of data parallelism: the number of whole pipelines that share each batch.
        shard: The ZeRO stage among the replicas. `"optimizer"` (ZeRO-1) shards the optimizer state, `"gradients"`
            (ZeRO-2) also the gradients, and `"parameters"` (ZeRO-3, like FSDP) also the weights.
        tensor_parallel: The degree of tensor parallelism: the number of workers that share each rank's layers.
        tensor_plan: How tensor parallelism divides the layers, as in `{"*.up": "colwise", "*.down": "rowwise"}`. A
            transformers model has a plan of its own.
        expert_parallel: The number of replicas that divide one set of a mixture's experts. It must divide `replicas`.
        processes: Under torchrun, the processes that make the pipeline, in the order of its workers. Only they
            construct it, and the first counts as process 0. The default is the whole job.
        copy: `False` trains `model` in place, inline or under torchrun. A process's model then has only that process's
            stages up to date.
        device: `"cpu"`, `"cuda"`, or a list with a device for each worker. `"auto"` takes GPUs if there are any.
        launch: How the workers run. `"local"` starts processes on this host, `"torchrun"` uses the job's processes,
            `"ray"` starts Ray actors, and `"inline"` uses threads of this process, for debugging. `"auto"` means
            `"torchrun"` within a job, and otherwise `"local"`.
        data: What each process passes under torchrun. With `"batch"`, all pass the whole batch. With `"first"`, only
            process 0's arguments count. With `"replica"`, each passes the share of its `pipe.replica`. With `"ends"`,
            the first stage's process passes that share's arguments, and the last stage's process its `target`.
        weights: A safetensors file or a Hugging Face folder, from which to fill a model that is on the meta device.
        compile: Whether to run the units through `torch.compile`.
        cuda_graphs: Whether to capture the stages' forwards and backwards as CUDA graphs, and replay them.
        seed: The root of all randomness inside the pipeline. By default it is drawn from torch's generator.
        timeout: The seconds that one forward or backward of a stage may take before its rank counts as stuck.

    Raises:
        ConfigError: An option is wrong, or the model cannot be split as asked.
        RankError: A worker failed to start.

    Every call may raise these two errors as well. After a `ConfigError`, nothing has changed. After a `RankError` from
    a forward or backward, the step has been undone and the next one works. If a worker has died or is stuck, the
    pipeline has ended. A first Ctrl-C lets the running call finish, and a second one ends the pipeline.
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
        optimizer: OptimizerFactory | None = None,
        lr_scheduler: Callable[[torch.optim.Optimizer], Any] | None = None,
        param_groups: Callable[[str, nn.Parameter], dict[str, Any] | None] | None = None,
        keep_eval: str | Iterable[str] | None = None,
        clip_norm: float | None = None,
        ema: float | None = None,
        recompute: str = "auto",
        offload: str = "auto",
        memory_limit: float | str | Sequence[float | str] | None = None,
        batch_norm: str = "microbatch",
        precision: str | None = None,
        loss_scale: LossScale | None = None,
        replicas: int = 1,
        shard: str | None = None,
        tensor_parallel: int = 1,
        tensor_plan: Mapping[str, Any] | None = None,
        expert_parallel: int = 1,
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
        in_files, rebuilt = (set(), {}) if path is None else check_weight_files(path, front.root)

        # Settle the defaults that depend on the environment or on other options.
        microbatches_given = isinstance(microbatches, int) or isinstance(schedule, Schedule)
        fixed = plan or (schedule if isinstance(schedule, Schedule) else None)
        processes = None if processes is None else tuple(processes)
        keep_eval = (keep_eval,) if isinstance(keep_eval, str) else tuple(keep_eval or ())
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        if launch == "auto":
            launch = "torchrun" if job() else "local"
        if ranks is None:
            required_ranks = fixed.ranks if fixed else front.ranks()
            ranks = choose.default_ranks(launch, device, processes, required_ranks, replicas, tensor_parallel)
        if fixed and microbatches in (None, "auto"):
            microbatches = fixed.microbatches
        elif microbatches is None:
            microbatches = 4 * ranks if isinstance(ranks, int) and ranks > 0 else 1
        # The signature alone lists the options with their defaults. Each field takes the variable of its name.
        self._options = options = Options.from_variables(locals() | {"from_files": weights is not None})
        logger.info("Starting ranks=%s with launch=%s and microbatches=%s.", ranks, launch, microbatches)

        if launch != "torchrun":  # fail before any process starts; in a job, the processes first compare their options
            startup.check(front, options)
        self._original = Original(front, options)
        self._launch = choose.start(front, options, device)
        self._finalizer = weakref.finalize(self, self._launch.finish)
        self._paused_keys = itertools.count()
        self._dropped_keys: list[int] = []
        """The keys of the paused steps that the user has dropped. The workers free them at the next `forward`."""
        self._example = example
        self._history = History()
        self._is_averaged = False
        try:
            tensors = Tensors(front.root)
            in_model = {name: tensors.for_workers(name) for name in tensors if name not in in_files}
            self._set_up_workers(in_model | rebuilt, (path, in_files) if path else None)
        except BaseException:
            self._finalizer()
            raise
        self._launch.started = True

    def train_step(self, /, *args: Any, **kwargs: Any) -> StepResult:
        """Train on one batch: run forward and backward, clip, step the optimizer and scheduler, and clear gradients.

        Tensors are cut into microbatches along dimension 0, also within tuples, lists and mappings, and so is a list
        with an entry for each row. All else goes whole to every microbatch. Planning tries this cut on the model, and
        then others that the shapes allow. `sw.Whole`, `sw.Along` and `sw.Microbatches` settle it for an argument. No
        gradient flows back into the arguments.

        Args:
            *args: The model's positional arguments for the whole batch.
            **kwargs: The model's keyword arguments. If there is a `loss_fn`, `target=` goes to that instead.

        Returns:
            The step's `loss`, `grad_norm`, `skipped` and `metrics`.

        Raises:
            ConfigError: There is no optimizer or no scalar loss, or the batch cannot be cut as asked.
            RankError: The model, the loss or the optimizer failed on a rank. The step is undone, except after a
                failure of the optimizer: only its first step has a backup, and only if memory allows one. Without it,
                training is refused until `load` or `load_state_dict`.
        """
        with self._launch.uninterrupted("train_step"):
            return self._launch.call(Worker.train_step, self._prepare_batch(args, kwargs, training=True))

    def forward_backward(self, /, *args: Any, **kwargs: Any) -> StepResult:
        """Add the gradient of one batch's loss to the pending gradients, as `loss.backward()` does.

        For gradient accumulation, call this several times and then `optimizer_step`.

        Args:
            *args: The model's positional arguments, as for `train_step`.
            **kwargs: The model's keyword arguments, and `target=` for `loss_fn`.

        Returns:
            The batch's `loss` and `metrics`. `grad_norm` is None.

        Raises:
            ConfigError: There is no scalar loss, the batch cannot be cut as asked, or the schedule is asynchronous.
            RankError: The model or the loss failed on a rank. The pending gradients are as they were.
        """
        with self._launch.uninterrupted("forward_backward"):
            return self._launch.call(Worker.forward_backward, self._prepare_batch(args, kwargs, training=True))

    def forward(self, /, *args: Any, **kwargs: Any) -> PausedStep:
        """Run a batch's forwards in train mode and pause, for a loss that you compute from the whole batch's output.

        Each rank holds all its activations until the step's `backward`. Several steps may be open at once, and one that
        you drop is freed at the next `forward`. For inference, call `pipe(...)` instead.

        Example:
            step = pipe.forward(x)
            step.output.softmax(0).square().sum().backward()
            step.backward()
            pipe.optimizer_step()

        Args:
            *args: The model's positional arguments, as for `train_step`.
            **kwargs: The model's keyword arguments.

        Returns:
            The paused step, which has `output`, `outputs` and `backward()`.

        Raises:
            ConfigError: The pipeline scales its loss, or the schedule is asynchronous.
        """
        options, launch = self._options, self._launch
        with launch.uninterrupted("forward"):
            if options.scales_loss:
                raise ConfigError(
                    'forward() cannot scale a loss that it does not see. Use precision="bf16", or train_step.'
                )
            key = next(self._paused_keys)
            dropped = self._dropped_keys.copy()
            del self._dropped_keys[: len(dropped)]  # the garbage collector may append a key at any moment
            batch = self._prepare_batch(args, kwargs, training=True, takes_target=False)
            # With data="ends", the output stays in the process of the last stage.
            call = launch.each if options.batch_per_replica and options.data == "ends" else launch.gather
            shares, outputs_by_worker = zip(*call(Worker.forward, batch, key, dropped), strict=True)
            outputs = sorted(itertools.chain(*outputs_by_worker), key=lambda output: output.replica)
            if options.batch_per_replica:
                outputs = [output for output in outputs if output.replica == self.replica]
            share = shares[launch.caller % len(shares)] if options.batch_per_replica else 1.0
            step = PausedStep(outputs, _device_of((args, kwargs, outputs)), share, functools.partial(self._resume, key))
            weakref.finalize(step, self._dropped_keys.append, key)
            return step

    def run(
        self, step: StepFunction, batches: Iterable[Any], *, backward: bool = True, cut_as: Hashable = None
    ) -> RunResult:
        """Run your own training or evaluation step on several batches, which pass through the stages as microbatches.

        This is gradient accumulation under the pipeline's schedule: it adds the gradient of the sum of the batches'
        losses to the pending gradients. With replicas, that sum is divided by their number, as under DDP. Each module
        runs in the mode that it has in your model.

        Like a model's `forward`, the step runs on every stage up to the end of that stage, and again for planning and
        recomputation. So it should have no effect other than its result.

        Example:
            def step(model, batch, context):
                logits = model(batch["x"])
                return F.cross_entropy(logits, batch["y"]) / 4, logits.argmax(-1)

            predictions = pipe.run(step, four_batches).values
            pipe.optimizer_step()

        Args:
            step: `(model, batch, context) -> (loss, value)`. `model` is the worker's copy, and `context` is an
                `sw.StepContext`. The loss may be None. The value is anything that can be pickled.
            batches: The batches. Where each replica passes its own, they are that replica's.
            backward: Whether to compute the gradients.
            cut_as: Lets a single batch, on a single replica, be cut into rows if a probe shows that to be exact. The
                step's code after the model's last block then runs once, on all rows. The probe's finding is kept
                under this key, so give another key whenever the step treats the rows in another way.

        Returns:
            The batches' `values`, and the number of `microbatches`.

        Raises:
            ConfigError: The model is no module with a `forward` of its own, the pipeline has a `loss_fn`, a
                `loss_weight` or CUDA graphs, or the schedule is asynchronous.
            RankError: The step failed on a rank. The pending gradients are as they were.
        """
        with self._launch.uninterrupted("run"):
            batches = self._prepare_batch(tuple(batches), {}, training=backward, takes_target=False).args
            if not batches:
                raise ConfigError("run was given no batches. Give one or more.")
            request = Request(step, list(batches), backward, cut_as, self._original.in_eval_mode())
            shares = self._launch.gather(Worker.run, request)
            if self._options.batch_per_replica:
                shares = [share for share in shares if share.dp_rank == self.replica]
            values = collections.ChainMap(*(share.by_index for share in shares))
            return RunResult([values[index] for index in sorted(values)], shares[0].microbatches)

    def clip_grad_norm(self, max_norm: float) -> float:
        """Clip the pending gradients at once, as `torch.nn.utils.clip_grad_norm_` does.

        Args:
            max_norm: The limit on the whole model's L2 norm. With `math.inf`, the call only measures.

        Returns:
            The norm before clipping.

        Raises:
            ConfigError: `max_norm` is not a positive number, or the schedule is asynchronous.
        """
        if not (isinstance(max_norm, numbers.Real) and float(max_norm) > 0):
            raise ConfigError(f"max_norm={max_norm!r} is not a positive number. Give one, or math.inf for no limit.")
        return self._launch.call(Worker.clip_grad_norm, float(max_norm))

    def optimizer_step(self, *, settings: Sequence[Mapping[str, Any]] | None = None) -> StepResult:
        """Clip the pending gradients, step the optimizer and the scheduler, and clear the gradients.

        Args:
            settings: New settings for each of the optimizer's groups, as in `[{"lr": 0.01}]`, from this step on.
                With several optimizers, it covers the groups of all, in order.

        Returns:
            The step's `grad_norm` and `skipped`, with the latest batch's `loss` and `metrics`.

        Raises:
            ConfigError: There is no optimizer, `settings` does not fit its groups, or the schedule is asynchronous.
            RankError: The optimizer failed on a rank.
        """
        return self._launch.call(Worker.optimizer_step, settings)

    def scheduler_step(self, value: float | Tensor) -> None:
        """Step a `ReduceLROnPlateau` scheduler on a metric. `fit` does this by itself after each evaluation.

        Example:
            pipe.scheduler_step(pipe.eval_step(x, target=y))

        Args:
            value: The metric, such as a validation loss. Under torchrun, every process must give the same.

        Raises:
            ConfigError: The value is not a number, or the pipeline has no `ReduceLROnPlateau`.
        """
        with self._launch.uninterrupted("scheduler_step"):
            number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
            if not isinstance(number, numbers.Real):
                raise ConfigError(f"value={value!r} is not a number. Give one, such as a validation loss.")
            self._launch.call(Worker.scheduler_step, float(number))

    def zero_grad(self) -> None:
        """Drop the pending gradients."""
        self._launch.call(Worker.zero_grad)

    def drain(self) -> None:
        """Under an asynchronous schedule, run the backwards and updates that are still to come. Else do nothing."""
        self._launch.call(Worker.drain)

    def eval_step(self, /, *args: Any, **kwargs: Any) -> EvalResult:
        """Compute one batch's loss in eval mode, without gradients.

        Args:
            *args: The model's positional arguments, as for `train_step`.
            **kwargs: The model's keyword arguments, and `target=` for `loss_fn`.

        Returns:
            The loss, as a float that also has `loss`, `metrics`, and the `weight` by which to average several batches.

        Raises:
            ConfigError: There is no scalar loss, or the batch cannot be cut as asked.
        """
        with self._launch.uninterrupted("eval_step"):
            return self._launch.call(Worker.eval_step, self._prepare_batch(args, kwargs))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model on one batch in eval mode, without gradients.

        If an output cannot be joined along its rows, as a sum over the batch cannot, or if the model mixes rows, the
        batch runs as one microbatch.

        Args:
            *args: The model's positional arguments, as for `train_step`.
            **kwargs: The model's keyword arguments.

        Returns:
            The model's output for the whole batch, on the inputs' device. Where each replica passes its own share of
            the batch, it is the output for that share.
        """
        with self._launch.uninterrupted("pipe(...)"):
            batch = self._prepare_batch(args, kwargs, takes_target=False)
            by_replica = collections.ChainMap(*self._launch.gather(Worker.infer, batch))
            return _to_device_of((args, kwargs), by_replica.get(self.replica if self._options.batch_per_replica else 0))

    def generate(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the model's own `generate`. Each rank keeps the key-value cache of its own layers.

        A batch of prompts for a transformers model runs in groups, so that all ranks work at once and the caches fit
        within `memory_limit`. A call that must see the whole batch, such as one with a `logits_processor`, runs as one
        group. A sample depends on the pipeline's `seed`, and not on the ranks or the groups.

        Args:
            *args: The positional arguments of the model's `generate`, such as the prompts' token ids.
            **kwargs: Its keyword arguments, such as `max_new_tokens`.

        Returns:
            What the model's `generate` returns, on the inputs' device.
        """
        with self._launch.uninterrupted("generate"):
            batch = self._prepare_batch(args, kwargs, takes_target=False)
            return _to_device_of((args, kwargs), self._launch.call(Worker.generate, batch))

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Let the moving average of `ema=` stand in the place of the weights, within a `with` block.

        Every call that reads weights sees the average, such as `eval_step`, `generate`, `state_dict` and `on_ranks`.
        Buffers are not averaged. The live weights wait in host memory, and come back bit for bit when the block ends,
        also after an exception. Blocks may be nested.

        Example:
            with pipe.averaged():
                print(pipe.eval_step(x, target=y))
                pipe.copy_to(model)

        Returns:
            The context manager.

        Raises:
            ConfigError: The pipeline has no `ema`. Within the block, so does any call that computes gradients, steps
                the optimizer, loads weights, or saves a checkpoint.
        """
        if self._options.ema is None:
            raise ConfigError("averaged() needs a moving average of the weights. Give the pipeline ema=0.999.")
        if self._is_averaged:
            yield
            return
        try:
            self._is_averaged = True
            self._launch.call(Worker.set_averaged, True)
            yield
        except BaseException:
            with contextlib.suppress(PipelineError):  # if the pipeline has ended, the first error says why
                self._leave_average()
            raise
        self._leave_average()

    def verify(self, /, *args: Any, **kwargs: Any) -> Verification:
        """Compare one batch's loss and every gradient with the unsplit model's. This changes nothing.

        Rank 0 needs the memory for the whole model and two sets of gradients.

        Args:
            *args: The model's positional arguments, as for `train_step`.
            **kwargs: The model's keyword arguments, and `target=` for `loss_fn`.

        Returns:
            The `loss`, the number of `gradients` compared, the largest `error` among them, and the `reference` that the
            unsplit model ran on, which is normally the whole batch.

        Raises:
            PipelineError: The results differ. The message names the gradients that do.
            ConfigError: The schedule is asynchronous.
        """
        with self._launch.uninterrupted("verify"):
            return self._launch.call(Worker.verify, self._prepare_batch(args, kwargs, training=True, trial=True))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Measure a training step on one batch. This changes nothing.

        Some real steps are taken and undone, for which each rank copies its weights and optimizer state to the host.

        Args:
            *args: The model's positional arguments, as for `train_step`.
            **kwargs: The model's keyword arguments, and `target=` for `loss_fn`.

        Returns:
            A profile. Print it to see the measured step beside the one that the plan predicts.

        Raises:
            ConfigError: The schedule is asynchronous.
        """
        with self._launch.uninterrupted("profile"):
            return self._launch.call(Worker.profile, self._prepare_batch(args, kwargs, training=True, trial=True))

    @property
    def plan(self) -> Plan:
        """The current `sw.Plan`. Print it to see the stages, the schedule and the memory, and why they were chosen."""
        return self._launch.call(Worker.plan)

    @property
    def transport(self) -> str:
        """What carries tensors between ranks: "inline", "shared memory", "gloo", "shared memory and gloo" or "nccl"."""
        return self._launch.call(Worker.transport)

    @property
    def replica(self) -> int:
        """This process's data-parallel rank under torchrun, by which to choose its share of the data. Otherwise 0."""
        return self._launch.coordinates[self._launch.caller][1]

    @functools.cached_property
    def mesh(self) -> DeviceMesh:
        """The workers as a `DeviceMesh` with the dimensions "pp", "dp" and "tp".

        It has process groups only if the workers are a whole torchrun job. All processes must then read it together.
        """
        options = self._options
        processes = torch.tensor(options.processes or range(options.workers), device="cpu")
        grid = processes.view(options.ranks, options.replicas, options.tensor_parallel)
        return self._launch.mesh(self._launch.call(Worker.device_type), grid, ("pp", "dp", "tp"))

    @property
    def loss_scale(self) -> float:
        """The factor by which the loss is multiplied for backward. You can also set it.

        It is 1 unless the pipeline was given `precision="fp16"` or `loss_scale=`. Without those, setting it raises
        `ConfigError`, as does a value that is not a positive number.
        """
        return self._launch.call(Worker.loss_scale)

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        with self._launch.uninterrupted("loss_scale"):
            self._launch.call(Worker.set_loss_scale, float(LossScale(scale).initial))

    @property
    def lr(self) -> float:
        """The learning rate. You can also set it, which keeps the rates that `param_groups` gave in proportion.

        With several optimizers, it is the first one's, and the others' are kept in proportion too.

        It raises `ConfigError` if there is no optimizer, or if it is set to anything but a number from 0 up.
        """
        return self._launch.call(Worker.lr)

    @lr.setter
    def lr(self, rate: float) -> None:
        with self._launch.uninterrupted("lr"):
            if not isinstance(rate, numbers.Real) or not float(rate) >= 0:
                raise ConfigError(f"lr={rate!r} is not a learning rate. Give a number, 0 or more.")
            self._launch.call(Worker.set_lr, float(rate))
            self._history.lr = float(rate)

    @property
    def steps(self) -> int:
        """The number of the optimizer's steps so far, with skipped ones and those before a loaded checkpoint."""
        return self._launch.call(Worker.steps)

    def on_ranks(self, fn: Callable[[nn.ModuleDict, Any], Any], *, masters: bool = False) -> list[Any]:
        """Run a function in every worker, to inspect or change its part of the model or its optimizer.

        A tied weight has its gradient and optimizer state on one rank, and a sharded weight has them in one replica.
        The other workers get that worker's value of the weight afterwards.

        Args:
            fn: `(modules, optimizer) -> result`. `modules` is a `ModuleDict` of the worker's modules under their
                original names, which also has the root module's attributes. `optimizer` is what `optimizer=` has
                returned, or None if there is none.
            masters: Whether `fn` sees the weights as the optimizer's step does. A 16-bit weight that the worker
                updates is then its float32 master, if it has one, and its gradient has its dtype.

        Returns:
            Each worker's result, in the order of the global ranks.

        Raises:
            ConfigError: `fn` or a result cannot be pickled for another process.
            RankError: `fn` failed on a rank.
        """
        with self._launch.uninterrupted("on_ranks"):
            self._send_changes()
            results, changes = zip(*self._launch.gather(Worker.on_ranks, fn, masters), strict=True)
            self._original.note(changes[0])
            return list(results)

    def peak_memory(self) -> list[int]:
        """Report how much memory the workers have needed so far. It waits for no device, and changes nothing.

        Returns:
            Each worker's peak bytes, in the order of the global ranks: those of its process's tensors on a GPU, or on
            a CPU its process's resident memory. Inline workers share a process.
        """
        with self._launch.uninterrupted("peak_memory"):
            return self._launch.gather(Worker.peak_memory)

    def gradients(self) -> dict[str, Tensor]:
        """Collect the pending gradients from all ranks.

        Returns:
            Unscaled copies on the CPU, named as in `named_parameters()`. A parameter without a gradient is left out.
            A 16-bit parameter's gradient is in float32, unless the pipeline has `copy=False` and no optimizer.
        """
        gradients = collections.ChainMap(*self._launch.gather(Worker.gradients))
        return {name: gradients[name] for name in self._tensor_names if name in gradients}

    def state_dict(self) -> dict[str, Any]:
        """Collect the whole model from all ranks. For a model that fits no single process, use `save`.

        Returns:
            A state dict on the CPU, with the unsplit model's keys.
        """
        with self._launch.uninterrupted("state_dict"):
            self._send_changes()
            return self._launch.call(Worker.contents).joined(self._launch.gather(Worker.state))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load the whole model's weights and buffers. The moving average of `ema=` begins anew at these weights.

        Args:
            state: A state dict with the unsplit model's keys. Under torchrun, process 0's counts.

        Raises:
            ConfigError: A key is missing or unknown, or a shape is wrong. Nothing has been loaded then.
        """
        with self._launch.uninterrupted("load_state_dict"):
            self._original.stop_comparing_weights()
            self._send_changes()
            contents = self._launch.call(Worker.contents)
            self._launch.scatter(Worker.load, lambda: contents.divided(state, self._options.workers))
            self._history.new_weights = True

    def copy_to(self, model: nn.Module | Sequence[Any]) -> None:
        """Write the pipeline's weights and buffers into a plain model.

        Args:
            model: A module or a list of layers that is built like the pipeline's, such as the original.

        Raises:
            ConfigError: The model has other keys or shapes, or is on the meta device.
        """
        with self._launch.uninterrupted("copy_to"):
            state = self.state_dict()
            root = model if isinstance(model, nn.Module) else front_for(model).root
            expected, actual = _shapes(state), _shapes(root.state_dict())
            differences = [
                f"{key} ({actual.get(key, 'absent')} for {expected.get(key, 'absent')})"
                for key in expected | actual
                if expected.get(key) != actual.get(key)
            ]
            if differences:
                raise ConfigError(
                    f"The model differs from the pipeline's in {listing(differences)}. Give one built in the same way."
                )
            if any(tensor.is_meta for tensor in Tensors(root).values()):
                raise ConfigError(
                    "The model is on the meta device, so it cannot take weights. Give one on a real device."
                )
            copy_into(root, state)

    def save(
        self, path: str | os.PathLike[str], *, extra: Any = None, keep: int | None = 1, background: bool = False
    ) -> None:
        """Save a checkpoint with all that is needed to go on training, under any split, schedule or launch.

        Each worker writes its own part, so all hosts must share the folder.

        Args:
            path: The folder to add the checkpoint to.
            extra: Your own state, which `load` returns. It may hold numbers, text, tensors and arrays in plain
                containers. Under torchrun, process 0's counts.
            keep: How many of this run's checkpoints stay in the folder. With None, none is removed, and this one stays
                for good.
            background: Whether to return as soon as each rank has copied its part to the CPU. See `wait_for_save`.

        Raises:
            ConfigError: A value cannot be saved, the disk is full, or another job's save has held the folder for longer
                than `timeout`. The earlier checkpoints stay.
        """
        with self._launch.uninterrupted("save"):
            self._send_changes()
            self._launch.save(SaveRequest(absolute(path), {"extra": extra}, keep, background))

    def wait_for_save(self) -> None:
        """Wait for a save in the background, and raise its error if it failed. So do `save`, `load` and `close`."""
        self._launch.wait_for_save()

    def load(self, path: str | os.PathLike[str], *, model_only: bool = False) -> Any:
        """Go on from a checkpoint, whatever plan it was saved under.

        Args:
            path: A folder that was given to `save`, for its latest checkpoint. For an older checkpoint, name its own
                folder, such as `run/save-000007`.
            model_only: Whether to leave the optimizer, the scheduler, the gradients, the counts and the seed alone.
                The moving average of `ema=` is loaded in either case.

        Returns:
            The `extra` that was saved, with its tensors on the CPU.

        Raises:
            ConfigError: A file is missing or damaged, or the checkpoint is of another model, optimizer or scheduler.
                Nothing has been loaded then.
        """
        with self._launch.uninterrupted("load"):
            self._original.stop_comparing_weights()
            self._send_changes()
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
        monitor: str | None = "loss",
        checkpoints: str | os.PathLike[str] | None = None,
        save_every: int | None = 500,
        keep: int | None = 2,
        background: bool = False,
        extra: dict[Any, Any] | None = None,
        restarts: int = 3,
        progress: bool = True,
    ) -> FitResult:
        """Run a whole training loop, with evaluation, checkpoints, and a restart if a worker is lost.

        If `checkpoints` holds a run, `fit` goes on at that run's next batch, and a finished run returns at once. With
        `checkpoints`, SIGTERM and Ctrl-C take effect only after the step has been finished and saved.

        Example:
            result = pipe.fit(loader, epochs=3, eval_data=held_out, checkpoints="run")

        Args:
            data: A `DataLoader`, a list or another iterable of batches. A dict gives the model's keywords. A tuple or
                list gives its arguments, of which the last is the target if there is a `loss_fn`. Anything else is the
                one argument. Under torchrun, a process whose data does not count may pass None.
            steps: End after this many steps since the start of the run, going round the data as often as needed.
            epochs: End after this many epochs, or after `steps` if that comes first. Without either, one epoch runs.
            eval_data: Batches to evaluate on, in the same forms as `data`.
            eval_every: The steps between evaluations. The default is once an epoch. The run also ends with one.
            on_step: Called after each step with a report of `step`, `epoch`, `result`, `batch`, `rows` and `seconds`.
                If it returns `True`, the run ends.
            on_eval: Called after each evaluation with a report of `step`, `loss` and `metrics`. If it returns `True`,
                the run ends.
            monitor: What a `ReduceLROnPlateau` scheduler steps on after each evaluation: `"loss"`, or the name of a
                metric of `sw.log_metric`. With None, you call `scheduler_step` yourself.
            checkpoints: The folder to save to and resume from.
            save_every: The steps between saves. `fit` also saves at the start and at the end.
            keep: How many checkpoints stay, as for `save`.
            background: Whether the saves between steps run in the background.
            extra: A dict for the callbacks' state. It is saved with each checkpoint, and filled again on resuming.
            restarts: How often to start lost local workers or Ray actors again, from the last checkpoint.
            progress: Whether to show a progress bar on standard error, if that is a terminal.

        Returns:
            The run's `steps`, its last `loss` and `evaluation`, and the numbers of `restarts` and `skipped` steps.

        Raises:
            ConfigError: An argument is wrong, there is no optimizer, or the weights have become NaN or infinite. It is
                also raised if the run in `checkpoints` had other data or options, if another job is running it, or if
                resuming it would undo what you have done to the pipeline.
            RankError: A step failed, or a worker was lost and could not be started again. Call `fit` again to resume
                after a failed step.
        """
        path = None if checkpoints is None else absolute(checkpoints)
        settings = Settings(
            steps,
            epochs,
            eval_every,
            on_step,
            on_eval,
            monitor,
            path,
            save_every,
            keep,
            background,
            extra,
            restarts,
            progress,
        )
        self._send_changes()
        return Run(self, self._launch, self._options, settings, self._restart, self._history).fit(data, eval_data)

    def save_pretrained(self, path: str | os.PathLike[str]) -> None:
        """Save a transformers or diffusers model for `from_pretrained`. For a PEFT model, save the adapter.

        Args:
            path: The folder to write.

        Raises:
            ConfigError: The model is of another kind, or the folder cannot be written. An earlier model there stays.
        """
        with self._launch.uninterrupted("save_pretrained"):
            self._send_changes()
            self._launch.call(Worker.save_pretrained, os.path.abspath(os.path.expanduser(path)))

    def close(self) -> None:
        """End the workers and free their tensors, after waiting for a save in the background.

        The workers also end on leaving `with`, at exit, and when this process dies. Closing twice does no harm. Other
        calls of a closed pipeline raise `ConfigError`.
        """
        try:
            self._leave_average()  # with copy=False, the weights outlast the pipeline
            if self._options.asynchronous and self._finalizer.alive:
                self.drain()
        except (RankLost, ConfigError) as error:
            logger.debug("The pipeline has ended already, so it is closed without draining: %s", error)
        finally:
            self._end()

    def __repr__(self) -> str:
        options = self._options
        sizes = {"ranks": options.ranks, "replicas": options.replicas, "tensor_parallel": options.tensor_parallel}
        shown = "".join(f"{name}={size}, " for name, size in sizes.items() if size > 1 or name == "ranks")
        return f"<Pipeline: {shown}launch={options.launch!r}{'' if self._finalizer.alive else ', closed'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._end()  # after an exception, the other processes may never come to drain

    def _end(self) -> None:
        self._example = None
        self._original.close()
        self._finalizer()

    def _leave_average(self) -> None:
        if self._is_averaged:
            self._is_averaged = False
            self._launch.call(Worker.set_averaged, False)

    def _restart(self, checkpoint: Path) -> None:
        """Replace lost workers with new ones that have the model of `checkpoint`."""
        try:
            self._launch.restart()
            self._set_up_workers({}, None, checkpoint)
        except BaseException:
            self._launch.close()
            raise

    def _set_up_workers(
        self, tensors: dict[str, Tensor], files: tuple[str, set[str]] | None, checkpoint: Path | None = None
    ) -> None:
        """Give new workers their weights, let them build their optimizers, and plan if there is an example.

        The weights come from `tensors`, from `files` (a path, and the names to read there), or from `checkpoint`.
        """
        contents = self._launch.call(Worker.start)
        self._tensor_names = list(contents.recipients)
        weights = {contents.aliases[name]: tensor.detach() for name, tensor in tensors.items()}
        self._launch.scatter(Worker.load, lambda: contents.split(weights, self._options.workers))
        if files:
            self._launch.call(Worker.read_weights, files)
        if checkpoint:
            self._launch.call(Worker.restore, checkpoint, model_only=True)
        self._launch.call(Worker.complete)
        if changes := list(self._original.journal.values()):
            self._launch.call(Worker.follow, changes)
        if (example := self._broadcast_if_first(self._example)) is not None:
            self._launch.call(Worker.plan_with, example)

    def _prepare_batch(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        training: bool = False,
        takes_target: bool = True,
        trial: bool = False,
    ) -> Batch:
        """Bring the workers up to date, and return a call's arguments as a batch. A `trial` is undone afterwards."""
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            raise ConfigError(
                "torch.autocast around a call does not reach the ranks. Give precision=, or put it inside the model."
            )
        if training and any(tensor.grad_fn is not None for tensor in tensors_in((args, kwargs))):
            warnings.warn("No gradient flows from the pipeline back into its arguments; detach them.", stacklevel=3)
        self._send_changes(training)
        if training and not trial:
            self._original.stop_comparing_weights()
        target = kwargs.pop("target", None) if takes_target and self._options.loss_fn is not None else None
        return self._broadcast_if_first(Batch(args, kwargs, target))

    def _send_changes(self, training: bool = False) -> None:
        """Send the workers what the user has changed in the original model and loss since the last call."""
        if changes := self._original.changes(training):
            self._original.settle(changes, list(itertools.chain(*self._launch.each(Worker.follow, changes))))

    def _resume(self, key: int, output_gradients: Any) -> None:
        """Run the backwards of the paused step with that `key`."""
        with self._launch.uninterrupted("backward"):
            self._send_changes()  # a recomputation must find the model as the caller has it now
            self._launch.call(Worker.backward, key, output_gradients)

    def _broadcast_if_first(self, value: Any) -> Any:
        """Return process 0's value under `data="first"`, and otherwise this process's."""
        return self._launch.broadcast(value) if self._options.data == "first" else value


def _shapes(state: Mapping[str, Any]) -> dict[str, list[int]]:
    # bitsandbytes stores a weight's settings as text, whose length varies with the values.
    return {key: list(getattr(value, "shape", ())) for key, value in state.items() if ".quant_state." not in key}


def _to_device_of(inputs: Any, output: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to(_device_of(inputs)), output)


def _device_of(value: Any) -> torch.device:
    """Return the device of the first tensor in a nested value, or the CPU if it has none."""
    return next((tensor.device for tensor in tensors_in(value)), torch.device("cpu"))
