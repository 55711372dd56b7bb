"""Spreadsheets. A sheet is written out as text, so that titles, headers and totals are found in one way."""

import csv
import datetime
import io
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, MergedCellsNotSupported, SheetVisibleEnum

from polytorch.data.columns import fold
from polytorch.data.files.cells import as_number, is_value
from polytorch.data.files.layout import EXAMINED_ROWS
from polytorch.data.settings import DataSettings, ReadSettings
from polytorch.errors import InputError

LONG_DURATION = re.compile(r"(-?)PT(\d+)H(\d\d)M([\d.]+)S")  # as .ods has those that are no time of day


type Cells = list[list[Any]]
type Range = tuple[tuple[int, int], tuple[int, int]]  # its first and last cell, by row and column


def open_sheet(path: Path, reading: ReadSettings, wanted: Sequence[str]) -> tuple[str, io.StringIO]:
    """The name of the sheet that holds the table, and its rows as lines of comma-separated text."""
    try:
        with path.open("rb") as file:
            workbook = CalamineWorkbook.from_filelike(file)
        name = _choose(workbook, path, reading.sheet, wanted)
        sheet = _cells(workbook, name, reading.target if isinstance(reading, DataSettings) else ())
    except CalamineError as error:
        raise InputError(f"{path} is not a readable workbook: {error}") from None
    text = io.StringIO()
    # Numbers that were typed as text have a decimal mark of their own, which the true ones must not decide.
    typed = (cell for row in sheet for cell in row if isinstance(cell, str) and ("," in cell or "." in cell))
    unmarked = reading.decimal == "," or any(as_number(cell, ",") is not None for cell in typed)
    rows = ([_text(cell, unmarked) for cell in row] for row in sheet)
    csv.writer(text, lineterminator="\n").writerows(rows)
    text.seek(0)
    return name, text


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


def _cells(workbook: CalamineWorkbook, name: str, targets: Sequence[str]) -> Cells:
    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        merged = sheet.merged_cell_ranges
    except MergedCellsNotSupported:  # in .ods
        sheet, merged = workbook.get_sheet_by_name(name, load_merged_cells=False), []
    rows = sheet.to_python(skip_empty_area=False)
    if merged and rows:
        _fill_merged(rows, merged, _columns_of(rows, targets))
    return rows


def _columns_of(rows: Cells, names: Sequence[str]) -> set[int]:
    sought, width = set(map(fold, names)), len(rows[0])
    named = {at for row in rows[:EXAMINED_ROWS] for at, cell in enumerate(row) if fold(str(cell)) in sought}
    return {at % width for at in range(-width, width) if str(at) in sought} or named


def _fill_merged(rows: Cells, merged: Sequence[Range], targets: set[int]) -> None:
    """A value that is merged over several rows holds for those that have values of their own.

    A target does not, as it was observed once. A name does where it stands beside a heading over other names.
    """
    headings = {top for (top, left), (bottom, right) in merged if top == bottom and left < right}
    for (top, left), (bottom, _) in merged:
        if not (below := rows[top + 1 : bottom + 1]) or left >= len(rows[top]):
            continue
        if is_value(_text(cell := rows[top][left])):
            valued = (row for row in below if any(is_value(_text(each)) for each in row))
            below = [] if left in targets else list(valued)
        elif top not in headings:
            continue
        for row in below:
            row[left] = cell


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
