"""Chooses the numbers that turn raw inputs into well-conditioned features."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from polytorch.data.sampling import Sample
from polytorch.data.selection import SAMPLE_ROWS
from polytorch.data.strays import ROUGH_ROWS, Coverage
from polytorch.data.survey import Survey
from polytorch.host import Array, as_array, beside, dots, library, nimble, to_host
from polytorch.kernels.basis import Scales
from polytorch.kernels.terms import Terms
from polytorch.settings import Scaling

FEW_TERMS = 32  # so few that descent always takes a preconditioner
WHITEN_ABOVE = 1.5  # the condition number of the standardised inputs
# Of the part of an input that the earlier ones do not explain:
DEPENDENT_BELOW, FREE_ABOVE = 1e-9, 0.1
FEW_ROWS = 30
ORTHONORMAL_WITHIN = 1e-8
CACHED_VALUES = 2**15  # of the inputs that are scaled together


def power_scales(terms: Terms, center: Array, scale: Array, targets: int) -> Scales:
    """Plain powers of (x - center) * scale, and targets as they are."""
    return _scales(center, scale, np.empty((0, 0)), *_powers(terms), np.zeros(targets), np.ones(targets))


def fit_scales(
    kind: Scaling, terms: Terms, survey: Survey, coverage: Coverage, intercept: bool, robust: bool, seed: int
) -> Scales:
    """The scales, on the host. The sums over the sample that decide them are taken on its device."""
    if kind == "none":
        return power_scales(terms, np.zeros(terms.inputs), np.ones(terms.inputs), len(survey.targets.mean))
    target_center, spread = target_figures(survey, intercept, robust)
    targets, deviation = (target_center.copy(), _positive(spread)), _positive(survey.inputs.deviation)
    if kind == "standard":
        return _scales(survey.inputs.mean.copy(), 1 / deviation, np.empty((0, 0)), *_powers(terms), *targets)

    # The median and a power of two leave the bulk of the values unrounded, whatever the outliers.
    center, scale = coverage.median.copy(), np.ldexp(0.5, np.frexp(1 / deviation)[1])
    few = max(ROUGH_ROWS, 40 * terms.inputs) * (1 if coverage.strays is None else 8)
    u, weight = _standardised(coverage.sample(few, seed), center, scale)
    mixing = _whitening(u, weight, terms)
    if mixing.size:
        u = beside(u, mixing) @ u
    elif len(terms) > FEW_TERMS and len(weight) < len(coverage.bulk):
        # Descent may get no other preconditioner, and then more rows here save passes.
        u, weight = _standardised(coverage.sample(SAMPLE_ROWS, seed), center, scale)
    return _scales(center, scale, mixing, *_recurrence(u, weight, terms.limits), *targets)


def target_figures(survey: Survey, intercept: bool, robust: bool) -> tuple[Array, Array]:
    """The targets' centre, which is zero with no intercept, and their spread around it."""
    center, spread = survey.targets.mean, survey.targets.deviation
    if robust:  # a few huge outliers would own the mean and the deviation
        y = survey.sample.rows.y.double()
        median = y.median(0).values
        center, typical = to_host(median, (y - median).abs_().median(0).values)
        spread = np.where(typical > 0, typical, spread)
    return (center, spread) if intercept else (np.zeros_like(center), np.hypot(spread, center))


def _scales(*values: Array) -> Scales:
    return Scales(*map(torch.from_numpy, values))


def _powers(terms: Terms) -> tuple[Array, Array, Array]:
    """The shifts, couplings and gains of plain powers."""
    shape = max(terms.limits), terms.inputs
    return np.zeros(shape), np.zeros(shape), np.ones((shape[0] + 1, shape[1]))


def _standardised(sample: Sample, center: Array, scale: Array) -> tuple[Any, Any]:
    """The sample's `u` before any whitening, and weights that add up to one."""
    x, weight = nimble(sample.rows.x).T, nimble(sample.weighted.weights())
    xp = library(x)
    u = xp.subtract(x, beside(x, center)[:, None], out=xp.empty(x.shape, dtype=xp.float64, device=x.device))
    u *= beside(x, scale)[:, None]
    return u, weight / weight.sum()


def _positive(deviation: Array) -> Array:
    return deviation + (deviation == 0)


