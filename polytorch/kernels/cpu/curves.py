"""Other bases for a curve's polynomials, which the unrolled loop evaluates in fewer steps than ψ.

Each gives the matrix that takes the features' weights to its own, or None where that would lose digits.
"""

import math

import numpy as np

from polytorch.host import Array

STRIDE = 4
STRIDED_CONDITION, NEWTON_CONDITION = 16, 32  # by which each may multiply the rounding
MOST_DRIFT = 1e-10  # far tails make the recurrence unstable, and with it the change of basis


def strided_basis(shift: Array, coupling: Array, gain: Array) -> Array | None:
    """The products ψ[s]ⁱ·ψ[j] with j < s, for the stride s. They suit bounded inputs up to degree 12."""
    times_u, one = _times_u(shift, coupling), np.eye(len(gain))
    previous, times_power = one, times_u - shift[0] * one
    for a, b in zip(shift[1:STRIDE].tolist(), coupling[1:STRIDE].tolist(), strict=True):
        previous, times_power = times_power, times_u @ times_power - a * times_power - b * previous
    blocks = [one[:, :STRIDE]]
    while STRIDE * len(blocks) < len(gain):
        blocks.append(times_power @ blocks[-1])
    return _inverse(np.concatenate(blocks, axis=1)[:, : len(gain)] / gain[:, None], STRIDED_CONDITION)


def newton_basis(shift: Array, coupling: Array, gain: Array) -> tuple[Array, Array] | None:
    """Newton's form, with its nodes: the zeros of the last ψ, each where the product so far is largest."""
    if not coupling[1:].any():  # the scaling has chosen that form already
        return shift, np.diag(gain)
    if not (coupling[1:] > 0).all():
        return None
    roots = np.sqrt(coupling[1:])
    zeros, vectors = np.linalg.eigh(np.diag(shift) + np.diag(roots, -1))
    at_zeros = vectors.T * np.cumprod([1, *roots])  # [zero, power]: ψ, weighted as in Gauss's rule
    times_u, nodes, products = _times_u(shift, coupling), np.empty(len(shift)), np.eye(len(gain))
    for at, product in enumerate(products[:-1]):
        nodes[at] = node = zeros[abs(at_zeros @ product[:-1]).argmax()]
        products[at + 1] = times_u @ product - node * product
    products /= gain
    if not abs(products[-1, :-1]).max() * gain[-1] <= MOST_DRIFT:  # the last product is the last ψ
        return None
    return None if (change := _inverse(products.T, NEWTON_CONDITION)) is None else (nodes, change)


def _times_u(shift: Array, coupling: Array) -> Array:
    """Multiplies by u a polynomial that is given in terms of ψ."""
    size = len(shift) + 1
    matrix = np.zeros((size, size))
    matrix.flat[size :: size + 1], matrix.flat[: -1 : size + 1] = 1, shift
    matrix.flat[1 : -size - 1 : size + 1] = coupling[1:]
    return matrix


def _inverse(basis: Array, condition: float) -> Array | None:
    """`basis` has a column for each polynomial, in terms of the features."""
    lengths = np.sqrt(np.vecdot(basis.T, basis.T))
    if math.isfinite(lengths.sum()):
        inverse = np.linalg.inv(basis / lengths)
        if np.vdot(inverse, inverse) <= condition**2:
            return inverse / lengths[:, None]
    return None
