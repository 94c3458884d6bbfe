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
from stagewise.model.front import FrontEnd
from stagewise.model.layers import ListFrontEnd
from stagewise.model.scope import LOSS_FN, Call, describe_place
from stagewise.runtime.autograd.unused import walk_graph
from stagewise.runtime.engine.step import Goal
from stagewise.runtime.rank import RankState
from stagewise.runtime.surveying.failures import MayFail
from stagewise.runtime.surveying.hidden_state import HiddenState
from stagewise.runtime.surveying.remote_weights import Borrow, RemoteWeights, throwaway_copy
from stagewise.runtime.surveying.survey import Survey
from stagewise.runtime.tracing.no_randomness import NoRandomness
from stagewise.runtime.tracing.samples import SMALL, Sample
from stagewise.runtime.tracing.trace import Tracer
from stagewise.runtime.tracing.watching import Site
from stagewise.runtime.tracking.variables import explore
from stagewise.values.nested import map_tensors, tensors_in

_LARGEST_SCALED = 2**20  # elements; a larger weight is not copied merely to perturb it
_ALTERS_BACKWARD = frozenset(("detach", "data", "no_grad", "register_hook", "apply"))
"""The names through which code can make a backward differ from the derivative of its forward."""


class ProbeTracer(Tracer):
    """Traces a forward, and also looks for what a trace does not show: batch norm, and backwards that are unusual."""

    batch_norm = ""
    """The first place where batch norm has run in train mode."""
    adds_gradient = ""
    """The first unit whose backward adds a gradient of its own, as the custom functions of some routers do.

    A microbatch's share of the loss does not scale such a gradient, so it would count in full for every microbatch.
    """
    gradients: dict[str, dict[int, Sample]] | None = None
    """Set this to a dict to get, for each unit, the gradients of its inputs and small weights for a made-up loss."""

    def note_batch_norm(self) -> bool:
        """Note a batch norm in train mode, and return whether it should use fixed statistics. See `NoRandomness`."""
        if self.scope.place == LOSS_FN:
            return False
        self.batch_norm = self.batch_norm or describe_place(self.scope.place)
        return True

    def run_unit(self, name: str, layer: Any, call: Call, run: Callable[[], Any]) -> Any:
        with private.plain_tensors():
            earlier_nodes = {tensor.grad_fn for tensor in tensors_in(call)}
        result = super().run_unit(name, layer, call, run)
        # A batch norm with fixed statistics has not saved what its backward would read.
        if name != LOSS_FN and not (self.adds_gradient or self.batch_norm or private.checkpoint_region()):
            with private.plain_tensors():
                if _adds_gradient(tensors_in(result), earlier_nodes):
                    self.adds_gradient = name
                if self.gradients is not None:
                    weights = layer.parameters() if isinstance(layer, torch.nn.Module) else ()
                    small = [weight for weight in weights if weight.numel() <= SMALL]
                    self.gradients[name] = _sample_gradients(tensors_in(result), [*tensors_in(call), *small])
        return result


@dataclasses.dataclass
class Forward:
    """What one forward of the probe has shown."""

    trace: ProbeTracer
    error: str = ""
    """Where and how the forward has failed, if it has."""
    failed_in_unit: bool = False
    """Whether it has failed within a unit, and not in outer code or in the loss."""
    has_loss: bool = False
    seeds_python_rng: bool = False
    """Whether the model has drawn from Python's or NumPy's generator, whose draws cannot be made constant."""
    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The values afterwards of the tensors that the forward has changed, and of the modules' plain numbers."""


