"""The processes that share a fit."""

from typing import TypeVar

from torch import Tensor

T = TypeVar("T")


class Workers:
    """One process on its own. Every worker makes the same calls in the same order."""

    rank = 0
    count = 1

    def sum(self, values: Tensor) -> Tensor:
        """The float64 sum of every worker's tensor."""
        return values

    def gather(self, part: T) -> list[T]:
        """Every worker's part, by rank, with its tensors on this worker's device."""
        return [part]
