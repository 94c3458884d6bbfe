"""The workers' job. They compare outcomes through its key-value store, which works even if the transport does not."""

import datetime
import json
import os
import socket
import sys
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from stagewise.cli.doctor import privacy
from stagewise.cli.doctor.report import Row
from stagewise.errors import PipelineError, listing
from stagewise.utils import accelerator

_LOOPBACK = "127.0.0.1"
_FOR_EVER = datetime.timedelta(days=7)  # The supervisor decides when to give up.
_CAUSE_LINES = 6
_servers: list[dist.Store] = []
"""The store that this process serves, if any, which would stop without a reference."""


class Finding(NamedTuple):
    """What a check returns if it has passed."""

    note: str
    error: float | None = None


class Skip(Exception):
    """The job does not allow a check. All workers must raise this alike."""


def begin_local_job() -> list[dict[str, str]]:
    """Make this process the first of a job on loopback, and return the environment variables of each of the others.

    The job has a worker for each GPU, but at least two, which then share the GPU or the CPU.
    """
    size = max(accelerator.count(), 2)
    listener = socket.create_server((_LOOPBACK, 0))  # By itself, the store would listen on every address.
    port = listener.getsockname()[1]
    _servers.append(dist.TCPStore(_LOOPBACK, port, is_master=True, master_listen_fd=listener.detach()))
    interface = "lo0" if sys.platform == "darwin" else "lo"
    shared = {
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(size),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # The store is there already, as it is under torchrun.
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
    }
    first, *others = (shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size))
    os.environ.update(first)
    return others


class Job:
    """This worker's view of its job. All workers must construct it, and call its methods in the same order."""

    def __init__(self) -> None:
        torch.set_num_threads(1)  # The model is tiny, and workers may share their cores.
        store, self.rank, self.size = next(dist.rendezvous("env://", timeout=_FOR_EVER))
        self._store = dist.PrefixStore(f"doctor/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        self.private_names = [name for names in self.all_gather("names", privacy.own_names()) for name in names]

    def all_gather(self, topic: str, value: Any) -> list[Any]:
        """Return each worker's JSON value. A topic can be used only once."""
        keys = [f"{topic}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], json.dumps(value))
        self._store.wait(keys, _FOR_EVER)
        return [json.loads(text) for text in self._store.multi_get(keys)]

    def attempt(self, check: str, function: Callable[["Job"], Finding]) -> Row:
        """Run a check, and return this worker's outcome."""
        try:
            return Row(check, "passed", *function(self))
        except Skip as reason:
            return Row(check, "skipped", str(reason))
        except Exception as error:
            return Row(check, "FAILED", self._cause(error))

    def agree(self, own: Row) -> Row:
        """Return the row for all workers' outcomes of a check. Where their notes differ, it says whose each is."""
        rows = [Row(*fields) for fields in self.all_gather(f"outcome of {own.check}", own)]
        worst = next((row for row in rows if not row.is_fine), rows[0])
        ranks_by_note: dict[str, list[int]] = {}
        for rank, row in enumerate(rows):
            if row.note:
                ranks_by_note.setdefault(row.note, []).append(rank)
        lines = []
        for note, ranks in ranks_by_note.items():
            label = f"worker{'s' if len(ranks) > 1 else ''} {listing(ranks)}: "
            lines.append(note if len(ranks) == self.size else label + note)
        return worst._replace(note="\n".join(lines))

    def leave(self) -> None:
        """Keep the first worker, which may serve the store, until all have read the last outcome."""
        self._store.set(f"left/{self.rank}", "")
        if self.rank == 0:
            self._store.wait([f"left/{rank}" for rank in range(self.size)], _FOR_EVER)

    def _cause(self, error: Exception) -> str:
        """Return the start of an error's text, without the frames of any traceback in it."""
        text = str(error) if isinstance(error, PipelineError) else f"{type(error).__name__}: {error}"
        lines = privacy.scrubbed(text, self.private_names).splitlines()
        lines = [line for line in lines if line.strip() and not line.startswith(("  ", "Traceback"))]
        return "\n".join(textwrap.shorten(line, 500) for line in lines[:_CAUSE_LINES]) or type(error).__name__
