"""A row of totals would be fitted as a huge outlier, so the user must say what it is."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from polytorch.data.files.cells import is_number
from polytorch.data.files.records import Record
from polytorch.data.files.speller import Speller
from polytorch.data.files.streams import TAIL_LINES
from polytorch.errors import InputError

# The labels of totals, wherever their rows stand. The longer ones count only before the numbers.
TOTAL = re.compile(r"((grand|sub)[- ]?)?totals?\W*", re.I)
LONGER_TOTAL = re.compile(r"(.*[- ])?totals?\W*|sub[- ]?totals?\b.*", re.I)
# More labels, for the first and the last rows. Before the numbers they may go on, as `Total sales` does.
SUMMARY = re.compile(
    r"((grand|sub)[- ]?)?(totals?|sum|average|avg|mean|median|overall"
    r"|summe|gesamt\w*|insgesamt|mittelwert|somme|moyenne|totaal|totale|suma|"
    r"(all|count|(min|max)(imum)?|st(andard|d)?\W*dev(iation)?|std)\W*$)(?![^\W_])\W*",
    re.I,
)
SUMMARY_ROWS = 6
FEWEST_SUMMED = 4  # 1, 2, 3 is more likely a sequence than a sum
SUM_WITHIN, MEAN_WITHIN = 1e-3, 1e-2  # for cells that were rounded when they were saved


class Row(NamedTuple):
    position: int
    line: int
    values: np.ndarray


class LabelledTotals:
    """Finds rows of totals by their labels. Every row to predict for is kept."""

    def __init__(self, label: str, separator: str, speller: Speller, training: bool) -> None:
        self.label, self.samples, self.footer = label, speller.samples, speller.reading.footer
        self.leaving_out = training and speller.reading.totals is True
        self.watched = training and speller.reading.totals is not False and self.footer != 0
        # A column in which most cells name a total, such as `Rain total`, tells what was measured.
        named = (_mostly(LONGER_TOTAL.fullmatch, column[:300]) for column in self.samples)
        self.scanning = self.leaving_out or (self.watched and not any(named))
        self.hint = re.compile(rb"(?i)sub[- ]?total|totals?\W*?[\n%s]" % re.escape(separator.encode()))

    def may_be_in(self, data: bytes) -> bool:
        worded = self.scanning and any(word[:1] in data and word in data for word in (b"otal", b"OTAL"))
        return worded and self.hint.search(data) is not None

    def without(self, records: list[Record], last: bool) -> list[Record]:
        """These records less the totals, if the user has said so. `last` says that they end the table."""
        totals = {record.line for record in records if self.scanning and _has_total(record)}
        if self.leaving_out:
            records, totals = [record for record in records if record.line not in totals], set()
        summary = self._summary(records) if last and self.watched and self.footer is None else len(records)
        for record in records[:summary]:
            if record.line in totals:
                raise InputError(
                    f"line {record.line} of {self.label} looks like a row of totals; "
                    "set `totals` to true to leave out all such rows, or to false to fit them"
                )
        if summary < len(records):
            raise _at_the_bottom(records[summary].line, self.label, len(records) - summary)
        return records

    def refuse_first(self, first: Record) -> None:
        if self._is_summary(first) and not (self.leaving_out and _has_total(first)):
            raise _at_the_top(first.line, self.label)

    def _summary(self, records: Sequence[Record]) -> int:
        """Where the rows that sum up the table start. Notes may follow, so only rows with numbers count."""
        numeric = [at for at, record in enumerate(records) if any(map(is_number, record.cells))]
        last = numeric[1:][-SUMMARY_ROWS:]
        labelled = [at for at in last if self._is_summary(records[at])]
        end = max(set(last) - set(labelled), default=0)
        # A total with other rows below it is a subtotal, which no footer can leave out.
        return next((at for at in labelled if at > end or not _has_total(records[at])), len(records))

    def _is_summary(self, record: Record) -> bool:
        return (self.scanning and _has_total(record)) or any(
            (SUMMARY.match if leading else SUMMARY.fullmatch)(cell) and not _is_category(cell, column)
            for (cell, leading), column in zip(_cells(record), self.samples, strict=False)
        )


def _cells(record: Record) -> list[tuple[str, bool]]:
    """Each cell, and whether a number follows it. If none does, it may be a remark."""
    last_number = max((at for at, cell in enumerate(record.cells) if is_number(cell)), default=0)
    return [(cell, at < last_number) for at, cell in enumerate(record.cells)]


def _has_total(record: Record) -> bool:
    if "total" not in "".join(record.cells).lower() or not any(map(is_number, record.cells)):
        return False
    return any((LONGER_TOTAL if leading else TOTAL).fullmatch(cell) for cell, leading in _cells(record))


def _is_category(cell: str, column: Sequence[str]) -> bool:
    return column.count(cell) > 1 or _mostly(SUMMARY.match, column)


def _mostly(matching: Callable[[str], object], column: Sequence[str]) -> bool:
    return sum(map(bool, map(matching, column))) > max(SUMMARY_ROWS, len(column) / 2)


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
    """Notices a first or last row that of sums, or of sums and means. Each worker brings one part."""

    def is_sum(row: Row) -> bool:
        with np.errstate(all="ignore"):
            others = sum(part.sums for part in parts) - row.values
            sums = np.isclose(row.values, others, rtol=SUM_WITHIN, atol=0)
            means = np.isclose(row.values, others / end, rtol=MEAN_WITHIN, atol=0)
        return bool(
            sums.any() and (sums | means).all() and np.isfinite(row.values).all() and row.values.all()
        )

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
