"""The private names of Ray that keep a local cluster off the network.

Setting a name that Ray no longer reads would fail silently, so call `missing_names` first.
"""

import pkgutil
from typing import Any
from unittest import mock

_CONSTANTS = "ray._private.ray_constants"
_SWITCHES = ["ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"]
_CLUSTER_VARIABLE = f"{_CONSTANTS}.ENABLE_RAY_CLUSTERS_ENV_VAR"

STARTERS = [f"ray._private.node.Node.start_{process}" for process in ("api_server", "monitor", "log_monitor")]
"""The methods of Ray that start helper processes, and that must be patched to do nothing.

The dashboard's process starts even without a dashboard, and asks the clouds' metadata servers where it is, even with
usage reporting off. The other two serve autoscaling and forward logs.
"""


def missing_names() -> list[str]:
    """Return the private names used here that the installed Ray lacks."""
    missing = []
    for name in [*STARTERS, *(f"{_CONSTANTS}.{switch}" for switch in _SWITCHES), _CLUSTER_VARIABLE]:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            missing.append(name)
    return missing


def local_environment() -> dict[str, str]:
    """Return the environment variables for a local cluster's processes."""
    return {
        pkgutil.resolve_name(_CLUSTER_VARIABLE): "0",  # Ray then keeps to loopback, and looks for no other address
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }


def folder_option(folder: str) -> dict[str, Any]:
    """Return the keyword for `ray.init` that puts all of a new cluster's files into the folder."""
    return {"_temp_dir": folder}


def on_loopback() -> Any:
    """Return a context in which Ray acts as under `local_environment`, which it reads only on import.

    Ray would otherwise replace the loopback address with the host's public one.
    """
    switches: dict[str, Any] = dict.fromkeys(_SWITCHES, False)
    return mock.patch.multiple(_CONSTANTS, **switches)
