"""Which rows are usual, and which of them an in-place sample reads."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polytorch.host import Array

STRIPES, STRIPE_UNIT = 2_048, 128  # the unit is a whole number of any kernel's tiles
OFF_BEAT = 5**0.5 / 2 - 1  # stripes a whole number of lengths apart would fall in step with most grids


class Fence(NamedTuple):
    """Disjoint closed intervals. A row is outside if an input that has any lies in none, as NaN does."""

    low: Array
    high: Array
    starts: NDArray[np.int64]  # (inputs + 1,): where each input's intervals begin

    @classmethod
    def of(cls, intervals: Sequence[Array]) -> "Fence":
        """From (2, any) for each input."""
        low, high = np.ascontiguousarray(np.hstack(intervals))
        return cls(low, high, np.cumsum([0, *(each.shape[1] for each in intervals)]))

    @classmethod
    def around(cls, box: Array) -> "Fence":
        """From (2, inputs)."""
        return cls(box[0], box[1], np.arange(box.shape[1] + 1))


class Stripes(NamedTuple):
    """Runs of consecutive rows. They are read as fast as a pass, where single rows each wait on memory."""

    starts: NDArray[np.int64]
    length: int

    @classmethod
    def across(cls, rows: int, share: float) -> "Stripes":
        """Nearly this share of the rows, each stripe in the middle of an equal stretch."""
        length = STRIPE_UNIT * math.ceil(share * rows / STRIPES / STRIPE_UNIT)
        count = int(rows / length / (math.ceil(1 / share - OFF_BEAT) + OFF_BEAT))
        return cls((np.arange(0.5, count) * (rows / count) - length / 2).astype(np.int64), length)

    @property
    def rows(self) -> int:
        return len(self.starts) * self.length
