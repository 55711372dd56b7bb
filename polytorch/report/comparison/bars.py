"""A comparison's figures as labelled bars, one row for each combination of settings."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes

from polytorch.report.comparison.looks import COSTS, ERRORS, caption, styles
from polytorch.report.comparison.trials import Entry, known_figures
from polytorch.report.lettering import write
from polytorch.report.sheet import ABOVE, LEFT, LONGEST_NAME, RED, Row, entitle, name_inches, number

LOGARITHMIC_RATIO = 300


def bar_rows(entries: list[Entry], keys: list[str]) -> list[Row]:
    figures = known_figures(entries, ERRORS | COSTS) or ["rmse"]
    names = [caption(entry, keys) for entry in entries]
    looks = styles(entries, keys)
    colours = [looks[name]["color"] for name in names]
    panels = [
        partial(_bars, entries, colours, figure, names if figure == figures[0] else []) for figure in figures
    ]
    indent = name_inches(names) + 0.35 - LEFT
    return [Row(panels, ABOVE + 0.65 + 0.3 * len(entries), indent, spacing=0)]


def _bars(entries: list[Entry], colours: list[str], figure: str, names: list[str], axes: Axes) -> None:
    spreads = np.array([entry.spread(figure) for entry in entries]).reshape(-1, 3)
    lengths, logarithmic = _lengths(spreads)
    rows = np.arange(len(entries))
    axes.set(xlim=(0, 1.65), ylim=(len(entries) - 0.45, -0.55), xticks=[], yticks=[])
    axes.spines["bottom"].set_visible(False)
    entitle(axes, (ERRORS | COSTS)[figure])
    if logarithmic:
        axes.set_xlabel("logarithmic", size=8, color="grey")
        axes.xaxis.set_label_coords(0.3, -0.02)
    fills = ["white" if entry.unconverged else colour for entry, colour in zip(entries, colours, strict=True)]
    axes.barh(rows, lengths[:, 1], 0.55, color=fills, edgecolor=colours)
    varied = lengths[:, 2] > lengths[:, 0]
    axes.hlines(rows[varied], lengths[varied, 0], lengths[varied, 2], color="black", lw=1)
    for row, entry in enumerate(entries):
        if np.isfinite(value := spreads[row, 1]):
            text = number(value, 4 if figure in ERRORS else 2 if figure == "gap" else 3)
            axes.text(lengths[row, 2] + 0.05, row, text, size=8.5, va="center")
        elif entry.failures and names:
            write(
                axes.text(0.05, row, "", size=9, va="center", color=RED), f"✖ {entry.failures[0]['status']}"
            )
    for row, name in enumerate(names):
        colour = RED if entries[row].failures else "black"
        write(axes.text(-0.08, row, "", size=9.5, ha="right", va="center", color=colour), name, LONGEST_NAME)


def _lengths(values: np.ndarray) -> tuple[np.ndarray, bool]:
    """Lengths from 0 to 1, and whether they are logarithmic."""
    positive = values[values > 0]
    if not len(positive):
        return np.zeros_like(values), False
    values, low, high = np.nan_to_num(values), positive.min(), positive.max()
    if high <= LOGARITHMIC_RATIO * low:
        return values / high, False
    decades = np.log10(values.clip(low)) - np.log10(low)
    return np.where(values > 0, 0.08 + 0.92 * decades / decades.max(), 0), True
