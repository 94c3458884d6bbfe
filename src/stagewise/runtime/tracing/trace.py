"""Record which operation made each tensor of a forward, and from which other tensors.

Autograd's graph is not enough, since it leaves out counts and masks.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stagewise import private
from stagewise.model.scope import LOSS_FN, Call, Scope
from stagewise.model.state import absent
from stagewise.runtime.tracing import means
from stagewise.runtime.tracing.samples import SMALL, Sample
from stagewise.runtime.tracing.watching import Line, Site, Watcher
from stagewise.values.nested import leaves, map_tensors, tensors_in

_CONVERSIONS = ("__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__")
_READS = frozenset(("item", "tolist", "numpy", "equal", "allclose", "is_nonzero", *_CONVERSIONS))
"""The functions that hand a tensor's values to Python."""


@dataclasses.dataclass(eq=False)
class Node:
    """A tensor at one moment of a forward. An in-place change gives the tensor a new node."""

    key: Hashable
    """An identifier that the corresponding tensor also has in forwards on other rows."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    sample: Sample | None
    derived: bool
    """Whether the tensor may depend on the model's weights, rather than on the batch alone."""
    origin: "Operation | None" = None
    path: str = ""
    """The tensor's path in the batch, if it is an argument."""
    weight: str = ""
    """The tensor's name in the model, if it is a parameter or a buffer."""
    version: int = 0
    """The tensor's version counter when the node was made."""


@dataclasses.dataclass(frozen=True)
class Blank:
    """A placeholder for a tensor of which only the shape and the dtype matter, as in `ones_like` or `view_as`."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclasses.dataclass(eq=False)
class Operation:
    """One recorded call of a torch function, or of a whole unit."""

    site: Site
    function: Callable[..., Any] | None
    """The function. It is None for a whole unit, and for an in-place change that was made through a view."""
    arguments: Any
    """The positional and the keyword arguments, with a `Node` or a `Blank` in place of each tensor."""
    inputs: list[Node]
    results: list[Node] = dataclasses.field(default_factory=list)
    unit: str = ""
    """The unit's name, if the operation stands for a call of a whole unit."""
    in_place: bool = False
    count: float | None = None
    """What the operation divides by, if it is one of torch's built-in means."""
    value: Any = None
    """The value that the operation handed to Python, if it is a read such as `item`."""
    custom: bool = False
    """Whether the operation ran within a custom autograd function, whose backward is written by hand."""
    checkpointed: bool = False
    """Whether the operation ran within an activation checkpoint, so that backward runs it again."""


