"""The steps that the compiled loops share. Each is inlined where it is used."""

from typing import Any

from numba.extending import register_jitable

from polytorch.kernels.cpu.caching import OPTIONS
from polytorch.kernels.cpu.layout import Layout, Numbers
from polytorch.kernels.cpu.reading import read
from polytorch.kernels.cpu.runner import Array
from polytorch.kernels.cpu.simd import accumulate, drain, entry, fma, if_used, lanes, load, store, zeros

Place = tuple[int, int]  # where a tile starts, and where one that is to be prefetched does
helper = register_jitable(**OPTIONS, forceinline=True)


@helper
def ahead(x: Array) -> int:
    """How many rows to prefetch by. Any further, and the columns push one another out of the cache."""
    return 256 if x.shape[1] <= 4 else 128


@helper
def whole_tile(row: int, x: Array, table: Array) -> Place:
    """Where the tile for `row` starts. The last one moves back over its neighbour, so none is partial."""
    return row if row + lanes(table) <= len(x) else len(x) - lanes(table), row + ahead(x)


@helper
def blank_unused(used: Array, place: Place, table: Array, slot: int, blank: float) -> None:
    """A weight of zero would not cancel a NaN. `used` is empty where every row is."""
    if len(used):
        store(table, slot, if_used(used, place[0], load(table, slot), blank))


@helper
def blank_inputs(used: Array, place: Place, layout: Layout, table: Array) -> None:
    for i in range(len(layout.powers) if len(used) else 0):
        blank_unused(used, place, table, layout.powers[i, 0], 0.0)


@helper
def read_weights(weight: Array, used: Array, place: Place, repeats: int, table: Array, slot: int) -> None:
    """The tile's row weights, zero for unused and repeated rows. The slot starts out with ones."""
    if len(weight):
        read(weight, place, 0, 0.0, 1.0, table, slot)
    elif len(used):
        store(table, slot, zeros(table) + table.dtype.type(1))
    blank_unused(used, place, table, slot, 0.0)
    for lane in range(repeats):
        table[slot, lane] = 0


@helper
def read_target(
    y: Array, used: Array, place: Place, target: int, numbers: Numbers, table: Array, slot: int
) -> None:
    if y.shape[1]:
        read(y, place, target, numbers.target_center[target], 1 / numbers.target_scale[target], table, slot)
        blank_unused(used, place, table, slot, 0.0)
    else:
        store(table, slot, zeros(table))


@helper
def expand(layout: Layout, numbers: Numbers, table: Array) -> None:
    """Both halves' terms without their gains, from the scaled inputs in the slots of their first powers."""
    powers = layout.powers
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
                fma(u - numbers.shift[i, k], current, previous * numbers.coupling[i, k]),
            )
            store(table, powers[i, k], current)
    products = layout.products
    for i in range(len(products)):
        store(table, products[i, 0], load(table, products[i, 1]) * load(table, products[i, 2]))


@helper
def predict(layout: Layout, weights: Array, target: int, table: Array) -> Any:
    strips, twins, cell = layout.strips, layout.twins, target * layout.cell_count
    prediction = zeros(table)
    for strip in range(len(strips)):
        partial = zeros(table)
        for inner in range(strips[strip, 1], strips[strip, 2]):
            partial = fma(load(table, inner), entry(weights, cell), partial)
            cell += 1
        prediction = fma(load(table, strips[strip, 0]), partial, prediction)
    for twin in range(len(twins)):
        one = other = zeros(table)
        for inner in range(twins[twin, 2], twins[twin, 3]):
            value = load(table, inner)
            one, other = fma(value, entry(weights, cell), one), fma(value, entry(weights, cell + 1), other)
            cell += 2
        prediction = fma(load(table, twins[twin, 0]), one, prediction)
        prediction = fma(load(table, twins[twin, 1]), other, prediction)
    return prediction


@helper
def add_terms(layout: Layout, pull: Any, table: Array, sums: Array, cell: int) -> None:
    """Add each cell's term times `pull` to the sums, from this one on."""
    strips, twins = layout.strips, layout.twins
    for strip in range(len(strips)):
        scaled = pull * load(table, strips[strip, 0])
        for inner in range(strips[strip, 1], strips[strip, 2]):
            accumulate(sums, cell, scaled, load(table, inner))
            cell += 1
    for twin in range(len(twins)):
        one, other = pull * load(table, twins[twin, 0]), pull * load(table, twins[twin, 1])
        for inner in range(twins[twin, 2], twins[twin, 3]):
            value = load(table, inner)
            accumulate(sums, cell, one, value)
            accumulate(sums, cell + 1, other, value)
            cell += 2


@helper
def flush(sums: Array, out: Array, chunk: int) -> None:
    """Add up each cell's lanes in float64, and clear them."""
    for cell in range(len(sums)):
        out[chunk, cell] += drain(sums, cell)
