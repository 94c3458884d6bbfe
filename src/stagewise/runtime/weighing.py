"""How much each microbatch's mean loss counts towards the batch's.

A mean over labels must be weighted by the valid labels, or uneven padding gives wrong gradients. Which
labels those are is hidden in the user's code: they may be shifted, or ignored under any index. So
planning watches the loss being computed, and follows each label from the batch to the cross-entropy.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from stagewise import private
from stagewise.batch.arguments import Batch
from stagewise.errors import ConfigError
from stagewise.values.nested import tensors_in

_IGNORE = -100
_SIGNATURES = {function: inspect.signature(function) for function in (F.cross_entropy, F.nll_loss)}
_COPIES = frozenset(("to", "long", "int", "type", "cpu", "cuda", "clone", "contiguous", "detach", "alias"))
_MOVES = frozenset(
    (
        "view",
        "reshape",
        "flatten",
        "ravel",
        "squeeze",
        "unsqueeze",
        "transpose",
        "permute",
        "t",
        "__getitem__",
        "slice",
        "pad",
    )
)
_FIRST = 2**40  # labels are numbered from here, beyond any value that pads them


class Term(NamedTuple):
    """One call of cross-entropy or its kin, on integer labels."""

    labels: Tensor
    ignore: int
    classes: Tensor | None
    mean: bool

    def size(self) -> Tensor:
        """What its mean is over."""
        valid = self.labels != self.ignore
        if self.classes is None:
            return valid.sum()
        # A label out of range is for the loss itself to report.
        labels = self.labels[valid].long().clamp(0, len(self.classes) - 1)
        return self.classes.to(labels.device, torch.float64)[labels].sum()


def term_of(function: Callable[..., Any], args: Any, kwargs: Any) -> Term | None:
    if function not in _SIGNATURES:
        return None
    given = _SIGNATURES[function].bind(*args, **kwargs).arguments
    if given["target"].is_floating_point():
        return None
    mean = given.get("reduction", "mean") == "mean"
    return Term(given["target"], given.get("ignore_index", _IGNORE), given.get("weight") if mean else None, mean)


@dataclass(frozen=True, eq=False)
class Rule:
    over: str
    """`"rows"`, `"labels"`, `"nothing"` for a sum, `"counted"` for labels that the model makes, or `"unknown"`."""
    path: str = ""
    shifted: bool = False
    ignore: int = _IGNORE
    classes: Tensor | None = None

    def __str__(self) -> str:
        return {
            "labels": f"Microbatches are weighted by the valid labels in {self.path}{', shifted' * self.shifted}.",
            "nothing": "The loss is a sum, so the microbatches' losses are added up.",
            "counted": "The loss makes its own labels, so an extra forward counts them; loss_weight= would save that.",
        }.get(self.over, "")


class Size(NamedTuple):
    """Of one microbatch."""

    rows: int
    counted: float | None = None
    """Its valid labels, or what `loss_weight` says."""
    padded: bool = False
    """Whether it has labels that are ignored."""


def sizes(rule: Rule, microbatches: list[Batch], loss_weight: Callable[[Any], Any] | None) -> list[Size]:
    if loss_weight is not None:
        return [Size(own.rows, _checked(loss_weight(_target(own)))) for own in microbatches]
    found = _labels(rule, microbatches) if rule.over in ("labels", "unknown") else []
    if not found:
        return [Size(own.rows) for own in microbatches]
    counts = zip(microbatches, _label_counts(rule, found), found, strict=True)
    return [Size(own.rows, count, count < labels.numel()) for own, count, labels in counts]


def weights(rule: Rule, found: list[Size], given: bool) -> list[float]:
    """The factor of each microbatch's loss. `given`: by `loss_weight`."""
    if rule.over == "nothing" and not given:
        return [1.0] * len(found)
    counted = [size.counted for size in found]
    by_labels = None not in counted and (given or rule.over == "labels" or any(size.padded for size in found))
    return shares(counted if by_labels else [size.rows for size in found])


def shares(amounts: list[Any]) -> list[float]:
    total = sum(amounts)
    return [amount / total if total else 0.0 for amount in amounts]


def _target(microbatch: Batch) -> Any:
    return microbatch.kwargs.get("labels", microbatch.kwargs) if microbatch.target is None else microbatch.target


