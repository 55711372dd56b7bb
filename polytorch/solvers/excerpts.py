"""Products of the features and the targets over part of the rows, taken where those rows lie.

They give descent its start and its preconditioner, and spare it the copy that a sample would be.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from polytorch.data.dataset import Dataset
from polytorch.data.sampling import Sample, even_besides, even_positions
from polytorch.data.strays import LONG_ROWS
from polytorch.host import CPU, Array, Nimble, as_array, dots, library
from polytorch.kernels.masked import Masked
from polytorch.kernels.reference import Kernels
from polytorch.kernels.stripes import Stripes
from polytorch.solvers.objective import MOST_ERROR, Objective, Slope
from polytorch.solvers.problem import Problem
from polytorch.solvers.products import square

MOST_TARGETS = 100  # as their products with one another come too
ENOUGH_STRIPED = 100_000  # rows to a term, after which more seldom save a pass
DEAR_TERMS, DEAR_WORK = 24, 1e9  # the latter is rows × terms²


class Excerpt(NamedTuple):
    products: Array  # an estimate of `Kernels.products` on all rows
    dtype: torch.dtype  # that they were taken in
    rows: int
    stands_for: float  # the most rows that one stands for, strays aside
    strays: Sample | None = None

    def slope(self, problem: Problem, weights: Array) -> Slope:
        mixture = np.concatenate([problem.expand(weights), -np.eye(problem.targets)])
        sums = self.products @ mixture
        gradient = problem.contract(sums[: -problem.targets])
        return Slope(problem.penalised(gradient, weights), abs(dots(mixture.T, sums.T)))


def takes_stripes(data: Dataset, kernels: type[Kernels], terms: int) -> bool:
    """Fewer rows would make too few stripes to follow an input that is sorted."""
    fused = kernels.fuses(terms + len(data.source.schema.targets))
    return fused and (rows := data.rows_in_place()) is not None and rows.count >= LONG_ROWS


def excerpts(objective: Objective, size: int, seed: int | np.random.Generator) -> Iterator[Excerpt]:
    """The cheapest first, if there are any. `size` is that of one from kept features."""
    problem, few_targets = objective.problem, objective.problem.targets <= MOST_TARGETS
    if takes_stripes(problem.data, type(objective.kernels), len(problem.basis.terms)):
        yield from filter(None, (_from_stripes(objective, dtype) for dtype in _promising(objective)))
    elif objective.kept and problem.device == CPU and few_targets and objective.rough_dtype == torch.float64:
        yield _from_kept(objective, size, seed)


def longest(design: Nimble, most: int) -> NDArray[np.intp]:
    """The positions of up to `most` rows whose features, (terms, rows), are much longer than average."""
    lengths = as_array(library(design).einsum("ij,ij->j", design, design))
    cut = 2 * lengths.sum() / len(lengths)
    while len(long := (lengths > cut).nonzero()[0]) > most:
        cut *= 2
    return long


def _promising(objective: Objective) -> list[torch.dtype]:
    """The arithmetics to try. Where a failure would be dear, a small sample first rules out the hopeless."""
    problem, dtypes = objective.problem, list(dict.fromkeys([objective.rough_dtype, torch.float64]))
    if problem.size < DEAR_TERMS or problem.survey.rows * problem.size**2 < DEAR_WORK:
        return dtypes
    sample = problem.coverage.with_every_stray
    problem.data.rows_read += len(sample)
    products = as_array(objective.kernels.products(sample.weighted, torch.float64))
    # The stripes, being more rows, may be better conditioned.
    return [
        dtype for dtype in dtypes if problem.cholesky(problem.curvature_in(products, dtype), 30 * MOST_ERROR)
    ]


def _from_stripes(objective: Objective, dtype: torch.dtype) -> Excerpt | None:
    problem, kernels, strays = objective.problem, objective.kernels, objective.problem.coverage.strays
    rows, count, stray_rows = problem.data.rows_in_place(), problem.survey.rows, len(strays or ())
    assert rows is not None
    share = min(max(ENOUGH_STRIPED * problem.size / count, 1 / 8), 1 / 4)
    stripes = Stripes.across(len(rows), share - stray_rows / count)
    striped = stripes.marked(rows.used.numpy()) if isinstance(rows, Masked) else stripes.rows
    if not 0 < striped <= count / 4 - stray_rows:  # a mask may fall in step with them
        return None
    problem.data.rows_read += striped + stray_rows
    box, stands_for = None if strays is None else problem.coverage.box, count / striped
    products = as_array(kernels.products(rows, dtype, stripes, box)) * stands_for
    if strays is not None:  # one at a rare level within the box may count twice, which the slack allows for
        products += as_array(kernels.products(strays.weighted, dtype))
    return Excerpt(products, dtype, striped + stray_rows, stands_for, strays)


def _from_kept(objective: Objective, size: int, seed: int | np.random.Generator) -> Excerpt:
    problem, count = objective.problem, objective.problem.survey.rows
    rows = problem.data.read(0, count)
    features, targets, weight = objective.kernels.expand(rows)
    assert targets is not None
    if problem.coverage.strays_in_bulk or weight is not None:
        long = longest(as_array(objective.kernels.design(rows)), size // 2)
        index, counts = even_besides(long, count, size, seed)
    else:
        index, counts = even_positions(count, size, seed), np.array(count / size)
    problem.data.rows_read += len(index)
    columns = np.concatenate([features.take(index, 1), targets.take(index, 1)])
    columns *= np.sqrt(counts if weight is None else counts * weight[index])
    return Excerpt(square(columns), torch.float64, len(index), float(counts.max()))