class Forwards:
    """Runs the probe's forwards on rank 0, with dropout and other random operations made constant.

    Unless `with_loss` is set, the loss is computed only if the batch has what that takes. With `loss_alone`, the model
    is replaced by the identity, so that a batch's one argument stands for the model's output.
    """

    def __init__(self, rank: RankState, borrow: Borrow, goal: Goal, with_loss: bool, loss_alone: bool = False) -> None:
        self.rank, self.model = rank, rank.model
        self.borrow, self.goal, self.with_loss, self.loss_alone = borrow, goal, with_loss, loss_alone
        self.wants_loss = True
        """Whether to compute the loss if the batch has what that takes."""
        self.autocast = False
        """Whether the `precision` option applies. Its rounding would hide a small fault, so it is a last resort."""
        self._hidden_state: HiddenState | None = None
        self._checks_gradients = goal == "gradients" and not loss_alone and _may_alter_backward(rank.model.front)

    def run(self, batch: Batch, into_units: bool = False, reads: Mapping[Site, Any] | None = None) -> Forward:
        """Trace a forward on a new copy of the model. See `Tracer` for `into_units` and `reads`."""
        with self.survey() as survey:
            return self.run_on(survey, batch, into_units, reads)

    def run_on(
        self, survey: Survey, batch: Batch, into_units: bool = False, reads: Mapping[Site, Any] | None = None
    ) -> Forward:
        """Trace the survey's forward. If the model fails, the result says so, and nothing is raised."""
        trace = survey.observer = ProbeTracer(survey, survey.weights.tensors, into_units, reads=reads)
        trace.gradients = {} if self._checks_gradients else None
        forward = Forward(trace)
        try:
            with NoRandomness(trace.note_batch_norm):
                result = survey.run(batch, self.goal, self.with_loss)
            forward.has_loss, forward.seeds_python_rng = result.has_loss, result.seeds_python_rng
        except RankLost:
            raise
        except Exception as error:  # the rows may not suit the model, which is what the probe is there to find out
            where = describe_place(survey.unit or survey.place)
            forward.error = f"{where} fails on {batch.rows} rows ({type(error).__name__}: {error})".splitlines()[0]
            forward.failed_in_unit = survey.unit not in ("", LOSS_FN)
        with private.plain_tensors():
            written = {name: survey.weights.tensors[name] for name in survey.weights.written}
            forward.state = {name: tensor.detach().clone() for name, tensor in written.items() if tensor is not None}
        forward.state |= numbers_of(survey.front)
        return forward

    @contextlib.contextmanager
    def survey(self) -> Iterator[Survey]:
        """Yield a survey of a new copy of the model, and afterwards undo the copy's changes to shared globals."""
        front, options = throwaway_copy(self.model)
        remote_weights = RemoteWeights(front.root, self.borrow_perturbed, self.model.context.device)
        self._hidden_state = self._hidden_state or HiddenState(front, options.loss_fn)
        with self._hidden_state.restoring(in_full=True), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the warnings would be about rows that the user never passed
            yield Survey(
                ListFrontEnd([_identity]) if self.loss_alone else front,
                options,
                self.rank.rng_key(),
                remote_weights,
                autocast=self.autocast,
                wants_loss=self.wants_loss,
            )

    def borrow_perturbed(self, name: str) -> Tensor:
        """Borrow a weight, and change it as some training might.

        A fresh model may equal its reference model, or have a branch that is multiplied by zero, and so hide a fault.
        """
        tensor = self.borrow(name)
        parameter = self.model.tensors.parameters.get(name)
        is_dense_float = type(tensor) is Tensor and tensor.layout == torch.strided and tensor.is_floating_point()
        if parameter is None or not (parameter.requires_grad and is_dense_float and tensor.numel()):
            return tensor
        with private.no_dispatch_modes():
            if tensor.flatten()[:: tensor.numel() // 509 + 1].abs().max() < 1e-3:
                generator = torch.Generator(tensor.device).manual_seed(0)
                return torch.empty_like(tensor).normal_(0, 0.1, generator=generator)
            return tensor * 1.03 if tensor.numel() <= _LARGEST_SCALED else tensor


def numbers_of(front: FrontEnd) -> dict[str, Any]:
    """Return the plain numbers among the modules' attributes, by their paths."""
    return {
        f"{path}.{key}".lstrip("."): value
        for path, module in front.root.named_modules()
        for key, value in vars(module).items()
        if type(value) in (int, float)
    }


def _identity(output: Any) -> Any:
    return map_tensors(torch.clone, output)


def _may_alter_backward(front: FrontEnd) -> bool:
    """Return whether the user's own code has any means to make a backward differ from its forward's derivative."""
    if any(any(private.hook_tables(module)[2:4]) for module in front.root.modules()):  # backward hooks
        return True
    _, codes = explore(front.root, front.layers().values())
    users_code = (code for code in codes if not is_installed(code.co_filename))
    return any(not _ALTERS_BACKWARD.isdisjoint(names_of(code).read) for code in users_code)


def _sample_gradients(results: list[Tensor], inputs: list[Tensor]) -> dict[int, Sample]:
    """Return the inputs' gradients, by position, for a made-up loss that is a sum over the results' elements."""
    results = [result for result in results if result.grad_fn is not None and result.layout == torch.strided]
    # The others are not counted, since a mask may be there for some rows and be None for others.
    wanted = dict(enumerate(tensor for tensor in inputs if tensor.requires_grad))
    gradients: dict[int, Tensor | None] = {}
    if results and wanted:
        # The graph may lead through an earlier unit or a reentrant checkpoint, or a hook may need the real backward.
        with MayFail("A unit's backward cannot run by itself, so the probe does not check it for mixed rows"):
            seeds = [result.detach().cos() for result in results]
            grads = torch.autograd.grad(results, list(wanted.values()), seeds, retain_graph=True, allow_unused=True)
            gradients = dict(zip(wanted, grads, strict=True))
    return {index: Sample(gradient) for index, gradient in gradients.items() if gradient is not None}


def _adds_gradient(results: list[Tensor], earlier_nodes: set[Any]) -> bool:
    """Return whether a custom autograd function after `earlier_nodes` turns a gradient of zero into another one."""
    results = [result for result in results if result.grad_fn is not None]
    nodes = walk_graph([result.grad_fn for result in results], visited=set(earlier_nodes))
    custom = [node for node in nodes if isinstance(node, BackwardCFunction)]
    edges = [GradientEdge(*edge) for node in custom for edge in node.next_functions if edge[0] is not None]
    if edges:
        # A reentrant checkpoint, for example, does not support `autograd.grad`.
        with MayFail("A custom function's backward cannot run by itself, so it is taken as ordinary", RuntimeError):
            zeros = [torch.zeros_like(result) for result in results]
            gradients = torch.autograd.grad(results, edges, zeros, retain_graph=True, allow_unused=True)
            return any(gradient is not None and gradient.to_dense().nan_to_num().any() for gradient in gradients)
    return False
