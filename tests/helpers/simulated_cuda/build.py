"""Compile the simulation's library for the installed torch, once. Nothing here imports torch."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).with_name("csrc")
_FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility-inlines-hidden", "-fno-semantic-interposition"]


def obstacle():
    """Return why the device cannot be simulated here, or None if it can."""
    if sys.platform != "linux":
        return "the simulated device needs Linux"
    if any((_native_root() / "lib" / name).exists() for name in ("libtorch_cuda.so", "libtorch_hip.so")):
        return "the simulated device needs a CPU build of torch, and this one is built for GPUs"
    if not _compiler():
        return "the simulated device needs a C++ compiler; install g++, or name one in CXX"
    return None


def library():
    """Return the path of the library, after compiling it if the cache has none for these sources and this torch."""
    import fcntl  # Windows lacks it, and must still get an answer from `obstacle`

    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stagewise" / "simulated-cuda"
    path = cache / f"{_fingerprint()}.so"
    cache.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            # The library gets its name last, so that an interrupted build is never taken for a finished one.
            _compile(path.with_suffix(".partial"))
            path.with_suffix(".partial").rename(path)
    return path


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def _native_root():
    """Return the folder that has torch's `include` and `lib`. Conda keeps them with the environment's own."""
    if (_torch_folder() / "lib" / "libc10.so").exists() and (_torch_folder() / "include" / "ATen").exists():
        return _torch_folder()
    return Path(sys.base_prefix)


def _compiler():
    return shutil.which(os.environ.get("CXX") or "c++")


def _fingerprint():
    """Return a hash of all that the library depends on, which includes torch's location."""
    digest = hashlib.sha256(repr([_torch_folder(), _FLAGS]).encode())
    for path in [_torch_folder() / "version.py", *sorted(SOURCES.iterdir())]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _compile(target):
    """Compile all sources as one unit, since reading torch's headers takes most of the time."""
    print("Compiling the simulated CUDA device. Later runs will reuse it.", file=sys.stderr)
    torch = _native_root()
    unit = "".join(f'#include "{path}"\n' for path in sorted(SOURCES.glob("*.cpp")))
    command = [_compiler(), *_FLAGS, "-isystem", torch / "include", "-x", "c++", "-", "-o", target]
    command += [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-ltorch_cpu", "-lc10"]
    if subprocess.run(command, input=unit, text=True).returncode:
        raise SystemExit(f"The simulated CUDA device does not compile against {torch}. It needs a compiler for C++20.")
