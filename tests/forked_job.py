"""`forked_job.py N ARGUMENTS...` is N processes of `python ARGUMENTS...`, with the variables that torchrun sets.

Importing torch takes most of a small job's time. Here that happens once, and the processes are forks.
PRELOAD names more modules to import first.
"""

import gc
import importlib
import os
import runpy
import signal
import socket
import sys

import torch._dynamo  # noqa: F401  (every optimizer imports it)

import stagewise.pipeline  # noqa: F401


def become(rank, size, port, arguments):
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in variables.items()}, MASTER_ADDR="127.0.0.1")
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, os.path.dirname(arguments[0])
        runpy.run_path(arguments[0], run_name="__main__")


def main(size, arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for module in os.environ.get("PRELOAD", "").split():
        importlib.import_module(module)
    gc.freeze()
    children = set()
    for rank in range(size):
        if not (child := os.fork()):
            return become(rank, size, port, arguments)
        children.add(child)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        while children:
            child, status = os.wait()
            children.remove(child)
            if status:
                sys.exit(f"A process ended with status {os.waitstatus_to_exitcode(status)}.")
    finally:
        for child in children:
            os.kill(child, signal.SIGKILL)
    return os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
