"""DeepSpeed's `DualPipeVModule`, of which each process has two stages."""

from typing import Any

from torch import nn

from stagewise.compat.deepspeed.model.module import MODULE_GUARD, PipelineModule


@MODULE_GUARD.adopt
class DualPipeVModule(PipelineModule):
    """A `PipelineModule` that is cut into twice as many stages as it has pipeline ranks, and runs under `dualpipe_v`.

    A microbatch passes down the ranks in phase 0, and back up in phase 1. So rank 0 has the first stage and the last.
    The module's `forward` runs the layers of its active phase.
    """

    def stage_owner(self, layer_idx: int) -> int:
        """Return the pipeline rank that has the layer at `layer_idx`."""
        stage = super().stage_owner(layer_idx)
        return min(stage, self.num_stages - 1 - stage)

    def activate_phase(self, phase: int) -> None:
        self.active_phase = phase
        self.forward_funcs = self.phase_funcs[phase]
        self._set_bounds(*self.phase_bounds[phase])

    def compile(self, *args: Any, **kwargs: Any) -> None:
        for phase in (0, 1):
            self.activate_phase(phase)
            super().compile(*args, **kwargs)

    def _partition_layers(self, method: str = "uniform") -> None:
        self.num_stages *= 2
        super()._partition_layers(method)
        stages = self.stage_id, self.num_stages - 1 - self.stage_id
        self.phase_bounds = [(self.parts[stage], self.parts[stage + 1]) for stage in stages]

    def _build(self) -> None:
        self.phase_funcs: list[list[Any]] = [[], []]
        for phase in (0, 1):
            self.activate_phase(phase)
            super()._build()
        self.activate_phase(0)


def last_rank(module: PipelineModule) -> int:
    """Return the pipeline rank that has the last stage, and so computes the loss."""
    return 0 if isinstance(module, DualPipeVModule) else module.mpu().pp.size - 1


def local_modules(module: PipelineModule) -> dict[int, nn.Module]:
    """Return this process's layers that are modules, by their position in the whole list."""
    layers = dict(enumerate(module.forward_funcs, module._local_start))
    if isinstance(module, DualPipeVModule):
        for (start, _), funcs in zip(module.phase_bounds, module.phase_funcs, strict=True):
            layers.update(enumerate(funcs, start))
    return {position: layer for position, layer in layers.items() if isinstance(layer, nn.Module)}
