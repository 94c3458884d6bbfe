"""The helpers with which FairScale's programs start their processes: on one host, with or without GPUs."""

import contextlib
import functools
import inspect
import os
import random
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import rpc

import stagewise as sw
from stagewise.compat.fairscale.groups import destroy_model_parallel, initialize_model_parallel


def set_random_seed(seed: int, model_parallel: bool = True) -> None:
    """Seed Python's, NumPy's and torch's generators."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def get_worker_map() -> dict[int, str]:
    """Each process's name in RPC."""
    return {rank: f"Test{rank}" for rank in range(dist.get_world_size())}


def get_world_sizes() -> list[int]:
    return [size for size in (1, 2, 4, 8) if size <= (torch.cuda.device_count() or 2)]


def dist_init(rank: int, world_size: int, filename: str, filename_rpc: str = "") -> bool:
    """Start the process group and RPC, on loopback. The processes meet in the files."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(rank % gpus)
    backend = "cpu:gloo,cuda:nccl" if gpus >= world_size else "gloo"
    dist.init_process_group(backend, f"file://{os.path.abspath(filename)}", rank=rank, world_size=world_size)
    meeting = f"file://{os.path.abspath(filename_rpc or f'{filename}.rpc')}"
    options = rpc.TensorPipeRpcBackendOptions(init_method=meeting)
    rpc.init_rpc(f"Test{rank}", rank=rank, world_size=world_size, rpc_backend_options=options)
    return True


def teardown() -> None:
    """Undo `dist_init` and `initialize_model_parallel`, once all processes have come here."""
    with contextlib.suppress(RuntimeError):  # the program may have ended RPC itself
        rpc.shutdown()
    destroy_model_parallel()
    if dist.is_initialized():
        dist.destroy_process_group()


def spawn_for_all_world_sizes(
    test_func: Callable[..., Any], world_sizes: Iterable[int] | None = None, args: Sequence[Any] = ()
) -> None:
    """For each size, call `test_func(rank, world_size, filename, filename_rpc, *args)` in so many new processes."""
    for size in get_world_sizes() if world_sizes is None else world_sizes:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(test_func, (size, f"{folder}/group", f"{folder}/rpc", *args), size)


def torch_spawn(world_sizes: Iterable[int] | None = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a function `f` a companion `test_f`, which runs it in each process of a pipeline of each of these sizes."""
    sizes = None if world_sizes is None else list(world_sizes)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if function.__name__.startswith("test"):
            raise sw.ConfigError(f'pytest would also run {function.__name__} unspawned. Drop the "test" from its name.')

        @functools.wraps(function)
        def test(*args: Any, **kwargs: Any) -> None:
            with tempfile.TemporaryDirectory() as folder:
                skipped = Path(folder, "skipped")
                spawn_for_all_world_sizes(_run_rank, sizes, (function, args, kwargs, skipped))
                if skipped.exists():
                    sys.modules["pytest"].skip(skipped.read_text())

        inspect.stack(0)[1].frame.f_globals[f"test_{function.__name__}"] = test
        return function

    return decorate


def _run_rank(
    rank: int, size: int, filename: str, filename_rpc: str, function: Any, args: Any, kwargs: Any, skipped: Path
) -> None:
    dist_init(rank, size, filename, filename_rpc)
    initialize_model_parallel(1, size, pipeline_backend="gloo")
    try:
        function(*args, **kwargs)
    except BaseException as error:
        if type(error).__name__ != "Skipped":  # pytest's
            rpc.shutdown(graceful=False)
            raise
        skipped.write_text(str(error))
    teardown()
