"""Chooses the numbers that turn raw inputs into well-conditioned features."""

import numpy as np
import torch
from torch import Tensor

from polytorch.data.sampling import Sample
from polytorch.data.selection import SAMPLE_ROWS
from polytorch.data.strays import Coverage
from polytorch.data.survey import Survey
from polytorch.kernels.basis import Scales, empty, standardise
from polytorch.kernels.terms import Terms
from polytorch.settings import Scaling

FEW_TERMS = 32  # so few that descent always takes a preconditioner
ROUGH_ROWS = 4_096  # enough for a scaling that a preconditioner will follow
WHITEN_ABOVE = 1.5  # the condition number of the standardised inputs
DEPENDENT_BELOW = 1e-9  # the part of an input that the earlier ones do not explain
FEW_ROWS = 30
ORTHONORMAL_WITHIN = 1e-8


def power_scales(terms: Terms, center: Tensor, scale: Tensor, targets: int) -> Scales:
    """Plain powers of (x - center) * scale, and targets as they are."""
    zeros = center.new_zeros(max(terms.limits), terms.inputs)
    gain = center.new_ones(len(zeros) + 1, terms.inputs)
    return Scales(
        center,
        scale,
        center.new_zeros(0, 0),
        zeros,
        zeros.clone(),
        gain,
        center.new_zeros(targets),
        center.new_ones(targets),
    )


def fit_scales(
    kind: Scaling,
    terms: Terms,
    survey: Survey,
    coverage: Coverage,
    intercept: bool,
    robust: bool,
    random: np.random.Generator,
) -> Scales:
    inputs, targets = survey.inputs, survey.targets
    if kind == "none":
        return power_scales(
            terms, torch.zeros_like(inputs.mean), torch.ones_like(inputs.mean), len(targets.mean)
        )
    scales = power_scales(terms, inputs.mean, 1 / _positive(inputs.deviation), len(targets.mean))
    if kind == "orthonormal":
        # The median and a power of two leave the bulk of the values unrounded, whatever the outliers.
        scales = scales._replace(center=coverage.median, scale=_power_of_two(scales.scale))
        few = max(ROUGH_ROWS, 40 * terms.inputs) * (1 if coverage.strays is None else 8)
        u, weight = _standardised(coverage.sample(few, random), scales)
        if (mixing := _whitening(u, weight, terms)) is not None:
            scales, u = scales._replace(mixing=mixing), mixing @ u
        elif len(terms) > FEW_TERMS and len(weight) < len(coverage.bulk):
            # Descent may get no other preconditioner, and then more rows here save passes.
            u, weight = _standardised(coverage.sample(SAMPLE_ROWS, random), scales)
        shift, coupling, gain = _recurrence(u, weight, terms.limits)
        scales = scales._replace(shift=shift, coupling=coupling, gain=gain)
    center, spread = target_figures(survey, intercept, robust)
    return scales._replace(target_center=center, target_scale=_positive(spread))


def target_figures(survey: Survey, intercept: bool, robust: bool) -> tuple[Tensor, Tensor]:
    """The targets' centre, which is zero with no intercept, and their spread around it."""
    center, spread = survey.targets.mean, survey.targets.deviation
    if robust:  # a few huge outliers would own the mean and the deviation
        y = survey.sample.rows.y.double()
        center = y.median(0).values
        typical = (y - center).abs_().median(0).values
        spread = typical.where(typical > 0, spread)
    return (center, spread) if intercept else (torch.zeros_like(center), spread.hypot(center))


def _standardised(sample: Sample, scales: Scales) -> tuple[Tensor, Tensor]:
    """The sample's `u`, and weights that add up to one."""
    weight = sample.weighted.weights()
    return standardise(sample.rows.x, scales, torch.float64), weight / weight.sum()


def _positive(deviation: Tensor) -> Tensor:
    return deviation.where(deviation > 0, 1.0)


def _power_of_two(values: Tensor) -> Tensor:
    return values / values.frexp().mantissa / 2


