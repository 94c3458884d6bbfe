"""A training loop's model and optimizer, with the pipeline that does their work."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import stagewise as sw
from stagewise.errors import ConfigError, unknown
from stagewise.integrations import weights
from stagewise.integrations.job import Job
from stagewise.integrations.optimizer import MirroredOptimizer

HOST_CLASS = "pipeline_host_class"
"""The attribute under which the workers' copy of the model has the trainer's class. As a part of the model, that class
is followed with the globals that it reads."""

_TRAINERS_OWN = {
    **dict.fromkeys(("optimizer", "lr_scheduler", "param_groups"), "the optimizer and the scheduler"),
    **dict.fromkeys(("loss_fn", "loss_weight", "cuda_graphs"), "the step, which runs in Python"),
    **dict.fromkeys(("data", "example", "processes"), "the batches and the processes"),
    "update_every": "when to step",
    "clip_norm": "the clipping",
    "precision": "the precision",
    "copy": "the model",
}


def check_options(options: Mapping[str, Any]) -> None:
    """Refuse an option that `sw.Pipeline` lacks, or that would contradict the trainer."""
    known = [name for name in inspect.signature(sw.Pipeline).parameters if name not in ("model", *_TRAINERS_OWN)]
    for name in options:
        if name in _TRAINERS_OWN:
            raise ConfigError(f"The trainer is in charge of {_TRAINERS_OWN[name]}. Leave out {name}=.")
        if name not in known:
            raise ConfigError(unknown("option", name, known))


class PipelinedModel:
    """Starts a pipeline for `model` at the first call, and moves the weights to whichever side needs them.

    From a call until `gather`, the pipeline has the weights, and a `Guard` is on the model's. After `gather`, anyone
    may change the model's, so the next call sends them back. A model on the meta device never gets them.
    """

    def __init__(self, model: nn.Module, options: Mapping[str, Any], job: Job) -> None:
        self.model, self.options, self.job = model, dict(options), job
        self.is_hollow = any(parameter.is_meta for parameter in model.parameters())
        if self.is_hollow and "weights" not in options:
            raise ConfigError("The model is on the meta device. Give the pipeline weights=, a folder or a file.")
        self.host_class: type | None = None
        self.is_read_together = job.size == 1
        """Whether all processes read the weights if one does, so that they can be fetched on demand."""
        self.optimizer: MirroredOptimizer | None = None
        self.has_gradients = False
        """Whether the loop has called backward since its last step."""
        self._pipe: sw.Pipeline | None = None
        self._is_behind = False
        """Whether the pipeline's weights may differ from the model's."""
        self._guard = weights.Guard(self._before_use, lambda: self.has_gradients)
        self._proxies: dict[str, _Proxy] = {}

    @property
    def pipe(self) -> sw.Pipeline | None:
        """The pipeline, once it has started."""
        return self._pipe

    @property
    def is_ahead(self) -> bool:
        """Whether only the pipeline has the weights."""
        return self.is_hollow or self._guard.is_up

    @contextlib.contextmanager
    def calling(self, changes_weights: bool = False) -> Iterator[sw.Pipeline]:
        """Yield the pipeline, up to date. It follows the model, so it must find that without guard and proxies."""
        was_gathered, proxies = not self._guard.is_up, self._proxies
        self._guard.lower()
        self._show_proxies({})
        vars(self.model)[HOST_CLASS] = self.host_class
        try:
            with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
                with torch.autocast("cuda", enabled=False):
                    if self._pipe is None:
                        self._pipe = self._start()
                    elif was_gathered:
                        weights.send(self.model, self._pipe)
                    was_gathered = False
                    if self.optimizer:
                        self.optimizer.send(self._pipe)
                    self._is_behind |= changes_weights
                    yield self._pipe
        finally:
            del vars(self.model)[HOST_CLASS]
            self._show_proxies(proxies)
            if not was_gathered:
                self._guard.put_up([*self.model.parameters(), *self.model.buffers()])

    def gather(self) -> None:
        """Give the model the pipeline's weights, unless it is on the meta device. All processes must call this."""
        if self._guard.is_up and not self.is_hollow:
            if self._is_behind:
                with self.calling() as pipe:
                    weights.fetch(self.model, pipe)
            self._is_behind = False
            self._guard.lower()

    def use(self, optimizer: Optimizer) -> None:
        """Train with this optimizer from now on. A pipeline with another is closed."""
        if self.is_hollow and self._is_behind:
            raise ConfigError("A model on the meta device keeps its first optimizer. Save it, and start from that.")
        self.close()
        self.optimizer, self.has_gradients = MirroredOptimizer(optimizer, self.model), False

    def redirect(self, methods: Mapping[str, Callable[..., Any]]) -> None:
        """Give the model these functions as methods, in place of those of the last call."""
        self._show_proxies({})
        self._show_proxies({name: _Proxy(self.model, name, function) for name, function in methods.items()})

    def close(self) -> None:
        """Gather the weights, and end the pipeline with the optimizer's state. All processes must call this."""
        self.gather()
        self._drop_pipeline()

    def _start(self) -> sw.Pipeline:
        defaults: dict[str, Any] = {}
        if self.job.size > 1:
            defaults["data"] = "ends"  # the processes of one replica may shuffle or augment differently
        if self.optimizer:
            defaults |= self.optimizer.options()
        if isinstance(self.model, nn.Sequential):  # as a plain list of layers, it could run no step
            vars(self.model).setdefault("forward", self.model.forward)
        options = {name: value for name, value in self.options.items() if name != "weights" or self.is_hollow}
        with self.job.as_process(), torch.random.fork_rng(devices=[]):  # a draw would change the loop's shuffling
            return sw.Pipeline(self.model, **defaults | options)

    def _drop_pipeline(self) -> None:
        self._guard.lower()
        pipe, self._pipe, self._is_behind = self._pipe, None, False
        if pipe:
            pipe.close()

    def _before_use(self) -> None:
        if self.is_hollow:
            raise ConfigError(
                "The weights are only on the pipeline's ranks, since the model was given by name or on the meta "
                "device. Save it and load that, or use pipe.state_dict() or pipe.on_ranks(fn)."
            )
        if not self.is_read_together:  # one process cannot fetch them alone, and often only process 0 asks
            raise ConfigError(
                "During training, the weights are on the pipeline's ranks. To use them here, first call "
                "gather_weights() on the model, in every process."
            )
        try:
            self.gather()
        except sw.RankError:  # the trained weights are lost, and the model must at least be able to load others
            self._drop_pipeline()
            raise

    def _show_proxies(self, proxies: dict[str, "_Proxy"]) -> None:
        attributes = vars(self.model)
        for name, proxy in self._proxies.items():
            if proxy.hidden is None:
                del attributes[name]
            else:
                attributes[name] = proxy.hidden
        attributes.update(proxies)
        self._proxies = proxies


class _Proxy:
    """A method of one model that goes to its pipeline. A copy of the model gets the original method instead."""

    def __init__(self, model: nn.Module, name: str, function: Callable[..., Any]) -> None:
        self._model, self._name, self._function = model, name, function
        self.hidden = vars(model).get(name)
        """What the instance had under this name."""
        self.__wrapped__ = getattr(model, name, function)  # for `inspect.signature`

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.hidden is not None:
            return functools.partial, (self.hidden,)
        return functools.partial, (_call_own_method, self._model, self._name)


def _call_own_method(model: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if hasattr(type(model), name):
        return getattr(type(model), name)(model, *args, **kwargs)
    return model.__getattr__(name)(*args, **kwargs)  # type: ignore[operator]  # PEFT passes the name on
