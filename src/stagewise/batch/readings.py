"""The ways in which a batch might be cut, most likely first.

Shapes alone cannot tell a square mask from a tensor with rows, or a time-major input from a batch-first one. So this
module only lists what the shapes allow, and planning tries the candidates on the model.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor, nn

from stagewise.batch import collators
from stagewise.batch.arguments import Batch
from stagewise.batch.cuts import FLATTENED, LIST, ROWS, WHOLE, Cut
from stagewise.batch.cuts import Reading as Reading
from stagewise.batch.tree import Node, Tree, node_of, rows_of
from stagewise.errors import ConfigError, listing

UNCUT = Reading(uncut=True)
"""Under this reading a batch is one row. Parts that the user has cut stay apart."""

_MOST_CANDIDATES = 10

Cuts = dict[str, Cut]


def readings(batch: Batch, model: nn.Module | None) -> list[Reading]:
    """Return the candidates, most likely first. Raise `ConfigError` if there is none.

    At most one is not `guessed`. It is the first, except in a flattened batch, where it is the one that does not cut.
    """
    return list(itertools.islice(_distinct(batch, model), _MOST_CANDIDATES))


def likeliest(batch: Batch, model: nn.Module | None) -> Reading:
    """Return the first of the `readings`, without working out the others."""
    return next(_distinct(batch, model))


def unchecked(batch: Batch, model: nn.Module | None) -> Reading:
    """Return the reading to use where none can be tried on the model. Raise `ConfigError` if all are guesses."""
    doubt = ""
    for reading in _distinct(batch, model):
        if not reading.guessed:
            return reading
        doubt = reading.doubt
    raise ConfigError(doubt)


def form_and_rows(batch: Batch, model: nn.Module | None) -> tuple[Hashable, int | None]:
    """Return a value that is equal for batches that can be read in the same way, and the likely number of rows."""
    tree = Tree(batch, model)
    conventions = collators.conventions(tree, model)
    collated = conventions[0]
    rows = _leading_size(tree, collated)
    if len(conventions) > 1:
        rows = len(collators.Layout(tree, collated, model).documents or ()) - 1

    def outline(node: Node, sized: bool) -> Hashable:
        if node.name in collated:
            return collated[node.name]
        if node.stated == WHOLE:
            return WHOLE
        if node.is_given:
            return "given", *(outline(node_of("", "", part), False) for part in node.value.parts[:1])
        if node.is_tensor:
            has_rows = sized and node.value.shape[(node.stated or ROWS).dim] == rows
            return node.value.ndim, _dtype_kind(node.value), node.stated, has_rows
        if node.is_list and len(node.value) == rows:
            return "for each row", *dict.fromkeys(outline(child, False) for child in node.children)
        if node.children:
            return tuple((child.name.removeprefix(node.name), outline(child, sized)) for child in node.children)
        if node.value is None or isinstance(node.value, bool):  # a switch such as `use_cache` changes what mixes
            return node.value
        return "other"

    arguments = sorted((root.name, outline(root, True)) for root in tree.roots[:-1])
    agreed = len(set(_sizes(tree, collated).values())) <= 1
    return (tuple(arguments), outline(tree.target, True), agreed), rows


def disagreement(counts: dict[str, int]) -> str:
    """Return the error for arguments with these numbers of rows, or "" if they agree."""
    if len(set(counts.values())) <= 1:
        return ""
    found = listing(f"{name} has {count}" for name, count in counts.items())
    return (
        f"The arguments disagree on the number of rows: {found}. Tensors are cut along dimension 0. "
        "Wrap one that has no batch dimension in sw.Whole, and one that has it elsewhere in sw.Along, "
        "or give it already cut in sw.Microbatches."
    )


def check_filled(tree: Tree, counts: dict[str, int]) -> None:
    """Refuse a batch with no arguments, with no rows in `counts`, or whose `Microbatches` do not go together."""
    if not tree.args and not tree.kwargs and tree.target.value is None:
        raise ConfigError("The batch has no arguments. Pass the model's inputs, as you would to the model.")
    parts = {node.name: len(node.value.parts) for node in tree.nodes if node.is_given}
    if len(set(parts.values())) > 1:
        found = listing(f"{name} has {count}" for name, count in parts.items())
        raise ConfigError(f"The arguments disagree on the number of parts: {found}. Give each the same number.")
    for sizes in (counts, parts):
        if sizes and not any(sizes.values()):
            raise ConfigError(f"The batch is empty: {listing(sizes)} has no rows. Skip such a batch.")


def _distinct(batch: Batch, model: nn.Module | None) -> Iterator[Reading]:
    tree = Tree(batch, model)
    *flattened, collated = collators.conventions(tree, model)
    sizes = _sizes(tree, collated)
    check_filled(tree, sizes)
    doubt, stated = disagreement(sizes), _stated(tree)
    seen = set()
    for cuts, guessed in _candidates(tree, flattened, collated, model):
        unusual = tuple(sorted((name, cut) for name, cut in (cuts | stated).items() if cut != ROWS))
        if unusual not in seen:
            seen.add(unusual)
            yield Reading(unusual, guessed, doubt)
    if not seen:
        raise ConfigError(doubt)


def _candidates(
    tree: Tree, flattened: list[Cuts], collated: Cuts, model: nn.Module | None
) -> Iterator[tuple[Cuts, bool]]:
    """Yield each candidate's cuts, and whether it is a guess."""
    for cuts in flattened:
        documents = len(collators.Layout(tree, cuts, model).documents or ()) - 1
        for candidate in _Shapes(tree, cuts).along(documents, (0,)):
            yield candidate, True
    shapes = _Shapes(tree, collated)
    sizes = set(_sizes(tree, collated).values())
    if len(sizes) <= 1:
        rows = max(sizes, default=_given_rows(tree))
        yield collated | shapes.lists_for(rows), False
    # The names may be a convention's by chance, in a model that means something else by them.
    plain_sizes = set(_sizes(tree, {}).values())
    if collated and len(plain_sizes) == 1:
        yield _Shapes(tree, {}).lists_for(plain_sizes.pop()), True
    for candidate in shapes.guesses():
        yield candidate, True


