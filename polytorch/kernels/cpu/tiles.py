"""The compiled loops. Each works on one tile of rows at a time, through a table that stays in the cache.

Threads run the same kernel and claim chunks of rows from a shared counter. Every chunk has its own slot
for sums, so the result does not depend on which thread took which.
"""

from typing import Any

from numba.extending import register_jitable

from polytorch.kernels.cpu.caching import OPTIONS, kernel
from polytorch.kernels.cpu.layout import Layout, Numbers
from polytorch.kernels.cpu.reading import read, read_columns
from polytorch.kernels.cpu.runner import Array
from polytorch.kernels.cpu.simd import (
    accumulate,
    claim,
    fma,
    keep_highest,
    keep_lowest,
    lanes,
    load,
    store,
    write,
    zeros,
)
from polytorch.kernels.cpu.unrolled import accumulate_curve

CURVE_SPAN = 2048  # rows to a partial sum, which limits its rounding

helper = register_jitable(**OPTIONS, forceinline=True)


@helper
def _claim_rows(counter: Array, size: int, rows: int) -> tuple[int, int]:
    first = claim(counter) * size
    return first, first + size if first + size < rows else rows


@helper
def _whole_tile(row: int, rows: int, table: Array) -> int:
    """Where the tile for `row` starts. The last one moves back over its neighbour, so none is partial."""
    return row if row + lanes(table) <= rows else rows - lanes(table)


@helper
def _read_weights(weight: Array, start: int, repeats: int, table: Array, slot: int) -> None:
    """The tile's row weights, zero for repeated rows. With no weights the slot keeps its initial ones."""
    if len(weight):
        read(weight, start, 0, 0.0, 1.0, table, slot)
    for lane in range(repeats):
        table[slot, lane] = 0


@helper
def _read_target(y: Array, start: int, target: int, numbers: Numbers, table: Array, slot: int) -> None:
    if y.shape[1]:
        read(y, start, target, numbers.target_center[target], 1 / numbers.target_scale[target], table, slot)
    else:
        store(table, slot, zeros(table))


@helper
def _fill(x: Array, start: int, layout: Layout, numbers: Numbers, table: Array) -> None:
    """Both halves' terms for one tile, without their gains."""
    powers = layout.powers
    read_columns(x, start, numbers.center, numbers.scale, table, layout.first_slots)
    for i in range(len(numbers.mixing) - 1, -1, -1):  # last first, as each needs the earlier ones unmixed
        u = zeros(table)
        for j in range(i + 1):
            u = fma(load(table, powers[j, 0]), numbers.mixing[i, j], u)
        store(table, powers[i, 0], u)
    for i in range(len(powers)):
        u = load(table, powers[i, 0])
        previous, current = load(table, 0), u - numbers.shift[i, 0]
        store(table, powers[i, 0], current)
        for k in range(1, layout.limits[i]):
            previous, current = (
                current,
                fma(u - numbers.shift[i, k], current, previous * -numbers.coupling[i, k]),
            )
            store(table, powers[i, k], current)
    products = layout.products
    for i in range(len(products)):
        store(table, products[i, 0], load(table, products[i, 1]) * load(table, products[i, 2]))


@helper
def _predict(strips: Array, weights: Array, target: int, table: Array) -> Any:
    prediction = zeros(table)
    cell = 0
    for strip in range(len(strips)):
        partial = zeros(table)
        for inner in range(strips[strip, 1], strips[strip, 2]):
            partial = fma(load(table, inner), weights[target, cell], partial)
            cell += 1
        prediction = fma(load(table, strips[strip, 0]), partial, prediction)
    return prediction


@helper
def _flush(sums: Array, out: Array, chunk: int) -> None:
    """Add up each cell's lanes in float64, and clear them for the next chunk."""
    for cell in range(len(sums)):
        total = 0.0
        for lane in range(sums.shape[1]):
            total += sums[cell, lane]
            sums[cell, lane] = 0
        out[chunk, cell] = total


