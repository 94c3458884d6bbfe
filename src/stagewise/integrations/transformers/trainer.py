"""The methods that put a `Trainer` on a pipeline. The trainer's own loop calls them, and none repeats that loop."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import PartialState
from torch import Tensor, nn
from transformers import TrainerCallback, TrainingArguments

import stagewise as sw
from stagewise import private
from stagewise.errors import ConfigError
from stagewise.integrations.host import Call, Host, RemoteMethod, warn_of_order
from stagewise.integrations.job import Job
from stagewise.integrations.model import PipelinedModel
from stagewise.integrations.stand_in import Invoke
from stagewise.integrations.transformers import accelerators, refusals, steps
from stagewise.integrations.transformers.nan_filter import FilteredStep
from stagewise.integrations.window import Window

_CHECKPOINT = "pipeline"
"""The folder within a trainer's checkpoint that has the pipeline's, with the optimizer's state."""

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object  # `pipelined` puts this class before the user's


def _on_pipeline(name: str) -> Callable[..., Any]:
    """Return a method that calls the trainer's own of that name, with the model's work going to the pipeline."""

    def method(self: "PipelinedTrainer", *args: Any, **kwargs: Any) -> Any:
        with self._entered():
            return getattr(super(PipelinedTrainer, self), name)(*args, **kwargs)

    return method


