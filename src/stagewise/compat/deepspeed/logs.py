"""DeepSpeed's logger, its progress line, and its helpers for logging."""

import logging
import sys
from collections.abc import Sequence

import torch
import torch.distributed as dist

import stagewise as sw
from stagewise.compat.deepspeed.accelerator import local_device

_LEVELS = ("debug", "info", "warning", "error", "critical")

logger = logging.getLogger("DeepSpeed")
if not logger.handlers:  # The original sets this logger up too, if it is imported in the same process.
    logger.addHandler(logging.StreamHandler(sys.stdout))
    logger.handlers[0].setFormatter(logging.Formatter("[%(asctime)s] [%(levelname)s] %(message)s"))
    logger.setLevel(logging.WARNING)
    logger.propagate = False


class Progress:
    """Prints DeepSpeed's progress line on rank 0."""

    def __init__(self) -> None:
        self._seconds = 0.0

    def report(self, step: int, interval: int | None, loss: float, rows: int, seconds: float) -> None:
        """Note the time that a step has taken, and print the line every `interval` steps."""
        self._seconds += seconds
        if not interval or step % interval:
            return
        step_time = self._seconds / interval
        self._seconds = 0.0
        if dist.get_rank() == 0:
            speed = f"iter time (s): {step_time:.3f} samples/sec: {rows / step_time:.3f}"
            print(f"steps: {step} loss: {loss:.4f} {speed}", flush=True)


def log_dist(message: str, ranks: Sequence[int] | None = None, level: int = logging.INFO) -> None:
    """Log on the given global ranks, or on all with `[-1]`. A process without a process group always logs."""
    rank = dist.get_rank() if dist.is_initialized() else -1
    if rank == -1 or (ranks and (ranks[0] == -1 or rank in ranks)):
        logger.log(level, "[Rank %d] %s", rank, message)


def set_log_level_from_string(log_level_str: str, custom_logger: logging.Logger | None = None) -> None:
    """Set the level of DeepSpeed's logger, or of `custom_logger`, and of its handlers."""
    if log_level_str.lower() not in _LEVELS:
        raise sw.ConfigError(f"There is no log level {log_level_str!r}. Give one of {', '.join(_LEVELS)}.")
    chosen = custom_logger or logger
    chosen.setLevel(log_level_str.upper())
    for handler in chosen.handlers:
        handler.setLevel(chosen.level)


def see_memory_usage(message: str, force: bool = False) -> None:
    """With `force`, print the message on rank 0, with the memory that its GPU has in use if it has one."""
    if not force or (dist.is_initialized() and dist.get_rank() > 0):
        return
    print(message)
    if (device := local_device()).type == "cuda":
        now, peak = torch.accelerator.memory_allocated(device), torch.accelerator.max_memory_allocated(device)
        print(f"The GPU has {now / 2**30:.2f} GiB in use, and its peak was {peak / 2**30:.2f} GiB.")
