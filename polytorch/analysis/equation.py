"""A model as coefficients of plain powers, and as an equation that people can read."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from polytorch.data.schema import Column, Schema
from polytorch.errors import InputError
from polytorch.host import CPU, Array
from polytorch.model.polynomial import Polynomial
from polytorch.model.powers import exact_coefficients

# These three are in units of the target's spread.
SHIFT_ABOVE = 1e6  # terms this large cancel, so the equation shifts its variables
UNFAITHFUL_ABOVE = 1e11  # float64 itself then loses the predictions' fifth digit
NOISE_BELOW = 1e-12  # a term that never reaches this is rounding error, and is not shown
LEAST_GAIN = 10  # of a shift; with less, the terms are large because the model grows, not because they cancel


@dataclass(frozen=True)
class Expansion:
    """The model as Σ coefficient · Π (x - origin)^power."""

    powers: NDArray[np.int8]  # (terms, inputs)
    coefficients: Array  # (terms, targets)
    origin: Array  # (inputs,)

    def sizes(self, low: Array, high: Array, spread: Array) -> Array:
        """(terms, targets): the largest value of each term between these inputs, over the target's spread."""
        spread = np.where(spread > 0, spread, np.maximum(abs(self.coefficients[0]), 1e-300))
        reach = np.maximum(abs(low - self.origin), abs(high - self.origin))
        with np.errstate(over="ignore", invalid="ignore"):
            sizes = np.prod(reach**self.powers, axis=1)[:, None] * abs(self.coefficients) / spread
        return np.where(np.isnan(sizes), np.inf, sizes)


def expand(model: Polynomial, origin: Array | None = None, constant: bool = True) -> Expansion:
    """Around zero unless told otherwise. Without `constant`, that term is taken to be zero."""
    origin = np.zeros(model.inputs) if origin is None else origin
    weights = model.stacked_weights().cpu().numpy()
    coefficients = exact_coefficients(model.basis(CPU), weights, origin, np.ones(model.inputs))
    first = int(not constant)
    return Expansion(model.terms.powers[first:], coefficients[first:], origin)


@dataclass(frozen=True)
class Equation:
    """An expansion with as many digits as it takes to reproduce about six of each prediction."""

    expansion: Expansion
    sizes: Array  # (terms, targets), in units of each target's spread

    @classmethod
    def of(cls, model: Polynomial, plain: Expansion, low: Array, high: Array, spread: Array) -> Equation:
        """In plain powers if they do not cancel; otherwise around round numbers mid-range."""
        equation = cls(plain, plain.sizes(low, high, spread))
        if equation.cancellation <= SHIFT_ABOVE:
            return equation
        step = 10 ** np.floor(np.log10(np.where(high > low, (high - low) / 4, 1)))
        middle = np.array([float(f"{value:.15g}") for value in np.round((low + high) / 2 / step) * step])
        shifted = expand(model, middle)
        other = cls(shifted, shifted.sizes(low, high, spread))
        return other if LEAST_GAIN * other.cancellation < equation.cancellation else equation

    @property
    def cancellation(self) -> float:
        return float(self.sizes[self.expansion.powers.any(1)].sum(0).max())

    @property
    def faithful(self) -> bool:
        return self.cancellation <= UNFAITHFUL_ABOVE

    def require_faithful(self) -> None:
        if not self.faithful:
            raise InputError("float64 cannot hold this model as a sum of powers; export python or c")

    def terms(self, target: int) -> list[tuple[str, NDArray[np.int8]]]:
        """The signed digits of each coefficient worth showing, with its powers."""
        sizes, expansion = self.sizes[:, target], self.expansion
        digits = 7 + np.log10(np.clip(sizes, 1, 1e10)).astype(int)
        shown = [
            (f"{expansion.coefficients[at, target]:+.{digits[at]}g}", expansion.powers[at])
            for at in np.flatnonzero(sizes > NOISE_BELOW)
        ]
        return shown or [("+0", np.zeros(len(expansion.origin), np.int8))]

    def shifted(self, names: list[str], spell: Callable[[str], str] = str) -> list[str]:
        """The variables, given the inputs' names and how to set a number."""
        return [
            f"({name} {'-' if origin > 0 else '+'} {spell(f'{abs(origin):.15g}')})" if origin else name
            for name, origin in zip(names, self.expansion.origin, strict=True)
        ]

    def text(self, schema: Schema, most_terms: int | None = None) -> str:
        """One line per target."""
        variables = self.shifted([symbol(column) for column in schema.inputs])
        lines = []
        for target, column in enumerate(schema.targets):
            terms = self.terms(target)
            parts = [
                f"{number[0]} {number[1:]}" + (f"*{term_name(powers, variables)}" if powers.any() else "")
                for number, powers in terms[:most_terms]
            ]
            if len(terms) > len(parts):
                parts.append(f"+ ... ({len(terms) - len(parts):,} more terms)")
            lines.append(f"{symbol(column)} = {as_sum(parts)}")
        return "\n".join(lines)


def as_sum(parts: list[str]) -> str:
    """Join terms that each begin with a sign and a space."""
    text = " ".join(parts)
    return text[2:] if text[0] == "+" else "-" + text[2:]


def label(column: Column) -> str:
    return f"log({column.name})" if column.log else column.name


def symbol(column: Column) -> str:
    """The label, with a name that could be misread as arithmetic, or could steer a terminal, in quotes."""
    name = column.name if column.name.replace(".", "_").isidentifier() else repr(column.name)
    return f"log({name})" if column.log else name


def term_name(powers: NDArray[np.int8], variables: list[str]) -> str:
    factors = [variables[at] + (f"^{powers[at]}" if powers[at] > 1 else "") for at in np.flatnonzero(powers)]
    return "*".join(factors) or "1"
