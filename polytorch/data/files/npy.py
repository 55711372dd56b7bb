"""NumPy's .npy files, mapped into memory and never loaded whole."""

import mmap
from pathlib import Path

import numpy as np

from polytorch.data.arrays import shared_mapping
from polytorch.data.columns import Kind, take_logs
from polytorch.data.files.source import FileSource, in_pieces
from polytorch.data.files.table import ChosenColumns, Table, given_names
from polytorch.data.settings import ReadSettings
from polytorch.data.source import BATCH_BYTES
from polytorch.errors import InputError

KINDS: dict[str, Kind] = {
    "f": "number",
    "i": "number",
    "u": "number",
    "b": "number",
    "M": "date",
    "m": "time",
}


class NpyTable(Table):
    """An array of shape (rows, columns) or (rows,), or a structured array, whose fields are named columns."""

    def __init__(self, path: Path, reading: ReadSettings) -> None:
        self.label = str(path)
        try:
            array = np.lib.format.open_memmap(path, mode="r")
        except ValueError as error:
            raise InputError(f"{path} is not a complete .npy file of numbers: {error}") from None
        if fields := array.dtype.names:
            self.columns = [array[name] for name in fields]
        else:
            self.columns = list(array.T) if array.ndim == 2 else [array]
        if not self.columns or any(column.ndim != 1 for column in self.columns):
            raise InputError(f"{path} has the shape {array.shape}; save it as (rows, columns)")
        self.rows, self.width, self.mapping = len(array), len(self.columns), shared_mapping(array)
        self.step = max(BATCH_BYTES * self.rows // max(array.nbytes, 1), 1)  # unused columns are paged in too
        self.names = given_names(reading.names, self.width, self.label) or fields

    def kind(self, position: int) -> Kind | None:
        return KINDS.get(self.columns[position].dtype.kind)

    def sample(self, position: int) -> np.ndarray:
        values, kind = self.columns[position], self.kind(position)
        parts = (values[start : start + self.step] for start in range(0, self.rows, self.step))
        filled = (part for part in parts if kind in ("number", None) or not np.isnat(part).all())
        return next(filled, values[:0]) if kind else np.empty(0)

    def source(self, selection: ChosenColumns) -> FileSource:
        for position, column in zip(selection.positions, selection.columns, strict=True):
            if self.kind(position) is None:
                raise InputError(f"column {column.name!r} of {self.label} does not hold real numbers")

        def piece(start: int, stop: int) -> np.ndarray:
            raw = (self.columns[position][start:stop] for position in selection.positions)
            values = selection.encode(raw, stop - start)
            if self.mapping is not None:
                self.mapping.madvise(mmap.MADV_DONTNEED)
            return take_logs(values, selection.columns, lambda row: self._locate(start + row))

        matrix = in_pieces(piece, range(0, self.rows, self.step), len(selection.columns))
        return FileSource(selection, self.rows, matrix, self._locate)

    def _locate(self, position: int) -> str:
        return f"row {position} of {self.label}"
