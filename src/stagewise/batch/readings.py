"""List the ways in which a batch might be cut, most likely first.

Shapes alone cannot tell a square mask from a tensor with rows, or a time-major input from a batch-first one. So this
module only lists the readings that the shapes allow, and the probe tries them on the model.
"""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from stagewise.batch import collators
from stagewise.batch.arguments import Batch
from stagewise.batch.cuts import FLATTENED, LIST, ROWS, WHOLE, Cut, Reading
from stagewise.batch.tree import Node, Tree, is_unwrapped, node_of, rows_of
from stagewise.errors import ConfigError, listing

UNCUT = Reading(uncut=True)
"""The reading under which a batch is a single row. Parts that the user has cut still stay apart."""

_MOST_CANDIDATES = 10

Cuts = dict[str, Cut]


def readings(batch: Batch, model: nn.Module | None) -> list[Reading]:
    """Return the candidate readings, most likely first. Raise `ConfigError` if there is none.

    At most one is not `guessed`, and it normally comes first. A flattened batch is the exception: the guess that cuts
    between documents comes before the certain reading, which does not cut.
    """
    return list(itertools.islice(_distinct(batch, model), _MOST_CANDIDATES))


def likeliest(batch: Batch, model: nn.Module | None) -> Reading:
    """Return the first of the `readings`, without working out the others."""
    return next(_distinct(batch, model))


def unchecked(batch: Batch, model: nn.Module | None) -> Reading:
    """Return the reading that needs no trial on the model. Raise `ConfigError` if all readings are guesses."""
    doubt = ""
    for reading in _distinct(batch, model):
        if not reading.guessed:
            return reading
        doubt = reading.doubt
    raise ConfigError(doubt)


def form_and_rows(batch: Batch, model: nn.Module | None) -> tuple[Hashable, int | None]:
    """Return the batch's form and its likely number of rows.

    The form is a hashable value that is equal for batches to which the same readings apply. It covers the arguments'
    names, nesting, numbers of dimensions, kinds of dtype and boolean switches, but not their sizes.
    """
    tree = Tree(batch, model)
    collated, *as_one_row = collators.conventions(tree, model)
    rows = _leading_size(tree, collated)
    if as_one_row:  # only a flattened batch has a second convention
        rows = len(collators.Layout(tree, collated, model).documents or ()) - 1

    def outline(node: Node, sized: bool) -> Hashable:
        if node.name in collated:
            return collated[node.name]
        if node.wrapper_cut == WHOLE:
            return WHOLE
        if node.is_precut:
            return "given", *(outline(node_of("", "", part), False) for part in node.value.parts[:1])
        if node.is_tensor:
            has_rows = sized and node.value.shape[(node.wrapper_cut or ROWS).dim] == rows
            return node.value.ndim, _dtype_kind(node.value), node.wrapper_cut, has_rows
        if node.is_list and len(node.value) == rows:
            return "for each row", *dict.fromkeys(outline(child, False) for child in node.children)
        if node.children:
            return tuple((child.name.removeprefix(node.name), outline(child, sized)) for child in node.children)
        if node.value is None or isinstance(node.value, bool):  # a switch such as `use_cache` may make rows mix
            return node.value
        return "other"

    arguments = sorted((root.name, outline(root, True)) for root in tree.roots[:-1])
    agreed = len(set(_sizes(tree, collated).values())) <= 1
    return (tuple(arguments), outline(tree.target, True), agreed), rows


def disagreement(counts: dict[str, int]) -> str:
    """Return the error message for arguments with these numbers of rows, or "" if the numbers agree."""
    if len(set(counts.values())) <= 1:
        return ""
    details = listing(f"{name} has {count}" for name, count in counts.items())
    return (
        f"The arguments disagree on the number of rows: {details}. Tensors are cut along dimension 0. "
        "Wrap one that has no batch dimension in sw.Whole, and one that has it elsewhere in sw.Along, "
        "or give it already cut in sw.Microbatches."
    )


def check_filled(tree: Tree, counts: dict[str, int]) -> None:
    """Raise `ConfigError` if the batch has no arguments or no rows, or its `Microbatches` differ in length."""
    if not tree.args and not tree.kwargs and tree.target.value is None:
        raise ConfigError("The batch has no arguments. Pass the model's inputs, as you would to the model.")
    parts = {node.name: len(node.value.parts) for node in tree.nodes if node.is_precut}
    if len(set(parts.values())) > 1:
        details = listing(f"{name} has {count}" for name, count in parts.items())
        raise ConfigError(f"The arguments disagree on the number of parts: {details}. Give each the same number.")
    for sizes in (counts, parts):
        if sizes and not any(sizes.values()):
            raise ConfigError(f"The batch is empty: {listing(sizes)} has no rows. Skip such a batch.")


