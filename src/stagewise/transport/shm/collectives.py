"""Collectives between the processes of one host, through one nameless file that all of them map.

In each *turn*, every member writes to its own *slot* of the file, waits for the others, and reads their slots.

    | each member's counter and signatures | the slots of even turns | the slots of odd turns |

A member can be at most one turn ahead of another, so two sets of slots are enough.
"""

import functools
import mmap
import zlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stagewise.transport.collectives.shared import SLOT_BYTES, SharedCollectives, Signature
from stagewise.transport.shm.segment import fence

_WORDS = 8  # for each member, which fill a cache line: its latest turn, and the signatures of an even and an odd one


def file_size(members: int) -> int:
    return members * (8 * _WORDS + 2 * SLOT_BYTES)


class SharedMemoryCollectives(SharedCollectives):
    """One member's view of the file `descriptor`. `wait_until` takes a condition and the global rank it depends on."""

    def __init__(
        self, rank: int, members: Sequence[int], descriptor: int, wait_until: Callable[[Callable[[], bool], int], None]
    ) -> None:
        super().__init__(rank, members)
        self._wait_until = wait_until
        memory, header = mmap.mmap(descriptor, 0), 8 * _WORDS * self.size
        self._words = memoryview(memory)[:header].cast("q")
        with torch.inference_mode(False):
            self._bytes = torch.frombuffer(memory, dtype=torch.uint8, offset=header).view(2, self.size, SLOT_BYTES)
        self._turn = 0

    def _slots(self, signature: Signature, length: int) -> Tensor:
        self._turn += 1
        return self._bytes[self._turn % 2].view(signature[2])[:, :length]

    def _barrier(self, signature: Signature) -> None:
        words, turn, code = self._words, self._turn, _code_of(signature)
        words[_WORDS * self.rank + 1 + turn % 2] = code
        fence()
        words[_WORDS * self.rank] = turn
        for member in self._others():
            at = _WORDS * member
            if words[at] < turn:
                self._wait_until(lambda at=at: words[at] >= turn, self._members[member])  # type: ignore[misc]
            fence()
            if words[at + 1 + turn % 2] != code:
                raise self._out_of_step(member, signature)


@functools.lru_cache(256)
def _code_of(signature: Signature) -> int:
    return zlib.crc32(repr(signature).encode())
