"""A sample of rows that is read in place."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

STRIPES, STRIPE_UNIT = 2_048, 128  # the unit is a whole number of any kernel's tiles
OFF_BEAT = 5**0.5 / 2 - 1  # stripes a whole number of lengths apart would fall in step with most grids


class Stripes(NamedTuple):
    """Runs of consecutive rows. They are read as fast as a pass, where single rows each wait on memory."""

    starts: NDArray[np.int64]
    length: int

    @classmethod
    def across(cls, rows: int, share: float) -> Stripes:
        """Nearly this share of the rows, each stripe in the middle of an equal stretch."""
        length = STRIPE_UNIT * math.ceil(share * rows / STRIPES / STRIPE_UNIT)
        count = int(rows / length / (math.ceil(2 * (1 / share - OFF_BEAT)) / 2 + OFF_BEAT))
        return cls((np.arange(0.5, count) * (rows / count) - length / 2).astype(np.int64), length)

    @property
    def rows(self) -> int:
        return len(self.starts) * self.length

    def marked(self, mask: NDArray[np.bool]) -> int:
        """How many of their rows it marks."""
        return int(np.count_nonzero(sliding_window_view(mask, self.length)[self.starts]))
