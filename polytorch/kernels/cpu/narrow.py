"""The Numba back end for many rows. With few terms and one target it takes the unrolled loop."""

from functools import cache, cached_property, lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polytorch.kernels.basis import Basis
from polytorch.kernels.cpu import tiles
from polytorch.kernels.cpu.curves import STRIDE, newton_basis, strided_basis
from polytorch.kernels.cpu.launch import NUMPY_DTYPE, NumbaKernels, matrices_of
from polytorch.kernels.cpu.runner import Array, blank_sums, run, sum_chunking
from polytorch.kernels.cpu.simd import REGISTER_BYTES
from polytorch.kernels.rows import Rows
from polytorch.kernels.terms import Terms

# Past these limits, spilled registers take most of the gain and compiling takes seconds.
MOST_TERMS, MOST_INPUTS = 21 if REGISTER_BYTES == 64 else 36, 5
HIGHEST_POWER, HIGHEST_CURVE = 10, 20
LEAST_TERMS = 5  # fewer wait on memory in either loop

Tree = tuple["Tree", ...] | int
Pairs = tuple[tuple[Any, Any], ...]


class Model(NamedTuple):
    """All in tuples, whose lengths decide what is compiled."""

    tree: Tree  # a level for each input or part of a curve, a branch for each factor, a leaf for each term
    scalings: tuple[Pairs, ...]  # the centres and scales of the inputs, the target and the row weight
    mixing: tuple[tuple[Any, ...], ...]  # its lower triangle
    recurrences: tuple[Pairs, ...]  # each input's shifts and couplings; in Newton's form the shifts are nodes


class _Plan(NamedTuple):
    tree: Tree
    limits: tuple[int, ...]  # how far each input's recurrence runs
    shift: Array  # (highest power, inputs)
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
        if len(terms) < LEAST_TERMS or terms.inputs > MOST_INPUTS or not min(terms.limits):
            return None
        if terms.inputs == 1:
            return self._plan_curve() if terms.degree <= HIGHEST_CURVE else None
        if len(terms) > MOST_TERMS or max(terms.limits) > HIGHEST_POWER:
            return None
        tree, order = _by_input(terms)
        return _Plan(tree, terms.limits, numbers.shift, np.diag(self._gains)[order])

    def _plan_curve(self) -> _Plan | None:
        numbers, size = self.basis.numbers, len(self._gains)
        recurrence = numbers.shift[:, 0], numbers.coupling[:, 0], self._gains
        if (change := strided_basis(*recurrence)) is not None:
            return _Plan(_by_stride(size), (STRIDE,), numbers.shift, change)
        if (newton := newton_basis(*recurrence)) is None:
            return None
        nodes, change = newton
        return _Plan(_by_pairs(size), (size - 1,), nodes[:, None], change)

    def _model(self, plan: _Plan, kind: np.dtype[Any]) -> Model:
        numbers = self.basis.numbers
        inputs = tuple(zip(numbers.center, numbers.scale, strict=True))
        target = numbers.target_center[0], 1 / numbers.target_scale[0]
        shift, coupling = plan.shift.astype(kind), numbers.coupling.astype(kind)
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


def _by_pairs(terms: int) -> Tree:
    """Each level has two leaves, and a branch for the rest."""
    return (0, 0, _by_pairs(terms - 2)) if terms > 2 else (0,) * terms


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
