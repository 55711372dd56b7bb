"""Tables with a type for each column, and how those become numbers."""

import datetime
import decimal
import numbers
import sys
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polytorch.data.columns import (
    EXACT_WHOLE,
    ISO_DATE,
    Zoned,
    describe,
    find_each,
    listed,
    mixed_zones,
    to_numbers,
)
from polytorch.data.schema import Column, Schema, numbered
from polytorch.data.source import BATCH_BYTES
from polytorch.errors import InputError
from polytorch.kernels.rows import SHARED_ROWS
from polytorch.threads import in_parallel

Series = Callable[[slice], np.ndarray]  # some rows of one column, in whatever type NumPy gives them
PIECE_VALUES = 2**19


@dataclass(frozen=True)
class Frame:
    series: Sequence[Series]
    rows: int
    names: Sequence[str] | None = None
    flat: bool = False
    floats: Callable[[], np.ndarray | None] = lambda: None  # all columns at once, where that is cheap
    arrays: Callable[[], dict[int, np.ndarray]] = dict  # by position, the columns that need no copy
    numbered: bool = False  # its columns have pandas' default labels: 0, 1, 2
    row_labels: Container[str] = ()  # of a pandas Series, which may be a row rather than a column

    @property
    def shuffled(self) -> bool:
        """Whether its columns have pandas' default labels in another order."""
        return sorted(self.names or ()) == sorted(default_labels(len(self.series)))

    def matching(self, schema: Schema) -> Frame:
        """The model's inputs among these columns: by name if both sides have names."""
        names, wanted = self.names, [column.name for column in schema.inputs]
        is_row = schema.named and names != wanted and wanted[0] in self.row_labels
        if is_row and self.rows == len(wanted) == 1:
            return self
        if self.flat and (len(wanted) > 1 or is_row):
            raise InputError(
                f"x has one axis, so it is read as a column; for one row with {listed(wanted)}, give [x]"
            )
        if self.numbered and set(wanted) <= set(labels := default_labels(len(self.series))):
            names = labels  # the model was fitted to some of these columns, or to all in another order
        if not schema.named and names and self.shuffled and len(names) == len(wanted):
            raise InputError(
                f"x has the columns {listed(names)}, but the model's inputs have no names to match them by; "
                "give x.sort_index(axis=1) to go by these labels, or x.to_numpy() to go by position"
            )
        if names is None or not schema.named:
            return self
        order = find_each(wanted, names, "x")
        if order == list(range(len(self.series))):
            return self
        return Frame([self.series[index] for index in order], self.rows, flat=self.flat)

    def describe(self, role: str) -> tuple[Column, ...]:
        if not self.series:
            raise InputError(f"{role} has no columns")
        names = self.names or [column.name for column in numbered(role, len(self.series))]
        if len(set(names)) < len(names):
            raise InputError(f"two columns of {role} share a name; give each a name of its own")
        columns = tuple(self._describe(*pair) for pair in zip(names, self.series, strict=True))
        if role != "x" and any(column.origin for column in columns):
            raise InputError(f"{role} holds dates or times, which can only be inputs; convert it to numbers")
        return columns

    def _describe(self, name: str, series: Series) -> Column:
        head = _typed(series(slice(0, 1)), name, 0)
        if self.rows == 0 or (head.dtype.kind not in "Mm" and abs(float(head[0])) < EXACT_WHOLE):
            return Column(name)
        return describe(name, _typed(series(slice(0, BATCH_BYTES // 8)), name, 0))

    def read(self, columns: Sequence[Column], start: int, stop: int) -> Tensor:
        values = np.empty((len(range(self.rows)[start:stop]), len(columns)), order="F")

        def fill(index: int, span: slice) -> None:
            column, first = columns[index], start + span.start
            given = self.series[index](slice(first, start + span.stop))
            values[span, index] = to_numbers(_typed(given, column.name, first), column)

        tasks = product(range(len(columns)), pieces(len(values), 1))
        list((in_parallel if len(values) >= SHARED_ROWS else map)(lambda task: fill(*task), tasks))
        return torch.from_numpy(values)


def pieces(rows: int, columns: int) -> list[slice]:
    """Of the rows, each for one thread to convert, and too short to need much memory on the way."""
    size = max(PIECE_VALUES // columns, 1)
    return [slice(at, min(at + size, rows)) for at in range(0, rows, size)]


def array_frame(array: np.ndarray, flat: bool) -> Frame:
    """`array` is (rows, columns). The fields of a single column of records are columns with names."""
    if not (names := array.dtype.names):
        return Frame([column.__getitem__ for column in array.T], len(array), flat=flat)
    if array.shape[1] > 1 or any(array.dtype[name].shape for name in names):
        raise InputError("a structured array needs one record to a row, and one value in each field")
    return Frame([array[name][:, 0].__getitem__ for name in names], len(array), names)


def default_labels(count: int) -> list[str]:
    return list(map(str, range(count)))


def _typed(values: np.ndarray, name: str, start: int) -> np.ndarray:
    """Numbers, dates or times, in a NumPy type of that kind."""
    if values.ndim > 1:
        raise InputError(f"column {name!r} holds several values in each row; give each a column of its own")
    if isinstance(values, np.ma.MaskedArray):
        values = values.astype(float) if values.dtype.kind in "iub" else values
        absent = np.array("NaT", values.dtype) if values.dtype.kind in "Mm" else np.nan
        values = np.where(np.ma.getmaskarray(values), absent, np.ma.getdata(values))
    if values.dtype.kind in "fiubMm":
        return values
    plain = [_plain(value) for value in values.tolist()]
    first = next((value for value in plain if value is not None), 0.0)
    kind = type(first) if isinstance(first, np.datetime64 | np.timedelta64) else float
    for row, value in enumerate(plain):
        if value is not None and type(value) is not kind:
            place = f"row {start + row}, column {name!r}: {values[row]!r}"
            if isinstance(value, str) and ISO_DATE.match(value):
                raise InputError(f"{place} is a date written as text; convert it, as pandas.to_datetime does")
            wanted = "a number" if kind is float else "a date or time like the rest"
            raise InputError(f"{place} is not {wanted}; convert it")
    typed = np.array(plain, dtype=kind)
    if kind is not np.datetime64:
        return typed
    rows = np.flatnonzero(~np.isnat(typed))
    zoned = [getattr(value, "tzinfo", None) is not None for value in values[rows]]
    if len(set(zoned)) > 1:
        raise mixed_zones(f"row {start + rows[zoned.index(not zoned[0])]}, column {name!r}", not zoned[0])
    return typed.view(Zoned) if any(zoned) else typed


def _plain(value: Any) -> Any:
    """A Python object as a float, a NumPy date or duration, or None where it is missing."""
    if value is getattr(sys.modules.get("pandas"), "NA", None) or value is None:
        return None
    if isinstance(value, np.timedelta64 | datetime.timedelta):
        return np.timedelta64(value)
    if isinstance(value, numbers.Real | decimal.Decimal | np.bool_):
        return float(value) if value == value else None
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(value, datetime.date):
        return np.datetime64(value) if value == value else None
    if isinstance(value, datetime.time):
        return np.timedelta64(
            datetime.datetime.combine(datetime.date.min, value, None) - datetime.datetime.min
        )
    return value
