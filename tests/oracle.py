"""An independent least-squares solver in extended precision. It shares no code with the package."""

from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import pytest

WIDE = np.longdouble
needs_extended_precision = pytest.mark.skipif(
    np.finfo(WIDE).eps > 1e-18, reason="long double is only float64"
)


class Answer(NamedTuple):
    fitted: np.ndarray
    rank: int
    condition: float  # of the equilibrated design, exact dependencies aside

    def gap(self, predictions, y, weight=1.0):
        def length(values):
            return np.sqrt((weight * values**2).sum())

        y = y.astype(WIDE)
        unit = max(length(y - self.fitted), 1e-6 * length(y - y.mean()))
        return float(length(predictions - self.fitted) / unit)


def independent_terms(x, degree):
    """The terms that earlier ones do not span, found exactly by treating floats as residues of a prime."""
    prime = 2**31 - 1  # for which 2³¹ is 1
    mantissa, exponent = np.frexp(x)
    values = (mantissa * 2.0**53).astype(np.int64) % prime * 2 ** (exponent.astype(np.int64) % 31) % prime
    pivots, kept = [], []
    for term in (t for k in range(degree + 1) for t in combinations_with_replacement(range(x.shape[1]), k)):
        column = np.ones(len(x), np.int64)
        for factor in term:
            column = column * values[:, factor] % prime
        for row, earlier in pivots:
            column = (column - column[row] * earlier) % prime
        if column.any():
            row = column.argmax()
            pivots.append((row, column * pow(int(column[row]), -1, prime) % prime))
            kept.append(list(term))
    return kept


def solve(x, y, degree, weight=None):
    """Householder QR with sorted rows and pivoted columns, which stays accurate beside huge rows."""
    x = x.reshape(len(x), -1).astype(np.float64)
    low, median, high = np.quantile(x, [0.1, 0.5, 0.9], axis=0, method="nearest")
    z = (x.astype(WIDE) - median) / np.where(high > low, (high - low) / 2, np.ptp(x, axis=0) + 1e-300)
    root = np.ones(len(z), WIDE) if weight is None else np.sqrt(weight.astype(WIDE))
    columns = np.array([z[:, term].prod(1) * root for term in independent_terms(x, degree)])
    order = np.argsort(-abs(columns).max(0))
    columns, residual = np.ascontiguousarray(columns[:, order]), ((y.astype(WIDE) - y.mean()) * root)[order]
    rank, reflectors = len(columns), []
    for row in range(rank):
        pivot = row + np.einsum("ij,ij->i", columns[row:, row:], columns[row:, row:]).argmax()
        columns[[row, pivot]] = columns[[pivot, row]]
        reflector = columns[row, row:].copy()
        reflector[0] += np.copysign(np.sqrt(reflector @ reflector), reflector[0])
        reflector /= np.sqrt(reflector @ reflector / 2)
        for values in (residual, *columns[row:]):
            values[row:] -= (values[row:] @ reflector) * reflector
        reflectors.append(reflector)
    residual[:rank] = 0
    for row, reflector in reversed(list(enumerate(reflectors))):
        residual[row:] -= (residual[row:] @ reflector) * reflector
    triangle = np.tril(columns[:, :rank])
    triangle /= np.sqrt((triangle**2).sum(1, keepdims=True))
    return Answer(
        y - residual[np.argsort(order)] / root, rank, float(np.linalg.cond(triangle.astype(np.float64)))
    )
