"""The summary figure of a comparison."""

from functools import partial

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from polytorch.report.comparison.bars import bar_rows
from polytorch.report.comparison.lines import line_rows
from polytorch.report.comparison.looks import COSTS, ERRORS, Style, caption, key_in_words, styles
from polytorch.report.comparison.trials import Entry, Record, comparable, gather, known_figures
from polytorch.report.diagnostics import CLOCKS, MARKED_STEPS, Clock, series
from polytorch.report.sheet import Row, Sheet, compose, name_axis, scale_to_suit

WIDTH = 13.0
MOST_BARS, MOST_CURVES, MOST_REASONS = 40, 12, 4
LOWEST_GAP = 1e-8  # curves go on below this, but it would flatten those that do not

Curves = dict[str, tuple[Entry, Style]]  # by caption


def comparison_figure(trials: list[Record], swept: list[str]) -> Sheet:
    """Lines over a numeric swept key, or else labelled bars; and below them, learning curves.

    Args:
        trials: each has `settings` and `status`, and may have a `reason` for its failure, a `history`, and
            any of the figures in `ERRORS` and `COSTS`.
        swept: the keys of `settings` that vary. Trials that agree in these are repeats.
    """
    entries = gather(trials, swept)
    keys = [key for key in swept if len({repr(entry.values[key]) for entry in entries}) > 1] or swept
    notes = _notes(entries, keys)
    across = _numeric_key(entries, keys)
    others = [key for key in keys if key != across]
    drawable = known_figures(entries, ERRORS) and known_figures(entries, COSTS)
    if across is not None and drawable and len(styles(entries, others)) <= MOST_CURVES:
        rows = line_rows(entries, across, others) + _learning_rows(_curves_along(entries, across, others))
    else:
        if len(entries) > MOST_BARS and len(comparable(entries)) > 1:
            notes.append(f"These are the first {MOST_BARS} of {len(entries)} combinations.")
            entries = entries[:MOST_BARS]
        elif len(entries) > MOST_BARS:
            notes.append(f"These are the {MOST_BARS} of {len(entries)} combinations with the lowest error.")
            errors = known_figures(entries, ERRORS)
            figure = "validation_rmse" if "validation_rmse" in errors else "rmse"
            best = np.argsort([entry.mean(figure) for entry in entries], kind="stable")[:MOST_BARS]
            entries = [entries[at] for at in best]
        looks = styles(entries, keys)
        curves = {
            caption(entry, keys): (entry, looks[caption(entry, keys)]) for entry in entries if entry.history
        }
        rows = bar_rows(entries, keys) + _learning_rows(curves)
    varied = ", ".join(key_in_words(entries[0], key) for key in keys)
    return compose(f"{len(trials):,} trials, by {varied}", rows, notes, WIDTH)


def _numeric_key(entries: list[Entry], keys: list[str]) -> str | None:
    """The key to draw lines over: of those with three or more values, all numbers, the one with most."""
    counts = {
        key: len({entry.values[key] for entry in entries})
        for key in keys
        if key != "seed" and all(type(entry.values[key]) in (int, float) for entry in entries)
    }
    return max((key for key in counts if counts[key] > 2), key=counts.__getitem__, default=None)


def _curves_along(entries: list[Entry], across: str, others: list[str]) -> Curves:
    """Where one line has histories, a shade for each of its points. Where several do, the last of each."""
    learnt = sorted((entry for entry in entries if entry.history), key=lambda entry: entry.values[across])
    last = {caption(entry, others): entry for entry in learnt}
    if len(last) > 1:
        looks = styles(entries, others)
        return {caption(entry, [*others, across]): (entry, looks[name]) for name, entry in last.items()}
    shades = colormaps["viridis"](np.linspace(0.88, 0, len(learnt)))
    return {
        caption(entry, [*others, across]): (entry, {"color": shade, "marker": "o"})
        for entry, shade in zip(learnt, shades, strict=True)
    }


def _learning_rows(curves: Curves) -> list[Row]:
    """The gap where it was measured, since losses soon differ by less than a line's width."""
    if all(len(entry.history) <= 2 for entry, _ in curves.values()):  # small fits arrive in one step
        return []
    curves = dict(list(curves.items())[:: -(-len(curves) // MOST_CURVES)])
    measured = all(entry.history[-1]["gap"] is not None for entry, _ in curves.values())
    panels = [partial(_learning, curves, "gap" if measured else "loss", clock) for clock in CLOCKS]
    return [Row(panels, 3.6, key={name: look for name, (_, look) in curves.items()})]


def _learning(curves: Curves, key: str, clock: Clock, axes: Axes) -> None:
    drawn = [series(entry.history, clock, key) for entry, _ in curves.values()]
    for (times, values), (_, look) in zip(drawn, curves.values(), strict=True):
        axes.plot(times, values, ms=3.5 * (len(times) <= MARKED_STEPS), lw=1.4, **look)
    times, values = np.hstack(drawn)
    # A trial step may overshoot by many powers of ten.
    ceiling = 100 * max((curve[0] for _, curve in drawn if len(curve)), default=np.inf)
    shown = values.clip(LOWEST_GAP if key == "gap" else 0.0, ceiling)
    if scale_to_suit(axes.yaxis, shown, ratio=5) and (shown != values).any():
        axes.set_ylim(shown.min() / 2, shown.max() * 2)
    ends = [entry.history[-1][clock] for entry, _ in curves.values()]
    if max(ends) <= 8 * min(ends) or not scale_to_suit(axes.xaxis, times, ratio=1):
        axes.set_xlim(left=0)
    name_axis(axes.xaxis, CLOCKS[clock])
    name_axis(axes.yaxis, "gap to the optimum" if key == "gap" else "loss")


def _notes(entries: list[Entry], keys: list[str]) -> list[str]:
    failed = [entry for entry in entries if entry.failures]
    notes = [f"✖ {caption(entry, keys)}: {entry.failures[0]['reason']}" for entry in failed[:MOST_REASONS]]
    if len(failed) > MOST_REASONS:
        notes.append(f"✖ {len(failed) - MOST_REASONS} more failed.")
    if any(entry.unconverged for entry in entries):
        notes.append("Hollow marks did not converge.")
    if (repeats := max((len(entry.trials) for entry in entries), default=0)) > 1:
        notes.append(f"Figures are the mean and range of {repeats} seeds.")
    return notes
