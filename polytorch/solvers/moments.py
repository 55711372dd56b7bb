"""AᵀA from the moments of the rows, on a CPU.

A product of two terms is a polynomial of twice the degree, so the sums of those polynomials decide AᵀA. At
degree 5 in 10 inputs there are 185,000 of them, for 4.5 million entries.

The polynomials follow each input's recurrence, which starts again after the highest power k: ψ[k + j] is
ψ[k] · ψ[j]. So every moment is itself an entry of a Gram matrix, of the same size as those that it yields.
"""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polytorch.data.passes import whole_pass
from polytorch.host import CPU, Array
from polytorch.kernels.basis import Basis
from polytorch.kernels.rows import Rows
from polytorch.kernels.terms import Term, plan_terms, total_degree
from polytorch.solvers.augmented import augmented
from polytorch.solvers.problem import Problem
from polytorch.threads import in_parallel

# In multiply-adds of a large product:
VALUE_COST, ENTRY_COST, TERM_COST = 100, 1_000, 2e6
LEAST_GAIN = 1.5  # as the work is wasted where the moments prove too coarse
MAX_MOMENTS, MAX_HALF = 2_000_000, 12_000  # these bound the memory
CHUNK_VALUES, MOST_ROWS = 3 * 2**20, 2_048  # past the cache, as a chunk takes hundreds of calls into NumPy
MOMENTS_WITHIN = 1e-14  # of AᵀA, once equilibrated; long sums over the design round about as much


def products_by_moments(problem: Problem) -> Tensor | None:
    """Of [design, targets] with itself. None where moments save no time, or far tails make them cancel."""
    if not _moments_pay(problem):
        return None
    size, targets = problem.size, problem.targets
    design = Moments(problem.basis).gram(_moments(problem).numpy())
    products = problem.zeros(size + targets, size + targets)
    products[:size, :size] = torch.from_numpy(problem.contract(problem.contract(design).T))
    # One pass over the design itself gives the targets' products, and tests the rest on random weights.
    norms = products.diagonal()[:size].sqrt()
    probe = torch.from_numpy(np.random.default_rng(0).standard_normal(size)) / norms
    edge = _products_with(problem, probe)
    products[:, size:], products[size:] = edge[:, 1:], edge[:, 1:].T
    error = (products[:size, :size] @ probe - edge[:size, 0]) / norms
    return products if error.square().mean().sqrt() <= MOMENTS_WITHIN else None


