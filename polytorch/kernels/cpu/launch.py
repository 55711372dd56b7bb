"""The Numba back end: tensors in, compiled loops on a thread pool, tensors out."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from polytorch.kernels.basis import Basis
from polytorch.kernels.cpu import tiles
from polytorch.kernels.cpu.layout import Layout, Numbers, gather_numbers, lay_out, padded
from polytorch.kernels.cpu.simd import REGISTER_BYTES, TILE_BYTES
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows
from polytorch.threads import submit, thread_count

Array = NDArray[Any]

TILE_ROWS = TILE_BYTES // 4  # kernels need one whole tile, in either precision
CHUNK_WORK = 2**20  # rows × terms in the smallest chunk that is worth waking a thread for
MAX_CHUNKS = 256
SUMS_BYTES = 2**24  # for all chunks' partial sums together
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
    def summarise(values: Tensor, weight: Tensor | None, pivot: Tensor) -> Tensor:
        rows, columns = values.shape
        if rows < TILE_ROWS:
            return Kernels.summarise(values, weight, pivot)
        size, chunks = _chunking(rows, 4 * columns, 32 * columns * TILE_BYTES * 8)
        out = _aligned((chunks, 4, columns, TILE_BYTES // 8), np.float64, 0)
        out[:, 0], out[:, 1] = np.inf, -np.inf
        matrices = (values.numpy(), _column(weight))
        arguments = (pivot.contiguous().numpy(), _identity(columns), out.reshape(chunks, 4 * columns, -1))
        _run(tiles.summarise, matrices, arguments, size, lambda: (_table(columns + 2, torch.float64),))
        with np.errstate(invalid="ignore", over="ignore"):
            parts = [out[:, 0].min((0, 2)), out[:, 1].max((0, 2)), *out[:, 2:].sum((0, 3))]
        return torch.from_numpy(np.array(parts))

    def evaluate(self, x: Tensor, weights: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        if len(x) < TILE_ROWS:
            return super().evaluate(x, weights, dtype)
        return self._per_row(
            tiles.evaluate, (x.numpy(),), self._cell_weights(weights, dtype), dtype, np.float64
        ).T

    def design(self, rows: Rows, dtype: torch.dtype = torch.float64) -> Tensor:
        if len(rows) < TILE_ROWS:
            return super().design(rows, dtype)
        kind = NUMPY_DTYPE[dtype]
        with np.errstate(over="ignore"):
            gains = self._gains.astype(kind)
        root = _column(None if rows.weight is None else rows.weight.sqrt())
        return self._per_row(tiles.design, (rows.x.numpy(), root), gains, dtype, kind)

    def gradient(
        self, rows: Rows, weights: Tensor, dtype: torch.dtype = torch.float64, huber: Tensor | None = None
    ) -> Tensor:
        if len(rows) < TILE_ROWS:
            return super().gradient(rows, weights, dtype, huber)
        layout, kind = self._layout, NUMPY_DTYPE[dtype]
        terms, targets = weights.shape
        cells = targets * (1 + layout.cell_count)  # each target's loss, then its strips
        size, chunks = _chunking(len(rows), cells + 8, 8 * cells)
        out = np.empty((chunks, cells))
        thresholds = np.empty(0, kind) if huber is None else huber.numpy().astype(kind)
        _run(
            tiles.gradient,
            (rows.x.numpy(), rows.y.numpy(), _column(rows.weight)),
            (*self._plan(dtype), self._cell_weights(weights, dtype), thresholds, out),
            size,
            lambda: (
                _table(layout.slots + 2, dtype),
                _aligned((cells, REGISTER_BYTES // kind.itemsize), kind, 0),
            ),
        )
        sums = np.empty((terms + 1, targets))
        with np.errstate(invalid="ignore", over="ignore"):  # the caller sees a diverged sum for itself
            totals = out.sum(0).reshape(targets, -1).T
            sums[:-1] = totals[1:][layout.cells] * self._gains[:, None]
        sums[-1] = totals[0]
        return torch.from_numpy(sums)

    def _per_row(
        self, kernel: Any, matrices: tuple[Array, ...], factors: Array, dtype: torch.dtype, kind: DTypeLike
    ) -> Tensor:
        """Run a kernel that writes, for each entry of `factors`, one value per row."""
        rows = len(matrices[0])
        # An odd number of cache lines apart, so that the outputs fall in different cache sets.
        width = rows + -rows % 32 + 16
        out = _aligned((len(factors), width), kind)
        size, _ = _chunking(rows, factors.size + 8, 1)
        slots = self._layout.slots + 1
        _run(kernel, matrices, (*self._plan(dtype), factors, out), size, lambda: (_table(slots, dtype),))
        return torch.from_numpy(out[:, :rows])

    def _plan(self, dtype: torch.dtype) -> tuple[Layout, Numbers]:
        if dtype not in self._numbers:
            with np.errstate(over="ignore"):
                self._numbers[dtype] = gather_numbers(
                    self.basis.scales, self._layout.columns, NUMPY_DTYPE[dtype]
                )
        return self._layout, self._numbers[dtype]

    def _cell_weights(self, weights: Tensor, dtype: torch.dtype) -> Array:
        cells = np.zeros((weights.shape[1], self._layout.cell_count), NUMPY_DTYPE[dtype])
        with np.errstate(invalid="ignore", over="ignore"):
            cells[:, self._layout.cells] = weights.numpy().T * self._gains
        return cells


@lru_cache(maxsize=8)
def _identity(columns: int) -> tuple[Array, Array, Array]:
    """The centres, scales and slots that read each column as it is."""
    return padded(np.zeros(columns), 0.0), padded(np.ones(columns), 0.0), padded(np.arange(columns), columns)


def _column(weight: Tensor | None) -> Array:
    return NO_WEIGHT if weight is None else weight.numpy()[:, None]


def _aligned(shape: tuple[int, ...], kind: DTypeLike, fill: float | None = None) -> Array:
    """An array that starts on a cache line: a vector that straddles two costs double."""
    count = 1
    for length in shape:
        count *= length
    spare = np.empty(count + 16, kind)
    start = -spare.__array_interface__["data"][0] % 64 // spare.itemsize
    array = spare[start : start + count].reshape(shape)
    if fill is not None:
        array.fill(fill)
    return array


def _table(slots: int, dtype: torch.dtype) -> Array:
    return _aligned((slots, TILE_BYTES // dtype.itemsize), NUMPY_DTYPE[dtype], 1)


def _chunking(rows: int, work_per_row: int, bytes_per_chunk: int) -> tuple[int, int]:
    """Rows per chunk, in whole tiles, and the number of chunks. Neither depends on the number of threads."""
    most = max(min(MAX_CHUNKS, SUMS_BYTES // bytes_per_chunk), 2)
    size = max(-(-rows // most), CHUNK_WORK // work_per_row, 1024)
    size += -size % TILE_BYTES
    return size, -(-rows // size)


_compiled: dict[tuple[Any, ...], Callable[..., None]] = {}


def _run(
    kernel: Any,
    matrices: tuple[Array, ...],
    arguments: tuple[Any, ...],
    size: int,
    scratch: Callable[[], tuple[Array, ...]],
) -> None:
    """Run a kernel over the rows of `matrices` on as many threads as torch uses, each with own scratch."""
    shared = (*matrices, *arguments, size, np.zeros(1, np.int64))
    own = scratch()
    key = (kernel, own[0].dtype, *(matrix.dtype for matrix in matrices))
    if key not in _compiled:
        # One compilation serves every memory layout of the user's arrays.
        kinds = [numba.typeof(matrix).copy(layout="A", readonly=True) for matrix in matrices]
        kinds += [numba.typeof(value) for value in (*shared[len(matrices) :], *own)]
        _compiled[key] = kernel.compile(tuple(kinds))
    run = _compiled[key]
    threads = min(thread_count(), -(-len(matrices[0]) // size))
    others = [submit(lambda: run(*shared, *scratch())) for _ in range(threads - 1)]
    run(*shared, *own)
    for other in others:
        if not other.cancel():  # a thread that has not woken yet has nothing left to do
            other.result()
