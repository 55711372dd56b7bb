"""Conjugate directions with exact step lengths, at one gradient per step."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from polytorch.host import Nimble, dots, library
from polytorch.solvers.objective import Slope


class Point(NamedTuple):
    """Weights at which the gradient g was measured, not inferred."""

    weights: Nimble
    slope: Slope
    newton: Nimble  # M·g, for the preconditioner M
    step_size: Nimble  # (targets,)


def conjugate_points(
    slope_at: Callable[[Nimble], Slope], place: Nimble, precondition: Callable[[Nimble], Nimble]
) -> Iterator[Point]:
    """Descend from the weights `place` for as long as the caller asks for points.

    Each step measures the gradient at a trial point along the direction. The loss is quadratic, so the
    gradients at the two ends give the lowest point on the line, and the gradient there, by interpolation.
    """
    xp, slope = library(place), slope_at(place)
    gradient, newton = slope.gradient, precondition(slope.gradient)
    yield Point(
        place, slope, newton, step_size := xp.zeros(len(slope.loss), dtype=place.dtype, device=place.device)
    )
    uphill, step_size = newton, step_size + 1
    while True:
        move = step_size * uphill
        slope = slope_at(trial := place - move)
        new_newton = precondition(slope.gradient)
        yield Point(trial, slope, new_newton, step_size)
        fall = gradient - slope.gradient
        curvature, descent = dots(uphill.T, fall.T), dots(uphill.T, gradient.T)
        # At the limit of precision the line says nothing: start afresh from the trial point.
        sound = xp.minimum(curvature, descent) > 0
        share = xp.where(sound, descent / curvature, 1.0)
        place, gradient, step_size = place - share * move, gradient - share * fall, share * step_size
        newton = newton + share * (new_newton - newton)
        uphill = newton - xp.where(sound, dots(newton.T, fall.T) / curvature, 0.0) * uphill
