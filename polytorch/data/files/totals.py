"""A row of totals below a table would be fitted as a huge outlier, so the user must say what it is."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polytorch.data.files.cells import is_number
from polytorch.data.files.records import Record
from polytorch.data.files.streams import TAIL_LINES
from polytorch.errors import InputError

LABEL = re.compile(r"((grand|sub)[- ]?)?(totals?|sum|average|mean)(?![^\W_])\W*", re.I)
SUMMARY_ROWS = 4
FEWEST_SUMMED = 4  # 1, 2, 3 is more likely a sequence than a sum

Samples = Sequence[Sequence[str]]  # some cells of each column


class Row(NamedTuple):
    position: int
    line: int
    values: np.ndarray


def refuse_labelled_first(first: Record, samples: Samples, label: str) -> None:
    if _is_labelled(first, samples):
        raise _at_the_top(first.line, label)


def refuse_labelled_last(last: Sequence[Record], samples: Samples, label: str) -> None:
    """Notes may follow the totals, so only rows with numbers count."""
    numeric = [at for at, record in enumerate(last) if any(map(is_number, record.cells))]
    for at in numeric[1:][-SUMMARY_ROWS:]:
        if _is_labelled(last[at], samples):
            raise _at_the_bottom(last[at].line, label, len(last) - at)


def _is_labelled(record: Record, samples: Samples) -> bool:
    """A label may go on, as in `Total sales`, unless it is a remark after the numbers."""
    last_number = max((at for at, cell in enumerate(record.cells) if is_number(cell)), default=0)
    return any(
        (LABEL.match if at < last_number else LABEL.fullmatch)(cell) and not _is_category(cell, column)
        for at, (cell, column) in enumerate(zip(record.cells, samples, strict=False))
    )


def _is_category(cell: str, column: Sequence[str]) -> bool:
    alike = sum(LABEL.match(each) is not None for each in column)
    return column.count(cell) > 1 or alike > max(SUMMARY_ROWS, len(column) / 2)


class RunningTotals:
    """The sum of each column, with the first row and the last that holds a number."""

    def __init__(self, width: int) -> None:
        self.rows, self.sums = 0, np.zeros(width)
        self.first: Row | None = None
        self.last: Row | None = None

    def add(self, matrix: np.ndarray, lines: Sequence[int]) -> None:
        with np.errstate(all="ignore"):
            sums = np.einsum("ij->j", matrix)
            self.sums += np.einsum("ij->j", np.nan_to_num(matrix)) if np.isnan(sums).any() else sums
        if len(matrix) and self.first is None:
            self.first = Row(0, lines[0], matrix[0].copy())
        tail = range(len(matrix))[-TAIL_LINES:]
        if (at := next((at for at in reversed(tail) if not np.isnan(matrix[at]).all()), None)) is not None:
            self.last = Row(self.rows + at, lines[at], matrix[at].copy())
        self.rows += len(matrix)


def refuse_summed_totals(parts: Sequence[RunningTotals], footer: int | None, label: str) -> None:
    """Notices a first or last row that is the sum of the others. Each worker brings one part."""

    def is_sum(row: Row) -> bool:
        with np.errstate(all="ignore"):
            half = sum(part.sums for part in parts) / 2
            close = np.allclose(row.values, half, rtol=1e-6, atol=0)
        return bool(close and np.isfinite(row.values).all() and row.values.all())

    rows, end, last = 0, 0, None
    for part in parts:
        if part.last is not None:
            end, last = rows + part.last.position, part.last
        rows += part.rows
    if last is None or end < FEWEST_SUMMED:
        return
    if footer is None and is_sum(last):
        raise _at_the_bottom(last.line, label, rows - end)
    if is_sum(first := next(part.first for part in parts if part.first)):
        raise _at_the_top(first.line, label)


def _at_the_top(line: int, label: str) -> InputError:
    return InputError(
        f"line {line} of {label} looks like a row of totals; to leave it out, delete it or set `skip` to "
        f"{line} and list the `names`; to fit it, set `footer` to 0"
    )


def _at_the_bottom(line: int, label: str, rows: int) -> InputError:
    return InputError(
        f"line {line} of {label} looks like a row of totals; "
        f"set `footer` to {rows} to leave it out, or to 0 to fit it"
    )
