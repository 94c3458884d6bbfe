"""Write a checkpoint in DeepSpeed's layout."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import stagewise as sw
from stagewise.compat.deepspeed.distributed.job import agreed
from stagewise.compat.deepspeed.execution.driver import Driver
from stagewise.compat.deepspeed.saving.layout import MARK, VERSION, Folder, unreadable
from stagewise.utils import locks

RELEASE = "0.20.3"
"""Of DeepSpeed, whose behaviour the adapter follows."""
_PATIENCE = 300.0
"""Seconds to wait for another job's save. The other processes wait in a collective, which NCCL ends after 600."""


def save(driver: Driver, folder: Folder, entries: dict[str, Any], latest: bool, without_frozen: bool) -> None:
    """No file takes its place until all processes have written theirs, and `latest` comes last."""
    tags: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(tags, folder.tag)
    if len(set(tags)) > 1:
        raise sw.ConfigError(f"Nothing was saved: the processes give the tags {sorted(set(tags))}. Give each the same.")
    drafts: dict[Path, Path] = {}

    def write() -> None:
        folder.path.mkdir(parents=True, exist_ok=True)
        for file, content in _files(driver, folder, entries, without_frozen):
            drafts[file] = _draft(file)
            with drafts[file].open("wb") as stream:
                torch.save(content, stream)
                stream.flush()
                os.fsync(stream.fileno())
            if MARK in content and (names := unreadable(drafts[file])):
                warnings.warn(
                    f"Loading {file} will need torch.serialization.add_safe_globals for {names}.", stacklevel=1
                )

    def name_latest() -> None:
        if latest and dist.get_rank() == 0:
            _draft(folder.root / "latest").write_text(folder.tag, encoding="utf-8")
            _draft(folder.root / "latest").replace(folder.root / "latest")

    def take_turn() -> None:
        if dist.get_rank() == 0:
            held.enter_context(locks.for_save(folder.root, _PATIENCE))

    with contextlib.ExitStack() as held:
        agreed(take_turn)
        try:
            agreed(write)
            agreed(lambda: [draft.replace(file) for file, draft in drafts.items()])
        except BaseException:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)
            raise
        agreed(name_latest)


def _draft(file: Path) -> Path:
    return file.with_name(f".{file.name}.draft")


def _files(
    driver: Driver, folder: Folder, entries: dict[str, Any], without_frozen: bool
) -> Iterator[tuple[Path, dict[str, Any]]]:
    grid, config, optimizer = driver.grid, driver.config, _optimizer(driver)
    if config.zero_stage:
        file = folder.share(grid.stage_id, grid.replicas.position, config.dtype == torch.bfloat16)
        yield file, {MARK: {"version": VERSION}, "optimizer_state_dict": optimizer}
    if grid.replicas.position:
        return
    for position, layer in driver.module.own_modules().items():
        yield folder.layer(position), _state(layer, without_frozen)
    common = {
        "module": None,
        "optimizer": None if config.zero_stage else optimizer,
        "dp_world_size": grid.replicas.size,
        "mp_world_size": grid.whole.size,
        "ds_config": dict(config.given),
        "ds_version": RELEASE,
    }
    own = {"version": VERSION, "rest": _rest(driver, without_frozen), "bf16": config.dtype == torch.bfloat16}
    yield folder.stage(grid.stage_id), common | entries | {MARK: own}


def _state(module: nn.Module, without_frozen: bool) -> dict[str, Any]:
    state = module.state_dict()
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if without_frozen and not parameter.requires_grad:
            state.pop(name, None)
    return state


def _rest(driver: Driver, without_frozen: bool) -> dict[str, Any]:
    """What no layer's file has, and DeepSpeed so loses: a loss's state, or that of a module used by `forward_fn`."""
    module, layers = driver.module, set(driver.module.own_modules().values())
    filed = tuple(f"{name}." for name, layer in module.named_modules(remove_duplicate=False) if layer in layers)
    tied = {f"tied_modules.{tie.key}.{tie.attribute}" for tie in module.ties() if tie.whole_at}
    state = _state(module, without_frozen)
    return {key: value for key, value in state.items() if not key.startswith(filed) and key not in tied}


def _optimizer(driver: Driver) -> dict[str, Any]:
    """As `Optimizer.state_dict`, but by name, so that it fits any number of stages and replicas."""
    optimizer, weights, updated = driver.optimizer, driver.weights, dict(driver.updated())
    masters = updated if driver.sharded else weights.trained
    groups = zip(optimizer.param_groups, weights.groups, strict=False)
    return {
        "state": {name: optimizer.state[tensor] for name, tensor in updated.items() if tensor in optimizer.state},
        "param_groups": [group | {"params": names} for group, names in groups],
        "masters": {name: t.detach() for name, t in masters.items() if t is not weights.parameters[name]},
        "cur_scale": driver.pipe.loss_scale if driver.config.loss_scale else None,
    }
