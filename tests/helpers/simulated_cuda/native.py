"""Call the C++ library, whose functions are those named `simulation_*` in csrc/."""

import ctypes
import functools
import os
import types

LIBRARY_VARIABLE = "SIMULATED_CUDA_LIBRARY"

_INT, _POINTER = ctypes.c_int64, ctypes.c_void_p
_ERROR = ctypes.c_char_p  # the message of an error, or null

# Each entry has the type of the result, and then those of the arguments.
_SIGNATURES = {
    "register": [_ERROR],
    "report_fault": [None, ctypes.c_char_p],
    "device_count": [_INT],
    "peek_device_count": [_INT],
    "physical_index": [_INT, _INT],
    "forget_devices": [None],
    "waits": [_INT],
    "sync_debug_mode": [_INT],
    "set_sync_debug_mode": [None, _INT],
    "total_bytes": [_INT],
    "resize_storage": [_ERROR, _POINTER, _INT],
    "stream_peak": [_INT, _INT, _INT],
    "set_default_generator": [None, _INT, _POINTER],
    "is_capturing": [_INT],
    "begin_capture": [_ERROR, _INT, _INT],
    "end_capture": [_ERROR, _INT],
    "replay": [_ERROR, _INT],
    "destroy_graph": [None, _INT],
    "post_transfer": [_ERROR, _INT, _POINTER, _INT, _POINTER],
    "await_turn": [None, _INT],
    "finish_transfer": [None, _INT, _POINTER],
}


@functools.cache
def library():
    """Load the library, and return its functions. They release the GIL, and raise their errors as `RuntimeError`."""
    if LIBRARY_VARIABLE not in os.environ:
        raise RuntimeError("This needs the simulated device. Check `simulated_cuda.is_active()` first.")
    loaded = ctypes.CDLL(os.environ[LIBRARY_VARIABLE])
    functions = {name: _wrap(loaded[f"simulation_{name}"], *signature) for name, signature in _SIGNATURES.items()}
    return types.SimpleNamespace(**functions)


def _wrap(function, result_type, *argument_types):
    """Return a Python function for a C one. Dynamo hashes torch's bindings, and ctypes' functions have no hash."""
    function.restype, function.argtypes = result_type, argument_types

    def call(*arguments):
        result = function(*arguments)
        if result_type is _ERROR and result is not None:
            raise RuntimeError(result.decode())
        return result

    return call
