"""Panels that show whether to trust a fit: its residuals, its descent, and its choice of degree."""

from functools import partial
from typing import Literal

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from polytorch.analysis.equation import label
from polytorch.data.schema import Column
from polytorch.report.ruler import Ruler, scatter
from polytorch.report.scene import Scene
from polytorch.report.sheet import BLUE, GREEN, GREY, ORANGE, Row, entitle, legend, name_axis, scale_to_suit
from polytorch.solvers.monitor import Step

Clock = Literal["passes", "seconds"]
Curves = dict[str, tuple[str, str]]  # from a key of `Step` to its name and colour

CLOCKS: dict[Clock, str] = {"passes": "passes over the rows", "seconds": "seconds of descent"}
LOSSES: Curves = {"loss": ("training", BLUE), "validation_loss": ("validation", ORANGE)}
GAPS: Curves = {"gap": ("measured", GREEN), "gap_estimate": ("estimated bound", GREY)}
LOSS_NAMES = {"mse": "mean squared error", "huber": "Huber's loss"}
MARKED_STEPS = 40
QUARTILE = 0.6745  # of the standard normal distribution


def residual_rows(scene: Scene) -> list[Row]:
    height = 3.8 if len(scene.targets) == 1 else 2.9
    return [
        Row([partial(_residuals, scene, at), partial(_normal_plot, scene, at)], height)
        for at in scene.targets
    ]


def learning_rows(history: list[Step], loss: str) -> list[Row]:
    return [
        Row([partial(_learning, history, curves, name, clock) for clock in CLOCKS], 2.7)
        for name, curves in ((LOSS_NAMES[loss], LOSSES), ("gap to the optimum", GAPS))
        if any(len(series(history, "passes", key)[0]) for key in curves)
    ]


def degree_rows(errors: dict[int, float], spreads: dict[int, float], chosen: int) -> list[Row]:
    return [Row([partial(_degrees, errors, spreads, chosen)], 3.8)] if errors else []


def series(history: list[Step], clock: Clock, key: str) -> tuple[np.ndarray, np.ndarray]:
    """The times and values of the steps that have a positive, finite value for `key`."""
    times, values = np.array([(step[clock], step.get(key)) for step in history], float).reshape(-1, 2).T
    known = np.isfinite(values) & (values > 0)
    return times[known], values[known]


def _residual(scene: Scene, target: int) -> tuple[np.ndarray, str]:
    """Residuals, on one scale if the rows are weighted, and their name."""
    column, residual = scene.result.schema.targets[target], scene.y[:, target] - scene.fitted[:, target]
    name = f"residual of {label(column)}" + (f" ({column.unit}s)" if column.unit else "")
    if scene.weight is None:
        return residual, name
    return residual * np.sqrt(scene.weight / scene.weight.mean()), f"weighted {name}"


def _residuals(scene: Scene, target: int, axes: Axes) -> None:
    (residual, name), fitted = _residual(scene, target), scene.fitted[:, target]
    across = Ruler.around(scene.result.schema.targets[target], fitted)
    up = Ruler.around(Column(name), residual, np.zeros(1))
    across.mark(axes.xaxis, named=False)
    name_axis(axes.xaxis, f"fitted {across.column.name}")
    up.mark(axes.yaxis)
    scatter(axes, across, up, fitted, residual)
    axes.axhline(0, color=ORANGE, lw=1.5)
    entitle(axes, "Residuals against fitted values")


def _normal_plot(scene: Scene, target: int, axes: Axes) -> None:
    residual, name = _residual(scene, target)
    residual = np.sort(residual)
    shares = (torch.arange(len(residual), dtype=torch.float64) + 0.625) / (len(residual) + 0.25)
    expected = torch.special.ndtri(shares).numpy()
    across, up = Ruler.around(Column("normal quantile"), expected), Ruler.around(Column(name), residual)
    across.mark(axes.xaxis)
    up.mark(axes.yaxis)
    scatter(axes, across, up, expected, residual)
    lower, upper = np.quantile(residual, [0.25, 0.75])
    axes.plot(
        across.edges, (upper + lower + across.edges * (upper - lower) / QUARTILE) / 2, color=ORANGE, lw=1.5
    )
    entitle(axes, "Normal probability plot")


def _learning(history: list[Step], curves: Curves, name: str, clock: Clock, axes: Axes) -> None:
    drawn = []
    for key, (title, color) in curves.items():
        times, values = series(history, clock, key)
        if len(values):
            axes.plot(
                times, values, "o-" if len(values) <= MARKED_STEPS else "-", color=color, ms=3.5, label=title
            )
            drawn += values.tolist()
    scale_to_suit(axes.yaxis, drawn, ratio=5)
    axes.set_xlim(0, 1.03 * history[-1][clock])
    name_axis(axes.xaxis, CLOCKS[clock])
    name_axis(axes.yaxis, name)
    if clock == "passes":
        legend(axes)


def _degrees(errors: dict[int, float], spreads: dict[int, float], chosen: int, axes: Axes) -> None:
    degrees = [degree for degree in sorted(errors) if np.isfinite(errors[degree])]
    error = np.array([errors[degree] for degree in degrees])
    spread = np.nan_to_num([spreads.get(degree, 0.0) for degree in degrees], posinf=0.0)
    if degrees:
        best = error.argmin()
        axes.errorbar(
            degrees,
            error,
            [np.minimum(spread, 0.9 * error), spread],
            fmt="o-",
            color=BLUE,
            ms=4,
            lw=1.5,
            elinewidth=1,
            label="error ± one standard error",
        )
        axes.axhline(
            error[best] + spread[best], color=GREY, ls="--", lw=1, label="the lowest, plus one standard error"
        )
        if chosen in degrees:
            axes.plot(
                chosen,
                errors[chosen],
                "o",
                ms=12,
                mfc="none",
                mew=2,
                color=ORANGE,
                label=f"chosen: degree {chosen}",
            )
        scale_to_suit(axes.yaxis, error, ratio=5)
        legend(axes)
    axes.xaxis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1))
    name_axis(axes.xaxis, "degree")
    name_axis(axes.yaxis, "mean squared error on unseen rows")
