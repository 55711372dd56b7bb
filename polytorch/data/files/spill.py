"""Parsed rows: in memory while they are few, then in a file that has no name and dies with the process."""

import tempfile
import threading
import weakref
from io import BufferedRandom

import numpy as np

from polytorch.errors import InputError


class Spill:
    """A float64 matrix that grows at the bottom and is read by ranges of rows."""

    def __init__(self, width: int, memory: int) -> None:
        self.width, self.rows = width, 0
        self._kept = np.empty((memory // (8 * width), width))  # pages cost nothing until they are written
        self._file: BufferedRandom | None = None
        self._lock = threading.Lock()

    def append(self, matrix: np.ndarray) -> None:
        stop = self.rows + len(matrix)
        if stop <= len(self._kept):
            self._kept[self.rows : stop] = matrix
        else:
            try:
                self._write(matrix)
            except OSError as error:
                raise InputError(
                    f"cannot keep the parsed rows in {tempfile.gettempdir()}: {error.strerror}; "
                    "free some space there or set TMPDIR"
                ) from None
        self.rows = stop

    def _write(self, matrix: np.ndarray) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the source)
            weakref.finalize(self, self._file.close)
            self._file.write(self._kept[: self.rows].ravel().data)
            self._kept = np.empty((0, self.width))
        self._file.write(matrix.ravel().data)
        self._file.flush()

    def read(self, start: int, stop: int) -> np.ndarray:
        if self._file is None:
            return self._kept[start:stop]
        matrix = np.empty((stop - start, self.width))
        with self._lock:
            self._file.seek(8 * self.width * start)
            self._file.readinto(matrix.ravel().data)
        return matrix
