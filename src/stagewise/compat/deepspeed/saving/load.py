"""Load a checkpoint that DeepSpeed or the adapter wrote: in all processes, or in none."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import stagewise as sw
from stagewise.compat.deepspeed.distributed.grid import PipelineParallelGrid
from stagewise.compat.deepspeed.distributed.job import agreed
from stagewise.compat.deepspeed.errors import ConfigAssertionError, ConfigRuntimeError
from stagewise.compat.deepspeed.execution.driver import Driver
from stagewise.compat.deepspeed.model.module import PipelineModule
from stagewise.compat.deepspeed.saving.layout import MARK, Folder, Location, read
from stagewise.compat.deepspeed.saving.optimizer_state import Misfit, SavedOptimizer, of_stages

_NOT_THE_CLIENTS = (MARK, "module", "optimizer", "lr_scheduler", "dp_world_size", "mp_world_size")
_NOT_SETTINGS = ("params", "param_names", "step", "fused", "foreach", "capturable", "differentiable")


def find(root: Location, tag: object, grid: PipelineParallelGrid) -> Folder | None:
    if tag is None:
        if not (latest := Path(root, "latest")).is_file():
            warnings.warn(f"Nothing was loaded, since there is no {latest}. Give a tag.", stacklevel=3)
            return None
        tag = latest.read_text(encoding="utf-8-sig", errors="replace").strip()
    return Folder(root, tag, grid)


def load(
    driver: Driver, folder: Folder, strict: bool, optimizer_too: bool, scheduler: Any
) -> tuple[Path, dict[str, Any]]:
    """Returns this stage's file, and what it has besides the model's, the optimizer's and the scheduler's state."""
    module, stage = driver.module, driver.grid.stage_id
    model_before = {key: v.to("cpu", copy=True) if torch.is_tensor(v) else v for key, v in module.state_dict().items()}
    scheduler_before = scheduler and copy.deepcopy(scheduler.state_dict())
    rates = [copy.deepcopy(group.get("lr")) for group in driver.optimizer.param_groups]

    def attempt() -> tuple[Path, dict[str, Any], SavedOptimizer | None]:
        count = _stage_count(folder, driver.grid)
        stages = sorted(range(count), key=lambda other: abs(other - stage))
        content = read(file := folder.stage(stages[0]))
        saved = _optimizer(driver, folder, stages) if optimizer_too else None
        _load_module(module, folder, stages if MARK in content else [], strict)
        if scheduler is not None and content.get("lr_scheduler") is not None:
            scheduler.load_state_dict(content["lr_scheduler"])
        return file, content, saved

    try:
        file, content, saved = agreed(attempt)
    except Exception:
        module.load_state_dict(model_before)
        if scheduler is not None:
            scheduler.load_state_dict(scheduler_before)
        for group, rate in zip(driver.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        raise
    driver.weights.take_from_module()
    if saved:
        _load_optimizer(driver, saved)
    return file, copy.deepcopy({key: value for key, value in content.items() if key not in _NOT_THE_CLIENTS})


def _stage_count(folder: Folder, grid: PipelineParallelGrid) -> int:
    if not folder.stage(0).is_file():
        raise ConfigAssertionError(f"There is no checkpoint in {folder.path}. Give the folder and tag that were saved.")
    if not (first := read(folder.stage(0))).keys() >= {"mp_world_size", "global_steps"} or first.get("module"):
        raise sw.ConfigError(f"{folder.path} was not saved by a pipeline engine. Load its weights into the layers.")
    return max(1, first["mp_world_size"] // grid.slices.size)


def _load_module(module: PipelineModule, folder: Folder, stages_with_rest: list[int], strict: bool) -> None:
    for stage in reversed(stages_with_rest):  # the nearest stage's counts
        module.load_state_dict(read(folder.stage(stage))[MARK]["rest"], strict=False)
    for position, layer in module.own_modules().items():
        _load_layer(layer, position, folder, strict)
    for tie in module.ties():
        if module.stage_id in tie.stages and tie.whole_at and (file := folder.saved_layer(tie.whole_at[0])):
            tied = {key: value for key, value in read(file).items() if key == tie.attribute}
            module.tied_modules[tie.key].load_state_dict(tied, strict=False)


def _load_layer(layer: nn.Module, position: int, folder: Folder, strict: bool) -> None:
    file = folder.saved_layer(position)
    try:
        layer.load_state_dict(read(file) if file else {}, strict=strict)
    except RuntimeError as error:
        raise ConfigRuntimeError(
            f"Nothing was loaded: layer {position} does not fit {file or f'{folder.path}, which has no file for it'}. "
            f"Build the layers as they were saved, or give load_module_strict=False to let keys differ. {error}"
        ) from None


def _optimizer(driver: Driver, folder: Folder, stages: list[int]) -> SavedOptimizer:
    try:
        saved = of_stages(folder, stages, driver.weights, same_stages=len(stages) == driver.grid.stages.size)
        for name, tensor in driver.weights.trained.items():
            values = [*saved.state.get(name, {}).values(), saved.masters.get(name)]
            if not all(_fits(value, tensor) for value in values if isinstance(value, Tensor)):
                raise Misfit(f"its state for {name} has another shape")
    except Misfit as misfit:
        raise sw.ConfigError(
            f"Nothing was loaded: the optimizer does not fit {folder.path}, since {misfit}. Set the program up as it "
            "was, or give load_optimizer_states=False."
        ) from None
    return saved


def _fits(state: Tensor, weight: Tensor) -> bool:
    """Some optimizers keep a number, or one for each row."""
    sizes = zip(state.shape, weight.shape, strict=True)
    return not state.ndim or (state.ndim == weight.ndim and all(size in (1, full) for size, full in sizes))


def _load_optimizer(driver: Driver, saved: SavedOptimizer) -> None:
    optimizer, weights = driver.optimizer, driver.weights
    for index, (group, names) in enumerate(zip(optimizer.param_groups, weights.groups, strict=False)):
        same = [other for other in saved.groups if {*other["params"]} & {*filter(None, names)}]
        for other in same[:1] or saved.groups[index : index + 1]:
            wanted = other.keys() & {*group, "initial_lr"} - {*_NOT_SETTINGS}
            group.update({key: copy.deepcopy(other[key]) for key in wanted})
    for name, tensor in driver.updated():
        if name in saved.state:
            optimizer.state[tensor] = {k: _placed(k, v, tensor, optimizer) for k, v in saved.state[name].items()}
        elif not isinstance(optimizer, torch.optim.Adagrad):  # which makes its state only once
            optimizer.state.pop(tensor, None)
    for name in saved.masters.keys() & weights.trained.keys():
        weights.trained[name].detach().copy_(saved.masters[name].detach())
    weights.round_to_module()
    if (scale := driver.config.loss_scale) and scale.dynamic and saved.loss_scale:
        driver.pipe.loss_scale = saved.loss_scale
        driver.show_scale()


def _placed(key: str, value: Any, weight: Tensor, optimizer: torch.optim.Optimizer) -> Any:
    """Torch's Adam counts steps in a tensor, which is beside the weight only if it is fused."""
    if key == "step" and (isinstance(value, Tensor) or isinstance(optimizer, torch.optim.Adam)):
        beside = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
        return torch.tensor(float(value), dtype=torch.float32, device=weight.device if beside else "cpu")
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if value.shape == weight.shape and value.is_floating_point():
        return torch.empty_like(weight).copy_(value)  # fused kernels need the weight's layout
    return value.to(weight.device, copy=True)
