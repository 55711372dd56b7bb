"""What a comparison returns, and its forms: a table, CSV and JSON."""

import csv
import io
import json
import math
import statistics
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Record = dict[str, Any]

MEASURES = (
    *("rmse", "validation_rmse", "true_rmse", "r2", "validation_r2"),
    *("gap", "passes", "seconds", "peak_memory_mb"),
)
FIGURES = ("rows", "terms", "degree", *MEASURES)
"""The numbers that every trial has, if only as None."""

WIDTH, WIDEST_SETTING = 100, 24


@dataclass(frozen=True, repr=False)
class Comparison:
    run: Path
    """The folder with the summary figure, the CSV file and a run for each trial."""
    swept: list[str]
    trials: list[Record]
    """Each has its `settings`, its `status`, the figures of its result, and the `reason` if it has none."""

    def to_dict(self) -> dict[str, Any]:
        return {"run": str(self.run), "swept": self.swept, "trials": self.trials}

    def to_csv(self) -> str:
        """One row for each trial."""
        keys, text = list(dict.fromkeys([*self.swept, "seed"])), io.StringIO()
        writer = csv.writer(text)
        writer.writerow(["trial", *keys, "status", *FIGURES, "reason", "run"])
        for trial in self.trials:
            settings = [trial["settings"].get(key) for key in keys]
            cells = [trial["number"], *settings, trial["status"], *(pooled(trial, name) for name in FIGURES)]
            writer.writerow(map(_cell, [*cells, trial["reason"], trial["run"]]))
        return text.getvalue()

    def __str__(self) -> str:
        return "\n".join([*_table(self.trials, self.swept), f"run: {_printable(str(self.run))}"])

    def __repr__(self) -> str:
        return f"<Comparison: {len(self.trials)} trials over {', '.join(self.swept)}>"


def pooled(trial: Record, figure: str) -> float | None:
    """One number for several targets: the RMSE over all of them, or their mean R²."""
    values = trial[figure]
    if not isinstance(values, list):
        return values
    if None in values:
        return None
    return math.hypot(*values) / len(values) ** 0.5 if "rmse" in figure else statistics.fmean(values)


def as_text(value: Any) -> str:
    """A setting as it would be typed."""
    if isinstance(value, list):
        return ",".join(map(as_text, value))
    if isinstance(value, dict):
        return " ".join(f"{key}={as_text(each)}" for key, each in value.items())
    return value if isinstance(value, str) else json.dumps(value)


def short_names(keys: Sequence[str]) -> list[str]:
    """The last part of each dotted key, unless two share it."""
    last = [key.rpartition(".")[2] for key in keys]
    return [name if last.count(name) == 1 else key for name, key in zip(last, keys, strict=True)]


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, unless a quote comes first."""
    if value is None or isinstance(value, int | float):
        return value
    text = as_text(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _digits(value: float) -> str:
    return (
        f"{value:.0f}" if 1e3 <= value < 1e6 else f"{value:#.4g}" if 1e-3 <= value < 1e3 else f"{value:.1e}"
    )


COLUMNS: dict[str, tuple[str, str, Callable[[float], str]]] = {
    "rmse": ("RMSE", "train", _digits),
    "validation_rmse": ("RMSE", "valid.", _digits),
    "true_rmse": ("RMSE", "true", _digits),
    "r2": ("R²", "train", lambda value: f"{value:z.4f}" if value > -10 else f"{value:.0e}"),
    "gap": ("", "gap", lambda value: f"{value:.0e}" if value else "0"),
    "passes": ("", "passes", "{:.1f}".format),
    "seconds": ("", "seconds", lambda value: f"{value:.3f}" if value < 10 else f"{value:.1f}"),
    "peak_memory_mb": ("peak", "MB", "{:.0f}".format),
}


def _table(trials: list[Record], swept: list[str]) -> list[str]:
    """A line for each combination, with the means over its seeds, and notes below."""
    by_settings: dict[str, list[Record]] = {}
    for trial in trials:
        by_settings.setdefault(json.dumps([trial["settings"].get(key) for key in swept]), []).append(trial)
    groups = list(by_settings.values())
    notes = list(dict.fromkeys(filter(None, map(_remark, trials))))

    columns = [
        _aligned(["", name, *(_setting(group[0]["settings"].get(key)) for group in groups)], str.ljust)
        for key, name in zip(swept, short_names(swept), strict=True)
    ]
    for figure, (*heading, form) in COLUMNS.items():
        means = [_mean(group, figure) for group in groups]
        if any(mean is not None for mean in means):
            cells = ["-" if mean is None else form(mean) for mean in means]
            if figure == "validation_rmse":
                cells = _with_best_marked(cells)
            columns.append(_aligned([*heading, *cells], str.rjust))
    columns.append(["", "status", *(_status(group, notes) for group in groups)])

    lines = ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
    lines[2:2] = ["-" * max(map(len, lines))]
    footer = [f"({number}) {note}" for number, note in enumerate(notes, 1)]
    if any(cell.lstrip().startswith("*") for column in columns[len(swept) :] for cell in column):
        footer.insert(0, "* the lowest validation error")
    if (seeds := max(map(len, groups))) > 1:
        footer.insert(0, f"Each figure is the mean over {seeds} seeds.")
    return [
        *lines,
        "",
        *(textwrap.fill(_printable(line), WIDTH, subsequent_indent="    ") for line in footer),
    ]


def _mean(group: list[Record], figure: str) -> float | None:
    values = [value for trial in group if (value := pooled(trial, figure)) is not None]
    return statistics.fmean(values) if values else None


def _with_best_marked(cells: list[str]) -> list[str]:
    """Errors that print alike are tied. If most are, none stands out."""
    best = min((cell for cell in cells if cell != "-"), key=float)
    return [f"*{cell}" if cell == best and cells.count(best) <= len(cells) / 2 else cell for cell in cells]


def _remark(trial: Record) -> str | None:
    return trial["reason"] or next(iter(trial["warnings"]), None)


def _status(group: list[Record], notes: list[str]) -> str:
    """The least happy status among the seeds, and the numbers of their notes."""
    statuses = [trial["status"] for trial in sorted(group, key=lambda each: each["rmse"] is not None)]
    status = next((each for each in statuses if each != "converged"), "converged")
    share = f" {statuses.count(status)}/{len(group)}" if len(set(statuses)) > 1 else ""
    numbers = sorted({notes.index(remark) + 1 for trial in group if (remark := _remark(trial))})
    return status + share + (f" ({','.join(map(str, numbers))})" if numbers else "")


def _setting(value: Any) -> str:
    """A long value keeps its end, where paths differ."""
    text = "-" if value is None else f"{value:,}" if type(value) is int else _printable(as_text(value))
    return text if len(text) <= WIDEST_SETTING else f"...{text[3 - WIDEST_SETTING :]}"


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _aligned(cells: list[str], justify: Callable[[str, int], str]) -> list[str]:
    width = max(map(len, cells))
    return [justify(cell, width) for cell in cells]
