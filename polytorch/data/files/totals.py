"""A row of totals at either end of a table would be fitted as a huge outlier, so the user must say."""

import re
from collections.abc import Callable, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np

from polytorch.data.files.cells import is_number
from polytorch.data.files.records import Record
from polytorch.data.files.streams import TAIL_LINES
from polytorch.errors import InputError

# DuckDB reads these two as well.
WORD_TOTAL = re.compile(r"(?i)(\b|_)(sub)?totals?(\b|_)")
BARE_TOTAL = re.compile(r"(?i)\W*((grand|sub)[- ]?)?totals?\W*")
_FOREIGN = "summe|gesamt|mittelwert|durchschnitt|promedio|totale|totaal|gemiddelde"
LABEL = re.compile(
    rf"(((grand|sub)[- ]?)?(totals?|sum|average|avg|mean|{_FOREIGN})(?![^\W_])|.* total$)\W*", re.I
)
# One of these alone may be a name.
STATISTIC = re.compile(
    r"(count|median|(min|max)(imum)?|(% ?)?r?sd|variance|std|st(andard|d)?\W*(dev(iation)?|err(or)?))\W*",
    re.I,
)
SUMMARY_ROWS = 4
UNKNOWN_LABELS = 4  # that may stand within a block of statistics
FEWEST_SUMMED = 4  # 1, 2, 3 is more likely a sequence than a sum
MANY_SUMMED = 8  # values of like size and sign, whose sum a row seldom meets by chance
SUM_WITHIN, MEAN_WITHIN = 1e-3, 1e-2  # for cells that were rounded when they were saved
# In standard deviations: how near a row of means lies to them, and how fine its finest digit must be.
MEAN_NEAR, MEAN_DIGIT = 1e-2, 1e-6

Samples = Sequence[Sequence[str]]  # some cells of each column


class Row(NamedTuple):
    position: int
    line: int
    values: np.ndarray
    beside: np.ndarray  # the values of its neighbour


def refuse_labelled_first(first: Record, samples: Samples, label: str) -> None:
    if _is_labelled(first, samples):
        raise _at_the_top(first.line, label)


def refuse_labelled_last(last: Sequence[Record], samples: Samples, label: str) -> None:
    """Notes may follow the totals, so only rows with numbers count."""
    numeric = [at for at, record in enumerate(last) if any(map(is_number, record.cells))][1:]
    if size := _closing_rows([last[at] for at in numeric], samples):
        raise _at_the_bottom(last[numeric[-size]].line, label, len(last) - numeric[-size])
    for at in numeric[-SUMMARY_ROWS:]:
        if _is_labelled(last[at], samples):  # a footer would take the rows below a subtotal
            line = last[at].line
            raise (
                among_the_rows(line, label)
                if names_a_total(last[at])
                else _at_the_bottom(line, label, len(last) - at)
            )


def _closing_rows(rows: Sequence[Record], samples: Samples) -> int:
    """How many of the last rows are totals or statistics. Among those, labels such as N may be unknown."""
    size, known, unknown, labelled = 0, 0, 0, False
    for row in reversed(rows):
        named = (STATISTIC.fullmatch(cell) and each.count(cell) < 2 for cell, each in _pairs(row, samples))
        if (sure := _is_labelled(row, samples)) or any(named):
            known, labelled = known + 1, labelled or sure
            evident = known > max(unknown, 2) or (sure and known > 1) or (not unknown and (sure or known > 1))
            size = known + unknown if evident else size
        elif labelled or (unknown := unknown + 1) > UNKNOWN_LABELS:  # above a sum or a mean lie the rows
            break
    return size


def names_a_total(record: Record) -> bool:
    return any(map(WORD_TOTAL.search, record.cells))


def _is_labelled(record: Record, samples: Samples) -> bool:
    """A label may go on, as in `Total sales`, unless it is a remark after the numbers."""
    last_number = max((at for at, cell in enumerate(record.cells) if is_number(cell)), default=0)
    return any(
        (LABEL.match(cell) if at < last_number else " " not in cell and LABEL.fullmatch(cell))
        and not _is_category(cell, column)
        for at, (cell, column) in enumerate(_pairs(record, samples))
    )


def _pairs(record: Record, samples: Samples) -> list[tuple[str, Sequence[str]]]:
    return list(zip(record.cells, samples, strict=False))


def _is_category(cell: str, column: Sequence[str]) -> bool:
    alike = sum(LABEL.match(each) is not None for each in column)
    return column.count(cell) > 1 or alike > max(SUMMARY_ROWS, len(column) / 2)


@np.errstate(all="ignore")
def is_sum(values: np.ndarray, sums: np.ndarray) -> np.ndarray:
    return np.isclose(values, sums, rtol=SUM_WITHIN, atol=0)


class RunningTotals:
    """Each column's count, sum and sum of squares, with the first row and the last few that hold a number."""

    def __init__(self, width: int) -> None:
        self.rows, self.power_sums = 0, np.zeros((3, width))
        self.first: Row | None = None
        self.last: list[Row] = []

    @np.errstate(all="ignore")
    def add(self, matrix: np.ndarray, lines: Sequence[int]) -> None:
        self.power_sums += _power_sums(matrix)
        if len(matrix) and self.first is None:
            self.first = Row(0, lines[0], *matrix[[0, 1 % len(matrix)]])
        tail = reversed(range(len(matrix))[-TAIL_LINES:])
        latest = sorted(islice((at for at in tail if not np.isnan(matrix[at]).all()), SUMMARY_ROWS))
        rows = (Row(self.rows + at, lines[at], *matrix[[at, at - 1]]) for at in latest)
        self.last = [*self.last, *rows][-SUMMARY_ROWS:]
        self.rows += len(matrix)


