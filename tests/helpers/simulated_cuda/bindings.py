"""Give torch the Python bindings that a CPU build lacks.

`torch.accelerator` reaches the library by itself. `torch.cuda` calls functions in `torch._C` that only a CUDA build
has, so they are supplied here, and torch's own Python code, such as its lazy initialization, runs on top of them.
"""

import contextlib
import dataclasses
import os
import sys
import types
import uuid

import torch
import torch.distributed as dist

from simulated_cuda import graphs, imports, native, nccl, storages, streams


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    """What `torch.cuda.get_device_properties` returns. The figures are those of an H100."""

    uuid: uuid.UUID
    total_memory: int
    name: str = "Simulated GPU"
    gcnArchName: str = "Simulated GPU"
    major: int = 9
    minor: int = 0
    multi_processor_count: int = 132
    max_threads_per_multi_processor: int = 2048
    warp_size: int = 32
    memory_clock_rate: int = 2_619_000
    memory_bus_width: int = 5120


def install():
    """Complete the simulation, right after torch has been imported."""
    native.library().register()
    _bind_devices()
    _bind_streams()
    _bind_memory()
    _bind_graphs()
    _bind_nccl()
    storages.install()
    imports.import_within("torch._inductor", _replacing_inductor)
    if torch.__version__ >= "2.14":
        os.environ["SIMULATED_CUDA_LAZY_GENERATOR"] = "1"
    # The tests' forks stand in for new interpreters, which read CUDA_VISIBLE_DEVICES anew.
    os.register_at_fork(after_in_child=native.library().forget_devices)


def _bind_devices():
    library = native.library()
    torch._C._cuda_init = _initialize
    torch._C._cuda_getDeviceCount = library.device_count
    torch._C._cuda_getDevice = torch._C._accelerator_getDeviceIndex
    torch._C._cuda_setDevice = torch._C._accelerator_setDeviceIndex
    torch._C._cuda_getArchFlags = lambda: "sm_90"
    torch._C._cuda_hasPrimaryContext = lambda device: torch.cuda.is_initialized()
    torch._C._cuda_canDeviceAccessPeer = lambda device, peer: device != peer
    torch.cuda._device_count_nvml = library.peek_device_count
    torch.cuda._exchange_device = _exchange_device
    torch.cuda._maybe_exchange_device = lambda index: _exchange_device(index)  # Dynamo needs two distinct functions
    torch.cuda._get_device_properties = _device_properties
    torch.cuda._cudart = types.SimpleNamespace(cudaMemGetInfo=torch._C._accelerator_getMemoryInfo)


def _bind_streams():
    library = native.library()
    torch._C._cuda_getCurrentStream = streams.current_stream_fields
    torch._C._cuda_getDefaultStream = streams.default_stream_fields
    torch._C._cuda_getCurrentRawStream = lambda device: streams.current_stream_fields(device)[0]
    torch._C._cuda_setStream = lambda **fields: torch._C._accelerator_setStream(torch.Stream(**fields))
    torch._C._cuda_synchronize = lambda: torch._C._accelerator_synchronizeDevice(torch.cuda.current_device())
    torch._C._cuda_sleep = lambda cycles: None
    torch._C._cuda_get_sync_debug_mode = library.sync_debug_mode
    torch._C._cuda_set_sync_debug_mode = library.set_sync_debug_mode
    for module in (torch.cuda, torch.cuda.streams):
        module.Stream, module.Event = streams.Stream, streams.Event


def _bind_memory():
    torch._C._cuda_memoryStats = torch._C._accelerator_getDeviceStats
    torch._C._cuda_resetPeakMemoryStats = torch._C._accelerator_resetPeakStats
    torch._C._cuda_resetAccumulatedMemoryStats = torch._C._accelerator_resetAccumulatedStats
    torch._C._cuda_emptyCache = torch._C._accelerator_emptyCache
    torch._C._cuda_getMemoryFraction = lambda device: 1.0
    # Neither pinned memory nor cuBLAS has a cache here.
    torch._C._host_emptyCache = torch._C._accelerator_emptyHostCache = lambda: None
    torch._C._cuda_clearCublasWorkspaces = lambda: None


def _bind_graphs():
    torch._C._cuda_endAllocateToPool = lambda device, pool: None  # the end of a capture does that, even if it fails
    torch.cuda.graphs._graph_pool_handle = graphs.new_pool
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: bool(native.library().is_capturing())
    torch.cuda.CUDAGraph = torch.cuda.graphs.CUDAGraph = graphs.CUDAGraph


def _bind_nccl():
    dist.ProcessGroupNCCL = dist.distributed_c10d.ProcessGroupNCCL = nccl.ProcessGroupNCCL
    dist.distributed_c10d._NCCL_AVAILABLE = True
    dist.distributed_c10d.default_pg_nccl_timeout = nccl.DEFAULT_TIMEOUT
    torch._C._nccl_version = lambda: 2 << 32 | 28 << 16  # 2.28.0
    torch._C._nccl_version_suffix = lambda: b"simulated"


def _initialize():
    count = native.library().device_count()
    if not count:
        raise RuntimeError("No CUDA GPUs are available")
    torch.cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(count))
    for index, generator in enumerate(torch.cuda.default_generators):
        generator.seed()
        native.library().set_default_generator(index, generator._cdata)


def _exchange_device(index):
    """Make a device the current one, and return the previous one. A negative index changes nothing."""
    if index < 0:
        return -1
    previous = torch.cuda.current_device()
    torch._C._cuda_setDevice(index)
    return previous


def _device_properties(index):
    library = native.library()
    return DeviceProperties(uuid.UUID(int=library.physical_index(index)), library.total_bytes())


@contextlib.contextmanager
def _replacing_inductor():
    """Compile with `aot_eager` in place of Inductor, whose CUDA kernels need Triton."""

    def compile_graph(graph, inputs, options=None):
        with torch._inductor.config.patch(options or {}):  # the partitioner reads them too
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    yield
    sys.modules["torch._inductor"].compile = compile_graph
    torch._TorchCompileInductorWrapper.__call__ = lambda wrapper, graph, inputs, **_: compile_graph(graph, inputs)
