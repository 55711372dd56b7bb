"""`Kernels.summarise` for one matrix."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from polytorch.kernels.cuda.common import rows_from
from polytorch.kernels.cuda.method import column, span_for, strided
from polytorch.kernels.reference import merge_summaries

TILE_VALUES, STEPS = 256, 8


def summary(values: Tensor, weight: Tensor | None, pivot: Tensor) -> Tensor:
    rows, columns = values.shape
    across = min(triton.next_power_of_2(columns), 32)
    down, groups = TILE_VALUES // across, cdiv(columns, across)
    span = span_for(rows * groups, down * STEPS, 2**30)
    out = pivot.new_empty(4, cdiv(rows, span), columns)
    with torch.cuda.device_of(values):
        summarise[out.shape[1], groups](
            *strided(values), *column(weight), rows, span, columns, pivot.contiguous(), out,
            down, across, STEPS, enable_fp_fusion=True,
        )  # fmt: skip
    return merge_summaries(out, pivot)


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
    STEPS: tl.constexpr,
) -> None:
    """Of `span` rows and COLUMNS columns. STEPS tiles are loaded before any is worked on."""
    part = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    present = column < columns
    origin = tl.load(pivot + column, present, 0.0)[None, :]
    values += column[None, :] * column_stride
    low = tl.full((ROWS, COLUMNS), float("inf"), values.dtype.element_ty)
    high = -low
    linear = tl.zeros((ROWS, COLUMNS), tl.float64)
    square = linear
    start = part * span
    stop = tl.minimum(start + span, rows)
    while start < stop:
        loaded: tl.tuple = ()
        for step in tl.static_range(STEPS):
            offset = step * ROWS + tl.arange(0, ROWS)[:, None]
            row, inside = start + offset, rows_from(start, stop, offset)[1]
            value = tl.load(values + row * row_stride, inside & present[None, :], 0.0)
            loaded += (
                (
                    value,
                    inside,
                    inside if weight is None else tl.load(weight + row * weight_row, inside, 0.0),
                ),
            )
        for step in tl.static_range(STEPS):
            value, inside, factor = loaded[step]
            low = tl.where(inside & (value < low), value, low)
            high = tl.where(inside & (value > high), value, high)
            distance = tl.where(inside, value.to(tl.float64) - origin, 0.0)
            weighted = distance if weight is None else distance * factor
            linear += weighted
            square += weighted * distance
        start += STEPS * ROWS
    out += part * columns + column
    plane = tl.num_programs(0) * columns
    tl.store(out, tl.min(low, 0), present)
    tl.store(out + plane, tl.max(high, 0), present)
    tl.store(out + 2 * plane, tl.sum(linear, 0), present)
    tl.store(out + 3 * plane, tl.sum(square, 0), present)
