"""Chooses the numbers that turn raw inputs into well-conditioned features."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from polytorch.data.coverage import ROUGH_ROWS, Coverage
from polytorch.data.sampling import Sample
from polytorch.data.selection import SAMPLE_ROWS
from polytorch.data.survey import Survey
from polytorch.host import CACHED_VALUES, Array, as_array, beside, dots, library, nimble, stack, to_host
from polytorch.kernels import SMALL_WORK
from polytorch.kernels.basis import Scales, standardise
from polytorch.kernels.terms import Terms
from polytorch.settings import Scaling
from polytorch.threads import in_parallel

FEW_TERMS = 32  # so few that descent always takes a preconditioner
WHITEN_ABOVE = 1.5  # the condition number of the standardised inputs
# Of the part of an input that the earlier ones do not explain:
DEPENDENT_BELOW, FREE_ABOVE = 1e-9, 0.1
FEW_ROWS = 30
ROWS_PER_INPUT = 40
MILD_GROWTH = 1e5  # of the highest power, from the central rows to the furthest
ORTHONORMAL_WITHIN = 1e-8
STEADY_WITHIN = 1e-12  # float32 can follow such a recurrence


def power_scales(terms: Terms, center: Array, scale: Array, targets: int) -> Scales:
    """Plain powers of (x - center) * scale, and targets as they are."""
    return _scales(center, scale, np.empty((0, 0)), *_powers(terms), np.zeros(targets), np.ones(targets))


def fit_scales(
    kind: Scaling,
    terms: Terms,
    survey: Survey,
    coverage: Coverage,
    intercept: bool,
    robust: bool,
    seed: int,
    preconditioned: bool,
) -> Scales:
    """The scales, on the host. The sums over the sample that decide them are taken on its device.

    `preconditioned` says that a preconditioner follows, so the features need not be quite orthonormal.
    """
    lean = preconditioned and coverage.at_hand  # it then mends a low degree's features at less cost
    if kind == "none":
        return power_scales(terms, np.zeros(terms.inputs), np.ones(terms.inputs), len(survey.targets.mean))
    target_center, spread = target_figures(survey, intercept, robust)
    targets, deviation = (target_center.copy(), _positive(spread)), _positive(survey.inputs.deviation)
    if kind == "standard":
        return _scales(survey.inputs.mean.copy(), 1 / deviation, np.empty((0, 0)), *_powers(terms), *targets)

    # The median and a power of two leave the bulk of the values unrounded, whatever the outliers.
    center = coverage.median.copy()
    scale = np.array([math.ldexp(0.5, math.frexp(1 / each)[1]) for each in deviation.tolist()])
    straight = terms.degree == max(terms.limits) == 1
    mixing = np.empty((0, 0))
    for sample, last in () if lean and straight else _samples(terms, survey, coverage, seed, lean):
        u, weight = _standardised(sample, center, scale)
        if (found := _whitening(u, weight, terms, last)) is not None:
            mixing = found
            break
    if straight:
        return _scales(center, scale, mixing, *_straight(survey, center, scale, mixing), *targets)
    many = not lean and len(terms) > max(FEW_TERMS, SMALL_WORK / survey.rows)
    if mixing.size:
        u = beside(u, mixing) @ u
    elif many and coverage.strays is None and not coverage.clustered and len(weight) < len(coverage.bulk):
        # Descent may get no other preconditioner, and then more rows here save passes.
        u, weight = _standardised(coverage.sample(2 * SAMPLE_ROWS, seed), center, scale)
    # With no products to compound it, Newton's condition number costs less than passes in float64.
    within = STEADY_WITHIN if preconditioned and not lean and terms.inputs == 1 else ORTHONORMAL_WITHIN
    return _scales(center, scale, mixing, *_recurrence(u, weight, terms.limits, within), *targets)


def target_figures(survey: Survey, intercept: bool, robust: bool) -> tuple[Array, Array]:
    """The targets' centre, which is zero with no intercept, and their spread around it."""
    center, spread = survey.robust_targets if robust else (survey.targets.mean, survey.targets.deviation)
    return (center, spread) if intercept else (np.zeros_like(center), np.hypot(spread, center))


