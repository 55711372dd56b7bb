"""Launches the unrolled loop, for a long curve: one input and one target."""

import math
from typing import Any

import numpy as np

from polytorch.kernels.cpu import tiles
from polytorch.kernels.cpu.layout import Numbers
from polytorch.kernels.cpu.runner import Array, blank_sums, run

STRIDE = 4
MOST_CONDITION = 16  # by which the shorter recurrence may multiply the rounding


class Curve:
    def __init__(self, numbers: Numbers, gains: Array) -> None:
        stride, self._change = _strided_basis(numbers.shift[0], numbers.coupling[0], gains)
        self._recurrence = numbers.shift[0, :stride], numbers.coupling[0, :stride]
        target = numbers.target_center[0], 1 / numbers.target_scale[0]
        self._scaling = (numbers.center[0], numbers.scale[0]), target, (0.0, 1.0)

    def gradient(
        self,
        matrices: tuple[Array, ...],
        weights: Array,
        kind: np.dtype[Any],
        size: int,
        figures: Array | None,
    ) -> Array:
        """In chunks of `size` rows. `figures` are as `tiles.gradient` fills them."""
        cells = len(weights) + 1  # the loss comes first
        chunks = -(-len(matrices[0]) // size)
        numbers = tuple(
            tuple(each.astype(kind)) for each in (*self._recurrence, self._change @ weights[:, 0])
        )
        out, variant = np.zeros((chunks, cells)), (cells, len(numbers[0]), figures is None)
        arguments = self._scaling, numbers, out, figures
        run(tiles.curve_gradient, matrices, arguments, size, lambda: (blank_sums(cells, kind),), variant)
        totals = out.sum(0)
        return np.concatenate([totals[1:] @ self._change, totals[:1]])[:, None]


def _strided_basis(shift: Array, coupling: Array, gain: Array) -> tuple[int, Array]:
    """A stride s, and the features in terms of the products ψ[s]ⁱ·ψ[j] with j < s, which the loop sums.

    These span the same polynomials for three quarters of the operations. Where they are far from orthogonal,
    the stride is the degree, which leaves ψ itself.
    """
    size = len(gain)
    times_u, one = np.zeros((size, size)), np.eye(size)  # on coefficients of ψ
    times_u.flat[size :: size + 1], times_u.flat[: -1 : size + 1] = 1, shift
    times_u.flat[1 : -size - 1 : size + 1] = coupling[1:]
    previous, times_power = one, times_u - shift[0] * one
    for a, b in zip(shift[1:STRIDE].tolist(), coupling[1:STRIDE].tolist(), strict=True):
        previous, times_power = times_power, times_u @ times_power - a * times_power - b * previous
    blocks = [one[:, :STRIDE]]
    while STRIDE * len(blocks) < size:
        blocks.append(times_power @ blocks[-1])
    products = np.concatenate(blocks, axis=1)[:, :size] / gain[:, None]  # in terms of the features
    lengths = np.sqrt(np.vecdot(products.T, products.T))
    if math.isfinite(lengths.sum()):
        inverse = np.linalg.inv(products / lengths)
        if np.vdot(inverse, inverse) <= MOST_CONDITION**2:
            return STRIDE, inverse / lengths[:, None]
    return size - 1, np.diag(gain)
