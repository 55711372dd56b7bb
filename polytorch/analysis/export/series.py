"""A model of one input as NumPy's polynomial, and its derivatives."""

import numpy as np
import torch
from torch import Tensor

from polytorch.analysis.equation import Equation, Expansion
from polytorch.host import CPU, Array
from polytorch.model.polynomial import Polynomial
from polytorch.model.powers import exact_coefficients


def to_numpy(model: Polynomial, low: Array, high: Array, spread: Array) -> list[np.polynomial.Polynomial]:
    """One per target, with a domain that about covers the fitted range, so its powers do not cancel."""
    # NumPy maps by a product and a sum, which lose no digit of a timestamp if the unit is a power of two
    # and the middle has few digits.
    unit = 2.0 ** np.ceil(np.log2(np.where(high > low, (high - low) / 2, np.maximum(abs(low), 1))))
    middle = np.round((low + high) / 2 / unit * 64) / 64 * unit
    coefficients = exact_coefficients(model.basis(CPU), model.stacked_weights().cpu().numpy(), middle, unit)
    mapped = Expansion(model.terms.powers, coefficients, middle / unit)
    Equation(mapped, mapped.sizes(low / unit, high / unit, spread)).require_faithful()
    domain = np.concatenate([middle - unit, middle + unit])
    return [np.polynomial.Polynomial(values, domain) for values in coefficients.T]


def derivative(model: Polynomial, x: Tensor, order: int) -> Tensor:
    """(rows, targets), by differentiating the recurrence, which is accurate at any degree."""
    scales, weights = model.scales.to(x.device), model.stacked_weights().to(x.device)
    u = (x.double() - scales.center) * scales.scale
    orders = torch.arange(order + 1, device=x.device)
    current = (orders == 0).to(u).expand(len(x), -1)  # the derivatives of ψ in u, by order
    previous = torch.zeros_like(current)
    total = u * 0 * weights[0]  # NaN stays NaN
    for power in range(len(weights) - 1):
        following = (u - scales.shift[power]) * current - scales.coupling[power] * previous
        following[:, 1:] += orders[1:] * current[:, :-1]
        previous, current = current, following
        total += current[:, -1:] * (scales.gain[power + 1] * weights[power + 1])
    return total * scales.scale**order * scales.target_scale
