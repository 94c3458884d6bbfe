"""The front end for a `torch.export` program: its operations, grouped by module, become the nodes of a graph."""

import dataclasses
import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from stagewise import private
from stagewise.errors import ConfigError, listing, unknown
from stagewise.model import scope
from stagewise.model.graph import Graph, GraphFrontEnd
from stagewise.model.scope import Call
from stagewise.plan.units import Unit, Value
from stagewise.values.nested import leaves, map_leaves

_TRAIN_FLAGS = ("train", "training", "dropout_p")  # the arguments in which train mode shows


@dataclasses.dataclass(frozen=True)
class _Result:
    """Refers to an input of a segment, or to the result of one of its earlier operations."""

    name: str


@dataclasses.dataclass(frozen=True)
class _Weight:
    """Refers to a parameter, a buffer or a constant by its path in the root module."""

    name: str


class _Segment:
    """A picklable callable that runs consecutive operations of the program. It takes the values named in `inputs`.

    `export_device` is where the program's weights were at export. Operations that name it get the rank's device.
    """

    def __init__(
        self, root: nn.Module, inputs: list[str], nodes: list[fx.Node], output: Any, export_device: torch.device
    ) -> None:
        self.root, self.inputs, self.export_device = root, inputs, export_device
        self.operations = [(node.name, _target(node), self._portable((node.args, node.kwargs))) for node in nodes]
        """For each operation, the name of its result, its `_target`, and its `(args, kwargs)`."""
        self.output = self._portable(output)
        self.weight_names = [
            leaf.name for _, leaf in leaves((self.operations, self.output)) if isinstance(leaf, _Weight)
        ]

    def _portable(self, value: Any) -> Any:
        """Return `value` with a picklable reference in place of each fx node."""

        def convert(node: fx.Node) -> Any:
            if node.op != "get_attr":
                return _Result(node.name)
            attribute = operator.attrgetter(str(node.target))(node.graph.owning_module)
            if not isinstance(attribute, fx.GraphModule):
                return _Weight(str(node.target))
            body = list(attribute.graph.nodes)  # of a branch, or of a region under no_grad or autocast
            inputs = [node.name for node in body if node.op == "placeholder"]
            return _Segment(
                self.root, inputs, [n for n in body if n.op == "call_function"], body[-1].args[0], self.export_device
            )

        return _plain_containers(fx.node.map_arg(value, convert))

    def __call__(self, *inputs: Any) -> Any:
        values = dict(zip(self.inputs, inputs, strict=True))
        current_scope = scope.current()

        def fetch(leaf: Any) -> Any:
            if isinstance(leaf, torch.device) and current_scope and leaf == self.export_device:
                return current_scope.rng_key.device
            if isinstance(leaf, _Weight):
                return operator.attrgetter(leaf.name)(self.root)
            return values[leaf.name] if isinstance(leaf, _Result) else leaf

        for name, target, call in self.operations:
            args, kwargs = map_leaves(fetch, call)
            values[name] = (_operator(target) if isinstance(target, str) else target)(*args, **kwargs)
        return map_leaves(fetch, self.output)


