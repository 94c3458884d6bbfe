"""Python processes that start at once, as forks of a server that has imported torch and transformers.

Importing takes most of a small job's time. Two servers take turns, so that neighbouring ranks hash text differently,
as real ones do.
"""

import argparse
import contextlib
import fcntl
import functools
import gc
import importlib
import itertools
import os
import pickle
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from unittest import mock

PRELOADED = ["torch._dynamo", "stagewise.pipeline", "pytest", "transformers.models.llama.modeling_llama"]
_turns = itertools.cycle(range(2))


class Forked:
    """Stands in for `subprocess.Popen`, as far as the tests and the local launch use it. The command must be Python."""

    def __init__(self, command, env, pass_fds=(), stdout=None, cwd=None, **_):
        self.returncode = None
        self._supervisor, theirs = socket.socketpair()
        descriptors = {1: stdout or 1, 2: stdout or 2} | {number: number for number in pass_fds}
        request = [str(word) for word in command[1:]], env, cwd or os.getcwd(), list(descriptors), os.getpid()
        with theirs:
            socket.send_fds(_server(next(_turns))[0], [b"."], [theirs.fileno(), *descriptors.values()])
        self._file = self._supervisor.makefile("rwb", buffering=0)
        self._supervisor.sendall(pickle.dumps(request))
        self.pid = int(self._file.readline())

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._supervisor], [], [], timeout)[0]:
            with self._supervisor, self._file:
                self.returncode = int(self._file.readline())
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.returncode

    def kill(self):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def is_possible():
    """CUDA cannot be used in a fork of a process that has looked for GPUs, as importing transformers may do."""
    import simulated_cuda
    import torch

    return sys.platform == "linux" and (simulated_cuda.is_active() or not torch.cuda.is_available())


def start(command, env, stdout=None, cwd=None):
    """Start a Python process, as a fork where that is possible. Its standard error goes where its output does."""
    if is_possible():
        return Forked(command, env, stdout=stdout, cwd=cwd)
    return subprocess.Popen(list(map(str, command)), env=env, stdout=stdout, stderr=subprocess.STDOUT, cwd=cwd)


def workers_from(popen):
    """Return a context within which local pipelines start their workers with `popen`."""
    from stagewise.launch import local

    return mock.patch.object(local, "subprocess", argparse.Namespace(**vars(subprocess) | {"Popen": popen}))


@functools.cache
def _server(turn):
    """Start a fork server, and return its socket and its process. The server ends when this process does."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, __file__, str(theirs.fileno()), *PRELOADED]
        variables = os.environ | {"OMP_NUM_THREADS": "1"}
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "start_new_session": True}
        return ours, subprocess.Popen(command, env=variables, pass_fds=[theirs.fileno()], **options)


def _serve(requests, modules):
    """Fork for each request. This returns only in a new process, with the arguments that the process is to run."""
    for module in modules:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(module)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 16)[1]:
        if not os.fork():
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return _supervise(socket.socket(fileno=descriptors[0]), descriptors[1:])
        for descriptor in descriptors:
            os.close(descriptor)
    return os._exit(0)


def _supervise(caller, descriptors):
    """Fork the requested process, and report its id and then its exit status to the caller, which is not its parent."""
    with caller.makefile("rb") as file:
        arguments, variables, folder, numbers, parent = pickle.load(file)
    arguments = [str(os.getpid()) if word == str(parent) else word for word in arguments]
    if not (child := os.fork()):
        caller.close()
        _set_up_process(variables, folder, dict(zip(numbers, descriptors, strict=True)))
        return arguments
    for descriptor in descriptors:
        os.close(descriptor)
    with contextlib.suppress(ConnectionError):
        caller.sendall(b"%d\n" % child)
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            if select.select([caller], [], [], 0.02)[0]:  # the caller has gone
                os.kill(child, signal.SIGKILL)
        caller.sendall(b"%d\n" % os.waitstatus_to_exitcode(ended[1]))
    return os._exit(0)


def _set_up_process(variables, folder, descriptors):
    """Give the fork the session, folder, environment, descriptors and fresh seeds that a new process would have."""
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    aside = {number: fcntl.fcntl(received, fcntl.F_DUPFD, 512) for number, received in descriptors.items()}
    for received in descriptors.values():
        os.close(received)
    for number, moved in aside.items():
        os.dup2(moved, number)
        os.close(moved)
    tempfile.tempdir = None
    sys.path[1:1] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()


def _run(arguments):
    match arguments:
        case ["-P", "-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, {})
        case ["-m", module, *_]:
            sys.argv, sys.path[0] = arguments[1:], os.getcwd()
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv, sys.path[0] = arguments, os.path.dirname(script)
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    _run(_serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:]))
