"""What TRL's trainers need beyond a plain `Trainer`: models given by name, reference models, and batches of prompts."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate import DistributedType
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import TrainerCallback, TrainingArguments
from transformers.utils import cached_file

from stagewise.errors import ConfigError
from stagewise.integrations.host import Call
from stagewise.integrations.model import PipelinedModel
from stagewise.integrations.stand_in import Invocation
from stagewise.integrations.transformers import steps
from stagewise.integrations.transformers.trainer import PipelinedTrainer, arguments_among

_HUB_SETTINGS = ("revision", "cache_dir", "subfolder", "token", "local_files_only")
_REFERENCE_KEYS = ("ref_chosen_logps", "ref_rejected_logps")


class PipelinedTRL(PipelinedTrainer):
    """Overrides what TRL's trainers add to a `Trainer`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        model = args[0] if args else kwargs.get("model")
        self._loads_by_name = isinstance(model, str)
        training_arguments = arguments_among(args, kwargs)
        if self._loads_by_name and training_arguments is None:
            raise ConfigError("To load a model by name onto a pipeline, the trainer needs its config. Give args=.")
        if self._loads_by_name and getattr(training_arguments, "precompute_ref_log_probs", False):
            raise ConfigError("precompute_ref_log_probs reads all weights. Leave it out, or give the model itself.")
        is_synced = getattr(training_arguments, "sync_ref_model", False)
        if self._loads_by_name and is_synced:
            raise ConfigError("sync_ref_model reads all weights. Leave it out, or give the model itself.")
        with _loading_settings(training_arguments, on_meta=self._loads_by_name), _keeping_new_weights():
            super().__init__(*args, **kwargs)
        if is_synced:
            self.callback_handler.callbacks.insert(0, _GatherForSync(self._models()))

    def _adapt_arguments(self, args: TrainingArguments) -> None:
        super()._adapt_arguments(args)
        # On several GPUs, TRL would load its models whole, whatever `device_map` says.
        if args.distributed_state.distributed_type != DistributedType.NO:
            args.distributed_state.distributed_type = DistributedType.MULTI_CPU
        if not self._pipeline_job.leads and getattr(args, "log_completions", False):
            args.log_completions = False
        if getattr(args, "generation_batch_size", None):
            _resize_generation(args, self._pipeline_job.replicas)

    def _models(self) -> list[nn.Module]:
        reference = getattr(self, "ref_model", None)
        return [self.model] if reference is None else [self.model, reference]

    def _methods_for(self, pipelined: PipelinedModel) -> dict[str, Callable[..., Any]]:
        return super()._methods_for(pipelined) | _keep_checkpointing(pipelined.model)

    def _options_for(self, model: Any) -> dict[str, Any]:
        options = super()._options_for(model)
        if model is not self.model:  # these describe how the policy trains
            options = {name: value for name, value in options.items() if name not in ("plan", "ema")}
        if self._loads_by_name and any(parameter.is_meta for parameter in model.parameters()):
            settings = {key: value for key, value in self.args.model_init_kwargs.items() if key in _HUB_SETTINGS}
            options["weights"] = os.path.dirname(cached_file(model.config.name_or_path, "config.json", **settings))
        return options

    def _compute_loss_on_pipeline(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("return_outputs") and not torch.is_grad_enabled():
            # TRL then calls the model twice, which takes a pass for each call.
            cls: Any = type(self)
            return cls.compute_loss(self, model, inputs, *args, **kwargs)
        return super()._compute_loss_on_pipeline(model, inputs, *args, **kwargs)

    def _complete(self, calls: list[Call]) -> list[Call]:
        """For DPO, run the reference in a pass of its own, as if its results had been computed beforehand.

        Within the step, its units would follow the policy's, and the ranks would need each other's weights.
        """
        if not any(base.__name__ == "DPOTrainer" for base in type(self).__mro__) or self.precompute_ref_logps:
            return calls
        method = self._remote(self._models()[-1], _reference, "compute_ref_log_probs")
        batches = [method.prepare(call.arguments[0][0], steps.Given.of(self)) for call in calls]
        completed = []
        for call, result in zip(calls, method.run(batches, factor=None), strict=True):
            (inputs, *args), kwargs = call.arguments
            inputs = {**inputs, **dict(zip(_REFERENCE_KEYS, result.value, strict=True))}
            completed.append(call._replace(arguments=((inputs, *args), kwargs)))
        return completed

    def _attributes_for_steps(self) -> dict[str, Any]:
        attributes = super()._attributes_for_steps()
        if "precompute_ref_logps" in attributes and any(base.__name__ == "DPOTrainer" for base in type(self).__mro__):
            attributes["precompute_ref_logps"] = True
        return attributes

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        with self._entered():
            return super()._precompute_ref_logps(*args, **kwargs)


class _GatherForSync(TrainerCallback):  # type: ignore[misc]
    """Gathers both models' weights for TRL's callback that moves the reference towards the policy."""

    def __init__(self, models: list[Any]) -> None:
        self._models = models

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % args.ref_model_sync_steps == 0:
            for model in self._models:
                model.gather_weights()


def _keep_checkpointing(model: nn.Module) -> dict[str, Callable[..., None]]:
    """Return methods with which TRL leaves a model's activation checkpointing on while it needs no gradients.

    That does no harm, whereas switching it on again would add another hook to the embeddings each time.
    """
    names = [f"{kind}_checkpointing_{verb}" for kind in ("activation", "gradient") for verb in ("enable", "disable")]
    is_on = any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
    return {name: lambda *_, **__: None for name in names if is_on and hasattr(model, name)}


def _reference(call: Invocation) -> tuple[None, tuple[Tensor, ...]]:
    """In the workers, compute the reference's log-probabilities: with its own model, or with the adapter off."""
    with steps.as_in_trainer(call), torch.no_grad(), steps.overridden(call.model, _keep_checkpointing(call.model)):
        call.provide(ref_model=None if hasattr(call.model, "peft_config") else call.model)
        return None, call.host.compute_ref_log_probs(call.model, call.arguments)


@contextlib.contextmanager
def _loading_settings(args: Any, on_meta: bool) -> Iterator[None]:
    """Within the context, TRL loads its models on the CPU or the meta device, in place of spreading them."""
    if not hasattr(args, "model_init_kwargs"):
        yield
        return
    given = args.model_init_kwargs
    if on_meta:
        args.model_init_kwargs = {"use_kernels": False} | (given or {}) | {"device_map": "meta"}  # it has none
    elif args.device.type != "cpu":
        args.model_init_kwargs = (given or {}) | {"device_map": None}
    try:
        yield
    finally:
        args.model_init_kwargs = given or ({} if on_meta else None)


@contextlib.contextmanager
def _keeping_new_weights() -> Iterator[None]:
    """Give the weights that are made within the context their values back, if they end up on the meta device.

    PEFT initialises an adapter, and then moves it to the device of the layer that it adapts.
    """
    made: dict[tuple[nn.Module, str], nn.Parameter] = {}
    with register_module_parameter_registration_hook(lambda module, name, new: made.update({(module, name): new})):
        yield
    for (module, name), parameter in made.items():
        if (current := getattr(module, name, None)) is not None and current.is_meta and not parameter.is_meta:
            setattr(module, name, nn.Parameter(parameter.detach().to(current.dtype), current.requires_grad))


def _resize_generation(args: Any, replicas: int) -> None:
    """Size the batch of completions for the replicas. The config has done so for all processes."""
    size = args.per_device_train_batch_size * replicas * args.steps_per_generation
    evaluated = args.per_device_eval_batch_size * replicas
    if size % args.num_generations:
        raise ConfigError(
            f"With {replicas} replicas, {size} completions are generated at a time, which is no multiple of "
            f"num_generations={args.num_generations}. Raise the batch size or gradient_accumulation_steps."
        )
    if args.eval_strategy != "no" and evaluated % (group := args.num_generations_eval or args.num_generations):
        raise ConfigError(
            f"With {replicas} replicas, {evaluated} completions are evaluated at a time, which is no multiple of the "
            f"{group} for each prompt. Raise per_device_eval_batch_size."
        )
    args.generation_batch_size = size
