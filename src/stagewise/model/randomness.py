"""Random draws that depend on what is computed, and never on where or when."""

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

Moves = tuple[Any, Any]

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
"""The kinds of generator that a model may have of its own."""


class RngKey(NamedTuple):
    """The randomness of one microbatch, or of building the model."""

    key: tuple[int | str, ...]
    device: torch.device
    beyond_torch: bool = True
    """Whether to seed Python's and NumPy's generators too, which takes ten times as long."""

    def reseed(self, unit: int | str) -> None:
        seed = _digest(self.key) ^ _digest(unit)
        for generator in _generators(self.device):
            generator.manual_seed(seed)
        if self.beyond_torch:
            random.seed(seed)
            np.random.seed(seed % 2**32)


def torch_state(device: torch.device) -> tuple[bytes, ...]:
    return tuple(generator.get_state().numpy().tobytes() for generator in _generators(device))


def set_torch_state(device: torch.device, state: tuple[bytes, ...]) -> None:
    for generator, data in zip(_generators(device), state, strict=False):
        generator.set_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))


def other_state() -> tuple[Any, ...]:
    """The state of Python's and NumPy's global generators, in a form that compares with `==`."""
    name, keys, *rest = np.random.get_state()
    return random.getstate(), name, np.asarray(keys).tobytes(), *rest


def set_other_state(state: tuple[Any, ...]) -> None:
    python, name, keys, *rest = state
    random.setstate(python)
    np.random.set_state((name, np.frombuffer(keys, dtype=np.uint32), rest[0], rest[1], rest[2]))


def is_own_generator(generator: Any) -> bool:
    """Return whether a generator has a state, and is none of the global ones, which are seeded for each unit."""
    if isinstance(generator, random.SystemRandom):
        return False
    python, numpy = random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]
    return all(
        generator is not known for known in (torch.default_generator, *torch.cuda.default_generators, python, numpy)
    )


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


class Follower:
    """Follows the generators, to tell another rank where they have got to."""

    def __init__(self, rng_key: RngKey) -> None:
        self._rng_key, self._generators = rng_key, _generators(rng_key.device)
        self._torch = [generator.get_state() for generator in self._generators]
        self._other = other_state() if rng_key.beyond_torch else None

    def moved(self, others_too: bool) -> Moves:
        """The state of torch's generators and of the others, each if it has changed since the last look."""
        moves: list[Any] = [None, None]
        now = [generator.get_state() for generator in self._generators]
        if not all(map(torch.equal, now, self._torch)):
            self._torch, moves[0] = now, torch_state(self._rng_key.device)
        if others_too and self._rng_key.beyond_torch and (other := other_state()) != self._other:
            self._other = moves[1] = other
        return moves[0], moves[1]

    def follow(self, moves: Moves) -> None:
        if moves[0]:
            set_torch_state(self._rng_key.device, moves[0])
            self._torch = [generator.get_state() for generator in self._generators]
        if moves[1]:
            set_other_state(moves[1])
            self._other = moves[1]


@contextlib.contextmanager
def preserved(devices: list[torch.device]) -> Iterator[None]:
    """Leave the caller's generators as they were."""
    states, other = {device: torch_state(device) for device in set(devices)}, other_state()
    try:
        yield
    finally:
        for device, state in states.items():
            set_torch_state(device, state)
        set_other_state(other)


@functools.lru_cache(4096)
def _digest(key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())


@functools.cache
def _generators(device: torch.device) -> list[torch.Generator]:
    if device.type != "cuda":
        return [torch.default_generator]
    torch.cuda.init()  # until then, torch lists no generators
    return [torch.default_generator, torch.cuda.default_generators[device.index]]
