"""Run several functions that wait in the middle, such as calls of a model's `generate`, by turns.

The model's code cannot be made a coroutine, so each task has a thread. Only one thread runs at a time, and the order of
the turns depends only on the tasks' conditions. All tensor-parallel ranks therefore run them in the same order.
"""

import contextlib
import contextvars
import dataclasses
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import nn

from stagewise import private
from stagewise.model import randomness
from stagewise.runtime.tracking.attributes import Writes, stores_of
from stagewise.utils import accelerator
from stagewise.values import mutable
from stagewise.values.nested import tensors_in

T = TypeVar("T")


class _Cancelled(BaseException):
    """Ends a task from within its wait. The model's code must not catch it."""


@dataclasses.dataclass(eq=False)
class _Task:
    writes: Writes
    """The task's view of the modules' attributes, as it was when another task's was last shown."""
    condition: Callable[[], bool] = lambda: True
    priority: tuple[int, ...] = ()
    wakeup: threading.Semaphore = dataclasses.field(default_factory=lambda: threading.Semaphore(0))


class Tasks:
    """A cooperative scheduler. The calling thread is the main task, and gives the others their turns while it waits.

    It calls `when_idle` whenever no task can go on. Each task has its own state of the global generators, and its own
    view of the modules' Python attributes. Only what the main task writes to those outlasts the `with` block.
    """

    def __init__(self, modules: Iterable[nn.Module], device: torch.device, when_idle: Callable[[], None]) -> None:
        modules = list(modules)
        self._device, self._when_idle = device, when_idle
        self._watch = mutable.Watch(stores_of(modules))
        self._buffer_tables = {id(private.buffer_table(module)) for module in modules}
        self._main = self._running = self._shown = _Task({})
        self._threads: dict[_Task, threading.Thread] = {}
        """The tasks that have been started and have not ended, oldest first."""
        self._errors: list[BaseException] = []
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Cancel the tasks that are left, and wait for their threads to end."""
        self._is_closed = True
        was_interrupted = self._running is not self._main  # the running task may then be stuck
        for task in reversed(list(self._threads)):
            if was_interrupted:
                task.wakeup.release()
            else:
                self._give_turn(task)
        self._show(self._main)
        self._errors.clear()
        del self._when_idle  # it leads back to this object

    def map(self, functions: Sequence[Callable[[], T]], at_once: int) -> list[T]:
        """Run each function as a task, at most `at_once` at a time, and return their results.

        A task's error is raised in the main task, from its wait.
        """
        results: dict[int, T] = {}
        for index, function in enumerate(functions):
            if index >= at_once:
                self.wait(lambda started=index: started - len(results) < at_once)  # type: ignore[misc]
            self._start(function, results, index)
        self.wait(lambda: len(results) == len(functions))
        return [results.pop(index) for index in range(len(functions))]

    def wait(self, condition: Callable[[], bool], priority: tuple[int, ...] = ()) -> None:
        """Let other tasks run until the condition holds. Of those that can go on, the lowest `priority` goes first."""
        if self._is_closed:
            raise _Cancelled
        task = self._running
        if not self._threads and condition():
            return
        with randomness.preserved([self._device]):  # inline ranks share the generators too
            if task is self._main:
                self._schedule(condition)
                return
            task.condition, task.priority = condition, priority
            self._main.wakeup.release()
            task.wakeup.acquire()
        if self._is_closed:
            raise _Cancelled

    def watch_attributes(self) -> mutable.Watch:
        """Return a watch on the modules' attributes as the running task sees them now, without the buffers."""
        return mutable.Watch(store for store in self._watch.stores if id(store) not in self._buffer_tables)

    def has_stored_tensors(self) -> bool:
        """Return whether the running task has left a tensor in a module's attribute.

        Buffers do not count, since only the rank that runs a unit sees it replace one.
        """
        for position in self._watch.changed():
            store = self._watch.stores[position]
            _, added = mutable.difference(self._watch.before[position], mutable.content(store))
            if id(store) not in self._buffer_tables and tensors_in(added):
                return True
        return False

    def _schedule(self, condition: Callable[[], bool]) -> None:
        while not (self._errors or condition()):
            if ready := [task for task in self._threads if task.condition()]:
                self._give_turn(min(ready, key=lambda task: task.priority))
            else:
                self._when_idle()
        self._show(self._main)
        if self._errors:
            raise self._errors.pop()  # in a variable, it would form a reference cycle with its frames

    def _give_turn(self, task: _Task) -> None:
        """Let a task run until it waits or ends."""
        thread = self._threads[task]
        self._show(task)
        self._running = task
        task.wakeup.release()
        self._main.wakeup.acquire()
        self._running = self._main
        if task not in self._threads:
            thread.join()

    def _show(self, task: _Task) -> None:
        """Give the modules' attributes the values that this task has left in them."""
        if task is not self._shown:
            self._shown.writes = self._watch.revert()
            self._watch.apply(task.writes)
            self._shown = task

    def _start(self, function: Callable[[], Any], results: dict[int, Any], index: int) -> None:
        """Add a task, which begins with the running task's view of the attributes and its thread's settings."""
        task = _Task(self._watch.revert())
        self._watch.apply(task.writes)
        device, threads = self._device, torch.get_num_threads()
        settings: list[contextlib.AbstractContextManager[Any]] = [
            accelerator.on_stream(accelerator.current_stream(device)),
            torch.enable_grad() if torch.is_grad_enabled() else torch.no_grad(),
        ]
        if torch.is_autocast_enabled(device.type):
            settings.append(torch.autocast(device.type, torch.get_autocast_dtype(device.type), cache_enabled=False))

        def run() -> None:
            task.wakeup.acquire()
            try:
                accelerator.use(device)
                if torch.get_num_threads() != threads:
                    torch.set_num_threads(threads)
                with contextlib.ExitStack() as stack:
                    for setting in settings:
                        stack.enter_context(setting)
                    if not self._is_closed:
                        results[index] = function()
            except _Cancelled:
                pass
            except BaseException as error:
                self._errors.append(error)
            del self._threads[task]
            self._main.wakeup.release()

        thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), name="generate", daemon=True)
        thread.start()
        self._threads[task] = thread
