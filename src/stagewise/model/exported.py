"""The front end for a `torch.export` program: its operations, grouped by module, become the nodes of a graph."""

import dataclasses
import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from stagewise import private
from stagewise.errors import ConfigError, listing, unknown
from stagewise.model import scope
from stagewise.model.graph import Graph, Nodes
from stagewise.model.scope import Call
from stagewise.plan.units import Unit, Value
from stagewise.values.nested import leaves, map_leaves

_FLAGS = ("train", "training", "dropout_p")  # the arguments in which train mode shows


@dataclasses.dataclass(frozen=True)
class _Result:
    name: str


@dataclasses.dataclass(frozen=True)
class _Weight:
    name: str


class _Operation(NamedTuple):
    name: str
    target: Any
    """A function, or the path of an operator in `torch.ops`, since those cannot be pickled."""
    call: Any


class _Segment:
    """A run of operations. It takes the values named in `inputs`."""

    def __init__(
        self, root: nn.Module, inputs: list[str], nodes: list[fx.Node], output: Any, home: torch.device
    ) -> None:
        self.root, self.inputs, self.home = root, inputs, home
        self.operations = [
            _Operation(node.name, _target(node), self._portable((node.args, node.kwargs))) for node in nodes
        ]
        self.output = self._portable(output)
        self.weight_names = [
            leaf.name for _, leaf in leaves((self.operations, self.output)) if isinstance(leaf, _Weight)
        ]

    def _portable(self, value: Any) -> Any:
        def convert(node: fx.Node) -> Any:
            if node.op != "get_attr":
                return _Result(node.name)
            found = operator.attrgetter(str(node.target))(node.graph.owning_module)
            if not isinstance(found, fx.GraphModule):
                return _Weight(str(node.target))
            inner = list(found.graph.nodes)  # the body of a branch, or of a region under no_grad or autocast
            inputs = [node.name for node in inner if node.op == "placeholder"]
            return _Segment(
                self.root, inputs, [n for n in inner if n.op == "call_function"], inner[-1].args[0], self.home
            )

        return _thawed(fx.node.map_arg(value, convert))

    def __call__(self, *args: Any) -> Any:
        values, running = dict(zip(self.inputs, args, strict=True)), scope.current()

        def fetch(leaf: Any) -> Any:
            if isinstance(leaf, torch.device) and running and leaf == self.home:
                return running.rng_key.device
            if isinstance(leaf, _Weight):
                return operator.attrgetter(leaf.name)(self.root)
            return values[leaf.name] if isinstance(leaf, _Result) else leaf

        for name, target, call in self.operations:
            given, keywords = map_leaves(fetch, call)
            values[name] = (_operator(target) if isinstance(target, str) else target)(*given, **keywords)
        return map_leaves(fetch, self.output)


class Exported(Nodes):
    def __init__(self, program: torch.export.ExportedProgram, named: Iterable[str]) -> None:
        module, graph = program.module(), Graph()
        nodes = list(module.graph.nodes)
        root, inputs = _tree(program, module), [node for node in nodes if node.op == "placeholder"]
        home = next((tensor.device for tensor in root.parameters()), torch.device("cpu"))
        handles: dict[fx.Node, Any] = {node: graph.input() for node in inputs}
        groups, self._marked = _groups([node for node in nodes if node.op == "call_function"], list(named))
        for name, group in groups.items():
            own = set(group)
            used = {a: None for node in group for a in node.all_input_nodes if a not in own and a.op != "get_attr"}
            results = {node.name: node for node in group if not own.issuperset(node.users)}
            segment = _Segment(root, [node.name for node in used], group, results, home)
            made = graph._append(name, segment, Call(tuple(handles[node] for node in used), {}), None)
            handles |= {node: made[key] for key, node in results.items()}
        graph.output(_thawed(fx.node.map_arg(nodes[-1].args[0], lambda node: handles[node])))
        super().__init__(graph, copy=True)
        self.root, self._spec = root, private.portable_specs(program)
        self._shapes = {node.name: _shape(node.meta.get("val"), program) for node in inputs}
        self.static = all(ranges[0][0] == ranges[0][1] for ranges in self._shapes.values() if ranges)
        """Whether it takes only one number of rows."""
        self._guards = [
            private.bare_guard(getattr(module, str(node.target))) for node in nodes if node.op == "call_module"
        ]
        self._trains = sorted({str(node.target) for node in nodes if _in_train_mode(node)})

    def link(self, units: Sequence[Unit]) -> list[Unit]:
        return [dataclasses.replace(unit, marked=unit.name in self._marked) for unit in super().link(units)]

    def check_mode(self, training: bool) -> None:
        if self._trains and not training:
            raise ConfigError(
                f"The program was exported in train mode, which is fixed into {listing(self._trains)}, so it cannot "
                "be evaluated. Export model.eval() for that, or give the pipeline the module itself."
            )

    def _bound(self, call: Call) -> dict[Value, Any]:
        flat = private.flatten_call(self._spec[0], call.args, call.kwargs)
        if flat is None:
            raise ConfigError(
                f"The program got {len(call.args)} positional arguments and the keywords {list(call.kwargs)}. "
                "Pass them as they were given to torch.export.export."
            )
        for (name, ranges), value in zip(self._shapes.items(), flat, strict=True):
            shape = list(value.shape) if isinstance(value, Tensor) else []
            if len(shape) != len(ranges) or not all(a <= n <= b for n, (a, b) in zip(shape, ranges, strict=True)):
                raise _unfit(f"{name} has the shape {shape}, for {[a if a == b else f'{a}..{b}' for a, b in ranges]}")
        for guard in self._guards:
            try:
                guard(*flat)
            except AssertionError as error:
                raise _unfit(str(error)) from None
        return super()._bound(Call(tuple(flat), {}))

    def _result(self, values: dict[Value, Any]) -> Any:
        return private.unflatten(self._spec[1], super()._result(values))


