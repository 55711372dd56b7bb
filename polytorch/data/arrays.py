"""Arrays, tensors, lists and frames as sources. What is already float32 or float64 is never copied."""

import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from polytorch.data.adapters import as_frame, warn_of_other_order
from polytorch.data.columns import EXACT_WHOLE, check_kind, refuse_rounding, take_logs, with_logs
from polytorch.data.frames import Frame, array_frame, pieces
from polytorch.data.schema import Column, Schema, numbered
from polytorch.data.source import CACHE_BYTES, Resident, Source
from polytorch.errors import InputError
from polytorch.host import CPU, as_array, library, nimble, to_device
from polytorch.kernels.apart import Apart
from polytorch.kernels.rows import Rows
from polytorch.threads import in_parallel

FLOATS = (np.dtype(np.float64), np.dtype(np.float32))
LONG_INTEGERS = {np.dtype(np.int64), np.dtype(np.uint64), torch.int64}


def as_source(x: Any, y: Any, weight: Any = None, *, log: str | Sequence[str] = ()) -> Source:
    """Training rows from `x` (rows, inputs), `y` (rows, targets) and `weight` (rows,).

    The inputs and targets named in `log` are replaced by their natural logarithms.
    """
    if y is None:
        if not isinstance(x, Source):
            raise InputError("y is missing: give the target values beside x")
        if weight is not None or log:
            raise InputError(
                "a source brings its own weights and logarithms; set them in its `data` settings"
            )
        return x
    inputs, targets = _block(x, "x"), _block(y, "y")
    weights = None if weight is None else _block(weight, "sample_weight")
    for role, block in (("y", targets), ("sample_weight", weights)):
        if block is not None and block.rows != inputs.rows:
            raise InputError(f"x has {inputs.rows} rows but {role} has {block.rows}; they must be equal")
    warn_of_other_order(x, y)
    if inputs.rows == 0:
        raise InputError("there are no rows to fit")
    if weights is not None and len(weights.columns) != 1:
        raise InputError(f"sample_weight has {len(weights.columns)} columns; give one weight per row")
    if log:
        columns = with_logs(inputs.columns + targets.columns, [log] if isinstance(log, str) else log)
        width = len(inputs.columns)
        inputs, targets = inputs.logged(columns[:width]), targets.logged(columns[width:])
    # Not by the name of a Series, which `1 / frame.sigma**2` keeps.
    weight_column = None if weights is None else Column("sample_weight")
    schema = Schema(inputs.columns, targets.columns, inputs.named, targets.flat, weight=weight_column)
    return _assemble(schema, inputs, targets, weights)


def as_inputs(x: Any, schema: Schema) -> Source:
    """Rows to predict for, read as the training rows of `schema` were. Their `y` has no columns."""
    if isinstance(x, Source):
        return x
    return _assemble(schema, _block(x, "x", schema).logged(schema.inputs), None, None)


@dataclass(slots=True)
class ColumnBlock:
    """Columns of numbers: one tensor that holds them all, or a function that converts a range of rows."""

    values: Tensor | Callable[[int, int], Tensor]
    rows: int
    columns: tuple[Column, ...]
    flat: bool = False
    device: torch.device = CPU
    named: bool = False
    arrays: Callable[[], dict[int, np.ndarray]] = dict  # see `Frame`

    def read(self, start: int, stop: int) -> Tensor:
        if not isinstance(self.values, Tensor):
            return self.values(start, stop)
        return self.values if stop - start >= self.rows else self.values[start:stop]

    def ready(self, device: torch.device, double: bool) -> bool:
        """Whether it serves there with no copy."""
        values = self.values
        return isinstance(values, Tensor) and self.device == device and (not double or values.itemsize == 8)

    def logged(self, columns: tuple[Column, ...]) -> ColumnBlock:
        """This block with the logarithms that `columns` ask for."""
        if not any(column.log for column in columns):
            return self

        def read(start: int, stop: int) -> Tensor:
            given = nimble(self.read(start, stop))
            values = library(given).asarray(given, dtype=library(given).float64, copy=True)
            return to_device(take_logs(values, columns, lambda row: f"row {start + row}"), self.device)

        return replace(self, values=read, columns=columns)


