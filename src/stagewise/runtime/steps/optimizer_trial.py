"""Find out by a trial whether an optimizer gives the same update when each worker has only a share of the weights.

Nothing in an optimizer's interface says whether it clips by a global norm, adapts one step size for all parameters,
or looks at a whole matrix. So the user's factory is given small stand-ins for the model's parameters, and the
optimizer is run on them. The update of a share must stay the same in two further runs:

- The rest gets other weights and gradients, which end up as large as their dtype allows, so that any clip acts.
  The optimizer draws the same random numbers in this run, so stochastic rounding does not look like coupling.
- The rest is absent, as on a worker. That shows a dependence on counts or shapes, if the optimizer draws nothing.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.model import randomness
from stagewise.model.randomness import RngKey
from stagewise.model.state import absent, blueprint
from stagewise.runtime.optim import optimizer as optimizers
from stagewise.runtime.rank import RankState
from stagewise.runtime.tracking.variables import preserved, variables

Share = dict[str, tuple[slice, ...]]
"""The parameters that a worker has, each with the index of its elements."""
Changes = list[dict[str, Tensor]]
"""How far each parameter has moved from its start, after each of the steps that are compared."""

_SIDE = 8  # of a stand-in, at most
_ALIKE = 4  # parameters of one kind that are tried
_MOST = 24  # parameters that are tried
_SHORT, _LONG = 4, 128  # steps; a global step size may adapt only after a warm-up
_SURGE = (1e4, 1e8, 1e16, 1e32, 1e64, 1e128)  # the size of the other gradients in the last steps


def check(rank: RankState) -> None:
    """Refuse an optimizer that the workers cannot divide. All call this, before the optimizer is narrowed."""
    optimization = rank.training.optimization
    assert optimization is not None
    context, size = rank.context, sum(len(group["params"]) for group in optimization.optimizer.param_groups)
    may_couple = (
        size > 1 and not optimization.is_stock and (context.pp_size > 1 or rank.model.param_placement.shard is not None)
    )
    if not (may_couple or (size and context.tp_size > 1)):
        return
    if optimization.is_prebuilt and not rank.options.survey:  # each process has made its own, for its own stage
        return
    optimization.coupled = rank.context.broadcast("optimizer=", lambda: _try(rank))


def check_placement(rank: RankState) -> None:
    """Refuse an optimizer that couples its parameters, unless whoever updates a trained parameter updates them all."""
    optimization = rank.training.optimization
    if optimization is None or not optimization.coupled:
        return

    def updated() -> set[str]:
        members = {id(parameter) for group in optimization.optimizer.param_groups for parameter in group["params"]}
        return {
            name
            for name, weight in rank.model.param_placement.updated.items()
            if weight.requires_grad and id(weight) in members
        }

    shares = [share for share in rank.context.all_gather("optimizer=", updated) if share]
    if any(share != shares[0] or share & rank.model.param_placement.tensor_parallel.cuts.keys() for share in shares):
        raise ConfigError(
            f"{type(optimization.optimizer).__name__} couples its parameters: in a trial, the update of one depended "
            "on the others, as it does with a global gradient norm or step size. But each worker updates only its "
            "own. To clip by the global norm, switch that off in the optimizer and give clip_norm=. Otherwise use an "
            "optimizer that treats each parameter by itself, such as AdamW, or ranks=1 with replicas= and no shard=."
        )


def _try(rank: RankState) -> bool:
    """Return whether the optimizer couples its parameters, and refuse one that cannot update slices."""
    assert rank.training.optimization is not None
    kind = type(rank.training.optimization.optimizer).__name__
    try:
        trial = _Trial(rank)
        coupled = any(trial.differs(dict.fromkeys(trial.names[first::2], ())) for first in (0, 1))
        whole = not coupled and trial.differs(trial.first_slice())
    except Exception as error:
        raise ConfigError(
            f"{kind} failed in the trial that shows whether it treats each parameter by itself, with "
            f"{type(error).__name__}: {error}\nBuild it from the argument of optimizer=, and let its step() work "
            "without a closure, on parameters of any size."
        ) from error
    if whole:
        raise ConfigError(
            f"{kind} looks at a whole parameter at once, of which tensor_parallel gives each slice a part. "
            "Use one that treats each element by itself, such as AdamW, or use replicas with shard=."
        )
    return coupled


class _Trial:
    def __init__(self, rank: RankState) -> None:
        optimization, options = rank.training.optimization, rank.options
        assert optimization is not None
        self._device, self._cuts, self._real = (
            rank.context.device,
            rank.model.param_placement.tensor_parallel.cuts,
            rank.model.tensors.parameters,
        )
        self._steps = _SHORT if optimization.is_stock else _LONG
        self._groups = _names_in(optimization.optimizer, self._real)
        self._sparse = {id(m.weight) for m in rank.model.front.root.modules() if getattr(m, "sparse", None) is True}
        # Pickling drops an optimizer's own attributes. A scheduler has replaced its step.
        attributes = {}
        if optimization.is_prebuilt:
            attributes = {key: value for key, value in vars(optimization.optimizer).items() if key != "step"}
        # In a copy, a factory that refers to the model finds the stand-ins there.
        copied = options.optimizer, options.param_groups, self._real, attributes
        self._blueprint = blueprint.for_this_process(copied, rank.model.tensors, rank.model.front.root.modules())
        self._variables = variables(
            nn.Module(), [options.optimizer, options.param_groups, type(optimization.optimizer)]
        )
        self.names = self._sample()
        self._rng_key = False
        self._shrink_late = False
        try:
            self._expected = self._run(None, self._steps)
        except Exception:  # the factory may choose parameters by their sizes
            self._shrink_late = True
            self._expected = self._run(None, self._steps)

    def first_slice(self) -> Share:
        """Return the share of the sliced parameters that the first of two slices has."""
        share = {}
        for name in self._cuts.keys() & self.names:
            index = [slice(None)] * self._real[name].ndim
            index[self._cuts[name]] = slice(self._shape(name)[self._cuts[name]] // 2)
            share[name] = tuple(index)
        return share

    def differs(self, share: Share) -> bool:
        """Return whether the update of the share depends on the rest."""
        if not share:
            return False
        distance = _distance(self._expected, self._run(share, self._steps), share)
        # An optimizer that seeds itself from the clock differs even from itself.
        if distance > 1e-6 and distance > 3 * _distance(self._expected, self._run(None, self._steps), share):
            return True
        if self._rng_key:
            return False
        try:
            alone = self._run(share, _SHORT, alone=True)
        except Exception:  # if it cannot do without the rest, its first real step says so
            return False
        # Kernels for several tensors at once may round differently for fewer, in 16 bits even.
        return _distance(self._expected[:_SHORT], alone, share) > 0.05

    def _sample(self) -> list[str]:
        """Return some parameters of each kind, with those of one kind next to each other."""
        kinds: dict[Any, list[str]] = {}
        for position, names in enumerate(self._groups):
            for name in names:
                weight = self._real[name]
                if weight.is_floating_point() or weight.is_complex():
                    kind = position, weight.ndim, weight.dtype, weight.requires_grad, self._cuts.get(name)
                    kinds.setdefault(kind, []).append(name)
        return _ends([name for names in kinds.values() for name in _ends(names, _ALIKE)], _MOST)

    def _shape(self, name: str) -> list[int]:
        shape = [min(size, _SIDE) for size in self._real[name].shape]
        if name in self._cuts:
            shape[self._cuts[name]] = max(shape[self._cuts[name]], 2)
        return shape

    def _run(self, share: Share | None, steps: int, alone: bool = False) -> Changes:
        """Train the stand-ins. All that is outside the share is disturbed, or is left out if `alone`."""
        generator = torch.Generator().manual_seed(0)

        def values(name: str, usual: Tensor, other: Tensor) -> Tensor:
            if share is None:
                chosen = usual
            elif alone:
                chosen = usual[share.get(name, ())]
            else:
                largest = torch.finfo(self._real[name].dtype).max / 2
                chosen = other.clamp(-largest, largest)
                if name in share:
                    chosen[share[name]] = usual[share[name]]
            return chosen.to(self._device, self._real[name].dtype, copy=True).contiguous()

        def normal(name: str) -> Tensor:
            return torch.randn(self._shape(name), generator=generator, dtype=torch.float64, device="cpu")

        # An update of any size shows in a weight that is zero.
        starts = {name: values(name, normal(name).relu(), normal(name)) for name in self.names}
        directions = {name: normal(name) for name in self.names}
        names = list(share or ()) if alone else self.names
        sizes = [10.0 ** (step % 3) for step in range(steps)]
        changes: Changes = []
        with self._undoing():
            optimizer, weights = self._build({name: starts[name] for name in names})
            for step, size in enumerate(sizes if alone else [*sizes, *_SURGE]):
                for name in self.names:
                    noise = normal(name)
                    gradient = values(name, directions[name] + noise, (directions[name] - noise) * size)
                    if name in names:
                        weights[name].grad = gradient.to_sparse(1) if id(self._real[name]) in self._sparse else gradient
                try:
                    self._step(optimizer, step)
                except Exception:
                    if step < steps:
                        raise
                    break  # it objects to such large gradients
                if step < _SHORT or step >= steps - 1:
                    changes.append({name: weights[name].detach() - starts[name] for name in names})
        if share is None and not any(change.isfinite().any() for change in changes[0].values()) and names:
            raise ValueError("It made all weights NaN.")
        return changes

    def _step(self, optimizer: Optimizer, step: int) -> None:
        if step:
            optimizer.step()
            return
        reached = [*self._variables, *variables(nn.Module(), [vars(optimizer)])]
        generators = [variable for variable in reached if variable.generator is not None]
        state = randomness.other_state()
        with _Drawing() as drawing:
            optimizer.step()
        self._rng_key |= drawing.seen or bool(generators) or state != randomness.other_state()

    def _build(self, starts: dict[str, Tensor]) -> tuple[Optimizer, dict[str, Tensor]]:
        """Return a new optimizer that has only the stand-ins with those values, and all stand-ins."""
        factory, param_groups, weights, attributes = self._blueprint.build(blueprint.copier(self._device))

        def shrink() -> None:
            for name, weight in weights.items():
                if name in starts:
                    absent.fill(weight, starts[name].clone())
                else:
                    absent.fill(weight, torch.zeros(self._shape(name), dtype=weight.dtype, device=self._device))

        if self._shrink_late:
            for weight in weights.values():
                absent.fill(weight, torch.zeros((), dtype=weight.dtype, device=self._device).expand(weight.shape))
        else:
            shrink()
        optimizer = factory(optimizers.groups_of(param_groups, weights))
        if _names_in(optimizer, weights) != self._groups:  # and so it may be the user's own, which must not step
            raise ValueError("It has other parameters than it was given.")
        vars(optimizer).update(attributes)
        shrink()
        for name in starts:
            state = optimizer.state.get(weights[name], {})
            for key, value in state.items():  # some optimizers make their state at once
                if isinstance(value, Tensor) and value.shape == self._real[name].shape:
                    state[key] = value[tuple(map(slice, starts[name].shape))].clone()
        # The rate may be too small to show anything, and be replaced later.
        rate = max([0.01, *(float(group.get("lr") or 0) for group in optimizer.param_groups)])
        for group, names in zip(optimizer.param_groups, self._groups, strict=True):
            group["params"][:] = [weights[name] for name in names if name in starts]
            if group.get("lr") is not None:
                group["lr"] = rate
        if callable(train := getattr(optimizer, "train", None)):  # schedule-free optimizers have modes
            train()
        return optimizer, weights

    @contextlib.contextmanager
    def _undoing(self) -> Iterator[None]:
        """Start each run from the same state of the generators and the user's variables, and leave no trace."""
        with randomness.preserved([self._device]), preserved(self._variables), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            RngKey(("trial",), self._device).reseed("optimizer")
            yield


class _Drawing(private.DispatchMode):
    """Notes whether any operation draws random numbers."""

    seen = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= torch.Tag.nondeterministic_seeded in operator.tags
        return operator(*args, **(kwargs or {}))


def _names_in(optimizer: Optimizer, weights: dict[str, Tensor]) -> list[list[str]]:
    names = {id(weight): name for name, weight in weights.items()}
    return [[names.get(id(weight), "") for weight in group["params"]] for group in optimizer.param_groups]


def _ends(names: list[str], count: int) -> list[str]:
    if len(names) <= count:
        return names
    return names[: count // 2] + names[-count // 2 :]


def _distance(expected: Changes, found: Changes, share: Share) -> float:
    """Return the largest relative difference between two runs' changes of the share."""
    largest = 0.0
    for first, second in zip(expected, found, strict=False):
        for name, index in share.items():
            a, b = first[name][index], second[name][index]
            a, b = (x.cpu().to(torch.complex128).nan_to_num(0.0, 0.0, 0.0) for x in (a, b))
            if not torch.equal(a, b):
                largest = max(largest, float((a - b).norm() / torch.maximum(a.norm(), b.norm())))
    return largest
