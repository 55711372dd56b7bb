"""Which arithmetic each pass of descent takes: the cheapest whose rounding the next step can bear.

The squared loss has a linear gradient, g(w + d) = g(w) + AᵀA·d. So once one pass in float64 has measured
g(w), later ones need only the change. That reads no target, and float32 is enough for it, since its error is
a share of a change that is small already.
"""

from typing import Literal, NamedTuple

import torch

from polytorch.host import Nimble, dots
from polytorch.solvers.gauge import Reading
from polytorch.solvers.objective import Objective, Slope
from polytorch.solvers.preconditioner import Preconditioner
from polytorch.solvers.trial import try_float32

Kind = Literal["rough", "exact", "change"]

USUAL_ERROR = 1e-6  # in the trial of float32; `Reading.rough_rounding` allows for this much
CHANGE_NOISE = 0.3  # of the bound on its rounding, which is generous: restarts any sooner only add passes


class _Anchor(NamedTuple):
    """The latest exact pass."""

    weights: Nimble
    slope: Slope
    reading: Reading | None = None


class Precision:
    def __init__(self, objective: Objective, preconditioner: Preconditioner, tolerance: float) -> None:
        self._objective, self._tolerance, self._margin = objective, tolerance, preconditioner.slack**0.5
        self._mixed = objective.rough_dtype != objective.final_dtype
        factor = preconditioner.factor
        error = preconditioner.float32_error or try_float32(objective, factor)
        self._excess = max(error.seen / USUAL_ERROR, 1)
        # The error of a change, as a share of it.
        self._drift = objective.kernels.sum_error * factor.condition + error.worst
        self._anchor: _Anchor | None = None
        self.kind: Kind = "exact"

    @property
    def dtype(self) -> torch.dtype:
        """For a batch that is measured from nothing."""
        return self._objective.rough_dtype if self.kind == "rough" else self._objective.final_dtype

    def spoilt(self, reading: Reading) -> bool:
        """Whether float32 may have left nothing of the latest gradient."""
        if self.kind == "change":
            return reading.distance < CHANGE_NOISE * reading.rounding
        return self.kind == "rough" and reading.near_rounding

    def sharpen(self) -> None:
        """Take the next pass in float64, whatever was planned."""
        self.kind = "exact"

    def give_up(self) -> None:
        """float32 has overflowed, so take every pass in float64."""
        self.kind, self._anchor, self._mixed = "exact", None, False

    def slope(self, weights: Nimble) -> Slope:
        """One pass."""
        objective, anchor = self._objective, self._anchor
        if anchor is not None and self.kind == "change":
            move = weights - anchor.weights
            gradient, loss = objective.on_all(move, objective.rough_dtype, targeted=False)
            pull = anchor.slope.gradient - objective.problem.penalty_gradient(anchor.weights)
            loss = loss + anchor.slope.loss + 2 * dots(move.T, pull.T)  # an exact fit may round below 0
            return Slope(gradient + anchor.slope.gradient, abs(loss))
        if objective.problem.survey.guessed:
            self.kind, slope = "exact", objective.confirming_survey(weights)
        else:
            slope = objective.on_all(weights, self.dtype)
        if self._mixed and self.kind == "exact":
            self._anchor = _Anchor(weights, slope)
        return slope

    def account(self, reading: Reading) -> Reading:
        """The reading of the latest `slope`, with all of its rounding."""
        anchor = self._anchor
        if self.dtype == torch.float32:
            return reading._replace(rounding=reading.rounding * self._excess)
        if anchor is not None and self.kind == "exact":
            self._anchor = anchor._replace(reading=reading)
        elif anchor is not None and anchor.reading is not None:
            moved = anchor.reading.bound + reading.bound
            return reading._replace(rounding=anchor.reading.rounding + self._drift * moved)
        return reading

    def plan(self, reading: Reading, expected: float) -> None:
        """Choose the next pass, which should find a gap of about `expected`."""
        if not self._mixed:
            return
        tolerance, base = self._tolerance, None if self._anchor is None else self._anchor.reading
        if base is not None and expected < reading.distance:
            usable = base.rounding + self._drift * base.bound <= max(tolerance / 3, expected / 10)
            self.kind = "change" if usable else "exact"
        else:
            near = self._drift * expected * self._margin <= tolerance / 4
            # A step takes its length from the difference of two gradients, so each needs a digit to spare.
            too_rough = expected <= max(10 * reading.rough_rounding * self._excess, tolerance)
            self.kind = "exact" if near or too_rough or base is not None else "rough"
