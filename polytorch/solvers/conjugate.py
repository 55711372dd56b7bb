"""The default optimiser: batches that grow to all rows, along preconditioned conjugate directions."""

import math
from collections.abc import Callable
from functools import partial
from itertools import islice
from statistics import fmean
from typing import NamedTuple

import numpy as np
from torch import Tensor

from polytorch.errors import DivergedError
from polytorch.host import Nimble, library, nimble, on_its_way, to_device
from polytorch.settings import TrainSettings
from polytorch.solvers.directions import Point, conjugate_points
from polytorch.solvers.gauge import Gauge, Reading
from polytorch.solvers.monitor import Monitor
from polytorch.solvers.objective import Objective, Slope
from polytorch.solvers.precision import Precision
from polytorch.solvers.preconditioner import MANY_TERMS, Preconditioning
from polytorch.solvers.problem import Solution, Status
from polytorch.solvers.robust import huber_points, without_huge_outliers

MAX_REDRAWS = 2
STALL_STEPS = 5  # without a better gradient, after which rounding is all that is left
WARM_UP_STEPS = 5
FACTOR_ERROR = 1e-6  # in float32, per square of the condition number
HEAD = 0.25  # the share of the rows in the last batch before all of them


class _Visit(NamedTuple):
    point: Point
    reading: Reading
    step: int

    @property
    def error(self) -> float:
        return self.reading.distance + self.reading.rounding

    def beats(self, other: _Visit) -> bool:
        """An error is a share of the residual, so near an exact fit it may grow while the loss collapses."""
        return self.error < other.error or bool((2 * self.point.slope.loss < other.point.slope.loss).all())


