"""Where the table is in a text file: its separator, its header and its first row."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from polytorch.data.columns import fold
from polytorch.data.files.cells import MARKERS, is_amount, is_number, is_value, markers
from polytorch.data.files.records import SPACE, Record, is_comment, resembles_row, split
from polytorch.data.files.table import given_names
from polytorch.data.settings import ReadSettings
from polytorch.errors import InputError

SEPARATORS = ("\t", ";", "|", ",", SPACE)
EXAMINED_ROWS = 300
EXAMINED_CELLS = 20  # of each row
YEARS = range(1800, 2201)
UNIT = re.compile(
    r"[(\[].*[)\]]|[-=_]{3,}|.*[°%^²³$€£¥].*|\w+/[\w/]+|deg(rees?)? ?[CFK]?"
    r"|[pnuµμmcdhkMG]?(m|g|s|[lL]|A|V|W|Wh|J|N|Pa|Hz|bar|mol|B|Ω)[23]?|[CFKht]|ft|in|lbs?|mph|rpm|psi|pp[mb]|USD|EUR"
    r"|(?i:sec|second|min|minute|hr|hour|day|week|month|yr|year|(milli|centi|kilo)?(met(re|er)|gram))s?"
)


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


class Tally(NamedTuple):
    """What a row holds in the columns where the data have values."""

    values: int
    markers: int  # of missing values, other than empty cells
    words: int
    amounts: int  # those of the words that are like <1 or $5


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
    header, body = _divide(rows, valued, absent, sought, reading, label)
    first_line = body[0].line if body else top[-1].line + 1
    if header is None and reading.header is None:
        header = _commented_header(lines, first_line, separator, fields)
        if header is None and _starts_with_numbered_header(body):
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
    if header and named and (named < width or (separator == SPACE and named > width > 0)):
        raise InputError(
            f"line {header.line} of {label} has {named} names but the rows have {width} fields; "
            "list a name for every column in `names` (or set `header` to false if that line is a title)"
        )
    width = max(width, header.filled if header and named else 0, min(len(reading.names), fields))
    names = given_names(reading.names, width, label) or (header and [*header.cells, *[""] * width][:width])
    return Layout(separator, fields, width, names or None, first_line, valued, hash_labels, reading.comments)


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


def _divide(
    rows: Sequence[Record],
    valued: Sequence[int],
    absent: Sequence[str],
    sought: set[str],
    reading: ReadSettings,
    label: str,
) -> tuple[Record | None, Sequence[Record]]:
    """The header, if there is one, and the rows of data. What lies above both is a title."""

    def tally(row: Record) -> Tally:
        cells = [row.cells[each] for each in valued if each < len(row.cells) and row.cells[each]]
        values = sum(map(is_value, cells))
        words = [cell for cell in cells if not is_value(cell) and cell.lower() not in absent]
        amounts = sum(is_amount(word) and not word.startswith("1/") for word in words)  # 1/s is a unit
        return Tally(values, len(cells) - values - len(words), len(words), amounts)

    def is_data(at: int) -> bool:
        return not valued or (tallies[at].values > tallies[at].words and len(rows[at].cells) > valued[-1])

    def likeness_to_header(at: int) -> tuple[int, ...]:
        """The most words, then the fewest amounts and units in brackets, then the nearest to the data."""
        return tallies[at].words, -tallies[at].amounts, -"".join(rows[at].cells).count("("), at

    header, tallies = reading.header, list(map(tally, rows))
    naming = [at for at, row in enumerate(rows) if sought and sought <= set(map(fold, row.cells))]
    start = naming[0] + 1 if naming and header is not False else 0
    first = next(filter(is_data, range(start, len(rows))), len(rows))
    wordy = [
        at
        for at, each in enumerate(tallies[:first])
        if each.words and not each.values and rows[at].filled >= min(len(valued), 2)
    ]
    headless = [
        rows[at] for at, each in enumerate(tallies) if at >= first or each.values or each.markers > each.words
    ]
    if header is False:
        return None, headless
    if naming:
        chosen = max(at for at in naming if at < first)
    elif header and _starts_with_numbered_header(rows[first:]):
        chosen = first
    elif wordy:
        chosen = max(wordy, key=likeness_to_header)
    elif header or not (valued or all(cell.lower() in absent for cell in rows[0].cells)):
        chosen = max(first - 1, 0)
    else:
        return None, headless
    below = tallies[chosen + 1] if chosen + 1 < len(rows) else Tally(0, 0, 0, 0)
    has_units = reading.units
    if has_units is None:
        has_units = below.words >= 2 and not below.values and not below.amounts
        if has_units and not any(
            UNIT.fullmatch(cell) for cell in rows[chosen + 1].cells if cell.lower() not in absent
        ):
            raise InputError(
                f"line {rows[chosen + 1].line} of {label} has only words, which may be units or a row; "
                "set `units` to true to leave it out, or to false to read it"
            )
    return rows[chosen], rows[chosen + 1 + has_units :]


def _starts_with_numbered_header(rows: Sequence[Record]) -> bool:
    """Names may be numbers: the 0,1,2 that pandas writes, or a series such as years that no row continues."""
    if len(rows) < 2:
        return False
    cells = rows[0].cells
    if cells == ["0"]:
        return not any(cell.lstrip("-").isdigit() for row in rows[1:] for cell in row.cells)
    names = cells if cells[0] else cells[1:]  # a saved index has no name
    return names == list(map(str, range(len(names)))) or (_is_series(rows[0]) and not _is_series(rows[1]))


def _is_series(row: Record) -> bool:
    """Whether the row's numbers are rising years, or follow a label in even steps."""
    numbers = list(filter(is_number, row.cells))
    if len(numbers) < 2 or not all(cell.isdecimal() and len(cell) < 10 for cell in numbers):
        return False
    steps = [int(later) - int(earlier) for earlier, later in pairwise(numbers)]
    years = all(int(cell) in YEARS for cell in numbers) and max(steps) <= 10
    even = len(steps) > 1 and len(set(steps)) == 1 and not is_value(row.cells[0])
    return min(steps) > 0 and (years or even)


def _commented_header(lines: Sequence[str], first_line: int, separator: str, fields: int) -> Record | None:
    """Names in a comment just above the rows, as NumPy's `savetxt` writes them."""
    if first_line > 1 and (line := lines[first_line - 2]).startswith("#"):
        record = next(split([line.lstrip("# ")], separator, first_line - 1), None)
        if record and record.filled == fields and not any(map(is_value, record.cells)):
            return record
    return None
