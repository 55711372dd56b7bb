"""How much float32 loses on these features, by trial.

No formula would do: the error grows with fine clusters, an unstable recurrence and values that underflow.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from polytorch.host import Array, Nimble, nimble, to_device, to_host
from polytorch.solvers.factor import Factor
from polytorch.solvers.objective import Objective, Slope
from polytorch.solvers.problem import Problem


class Float32Error(NamedTuple):
    """Of AᵀA·d, as a share of it."""

    seen: float = 0.0  # for one fixed and unstructured d
    worst: float = 0.0  # with a margin for any other


def try_float32(objective: Objective, factor: Factor) -> Float32Error:
    if objective.rough_dtype != torch.float32:
        return Float32Error()
    problem = objective.problem
    mixture = to_device(np.sin(np.arange(1.0, factor.rank + 1)[:, None] ** 2), problem.device)
    exact, rough = _in_both(objective.curvature, problem, factor, nimble(factor.from_whitened(mixture)))
    squared = float(np.vdot(rough - exact, rough - exact) / np.vdot(exact, exact))
    seen = math.sqrt(squared) if squared < 1 else 1.0
    return Float32Error(seen, 4 * math.sqrt(factor.rank) * seen)


def float32_shift(objective: Objective, factor: Factor, weights: Nimble) -> Array:
    """(targets,): how far float32 moves the predictions of the optimum, seen from these weights near it."""
    exact, rough = _in_both(objective.on_sample, objective.problem, factor, weights)
    return np.linalg.norm(rough - exact, axis=0)


def _in_both(
    slope: Callable[..., Slope], problem: Problem, factor: Factor, weights: Nimble
) -> Sequence[Array]:
    """The whitened gradient on a sample, in float64 and in float32."""
    rows = problem.coverage.with_every_stray.weighted
    slopes = (slope(rows, weights, dtype) for dtype in (torch.float64, torch.float32))
    return to_host(*(factor.to_whitened(to_device(each.gradient, problem.device)) for each in slopes))
