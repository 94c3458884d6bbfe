"""Record which operation made each tensor of a forward, from which others.

Autograd's graph will not do, since counts and masks have no place in it.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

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
    """A tensor as it was at one moment."""

    key: Hashable
    """It is the same for this tensor's counterparts in forwards on other rows."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    sample: Sample | None
    derived: bool
    """Whether it may depend on the model's weights."""
    origin: "Operation | None" = None
    path: str = ""
    """Its name in the batch, if it is an argument."""
    weight: str = ""
    """Its name in the model, if it is a parameter or a buffer."""


@dataclasses.dataclass(frozen=True)
class Blank:
    """An argument of which only the shape and the dtype are used, as by `ones_like` or `view_as`."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclasses.dataclass(eq=False)
class Operation:
    site: Site
    function: Callable[..., Any] | None
    """It is None for a unit that was not looked into, and for a change that was made through a view."""
    arguments: Any
    """The positional and the keyword arguments, with a `Node` or a `Blank` in place of each tensor."""
    inputs: list[Node]
    results: list[Node] = dataclasses.field(default_factory=list)
    unit: str = ""
    """The unit whose whole call this stands for."""
    in_place: bool = False
    count: float | None = None
    """What it divides by, if it is one of torch's own means."""
    value: Any = None
    """What it handed to Python, if it is a read such as `item`."""
    custom: bool = False
    """Whether it ran within a custom autograd function, whose backward is written by hand."""
    checkpointed: bool = False


class _Latest(NamedTuple):
    node: Node
    version: int