class Conjugate:
    def __init__(
        self, objective: Objective, settings: TrainSettings, monitor: Monitor, seed: int | np.random.Generator
    ) -> None:
        self._objective, self._problem = objective, objective.problem
        self._settings, self._monitor = settings, monitor
        self._tolerance, self._preconditioned = settings.target_gap, settings.precondition == "auto"
        self._builder = Preconditioning(objective, seed)
        self.preconditioner = self._builder.quickest() if self._preconditioned else self._builder.first()
        self._redraws = MAX_REDRAWS if self._preconditioned and not self.preconditioner.exact else 0
        self._precision = Precision(objective, self.preconditioner, self._tolerance)
        self._epochs = 0

    def descend(self, start: Tensor) -> Solution:
        weights = nimble(start)
        direct = self.preconditioner.exact or self.preconditioner.close
        far = self._preconditioned and (self._problem.robust or not direct)
        while True:
            gauge = Gauge(self._objective, self.preconditioner, self._tolerance)
            if far:
                weights = self._warm_up(weights, gauge)
            (point, reading, _), stop = self._on_all_rows(weights, gauge)
            if stop is not None:
                break
            self.preconditioner = self._builder.redrawn(self.preconditioner)
            self._precision = Precision(self._objective, self.preconditioner, self._tolerance)
            self._redraws -= 1
            far = reading.distance > self._noise(self.preconditioner.rows)
            weights = library(weights).zeros_like(weights) if far else point.weights
        weights = point.weights
        if self._steps_exactly and stop == "converged":
            weights = weights - point.newton  # this refines the last digits at no cost
        return gauge.conclude(to_device(weights, start.device), point.slope.loss, reading, stop, "conjugate")

    @property
    def _steps_exactly(self) -> bool:
        """Whether one step reaches the optimum, but for rounding."""
        return self._preconditioned and self.preconditioner.exact

    def _on_all_rows(self, weights: Nimble, gauge: Gauge) -> tuple[_Visit, Status | None]:
        """The best point reached and why descent stopped, or None if it needs a better preconditioner."""
        factor = self.preconditioner.factor if self._preconditioned else self._builder.identity
        precision = self._precision
        distances: list[float] = []
        best: _Visit | None = None
        points = partial(huber_points, self._objective) if self._problem.robust else conjugate_points
        for point in points(self._slope_on_all, weights, factor.newton):
            reading = self._visit(point, gauge)
            if not math.isfinite(reading.distance):
                break
            visit = _Visit(point, reading, len(distances))
            if reading.gap <= self._tolerance:
                return visit, "converged"

            distances.append(reading.distance)
            best = visit if best is None or visit.beats(best) else best
            if self._epochs >= self._settings.max_epochs:
                return best, "out of epochs"
            if precision.kind == "exact" and self._at_floor(visit, best):
                return best, "precision-limited"
            if precision.spoilt(reading):  # no step may rest on this gradient
                precision.sharpen()
                return self._on_all_rows(point.weights, gauge)
            rate = _contraction(distances)
            if self._redraws and self._too_slow(reading, rate, len(distances)):
                return best, None
            precision.plan(reading, 0 if self._steps_exactly else reading.distance * rate)
        if precision.kind == "exact":
            if best is not None and best.reading.near_rounding:
                return best, "precision-limited"  # steps taken from rounding alone have run away
            raise DivergedError(
                "the loss overflowed; lower degree, or use scaling: orthonormal and precision: auto"
            )
        precision.give_up()
        return self._on_all_rows(weights, gauge)

    def _slope_on_all(self, weights: Nimble) -> Slope:
        self._epochs += 1
        return self._precision.slope(weights)

    def _warm_up(self, weights: Nimble, gauge: Gauge) -> Nimble:
        """Steps on a sample, until its own noise is all that is left, and then one on a share of the rows."""
        problem, objective, preconditioner = self._problem, self._objective, self.preconditioner
        if preconditioner.excerpt is not None:
            slope_at = partial(preconditioner.excerpt.slope, problem)
            return self._on_sample(slope_at, preconditioner.rows, weights, gauge)
        sample = preconditioner.sample or problem.coverage.whole
        rows = without_huge_outliers(problem, sample.weighted) if problem.robust else sample.weighted
        # With no factor, the probe has shown that float32 serves.
        dtype = self._precision.dtype if preconditioner.rows else objective.rough_dtype
        slope_at = partial(objective.on_sample, rows, dtype=dtype)
        weights = self._on_sample(slope_at, len(sample), weights, gauge)
        if problem.robust or objective.kept or problem.survey.rows * HEAD < 6 * len(sample):
            return weights
        return self._on_head(weights, gauge, self._noise(len(sample)))

    def _on_sample(
        self, slope_at: Callable[[Nimble], Slope], rows: int, weights: Nimble, gauge: Gauge
    ) -> Nimble:
        noise, factor = self._noise(rows), self.preconditioner.factor
        for point in islice(conjugate_points(slope_at, weights, factor.newton), WARM_UP_STEPS):
            reading, reached = self._visit(point, gauge, rows), point.weights
            # Huber's optimum can depend on the start, which is least squares in the closed form too.
            if reading.distance < noise and not self._problem.robust:
                break
            # The sample's own factor steps to its optimum, but for an error that may be too small to measure.
            error, left = factor.condition**2 * FACTOR_ERROR, 1 - reading.distance**2
            if self.preconditioner.rows and error**2 < left * noise**2:
                reached = point.weights - point.newton
                break
        self._precision.plan(reading, noise)
        return reached if math.isfinite(reading.distance) else weights

    def _on_head(self, weights: Nimble, gauge: Gauge, noise: float) -> Nimble:
        slope = self._objective.on_head(weights, HEAD, self._precision.dtype)
        newton = self.preconditioner.factor.newton(slope.gradient)
        rows = int(self._problem.survey.rows * HEAD)
        reading = self._visit(
            Point(weights, slope, newton, library(newton).ones_like(slope.loss)), gauge, rows
        )
        # On sorted rows the step is far longer than the sample's noise can explain, and is not taken.
        if not reading.distance < 3 * noise:
            return weights
        self._precision.plan(reading, min(reading.distance, self._noise(rows)))
        return weights - newton

    def _noise(self, rows: int) -> float:
        """About the gap of the optimum of a sample of this many rows."""
        return math.sqrt(self._problem.size / rows)

    def _visit(self, point: Point, gauge: Gauge, batch_rows: int | None = None) -> Reading:
        """Read the gauge at a point and record it. The batch is every row unless its size is given."""
        # These copies have arrived once the gauge, which waits for the device, has been read.
        loss, step_size = on_its_way(point.slope.loss), on_its_way(point.step_size)
        newton = point.newton if self._preconditioned else None
        reading = gauge.read(point.weights, point.slope, self._precision.dtype, newton)
        if batch_rows is None:
            reading = self._precision.account(reading)
        if math.isfinite(reading.distance):
            rows, estimate = batch_rows or self._problem.survey.rows, None if batch_rows else reading.gap
            self._monitor.record(point.weights, loss, rows, fmean(step_size.tolist()), estimate)
        return reading

    def _at_floor(self, visit: _Visit, best: _Visit) -> bool:
        reading = visit.reading
        if reading.rounding > self._tolerance and reading.bound < self._tolerance:
            return True
        return visit.step - best.step >= STALL_STEPS and (reading.near_rounding or best.reading.near_rounding)

    def _too_slow(self, reading: Reading, rate: float, steps: int) -> bool:
        if steps < 4 or reading.distance < reading.rounding:
            return False
        allowed = 45 if self._problem.size > MANY_TERMS else 17
        bound = reading.distance * math.sqrt(self.preconditioner.slack)
        return rate >= 1 or bound * rate ** max(allowed - steps, 3) > self._tolerance


def _contraction(distances: list[float]) -> float:
    """By how much recent steps have shrunk the gap. A first step shrinks it by about the gap itself."""
    recent = distances[-5:]
    if len(recent) == 1 or not recent[0]:
        return min(recent[-1], 0.5)
    return (recent[-1] / recent[0]) ** (1 / (len(recent) - 1))