def _distinct(batch: Batch, model: nn.Module | None) -> Iterator[Reading]:
    """Yield the candidates as readings, without duplicates. Raise `ConfigError` if there is none."""
    tree = Tree(batch, model)
    *flattened, collated = collators.conventions(tree, model)
    sizes = _sizes(tree, collated)
    check_filled(tree, sizes)
    doubt = disagreement(sizes)
    wrapper_cuts = _wrapper_cuts(tree)
    seen = set()
    for cuts, guessed in _candidates(tree, flattened, collated, model):
        unusual = tuple(sorted((name, cut) for name, cut in (cuts | wrapper_cuts).items() if cut != ROWS))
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
        for candidate in _CutGuesser(tree, cuts).along(documents, (0,)):
            yield candidate, True
    guesser = _CutGuesser(tree, collated)
    sizes = set(_sizes(tree, collated).values())
    if len(sizes) <= 1:
        rows = max(sizes, default=_precut_rows(tree))
        yield collated | guesser.lists_for(rows), False
    # A model may use a collator's argument names by chance, and mean something else by them.
    plain_sizes = set(_sizes(tree, {}).values())
    if collated and len(plain_sizes) == 1:
        yield _CutGuesser(tree, {}).lists_for(plain_sizes.pop()), True
    for candidate in guesser.guesses():
        yield candidate, True


class _CutGuesser:
    """Guesses how to cut the arguments that neither a wrapper nor the `fixed` cuts cover."""

    def __init__(self, tree: Tree, fixed: Cuts) -> None:
        self._tree = tree
        self._fixed = fixed
        nodes = _outside(tree.by_importance(), fixed)
        self._tensors = [node for node in nodes if node.is_tensor and not node.wrapper_cut]
        self._lists = [node for node in nodes if node.is_list and not node.children]
        self._tensor_lists = [node for node in nodes if node.is_list and node.children and is_unwrapped(node)]
        self._known_rows = {
            node.value.shape[node.wrapper_cut.dim] for node in nodes if node.is_tensor and node.wrapper_cut
        }
        # The main input and the first target must have rows, or there would be nothing to cut or to compare.
        main = [node for node in nodes if node.is_tensor or node.is_precut][:1]
        target = [node for node in tree.target_nodes() if node.is_tensor][:1]
        self._with_rows = {node.name for node in main + target}
        if any(cut.kind in FLATTENED for cut in fixed.values()):
            self._with_rows = {node.name for node in target}

    def lists_for(self, rows: int | None) -> Cuts:
        """Return the cuts of the plain lists that have an entry for each row."""
        return {node.name: LIST for node in self._lists if len(node.value) == rows}

    def along(self, rows: int, dims: Sequence[int], fixed: Cuts | None = None) -> list[Cuts]:
        """Cut each tensor along the first of `dims` whose size is `rows`, and leave it whole if there is none.

        Return a list with that one candidate, or an empty list if it contradicts a wrapper or leaves the main input or
        the first target whole.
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
        """Yield the candidates, with every common layout before the rare variants of any."""
        batch_first = self._layouts(0)
        time_major = self._layouts(1)
        main_is_list = bool(self._tensors) and any(
            self._tensors[0].name.startswith(f"{node.name}[") for node in self._tensor_lists
        )
        if main_is_list:
            yield from self._as_lists()
        for cuts in batch_first:
            yield cuts
            yield _lists_whole(cuts)
            yield self._squares_whole(cuts)
        yield from self._as_lists()
        for cuts in time_major:
            yield cuts
            yield self._squares_whole(cuts)
        variants: list[Iterable[Cuts]] = [self._variants(cuts) for cuts in batch_first + time_major]
        variants += [[_lists_whole(cuts)] for cuts in time_major]
        for turn in itertools.zip_longest(*variants):
            yield from (cuts for cuts in turn if cuts is not None)

    def _layouts(self, dim: int) -> list[Cuts]:
        """Return the candidates in which the main input has its rows along `dim`."""
        if self._known_rows:
            rows = min(self._known_rows)
        elif self._tensors and self._tensors[0].value.ndim > dim:
            rows = self._tensors[0].value.shape[dim]
        elif not self._tensors and dim == 0:
            rows = _precut_rows(self._tree) or 0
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

    def _squares_whole(self, cuts: Cuts) -> Cuts:
        """Return the variant in which square matrices, such as attention masks, are not cut."""
        squares = [node for node in self._optional(cuts) if node.value.shape == (len(node.value),) * 2]
        return cuts | {node.name: WHOLE for node in squares}

    def _variants(self, cuts: Cuts) -> Iterator[Cuts]:
        """Yield variants for the case that a size equals the number of rows only by chance.

        Each variant changes one argument, or all tensors of one shape and dtype. It leaves them whole, or cuts them
        along the other of their first two dimensions.
        """
        optional = self._optional(cuts)
        alike: dict[Hashable, list[Node]] = {}
        for node in optional:
            alike.setdefault((node.value.shape, node.value.dtype), []).append(node)
        groups = [*alike.values(), *([node] for node in optional)]
        for group in groups:
            yield cuts | {node.name: WHOLE for node in group}
            if _starts_square(group[0]):
                yield cuts | {node.name: Cut("rows", 1 - cuts[group[0].name].dim) for node in group}
        for node in self._tensors[1:]:
            if node.name in self._with_rows and _starts_square(node):
                yield cuts | {node.name: Cut("rows", 1 - cuts[node.name].dim)}
        for name, cut in cuts.items():
            if cut == LIST:
                yield cuts | {name: WHOLE}

    def _optional(self, cuts: Cuts) -> list[Node]:
        """Return the tensors that `cuts` divides, but that need not have rows."""
        return [node for node in self._tensors if cuts[node.name] != WHOLE and node.name not in self._with_rows]


def _lists_whole(cuts: Cuts) -> Cuts:
    """Return the variant in which no list is cut."""
    return cuts | {name: WHOLE for name, cut in cuts.items() if cut == LIST}


def _wrapper_cuts(tree: Tree) -> Cuts:
    """Return the cuts that the user's wrappers prescribe. A reading keeps them, since microbatches have no wrappers."""
    cuts = {node.name: node.wrapper_cut for node in tree.nodes if node.wrapper_cut}
    for precut in tree.nodes:
        if not precut.is_precut:
            continue
        row_lists = []  # for each part, the names of its plain lists that have an entry for each row
        for part in precut.value.parts:
            nodes = list(node_of(precut.name, "", part).walk())
            cuts |= {node.name: node.wrapper_cut for node in nodes if node.wrapper_cut}
            length = len(part) if isinstance(part, list) else None
            rows = rows_of(part) or length
            row_lists.append(
                {node.name for node in nodes if node.is_list and not node.children and len(node.value) == rows}
            )
        cuts |= dict.fromkeys(set.intersection(*row_lists), LIST)
    return cuts


