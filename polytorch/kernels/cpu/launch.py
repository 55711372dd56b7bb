"""The Numba back end: tensors in, compiled loops on a thread pool, tensors out."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from polytorch.kernels.apart import Apart
from polytorch.kernels.basis import Basis
from polytorch.kernels.cpu import scans, tiles
from polytorch.kernels.cpu.layout import Numbers, gather_numbers, lay_out, padded
from polytorch.kernels.cpu.runner import Array, aligned, blank_sums, blank_table, chunking, run, sum_chunking
from polytorch.kernels.cpu.simd import BLOCK, REGISTER_BYTES, TILE_BYTES
from polytorch.kernels.fence import Fence
from polytorch.kernels.masked import Masked
from polytorch.kernels.reference import Extent, Kernels, merge_summaries
from polytorch.kernels.rows import Rows
from polytorch.kernels.stripes import Stripes

TILE_ROWS = TILE_BYTES // 4  # kernels need one whole tile, in either precision
FUSED_COLUMNS = 96  # with more, a tile of them outgrows the first-level cache
SINGLE, DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
NUMPY_DTYPE: dict[torch.dtype, np.dtype[Any]] = {torch.float32: SINGLE, torch.float64: DOUBLE}
NO_WEIGHT, NO_MASK = np.empty((0, 1)), np.empty(0, bool)


class NumbaKernels(Kernels):
    name = "numba"
    sum_error = 4e-6  # see `tiles.SUM_ROWS`

    def __init__(self, basis: Basis) -> None:
        super().__init__(basis)
        self._layout = lay_out(basis.terms)
        self._gains = basis.term_gains().numpy()
        self._numbers: dict[torch.dtype, Numbers] = {}
        self._reads_apart = False

    def keep(self, rows: Rows) -> bool:
        self._reads_apart |= isinstance(rows.x, Apart)
        return False

    @staticmethod
    def fuses(columns: int) -> bool:
        return columns <= FUSED_COLUMNS

    @staticmethod
    @np.errstate(all="ignore")
    def summarise(rows: Rows) -> Tensor:
        if len(rows) < TILE_ROWS:
            return Kernels.summarise(rows)
        heaviest, inputs = rows.heaviest(), rows.x.shape[1]
        pivot = np.concatenate([heaviest.x.numpy()[0], heaviest.y.numpy()[0]], dtype=np.float64)
        columns = len(pivot)
        size, chunks = chunking(len(rows), 4 * columns, max(128 // columns, 16))
        out = aligned((chunks, 4, columns, REGISTER_BYTES // 8), np.float64, 0)
        out[:, 0], out[:, 1] = np.inf, -np.inf
        readers = _as_they_are(0, inputs, columns), _as_they_are(inputs, columns, columns)
        arguments = (pivot, readers, out.reshape(chunks, 4 * columns, -1))
        run(scans.summarise, matrices_of(rows), arguments, size, lambda: (blank_table(columns + 2, DOUBLE),))
        return torch.from_numpy(merge_summaries(out.transpose(1, 0, 3, 2).reshape(4, -1, columns), pivot))

    @staticmethod
    def outside(x: Tensor, fence: Fence) -> Tensor:
        rows, inputs = x.shape
        if rows < TILE_ROWS:
            return Kernels.outside(x, fence)
        size, chunks = chunking(rows, 4 * inputs, rows)
        out, ends = np.empty(rows, np.uint32), np.empty(chunks, np.int64)
        arguments = (_as_they_are(0, inputs, inputs), fence, out, ends)
        run(scans.outside, (_inputs(x),), arguments, size, lambda: (blank_table(inputs + 1, DOUBLE),))
        parts = [out[chunk * size : end] for chunk, end in enumerate(ends.tolist())]
        return torch.from_numpy(np.concatenate(parts, dtype=np.int64))

    def evaluate(self, x: Tensor, weights: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        if len(x) < TILE_ROWS:
            return super().evaluate(x, weights, dtype)
        return self._predictions(x, weights, dtype, squared=False).T

    @np.errstate(all="ignore")
    def evaluate_in_box(
        self, x: Tensor, weights: Tensor, box: Array, block_rows: int
    ) -> tuple[Tensor, list[bool]]:
        if len(x) < TILE_ROWS or len(self._layout.columns) < x.shape[1]:  # the loop sees no unused input
            return super().evaluate_in_box(x, weights, box, block_rows)
        doubtful = np.zeros(-(-len(x) // block_rows), bool)
        watch = self._scaled(box, torch.float64), block_rows, doubtful
        return self._predictions(x, weights, torch.float64, False, watch).T, doubtful.tolist()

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
        out = _output(len(gains), len(rows), kind)
        root = np.sqrt(_column(rows.weight))
        return self._per_row(tiles.design, (rows.x.numpy(), root, NO_MASK), (gains, out), dtype)

    def gradient(
        self, rows: Rows, weights: Tensor, dtype: torch.dtype = torch.float64, huber: Tensor | None = None
    ) -> Tensor:
        if len(rows) < TILE_ROWS:
            return super().gradient(rows, weights, dtype, huber)
        if self._reads_apart and isinstance(rows.x, Tensor):  # so that samples need no loops of their own
            rows = replace(rows, x=cast(Tensor, Apart(list(np.ascontiguousarray(rows.x.numpy().T)))))
        return self._gradient(rows, weights.numpy(), dtype, huber)

    @np.errstate(all="ignore")
    def gradient_and_extent(self, rows: Rows, weights: Tensor) -> tuple[Tensor, Extent]:
        inputs, targets, numbers = rows.x.shape[1], weights.shape[1], self.basis.numbers
        _, chunks = sum_chunking(len(rows), self._cells(targets))
        figures = aligned((chunks, 2 * (inputs + targets), REGISTER_BYTES // 8), np.float64, 0)
        low, high = figures[:, :inputs], figures[:, inputs : 2 * inputs]
        low[:], high[:] = np.inf, -np.inf
        sums = self._gradient(rows, weights.numpy(), torch.float64, None, figures)
        mean, square = figures[:, 2 * inputs :].sum((0, 2)).reshape(2, targets) / len(rows)
        mean, deviation = mean * numbers.target_scale, np.sqrt(square - mean**2) * numbers.target_scale
        return sums, Extent(low.min((0, 2)), high.max((0, 2)), numbers.target_center + mean, deviation)

    @np.errstate(all="ignore")
    def products(
        self, rows: Rows, dtype: torch.dtype, stripes: Stripes | None = None, box: Array | None = None
    ) -> Tensor:
        if len(rows) < TILE_ROWS:
            return super().products(rows, dtype, stripes, box)
        layout, numbers, kind = self._layout, self._numbers_in(dtype), NUMPY_DTYPE[dtype]
        stripes = stripes or Stripes(np.zeros(1, np.int64), len(rows))
        gains = np.concatenate([self._gains, np.ones(rows.y.shape[1])])
        blocks = -(-len(gains) // BLOCK)
        cells = blocks * (blocks + 1) // 2 * BLOCK**2
        size, chunks = chunking(stripes.rows, min(cells, 128), 256)
        out = np.zeros((chunks, cells))

        def scratch() -> tuple[Array, Array]:
            return blank_table(layout.slots + 1 + blocks * BLOCK, kind), blank_sums(cells, kind)

        arguments = (layout, numbers, stripes, self._scaled(box, dtype), out)
        run(tiles.products, matrices_of(rows), arguments, size, scratch)
        return torch.from_numpy(out.sum(0)[_mirrored(len(gains))] * gains * gains[:, None])

    @np.errstate(all="ignore")  # the caller sees a diverged sum for itself
    def _gradient(
        self,
        rows: Rows,
        weights: Array,
        dtype: torch.dtype,
        huber: Tensor | None,
        figures: Array | None = None,
    ) -> Tensor:
        layout, kind, (terms, targets) = self._layout, NUMPY_DTYPE[dtype], weights.shape
        size, chunks = sum_chunking(len(rows), cells := self._cells(targets))
        out, sums = np.zeros((chunks, cells)), np.empty((terms + 1, targets))
        thresholds = np.empty(0, kind) if huber is None else huber.numpy().astype(kind)
        arguments = (layout, self._numbers_in(dtype), self._cell_weights(weights, dtype), thresholds, out)
        figures = np.empty((0, 0, 0), kind) if figures is None else figures
        run(
            tiles.gradient,
            matrices_of(rows),
            (*arguments, figures, _as_they_are(0, rows.x.shape[1], 0)[:2]),
            size,
            lambda: (blank_table(layout.slots + 2, kind), blank_sums(cells, kind)),
        )
        totals = out.sum(0).reshape(targets, -1).T
        sums[:-1], sums[-1] = totals[1:][layout.cells] * self._gains[:, None], totals[0]
        return torch.from_numpy(sums)

    def _cells(self, targets: int) -> int:
        """Each target's loss, then its strips."""
        return targets * (1 + self._layout.cell_count)

    @np.errstate(all="ignore")
    def _predictions(
        self,
        x: Tensor,
        weights: Tensor,
        dtype: torch.dtype,
        squared: bool,
        watch: tuple[Array, int, Array] | None = None,
    ) -> Tensor:
        watch = watch or (self._scaled(None, dtype), 1, NO_MASK)
        factors = self._cell_weights(weights.numpy(), dtype)
        out = _output(1 if squared else len(factors), len(x), np.float64)
        return self._per_row(tiles.evaluate, (x.numpy(),), (factors, squared, watch, out), dtype)

    def _per_row(
        self, kernel: Any, matrices: tuple[Array, ...], arguments: tuple[Any, ...], dtype: torch.dtype
    ) -> Tensor:
        """Run a kernel whose arguments begin with its factors and end with an output for each row."""
        rows, slots = len(matrices[0]), self._layout.slots + 1
        size, _ = chunking(rows, arguments[0].size + 8, rows)
        basis = (self._layout, self._numbers_in(dtype))
        run(kernel, matrices, basis + arguments, size, lambda: (blank_table(slots, NUMPY_DTYPE[dtype]),))
        return torch.from_numpy(arguments[-1][:, :rows])

    def _scaled(self, box: Array | None, dtype: torch.dtype) -> Array:
        """(inputs in use, 2): its ends, as the loops read them."""
        if box is None:
            return np.empty((0, 2), NUMPY_DTYPE[dtype])
        numbers, columns = self._numbers_in(dtype), self._layout.columns
        ends = (box.T[columns] - numbers.center[columns, None]) * numbers.scale[columns, None]
        return ends.astype(NUMPY_DTYPE[dtype], order="C")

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


@lru_cache(maxsize=8)
def _mirrored(size: int) -> Array:
    """(size, size): each entry's place in the lower triangle of blocks."""
    index = np.arange(size)
    (down, row), (across, column) = (
        np.divmod(side.outer(index, index), BLOCK) for side in (np.maximum, np.minimum)
    )
    return ((down * (down + 1) // 2 + across) * BLOCK + row) * BLOCK + column


def matrices_of(rows: Rows) -> tuple[Array, Array, Array, Array]:
    used = rows.used.numpy() if isinstance(rows, Masked) else NO_MASK
    return _inputs(rows.x), rows.y.numpy(), _column(rows.weight), used


def _inputs(x: Tensor | Apart) -> Array:
    return x.addresses() if isinstance(x, Apart) else x.numpy()


def _output(count: int, rows: int, kind: DTypeLike) -> Array:
    """Its lines are an odd number of cache lines apart, so that they fall in different cache sets."""
    return aligned((count, rows + -rows % 32 + 16), kind)


def _column(weight: Tensor | None) -> Array:
    return NO_WEIGHT if weight is None else weight.numpy()[:, None]
