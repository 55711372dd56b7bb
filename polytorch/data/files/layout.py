"""Where the table is in a text file: its separator, its header and its first row."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from polytorch.data.columns import fold
from polytorch.data.files.cells import MARKERS, is_number, is_value, markers
from polytorch.data.files.table import given_names
from polytorch.data.settings import ReadSettings
from polytorch.errors import InputError

SPACE = " "  # stands for any run of white space
SEPARATORS = ("\t", ";", "|", ",", SPACE)
EXAMINED_ROWS = 300


class Record(NamedTuple):
    line: int  # where it starts, counted from 1
    cells: list[str]

    @property
    def filled(self) -> int:
        """How many cells there are, up to the last that is not empty."""
        return next((len(self.cells) - back for back, cell in enumerate(self.cells[::-1]) if cell), 0)


@dataclass(frozen=True)
class Layout:
    separator: str
    fields: int  # in most lines, with any empty ones at the end
    width: int  # columns that have a name or a value
    names: Sequence[str] | None
    first_line: int  # of the rows
    valued: Sequence[int]  # the columns that hold numbers or dates


def split(lines: Iterable[str], separator: str, first_line: int) -> Iterator[Record]:
    """The records in `lines`. A comment is one cell, so that a quote in it opens nothing."""

    taken: list[str] = []

    def prepared() -> Iterator[str]:
        for line in lines:
            if line.startswith("# ") and not taken:
                line = '"' + line.rstrip("\n").replace('"', '""') + '"\n'
            taken.append(line.replace("\t", SPACE).strip() + "\n" if separator == SPACE else line)
            yield taken[-1]

    try:
        for cells in csv.reader(prepared(), delimiter=separator, skipinitialspace=True):
            if len(taken) > 1:  # a stray quote would swallow rows, so a record of several lines must be exact
                next(csv.reader(taken, delimiter=separator, skipinitialspace=True, strict=True))
            yield Record(first_line, [cell.strip() for cell in cells])
            first_line += len(taken)
            taken.clear()
    except csv.Error:
        raise csv.Error(f"line {first_line} has a quote that is not closed, or a huge cell") from None


def is_comment(record: Record, fields: int) -> bool:
    """A line that starts with #, unless it is a whole row whose first cell does, such as #N/A or #12."""
    first = record.cells[0] if record.cells else ""
    return first.startswith("#") and (
        len(record.cells) != fields or first.startswith("# ") or first == "#" * fields
    )


def find_layout(lines: Sequence[str], label: str, reading: ReadSettings, wanted: Sequence[str]) -> Layout:
    """The layout of a file that starts with `lines`."""
    skip = reading.skip or 0
    separator = reading.separator
    if separator is None:
        usable = [each for each in SEPARATORS if each != reading.decimal] + [","] * (reading.decimal == ",")
        separator = max(usable, key=lambda each: _merit(lines[skip:], each))
    records = list(_top(lines[skip:], separator, skip + 1))
    fields = _usual_length(records)
    rows = [record for record in records if not is_comment(record, fields)]
    if not rows:
        raise InputError(f"{label} is empty" + " after the lines that `skip` leaves out" * bool(skip))

    absent = markers(reading)
    valued = _valued_columns([row for row in rows if len(row.cells) == fields], absent)
    sought = {fold(name) for name in wanted if name not in map(str, range(-fields, fields))}
    header, body = _divide(rows, valued, absent, sought, reading.header)
    first_line = body[0].line if body else rows[-1].line + 1
    if header is None and reading.header is None:
        _refuse_numbered_header(body, label)
        header = _commented_header(lines, first_line, separator, fields)
    elif (
        header is not None
        and fields == 1
        and not any(line.strip() for line in lines[header.line : first_line - 1])
    ):
        first_line = header.line + 1  # blank lines in a single column are missing values

    width = max((row.filled for row in body if len(row.cells) == fields), default=0)
    named = 0 if header is None or reading.names else len(header.cells)
    if header and named and (named < width or (separator == SPACE and named > width > 0)):
        raise InputError(
            f"line {header.line} of {label} has {named} names but the rows have {width} fields; "
            "list a name for every column in `names` (or set `header` to false if that line is a title)"
        )
    width = max(width, header.filled if header and named else 0, min(len(reading.names), fields))
    names = given_names(reading.names, width, label) or (header and [*header.cells, *[""] * width][:width])
    return Layout(separator, fields, width, names or None, first_line, valued)


def _top(lines: Iterable[str], separator: str, first_line: int) -> Iterator[Record]:
    """The first records that are not blank."""
    remaining = EXAMINED_ROWS
    for record in split(lines, separator, first_line):
        if any(record.cells):
            yield record
            remaining -= not record.cells[0].startswith("#")
        if remaining == 0:
            return


