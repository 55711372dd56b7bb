"""An approximate inverse of the loss's curvature, from a sample of rows, and how far to trust it.

The cheapest that serves is used: none, where the scaling has made the features nearly orthonormal; then
the factor of an even sample; then that of a sample drawn by leverage. It only steers descent and bounds
the gap. It is never stored in the model.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from polytorch.data.guessing import WrongGuess
from polytorch.data.sampling import Sample
from polytorch.data.strays import LONG_ROWS
from polytorch.host import library, nimble
from polytorch.kernels.reference import without_tf32
from polytorch.kernels.rows import Rows
from polytorch.model.scaling import FEW_TERMS
from polytorch.solvers import leverage
from polytorch.solvers.directions import conjugate_points
from polytorch.solvers.excerpts import Excerpt, excerpts, longest
from polytorch.solvers.factor import Factor, Identity, refuse_unfactorable
from polytorch.solvers.objective import MOST_ERROR, Objective
from polytorch.solvers.orthonormal import known_slack
from polytorch.solvers.trial import Float32Error, try_float32

ALL_ROWS = 10_000  # past this, a preconditioner may see only a quarter of the rows
MANY_TERMS, SKEWED_TERMS = 500, 90
LOW_DEGREE = 6
SKETCHES = 4  # random weights per estimate of the leverages
MAX_SCANS = 5
FEW_COUNTS = 5  # a bound this tight is not worth improving
FEW_COUNTS_IF_KEPT = 32  # where one more pass costs less than the attempt
WELL_SUPPORTED = 32  # sampled rows to a direction
FACTOR_SLACK = 0.05  # for the rounding in a factor from float32
PROBE_MARGIN = 4.0  # by which the lowest curvature on all rows may fall short of what the probe saw


@dataclass(frozen=True)
class Preconditioner:
    factor: Factor
    slack: float  # the loss is at most slack · gᵀMg above the optimum
    sample: Sample | None = None  # it was built from this, or from the excerpt, or is the identity
    excerpt: Excerpt | None = None
    complete: bool = True  # false if the data may have directions that the factor lacks
    float32_error: Float32Error | None = None  # if that has been tried
    close: bool = False  # though not exact, so near that first steps on a sample would save no pass

    @property
    def exact(self) -> bool:
        return self.sample is not None and self.sample.stands_for is None

    @property
    def rows(self) -> int:
        return self.excerpt.rows if self.excerpt else len(self.sample or ())


class Preconditioning:
    """Builds the preconditioners of one fit."""

    def __init__(self, objective: Objective, seed: int | np.random.Generator) -> None:
        self._objective, self._seed = objective, seed
        self._problem = problem = objective.problem
        # Passes over kept features cost next to nothing, so there the smallest sample will do.
        self._size = min(
            sample_rows(problem.size, 0 if objective.kept else problem.survey.rows), problem.survey.rows // 4
        )
        whole = problem.survey.sample.stands_for is None
        self.takes_all_rows = whole and problem.survey.rows <= all_rows_limit(problem.size)

    @cached_property
    def identity(self) -> Identity:
        return Identity(self._problem.size, self._problem.survey.total_weight, self._problem.device)

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(self._seed)

    def first(self) -> Preconditioner:
        problem = self._problem
        if self.takes_all_rows:
            return self._from(problem.survey.sample)
        if (lowest := self._probe()) is not None:
            return Preconditioner(self.identity, PROBE_MARGIN / lowest)
        if problem.coverage.strays_in_bulk:
            bulk = problem.coverage.bulk
            long = longest(nimble(self._objective.kernels.design(bulk.rows)), self._size // 2)
            built = self._from(bulk.thinned_besides(long, self._size, self._seed))
        elif self._worth_a_scan():
            built = self._from(self._scan(self._guessed_leverage())[1])
        else:
            built = self._from(problem.coverage.sample(self._size, self._seed))
        return self._completed(built)

    def _worth_a_scan(self) -> bool:
        """Whether to spend a pass on choosing the rows: a factor costs many, and so do far rows left out."""
        problem = self._problem
        # On few rows a tail must be very far to stray, though a high degree feels a near one.
        steep = problem.basis.terms.degree > 3 and problem.survey.rows < LONG_ROWS
        return problem.size > (SKEWED_TERMS if steep or problem.coverage.strays is not None else MANY_TERMS)

    def quickest(self) -> Preconditioner:
        """`first`, or none if the scaling serves, or one from an excerpt that is well enough conditioned."""
        if self.takes_all_rows or self._problem.robust or self._objective.needs_sample:
            return self.first()
        if (slack := known_slack(self._problem)) is not None:
            return Preconditioner(self.identity, slack, close=True)
        for excerpt in excerpts(self._objective, self._size, self._seed):
            if (built := self._from_excerpt(excerpt)) is not None:
                return built
        if self._problem.survey.guessed:
            raise WrongGuess
        return self.first()

    def redrawn(self, current: Preconditioner) -> Preconditioner:
        """A better one, from rows drawn by their leverage under `current`."""
        if self._problem.size > MANY_TERMS:
            self._size = min(2 * self._size, self._problem.survey.rows // 4)
        return self._completed(self._from(self._scan(self._sketched_leverage(current.factor))[1]))

    def _completed(self, current: Preconditioner) -> Preconditioner:
        """Test on all rows the directions that a sample lacks. If they are real, descent cannot tell."""
        for _ in range(MAX_SCANS):
            if current.factor.rank == self._problem.size:
                return current
            total, sample = self._scan(self._sketched_leverage(current.factor))
            if total <= 3 * current.factor.rank + 4:  # the true leverages add up to the rank
                return current
            current = self._from(sample)
        return replace(current, complete=current.factor.rank == self._problem.size)

    def _probe(self) -> float | None:
        """The lowest curvature on a sample, if plain descent there quickly recovers known weights."""
        problem, coverage = self._problem, self._problem.coverage
        size = max(10 * problem.size, 4096)
        cheaper_to_factor = problem.size <= MANY_TERMS and problem.survey.rows < 16 * size
        unlikely = coverage.strays is not None or coverage.strays_in_bulk or problem.mixing.size
        if problem.size <= FEW_TERMS or cheaper_to_factor or unlikely:
            return None
        lowest, larger = self._lowest_curvature(size), min(len(coverage.bulk), problem.survey.rows // 16)
        # A small sample can fail by itself, as it does at a high degree for lack of rows in the corners.
        return self._lowest_curvature(larger) if lowest is None and larger >= 3 * size else lowest

    def _lowest_curvature(self, size: int) -> float | None:
        problem, objective = self._problem, self._objective
        sample = problem.coverage.sample(size, self._random).weighted
        # The known weights are zero, so the weights are the error.
        slope_at = partial(objective.curvature, sample, dtype=objective.rough_dtype)
        lowest = 1.0
        for point in islice(conjugate_points(slope_at, nimble(self._normals(1)), self.identity.newton), 30):
            products = library(point.weights).hstack([point.slope.gradient, point.weights]).T @ point.weights
            (curvature,), (error,) = products.tolist()
            lowest = min(curvature / error / problem.survey.total_weight, lowest)
            if not lowest > 0.03:
                break
            if error < 1e-8:  # a direction that descent cannot see would start this small once in 10,000
                return lowest
        return None

    def _from(self, sample: Sample) -> Preconditioner:
        self._objective.kernels.keep(sample.weighted)
        factor, error = self._factor(sample.weighted)
        slack = (
            1.01 if sample.stands_for is None else (1 + FACTOR_SLACK) * self._overstatement(factor, sample)
        )
        return Preconditioner(factor, slack, sample, float32_error=error)

    def _from_excerpt(self, excerpt: Excerpt) -> Preconditioner | None:
        problem = self._problem
        factor = problem.cholesky(problem.curvature_in(excerpt.products, excerpt.dtype), MOST_ERROR)
        if factor is None:
            return None
        error = try_float32(self._objective, factor)
        if excerpt.dtype == torch.float32 and not error.worst <= FACTOR_SLACK:
            return None
        most = excerpt.stands_for + (self._overstatement(factor, excerpt.strays) if excerpt.strays else 0)
        slack = (1 + FACTOR_SLACK) * most
        return Preconditioner(factor, slack, excerpt=excerpt, float32_error=error)

    def _overstatement(self, factor: Factor, sample: Sample) -> float:
        """A row that stands for k overstates the curvature at most k times. Where every direction rests on
        many rows, Chernoff's bound says that chance does far less, bar one sample in 1e9.
        """
        counts = nimble(sample.counts())
        if (most := float(counts.max())) <= (FEW_COUNTS_IF_KEPT if self._objective.kept else FEW_COUNTS):
            return most
        leverages = nimble(self._sketched_leverage(factor, 2 * SKETCHES)(sample.weighted))
        heavy, highest = 0.0, float(leverages.max())
        if not highest <= 1 / WELL_SUPPORTED:
            light = leverages <= 1 / WELL_SUPPORTED
            heavy, highest = float((counts * ~light).max()), float((leverages * light).max())
        return min(most, 1 + 6.3 * math.sqrt(highest) + 60 * highest + heavy)

    def _factor(self, rows: Rows) -> tuple[Factor, Float32Error | None]:
        problem, objective = self._problem, self._objective
        refuse_unfactorable(len(rows), problem.size, "the preconditioner that these inputs need")
        single = without_tf32(objective.rough_dtype, problem.device) == torch.float32
        if single and len(rows) < problem.survey.rows:
            factor = problem.cholesky(objective.gram(rows, torch.float32), 0.02)
            if factor and (error := try_float32(objective, factor)).worst <= FACTOR_SLACK:
                return factor, error
        return objective.factor(rows), None

    def _scan(self, leverage_of: leverage.Leverage) -> tuple[float, Sample]:
        """One pass: the sum of all rows' leverages, and a sample drawn by them."""
        if self._problem.survey.guessed:
            raise WrongGuess
        return leverage.draw(self._problem, leverage_of, self._size, int(self._random.integers(2**62)))

    def _sketched_leverage(self, factor: Factor, sketches: int = SKETCHES) -> leverage.Leverage:
        if self._problem.size > MANY_TERMS:  # where a better sample is worth a slower scan
            sketches = 2 * SKETCHES
        size = self._problem.size
        if size <= sketches:  # the true leverages cost no more
            weights = factor.sketch(torch.eye(size, dtype=torch.float64, device=self._problem.device))
        else:
            weights = factor.sketch(self._normals(sketches)) / math.sqrt(sketches)
        return leverage.sketched(self._objective.kernels, self._problem.expand(weights))

    def _guessed_leverage(self) -> leverage.Leverage:
        if self._problem.basis.terms.degree > LOW_DEGREE:  # where a guess would leave the centre without rows
            return self._sketched_leverage(self.identity)
        return leverage.guessed(self._problem, type(self._objective.kernels))

    def _normals(self, columns: int) -> Tensor:
        return torch.from_numpy(self._random.standard_normal((self._problem.size, columns))).to(
            self._problem.device
        )


def all_rows_limit(terms: int) -> int:
    """Up to this many rows, the sample is all of them. With very many terms, a quarter is enough sooner."""
    return max(ALL_ROWS, 40 * min(terms, 1_001), 24 * terms)


def sample_rows(terms: int, rows: int) -> int:
    """Rows for a factor, which costs rows · terms²: about as much as a few passes, and enough to steer."""
    passes, least = (8, 40) if terms <= MANY_TERMS else (48, 6)
    return max(min(math.ceil(passes * rows / terms), 65_536), least * terms, 4096)
