"""The plan of terms as the flat arrays that the compiled loops read."""

from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from polytorch.kernels.basis import Scales
from polytorch.kernels.cpu.simd import TILE_BYTES
from polytorch.kernels.terms import Terms, total_degree

# Wide tiles must stay in the first-level cache. Narrow ones lose more to short strips than to the second.
CACHED_SLOTS = 80 if TILE_BYTES == 512 else 800


class Layout(NamedTuple):
    """Slots in a tile's table, which holds the left half's terms and then the right half's."""

    columns: NDArray[np.int64]  # the inputs that some term uses
    limits: NDArray[np.int64]  # the highest power of each
    first_slots: NDArray[np.int64]  # [any input]: the slot of its first power, or a spare one; padded
    powers: NDArray[np.int64]  # [input, power - 1]: the slot of that pure power
    products: NDArray[np.int64]  # (slot, slot, slot): the first is the product of the others
    pairs: NDArray[np.int64]  # [term]: the slots of its two halves
    strips: NDArray[np.int64]  # (outer, start, stop): one slot times a run of slots, with a weight per cell
    cells: NDArray[np.int64]  # [term]: its cell among all the strips' cells
    cell_count: int
    slots: int


class Numbers(NamedTuple):
    """`Scales`, with the recurrence for the inputs in use, input first, in the precision of the pass."""

    center: NDArray[np.float64]
    scale: NDArray[np.float64]
    mixing: NDArray[Any]
    shift: NDArray[Any]
    coupling: NDArray[Any]
    target_center: NDArray[np.float64]
    target_scale: NDArray[np.float64]


@lru_cache(maxsize=32)
def lay_out(terms: Terms) -> Layout:
    halves = terms.halves
    table = halves.left + halves.right
    slot = {term: index for index, term in enumerate(table) if term}
    columns = [column for column, limit in enumerate(terms.limits) if limit and terms.degree]
    powers = [[slot.get(((column, k + 1),), 0) for k in range(terms.degree)] for column in columns]
    products = [(slot[term], slot[term[:-1]], slot[term[-1:]]) for term in table if len(term) > 1]
    pairs = np.stack([halves.left_index, halves.right_index + len(halves.left)], axis=1)

    # Low degrees outside make the fewest strips; inside, they are all that must stay in the cache.
    degrees = np.array([total_degree(term) for term in table])[pairs]
    left_outside = (degrees[:, 0] <= degrees[:, 1]) == (len(table) <= CACHED_SLOTS)
    if len(halves.right) == 1:
        left_outside[:] = False
    runs = defaultdict(list)
    for term, (outer, inner) in enumerate(np.where(left_outside[:, None], pairs, pairs[:, ::-1]).tolist()):
        runs[outer].append((inner, term))
    strips, cells, cell_count = [], np.empty(len(terms), np.int64), 0
    for outer, run in sorted(runs.items()):
        start, stop = min(run)[0], max(run)[0] + 1
        strips.append((outer, start, stop))
        for inner, term in run:
            cells[term] = cell_count + inner - start
        cell_count += stop - start

    return Layout(
        np.array(columns, np.int64),
        np.array([min(terms.limits[column], terms.degree) for column in columns], np.int64),
        padded([slot.get(((column, 1),), len(table)) for column in range(terms.inputs)], len(table)),
        np.array(powers, np.int64).reshape(len(columns), terms.degree),
        np.array(products, np.int64).reshape(-1, 3),
        pairs,
        np.array(strips, np.int64),
        cells,
        cell_count,
        len(table) + 1,
    )


def padded(values: ArrayLike, spare: float) -> NDArray[Any]:
    """One value per column, and enough more that whole registers can be read."""
    return np.concatenate([values, [spare] * 8])


def gather_numbers(scales: Scales, layout: Layout, dtype: DTypeLike) -> Numbers:
    columns, mixing = layout.columns, scales.mixing.numpy()
    return Numbers(
        padded(scales.center.numpy(), 0.0),
        padded(scales.scale.numpy(), 0.0),
        np.ascontiguousarray(mixing[np.ix_(columns, columns)] if mixing.size else mixing, dtype),
        np.ascontiguousarray(scales.shift.numpy().T[columns], dtype),
        np.ascontiguousarray(scales.coupling.numpy().T[columns], dtype),
        scales.target_center.numpy().copy(),
        scales.target_scale.numpy().copy(),
    )
