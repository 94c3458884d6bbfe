"""Find out by a trial whether an optimizer gives the same update when each worker has only a share of the weights.

Nothing in an optimizer's interface says whether it clips by a global norm, adapts one step size for all parameters,
or looks at a whole matrix. So the user's factory is given small stand-ins for the model's parameters, and the
optimizer is run on them. The update of a share must stay the same in two further runs:

- The other parameters get other weights and gradients, which end up as large as their dtype allows, so that any clip
  acts. The optimizer draws the same random numbers in this run, so stochastic rounding does not look like coupling.
- The other parameters are absent, as on a worker. That shows a dependence on their number or their shapes. This run is
  left out if the optimizer draws random numbers, since it would then draw other ones.
"""

import logging
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stagewise import private
from stagewise.errors import ConfigError
from stagewise.model import randomness
from stagewise.model.randomness import RngKey
from stagewise.model.state import absent, blueprint
from stagewise.runtime.local_model import LocalModel
from stagewise.runtime.optim.masters import stepped_dtype
from stagewise.runtime.optim.optimizer import Optimization, all_groups, groups_of, kind_of, listed, set_mode
from stagewise.runtime.rank import RankState
from stagewise.runtime.tracking.variables import preserved, variables

logger = logging.getLogger(__name__)

Share = dict[str, tuple[slice, ...]]
"""The parameters that a worker has, each with the index of its elements. An empty index means the whole parameter."""
Changes = list[dict[str, Tensor]]
"""How far each parameter has moved from its start, after each of the steps that are compared."""

_MAX_SIDE = 8  # the largest size of a stand-in along any dimension
_MAX_ALIKE = 4  # how many parameters of one kind are tried
_MAX_TRIED = 24  # how many parameters are tried in all
_FEW_STEPS, _MANY_STEPS = 4, 128  # a global step size may adapt only after a warm-up
_SURGE = (1e4, 1e8, 1e16, 1e32, 1e64, 1e128)  # the size of the gradients outside the share in the last steps


def check(rank: RankState) -> None:
    """Run the trial if the workers may divide the parameters, and record its result in `Optimization.coupled`.

    Refuse an optimizer that fails in it, or that cannot update tensor-parallel shards. All workers must call this,
    before the optimizer is narrowed to their own parameters.
    """
    model, context, optimization = rank.model, rank.context, rank.training.optimization
    assert optimization is not None
    count = sum(len(group["params"]) for group in optimization.param_groups)
    is_divided = context.pp_size > 1 or model.param_placement.shard is not None
    may_couple = count > 1 and is_divided and not optimization.is_stock
    # With survey=False, a prebuilt optimizer is one that each process has made for its own stage.
    is_per_stage = optimization.is_prebuilt and not rank.options.survey
    if (may_couple or (count and model.param_placement.cuts)) and not is_per_stage:
        optimization.coupled = context.broadcast("optimizer=", lambda: _couples(model, optimization))


def check_placement(rank: RankState) -> None:
    """Refuse an optimizer that couples its parameters, unless each worker updates all trained ones, whole, or none."""
    optimization, placement = rank.training.optimization, rank.model.param_placement
    if optimization is None or not optimization.coupled:
        return

    def updated() -> set[str]:
        members = {id(parameter) for group in optimization.param_groups for parameter in group["params"]}
        return {name for name, weight in placement.updated.items() if weight.requires_grad and id(weight) in members}

    shares = [share for share in rank.context.all_gather("optimizer=", updated) if share]
    if any(share != shares[0] or share & placement.cuts.keys() for share in shares):
        raise ConfigError(
            f"{kind_of(optimization.optimizers)} couples its parameters: in a trial, the update of one depended "
            "on the others, as it does with a global gradient norm or step size. But each worker updates only its "
            "own. To clip by the global norm, switch that off in the optimizer and give clip_norm=. Otherwise use an "
            "optimizer that treats each parameter by itself, such as AdamW, or ranks=1 with replicas= and no shard=."
        )


def _couples(model: LocalModel, optimization: Optimization) -> bool:
    """Return whether the optimizer couples its parameters. Refuse one that cannot update tensor-parallel shards."""
    kind = kind_of(optimization.optimizers)
    try:
        trial = _Trial(model, optimization)
        coupled = any(trial.depends_on_rest(dict.fromkeys(trial.names[first::2], ())) for first in (0, 1))
        needs_whole = not coupled and trial.depends_on_rest(trial.first_shard())
    except Exception as error:
        raise ConfigError(
            f"{kind} failed in the trial that shows whether it treats each parameter by itself, with "
            f"{type(error).__name__}: {error}\nBuild it from the argument of optimizer=, and let its step() work "
            "without a closure, on parameters of any size."
        ) from error
    if needs_whole:
        option = "tensor_parallel" if model.context.tp_size > 1 else "expert_parallel"
        raise ConfigError(
            f"{kind} looks at a whole parameter at once, of which {option} gives each rank a part. "
            "Use one that treats each element by itself, such as AdamW, or use replicas with shard=."
        )
    logger.info("In a trial, %s %s.", kind, "couples its parameters" if coupled else "treats each parameter by itself")
    return coupled


