"""The problem as descent sees it: gradients from the fastest kernels at hand."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from polytorch.data.guessing import WrongGuess, confirmed
from polytorch.data.passes import whole_pass
from polytorch.host import Nimble, as_array, nimble, to_device
from polytorch.kernels.expanded import Expanded
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows
from polytorch.solvers.factor import Factor, chunk_rows, triangle
from polytorch.solvers.huber import estimate_threshold, first_threshold
from polytorch.solvers.problem import Problem
from polytorch.solvers.products import gram, gram_rows

MOST_ERROR = 1e-3  # that rounding may leave in a factor


class Slope(NamedTuple):
    gradient: Nimble  # (size, targets): half that of the summed loss and the penalty
    loss: Nimble  # (targets,): summed, without the penalty


class Objective:
    """Weights are free ones, as `nimble` gives them."""

    needs_sample = False  # the preconditioner's rows have a later use, so an excerpt will not do

    def __init__(self, problem: Problem, kernels: Kernels, precision: str = "auto") -> None:
        self.problem, self.kernels = problem, kernels
        # Only compiled kernels gain enough from float32 to take it unasked, for steps far from the optimum.
        mixed = precision == "auto" and type(kernels) is not Kernels and not problem.robust
        single = (mixed or precision == "float32") and problem.fits_float32
        self.rough_dtype = torch.float32 if single else torch.float64
        self.final_dtype = torch.float64 if mixed else self.rough_dtype
        self.huber: Tensor | None = None  # the threshold, once there is one
        rows = problem.data.rows_in_place()
        self.kept = kernels.expand(rows).parts() if rows is not None and kernels.keep(rows) else []

    def on_all(self, weights: Nimble, dtype: torch.dtype = torch.float64, targeted: bool = True) -> Slope:
        """One pass; unless `targeted`, as if y were zero."""
        problem = self.problem
        if self.kept and targeted and dtype == torch.float64:
            problem.data.rows_read += problem.survey.rows
            return self._on_expanded(self.kept, weights, self.huber)
        sums = _sums(problem, self.kernels, self._model(weights), dtype, self.huber, 1, targeted)
        return self.slope(nimble(sums), weights)

    def update_threshold(self, weights: Nimble) -> None:
        """For Huber's loss, take the threshold from the residuals at these weights, in one pass."""
        if self.problem.robust:
            threshold = estimate_threshold(self.problem, self.kernels, self._model(weights))
            self.huber = first_threshold(self.problem, threshold) if self.huber is None else threshold

    def value(self, slope: Slope, weights: Nimble) -> float:
        """What descent lowers: the summed loss of all targets, and the penalty."""
        penalty = self.problem.penalty
        size = 0 if penalty is None else ((nimble(penalty).T @ weights) ** 2).sum()
        return float(slope.loss.sum() + size)

    def on_head(self, weights: Nimble, share: float, dtype: torch.dtype) -> Slope:
        """An estimate from the first rows alone, which is only as good as their order is random."""
        sums = _sums(self.problem, self.kernels, self._model(weights), dtype, self.huber, share)
        return self.slope(nimble(sums) / share, weights)

    def confirming_survey(self, weights: Nimble) -> Slope:
        """`on_all` in float64, in the pass that a guessed survey is waiting for."""
        problem = self.problem
        (rows,) = problem.data.sweep("training")
        sums, extent = self.kernels.gradient_and_extent(rows, self._model(weights))
        slope = self.slope(nimble(sums), weights)
        if not math.isfinite(slope.loss.sum()):
            raise WrongGuess
        problem.set_survey(confirmed(problem.survey, problem.coverage, extent))
        return slope

    def squares(self, weights: Nimble) -> Tensor:
        """The summed squared residuals, whatever the loss. One pass."""
        return _sums(self.problem, self.kernels, self._model(weights), torch.float64, None)[-1]

    def mean_loss(self, rows: Rows, weights: Nimble) -> Tensor:
        """(targets,), on any rows."""
        return self.kernels.gradient(rows, self._model(weights), huber=self.huber)[-1] / rows.weights().sum()

    def on_sample(self, rows: Rows, weights: Nimble, dtype: torch.dtype = torch.float64) -> Slope:
        """The slope of the squared loss, from weighted rows that stand for all."""
        self._count(rows)
        if dtype == torch.float64 and self.kernels.keeps(rows.x):
            return self._on_expanded([self.kernels.expand(rows)], weights, None)
        return self.slope(nimble(self.kernels.gradient(rows, self._model(weights), dtype)), weights)

    def curvature(self, rows: Rows, directions: Nimble, dtype: torch.dtype = torch.float64) -> Slope:
        """`on_sample` as if every scaled target were zero, for any number of columns."""
        return self.on_sample(rows.untargeted(), directions, dtype)

    def slope(self, sums: Nimble, weights: Nimble) -> Slope:
        """From the kernels' sums over all rows, or an estimate of them."""
        return Slope(self.problem.penalised(self.problem.contract(sums[:-1]), weights), sums[-1])

    def predict(self, x: Tensor, weights: Nimble, dtype: torch.dtype = torch.float64) -> Tensor:
        return self.kernels.evaluate(x, self._model(weights), dtype)

    def gram(self, rows: Rows, dtype: torch.dtype) -> Tensor:
        """AᵀA for the weighted design of a sample, with the penalty."""
        problem, design = self.problem, partial(self._design, dtype=dtype)
        if self.kernels.fuses(len(problem.basis.terms)):
            self._count(rows)
            return problem.curvature_in(as_array(self.kernels.products(rows.untargeted(), dtype)), dtype)
        chunks = self._chunks(rows, gram_rows)
        return problem.with_penalty(gram(chunks, design, problem.size, dtype, problem.device))

    def factor(self, rows: Rows) -> Factor:
        """Of the same, in float64: Cholesky's where that is accurate, and otherwise from QR."""
        problem = self.problem
        if len(rows) >= problem.size and (
            factor := problem.cholesky(self.gram(rows, torch.float64), MOST_ERROR)
        ):
            return factor
        penalty = [] if problem.penalty is None else [problem.penalty]
        chunks = chain(map(self._design, self._chunks(rows, chunk_rows)), penalty)
        return problem.spectral(triangle(chunks, problem.size, problem.device))

    def _on_expanded(self, parts: list[Expanded], weights: Nimble, huber: Tensor | None) -> Slope:
        problem = self.problem
        model, limit = problem.expand(weights), None if huber is None else nimble(huber)
        gradient, loss = parts[0].sums(model, limit)
        for part in parts[1:]:
            more_gradient, more_loss = part.sums(model, limit)
            gradient, loss = gradient + more_gradient, loss + more_loss
        return Slope(problem.penalised(problem.contract(gradient), weights), loss)

    def _model(self, weights: Nimble) -> Tensor:
        """The weights as the kernels take them."""
        return to_device(self.problem.expand(weights), self.problem.device)

    def _chunks(self, rows: Rows, most: Callable[[int, torch.device], int]) -> Iterator[Rows]:
        self._count(rows)
        size = most(len(self.problem.basis.terms), self.problem.device)
        return rows.split(len(rows) if self.kernels.keeps(rows.x) else size)

    def _design(self, rows: Rows, dtype: torch.dtype = torch.float64) -> Tensor:
        return self.problem.contract(self.kernels.design(rows, dtype))

    def _count(self, rows: Rows) -> None:
        self.problem.data.rows_read += len(rows)


@whole_pass
def _sums(
    problem: Problem,
    kernels: Kernels,
    weights: Tensor,
    dtype: torch.dtype,
    huber: Tensor | None,
    share: float = 1,
    targeted: bool = True,
) -> Tensor:
    sums = None
    for rows in problem.data.sweep("training", share=share):
        part = kernels.gradient(rows if targeted else rows.untargeted(), weights, dtype, huber)
        sums = part if sums is None else sums.add_(part)
    if sums is None:
        sums = problem.zeros(len(weights) + 1, weights.shape[1])
    return problem.data.workers.sum(sums)
