"""Kernels for many terms: the blocks of the staircase as small matrix products. See `layout.Blocks`.

The plan is data here, so one compilation serves every model. The table is (tiles, slots, TILE).
"""

import triton
import triton.language as tl

from polytorch.kernels.cuda import layout
from polytorch.kernels.cuda.common import kernel, load_aim, load_outcome, pull_and_lever

TILE = tl.constexpr(64)  # rows
DEPTH = tl.constexpr(32)  # of one matrix product
INNER, OUTER = tl.constexpr(layout.INNER), tl.constexpr(layout.OUTER)
PRODUCT_SLOTS = tl.constexpr(layout.PRODUCT_SLOTS)


@triton.jit
def _standardised(
    x: tl.tensor, x_column: tl.tensor, plan: tl.tensor, frame: tl.tensor, at: tl.tensor
) -> tl.tensor:
    value = tl.load(x + tl.load(plan + 2 * at).to(tl.int64) * x_column).to(tl.float64)
    return (value - tl.load(frame + 2 * at)) * tl.load(frame + 2 * at + 1)


@kernel
def tabulate_powers(
    x: tl.tensor,
    x_row: tl.int64,
    x_column: tl.int64,
    rows: tl.int64,
    inputs: tl.int32,
    plan: tl.tensor,  # (inputs + 1, 2): each input's column and first slot
    frame: tl.tensor,
    mixing: tl.tensor,
    recurrence: tl.tensor,
    table: tl.tensor,
    slots: tl.int32,
) -> None:
    """φ of one input for one tile. Compiled with no implicit multiply-adds: `u - shift` rounds on its own."""
    at, tile = tl.program_id(0) % inputs, (tl.program_id(0) // inputs).to(tl.int64)
    x += tl.minimum(tile * TILE + tl.arange(0, TILE), rows - 1) * x_row
    table += tile * slots * TILE + tl.arange(0, TILE)
    u = _standardised(x, x_column, plan, frame, at).to(table.dtype.element_ty)
    if mixing is not None:
        u *= tl.load(mixing + at * inputs + at)
        earlier = 0
        while earlier < at:
            plain = _standardised(x, x_column, plan, frame, earlier).to(u.dtype)
            u = tl.fma(plain, tl.load(mixing + at * inputs + earlier), u)
            earlier += 1
    before, value = tl.full((TILE,), 0, u.dtype), tl.full((TILE,), 1, u.dtype)
    if at == 0:
        tl.store(table, value)
    slot, stop = tl.load(plan + 2 * at + 1), tl.load(plan + 2 * at + 3)
    while slot < stop:
        step = recurrence + 3 * slot - 3
        before, value = value, tl.fma(u - tl.load(step), value, before * tl.load(step + 1))
        tl.store(table + slot * TILE, value * tl.load(step + 2))
        slot += 1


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
    slots: tl.int32,
    rows: tl.int64,
    targets: tl.int32,
    inner: tl.tensor,
    outer: tl.tensor,
    blocks: tl.int32,
    weights: tl.tensor,  # (targets, blocks, INNER, OUTER)
    out: tl.tensor,  # (shares, targets, rows)
) -> None:
    """One share of the blocks' part in one target's predictions for one tile."""
    target, tile = (tl.program_id(0) % targets).to(tl.int64), (tl.program_id(0) // targets).to(tl.int64)
    table += tile * slots * TILE + tl.arange(0, TILE)
    weights += (
        target * blocks * INNER * OUTER + tl.arange(0, DEPTH)[:, None] * OUTER + tl.arange(0, OUTER)[None, :]
    )
    total = tl.full((TILE, OUTER), 0, weights.dtype.element_ty)
    block = tl.program_id(1)
    while block < blocks:
        mixed = tl.full((TILE, OUTER), 0, total.dtype)
        for start in tl.static_range(0, INNER, DEPTH):
            inners = _halves(table, _offsets(inner + 2 * block * INNER + start + tl.arange(0, DEPTH), INNER))
            cells = tl.load(weights + (block * INNER + start) * OUTER)
            mixed = tl.dot(inners.T, cells, mixed, input_precision="ieee", out_dtype=total.dtype)
        total += mixed * _halves(table, _offsets(outer + 2 * block * OUTER + tl.arange(0, OUTER), OUTER)).T
        block += tl.num_programs(1)
    row = tile * TILE + tl.arange(0, TILE)
    tl.store(out + (tl.program_id(1) * targets + target) * rows + row, tl.sum(total, 1), row < rows)


@kernel
def accumulate(
    y: tl.tensor,
    y_row: tl.int64,
    y_column: tl.int64,
    weight: tl.tensor,
    weight_row: tl.int64,
    rows: tl.int64,
    span: tl.int64,
    targets: tl.int32,
    aims: tl.tensor,
    huber: tl.tensor,
    table: tl.tensor,
    slots: tl.int32,
    inner: tl.tensor,
    outer: tl.tensor,
    blocks: tl.int32,
    predictions: tl.tensor,  # (targets, rows)
    out: tl.tensor,  # (parts, targets, cells + 1), in float64
) -> None:
    """One block's sums over `span` rows, for one target. The first block sums the loss."""
    block, task = tl.program_id(0) % blocks, (tl.program_id(0) // blocks).to(tl.int64)
    target, start = task % targets, task // targets * span
    stop = tl.minimum(start + span, rows)
    aim = load_aim(aims, huber, target)
    inner_offsets = _offsets(inner + 2 * block * INNER + tl.arange(0, INNER), INNER)
    outer_offsets = _offsets(outer + 2 * block * OUTER + tl.arange(0, OUTER), OUTER)
    sums = tl.full((INNER, OUTER), 0, table.dtype.element_ty)
    loss = tl.full((DEPTH,), 0, sums.dtype)
    while start < stop:
        row = tl.minimum(start + tl.arange(0, DEPTH), stop - 1)
        outcome = load_outcome(y + target * y_column, y_row, weight, weight_row, row)
        prediction = tl.load(predictions + target * rows + row)
        pull, lever = pull_and_lever(prediction, outcome, aim, start + tl.arange(0, DEPTH) < stop)
        tile = (
            table
            + start // TILE * slots * TILE
            + start // DEPTH % (TILE // DEPTH) * DEPTH
            + tl.arange(0, DEPTH)
        )
        inners, outers = _halves(tile, inner_offsets), _halves(tile, outer_offsets) * pull[None, :]
        sums = tl.dot(inners, outers.T, sums, input_precision="ieee", out_dtype=sums.dtype)
        loss += pull * lever
        start += DEPTH
    out += task * (blocks * INNER * OUTER + 1)
    cell = (block * INNER + tl.arange(0, INNER)[:, None]) * OUTER + tl.arange(0, OUTER)[None, :]
    tl.store(out + cell, sums.to(tl.float64))
    if block == 0:
        tl.store(out + blocks * INNER * OUTER, tl.sum(loss.to(tl.float64)))
