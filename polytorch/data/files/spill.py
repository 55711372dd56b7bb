"""Parsed rows, kept in a temporary file that has no name and so cannot outlive the process."""

import tempfile
import threading
import weakref

import torch
from torch import Tensor

from polytorch.data.source import BATCH_BYTES
from polytorch.errors import InputError


class Spill:
    """A float64 matrix that grows at the bottom and is read by ranges of rows."""

    def __init__(self, width: int) -> None:
        self.width, self.rows = width, 0
        self._file = tempfile.SpooledTemporaryFile(BATCH_BYTES)  # noqa: SIM115 (it lives with the source)
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, matrix: Tensor) -> None:
        try:
            self._file.write(matrix.numpy().reshape(-1).data)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"cannot keep the parsed rows in {tempfile.gettempdir()}: {error.strerror}; "
                "free some space there or set TMPDIR"
            ) from None
        self.rows += len(matrix)

    def read(self, start: int, stop: int) -> Tensor:
        matrix = torch.empty(stop - start, self.width, dtype=torch.float64)
        with self._lock:
            self._file.seek(8 * self.width * start)
            self._file.readinto(matrix.numpy().reshape(-1).data)
        return matrix