class PipelinedTrainer(Trainer):  # type: ignore[misc]
    """Overrides what a trainer does with its model, its optimizer and its processes."""

    pipeline_options: ClassVar[dict[str, Any]]
    pipeline_window: Window

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        refusals.check_arguments(training_arguments := arguments_among(args, kwargs))
        if training_arguments is None:
            PartialState()  # it starts the job's process group, as `TrainingArguments` do
        self._pipeline_job = Job(self.pipeline_options)
        self._pipelined: dict[nn.Module, PipelinedModel] = {}
        self._remote_methods: dict[tuple[nn.Module, Invoke], RemoteMethod] = {}
        self._pipeline_depth = 0
        with accelerators.as_replica(self._pipeline_job):
            if training_arguments is not None:
                self._adapt_arguments(training_arguments)
            super().__init__(*args, **kwargs)
        self._pipelined_model(self.model)  # which refuses a model that cannot work

    train = _on_pipeline("train")
    evaluate = _on_pipeline("evaluate")
    predict = _on_pipeline("predict")
    get_train_dataloader = _on_pipeline("get_train_dataloader")
    get_eval_dataloader = _on_pipeline("get_eval_dataloader")
    get_test_dataloader = _on_pipeline("get_test_dataloader")

    @property
    def pipe(self) -> sw.Pipeline | None:
        """The model's pipeline, once the first batch has started it."""
        return self._pipelined_model(self.model).pipe

    def close_pipeline(self) -> None:
        """End the workers. The optimizer's state goes with them, as do the weights of a model on the meta device."""
        for pipelined in self._pipelined.values():
            pipelined.close()

    # Setting up

    def _adapt_arguments(self, args: TrainingArguments) -> None:
        """Make the arguments describe one process for each replica, of which only the first writes files."""
        private.transformers.use_one_gpu(args)
        state = args.distributed_state = object.__new__(PartialState)
        vars(state).update(vars(PartialState()))
        if not self._pipeline_job.leads:
            state.local_process_index, args.save_on_each_node, args.log_on_each_node = 1, True, True

    def create_accelerator_and_postprocess(self) -> None:
        if vars(self.args.distributed_state) is vars(PartialState()):  # the trainer has made the arguments itself
            self._adapt_arguments(self.args)
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__, self.accelerator.trainer = accelerators.CallersAccelerator, self
        self.accelerator.scaler = None  # the pipeline scales the loss

    def is_world_process_zero(self) -> bool:
        return self._pipeline_job.process == 0

    def is_local_process_zero(self) -> bool:
        return self._pipeline_job.leads and super().is_local_process_zero()

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Leave the model where it is, since it need not fit on one device."""

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        return False  # the trainer would look at `.grad`

    def _pipelined_model(self, model: nn.Module) -> PipelinedModel:
        if model not in self._pipelined:
            refusals.check_model(model)
            self._pipelined[model] = PipelinedModel(model, self._options_for(model), self._pipeline_job)
            if self._pipeline_depth or self._pipelined[model].is_hollow:
                self._redirect(self._pipelined[model])
        return self._pipelined[model]

    def _options_for(self, model: nn.Module) -> dict[str, Any]:
        options = {"seed": self.args.seed, "precision": accelerators.precision_of(self.accelerator)}
        options |= {"compile": bool(self.args.torch_compile)} | ({"device": "cpu"} if self.args.use_cpu else {})
        return options | self.pipeline_options

    def _models(self) -> list[nn.Module]:
        """Return the models whose calls go to a pipeline."""
        return [self.model]

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        """Within the context the pipeline does the work. Afterwards the model has the weights, if it can hold them."""
        if self._pipeline_depth:
            yield
            return
        self._pipeline_depth = 1
        methods = {"compute_loss": self._compute_loss_on_pipeline, "training_step": FilteredStep(self)}
        try:
            for model in self._models():
                self._redirect(self._pipelined_model(model))
            with steps.overridden(self, methods), accelerators.as_replica(self._pipeline_job):
                yield
                for pipelined in self._pipelined.values():
                    pipelined.gather()
        finally:
            self._pipeline_depth = 0
            for pipelined in self._pipelined.values():
                if not pipelined.is_hollow:
                    pipelined.redirect({})

    def _redirect(self, pipelined: PipelinedModel) -> None:
        pipelined.redirect(self._methods_for(pipelined))

    def _methods_for(self, pipelined: PipelinedModel) -> dict[str, Callable[..., Any]]:
        """Return the methods that send the calls of a model to its pipeline."""
        model = pipelined.model

        def call_pipeline(name: str, /, *args: Any, **kwargs: Any) -> Any:
            with pipelined.calling() as pipe:
                return getattr(pipe, name)(*args, **kwargs)

        methods: dict[str, Callable[..., Any]] = {"gather_weights": pipelined.gather}
        methods["forward"] = functools.partial(self._forward_on_pipeline, model)
        for name in ("generate", "state_dict", "save_pretrained") if pipelined.is_hollow else ("generate",):
            if hasattr(model, name):
                methods[name] = functools.partial(call_pipeline, name)
        return methods

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        """Also give the optimizer to the pipeline, since the trainer has finished setting it up by now."""
        scheduler = super().create_scheduler(*args, **kwargs)
        if self._pipeline_depth and isinstance(self.optimizer, AcceleratedOptimizer):
            for model in self._pipelined.keys() - self._models():  # `model_init` has made a new one
                self._pipelined.pop(model).close()
            window = getattr(self, "pipeline_window", None)
            optimizer = self.optimizer.optimizer
            if window is None or window.optimizer is not optimizer:
                self.pipeline_window = Window(self._pipelined_model(self.model), optimizer)
            self.pipeline_window.reset()
            self._redirect(self._pipelined_model(self.model))  # training has begun, and may have changed the model
        return scheduler

    # Steps

    def _remote(self, model: nn.Module, invoke: Invoke, name: str) -> RemoteMethod:
        """Return the trainer's method of that name, as `invoke` calls it in the workers of `model`."""
        if (model, invoke) not in self._remote_methods:
            # The workers need no class of ours, unless the user's is derived from it.
            cls = type(self).__bases__[1] if "pipeline_options" in vars(type(self)) else type(self)
            host = Host(self, cls, self._attributes_for_steps, steps.PROVIDED, self.args.device)
            self._remote_methods[model, invoke] = RemoteMethod(host, self._pipelined_model(model), invoke, name)
        return self._remote_methods[model, invoke]

    def _attributes_for_steps(self) -> dict[str, Any]:
        left_out = *steps.PROVIDED, "compute_loss", "training_step"
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def _compute_loss_on_pipeline(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        method = self._remote(self.model, steps.compute_loss, "compute_loss")
        call = method.prepare(((inputs, *args), kwargs), steps.Given.of(self), [self.state.global_step])
        if not (torch.is_grad_enabled() and self.is_in_train):
            (result,) = method.run(self._complete([call]), factor=None)
            result.make_calls(self)
            return result.value
        needs_outputs = bool(args[0] if args else kwargs.get("return_outputs"))
        is_last = self.accelerator.sync_gradients or needs_outputs
        if not is_last and (callback := _between_batches(self.callback_handler.callbacks)):
            warn_of_order(f"{callback}.on_substep_end runs between them")
            is_last = True
        results = self.pipeline_window.add(method, call, is_last, self._complete)
        for result in results:
            result.make_calls(self)
        losses = [result.value if isinstance(result.value, Tensor) else result.value[0] for result in results]
        loss = self.pipeline_window.loss(losses, self.args.device)
        return (loss, results[-1].value[1]) if needs_outputs else loss

    def _complete(self, calls: list[Call]) -> list[Call]:
        """Return the calls of `compute_loss`, with whatever other passes must first add to their batches."""
        return calls

    def _forward_on_pipeline(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and model.training and any(p.requires_grad for p in model.parameters()):
            raise ConfigError(
                "On a pipeline, only the calls of the model within compute_loss have gradients. Move this one there, "
                "or make it under torch.no_grad()."
            )
        with contextlib.nullcontext() if self._pipeline_depth else accelerators.as_replica(self._pipeline_job):
            return self._remote(model, steps.forward, "forward")((args, kwargs), steps.Given.of(self)).value

    # Saving and loading

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Save the model as the trainer does. All processes must call this."""
        pipelined = self._pipelined_model(self.model)
        with self._entered():
            if pipelined.is_ahead and hasattr(self.model, "save_pretrained"):
                with pipelined.calling() as pipe:
                    pipe.save_pretrained(output_dir or self.args.output_dir)
                written: Callable[..., Any] = lambda *_, **__: None  # noqa: E731
                pipelined.redirect({"save_pretrained": written})
            elif pipelined.is_hollow:
                state = self.model.state_dict()
                pipelined.redirect({"state_dict": lambda: state})
            else:
                pipelined.gather()
            try:
                super().save_model(output_dir, *args, **kwargs)
            finally:
                self._redirect(pipelined)
            self._pipeline_job.barrier()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with self._pipelined_model(self.model).calling() as pipe:
            pipe.save(os.path.join(output_dir, _CHECKPOINT))
        # Only process 0 would ask for the state dict, and it takes all processes to collect it.
        with self.pipeline_window.settings_as_state_dict():
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if self._pipeline_job.leads:
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if not _has_pipeline(checkpoint):  # otherwise the weights come with the optimizer's state
            self._before_plain_load(checkpoint)
            super()._load_from_checkpoint(checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not (checkpoint and _has_pipeline(checkpoint)):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        with self._pipelined_model(self.model).calling(changes_weights=True) as pipe:
            pipe.load(os.path.join(checkpoint, _CHECKPOINT))
        with self.pipeline_window.settings_as_state_dict():
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        checkpoint = self.state.best_model_checkpoint
        if _has_pipeline(checkpoint):
            with self._pipelined_model(self.model).calling(changes_weights=True) as pipe:
                pipe.load(os.path.join(checkpoint, _CHECKPOINT), model_only=True)
        else:
            self._before_plain_load(checkpoint)
            super()._load_best_model()

    def _before_plain_load(self, checkpoint: str) -> None:
        pipelined = self._pipelined_model(self.model)
        if pipelined.is_hollow:
            raise ConfigError(
                f"{checkpoint} has no folder {_CHECKPOINT!r}, so only a model with weights of its own can load it. "
                "Load the model with from_pretrained, and give the trainer that."
            )
        pipelined.gather()


def arguments_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the `TrainingArguments` among the arguments of a trainer's constructor, or None."""
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, TrainingArguments)), None)


def _between_batches(callbacks: list[Any]) -> str:
    """Return the name of a callback that acts between two accumulation batches, or "" if there is none."""
    acting = (type(one) for one in callbacks if type(one).on_substep_end is not TrainerCallback.on_substep_end)
    return next((cls.__name__ for cls in acting if not cls.__module__.startswith("transformers.")), "")


def _has_pipeline(checkpoint: str) -> bool:
    return os.path.isdir(os.path.join(checkpoint, _CHECKPOINT))
