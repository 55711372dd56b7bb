"""The trials of a comparison, gathered into what its figure draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polytorch.report.sheet import number
from polytorch.solvers.monitor import Step

Trial = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """One combination of the swept settings, with its repeats over seeds."""

    values: dict[str, Any]
    trials: list[Trial]

    def name(self, keys: Sequence[str]) -> str:
        return ", ".join(_describe(key, self.values[key]) for key in keys if self.values[key] is not ABSENT)

    def spread(self, figure: str) -> np.ndarray:
        """The lowest, median and highest of the repeats; NaN where none has this figure."""
        known = [value for trial in self.trials if math.isfinite(value := _pooled(trial.get(figure)))]
        return np.quantile(known, [0, 0.5, 1]) if known else np.full(3, np.nan)

    @property
    def failures(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.get("reason") or trial.get("rmse") is None]

    @property
    def unconverged(self) -> bool:
        return any(trial["status"] in ("out of epochs", "precision-limited") for trial in self.trials)

    @property
    def history(self) -> list[Step]:
        """That of the first repeat that has one."""
        return next((trial["history"] for trial in self.trials if trial.get("history")), [])


ABSENT = object()  # the value of a swept key that a trial does not have


def gather(trials: list[Trial], keys: Sequence[str]) -> list[Entry]:
    entries: dict[str, Entry] = {}
    for trial in trials:
        values = {key: trial["settings"].get(key, ABSENT) for key in keys}
        entries.setdefault(repr(values), Entry(values, [])).trials.append(trial)
    return list(entries.values())


def numeric_key(entries: list[Entry], keys: Sequence[str]) -> str | None:
    """The swept key to draw lines over: of those whose values are all numbers, the one with most."""
    counts = {
        key: len({entry.values[key] for entry in entries})
        for key in keys
        if key != "seed" and all(type(entry.values[key]) in (int, float) for entry in entries)
    }
    return max((key for key in counts if counts[key] > 2), key=counts.__getitem__, default=None)


def short(key: str) -> str:
    return key.rpartition(".")[2].replace("_", " ")


def _describe(key: str, value: Any) -> str:
    if isinstance(value, str) and value not in ("auto", "none"):
        return value
    shown = (
        number(value, 6)
        if type(value) in (int, float)
        else "default"
        if value is None
        else str(value).lower()
    )
    return f"{short(key)} {shown}"


def _pooled(figure: float | list[float] | None) -> float:
    """One number from an RMSE per target."""
    values = np.array(figure, float).ravel()
    return math.hypot(*values) / math.sqrt(len(values))
