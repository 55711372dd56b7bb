"""The plan of terms as the kernels read it: unrolled into their code, or cut into strips or blocks."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polytorch.kernels.basis import Scales
from polytorch.kernels.terms import Term, Terms, total_degree

INNER, OUTER = 64, 8  # a block of the staircase: one smallest matrix product for each of four warps
PRODUCT_SLOTS = 16  # slots of the table that one program multiplies out

Path = tuple[int, ...]
"""A term, as the slots of its factors."""


class Powers(NamedTuple):
    """The inputs that some term uses. Slot 0 holds the constant, and the next ones their powers in order."""

    columns: tuple[int, ...]
    limits: tuple[int, ...]

    @classmethod
    def of(cls, terms: Terms) -> Powers:
        used = {
            at: min(limit, terms.degree) for at, limit in enumerate(terms.limits) if limit and terms.degree
        }
        return cls(tuple(used), tuple(used.values()))

    def slots(self) -> dict[Term, int]:
        pure = [((column, k + 1),) for column, limit in zip(*self, strict=True) for k in range(limit)]
        return {term: slot for slot, term in enumerate([(), *pure])}


class Numbers(NamedTuple):
    """`Scales` for the inputs in use, with the recurrence in the precision of the pass."""

    frame: Tensor  # [input]: centre and scale, in float64
    mixing: Tensor | None  # [input, earlier input]
    recurrence: Tensor  # [slot - 1]: the shift and negated coupling that lead to this power

    @classmethod
    def of(cls, scales: Scales, powers: Powers) -> Numbers:
        pure = np.array([term[0] for term in powers.slots() if term], np.int64).reshape(-1, 2)
        column, power = torch.from_numpy(pure).to(scales.center.device).T
        used = column.new_tensor(powers.columns)
        steps = [scales.shift[power - 1, column], -scales.coupling[power - 1, column]]
        return cls(
            torch.stack([scales.center[used], scales.scale[used]], dim=1),
            scales.mixing[used][:, used].contiguous() if scales.mixing.numel() else None,
            torch.stack(steps, dim=1),
        )

    def to(self, dtype: torch.dtype) -> Numbers:
        mixing = None if self.mixing is None else self.mixing.to(dtype)
        return Numbers(self.frame, mixing, self.recurrence.to(dtype))


@dataclass(frozen=True)
class Tree:  # no named tuple, as Triton cannot read tuples that are nested deeply
    """Sorted paths, with every beginning of each: so they are in the order of a walk, depth first."""

    paths: tuple[Path, ...]

    @classmethod
    def over(cls, paths: Iterable[Path]) -> Tree:
        return cls(tuple(sorted({path[:length] for path in paths for length in range(len(path) + 1)})))

    @property
    def size(self) -> int:
        return len(self.paths)

    @property
    def cells(self) -> int:
        """With padding, so that the weights after this tree's are aligned too."""
        return self.size + -self.size % 4

    @property
    def slots(self) -> set[int]:
        return {slot for path in self.paths for slot in path}


@lru_cache(maxsize=32)
def unroll(terms: Terms) -> tuple[Tree, NDArray[np.int64]]:
    """All terms as a tree, and the place of each in it."""
    paths = _paths(terms, terms.factors)
    order = sorted(range(len(paths)), key=paths.__getitem__)
    return Tree.over(paths), np.argsort(order)


def _paths(terms: Terms, listed: list[Term]) -> list[Path]:
    slot = Powers.of(terms).slots()
    return [tuple(slot[(factor,)] for factor in term) for term in listed]


def _inner_and_outer(terms: Terms) -> list[tuple[NDArray[np.bool_], NDArray[np.int64], NDArray[np.int64]]]:
    """A term is an inner half times an outer one, which has the lower degree, so few outers meet many inners.

    For each side that may be outside: the terms where it is, and all terms' halves among `left + right`.
    """
    halves = terms.halves
    left, right = halves.left_index, halves.right_index + len(halves.left)
    degrees = np.array([total_degree(half) for half in halves.left + halves.right])
    right_outside = degrees[right] <= degrees[left]
    return [(right_outside, left, right), (~right_outside, right, left)]


class Strips(NamedTuple):
    """The staircase as lines, each an outer half times a tree of inner ones. A few trees serve all lines.

    A tree's slots count from a base, and a strip is the lines that share both.
    """

    trees: tuple[Tree, ...]
    strips: NDArray[np.int32]  # [strip]: its tree, base, first line, the line after its last, and first cell
    lines: NDArray[np.int32]  # [line, factor]: the outer's slots, padded with the constant
    cells: NDArray[np.int64]  # [term]: its place among all lines' cells
    cell_count: int


