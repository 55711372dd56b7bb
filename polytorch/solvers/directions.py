"""Conjugate directions with exact step lengths, at one gradient per step."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from polytorch.solvers.objective import Slope


class Point(NamedTuple):
    """Weights at which the gradient g was measured, not inferred."""

    weights: Tensor
    slope: Slope
    newton: Tensor  # M·g, for the preconditioner M
    step_size: Tensor  # (targets,)


def conjugate_points(
    slope_at: Callable[[Tensor], Slope], weights: Tensor, precondition: Callable[[Tensor], Tensor]
) -> Iterator[Point]:
    """Descend from `weights` for as long as the caller asks for points.

    Each step measures the gradient at a trial point along the direction. The loss is quadratic, so the
    gradients at the two ends give the lowest point on the line, and the gradient there, by interpolation.
    """

    def measure(at: Tensor, step_size: Tensor) -> Point:
        slope = slope_at(at)
        return Point(at, slope, precondition(slope.gradient), step_size)

    step_size = weights.new_ones(weights.shape[1])
    point = measure(weights, 0 * step_size)
    yield point
    gradient, newton, direction = point.slope.gradient, point.newton, -point.newton
    while True:
        point = measure(torch.addcmul(weights, step_size, direction), step_size)
        yield point
        change = point.slope.gradient - gradient
        curvature = (direction * change).sum(0)
        descent = -(direction * gradient).sum(0)
        # At the limit of precision the line says nothing: start afresh from the trial point.
        sound = (curvature > 0) & (descent > 0)
        share = (descent / curvature).where(sound, 1.0)
        weights = weights.lerp(point.weights, share)
        gradient, newton = gradient.lerp(point.slope.gradient, share), newton.lerp(point.newton, share)
        direction = ((newton * change).sum(0) / curvature).where(sound, 0.0) * direction - newton
        step_size = step_size * share
