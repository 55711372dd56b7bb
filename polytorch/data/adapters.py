"""Frames from what pandas, Polars and Arrow hold, and from lists of records."""

import math
import numbers
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from polytorch.data.columns import Zoned
from polytorch.data.frames import Frame, Series, array_frame, default_labels
from polytorch.errors import InputError, warn

FEW_VALUES = 2**18  # so few are converted at once, which costs less than asking for them in parts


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
    if pandas and isinstance(data, pandas.MultiIndex):
        return _pandas_frame(data.to_frame(index=False, allow_duplicates=True))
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


def warn_of_other_order(x: Any, y: Any) -> None:
    """pandas would pair these rows by label. Only numbers and dates are compared, as they sort quickly."""
    pandas = sys.modules.get("pandas")
    if not (pandas and isinstance(y, kinds := pandas.DataFrame | pandas.Series) and isinstance(x, kinds)):
        return
    ours, theirs = x.index, y.index
    sortable = isinstance(ours.dtype, np.dtype) and ours.dtype.kind in "iM" and ours.dtype == theirs.dtype
    if not sortable or ours.equals(theirs):
        return
    if ours.max() == theirs.max() and ours.sort_values().equals(theirs.sort_values()):
        warn(
            "x and y have the same index in another order, and rows are paired by position; "
            "give y.loc[x.index] to pair them by label, or y.to_numpy() if the order is right"
        )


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
    return names if any(names) and names != default_labels(len(names)) else None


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
        with suppress(RuntimeError, sys.modules["polars"].exceptions.InvalidOperationError):
            arrays[at] = column.to_numpy(allow_copy=False)
    return arrays


def _polars_series(column: Any, at_once: bool = False) -> Series:
    if str(column.dtype).endswith("Int128"):  # which NumPy lacks
        return lambda rows: np.array(column[rows].to_list(), object)
    zone = getattr(column.dtype, "time_zone", None)
    return column.to_numpy().__getitem__ if at_once and not zone else _sliced_series(column, zone)


def _sliced_series(column: Any, zone: str | None) -> Series:
    return lambda rows: column[rows].to_numpy().view(Zoned if zone else np.ndarray)
