"""The private names of Ray that keep a local cluster off the network.

Setting a name that Ray no longer reads would fail in silence, so ask `missing_names` first.
"""

import contextlib
import pkgutil
from collections.abc import Iterator
from typing import Any
from unittest import mock

_CONSTANTS = "ray._private.ray_constants"
_SWITCHES = [f"{_CONSTANTS}.ENABLE_RAY_CLUSTER", f"{_CONSTANTS}.RAY_ENABLE_UV_RUN_RUNTIME_ENV"]
_CLUSTER_VARIABLE = f"{_CONSTANTS}.ENABLE_RAY_CLUSTERS_ENV_VAR"

STARTERS = [f"ray._private.node.Node.start_{process}" for process in ("api_server", "monitor", "log_monitor")]
"""The methods that must do nothing.

The dashboard's process starts even without a dashboard, and asks the clouds' metadata servers where it is, even with
usage reporting off. The other two serve autoscaling and forward logs.
"""


def missing_names() -> list[str]:
    """Return those that the installed Ray lacks."""
    missing = []
    for name in [*STARTERS, *_SWITCHES, _CLUSTER_VARIABLE]:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            missing.append(name)
    return missing


def local_environment() -> dict[str, str]:
    """Return the variables for a local cluster's processes."""
    return {
        pkgutil.resolve_name(_CLUSTER_VARIABLE): "0",  # this keeps to loopback, and looks for no other address
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }


def folder_option(folder: str) -> dict[str, Any]:
    """Return the keyword for `ray.init` that puts all of a new cluster's files into the folder."""
    return {"_temp_dir": folder}


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """Act as under `local_environment`, which Ray reads on import. It would put the public address for loopback."""
    with contextlib.ExitStack() as patches:
        for name in _SWITCHES:
            patches.enter_context(mock.patch(name, False))
        yield