def _usual_length(records: Sequence[Record]) -> int:
    """The length of the records that hold the most values, so that titles and notes have no say."""
    lengths: Counter[int] = Counter()
    for record in records:
        comment = record.cells[0].startswith("#")
        lengths[len(record.cells)] += 1 if comment else 10 + 1000 * sum(map(is_value, record.cells[:20]))
    return max(lengths, key=lambda length: (lengths[length], length), default=0)


def _merit(lines: Sequence[str], separator: str) -> tuple[bool, bool, int, bool]:
    """Higher for a separator that leaves only numbers. Spaces also occur within cells, so they rank last."""
    records: list[Record] = []
    with suppress(csv.Error):  # with the wrong separator, a quote may never close
        records.extend(_top(lines, separator, 1))
    length = _usual_length(records)
    rows = [record.cells[:20] for record in records if len(record.cells) == length > 1]
    counts = [sum(map(is_number, cells)) for cells in rows]
    whole = sum(all(is_number(cell) or cell.lower() in MARKERS for cell in cells) for cells in rows)
    with_digits = sum(any(map(str.isdigit, "".join(record.cells))) for record in records)
    explicit = separator != SPACE and bool(rows)
    likely = explicit and any(counts) and 2 * sum(map(bool, counts)) >= with_digits
    return 2 * whole > with_digits, likely, sum(counts), explicit


def _valued_columns(rows: Sequence[Record], absent: Sequence[str]) -> list[int]:
    valued = []
    for position, column in enumerate(zip(*(row.cells for row in rows[len(rows) // 2 :]), strict=True)):
        present = [cell for cell in column if cell.lower() not in absent]
        if present and 2 * sum(map(is_value, present)) >= len(present):
            valued.append(position)
    return valued


def _divide(
    rows: Sequence[Record],
    valued: Sequence[int],
    absent: Sequence[str],
    sought: set[str],
    header: bool | None,
) -> tuple[Record | None, Sequence[Record]]:
    """The header, if there is one, and the rows of data. What lies above both is a title."""

    def count(row: Record) -> tuple[int, int]:
        """Values and words in the columns where the data have values."""
        cells = [row.cells[each] for each in valued if each < len(row.cells)]
        values = sum(map(is_value, cells))
        return values, sum(cell.lower() not in absent for cell in cells) - values

    def is_data(row: Record) -> bool:
        values, words = count(row)
        return not valued or (values > words and len(row.cells) > valued[-1])

    naming = [at for at, row in enumerate(rows) if sought and sought <= set(map(fold, row.cells))]
    start = naming[0] + 1 if naming and header is not False else 0
    first = next((at for at in range(start, len(rows)) if is_data(rows[at])), len(rows))
    wordy = [at for at in range(first) if count(rows[at])[0] == 0 and rows[at].filled >= min(len(valued), 2)]
    if header is False:
        return None, [row for at, row in enumerate(rows) if at >= first or count(row)[0]]
    if naming:
        chosen = max(at for at in naming if at < first)
    elif wordy and any(count(rows[at])[1] for at in wordy):
        chosen = max(wordy, key=lambda at: (count(rows[at])[1], -"".join(rows[at].cells).count("("), at))
    elif header or not valued:
        chosen = max(first - 1, 0)
    else:
        return None, [row for at, row in enumerate(rows) if at >= first or count(row)[0]]
    body = rows[chosen + 1 :]
    if body and count(body[0])[0] == 0 and count(body[0])[1] >= 2:  # units, or a ruler
        body = body[1:]
    return rows[chosen], body


def _refuse_numbered_header(body: Sequence[Record], label: str) -> None:
    """pandas writes 0,1,2 above columns that have no names, which looks like a row."""
    if len(body) < 2 or body[0].cells != [str(position) for position in range(len(body[0].cells))]:
        return
    if not any(cell.lstrip("-").isdigit() for row in body[1:] for cell in row.cells):
        raise InputError(
            f"line {body[0].line} of {label} may be a header or a row; set `header` to true or false"
        )


def _commented_header(lines: Sequence[str], first_line: int, separator: str, fields: int) -> Record | None:
    """Names in a comment just above the rows, as NumPy's `savetxt` writes them."""
    if first_line > 1 and (line := lines[first_line - 2]).startswith("#"):
        record = next(split([line.lstrip("# ")], separator, first_line - 1), None)
        if record and record.filled == fields and not any(map(is_value, record.cells)):
            return record
    return None