class _Trial:
    """Runs copies of the user's optimizer on small stand-ins. The constructor makes the undisturbed run."""

    def __init__(self, model: LocalModel, optimization: Optimization) -> None:
        options, optimizers, root = model.options, optimization.optimizers, model.front.root
        self._device = model.context.device
        self._parameters, self._cuts = model.tensors.parameters, model.param_placement.cuts
        self._dtypes = {name: stepped_dtype(weight, options.precision) for name, weight in self._parameters.items()}
        self._steps = _FEW_STEPS if optimization.is_stock else _MANY_STEPS
        self._groups = _names_by_group(optimizers, self._parameters)
        self._sparse = {id(module.weight) for module in root.modules() if getattr(module, "sparse", None) is True}
        # Pickling drops the attributes that an optimizer has added. `step` is left out, as a scheduler has patched it.
        attributes = [
            {key: value for key, value in vars(optimizer).items() if optimization.is_prebuilt and key != "step"}
            for optimizer in optimizers
        ]
        # The factory and the parameters are copied together, so a factory that refers to the model finds the stand-ins.
        copied = options.optimizer, options.param_groups, self._parameters, attributes
        self._blueprint = blueprint.for_this_process(copied, model.tensors, root.modules())
        self._variables = variables(nn.Module(), [options.optimizer, options.param_groups, *map(type, optimizers)])
        self.names = self._sample()
        """The parameters that are tried."""
        self._draws = False
        """Whether the optimizer may draw random numbers."""
        self._shrink_late = False
        """Whether the factory sees the parameters' real shapes, so that they shrink only after it has returned."""
        try:
            self._expected = self._run(None, self._steps)
        except Exception as error:  # the factory may choose parameters by their sizes
            logger.debug("The optimizer fails on small parameters, so it is built on the real shapes: %r", error)
            self._shrink_late = True
            self._expected = self._run(None, self._steps)

    def first_shard(self) -> Share:
        """Return the share that the first of two tensor-parallel ranks has of the sharded parameters."""
        share = {}
        for name in self._cuts.keys() & self.names:
            index = [slice(None)] * self._parameters[name].ndim
            index[self._cuts[name]] = slice(self._shape(name)[self._cuts[name]] // 2)
            share[name] = tuple(index)
        return share

    def depends_on_rest(self, share: Share) -> bool:
        """Return whether the update of the share depends on anything outside it."""
        if not share:
            return False
        distance = _distance(self._expected, self._run(share, self._steps), share)
        # An optimizer that seeds itself from the clock differs even from itself.
        if distance > 1e-6 and distance > 3 * _distance(self._expected, self._run(None, self._steps), share):
            return True
        if self._draws:
            return False
        try:
            alone = self._run(share, _FEW_STEPS, alone=True)
        except Exception as error:
            logger.debug("The optimizer fails on a share of the parameters, as its first real step may: %r", error)
            return False
        # Fused and foreach kernels may round differently for fewer tensors, and may do so in 16 bits.
        return _distance(self._expected[:_FEW_STEPS], alone, share) > 0.05

    def _sample(self) -> list[str]:
        """Return some parameters of each kind. Those of one kind are adjacent, so that `names[::2]` divides them."""
        kinds: dict[Any, list[str]] = {}
        for position, names in enumerate(self._groups):
            for name in names:
                weight = self._parameters[name]
                if weight.is_floating_point() or weight.is_complex():
                    kind = position, weight.ndim, weight.dtype, weight.requires_grad, self._cuts.get(name)
                    kinds.setdefault(kind, []).append(name)
        return _ends([name for names in kinds.values() for name in _ends(names, _MAX_ALIKE)], _MAX_TRIED)

    def _shape(self, name: str) -> list[int]:
        """Return the shape of a parameter's stand-in."""
        shape = [min(size, _MAX_SIDE) for size in self._parameters[name].shape]
        if name in self._cuts:
            shape[self._cuts[name]] = max(shape[self._cuts[name]], 2)
        return shape

    def _run(self, share: Share | None, steps: int, alone: bool = False) -> Changes:
        """Train the stand-ins. With a `share`, everything outside it is disturbed, or is left out if `alone`."""
        generator = torch.Generator().manual_seed(0)

        def values(name: str, usual: Tensor, disturbed: Tensor) -> Tensor:
            """Return a weight or a gradient that is `usual` within the share and `disturbed` outside it."""
            if share is None:
                chosen = usual
            elif alone:
                chosen = usual[share.get(name, ())]
            else:
                largest = torch.finfo(self._dtypes[name]).max / 2
                chosen = disturbed.clamp(-largest, largest)
                if name in share:
                    chosen[share[name]] = usual[share[name]]
            return chosen.to(self._device, self._dtypes[name], copy=True).contiguous()

        def normal(name: str) -> Tensor:
            return torch.randn(self._shape(name), generator=generator, dtype=torch.float64, device="cpu")

        # Half of the elements start at zero, where rounding cannot hide even the smallest update.
        starts = {name: values(name, normal(name).relu(), normal(name)) for name in self.names}
        directions = {name: normal(name) for name in self.names}
        names = list(share or ()) if alone else self.names
        sizes = [10.0 ** (step % 3) for step in range(steps)]
        changes: Changes = []
        # Every run starts from the same state of the generators and of the user's variables, and leaves no trace.
        with randomness.preserved([self._device]), preserved(self._variables), warnings.catch_warnings(action="ignore"):
            RngKey(("trial",), self._device).reseed("optimizer")
            optimizers, weights = self._build({name: starts[name] for name in names})
            for step, size in enumerate(sizes if alone else [*sizes, *_SURGE]):
                for name in self.names:
                    noise = normal(name)
                    gradient = values(name, directions[name] + noise, (directions[name] - noise) * size)
                    if name in names:
                        is_sparse = id(self._parameters[name]) in self._sparse
                        weights[name].grad = gradient.to_sparse(1) if is_sparse else gradient
                try:
                    for optimizer in optimizers:
                        self._step(optimizer, step)
                except Exception as error:
                    if step < steps:
                        raise
                    logger.debug("The optimizer refuses gradients of size %g, so the run ends: %r", size, error)
                    break
                if step < _FEW_STEPS or step >= steps - 1:
                    changes.append({name: weights[name].detach() - starts[name] for name in names})
        if share is None and not any(change.isfinite().any() for change in changes[0].values()) and names:
            raise ValueError("It made all weights NaN.")
        return changes

    def _step(self, optimizer: Optimizer, step: int) -> None:
        """Take a step. In the first one, find out whether the optimizer may draw random numbers."""
        if step > 0:
            optimizer.step()
            return
        reachable = [*self._variables, *variables(nn.Module(), [vars(optimizer)])]
        self._draws |= any(variable.generator is not None for variable in reachable)
        state_before = randomness.python_numpy_state()
        with _RandomOpDetector() as detector:
            optimizer.step()
        self._draws |= detector.seen or state_before != randomness.python_numpy_state()

    def _build(self, starts: dict[str, Tensor]) -> tuple[list[Optimizer], dict[str, Tensor]]:
        """Return new optimizers for only the stand-ins in `starts`, with those values, and all stand-ins by name."""
        factory, param_groups, weights, attributes = self._blueprint.build(blueprint.copier(self._device))

        def shrink() -> None:
            for name, weight in weights.items():
                if name in starts:
                    absent.fill(weight, starts[name].clone())
                else:
                    absent.fill(weight, torch.zeros(self._shape(name), dtype=self._dtypes[name], device=self._device))

        if self._shrink_late:  # expanding a scalar gives the real shape without its memory
            for weight in weights.values():
                absent.fill(weight, torch.zeros((), dtype=weight.dtype, device=self._device).expand(weight.shape))
        else:
            shrink()
        optimizers = listed(factory(groups_of(param_groups, weights)))
        if _names_by_group(optimizers, weights) != self._groups:  # it may be the user's own, which must not step
            raise ValueError("It has other parameters than it was given.")
        shrink()
        for optimizer, added in zip(optimizers, attributes, strict=True):
            vars(optimizer).update(added)
            for name in starts:
                state = optimizer.state.get(weights[name], {})
                for key, value in state.items():  # some optimizers make their state in the constructor
                    if isinstance(value, Tensor) and value.shape == self._parameters[name].shape:
                        state[key] = value[tuple(map(slice, starts[name].shape))].clone()
            # The initial rate may be too small to show anything, as before a warm-up.
            rate = max([0.01, *(float(group.get("lr") or 0) for group in optimizer.param_groups)])
            for group in optimizer.param_groups:
                if group.get("lr") is not None:
                    group["lr"] = rate
        for group, names in zip(all_groups(optimizers), self._groups, strict=True):
            group["params"][:] = [weights[name] for name in names if name in starts]
        set_mode(optimizers, training=True)
        return optimizers, weights


class _RandomOpDetector(private.DispatchMode):
    """Notes whether any operation draws random numbers."""

    seen = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= torch.Tag.nondeterministic_seeded in operator.tags
        return operator(*args, **(kwargs or {}))


def _names_by_group(optimizers: list[Optimizer], weights: dict[str, Tensor]) -> list[list[str]]:
    names = {id(weight): name for name, weight in weights.items()}
    return [[names.get(id(weight), "") for weight in group["params"]] for group in all_groups(optimizers)]


def _ends(names: list[str], count: int) -> list[str]:
    """Return at most `count` of the names: half from the start and half from the end."""
    if len(names) <= count:
        return names
    return names[: count // 2] + names[-count // 2 :]


def _distance(expected: Changes, actual: Changes, share: Share) -> float:
    """Return the largest relative difference between two runs' changes of the share."""
    largest = 0.0
    for after_step in zip(expected, actual, strict=False):
        for name, index in share.items():
            a, b = (changes[name][index].cpu().to(torch.complex128).nan_to_num(0.0, 0.0, 0.0) for changes in after_step)
            if not torch.equal(a, b):
                largest = max(largest, float((a - b).norm() / torch.maximum(a.norm(), b.norm())))
    return largest
