"""The source that every file format returns."""

import zlib
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch

from polytorch.data.files import table
from polytorch.data.files.table import ChosenColumns
from polytorch.data.source import BATCH_BYTES, Source
from polytorch.kernels.rows import Rows

Matrix = Callable[[int, int], np.ndarray]  # the selected columns, from one position up to another
Locate = Callable[[int], str]


class FileSource(Source):
    """Rows that `matrix(start, stop)` reads from disk. `own` are those it can, if it cannot read all."""

    missing = "drop"

    def __init__(
        self, selection: ChosenColumns, span: int, matrix: Matrix, locate: Locate, own: range | None = None
    ) -> None:
        self.schema, self.span, self._matrix, self._locate = selection.schema, span, matrix, locate
        self._inputs = len(self.schema.inputs)
        self._targets = len(self.schema.targets) if selection.training else 0
        self._width, self._own = len(selection.columns), own
        self._checksum = 0
        self._checked_to: int | None = None

    def keep_if_small(self) -> None:
        self.resident = 8 * self.span * self._width <= table.RESIDENT_BYTES
        if self.resident:
            kept = self._matrix(0, self.span)
            self._matrix = lambda start, stop: kept[start:stop]

    def read(self, start: int, stop: int) -> Rows:
        matrix = self._matrix(min(start, self.span), min(stop, self.span))
        if self._checked_to in (None, start):  # only the first pass pays
            self._checksum, self._checked_to = zlib.crc32(matrix.ravel().data, self._checksum), stop
        x, y, weight = torch.from_numpy(matrix).tensor_split(
            [self._inputs, self._inputs + self._targets], dim=1
        )
        return Rows(x, y, weight[:, 0] if weight.shape[1] else None)

    @property
    def batch_rows(self) -> int:
        return super().batch_rows if self.resident else streamed_rows(self.row_bytes)

    def share(self, rank: int, count: int) -> range:
        return super().share(rank, count) if self._own is None else self._own

    def checksum(self) -> int:
        return self._checksum

    def locate(self, position: int) -> str:
        return self._locate(position)


def streamed_rows(row_bytes: int) -> int:
    """Half the usual batch, as a file's reader holds several copies of each."""
    return max(BATCH_BYTES // row_bytes // 2, 1)


def in_pieces(piece: Matrix, edges: Sequence[int], width: int) -> Matrix:
    """Reads any range through `piece`, which is never asked to cross one of the sorted `edges`."""

    def matrix(start: int, stop: int) -> np.ndarray:
        cuts = sorted({start, stop, *edges[bisect_left(edges, start) : bisect_left(edges, stop)]})
        if len(cuts) == 2:
            return piece(start, stop)
        values = np.empty((stop - start, width))
        for first, last in pairwise(cuts):
            values[first - start : last - start] = piece(first, last)
        return values

    return matrix
