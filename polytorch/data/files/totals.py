"""A row of totals below a table would be fitted as a huge outlier, so the user must say what it is."""

import re
from collections.abc import Sequence

import numpy as np

from polytorch.data.files.layout import Record
from polytorch.errors import InputError

LABEL = re.compile(r"((grand|sub) ?)?(totals?|sum|average|mean)\W*", re.I)
SUMMARY_ROWS = 4
FEWEST_SUMMED = 4  # 1, 2, 3 is more likely a sequence than a sum


def refuse_labelled_totals(last: Sequence[Record], samples: Sequence[Sequence[str]], label: str) -> None:
    def is_label(cell: str, column: Sequence[str]) -> bool:
        return LABEL.fullmatch(cell) is not None and column.count(cell) < 2  # not a category

    labelled = [any(map(is_label, record.cells, samples)) for record in last]
    if any(labelled) and (first := labelled.index(True)) >= max(len(last) - SUMMARY_ROWS, 1):
        raise _error(f"line {last[first].line} of {label}", len(last) - first)


class RunningTotals:
    def __init__(self, width: int) -> None:
        self.rows, self.sums, self.last = 0, np.zeros(width), np.zeros(width)

    def add(self, matrix: np.ndarray) -> None:
        if len(matrix):
            with np.errstate(all="ignore"):
                sums = np.einsum("ij->j", matrix)
                self.sums += np.einsum("ij->j", np.nan_to_num(matrix)) if np.isnan(sums).any() else sums
            self.rows, self.last = self.rows + len(matrix), matrix[-1]


def refuse_summed_totals(parts: Sequence[tuple[RunningTotals, str]]) -> None:
    """Notices a last row that is the sum of the others. Each part comes with its last row's place."""
    if sum(totals.rows for totals, _ in parts) > FEWEST_SUMMED:
        last, place = next((totals.last, place) for totals, place in reversed(parts) if totals.rows)
        with np.errstate(all="ignore"):
            sums = sum(totals.sums for totals, _ in parts)
        if np.isfinite(last).all() and last.all() and np.allclose(last, sums / 2, rtol=1e-6, atol=0):
            raise _error(place, 1)


def _error(place: str, rows: int) -> InputError:
    return InputError(
        f"{place} looks like a row of totals; set `footer` to {rows} to leave it out, or to 0 to fit it"
    )
