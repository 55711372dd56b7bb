"""A comparison's figures as lines over a numeric setting."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from polytorch.report.comparison.looks import COSTS, ERRORS, Style, caption, key_in_words, styles
from polytorch.report.comparison.trials import Entry, comparable, known_figures
from polytorch.report.sheet import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    Row,
    entitle,
    inches,
    legend,
    name_axis,
    number,
    scale_to_suit,
)
from polytorch.settings import EXACT_GAP

ERROR_LINES = {
    "rmse": ("training", BLUE),
    "validation_rmse": ("validation", ORANGE),
    "true_rmse": ("from the truth", GREEN),
}


def line_rows(entries: list[Entry], across: str, others: list[str]) -> list[Row]:
    """One line for each combination of the other swept keys."""
    errors, costs = known_figures(entries, ERRORS), known_figures(entries, COSTS)
    looks = styles(entries, others) if others else {"default": {"color": GREY, "marker": "o"}}
    entries = sorted(entries, key=lambda entry: entry.values[across])
    lines = [
        ([each for each in entries if caption(each, others) == name], look) for name, look in looks.items()
    ]
    bottom = Row([partial(_figure, lines, across, figure) for figure in costs], 2.8, spacing=0.55)
    if not others:
        return [Row([partial(_all_errors, entries, across, errors)], 4.0), bottom]
    return [
        Row([partial(_figure, lines, across, figure) for figure in errors], 3.2, spacing=0.55, key=looks),
        bottom,
    ]


def _figure(lines: list[tuple[list[Entry], Style]], across: str, figure: str, axes: Axes) -> None:
    weights = _weights(len(lines)) if figure in ERRORS else [{}] * len(lines)
    values = np.concatenate(
        [
            _line(axes, entries, across, figure, look | weight)
            for (entries, look), weight in zip(lines, weights, strict=True)
        ]
    )
    if figure == "gap":  # keeps rounding from looking like a trend
        axes.axhline(EXACT_GAP, color=GREY, ls=":", lw=1)
        values = np.append(values, EXACT_GAP)
    _mark_across(axes, [entry for entries, _ in lines for entry in entries], across)
    if not scale_to_suit(axes.yaxis, values, ratio=1 if figure == "gap" else 10):
        # Equal fits differ in their last digits, which are not worth a whole axis.
        low = 0 if figure in COSTS else 0.98 * np.nanmin(values)
        axes.set_ylim(low, (1.08 if figure in COSTS else 1.02) * np.nanmax(values) or 1)
    entitle(axes, (ERRORS | COSTS)[figure])


def _all_errors(entries: list[Entry], across: str, figures: list[str], axes: Axes) -> None:
    values = {}
    for figure, weight in zip(figures, _weights(len(figures)), strict=True):
        name, colour = ERROR_LINES[figure]
        values[figure] = _line(
            axes, entries, across, figure, {"color": colour, "marker": "o", "label": name} | weight
        )
    _mark_across(axes, entries, across)
    name_axis(axes.yaxis, "RMSE")
    everything = np.concatenate(list(values.values()))
    # Overfitting sends errors up without limit, which would flatten the valley.
    ceiling = 5 * max(np.nanmax(values[figures[0]]), *map(np.nanmin, values.values()))
    if scale_to_suit(axes.yaxis, everything.clip(max=ceiling), ratio=4) and np.nanmax(everything) > ceiling:
        axes.set_ylim(0.8 * everything[everything > 0].min(), ceiling)
    elif axes.get_yscale() == "linear":
        axes.set_ylim(0.97 * np.nanmin(everything), 1.03 * min(np.nanmax(everything), ceiling) or 1)
    if "validation_rmse" in values and len(comparable(entries)) == 1:
        best = int(np.nanargmin(values["validation_rmse"]))
        place, error = entries[best].values[across], values["validation_rmse"][best]
        name = f"lowest validation RMSE: {number(error, 4)} at {number(place, 6)}"
        axes.plot(place, error, "o", ms=13, mfc="none", mew=1.5, color="black", label=name)
    legend(axes)


def _weights(count: int) -> list[Style]:
    """Lines grow thinner as they are drawn, so that equal ones do not hide each other."""
    return [{"lw": width, "ms": 2 + 2 * width} for width in np.linspace(1.2, 3.2, count)[::-1]]


def _line(axes: Axes, entries: list[Entry], across: str, figure: str, look: Style) -> np.ndarray:
    """Draws the means over the range of the repeats, and returns them."""
    places = np.array([entry.values[across] for entry in entries])
    low, mean, high = np.array([entry.spread(figure) for entry in entries]).T
    look = {"ms": 5} | look
    axes.plot(places, mean, **look)
    if (high > low).any():
        axes.fill_between(places, low, high, color=look["color"], alpha=0.12, lw=0)
    hollow = [entry.unconverged for entry in entries]
    ring: Style = look | {"ls": "", "mfc": "white", "label": None}
    axes.plot(places[hollow], mean[hollow], **ring)
    failed = places[[bool(entry.failures) for entry in entries]]
    if len(failed):
        axes.plot(
            failed,
            np.ones(len(failed)),
            "X",
            color=look["color"],
            mec=RED,
            ms=9,
            transform=axes.get_xaxis_transform(),
            clip_on=False,
        )
    return mean


def _mark_across(axes: Axes, entries: list[Entry], across: str) -> None:
    places = np.unique([entry.values[across] for entry in entries])
    if places[0] >= 0 and places[-1] >= 64 * places[places > 0][0] and not across.endswith("degree"):
        if places[0] > 0:
            axes.set_xscale("log")
        else:
            axes.set_xscale("symlog", linthresh=places[1])
        axes.minorticks_off()
    axes.update_datalim([(places[0], 1), (places[-1], 1)], updatey=False)
    axes.set_xticks(places[:: -(-len(places) // int(2.5 * inches(axes.xaxis)))])
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value, 6)))
    name_axis(axes.xaxis, key_in_words(entries[0], across))
