"""A comparison as a table to read, and as CSV."""

import csv
import io
import math
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from polytorch.analysis.targets import pooled
from polytorch.report.comparison.trials import (
    FIGURES,
    Entry,
    Record,
    as_text,
    comparable,
    gather,
    known_figures,
    short_name,
)
from polytorch.report.text import TextColumn, table

NOTE_WIDTH, WIDEST_SETTING = 100, 24


def _digits(value: float) -> str:
    return (
        f"{value:.0f}" if 1e3 <= value < 1e6 else f"{value:#.4g}" if 1e-3 <= value < 1e3 else f"{value:.1e}"
    )


COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "rmse": ("RMSE\ntrain", _digits),
    "validation_rmse": ("RMSE\nvalid.", _digits),
    "true_rmse": ("RMSE\ntrue", _digits),
    "r2": ("R²\ntrain", lambda value: f"{value:z.4f}" if value > -10 else f"{value:.0e}"),
    "gap": ("gap", lambda value: f"{value:.0e}" if value else "0"),
    "passes": ("passes", "{:.1f}".format),
    "seconds": ("seconds", lambda value: f"{value:.3f}" if value < 10 else f"{value:.1f}"),
    "peak_memory_mb": ("peak\nMB", "{:.0f}".format),
}


def comparison_table(trials: list[Record], swept: list[str], run: Path) -> str:
    """A line for each combination, with the means over its seeds, and notes below."""
    entries = gather(trials, swept)
    remarks = list(dict.fromkeys(filter(None, map(_remark, trials))))
    settings = [
        TextColumn(short_name(key, swept), [_setting(entry.values[key]) for entry in entries], "left")
        for key in swept
    ]
    figures = [_figures(entries, figure) for figure in known_figures(entries, COLUMNS)]
    statuses = TextColumn("status", [_status(entry, remarks) for entry in entries], "left")

    notes = []
    if (seeds := max(len(entry.trials) for entry in entries)) > 1:
        notes.append(f"Each figure is the mean over {seeds} seeds.")
    if any(cell.startswith("*") for column in figures for cell in column.cells):
        among = " among trials with the same targets, weights and held-out rows"
        notes.append("* the lowest validation error" + among * (len(comparable(entries)) > 1))
    notes += [f"({number}) {_printable(remark)}" for number, remark in enumerate(remarks, 1)]
    notes = [textwrap.fill(note, NOTE_WIDTH, subsequent_indent="    ") for note in notes]
    return "\n".join([table([*settings, *figures, statuses]), "", *notes, f"run: {_printable(str(run))}"])


def comparison_csv(trials: list[Record], swept: list[str]) -> str:
    keys, text = list(dict.fromkeys([*swept, "seed"])), io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["trial", *keys, "status", *FIGURES, "reason", "run"])
    for trial in trials:
        settings = [trial["settings"].get(key) for key in keys]
        figures = [pooled(name, trial[name]) for name in FIGURES]
        cells = [trial["number"], *settings, trial["status"], *figures, trial["reason"], trial["run"]]
        writer.writerow(map(_spreadsheet_cell, cells))
    return text.getvalue()


def _spreadsheet_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, unless a quote comes first."""
    if value is None or isinstance(value, int | float):
        return value
    text = as_text(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _figures(entries: list[Entry], figure: str) -> TextColumn:
    heading, form = COLUMNS[figure]
    cells = ["-" if math.isnan(mean := entry.mean(figure)) else form(mean) for entry in entries]
    for group in comparable(entries) if figure == "validation_rmse" else ():
        for at in _best({at: float(cells[at]) for at in group if cells[at] != "-"}):
            cells[at] = f"*{cells[at]}"
    return TextColumn(heading, cells)


def _best(errors: dict[int, float]) -> list[int]:
    """Errors that print alike are tied. If most are, none stands out."""
    lowest = min(errors.values(), default=None)
    best = [at for at, error in errors.items() if error == lowest]
    return best if len(best) <= len(errors) / 2 else []


def _remark(trial: Record) -> str | None:
    return trial["reason"] or next(iter(trial["warnings"]), None)


def _status(entry: Entry, remarks: list[str]) -> str:
    """The least happy status among the seeds, and the numbers of their remarks."""
    statuses = [trial["status"] for trial in sorted(entry.trials, key=lambda each: each["rmse"] is not None)]
    status = next((each for each in statuses if each != "converged"), "converged")
    share = f" {statuses.count(status)}/{len(statuses)}" if len(set(statuses)) > 1 else ""
    numbers = sorted({remarks.index(remark) + 1 for trial in entry.trials if (remark := _remark(trial))})
    return status + share + (f" ({','.join(map(str, numbers))})" if numbers else "")


def _setting(value: Any) -> str:
    """A long value keeps its end, where paths differ."""
    text = "-" if value is None else f"{value:,}" if type(value) is int else _printable(as_text(value))
    return text if len(text) <= WIDEST_SETTING else f"...{text[3 - WIDEST_SETTING :]}"


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
