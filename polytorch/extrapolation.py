"""Counts the rows that lie outside the fitted range, for one warning once they have all been seen."""

from collections.abc import Iterable
from itertools import compress, repeat

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polytorch.analysis.equation import symbol
from polytorch.data.schema import Schema
from polytorch.errors import ExtrapolationWarning, warn
from polytorch.host import as_array, to_device
from polytorch.kernels.fence import Fence
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows

RANGE_SLACK = 1e-9  # of the range's width: a logarithm or a unit's conversion may round differently
BLOCK_VALUES = 2**20  # a few stray rows cost a count of their own blocks only
FEW_VALUES = 4_096  # so few are compared one by one before they could be summarised
ROW_UNIT = 4_096  # a whole number of any kernel's tiles


class RangeCheck:
    def __init__(self, low: list[float], high: list[float], kernels: type[Kernels]) -> None:
        ends = np.array([low, high])
        self.box = ends + RANGE_SLACK * (ends - ends[::-1])
        self._kernels, self._rows, self._outside, self._culprits = kernels, 0, 0, set[int]()

    def add(self, x: Tensor, doubtful: Iterable[bool] = repeat(True)) -> None:
        """`doubtful` says which blocks of `block_rows` are not known to lie within the box."""
        self._rows += x.shape[0]
        size = block_rows(x)
        for block in compress([x] if x.shape[0] <= size else x.split(size), doubtful):
            count, columns = self._count(block)
            self._outside += count
            self._culprits.update(columns.tolist())

    def report(self, schema: Schema) -> None:
        if outside := self._outside:
            names = [symbol(schema.inputs[at]) for at in sorted(self._culprits)]
            warn(
                f"{outside:,} of {self._rows:,} rows {'lies' if outside == 1 else 'lie'} outside the fitted "
                f"range of {', '.join(names[:5])}{', ...' * (len(names) > 5)}, "
                "where a polynomial can be far off",
                ExtrapolationWarning,
            )

    def _count(self, x: Tensor) -> tuple[int, NDArray[np.intp]]:
        """How many rows lie outside, and which inputs do."""
        low, high = self.box[0], self.box[1]
        if x.numel() <= (FEW_VALUES if x.is_cpu else 0):
            values = as_array(x)
            rows, columns = ((values < low) | (values > high)).nonzero()
            return len(set(rows.tolist())), columns
        summary = as_array(self._kernels.summarise(Rows(x, x[:, :0])))
        if np.isnan(summary[2]).any():  # a NaN hides the extremes, and would count as outside
            x = torch.where(x.isnan(), to_device(low, x.device), x)
            summary = as_array(self._kernels.summarise(Rows(x, x[:, :0])))
        straying = (summary[0] < low) | (summary[1] > high)
        fence = Fence(low[straying], high[straying], np.cumsum([0, *straying]))
        return len(self._kernels.outside(x, fence)) if straying.any() else 0, straying.nonzero()[0]


def block_rows(x: Tensor) -> int:
    return max((BLOCK_VALUES if x.is_cpu else 2**26) // x.shape[1] // ROW_UNIT, 1) * ROW_UNIT
