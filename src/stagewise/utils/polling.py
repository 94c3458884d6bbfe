"""Wait for a condition that nothing announces."""

import time
from collections.abc import Callable


def wait_until(condition: Callable[[], object], seconds: float = float("inf"), interval: float = 0.01) -> bool:
    """Test `condition` every `interval` seconds, and return whether it came true within `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(interval)
    return True
