"""The process that keeps a local Ray cluster, and removes it when its parent says so or dies.

Started by the user's process itself, a cluster would get the signals of that process's group, need changes to its
environment, end with the thread that started it, and leave its folder behind.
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
    """The parent gives the private names, so that this process need not import torch with them."""
    import ray

    try:
        for name in starters:
            mock.patch(name, lambda *_, **__: None).start()  # which refuses a name that does not exist
        cluster = ray.init("local", **options)
        print(f"address {cluster.address_info['gcs_address']}", flush=True)
        # A fork of the parent may hold the pipe open.
        while os.getppid() == parent_id and not select.select([sys.stdin], [], [], 0.25)[0]:
            pass
    finally:
        _end_descendants()
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # or Ray would try to take leave of the cluster


def _end_descendants() -> None:
    """`ray.shutdown` leaves it to busy or stopped workers to end themselves."""
    import psutil  # type: ignore[import-untyped]  # it comes with Ray

    processes = psutil.Process().children(recursive=True)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 10
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
