"""A code for a missing value, such as -999, would be fitted as a huge outlier, so the user must say."""

import numpy as np

from polytorch.data.schema import Schema
from polytorch.data.selection import Selection
from polytorch.errors import InputError
from polytorch.host import as_array
from polytorch.kernels.rows import Rows

NINES = [float(f"{'9' * whole}.{'9' * decimals}") for whole in range(2, 8) for decimals in range(8 - whole)]
# Each with how many times the range of the other values it must lie beyond them. 999 may well be a price.
LEAST_GAPS = {-each: 0.5 for each in NINES} | {each: 10 for each in NINES if each > 100}
MARKERS = {float(kind(each)): each for each in LEAST_GAPS for kind in (np.float32, np.float64)}
FEWEST_OTHERS = 4


def refuse_markers(selection: Selection, schema: Schema) -> None:
    """Only a column's extremes can be one, and the surveys have those of all rows."""
    surveys = [part.survey for part in (selection.training, selection.validation) if part is not None]
    lowest = np.min([np.r_[each.inputs.low, each.targets.low] for each in surveys], 0).clip(max=0)
    highest = np.max([np.r_[each.inputs.high, each.targets.high] for each in surveys], 0).clip(min=0)
    for at, column in enumerate(schema.inputs + schema.targets):
        for marker in [MARKERS[each] for each in (lowest[at], highest[at]) if each in MARKERS]:
            values = np.concatenate([_values(each.sample.rows, at) for each in surveys])
            if column.unit is None and _lies_apart(marker, values):
                raise InputError(
                    f"column {column.name!r} holds {marker:.7g}, far from its other values, so it may mark a "
                    "missing one; add it to `missing_values`, or set `keep_nines` to true to fit it"
                )


def _values(rows: Rows, column: int) -> np.ndarray:
    inputs = rows.x.shape[1]
    return as_array(rows.x[:, column] if column < inputs else rows.y[:, column - inputs])


def _lies_apart(marker: float, values: np.ndarray) -> bool:
    others = values[~np.isin(values, list(MARKERS))]
    if len(others) < FEWEST_OTHERS:
        return False
    return bool(abs(others - marker).min() > max(LEAST_GAPS[marker] * np.ptp(others), abs(marker) / 2))
