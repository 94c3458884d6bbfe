"""A process that runs out of file descriptors says so, wherever that happens."""

import contextlib
import functools
import os
import resource
import socket

import pytest
import torch
from oracle import dense, mlp, pipeline, rows
from processes import job, write

import stagewise as sw
from stagewise.transport.shm.link import Link
from stagewise.values.message import Message

MESSAGE = r"has run out of file descriptors.*ulimit -n"
local = functools.partial(pipeline, launch="local")


def leave(count):
    """Lower this process's limit, so that it can open only so many more files."""
    opened = [os.open(os.devnull, os.O_RDONLY) for _ in range(count + 1)]
    for descriptor in opened:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, (opened[-1], resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


@contextlib.contextmanager
def leaving(count):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    leave(count)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


class Scarce:
    """Lowers the limit of the process that unpickles it."""

    def __init__(self, count):
        self.count = count

    def __reduce__(self):
        return leave, (self.count,)


@pytest.mark.cold
@pytest.mark.parametrize("count", [0, 3])
def test_in_the_script_while_it_starts_workers(count):
    pipeline(mlp()).close()  # imports what a pipeline needs
    with pytest.raises(sw.RankError, match=f"script's process {MESSAGE}"), leaving(count):
        local(mlp())


@pytest.mark.parametrize("count", [0, 1])
def test_in_the_script_during_a_call(count):
    with local(mlp()) as pipe:
        with pytest.raises(sw.RankError, match=f"script's process {MESSAGE}"), leaving(count):
            pipe.on_ranks(lambda *_: torch.zeros(2**20))


@pytest.mark.parametrize(("count", "transport"), [(0, "auto"), (3, "auto"), (7, "auto"), (12, "gloo")])
def test_in_a_worker_that_starts(monkeypatch, count, transport):
    monkeypatch.setenv("STAGEWISE_TRANSPORT", transport)
    (layer := dense()).scarce = Scarce(count)
    with pytest.raises(sw.RankError, match=rf"Rank \d {MESSAGE}"):
        with local([layer, *mlp()], ranks=3) as pipe:
            pipe.forward_backward(rows()[0], target=rows()[1])


def test_in_a_worker_that_can_no_longer_reply():
    with local(mlp()) as pipe:
        with pytest.raises(sw.RankError, match=f"Rank 1 {MESSAGE}"):
            pipe.on_ranks(lambda modules, _: "0" in modules or leave(0))


def test_an_old_message_is_never_read_in_place_of_one_whose_segment_was_dropped():
    sender, receiver = (Link(end, torch.device("cpu")) for end in socket.socketpair())
    with contextlib.closing(sender), contextlib.closing(receiver):
        sender.send(Message(b"", [torch.zeros(2**18)]), False, print)
        receiver.receive()
        sender.send(Message(b"", [torch.ones(2**19)]), False, print)
        with pytest.raises(OSError, match="Too many open files"), leaving(0):
            receiver.receive()


@pytest.mark.parametrize("count", [2, 14])
def test_in_a_job(tmp_path, count):
    script = write(
        tmp_path,
        f"""
        from test_descriptors import *
        torch.manual_seed(0)
        layers, (x, y) = mlp(), rows()
        with pipeline(layers) as pipe:
            pipe.forward_backward(x, target=y)
        with pytest.raises(sw.RankError, match=MESSAGE), leaving({count}):
            with pipeline(layers, launch="torchrun") as pipe:
                pipe.forward_backward(x, target=y)
        """,
    )
    job(script, 2, timeout=60)