class ExportedFrontEnd(GraphFrontEnd):
    """Runs an exported program as a `Graph` of segments. Each module in `named` begins a unit."""

    def __init__(self, program: torch.export.ExportedProgram, named: Iterable[str]) -> None:
        module = program.module()
        graph = Graph()
        nodes = list(module.graph.nodes)
        root = _tensor_tree(program, module)
        inputs = [node for node in nodes if node.op == "placeholder"]
        export_device = next((tensor.device for tensor in root.parameters()), torch.device("cpu"))
        handles: dict[fx.Node, Any] = {node: graph.input() for node in inputs}
        groups, self._marked = _group_operations([node for node in nodes if node.op == "call_function"], list(named))
        for name, group in groups.items():
            members = set(group)
            used = {
                arg: None
                for node in group
                for arg in node.all_input_nodes
                if arg not in members and arg.op != "get_attr"
            }
            results = {node.name: node for node in group if not members.issuperset(node.users)}
            segment = _Segment(root, [node.name for node in used], group, results, export_device)
            segment_node = graph._append(name, segment, Call(tuple(handles[node] for node in used), {}), None)
            handles |= {node: segment_node[key] for key, node in results.items()}
        graph.output(_plain_containers(fx.node.map_arg(nodes[-1].args[0], lambda node: handles[node])))
        super().__init__(graph, copy=True)
        self.root = root
        self._input_spec, self._output_spec = private.portable_specs(program)
        self._shapes = {node.name: _shape_limits(node.meta.get("val"), program) for node in inputs}
        self.static = all(ranges[0][0] == ranges[0][1] for ranges in self._shapes.values() if ranges)
        """Whether the program accepts only one size for the first dimension of its inputs."""
        self._guards = [
            private.bare_guard(getattr(module, str(node.target))) for node in nodes if node.op == "call_module"
        ]
        self._train_mode_ops = sorted({str(node.target) for node in nodes if _in_train_mode(node)})

    def link(self, units: Sequence[Unit]) -> list[Unit]:
        return [dataclasses.replace(unit, marked=unit.name in self._marked) for unit in super().link(units)]

    def check_mode(self, training: bool) -> None:
        if self._train_mode_ops and not training:
            raise ConfigError(
                f"The program was exported in train mode, which is fixed into {listing(self._train_mode_ops)}, so it "
                "cannot be evaluated. Export model.eval() for that, or give the pipeline the module itself."
            )

    def _bind_inputs(self, call: Call) -> dict[Value, Any]:
        """Flatten the call's arguments, and check them against the program's shapes and guards."""
        flat = private.flatten_call(self._input_spec, call.args, call.kwargs)
        if flat is None:
            raise ConfigError(
                f"The program got {len(call.args)} positional arguments and the keywords {list(call.kwargs)}. "
                "Pass them as they were given to torch.export.export."
            )
        for (name, ranges), value in zip(self._shapes.items(), flat, strict=True):
            shape = list(value.shape) if isinstance(value, Tensor) else []
            if len(shape) != len(ranges) or not all(a <= n <= b for n, (a, b) in zip(shape, ranges, strict=True)):
                raise _mismatch(
                    f"{name} has the shape {shape}, for {[a if a == b else f'{a}..{b}' for a, b in ranges]}"
                )
        for guard in self._guards:
            try:
                guard(*flat)
            except AssertionError as error:
                raise _mismatch(str(error)) from None
        return super()._bind_inputs(Call(tuple(flat), {}))

    def _result(self, values: dict[Value, Any]) -> Any:
        return private.unflatten(self._output_spec, super()._result(values))


def _mismatch(why: str) -> ConfigError:
    return ConfigError(
        f"A microbatch does not fit the exported program: {why}. Export one microbatch, not the whole batch, "
        "and give dynamic_shapes= for each dimension that varies."
    )


@dataclasses.dataclass
class _Group:
    """Consecutive operations that become one unit. `marked` says that an `sw.cut()` comes just before them."""

    block: str
    marked: bool
    nodes: list[fx.Node]


def _group_operations(nodes: list[fx.Node], named: list[str]) -> tuple[dict[str, list[fx.Node]], set[str]]:
    """Return each unit's operations by the unit's name, and the names of the units that follow an `sw.cut()`.

    A unit begins at each marker, and wherever the operations enter another block. It is named after the block.
    """
    paths = {path for node in nodes for path in _module_stack(node)}
    if wrong := [name for name in named if not any(f"{path}.".startswith(f"{name}.") for path in paths)]:
        raise ConfigError("\n".join(unknown("module in split:", name, sorted(paths)) for name in wrong))
    groups: list[_Group] = []
    for node in nodes:
        if _target(node) == "stagewise.cut.default":
            groups.append(_Group("", True, []))
            continue
        block = _block_of(node, named)
        if not groups or (block and groups[-1].block not in ("", block)):
            groups.append(_Group(block, False, []))
        groups[-1].block = groups[-1].block or block
        groups[-1].nodes.append(node)
    calls: Counter[str] = Counter()
    units = {}
    for group in (group for group in groups if group.nodes):
        name = group.block or group.nodes[0].name
        calls[name] += 1
        units[f"{name}#{calls[name]}" if calls[name] > 1 else name] = group
    return {name: group.nodes for name, group in units.items()}, {name for name, group in units.items() if group.marked}


