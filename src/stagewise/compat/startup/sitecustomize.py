"""`install()` puts this folder on PYTHONPATH, so that every Python started afterwards installs the adapters too."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_shadowed_sitecustomize() -> None:
    """Run the `sitecustomize` that Python would have found without this one."""
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
try:
    _run_shadowed_sitecustomize()
finally:
    if importlib.util.find_spec("stagewise"):  # An interpreter from an environment without Stagewise is left alone.
        from stagewise.compat import install

        install()
