"""The Numba back end: tensors in, compiled loops on a thread pool, tensors out."""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from polytorch.kernels.basis import Basis
from polytorch.kernels.cpu import tiles
from polytorch.kernels.cpu.curve import Curve
from polytorch.kernels.cpu.layout import Numbers, gather_numbers, lay_out, padded
from polytorch.kernels.cpu.runner import Array, aligned, chunking, run, sum_chunking
from polytorch.kernels.cpu.simd import REGISTER_BYTES, TILE_BYTES
from polytorch.kernels.reference import Extent, Kernels, merge_summaries
from polytorch.kernels.rows import Rows

TILE_ROWS = TILE_BYTES // 4  # kernels need one whole tile, in either precision
# Each degree is compiled apart, so only where that pays: many rows, and powers that fit in the registers.
UNROLLED_ROWS, UNROLLED_DEGREES = 2_000_000, range(4, 15 if REGISTER_BYTES == 64 else 7)
NUMPY_DTYPE: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}
NO_WEIGHT = np.empty((0, 1))


class NumbaKernels(Kernels):
    name = "numba"

    def __init__(self, basis: Basis) -> None:
        super().__init__(basis)
        self._layout = lay_out(basis.terms)
        self._gains = basis.term_gains().numpy()
        self._numbers: dict[torch.dtype, Numbers] = {}

    @staticmethod
    @np.errstate(all="ignore")
    def summarise(rows: Rows) -> Tensor:
        if len(rows) < TILE_ROWS:
            return Kernels.summarise(rows)
        x, y, _ = matrices = _matrices(rows)
        pivot = np.concatenate([x[0], y[0]], dtype=np.float64)
        columns = len(pivot)
        size, chunks = chunking(len(rows), 4 * columns, max(128 // columns, 16))
        out = aligned((chunks, 4, columns, REGISTER_BYTES // 8), np.float64, 0)
        out[:, 0], out[:, 1] = np.inf, -np.inf
        readers = _as_they_are(0, x.shape[1], columns), _as_they_are(x.shape[1], columns, columns)
        arguments = (pivot, readers, out.reshape(chunks, 4 * columns, -1))
        run(tiles.summarise, matrices, arguments, size, lambda: (_table(columns + 2, torch.float64),))
        return torch.from_numpy(merge_summaries(out.transpose(1, 0, 3, 2).reshape(4, -1, columns), pivot))

    def evaluate(self, x: Tensor, weights: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        if len(x) < TILE_ROWS:
            return super().evaluate(x, weights, dtype)
        return self._predictions(x, weights, dtype, squared=False).T

    def square_sums(self, x: Tensor, weights: Tensor) -> Tensor:
        if len(x) < TILE_ROWS:
            return super().square_sums(x, weights)
        return self._predictions(x, weights, torch.float64, squared=True)[0]

    @np.errstate(all="ignore")
    def design(self, rows: Rows, dtype: torch.dtype = torch.float64) -> Tensor:
        if len(rows) < TILE_ROWS:
            return super().design(rows, dtype)
        kind = NUMPY_DTYPE[dtype]
        gains = self._gains.astype(kind)
        root = _column(None if rows.weight is None else rows.weight.sqrt())
        out = _output(len(gains), len(rows), kind)
        return self._per_row(tiles.design, (rows.x.numpy(), root), (gains, out), dtype)

    @np.errstate(all="ignore")  # the caller sees a diverged sum for itself
    def gradient(
        self, rows: Rows, weights: Tensor, dtype: torch.dtype = torch.float64, huber: Tensor | None = None
    ) -> Tensor:
        if len(rows) < TILE_ROWS:
            return super().gradient(rows, weights, dtype, huber)
        layout, kind, factors = self._layout, NUMPY_DTYPE[dtype], weights.numpy()
        terms, targets = factors.shape
        if huber is None and self.unrolls(len(rows), self.basis.terms.inputs, targets, terms):
            return torch.from_numpy(self._curve.gradient(_matrices(rows), factors, kind))
        cells = targets * (1 + layout.cell_count)  # each target's loss, then its strips
        size, chunks = sum_chunking(len(rows), cells)
        out, sums = np.empty((chunks, cells)), np.empty((terms + 1, targets))

        def scratch() -> tuple[Array, Array]:
            return _table(layout.slots + 2, dtype), aligned((cells, REGISTER_BYTES // kind.itemsize), kind, 0)

        thresholds = np.empty(0, kind) if huber is None else huber.numpy().astype(kind)
        arguments = (layout, self._numbers_in(dtype), self._cell_weights(factors, dtype), thresholds, out)
        run(tiles.gradient, _matrices(rows), arguments, size, scratch)
        totals = out.sum(0).reshape(targets, -1).T
        sums[:-1], sums[-1] = totals[1:][layout.cells] * self._gains[:, None], totals[0]
        return torch.from_numpy(sums)

    @staticmethod
    def unrolls(rows: int, inputs: int, targets: int, terms: int) -> bool:
        return inputs == targets == 1 and rows >= UNROLLED_ROWS and terms - 1 in UNROLLED_DEGREES

    def gradient_and_extent(self, rows: Rows, weights: Tensor) -> tuple[Tensor, Extent]:
        sums, extent = self._curve.gradient_and_extent(_matrices(rows), weights.numpy())
        return torch.from_numpy(sums), extent

    @cached_property
    def _curve(self) -> Curve:
        return Curve(self._numbers_in(torch.float64), self._gains)

    @np.errstate(all="ignore")
    def _predictions(self, x: Tensor, weights: Tensor, dtype: torch.dtype, squared: bool) -> Tensor:
        factors = self._cell_weights(weights.numpy(), dtype)
        out = _output(1 if squared else len(factors), len(x), np.float64)
        return self._per_row(tiles.evaluate, (x.numpy(),), (factors, squared, out), dtype)

    def _per_row(
        self, kernel: Any, matrices: tuple[Array, ...], arguments: tuple[Any, ...], dtype: torch.dtype
    ) -> Tensor:
        """Run a kernel whose arguments begin with its factors and end with an output for each row."""
        rows, slots = len(matrices[0]), self._layout.slots + 1
        size, _ = chunking(rows, arguments[0].size + 8, rows)
        basis = (self._layout, self._numbers_in(dtype))
        run(kernel, matrices, basis + arguments, size, lambda: (_table(slots, dtype),))
        return torch.from_numpy(arguments[-1][:, :rows])

    def _numbers_in(self, dtype: torch.dtype) -> Numbers:
        if dtype not in self._numbers:
            self._numbers[dtype] = gather_numbers(self.basis.scales, self._layout, NUMPY_DTYPE[dtype])
        return self._numbers[dtype]

    def _cell_weights(self, weights: Array, dtype: torch.dtype) -> Array:
        cells = np.zeros((weights.shape[1], self._layout.cell_count), NUMPY_DTYPE[dtype])
        cells[:, self._layout.cells] = weights.T * self._gains
        return cells


@lru_cache(maxsize=8)
def _as_they_are(start: int, stop: int, spare: int) -> tuple[Array, Array, Array]:
    """The centres, scales and slots that read some columns unchanged into these slots."""
    slots = np.arange(start, stop)
    return padded(np.zeros(len(slots)), 0.0), padded(np.ones(len(slots)), 0.0), padded(slots, spare)


def _matrices(rows: Rows) -> tuple[Array, Array, Array]:
    return rows.x.numpy(), rows.y.numpy(), _column(rows.weight)


def _output(count: int, rows: int, kind: DTypeLike) -> Array:
    """Its lines are an odd number of cache lines apart, so that they fall in different cache sets."""
    return aligned((count, rows + -rows % 32 + 16), kind)


def _column(weight: Tensor | None) -> Array:
    return NO_WEIGHT if weight is None else weight.numpy()[:, None]


def _table(slots: int, dtype: torch.dtype) -> Array:
    return aligned((slots, TILE_BYTES // dtype.itemsize), NUMPY_DTYPE[dtype], 1)
