"""Run a program that was written for DeepSpeed, FairScale, PiPPy or ColossalAI on Stagewise.

usage: python -m stagewise.compat SCRIPT [ARGUMENTS...]
       python -m stagewise.compat -m MODULE [ARGUMENTS...]
"""

import itertools
import os
import runpy
import sys

from stagewise.compat import install


def main(argv: list[str]) -> None:
    """Install the adapters, and run the script or module that `argv` names."""
    # A launcher takes this module for the program, so it puts `--local_rank` before the script's name.
    rank_flags = list(itertools.takewhile(lambda word: word.startswith(("--local_rank=", "--local-rank=")), argv))
    match argv[len(rank_flags) :]:
        case ["-h" | "--help", *_]:
            print(__doc__)
        case ["-m", module, *arguments]:
            install()
            sys.argv = [module, *rank_flags, *arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *arguments] if not script.startswith("-"):
            _run_script(script, [*rank_flags, *arguments])
        case _:
            sys.exit(__doc__)


def _run_script(script: str, arguments: list[str]) -> None:
    """Run `script` with the `sys.argv` and `sys.path` that `python script` would give it."""
    if not os.path.exists(script):
        sys.exit(f"There is no file {script!r}. Give a script's path, or -m and a module's name.")
    install()
    sys.argv = [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(os.path.abspath(script), run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
