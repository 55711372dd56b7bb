"""What `print(result)` shows."""

from typing import TYPE_CHECKING

from polytorch.analysis.equation import symbol
from polytorch.analysis.targets import PerTarget
from polytorch.data.columns import listed

if TYPE_CHECKING:
    from polytorch.result import Result

METHODS = {"normal": "the normal equations", "qr": "QR"}
SHOWN_TERMS = 40


def describe(result: Result) -> str:
    rows = f"{result.rows:,}"
    if result.validation_rows:
        rows += f", and {result.validation_rows:,} held out"
    if result.dropped_rows:
        rows += f"; {result.dropped_rows:,} left out for missing values"
    rank = f", rank {result.rank:,}" if result.rank < result.terms else ""
    facts = {
        "rows": rows,
        "model": f"degree {result.degree}, {result.terms:,} terms{rank}",
        "RMSE": _with_validation(result.rmse, result.validation_rmse),
        "R²": _with_validation(result.r2, result.validation_r2),
        "fit": (
            f"{result.status} after {result.passes:.1f} passes, {result.seconds:.3g} s "
            f"({METHODS.get(result.method, result.method)}, {result.backend} on {result.device})"
        ),
        "gap": f"at most {result.gap_estimate:.1e} (estimated)",
    }
    if result.gap is not None:
        method = METHODS.get(str(result.check_method))
        facts["gap"] = (
            f"{result.gap:.1e} from the closed form, which took {result.check_seconds:.3g} s ({method})"
        )
    if result.changed:
        facts = {"model": facts["model"], "fit": "the model has changed since, so its figures do not hold"}
    if result.schema.sheet is not None:
        facts["sheet"] = repr(result.schema.sheet)
    if result.schema.unused:
        facts["unused"] = f"{listed(result.schema.unused)} (by default, `inputs` are numbers with a name)"
    if result.run is not None:
        facts["run"] = str(result.run)
    equation, notes = result.readable, list(result.notes)
    if not equation.faithful:
        notes.append("float64 cannot get the predictions from the equation; use predict or export")
    lines = [equation.text(result.schema, SHOWN_TERMS), *(f"  where {unit}" for unit in units(result)), ""]
    lines += [f"{name:<7}{text}" for name, text in facts.items()] + [f"note   {note}" for note in notes]
    return "\n".join(lines)


def units(result: Result) -> list[str]:
    """How each column of dates or times is counted."""
    return [
        f"{symbol(column)} is in {column.unit}s since {column.since}"
        for column in result.schema.inputs
        if column.unit
    ]


def _with_validation(training: PerTarget, validation: PerTarget | None) -> str:
    return _numbers(training) + ("" if validation is None else f" (validation {_numbers(validation)})")


def _numbers(values: PerTarget) -> str:
    return ", ".join(f"{value:.7g}" for value in (values if isinstance(values, list) else [values]))
