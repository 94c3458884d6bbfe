"""Run scripts in real processes, on loopback and with a timeout."""

import contextlib
import functools
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import forks

TESTS = Path(__file__).parents[1]


def environment(**variables):
    """A script can import the helpers, and the test modules that this process can."""
    folders = [entry for entry in sys.path if Path(entry).is_relative_to(TESTS)]
    path = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"} | variables


def write(folder, source):
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    return script


def run(command, timeout=150, cwd=None, stderr=subprocess.STDOUT, **variables):
    """The output of a command that must succeed."""
    options = {"stdout": subprocess.PIPE, "stderr": stderr, "text": True, "cwd": cwd}
    with subprocess.Popen([str(word) for word in command], env=environment(**variables), **options) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except BaseException:
            process.terminate()  # torchrun then ends its workers
            raise
    assert process.returncode == 0, output
    return output


def python(script, *arguments, **options):
    return run([sys.executable, script, *arguments], **options)


def torchrun(script, processes, *arguments, **options):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return run([sys.executable, *launcher, "--nproc-per-node", processes, script, *arguments], **options)


def free_port():
    """It lies below the ports that the system hands out, so no other test's connection takes it before it is used."""
    while True:
        port = random.SystemRandom().randrange(20_000, 29_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def job(script, processes, *arguments, **options):
    """As `torchrun`, in a fraction of the time. `script` may be "-m"."""
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    common |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(processes))
    places = [common | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(processes)]
    return forked(script, *arguments, places=places, **options)


def forked(*arguments, places=({},), timeout=150, cwd=None, **variables):
    """As `python`, in a fraction of the time. Each of `places` has the further variables of one process."""
    with tempfile.TemporaryFile("a+") as output:
        start = functools.partial(forks.start, [sys.executable, *arguments], stdout=output.fileno(), cwd=cwd)
        processes, deadline = [start(environment(**variables | place)) for place in places], time.monotonic() + timeout
        try:
            while None in (codes := [p.poll() for p in processes]) and not any(codes) and time.monotonic() < deadline:
                time.sleep(0.05)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        output.seek(0)
        text = output.read()
    assert codes == [0] * len(places), text
    return text


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def assert_ended(pids, seconds=10):
    deadline = time.monotonic() + seconds
    while (left := [pid for pid in pids if is_running(pid)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert not left
