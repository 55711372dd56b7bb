"""No intercept: the weights that make a polynomial zero at the origin."""

from itertools import pairwise

import numpy as np
from torch import Tensor

from polytorch.host import Array, alike, as_array, filled, library, to_device
from polytorch.kernels.basis import Basis
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows


class Tie:
    """Each free weight moves a term of its own, less as much of a pivot term as cancels it at the origin.

    The most accurate pivot is the term that is largest there. With `nested` each degree takes the largest up
    to itself, so that the free weights of each lower degree come first.
    """

    def __init__(self, basis: Basis, nested: bool) -> None:
        self._basis = basis
        at_origin = as_array(basis.features(filled((1, basis.terms.inputs), 0, basis.device)))[:, 0]
        ends = basis.terms.ends if nested else [len(basis.terms)]
        own, partners, pivot = list[int](), list[int](), 0
        for start, stop in pairwise([1, *ends]):
            group = [pivot, *range(start, stop)]
            pivot = group.pop(np.abs(at_origin[group]).argmax())
            own, partners = own + group, partners + [pivot] * len(group)
        pivots = np.unique(partners)
        ratios = (pivots[:, None] == partners) * -at_origin[own] / at_origin[partners]  # (pivots, free)
        self._own, self._pivots, self._ratios = (
            to_device(each, basis.device) for each in (np.array(own), pivots, ratios)
        )

    def expand[Values: (Array, Tensor)](self, free: Values) -> Values:
        weights = library(free).zeros((len(free) + 1, free.shape[1]), dtype=free.dtype, device=free.device)
        weights[alike(free, self._own)] = free
        weights[alike(free, self._pivots)] += alike(free, self._ratios) @ free
        return weights

    def contract[Values: (Array, Tensor)](self, values: Values) -> Values:
        free = self.free_part(values)
        ratios = library(free).asarray(alike(free, self._ratios).T, dtype=free.dtype)
        free += ratios @ values[alike(values, self._pivots)]
        return free

    def free_part[Values: (Array, Tensor)](self, values: Values) -> Values:
        return values[alike(values, self._own)]

    def shares(self, lengths: Tensor) -> Tensor:
        """(free, 1): the length of what is taken from each term, given the lengths of all terms."""
        return self._ratios.abs().T @ lengths[self._pivots]

    def subtracted(self, rows: Rows) -> Tensor:
        """`shares` on these rows. What is taken from a term may be all of it."""
        alone = self._pivots == to_device(np.arange(len(self._own) + 1)[:, None], self._basis.device)
        squares = rows.weights() @ Kernels(self._basis).evaluate(rows.x, alone.double()).square_()
        return self.shares(alone.double() @ squares.sqrt()[:, None])
