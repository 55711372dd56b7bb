"""The trials of a comparison, gathered into what its figure draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np

from polytorch.report.sheet import BLUE, GREEN, ORANGE, number
from polytorch.solvers.monitor import Step

Trial = dict[str, Any]
Style = dict[str, Any]  # properties of a Matplotlib line

ERRORS = {"rmse": "Training RMSE", "validation_rmse": "Validation RMSE", "true_rmse": "RMSE from the truth"}
COSTS = {"gap": "Gap", "passes": "Passes", "seconds": "Seconds", "peak_memory_mb": "Peak memory (MB)"}
PALETTE = [BLUE, ORANGE, GREEN, "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#7b4fa3", "#8c6d31", "#999999"]
STROKES = [("-", "o"), ("--", "s"), (":", "^"), ("-.", "D")]


@dataclass(frozen=True)
class Entry:
    """One combination of the swept settings, with its repeats over seeds."""

    values: dict[str, Any]
    trials: list[Trial]

    def name(self, keys: Sequence[str]) -> str:
        """A value of None is a default, or a setting that the solver ignores, so it goes unsaid."""
        said = [_describe(key, self.values[key]) for key in keys if self.values[key] is not None]
        return ", ".join(said) or "default"

    def spread(self, figure: str) -> np.ndarray:
        """The lowest, mean and highest of the repeats; NaN where none has this figure."""
        known = [value for trial in self.trials if math.isfinite(value := _pooled(trial.get(figure)))]
        return np.array([min(known), np.mean(known), max(known)]) if known else np.full(3, np.nan)

    @property
    def failures(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.get("reason")]

    @property
    def unconverged(self) -> bool:
        return any(trial["status"] in ("out of epochs", "precision-limited") for trial in self.trials)

    @property
    def history(self) -> list[Step]:
        """That of the first repeat that has one."""
        return next((trial["history"] for trial in self.trials if trial.get("history")), [])


def gather(trials: list[Trial], keys: Sequence[str]) -> list[Entry]:
    entries: dict[str, Entry] = {}
    for trial in trials:
        values = {key: trial["settings"].get(key) for key in keys}
        entries.setdefault(repr(values), Entry(values, [])).trials.append(trial)
    return list(entries.values())


def known_figures(entries: list[Entry], figures: dict[str, str]) -> list[str]:
    return [figure for figure in figures if any(np.isfinite(entry.spread(figure)[1]) for entry in entries)]


def numeric_key(entries: list[Entry], keys: Sequence[str]) -> str | None:
    """The key to draw lines over: of those with three or more values, all numbers, the one with most."""
    counts = {
        key: len({entry.values[key] for entry in entries})
        for key in keys
        if key != "seed" and all(type(entry.values[key]) in (int, float) for entry in entries)
    }
    return max((key for key in counts if counts[key] > 2), key=counts.__getitem__, default=None)


def styles(entries: list[Entry], keys: Sequence[str]) -> dict[str, Style]:
    """By name: a colour for the first keys, words before numbers, and a stroke for the rest."""
    ranked = sorted(keys, key=lambda key: not any(isinstance(entry.values[key], str) for entry in entries))
    split = 1
    while len({entry.name(ranked[split:]) for entry in entries}) > len(STROKES):
        split += 1
    colours: dict[str, int] = {}
    strokes: dict[str, int] = {}
    chosen = {}
    for entry in entries:
        colour = colours.setdefault(entry.name(ranked[:split]), len(colours))
        stroke = strokes.setdefault(entry.name(ranked[split:]), len(strokes)) + colour // len(PALETTE)
        dashes, marker = STROKES[stroke % len(STROKES)]
        chosen[entry.name(keys)] = {"color": PALETTE[colour % len(PALETTE)], "ls": dashes, "marker": marker}
    return chosen


def short(key: str) -> str:
    return key.rpartition(".")[2].replace("_", " ")


def _describe(key: str, value: Any) -> str:
    if key == "data.path":
        return PurePath(value).name
    if isinstance(value, str) and value not in ("auto", "none"):
        return value
    return f"{short(key)} {number(value, 6) if type(value) in (int, float) else value}"


def _pooled(figure: float | list[float] | None) -> float:
    """One number from an RMSE per target."""
    values = np.array(figure, float).ravel()
    return math.hypot(*values) / math.sqrt(len(values))