def _moments_pay(problem: Problem) -> bool:
    """Whether they are the quicker way to AᵀA."""
    terms, rows = problem.basis.terms, problem.survey.rows
    inputs, twice, size = terms.inputs, 2 * terms.degree, len(terms)
    if problem.device != CPU or (twice + 1) ** (inputs + 1) >= 2**63:  # a moment's key must fit an integer
        return False
    count, *halves = (_count(each, terms.degree) for each in (inputs, (inputs + 1) // 2, inputs // 2))
    cost = rows * (count + VALUE_COST * (sum(halves) + size)) + ENTRY_COST * size**2 + TERM_COST * size
    plain = rows * (size**2 / 2 + VALUE_COST * size)
    return count <= MAX_MOMENTS and halves[0] <= MAX_HALF and LEAST_GAIN * cost < plain


def _count(inputs: int, degree: int) -> int:
    return math.comb(inputs + 2 * degree, inputs)


class Moments:
    """Each is the sum of a polynomial in the first half of the inputs times one in the second."""

    def __init__(self, basis: Basis) -> None:
        self._basis = basis
        inputs, twice = basis.terms.inputs, 2 * basis.terms.degree
        shift, coupling = basis.numbers.shift, basis.numbers.coupling
        again = np.arange(twice) % len(shift)
        self._shift, self._coupling = shift[again], coupling[again]
        scales = basis.scales._replace(
            shift=torch.from_numpy(self._shift),
            coupling=torch.from_numpy(self._coupling),
            gain=torch.ones(twice + 1, inputs, dtype=torch.float64),
        )
        first = np.arange(inputs) < (inputs + 1) // 2
        self._left, self._right = (
            Basis(plan_terms(tuple((twice * half).tolist()), twice), scales) for half in (first, ~first)
        )
        left_ends, right_ends = self._left.terms.ends, self._right.terms.ends
        self._blocks = [
            (slice(*ends), slice(stop))
            for ends, stop in zip(pairwise([0, *left_ends]), reversed(right_ends), strict=True)
        ]
        self.chunk_rows = min(CHUNK_VALUES // (left_ends[-1] + right_ends[-1]), MOST_ROWS)

    def sum(self, batches: Iterable[Rows]) -> Array:
        """The moments of these rows. Those of several workers add up."""
        terms = self._basis.terms
        total = np.zeros(_count(terms.inputs, terms.degree))
        for part in in_parallel(self._of_chunk, batches):
            total += part
        return total

    def _of_chunk(self, rows: Rows) -> Array:
        left, right = (half.features(rows.x).numpy() for half in (self._left, self._right))
        if rows.weight is not None:
            right *= rows.weight.numpy()
        return np.concatenate([np.dot(left[down], right[across].T) for down, across in self._blocks], None)

    def gram(self, moments: Array) -> Array:
        """(terms, terms).

        The moments are the constant's products with every polynomial. A factor `u` can move from the term to
        the polynomial, so the recurrence gives each term's products from those of lower terms.
        """
        terms = self._basis.terms
        base = 2 * terms.degree + 1
        leading = base**terms.inputs  # powers are the digits of a key, and their sum comes first
        units = base ** np.arange(terms.inputs) + leading
        left, right = (half.terms.powers @ units for half in (self._left, self._right))
        keys = np.concatenate([left[down, None] + right[across] for down, across in self._blocks], None)
        order = keys.argsort()
        keys = keys[order]
        ends = keys.searchsorted(np.arange(base, 0, -1) * leading)  # how many a term needs, by its degree
        steps = [self._step(keys, ends[1], column, units[column], base) for column in range(terms.inputs)]
        wanted = keys.searchsorted(terms.powers @ units)
        position = {term: index for index, term in enumerate(terms.factors)}
        gram = np.empty((len(terms), len(terms)))
        pending: list[tuple[Term, Array]] = [((), moments[order])]
        while pending:
            term, products = pending.pop()
            gram[position[term]] = products[wanted]
            for column in range(term[-1][0] + 1 if term else 0, terms.inputs):
                before, current = None, products
                for power in range(1, terms.degree + 1):
                    if (grown := (*term, (column, power))) not in position:
                        break
                    end = ends[total_degree(grown)]
                    up, down, shift, coupling = (each[:end] for each in steps[column])
                    following = (shift - self._shift[power - 1, column]) * current[:end]
                    following += current[up] + coupling * current[down]
                    if before is not None:
                        following -= self._coupling[power - 1, column] * before[:end]
                    before, current = current, following
                    pending.append((grown, current))
        gains = self._basis.term_gains().numpy()
        gram *= gains
        gram *= gains[:, None]
        return gram

    def _step(self, keys: NDArray[Any], end: int, column: int, unit: int, base: int) -> list[NDArray[Any]]:
        """`u` times a polynomial is the one `up`, plus `shift` times itself, plus `coupling` times `down`."""
        own = keys[:end]
        power = own // base**column % base
        up, down = keys.searchsorted(own + unit), keys.searchsorted(own - unit * (power > 0))
        return [up, down, self._shift[power, column], self._coupling[power, column]]


@whole_pass
def _moments(problem: Problem) -> Tensor:
    moments = Moments(problem.basis)
    own = moments.sum(problem.data.batches("closed form", moments.chunk_rows))
    return problem.data.workers.sum(torch.from_numpy(own))


@whole_pass
def _products_with(problem: Problem, weights: Tensor) -> Tensor:
    """Those of the design and the targets with these weights' predictions, and then with the targets."""

    def of_chunk(rows: Rows) -> Array:
        chunk = augmented(problem, None, rows).numpy()
        return chunk @ np.vstack([weights.numpy() @ chunk[: problem.size], chunk[problem.size :]]).T

    total = np.zeros((problem.size + problem.targets, 1 + problem.targets))
    batches = problem.data.batches("closed form", problem.basis.chunk_rows())
    return problem.data.workers.sum(torch.from_numpy(sum(in_parallel(of_chunk, batches), total)))