class Tracer(Watcher):
    """Traces `loss_fn` and the code between units, and with `into_units` also the code within units.

    `weights` has the model's parameters and buffers by name. With `sampling`, each node keeps a `Sample` of its values.
    Where the code hands a tensor's value to Python, as `item` does, `reads` may give a value to use instead.
    """

    def __init__(
        self,
        scope: Scope,
        weights: Mapping[str, Tensor],
        into_units: bool = False,
        sampling: bool = True,
        reads: Mapping[Site, Any] | None = None,
    ) -> None:
        super().__init__(scope)
        self._into_units = into_units
        self._sampling = sampling
        self._answers = reads or {}
        self._weights = {id(tensor): name for name, tensor in weights.items()}
        # Tensors are looked up by storage and view rather than by identity, since the front ends give the code
        # between units other tensor objects than the operations returned.
        self._latest = WeakIdKeyDictionary()
        """For each storage, the most recent node of each of its views."""
        self._writers = WeakIdKeyDictionary()
        """For each storage, the nodes that in-place operations on it have made."""
        self.nodes: dict[Hashable, Node] = {}
        self.operations: dict[Site, Operation] = {}
        self.units: dict[str, list[Node]] = {}
        """The tensors in each unit's result, in the order in which the units ran."""
        self.losses: list[tuple[str, Node]] = []
        """Each term of the loss, after the place where it was added."""
        self.metrics: list[Node] = []
        self.reads: list[Operation] = []
        """The operations that handed a tensor's values to Python."""
        self.output: Any = None
        """The model's output, if it is small or the units are traced too."""
        self.outputs: list[Node] = []

    def __del__(self) -> None:
        """Break the reference cycles between nodes and operations, which would keep the samples alive."""
        for node in self.nodes.values():
            node.origin = None

    def begin(self, arguments: Mapping[str, Any]) -> None:
        with private.plain_tensors():
            for path, leaf in arguments.items():
                if isinstance(leaf, Tensor):
                    self._add(leaf, path, derived=False).path = path

    def end(self, output: Any) -> None:
        with private.plain_tensors():
            if self._into_units or sum(map(Tensor.numel, tensors_in(output))) <= SMALL:
                self.output = output
            self.outputs = [self.node_of(tensor, ("output", index)) for index, tensor in enumerate(tensors_in(output))]

    def watches(self, place: str) -> bool:
        return self._into_units or place == LOSS_FN or self.scope.outer

    def run_unit(self, name: str, layer: Any, call: Call, run: Callable[[], Any]) -> Any:
        if name == LOSS_FN:
            return super().run_unit(name, layer, call, run)
        site = Site(Line(name, "the unit", ""), 0)
        with private.plain_tensors():
            inputs = [self.node_of(tensor, (site, "input", index)) for index, tensor in enumerate(tensors_in(call))]
        result = super().run_unit(name, layer, call, run)
        operation = self.operations[site] = Operation(site, None, None, inputs, unit=name)
        with private.plain_tensors():
            for index, tensor in enumerate(tensors_in(result)):
                node = self._known(tensor) or self._add(tensor, (name, index), derived=True, origin=operation)
                operation.results.append(node)
        self.units[name] = operation.results
        return result

    def add_loss(self, loss: Tensor) -> bool:
        with private.plain_tensors():
            self.losses.append((self.scope.place, self.node_of(loss, ("loss", len(self.losses)))))
        return True

    def log_metric(self, value: Tensor | float) -> bool:
        if isinstance(value, Tensor):
            with private.plain_tensors():
                self.metrics.append(self.node_of(value, ("metric", len(self.metrics))))
        return True

    def apply(self, site: Site, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with private.plain_tensors():
            operation = self._operation(site, function, args, kwargs)
            tensors = tensors_in((args, kwargs))
            versions = [private.version(tensor) for tensor in tensors]
            if self._sampling and tensors and means.reduction_of(function, args, kwargs) in ("mean", "batchmean"):
                operation.count = float(means.count_of(function, args, kwargs))
        result = function(*args, **kwargs)
        if site.line.function in _READS:
            result = operation.value = self._answers.get(site, result)
            self.reads.append(operation)
            return result
        with private.plain_tensors():
            for tensor in tensors:
                self._sample_constant(tensor)
            changed = [
                tensor for tensor, version in zip(tensors, versions, strict=True) if private.version(tensor) != version
            ]
            changed = [tensor for tensor in changed if id(tensor) not in self._weights]
            operation.in_place = bool(changed)
            derived = any(node.derived for node in operation.inputs)
            for index, tensor in enumerate(changed or tensors_in(result)):
                if id(tensor) not in self._weights:
                    operation.results.append(self._add(tensor, (site, index), derived, operation))
            for tensor, node in zip(changed, operation.results, strict=False):
                self._writers.setdefault(_memory(tensor), []).append(node)
        return result

    def node_of(self, tensor: Tensor, key: Hashable) -> Node:
        """Return the tensor's node. If the trace did not see the tensor being made, add a node under `key`."""
        if name := self._weights.get(id(tensor)):
            node = Node(name, tuple(tensor.shape), tensor.dtype, None, tensor.requires_grad, weight=name)
            return self.nodes.setdefault(name, node)
        if known := self._known(tensor):
            return known
        earlier = self._latest.get(_memory(tensor), {}).get(_view(tensor))
        writers = self._writers.get(_memory(tensor), [])
        if earlier is None or not writers:
            return self._add(tensor, key, derived=tensor.requires_grad or earlier is not None)
        # The tensor has been changed through another view of its storage.
        inputs = [earlier, *writers]
        change = Operation(Site(writers[-1].origin.site.line, -1), None, None, inputs)
        change.results.append(self._add(tensor, key, any(node.derived for node in inputs), change))
        return change.results[0]

    def _operation(self, site: Site, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Operation:
        """Record a call that is about to run, with nodes in place of its tensors."""
        inputs: list[Node] = []

        def node(tensor: Tensor) -> Node:
            inputs.append(self.node_of(tensor, (site, "input", len(inputs))))
            return inputs[-1]

        index = _blank_position(site.line.function)
        if index is not None and index < len(args) and isinstance(args[index], Tensor):
            args = (*args[:index], Blank(tuple(args[index].shape), args[index].dtype), *args[index + 1 :])
        operation = self.operations[site] = Operation(
            site,
            function,
            map_tensors(node, (args, kwargs)),
            inputs,
            custom=private.in_custom_function(),
            checkpointed=bool(private.checkpoint_region()),
        )
        return operation

    def _sample_constant(self, tensor: Tensor) -> None:
        """Sample a small frozen weight or buffer, such as class weights.

        This must follow the operation, since a weight that another rank holds is fetched only when it is used.
        """
        node = self.nodes.get(self._weights.get(id(tensor)))
        if not self._sampling or node is None or node.sample or node.derived:
            return
        if tensor.numel() <= SMALL and not absent.is_absent(tensor):
            node.sample = Sample(tensor)

    def _known(self, tensor: Tensor) -> Node | None:
        """Return the tensor's node, unless it has none or has been changed in place since."""
        latest = self._latest.get(_memory(tensor), {}).get(_view(tensor))
        return latest if latest and latest.version == private.version(tensor) else None

    def _add(self, tensor: Tensor, key: Hashable, derived: bool, origin: Operation | None = None) -> Node:
        sample = None
        if self._sampling and not (tensor.is_nested or tensor.is_meta or absent.is_absent(tensor)):
            sample = Sample(tensor)
        shape = () if tensor.is_nested else tuple(tensor.shape)
        node = self.nodes[key] = Node(
            key, shape, tensor.dtype, sample, derived, origin, version=private.version(tensor)
        )
        self._latest.setdefault(_memory(tensor), {})[_view(tensor)] = node
        return node


def ancestors(roots: Iterable[Node], stops_at: Callable[[Node], bool]) -> Iterator[Node]:
    """Yield the roots and the nodes that they were computed from, each after its inputs.

    A node for which `stops_at` is true is yielded, but its inputs are not followed.
    """
    seen: set[Node] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, expanded = pending.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            if node.origin and not stops_at(node):
                pending += [(parent, False) for parent in reversed(node.origin.inputs)]


def plain_values(operation: Operation) -> list[Any]:
    """Return the leaves of an operation's arguments. `Sums.numbers` refers to them by their index in this list."""
    return [leaf for _, leaf in leaves(operation.arguments)]


def _blank_position(function: str) -> int | None:
    """Return the position of the argument that supplies only a shape or a dtype, judging by the function's name."""
    if function.startswith("new_") or function.endswith("_like"):
        return 0
    if function == "to" or function.endswith("_as"):
        return 1
    return None


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not private.is_wrapped(tensor)


def _memory(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if _is_dense(tensor) else tensor


def _view(tensor: Tensor) -> Hashable:
    """Return a key that tells apart the views of one storage."""
    if not _is_dense(tensor):
        return None
    # A view of the same shape may have other strides along the dimensions of size 1.
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.storage_offset(), tuple(tensor.shape), strides, tensor.dtype, tensor.requires_grad
