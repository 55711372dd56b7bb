"""Which arithmetic each pass of descent takes: the cheapest whose rounding the next step can bear.

The squared loss has a linear gradient, g(w + d) = g(w) + AᵀA·d. So once one pass in float64 has measured
g(w), later ones need only the change. That reads no target, and float32 is enough for it, since its error is
a share of a change that is small already.
"""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polytorch.host import dots, nimble, to_device, to_host
from polytorch.solvers.gauge import Gauge, Reading
from polytorch.solvers.objective import Objective, Slope
from polytorch.solvers.problem import Problem

Kind = Literal["rough", "exact", "change"]

SUM_ERROR = 1e-5  # of a thousand like values added up in float32, which is the most that a kernel adds
FLOAT32_ERROR = 2.0**-24
FLOAT32_RANGE = 1e10  # gains and row weights beyond this may overflow or vanish in products


class _Anchor(NamedTuple):
    """The latest exact pass."""

    weights: Any  # the model's
    sums: Any
    reading: Reading | None = None


class Precision:
    def __init__(self, objective: Objective, tolerance: float) -> None:
        self._objective, self._tolerance = objective, tolerance
        self._mixed = objective.rough_dtype != objective.final_dtype
        self._error = _float32_error(objective.problem) if self._mixed else math.inf
        self._anchor: _Anchor | None = None
        self._drift = 0.0
        self.kind: Kind = "exact"

    @property
    def dtype(self) -> torch.dtype:
        """For a batch that is measured from nothing."""
        return self._objective.rough_dtype if self.kind == "rough" else self._objective.final_dtype

    def restart(self) -> None:
        self.kind, self._anchor = "exact", None

    def give_up(self) -> None:
        """float32 has overflowed, so take every pass in float64."""
        self.restart()
        self._mixed = False

    def slope(self, weights: Tensor) -> Slope:
        """One pass."""
        objective, model_weights = self._objective, self._objective.problem.expand(weights)
        if self.kind == "change":
            assert self._anchor is not None
            start, sums, _ = self._anchor
            move = nimble(model_weights) - start
            change = objective.sums(to_device(move, weights.device), objective.rough_dtype, targeted=False)
            total = nimble(change) + sums
            total[-1] = abs(
                total[-1] + 2 * dots(move.T, sums[:-1].T)
            )  # rounding may take an exact fit below 0
            return objective.slope(to_device(total, weights.device), weights)
        whole = objective.sums(model_weights, self.dtype)
        if self._mixed and self.kind == "exact":
            self._anchor = _Anchor(nimble(model_weights), nimble(whole))
        return objective.slope(whole, weights)

    def account(self, reading: Reading) -> Reading:
        """The reading of the latest `slope`, with all of its rounding."""
        anchor = self._anchor
        if anchor is not None and self.kind == "exact":
            self._anchor = anchor._replace(reading=reading)
        if anchor is None or anchor.reading is None or self.kind != "change":
            return reading
        moved = anchor.reading.bound + reading.bound
        return reading._replace(rounding=anchor.reading.rounding + self._drift * moved)

    def plan(self, gauge: Gauge, reading: Reading, expected: float) -> None:
        """Choose the next pass, which should find a gap of about `expected`."""
        if not self._mixed:
            return
        self._drift, tolerance = self._error * gauge.condition, self._tolerance
        base = self._anchor and self._anchor.reading
        if base and expected < reading.distance:
            usable = base.rounding + self._drift * base.bound <= max(tolerance / 3, expected / 10)
            self.kind = "change" if usable else "exact"
        else:
            near = self._drift * expected * gauge.margin <= tolerance / 4
            self.kind = "exact" if near else "rough"
        if self.kind != "change" and expected <= max(reading.rough_rounding, tolerance):
            self.kind = "exact"


def _float32_error(problem: Problem) -> float:
    """The relative error of AᵀA·d in float32, for a design whose condition number is 1."""
    scales, inputs = problem.basis.scales, problem.survey.inputs
    (center, scale, gain), mixing = to_host(scales.center, scales.scale, scales.gain), problem.mixing
    sizes = [*gain[gain > 0].tolist(), problem.survey.total_weight / problem.survey.rows]
    if not problem.orthonormal or max(*sizes, 1 / min(sizes)) > FLOAT32_RANGE:
        return math.inf
    reach = np.maximum(inputs.high - center, center - inputs.low) * scale
    # A gain is this many times the one before it where the polynomial resolves that much finer a detail.
    detail = np.fmax.reduce(gain[1:] / gain[:-1], initial=0)
    resolution = ((np.abs(mixing) @ reach if mixing.size else reach) * detail).max()
    return SUM_ERROR + FLOAT32_ERROR * problem.basis.terms.degree**1.5 * float(resolution)
