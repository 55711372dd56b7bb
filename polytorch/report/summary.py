"""The regression table."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from polytorch.analysis.equation import symbol, term_name
from polytorch.analysis.inference import FTest, Inference
from polytorch.errors import InputError
from polytorch.report.description import units
from polytorch.report.text import TextColumn, table

if TYPE_CHECKING:
    from polytorch.result import Result


@dataclass(frozen=True)
class Summary:
    """Text that shows as itself, in `print` and at a prompt."""

    text: str

    def __repr__(self) -> str:
        return self.text


def summarise(result: Result, level: float) -> Summary:
    notes = units(result) + result.notes
    try:
        inference = result.inference()
    except InputError as error:
        inference = None
        notes.append(str(error))
    if inference is not None and np.isnan(inference.standard_errors).any():
        notes.append(
            "a coefficient with no standard error is one choice of many: the data do not determine it"
        )
    if inference is not None and result.degree_errors:
        notes.append("the degree was chosen on these data, so the p values are too small")

    blocks = []
    for target, column in enumerate(result.schema.targets):
        r2 = np.atleast_1d(result.r2)[target]
        blocks.append(f"{symbol(column)}: degree {result.degree}, {result.rows:,} rows, R² {r2:.7g}")
        blocks.append(_coefficients(result, inference, target, level))
        if inference is not None:
            blocks += [_figures(inference, target), _f_tests(inference, target)]
    blocks.append("\n".join(f"note: {note}" for note in notes))
    return Summary("\n\n".join(filter(None, blocks)))


def _coefficients(result: Result, inference: Inference | None, target: int, level: float) -> str:
    variables = [symbol(column) for column in result.schema.inputs]
    values = result.expansion.coefficients[:, target]
    columns = {
        "term": [term_name(powers, variables) for powers in result.expansion.powers],
        "coefficient": _numbers(values, 7),
    }
    if inference is not None:
        errors = inference.standard_errors[:, target]
        half = inference.quantile(level) * errors
        columns |= {
            "standard error": _numbers(errors, 7),
            "t": _numbers(inference.t_values[:, target], 4),
            "p": _numbers(inference.p_values[:, target], 3),
            f"lower {100 * level:g}%": _numbers(values - half, 7),
            f"upper {100 * level:g}%": _numbers(values + half, 7),
        }
    return _table(columns)


def _figures(inference: Inference, target: int) -> str:
    return (
        f"residual deviation {inference.residual_deviation[target]:.7g} "
        f"on {inference.degrees_of_freedom:,} degrees of freedom\n"
        f"adjusted R² {inference.adjusted_r2[target]:.7g}, "
        f"AIC {inference.aic[target]:.2f}, BIC {inference.bic[target]:.2f}"
    )


def _f_tests(inference: Inference, target: int) -> str:
    tests: dict[str, FTest] = {str(degree): test for degree, test in inference.f_tests.items()}
    if not tests:
        return ""
    tests["all"] = inference.overall_f_test
    f, p = np.array([[test.f, test.p] for test in tests.values()]).reshape(len(tests), 2, -1)[..., target].T
    added = [str(test.terms) for test in tests.values()]
    return _table({"degree": list(tests), "terms added": added, "F": _numbers(f, 6), "p": _numbers(p, 3)})


def _numbers(values: np.ndarray, digits: int) -> list[str]:
    return ["-" if np.isnan(value) else f"{value:.{digits}g}" for value in values]


def _table(columns: dict[str, list[str]]) -> str:
    """The first column to the left, and the others to the right."""
    first, *others = (TextColumn(*column) for column in columns.items())
    return table([first._replace(justify="left"), *others])
