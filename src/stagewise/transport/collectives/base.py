"""The collectives that every transport offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor

Wait = Callable[[], None]
"""A collective that has been started. Call it once before using its tensors. Under NCCL, only the GPU then waits."""


class Collectives(ABC):
    """One worker's end of a group. `rank` and every `root` are positions in the group.

    All members must start the same collectives in the same order, on flat tensors of the same size and dtype. Nothing
    checks that on NCCL or gloo. Starting one may block until all members have started it. A collective has connections
    of its own, so it never delays a transport's messages. No wait lasts for ever: it raises `RankLost` instead.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def overlap(self, work: Callable[[], bool]) -> None:  # noqa: B027
        """Call `work` for as long as the latest collective is under way by itself, or until it returns False."""

    @abstractmethod
    def all_reduce(self, tensor: Tensor) -> Wait:
        """Replace the tensor by the sum of all members' tensors, which is the same to the bit on all of them."""

    @abstractmethod
    def reduce(self, tensor: Tensor, root: int) -> Wait:
        """Replace the root's tensor by the sum of all members' tensors. The others' may be left with any values."""

    @abstractmethod
    def broadcast(self, tensor: Tensor, root: int) -> Wait:
        """Replace every member's tensor by the root's."""

    @abstractmethod
    def reduce_scatter(self, output: Tensor, input: Tensor) -> Wait:
        """Sum the members' inputs, and give member `i` the `i`th of `size` equal parts of that sum."""

    @abstractmethod
    def all_gather(self, output: Tensor, input: Tensor) -> Wait:
        """Concatenate the members' inputs into every member's output. An input may be its own part of the output."""

    @abstractmethod
    def all_to_all(
        self, output: Tensor, input: Tensor, output_sizes: Sequence[int], input_sizes: Sequence[int]
    ) -> Wait:
        """Send the input's `i`th part to member `i`, and receive the output's `i`th part from it."""
