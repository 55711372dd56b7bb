"""Tables with a type for each column: pandas, Polars, Arrow, records, and arrays of dates or objects."""

import datetime
import decimal
import math
import numbers
import sys
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product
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
FEW_VALUES = 2**18  # so few are converted at once, which costs less than asking for them in parts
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
        return sorted(self.names or ()) == sorted(_default_labels(len(self.series)))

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
        if self.numbered and set(wanted) <= set(labels := _default_labels(len(self.series))):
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


def as_frame(data: Any) -> Frame | None:
    """`data` as a frame, if it is one. A library that the user has not imported cannot have made it."""
    if isinstance(data, Frame):
        return data
    if isinstance(data, list | tuple):
        return _records_frame(data) if data and _fields(data[0]) else None
    pandas, polars, arrow = map(sys.modules.get, ("pandas", "polars", "pyarrow"))
    if arrow and isinstance(data, arrow.Table | arrow.RecordBatch):
        return _arrow_frame(arrow.table(data))
    if arrow and isinstance(data, arrow.Array | arrow.ChunkedArray):
        return replace(_arrow_frame(arrow.table({"": data})), flat=True)
    if pandas and isinstance(data, pandas.DataFrame):
        return _pandas_frame(data)
    if pandas and isinstance(data, pandas.Series | pandas.Index):
        labels = data.index if isinstance(data, pandas.Series) and data.index.dtype.kind == "O" else ()
        frame = Frame([_pandas_series(data)], len(data), _names([data.name]), flat=True, row_labels=labels)
    elif polars and isinstance(data, polars.DataFrame):
        few = math.prod(data.shape) <= FEW_VALUES
        series, arrays = [_polars_series(column, few) for column in data], partial(_polars_arrays, data)
        return Frame(series, len(data), _names(data.columns), arrays=arrays)
    elif polars and isinstance(data, polars.Series):
        frame = Frame([_polars_series(data)], len(data), _names([data.name]), flat=True)
    else:
        return None
    if _is_float(data.dtype):
        return replace(frame, floats=lambda: frame.series[0](slice(None))[:, None])
    return frame


def array_frame(array: np.ndarray, flat: bool) -> Frame:
    """`array` is (rows, columns). The fields of a single column of records are columns with names."""
    if not (names := array.dtype.names):
        return Frame([column.__getitem__ for column in array.T], len(array), flat=flat)
    if array.shape[1] > 1 or any(array.dtype[name].shape for name in names):
        raise InputError("a structured array needs one record to a row, and one value in each field")
    return Frame([array[name][:, 0].__getitem__ for name in names], len(array), names)


def _fields(row: Any) -> dict[str, Any] | None:
    """A named tuple, a dict or a row of a frame, by the names of its values."""
    if hasattr(row, "_asdict"):
        renamed = any(name.startswith("_") for name in row._fields)  # as one that is no identifier becomes
        return None if renamed else dict(row._asdict())
    return dict(row) if hasattr(row, "keys") and all(isinstance(key, str) for key in row.keys()) else None  # noqa: SIM118


def _records_frame(rows: Sequence[Any]) -> Frame:
    """As in pandas, a field that some rows lack is missing there."""
    records = [fields for row in rows if (fields := _fields(row)) is not None]
    if len(records) < len(rows):
        raise InputError("only some rows have names for their values; give every row the same form")

    def series(name: str, span: slice) -> np.ndarray:
        values = [record.get(name) for record in records[span]]
        numeric = all(issubclass(kind, numbers.Real) for kind in set(map(type, values)))
        return np.array(values) if numeric else np.fromiter(values, object)

    names = list(dict.fromkeys(chain.from_iterable(records)))
    return Frame([partial(series, name) for name in names], len(records), names)


def _is_float(dtype: Any) -> bool:
    return str(dtype).lower() in ("float64", "float32")


def _names(labels: Sequence[Any]) -> list[str] | None:
    """pandas' default labels are positions, not names. Any others, such as years, are names."""
    names = ["" if label is None else str(label) for label in labels]
    return names if any(names) and names != _default_labels(len(names)) else None


def _default_labels(count: int) -> list[str]:
    return list(map(str, range(count)))


def _pandas_frame(data: Any) -> Frame:
    names = _names(data.columns.tolist())
    few = math.prod(data.shape) <= FEW_VALUES and all(map(_is_float, set(data.dtypes)))
    if few and (array := data.to_numpy()).dtype.kind == "f":  # nullable floats give objects
        series, floats = array_frame(array, flat=False).series, lambda: array
    else:
        series, floats = [_pandas_series(column) for _, column in data.items()], lambda: _pandas_floats(data)
    return Frame(
        series, len(data), names, floats=floats, arrays=partial(_pandas_arrays, data), numbered=names is None
    )


def _pandas_arrays(data: Any) -> dict[int, np.ndarray]:
    columns = enumerate(column for _, column in data.items())
    return {at: column.to_numpy() for at, column in columns if isinstance(column.dtype, np.dtype)}


def _pandas_series(column: Any) -> Series:
    values, dtype = column.array, column.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return column.to_numpy().__getitem__
    if getattr(dtype, "tz", None) is not None:
        return lambda rows: values[rows].tz_convert(None).to_numpy().view(Zoned)
    if dtype.kind in "iu" and not column.hasnans:
        return lambda rows: values[rows].to_numpy(dtype.type)
    if dtype.kind in "fiub":
        return lambda rows: values[rows].to_numpy(np.float64, na_value=np.nan)
    if hasattr(values, "to_timestamp"):
        return lambda rows: values[rows].to_timestamp().to_numpy()
    return lambda rows: np.where(values[rows].isna(), np.array(None), values[rows].to_numpy(object))


def _pandas_floats(frame: Any) -> np.ndarray | None:
    head = frame.iloc[:1].to_numpy()
    shared = head.dtype.kind == "f" and np.may_share_memory(head, frame.iloc[:1].to_numpy())
    return frame.to_numpy() if shared else None


def _arrow_frame(table: Any) -> Frame:
    """Without the index that pandas adds. A dictionary's nulls would become values in NumPy."""
    table = table.drop_columns([name for name in table.column_names if name.startswith("__index_level_")])
    columns = [
        each.cast(each.type.value_type) if hasattr(each.type, "index_type") else each
        for each in table.columns
    ]
    series = [_sliced_series(each, getattr(each.type, "tz", None)) for each in columns]
    return Frame(series, len(table), _names(table.column_names), arrays=partial(_arrow_arrays, columns))


def _arrow_arrays(columns: list[Any]) -> dict[int, np.ndarray]:
    arrays = {}
    for at, column in enumerate(columns):
        with suppress(ValueError):  # it has several chunks, nulls, or bits for flags
            (chunk,) = column.chunks
            arrays[at] = chunk.to_numpy(zero_copy_only=True)
    return arrays


def _polars_arrays(data: Any) -> dict[int, np.ndarray]:
    arrays = {}
    for at, column in enumerate(data):
        with suppress(RuntimeError):
            arrays[at] = column.to_numpy(allow_copy=False)
    return arrays


def _polars_series(column: Any, at_once: bool = False) -> Series:
    zone = getattr(column.dtype, "time_zone", None)
    return column.to_numpy().__getitem__ if at_once and not zone else _sliced_series(column, zone)


def _sliced_series(column: Any, zone: str | None) -> Series:
    return lambda rows: column[rows].to_numpy().view(Zoned if zone else np.ndarray)


def _typed(values: np.ndarray, name: str, start: int) -> np.ndarray:
    """Numbers, dates or times, in a NumPy type of that kind."""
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
