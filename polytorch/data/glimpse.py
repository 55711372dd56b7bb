"""A first look at each input, on a few hundred rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from polytorch.data.sampling import even_positions
from polytorch.host import Array
from polytorch.kernels.fence import Fence

GLIMPSE_ROWS = 512
END_SHARE = 1 / 64  # of the sorted values, where wide steps are usual
# A step between sorted values is a gap if it passes these shares of the central range and of its distance.
GAP_WIDTH, GAP_DISTANCE = 1 / 8, 1 / 2


class Glimpse(NamedTuple):
    values: Array  # (inputs, rows), each line sorted
    central: Array  # (2, inputs): the ends of the central values
    median: Array
    coarse: list[int]  # the inputs that show no more distinct values than the degree

    @classmethod
    def of(cls, x: NDArray[Any], degree: int, seed: int) -> Glimpse:
        some = x if len(x) <= 2 * GLIMPSE_ROWS else x.take(even_positions(len(x), GLIMPSE_ROWS, seed + 1), 0)
        values = np.array(some.T, np.float64, order="C")
        values.sort()
        figures = values.T.take(marks(len(some)), 0)
        steps = values[:, 1:] - values[:, :-1]
        coarse = [column for column in range(len(steps)) if np.count_nonzero(steps[column]) < degree]
        return cls(values, figures[:2], figures[2], coarse)

    def clustered(self) -> list[int]:
        """The inputs that have a gap among their values, unless they are coarse."""
        ends = int(END_SHARE * self.values.shape[1])
        gapped = self._gaps(self.values[:, ends : -1 - ends]).any(1).tolist()
        return [column for column, each in enumerate(gapped) if each and column not in self.coarse]

    def clusters(self, x: NDArray[Any], columns: list[int]) -> Fence:
        """Around the clusters that these inputs form in the rows `x`. The others are left free."""
        values = np.sort(x.T.astype(np.float64))
        intervals = [np.empty((2, 0))] * len(values)
        for column, gaps in zip(columns, self._gaps(values)[columns], strict=True):
            intervals[column] = np.array(
                [values[column, np.r_[True, gaps]], values[column, np.r_[gaps, True]]]
            )
        return Fence.of(intervals)

    def _gaps(self, ordered: Array) -> NDArray[np.bool]:
        offsets = ordered - self.median[:, None]
        below, above = offsets[:, :-1], offsets[:, 1:]
        least = GAP_WIDTH * (self.central[1] - self.central[0])
        return above - below > np.maximum(GAP_DISTANCE * np.maximum(below, -above), least[:, None])


def marks(count: int) -> list[int]:
    """Where the central 90% of so many sorted values start and end, and where the median is."""
    return [count // 20, -1 - count // 20, count // 2]
