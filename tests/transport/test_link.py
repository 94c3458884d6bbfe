"""Messages on a link in shared memory keep their order, whether or not they come with a notice."""

import contextlib
import random
import select
import socket

import pytest
import torch

from stagewise.transport.shm.link import SEGMENTS, Broadcaster, Link
from stagewise.values.message import Message


@pytest.fixture
def ends():
    sender, receiver = (Link(end, torch.device("cpu")) for end in socket.socketpair())
    with contextlib.closing(sender), contextlib.closing(receiver):
        yield sender, receiver


def send(link, number, length=3):
    link.send(Message(b"", [torch.full((length,), number)]), False, pytest.fail)


def has_notice(link):
    return bool(select.select([link], [], [], 0)[0])


def test_only_a_receiver_that_is_asleep_gets_a_notice(ends):
    sender, receiver = ends
    send(sender, 0)
    assert receiver.take() is None and receiver.receive().tensors[0][0] == 0
    receiver.set_awake(True)
    send(sender, 1)
    assert not has_notice(receiver) and receiver.take().tensors[0][0] == 1
    receiver.set_awake(False)
    send(sender, 2)
    assert has_notice(receiver) and receiver.take().tensors[0][0] == 2
    assert receiver.read_socket() is None and not has_notice(receiver)


@pytest.mark.parametrize("seed", range(10))
def test_the_order_is_kept(ends, seed):
    (sender, receiver), draws, broadcaster = ends, random.Random(seed), Broadcaster([ends[0]])
    sent, received = 0, []
    while len(received) < 300:
        if sent == len(received) and draws.random() < 0.2:
            broadcaster.send(Message(b"", [torch.tensor([sent])]))
            sent += 1
        elif sent - len(received) < SEGMENTS and draws.random() < 0.5:
            send(sender, sent, draws.choice([3, 3, 3, 5, 5000]))
            sent += 1
        elif message := receiver.take() or (has_notice(receiver) and receiver.read_socket()):
            received.append(int(message.tensors[0][0]))
            receiver.set_awake(draws.random() < 0.7)
    assert received == list(range(300))


def test_a_receiver_may_go_before_it_is_woken(ends):
    sender, receiver = ends
    send(sender, 0)
    receiver.receive()
    segment = sender._outgoing[0]
    receiver.close()
    sender._wake(segment)  # its message has been read
    with pytest.raises(ConnectionError):
        send(sender, 1)
