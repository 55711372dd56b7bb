"""Curves whose scaling is known to have made their features orthonormal, so that they need no factor."""

import numpy as np

from polytorch.host import nimble, to_device
from polytorch.solvers.problem import Problem

LINE_SLACK = 4.0  # the mean is rounded, which matters where values differ only in their last bit
ROUNDING_SLACK = 1.01


def known_slack(problem: Problem) -> float | None:
    """At most how many times the identity overstates the curvature, where that is known."""
    survey, terms, ranked = problem.survey, problem.basis.terms, problem.coverage.ranked
    if terms.inputs > 1 or problem.size < len(terms) or problem.penalty is not None:
        return None
    if ranked is not None and problem.settings.scaling == "orthonormal":
        in_newtons_form = not problem.basis.numbers.coupling[1:].all()
        return None if in_newtons_form else ROUNDING_SLACK * float(nimble(ranked.counts()).max())
    if len(terms) != 2 or survey.guessed or survey.sample.rows.weight is not None:
        return None
    marks = to_device(survey.inputs.mean + np.array([[0], survey.inputs.deviation]), problem.device)
    at_mean, a_deviation_on = problem.basis.features(marks)[1].tolist()
    return LINE_SLACK if abs(at_mean) + abs(a_deviation_on - 1) < 1e-3 else None
