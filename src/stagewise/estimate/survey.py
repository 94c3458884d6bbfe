"""A survey of a hollow copy of the model."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from stagewise import private
from stagewise.batch.arguments import Batch
from stagewise.errors import ConfigError, PipelineError
from stagewise.estimate.counts import Counts
from stagewise.estimate.hardware import Hardware
from stagewise.estimate.hollow import Hollow, ValuesNeeded
from stagewise.estimate.kernels import Kernels
from stagewise.estimate.operations import Counting
from stagewise.launch.base import copying
from stagewise.model import huggingface, randomness
from stagewise.model.front import Front
from stagewise.model.randomness import RngKey
from stagewise.model.state import absent, blueprint
from stagewise.model.state.modes import Modes
from stagewise.model.state.tensors import Tensors
from stagewise.options import Options
from stagewise.plan.units import Unit
from stagewise.runtime.surveying.hidden_state import HiddenState
from stagewise.runtime.surveying.remote_weights import RemoteWeights
from stagewise.runtime.surveying.survey import Facts, Survey

_CPU = torch.device("cpu")
_WAY_OUT = "Failing that, sw.Pipeline(model, example=...) plans with real values, on ranks that can hold the model."


def with_lazy_built(front: Front, options: Options) -> tuple[Front, Options]:
    """If the model has lazy layers: a copy in which they are built, on the meta device."""
    if not front.lazy():
        return front, options
    front, options = _copy(front, options)
    with torch.device("meta"), randomness.preserved([_CPU]):
        layers = {lazy: lazy.factory() for lazy in dict.fromkeys(front.lazy().values())}
    for name, lazy in front.lazy().items():
        front.built(name, layers[lazy])
    return front, options


class Estimation:
    def __init__(self, front: Front, options: Options, devices: Sequence[Hardware]) -> None:
        self._front, self._options, self._devices = front, options, devices
        self._hollow, self._originals = Hollow(), Tensors(front.root)
        self.speeds: tuple[float, ...] = ()
        """Each rank's, as the latest survey found them. The units' costs are those of the first."""

    def look(self, sample: Batch, microbatches: int) -> Facts:
        with torch.inference_mode(False), _CPU, randomness.preserved([_CPU]), self._hollow:
            front, options = _copy(self._front, self._options)
            huggingface.register(front.root)
            Modes(front.root, options.keep_eval).set(training=True)
            return self._survey(front, options, sample, microbatches)

    def _survey(self, front: Front, options: Options, sample: Batch, microbatches: int) -> Facts:
        @contextlib.contextmanager
        def around(position: int, *_: object) -> Iterator[None]:
            yield
            counts.ran(position)

        def judged(units: list[Unit]) -> list[Unit]:
            """Put Python state back. Without values, no change of it can be shown to bar a cut; the pipeline checks."""
            return hidden.judge(units, [], lambda _: [])

        counting, remote_weights = Counting(), _HollowWeights(Tensors(front.root), self._originals, self._hollow)
        kernels, hidden = Kernels(self._hollow, counting), HiddenState(front, options.loss_fn)
        counts = Counts(front.root, remote_weights, microbatches, counting, kernels, self._devices[0])
        survey = Survey(front, options, RngKey((0,), _CPU), remote_weights, counts)
        survey.around = around
        try:
            with counting, kernels:
                facts = survey.run(sample, "gradients", with_loss=False)
        except Exception as error:
            judged([])
            raise _explained(error, survey.unit) from error
        speeds = {device: counts.speed(device) for device in set(self._devices)}
        self.speeds = tuple(speeds[device] for device in self._devices)
        return facts._replace(units=front.link(judged(facts.units)))


class _HollowWeights(RemoteWeights):
    """Parameters are hollow, and a buffer has its values if the model has them."""

    def __init__(self, tensors: Tensors, originals: Tensors, hollow: Hollow) -> None:
        def borrow(name: str) -> Tensor:
            if name in originals.parameters or absent.is_absent(originals[name]):
                return hollow.empty(originals[name].shape, originals[name].dtype)
            return originals[name].detach().to(_CPU, copy=True)

        super().__init__(tensors, borrow, _CPU)
        self._hollow = hollow
        self._stash: dict[str, int] = {}

    def take(self, name: str) -> None:
        super().take(name)
        with private.plain_tensors():
            self._stash.setdefault(name, private.version(self.tensors[name]))

    def settle(self) -> list[str]:
        """Hollow values cannot be compared, so such a buffer counts as changed if it has been written to."""
        with private.plain_tensors():
            for name, first in self.open.items():
                if first is not None and (tensor := self.tensors[name]) in self._hollow:
                    if first not in self._hollow or private.version(tensor) != self._stash[name]:
                        self.written.add(name)
                    self.open[name] = None
        self._stash.clear()
        return super().settle()


def _copy(front: Front, options: Options) -> tuple[Front, Options]:
    parts = [*front.root.modules(), *front.captured]
    with copying():
        drawn = blueprint.for_this_process((front, options), Tensors(front.root), parts)
        return drawn.build(lambda tensor: tensor.detach().to("meta" if tensor.is_meta else _CPU, copy=True))


def _explained(error: Exception, unit: str) -> PipelineError:
    who = unit if unit == "loss_fn" else f"Unit {unit}" if unit else "The model's forward, between its units,"
    if isinstance(error, ValuesNeeded):
        return ConfigError(
            f"{who} {error} on a tensor whose values an estimate does not have: it comes from the weights or from a "
            "meta tensor, or is very large. Give a real example, or do without the values, as torch.where does. "
            f"{_WAY_OUT}"
        )
    if isinstance(error, PipelineError):
        return ConfigError(str(error))
    return ConfigError(
        f"{who} failed in the estimate's pass over the model: {type(error).__name__}: {error}\n"
        f"Check that the example suits the model. {_WAY_OUT}"
    )
