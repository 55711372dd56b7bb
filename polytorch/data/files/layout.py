"""Where the table is in a text file: its separator, its header and its first row."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile
from typing import NamedTuple

from polytorch.data.columns import fold
from polytorch.data.files.cells import MARKERS, is_number, is_value, markers
from polytorch.data.files.header import commented_header, header_and_rows, starts_with_numbered_header
from polytorch.data.files.records import SPACE, Record, comment_cells, is_comment, resembles_row, split
from polytorch.data.files.table import given_names
from polytorch.data.settings import ReadSettings
from polytorch.errors import InputError

SEPARATORS = ("\t", ";", "|", ",", SPACE)
EXAMINED_ROWS = 300
EXAMINED_CELLS = 20  # of each row
R_ROW = re.compile(r'"[^"]*"([,;\t])(("[^"]*")?\1)*-?\d')  # a quoted label, and later a bare number


@dataclass(frozen=True)
class Layout:
    separator: str
    fields: int  # in most lines, with any empty ones at the end
    width: int  # columns that have a name or a value
    names: Sequence[str] | None
    first_line: int  # of the rows
    valued: Sequence[int]  # the columns that hold numbers or dates
    hash_labels: bool  # rows have labels such as `# 3`, which are not comments
    comments: bool | None  # as the user set it
    index: Sequence[int]  # the columns that only count the rows

    def is_comment(self, record: Record) -> bool:
        """`#3,1,2` is one too, where rows start with a number or the user says so."""
        if not record.starts_with("#") or record.cells[0].lower() in MARKERS:
            return False
        commented_out = self.comments is None and 0 in self.valued and is_value(record.cells[0][1:])
        return self.comments or commented_out or is_comment(record, self.fields, self.hash_labels)


class Merit(NamedTuple):
    """How well a separator divides the lines. Earlier fields count first."""

    leaves_only_numbers: bool  # in most lines
    explicit_with_numbers: bool  # in half of the lines or more
    numbers: int
    explicit: bool  # spaces also occur within cells, so they rank last


def find_layout(lines: Sequence[str], label: str, reading: ReadSettings, wanted: Sequence[str]) -> Layout:
    """The layout of a file that starts with `lines`."""
    skip = reading.skip or 0
    separator = reading.separator or _separator(lines[skip:], reading)
    top = list(_top(lines[skip:], separator, skip + 1))
    records = [record for record in top if any(record.cells)]
    fields = _usual_length(records)
    sought = {fold(name) for name in wanted if name not in map(str, range(-fields, fields))}
    hash_labels = _has_hash_labels(records, fields) if reading.comments is None else not reading.comments
    rows = [
        record
        for record in records
        if not is_comment(record, fields, hash_labels) or _names_a_count(record, fields, sought)
    ]
    if not rows:
        raise InputError(f"{label} is empty" + " after the lines that `skip` leaves out" * bool(skip))

    absent = markers(reading)
    valued = _valued_columns([row for row in rows if len(row.cells) == fields], absent)
    # Campbell's loggers write a line on the station, then the names, the units and the kinds of processing.
    logged = rows[0].cells[0] == "TOA5" and len(rows) > 1 and reading.header is not False
    header, body = (
        (rows[1], list(dropwhile(lambda row: not any(map(is_value, row.cells)), rows[2:])))
        if logged
        else header_and_rows(rows, valued, absent, sought, reading, label)
    )
    first_line = body[0].line if body else top[-1].line + 1
    if header is None and reading.header is None:
        header = commented_header(lines[: first_line - 1], skip, separator, fields, sought)
        header = header or _header_separated_otherwise(lines[: first_line - 1], skip, fields, sought)
        if header is None and starts_with_numbered_header(body):
            raise InputError(
                f"line {first_line} of {label} may be a header or a row; set `header` to true or false"
            )
    # Empty rows above the first values are rows too, unless they only set off a title.
    above = [row.line for row in rows if row.line < first_line]
    if header is not None:
        first_line = next((each.line for each in top if each.line > max([header.line, *above])), first_line)
    elif not above:
        first_line = next(each.line for each in top if each.cells)

    width = max((row.filled for row in body if len(row.cells) == fields), default=0)
    named = 0 if header is None or reading.names else len(header.cells)
    if header and body and named == fields - 1 and _has_row_names(lines, header, body):
        width = fields  # an empty last cell is then a column
    if header and named and (named < width or (separator == SPACE and named > width > 0)):
        raise InputError(
            f"line {header.line} of {label} has {named} names but the rows have {width} fields; "
            "list a name for every column in `names` (or set `header` to false if that line is a title)"
        )
    width = max(width, header.filled if header and named else 0, min(len(reading.names), fields))
    names = given_names(reading.names, width, label) or (header and [*header.cells, *[""] * width][:width])
    index = [at for at, name in enumerate(rows[1].cells) if name == "RECORD"] if logged else []
    return Layout(
        separator, fields, width, names or None, first_line, valued, hash_labels, reading.comments, index
    )


def _header_separated_otherwise(
    above: Sequence[str], skip: int, fields: int, sought: set[str]
) -> Record | None:
    """NumPy's `savetxt` writes the header as it is given, whatever separates the rows."""
    for separator in SEPARATORS if sought and len(above) > skip else ():
        cells = comment_cells(above[-1].replace('"', ""), separator)
        prose = len(sought) < fields and (separator == SPACE or SPACE in "".join(cells))  # such as `y vs x`
        if len(cells) == fields and sought <= set(map(fold, cells)) and not prose:
            return Record(len(above), cells)
    return None


