"""A worker in a process of its own: it takes on the caller's settings, and answers its calls."""

import io
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist

from stagewise.errors import ConfigError, PipelineError, RankLost
from stagewise.model.state import blueprint
from stagewise.parallel.context import rank_error
from stagewise.runtime.worker import Worker
from stagewise.transport import descriptors
from stagewise.transport.connect import connect
from stagewise.transport.health.heartbeat import Activity, Heartbeat, Monitor
from stagewise.transport.health.status_store import StatusStore
from stagewise.values.message import Message, pack, unpack


class Settings(NamedTuple):
    rank: int
    ranks: int
    device: torch.device
    store: str
    """The name of its file, if a local worker needs one."""
    threads: int
    timeout: float
    # What the script may have set for the whole process, and what changes results:
    dtype: torch.dtype
    matmul_precision: str
    deterministic: tuple[bool, bool]
    cudnn: tuple[bool, bool]

    @classmethod
    def here(cls, rank: int, ranks: int, device: torch.device, store: str, threads: int, timeout: float) -> Self:
        deterministic = (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        cudnn = torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark
        numerics = torch.get_default_dtype(), _matmul_precision(), deterministic, cudnn
        return cls(rank, ranks, device, store, threads, timeout, *numerics)

    def apply(self) -> None:
        torch.set_num_threads(self.threads)
        torch.set_default_dtype(self.dtype)
        torch.set_float32_matmul_precision(self.matmul_precision)
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = self.cudnn
        if self.deterministic[0]:
            torch.use_deterministic_algorithms(True, warn_only=self.deterministic[1])
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it was set for each backend separately
        return "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"


class Meeting(NamedTuple):
    store: dist.Store
    reading: StatusStore
    posting: StatusStore
    """The same bulletin, for the heart's thread."""


class Server:
    """The first request holds the settings and the model."""

    def __init__(self, meet: Callable[[Settings], Meeting]) -> None:
        self._meet, self._rank = meet, 0
        self._worker: Worker | None = None

    def answer(self, request: Message) -> tuple[Message, bool]:
        """The reply, and whether it may be large."""
        result, bulk = None, False
        try:
            method, args, bulk = unpack(request)
            if self._worker is None:
                with descriptors.explained(args[0].rank):
                    self._start(*args)
            else:
                result = self._worker.call(method, *args)
            reply = tagged("result", result)
        except PipelineError as error:
            # The others would wait for a worker that could not start.
            reply = tagged("lost" if isinstance(error, RankLost) or self._worker is None else "error", error)
        except BaseException as error:
            doing = "taking a call or the model from its parent"
            reply = tagged("lost", rank_error(self._rank, doing, error, RankLost))
        sys.stdout.flush()
        sys.stderr.flush()
        return reply, bulk

    def _start(self, settings: Settings, model: Message) -> None:
        self._rank = settings.rank
        settings.apply()
        front, options = blueprint.in_worker(model, settings.device)
        store, reading, posting = self._meet(settings)
        activity, monitor = Activity(settings.timeout), Monitor(reading, settings.timeout)
        transport = connect(store, monitor, settings.rank, settings.ranks, settings.device, activity)
        Heartbeat(posting, settings.rank, activity, transport.address)
        self._worker = Worker(transport, front, options)


def tagged(kind: str, value: Any) -> Message:
    try:
        return pack([value])._replace(note=kind)
    except Exception as error:
        return tagged("error", ConfigError(f"A rank's result cannot be pickled: {error}. Return plain data."))


def forward_output(printed: Callable[[str, str], object]) -> None:
    """`printed` takes the name of the stream, and the text."""
    sys.stdout, sys.stderr = _Forwarded(printed, "stdout"), _Forwarded(printed, "stderr")


def forward_warnings(warned: Callable[[Message], None]) -> None:
    warnings.showwarning = lambda text, *where: warned(tagged("warning", [str(text), *where[:3]]))
    warnings.simplefilter("default")  # the caller's filters decide


class _Forwarded(io.TextIOBase):
    """A standard stream that writes to the caller's, which in a notebook is no file that we could inherit."""

    def __init__(self, printed: Callable[[str, str], object], name: str) -> None:
        self._printed, self._name, self._text = printed, name, ""
        self._original = getattr(sys, name)

    def write(self, text: str) -> int:
        self._text += text
        if "\n" in text:
            self.flush()
        return len(text)

    def flush(self) -> None:
        text, self._text = self._text, ""
        if text:
            self._printed(self._name, text)

    def __getattribute__(self, name: str) -> Any:
        inherited = name in ("fileno", "buffer", "encoding", "errors")
        return getattr(self._original, name) if inherited else super().__getattribute__(name)
