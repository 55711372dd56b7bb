"""The pictures of a fit: as files, for TensorBoard, and on one sheet for `Result.plot`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from matplotlib.figure import Figure

from polytorch.atomic import write_atomically
from polytorch.kernels.rows import Rows
from polytorch.report.curves import fit_rows
from polytorch.report.diagnostics import degree_rows, learning_rows, residual_rows
from polytorch.report.scene import Scene
from polytorch.report.sheet import Row, compose, number

if TYPE_CHECKING:
    from polytorch.result import Result

_drawn: WeakKeyDictionary[Result, dict[str, bytes]] = WeakKeyDictionary()


def save_pictures(result: Result, sample: Rows, folder: Path) -> None:
    """Write fit.png, residuals.png, learning.png and, after `degree: auto`, degrees.png."""
    for name, png in pictures(result, sample).items():
        write_atomically(folder / f"{name}.png", png)


def pictures(result: Result, sample: Rows) -> dict[str, bytes]:
    """Each picture as a PNG, by name. They are drawn once, however many loggers ask."""
    if result not in _drawn:
        sections = _sections(Scene.of_sample(result, sample, result.rows))
        _drawn[result] = {name: compose(*section).png() for name, section in sections.items()}
    return _drawn[result]


def plot(result: Result, x: Any, y: Any) -> Figure:
    """Every picture on one figure, with a sample of these rows as the data."""
    sections = _sections(Scene.of_data(result, x, y))
    title, _, notes = sections["fit"]
    return compose(title, [row for _, rows, _ in sections.values() for row in rows], notes)


def _sections(scene: Scene) -> dict[str, tuple[str, list[Row], list[str]]]:
    """The title, panels and small print of each picture that has something to show."""
    result = scene.result
    rows, notes = fit_rows(scene)
    sections = {
        "fit": (_headline(result), rows, notes + scene.notes()),
        "residuals": (f"Residuals at degree {result.degree}", residual_rows(scene), scene.notes()),
        "learning": (
            f"Learning curves of {result.method}: {result.status}",
            learning_rows(result.history, result.settings.loss),
            [],
        ),
        "degrees": (
            "Error against degree",
            degree_rows(result.degree_errors, result.degree_error_spreads, result.degree),
            [],
        ),
    }
    return {name: section for name, section in sections.items() if section[1]}


def _headline(result: Result) -> str:
    title = f"Degree {result.degree} on {result.rows:,} rows"
    if isinstance(result.rmse, list) or isinstance(result.r2, list) or result.changed:
        return title
    title += ", in logarithms" * result.schema.targets[0].log
    title += f": RMSE {number(result.rmse, 4)}, R² {result.r2:.4f}"
    if isinstance(result.validation_rmse, float):
        title += f", validation RMSE {number(result.validation_rmse, 4)}"
    return title
