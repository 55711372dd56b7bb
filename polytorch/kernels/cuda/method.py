"""What the ways to run a plan of terms have in common on the host."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import cdiv

from polytorch.kernels.basis import Basis
from polytorch.kernels.cuda.layout import Numbers, Powers
from polytorch.kernels.rows import Rows

PROGRAMS = 4096  # enough to fill any card


class Method(ABC):
    """One way to run a plan of terms in one arithmetic. Weights are (targets, cells), in its own order."""

    def __init__(
        self, basis: Basis, numbers: Numbers, dtype: torch.dtype, cells: NDArray[np.int64], cell_count: int
    ) -> None:
        """`cells` is each term's place."""
        self.powers, self.numbers, self.dtype = Powers.of(basis.terms), numbers.to(dtype), dtype
        self.aims = torch.stack([basis.scales.target_center, 1 / basis.scales.target_scale], dim=1)
        self.cell_count = cell_count
        self._places = self.upload(np.append(cells, cell_count))  # the loss comes last
        # The kernels work on ψ, so the gains go into the weights. A cell that holds no term gets none.
        self._gains = torch.cat([basis.term_gains(), self.aims.new_ones(1)])[:, None]
        terms = np.zeros(cell_count, np.int64)
        terms[cells] = np.arange(len(cells))
        self._terms = self.upload(terms)
        self._cell_gains = self.aims.new_zeros(cell_count).index_copy_(
            0, self._places[:-1], self._gains[:-1, 0]
        )

    def upload(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.aims.device)

    def outcomes(self, rows: Rows, count: int, huber: Tensor | None) -> tuple[Any, ...]:
        """The kernels' arguments from `y` to `huber`. For rows with no targets, these make zeros."""
        y, aims = rows.y, self.aims
        if not y.shape[1]:
            y, aims = y.new_zeros(1, 1).expand(len(rows), count), aims.new_zeros(count, 2)
        return *strided(y), *column(rows.weight), aims, huber

    def to_cells(self, weights: Tensor) -> Tensor:
        return weights.T.index_select(1, self._terms).mul_(self._cell_gains).to(self.dtype)

    def from_cells(self, sums: Tensor) -> Tensor:
        return sums.T.index_select(0, self._places).mul_(self._gains)

    @abstractmethod
    def row_bytes(self, targets: int) -> float:
        """Of the scratch that the next two need."""

    @abstractmethod
    def predict(self, x: Tensor, cells: Tensor) -> Tensor:
        """(targets, rows)."""

    @abstractmethod
    def accumulate(self, rows: Rows, cells: Tensor, huber: Tensor | None) -> Tensor:
        """(targets, cells + 1): the gradient and the loss, in float64."""


def strided(matrix: Tensor) -> tuple[Any, ...]:
    return matrix, *matrix.stride()


def column(weight: Tensor | None) -> tuple[Tensor | None, int]:
    return weight, 0 if weight is None else weight.stride(0)


def span_for(work: int, step: int, most: int) -> int:
    """Rows per program, in whole steps, for this many rows times the programs that each row needs."""
    return min(cdiv(work, PROGRAMS * step) * step, most)
