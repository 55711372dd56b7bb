"""The estimate of the gap, and the verdict that rests on it. Every optimiser ends here."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polytorch.host import Array, Nimble, as_array, largest, nimble, to_host
from polytorch.solvers.accuracy import Rounding, beyond_precision, gap_unit, rounding_gap
from polytorch.solvers.huber import rests_on_few_rows
from polytorch.solvers.objective import Objective, Slope
from polytorch.solvers.preconditioner import Preconditioner
from polytorch.solvers.problem import Solution, Status
from polytorch.solvers.robust import newton_distances
from polytorch.solvers.trial import float32_shift

# Rows beyond Huber's threshold add no curvature, so the same gradient may mean a larger error.
HUBER_MARGIN = 8
NEWTON_MARGIN = 2  # as rows cross the threshold on the way
SHIFT_MARGIN = 1.5  # as float32's error is measured on a sample


class Reading(NamedTuple):
    """Figures for the worst target."""

    distance: float  # what the gap would be, were the preconditioner exact
    bound: float  # what it is at most, in exact arithmetic
    rounding: float  # what the arithmetic of this pass may add
    rough_rounding: float  # what float32 would

    @property
    def gap(self) -> float:
        return self.bound + self.rounding

    @property
    def near_rounding(self) -> bool:
        return self.distance < 10 * self.rounding


class Gauge:
    def __init__(self, objective: Objective, preconditioner: Preconditioner, tolerance: float) -> None:
        self._objective, self._problem = objective, objective.problem
        self._preconditioner, self._tolerance = preconditioner, tolerance
        self._rounding = Rounding(self._problem, preconditioner.factor)
        self._margin = preconditioner.slack**0.5 * (HUBER_MARGIN if self._problem.robust else 1)

    def read(
        self, weights: Nimble, slope: Slope, dtype: torch.dtype, newton: Nimble | None = None
    ) -> Reading:
        """From the slope on all rows. `newton` is the preconditioned gradient, if that is known already."""
        if newton is None:
            newton = self._preconditioner.factor.newton(slope.gradient)
        problem, huber = self._problem, self._objective.huber
        # The host waits here, once per pass.
        place, step, gradient, loss, *threshold = to_host(
            weights, newton, *slope, *(() if huber is None else (nimble(huber),))
        )
        residual = problem.residual_length(loss, *threshold)
        error = np.sqrt(abs(np.vecdot(gradient.T, step.T)))
        most, unit = error * self._margin, gap_unit(problem, residual)
        growth = self._rounding(place, unit)
        reading = Reading(
            largest(error / unit) if math.isfinite(largest(loss)) else math.inf,
            largest(most / gap_unit(problem, residual - most)),
            rounding_gap(growth, dtype),
            rounding_gap(growth, torch.float32),
        )
        if huber is not None and reading.gap <= self._tolerance:
            return self._confirmed(reading, weights, slope.gradient, unit)
        return reading

    def _confirmed(self, reading: Reading, weights: Nimble, gradient: Nimble, unit: Array) -> Reading:
        """Under Huber's loss the bound is a guess, which is put to a dearer test before it ends a fit."""
        if (sample := self._preconditioner.sample) is None:  # every direction rests on many rows
            return reading
        left = float(
            (list(newton_distances(self._objective, sample.weighted, weights, gradient)) / unit).max()
        )
        return reading._replace(bound=max(NEWTON_MARGIN * left, reading.bound))

    def _float32_gap(self, weights: Tensor, loss: Nimble) -> float:
        """Measured, as on a few far rows its errors do not cancel the way that `Rounding` expects."""
        shift = float32_shift(self._objective, self._preconditioner.factor, nimble(weights))
        return largest(shift / gap_unit(self._problem, np.sqrt(as_array(loss))))

    def conclude(
        self, weights: Tensor, loss: Nimble, reading: Reading, otherwise: Status, method: str
    ) -> Solution:
        """The solution at these weights. `otherwise` is why the optimiser stopped, if not by converging."""
        preconditioner, gap = self._preconditioner, reading.gap
        sample, factor = preconditioner.sample, preconditioner.factor
        problem, kernels, huber = self._problem, self._objective.kernels, self._objective.huber
        if self._objective.final_dtype == torch.float32 and math.isfinite(gap):
            gap = max(gap, reading.bound + SHIFT_MARGIN * self._float32_gap(weights, loss))
            otherwise = "precision-limited" if reading.gap <= self._tolerance else otherwise
        status = "converged" if gap <= self._tolerance else otherwise
        if (
            not preconditioner.complete
            or (sample is not None and beyond_precision(problem, factor, sample))
            or (huber is not None and rests_on_few_rows(problem, kernels, problem.expand(weights), huber))
        ):
            status, gap = "precision-limited", float("inf")
        return Solution(
            weights,
            as_array(self._objective.squares(weights) if self._problem.robust else loss),
            status,
            gap,
            factor.rank,
            method,
            self._objective.kernels.name,
            preconditioner.rows,
            factor if preconditioner.exact else None,
        )
