"""Conjugate directions with exact step lengths, at one gradient per step."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from polytorch.host import dots, library, nimble, to_device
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

    def measure(at: Any, step_size: Any) -> tuple[Point, Any, Any]:
        trial = to_device(at, device)
        slope = slope_at(trial)
        point = Point(trial, slope, precondition(slope.gradient), to_device(step_size, device))
        return point, nimble(slope.gradient), nimble(point.newton)

    device, place = weights.device, nimble(weights)
    xp = library(place)
    step_size = xp.zeros(place.shape[1], dtype=place.dtype, device=place.device)
    point, gradient, newton = measure(place, step_size)
    yield point
    direction, step_size = -newton, step_size + 1
    while True:
        point, new_gradient, new_newton = measure(place + step_size * direction, step_size)
        yield point
        change = new_gradient - gradient
        curvature, descent = dots(direction.T, change.T), -dots(direction.T, gradient.T)
        # At the limit of precision the line says nothing: start afresh from the trial point.
        sound = xp.minimum(curvature, descent) > 0
        share = xp.where(sound, descent / curvature, 1.0)
        step_size = step_size * share
        place, gradient = place + step_size * direction, gradient + share * change
        newton = newton + share * (new_newton - newton)
        direction = xp.where(sound, dots(newton.T, change.T) / curvature, 0.0) * direction - newton