class Converted(Source):
    """Blocks side by side, of which some must be converted as they are read."""

    def __init__(
        self, schema: Schema, x: ColumnBlock, y: ColumnBlock | None, weight: ColumnBlock | None
    ) -> None:
        self.schema, self.span, self.device = schema, x.rows, x.device
        self.x, self.y, self.weight = x, y, weight

    def read(self, start: int, stop: int) -> Rows:
        return self._beside(self.x.read(start, stop), start, stop)

    def view(self) -> Rows | None:
        """If the columns that the kernels cannot read where they lie are few enough to convert once."""
        arrays = {
            at: each
            for at, each in self.x.arrays().items()
            if Apart.takes(each) and not self.x.columns[at].log
        }
        others = [at for at in range(len(self.x.columns)) if at not in arrays]
        if not arrays or not self.fits_cache(len(others)):
            return None
        copies = np.empty((len(others), self.span))
        for start in range(0, self.span, self.batch_rows) if others else ():
            stop = min(start + self.batch_rows, self.span)
            copies[:, start:stop] = self.x.read(start, stop).numpy().T[others]
        arrays.update(zip(others, copies, strict=True))
        return self._beside(cast(Tensor, Apart([arrays[at] for at in sorted(arrays)])), 0, self.span)

    def fits_cache(self, inputs: int) -> bool:
        """Whether this many inputs may be copied whole, with the targets and weights that need it."""
        blocks = (
            each
            for each in (self.y, self.weight)
            if each and not each.ready(self.device, each is self.weight)
        )
        return 8 * self.span * (inputs + sum(len(each.columns) for each in blocks)) <= CACHE_BYTES

    def _beside(self, x: Tensor, start: int, stop: int) -> Rows:
        y = x[:, :0] if self.y is None else self.y.read(start, stop)
        y = y if y.device == self.device else y.to(self.device)
        if self.weight is None:
            return Rows(x, y)
        return Rows(x, y, self.weight.read(start, stop)[:, 0].to(self.device, torch.float64))


def _assemble(schema: Schema, x: ColumnBlock, y: ColumnBlock | None, weight: ColumnBlock | None) -> Source:
    source = Converted(schema, x, y, weight)
    inputs = 0 if x.ready(x.device, double=False) else len(x.columns)
    return Resident(source.read(0, x.rows), schema) if source.fits_cache(inputs) else source


def _block(data: Any, role: str, schema: Schema | None = None) -> ColumnBlock:
    """`data` as numbers. With a `schema`, they are the inputs of the model that it belongs to."""
    if not isinstance(data, np.ndarray | Tensor):
        if (frame := as_frame(data)) is not None:
            return _frame_block(frame, role, schema)
        data, given = _from_list(data, role), data
        if schema is not None and schema.named and hasattr(given, "columns"):
            kind = type(given).__name__
            raise InputError(f"{role} is a {kind}, which cannot be matched by name; give a pandas frame")
    if data.ndim not in (1, 2) or 0 in data.shape[1:]:
        raise InputError(f"{role} has the shape {tuple(data.shape)}; give it (rows,) or (rows, columns)")
    flat = data.ndim == 1
    array = data[:, None] if flat else data
    rows, width = array.shape
    if not isinstance(array, Tensor) and array.dtype.kind in "MmOV":
        return _frame_block(array_frame(array, flat), role, schema)
    if schema is not None:
        _check_width(width, schema)
        for column in schema.inputs if rows else ():
            check_kind(column, "number")
    elif rows and array.dtype in LONG_INTEGERS:
        _refuse_rounding(array, numbered(role, width))
    if isinstance(array, Tensor):
        return ColumnBlock(_tensor_values(array, role), rows, numbered(role, width), flat, array.device)
    return ColumnBlock(_array_values(array, role), rows, numbered(role, width), flat)


