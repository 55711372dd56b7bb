"""What inference needs from the training rows, gathered while they are at hand. The rest is derived later."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from polytorch.data.passes import whole_pass
from polytorch.host import CPU, empty, nimble, to_device
from polytorch.kernels.basis import Scales
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows
from polytorch.settings import EXACT_GAP, FitSettings
from polytorch.solvers.exact import CHEAP_REFINEMENT
from polytorch.solvers.factor import EPSILON, MAX_CONDITION, Factor, cholesky, chunk_rows, triangle
from polytorch.solvers.moments import products_by_moments
from polytorch.solvers.problem import Problem, Solution
from polytorch.solvers.products import gram, gram_rows

AUTO_TERMS = 1_000  # `inference: auto` keeps no larger matrix than this squared, which is 8 MB
CHEAP_WORK = 100_000  # rows × terms for which one more pass takes under a millisecond
NEAR_OPTIMUM = 0.1  # in standard errors
PROBES = 4


@dataclass(frozen=True, eq=False)
class Evidence:
    """On the CPU. With A for the weighted design in the basis of `scales`, A @ root is orthonormal."""

    scales: Scales  # the check's, if the factor was, so not always the model's
    weights: Tensor  # (terms, targets): the optimum in that basis
    root: Tensor  # (terms, rank)
    norms: Tensor  # (terms, 1): of the columns of A; zero for the weight that "no intercept" fixes
    probes: Tensor  # (terms, any): random weights, huge in every direction that the data leave open
    total_weight: float
    log_weights: float  # Σ log(weight of the row)


def obstacle(settings: FitSettings, rows: int, rank: int, gap: float) -> str | None:
    """Why the least-squares formulas do not hold for this fit, if they do not."""
    if settings.l2:
        return "the least-squares formulas do not hold with a ridge penalty; fit with l2: 0"
    if settings.loss == "huber":
        return "the least-squares formulas do not hold for the Huber loss; fit with loss: mse"
    if rows <= rank:
        return f"{rows} rows and {rank} terms leave no degrees of freedom for the noise; lower degree"
    # No coefficient is further from the optimum than this many of its standard errors.
    if gap > EXACT_GAP and gap * math.sqrt(rows - rank) > NEAR_OPTIMUM:
        advice = (
            "make it converge to 1e-6" if settings.optimizer == "conjugate" else "use optimizer: conjugate"
        )
        size = f"its gap may be {gap:.2g}" if math.isfinite(gap) else "it is precision-limited"
        return f"the formulas hold at the optimum, which this fit may have missed ({size}); {advice}"
    return None


def gather_evidence(
    problem: Problem, solution: Solution, settings: FitSettings, kernels: Kernels
) -> Evidence | None:
    """From the solver's factor where it has an accurate one, and otherwise from one more pass."""
    rows, size, factor = problem.survey.rows, problem.size, solution.factor
    cheap = size <= AUTO_TERMS and (factor is not None or rows * size <= CHEAP_WORK)
    wanted = cheap if settings.inference == "auto" else settings.inference
    if not wanted or obstacle(settings, rows, solution.rank, solution.gap_estimate):
        return None

    error = 1e-11 if rows * size**2 < CHEAP_REFINEMENT else 1e-6  # on small data the last digits cost nothing
    design, correction = partial(_design, problem, kernels), None
    if factor is None:
        summed = products_by_moments(problem)
        products = _products(problem, design) if summed is None else summed[:size, :size]
        factor = problem.cholesky(products, error)
    elif (factor.squared or solution.method == "normal") and factor.condition**2 * EPSILON > error:
        # The whitened design is nearly orthonormal, so its own products lose no digits.
        whitened = partial(_whitened, factor.root(), design)
        correction = cholesky(_products(problem, whitened), error) if factor.squared else None
        factor = factor if correction else None
    # The fit has converged, so anything between the usual cut-off and this one is rounding.
    factor = factor or problem.spectral(_triangles(problem, design), 0.1 / MAX_CONDITION)

    root = factor.from_whitened(correction.root()) if correction else factor.root()
    root, weights = problem.expand(root).cpu(), problem.expand(solution.weights).cpu()
    return Evidence(
        problem.basis.scales.to(CPU),
        weights,
        root,
        _norms(problem, factor).cpu(),
        empty((root.shape[0], 0), torch.float64, CPU)
        if factor.rank == size
        else _probes(problem, factor).cpu(),
        problem.survey.total_weight,
        0.0 if problem.survey.sample.rows.weight is None else _log_weights(problem),
    )


def _design(problem: Problem, kernels: Kernels, rows: Rows) -> Tensor:
    return problem.contract(kernels.design(rows))


def _whitened(root: Tensor, design: Callable[[Rows], Tensor], rows: Rows) -> Tensor:
    return to_device(nimble(root).T @ nimble(design(rows)), root.device)


@whole_pass
def _products(problem: Problem, design: Callable[[Rows], Tensor]) -> Tensor:
    batches = problem.data.batches("covariance", gram_rows(problem.size, problem.device))
    return problem.data.workers.sum(gram(batches, design, problem.size, torch.float64, problem.device))


@whole_pass
def _triangles(problem: Problem, design: Callable[[Rows], Tensor]) -> Tensor:
    chunks = map(design, problem.data.batches("covariance", chunk_rows(problem.size, problem.device)))
    return torch.cat(problem.data.workers.gather(triangle(chunks, problem.size, problem.device)))


def _norms(problem: Problem, factor: Factor) -> Tensor:
    terms = len(problem.basis.terms)
    if problem.size == terms:
        return factor.norms
    free = problem.free_part(torch.arange(terms, device=problem.device))
    return factor.norms.new_zeros(terms, 1).index_copy_(0, free, factor.norms)


def _probes(problem: Problem, factor: Factor) -> Tensor:
    normals = torch.from_numpy(np.random.default_rng(0).standard_normal((problem.size, PROBES)))
    return problem.expand(factor.sketch(normals.to(problem.device)))


@whole_pass
def _log_weights(problem: Problem) -> float:
    total = problem.zeros()
    for rows in problem.data.batches("covariance", 2**20):
        total += rows.weights().log().sum()
    return float(problem.data.workers.sum(total))