def _block_of(node: fx.Node, named: list[str]) -> str:
    """Return the path of the block that an operation belongs to, or "" if it stays with the unit before it.

    An operation has a block if it uses a weight, or is within a named module or a child of a list. The block is the
    outermost child of a list, or else the innermost module. A module with a named descendant is passed over.
    """
    stack = _module_stack(node)
    list_children = [i for i, path in enumerate(stack) if path.rpartition(".")[2].isdigit()]
    is_named = any(f"{path}.".startswith(f"{name}.") for path in stack for name in named)
    if not (list_children or is_named or any(argument.op == "get_attr" for argument in node.all_input_nodes)):
        return ""
    first = list_children[0] if list_children else len(stack) - 1
    return next((path for path in stack[first:] if not any(name.startswith(f"{path}.") for name in named)), "")


def _module_stack(node: fx.Node) -> list[str]:
    """Return the paths of the modules that were running when an operation was traced, outermost first."""
    return [path.partition("@")[0] for path, _ in node.meta.get("nn_module_stack", {}).values() if path]


def _tensor_tree(program: torch.export.ExportedProgram, module: nn.Module) -> nn.Module:
    """Return plain modules that hold the program's tensors by name. Constants become non-persistent buffers."""
    root = nn.Module()
    saved = program.state_dict
    used = [str(node.target) for node in module.graph.nodes if node.op == "get_attr"]  # type: ignore[union-attr]
    for name, tensor in ({name: operator.attrgetter(name)(module) for name in [*saved, *used]} | saved).items():
        if isinstance(tensor, Tensor):
            *path, key = name.split(".")
            owner = functools.reduce(lambda m, part: private.child_table(m).setdefault(part, nn.Module()), path, root)
            if isinstance(tensor, nn.Parameter):
                owner.register_parameter(key, tensor)
            else:
                owner.register_buffer(key, tensor, persistent=name in saved)
    return root


def _target(node: fx.Node) -> Any:
    """Return a node's function or, since an operator cannot be pickled, the operator's path in `torch.ops`."""
    namespace = getattr(node.target, "namespace", None)
    return f"{namespace}.{node.target.__name__}" if namespace else node.target  # type: ignore[union-attr]


@functools.cache
def _operator(path: str) -> Callable[..., Any]:
    return operator.attrgetter(path)(torch.ops)


def _plain_containers(value: Any) -> Any:
    """Replace fx's immutable lists and dicts with ordinary ones."""
    if isinstance(value, dict):
        return {key: _plain_containers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain_containers(item) for item in value]
    return tuple(map(_plain_containers, value)) if isinstance(value, tuple) else value


def _shape_limits(example: Any, program: torch.export.ExportedProgram) -> list[tuple[float, float]]:
    """Return the least and the greatest size of each dimension. Export assumes at least 2, but programs take less."""

    def limits(size: Any) -> tuple[float, float]:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size), int(size)
        bounds = program.range_constraints.get(size.node.expr)
        low, high = (float(bounds.lower), float(bounds.upper)) if bounds else (0, float("inf"))
        return 0 if low <= 2 else low, high

    return [limits(size) for size in example.shape] if isinstance(example, Tensor) else []


def _in_train_mode(node: fx.Node) -> bool:
    """Return whether an operation's arguments fix it in train mode, as for dropout or batch norm."""
    arguments = dict(zip(private.argument_names(node.target), node.args, strict=False)) | dict(node.kwargs)
    return any(arguments.get(flag) for flag in _TRAIN_FLAGS) and bool(arguments.get("p") != 0)
