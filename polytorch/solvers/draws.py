"""How mini-batches draw their rows, and the curvature that a step on one of them can meet."""

import math
from functools import partial

import numpy as np
from torch import Tensor

from polytorch.data.sampling import Sample
from polytorch.data.shuffle import Importance, count_windows
from polytorch.host import to_device
from polytorch.kernels.rows import Rows
from polytorch.solvers.factor import Factor
from polytorch.solvers.leverage import Leverage, sketched
from polytorch.solvers.objective import Objective
from polytorch.solvers.updates import Curvature

SKETCHES = 8
HEAVY = 8  # times the curvature of all rows, which one row alone gives the batch that it falls in


def plan_draws(
    objective: Objective, factor: Factor, sample: Sample, batch_rows: int, random: np.random.Generator
) -> tuple[Importance | None, Curvature]:
    """A heavy row would jolt one step in each epoch. Drawn by leverage, it joins many with less weight."""
    problem, rows = objective.problem, objective.problem.survey.rows
    normals = random.standard_normal((factor.rank, SKETCHES)) / math.sqrt(SKETCHES)
    directions = factor.from_whitened(to_device(normals, problem.device))
    leverage_of = sketched(objective.kernels, problem.expand(directions))
    leverages = leverage_of(sample.rows)
    longest_row = float(leverages.max()) * rows
    if problem.settings.precondition == "none":
        trace = float(leverages @ sample.counts())  # no less than the highest curvature
        if problem.penalty is not None:
            trace += float((problem.penalty.T @ directions).square().sum())
        return None, Curvature(0.0, trace, longest_row)
    if longest_row < HEAVY * batch_rows:
        return None, Curvature(1.0, 4.0, longest_row)
    # A row's weight is spread only over the batches of its own window.
    spread_row = 2 * factor.rank + longest_row * batch_rows * count_windows(problem.data, rows) / rows
    return partial(_at_least, leverage_of, factor.rank / rows), Curvature(1.0, 4.0, spread_row)


def _at_least(leverage_of: Leverage, average: float, rows: Rows) -> Tensor:
    """Ordinary rows then all come about once. No true leverage passes 1."""
    return leverage_of(rows).nan_to_num_(1).clamp_(average, 1)
