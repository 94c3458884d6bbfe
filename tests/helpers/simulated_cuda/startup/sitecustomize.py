"""The launcher puts this folder on PYTHONPATH, so that each Python installs the simulation when it imports torch."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys


def _run_module(name, folders):
    """Import a module from the first of the folders that has it, if any has."""
    if spec := importlib.machinery.PathFinder.find_spec(name, folders):
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


@contextlib.contextmanager
def _simulating():
    """Load the library before torch is imported, since torch looks for CUDA only once, and bind it afterwards."""
    importlib.import_module("simulated_cuda.native").library()
    yield
    importlib.import_module("simulated_cuda.bindings").install()


_folder = os.path.dirname(__file__)
if "SIMULATED_CUDA_LIBRARY" in os.environ and "simulated_cuda" not in sys.modules:
    # The tests' other helpers stay off the path, where they could hide a program's own modules.
    _run_module("simulated_cuda", [os.path.dirname(os.path.dirname(_folder))])
    importlib.import_module("simulated_cuda.imports").import_within("torch", _simulating)

# Python runs only the first `sitecustomize` on the path, so this one runs the next. The folder stays on the path,
# since a local Ray cluster gets its PYTHONPATH from there.
_run_module("sitecustomize", [entry for entry in sys.path if entry != _folder])
