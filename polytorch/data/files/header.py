"""Which of a table's first lines is its header, and which are titles, units and rows."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from polytorch.data.columns import fold
from polytorch.data.files.cells import is_amount, is_number, is_value
from polytorch.data.files.records import Record, comment_cells
from polytorch.data.settings import ReadSettings
from polytorch.errors import InputError

YEARS = range(1800, 2201)
UNIT = re.compile(
    r"[(\[].*[)\]]|[-=_]{3,}|.*[°%^²³$€£¥].*|\w+/[\w/]+|deg(rees?)? ?[CFK]?"
    r"|[pnuµμmcdhkMG]?(m|g|s|[lL]|A|V|W|Wh|J|N|Pa|Hz|bar|mol|B|Ω)[23]?|[CFKht]|ft|in|lbs?|mph|rpm|psi|pp[mb]|USD|EUR"
    r"|(?i:sec|second|min|minute|hr|hour|day|week|month|yr|year|(milli|centi|kilo)?(met(re|er)|gram))s?"
)


class Tally(NamedTuple):
    """What a row holds in the columns where the data have values."""

    values: int
    markers: int  # of missing values, other than empty cells
    words: int
    amounts: int  # those of the words that are like <1 or $5


def header_and_rows(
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
        if any(_is_numeric(row, len(rows[naming[0]].cells)) for row in rows[start:chosen]):
            raise InputError(
                f"line {rows[chosen].line} of {label} starts a second table with other columns; give them "
                f"all the same ones, or set `skip` to {rows[chosen].line - 1} to read only the second"
            )
    elif header and starts_with_numbered_header(rows[first:]):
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
        if has_units and not _shows_a_unit(rows[chosen + 1], valued, absent):
            raise InputError(
                f"line {rows[chosen + 1].line} of {label} has only words, which may be units or a row; "
                "set `units` to true to leave it out, or to false to read it"
            )
    return rows[chosen], rows[chosen + 1 + has_units :]


def _shows_a_unit(row: Record, valued: Sequence[int], absent: Sequence[str]) -> bool:
    """Among labels only one in brackets counts, as `A` need not be amperes."""
    cells = (cell for at, cell in enumerate(row.cells) if at in valued or cell.startswith(("(", "[")))
    return any(UNIT.fullmatch(cell) for cell in cells if cell.lower() not in absent)


def _is_numeric(row: Record, fields: int) -> bool:
    return len(row.cells) == fields and 2 * sum(map(is_value, row.cells)) > sum(map(bool, row.cells))


def starts_with_numbered_header(rows: Sequence[Record]) -> bool:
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


def commented_header(
    above: Sequence[str], skip: int, separator: str, fields: int, sought: set[str]
) -> Record | None:
    """Names in a comment just above the rows, as NumPy's `savetxt` writes them, or above their units.

    One that stands further up must hold just the names that are sought, as prose may hold them too.
    """

    def names_in(line: int) -> Record | None:
        if line < 1 or not above[line - 1].startswith("#"):
            return None
        record = Record(line, comment_cells(above[line - 1], separator))
        return record if record.filled == fields and not any(map(is_value, record.cells)) else None

    def names_all(record: Record) -> bool:
        return sought <= set(map(fold, record.cells))

    nearest = names_in(len(above))
    if nearest and names_all(nearest):
        return nearest
    # `time/s` looks like a unit, but holds a name.
    units = nearest and all(
        UNIT.fullmatch(cell) and fold(cell).split("/")[0] not in sought for cell in nearest.cells
    )
    for record in filter(None, map(names_in, range(len(above), skip, -1))):
        if names_all(record) and (len(sought) == fields or (units and record.line == len(above) - 1)):
            return record
    return nearest
