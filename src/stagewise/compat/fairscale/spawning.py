"""FairScale's testing helpers, with which its programs start their processes on one host, with or without GPUs."""

import functools
import inspect
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import rpc

import stagewise as sw
from stagewise.compat.ambient import seed_generators
from stagewise.compat.fairscale.groups import destroy_model_parallel, initialize_model_parallel

logger = logging.getLogger(__name__)


def set_random_seed(seed: int, model_parallel: bool = True) -> None:
    """Seed Python's, NumPy's and torch's generators. `model_parallel` has no effect."""
    seed_generators(seed)


def get_worker_map() -> dict[int, str]:
    """Map each global rank to the RPC worker name that `dist_init` gives it."""
    return {rank: f"Test{rank}" for rank in range(dist.get_world_size())}


def get_world_sizes() -> list[int]:
    """Return the job sizes to test: powers of two up to 8 that the GPUs allow, or 1 and 2 if there is no GPU."""
    return [size for size in (1, 2, 4, 8) if size <= (torch.cuda.device_count() or 2)]


def dist_init(rank: int, world_size: int, filename: str, filename_rpc: str = "") -> bool:
    """Start the default process group and RPC, on loopback by default. The two files serve for their rendezvous."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(rank % gpus)
    backend = "cpu:gloo,cuda:nccl" if gpus >= world_size else "gloo"
    logger.info("Using the backend %s for %s processes and %s GPUs", backend, world_size, gpus)
    dist.init_process_group(backend, f"file://{os.path.abspath(filename)}", rank=rank, world_size=world_size)
    rpc_file = os.path.abspath(filename_rpc or f"{filename}.rpc")
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{rpc_file}")
    rpc.init_rpc(f"Test{rank}", rank=rank, world_size=world_size, rpc_backend_options=options)
    return True


def teardown() -> None:
    """Wait until every process has called this, and undo `dist_init` and `initialize_model_parallel`."""
    try:
        rpc.shutdown()
    except RuntimeError as error:
        logger.debug("Could not shut RPC down, which the program may have done itself: %s", error)
    destroy_model_parallel()
    if dist.is_initialized():
        dist.destroy_process_group()


def spawn_for_all_world_sizes(
    test_func: Callable[..., Any], world_sizes: Iterable[int] | None = None, args: Sequence[Any] = ()
) -> None:
    """For each size, call `test_func(rank, world_size, filename, filename_rpc, *args)` in that many new processes."""
    for size in get_world_sizes() if world_sizes is None else world_sizes:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(test_func, (size, f"{folder}/group", f"{folder}/rpc", *args), size)


def torch_spawn(world_sizes: Iterable[int] | None = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that defines a pytest test `test_f` next to the function `f`.

    For each of `world_sizes`, the test starts that many processes as one pipeline, and calls `f` in each process.
    If `f` calls `pytest.skip` in any process, the test is skipped.
    """
    sizes = None if world_sizes is None else list(world_sizes)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if function.__name__.startswith("test"):
            raise sw.ConfigError(f'pytest would also run {function.__name__} unspawned. Drop the "test" from its name.')

        @functools.wraps(function)
        def test(*args: Any, **kwargs: Any) -> None:
            with tempfile.TemporaryDirectory() as folder:
                skip_file = Path(folder, "skipped")
                spawn_for_all_world_sizes(_run_rank, sizes, (function, args, kwargs, skip_file))
                if skip_file.exists():
                    sys.modules["pytest"].skip(skip_file.read_text())

        inspect.stack(0)[1].frame.f_globals[f"test_{function.__name__}"] = test
        return function

    return decorate


def _run_rank(
    rank: int, size: int, filename: str, filename_rpc: str, function: Any, args: Any, kwargs: Any, skip_file: Path
) -> None:
    """Run a test in one spawned process. If the test skips itself, write the reason to `skip_file` for the parent."""
    dist_init(rank, size, filename, filename_rpc)
    initialize_model_parallel(1, size, pipeline_backend="gloo")
    try:
        function(*args, **kwargs)
    except BaseException as error:
        if type(error).__name__ != "Skipped":  # Comparing names avoids importing pytest.
            rpc.shutdown(graceful=False)
            raise
        skip_file.write_text(str(error))
    teardown()
