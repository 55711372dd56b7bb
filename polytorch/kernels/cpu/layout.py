"""The plan of terms as the flat arrays that the compiled loops read."""

from collections import Counter, defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from polytorch.kernels.basis import Scales
from polytorch.kernels.terms import Term, Terms, total_degree

CACHED_SLOTS = 80  # about as many as stay in the first-level cache
LONG_STRIP = 3  # cells; shorter strips cost more than tabulating their terms would


class Layout(NamedTuple):
    """Slots in a tile's table, which holds terms of the left half and then terms of the right half."""

    columns: NDArray[np.int64]  # the inputs that some term uses
    limits: NDArray[np.int64]  # the highest power of each
    first_slots: NDArray[np.int64]  # [any input]: the slot of its first power, or a spare one; padded
    powers: NDArray[np.int64]  # [input, power - 1]: the slot of that pure power
    products: NDArray[np.int64]  # (slot, slot, slot): the first is the product of the others
    pairs: NDArray[np.int64]  # [term]: the two slots that it is the product of
    strips: NDArray[np.int64]  # (outer, start, stop): one slot times a run of slots, with a weight per cell
    twins: NDArray[np.int64]  # (outer, outer, start, stop): two strips on one run, their cells in turns
    cells: NDArray[np.int64]  # [term]: its cell among those of the strips and then the twins
    cell_count: int
    slots: int


class Numbers(NamedTuple):
    """`Scales`, with the recurrence for the inputs in use, input first, in the precision of the pass."""

    center: NDArray[np.float64]
    scale: NDArray[np.float64]
    mixing: NDArray[Any]
    shift: NDArray[Any]
    coupling: NDArray[Any]  # negated
    target_center: NDArray[np.float64]
    target_scale: NDArray[np.float64]


class _Strip(NamedTuple):
    """Sorting by these fields makes neighbours of the strips that share the most."""

    stop: int
    start: int
    outer: int
    terms: dict[int, int]  # by inner slot


@lru_cache(maxsize=32)
def lay_out(terms: Terms) -> Layout:
    table, pairs = _tabulate(terms)
    slot = {term: index for index, term in enumerate(table) if term}
    columns = [column for column, limit in enumerate(terms.limits) if limit and terms.degree]
    powers = [[slot.get(((column, k + 1),), 0) for k in range(terms.degree)] for column in columns]
    products = [(slot[term], slot[term[:-1]], slot[term[-1:]]) for term in table if len(term) > 1]

    strips, twins = list[tuple[int, ...]](), list[tuple[int, ...]]()
    cells, cell_count = np.empty(len(terms), np.int64), 0
    for group in sorted(_twinned(_cut_strips(table, pairs)), key=len):
        start, stop = min(strip.start for strip in group), max(strip.stop for strip in group)
        (strips if len(group) == 1 else twins).append((*(strip.outer for strip in group), start, stop))
        for turn, strip in enumerate(group):
            for inner, term in strip.terms.items():
                cells[term] = cell_count + (inner - start) * len(group) + turn
        cell_count += (stop - start) * len(group)

    return Layout(
        np.array(columns, np.int64),
        np.array([min(terms.limits[column], terms.degree) for column in columns], np.int64),
        padded([slot.get(((column, 1),), len(table)) for column in range(terms.inputs)], len(table)),
        np.array(powers, np.int64).reshape(len(columns), terms.degree),
        np.array(products, np.int64).reshape(-1, 3),
        pairs,
        np.array(strips, np.int64).reshape(-1, 3),
        np.array(twins, np.int64).reshape(-1, 4),
        cells,
        cell_count,
        len(table) + 1,
    )


def _tabulate(terms: Terms) -> tuple[list[Term], NDArray[np.int64]]:
    """The terms in the table, and each term's two slots.

    Those are its halves, as a rule. One that lies in a single half and is part of no other term can stay
    out of the table, as its first factor times the rest.
    """
    halves = terms.halves
    both = halves.left + halves.right
    place = {term: index for index, term in enumerate(both)}
    pairs = np.stack([halves.left_index, halves.right_index + len(halves.left)], axis=1)
    crossing = (halves.left_index > 0) & (halves.right_index > 0)
    shared = {both[index] for index in np.unique(pairs[crossing])}
    alone = {
        at: term
        for at in np.flatnonzero(~crossing)
        if len(term := terms.factors[at]) > 1 and term not in shared and term[:-1] in shared
    }
    lengths = Counter(term[0] for term in alone.values())
    for at, term in alone.items():
        if lengths[term[0]] >= LONG_STRIP:
            pairs[at] = place[term[:1]], place[term[1:]]
    used = np.union1d(pairs, [0, len(halves.left)])
    return [both[index] for index in used], np.searchsorted(used, pairs)


def _cut_strips(table: list[Term], pairs: NDArray[np.int64]) -> list[_Strip]:
    # Low degrees outside make the fewest strips; inside, they are all that must stay in the cache.
    degrees, middle = np.array([total_degree(term) for term in table])[pairs], table.index((), 1)
    first_outside = (degrees[:, 0] <= degrees[:, 1]) == (len(table) <= CACHED_SLOTS)
    if middle == len(table) - 1:
        first_outside[:] = False
    runs = defaultdict[tuple[int, bool], dict[int, int]](dict)
    for term, (outer, inner) in enumerate(np.where(first_outside[:, None], pairs, pairs[:, ::-1]).tolist()):
        runs[outer, inner < middle][inner] = term
    return [_Strip(max(run) + 1, min(run), outer, run) for (outer, _), run in runs.items()]


def _twinned(strips: list[_Strip]) -> list[list[_Strip]]:
    """Two strips that share most of their run load each slot once, and hide each other's latency."""
    groups: list[list[_Strip]] = []
    for strip in sorted(strips):
        if groups and len(last := groups[-1]) == 1:
            apart = strip.stop - strip.start + last[0].stop - last[0].start
            if 3 * (strip.stop - min(strip.start, last[0].start)) <= 2 * apart:
                last.append(strip)
                continue
        groups.append([strip])
    return groups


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
        np.ascontiguousarray(-scales.coupling.numpy().T[columns], dtype),
        scales.target_center.numpy().copy(),
        scales.target_scale.numpy().copy(),
    )
