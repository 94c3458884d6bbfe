"""Run a few rows through throwaway copies of the model, and trace them."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from stagewise import private
from stagewise.batch.arguments import Batch
from stagewise.errors import RankLost
from stagewise.model.code import is_installed, names_of
from stagewise.model.front import Front
from stagewise.model.layers import Layers
from stagewise.model.scope import LOSS_FN, Call, describe_place
from stagewise.model.state.tensors import Tensors
from stagewise.options import Options
from stagewise.runtime.engine.step import Goal
from stagewise.runtime.rank import RankState
from stagewise.runtime.surveying.hidden_state import HiddenState
from stagewise.runtime.surveying.remote_weights import Borrow, RemoteWeights, throwaway_copy
from stagewise.runtime.surveying.survey import Survey
from stagewise.runtime.tracing.samples import SMALL, Sample
from stagewise.runtime.tracing.stillness import Stillness
from stagewise.runtime.tracing.trace import Tracer
from stagewise.runtime.tracing.watching import Site
from stagewise.runtime.tracking.variables import explore
from stagewise.values.nested import map_tensors, tensors_in

_NUDGED = 2**20  # elements
_STEERING = frozenset(("detach", "data", "no_grad", "register_hook", "apply"))


@dataclasses.dataclass
class Forward:
    """What one forward of the probe has shown."""

    trace: Tracer
    error: str = ""
    """Where and how it failed, if it did."""
    failed_in_unit: bool = False
    has_loss: bool = False
    batch_norm: str = ""
    """The first place where batch norm ran in train mode."""
    adds_gradient: str = ""
    """The first unit whose backward adds a gradient of its own."""
    gradients: dict[str, dict[int, Sample]] = dataclasses.field(default_factory=dict)
    """If the model's code may steer backward: for each unit, those of its inputs and weights for a made-up loss."""
    beyond_torch: bool = False
    """Whether it drew from Python's or NumPy's generator, which cannot be held still."""
    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The buffers that it has changed and the modules' plain numbers, afterwards."""


@dataclasses.dataclass
class Copy:
    front: Front
    options: Options
    remote_weights: RemoteWeights


class _CheckingBackward(Tracer):
    """Also finds a unit whose backward adds a gradient of its own, as some routers' custom functions do.

    No weight of a microbatch scales such a gradient, so it would count once for each of them.
    """

    adds_gradient = ""
    has_batch_norm = False
    """Its forward has then been replaced, and has not saved what its backward would read."""
    gradients: dict[str, dict[int, Sample]] | None = None
    """They are found only if this is set."""

    def run_unit(self, name: str, layer: Any, call: Call, run: Callable[[], Any]) -> Any:
        with private.plain_tensors():
            earlier = {tensor.grad_fn for tensor in tensors_in(call)}
        result = super().run_unit(name, layer, call, run)
        if name != LOSS_FN and not (self.adds_gradient or self.has_batch_norm or private.checkpoint_region()):
            with private.plain_tensors():
                if _has_gradient_from_nothing(tensors_in(result), earlier):
                    self.adds_gradient = name
                if self.gradients is not None:
                    weights = layer.parameters() if isinstance(layer, torch.nn.Module) else ()
                    small = [weight for weight in weights if weight.numel() <= SMALL]
                    self.gradients[name] = _gradients(tensors_in(result), [*tensors_in(call), *small])
        return result


def _gradients(results: list[Tensor], inputs: list[Tensor]) -> dict[int, Sample]:
    """Return, by position, the inputs' gradients for a loss that is a sum over the results' elements."""
    results = [result for result in results if result.grad_fn is not None and result.layout == torch.strided]
    wanted = {at: tensor for at, tensor in enumerate(inputs) if tensor.requires_grad}
    if not (results and wanted):
        return {}
    try:
        seeds = [result.detach().cos() for result in results]
        found = torch.autograd.grad(results, list(wanted.values()), seeds, retain_graph=True, allow_unused=True)
    except RankLost:
        raise
    except Exception:  # it may lead through an earlier unit or a reentrant checkpoint, or a hook may need the real one
        return {}
    with private.no_dispatch_modes():
        return {at: Sample(gradient) for at, gradient in zip(wanted, found, strict=True) if gradient is not None}


def _may_steer_backward(front: Front) -> bool:
    """Return whether the user's own code has any means to make a gradient other than its forward's."""
    if any(any(private.hook_tables(module)[2:4]) for module in front.root.modules()):
        return True
    _, codes = explore(front.root, front.layers().values())
    return any(not _STEERING.isdisjoint(names_of(code).read) for code in codes if not is_installed(code.co_filename))


