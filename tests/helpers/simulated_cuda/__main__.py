"""Run a command so that it, and every Python process that it starts, sees simulated CUDA devices."""

import argparse
import os
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent


def main():
    from simulated_cuda import build, native

    parser = argparse.ArgumentParser(prog="python tests/helpers/simulated_cuda", description=__doc__)
    parser.add_argument("--gpus", type=int, default=2, choices=range(1, 17), metavar="N", help="2 by default")
    parser.add_argument(
        "--if-possible", action="store_true", help="where the simulation cannot run, run the command without it"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="it must use the same torch as this Python")
    options = parser.parse_args()
    if not options.command:
        parser.error("name a command to run")

    # As in an activated virtual environment, `python` and `stagewise` are those that belong to this torch.
    _prepend("PATH", Path(sys.executable).parent)
    obstacle = build.obstacle()
    if obstacle is None:
        os.environ[native.LIBRARY_VARIABLE] = str(build.library())
        os.environ["SIMULATED_CUDA_GPUS"] = str(options.gpus)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        _prepend("PYTHONPATH", PACKAGE / "startup")
    elif not options.if_possible:
        raise SystemExit(f"Cannot run the command: {obstacle}.")
    try:
        os.execvp(options.command[0], options.command)
    except OSError as error:
        raise SystemExit(f"Cannot run {options.command[0]}: {error.strerror}.") from None


def _prepend(variable, folder):
    os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


if __name__ == "__main__":
    sys.path[0] = str(PACKAGE.parent)  # Python has put the package's own folder there
    main()
