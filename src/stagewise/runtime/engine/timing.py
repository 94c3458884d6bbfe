"""The clock for actions, whose kernels may still be running when they return."""

import time

import torch


def clock(device: torch.device) -> float:
    """Wait for the device to finish its work, and return the time in seconds."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
