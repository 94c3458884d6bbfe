"""Simulated `cuda` devices for a CPU build of torch, on which the tests in tests/gpu run where there is no GPU.

    python tests/helpers/simulated_cuda [--gpus N] COMMAND...

The command and every Python process that it starts see the devices through torch's ordinary API. Kernels are the
CPU's, and run at once. Streams are vector clocks, so a missing `wait_stream` or `record_stream` is found on every
run, however the timing falls. CONTRIBUTING.md says what the simulation can and cannot show.

Importing this package changes nothing, and does not import torch. Its functions tell a test what torch's API cannot,
and all but `is_active` need the simulation.

| Variable | Sets |
|---|---|
| `SIMULATED_CUDA_MEMORY` | the bytes of each device, 80 GiB by default. A change takes effect at once |
| `SIMULATED_CUDA_LAZY_GENERATOR` | with 1, the behaviour of `lazy_generator_state` for a whole process |
| `SIMULATED_CUDA_FAULTS` | the file to which all processes append their faults. pytest sets it |
"""

import contextlib
import os
from pathlib import Path

from simulated_cuda import native

_STREAMS = 33  # the default stream, and torch's pool


def is_active():
    """Return whether this process runs under the simulation."""
    return native.LIBRARY_VARIABLE in os.environ


def waits():
    """Return how often this process has waited for a device, in any way and on any thread.

    This includes what `torch.cuda.set_sync_debug_mode` overlooks: waits for an event or for a whole device, and
    non-blocking copies into pageable memory.
    """
    return native.library().waits()


def peak_by_stream(device=None):
    """Return the peak of the bytes that each stream has allocated on a device, by `stream_id`; 0 is the default stream.

    `torch.cuda.reset_peak_memory_stats` resets the peaks. The pools of graphs are left out.
    """
    import torch

    with torch.cuda.device(device):
        index = torch.cuda.current_device()
    peaks = {stream: native.library().stream_peak(index, stream) for stream in range(_STREAMS)}
    return {stream: peak for stream, peak in peaks.items() if peak}


@contextlib.contextmanager
def lazy_generator_state():
    """Behave as torch 2.14 does, in this process and in those that it starts within the block.

    There, the first use of a generator in each capture waits for the device, even if it only reads the state. With
    torch 2.14 or later, the simulation always does this.
    """
    from unittest import mock

    with mock.patch.dict(os.environ, SIMULATED_CUDA_LAZY_GENERATOR="1"):
        yield


def nccl_groups():
    """Return an `nccl.GroupRecord` for each NCCL process group that this process has made, oldest first."""
    from simulated_cuda import nccl

    return list(nccl.records)


def take_faults():
    """Return the faults that this process and its children have reported since the last call."""
    path = Path(os.environ["SIMULATED_CUDA_FAULTS"])
    taken = path.with_suffix(".taken")
    try:
        path.rename(taken)  # a fault that comes while these are read starts a new file
    except FileNotFoundError:
        return []
    return taken.read_text().splitlines()
