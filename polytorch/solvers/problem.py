"""The one objective that descent and the closed form both minimise.

    Σ weight · loss(prediction - y) / Σ weight  +  l2 · ‖coefficients of the standardised inputs' powers‖²

with the constant term free of the penalty and, where there is no intercept, no prediction at the origin.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from polytorch.data.coverage import Coverage
from polytorch.data.dataset import Dataset
from polytorch.data.survey import Survey
from polytorch.errors import InputError
from polytorch.host import Array, alike, filled, to_host
from polytorch.kernels.basis import Basis
from polytorch.model.powers import to_powers
from polytorch.model.scaling import target_figures
from polytorch.settings import FitSettings
from polytorch.solvers.factor import RANK_CUTOFF, Factor, Spectral, cholesky, refuse_unfactorable
from polytorch.solvers.origin import Tie

FLOAT32_RANGE = 1e9
EXACT_FIT = 1e-6  # residuals count as at least this share of the targets' spread

Status = Literal["converged", "precision-limited", "out of epochs", "stopped early"]


class Problem:
    """Solvers work on free weights, (size, targets): the model's, less the one that "no intercept" fixes."""

    def __init__(
        self,
        data: Dataset,
        survey: Survey,
        coverage: Coverage,
        basis: Basis,
        settings: FitSettings,
        nested: bool = False,
    ) -> None:
        """With `nested`, the free weights of each lower degree come first."""
        intercept, l2 = settings.intercept, settings.l2
        self.robust = settings.loss == "huber"
        self.data, self.coverage, self.basis = data, coverage, basis
        self.device = basis.device
        self.size = len(basis.terms) - (not intercept)
        self.targets = len(survey.targets.mean)
        if not self.size:
            raise InputError("with no intercept there is no term to fit: the degree or every input is zero")

        self.target_scale, self.mixing = to_host(basis.numbers.target_scale, basis.numbers.mixing)
        self.settings = settings
        self.set_survey(survey)
        self._tie = None if intercept else Tie(basis, nested)
        # (size, rows): rows to append to the design, with targets of zero.
        self.penalty = self._penalty_rows(l2) if l2 else None

    def set_survey(self, survey: Survey) -> None:
        """Also derives the targets' scaled spread, with and without outliers, and the gap's floor."""

        def squares(intercept: bool, robust: bool) -> Array:
            spread = target_figures(survey, intercept, robust)[1]
            return (spread / self.target_scale) ** 2 * survey.total_weight

        intercept = self.settings.intercept
        self.survey, self.total_squares = survey, squares(intercept, robust=False)
        typical = squares(intercept, robust=True) if self.robust else self.total_squares
        if self.settings.scaling == "none":  # a constant target has no spread to measure rounding against
            typical = np.where(typical > 0, typical, survey.targets.mean**2 * survey.total_weight)
        self.typical_length = spread = np.sqrt(typical)
        if not intercept:
            centred = squares(intercept=True, robust=self.robust)
            spread = np.where(centred > 0, np.sqrt(centred), spread)
        self.least_residual = EXACT_FIT * spread + 1e-300

    @property
    def typical_spread(self) -> Array:
        """(targets,), in scaled units."""
        return self.typical_length / math.sqrt(self.survey.total_weight)

    @property
    def fits_float32(self) -> bool:
        """Whether the products of row weights and squared residuals stay well within its range."""
        survey = self.survey
        spreads = self.typical_spread.tolist()
        sizes = [survey.lightest, survey.total_weight / survey.rows, *(each**2 for each in spreads if each)]
        return min(sizes) * FLOAT32_RANGE > 1 and max(sizes) < FLOAT32_RANGE

    def residual_length(self, loss: Array, threshold: Array | None = None) -> Array:
        """From a summed loss. Under Huber's, outliers count as no larger than the threshold."""
        length = np.sqrt(loss)
        return length if threshold is None else np.minimum(length, threshold * self.survey.total_weight**0.5)

    def cholesky(self, products: Tensor, error: float) -> Factor | None:
        """Of AᵀA, for the free weights and for rows that stand for all."""
        return cholesky(products, error, self._uncancelled)

    def spectral(self, matrix: Tensor, cutoff: float = 0) -> Spectral:
        """The same from A. It cuts what rounding can fake, in long sums and where whitening cancels."""
        cancelled = float(np.abs(self.mixing).sum(1).max(initial=0)) * self.basis.terms.degree
        growth = max(1, min(math.sqrt(self.survey.rows) / 20, 10), min(cancelled / 10, 1_000))
        return Spectral(matrix, max(RANK_CUTOFF * growth, cutoff), self._uncancelled)

    def zeros(self, *shape: int) -> Tensor:
        return filled(shape, 0, self.device)

    def expand[Values: (Array, Tensor)](self, free: Values) -> Values:
        """The model's weights for these free ones."""
        return free if self._tie is None else self._tie.expand(free)

    def contract[Values: (Array, Tensor)](self, values: Values) -> Values:
        """The transpose of `expand`: for gradients and for chunks of the transposed design."""
        return values if self._tie is None else self._tie.contract(values)

    def penalised[Values: (Array, Tensor)](self, gradient: Values, free: Values) -> Values:
        """Half the objective's gradient, from half that of the summed loss."""
        return gradient if self.penalty is None else gradient + self.penalty_gradient(free)

    def with_penalty(self, gram: Tensor) -> Tensor:
        """Adds its curvature to AᵀA, in place."""
        return gram if self.penalty is None else gram.add_(self.penalty @ self.penalty.T)

    def curvature_in(self, products: Array, dtype: torch.dtype) -> Tensor:
        """AᵀA with the penalty, from `Kernels.products` on a CPU."""
        terms = len(self.basis.terms)
        gram = self.contract(self.contract(products[:terms, :terms]).T)
        return self.with_penalty(torch.from_numpy(gram.astype(f"f{dtype.itemsize}")))

    def penalty_gradient[Values: (Array, Tensor)](self, free: Values) -> Values | float:
        if self.penalty is None:
            return 0.0
        penalty = alike(free, self.penalty)
        return penalty @ (penalty.T @ free)

    def free_part[Values: (Array, Tensor)](self, values: Values) -> Values:
        return values if self._tie is None else self._tie.free_part(values)

    @cached_property
    def _uncancelled(self) -> Tensor | None:
        return None if self._tie is None else self._tie.subtracted(self.coverage.with_every_stray.weighted)

    def _penalty_rows(self, l2: float) -> Tensor:
        terms = len(self.basis.terms)
        refuse_unfactorable(terms, terms, "l2")
        mean, deviation = self.survey.inputs.mean, self.survey.inputs.deviation
        coefficients = to_powers(self.basis, np.eye(terms), mean, np.where(deviation > 0, deviation, 1))
        rows = torch.from_numpy(coefficients[1:].T * math.sqrt(l2 * self.survey.total_weight))
        return self.contract(rows.to(self.device))


@dataclass(frozen=True)
class Solution:
    """What every solver returns."""

    weights: Tensor  # free
    squares: Array  # (targets,): Σ weight · residual², in scaled units
    status: Status
    gap_estimate: float
    rank: int
    method: str
    backend: str
    preconditioner_rows: int = 0
    factor: Factor | None = None  # of all rows, if the solver has one
