"""The process that keeps a local Ray cluster, and removes it when its parent says so or dies.

Started by the user's process itself, a cluster would get the signals of that process's group, need changes to its
environment, end with the thread that started it, and leave its folder behind.
"""

import contextlib
import os
import select
import shutil
import sys
import time


def main(parent_id: int, gpus: int, folder: str) -> None:
    import ray
    from ray._private.node import Node

    # The dashboard's process starts even without a dashboard, and asks the clouds' metadata servers where it is,
    # even with usage reporting off. The other two serve autoscaling and forward logs.
    Node.start_api_server = Node.start_monitor = Node.start_log_monitor = lambda *_, **__: None
    try:
        # Ray would ask a metadata server about any device that may be a TPU, too.
        cluster = ray.init("local", num_gpus=gpus, resources={"TPU": 0}, include_dashboard=False, _temp_dir=folder)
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
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
