"""The closed form, in float64 and in chunks. It judges descent, so it uses none of descent's kernels."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from polytorch.data.passes import whole_pass
from polytorch.host import as_array, nimble, to_device, to_host
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows
from polytorch.settings import EXACT_GAP
from polytorch.solvers.accuracy import LEAST_GAP, Rounding, beyond_precision, gap_unit, rounding_gap
from polytorch.solvers.augmented import Reweighting, augmented
from polytorch.solvers.factor import (
    EPSILON,
    Factor,
    chunk_rows,
    refuse_unfactorable,
    require_finite,
    triangle,
)
from polytorch.solvers.huber import estimate_threshold, rests_on_few_rows
from polytorch.solvers.moments import products_by_moments
from polytorch.solvers.problem import Problem, Solution
from polytorch.solvers.products import gram, gram_rows
from polytorch.threads import thread_count

Method = Literal["auto", "qr", "normal"]

ACCURATE = 2e-10  # a gap that needs no refinement
CHEAP_REFINEMENT = 1e7  # rows · terms², below which refinement is too cheap to skip
REWEIGHTINGS, USUAL_REWEIGHTINGS = 500, 10
NORMAL_CUTOFF = 1e-6  # singular values that the normal equations cannot tell from zero


def solve_exactly(problem: Problem, method: Method) -> Solution:
    """`auto` takes the normal equations where they are accurate, and otherwise QR, which is slower."""
    rows = problem.survey.rows
    refuse_unfactorable(problem.size if method == "normal" else rows, problem.size, "the closed form")
    solution = _least_squares(problem, method, None)
    return _reweighted(problem, method, solution) if problem.robust else solution


def _reweighted(problem: Problem, method: Method, solution: Solution) -> Solution:
    """Huber's loss by reweighted least squares, one target at a time."""
    kernels = Kernels(problem.basis)
    weights, change = solution.weights, math.inf
    assert solution.factor is not None
    for _ in range(REWEIGHTINGS):
        threshold = estimate_threshold(problem, kernels, problem.expand(weights))
        fits = [
            _least_squares(problem, method, (target, weights[:, target], threshold[target]))
            for target in range(problem.targets)
        ]
        before, weights = weights, torch.stack([fit.weights[:, at] for at, fit in enumerate(fits)], dim=1)
        squares = np.array([fit.squares[at] for at, fit in enumerate(fits)])
        moved, limit = to_host((solution.factor.norms * (weights - before)).norm(dim=0), threshold)
        change = float((moved / gap_unit(problem, problem.residual_length(squares, limit))).max())
        if change < max(ACCURATE, min(max(fit.gap_estimate for fit in fits) - LEAST_GAP, EXACT_GAP)):
            break
    gap = 100 * change + max(fit.gap_estimate for fit in fits)
    status = solution.status if gap <= EXACT_GAP else "precision-limited"
    if rests_on_few_rows(problem, kernels, problem.expand(weights), threshold):
        status, gap = "precision-limited", math.inf
    return replace(
        solution,
        weights=weights,
        squares=as_array(_gradient(problem, weights, None)[1]),
        gap_estimate=gap,
        status=status,
    )


def _least_squares(problem: Problem, method: Method, huber: Reweighting | None) -> Solution:
    rows, size = problem.survey.rows, problem.size
    solved = None
    if method == "normal" or (method == "auto" and rows >= size):
        solved = _by_normal_equations(problem, huber, any_rank=method == "normal")
    used: Method = "qr" if solved is None else "normal"
    factor, weights, squares = solved or _by_qr(problem, huber)

    rounding = Rounding(problem, factor)
    growth = rounding(as_array(weights), gap_unit(problem, as_array(squares.sqrt())))
    error = growth * EPSILON * factor.condition  # of the normal equations
    if used == "qr":
        # Equal rows round alike, so QR's error can be 100 times what theory expects. It is measured.
        weights, squares, error = _refined(problem, huber, factor, weights)
        if error > ACCURATE:
            weights, squares, error = _refined(problem, huber, factor, weights)
            error *= 2  # what is left is noise, and the last step has drawn it anew
    elif error > ACCURATE or rows * size**2 < CHEAP_REFINEMENT or problem.penalty is not None:
        weights, squares, _ = _refined(problem, huber, factor, weights)
        error *= factor.condition**2 * EPSILON

    gap = rounding_gap(rounding(as_array(weights), gap_unit(problem, as_array(squares.sqrt())))) + error
    if beyond_precision(problem, factor, problem.coverage.whole):
        gap = float("inf")
    status: Literal["converged", "precision-limited"] = (
        "converged" if gap <= EXACT_GAP else "precision-limited"
    )
    return Solution(weights, as_array(squares), status, gap, factor.rank, used, "torch", factor=factor)


