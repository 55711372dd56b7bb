"""How close to the optimum float arithmetic can come, and when a fit must say that it fell short."""

import numpy as np
import torch

from polytorch.data.sampling import Sample
from polytorch.host import Array, largest, to_device, to_host
from polytorch.kernels.basis import Basis
from polytorch.model.scaling import power_scales
from polytorch.solvers.factor import EPSILONS, MAX_CONDITION, Factor, Spectral, chunk_rows, triangle
from polytorch.solvers.problem import Problem

LEAST_GAP = 2e-9  # the closed form, which measures the gap, is itself no better
UNSCALED = 1e3  # the root mean square of a feature, which scaling makes about 1


def gap_unit(problem: Problem, residual: Array) -> Array:
    """(targets,): what the gap divides by, given the length of the optimal residual."""
    return np.maximum(residual, problem.least_residual)


class Rounding:
    """An upper estimate of the gap that rounding alone causes, in units of the arithmetic's epsilon."""

    def __init__(self, problem: Problem, factor: Factor) -> None:
        self._problem, self._condition = problem, factor.condition
        sizes = factor.norms
        if problem.mixing.size:  # whitening cancels digits, and every power of the result repeats the error
            growth = 1 + problem.basis.terms.powers @ np.abs(problem.mixing).sum(1, keepdims=True) / 2
            sizes = sizes * problem.free_part(to_device(growth, problem.device))
        (self._sizes,) = to_host(sizes)

    def __call__(self, weights: Array, unit: Array) -> float:
        """For the worst target."""
        sized = (self._sizes * weights).T
        summands = np.sqrt(np.vecdot(sized, sized)) + self._problem.typical_length
        return 2 * largest(summands / unit) + self._condition


def rounding_gap(growth: float, dtype: torch.dtype = torch.float64) -> float:
    return growth * EPSILONS[dtype] + LEAST_GAP


def beyond_precision(problem: Problem, factor: Factor, sample: Sample) -> bool:
    """Whether the factor of this sample keeps a direction that it cannot resolve, or dropped a real one."""
    if factor.condition > MAX_CONDITION:
        return True
    if factor.rank >= min(problem.size, len(sample)):
        return False
    if problem.basis.terms.inputs == 1 and factor.norms.max() > UNSCALED * problem.survey.total_weight**0.5:
        return True  # a curve has only the powers that it can carry, so rows that its scaling missed hide one
    # Giving every row the same length stops a few huge ones from hiding what the rest determine.
    terms, coverage = problem.basis.terms, problem.coverage
    plain = Basis(
        terms, power_scales(terms, coverage.median, 2 / coverage.width, problem.targets).to(problem.device)
    )
    x = sample.rows.x
    if problem.size < len(terms):
        x = torch.cat([x, torch.zeros_like(x[:1])])
    chunks = (plain.features(chunk) for chunk in x.split(chunk_rows(len(terms), problem.device)))
    rows = triangle((chunk / chunk.abs().amax(0) for chunk in chunks), len(terms), problem.device)
    if not rows.isfinite().all():
        return True
    return Spectral(rows, 1 / MAX_CONDITION).rank - (len(terms) - problem.size) > factor.rank
