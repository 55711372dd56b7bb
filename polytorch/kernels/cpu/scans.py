"""The compiled loops over raw values, which run before there is a model. They work as those in `tiles` do."""

from polytorch.kernels.cpu.caching import kernel
from polytorch.kernels.cpu.claims import claimed
from polytorch.kernels.cpu.reading import read_columns
from polytorch.kernels.cpu.runner import Array
from polytorch.kernels.cpu.simd import (
    accumulate,
    keep_highest,
    keep_lowest,
    lanes,
    lanes_beyond,
    load,
    lowest_bit,
)
from polytorch.kernels.cpu.steps import blank_unused, read_weights, whole_tile
from polytorch.kernels.fence import Fence


@kernel
def summarise(
    x: Array,
    y: Array,
    weight: Array,
    used: Array,
    pivot: Array,
    readers: tuple[tuple[Array, Array, Array], ...],
    out: Array,
    size: int,
    counter: Array,
    table: Array,
) -> None:
    """`out` is (chunks, 4 * columns, lanes): each lane keeps its own minimum, maximum and two sums."""
    columns, weight_slot = len(pivot), len(table) - 1
    (x_center, x_scale, x_slots), (y_center, y_scale, y_slots) = readers
    for first, stop in claimed(counter, size, len(x)):
        summary = out[first // size]
        for row in range(first, stop, lanes(table)):
            place = whole_tile(row, x, table)
            read_weights(weight, used, place, row - place[0], table, weight_slot)
            read_columns(x, place, x_center, x_scale, table, x_slots)
            read_columns(y, place, y_center, y_scale, table, y_slots)
            for column in range(columns):
                blank_unused(used, place, table, column, pivot[column])
                value = load(table, column)
                keep_lowest(summary, column, value)
                keep_highest(summary, columns + column, value)
                offset, weights = value - pivot[column], load(table, weight_slot)
                accumulate(summary, 2 * columns + column, offset, weights)
                accumulate(summary, 3 * columns + column, offset, offset * weights)


@kernel
def outside(
    x: Array,
    reader: tuple[Array, Array, Array],
    fence: Fence,
    out: Array,
    ends: Array,
    size: int,
    counter: Array,
    table: Array,
) -> None:
    """Each chunk lists its rows in `out`, from the position of its first row up to its entry in `ends`."""
    centers, scales, slots = reader
    for first, stop in claimed(counter, size, len(x)):
        end = first
        for row in range(first, stop, lanes(table)):
            place = whole_tile(row, x, table)
            read_columns(x, place, centers, scales, table, slots)
            found = 0
            for column in range(x.shape[1]):
                beyond = -1 if fence.starts[column] < fence.starts[column + 1] else 0
                for at in range(fence.starts[column], fence.starts[column + 1]):
                    beyond &= lanes_beyond(load(table, column), fence.low[at], fence.high[at])
                found |= beyond
            found &= -1 << row - place[0]
            while found:
                lane = lowest_bit(found)
                out[end], end, found = place[0] + lane, end + 1, found ^ 1 << lane
        ends[first // size] = end
