"""The names within Lightning that Stagewise needs, and that Lightning does not promise to keep."""

from typing import Any


def subprocess_launcher(cluster_environment: Any, processes: int, nodes: int) -> Any:
    """Return the launcher with which Lightning's DDP starts the script again in more processes."""
    from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher

    return _SubprocessScriptLauncher(cluster_environment, processes, nodes)


def is_accumulating(trainer: Any) -> bool:
    """Return whether more training batches will follow this one before the optimizer's step."""
    return trainer.fit_loop._should_accumulate()


def placement(trainer: Any, device: Any) -> dict[str, Any]:
    """Return the attributes with which a `LightningModule` has this `trainer` and this `device`."""
    return {"_trainer": trainer, "_device": device}


def all_reduce(tensor: Any, operation: Any) -> Any:
    """Reduce a tensor over the default process group as Lightning's DDP does, which also knows "mean"."""
    from lightning.fabric.utilities.distributed import _sync_ddp

    return _sync_ddp(tensor, reduce_op=operation)
