"""Any plan of terms, as small matrix products: see `layout.Blocks`. One compilation serves every model."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from polytorch.kernels.basis import Basis
from polytorch.kernels.cuda import layout
from polytorch.kernels.cuda.common import kernel
from polytorch.kernels.cuda.layout import PRODUCT_SLOTS, Numbers, cut_blocks
from polytorch.kernels.cuda.method import PROGRAMS, Method, span_for, strided
from polytorch.kernels.cuda.table import TILE, tabulate_powers, tabulate_products, take_pulls
from polytorch.kernels.rows import Rows

ROWS, DEPTH = tl.constexpr(64), tl.constexpr(32)  # to predict at once, and of one matrix product
INNER, OUTER = tl.constexpr(layout.INNER), tl.constexpr(layout.OUTER)
LONGEST_SPAN, PULLED_ROWS = 1024, 1024


class Staircase(Method):
    """Tabulates a chunk's factors, and then predicts and sums block by block on the matrix units."""

    def __init__(self, basis: Basis, numbers: Numbers, dtype: torch.dtype) -> None:
        blocks = cut_blocks(basis.terms)
        super().__init__(basis, numbers, dtype, blocks.cells, len(blocks.inner) * INNER.value * OUTER.value)
        starts = np.cumsum([1, *self.powers.limits]).tolist()
        self._inputs = self.upload(np.array([[*self.powers.columns, 0], starts], np.int32).T)
        self._products, inner, outer = map(self.upload, blocks[:3])
        self._pure, self._slots = starts[-1], starts[-1] + blocks.products.shape[1]
        self._blocks = (self._slots, inner, outer, len(inner))

    def row_bytes(self, targets: int) -> float:
        return (self._slots + targets) * self.dtype.itemsize + 8 * targets * self.cell_count / LONGEST_SPAN

    def predict(self, x: Tensor, cells: Tensor) -> Tensor:
        return self._predict(self._tabulate(x), cells)[:, : len(x)]

    def accumulate(self, rows: Rows, cells: Tensor, huber: Tensor | None) -> Tensor:
        table = self._tabulate(rows.x)
        pulls = self._predict(table, cells)
        targets, length = pulls.shape
        losses = self.aims.new_empty(cdiv(length, PULLED_ROWS), targets, 1)
        take_pulls[(losses.numel(),)](
            *self.outcomes(rows, targets, huber), len(rows), targets, pulls, losses, PULLED_ROWS,
            enable_fp_fusion=False,
        )  # fmt: skip
        tasks = targets * self._blocks[-1]
        span = span_for(length * tasks, TILE.value, LONGEST_SPAN)
        sums = self.aims.new_empty(cdiv(length, span), targets, self.cell_count)
        accumulate[(len(sums) * tasks,)](
            table, length, span, targets, *self._blocks, pulls, sums, enable_fp_fusion=True
        )
        return torch.cat([sums.sum(0), losses.sum(0)], dim=1)

    def _tabulate(self, x: Tensor) -> Tensor:
        table = x.new_empty(cdiv(len(x), TILE.value), self._slots, TILE.value, dtype=self.dtype)
        tabulate_powers[(len(table),)](
            *strided(x), len(x), len(self._inputs) - 1, self._inputs, *self.numbers, table, self._slots,
            enable_fp_fusion=False,
        )  # fmt: skip
        if parts := self._products.shape[1] // PRODUCT_SLOTS:
            tabulate_products[(len(table) * parts,)](
                self._products, len(self._products), table, self._slots, self._pure, enable_fp_fusion=True
            )
        return table

    def _predict(self, table: Tensor, cells: Tensor) -> Tensor:
        """(targets, tiles · TILE)."""
        rows = len(table) * TILE.value
        tasks = rows // ROWS.value * len(cells)
        shares = min(max(PROGRAMS // tasks, 1), self._blocks[-1])  # so that few rows fill the card
        out = cells.new_empty(shares, len(cells), rows)
        predict[tasks, shares](table, rows, len(cells), *self._blocks, cells, out, enable_fp_fusion=True)
        return out.sum(0) if shares > 1 else out[0]


@triton.jit
def _offsets(pairs: tl.tensor, SECOND: tl.constexpr) -> tl.tuple:
    """Where in a tile the two slots of each half are."""
    return tl.load(pairs[:, None]) * TILE, tl.load(pairs[:, None] + SECOND) * TILE


@triton.jit
def _halves(tile: tl.tensor, offsets: tl.tuple) -> tl.tensor:
    """(halves, rows), from pointers to the rows' first slots."""
    halves = tl.load(tile[None, :] + offsets[0]) * tl.load(tile[None, :] + offsets[1])
    # This changes nothing, but without it the compiler sends both factors through shared memory.
    return tl.where(tl.program_id(0) >= 0, halves, 0.0)


@kernel
def predict(
    table: tl.tensor,
    rows: tl.int64,
    targets: tl.int32,
    slots: tl.int32,
    inner: tl.tensor,
    outer: tl.tensor,
    blocks: tl.int32,
    weights: tl.tensor,  # (targets, blocks, INNER, OUTER)
    out: tl.tensor,  # (shares, targets, rows)
) -> None:
    """One share of the blocks' part in one target's predictions for ROWS rows."""
    target, part = (tl.program_id(0) % targets).to(tl.int64), (tl.program_id(0) // targets).to(tl.int64)
    table += part * ROWS // TILE * slots * TILE + part % (TILE // ROWS) * ROWS + tl.arange(0, ROWS)
    weights += (
        target * blocks * INNER * OUTER + tl.arange(0, DEPTH)[:, None] * OUTER + tl.arange(0, OUTER)[None, :]
    )
    total = tl.full((ROWS, OUTER), 0, weights.dtype.element_ty)
    block = tl.program_id(1)
    while block < blocks:
        mixed = tl.full((ROWS, OUTER), 0, total.dtype)
        for start in tl.static_range(0, INNER, DEPTH):
            inners = _halves(table, _offsets(inner + 2 * block * INNER + start + tl.arange(0, DEPTH), INNER))
            cells = tl.load(weights + (block * INNER + start) * OUTER)
            mixed = tl.dot(inners.T, cells, mixed, input_precision="ieee", out_dtype=total.dtype)
        total += mixed * _halves(table, _offsets(outer + 2 * block * OUTER + tl.arange(0, OUTER), OUTER)).T
        block += tl.num_programs(1)
    out += (tl.program_id(1) * targets + target) * rows + part * ROWS
    tl.store(out + tl.arange(0, ROWS), tl.sum(total, 1))


@kernel
def accumulate(
    table: tl.tensor,
    rows: tl.int64,
    span: tl.int64,
    targets: tl.int32,
    slots: tl.int32,
    inner: tl.tensor,
    outer: tl.tensor,
    blocks: tl.int32,
    pulls: tl.tensor,  # (targets, rows)
    out: tl.tensor,  # (parts, targets, cells), in float64
) -> None:
    """One block's sums over `span` rows, for one target."""
    block, task = tl.program_id(0) % blocks, (tl.program_id(0) // blocks).to(tl.int64)
    pulls += task % targets * rows + tl.arange(0, DEPTH)
    start = task // targets * span
    stop = tl.minimum(start + span, rows)
    inner_offsets = _offsets(inner + 2 * block * INNER + tl.arange(0, INNER), INNER)
    outer_offsets = _offsets(outer + 2 * block * OUTER + tl.arange(0, OUTER), OUTER)
    sums = tl.full((INNER, OUTER), 0, table.dtype.element_ty)
    while start < stop:
        tile = table + start // TILE * slots * TILE + start // DEPTH % (TILE // DEPTH) * DEPTH
        tile += tl.arange(0, DEPTH)
        outers = _halves(tile, outer_offsets) * tl.load(pulls + start)[None, :]
        sums = tl.dot(
            _halves(tile, inner_offsets), outers.T, sums, input_precision="ieee", out_dtype=sums.dtype
        )
        start += DEPTH
    cell = (block * INNER + tl.arange(0, INNER)[:, None]) * OUTER + tl.arange(0, OUTER)[None, :]
    tl.store(out + task * blocks * INNER * OUTER + cell, sums.to(tl.float64))
