"""Descent on Huber's loss: conjugate directions by BFGS, with a line search, as the loss is not quadratic."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from polytorch.host import Nimble, library, nimble, to_device
from polytorch.kernels.rows import Rows
from polytorch.solvers.directions import Point
from polytorch.solvers.huber import threshold_of
from polytorch.solvers.objective import Objective, Slope
from polytorch.solvers.problem import Problem

MEMORY = 30
STEPS_PER_THRESHOLD = 20
SEARCH_STEPS = 25
# Of an outlier's weight in reweighted least squares. With none, a step on a flat stretch would be endless.
OUTLIER_CURVATURE = 0.01
NUDGE = 1e-4  # of the threshold, to see how much of it comes back through the residuals
OUTLYING = 1e15  # times the targets' typical spread


class _Pair(NamedTuple):
    move: Nimble
    change: Nimble  # of the gradient
    curvature: float


def without_huge_outliers(problem: Problem, rows: Rows) -> Rows:
    """For the start by least squares, which they would spoil."""
    reach = to_device(OUTLYING * problem.target_scale * problem.typical_spread, problem.device)
    middle = to_device(problem.survey.robust_targets[0], problem.device)
    return Rows(rows.x, rows.y.double().clamp(middle - reach, middle + reach), rows.weight)


def huber_points(
    objective: Objective,
    slope_at: Callable[[Nimble], Slope],
    weights: Nimble,
    precondition: Callable[[Nimble], Nimble],
) -> Iterator[Point]:
    """Points whose threshold is that of their own residuals. In between it is fixed, for a convex loss."""
    pairs: deque[_Pair] = deque(maxlen=MEMORY)
    length = 0.0
    while True:
        objective.update_threshold(weights)
        slope = slope_at(weights)
        yield Point(
            weights, slope, precondition(slope.gradient), library(weights).full_like(slope.loss, length)
        )
        first = None
        for _ in range(STEPS_PER_THRESHOLD):
            direction = -_inverse_curvature(slope.gradient, pairs, precondition)
            descent = -_dot(direction, slope.gradient)
            first = first or descent
            if not descent > first / 100:  # a new threshold will move the optimum by more than is left
                break
            length, reached = _line_search(objective, slope_at, weights, slope, direction)
            move, change = length * direction, reached.gradient - slope.gradient
            if (curvature := _dot(move, change)) > 0:
                pairs.append(_Pair(move, change, curvature))
            weights, slope = weights + move, reached


def newton_distances(objective: Objective, rows: Rows, weights: Nimble, gradient: Nimble) -> Iterator[float]:
    """How far each target's predictions are from the optimum, by Newton's step on rows that stand for all.

    A small gradient alone does not tell. Only the rows within the threshold curve the loss, and they may
    be few or light; and each step moves the threshold, which moves the optimum again.
    """
    problem, huber = objective.problem, objective.huber
    assert huber is not None
    residuals = objective.predict(rows.x, weights) - problem.basis.scaled_targets(rows.y)
    for target, residual in enumerate(residuals.T):
        share = huber[target] / residual.abs()
        factor = objective.factor(rows.reweighted(torch.where(share < 1, OUTLIER_CURVATURE * share, 1)))
        # With no targets, a model that is 1 everywhere has the gradient Σ weight · features.
        outliers = rows.untargeted().reweighted(torch.where(share < 1, share * residual, 0))
        one = problem.zeros(len(problem.basis.terms), 1)
        one[0] += 1
        pull = problem.contract(nimble(objective.kernels.gradient(outliers, one))[:-1])
        steps = factor.newton(library(pull).hstack([gradient[:, target, None], pull]))
        move, response = objective.predict(rows.x, steps).T
        before, after = threshold_of(
            torch.stack([residual, residual - NUDGE * response], 1).abs_(), rows.weight
        )
        feedback = (after / before - 1) / NUDGE
        yield float((rows.weights() @ move.square()).sqrt() / (1 - feedback).abs().clamp(max=1))


def _inverse_curvature(
    gradient: Nimble, pairs: deque[_Pair], precondition: Callable[[Nimble], Nimble]
) -> Nimble:
    shares = []
    for move, change, curvature in reversed(pairs):
        shares.append(_dot(move, gradient) / curvature)
        gradient = gradient - shares[-1] * change
    step = precondition(gradient)
    for (move, change, curvature), share in zip(pairs, reversed(shares), strict=True):
        step = step + (share - _dot(change, step) / curvature) * move
    return step


def _line_search(
    objective: Objective,
    slope_at: Callable[[Nimble], Slope],
    weights: Nimble,
    start: Slope,
    direction: Nimble,
) -> tuple[float, Slope]:
    """A length at which the loss is lower and its slope has flattened (Wolfe's conditions)."""
    steepness, loss = _dot(direction, start.gradient), objective.value(start, weights)
    short, long, length = 0.0, math.inf, 1.0
    for attempt in range(SEARCH_STEPS):
        if attempt:
            length = 4 * length if long == math.inf else (short + long) / 2 if short else long / 4
        trial = weights + length * direction
        slope = slope_at(trial)
        along = _dot(direction, slope.gradient)
        if along < 0.9 * steepness:
            short = length
        elif along > -steepness or (along > 0 and not objective.value(slope, trial) <= loss * (1 + 1e-14)):
            long = length
        else:
            break
    return length, slope


def _dot(a: Nimble, b: Nimble) -> float:
    return float((a * b).sum())