def _refined(
    problem: Problem, huber: Reweighting | None, factor: Factor, weights: Tensor
) -> tuple[Tensor, Tensor, float]:
    """The weights after a Newton step, with the sum of squares and the gap before it. One pass."""
    gradient, squares = _gradient(problem, weights, huber)
    step = factor.to_whitened(gradient)
    length, residual = to_host(step.norm(dim=0), squares.sqrt())
    return weights - factor.from_whitened(step), squares, float((length / gap_unit(problem, residual)).max())


def expected_seconds(rows: int, terms: int, device: torch.device, huber_targets: int) -> float:
    """A rough time for the closed form. It reads no clock, so a machine always gives a config one answer."""
    speed = 5e12 if device.type == "cuda" else 2.5e10 * thread_count()
    solves = 1 + USUAL_REWEIGHTINGS * huber_targets
    return solves * (rows * (terms**2 / 2 + 100 * terms) + min(rows, terms) * terms**2) / speed


def _batches(problem: Problem, size: Callable[[int, torch.device], int] = chunk_rows) -> Iterator[Rows]:
    return problem.data.batches("closed form", size(len(problem.basis.terms), problem.device))


def _penalty(problem: Problem) -> list[Tensor]:
    """The penalty's rows as one more chunk, to be added once all workers' rows are in."""
    if problem.penalty is None:
        return []
    return [
        torch.cat([problem.penalty, problem.penalty.new_zeros(problem.targets, problem.penalty.shape[1])])
    ]


def _by_normal_equations(
    problem: Problem, huber: Reweighting | None, any_rank: bool
) -> tuple[Factor, Tensor, Tensor] | None:
    size = problem.size
    products = products_by_moments(problem) if huber is None else None
    if products is None:
        products = _products(problem, huber)
    for chunk in _penalty(problem):
        products = products + chunk @ chunk.T
    with_targets = products[:size, size:]
    factor: Factor | None = problem.cholesky(products[:size, :size].clone(), 1e-6)
    if factor is None:
        if not any_rank:
            return None
        norms = require_finite(products).diagonal()[:size].sqrt().clamp(min=1e-150)
        values, vectors = torch.linalg.eigh(products[:size, :size] / norms / norms[:, None])
        factor = problem.spectral(values.clamp(min=0).sqrt()[:, None] * vectors.T * norms, NORMAL_CUTOFF)
    weights = to_device(factor.newton(nimble(with_targets)), problem.device)
    return factor, weights, (products.diagonal()[size:] - (weights * with_targets).sum(0)).clamp(min=0)


def _by_qr(problem: Problem, huber: Reweighting | None) -> tuple[Factor, Tensor, Tensor]:
    size, reduced = problem.size, _triangle(problem, huber)
    design, targets = reduced[:, :size], reduced[:, size:]
    factor = problem.spectral(design)
    weights = factor.from_whitened(factor.left.T @ targets)
    return factor, weights, (design @ weights - targets).square().sum(0)


@whole_pass
def _products(problem: Problem, huber: Reweighting | None) -> Tensor:
    width = problem.size + problem.targets
    design = partial(augmented, problem, huber)
    return problem.data.workers.sum(
        gram(_batches(problem, gram_rows), design, width, torch.float64, problem.device)
    )


@whole_pass
def _triangle(problem: Problem, huber: Reweighting | None) -> Tensor:
    width = problem.size + problem.targets
    own = triangle(map(partial(augmented, problem, huber), _batches(problem)), width, problem.device)
    parts = [part.T for part in problem.data.workers.gather(own)] + _penalty(problem)
    return own if len(parts) == 1 else triangle(parts, width, problem.device)


@whole_pass
def _gradient(problem: Problem, weights: Tensor, huber: Reweighting | None) -> tuple[Tensor, Tensor]:
    """Half the gradient and the sum of squares, from the residuals themselves."""
    sums = weights.new_zeros(problem.size + 1, problem.targets)
    for chunk in map(partial(augmented, problem, huber), _batches(problem)):
        design = chunk[: problem.size]
        residual = design.T @ weights - chunk[problem.size :].T
        sums[:-1] += design @ residual
        sums[-1] += residual.square().sum(0)
    sums = problem.data.workers.sum(sums)
    return problem.penalised(sums[:-1], weights), sums[-1]
