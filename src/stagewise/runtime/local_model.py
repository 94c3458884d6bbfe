"""The model as one worker has it: the whole tree of modules, with data only for the tensors that the worker holds."""

import dataclasses
import re
import weakref
from collections.abc import Iterable

import torch
from torch import nn

from stagewise import private
from stagewise.model import experts, slicing
from stagewise.model.front import FrontEnd
from stagewise.model.state import absent
from stagewise.model.state.modes import Modes
from stagewise.model.state.tensors import Tensors
from stagewise.options import Options
from stagewise.parallel.context import ParallelContext
from stagewise.parallel.experts import ExpertExchange
from stagewise.parallel.placement import Holders, ParameterPlacement
from stagewise.parallel.shards import SplitParameters
from stagewise.parallel.sliced_layers import SlicedLayers
from stagewise.parallel.tensor_parallel import TensorParallel
from stagewise.plan.plan import Plan
from stagewise.plan.units import Size
from stagewise.runtime.autograd import output_layer
from stagewise.runtime.tracking.generators import Generators


class LocalModel:
    """A worker's model and its place among the workers. A change of plan leaves these fields as they are.

    `origins` names the rank that has built each tensor of a lazy layer. All other tensors are still to be loaded.
    """

    def __init__(
        self, front: FrontEnd, options: Options, context: ParallelContext, plan: Plan, origins: Holders
    ) -> None:
        self.front, self.context = front, context
        self.options = options
        """Only `Worker` replaces them, with the seed and the microbatch count of a checkpoint that it resumes."""
        self.tensors = Tensors(front.root)
        styles = slicing.styles(front.root, options.tensor_plan, context.tp_size)
        cuts = slicing.cuts(front.root, options.tensor_plan, context.tp_size)
        tensor_parallel = TensorParallel(context, self.tensors, cuts)
        self.sliced_layers = SlicedLayers(front.root, styles, tensor_parallel, context.tp_rank, context.tp_size)
        expert_cuts = dict.fromkeys(experts.divided_names(front.root, context.ep_size), 0)
        split_experts = SplitParameters(context.ep_group, self.tensors, expert_cuts)
        one_model = options.shares_model
        sparse_layers = (module for module in front.root.modules() if getattr(module, "sparse", None) is True)
        sparse = {name for module in sparse_layers for name in self.tensors.within(module)}
        placement = self.param_placement = ParameterPlacement(
            self.tensors, context, tensor_parallel, split_experts, options.shard, not options.copy, one_model, sparse
        )
        self.experts = ExpertExchange(front.root, placement, context)
        plan = dataclasses.replace(plan, grid=options.grid())
        placement.assign(placement.holders_under(plan) | origins, placement.owners_under(plan))
        self.built_lazily = bool(origins)
        self.modes = Modes(front.root, options.keep_eval)
        self.generators = Generators(front, options.loss_fn)
        self.tensors.generators = self.generators.current
        self.throwaways = weakref.WeakSet[nn.Module]()
        """The modules of the copies that planning and `verify` work on, which are freed when those are done."""
        self.constrained: set[str] = set()
        """On global rank 0, the parameters that a forward only clamps or the like. They need not be restored."""
        self.slices_logits = "colwise_gather_output" in styles.values()
        """Whether a sliced output layer's logits may stay sliced. That ends if the model turns out to keep them."""
        self._output_layer = output_layer.find(front, options)
        self._whole_logits: set[str] = set()
        """The goals for which the model has turned out to need its logits whole."""
        self._lazy_for: tuple[str, str] | None = None
        """The latest pass's goal and the output layer's weight, if that pass put the layer off."""
        lowers = placement.shard == "parameters" and options.precision and not options.compile
        self.lowered_weights = self._linear_weights() if lowers else set()
        """The names of the weights that ZeRO-3 gathers in autocast's dtype."""

    def lazy_output_layer(self, goal: str, unit: str | None) -> output_layer.OutputLayer | None:
        """Return what puts off the output layer, for when `unit` calls it in a pass with this goal, or None.

        Every worker calls this for each pass, so that all of them know what to give up if one must.
        """
        self._lazy_for = None
        names = self.tensors.within(self._output_layer)
        if self._output_layer is None or not names or unit is None or goal in self._whole_logits:
            return None
        self._lazy_for = goal, names[0]
        return output_layer.OutputLayer(self._output_layer, names[0], unit)

    def give_up_shortcut(self, name: str) -> bool:
        """Switch off the optimisation that has made a stage report its own weight `name` as absent.

        Three optimisations ask in that way for the pass to be repeated without them: gathering a ZeRO-3 weight only in
        autocast's dtype, putting off the output layer, and leaving tensor-parallel logits sliced. Return False if none
        of them was in use.
        """
        if name in self.lowered_weights:  # the same layer of the other blocks would be next
            self.lowered_weights = {other for other in self.lowered_weights if _pattern(other) != _pattern(name)}
            return True
        if self._lazy_for and self._lazy_for[1] == name:
            self._whole_logits.add(self._lazy_for[0])
            self._lazy_for = None
            return True
        had_sliced_logits, self.slices_logits = self.slices_logits, False
        return had_sliced_logits

    def _linear_weights(self) -> set[str]:
        """Return the names of the float32 parameters that are nothing but the weights of linear layers."""
        linear = (module for module in self.front.root.modules() if type(module).forward is nn.Linear.forward)
        tables = {id(private.parameter_table(module)) for module in linear}
        return {
            name
            for name, parameter in self.tensors.parameters.items()
            if parameter.dtype == torch.float32
            and absent.true_class(parameter) is nn.Parameter
            and all(id(table) in tables and key == "weight" for table, key in self.tensors.places[name])
        }

    def whole_sizes(self, names: Iterable[str]) -> dict[str, Size]:
        """Return the tensors' sizes as a plan counts them, which is before they are split among workers."""
        sizes, whole_shapes = self.tensors.sizes(names), self.param_placement.whole_shapes
        for name in sizes.keys() & whole_shapes:
            elements = whole_shapes[name].numel()
            sizes[name] = Size(elements, elements * self.tensors[name].element_size(), sizes[name].trained)
        return sizes

    def set_mode(self, training: bool) -> None:
        """Put the model in train or eval mode, except for the modules that are to stay in eval mode."""
        self.front.check_mode(training)
        self.modes.set(training)


def _pattern(name: str) -> str:
    return re.sub(r"\d+", "*", name)
