"""The least-squares formulas, in the user's units. Every array ends in an axis of targets."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
lazy from scipy.special import fdtrc, stdtr, stdtrit

from polytorch.analysis.evidence import Evidence
from polytorch.analysis.targets import PerTarget, per_target
from polytorch.errors import InputError
from polytorch.host import Array, joined
from polytorch.kernels.basis import Basis
from polytorch.kernels.reference import Kernels
from polytorch.kernels.terms import Terms
from polytorch.model.powers import to_powers
from polytorch.solvers.factor import DERIVED_CUTOFF, Spectral, chunk_rows
from polytorch.solvers.origin import Tie
from polytorch.threads import in_parallel

IntervalKind = Literal["prediction", "confidence"]

# What the data determine responds to a probe about as it does to `root`; anything else, 1e13 times more.
UNDETERMINED = 100.0


class FTest(NamedTuple):
    """Whether some terms explain more than noise would. The figures are lists for several targets."""

    terms: int
    """How many independent terms are tested."""
    f: PerTarget
    p: PerTarget


@dataclass(frozen=True, eq=False)
class Inference:
    evidence: Evidence
    terms: Terms
    intercept: bool
    rows: int
    rmse: Array
    r2: Array
    coefficients: Array  # (terms, targets), of plain powers

    @property
    def rank(self) -> int:
        return self.evidence.root.shape[1]

    @property
    def degrees_of_freedom(self) -> int:
        return self.rows - self.rank

    @property
    def residual_deviation(self) -> Array:
        """Of a row with weight 1."""
        return self.rmse * np.sqrt(self.evidence.total_weight / self.degrees_of_freedom)

    @property
    def adjusted_r2(self) -> Array:
        return 1 - (1 - self.r2) * (self.rows - self.intercept) / self.degrees_of_freedom

    @property
    def log_likelihood(self) -> Array:
        with np.errstate(divide="ignore"):
            log_variance = 2 * np.log(self.rmse) + np.log(self.evidence.total_weight / self.rows)
        return (self.evidence.log_weights - self.rows * (np.log(2 * np.pi) + log_variance + 1)) / 2

    @property
    def aic(self) -> Array:
        return 2 * self.rank - 2 * self.log_likelihood

    @property
    def bic(self) -> Array:
        return np.log(self.rows) * self.rank - 2 * self.log_likelihood

    @cached_property
    def standard_errors(self) -> Array:
        return np.outer(_lengths(self._power_root), self.residual_deviation)

    def covariance(self) -> Array:
        """(targets, terms, terms)."""
        return self.residual_deviation[:, None, None] ** 2 * (self._power_root @ self._power_root.T)

    @property
    def t_values(self) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.coefficients / self.standard_errors

    @property
    def p_values(self) -> Array:
        return 2 * stdtr(self.degrees_of_freedom, -abs(self.t_values))

    def quantile(self, level: float) -> float:
        """How many standard errors a two-sided interval of this level reaches."""
        if not isinstance(level, Real) or not 0 < level < 1:
            raise InputError(f"level should be between 0 and 1, such as 0.95, not {level!r}")
        return -float(stdtrit(self.degrees_of_freedom, (1 - level) / 2))

    def leverage(self, x: Tensor, kernels: type[Kernels]) -> Tensor:
        """(rows,): the variance of each prediction over that of the noise; NaN if it is undetermined."""
        evidence = self.evidence
        basis = Basis(self.terms, evidence.scales.to(x.device))
        if kernels.fuses(len(self.terms)):
            square_sums, chunks = kernels(basis).square_sums, [x]
        else:  # BLAS is the quicker
            square_sums = Kernels(basis).square_sums
            chunks = list(x.split(chunk_rows(len(self.terms), x.device)))
        root, probes = evidence.root.to(x.device), evidence.probes.to(x.device)

        def of(rows: Tensor) -> Tensor:
            variance = square_sums(rows, root)
            if not probes.numel():
                return variance
            # With no intercept the variance vanishes at the origin, and the probes' rounding does not.
            usual = variance.clamp(min=1 / evidence.total_weight)
            return variance.where(square_sums(rows, probes) <= UNDETERMINED**2 * usual, torch.nan)

        return joined(list((in_parallel if x.is_cpu else map)(of, chunks)))

    @cached_property
    def f_tests(self) -> dict[int, FTest]:
        """What each degree adds to those below it, against the whole model's residual mean square."""
        return {
            degree: self._f_test(self._nested[degree - 1], self._nested[degree])
            for degree in range(1, len(self._nested))
        }

    @property
    def overall_f_test(self) -> FTest:
        """The whole model against the mean or, with no intercept, against zero."""
        return self._f_test(self._nested[0], self._nested[-1])

    def _f_test(self, smaller: tuple[int, Tensor], larger: tuple[int, Tensor]) -> FTest:
        added = larger[0] - smaller[0]
        length = ((larger[1] - smaller[1]).norm(dim=0) * self.evidence.scales.target_scale).numpy()
        with np.errstate(divide="ignore", invalid="ignore"):
            f = (length / self.residual_deviation) ** 2 / (added or np.nan)
        return FTest(added, per_target(f), per_target(fdtrc(added, self.degrees_of_freedom, f)))

    @cached_property
    def _nested(self) -> list[tuple[int, Tensor]]:
        """By degree: the rank of the terms up to it, and their fitted values in orthonormal coordinates."""
        evidence = self.evidence
        # The design in those coordinates, which is the pseudo-inverse of `root`.
        orthonormal, upper = torch.linalg.qr(evidence.root * evidence.norms)
        design = torch.linalg.solve_triangular(upper, (orthonormal * evidence.norms).T, upper=True)
        fitted = design @ evidence.weights
        lengths, fixed = evidence.norms, int(not self.intercept)
        if fixed:
            tie = Tie(self._basis, nested=True)
            design, lengths = tie.contract(design.T).T, tie.free_part(lengths) + tie.shares(lengths)
        nested = []
        for count in (end - fixed for end in self.terms.ends[:-1]):
            span = (
                Spectral(design[:, :count], DERIVED_CUTOFF, lengths[:count]).left if count else design[:, :0]
            )
            nested.append((span.shape[1], span @ (span.T @ fitted)))
        return [*nested, (self.rank, fitted)]

    @cached_property
    def _power_root(self) -> Array:
        """(terms, rank): `root` for the coefficients of plain powers; NaN for an undetermined one."""
        weights = torch.cat([self.evidence.root, self.evidence.probes], dim=1).numpy()
        origin = np.zeros(self.terms.inputs)
        with np.errstate(over="ignore", invalid="ignore"):
            powers = to_powers(self._basis, weights, origin, origin + 1)[int(not self.intercept) :]
        root, probes = np.hsplit(powers, [self.rank])
        root[_lengths(probes) > UNDETERMINED * _lengths(root)] = np.nan
        return root

    @cached_property
    def _basis(self) -> Basis:
        return Basis(self.terms, self.evidence.scales)


def _lengths(rows: Array) -> Array:
    """The squares of a high power's entries would underflow."""
    return np.hypot.reduce(rows, axis=1, initial=0)
