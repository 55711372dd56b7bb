"""The compiled loops. Each works on one tile of rows at a time, through a table that stays in the cache.

Threads run the same kernel and claim chunks of rows from a shared counter. Every chunk has its own slot
for sums, so the result does not depend on which thread took which.
"""

from typing import Any

from polytorch.kernels.cpu.caching import kernel
from polytorch.kernels.cpu.claims import claimed
from polytorch.kernels.cpu.layout import Layout, Numbers
from polytorch.kernels.cpu.reading import read_columns
from polytorch.kernels.cpu.runner import Array
from polytorch.kernels.cpu.simd import (
    BLOCK,
    REGISTER_BYTES,
    TILE_BYTES,
    accumulate,
    accumulate_block,
    any_beyond,
    fma,
    if_within,
    keep_highest,
    keep_lowest,
    lanes,
    load,
    root,
    store,
    write,
    zeros,
)
from polytorch.kernels.cpu.steps import (
    add_terms,
    ahead,
    blank_inputs,
    expand,
    flush,
    helper,
    predict,
    read_target,
    read_weights,
    whole_tile,
)
from polytorch.kernels.cpu.unrolled import accumulate_unrolled
from polytorch.kernels.stripes import Stripes

# A lane adds up at most 128 values before they go into a longer sum, which limits the rounding of float32.
SUM_ROWS, UNROLLED_SPAN = 16 * TILE_BYTES, 32 * REGISTER_BYTES


