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
from polytorch.host import filled, nimble, to_device
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows
from polytorch.solvers.factor import chunk_rows, triangle
from polytorch.solvers.huber import estimate_threshold
from polytorch.solvers.problem import Problem
from polytorch.solvers.products import gram, gram_rows


class Slope(NamedTuple):
    gradient: Tensor  # (size, targets): half that of the summed loss and the penalty
    loss: Tensor  # (targets,): summed, without the penalty


class Objective:
    def __init__(self, problem: Problem, kernels: Kernels, precision: str = "auto") -> None:
        self.problem, self.kernels = problem, kernels
        # Only compiled kernels gain enough from float32 to take it unasked, for steps far from the optimum.
        mixed = precision == "auto" and type(kernels) is not Kernels and not problem.robust
        single = (mixed or precision == "float32") and problem.fits_float32
        self.rough_dtype = torch.float32 if single else torch.float64
        self.final_dtype = torch.float64 if mixed else self.rough_dtype
        self.huber: Tensor | None = None  # the threshold, once there is one
        self.kept = (rows := problem.data.whole()) is not None and kernels.keep(rows)

    def on_all(self, weights: Tensor, dtype: torch.dtype = torch.float64) -> Slope:
        """One pass."""
        return self.slope(self.sums(self.problem.expand(weights), dtype), weights)

    def update_threshold(self, weights: Tensor) -> None:
        """For Huber's loss, take the threshold from the residuals at these weights, in one pass."""
        if self.problem.robust:
            self.huber = estimate_threshold(self.problem, self.kernels, self.problem.expand(weights))

    def value(self, slope: Slope, weights: Tensor) -> float:
        """What descent lowers: the summed loss of all targets, and the penalty."""
        penalty = self.problem.penalty
        return float(slope.loss.sum() + (0 if penalty is None else (penalty.T @ weights).square().sum()))

    def on_head(self, weights: Tensor, share: float, dtype: torch.dtype) -> Slope:
        """An estimate from the first rows alone, which is only as good as their order is random."""
        sums = _sums(self.problem, self.kernels, self.problem.expand(weights), dtype, self.huber, share)
        return self.slope(sums / share, weights)

    def sums(self, weights: Tensor, dtype: torch.dtype, targeted: bool = True) -> Tensor:
        """The kernels' sums over all rows, for the model's weights; unless `targeted`, as if y were zero."""
        return _sums(self.problem, self.kernels, weights, dtype, self.huber, 1, targeted)

    def sums_confirming_survey(self, weights: Tensor) -> Tensor:
        """`sums` in float64, in the pass that a guessed survey is waiting for."""
        problem = self.problem
        self._count(rows := problem.data.read(0, problem.survey.rows))
        sums, extent = self.kernels.gradient_and_extent(rows, weights)
        if not math.isfinite(float(sums[-1])):
            raise WrongGuess
        problem.take_up(confirmed(problem.survey, problem.coverage, extent))
        return sums

    def squares(self, weights: Tensor) -> Tensor:
        """The summed squared residuals, whatever the loss. One pass."""
        return _sums(self.problem, self.kernels, self.problem.expand(weights), torch.float64, None)[-1]

    def on_sample(self, rows: Rows, weights: Tensor, dtype: torch.dtype = torch.float64) -> Slope:
        """The slope of the squared loss, from weighted rows that stand for all."""
        self._count(rows)
        return self.slope(self.kernels.gradient(rows, self.problem.expand(weights), dtype), weights)

    def curvature(self, rows: Rows, directions: Tensor, dtype: torch.dtype = torch.float64) -> Slope:
        """`on_sample` as if every scaled target were zero, for any number of columns."""
        return self.on_sample(rows.untargeted(), directions, dtype)

    def slope(self, sums: Tensor, weights: Tensor) -> Slope:
        """From the kernels' sums over all rows, or an estimate of them."""
        problem, parts = self.problem, nimble(sums)
        gradient, loss = to_device(parts[:-1], problem.device), to_device(parts[-1], problem.device)
        return Slope(problem.penalised(problem.contract(gradient), weights), loss)

    def predict(self, x: Tensor, weights: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        return self.kernels.evaluate(x, self.problem.expand(weights), dtype)

    def gram(self, rows: Rows, dtype: torch.dtype) -> Tensor:
        """AᵀA for the weighted design of a sample, with the penalty."""
        size, penalty = self.problem.size, self.problem.penalty
        total = filled((size, size), 0, self.problem.device, dtype)
        gram(self._chunks(rows, gram_rows), total, partial(self._design, dtype=dtype))
        return total if penalty is None else gram([penalty.to(dtype)], total)

    def triangle(self, rows: Rows) -> Tensor:
        """R of the QR factorisation of the same."""
        penalty = [] if self.problem.penalty is None else [self.problem.penalty]
        return triangle(
            chain(map(self._design, self._chunks(rows, chunk_rows)), penalty),
            self.problem.size,
            self.problem.device,
        )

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
    for rows in problem.data.batches("training", share=share):
        part = kernels.gradient(rows if targeted else rows.untargeted(), weights, dtype, huber)
        sums = part if sums is None else sums.add_(part)
    if sums is None:
        sums = problem.zeros(len(weights) + 1, weights.shape[1])
    return problem.data.workers.sum(sums)
