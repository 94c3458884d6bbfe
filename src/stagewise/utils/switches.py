"""torch's switches that choose kernels for a whole process, such as TF32 and the backends of attention."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

Switches = tuple[Any, ...]
"""The value of each switch, as `read` returns it."""


class _Switch(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def _attribute(path: str) -> _Switch:
    """Return the switch at a path within `torch.backends`."""
    owner, _, name = path.rpartition(".")
    backend = operator.attrgetter(owner)(torch.backends)
    return _Switch(functools.partial(getattr, backend, name), functools.partial(setattr, backend, name))


def _precision(path: str) -> _Switch:
    """Return the switch for one operation's `fp32_precision`, which goes on following its backend's if they agree."""
    switch = _attribute(f"{path}.fp32_precision")

    def set_precision(precision: str) -> None:
        switch.set("none")
        if switch.get() != precision:
            switch.set(precision)

    return _Switch(switch.get, set_precision)


def _attention(kernel: str) -> _Switch:
    cuda = torch.backends.cuda
    return _Switch(getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp"))


def _set_deterministic(mode: int) -> None:
    torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)


# torch has two interfaces for TF32. The older comes first, since setting it also sets the newer.
_MATMUL = _Switch(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
_CUDNN = _attribute("cudnn.allow_tf32")
_PRECISIONS = list(
    map(_precision, ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn"))
)
_ALL = [
    _MATMUL,
    _CUDNN,
    *_PRECISIONS,
    *map(_attribute, ("cudnn.enabled", "cudnn.deterministic", "cudnn.benchmark")),
    _attribute("cuda.matmul.allow_fp16_reduced_precision_reduction"),
    _attribute("cuda.matmul.allow_bf16_reduced_precision_reduction"),
    _attribute("cuda.matmul.allow_fp16_accumulation"),
    *map(_attention, ("flash", "mem_efficient", "cudnn", "math")),
    _Switch(
        torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed, torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp
    ),
    _Switch(torch.get_deterministic_debug_mode, _set_deterministic),
]


def read() -> Switches:
    """Return this process's switches."""
    return tuple(map(_value_of, _ALL))


def apply(switches: Switches) -> None:
    """Set the switches as `read` has found them, in this process or in another."""
    for switch, value in zip(_ALL, switches, strict=True):
        if value is not None and value != _value_of(switch):
            switch.set(value)


def _value_of(switch: _Switch) -> Any:
    try:
        return switch.get()
    except RuntimeError:  # the older interface for TF32 cannot express what the newer has set
        return None


class _FullPrecision:
    """Switches TF32 off while any thread is within it. Inline ranks enter and leave it in any order."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._before: Switches = ()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._before = read()
                _switch_tf32_off()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    apply(self._before)


def _switch_tf32_off() -> None:
    if _value_of(_MATMUL) not in (None, "highest"):
        _MATMUL.set("highest")
    if _value_of(_CUDNN):
        _CUDNN.set(False)
    for switch in _PRECISIONS:
        if switch.get() not in ("none", "ieee"):
            switch.set("ieee")


full_precision = _FullPrecision()
"""Return a context in which float32 is computed in float32. Enter it to compare two ways of computing one result.

TF32, which cuDNN uses by default, rounds a thousand times as coarsely. That would hide small faults, or look like one.
"""
