"""Spreadsheets. A sheet is written out as text, so that titles, headers and totals are found in one way."""

import csv
import datetime
import io
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineWorkbook, MergedCellsNotSupported, SheetVisibleEnum

from polytorch.data.columns import fold
from polytorch.data.files.cells import as_number, is_value
from polytorch.data.files.layout import EXAMINED_ROWS
from polytorch.data.files.selection import position_of
from polytorch.data.files.text import TextTable
from polytorch.data.settings import DataSettings, ReadSettings
from polytorch.errors import InputError
lazy from polytorch.data.workers import Workers

LONG_DURATION = re.compile(r"(-?)PT(\d+)H(\d\d)M([\d.]+)S")  # as .ods has those that are no time of day
ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


type Cells = list[list[Any]]


class Merged(NamedTuple):
    """The first and last row and column of a merged cell."""

    top: int
    left: int
    bottom: int
    right: int


def open_sheet(
    path: Path, reading: ReadSettings, wanted: Sequence[str], workers: Workers | None
) -> TextTable:
    """The sheet that holds the table."""
    try:
        with path.open("rb") as file:
            workbook = CalamineWorkbook.from_filelike(file)
        name = _choose(workbook, path, reading.sheet, wanted)
        rows, merged = _cells(workbook, path, name)
    except (CalamineError, ElementTree.ParseError) as error:
        raise InputError(f"{path} is not a readable workbook: {error}") from None

    def as_table() -> TextTable:
        commas = reading.model_copy(update={"separator": ","})
        return TextTable(str(path), _as_text(rows, reading.decimal), commas, wanted, workers)

    tall = [each for each in merged if each.top < min(each.bottom, len(rows)) and each.left < len(rows[0])]
    values = [each for each in tall if is_value(_text(rows[each.top][each.left]))]
    # A name belongs to the lower row too if it stands beside a heading over other names, and not over units.
    headings = {each.top for each in merged if each.top == each.bottom and each.left < each.right}
    for each in set(tall).difference(values):
        if each.top in headings:
            _repeat(rows, each, lambda row: True)
    table = as_table()
    if values:
        # A target was observed once, and a row with no value of its own is only layout.
        targets = reading.target if isinstance(reading, DataSettings) else ()
        observed = {position_of(table, target) for target in targets}
        for each in values:
            if each.left not in observed:
                _repeat(rows, each, lambda row: any(is_value(_text(cell)) for cell in row))
        table = as_table()
    table.sheet = name
    return table


def _repeat(rows: Cells, merged: Merged, belongs: Callable[[list[Any]], bool]) -> None:
    for row in filter(belongs, rows[merged.top + 1 : merged.bottom + 1]):
        row[merged.left] = rows[merged.top][merged.left]


def _as_text(rows: Cells, decimal: str | None) -> io.StringIO:
    """Comma-separated, with one line for each row."""
    text = io.StringIO()
    # Numbers that were typed as text have a decimal mark of their own, which the true ones must not decide.
    typed = (cell for row in rows for cell in row if isinstance(cell, str) and ("," in cell or "." in cell))
    unmarked = decimal == "," or any(as_number(cell, ",") is not None for cell in typed)
    csv.writer(text, lineterminator="\n").writerows([_text(cell, unmarked) for cell in row] for row in rows)
    text.seek(0)
    return text


def _choose(workbook: CalamineWorkbook, path: Path, chosen: str | None, wanted: Sequence[str]) -> str:
    """The sheet that was asked for, or the only visible one with values, or the only one with these names."""
    names = workbook.sheet_names
    if chosen is not None:
        found = [name for name in names if fold(name) == fold(chosen)]
    elif len(found := names) > 1:
        shown = (each.name for each in workbook.sheets_metadata if each.visible == SheetVisibleEnum.Visible)
        tops = {name: _top_cells(workbook, name) for name in shown}
        found = [name for name in tops if any(map(is_value, tops[name]))]
        found = [name for name in found if set(map(fold, tops[name])) >= set(map(fold, wanted))] or found
    if len(found) != 1:
        gone = "" if chosen is None else f"there is no sheet {chosen!r}; "
        raise InputError(
            f"{gone}set `sheet` to the sheet of {path} that holds the table: {', '.join(map(repr, names))}"
        )
    return found[0]


def _top_cells(workbook: CalamineWorkbook, name: str) -> set[str]:
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
    return {_text(cell) for row in sheet.to_python(nrows=EXAMINED_ROWS) for cell in row}


def _cells(workbook: CalamineWorkbook, path: Path, name: str) -> tuple[Cells, list[Merged]]:
    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        merged = [Merged(*first, *last) for first, last in sheet.merged_cell_ranges]
    except MergedCellsNotSupported:  # in .ods
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        merged = list(_merged_in_ods(path, name))
    return sheet.to_python(skip_empty_area=False), merged


def _merged_in_ods(path: Path, name: str) -> Iterator[Merged]:
    def count(element: ElementTree.Element, what: str) -> int:
        return int(element.get(f"{ODS_TABLE}number-{what}", 1))

    sheet, top = None, 0
    with zipfile.ZipFile(path) as archive, archive.open("content.xml") as content:
        for event, element in ElementTree.iterparse(content, ("start", "end")):
            if (event, element.tag) == ("start", f"{ODS_TABLE}table"):
                sheet, top = element.get(f"{ODS_TABLE}name"), 0
            elif (event, element.tag) == ("end", f"{ODS_TABLE}table-row"):
                left = 0
                for cell in element if sheet == name else ():
                    height, width = count(cell, "rows-spanned"), count(cell, "columns-spanned")
                    if height * width > 1:
                        yield Merged(top, left, top + height - 1, left + width - 1)
                    left += count(cell, "columns-repeated")
                top += count(element, "rows-repeated")
                element.clear()  # the whole tree would take many times the memory of the values


def _text(cell: Any, unmarked: bool = False) -> str:
    """`unmarked` writes 1.5 as 15e-1."""
    if isinstance(cell, float):
        digits = repr(cell).removesuffix(".0")
        if unmarked and "." in digits:
            sign, figures, exponent = Decimal(digits).as_tuple()
            return f"{'-' * sign}{''.join(map(str, figures))}e{exponent}"
        # A fourth decimal keeps 1.234 from being taken for a thousand and more.
        return digits + "0" * (digits[-4:-3] == "." and "e" not in digits)
    if isinstance(cell, datetime.timedelta):
        hours, rest = divmod(abs(cell), datetime.timedelta(hours=1))
        return "-" * (cell.days < 0) + str(hours) + str(rest)[1:]
    if isinstance(cell, str) and (duration := LONG_DURATION.fullmatch(cell)):
        return duration.expand(r"\1\2:\3:\4")
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat()
    return " ".join(str(cell).split())
