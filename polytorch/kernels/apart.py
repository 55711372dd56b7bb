"""A matrix whose columns are arrays of their own, as data frames hold them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polytorch.host import CPU

KINDS = tuple(map(np.dtype, (np.float64, np.float32, np.int64, np.int32, np.bool)))
FEW_ROWS = 1_024


class Apart:
    """Stands in for the tensor of inputs in a sweep of the compiled CPU kernels, and nowhere else."""

    device, is_cpu = CPU, True

    def __init__(self, columns: Sequence[NDArray[Any]]) -> None:
        self._columns, self.shape = columns, (len(columns[0]), len(columns))

    @staticmethod
    def takes(column: NDArray[Any]) -> bool:
        return column.dtype in KINDS and column.flags.c_contiguous and column.flags.aligned

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, span: slice) -> Apart | Tensor:
        """Rows that may be too few for those kernels are copied."""
        part = Apart([column[span] for column in self._columns])
        return part if len(part) > FEW_ROWS else part.take(np.arange(len(part)))

    def take(self, index: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(np.array([column.take(index) for column in self._columns], np.float64).T)

    def addresses(self) -> NDArray[np.int64]:
        """(rows, columns), all rows alike. In memory, an index of `KINDS` follows each address."""
        places = np.array([(column.ctypes.data, KINDS.index(column.dtype)) for column in self._columns])
        return np.broadcast_to(places[:, 0], self.shape)
