"""The side of a worker that has a process to itself: it adopts the caller's settings, and answers its requests.

A request is a packed `[method, args, bulk, switches]`. The note of a message to the caller says what it holds:

    "result"            the method's result
    "error"             an error after which the pipeline can go on
    "lost"              an error that ends the pipeline
    "warning"           a warning, for the caller to issue
    "stdout", "stderr"  text that the worker has printed
"""

import io
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from stagewise.errors import ConfigError, PipelineError, RankLost
from stagewise.model.state import blueprint
from stagewise.parallel.context import rank_error
from stagewise.runtime.worker import Worker
from stagewise.transport import descriptors
from stagewise.transport.connect import connect
from stagewise.transport.health.heartbeat import Heartbeat
from stagewise.transport.health.status_store import StatusStore
from stagewise.utils import accelerator, heap, switches
from stagewise.values.message import Message, pack, unpack

Stores = tuple[dist.Store, StatusStore]
"""The store through which the workers connect to each other, and the store that takes their heartbeats."""


class Settings(NamedTuple):
    """What a new worker process must know before it builds the model."""

    rank: int
    device: torch.device
    threads: int
    dtype: torch.dtype
    """The script's default dtype."""


class Server:
    """Answers the caller's requests. It builds its worker from the first one, which has the settings and the model.

    `open_stores` takes the number of workers.
    """

    def __init__(self, open_stores: Callable[[int], Stores]) -> None:
        self._open_stores = open_stores
        self._rank = 0
        self._worker: Worker | None = None
        self._switches: switches.Switches = ()
        """The caller's switches at its latest request."""

    def answer(self, request: Message) -> tuple[Message, bool]:
        """Return the reply to `request`, and whether the reply may be large. A failure becomes a reply too."""
        bulk = False
        try:
            method, args, bulk, callers_switches = unpack(request)
            if callers_switches != self._switches:  # otherwise those that `on_ranks` has set here stay
                switches.apply(callers_switches)
                self._switches = callers_switches
            if self._worker is None:
                with descriptors.explained(args[0].rank):
                    self._start(*args)
                reply = tagged("result", None)
            else:
                result = self._worker.call(method, *args)
                self._transport.finish()
                reply = tagged("result", result)
        except PipelineError as error:
            # A worker that could not start counts as lost, because the others would wait for it.
            reply = tagged("lost" if isinstance(error, RankLost) or self._worker is None else "error", error)
        except BaseException as error:
            reply = tagged(
                "lost", rank_error(self._rank, "taking a call or the model from its parent", error, RankLost)
            )
        sys.stdout.flush()
        sys.stderr.flush()
        return reply, bulk

    def _start(self, settings: Settings, model: Message) -> None:
        self._rank = settings.rank
        torch.set_num_threads(settings.threads)
        torch.set_default_dtype(settings.dtype)
        accelerator.use(settings.device)
        heap.keep_memory()

        front, options = blueprint.in_worker(model, settings.device)
        store, status_store = self._open_stores(options.workers)
        self._transport = connect(store, status_store, settings.rank, options.workers, settings.device, options.timeout)
        Heartbeat(status_store, settings.rank, self._transport.activity, self._transport.address)
        self._worker = Worker(self._transport, front, options)


def tagged(kind: str, value: Any) -> Message:
    """Pack `value` for the caller, with `kind` as the note. A value that cannot be pickled gives an error message."""
    try:
        return pack([value])._replace(note=kind)
    except Exception as error:
        return tagged("error", ConfigError(f"A rank's result cannot be pickled: {error}. Return plain data."))


def forward_output(send: Callable[[str, str], object]) -> None:
    """Pass all that this process prints to `send`, which takes the name of the stream and the text."""
    sys.stdout, sys.stderr = _ForwardedStream(send, "stdout"), _ForwardedStream(send, "stderr")


def forward_warnings(send: Callable[[Message], None]) -> None:
    """Pass this process's warnings to `send`, in place of showing them."""
    warnings.showwarning = lambda text, *origin: send(tagged("warning", [str(text), *origin[:3]]))
    warnings.simplefilter("default")  # the caller's filters decide what is shown


class _ForwardedStream(io.TextIOBase):
    """A standard stream that writes to the caller's. In a notebook, the caller's is no file that could be inherited."""

    def __init__(self, send: Callable[[str, str], object], name: str) -> None:
        self._send, self._name = send, name
        self._buffered = ""
        self._original = getattr(sys, name)

    def write(self, text: str) -> int:
        self._buffered += text
        if "\n" in text:
            self.flush()
        return len(text)

    def flush(self) -> None:
        text, self._buffered = self._buffered, ""
        if text:
            self._send(self._name, text)

    def __getattribute__(self, name: str) -> Any:
        if name in ("fileno", "buffer", "encoding", "errors"):
            return getattr(self._original, name)
        return super().__getattribute__(name)