def _samples(
    terms: Terms, survey: Survey, coverage: Coverage, seed: int, lean: bool
) -> Iterator[tuple[Sample, bool]]:
    """The rows to scale by, and whether they are the last resort."""
    if coverage.ranked is not None and (lean or survey.rows > ROUGH_ROWS):
        yield coverage.ranked, True
        return
    weighted = survey.sample.rows.weight is not None
    even = coverage.strays is None and not weighted  # or else a few rows count for most
    if (
        lean
        and even
        and not (coverage.levels or coverage.clustered)
        and ROWS_PER_INPUT * terms.inputs <= len(coverage.rough) < survey.rows
    ):
        reach = 2 * ((survey.inputs.high - survey.inputs.low) / coverage.unit).max()
        if reach**terms.degree <= MILD_GROWTH:
            yield coverage.rough, False
        elif coverage.strays_in_bulk:
            yield coverage.sample(2 * len(coverage.rough), seed), False
    size = max(ROUGH_ROWS, ROWS_PER_INPUT * terms.inputs)
    if (
        coverage.strays is not None
        and not weighted
        and size == ROUGH_ROWS
        and len(coverage.strays) < 7 * size
    ):
        sample = coverage.with_every_stray
    else:
        sample = coverage.sample(size * (1 if even else 8), seed)
    yield sample if coverage.lone is None else Sample.join([sample, coverage.lone]), True


def _scales(*values: Array) -> Scales:
    return Scales(*map(torch.from_numpy, values))


def _powers(terms: Terms) -> tuple[Array, Array, Array]:
    """The shifts, couplings and gains of plain powers."""
    shape = max(terms.limits), terms.inputs
    return np.zeros(shape), np.zeros(shape), np.ones((shape[0] + 1, shape[1]))


def _standardised(sample: Sample, center: Array, scale: Array) -> tuple[Any, Any]:
    """The sample's `u` before any whitening, and weights that add up to one."""
    x, weight = nimble(sample.rows.x), nimble(sample.weighted.weights())
    return standardise(x, beside(x, center), beside(x, scale), ()), weight / weight.sum()


def _positive(deviation: Array) -> Array:
    return np.array([each or 1.0 for each in deviation.tolist()])


def _whitening(u: Any, weight: Any, terms: Terms, thorough: bool) -> Array | None:
    """A triangular map that decorrelates the inputs, or an empty one where they are nearly so already.

    Only inputs that may reach the full degree, in any combination, can mix without changing the model.
    Nearly dependent ones give None unless `thorough`, as only many rows can tell which of them are free.
    """
    mixable = [column for column, limit in enumerate(terms.limits) if limit == terms.degree]
    restricted = (terms.interactions or terms.degree) < min(terms.degree, terms.inputs)
    if len(mixable) < 2 or restricted or not terms.degree:
        return np.empty((0, 0))
    chosen = u if len(mixable) == len(u) else u[mixable]
    centred = chosen - (chosen @ weight)[:, None]
    covariance = as_array(centred * weight @ centred.T)
    deviation = _positive(np.sqrt(covariance.diagonal()))
    correlation = covariance / deviation / deviation[:, None]
    lowest, *_, highest = np.linalg.eigvalsh(correlation).tolist()
    if highest <= WHITEN_ABOVE**2 * lowest:
        return np.empty((0, 0))
    if lowest > FREE_ABOVE**2:
        columns, upper = np.array(mixable), np.linalg.cholesky(covariance).T
    elif thorough:
        # Of a start, an end and the short time between them, the first two would cancel each other's digits.
        order = np.abs(correlation).sum(0).round(2).argsort(kind="stable")
        free, upper = _free_inputs(centred * weight**0.5, deviation, order)
        columns = np.array(mixable)[free]
    else:
        return None
    mixing = np.eye(len(u))
    mixing[columns[:, None], columns] = np.linalg.inv(upper).T
    return mixing


