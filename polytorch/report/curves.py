"""The data with the fitted polynomial: a curve for one input, a surface for two, and slices for more."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize

from polytorch.report.ruler import Ruler, scatter
from polytorch.report.scene import Scene, evaluate
from polytorch.report.sheet import ORANGE, Panel, Row, entitle, inches

CURVE_POINTS, SURFACE_POINTS, SURFACE_DOTS = 400, 60, 500
COLUMNS = 4


@dataclass(frozen=True)
class Slice:
    """The polynomial along one input, with the others held still."""

    input: int
    ruler: Ruler
    grid: np.ndarray
    curve: np.ndarray  # (grid, targets)
    at_rows: np.ndarray  # (rows, targets): the curve at each row's value of the input
    levels: bool  # the input has so few values that the curve means nothing between them


def fit_rows(scene: Scene) -> tuple[list[Row], list[str]]:
    """The panels, and the small print that explains them."""
    varying = np.flatnonzero(np.ptp(scene.x, axis=0)).tolist() or [0]
    center = _central_row(scene.x)
    shown = _most_telling(scene, varying, center, COLUMNS * (2 if len(scene.targets) == 1 else 1))
    slices = [_slice(scene, at, center) for at in shown]
    rows = []
    for target in scene.targets:
        column = scene.result.schema.targets[target]
        panels: list[Panel | None] = []
        inside = np.all([each.ruler.holds(scene.x[:, each.input]) for each in slices], axis=0)
        if len(slices) == 1:
            ruler = _curve_ruler(scene, target, inside)
        else:
            dots = [_dots(scene, each, target)[inside] for each in slices]
            ruler = Ruler.around(column, scene.y[inside, target], *dots)
        if len(slices) == 2:
            rows.append(Row([partial(_surface, scene, slices, center, target)], 4.2))
        columns = -(-len(slices) // -(-len(slices) // COLUMNS))
        for place, each in enumerate(slices):
            panels.append(partial(_curve, scene, each, target, ruler, place % columns == 0))
        panels += [None] * (-len(panels) % columns)
        height = 5.0 if len(slices) == len(scene.targets) == 1 else 2.9
        rows += [Row(panels[at : at + columns], height, spacing=0.1) for at in range(0, len(panels), columns)]

    notes = []
    if len(slices) > 1:
        notes.append(
            "Each curve varies one input of a central row. Its dots are the curve plus each row's residual."
        )
    if len(shown) < len(varying):
        notes.append(f"These are the {len(shown)} of {len(varying)} inputs that move the fit most.")
    return rows, notes


def _central_row(x: np.ndarray) -> np.ndarray:
    """The row nearest the medians. The medians themselves may be a mixture that no row comes near."""
    offsets = np.abs(x - np.median(x, axis=0))
    spread = offsets.mean(0)
    return x[np.square(offsets / np.where(spread > 0, spread, 1)).sum(1).argmin()]


def _along(scene: Scene, center: np.ndarray, values: dict[int, np.ndarray]) -> np.ndarray:
    """Predictions at `center` with these inputs changed."""
    x = np.tile(center, (len(next(iter(values.values()))), 1))
    for at, column in values.items():
        x[:, at] = column
    return evaluate(scene.result, x)


def _most_telling(scene: Scene, varying: list[int], center: np.ndarray, most: int) -> list[int]:
    if len(varying) <= most:
        return varying
    quantiles = np.quantile(scene.x, np.linspace(0.05, 0.95, 9), axis=0, method="nearest")
    effects = [np.ptp(_along(scene, center, {at: quantiles[:, at]})[:, 0]) for at in varying]
    return sorted(varying[at] for at in np.argsort(effects)[-most:])


def _slice(scene: Scene, at: int, center: np.ndarray) -> Slice:
    values = scene.x[:, at]
    ruler, distinct = Ruler.around(scene.result.schema.inputs[at], values), np.unique(values)
    levels = len(distinct) <= 2
    # Even steps draw the sparse stretches, and steps through the rows draw the crowded ones.
    crowded = distinct[:: -(-len(distinct) // CURVE_POINTS)]
    grid = distinct if levels else np.union1d(ruler.grid(CURVE_POINTS), crowded[ruler.holds(crowded)])
    curve = _along(scene, center, {at: grid})
    at_rows = np.column_stack([np.interp(values, grid, curve[:, target]) for target in scene.targets])
    if np.count_nonzero(np.ptp(scene.x, axis=0)) <= 1:
        at_rows = scene.fitted
    return Slice(at, ruler, grid, curve, at_rows, levels)


def _dots(scene: Scene, cut: Slice, target: int) -> np.ndarray:
    return scene.y[:, target] + (cut.at_rows[:, target] - scene.fitted[:, target])


def _curve_ruler(scene: Scene, target: int, inside: np.ndarray) -> Ruler:
    column, fitted = scene.result.schema.targets[target], scene.fitted[inside, target]
    # A narrow peak that the fit follows is no outlier.
    return Ruler.around(column, scene.y[inside, target], np.array([fitted.min(), fitted.max()]))


def _curve(scene: Scene, cut: Slice, target: int, ruler: Ruler, first: bool, axes: Axes) -> None:
    cut.ruler.mark(axes.xaxis)
    ruler.mark(axes.yaxis, named=first)
    axes.tick_params(labelleft=first)
    axes.yaxis.get_offset_text().set_visible(first)
    scatter(axes, cut.ruler, ruler, scene.x[:, cut.input], _dots(scene, cut, target))
    style = "D:" if cut.levels else "-"
    axes.plot(cut.ruler.place(cut.grid), ruler.place(cut.curve[:, target]), style, color=ORANGE, lw=2)


def _surface(scene: Scene, slices: list[Slice], center: np.ndarray, target: int, axes: Axes) -> None:
    """Seen from above. A dot that stands out from its ground is a row that the fit misses."""
    across, up = slices
    ruler = Ruler.around(scene.result.schema.targets[target], scene.y[:, target])
    norm = (LogNorm if ruler.column.log else Normalize)(*ruler.place(ruler.grid(2)))
    x, y = np.meshgrid(*(np.linspace(*each.ruler.edges, SURFACE_POINTS) for each in slices))
    heights = _along(scene, center, {across.input: x.ravel(), up.input: y.ravel()})[:, target]
    box = axes.get_position()
    inch = box.width / inches(axes.xaxis)
    axes.set_position((box.x0, box.y0, box.width - 1.1 * inch, box.height))
    across.ruler.mark(axes.xaxis)
    up.ruler.mark(axes.yaxis)
    ground = axes.contourf(
        across.ruler.place(x),
        up.ruler.place(y),
        ruler.place(heights.reshape(x.shape)),
        ruler.place(ruler.grid(21)),
        norm=norm,
        cmap="viridis",
        extend="both",
    )
    few = slice(None, None, -(-len(scene.x) // SURFACE_DOTS))
    dots = [each.ruler.place(scene.x[few, each.input]) for each in slices]
    axes.scatter(
        *dots,
        s=18,
        c=ruler.place(scene.y[few, target]),
        norm=norm,
        cmap="viridis",
        edgecolors="white",
        linewidths=0.5,
    )
    key = axes.figure.add_axes((box.x1 - 0.95 * inch, box.y0, 0.15 * inch, box.height))
    axes.figure.colorbar(ground, key, ticks=[])
    ruler.mark(key.yaxis)
    entitle(axes, "The fitted surface, with rows coloured by their own value")