class _Shapes:
    """Guesses how to cut the arguments for which neither a wrapper nor `fixed` says it."""

    def __init__(self, tree: Tree, fixed: Cuts) -> None:
        self._tree = tree
        self._fixed = fixed
        nodes = _outside(tree.by_importance(), fixed)
        self._tensors = [node for node in nodes if node.is_tensor and not node.stated]
        self._lists = [node for node in nodes if node.is_list and not node.children]
        self._tensor_lists = [node for node in nodes if node.is_list and node.children and _is_unwrapped(node)]
        self._known_rows = {node.value.shape[node.stated.dim] for node in nodes if node.is_tensor and node.stated}
        # The main input and the first target have rows, or there would be nothing to cut or to compare.
        main = [node for node in nodes if node.is_tensor or node.is_given][:1]
        answer = [node for node in tree.answers() if node.is_tensor][:1]
        self._with_rows = {node.name for node in main + answer}
        if any(cut.kind in FLATTENED for cut in fixed.values()):
            self._with_rows = {node.name for node in answer}

    def lists_for(self, rows: int | None) -> Cuts:
        """Return the cuts of the plain lists that have an entry for each row."""
        return {node.name: LIST for node in self._lists if len(node.value) == rows}

    def along(self, rows: int, dims: Sequence[int], fixed: Cuts | None = None) -> list[Cuts]:
        """Cut each tensor along the first of `dims` that has `rows` entries, and leave it whole if none has.

        The list is empty if that makes no sense, and else has one candidate.
        """
        if not rows or self._known_rows - {rows}:
            return []
        fixed = fixed or {}
        cuts = self._fixed | self.lists_for(rows) | fixed
        for node in _outside(self._tensors, fixed):
            matching = [dim for dim in dims if dim < node.value.ndim and node.value.shape[dim] == rows]
            if matching:
                cuts[node.name] = Cut("rows", matching[0])
            elif node.name in self._with_rows:
                return []
            else:
                cuts[node.name] = WHOLE
        return [cuts]

    def guesses(self) -> Iterator[Cuts]:
        """Yield the candidates in an order in which each kind of layout has its turn before the rare variants."""
        batch_first = self._layouts(0)
        time_major = self._layouts(1)
        main_is_list = bool(self._tensors) and any(
            self._tensors[0].name.startswith(f"{node.name}[") for node in self._tensor_lists
        )
        if main_is_list:
            yield from self._as_lists()
        for cuts in batch_first:
            yield cuts
            yield from self._lists_whole(cuts)
            yield from self._squares_whole(cuts)
        yield from self._as_lists()
        for cuts in time_major:
            yield cuts
            yield from self._squares_whole(cuts)
        variants = [self._variants(cuts) for cuts in batch_first + time_major]
        variants += [self._lists_whole(cuts) for cuts in time_major]
        for turn in itertools.zip_longest(*variants):
            yield from (cuts for cuts in turn if cuts is not None)

    def _layouts(self, dim: int) -> list[Cuts]:
        """Return the candidates in which the main input has its rows along `dim`."""
        if self._known_rows:
            rows = min(self._known_rows)
        elif self._tensors and self._tensors[0].value.ndim > dim:
            rows = self._tensors[0].value.shape[dim]
        elif not self._tensors and dim == 0:
            rows = _given_rows(self._tree) or 0
        else:
            return []
        if dim == 0:
            return self.along(rows, (0, 1)) + self.along(rows, (0,))
        return self.along(rows, (1, 0))

    def _as_lists(self) -> Iterator[Cuts]:
        """Yield candidates in which lists of tensors or of dicts have an entry for each row, as in detection."""
        for rows in dict.fromkeys(len(node.value) for node in self._tensor_lists):
            lists: Cuts = {}
            for node in self._tensor_lists:
                if len(node.value) == rows and _outside([node], lists):
                    lists[node.name] = LIST
            for cuts in self.along(rows, (0,), lists):
                yield {name: cut for name, cut in cuts.items() if not _is_within(name, lists)}

    def _lists_whole(self, cuts: Cuts) -> Iterator[Cuts]:
        yield cuts | {name: WHOLE for name, cut in cuts.items() if cut == LIST}

    def _squares_whole(self, cuts: Cuts) -> Iterator[Cuts]:
        squares = [node for node in self._optional(cuts) if node.value.shape == (len(node.value),) * 2]
        yield cuts | {node.name: WHOLE for node in squares}

    def _variants(self, cuts: Cuts) -> Iterator[Cuts]:
        """Yield the candidates in which one argument, or all of one shape, has the rows' size only by chance."""
        optional = self._optional(cuts)
        alike: dict[Hashable, list[Node]] = {}
        for node in optional:
            alike.setdefault((node.value.shape, node.value.dtype), []).append(node)
        groups = [*alike.values(), *([node] for node in optional)]
        for group in groups:
            yield cuts | {node.name: WHOLE for node in group}
            shape, dim = group[0].value.shape, cuts[group[0].name].dim
            if len(shape) > 1 and shape[0] == shape[1]:
                yield cuts | {node.name: Cut("rows", 1 - dim) for node in group}
        for node in self._tensors[1:]:
            shape = node.value.shape
            if node.name in self._with_rows and len(shape) > 1 and shape[0] == shape[1]:
                yield cuts | {node.name: Cut("rows", 1 - cuts[node.name].dim)}
        for name, cut in cuts.items():
            if cut == LIST:
                yield cuts | {name: WHOLE}

    def _optional(self, cuts: Cuts) -> list[Node]:
        """Return the tensors that are cut here, but need not have rows."""
        return [node for node in self._tensors if cuts[node.name] != WHOLE and node.name not in self._with_rows]


