"""What it saves and costs to keep the optimizer or the frozen weights in host memory."""

import functools
from collections.abc import Sequence

from stagewise.plan.costs.activations import StageActivations
from stagewise.plan.costs.machine import Machine
from stagewise.plan.forecast.replicas import ReplicaCosts
from stagewise.plan.programs.collectives import Stages
from stagewise.plan.spec import PlanSpec
from stagewise.plan.units import Unit

_PAGEABLE = 0.5  # the share of the link's speed that is assumed for a copy to or from memory that is not pinned


class OffloadCosts:
    """The figures for a plan's `offload`. On a machine without a `host_link`, such as a CPU, nothing is saved."""

    def __init__(self, plan: PlanSpec, machine: Machine, replicas: ReplicaCosts) -> None:
        self._machine, self._replicas = machine, replicas
        self.moves_frozen = plan.offloads_frozen and machine.host_link > 0
        self.moves_optimizer = plan.offloads_optimizer and machine.host_link > 0 and any(machine.update)
        self.update = machine.host_update if self.moves_optimizer and machine.host_update else machine.update
        """The optimizer's step, on the processor that takes it."""
        self.host_bytes = functools.cache(self._host_bytes)

    def saved_weight_bytes(self, rank: int) -> int:
        """Return the bytes of frozen weights that are away even at the peak, when one part runs and another arrives."""
        if not self.moves_frozen:
            return 0
        frozen = self._frozen(self._replicas.held[rank])
        return sum(frozen.values()) - self._replicas.in_two_parts(rank, list(frozen))

    def activations(self, units: Sequence[Unit], inputs: int) -> StageActivations:
        """Return the activations of some units. An offloaded weight is one of them if it is quantised.

        That is because bitsandbytes holds on to a weight from the forward until the backward.
        """
        figures = StageActivations.of(units, inputs)
        if not self.moves_frozen:
            return figures
        held = sum(unit.quantized_bytes for unit in units)
        return figures._replace(
            saved=figures.saved + held,
            whole_peak=figures.whole_peak + held,
            split_peak=figures.split_peak + held,
            held=held,
        )

    def optimizer_bytes(self, rank: int) -> int:
        """Return the bytes of the optimizer's state and the masters, wherever they are."""
        return round(self.update.state * sum(self._replicas.updated_bytes(rank))) + self._replicas.master_bytes(rank)

    def _host_bytes(self, rank: int) -> int:
        """Return the peak bytes that the optimizer and the frozen weights take in host memory."""
        size, replicas = 0, self._replicas
        if self.moves_frozen:
            size += sum(map(_pinned_bytes, self._frozen(replicas.held[rank]).values()))
        if self.moves_optimizer:  # For the step, the gradients come too, as do the weights that have no masters.
            weights = sum(replicas.updated_bytes(rank)) - replicas.master_bytes(rank)
            size += self.optimizer_bytes(rank) + replicas.updated_gradient_bytes(rank) + weights
            size += replicas.workspace_bytes(rank, self.update)
        return size

    def fetch_seconds(self, group: Stages) -> float:
        """Return the time that a group's frozen weights take to reach the device."""
        return self._group_bytes[group] / self._machine.host_link if self.moves_frozen else 0.0

    def stage_bytes(self, stage: int) -> int:
        """Return the bytes of frozen weights that come to the device for one of a stage's actions."""
        return sum(size for group, size in self._group_bytes.items() if stage in group) if self.moves_frozen else 0

    def update_copy_seconds(self, rank: int) -> float:
        """Return the time in which a step's gradients and weights go to the host, and the new weights come back."""
        size = self._replicas.updated_gradient_bytes(rank) + 2 * self._replicas.version_bytes(rank)
        return size / (_PAGEABLE * self._machine.host_link)

    def _frozen(self, names: Sequence[str]) -> dict[str, int]:
        """Return the bytes of each frozen weight among these tensors."""
        sizes = self._replicas.sizes
        return {name: sizes[name].bytes for name in names if sizes[name].is_frozen}

    @functools.cached_property
    def _group_bytes(self) -> dict[Stages, int]:
        return {group: sum(self._frozen(names).values()) for group, names in self._replicas.groups.items()}


def _pinned_bytes(size: int) -> int:
    """Return what torch's allocator of pinned memory takes for a tensor, which is the next power of two."""
    return 1 << (size - 1).bit_length()
