"""Count how often the host waits for the device."""

import warnings

import simulated_cuda
import torch


def waits_in(call):
    """The simulated device counts every wait. On a GPU, torch reports all but those for events and whole devices."""
    if simulated_cuda.is_active():
        before = simulated_cuda.waits()
        call()
        return simulated_cuda.waits() - before
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)
