"""Programs that are interrupted. A layer sends the signal, so that it surely comes in the middle of a call."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, dense, pipeline, plain, rows, sgd
from torch import nn

import stagewise as sw
from stagewise.transport.health.heartbeat import TICK


class Keyboard(nn.Linear):
    """A layer that, once armed, sends SIGINT to the caller's process when it next runs, is saved or is loaded."""

    def __init__(self, folder, whole_group=False):
        super().__init__(6, 6)
        self.file = str(Path(folder) / "press")  # a file arms the copies of the layer on all ranks
        self.send = os.killpg if whole_group else os.kill

    def arm(self, presses=1):
        Path(self.file).write_text(f"{os.getpid()} {presses}")

    def press(self):
        try:
            pid, presses = map(int, Path(self.file).read_text().split())
            os.remove(self.file)
        except FileNotFoundError:
            return
        for press in range(presses):
            if press:
                # Python may handle a signal only when the caller's wait ends, and merges two that it has not handled.
                time.sleep(3 * TICK)
            self.send(pid, signal.SIGINT)
            time.sleep(0.1 * presses)

    def forward(self, x):
        self.press()
        return super().forward(x)

    def get_extra_state(self):
        self.press()

    def set_extra_state(self, _):
        self.press()


def step_plain(model, optimizer, x, y):
    F.mse_loss(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()


def survive_each_call(folder, launch, whole_group=False):
    """Interrupt each kind of call, and check that the weights are then the unsplit model's."""
    keyboard, (x, y) = Keyboard(folder, whole_group), rows()
    model = plain([dense(), keyboard, dense(), dense()])
    optimizer = sgd(model.parameters())

    def interrupted(call, *args, **kwargs):
        keyboard.arm()
        with pytest.raises(KeyboardInterrupt):
            call(*args, **kwargs)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    with pipeline(model, launch=launch, optimizer=sgd, microbatches=2) as pipe:
        for _ in ("while planning", "in a step"):
            interrupted(pipe.train_step, x, target=y)
            step_plain(model, optimizer, x, y)
            assert_same(pipe.state_dict(), model.state_dict())
        interrupted(pipe.save, Path(folder) / "saved", background=True)
        for call in (pipe, pipe.forward):
            interrupted(call, x)
        zeros = {key: value if value is None else 0 * value for key, value in model.state_dict().items()}
        interrupted(pipe.load_state_dict, zeros)
        assert_same(pipe.state_dict(), zeros)
        interrupted(pipe.load, Path(folder) / "saved")
        pipe.train_step(x, target=y)
        step_plain(model, optimizer, x, y)
        interrupted(pipe.copy_to, copied := plain([dense(), Keyboard(folder), dense(), dense()]))
        assert_same(copied.state_dict(), model.state_dict())

        keyboard.arm(presses=2)
        with pytest.raises(KeyboardInterrupt):
            pipe.train_step(x, target=y)
        with pytest.raises(sw.ConfigError, match=r"closed when .* ended a call of train_step"):
            pipe.state_dict()


def survive_in_a_job():
    """Send the signal while two processes are at different places, and check that both stop after the same step."""
    torch.manual_seed(0)
    rank, model, (x, y) = int(os.environ["RANK"]), plain([dense(), dense()]), rows()
    optimizer = sgd(model.parameters())

    def press_soon():
        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
        signal.setitimer(signal.ITIMER_REAL, 0.1)

    def twice_on_first(*_):
        if rank == 0:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)  # torchrun passes a signal on twice

    with pipeline(model, launch="torchrun", optimizer=sgd) as pipe:
        pipe.train_step(x, target=y)
        step_plain(model, optimizer, x, y)
        with pytest.raises(KeyboardInterrupt):  # process 0 is loading data, and process 1 has begun the next step
            if rank == 0:
                time.sleep(0.5)
                signal.raise_signal(signal.SIGINT)
            press_soon()
            pipe.train_step(x, target=y)
        assert_same(pipe.state_dict(), model.state_dict())

        with pytest.raises(KeyboardInterrupt):  # process 1 gets no signal at all
            pipe.on_ranks(twice_on_first)
            pipe.train_step(x, target=y)
        assert_same(pipe.state_dict(), model.state_dict())

        with pytest.raises(KeyboardInterrupt):  # process 1 gets it in the next step, which process 0 then takes too
            pipe.on_ranks(twice_on_first)
            press_soon()
            pipe.train_step(x, target=y)
        time.sleep(0.5 if rank == 0 else 0)
        pipe.train_step(x, target=y)
        step_plain(model, optimizer, x, y)
        assert_same(pipe.state_dict(), model.state_dict())
