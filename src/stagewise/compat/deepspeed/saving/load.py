"""Load a checkpoint that DeepSpeed or the adapter wrote. A load takes effect in all processes or in none."""

import copy
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import stagewise as sw
from stagewise.compat.deepspeed.distributed.grid import PipelineParallelGrid
from stagewise.compat.deepspeed.distributed.job import run_on_all
from stagewise.compat.deepspeed.errors import ConfigAssertionError, ConfigRuntimeError
from stagewise.compat.deepspeed.execution.driver import Driver
from stagewise.compat.deepspeed.model.dualpipev import local_modules
from stagewise.compat.deepspeed.model.module import PipelineModule
from stagewise.compat.deepspeed.model.ties import ties_of
from stagewise.compat.deepspeed.saving.layout import MARK, Folder, Location, read
from stagewise.compat.deepspeed.saving.optimizer_state import SavedOptimizer

logger = logging.getLogger(__name__)

_ENGINE_KEYS = (MARK, "module", "optimizer", "lr_scheduler", "dp_world_size", "mp_world_size")
"""The entries of a stage's file that are not returned as client state."""
_LOCAL_GROUP_KEYS = {"params", "param_names", "step", "fused", "foreach", "capturable", "differentiable"}
"""The entries of a parameter group that are no hyperparameters, and that a load leaves alone."""


def find_folder(root: Location, tag: object, grid: PipelineParallelGrid) -> Folder | None:
    """Return the folder of `tag`, or else of the tag in `root/latest`. If there is neither, warn and return None."""
    if tag is None:
        latest = Path(root, "latest")
        if not latest.is_file():
            warnings.warn(f"Nothing was loaded, since there is no {latest}. Give a tag.", stacklevel=3)
            return None
        tag = latest.read_text(encoding="utf-8-sig", errors="replace").strip()
    return Folder(root, tag, grid)


def load(
    driver: Driver, folder: Folder, strict: bool, with_optimizer: bool, scheduler: Any
) -> tuple[Path, dict[str, Any]]:
    """Load the model, and the optimizer and `scheduler` if asked to. Every process must call this.

    Returns this stage's file, and its entries other than the state of the model, the optimizer and the scheduler.

    The model and the scheduler are loaded first, and rolled back if any process fails. The optimizer's state is only
    read and checked until all have succeeded, so it needs no backup.
    """
    module = driver.module
    model_backup = {key: v.to("cpu", copy=True) if torch.is_tensor(v) else v for key, v in module.state_dict().items()}
    scheduler_backup = None if scheduler is None else copy.deepcopy(scheduler.state_dict())
    lr_backup = [copy.deepcopy(group.get("lr")) for group in driver.optimizer.param_groups]

    def attempt() -> tuple[Path, dict[str, Any], SavedOptimizer | None]:
        # The checkpoint may have other stages than this job. The nearest are the likeliest to have this one's layers.
        count = _saved_stage_count(folder, driver.grid)
        stages = sorted(range(count), key=lambda stage: abs(stage - driver.grid.stage_id))
        file = folder.stage_file(stages[0])
        logger.info("Loading stage %s from a checkpoint of %s stages, with %s.", driver.grid.stage_id, count, file)
        content = read(file)
        saved = SavedOptimizer(folder, stages, driver.weights, count == driver.grid.pp.size) if with_optimizer else None
        if MARK in content:
            for stage in reversed(stages):  # The nearest stage comes last, so that its values win.
                module.load_state_dict(read(folder.stage_file(stage))[MARK]["rest"], strict=False)
        _load_layers(module, folder, strict)
        if scheduler is not None and content.get("lr_scheduler") is not None:
            scheduler.load_state_dict(content["lr_scheduler"])
        return file, content, saved

    try:
        file, content, saved = run_on_all(attempt)
    except Exception:
        module.load_state_dict(model_backup)
        if scheduler is not None:
            scheduler.load_state_dict(scheduler_backup)
        for group, rate in zip(driver.optimizer.param_groups, lr_backup, strict=True):
            group["lr"] = rate
        raise
    driver.on_masters(lambda: _load_optimizer(driver, saved))
    if saved and saved.loss_scale and driver.config.loss_scale and driver.config.loss_scale.dynamic:
        driver.pipe.loss_scale = saved.loss_scale
        driver.publish_loss_scale()
    return file, copy.deepcopy({key: value for key, value in content.items() if key not in _ENGINE_KEYS})


