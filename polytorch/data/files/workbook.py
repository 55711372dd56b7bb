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
from polytorch.data.settings import ReadSettings
from polytorch.errors import InputError

LONG_DURATION = re.compile(r"(-?)PT(\d+)H(\d\d)M([\d.]+)S")  # as .ods has those that are no time of day


def open_sheet(path: Path, reading: ReadSettings, wanted: Sequence[str]) -> tuple[str, io.StringIO]:
    """The name of the sheet that holds the table, and its rows as lines of comma-separated text."""
    try:
        with path.open("rb") as file:
            workbook = CalamineWorkbook.from_filelike(file)
        name = _choose(workbook, path, reading.sheet, wanted)
        sheet = _cells(workbook, name)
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
    """The sheet that was asked for, or the only visible one with anything in it, these names and values."""
    names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    if chosen is not None:
        found = [name for name in workbook.sheet_names if fold(name) == fold(chosen)]
    elif len(found := names) > 1:
        tops = {name: _top_cells(workbook, name) for name in names}
        found = [name for name in names if tops[name]]
        found = [name for name in found if set(map(fold, tops[name])) >= set(map(fold, wanted))] or found
        found = [name for name in found if any(map(is_value, tops[name]))] or found
    if len(found) != 1:
        raise InputError(
            f"set `sheet` to the sheet of {path} that holds the table: {', '.join(map(repr, names))}"
        )
    return found[0]


def _top_cells(workbook: CalamineWorkbook, name: str) -> set[str]:
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
    return {_text(cell) for row in sheet.to_python(nrows=EXAMINED_ROWS) for cell in row}


def _cells(workbook: CalamineWorkbook, name: str) -> list[list[Any]]:
    """A cell that is merged over several rows belongs to each of them."""
    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        merged = sheet.merged_cell_ranges
    except MergedCellsNotSupported:  # in .ods
        sheet, merged = workbook.get_sheet_by_name(name, load_merged_cells=False), []
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in merged:
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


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
