"""Stand-alone Python and C. Both repeat the model's own recurrence, so they are as accurate as it is.

Columns' names appear only in line comments, quoted and escaped to printable ASCII.
"""

from collections.abc import Iterator

import numpy as np

from polytorch.data.columns import kind_of, unit_length
from polytorch.data.schema import Column, Schema, numbered
from polytorch.errors import InputError
from polytorch.host import CPU
from polytorch.kernels.basis import Basis
from polytorch.model.polynomial import Polynomial

Assignment = tuple[str, str]  # a variable and an expression, valid in both languages

ELAPSED = """\
def _seconds_between(origin, moment):
    start, end = (datetime.fromisoformat(str(each)) for each in (origin, moment))
    if (start.tzinfo is None) != (end.tzinfo is None):
        raise ValueError(f"give the time {'with' if start.tzinfo else 'without'} a zone, as in training")
    return (end - start).total_seconds()
"""


def python_code(model: Polynomial, schema: Schema) -> str:
    inputs, targets = _names(schema)
    dates = {name: each for name, each in zip(inputs, schema.inputs, strict=True) if kind_of(each) == "date"}
    imports = ["from datetime import datetime"] if dates else []
    if functions := _functions(schema):
        imports.append(f"from math import {', '.join(functions)}")
    body = [f"# {line}" for line in _legend(schema, "a date, a datetime or ISO text")]
    for name, column in dates.items():
        seconds = unit_length(column) // np.timedelta64(1, "s")
        body.append(f"{name} = _seconds_between({column.since!a}, {name}) / {seconds}")
    body += [f"{name} = {value}" for name, value in _assignments(model, schema)]
    body.append(f"return {', '.join(targets)}")
    function = [f"def predict({', '.join(inputs)}):", *(f"    {line}" for line in body)]
    head = "\n\n".join(filter(None, [f'"""{_title(model)}"""', "\n".join(imports)]))
    return "\n\n".join([head + "\n", *([ELAPSED] if dates else []), "\n".join(function) + "\n"])


def c_code(model: Polynomial, schema: Schema) -> str:
    inputs, targets = _names(schema)
    parameters = ", ".join(f"double {name}" for name in inputs)
    body = [f"// {line}" for line in _legend(schema, None)]
    body += [f"(void){name};" for name, limit in zip(inputs, model.terms.limits, strict=True) if not limit]
    declared = set()
    for name, value in _assignments(model, schema):
        body.append(f"{'' if name in declared else 'double '}{name} = {value};")
        declared.add(name)
    if len(targets) == 1:
        signature = f"double predict({parameters})"
        body.append(f"return {targets[0]};")
    else:
        signature = f"void predict({parameters}, double y[{len(targets)}])"
        body += [f"y[{at}] = {name};" for at, name in enumerate(targets)]
    head = [f"// {_title(model)}", *(["#include <math.h>"] if _functions(schema) else [])]
    return "\n".join([*head, "", signature, "{", *(f"    {line}" for line in body), "}", ""])


def _title(model: Polynomial) -> str:
    return f"A polynomial of degree {model.degree}, exported by polytorch."


def _names(schema: Schema) -> tuple[list[str], list[str]]:
    inputs, targets = numbered("x", len(schema.inputs)), numbered("y", len(schema.targets))
    return [column.name for column in inputs], [column.name for column in targets]


def _functions(schema: Schema) -> list[str]:
    sides = {"exp": schema.targets, "log": schema.inputs}
    return [function for function, columns in sides.items() if any(column.log for column in columns)]


def _legend(schema: Schema, dates_as: str | None) -> Iterator[str]:
    def form(column: Column) -> str:
        if column.unit is None:
            return ""
        if dates_as and kind_of(column) == "date":
            return f", as {dates_as}"
        return f", in {column.unit + 's'!a} since {column.since!a}"

    inputs, targets = _names(schema)
    for name, column in zip(inputs + targets, schema.inputs + schema.targets, strict=True):
        if name != column.name or column.unit:
            yield f"{name}: {column.name!a}{form(column)}"


def _assignments(model: Polynomial, schema: Schema) -> Iterator[Assignment]:
    """The definition in `Scales`, with the gains folded into the weights. p1_2 is ψ[2] of input 1."""
    basis = model.basis(CPU)
    inputs, targets = _names(schema)
    yield from _features(
        basis, [f"log({x})" if c.log else x for x, c in zip(inputs, schema.inputs, strict=True)]
    )
    weights = model.stacked_weights().cpu() * basis.term_gains()[:, None] * basis.scales.target_scale
    if not weights.isfinite().all():
        raise InputError("the model has weights that are not finite, so it cannot be exported; fit it again")
    products = [" * ".join(f"p{at}_{power}" for at, power in term) for term in basis.terms.factors[1:]]
    centers = basis.scales.target_center.tolist()
    for name, column, center, values in zip(
        targets, schema.targets, centers, weights.T.tolist(), strict=True
    ):
        yield name, repr(values[0])
        for value, product in zip(values[1:], products, strict=True):
            yield name, f"{_plus(name, value)} * {product}"
        if center:
            yield name, _plus(name, center)
        if column.log:
            yield name, f"exp({name})"


def _features(basis: Basis, inputs: list[str]) -> Iterator[Assignment]:
    center, scale, mixing, shift, coupling = (values.tolist() for values in basis.scales[:5])
    used = [at for at, limit in enumerate(basis.terms.limits) if limit]
    for at in used:
        yield f"u{at}", f"{_less(inputs[at], center[at])} * {scale[at]!r}"
    for at in reversed(used if mixing else []):  # each needs the earlier inputs as they were
        yield f"u{at}", f"{mixing[at][at]!r} * u{at}"
        for other in np.flatnonzero(mixing[at][:at]):
            yield f"u{at}", f"{_plus(f'u{at}', mixing[at][other])} * u{other}"
    for at in used:
        yield f"p{at}_1", _plus(f"u{at}", -shift[0][at])
        for power in range(1, basis.terms.limits[at]):
            value = f"{_less(f'u{at}', shift[power][at])} * p{at}_{power}"
            if coupling[power][at]:
                value = _plus(value, -coupling[power][at]) + (f" * p{at}_{power - 1}" if power > 1 else "")
            yield f"p{at}_{power + 1}", value


def _plus(expression: str, value: float) -> str:
    return f"{expression} {'-' if value < 0 else '+'} {abs(value)!r}"


def _less(variable: str, value: float) -> str:
    return f"({_plus(variable, -value)})" if value else variable
