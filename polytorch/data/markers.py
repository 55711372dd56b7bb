"""A code for a missing value, such as -999, would be fitted as a huge outlier, so the user must say."""

import re

import numpy as np

from polytorch.data.schema import Column, Schema
from polytorch.data.selection import Part, Selection
from polytorch.errors import InputError, warn
from polytorch.host import Array, as_array
from polytorch.kernels.rows import Rows

NINES = re.compile(r"(-99|999)9*(\.9+)?")
# Files that tell kinds of gaps apart have such codes too: 997, 998, 777, 888 and so on.
_DIGITS = [each * size + last for size in range(1, 10) for last in "6789" for each in ("9", last)]
CODES = [sign * int(digits) for digits in _DIGITS for sign in (1, -1)]
WHOLE_NINES = [code for code in CODES if NINES.fullmatch(str(code))]
# How many times the range of the other values a marker lies beyond them. 999 may well be a price.
GAP_BELOW, GAP_ABOVE = 0.5, 10
FEWEST_REPEATS, FEWEST_OTHERS = 3, 4
MOST_LEVELS = 20  # with so few, a far one is likely a setting of an experiment


def check_for_markers(selection: Selection, schema: Schema) -> None:
    """Refuse a far run of nines, and warn of any other far negative number that repeats."""
    parts = [part for part in (selection.training, selection.validation) if part is not None]
    surveys = [part.survey for part in parts]
    lowest = np.min([np.r_[each.inputs.low, each.targets.low] for each in surveys], 0)
    highest = np.max([np.r_[each.inputs.high, each.targets.high] for each in surveys], 0)
    doubts = []
    for at, column in enumerate(schema.inputs + schema.targets):
        for extreme in (lowest[at], highest[at]) if column.unit is None else ():
            value = float(f"{np.exp(extreme):.13g}" if column.log else extreme)
            nines = any(NINES.fullmatch(f"{value:.{digits}g}") for digits in (7, 15))  # as float32 or float64
            if not (nines or (value < 0 and value.is_integer())):
                continue
            sample = np.concatenate([_values(each.sample.rows, at, column) for each in surveys])
            others = _others(sample, value)
            if len(others) < FEWEST_OTHERS or not _lies_apart(value, others):
                continue
            if nines:
                ends = np.array([end for part in parts for end in _ends_of_others(part, at, column, value)])
                if np.ptp(ends) and _lies_apart(value, ends):  # 0 or 999 may be a fee
                    raise InputError(f"{_doubt(value, column)}, or set `keep_nines` to true to fit it")
            elif np.count_nonzero(sample == value) >= FEWEST_REPEATS and len(np.unique(others)) > MOST_LEVELS:
                doubts.append(_doubt(value, column))
    if doubts and parts[0].data.workers.rank == 0:
        warn(doubts[0])


def _doubt(value: float, column: Column) -> str:
    written = repr(value).removesuffix(".0").replace(".", column.decimal or ".")
    return (
        f"column {column.name!r} holds {written}, far from its other values; "
        "if that marks a missing one in every column, add it to `missing_values`"
    )


def _values(rows: Rows, at: int, column: Column) -> Array:
    """As the file has them."""
    inputs = rows.x.shape[1]
    values = as_array((rows.x[:, at] if at < inputs else rows.y[:, at - inputs]).double())
    return np.exp(values) if column.log else values


def _others(values: Array, marker: float) -> Array:
    whole = np.trunc(values)
    nines = np.isin(whole, WHOLE_NINES) & np.isin(abs(values - whole).round(2), (0, 0.9, 0.99, 1))
    coded = nines | (np.isin(whole, CODES) & (values / marker > 0.5))
    return values[~(coded | np.isclose(values, marker, rtol=1e-12, atol=0))]


def _lies_apart(marker: float, others: Array) -> bool:
    low, high = others.min(), others.max()
    gap, factor = (low - marker, GAP_BELOW) if marker < 0 else (marker - high, GAP_ABOVE)
    return bool(gap > max(factor * (high - low), abs(marker) / 2))


def _ends_of_others(part: Part, at: int, column: Column, marker: float) -> list[float]:
    """Their extremes in each batch. That takes a pass, but a sample may lack the marker's neighbours."""
    batches = (_others(_values(rows, at, column), marker) for rows in part.data.batches("scaling"))
    own = [float(end) for others in batches if len(others) for end in (others.min(), others.max())]
    return [end for ends in part.data.workers.gather(own) for end in ends]
