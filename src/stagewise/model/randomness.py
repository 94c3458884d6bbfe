"""Seed, save and restore the random number generators.

In a list or a graph, the generators are reseeded before each unit, from an RNG key and the unit's name. An ordinary
module is seeded once for each forward, and the journal carries the state on to later stages. A random draw therefore
depends on what is computed, and never on the rank that computes it or on the schedule.
"""

import contextlib
import functools
import hashlib
import pickle
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from stagewise import private
from stagewise.utils import accelerator

RngChanges = tuple[Any, Any, Any]
"""The new states of the CPU's generator, of the GPU's, and of Python's and NumPy's. Each is None if it is unchanged."""

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
"""The types of generator that a model may keep for itself, apart from the global ones."""


class GpuPosition(NamedTuple):
    """The whole state of a GPU's generator."""

    seed: int
    offset: int


class RngKey(NamedTuple):
    """Determines the random draws of one piece of work, such as a microbatch's forward or the building of the model."""

    key: tuple[int | str, ...]
    device: torch.device
    seeds_python_rng: bool = True
    """Whether to seed Python's and NumPy's generators too, which takes ten times as long."""

    def seed(self, unit: int | str) -> int:
        """Return the seed for a unit, or other work, by its name."""
        return _digest(self.key) ^ _digest(unit)

    def reseed(self, unit: int | str) -> None:
        """Seed the global generators from this key and the name of the unit, or other work, that runs next."""
        seed = self.seed(unit)
        for generator in _generators(self.device):
            generator.manual_seed(seed)
        if self.seeds_python_rng:
            random.seed(seed)
            np.random.seed(seed % 2**32)

    def gpu_position(self) -> GpuPosition | None:
        """Return the state of the device's generator, or None if the device is the CPU."""
        if self.device.type == "cpu":
            return None
        generator = accelerator.generator(self.device)
        return GpuPosition(generator.initial_seed(), generator.get_offset())

    def set_gpu_position(self, position: GpuPosition) -> None:
        accelerator.generator(self.device).manual_seed(position.seed).set_offset(position.offset)


def python_numpy_state() -> tuple[Any, ...]:
    """Return the state of Python's and NumPy's global generators, in a form that compares with `==`."""
    name, keys, *rest = np.random.get_state()
    return random.getstate(), name, np.asarray(keys).tobytes(), *rest


def torch_state(device: torch.device) -> list[bytes]:
    """Return the states of torch's generators for this device and for the CPU, to tell whether any has drawn."""
    return [state_of(generator) for generator in _generators(device)]


def _set_python_numpy_state(state: tuple[Any, ...]) -> None:
    """Give Python's and NumPy's global generators the state that `python_numpy_state` returned."""
    python, name, keys, *rest = state
    random.setstate(python)
    np.random.set_state((name, np.frombuffer(keys, dtype=np.uint32), rest[0], rest[1], rest[2]))


def is_own_generator(generator: Any) -> bool:
    """Return whether a generator has a state, and is not one of the global ones, which are seeded for each unit."""
    if isinstance(generator, random.SystemRandom):
        return False
    python, numpy = random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]
    defaults = torch.default_generator, *accelerator.default_generators(), python, numpy
    return all(generator is not default for default in defaults)


def state_of(generator: Any) -> bytes:
    """Return the state of one of the `GENERATORS`."""
    if isinstance(generator, torch.Generator):
        with private.no_modes():
            return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(generator.get_state(legacy=False))


def set_state(generator: Any, state: bytes) -> None:
    """Give a generator the state that `state_of` returned."""
    if isinstance(generator, torch.Generator):
        with private.no_modes():
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(pickle.loads(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    else:
        generator.set_state(pickle.loads(state))


class RngTracker:
    """Tracks the global generators during a forward, so that a rank that skips some work can catch up with them.

    A GPU's seed is left out unless the model has set another. The changes are then the same for every microbatch of
    one shape, so a stage that is replayed as a CUDA graph can send them too.
    """

    def __init__(self, rng_key: RngKey) -> None:
        self._rng_key = rng_key
        self._cpu_state = torch.default_generator.get_state()
        self._gpu_start = self._gpu_position = rng_key.gpu_position()
        self._python_numpy_state = python_numpy_state() if rng_key.seeds_python_rng else None
        """The state of Python's and NumPy's generators, or None if the model does not draw from them."""

    def changes(self, with_python_rng: bool) -> RngChanges:
        """Return what has changed since the last call. `with_python_rng` includes Python's and NumPy's state."""
        cpu_change = gpu_change = python_numpy_change = None
        cpu_state = torch.default_generator.get_state()
        if not torch.equal(cpu_state, self._cpu_state):
            self._cpu_state, cpu_change = cpu_state, cpu_state.numpy().tobytes()
        if self._gpu_start and (position := self._rng_key.gpu_position()) and position != self._gpu_position:
            self._gpu_position = position
            gpu_change = None if position.seed == self._gpu_start.seed else position.seed, position.offset
        if with_python_rng and self._python_numpy_state is not None:
            state = python_numpy_state()
            if state != self._python_numpy_state:
                self._python_numpy_state = python_numpy_change = state
        return cpu_change, gpu_change, python_numpy_change

    def apply(self, cpu_change: Any, gpu_change: Any, python_numpy_change: Any) -> None:
        """Put the generators into the state that `changes` returned on another rank."""
        if cpu_change:
            self._cpu_state = torch.frombuffer(bytearray(cpu_change), dtype=torch.uint8)
            torch.default_generator.set_state(self._cpu_state)
        if gpu_change and self._gpu_start:
            seed, offset = gpu_change
            self._gpu_position = GpuPosition(self._gpu_start.seed if seed is None else seed, offset)
            self._rng_key.set_gpu_position(self._gpu_position)
        if python_numpy_change:
            _set_python_numpy_state(python_numpy_change)
            self._python_numpy_state = python_numpy_change


@contextlib.contextmanager
def preserved(devices: list[torch.device]) -> Iterator[None]:
    """On exit, restore the global generators: torch's for these devices and the CPU, and Python's and NumPy's."""
    torch_states = [(generator, generator.get_state()) for device in set(devices) for generator in _generators(device)]
    python_and_numpy = python_numpy_state()
    try:
        yield
    finally:
        for generator, state in torch_states:
            generator.set_state(state)
        _set_python_numpy_state(python_and_numpy)


@functools.lru_cache(4096)
def _digest(key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())


@functools.cache
def _generators(device: torch.device) -> list[torch.Generator]:
    """Return torch's global generators that code on this device may draw from."""
    if device.type != "cuda":
        return [torch.default_generator]
    return [torch.default_generator, accelerator.generator(device)]
