"""Run a script that starts a Ray cluster of its own, on loopback, and leaves nothing behind."""

import functools
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from processes import write

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason='needs the extra "ray"')
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's table of sockets")

PREAMBLE = """
        import copy, functools, os, signal, sys, time, warnings, pytest, torch, stagewise as sw
        from pathlib import Path
        from oracle import *
        from processes import assert_ended, is_running
        torch.manual_seed(0)
        torch.set_default_dtype(torch.float64)
        on_ray, (x, y) = functools.partial(pipeline, launch="ray"), rows()

        def pids(pipe):
            return pipe.on_ranks(lambda *_: os.getpid())

        def descendants():
            import psutil
            return psutil.Process().children(recursive=True)
"""


@functools.cache
def isolation():
    """Return a prefix that runs a command in a network namespace of its own, where the system allows that."""
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    try:
        return prefix if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0 else []
    except OSError:
        return []


@pytest.fixture
def ray_script(tmp_path, monkeypatch):
    """Yield a function that makes a script's command. Ray keeps a token in HOME, and must leave nothing in TMPDIR."""
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:  # short enough for the names of sockets
        monkeypatch.setenv("TMPDIR", temporary)
        yield lambda source: [*isolation(), sys.executable, str(write(tmp_path, PREAMBLE + source))]
        assert not [path for path in Path(temporary).iterdir() if not path.name.startswith("torchinductor")]