def _free_inputs(centred: Any, deviation: Array, order: NDArray[np.intp]) -> tuple[NDArray[np.intp], Array]:
    """Which inputs to whiten, and their triangular factor.

    One that those before it in `order` explain exactly, in all rows or all but a few, would become rounding.
    """
    residuals, factor = library(centred).linalg.qr(centred[order.tolist()].T)
    residuals *= residuals
    in_few_rows = as_array(dots(residuals.T, residuals.T)) > max(1 / FEW_ROWS, 10 / len(residuals))
    factor = as_array(factor)
    unexplained = np.abs(factor.diagonal()) / deviation[order[: len(factor)]]
    free = np.flatnonzero((unexplained > DEPENDENT_BELOW) & ~(in_few_rows & (unexplained < FREE_ABOVE)))
    free = free[order[free].argsort()]
    upper = np.linalg.qr(factor[:, free]).R
    return order[free], upper * np.sign(upper.diagonal())[:, None]


def _straight(survey: Survey, center: Array, scale: Array, mixing: Array) -> tuple[Array, Array, Array]:
    """`_recurrence` at degree 1, where the survey has all that it needs."""
    mean, gain = (survey.inputs.mean - center) * scale, np.ones((2, len(scale)))
    gain[1] /= _positive(survey.inputs.deviation) * scale
    if mixing.size:
        mean, gain[1, mixing.diagonal() != 1] = mixing @ mean, 1
    return mean[None], np.zeros((1, len(scale))), gain


def _recurrence(u: Any, weight: Any, limits: tuple[int, ...], within: float) -> tuple[Array, Array, Array]:
    """The shifts, couplings and gains of each input's orthonormal polynomials, or else of Newton's form."""
    highest, root = max(limits), weight**0.5
    shift, coupling, gain = (
        np.zeros((highest, len(u))),
        np.zeros((highest, len(u))),
        np.zeros((highest + 1, len(u))),
    )
    on_cpu = isinstance(u, np.ndarray)
    group = max(CACHED_VALUES // len(weight), 1) if on_cpu else len(u)
    runs = list(_equal_limits(limits, group))
    spread = in_parallel if on_cpu and len(weight) >= CACHED_VALUES else map
    found = spread(lambda run: _stieltjes(u[run[1]], root, run[0]), runs)
    for (limit, part), (shifts, norms, gains, errors) in zip(runs, found, strict=True):
        shift[:limit, part], gain[: limit + 1, part] = shifts, gains
        coupling[1:limit, part] = norms[1:-1] / norms[:-2]
        for column, error in enumerate(errors.tolist(), part.start):
            if not error <= within:
                coupling[:, column] = 0
                shift[:limit, column], gain[: limit + 1, column] = _newton_form(
                    as_array(u[column]), as_array(root), limit
                )
    gain[0] = 1
    return shift, coupling, gain


def _equal_limits(limits: tuple[int, ...], most: int) -> Iterator[tuple[int, slice]]:
    """Runs of at most this many inputs that have the same limit."""
    stop = 0
    for limit, run in groupby(limits):
        start, stop = stop, stop + len(list(run))
        yield from ((limit, slice(at, min(at + most, stop))) for at in range(start, stop, most))


def _stieltjes(u: Any, root: Any, highest: int) -> Sequence[Array]:
    """The shifts, squared norms and gains, by power and input; and how far each input is from orthonormal."""
    xp, inputs = library(u), len(u)
    # A single input's figures are then scalars, with which NumPy is quicker.
    u, total = (u[0], dots) if inputs == 1 else (u, lambda a, b: dots(a, b)[:, None])
    values = xp.empty((highest + 1, *u.shape), dtype=u.dtype, device=u.device)  # ψ times the weight's root
    values[0] = root
    shifts, norms = [], [total(values[0], values[0])]
    for power in range(highest):
        current, following = values[power], values[power + 1]
        shifts.append(total(xp.multiply(u, current, out=following), current) / norms[-1])
        xp.subtract(u, shifts[-1], out=following)
        following *= current
        if power:
            following -= values[power - 1] * (norms[-1] / norms[-2])
        norms.append(total(following, following))
    # Orthonormal ψ each have a product of 1 with their sum, which is cheaper to test than every pair.
    figures = stack(shifts + norms).reshape(-1, inputs)
    gains, by_input = 1 / xp.sqrt(figures[highest:]), values.reshape(highest + 1, inputs, -1).swapaxes(0, 1)
    to_unit = gains.T[:, None]
    with_sum = to_unit @ by_input @ by_input.mT * to_unit
    return to_host(figures[:highest], figures[highest:], gains, abs(with_sum[:, 0] - 1).sum(1))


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
