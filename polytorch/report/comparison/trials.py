"""The records of a comparison's trials, and the names of their settings and figures."""

import json
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polytorch.analysis.targets import pooled
from polytorch.solvers.monitor import Step

Record = dict[str, Any]
"""A trial as JSON values: its `settings`, its `status`, its figures, and the `reason` if it has none."""

MEASURES = (
    *("rmse", "validation_rmse", "true_rmse", "r2", "validation_r2"),
    *("gap", "passes", "seconds", "peak_memory_mb"),
)
FIGURES = ("rows", "terms", "degree", *MEASURES)
"""The numbers that every trial has, if only as None."""


@dataclass(frozen=True)
class Entry:
    """One combination of the swept settings, with its repeats over seeds."""

    values: dict[str, Any]
    trials: list[Record]

    def spread(self, figure: str) -> np.ndarray:
        """The lowest, mean and highest of the repeats; NaN where none has this figure."""
        known = [value for trial in self.trials if (value := pooled(figure, trial.get(figure))) is not None]
        return np.array([min(known), statistics.fmean(known), max(known)]) if known else np.full(3, np.nan)

    def mean(self, figure: str) -> float:
        return float(self.spread(figure)[1])

    @property
    def failures(self) -> list[Record]:
        return [trial for trial in self.trials if trial.get("reason")]

    @property
    def unconverged(self) -> bool:
        return any(trial["status"] in ("out of epochs", "precision-limited") for trial in self.trials)

    @property
    def history(self) -> list[Step]:
        """That of the first repeat that has one."""
        return next((trial["history"] for trial in self.trials if trial.get("history")), [])


def gather(trials: list[Record], swept: Sequence[str]) -> list[Entry]:
    entries: dict[str, Entry] = {}
    for trial in trials:
        values = {key: trial["settings"].get(key) for key in swept}
        entries.setdefault(repr(values), Entry(values, [])).trials.append(trial)
    return list(entries.values())


def comparable(entries: list[Entry]) -> list[list[int]]:
    """The positions of the entries that have errors, grouped by what those were measured on."""
    groups: dict[frozenset[str], list[int]] = {}
    for at, entry in enumerate(entries):
        if keys := frozenset(_ranking_key(trial) for trial in entry.trials if trial["rmse"] is not None):
            groups.setdefault(keys, []).append(at)
    return list(groups.values())


def _ranking_key(trial: Record) -> str:
    """Equal for trials with the same targets, weights and held-out rows."""
    # `targets` tells of their logarithms. The inputs matter only where their gaps take rows away.
    free = {"data.log"} if trial.get("dropped_rows") else {"data.log", "data.inputs"}
    settings = trial["settings"]
    keys = sorted(key for key in settings.keys() - free if key == "seed" or key.startswith("data."))
    return repr((trial.get("targets"), [(key, settings[key]) for key in keys]))


def known_figures(entries: list[Entry], figures: Collection[str]) -> list[str]:
    return [figure for figure in figures if any(np.isfinite(entry.mean(figure)) for entry in entries)]


def short_name(key: str, among: Collection[str]) -> str:
    """The last part of a dotted key, unless another key shares it."""
    last = key.rpartition(".")[2]
    return key if any(other != key and other.rpartition(".")[2] == last for other in among) else last


def as_text(value: Any) -> str:
    """A setting as it would be typed."""
    if isinstance(value, list):
        return ",".join(map(as_text, value))
    if isinstance(value, dict):
        return " ".join(f"{key}={as_text(each)}" for key, each in value.items())
    return value if isinstance(value, str) else json.dumps(value)
