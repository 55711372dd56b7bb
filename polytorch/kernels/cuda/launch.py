"""The Triton back end: tensors in, kernels on the current stream, tensors out.

After construction the host never waits and copies nothing, so every method can be captured in a CUDA graph.
Programs write partial sums that torch adds up, and grids depend on shapes alone, so results repeat exactly.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polytorch.kernels.basis import Basis
from polytorch.kernels.cuda import common, staircase, streaming
from polytorch.kernels.cuda.layout import INNER, OUTER, PRODUCT_SLOTS, Numbers, Powers, cut_blocks, unroll
from polytorch.kernels.reference import Kernels, merge_summaries
from polytorch.kernels.rows import Rows

# Past these, unrolled code takes long to compile, or a row and its constants outgrow the registers.
UNROLLED_TERMS, UNROLLED_POWERS, UNROLLED_MIXING = 300, 32, 10
MOST_MIXING = 64  # inputs; past these, whitening is most of the work, and cuBLAS does it better
FUSED_BYTES, GROUP_BYTES = 192, 448  # of sums in a thread's registers, with and without the weights
LANES = 32
PROGRAMS = 4096  # enough to fill any card
SCRATCH_BYTES, LEAST_SCRATCH_BYTES = 2**29, 2**21


class TritonKernels(Kernels):
    """`design` stays the reference's: it serves only a sample, whose products cost far more than it does."""

    name = "triton"

    def __init__(self, basis: Basis) -> None:
        super().__init__(basis)
        powers, mixed = Powers.of(basis.terms), len(basis.scales.mixing)
        self._method: Method | None = None
        if (
            len(basis.terms) <= UNROLLED_TERMS
            and sum(powers.limits) <= UNROLLED_POWERS
            and mixed <= UNROLLED_MIXING
        ):
            self._method = Streaming(basis, powers) if powers.limits else None
        elif mixed <= MOST_MIXING:
            self._method = Staircase(basis, powers)

    @staticmethod
    def summarise(rows: Rows) -> Tensor:
        return torch.cat([_summary(each, rows.weight) for each in (rows.x, rows.y) if each.shape[1]], dim=1)

    def evaluate(self, x: Tensor, weights: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        if (method := self._method) is None:
            return super().evaluate(x, weights, dtype)
        return method.run(lambda: method.predict(x, method.to_cells(weights, dtype)).double().T)

    def gradient(
        self, rows: Rows, weights: Tensor, dtype: torch.dtype = torch.float64, huber: Tensor | None = None
    ) -> Tensor:
        if (method := self._method) is None or not len(rows):
            return super().gradient(rows, weights, dtype, huber)
        cells, huber = method.to_cells(weights, dtype), None if huber is None else huber.contiguous()

        def add_up() -> Tensor:
            chunks = rows.split(method.chunk_rows(cells))
            return reduce(torch.add, (method.accumulate(chunk, cells, huber).sum(0) for chunk in chunks))

        return method.from_cells(method.run(add_up))


class Method(ABC):
    """One way to run a plan of terms. It keeps weights and sums as (targets, cells), in its own order."""

    def __init__(self, basis: Basis, powers: Powers, cells: NDArray[np.int64], cell_count: int) -> None:
        numbers, scales = Numbers.of(basis.scales, powers), basis.scales
        self.numbers = {dtype: numbers.to(dtype) for dtype in (torch.float32, torch.float64)}
        self.aims = torch.stack([scales.target_center, 1 / scales.target_scale], dim=1)
        self.cell_count, self.scratch_bytes = cell_count, SCRATCH_BYTES
        self._places = torch.from_numpy(np.append(cells, cell_count)).to(basis.device)  # the loss comes last

    def run(self, work: Callable[[], Tensor]) -> Tensor:
        """Do some work on this method's device, in smaller chunks from now on if memory runs out."""
        with torch.cuda.device_of(self.aims):
            while self.scratch_bytes > LEAST_SCRATCH_BYTES:
                try:
                    return work()
                except torch.OutOfMemoryError:
                    self.scratch_bytes //= 4
            return work()

    def targets(self, rows: Rows, count: int) -> tuple[Tensor, Tensor]:
        """The targets to read, and their centres and scales. For rows with none, these make zeros."""
        if rows.y.shape[1]:
            return rows.y, self.aims
        return rows.y.new_zeros(1, 1).expand(len(rows), count), self.aims.new_zeros(count, 2)

    def to_cells(self, weights: Tensor, dtype: torch.dtype) -> Tensor:
        cells = weights.new_zeros(weights.shape[1], self.cell_count, dtype=dtype)
        return cells.index_copy_(1, self._places[:-1], weights.T.to(dtype))

    def from_cells(self, sums: Tensor) -> Tensor:
        return sums.T.index_select(0, self._places)

    @abstractmethod
    def chunk_rows(self, cells: Tensor) -> int:
        """How many rows `accumulate` may be given at once."""

    @abstractmethod
    def predict(self, x: Tensor, cells: Tensor) -> Tensor:
        """(targets, rows)."""

    @abstractmethod
    def accumulate(self, rows: Rows, cells: Tensor, huber: Tensor | None) -> Tensor:
        """(parts, targets, cells + 1): partial sums of the gradient and the loss, in float64."""


class Streaming(Method):
    """One kernel where the sums fit in a thread's registers; otherwise it predicts, then sums by groups."""

    LONGEST_SPAN = 256 * LANES  # a lane adds up at most 256 rows before its sums become float64

    def __init__(self, basis: Basis, powers: Powers) -> None:
        factors, runs, cells = unroll(basis.terms)
        super().__init__(basis, powers, cells, len(cells))
        self._plan = (*powers, sum(powers.limits), factors, runs)
        self._gains = torch.cat([basis.term_gains(), self.aims.new_ones(1)])[:, None]

    def to_cells(self, weights: Tensor, dtype: torch.dtype) -> Tensor:
        return super().to_cells(weights * self._gains[:-1], dtype)

    def from_cells(self, sums: Tensor) -> Tensor:
        return super().from_cells(sums).mul_(self._gains)

    def chunk_rows(self, cells: Tensor) -> int:
        scratch = 8 * (self.cell_count + 1) / self.LONGEST_SPAN + (
            0 if self._fused(cells) else cells.itemsize
        )
        return max(int(self.scratch_bytes / scratch) // len(cells), 1)

    def predict(self, x: Tensor, cells: Tensor) -> Tensor:
        out, tile = cells.new_empty(len(cells), len(x)), 64 * LANES // cells.itemsize
        streaming.predict[(_count(len(x), tile) * len(cells),)](
            *_strided(x), len(x), len(cells), *self.numbers[cells.dtype], cells, out, *self._plan, tile,
            enable_fp_fusion=False,
        )  # fmt: skip
        return out

    def accumulate(self, rows: Rows, cells: Tensor, huber: Tensor | None) -> Tensor:
        fused = self._fused(cells)
        groups = _count(self.cell_count * cells.itemsize, GROUP_BYTES)
        steps = max(4 // len(self._plan[0]), 1) if fused else 1
        span = _span(len(rows) * len(cells) * groups, steps * LANES, self.LONGEST_SPAN)
        out = self.aims.new_empty(_count(len(rows), span), len(cells), self.cell_count + 1)
        y, aims = self.targets(rows, len(cells))
        predictions = None if fused else self.predict(rows.x, cells)
        streaming.accumulate[(len(out) * len(cells) * groups,)](
            *_strided(rows.x), *_strided(y), *_column(rows.weight), len(rows), span, len(cells),
            aims, huber, *self.numbers[cells.dtype], cells, predictions, out,
            *self._plan, groups, LANES, steps,
            num_warps=1, enable_fp_fusion=False,
        )  # fmt: skip
        return out

    def _fused(self, cells: Tensor) -> bool:
        return self.cell_count * cells.itemsize <= FUSED_BYTES


class Staircase(Method):
    """Tabulates a chunk's factors, and then predicts and sums block by block on the matrix units."""

    TILE, LONGEST_SPAN = staircase.TILE.value, 1024

    def __init__(self, basis: Basis, powers: Powers) -> None:
        blocks = cut_blocks(basis.terms)
        super().__init__(basis, powers, blocks.cells, len(blocks.inner) * INNER * OUTER)
        starts = list(accumulate(powers.limits, initial=1))
        inputs = np.array([[*powers.columns, 0], starts], np.int32).T
        self._inputs, self._products, self._inner, self._outer = (
            torch.from_numpy(np.ascontiguousarray(values)).to(basis.device)
            for values in (inputs, *blocks[:3])
        )
        self._pure, self._slots = starts[-1], starts[-1] + blocks.products.shape[1]
        self._blocks = (self._inner, self._outer, len(blocks.inner))

    def chunk_rows(self, cells: Tensor) -> int:
        row_bytes = (self._slots + len(cells)) * cells.itemsize + 8 * cells.numel() // self.LONGEST_SPAN
        return max(self.scratch_bytes // row_bytes // self.TILE, 1) * self.TILE

    def predict(self, x: Tensor, cells: Tensor) -> Tensor:
        out, size = cells.new_empty(len(cells), len(x)), self.chunk_rows(cells)
        for start in range(0, len(x), size):
            chunk = x[start : start + size]
            out[:, start : start + size] = self._predict(
                self._tabulate(chunk, cells.dtype), len(chunk), cells
            )
        return out

    def accumulate(self, rows: Rows, cells: Tensor, huber: Tensor | None) -> Tensor:
        table, tasks = self._tabulate(rows.x, cells.dtype), len(cells) * len(self._inner)
        span = _span(len(rows) * tasks, 2 * self.TILE, self.LONGEST_SPAN)
        out = self.aims.new_empty(_count(len(rows), span), len(cells), self.cell_count + 1)
        y, aims = self.targets(rows, len(cells))
        staircase.accumulate[(len(out) * tasks,)](
            *_strided(y), *_column(rows.weight), len(rows), span, len(cells), aims, huber,
            table, self._slots, *self._blocks, self._predict(table, len(rows), cells), out,
            enable_fp_fusion=True,
        )  # fmt: skip
        return out

    def _tabulate(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        table = x.new_empty(_count(len(x), self.TILE), self._slots, self.TILE, dtype=dtype)
        inputs = len(self._inputs) - 1
        staircase.tabulate_powers[(len(table) * inputs,)](
            *_strided(x), len(x), inputs, self._inputs, *self.numbers[dtype], table, self._slots,
            num_warps=2, enable_fp_fusion=False,
        )  # fmt: skip
        if parts := self._products.shape[1] // PRODUCT_SLOTS:
            staircase.tabulate_products[(len(table) * parts,)](
                self._products, len(self._products), table, self._slots, self._pure, enable_fp_fusion=True
            )
        return table

    def _predict(self, table: Tensor, rows: int, cells: Tensor) -> Tensor:
        tasks = len(table) * len(cells)
        shares = min(max(PROGRAMS // tasks, 1), len(self._inner))  # few rows fill the card by sharing blocks
        out = cells.new_empty(shares, len(cells), rows)
        staircase.predict[tasks, shares](
            table, self._slots, rows, len(cells), *self._blocks, cells, out, enable_fp_fusion=True
        )
        return out.sum(0) if shares > 1 else out[0]


def _summary(values: Tensor, weight: Tensor | None) -> Tensor:
    (rows, columns), pivot = values.shape, values[0].double()
    across = min(1 << (columns - 1).bit_length(), 32)
    down, groups = 1024 // across, _count(columns, across)
    span = _span(rows * groups, down, 2**30)
    out = pivot.new_empty(4, _count(rows, span), columns)
    with torch.cuda.device_of(values):
        common.summarise[out.shape[1], groups](
            *_strided(values),
            *_column(weight),
            rows,
            span,
            columns,
            pivot.contiguous(),
            out,
            down,
            across,
            enable_fp_fusion=True,
        )
    return merge_summaries(out, pivot)


def _strided(matrix: Tensor) -> tuple[Any, ...]:
    return matrix, *matrix.stride()


def _column(weight: Tensor | None) -> tuple[Tensor | None, int]:
    return weight, 0 if weight is None else weight.stride(0)


def _count(length: int, size: int) -> int:
    return -(-length // size)


def _span(work: int, step: int, most: int) -> int:
    """Rows per program, in whole steps, for this many rows times the programs that each row needs."""
    return min(_count(work, PROGRAMS * step) * step, most)