def _stated(tree: Tree) -> Cuts:
    """Return what the wrappers say. A reading keeps that, since microbatches have lost their wrappers."""
    cuts = {node.name: node.stated for node in tree.nodes if node.stated}
    for given in tree.nodes:
        if not given.is_given:
            continue
        in_parts = []
        for part in given.value.parts:
            nodes = list(node_of(given.name, "", part).walk())
            cuts |= {node.name: node.stated for node in nodes if node.stated}
            rows = rows_of(part) or _length(part)
            in_parts.append({n.name for n in nodes if n.is_list and not n.children and len(n.value) == rows})
        cuts |= dict.fromkeys(set.intersection(*in_parts), LIST)
    return cuts


def _length(part: object) -> int | None:
    return len(part) if isinstance(part, list) else None


def _sizes(tree: Tree, collated: Cuts) -> dict[str, int]:
    """Return the rows of each tensor under the usual rule."""
    sizes = {}
    for node in _outside(tree.nodes, {name: cut for name, cut in collated.items() if cut.kind != "rows"}):
        if node.is_tensor:
            sizes[node.name] = node.value.shape[(node.stated or collated.get(node.name, ROWS)).dim]
    return sizes


def _given_rows(tree: Tree) -> int | None:
    """Return the rows in all parts of the main input, if the user has cut it."""
    for node in tree.by_importance():
        if node.is_given:
            return sum(rows_of(part) or 0 for part in node.value.parts) or None
    return None


def _leading_size(tree: Tree, collated: Cuts) -> int | None:
    """Return the size that `form` compares the others with: the first tensor's outside lists, or else a list's."""
    nodes = _outside(tree.by_importance(), collated)
    lists = {node.name: LIST for node in nodes if node.is_list and node.children}
    for node in _outside(nodes, lists):
        if node.is_tensor:
            return int(node.value.shape[(node.stated or ROWS).dim])
    for node in nodes:
        if node.name in lists:
            return len(node.value)
    return _given_rows(tree)


def _outside(nodes: list[Node], cuts: Cuts) -> list[Node]:
    """Return the nodes that are neither named in `cuts` nor within one that is."""
    if not cuts:
        return nodes
    return [node for node in nodes if node.name not in cuts and not _is_within(node.name, cuts)]


def _is_within(name: str, cuts: Cuts) -> bool:
    return "[" in name and any(name.startswith(f"{outer}[") for outer in cuts)


def _is_unwrapped(node: Node) -> bool:
    return not any(below.stated or below.is_given for below in node.walk())


def _dtype_kind(tensor: Tensor) -> str:
    if tensor.is_floating_point() or tensor.is_complex():
        return "float"
    return "bool" if tensor.dtype == torch.bool else "integer"
