"""The process that starts a local Ray cluster, and removes it when its parent says so or dies.

If the user's process started the cluster itself, the cluster would get the signals of that process's group, need
changes to that process's environment, end with the thread that started it, and leave its folder behind.
"""

import contextlib
import json
import os
import select
import shutil
import sys
import time
from typing import Any
from unittest import mock


def main(parent_id: int, folder: str, options: dict[str, Any], starters: list[str]) -> None:
    """Start a cluster with `options`, print its address, and wait for a line of input or the parent's death.

    `starters` names the private functions of Ray that are disabled. The parent passes the names, because importing
    `stagewise.private` here would import torch.
    """
    import ray

    try:
        for name in starters:
            mock.patch(name, lambda *_, **__: None).start()  # `patch` refuses a name that does not exist
        cluster = ray.init("local", **options)
        print(f"address {cluster.address_info['gcs_address']}", flush=True)
        # The end of input alone would not show the parent's death, since a fork of it may hold the pipe open.
        while os.getppid() == parent_id and not select.select([sys.stdin], [], [], 0.25)[0]:
            pass
    finally:
        _end_descendants()
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # at a normal exit, Ray would try to disconnect from the dead cluster


def _end_descendants() -> None:
    """Kill the cluster's processes and wait for them. `ray.shutdown` relies on busy or stopped ones to exit."""
    import psutil  # type: ignore[import-untyped]  # it comes with Ray

    processes = psutil.Process().children(recursive=True)
    for process in processes:
        with contextlib.suppress(psutil.Error):  # the process has gone already
            process.kill()
    deadline = time.monotonic() + 10
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
