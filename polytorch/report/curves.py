"""The data with the fitted polynomial: a curve for one input, a surface for two, and slices for more."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from polytorch.report.ruler import Ruler, scatter
from polytorch.report.scene import Scene, evaluate
from polytorch.report.sheet import ORANGE, Panel, Row, entitle, inches

CURVE_POINTS, SURFACE_POINTS, SURFACE_DOTS, SURFACE_BANDS = 300, 60, 600, 20
MOST_SLICES = 8


@dataclass(frozen=True)
class Slice:
    """The polynomial along a straight line through the middle of the rows.

    The other inputs follow their trend with this one. Held still, correlated inputs would lead the line away
    from every row, to where the polynomial means nothing.
    """

    input: int
    ruler: Ruler
    grid: np.ndarray
    curve: np.ndarray  # (grid, targets)


def fit_rows(scene: Scene) -> tuple[list[Row], list[str]]:
    """The panels, and the small print that explains them."""
    varying = np.flatnonzero(np.ptp(scene.x, axis=0)).tolist() or [0]
    alone = len(scene.targets) == 1
    shown = _most_telling(scene, varying, MOST_SLICES if alone else MOST_SLICES // 2)
    rulers = {at: Ruler.around(scene.result.schema.inputs[at], scene.x[:, at]) for at in shown}
    inside = np.all([ruler.holds(scene.x[:, at]) for at, ruler in rulers.items()], axis=0)
    slices = [_slice(scene, at, ruler, inside) for at, ruler in rulers.items()]
    columns = -(-len(slices) // 2) if alone and len(slices) > 3 else len(slices)
    height = 5.0 if alone and len(slices) == 1 else 2.9

    rows = []
    for target in scene.targets:
        fitted = scene.fitted[inside, target]
        # The fitted values count in full, so that a narrow peak is not taken for outliers.
        extremes = np.array([fitted.min(), fitted.max()])
        ruler = Ruler.around(scene.result.schema.targets[target], scene.y[inside, target], extremes)
        if len(slices) == 2:
            rows.append(Row([partial(_surface, scene, slices, target, ruler)], 4.4))
        panels: list[Panel | None] = [
            partial(_curve, scene, each, target, ruler, place % columns == 0)
            for place, each in enumerate(slices)
        ]
        panels += [None] * (-len(panels) % columns)
        rows += [Row(panels[at : at + columns], height, spacing=0.1) for at in range(0, len(panels), columns)]

    notes = []
    if len(slices) > 1:
        notes.append(
            "Each curve is a slice of the fit along one input, while the others follow their trend with it."
        )
    if len(shown) < len(varying):
        notes.append(f"These are the {len(shown)} of {len(varying)} inputs along which the fit changes most.")
    return rows, notes


def _most_telling(scene: Scene, varying: list[int], most: int) -> list[int]:
    def change(at: int) -> float:
        values = scene.x[:, at]
        edges = np.quantile(values, np.linspace(0, 1, 9)[1:-1])
        bins = edges.searchsorted(values) + edges.searchsorted(values, "right")  # a tied value gets its own
        means = np.bincount(bins, scene.fitted[:, 0]) / np.bincount(bins).clip(1)
        return float(means[bins].std())

    return varying if len(varying) <= most else sorted(sorted(varying, key=change)[-most:])


def _slice(scene: Scene, at: int, ruler: Ruler, inside: np.ndarray) -> Slice:
    rows = scene.x[inside]
    grid = np.unique(rows[:, at])
    if len(grid) > 2:  # a flag means nothing between its two values
        # Even steps draw the sparse stretches, and steps through the rows draw the crowded ones.
        grid = np.union1d(ruler.grid(CURVE_POINTS), grid[:: -(-len(grid) // CURVE_POINTS)])
    center = rows.mean(0)
    covariance = (rows[:, at] - center[at]) @ (rows - center)
    line = center + np.outer(grid - center[at], covariance / (covariance[at] or np.inf))
    line[:, at] = grid
    return Slice(at, ruler, grid, evaluate(scene.result, line))


def _curve(scene: Scene, cut: Slice, target: int, ruler: Ruler, first: bool, axes: Axes) -> None:
    cut.ruler.mark(axes.xaxis)
    ruler.mark(axes.yaxis, named=first)
    axes.tick_params(labelleft=first)
    axes.yaxis.get_offset_text().set_visible(first)
    scatter(axes, cut.ruler, ruler, scene.x[:, cut.input], scene.y[:, target])
    style = "D:" if len(cut.grid) <= 2 else "-"
    axes.plot(cut.ruler.place(cut.grid), ruler.place(cut.curve[:, target]), style, color=ORANGE, lw=2)


def _surface(scene: Scene, slices: list[Slice], target: int, ruler: Ruler, axes: Axes) -> None:
    """Seen from above. A dot that stands out from its ground is a row that the fit misses."""
    across, up = slices
    box = axes.get_position()
    inch = box.width / inches(axes.xaxis)
    axes.set_position((box.x0, box.y0, box.width - 1.1 * inch, box.height))
    across.ruler.mark(axes.xaxis)
    up.ruler.mark(axes.yaxis)
    entitle(axes, "The fitted surface, and rows in the colour of their own value")

    x, y = np.meshgrid(
        *(np.linspace(each.ruler.edges[0], each.ruler.edges[1], SURFACE_POINTS) for each in slices)
    )
    points = np.tile(scene.x[0], (x.size, 1))
    points[:, across.input], points[:, up.input] = x.ravel(), y.ravel()
    heights = evaluate(scene.result, points)[:, target].reshape(x.shape)
    bands = np.linspace(ruler.edges[0], ruler.edges[1], SURFACE_BANDS + 1)
    colours = {"cmap": "viridis", "vmin": bands[0], "vmax": bands[-1]}
    axes.contourf(across.ruler.place(x), up.ruler.place(y), heights, bands, extend="both", **colours)
    few = slice(None, None, -(-len(scene.x) // SURFACE_DOTS))
    x, y = (each.ruler.place(scene.x[few, each.input]) for each in slices)
    axes.scatter(x, y, 18, scene.y[few, target], edgecolors="white", linewidths=0.5, **colours)

    key = axes.figure.add_axes((box.x1 - 0.95 * inch, box.y0, 0.15 * inch, box.height), xticks=[])
    key.pcolormesh([0, 1], ruler.place(bands), (bands[1:] + bands[:-1])[:, None] / 2, **colours)
    key.tick_params(labelsize=9, left=False, labelleft=False, right=True, labelright=True)
    key.yaxis.set_label_position("right")
    ruler.mark(key.yaxis)
