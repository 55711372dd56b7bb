"""Conversion of weights on scaled features to coefficients of plain powers."""

import decimal
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polytorch.kernels.basis import Basis
from polytorch.kernels.terms import Terms

Array = NDArray[Any]

# Expanding powers around a distant origin cancels many digits.
_DIGITS = decimal.Context(prec=120, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN, traps=[])
_to_decimal: Any = np.frompyfunc(decimal.Decimal, 1, 1)


def to_powers(basis: Basis, weights: Array, origin: Array, unit: Array) -> Array:
    """The coefficients, term by term, of the powers of (x - origin) / unit, for each column of `weights`.

    This is in float64, for many columns at once; see `exact_coefficients` for a model's own.
    """
    return _expand(basis, np.array(weights, np.float64), origin, unit, np.asarray)


def exact_coefficients(basis: Basis, weights: Array, origin: Array, unit: Array) -> Array:
    """(terms, targets): a model's coefficients of those powers, in the targets' units, rounded once."""
    with decimal.localcontext(_DIGITS):
        scaled = _to_decimal(weights) * _to_decimal(basis.scales.target_scale.cpu().numpy())
        scaled[0] += _to_decimal(basis.scales.target_center.cpu().numpy())
        return _expand(basis, scaled, origin, unit, _to_decimal).astype(np.float64)


def _expand(
    basis: Basis, values: Array, origin: Array, unit: Array, number: Callable[[Array], Array]
) -> Array:
    """Undo the scaling's steps one input at a time, in the arithmetic of `number`."""
    terms = basis.terms
    center, scale, mixing, shift, coupling, gain = (number(each.cpu().numpy()) for each in basis.scales[:6])
    zero, one = number(np.array([0.0, 1.0]))
    inputs = [column for column, limit in enumerate(terms.limits) if limit]
    for column in inputs:
        table = _recurrence_table(shift[:, column], coupling[:, column], one)
        values = _substitute(terms, values, column, table * gain[:, column, None])
    if mixing.size:
        # Rewriting the earlier inputs first leaves each later one in terms of unmixed inputs only.
        for column in inputs:
            values = _substitute(terms, values, column, np.diag(_powers(mixing[column, column], len(shift))))
            for other in np.flatnonzero(mixing[column, :column]).tolist():
                values = _shear(terms, values, column, other, mixing[column, other] / mixing[column, column])
    offset, stretch = (center - number(origin)) / number(unit), scale * number(unit)
    for column in inputs:
        table = _recurrence_table(np.full(len(shift), offset[column]), np.full(len(shift), zero), one)
        values = _substitute(terms, values, column, table * _powers(stretch[column], len(shift))[:, None])
    return values


def _powers(value: Any, highest: int) -> Array:
    return np.array([value**power for power in range(highest + 1)])


def _recurrence_table(shift: Array, coupling: Array, one: Any) -> Array:
    """[k, j]: the coefficient of uʲ in ψ[k]."""
    table = np.full((len(shift) + 1,) * 2, one - one)
    table[0, 0] = one
    for k in range(len(shift)):
        table[k + 1, 1:] = table[k, :-1]
        table[k + 1] -= shift[k] * table[k] + (coupling[k] * table[k - 1] if k else 0)
    return table


def _substitute(terms: Terms, values: Array, column: int, table: Array) -> Array:
    """Replace the k-th power of one input by Σ table[k, j] times its j-th power."""
    if terms.inputs == 1:
        return table.T @ values
    sources, lowered = _moves(terms, column, None)
    powers = terms.powers[:, column]
    result = values.copy()
    result[sources] *= table[powers[sources], powers[sources]][:, None]
    places = sources
    for drop in range(1, terms.limits[column] + 1):
        keep = powers[sources] >= drop
        sources, places = sources[keep], lowered[places[keep]]
        result[places] += values[sources] * table[powers[sources], powers[sources] - drop][:, None]
    return result


def _shear(terms: Terms, values: Array, column: int, other: int, amount: Any) -> Array:
    """Replace one input by itself plus `amount` times another, by the binomial theorem."""
    sources, traded = _moves(terms, column, other)
    powers = terms.powers[:, column].astype(values.dtype)
    result, moving = values.copy(), values[sources]
    for count in range(1, terms.limits[column] + 1):
        keep = powers[sources] > 0
        moving = moving[keep] * powers[sources[keep], None] * amount / count
        sources = traded[sources[keep]]
        result[sources] += moving
    return result


@lru_cache(maxsize=4)
def _index(terms: Terms) -> dict[bytes, int]:
    return {powers.tobytes(): index for index, powers in enumerate(terms.powers)}


def _moves(terms: Terms, column: int, other: int | None) -> tuple[Array, Array]:
    """The terms that hold `column`, and where each goes with a power less of it and one more of `other`."""
    sources = np.flatnonzero(terms.powers[:, column])
    powers = terms.powers[sources]
    powers[:, column] -= 1
    if other is not None:
        powers[:, other] += 1
    index, moved = _index(terms), np.zeros(len(terms), np.int64)
    moved[sources] = [index[row.tobytes()] for row in powers]
    return sources, moved