def _frame_block(frame: Frame, role: str, schema: Schema | None) -> ColumnBlock:
    if schema is None:
        columns = frame.describe(role)
    else:
        frame, columns = frame.matching(schema), schema.inputs
        _check_width(len(frame.series), schema)
    view = frame.floats() if all(column.unit is None for column in columns) else None
    values = partial(frame.read, columns) if view is None else _array_values(view, role)
    return ColumnBlock(
        values, frame.rows, columns, frame.flat, named=frame.names is not None, arrays=frame.arrays
    )


def _refuse_rounding(array: Any, columns: tuple[Column, ...]) -> None:
    for at, first in enumerate(array[0].tolist()):
        if abs(first) > EXACT_WHOLE // 2:  # or else the column spans far more than rounding takes
            refuse_rounding(columns[at].name, as_array(array[:, at]))


def _check_width(width: int, schema: Schema) -> None:
    if width != (wanted := len(schema.inputs)):
        raise InputError(
            f"x has {width} columns but the model takes {wanted}; give it the shape (rows, {wanted})"
        )


def _from_list(data: Any, role: str) -> np.ndarray:
    try:
        array = np.asarray(data)
    except ValueError:
        raise InputError(f"the rows of {role} differ in length; give every row the same columns") from None
    if array.ndim == 0 and array.dtype.kind == "O":  # NumPy found no rows in it
        ways = (f"{role}.{method}()" for method in ("toarray", "collect") if hasattr(data, method))
        way = next(ways, "an array, a tensor, a list or a data frame")
        raise InputError(f"{role} is a {type(data).__name__}, which cannot be read as rows; give {way}")
    return array


def _tensor_values(tensor: Tensor, role: str) -> Tensor | Callable[[int, int], Tensor]:
    if tensor.is_complex():
        raise InputError(f"{role} is complex; give its real and imaginary parts as separate columns")
    if tensor.layout != torch.strided:
        raise InputError(f"{role} is a sparse tensor; give {role}.to_dense()")
    tensor = tensor.detach().resolve_neg()
    if tensor.dtype in (torch.float64, torch.float32):
        return tensor
    return lambda start, stop: tensor[start:stop].double()


def _array_values(array: np.ndarray, role: str) -> Tensor | Callable[[int, int], Tensor]:
    if array.dtype.kind == "c":
        raise InputError(f"{role} is complex; give its real and imaginary parts as separate columns")
    if array.dtype.kind not in "fiub":
        raise InputError(
            f"{role} holds text or other values that are not numbers; convert it to numbers or dates"
        )
    mapping = shared_mapping(array)
    if mapping is None and _viewable(array):
        return _view(array)

    def convert(start: int, stop: int) -> Tensor:
        part = array[start:stop]
        values = np.empty_like(part, np.float32 if array.dtype == np.float32 else np.float64, subok=False)
        list(in_parallel(lambda span: np.copyto(values[span], part[span], "unsafe"), pieces(*part.shape)))
        if np.ma.is_masked(part):
            values[np.ma.getmaskarray(part)] = np.nan
        if mapping is not None:
            mapping.madvise(mmap.MADV_DONTNEED)
        return torch.from_numpy(values)

    return convert


def _viewable(array: np.ndarray) -> bool:
    row, column = array.strides
    steps_fit = row >= 0 and column >= 0 and (row | column) % array.itemsize == 0
    return array.dtype in FLOATS and steps_fit and array.flags.aligned and not hasattr(array, "mask")


def _view(array: np.ndarray) -> Tensor:
    if not array.flags.writeable:  # torch warns about read-only memory, though we never write to it
        layout = array.__array_interface__
        alias = SimpleNamespace(__array_interface__=layout | {"data": (layout["data"][0], False)}, of=array)
        array = np.asarray(alias)
    return torch.from_numpy(array)


def shared_mapping(array: Any) -> mmap.mmap | None:
    """The file mapping behind `array`, if its pages can be given back. Copy-on-write ones hold edits."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array.base if array.mode != "c" and hasattr(mmap, "MADV_DONTNEED") else None
        array = array.base
    return None
