"""Let a replay draw the random numbers that an eager run would.

A GPU's generator is a seed and an offset. A graph takes both when it is launched, and its kernels draw one after the
other from there. But a stage also moves the generator: it reseeds for each unit, it skips what earlier stages have
drawn, and an activation checkpoint goes back to draw again. A graph cannot contain such a move. So:

    rehearsal   runs eagerly, and `DrawLog` notes at which position each operation draws
    capture     leaves the generator alone, and begins a new graph wherever a draw does not follow on from the last
    replay      sets the generator before each graph that draws
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from stagewise.model import randomness
from stagewise.model.randomness import GpuPosition, RngKey
from stagewise.runtime.cuda_graphs import recorder
from stagewise.runtime.cuda_graphs.audit import Uncapturable


class Position(NamedTuple):
    """A position of the generator in a form that holds for every microbatch."""

    unit: int | str
    """What the microbatch's RNG key was reseeded for."""
    offset: int


class Draw(NamedTuple):
    """The generator's position before and after one operation."""

    start: Position
    end: Position


class DrawLog:
    """Follows the GPU's generator through a rehearsal."""

    def __init__(self, rng_key: RngKey) -> None:
        self._rng_key = rng_key
        self.draws: dict[int, Draw] = {}
        """The draws, by the numbers of their operations."""
        self._units: dict[int, int | str] = {}
        """The unit that each seed stands for."""
        self._expected = rng_key.gpu_position()

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[RngKey]:
        """Yield the RNG key with which the stage must run in the block."""
        log = weakref.proxy(self)  # a class is in a reference cycle

        class LoggedKey(RngKey):
            def reseed(self, unit: int | str) -> None:
                log._units[self.seed(unit)] = unit
                self.set_gpu_position(GpuPosition(self.seed(unit), 0))

            def set_gpu_position(self, position: GpuPosition) -> None:
                with log._moving():
                    super().set_gpu_position(position)

        python_numpy_state = randomness.python_numpy_state()
        with recorder.around_set_rng_state(self._moving):
            yield LoggedKey(*self._rng_key)
        self._check_unmoved()
        if python_numpy_state != randomness.python_numpy_state():
            raise Uncapturable("it draws from Python's or NumPy's generator")

    @contextlib.contextmanager
    def operation(self, number: int) -> Iterator[None]:
        """Enter this around each operation."""
        before = self._expected
        with self._moving():
            yield
        after = self._expected
        if before and after and before != after:
            if before.seed not in self._units:
                raise Uncapturable("it draws from a seed of its own")
            unit = self._units[before.seed]
            self.draws[number] = Draw(Position(unit, before.offset), Position(unit, after.offset))

    @contextlib.contextmanager
    def _moving(self) -> Iterator[None]:
        """Let the block move the generator."""
        self._check_unmoved()
        try:
            yield
        finally:
            self._expected = self._rng_key.gpu_position()

    def _check_unmoved(self) -> None:
        if self._rng_key.gpu_position() != self._expected:
            raise Uncapturable("it seeds the GPU's generator, or draws from it outside torch's operations")


class UnmovedKey(RngKey):
    """The RNG key for a capture. It neither moves nor reads the generator, which torch forbids or makes wait."""

    def reseed(self, unit: int | str) -> None:
        pass

    def gpu_position(self) -> Any:
        return None