def _whitening(u: Tensor, weight: Tensor, terms: Terms) -> Tensor | None:
    """A triangular map that decorrelates the inputs, or None where they are nearly so already.

    Only inputs that may reach the full degree, in any combination, can mix without changing the model.
    """
    mixable = [column for column, limit in enumerate(terms.limits) if limit == terms.degree]
    restricted = (terms.interactions or terms.degree) < min(terms.degree, terms.inputs)
    if len(mixable) < 2 or restricted or not terms.degree:
        return None
    chosen = u if len(mixable) == len(u) else u[mixable]
    centred = (chosen - (chosen @ weight)[:, None]).mul_(weight.sqrt())
    covariance = centred @ centred.T
    deviation = _positive(covariance.diagonal().sqrt())
    lowest, highest = torch.linalg.eigvalsh(covariance / deviation / deviation[:, None])[[0, -1]].tolist()
    if highest <= WHITEN_ABOVE**2 * lowest:
        return None
    residuals, factor = torch.linalg.qr(centred.T)
    unexplained = factor.diagonal().abs() / deviation[: len(factor)]
    # An input that the earlier ones explain exactly, in all rows or all but a few, would turn into rounding.
    in_few_rows = residuals.square_().square_().sum(0) > max(1 / FEW_ROWS, 10 / len(residuals))
    free = ((unexplained > DEPENDENT_BELOW) & ~(in_few_rows & (unexplained < 0.1))).nonzero()[:, 0]
    factor = torch.linalg.qr(factor[:, free], mode="r").R
    columns = torch.tensor(mixable, device=u.device)[free]
    mixing = torch.eye(len(u), dtype=u.dtype, device=u.device)
    mixing[columns[:, None], columns] = torch.linalg.solve_triangular(
        factor.T * factor.diagonal().sign(), mixing[: len(free), : len(free)], upper=False
    )
    return mixing


def _recurrence(u: Tensor, weight: Tensor, limits: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """The shifts, couplings and gains of polynomials that are orthonormal on each input (Stieltjes)."""
    highest = max(limits)
    space = empty((highest + 2, *u.shape), u.dtype, u.device)
    values, squares = space[1:], space[0]  # ψ times the root of the weight
    norms, shift = u.new_empty(highest + 1, len(u)), u.new_empty(highest, len(u))
    values[0] = weight.sqrt()
    for power in range(highest + 1):
        torch.mul(values[power], values[power], out=squares)
        norms[power] = squares.sum(1)
        if power < highest:
            shift[power] = squares.mul_(u).sum(1) / norms[power]
            torch.mul(torch.sub(u, shift[power, :, None], out=squares), values[power], out=values[power + 1])
            if power:
                values[power + 1].addcmul_(
                    (norms[power] / norms[power - 1])[:, None], values[power - 1], value=-1
                )
    coupling = torch.cat([torch.zeros_like(norms[:1]), norms[1:] / norms[:-1]])[:highest]
    gain = norms.rsqrt()
    gain[0] = 1

    used = torch.arange(highest + 1, device=u.device)[:, None] <= torch.tensor(limits, device=u.device)
    by_input = values.transpose(0, 1)
    error = by_input @ by_input.mT * gain.T[:, None] * gain.T[..., None] - torch.eye(
        highest + 1, device=u.device
    )
    error = error.where(used.T[:, None] & used.T[..., None], 0).abs().amax((1, 2))
    for column, worst in enumerate(error.tolist()):
        if not worst <= ORTHONORMAL_WITHIN:
            coupling[:, column] = 0
            shift[:, column], gain[:, column] = _newton_form(u[column], weight, highest)
    return shift.where(used[1:], 0), coupling.where(used[1:], 0), gain.where(used, 0)


def _newton_form(u: Tensor, weight: Tensor, highest: int) -> tuple[Tensor, Tensor]:
    """Shifts and gains for an input whose far tails make the recurrence unstable.

    Each polynomial is zero at the point where the one before it is largest (Leja's order), so no
    outlier dominates more than one.
    """
    shift, gain = u.new_empty(highest), u.new_ones(highest + 1)
    values = weight.sqrt()
    for power in range(highest):
        shift[power] = u[values.abs().argmax() if power else u.abs().argmin()]
        values = values * (u - shift[power])
        gain[power + 1] = 1 / _positive(values.norm())
    return shift, gain
