"""Find out whether a loss is a function of sums over rows, and which operations those sums are.

The analysis follows the traces from the loss back to the units' results and the batch, and gives each tensor a role:

    units, batch --> rows --> (sum) --> totals --> loss

Anything that does not fit this picture mixes rows. Nothing here knows any particular loss.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from stagewise.batch.arguments import Batch
from stagewise.model.scope import LOSS_FN, after, describe_place
from stagewise.runtime.losses.sums import Sum, Sums
from stagewise.runtime.probing import escapes
from stagewise.runtime.probing.comparison import Comparison
from stagewise.runtime.probing.formulas import formulas_for
from stagewise.runtime.tracing.samples import Layout
from stagewise.runtime.tracing.trace import Node, Operation, ancestors, plain_values
from stagewise.runtime.tracing.watching import Line, Site


class MixesRows(Exception):
    """The loss is not a function of sums over rows. The message says where that shows."""


class Role(NamedTuple):
    """How a tensor depends on the rows of the batch.

    constant   it is the same for any rows
    rows       it has separate entries for each row, in `layout`
    indices    it has integers for each row that depend on the row's position, as `arange` or `nonzero` gives
    total      it is a sum over the rows, or is computed from such sums
    mixed      it depends on the rows in any other way, which `why` describes
    """

    kind: Literal["constant", "rows", "indices", "total", "mixed"]
    layout: Layout | None = None
    degree: int = 0
    """For a total: 0 if it depends on the batch alone, 1 if it is linear in sums that depend on weights, else 2."""
    real: bool = True
    """Whether the recorded values can be compared. They cannot once each forward has used its own count."""
    why: str = ""
    hidden: bool = False
    """Whether the tensor mixes rows though its recorded values do not show that, as for a mask without padding."""


class Analysis:
    """Gives the traced tensors their roles, and derives the loss's `Sums` from those.

    With `trusts_units`, a unit's result is taken to keep the rows apart if its shape says so, whatever its values are.
    """

    def __init__(self, comparison: Comparison, trusts_units: bool = False) -> None:
        self._comparison, self._trace = comparison, comparison.both
        self._trusts_units = trusts_units
        self._roles: dict[Node, Role] = {}
        self._sums: dict[Operation, Sum] = {}
        self._numbers: dict[Operation, dict[int, int]] = {}
        self._confirmed_rows: set[Node] = set()
        """The nodes in the layers whose values show separate rows, however they were computed."""
        self._unit_results = {node for results in self._trace.units.values() for node in results}
        with_rows = filter(comparison.grows, self._unit_results)
        self._in_layers = set(ancestors(with_rows, lambda node: False))
        """The nodes that the units' rows are computed from. Other nodes serve only the loss or the output."""
        self._losses = [node for _, node in self._trace.losses]
        self._tail = {LOSS_FN, after(list(self._trace.units)[-1])}
        """The places that follow the last unit."""

    def needs_units(self) -> bool:
        """Return whether the loss is partly computed within units, so that the units must be traced too."""
        if any(place in self._trace.units for place, _ in self._trace.losses):
            return True
        for loss in self._losses:
            self._role(loss)
        for node in ancestors(self._losses, self._is_leaf):
            from_unit = node.origin.unit if node.origin else node.derived and not node.weight
            if from_unit and not self._comparison.grows(node):
                return True
        return False

    def counts_read(self) -> dict[Site, Any]:
        """Return the whole batch's value of each total that the code reads into Python and a real step replaces."""
        reads = self._totals_read(self._places())
        return {read.site: read.value for read, degree in reads if not degree or isinstance(read.value, bool)}

    def losses_read(self) -> dict[Site, float]:
        """Return the value of each total that depends on the weights and is read into Python, as `loss.item()` is."""
        reads = self._totals_read(self._places())
        return {read.site: read.value for read, degree in reads if degree and isinstance(read.value, float)}

    def recipe(self, batches: list[Batch]) -> Sums:
        """Return the loss as a function of sums, or raise `MixesRows`. `batches` are those that were traced."""
        if len({len(trace.losses) for trace in self._comparison.traces}) > 1:
            raise MixesRows("the number of its terms changes with the rows")
        for role in map(self._role, self._losses):
            if role.kind not in ("total", "constant"):
                raise MixesRows(role.why or "it depends on the rows in a way that is no sum")
        places = self._places()
        between_units = places - self._trace.units.keys()
        if why := escapes.find(self._comparison, between_units, self._kind):
            raise MixesRows(why)
        branches = self._branches(places)
        self._check_spare_terms(places)
        roots = [*self._losses, *self._metrics()]
        linear = all(self._role(node).degree < 2 for node in self._losses)
        for read in self._reads(places):
            role = self._role(read.inputs[0])
            if role.kind == "mixed" and not isinstance(read.value, bool) and read.site.line.place in self._tail:
                raise MixesRows(role.why)
            if role.kind == "total" and isinstance(read.value, bool) and role.degree:
                linear = False  # the code branches on this total
            if role.kind == "total" and (role.degree < 2 or not linear):
                roots.append(read.inputs[0])
        operations = self._operations(roots)
        sums = {op.site: self._sum_of(op, operations, places) for op in operations if op in self._sums}
        numbers = {op.site: self._numbers[op] for op in operations if op in self._numbers}
        self._check_replaceable(operations, linear)
        places |= {site.line.place for site in (*sums, *numbers)}
        units = frozenset(places & self._trace.units.keys())
        repeats = {site.line: self._trace.calls[site.line] for site in (*sums, *numbers)}
        lines = lines_in(places, self._trace.calls)
        recipe = Sums(sums, numbers, linear, len(self._losses), lines, repeats, units, branches)
        recipe.formulas.update(formulas_for(recipe, self._comparison, batches))
        return recipe

    def _places(self) -> set[str]:
        """Return the places in which the loss is computed."""
        places = {place for place, _ in self._trace.losses} | {LOSS_FN}
        for operation in self._operations(self._losses):
            place = operation.site.line.place
            if not operation.unit and (place in self._tail or self._roles[operation.results[0]].kind == "total"):
                places.add(place)
        return places

    def _operations(self, roots: list[Node]) -> list[Operation]:
        """Return the operations that the roots are computed from, and give their results roles."""
        for root in roots:
            self._role(root)
        nodes = ancestors(roots, self._is_leaf)
        operations = list(dict.fromkeys(node.origin for node in nodes if node.origin and not self._is_leaf(node)))
        for operation in operations:
            self._role(operation.results[0])
        return operations

    def _reads(self, places: set[str]) -> list[Operation]:
        return [read for read in self._trace.reads if read.site.line.place in places and read.inputs]

    def _totals_read(self, places: set[str]) -> list[tuple[Operation, int]]:
        """Return the operations that read a total into Python, each with that total's `Role.degree`."""
        roles = [(read, self._role(read.inputs[0])) for read in self._reads(places)]
        return [(read, role.degree) for read, role in roles if role.kind == "total"]

    def _branches(self, places: set[str]) -> dict[Site, bool]:
        """Return the answer to each of the loss's conditions. Raise `MixesRows` if microbatches cannot decide one."""
        conditions = [read for read in self._reads(places) if isinstance(read.value, bool)]
        for condition in conditions:
            if self._kind(condition.inputs[0]) == "mixed":
                sources = list(ancestors(condition.inputs, self._is_leaf))
                if not escapes.follows_one_extreme(sources, self._comparison, self._kind):
                    raise MixesRows(f"{condition.site.line} goes by a tensor that mixes rows")
        return {condition.site: condition.value for condition in conditions}

    def _check_spare_terms(self, places: set[str]) -> None:
        """Raise `MixesRows` if the code reads a count into Python, and also computes a term that the loss does not use.

        Another count might choose that term unnoticed, since `a if count else b` runs the same lines either way.
        """
        if all(degree or isinstance(read.value, bool) for read, degree in self._totals_read(places)):
            return
        used = {*self._in_layers, *ancestors(self._losses, self._is_leaf)}
        for node in self._trace.nodes.values():
            if node in used or node.origin is None or node.origin.site.line.place not in places:
                continue
            if self._is_differentiable(node) and self._kind(node) in ("total", "mixed"):
                raise MixesRows(f"a count that it reads may choose the unused result of {node.origin.site.line}")

    def _is_differentiable(self, node: Node) -> bool:
        """Return whether the node is computed from the weights through floats alone, which an accuracy is not."""
        sources = ancestors([node], lambda source: self._is_leaf(source) or not source.dtype.is_floating_point)
        return any(self._is_leaf(source) and source.derived and source.dtype.is_floating_point for source in sources)

    def _metrics(self) -> list[Node]:
        """Return the metrics that share a sum with the loss. Their other sums must be replaced too."""
        shared = self._sums.keys() & set(self._operations(self._losses))
        metrics = []
        for node in self._trace.metrics:
            upstream = {ancestor.origin for ancestor in ancestors([node], self._is_leaf)}
            if shared & upstream and self._role(node).kind == "total":
                metrics.append(node)
        return metrics

    def _sum_of(self, operation: Operation, operations: list[Operation], places: set[str]) -> Sum:
        """Return the operation's `Sum`, with what the loss's other operations show about it."""
        result = operation.results[0]
        users = [op for op in (*operations, *self._trace.reads) if result in op.inputs]
        divides = all(
            user.site.line.function in escapes.DIVISIONS and user.arguments[0][-1] is result for user in users
        )
        # A total that Python has read earlier may have come back as a plain number.
        earlier = set(itertools.takewhile(lambda op: op is not operation, self._trace.operations.values()))
        read = [op.inputs[0] for op in self._reads(places) if op in earlier]
        sources = [*ancestors(operation.inputs, self._is_leaf), *read]
        return self._sums[operation]._replace(
            divisor=bool(users) and divides and not result.derived,
            nested="total" in map(self._kind, sources),
        )

    def _check_replaceable(self, operations: list[Operation], linear: bool) -> None:
        """Raise `MixesRows` where a total cannot be replaced.

        Backward would miss the replacement in an activation checkpoint, whose code it runs again, and in a custom
        autograd function, whose code it does not follow. A number that was read from a tensor that depends on the
        weights cannot be replaced either.
        """
        derived_reads = [read.value for read in self._trace.reads if read.inputs and read.inputs[0].derived]
        for operation in operations:
            role = self._roles[operation.results[0]]
            uses_whole = operation in self._numbers or any(
                self._roles[node].kind == "total" and not (linear and self._roles[node].degree)
                for node in operation.inputs
                if node in self._roles
            )
            if (operation.custom and role.kind == "total") or (operation.checkpointed and uses_whole):
                raise MixesRows(f"{operation.site.line} runs within a checkpoint or a custom autograd function")
            for position in self._numbers.get(operation, ()):
                number = plain_values(operation)[position]
                if any(isinstance(value, float) and value in (number, 1 / number) for value in derived_reads):
                    raise MixesRows(f"{operation.site.line} takes a number that was read from a tensor")

    # Roles

    def _kind(self, node: Node) -> str:
        return self._role(node).kind

    def _is_leaf(self, node: Node) -> bool:
        """Return whether the node is judged by its values alone, and not by how it was computed."""
        if node.origin is None or node.origin.unit or node in self._confirmed_rows:
            return True
        if node not in self._unit_results or not (node.derived and self._comparison.grows(node)):
            return False
        return self._trusts_units or self._comparison.layout(node) is not None

    def _role(self, root: Node) -> Role:
        """Return the node's role, after working out those of its ancestors."""
        for node in ancestors([root], lambda node: node in self._roles or self._is_leaf(node)):
            if node in self._roles:
                continue
            role = self._role_of_leaf(node) if self._is_leaf(node) else self._role_of_result(node)
            # A layer may sort or count its rows, as long as its result has them apart and in order.
            is_layers_result = node in self._in_layers and node.origin is not None and node.derived
            if is_layers_result and not role.hidden and self._comparison.layout(node):
                self._confirmed_rows.add(node)
                role = Role("rows", self._comparison.layout(node))
            self._roles[node] = role
        return self._roles[root]

    def _role_of_leaf(self, node: Node) -> Role:
        if node.weight:
            return Role("constant")
        if self._comparison.grows(node):
            if layout := self._comparison.layout(node):
                return Role("rows", layout)
            if self._trusts_units and (layout := self._comparison.layout_of_shape(node)):
                return Role("rows", layout, real=False)
        elif self._comparison.is_same(node):
            return Role("constant")
        source = describe_place(node.origin.site.line.place) if node.origin else node.path
        return Role("mixed", why=f"{source or 'a tensor from outside the model'} does not keep the rows apart")

    def _role_of_result(self, node: Node) -> Role:
        """Return the role of an operation's result, given the roles of its inputs."""
        comparison = self._comparison
        operation = node.origin
        assert operation is not None
        roles = {source: self._roles[source] for source in operation.inputs}
        if mixed := [role for role in roles.values() if role.kind == "mixed"]:
            return max(mixed, key=lambda role: role.hidden)
        mixes = Role("mixed", why=f"{operation.site.line} mixes rows")
        if not comparison.nodes(node) or (operation.function and not comparison.operations(operation)):
            return Role("mixed", why=f"{operation.site.line} runs differently for other rows")
        rows = {source: role.layout for source, role in roles.items() if role.kind in ("rows", "indices")}
        totals = {source: role.degree for source, role in roles.items() if role.kind == "total"}
        if totals and operation.site.line.function in ("grad", "backward"):
            return mixes  # a microbatch would find only its own part of the total's gradient
        real = not totals and all(role.real for role in roles.values())
        if comparison.grows(node) or rows:
            if any(totals.values()):  # the total's gradient would come from the other microbatches' rows too
                return mixes
            if not comparison.grows(node):
                if operation.function is None or not comparison.is_sum(node, rows, real):
                    return mixes
                self._sums[operation] = Sum(operation.count is not None, node.derived)
                return Role("total", degree=int(node.derived))
            if layout := comparison.layout_of_result(node, rows, real):
                return Role("rows", layout, real=real)
            is_index = not (node.dtype.is_floating_point or node.dtype.is_complex) and comparison.layout_of_shape(node)
            if real and comparison.layout(node):
                return mixes._replace(hidden=True)
            return Role("indices") if is_index and real else mixes
        numbers = self._growing_numbers(operation)
        if numbers is None or (totals and operation.function is None):
            return Role("mixed", why=f"{operation.site.line} takes a number that is no count of the rows")
        if numbers:
            self._numbers[operation] = numbers
        if not (numbers or totals):
            return Role("constant")
        degree = max(totals.values(), default=0)
        if degree == 1 and not comparison.is_linear(node, {source for source, power in totals.items() if power}):
            degree = 2
        return Role("total", degree=degree)

    def _growing_numbers(self, operation: Operation) -> dict[int, int] | None:
        """Return the positions of the operation's Python numbers that change with the rows.

        Each maps to 1 for a count, or to -1 for the reciprocal of one. Return None if any such number is neither.
        """
        if operation.function is None:
            return {}
        arguments = [plain_values(traced) for traced in self._comparison.operations(operation)]
        if len(set(map(len, arguments))) > 1:
            return None
        powers = {}
        for position, (first, second, both) in enumerate(zip(*arguments, strict=True)):
            if not isinstance(both, int | float) or first == second == both or both != both:
                continue
            if math.isclose(first + second, both, rel_tol=1e-13):
                powers[position] = 1
            elif first and second and both and math.isclose(1 / first + 1 / second, 1 / both, rel_tol=1e-13):
                powers[position] = -1
            else:
                return None
        return powers


def lines_in(places: Iterable[str], calls: Iterable[Line]) -> dict[str, frozenset[Line]]:
    """Return the lines of the model's own code that ran in each of these places."""
    return {place: frozenset(line for line in calls if line.place == place and line.source) for place in places}