def _saved_stage_count(folder: Folder, grid: PipelineParallelGrid) -> int:
    """Check that `folder` holds a pipeline engine's checkpoint, and return its number of stages."""
    if not folder.stage_file(0).is_file():
        raise ConfigAssertionError(f"There is no checkpoint in {folder.path}. Give the folder and tag that were saved.")
    content = read(folder.stage_file(0))
    if "mp_world_size" not in content or "global_steps" not in content or content.get("module"):
        raise sw.ConfigError(f"{folder.path} was not saved by a pipeline engine. Load its weights into the layers.")
    return max(1, content["mp_world_size"] // grid.tp.size)


def _load_layers(module: PipelineModule, folder: Folder, strict: bool) -> None:
    """Load this stage's layers from their files, and each tied weight from the first layer that saved it."""
    for position, layer in local_modules(module).items():
        _load_layer(layer, position, folder, strict)
    for tie in ties_of(module):
        if module.stage_id not in tie.stages or not tie.plain_positions:
            continue
        if file := folder.find_layer_file(tie.plain_positions[0]):
            tied = {key: value for key, value in read(file).items() if key == tie.attribute}
            module.tied_modules[tie.key].load_state_dict(tied, strict=False)


def _load_layer(layer: nn.Module, position: int, folder: Folder, strict: bool) -> None:
    file = folder.find_layer_file(position)
    try:
        layer.load_state_dict(read(file) if file else {}, strict=strict)
    except RuntimeError as error:
        source = file or f"{folder.path}, which has no file for it"
        raise ConfigRuntimeError(
            f"Nothing was loaded: layer {position} does not fit {source}. "
            f"Build the layers as they were saved, or give load_module_strict=False to let keys differ. {error}"
        ) from None


def _load_optimizer(driver: Driver, saved: SavedOptimizer | None) -> None:
    """Apply what was saved of the optimizer. A master that was not saved begins at the loaded weight."""
    if driver.config.dtype:
        for parameter in filter(Tensor.is_floating_point, driver.module.parameters()):
            parameter.data.copy_(parameter.data.to(driver.config.dtype))
    if saved is None:
        return
    driver.write_masters(saved.masters)
    optimizer = driver.optimizer
    for index, (group, names) in enumerate(zip(optimizer.param_groups, driver.weights.group_names, strict=False)):
        saved_group = _matching_group(saved, index, names)
        keys = (saved_group.keys() & {*group, "initial_lr"}) - _LOCAL_GROUP_KEYS
        group.update({key: copy.deepcopy(saved_group[key]) for key in keys})
    for name, tensor in driver.owned_weights():
        if name in saved.state:
            state = saved.state[name]
            optimizer.state[tensor] = {key: _copy_state(key, value, tensor, optimizer) for key, value in state.items()}
        elif not isinstance(optimizer, torch.optim.Adagrad):  # Adagrad creates its state only in its constructor.
            optimizer.state.pop(tensor, None)


def _matching_group(saved: SavedOptimizer, index: int, names: list[str | None]) -> dict[str, Any]:
    """Return the first saved group that has one of `names`, or else the one at `index`, or else an empty one."""
    local_names = set(filter(None, names))
    for group in saved.groups:
        if local_names.intersection(group["params"]):
            return group
    return saved.groups[index] if index < len(saved.groups) else {}


def _copy_state(key: str, value: Any, weight: Tensor, optimizer: torch.optim.Optimizer) -> Any:
    """Copy one entry of a weight's optimizer state, with the type, device and layout that `optimizer` needs."""
    if key == "step" and (isinstance(value, Tensor) or isinstance(optimizer, torch.optim.Adam)):
        # Torch's Adam counts steps in a tensor, which is on the CPU unless the optimizer is fused or capturable.
        on_device = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
        return torch.tensor(float(value), dtype=torch.float32, device=weight.device if on_device else "cpu")
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if value.shape == weight.shape and value.is_floating_point():
        return torch.empty_like(weight).copy_(value)  # Fused kernels need the weight's memory layout.
    return value.to(weight.device, copy=True)
