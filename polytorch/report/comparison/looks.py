"""What the picture of a comparison calls its entries and figures, and how it tells them apart."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from polytorch.report.comparison.trials import Entry, as_text, short_name
from polytorch.report.sheet import BLUE, GREEN, ORANGE, number

Style = dict[str, Any]  # properties of a Matplotlib line

ERRORS = {"rmse": "Training RMSE", "validation_rmse": "Validation RMSE", "true_rmse": "RMSE from the truth"}
COSTS = {"gap": "Gap", "passes": "Passes", "seconds": "Seconds", "peak_memory_mb": "Peak memory (MB)"}
PALETTE = [BLUE, ORANGE, GREEN, "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#7b4fa3", "#8c6d31", "#999999"]
STROKES = [("-", "o"), ("--", "s"), (":", "^"), ("-.", "D")]


def caption(entry: Entry, keys: Sequence[str]) -> str:
    """A value of None is a default, or a setting that the solver ignores, so it goes unsaid."""
    return ", ".join(_describe(entry, key) for key in keys if entry.values[key] is not None) or "default"


def key_in_words(entry: Entry, key: str) -> str:
    return short_name(key, entry.values).replace("_", " ")


def styles(entries: list[Entry], keys: Sequence[str]) -> dict[str, Style]:
    """By caption: a colour for the first keys, words before numbers, and a stroke for the rest."""
    ranked = sorted(keys, key=lambda key: not any(isinstance(entry.values[key], str) for entry in entries))
    split = 1
    while len({caption(entry, ranked[split:]) for entry in entries}) > len(STROKES):
        split += 1
    colours: dict[str, int] = {}
    strokes: dict[str, int] = {}
    chosen = {}
    for entry in entries:
        colour = colours.setdefault(caption(entry, ranked[:split]), len(colours))
        stroke = strokes.setdefault(caption(entry, ranked[split:]), len(strokes)) + colour // len(PALETTE)
        dashes, marker = STROKES[stroke % len(STROKES)]
        chosen[caption(entry, keys)] = {
            "color": PALETTE[colour % len(PALETTE)],
            "ls": dashes,
            "marker": marker,
        }
    return chosen


def _describe(entry: Entry, key: str) -> str:
    value = entry.values[key]
    if key == "data.path":
        return PurePath(value).name
    if isinstance(value, str) and value not in ("auto", "none"):
        return value
    return f"{key_in_words(entry, key)} {number(value, 6) if type(value) in (int, float) else as_text(value)}"
