"""A model as coefficients of plain powers, and as an equation that people can read."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from polytorch.data.schema import Column, Schema
from polytorch.model.polynomial import Polynomial
from polytorch.model.powers import exact_coefficients

CPU = torch.device("cpu")
SHOWN_TERMS = 40
# Plain powers may cancel this many times the targets' spread before the equation shifts its variables.
CANCELLATION = 1e6


@dataclass(frozen=True)
class Expansion:
    """The model as Σ coefficient · Π (x - origin)^power."""

    powers: NDArray[np.int8]  # (terms, inputs)
    coefficients: NDArray[np.float64]  # (terms, targets)
    origin: NDArray[np.float64]  # (inputs,)


def expand(model: Polynomial, origin: NDArray[np.float64] | None = None) -> Expansion:
    """Around zero unless told otherwise. With no intercept, that has no constant term."""
    origin = np.zeros(model.inputs) if origin is None else origin
    coefficients = exact_coefficients(model.basis(CPU), model.stacked_weights().cpu().numpy(), origin)
    first = int(not model.settings.intercept and not origin.any())
    return Expansion(model.terms.powers[first:], coefficients[first:], origin)


def cancellation(
    model: Polynomial, expansion: Expansion, low: NDArray[np.float64], high: NDArray[np.float64]
) -> float:
    """How many times larger than the targets' spread the terms get, within the fitted range."""
    reach = np.maximum(abs(low - expansion.origin), abs(high - expansion.origin))
    with np.errstate(over="ignore", invalid="ignore"):
        sizes = np.prod(reach**expansion.powers, axis=1) * expansion.powers.any(1)
        return float(
            np.nan_to_num(
                sizes @ abs(expansion.coefficients) / model.target_scale.cpu().numpy(), nan=np.inf
            ).max()
        )


def stable_expansion(
    model: Polynomial,
    plain: Expansion,
    low: NDArray[np.float64],
    high: NDArray[np.float64],
    limit: float = CANCELLATION,
) -> Expansion:
    """`plain` if its powers can reproduce the predictions; otherwise one around round numbers mid-range."""
    if cancellation(model, plain, low, high) <= limit:
        return plain
    step = 10 ** np.floor(np.log10(np.where(high > low, (high - low) / 4, 1)))
    return expand(
        model, np.array([float(f"{value:.15g}") for value in np.round((low + high) / 2 / step) * step])
    )


def label(column: Column) -> str:
    return f"log({column.name})" if column.log else column.name


def term_name(powers: NDArray[np.int8], variables: list[str]) -> str:
    factors = [variables[at] + (f"^{powers[at]}" if powers[at] > 1 else "") for at in np.flatnonzero(powers)]
    return "*".join(factors) or "1"


def equations(
    model: Polynomial,
    expansion: Expansion,
    schema: Schema,
    low: NDArray[np.float64],
    high: NDArray[np.float64],
) -> list[str]:
    """One line per target, with enough digits to reproduce about six of each prediction."""
    digits = 7 + int(np.log10(np.clip(cancellation(model, expansion, low, high), 1, 1e10)))
    variables = [
        f"({label(column)} {'-' if origin > 0 else '+'} {abs(origin):.15g})" if origin else label(column)
        for column, origin in zip(schema.inputs, expansion.origin, strict=True)
    ]
    names = [term_name(powers, variables) for powers in expansion.powers[:SHOWN_TERMS]]
    lines = []
    for target, values in zip(schema.targets, expansion.coefficients.T, strict=True):
        parts = [
            f"{'-' if value < 0 else '+'} {abs(value):.{digits}g}*{name}"
            if name != "1"
            else f"{'-' if value < 0 else '+'} {abs(value):.{digits + _offset_digits(value, model)}g}"
            for value, name in zip(values, names, strict=False)
        ]
        if len(values) > len(names):
            parts.append(f"+ ... ({len(values) - len(names):,} more terms)")
        text = " ".join(parts)
        lines.append(f"{label(target)} = {text[2:] if text[0] == '+' else '-' + text[2:]}")
    return lines


def _offset_digits(constant: float, model: Polynomial) -> int:
    """A constant far larger than the targets' spread needs that many more digits."""
    return int(np.log10(np.clip(abs(constant) / float(model.target_scale.min()) / 100, 1, 1e10)))