@kernel
def evaluate(
    x: Array,
    layout: Layout,
    numbers: Numbers,
    weights: Array,
    squared: bool,
    watch: tuple[Array, int, Array],
    out: Array,
    size: int,
    counter: Array,
    table: Array,
) -> None:
    """Each target's predictions or, if `squared`, the sum of their squares.

    `watch` has a scaled box, the rows in a block, and a flag for each block that a row outside the box sets.
    """
    box, block_rows, doubtful = watch
    for first, stop in claimed(counter, size, len(x)):
        for row in range(first, stop, lanes(table)):
            place = whole_tile(row, x, table)
            read_columns(x, place, numbers.center, numbers.scale, table, layout.first_slots)
            for i in range(len(box) if len(box) and not doubtful[row // block_rows] else 0):
                if any_beyond(load(table, layout.powers[i, 0]), box[i, 0], box[i, 1]):
                    doubtful[row // block_rows] = True
            expand(layout, numbers, table)
            squares = zeros(table)
            for target in range(len(weights)):
                prediction = predict(layout, weights, target, table)
                if squared:
                    squares = fma(prediction, prediction, squares)
                else:
                    write(out, target, place[0], prediction)
            if squared:
                write(out, 0, place[0], squares)


@kernel
def design(
    x: Array,
    roots: Array,
    used: Array,
    layout: Layout,
    numbers: Numbers,
    gains: Array,
    out: Array,
    size: int,
    counter: Array,
    table: Array,
) -> None:
    root_slot = len(table) - 1
    for first, stop in claimed(counter, size, len(x)):
        for row in range(first, stop, lanes(table)):
            place = whole_tile(row, x, table)
            read_columns(x, place, numbers.center, numbers.scale, table, layout.first_slots)
            expand(layout, numbers, table)
            read_weights(roots, used, place, 0, table, root_slot)
            scale = load(table, root_slot)
            for term in range(len(gains)):
                product = load(table, layout.pairs[term, 0]) * load(table, layout.pairs[term, 1])
                write(out, term, place[0], product * gains[term] * scale)


@kernel
def gradient(
    x: Array,
    y: Array,
    weight: Array,
    used: Array,
    layout: Layout,
    numbers: Numbers,
    weights: Array,
    huber: Array,
    out: Array,
    figures: Array,
    unscaled: tuple[Array, Array],
    size: int,
    counter: Array,
    table: Array,
    sums: Array,
) -> None:
    """Unless it is empty, `figures` takes in each chunk's lowest and highest inputs, and the sums of the
    scaled targets and of their squares. `unscaled` has the centres and scales that change nothing.
    """
    inputs, target_slot, weight_slot = x.shape[1], len(table) - 2, len(table) - 1
    for first, stop in claimed(counter, size, len(x)):
        first_figure = first // size * figures.shape[1]
        for row in range(first, stop, lanes(table)):
            place = whole_tile(row, x, table)
            centers, scales = unscaled if len(figures) else (numbers.center, numbers.scale)
            read_columns(x, place, centers, scales, table, layout.first_slots)
            for column in range(inputs if len(figures) else 0):
                slot, kind = layout.first_slots[column], table.dtype.type
                value = load(table, slot)
                keep_lowest(figures, first_figure + column, value)
                keep_highest(figures, first_figure + inputs + column, value)
                store(table, slot, (value - kind(numbers.center[column])) * kind(numbers.scale[column]))
            blank_inputs(used, place, layout, table)
            expand(layout, numbers, table)
            read_weights(weight, used, place, row - place[0], table, weight_slot)
            for target in range(len(weights)):
                read_target(y, used, place, target, numbers, table, target_slot)
                if len(figures):
                    value, at = load(table, target_slot), first_figure + 2 * inputs + target
                    accumulate(figures, at, value, load(table, weight_slot))
                    accumulate(figures, at + len(weights), value, value * load(table, weight_slot))
                residual = predict(layout, weights, target, table) - load(table, target_slot)
                pull = residual
                if len(huber):
                    pull = max(min(residual, huber[target]), -huber[target])
                    residual = residual + residual - pull
                pull = pull * load(table, weight_slot)
                cell = target * (layout.cell_count + 1)
                accumulate(sums, cell, pull, residual)
                add_terms(layout, pull, table, sums, cell + 1)
            if (row - first) % SUM_ROWS == SUM_ROWS - lanes(table):
                flush(sums, out, first // size)
        flush(sums, out, first // size)


@kernel
def narrow_gradient(
    x: Array,
    y: Array,
    weight: Array,
    used: Array,
    model: tuple[Any, ...],
    weights: tuple[float, ...],
    out: Array,
    figures: Array | None,
    size: int,
    counter: Array,
    sums: Array,
) -> None:
    for first, stop in claimed(counter, size, len(x)):
        for row in range(first, stop, UNROLLED_SPAN):
            end = min(row + UNROLLED_SPAN, stop)
            accumulate_unrolled(sums, (x, y, weight), used, row, end, model, weights, figures, first // size)
        flush(sums, out, first // size)


@helper
def _striped(stripes: Stripes, position: int) -> int:
    return stripes.starts[position // stripes.length] + position % stripes.length


@kernel
def products(
    x: Array,
    y: Array,
    weight: Array,
    used: Array,
    layout: Layout,
    numbers: Numbers,
    stripes: Stripes,
    box: Array,
    out: Array,
    size: int,
    counter: Array,
    table: Array,
    sums: Array,
) -> None:
    """The products of terms and targets, as a triangle of blocks and without gains. `box` is scaled."""
    pairs, weight_slot, first_slot = layout.pairs, layout.slots, layout.slots + 1
    for first, stop in claimed(counter, size, len(stripes.starts) * stripes.length):
        for position in range(first, stop, lanes(table)):
            row = _striped(stripes, position)
            place = whole_tile(row, x, table)[0], _striped(stripes, min(position + ahead(x), stop - 1))
            read_columns(x, place, numbers.center, numbers.scale, table, layout.first_slots)
            blank_inputs(used, place, layout, table)
            read_weights(weight, used, place, row - place[0], table, weight_slot)
            scale = root(load(table, weight_slot)) if len(weight) else load(table, weight_slot)
            for i in range(len(box)):
                u, low, high = load(table, layout.powers[i, 0]), box[i, 0], box[i, 1]
                scale = if_within(u, low, high, scale)
                store(table, layout.powers[i, 0], max(min(u, high), low))  # or its powers might overflow
            expand(layout, numbers, table)
            for term in range(len(pairs)):
                store(
                    table,
                    first_slot + term,
                    load(table, pairs[term, 0]) * load(table, pairs[term, 1]) * scale,
                )
            for target in range(y.shape[1]):
                slot = first_slot + len(pairs) + target
                read_target(y, used, place, target, numbers, table, slot)
                store(table, slot, load(table, slot) * scale)
            cell = 0
            for down in range(first_slot, len(table), BLOCK):
                for across in range(first_slot, down + 1, BLOCK):
                    accumulate_block(sums, cell, table, down, across)
                    cell += BLOCK**2
            if (position - first) % SUM_ROWS == SUM_ROWS - lanes(table):
                flush(sums, out, first // size)
        flush(sums, out, first // size)
