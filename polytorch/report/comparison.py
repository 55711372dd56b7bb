"""The summary figure of a comparison."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from polytorch.report.lettering import lettering
from polytorch.report.sheet import (
    BLUE,
    GREEN,
    ORANGE,
    Row,
    compose,
    entitle,
    scale_to_suit,
)
from polytorch.report.trials import Entry, Trial, gather, numeric_key

WIDTH = 13.0
FIGURES = {
    "rmse": "Training RMSE",
    "validation_rmse": "Validation RMSE",
    "true_rmse": "RMSE from the true function",
    "gap": "Gap to the closed form",
    "passes": "Passes",
    "seconds": "Seconds",
    "peak_memory_mb": "Peak memory (MB)",
}
ERRORS = {
    "rmse": ("training", BLUE),
    "validation_rmse": ("validation", ORANGE),
    "true_rmse": ("from the true function", GREEN),
}
PALETTE = [BLUE, ORANGE, GREEN, "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#7b4fa3", "#8c6d31", "#999999"]
MOST_MARKS, MOST_CURVES, MOST_REASONS = 40, 12, 4


def comparison_figure(trials: list[Trial], swept: list[str]) -> Figure:
    """Lines over a numeric swept key, or else labelled marks; and below them, learning curves."""
    entries = gather(trials, swept)
    figures = [name for name in FIGURES if any(np.isfinite(entry.spread(name)[1]) for entry in entries)] or [
        "rmse"
    ]
    across = numeric_key(entries, swept)
    others = [key for key in swept if key != across]
    rows = _mark_rows(entries, swept, figures)
    return compose(f"{len(trials)} trials", rows, [], WIDTH)


def _mark_rows(entries: list[Entry], keys: list[str], figures: list[str]) -> list[Row]:
    return [
        Row(
            [partial(_marks, entries, keys, figure, figure == figures[0]) for figure in figures],
            1 + 0.3 * len(entries),
            1.0,
            0.1,
        )
    ]


def _marks(entries: list[Entry], keys: list[str], figure: str, first: bool, axes: Axes) -> None:
    values = [entry.spread(figure)[1] for entry in entries]
    axes.plot(values, range(len(entries)), "o", color=BLUE)
    scale_to_suit(axes.xaxis, values)
    axes.set_yticks(
        range(len(entries)),
        [lettering(entry.name(keys), 30)[0] * first for entry in entries],
        parse_math=False,
    )
    entitle(axes, FIGURES[figure])