def _power_sums(matrix: np.ndarray) -> np.ndarray:
    counts = np.full(matrix.shape[1], len(matrix))
    if np.isnan(sums := np.einsum("ij->j", matrix)).any():
        counts -= np.isnan(matrix).sum(0)
        sums = np.einsum("ij->j", matrix := np.nan_to_num(matrix))
    return np.array([counts, sums, np.einsum("ij,ij->j", matrix, matrix)])


def _beside_the_others(block: Sequence[Row], parts: Sequence[RunningTotals]) -> tuple[np.ndarray, np.ndarray]:
    """These rows' values, and the power sums of all the other rows."""
    values = np.array([row.values for row in block])
    return values, sum(part.power_sums for part in parts) - _power_sums(values)


@np.errstate(all="ignore")
def _are_totals(block: Sequence[Row], parts: Sequence[RunningTotals], other_rows: int) -> bool:
    """Whether they hold just the others' sums and means, or two long sums, or one beside ordinary values."""
    values, (_, sums, squares) = _beside_the_others(block, parts)
    mean, summed = sums / other_rows, is_sum(values, sums) & np.isfinite(values)
    doubled = np.isclose(values, 2 * block[0].beside, rtol=0.1, atol=0)  # such a series ends near its sum
    fitting = summed | np.isclose(values, mean, rtol=MEAN_WITHIN, atol=0)
    if (summed & ~doubled).any() and (fitting & (values != 0)).all():
        return True
    long_sums = (summed & (summed.sum(0) == 1) & (sums**2 > MANY_SUMMED * abs(squares))).sum(1)
    ordinary = (values - mean) ** 2 <= squares / other_rows - mean**2
    needed = np.where((fitting | ordinary).all(1), 1, 2)
    return bool(((long_sums >= needed) & np.isfinite(values).all(1)).any())


@np.errstate(all="ignore")
def _starts_with_means(block: Sequence[Row], parts: Sequence[RunningTotals]) -> bool:
    """Whether its first row is the others' means to the last digit, which a design's centre seldom is."""
    values, (counts, sums, squares) = _beside_the_others(block, parts)
    mean = sums / counts
    deviation = np.sqrt(np.maximum(squares / counts - mean**2, 0))
    digits = 10.0 ** np.arange(15, -16, -1)[:, None]
    rounded = np.isclose(values[0], np.round(mean / digits) * digits, rtol=1e-12, atol=0)
    near = np.isclose(values[0], mean, rtol=1e-12, atol=MEAN_NEAR * deviation)
    varying = deviation > 1e-6 * abs(mean)  # beyond the rounding of the squares
    fine = (rounded * digits).max(0) < MEAN_DIGIT * deviation  # coarse values meet their mean by chance
    return bool((rounded.any(0) & near).all() and varying.sum() > 1 and (fine & varying).any())


def _last_rows(parts: Sequence[RunningTotals]) -> list[Row]:
    """Of those that hold a number, with their positions among all parts' rows."""
    starts = accumulate((part.rows for part in parts), initial=0)
    return [
        row._replace(position=start + row.position)
        for start, part in zip(starts, parts, strict=False)
        for row in part.last
    ][-SUMMARY_ROWS:]


def _closing_totals(parts: Sequence[RunningTotals]) -> Row | None:
    """The first of the rows at the end that sum up those above."""
    last = _last_rows(parts)
    for size in range(1, len(last) + 1):
        row, block = last[-size], last[-size:]
        if row.position >= FEWEST_SUMMED and (
            _are_totals(block, parts, row.position) or _starts_with_means(block, parts)
        ):
            return row
    return None


def refuse_closing_totals(matrix: np.ndarray, texts: Samples, locate: Callable[[int], str]) -> None:
    """For a whole table that has no lines to leave out. `texts` are the ends of its columns of text."""
    totals = RunningTotals(matrix.shape[1])
    totals.add(matrix, range(len(matrix)))
    found = [row.position] if (row := _closing_totals([totals])) else []
    found += [
        len(matrix) - back
        for column in texts
        for back, cell in enumerate(reversed(column[-SUMMARY_ROWS:]), 1)
        if (BARE_TOTAL if " " in cell else LABEL).fullmatch(cell) and not _is_category(cell, column)
    ]
    if found:
        raise InputError(
            f"{locate(min(found))} looks like a row of totals; delete it, or set `totals` to false to fit it"
        )


def refuse_summed_totals(parts: Sequence[RunningTotals], footer: int | None, label: str) -> None:
    """Notices rows at either end that sum up the others. Each worker brings one part."""
    end = max((row.position for row in _last_rows(parts)), default=0)
    if end < FEWEST_SUMMED:
        return
    if footer is None and (row := _closing_totals(parts)):
        raise _at_the_bottom(row.line, label, sum(part.rows for part in parts) - row.position)
    if _are_totals([first := next(part.first for part in parts if part.first)], parts, end):
        raise _at_the_top(first.line, label)


def among_the_rows(line: int, label: str) -> InputError:
    return InputError(
        f"line {line} of {label} looks like a row of totals; set `totals` to true to leave out every row "
        'with the word "total", or to false to fit them'
    )


def _at_the_top(line: int, label: str) -> InputError:
    return InputError(
        f"line {line} of {label} looks like a row of totals; to leave it out, delete it or set `skip` to "
        f"{line} and list the `names`; to fit it, set `totals` to false"
    )


def _at_the_bottom(line: int, label: str, rows: int) -> InputError:
    return InputError(
        f"line {line} of {label} looks like a row of totals; "
        f"set `footer` to {rows} to leave it out, or to 0 to fit it"
    )
