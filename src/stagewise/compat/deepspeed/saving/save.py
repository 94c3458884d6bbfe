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
from stagewise.compat.deepspeed.distributed.job import run_on_all
from stagewise.compat.deepspeed.execution.driver import Driver
from stagewise.compat.deepspeed.model.dualpipev import local_modules
from stagewise.compat.deepspeed.model.ties import ties_of
from stagewise.compat.deepspeed.saving.layout import MARK, VERSION, Folder, unsafe_globals
from stagewise.utils import locks

RELEASE = "0.20.3"
"""The release of DeepSpeed whose behaviour the adapter follows."""
_LOCK_TIMEOUT = 300.0
"""Seconds to wait for another job's save. The other processes wait in a collective, which NCCL ends after 600."""


def save(driver: Driver, folder: Folder, entries: dict[str, Any], latest: bool, without_frozen: bool) -> None:
    """Write a checkpoint, with the further `entries` in this stage's file. Every process must call this.

    Each process writes temporary files, and renames them only once all have succeeded. With `latest`, the file of that
    name is updated last, so that it never names an incomplete checkpoint.
    """
    tags: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(tags, folder.tag)
    if len(set(tags)) > 1:
        raise sw.ConfigError(f"Nothing was saved: the processes give the tags {sorted(set(tags))}. Give each the same.")
    drafts: dict[Path, Path] = {}
    optimizer_state = _optimizer_state(driver)

    def lock_folder() -> None:
        if dist.get_rank() == 0:
            stack.enter_context(locks.for_save(folder.root, _LOCK_TIMEOUT))

    def write_drafts() -> None:
        folder.path.mkdir(parents=True, exist_ok=True)
        for file, content in _files(driver, folder, entries, optimizer_state, without_frozen):
            drafts[file] = _draft_path(file)
            with drafts[file].open("wb") as stream:
                torch.save(content, stream)
                stream.flush()
                os.fsync(stream.fileno())
            names = unsafe_globals(drafts[file]) if MARK in content else []
            if names:
                message = f"Loading {file} will need torch.serialization.add_safe_globals for {names}."
                warnings.warn(message, stacklevel=1)

    def rename_drafts() -> None:
        for file, draft in drafts.items():
            draft.replace(file)

    def finish() -> None:
        if latest and dist.get_rank() == 0:
            draft = _draft_path(folder.root / "latest")
            draft.write_text(folder.tag, encoding="utf-8")
            draft.replace(folder.root / "latest")
        stack.close()  # No process may return while the lock's file is still in the folder.

    with contextlib.ExitStack() as stack:
        run_on_all(lock_folder)
        try:
            run_on_all(write_drafts)
            run_on_all(rename_drafts)
        except BaseException:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)
            raise
        run_on_all(finish)


def _draft_path(file: Path) -> Path:
    return file.with_name(f".{file.name}.draft")


def _files(
    driver: Driver, folder: Folder, entries: dict[str, Any], optimizer_state: dict[str, Any], without_frozen: bool
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield the path and the content of each file that this process writes."""
    grid = driver.grid
    config = driver.config
    bf16 = config.dtype == torch.bfloat16
    if config.zero_stage:
        file = folder.shard_file(grid.stage_id, grid.dp.rank, bf16)
        yield file, {MARK: {"version": VERSION}, "optimizer_state_dict": optimizer_state}
    if grid.dp.rank > 0:  # The first replica writes all that the replicas have in common.
        return
    for position, layer in local_modules(driver.module).items():
        yield folder.layer_file(position), _state_dict(layer, without_frozen)
    standard = {
        "module": None,
        "optimizer": None if config.zero_stage else optimizer_state,
        "dp_world_size": grid.dp.size,
        "mp_world_size": grid.mp.size,
        "ds_config": dict(config.raw),
        "ds_version": RELEASE,
    }
    mark = {"version": VERSION, "rest": _state_outside_layers(driver, without_frozen), "bf16": bf16}
    yield folder.stage_file(grid.stage_id), standard | entries | {MARK: mark}


def _state_dict(module: nn.Module, without_frozen: bool) -> dict[str, Any]:
    state = module.state_dict()
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if without_frozen and not parameter.requires_grad:
            state.pop(name, None)
    return state


def _state_outside_layers(driver: Driver, without_frozen: bool) -> dict[str, Any]:
    """Return the stage's state that is in no layer's file, and that DeepSpeed therefore loses.

    Examples are the state of a loss module, and of a tied module that this stage uses only through a `forward_fn`.
    """
    module = driver.module
    layers = set(local_modules(module).values())
    prefixes = tuple(f"{name}." for name, layer in module.named_modules(remove_duplicate=False) if layer in layers)
    saved_ties = {f"tied_modules.{tie.key}.{tie.attribute}" for tie in ties_of(module) if tie.plain_positions}
    state = _state_dict(module, without_frozen)
    return {key: value for key, value in state.items() if not key.startswith(prefixes) and key not in saved_ties}


def _optimizer_state(driver: Driver) -> dict[str, Any]:
    """Return the optimizer's state, the master weights and the loss scale. Every process must call this.

    Unlike `Optimizer.state_dict`, this identifies parameters by name, so it loads on any stages and replicas.
    """
    optimizer = driver.optimizer
    weights = driver.weights
    owned = dict(driver.owned_weights())
    groups = zip(optimizer.param_groups, weights.group_names, strict=False)
    return {
        "state": {name: optimizer.state[tensor] for name, tensor in owned.items() if tensor in optimizer.state},
        "param_groups": [group | {"params": names} for group, names in groups],
        "masters": driver.masters(),
        "cur_scale": driver.pipe.loss_scale if driver.config.loss_scale else None,
    }