def _has_gradient_from_nothing(results: list[Tensor], earlier: set[Any]) -> bool:
    """Return whether a custom function in the graph since `earlier` turns a gradient of zero into another."""
    results = [result for result in results if result.grad_fn is not None]
    left, seen, inputs = [result.grad_fn for result in results], {None, *earlier}, []
    while left:
        node: Any = left.pop()
        if node not in seen:
            seen.add(node)
            left += [following for following, _ in node.next_functions]
            if isinstance(node, BackwardCFunction):
                inputs += [GradientEdge(*edge) for edge in node.next_functions if edge[0] is not None]
    if not inputs:
        return False
    try:
        zeros = [torch.zeros_like(result) for result in results]
        gradients = torch.autograd.grad(results, inputs, zeros, retain_graph=True, allow_unused=True)
    except RuntimeError:  # a reentrant checkpoint, for one, has no such backward
        return False
    return any(gradient is not None and gradient.to_dense().nan_to_num().any() for gradient in gradients)


class Forwards:
    """Unless `with_loss`, the loss is computed only if the batch allows. `loss_alone` leaves the model out."""

    def __init__(self, rank: RankState, borrow: Borrow, goal: Goal, with_loss: bool, loss_alone: bool = False) -> None:
        self.rank, self.borrow, self.goal, self.with_loss = rank, borrow, goal, with_loss
        self.loss_alone = loss_alone
        self.computes_loss = True
        self.mixed = False
        """Whether `precision` applies. Its rounding would hide a small fault, so it does only if it must."""
        self._hidden: HiddenState | None = None
        self._steers = goal == "gradients" and not loss_alone and _may_steer_backward(rank.model.front)

    def run(self, batch: Batch, into_units: bool = False, reads: Mapping[Site, Any] | None = None) -> Forward:
        with self.copy() as copy:
            return self.run_on(copy, batch, into_units, reads)

    def run_on(
        self, copy: Copy, batch: Batch, into_units: bool = False, reads: Mapping[Site, Any] | None = None
    ) -> Forward:
        survey = self.survey(copy)
        trace = survey.observer = _CheckingBackward(survey, copy.remote_weights.tensors, into_units, reads=reads)
        forward = Forward(trace)
        if self._steers:
            trace.gradients = forward.gradients

        def at_batch_norm() -> bool:
            if survey.place != LOSS_FN:
                trace.has_batch_norm = True
                forward.batch_norm = forward.batch_norm or describe_place(survey.place)
            return survey.place != LOSS_FN

        try:
            with Stillness(at_batch_norm):
                facts = survey.run(batch, self.goal, self.with_loss)
            forward.has_loss, forward.beyond_torch = facts.has_loss, facts.beyond_torch
        except RankLost:
            raise
        except Exception as error:  # the rows may not suit the model, which is what the probe is there to find out
            where = describe_place(survey.unit or survey.place)
            forward.error = f"{where} fails on {batch.rows} rows ({type(error).__name__}: {error})".splitlines()[0]
            forward.failed_in_unit = survey.unit not in ("", LOSS_FN)
        with private.plain_tensors():
            written = {name: copy.remote_weights.tensors[name] for name in copy.remote_weights.written}
            forward.state = {name: tensor.detach().clone() for name, tensor in written.items() if tensor is not None}
        forward.state |= numbers_of(copy.front)
        forward.adds_gradient = trace.adds_gradient
        return forward

    def survey(self, copy: Copy) -> Survey:
        survey = Survey(copy.front, copy.options, self.rank.rng_key(), copy.remote_weights)
        survey.mixed, survey.computes_loss = self.mixed, self.computes_loss
        return survey

    @contextlib.contextmanager
    def copy(self) -> Iterator[Copy]:
        """Make a copy of the model. What it does to the globals that it shares with the original is undone."""
        front, options = throwaway_copy(self.rank.model)
        remote_weights = RemoteWeights(Tensors(front.root), self._nudged, self.rank.context.device)
        self._hidden = self._hidden or HiddenState(front, options.loss_fn)
        with self._hidden.unchanged(in_full=True), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they are about rows that the user never passed
            yield Copy(Layers([_copied]) if self.loss_alone else front, options, remote_weights)

    def _nudged(self, name: str) -> Tensor:
        """Borrow a weight as it might be after some training.

        At first a model may equal its reference, or have a branch that is multiplied by zero, and show nothing.
        """
        tensor, parameter = self.borrow(name), self.rank.model.tensors.parameters.get(name)
        if parameter is None or not (parameter.requires_grad and tensor.is_floating_point() and tensor.numel()):
            return tensor
        if type(tensor) is not Tensor or tensor.layout != torch.strided:
            return tensor
        with private.no_dispatch_modes():
            if tensor.flatten()[:: tensor.numel() // 509 + 1].abs().max() < 1e-3:
                generator = torch.Generator(tensor.device).manual_seed(0)
                return torch.empty_like(tensor).normal_(0, 0.1, generator=generator)
            return tensor * 1.03 if tensor.numel() <= _NUDGED else tensor


def numbers_of(front: Front) -> dict[str, Any]:
    """Return the plain numbers among the modules' attributes, by their paths."""
    return {
        f"{path}.{key}".lstrip("."): value
        for path, module in front.root.named_modules()
        for key, value in vars(module).items()
        if type(value) in (int, float)
    }


def _copied(output: Any) -> Any:
    return map_tensors(torch.clone, output)
