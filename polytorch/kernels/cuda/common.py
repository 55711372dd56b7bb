"""What all kernels share: reading the user's matrices, the loss, and the summary of columns.

Rows past the end are read as the last row and given no weight, since any made-up value might overflow.
Loops with a bound that is known only at run time use `while`, which Triton's interpreter can run.
"""

import triton
import triton.language as tl

# One compilation serves every size, stride and alignment of the user's arrays.
kernel = triton.jit(
    do_not_specialize=[
        *("x", "x_row", "x_column", "y", "y_row", "y_column", "weight", "weight_row"),
        *("rows", "span", "targets", "inputs", "slots", "pure", "factors", "blocks"),
    ]
)


@triton.jit
def load_aim(aims: tl.tensor, huber: tl.tensor, target: tl.tensor) -> tl.tuple:
    """One target's centre and inverse scale, and its Huber threshold if there is one."""
    aim: tl.tuple = (tl.load(aims + 2 * target), tl.load(aims + 2 * target + 1))
    if huber is not None:
        aim += (tl.load(huber + target),)
    return aim


@triton.jit
def load_outcome(
    y: tl.tensor, y_row: tl.tensor, weight: tl.tensor, weight_row: tl.tensor, row: tl.tensor
) -> tl.tuple:
    """The rows' targets, and their weights if they have any."""
    outcome: tl.tuple = (tl.load(y + row * y_row),)
    if weight is not None:
        outcome += (tl.load(weight + row * weight_row),)
    return outcome


@triton.jit
def pull_and_lever(prediction: tl.tensor, outcome: tl.tuple, aim: tl.tuple, inside: tl.tensor) -> tl.tuple:
    """Half the derivative of each row's loss, and what to multiply that by to get the loss."""
    lever = prediction - ((outcome[0].to(tl.float64) - aim[0]) * aim[1]).to(prediction.dtype)
    pull = lever
    if len(aim) == 3:
        limit = aim[2].to(prediction.dtype)
        pull = tl.where(lever > limit, limit, tl.where(lever < -limit, -limit, lever))  # keeps a NaN
        lever = 2 * lever - pull
    if len(outcome) == 2:
        pull *= outcome[1].to(prediction.dtype)
    return tl.where(inside, pull, 0.0), lever


@triton.jit(do_not_specialize=["values", "weight", "weight_row", "rows", "span", "columns", "pivot"])
def summarise(
    values: tl.tensor,
    row_stride: tl.tensor,  # a stride of 1 is compiled in, so that loads coalesce along it
    column_stride: tl.tensor,
    weight: tl.tensor,
    weight_row: tl.int64,
    rows: tl.int64,
    span: tl.int64,
    columns: tl.int64,
    pivot: tl.tensor,
    out: tl.tensor,  # (4, programs, columns)
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`Kernels.summarise` of `span` rows and COLUMNS columns."""
    part = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    present = column < columns
    origin = tl.load(pivot + column, present, 0.0)[None, :]
    low = tl.full((ROWS, COLUMNS), float("inf"), values.dtype.element_ty)
    high = -low
    linear = tl.zeros((ROWS, COLUMNS), tl.float64)
    square = linear
    start = part * span
    stop = tl.minimum(start + span, rows)
    while start < stop:
        row = (start + tl.arange(0, ROWS))[:, None]
        inside = (row < stop) & present[None, :]
        value = tl.load(values + row * row_stride + column[None, :] * column_stride, inside, 0.0)
        low = tl.where(inside & (value < low), value, low)
        high = tl.where(inside & (value > high), value, high)
        offset = tl.where(inside, value.to(tl.float64) - origin, 0.0)
        weighted = offset
        if weight is not None:
            weighted = offset * tl.load(weight + row * weight_row, row < stop, 0.0)
        linear += weighted
        square += weighted * offset
        start += ROWS
    out += part * columns + column
    plane = tl.num_programs(0) * columns
    tl.store(out, tl.min(low, 0), present)
    tl.store(out + plane, tl.max(high, 0), present)
    tl.store(out + 2 * plane, tl.sum(linear, 0), present)
    tl.store(out + 3 * plane, tl.sum(square, 0), present)
