"""Any plan of terms, as small matrix products: see `layout.Blocks`. One compilation serves every model."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from polytorch.kernels.basis import Basis
from polytorch.kernels.cuda import layout
from polytorch.kernels.cuda.common import kernel
from polytorch.kernels.cuda.layout import Numbers, cut_blocks
from polytorch.kernels.cuda.method import count, span_for
from polytorch.kernels.cuda.table import TILE, Tabulated

ROWS, DEPTH = tl.constexpr(64), tl.constexpr(32)  # to predict at once, and of one matrix product
INNER, OUTER = tl.constexpr(layout.INNER), tl.constexpr(layout.OUTER)
PRODUCT_SLOTS = tl.constexpr(layout.PRODUCT_SLOTS)
LONGEST_SPAN = 1024
SHARING_PROGRAMS = 4096


class Staircase(Tabulated):
    def __init__(self, basis: Basis, numbers: Numbers, dtype: torch.dtype) -> None:
        blocks = cut_blocks(basis.terms)
        super().__init__(basis, numbers, dtype, blocks.cells, len(blocks.inner) * INNER.value * OUTER.value)
        self._products, inner, outer = map(self.upload, blocks[:3])
        self._pure, self.slots = self.slots, self.slots + blocks.products.shape[1]
        self._blocks = (self.slots, inner, outer, len(inner))

    def row_bytes(self, targets: int) -> float:
        return (self.slots + targets) * self.dtype.itemsize + 8 * targets * self.cell_count / LONGEST_SPAN

    def tabulate(self, x: Tensor) -> Tensor:
        table = super().tabulate(x)
        if parts := self._products.shape[1] // PRODUCT_SLOTS.value:
            tabulate_products[(len(table) * parts,)](
                self._products, len(self._products), table, self.slots, self._pure, enable_fp_fusion=True
            )
        return table

    def predict_from(self, table: Tensor, cells: Tensor) -> Tensor:
        rows = len(table) * TILE.value
        tasks = rows // ROWS.value * len(cells)
        shares = min(max(SHARING_PROGRAMS // tasks, 1), self._blocks[-1])  # so that few rows fill the card
        out = cells.new_empty(shares, len(cells), rows)
        predict[tasks, shares](table, rows, len(cells), *self._blocks, cells, out, enable_fp_fusion=True)
        return out.sum(0) if shares > 1 else out[0]

    def sum_terms(self, table: Tensor, pulls: Tensor) -> Tensor:
        (targets, rows), tasks = pulls.shape, len(pulls) * self._blocks[-1]
        span = span_for(rows * tasks, TILE.value, LONGEST_SPAN)
        out = self.aims.new_empty(count(rows, span), targets, self.cell_count)
        accumulate[(len(out) * tasks,)](
            table, rows, span, targets, *self._blocks, pulls, out, enable_fp_fusion=True
        )
        return out.sum(0)


@kernel
def tabulate_products(
    products: tl.tensor, factors: tl.int32, table: tl.tensor, slots: tl.int32, pure: tl.int32
) -> None:
    """Some of one tile's slots that are products of several inputs' powers."""
    parts = (slots - pure) // PRODUCT_SLOTS
    slot = tl.program_id(0) % parts * PRODUCT_SLOTS + tl.arange(0, PRODUCT_SLOTS)[:, None]
    table += (tl.program_id(0) // parts).to(tl.int64) * slots * TILE + tl.arange(0, TILE)[None, :]
    value = tl.load(table + tl.load(products + slot) * TILE)
    factor = 1
    while factor < factors:
        value *= tl.load(table + tl.load(products + factor * (slots - pure) + slot) * TILE)
        factor += 1
    tl.store(table + (pure + slot) * TILE, value)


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
