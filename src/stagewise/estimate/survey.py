"""Run planning's survey on a copy of the model whose weights are hollow."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stagewise import private
from stagewise.batch.arguments import Batch
from stagewise.errors import ConfigError, PipelineError
from stagewise.estimate.counts import CountedCosts
from stagewise.estimate.hardware import Hardware
from stagewise.estimate.hollow import Hollow, ValuesNeeded
from stagewise.estimate.kernels import GpuKernels
from stagewise.estimate.operations import OperationCounter
from stagewise.launch.base import weightless_copies
from stagewise.model import huggingface, lazy_ties, randomness
from stagewise.model.front import FrontEnd
from stagewise.model.randomness import RngKey
from stagewise.model.scope import LOSS_FN
from stagewise.model.state import absent
from stagewise.model.state.modes import Modes
from stagewise.model.state.tensors import Tensors
from stagewise.options import Options
from stagewise.private import bitsandbytes
from stagewise.runtime.surveying.hidden_state import HiddenState
from stagewise.runtime.surveying.remote_weights import RemoteWeights
from stagewise.runtime.surveying.survey import Survey, SurveyResult

_CPU = torch.device("cpu")
_WAY_OUT = "Failing that, sw.Pipeline(model, example=...) plans with real values, on ranks that can hold the model."


def with_lazy_built(front: FrontEnd, options: Options) -> tuple[FrontEnd, Options]:
    """Return the model if it has no lazy layers, and otherwise a copy in which they are built on the meta device."""
    if not front.lazy():
        return front, options
    front, options = _copy(front, options)
    with torch.device("meta"), randomness.preserved([_CPU]):
        layers = {lazy: lazy.factory() for lazy in dict.fromkeys(front.lazy().values())}
    eager, ties = list(front.root.parameters()), []
    for name, lazy in front.lazy().items():
        front.built(name, layers[lazy])
        ties.append(lazy_ties.declared(name, lazy, layers[lazy], eager))
    lazy_ties.unite(front.root, ties)
    return front, options


class HollowSurvey:
    """Surveys a model for the described `devices`, one for each rank. The units' costs are those on the first."""

    def __init__(self, front: FrontEnd, options: Options, devices: Sequence[Hardware]) -> None:
        self._front, self._options, self._devices = front, options, devices
        self._hollow = Hollow()
        bitsandbytes.register_flops()
        self.speeds: tuple[float, ...] = ()
        """Each rank's speed relative to the first's, as the latest run has found."""

    def run(self, sample: Batch, microbatches: int) -> SurveyResult:
        """Survey a new copy of the model on one microbatch, in a step that has `microbatches` of them."""
        with torch.inference_mode(False), _CPU, randomness.preserved([_CPU]), self._hollow:
            front, options = _copy(self._front, self._options)
            huggingface.register(front.root)
            Modes(front.root, options.keep_eval).set(training=True)
            weights = _HollowWeights(front.root, Tensors(self._front.root), self._hollow)
            counter = OperationCounter()
            kernels = GpuKernels(self._hollow, counter)
            costs = CountedCosts(
                front.root, weights, microbatches, options.expert_parallel, counter, kernels, self._devices[0]
            )
            survey = Survey(front, options, RngKey((0,), _CPU), weights, costs, costs.around_unit)
            # Without values, no change of Python state can be shown to bar a cut, so the real pipeline checks that.
            # Given no results to compare, `bar_cuts` only marks the stateful units and puts the state back.
            hidden_state = HiddenState(front, options.loss_fn)
            try:
                with counter, kernels:
                    result = survey.run(sample, "gradients", with_loss=False)
            except Exception as error:
                hidden_state.bar_cuts([], [], lambda _: [])
                raise _config_error(error, survey.unit) from error
            units = front.link(hidden_state.bar_cuts(result.units, [], lambda _: []))
        speeds = {device: costs.speed(device) for device in set(self._devices)}
        self.speeds = tuple(speeds[device] for device in self._devices)
        return result._replace(units=units)


class _HollowWeights(RemoteWeights):
    """Lends the copy hollow parameters, and buffers that have their real values if the model has those."""

    def __init__(self, root: nn.Module, originals: Tensors, hollow: Hollow) -> None:
        def borrow(name: str) -> Tensor:
            if name in originals.parameters or absent.is_absent(originals[name]):
                return hollow.empty(self.tensors[name].shape, self.tensors[name].dtype)  # it may be packed
            return originals[name].detach().to(_CPU, copy=True)

        super().__init__(root, borrow, _CPU)
        self._hollow = hollow

    def _fingerprint(self, name: str) -> Tensor | None:
        """Hollow values cannot be compared, so such a tensor counts as changed if it has been written to."""
        tensor = self.tensors[name]
        if tensor not in self._hollow:
            return super()._fingerprint(name)
        with private.no_dispatch_modes():
            return torch.tensor(private.version(tensor), device="cpu")


def _copy(front: FrontEnd, options: Options) -> tuple[FrontEnd, Options]:
    """Copy the model without its weights. Its other tensors go to the CPU, unless they are on the meta device."""
    return weightless_copies(front, options, [lambda t: t.detach().to("meta" if t.is_meta else _CPU, copy=True)])[0]


def _config_error(error: Exception, unit: str) -> ConfigError:
    """Return the error for the user, for an exception that the model has raised in `unit`."""
    who = "The model's forward, between its units,"
    if unit:
        who = unit if unit == LOSS_FN else f"Unit {unit}"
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