def _sizes(tree: Tree, collated: Cuts) -> dict[str, int]:
    """Return each tensor's number of rows: its size along dimension 0, unless a wrapper or a collator names another."""
    sizes = {}
    for node in _outside(tree.nodes, {name: cut for name, cut in collated.items() if cut.kind != "rows"}):
        if node.is_tensor:
            sizes[node.name] = node.value.shape[(node.wrapper_cut or collated.get(node.name, ROWS)).dim]
    return sizes


def _precut_rows(tree: Tree) -> int | None:
    """Return the total number of rows in the parts of the most important `Microbatches`, if there is one."""
    for node in tree.by_importance():
        if node.is_precut:
            return sum(rows_of(part) or 0 for part in node.value.parts) or None
    return None


def _leading_size(tree: Tree, collated: Cuts) -> int | None:
    """Return the likely number of rows: the size of the first tensor outside a list, or else a list's length."""
    nodes = _outside(tree.by_importance(), collated)
    lists = {node.name: LIST for node in nodes if node.is_list and node.children}
    for node in _outside(nodes, lists):
        if node.is_tensor:
            return int(node.value.shape[(node.wrapper_cut or ROWS).dim])
    for node in nodes:
        if node.name in lists:
            return len(node.value)
    return _precut_rows(tree)


def _outside(nodes: list[Node], cuts: Cuts) -> list[Node]:
    """Return the nodes that are neither named in `cuts` nor inside a container that is."""
    if not cuts:
        return nodes
    return [node for node in nodes if node.name not in cuts and not _is_within(node.name, cuts)]


def _is_within(name: str, cuts: Cuts) -> bool:
    return "[" in name and any(name.startswith(f"{outer}[") for outer in cuts)


def _starts_square(node: Node) -> bool:
    """Return whether the tensor's first two dimensions have the same size, so that either could be the rows."""
    return bool(node.value.ndim > 1 and node.value.shape[0] == node.value.shape[1])


def _dtype_kind(tensor: Tensor) -> str:
    if tensor.is_floating_point() or tensor.is_complex():
        return "float"
    return "bool" if tensor.dtype == torch.bool else "integer"
