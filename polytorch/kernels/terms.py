"""The plan of terms: which products of powers a model has, and how to build them from one another."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from polytorch.errors import InputError

MAX_INPUTS = 2_000
MAX_TERMS = 100_000

Term = tuple[tuple[int, int], ...]
"""The factors of one term as (input, power), by rising input. The constant is the empty tuple."""


def total_degree(term: Term) -> int:
    return sum(power for _, power in term)


@dataclass(frozen=True)
class Halves:
    """Each term as a product of one term in the first half of the inputs and one in the second.

    Both lists rise in degree, so the weights form a staircase over (left, right), and a tile of rows
    needs only these two short lists in place of a design matrix.
    """

    left: list[Term]
    right: list[Term]
    left_index: NDArray[np.int64]  # (terms,), into `left`
    right_index: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Terms:
    """All terms within the limits, by rising total degree, the constant first.

    With each term the list holds every lower one, so it spans the same functions in any shifted variable.
    Get one from `plan_terms`, which caches.
    """

    limits: tuple[int, ...]  # the highest power of each input
    degree: int  # the highest total degree
    interactions: int | None  # the most inputs in one term
    factors: list[Term]

    def __len__(self) -> int:
        return len(self.factors)

    @property
    def inputs(self) -> int:
        return len(self.limits)

    @cached_property
    def ends(self) -> list[int]:
        """By total degree, how many terms there are up to it."""
        return np.bincount(self.powers.sum(1)).cumsum().tolist()

    @cached_property
    def powers(self) -> NDArray[np.int8]:
        """(terms, inputs): the power of each input in each term."""
        powers = np.zeros((len(self), self.inputs), np.int8)
        for row, term in enumerate(self.factors):
            for column, power in term:
                powers[row, column] = power
        return powers

    @cached_property
    def halves(self) -> Halves:
        middle = (self.inputs + 1) // 2
        left = [term for term in self.factors if not term or term[-1][0] < middle]
        right = [term for term in self.factors if not term or term[0][0] >= middle]
        cuts = [sum(column < middle for column, _ in term) for term in self.factors]
        return Halves(
            left,
            right,
            _positions([term[:cut] for term, cut in zip(self.factors, cuts, strict=True)], left),
            _positions([term[cut:] for term, cut in zip(self.factors, cuts, strict=True)], right),
        )

    @cached_property
    def pure_powers(self) -> list[list[int]]:
        """[start, stop, power, input]: terms[start:stop] are that power of each input from this one on."""
        pure = ((index, term[0]) for index, term in enumerate(self.factors) if len(term) == 1)
        return _runs((index, power, column) for index, (column, power) in pure)

    @cached_property
    def runs(self) -> list[list[int]]:
        """[start, stop, first, rest]: terms[start:stop] are terms[first] times those from `rest` on."""
        position = {term: index for index, term in enumerate(self.factors)}
        mixed = ((index, term) for index, term in enumerate(self.factors) if len(term) > 1)
        return _runs((index, position[term[:1]], position[term[1:]]) for index, term in mixed)

    @cached_property
    def stages(self) -> tuple[NDArray[np.int64], tuple[int, ...]]:
        """How to multiply the terms out, one factor per stage: all (parent, factor) pairs, and stage sizes.

        A parent indexes the stage before, and a factor the table of `power * inputs + input`.
        """
        stages = []
        wanted = self.factors
        while True:
            parents = list(dict.fromkeys(term[:-1] for term in wanted))
            factors = [term[-1][1] * self.inputs + term[-1][0] if term else 0 for term in wanted]
            stages.append(np.stack([_positions([term[:-1] for term in wanted], parents), factors]))
            if len(parents) == 1:
                return np.hstack(stages[::-1]), tuple(stage.shape[1] for stage in stages[::-1])
            wanted = parents


def _runs(entries: Iterable[tuple[int, int, int]]) -> list[list[int]]:
    """[start, stop, fixed, rising] for each stretch of (index, fixed, rising) that counts up by one."""
    runs: list[list[int]] = []
    for index, fixed, rising in entries:
        if runs and runs[-1][1:] == [index, fixed, rising - (index - runs[-1][0])]:
            runs[-1][1] += 1
        else:
            runs.append([index, index + 1, fixed, rising])
    return runs


def _positions(wanted: Sequence[Term], among: Sequence[Term]) -> NDArray[np.int64]:
    position = {term: index for index, term in enumerate(among)}
    return np.array([position[term] for term in wanted], np.int64)


@lru_cache(maxsize=256)
def count_terms(limits: tuple[int, ...], degree: int, interactions: int | None = None) -> int:
    """How many terms `plan_terms` would list, without listing them."""
    most = min(degree, len(limits), interactions or degree)
    counts = np.zeros((most + 1, degree + 1), object)  # by inputs used and total degree; may pass 64 bits
    counts[0, 0] = 1
    for limit in limits:
        below = np.cumsum(counts[:-1], axis=1)
        counts[1:, 1:] += below[:, :-1]
        counts[1:, limit + 1 :] -= below[:, : max(degree - limit, 0)]
    return int(counts.sum())


def refuse_too_large(limits: tuple[int, ...], degree: int, interactions: int | None = None) -> None:
    if len(limits) > MAX_INPUTS:
        raise InputError(f"{len(limits):,} inputs are past the limit of {MAX_INPUTS:,}; x is (rows, inputs)")
    if (count := count_terms(limits, degree, interactions)) > MAX_TERMS:
        raise InputError(
            f"degree {degree} in {len(limits)} inputs makes {count:,} terms, past the limit of "
            f"{MAX_TERMS:,}; lower degree, set interactions, or use fewer inputs"
        )


@lru_cache(maxsize=32)
def plan_terms(limits: tuple[int, ...], degree: int, interactions: int | None = None) -> Terms:
    refuse_too_large(limits, degree, interactions)
    factors: list[Term] = [()]
    layer = factors[:]
    for _ in range(degree):
        grown: list[Term] = []
        for term in layer:
            last, power = term[-1] if term else (-1, 0)
            if term and power < limits[last]:
                grown.append((*term[:-1], (last, power + 1)))
            if len(term) != interactions:
                grown += [(*term, (column, 1)) for column in range(last + 1, len(limits)) if limits[column]]
        factors += grown
        layer = grown
    return Terms(limits, degree, interactions, factors)
