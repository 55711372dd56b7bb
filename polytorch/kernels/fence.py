"""The values that count as usual for each input."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polytorch.host import Array


class Fence(NamedTuple):
    """Disjoint closed intervals. A row is outside if an input that has any lies in none, as NaN does."""

    low: Array
    high: Array
    starts: NDArray[np.int64]  # (inputs + 1,): where each input's intervals begin

    @classmethod
    def of(cls, intervals: Sequence[Array]) -> Fence:
        """From (2, any) for each input."""
        low, high = np.ascontiguousarray(np.hstack(intervals))
        return cls(low, high, np.cumsum([0, *(each.shape[1] for each in intervals)]))

    @classmethod
    def around(cls, box: Array) -> Fence:
        """From (2, inputs)."""
        return cls(box[0], box[1], np.arange(box.shape[1] + 1))