def _unfit(why: str) -> ConfigError:
    return ConfigError(
        f"A microbatch does not fit the exported program: {why}. Export one microbatch, not the whole batch, "
        "and give dynamic_shapes= for each dimension that varies."
    )


@dataclasses.dataclass
class _Run:
    block: str
    marked: bool
    nodes: list[fx.Node]


def _groups(nodes: list[fx.Node], named: list[str]) -> tuple[dict[str, list[fx.Node]], set[str]]:
    """A unit begins at each marker, and wherever the operations enter another block. It is named after the block."""
    paths = {path for node in nodes for path in _modules(node)}
    if wrong := [name for name in named if not any(f"{path}.".startswith(f"{name}.") for path in paths)]:
        raise ConfigError("\n".join(unknown("module in split:", name, sorted(paths)) for name in wrong))

    def block(node: fx.Node) -> str:
        stack = _modules(node)
        first = next((i for i, path in enumerate(stack) if path.rpartition(".")[2].isdigit()), len(stack) - 1)
        return next((path for path in stack[first:] if not any(name.startswith(f"{path}.") for name in named)), "")

    runs: list[_Run] = []
    for node in nodes:
        if _target(node) == "stagewise.cut.default":
            runs.append(_Run("", True, []))
            continue
        is_named = any(f"{path}.".startswith(f"{name}.") for path in _modules(node) for name in named)
        own = block(node) if is_named or _owns(node) else ""
        if not runs or (own and runs[-1].block not in ("", own)):
            runs.append(_Run(own, False, []))
        runs[-1].block = runs[-1].block or own
        runs[-1].nodes.append(node)
    calls: Counter[str] = Counter()
    groups = {}
    for run in (run for run in runs if run.nodes):
        calls[name := run.block or run.nodes[0].name] += 1
        groups[f"{name}#{calls[name]}" if calls[name] > 1 else name] = run
    return {name: run.nodes for name, run in groups.items()}, {name for name, run in groups.items() if run.marked}


def _owns(node: fx.Node) -> bool:
    """Whether it uses a weight, or is in a list's child. Other operations stay with the unit before them."""
    listed = any(path.rpartition(".")[2].isdigit() for path in _modules(node))
    return listed or any(argument.op == "get_attr" for argument in node.all_input_nodes)


def _modules(node: fx.Node) -> list[str]:
    return [path.partition("@")[0] for path, _ in node.meta.get("nn_module_stack", {}).values() if path]


def _tree(program: torch.export.ExportedProgram, module: nn.Module) -> nn.Module:
    """Plain modules that hold the program's tensors under their names. Constants become buffers that are not saved."""
    root, saved = nn.Module(), program.state_dict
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
    space = getattr(node.target, "namespace", None)
    return f"{space}.{node.target.__name__}" if space else node.target  # type: ignore[union-attr]


@functools.cache
def _operator(path: str) -> Callable[..., Any]:
    return operator.attrgetter(path)(torch.ops)


def _thawed(value: Any) -> Any:
    """fx's containers are immutable."""
    if isinstance(value, dict):
        return {key: _thawed(item) for key, item in value.items()}
    return (
        (list if isinstance(value, list) else tuple)(map(_thawed, value)) if isinstance(value, list | tuple) else value
    )


def _shape(example: Any, program: torch.export.ExportedProgram) -> list[tuple[float, float]]:
    """The least and the most of each dimension. Export assumes at least 2, but its programs take fewer."""

    def limits(size: Any) -> tuple[float, float]:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size), int(size)
        known = program.range_constraints.get(size.node.expr)
        low, high = (float(known.lower), float(known.upper)) if known else (0, float("inf"))
        return 0 if low <= 2 else low, high

    return [limits(size) for size in example.shape] if isinstance(example, Tensor) else []


def _in_train_mode(node: fx.Node) -> bool:
    names = private.argument_names(node.target)
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return any(given.get(flag) for flag in _FLAGS) and bool(given.get("p") != 0)
