"""Act when a module is imported, so that a process which never imports it pays nothing."""

import importlib.util
import sys


class _Finder:
    """Lets the other finders find one module, and wraps the execution of what they find."""

    def __init__(self, name, context):
        self._name, self._context = name, context
        self._searching = False

    def find_spec(self, name, path=None, target=None):
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            spec.loader.exec_module = self._context()(spec.loader.exec_module)
        return spec


def import_within(name, context):
    """When the module `name` is imported, run its code within `context()`, which is a `contextlib.contextmanager`."""
    sys.meta_path.insert(0, _Finder(name, context))
