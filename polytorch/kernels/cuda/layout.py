"""The plan of terms as the kernels read it: unrolled into their code, or cut into blocks of a staircase."""

from dataclasses import dataclass
from functools import lru_cache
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

    @property
    def size(self) -> int:
        return len(self.paths)

    @property
    def cells(self) -> int:
        """With padding, so that the next target's weights are aligned too."""
        return self.size + -self.size % 4


@lru_cache(maxsize=32)
def unroll(terms: Terms) -> tuple[Tree, NDArray[np.int64]]:
    """All terms as a tree, and the place of each in it."""
    slot = Powers.of(terms).slots()
    paths = [tuple(slot[(factor,)] for factor in term) for term in terms.factors]
    order = sorted(range(len(paths)), key=paths.__getitem__)
    return Tree(tuple(paths[term] for term in order)), np.argsort(order)


class Blocks(NamedTuple):
    """The staircase as dense blocks of INNER × OUTER cells, over a small table of factors for each row.

    A term is an inner half times an outer one, the outer having the lower degree, so few outers meet many
    inners. A half is in turn the product of two slots of the table. Padding points at the constant.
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

    left, right = halves.left_index, halves.right_index + len(halves.left)
    degrees = np.array([total_degree(half) for half in both])
    inners: list[NDArray[np.int32]] = []
    outers, cells = [], np.empty(len(terms), np.int64)
    right_outside = degrees[right] <= degrees[left]
    for side, inner, outer in ((right_outside, left, right), (~right_outside, right, left)):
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
