"""What every file format provides, and the source that they all return."""

import zlib
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from polytorch.data.columns import Kind, take_logs, to_numbers
from polytorch.data.schema import Column, Schema
from polytorch.data.source import Source
from polytorch.errors import InputError
from polytorch.kernels.rows import Rows

RESIDENT_BYTES = 256 * 2**20

Matrix = Callable[[int, int], Tensor]  # the selected columns, from one position up to another
Locate = Callable[[int], str]


@dataclass(frozen=True)
class Selection:
    """The columns to read: the inputs, then the targets and the weight unless it is for prediction."""

    schema: Schema
    positions: Sequence[int]
    columns: Sequence[Column]
    missing_numbers: Sequence[Sequence[float]]  # for each column
    training: bool
    passed_over: Sequence[int] = ()  # left out of the default inputs only because they start empty

    def encode(self, raw: Iterable[np.ndarray], rows: int, locate: Locate) -> Tensor:
        """The file's values, a column at a time, as a (rows, columns) matrix of what the model sees."""
        matrix = np.empty((rows, len(self.columns)))
        for index, (values, column) in enumerate(zip(raw, self.columns, strict=True)):
            matrix[:, index] = to_numbers(values, column)
            for marker in self.missing_numbers[index] if column.unit is None else ():
                matrix[values == marker, index] = np.nan
        return take_logs(torch.from_numpy(matrix), self.columns, locate)


class FileSource(Source):
    """Rows that `matrix(start, stop)` reads from disk. `own` are those it can, if it cannot read all."""

    missing = "drop"

    def __init__(
        self, selection: Selection, span: int, matrix: Matrix, locate: Locate, own: range | None = None
    ) -> None:
        self.schema, self.span, self._matrix, self._locate = selection.schema, span, matrix, locate
        self._inputs = len(self.schema.inputs)
        self._targets = len(self.schema.targets) if selection.training else 0
        self._width, self._own = len(selection.columns), own
        self._checksum = 0
        self._checked_to: int | None = None

    def keep_if_small(self) -> None:
        self.resident = 8 * self.span * self._width <= RESIDENT_BYTES
        if self.resident:
            kept = self._matrix(0, self.span)
            self._matrix = lambda start, stop: kept[start:stop]

    def read(self, start: int, stop: int) -> Rows:
        matrix = self._matrix(min(start, self.span), min(stop, self.span))
        if self._checked_to in (None, start):  # only the first pass pays
            self._checksum, self._checked_to = zlib.crc32(matrix.numpy().ravel().data, self._checksum), stop
        x, y, weight = matrix.tensor_split([self._inputs, self._inputs + self._targets], dim=1)
        return Rows(x, y, weight[:, 0] if weight.shape[1] else None)

    def share(self, rank: int, count: int) -> range:
        return super().share(rank, count) if self._own is None else self._own

    def checksum(self) -> int:
        return self._checksum

    def locate(self, position: int) -> str:
        return self._locate(position)


class Table(ABC):
    """An open file whose layout is known, but whose rows have not been read."""

    label: str  # the file, for messages
    width: int
    names: Sequence[str] | None

    @abstractmethod
    def kind(self, position: int) -> Kind | None:
        """What most of a column's values are, or None for text."""

    def starts_empty(self, position: int) -> bool:
        """Whether `kind` had no values to judge by."""
        return False

    @abstractmethod
    def sample(self, position: int) -> np.ndarray:
        """Some of the values in a column of dates or times, to choose an origin and a unit."""

    def spelled(self, position: int, column: Column) -> Column:
        """`column`, with the way that this file writes its values, if they are text."""
        return replace(column, decimal=None, date_format=None)

    @abstractmethod
    def source(self, selection: Selection) -> FileSource: ...


def in_pieces(piece: Matrix, edges: Sequence[int], width: int) -> Matrix:
    """Reads any range through `piece`, which is never asked to cross one of the sorted `edges`."""

    def matrix(start: int, stop: int) -> Tensor:
        cuts = sorted({start, stop, *edges[bisect_left(edges, start) : bisect_left(edges, stop)]})
        if len(cuts) == 2:
            return piece(start, stop)
        values = torch.from_numpy(np.empty((stop - start, width)))
        for first, last in pairwise(cuts):
            values[first - start : last - start] = piece(first, last)
        return values

    return matrix


def given_names(names: Sequence[str], width: int, label: str) -> Sequence[str]:
    """The setting `names`, once it is known to suit the table."""
    if names and len(names) != width:
        raise InputError(f"`names` lists {len(names)} names but {label} has {width} columns")
    return names