def _has_row_names(lines: Sequence[str], header: Record, body: Sequence[Record]) -> bool:
    """R gives them no name in the header. They never repeat, and it quotes all text but no numbers."""
    quoted = lines[header.line - 1].count('"') >= 2 * len(header.cells)
    distinct = len({row.cells[0] for row in body}) == len(body)
    numbered = body[0].cells[0].isdecimal()
    return (quoted or numbered) and distinct and R_ROW.match(lines[body[0].line - 1]) is not None


def _top(lines: Iterable[str], separator: str, first_line: int) -> Iterator[Record]:
    """The first records. Blank ones and comments do not count towards their number."""
    remaining = EXAMINED_ROWS
    for record in split(lines, separator, first_line):
        yield record
        remaining -= any(record.cells) and not record.starts_with("#")
        if remaining == 0:
            return


def _usual_length(records: Sequence[Record]) -> int:
    """The length of the records that hold the most values, so that titles and notes have no say."""
    values: Counter[int] = Counter()
    rows: Counter[int] = Counter()
    for record in records:
        if not record.starts_with("#"):
            values[len(record.cells)] += sum(map(is_value, record.cells[:EXAMINED_CELLS]))
            rows[len(record.cells)] += 1
    lengths = Counter(len(record.cells) for record in records)
    return max(lengths, key=lambda each: (values[each], rows[each], lengths[each], each), default=0)


def _separator(lines: Sequence[str], reading: ReadSettings) -> str:
    if _is_one_column(lines, reading):
        return "\t"
    usable = sorted(SEPARATORS, key=lambda each: each == reading.decimal)  # the first wins a tie
    return max(usable, key=lambda each: _merit(lines, each))


def _is_one_column(lines: Sequence[str], reading: ReadSettings) -> bool:
    """Whether the commas lie within numbers, as a single name above them or `decimal` shows."""
    cells = [line.strip() for line in lines[:EXAMINED_ROWS] if line.strip() and not line.startswith("#")]
    if not cells or len(reading.names) > 1:
        return False
    named = reading.header is not False and "," not in cells[0] and not is_value(cells[0])
    absent = markers(reading)
    numbers = [cell for cell in cells[named:] if cell.lower() not in absent]
    return (
        (named or reading.decimal == ",")
        and any("," in cell for cell in numbers)
        and all(is_number(cell) and SPACE not in cell for cell in numbers)
    )


def _merit(lines: Sequence[str], separator: str) -> Merit:
    records: list[Record] = []
    with suppress(csv.Error):  # with the wrong separator, a quote may never close
        records.extend(record for record in _top(lines, separator, 1) if any(record.cells))
    length = _usual_length(records)
    records = [record for record in records if not record.starts_with("# ")]
    rows = [record.cells[:EXAMINED_CELLS] for record in records if len(record.cells) == length > 1]
    numbers = [sum(map(is_number, cells)) for cells in rows]
    only_numbers = sum(all(is_number(cell) or cell.lower() in MARKERS for cell in cells) for cells in rows)
    with_digits = sum(any(map(str.isdigit, "".join(record.cells))) for record in records)
    explicit = separator != SPACE and bool(rows)
    return Merit(
        leaves_only_numbers=2 * only_numbers > with_digits,
        explicit_with_numbers=explicit and any(numbers) and 2 * sum(map(bool, numbers)) >= with_digits,
        numbers=sum(numbers),
        explicit=explicit,
    )


def _has_hash_labels(records: Sequence[Record], fields: int) -> bool:
    """If every line with values starts with #, they are not comments."""
    valued = [record for record in records if any(map(is_value, record.cells))]
    return all(each.starts_with("#") for each in valued) and any(
        resembles_row(each, fields) for each in valued
    )


def _names_a_count(record: Record, fields: int, sought: set[str]) -> bool:
    """A header may start with a name such as `# of rooms`."""
    return len(record.cells) == fields and (record.starts_with("# of ") or fold(record.cells[0]) in sought)


def _valued_columns(rows: Sequence[Record], absent: Sequence[str]) -> list[int]:
    valued = []
    for position, column in enumerate(zip(*(row.cells for row in rows[len(rows) // 2 :]), strict=True)):
        present = [cell for cell in column if cell.lower() not in absent]
        if present and 2 * sum(map(is_value, present)) >= len(present):
            valued.append(position)
    return valued