class Tracer(Watcher):
    """Traces the outer code and `loss_fn`, and with `into_units` the units too.

    `reads` has the answers to give in place of the real ones where the code hands a tensor's value to Python.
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
        self._into_units, self._sampling, self._answers = into_units, sampling, reads or {}
        self._weights = {id(tensor): name for name, tensor in weights.items()}
        # By storage and view, since the front ends hand the outer code other objects than the operations return.
        self._latest = WeakIdKeyDictionary()
        self._writers = WeakIdKeyDictionary()
        self.nodes: dict[Hashable, Node] = {}
        self.operations: dict[Site, Operation] = {}
        self.units: dict[str, list[Node]] = {}
        """The tensors in each unit's result, in the order in which the units ran."""
        self.losses: list[tuple[str, Node]] = []
        """Each with the place where it was added."""
        self.metrics: list[Node] = []
        self.reads: list[Operation] = []
        self.output: Any = None
        self.outputs: list[Node] = []
        self.dtypes: set[torch.dtype] = set()

    def __del__(self) -> None:
        """Unlink the nodes from their operations, which list them, since the cycles would keep the samples."""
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
            self.outputs = [self.node_of(tensor, ("output", at)) for at, tensor in enumerate(tensors_in(output))]

    def watches(self, place: str) -> bool:
        return self._into_units or place == LOSS_FN or self.scope.outer

    def run_unit(self, name: str, layer: Any, call: Call, run: Callable[[], Any]) -> Any:
        if name == LOSS_FN:
            return super().run_unit(name, layer, call, run)
        site = Site(Line(name, "the unit", ""), 0)
        with private.plain_tensors():
            given = tensors_in(call)
            inputs = [self.node_of(tensor, (site, "input", at)) for at, tensor in enumerate(given)]
        result = super().run_unit(name, layer, call, run)
        operation = self.operations[site] = Operation(site, None, None, inputs, unit=name)
        with private.plain_tensors():
            for at, tensor in enumerate(tensors_in(result)):
                node = self._known(tensor)
                if node is None:
                    node = self._add(tensor, (name, at), derived=True, origin=operation)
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
            if self._sampling and tensors and means.is_mean(function, args, kwargs):
                operation.count = float(means.count_of(function, args, kwargs))
        result = function(*args, **kwargs)
        if site.line.function in _READS:
            result = operation.value = self._answers.get(site, result)
            self.reads.append(operation)
            return result
        with private.plain_tensors():
            for tensor in tensors:
                self._sample_constant(tensor)
            changed = [t for t, version in zip(tensors, versions, strict=True) if private.version(t) != version]
            changed = [tensor for tensor in changed if id(tensor) not in self._weights]
            operation.in_place = bool(changed)
            derived = any(node.derived for node in operation.inputs)
            for at, tensor in enumerate(changed or tensors_in(result)):
                if id(tensor) not in self._weights:
                    operation.results.append(self._add(tensor, (site, at), derived, operation))
            for tensor, node in zip(changed, operation.results, strict=False):
                self._writers.setdefault(_memory(tensor), []).append(node)
        return result

    def node_of(self, tensor: Tensor, key: Hashable) -> Node:
        """Return the tensor's node. One that was not seen being made gets a new node, under `key`."""
        if name := self._weights.get(id(tensor)):
            node = Node(name, tuple(tensor.shape), tensor.dtype, None, tensor.requires_grad, weight=name)
            return self.nodes.setdefault(name, node)
        if known := self._known(tensor):
            return known
        earlier = self._latest.get(_memory(tensor), {}).get(_view(tensor))
        writers = self._writers.get(_memory(tensor), [])
        if earlier is None or not writers:
            return self._add(tensor, key, derived=tensor.requires_grad or earlier is not None)
        inputs = [earlier.node, *writers]
        change = Operation(Site(writers[-1].origin.site.line, -1), None, None, inputs)
        change.results.append(self._add(tensor, key, any(node.derived for node in inputs), change))
        return change.results[0]

    def _operation(self, site: Site, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Operation:
        inputs: list[Node] = []

        def node(tensor: Tensor) -> Node:
            inputs.append(self.node_of(tensor, (site, "input", len(inputs))))
            return inputs[-1]

        args, at = list(args), _blank_position(site.line.function)
        if at is not None and at < len(args) and isinstance(args[at], Tensor):
            args[at] = Blank(tuple(args[at].shape), args[at].dtype)
        operation = self.operations[site] = Operation(site, function, map_tensors(node, (tuple(args), kwargs)), inputs)
        operation.custom, operation.checkpointed = private.in_custom_function(), bool(private.checkpoint_region())
        return operation

    def _sample_constant(self, tensor: Tensor) -> None:
        """Keep the value of a small buffer, such as class weights, which has been borrowed by now."""
        node = self.nodes.get(self._weights.get(id(tensor)))
        if not self._sampling or node is None or node.sample or node.derived:
            return
        if tensor.numel() <= SMALL and not absent.is_absent(tensor):
            with private.no_dispatch_modes():
                node.sample = Sample(tensor)

    def _known(self, tensor: Tensor) -> Node | None:
        latest = self._latest.get(_memory(tensor), {}).get(_view(tensor))
        return latest.node if latest and latest.version == private.version(tensor) else None

    def _add(self, tensor: Tensor, key: Hashable, derived: bool, origin: Operation | None = None) -> Node:
        sample = None
        if self._sampling and not (tensor.is_nested or tensor.is_meta or absent.is_absent(tensor)):
            with private.no_dispatch_modes():
                sample = Sample(tensor)
        shape = () if tensor.is_nested else tuple(tensor.shape)
        node = self.nodes[key] = Node(key, shape, tensor.dtype, sample, derived, origin)
        self._latest.setdefault(_memory(tensor), {})[_view(tensor)] = _Latest(node, private.version(tensor))
        if derived:
            self.dtypes.add(tensor.dtype)
        return node


def ancestors(roots: Iterable[Node], stops_at: Callable[[Node], bool]) -> Iterator[Node]:
    """Yield the roots and all that they were computed from, each after its inputs."""
    seen: set[Node] = set()
    left = [(root, False) for root in reversed(list(roots))]
    while left:
        node, expanded = left.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            left.append((node, True))
            if node.origin and not stops_at(node):
                left += [(parent, False) for parent in reversed(node.origin.inputs)]


def plain_values(operation: Operation) -> list[Any]:
    """Return the leaves of an operation's arguments, in the order in which sites number them."""
    return [leaf for _, leaf in leaves(operation.arguments)]


def _blank_position(function: str) -> int | None:
    """Torch's names tell which argument only lends its shape or its dtype."""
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
    if not _is_dense(tensor):
        return None
    # A view of the same shape may have other strides along the dimensions of size 1.
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.storage_offset(), tuple(tensor.shape), strides, tensor.dtype, tensor.requires_grad