def _whitening(u: Any, weight: Any, terms: Terms) -> Array:
    """A triangular map that decorrelates the inputs, or an empty one where they are nearly so already.

    Only inputs that may reach the full degree, in any combination, can mix without changing the model.
    """
    mixable = [column for column, limit in enumerate(terms.limits) if limit == terms.degree]
    restricted = (terms.interactions or terms.degree) < min(terms.degree, terms.inputs)
    if len(mixable) < 2 or restricted or not terms.degree:
        return np.empty((0, 0))
    chosen = u if len(mixable) == len(u) else u[mixable]
    centred = chosen - (chosen @ weight)[:, None]
    centred *= weight**0.5
    covariance = as_array(centred @ centred.T)
    deviation = _positive(np.sqrt(covariance.diagonal()))
    lowest, *_, highest = np.linalg.eigvalsh(covariance / deviation / deviation[:, None]).tolist()
    if highest <= WHITEN_ABOVE**2 * lowest:
        return np.empty((0, 0))
    if lowest > FREE_ABOVE**2:
        columns, upper = np.array(mixable), np.linalg.cholesky(covariance).T
    else:
        free, upper = _free_inputs(centred, deviation)
        columns = np.array(mixable)[free]
    mixing = np.eye(len(u))
    mixing[columns[:, None], columns] = np.linalg.inv(upper).T
    return mixing


def _free_inputs(centred: Any, deviation: Array) -> tuple[NDArray[np.intp], Array]:
    """Which inputs to whiten, and their triangular factor.

    One that the earlier ones explain exactly, in all rows or all but a few, would turn into rounding.
    """
    residuals, factor = library(centred).linalg.qr(centred.T)
    residuals *= residuals
    in_few_rows = as_array(dots(residuals.T, residuals.T)) > max(1 / FEW_ROWS, 10 / len(residuals))
    factor = as_array(factor)
    unexplained = np.abs(factor.diagonal()) / deviation[: len(factor)]
    free = np.flatnonzero((unexplained > DEPENDENT_BELOW) & ~(in_few_rows & (unexplained < FREE_ABOVE)))
    upper = np.linalg.qr(factor[:, free]).R
    return free, upper * np.sign(upper.diagonal())[:, None]


def _recurrence(u: Any, weight: Any, limits: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """The shifts, couplings and gains of polynomials that are orthonormal on each input."""
    highest, root = max(limits), weight**0.5
    group = max(CACHED_VALUES // len(weight), 1) if isinstance(u, np.ndarray) else len(u)
    shift, coupling, gain = np.zeros((3, highest + 1, len(u)))
    errors = np.empty(len(u))
    used = np.arange(highest + 1)[:, None] <= limits
    for start in range(0, len(u), group):
        part = slice(start, start + group)
        shift[:, part], norms, products = _stieltjes(u[part], root, highest)
        coupling[1:, part], gain[:, part] = norms[1:] / norms[:-1], norms**-0.5
        gains, kept = gain.T[part], used.T[part]
        error = np.abs(products * gains[:, None] * gains[..., None] - np.eye(highest + 1))
        errors[part] = error.max((1, 2), initial=0, where=kept[:, None] & kept[..., None])
    for column, worst in enumerate(errors.tolist()):
        if not worst <= ORTHONORMAL_WITHIN:
            coupling[:, column] = 0
            shift[:-1, column], gain[:, column] = _newton_form(as_array(u[column]), as_array(root), highest)
    gain[0] = 1
    return np.where(used[1:], shift[:-1], 0), np.where(used[1:], coupling[:-1], 0), np.where(used, gain, 0)


def _stieltjes(u: Any, root: Any, highest: int) -> tuple[Array, Array, Array]:
    """By power and input, the shifts and squared lengths of ψ; and by input, the products of its ψ."""
    xp = library(u)
    space = xp.empty((highest + 2, *u.shape), dtype=u.dtype, device=u.device)
    values, scratch = space[:-1], space[-1]  # ψ times the root of the weight
    shift, norms = xp.zeros((2, highest + 1, len(u), 1), dtype=u.dtype, device=u.device)
    values[0] = root
    for power in range(highest + 1):
        current = values[power]
        norms[power, :, 0] = norm = dots(current, current)
        if power < highest:
            shift[power, :, 0] = dots(xp.multiply(u, current, out=scratch), current) / norm
            following = xp.subtract(u, shift[power], out=values[power + 1])
            following *= current
            if power:
                following -= xp.multiply(values[power - 1], norms[power] / norms[power - 1], out=scratch)
    by_input = values.swapaxes(0, 1)
    return as_array(shift[..., 0]), as_array(norms[..., 0]), as_array(by_input @ by_input.mT)


def _newton_form(u: Array, root: Array, highest: int) -> tuple[Array, Array]:
    """Shifts and gains for an input whose far tails make the recurrence unstable.

    Each polynomial is zero at the point where the one before it is largest (Leja's order), so no
    outlier dominates more than one.
    """
    shift, gain, values = np.empty(highest), np.ones(highest + 1), root
    for power in range(highest):
        shift[power] = u[np.abs(values).argmax() if power else np.abs(u).argmin()]
        values = values * (u - shift[power])
        gain[power + 1] = 1 / (math.sqrt(values @ values) or 1)
    return shift, gain
