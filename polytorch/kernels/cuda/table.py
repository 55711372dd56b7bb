"""The kernels before and between the staircase's products. A chunk's table is (tiles, slots, TILE)."""

import triton
import triton.language as tl

from polytorch.kernels.cuda import layout
from polytorch.kernels.cuda.common import kernel, load_aim, load_outcome, pull_and_lever, rows_from

TILE = tl.constexpr(128)  # rows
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
    """ψ for one tile. Compiled with no implicit multiply-adds: `u - shift` rounds on its own.

    Inputs to be whitened wait in their first slots, and the last is done first, as no other needs it.
    """
    tile = tl.program_id(0).to(tl.int64)
    x += rows_from(tile * TILE, rows, tl.arange(0, TILE))[0] * x_row
    table += tile * slots * TILE + tl.arange(0, TILE)
    tl.store(table, 1.0)
    at = inputs * 0
    if mixing is not None:
        while at < inputs:
            tl.store(table + tl.load(plan + 2 * at + 1) * TILE, _standardised(x, x_column, plan, frame, at))
            at += 1
    at = inputs - 1
    while at >= 0:
        if mixing is None:
            u = _standardised(x, x_column, plan, frame, at).to(table.dtype.element_ty)
        else:
            tl.debug_barrier()
            u, earlier = tl.zeros((TILE,), table.dtype.element_ty), 0
            while earlier <= at:
                plain = tl.load(table + tl.load(plan + 2 * earlier + 1) * TILE)
                u = tl.fma(plain, tl.load(mixing + at * inputs + earlier), u)
                earlier += 1
            tl.debug_barrier()
        before, value = tl.full((TILE,), 0, u.dtype), tl.full((TILE,), 1, u.dtype)
        slot, stop = tl.load(plan + 2 * at + 1), tl.load(plan + 2 * at + 3)
        while slot < stop:
            step = recurrence + 2 * slot - 2
            before, value = value, tl.fma(u - tl.load(step), value, before * tl.load(step + 1))
            tl.store(table + slot * TILE, value)
            slot += 1
        at -= 1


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


@kernel
def take_pulls(
    y: tl.tensor,
    y_row: tl.int64,
    y_column: tl.int64,
    weight: tl.tensor,
    weight_row: tl.int64,
    aims: tl.tensor,
    huber: tl.tensor,
    rows: tl.int64,
    targets: tl.int32,
    predictions: tl.tensor,  # (targets, tiles · TILE)
    losses: tl.tensor,  # (parts, targets), in float64
    ROWS: tl.constexpr,
) -> None:
    """Turns ROWS predictions of one target into their pulls, and sums their loss."""
    target, start = (
        (tl.program_id(0) % targets).to(tl.int64),
        (tl.program_id(0) // targets).to(tl.int64) * ROWS,
    )
    row, inside = rows_from(start, rows, tl.arange(0, ROWS))
    length = tl.cdiv(rows, TILE) * TILE
    predictions += target * length + start + tl.arange(0, ROWS)
    outcome = load_outcome(y + target * y_column, y_row, weight, weight_row, row)
    prediction = tl.load(predictions, inside, 0.0)
    pull, lever = pull_and_lever(prediction, outcome, load_aim(aims, huber, target), inside)
    tl.store(predictions, pull, start + tl.arange(0, ROWS) < length)
    tl.store(losses + tl.program_id(0), tl.sum((pull * lever).to(tl.float64)))