@lru_cache(maxsize=8)
def cut_strips(terms: Terms, most: int) -> Strips:
    """With trees of about `most` paths or fewer."""
    halves = _paths(terms, terms.halves.left + terms.halves.right)
    met: dict[int, dict[Path, int]] = defaultdict(dict)  # by outer and inner: the term
    for side, inner, outer in _inner_and_outer(terms):
        for term in np.flatnonzero(side).tolist():
            met[outer[term]][halves[inner[term]]] = term

    found: dict[tuple[Tree, int], list[tuple[Path, list[int]]]] = defaultdict(list)
    for at, inners in met.items():
        whole = Tree.over(inners).paths
        pieces = -(-len(whole) // most)
        for start, stop in pairwise(len(whole) * piece // pieces for piece in range(pieces + 1)):
            tree = Tree.over(whole[start:stop])
            base = min(tree.slots, default=0)
            members = [inners.get(path, -1) if path >= whole[start] else -1 for path in tree.paths]
            shifted = Tree(tuple(tuple(slot - base for slot in path) for path in tree.paths))
            found[shifted, base].append((halves[at], members))

    trees = tuple(dict.fromkeys(tree for tree, _ in found))
    strips, outers, held = [], list[Path](), list[int]()
    for (tree, base), lines in found.items():
        strips.append((trees.index(tree), base, len(outers), len(outers) + len(lines), len(held)))
        for path, members in lines:
            outers.append(path)
            held += members + [-1] * (tree.cells - tree.size)
    factors = max(*map(len, outers), 1)
    padded = np.array([path + (0,) * (factors - len(path)) for path in outers], np.int32)
    return Strips(trees, np.array(strips, np.int32), padded, np.argsort(held)[-len(terms) :], len(held))


class Blocks(NamedTuple):
    """The staircase as dense blocks of INNER × OUTER cells, over a small table of factors for each row.

    Each half is the product of two slots of the table. Padding points at the constant.
    """

    products: NDArray[np.int32]  # [factor, slot past the pure powers]: the pure powers that it multiplies
    inner: NDArray[np.int32]  # [block, 2, INNER]: slots
    outer: NDArray[np.int32]  # [block, 2, OUTER]
    cells: NDArray[np.int64]  # [term]: its place among all blocks' cells


@lru_cache(maxsize=8)
def cut_blocks(terms: Terms) -> Blocks:
    halves, powers = terms.halves, Powers.of(terms)
    slot, both = powers.slots(), halves.left + halves.right
    pure = len(slot)
    middles = [(terms.inputs + 3) // 4] * len(halves.left) + [(3 * terms.inputs + 3) // 4] * len(halves.right)
    pairs = np.zeros((len(both), 2), np.int32)
    for at, (half, middle) in enumerate(zip(both, middles, strict=True)):
        cut = sum(column < middle for column, _ in half)
        pairs[at] = [slot.setdefault(quarter, len(slot)) for quarter in (half[:cut], half[cut:])]
    mixed = list(slot)[pure:]
    products = np.zeros((max(map(len, mixed), default=1), len(mixed) + -len(mixed) % PRODUCT_SLOTS), np.int32)
    for at, quarter in enumerate(mixed):
        products[: len(quarter), at] = [slot[(factor,)] for factor in quarter]

    inners: list[NDArray[np.int32]] = []
    outers, cells = [], np.empty(len(terms), np.int64)
    for side, inner, outer in _inner_and_outer(terms):
        distinct = np.unique(outer[side])
        for strip in np.split(distinct, range(OUTER, len(distinct), OUTER)):
            members = np.flatnonzero(side & np.isin(outer, strip))
            met, place = np.unique(inner[members], return_inverse=True)
            cells[members] = (len(inners) * INNER + place) * OUTER + np.searchsorted(strip, outer[members])
            for start in range(0, len(met), INNER):
                inners.append(_padded(pairs[met[start : start + INNER]], INNER))
                outers.append(_padded(pairs[strip], OUTER))
    return Blocks(products, np.array(inners), np.array(outers), cells)


def _padded(pairs: NDArray[np.int32], length: int) -> NDArray[np.int32]:
    return np.pad(pairs.T, ((0, 0), (0, length - len(pairs))))