@kernel
def evaluate(
    x: Array,
    layout: Layout,
    numbers: Numbers,
    weights: Array,
    squared: bool,
    out: Array,
    size: int,
    counter: Array,
    table: Array,
) -> None:
    """Each target's predictions or, if `squared`, the sum of their squares."""
    while True:
        first, stop = _claim_rows(counter, size, len(x))
        if first >= stop:
            return
        for row in range(first, stop, lanes(table)):
            start = _whole_tile(row, len(x), table)
            _fill(x, start, layout, numbers, table)
            squares = zeros(table)
            for target in range(len(weights)):
                prediction = _predict(layout.strips, weights, target, table)
                if squared:
                    squares = fma(prediction, prediction, squares)
                else:
                    write(out, target, start, prediction)
            if squared:
                write(out, 0, start, squares)


@kernel
def design(
    x: Array,
    root: Array,
    layout: Layout,
    numbers: Numbers,
    gains: Array,
    out: Array,
    size: int,
    counter: Array,
    table: Array,
) -> None:
    root_slot = len(table) - 1
    while True:
        first, stop = _claim_rows(counter, size, len(x))
        if first >= stop:
            return
        for row in range(first, stop, lanes(table)):
            start = _whole_tile(row, len(x), table)
            _fill(x, start, layout, numbers, table)
            _read_weights(root, start, 0, table, root_slot)
            scale = load(table, root_slot)
            for term in range(len(gains)):
                product = load(table, layout.pairs[term, 0]) * load(table, layout.pairs[term, 1])
                write(out, term, start, product * gains[term] * scale)


@kernel
def gradient(
    x: Array,
    y: Array,
    weight: Array,
    layout: Layout,
    numbers: Numbers,
    weights: Array,
    huber: Array,
    out: Array,
    size: int,
    counter: Array,
    table: Array,
    sums: Array,
) -> None:
    strips = layout.strips
    target_slot, weight_slot = len(table) - 2, len(table) - 1
    while True:
        first, stop = _claim_rows(counter, size, len(x))
        if first >= stop:
            return
        for row in range(first, stop, lanes(table)):
            start = _whole_tile(row, len(x), table)
            _fill(x, start, layout, numbers, table)
            _read_weights(weight, start, row - start, table, weight_slot)
            cell = 0
            for target in range(len(weights)):
                _read_target(y, start, target, numbers, table, target_slot)
                residual = _predict(strips, weights, target, table) - load(table, target_slot)
                pull = residual
                if len(huber):
                    pull = max(min(residual, huber[target]), -huber[target])
                    residual = residual + residual - pull
                pull = pull * load(table, weight_slot)
                accumulate(sums, cell, pull, residual)
                cell += 1
                for strip in range(len(strips)):
                    scaled = pull * load(table, strips[strip, 0])
                    for inner in range(strips[strip, 1], strips[strip, 2]):
                        accumulate(sums, cell, scaled, load(table, inner))
                        cell += 1
        _flush(sums, out, first // size)


@kernel
def curve_gradient(
    x: Array,
    y: Array,
    weight: Array,
    scaling: tuple[Any, ...],
    numbers: tuple[Any, ...],
    out: Array,
    figures: Array | None,
    size: int,
    counter: Array,
    sums: Array,
) -> None:
    while True:
        first, stop = _claim_rows(counter, size, len(x))
        if first >= stop:
            return
        for row in range(first, stop, CURVE_SPAN):
            end = min(row + CURVE_SPAN, stop)
            accumulate_curve(sums, (x, y, weight), scaling, row, end, numbers, figures, first // size)
        _flush(sums, out, first // size)


@kernel
def summarise(
    x: Array,
    y: Array,
    weight: Array,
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
    while True:
        first, stop = _claim_rows(counter, size, len(x))
        if first >= stop:
            return
        summary = out[first // size]
        for row in range(first, stop, lanes(table)):
            start = _whole_tile(row, len(x), table)
            _read_weights(weight, start, row - start, table, weight_slot)
            read_columns(x, start, x_center, x_scale, table, x_slots)
            read_columns(y, start, y_center, y_scale, table, y_slots)
            for column in range(columns):
                value = load(table, column)
                keep_lowest(summary, column, value)
                keep_highest(summary, columns + column, value)
                offset, weights = value - pivot[column], load(table, weight_slot)
                accumulate(summary, 2 * columns + column, offset, weights)
                accumulate(summary, 3 * columns + column, offset, offset * weights)
