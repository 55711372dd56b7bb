"""The processes that share a fit.

All of them survey their shares side by side. From then on the first runs the fit and the others do as it
says, so a processor that rounds in its own way can never take its own branch.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor


class Workers:
    """One process on its own. With several, all call `sum`, `first` and `gather` in the same order."""

    rank = 0
    count = 1

    def sum(self, values: Tensor) -> Tensor:
        """The float64 sum of every worker's tensor."""
        return values

    def first(self, values: Tensor) -> Tensor:
        """The first worker's tensor. The others give one of the same shape."""
        return values

    def gather[T](self, part: T) -> list[T]:
        """Every worker's part, by rank, with its tensors on this worker's device."""
        return [part]

    def order(self, work: Callable[..., Any], *arguments: Any) -> None:
        """On the first worker, have the others start `work`, a function at the top of a module."""
