"""The Numba back end for many rows. With few terms and one target it takes the unrolled loop."""

import math
from functools import cache, cached_property, lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polytorch.kernels.basis import Basis
from polytorch.kernels.cpu import tiles
from polytorch.kernels.cpu.launch import NUMPY_DTYPE, NumbaKernels, matrices_of
from polytorch.kernels.cpu.runner import Array, blank_sums, run, sum_chunking
from polytorch.kernels.cpu.simd import REGISTER_BYTES
from polytorch.kernels.rows import Rows
from polytorch.kernels.terms import Terms

# Past these limits, spilled registers take most of the gain and compiling takes seconds.
MOST_TERMS, MOST_INPUTS, HIGHEST_POWER = 21 if REGISTER_BYTES == 64 else 36, 5, 10
LEAST_TERMS = 5  # fewer wait on memory in either loop
STRIDE = 4
MOST_CONDITION = 16  # by which a curve's shorter recurrence may multiply the rounding

Tree = tuple["Tree", ...] | int
Pairs = tuple[tuple[Any, Any], ...]


class Model(NamedTuple):
    """All in tuples, whose lengths decide what is compiled."""

    tree: Tree  # a level for each input, a branch for each of its powers, and a leaf for each term
    scalings: tuple[Pairs, ...]  # the centres and scales of the inputs, the target and the row weight
    mixing: tuple[tuple[Any, ...], ...]  # its lower triangle
    recurrences: tuple[Pairs, ...]  # each input's shifts and couplings


class _Plan(NamedTuple):
    tree: Tree
    limits: tuple[int, ...]  # how far each input's recurrence runs
    change: Array  # from the weights of the features to those of the leaves


class NarrowKernels(NumbaKernels):
    """Each plan of terms is compiled apart, which only many rows repay."""

    def __init__(self, basis: Basis) -> None:
        super().__init__(basis)
        self._models: dict[torch.dtype, Model] = {}

    @np.errstate(all="ignore")
    def _gradient(
        self,
        rows: Rows,
        weights: Array,
        dtype: torch.dtype,
        huber: Tensor | None,
        figures: Array | None = None,
    ) -> Tensor:
        if weights.shape[1] > 1 or huber is not None or (plan := self._plan) is None:
            return super()._gradient(rows, weights, dtype, huber, figures)
        kind, cells = NUMPY_DTYPE[dtype], len(weights) + 1  # the loss comes first
        if dtype not in self._models:
            self._models[dtype] = self._model(plan, kind)
        size, chunks = sum_chunking(len(rows), self._cells(1))
        model, out = self._models[dtype], np.zeros((chunks, cells))
        arguments = model, tuple((plan.change @ weights[:, 0]).astype(kind)), out, figures
        variant = plan.tree, plan.limits, len(model.mixing), figures is None

        def scratch() -> tuple[Array]:
            return (blank_sums(cells, kind),)

        run(tiles.narrow_gradient, matrices_of(rows), arguments, size, scratch, variant)
        totals = out.sum(0)
        return torch.from_numpy(np.concatenate([totals[1:] @ plan.change, totals[:1]])[:, None])

    @cached_property
    def _plan(self) -> _Plan | None:
        terms, numbers = self.basis.terms, self.basis.numbers
        if not LEAST_TERMS <= len(terms) <= MOST_TERMS or terms.inputs > MOST_INPUTS or not min(terms.limits):
            return None
        if terms.inputs == 1:
            change = _strided_basis(numbers.shift[:, 0], numbers.coupling[:, 0], self._gains)
            if change is not None:
                return _Plan(_by_stride(len(terms)), (STRIDE,), change)
        if max(terms.limits) > HIGHEST_POWER:
            return None
        tree, order = _by_input(terms)
        return _Plan(tree, terms.limits, np.diag(self._gains)[order])

    def _model(self, plan: _Plan, kind: np.dtype[Any]) -> Model:
        numbers = self.basis.numbers
        inputs = tuple(zip(numbers.center, numbers.scale, strict=True))
        target = numbers.target_center[0], 1 / numbers.target_scale[0]
        shift, coupling = numbers.shift.astype(kind), numbers.coupling.astype(kind)
        return Model(
            plan.tree,
            (inputs, (target,), ((0.0, 1.0),)),
            tuple(tuple(line[: at + 1]) for at, line in enumerate(numbers.mixing.astype(kind))),
            tuple(
                tuple((shift[power, at], coupling[power, at]) for power in range(limit))
                for at, limit in enumerate(plan.limits)
            ),
        )


@cache
def _by_stride(terms: int) -> Tree:
    return _tree([divmod(power, STRIDE) for power in range(terms)])


@lru_cache(maxsize=32)
def _by_input(terms: Terms) -> tuple[Tree, Array]:
    """The tree, and the term at each leaf."""
    order = np.lexsort(terms.powers.T[::-1])
    return _tree(terms.powers[order].tolist()), order


def _tree(paths: list[Any]) -> Tree:
    """From the sorted paths to its leaves."""
    if not paths[0]:
        return 0
    return tuple(_tree([path[1:] for path in group]) for _, group in groupby(paths, lambda path: path[0]))


def _strided_basis(shift: Array, coupling: Array, gain: Array) -> Array | None:
    """The features in terms of the products ψ[s]ⁱ·ψ[j] with j < s, for the stride s.

    These span the same polynomials for three quarters of the operations, but may be far from orthogonal.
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
            return inverse / lengths[:, None]
    return None
