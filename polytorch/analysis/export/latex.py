"""The equation for a paper."""

import numpy as np

from polytorch.analysis.equation import Equation, as_sum
from polytorch.data.schema import Column, Schema

TERMS_PER_LINE = 3
ESCAPES = str.maketrans(
    {each: "\\" + each for each in "#$%&_{}"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def latex(equation: Equation, schema: Schema) -> str:
    """An `align*` environment, which needs the package amsmath."""
    equation.require_faithful()
    variables = equation.shifted([_symbol(column) for column in schema.inputs], _number)
    lines = []
    for target, column in enumerate(schema.targets):
        parts = [_term(number, powers, variables) for number, powers in equation.terms(target)]
        first, *rest = (parts[at : at + TERMS_PER_LINE] for at in range(0, len(parts), TERMS_PER_LINE))
        lines.append(f"{_symbol(column)} &= {as_sum(first)}")
        lines += [rf"&\quad {' '.join(line)}" for line in rest]
    lines += [
        "&" + _text(f"where {column.name} is in {column.unit}s since {column.since}")
        for column in schema.inputs
        if column.unit
    ]
    return "\\begin{align*}\n" + " \\\\\n".join(lines) + "\n\\end{align*}\n"


def _term(number: str, powers: np.ndarray, variables: list[str]) -> str:
    factors = [_number(number[1:])]
    factors += [variables[at] + (f"^{{{powers[at]}}}" * int(powers[at] > 1)) for at in np.flatnonzero(powers)]
    return f"{number[0]} " + r" \, ".join(factors)


def _number(text: str) -> str:
    digits, _, exponent = text.partition("e")
    return digits + (rf" \times 10^{{{int(exponent)}}}" if exponent else "")


def _symbol(column: Column) -> str:
    name = column.name
    if not (name.isascii() and name[:1].isalpha() and (len(name) == 1 or name[1:].isdecimal())):
        name = _text(name)
    elif len(name) > 1:
        name = f"{name[0]}_{{{name[1:]}}}"
    return rf"\ln({name})" if column.log else name


def _text(text: str) -> str:
    printable = "".join(each if each.isprintable() else " " for each in text)
    return rf"\text{{{printable.translate(ESCAPES)}}}"
