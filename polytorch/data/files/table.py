"""What every file format provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from polytorch.data.columns import Kind, Zoned, to_numbers
from polytorch.data.schema import Column, Schema
from polytorch.errors import InputError
lazy from polytorch.data.files.source import FileSource

RESIDENT_BYTES = 256 * 2**20
DAY, FURTHEST_ZONE = np.timedelta64(24, "h"), np.timedelta64(14, "h")


@dataclass(frozen=True)
class ChosenColumns:
    """The columns to read: the inputs, the targets unless it is for prediction, and any weight."""

    schema: Schema
    positions: Sequence[int]
    columns: Sequence[Column]
    missing: Sequence[Sequence[float | np.datetime64]]  # each column's markers, as values
    training: bool
    passed_over: Sequence[int] = ()  # left out of the default inputs only because they start empty

    def encode(self, raw: Iterable[np.ndarray], rows: int) -> np.ndarray:
        """The file's values, a column at a time, as a (rows, columns) matrix of numbers."""
        matrix = np.empty((rows, len(self.columns)))
        for index, (values, column) in enumerate(zip(raw, self.columns, strict=True)):
            matrix[:, index] = to_numbers(values, column)
            for marker in self.missing[index]:
                matrix[is_marked(values, marker), index] = np.nan
        return matrix


class Table(ABC):
    """An open file whose layout is known, but whose rows have not been read."""

    label: str  # the file, for messages
    width: int
    blank_columns = 0  # after those, such as a separator at the end of each line makes
    names: Sequence[str] | None
    index: Sequence[int] = ()  # the columns that pandas would read as its index, or a logger's row numbers
    separator: str | None = None  # of text
    sheet: str | None = None  # of a workbook
    unstored_index = ""  # the name of an index that pandas saved as a range, with no column

    @abstractmethod
    def kind(self, position: int) -> Kind | None:
        """What most of a column's values are, or None for text."""

    def starts_empty(self, position: int) -> bool:
        """Whether `kind` had no values to judge by."""
        return False

    def mostly_blank(self, position: int, beside: int) -> bool:
        """Whether, at the top, a column has under half as many cells as another."""
        return False

    @abstractmethod
    def sample(self, position: int) -> np.ndarray:
        """Some of the values of a column, if they are dates, times or long whole numbers: see `describe`."""

    def spelled(self, position: int, column: Column) -> Column:
        """`column`, with the way that this file writes its values, if they are text."""
        return replace(column, decimal=None, date_format=None)

    def read_ahead(self, selection: ChosenColumns, stop: Callable[[], bool]) -> None:
        """Until `stop` says so, do work that `source` would have to, on one thread and without torch."""
        return

    @abstractmethod
    def source(self, selection: ChosenColumns) -> FileSource: ...


def is_marked(values: np.ndarray, marker: float | np.datetime64) -> np.ndarray:
    """A date without a time stands for its whole day, in whichever zone the values had."""
    if not (isinstance(marker, np.datetime64) and values.dtype.kind == "M"):
        return np.asarray(values) == marker
    moments = np.asarray(values).astype("M8[us]")  # nanoseconds cannot reach the year 9999
    if marker.dtype != "M8[D]":
        return moments == marker
    slack = FURTHEST_ZONE * int(isinstance(values, Zoned))
    return (moments >= marker - slack) & (moments < marker + DAY + slack)


def given_names(names: Sequence[str], width: int, label: str) -> Sequence[str]:
    """The setting `names`, once it is known to suit the table."""
    if names and len(names) != width:
        raise InputError(f"`names` lists {len(names)} names but {label} has {width} columns")
    return names