def _checked(weight: Any) -> float:
    if (isinstance(weight, Tensor) and weight.numel() != 1) or weight is None or not 0 <= weight < float("inf"):
        raise ConfigError(f"loss_weight returned {weight!r}. It must return one number, 0 or more.")
    return float(weight)


def _labels(rule: Rule, microbatches: list[Batch]) -> list[Tensor]:
    found = [_target(own) if rule.over == "unknown" else own.at(rule.path) for own in microbatches]
    if rule.over != "unknown" and not all(map(_are_labels, found)):
        raise ConfigError(f"The loss took its labels from {rule.path}, but this batch has no such integer tensor.")
    return found if all(map(_are_labels, found)) else []


def _label_counts(rule: Rule, found: list[Tensor]) -> list[float]:
    if rule.classes is None and len({labels.shape for labels in found}) == 1:
        joined = torch.stack(found)
        return ((joined[..., 1:] if rule.shifted else joined) != rule.ignore).reshape(len(found), -1).sum(1).tolist()
    terms = [Term(labels[..., 1:] if rule.shifted else labels, rule.ignore, rule.classes, True) for labels in found]
    return torch.stack([term.size() for term in terms]).tolist()


def _are_labels(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point() and value.dtype != torch.bool


class LossWatcher(TorchFunctionMode):
    """Finds the rule. Each integer tensor of the batch gets a numbered twin, which is rearranged whenever it is."""

    def __init__(self, leaves: dict[str, Any]) -> None:
        super().__init__()
        self._twins = WeakIdKeyDictionary()
        self._reductions = WeakIdKeyDictionary()
        self._numbers: dict[str, Tensor] = {}
        self._rules: list[tuple[bool, Rule | None]] = []
        for path, leaf in leaves.items():
            if _are_labels(leaf) and leaf.layout == torch.strided:
                self._numbers[path] = torch.arange(_FIRST, _FIRST + leaf.numel()).view(leaf.shape)
                self._twins[leaf] = path, self._numbers[path], private.version(leaf)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = function(*args, **kwargs), getattr(function, "__name__", "").partition(".")[0]
        if not isinstance(result, Tensor) or not args or not isinstance(args[0], Tensor):
            return result
        if term := term_of(function, args, kwargs):
            self._rules.append((term.mean, self._traced(term)))
        if "reduction" in kwargs or (name in _COPIES | {"float"} and args[0] in self._reductions):
            self._reductions[result] = kwargs.get("reduction") or self._reductions[args[0]]
        if (twin := self._twin(args[0])) and name in _COPIES:
            self._twins[result] = *twin, private.version(result)
        elif twin and name in _MOVES and not tensors_in((args[1:], kwargs)):
            numbers = (Tensor.reshape if name == "view" else function)(twin[1], *args[1:], **kwargs)
            self._twins[result] = twin[0], numbers, private.version(result)
        return result

    def rule(self, loss: Tensor) -> Rule:
        with private.plain_tensors():
            reduction = self._reductions.get(loss) or self._reductions.get(private.base(loss))  # outer code has views
        if reduction == "sum":
            return Rule("nothing")
        means = [rule for mean, rule in self._rules if mean]
        rules = means or [rule for _, rule in self._rules]
        if rules and rules[0] and all(rule and _alike(rule, rules[0]) for rule in rules):
            return rules[0]
        return Rule("counted" if means else "rows" if reduction else "unknown")

    def _twin(self, tensor: Tensor) -> tuple[str, Tensor] | None:
        entry = self._twins.get(tensor)
        return entry[:2] if entry and entry[2] == private.version(tensor) else None

    def _traced(self, term: Term) -> Rule | None:
        if (twin := self._twin(term.labels)) is None:
            return None
        path, numbers = twin
        used, original = numbers[numbers >= _FIRST].sort().values, self._numbers[path]
        if (term.labels.cpu()[numbers < _FIRST] == term.ignore).all():
            for shifted in (False, True)[: 1 + (original.ndim > 0)]:
                if torch.equal(used, (original[..., 1:] if shifted else original).flatten()):
                    classes = None if term.classes is None else term.classes.detach().cpu()
                    return Rule("labels", path, shifted, term.ignore, classes)
        return None


def _alike(a: Rule, b: Rule) -> bool:
    classes = [None if rule.classes is None else rule.classes.tolist() for rule in (a, b)]
    return (a.path, a.shifted, a.ignore, classes[0]) == (b.path, b.shifted, b.ignore, classes[1])
