"""Spreadsheets. A sheet is written out as text, so that titles, headers and totals are found in one way."""

import csv
import datetime
import io
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook

from polytorch.data.columns import fold
from polytorch.data.files.cells import as_number
from polytorch.data.files.layout import EXAMINED_ROWS
from polytorch.data.settings import ReadSettings
from polytorch.errors import InputError


def open_sheet(path: Path, reading: ReadSettings, wanted: Sequence[str]) -> io.StringIO:
    """The sheet that holds the table, as comma-separated text with one line for each of its rows."""
    try:
        with path.open("rb") as file:
            workbook = CalamineWorkbook.from_filelike(file)
        sheet = _cells(workbook, _choose(workbook, path, reading.sheet, wanted))
    except CalamineError as error:
        raise InputError(f"{path} is not a readable workbook: {error}") from None
    text = io.StringIO()
    # Numbers that were typed as text have a decimal mark of their own, which the true ones must not decide.
    typed = (cell for row in sheet for cell in row if isinstance(cell, str) and ("," in cell or "." in cell))
    unmarked = reading.decimal == "," or any(as_number(cell, ",") is not None for cell in typed)
    rows = ([_text(cell, unmarked) for cell in row] for row in sheet)
    csv.writer(text, lineterminator="\n").writerows(rows)
    text.seek(0)
    return text


def _choose(workbook: CalamineWorkbook, path: Path, chosen: str | None, wanted: Sequence[str]) -> str:
    """The sheet that was asked for, or the only one with anything in it, or the only one with these names."""
    names = workbook.sheet_names
    if chosen is not None:
        found = [name for name in names if fold(name) == fold(chosen)]
    elif len(found := names) > 1:
        tops = {name: _cells(workbook, name, EXAMINED_ROWS) for name in names}
        cells = {
            name: {fold(_text(cell)) for row in top for cell in row} for name, top in tops.items() if top
        }
        found = [name for name in cells if cells[name] >= set(map(fold, wanted))] or list(cells)
    if len(found) != 1:
        raise InputError(
            f"set `sheet` to the sheet of {path} that holds the table: {', '.join(map(repr, names))}"
        )
    return found[0]


def _cells(workbook: CalamineWorkbook, name: str, rows: int | None = None) -> list[list[Any]]:
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
    return sheet.to_python(skip_empty_area=False, nrows=rows)


def _text(cell: Any, unmarked: bool = False) -> str:
    """`unmarked` writes 1.5 as 15e-1."""
    if isinstance(cell, float):
        digits = repr(cell).removesuffix(".0")
        if unmarked and "." in digits:
            sign, figures, exponent = Decimal(digits).as_tuple()
            return f"{'-' * sign}{''.join(map(str, figures))}e{exponent}"
        # A fourth decimal keeps 1.234 from being taken for a thousand and more.
        return digits + "0" * (digits[-4:-3] == "." and "e" not in digits)
    if isinstance(cell, datetime.timedelta) and cell.days > 0:
        hours, rest = divmod(cell, datetime.timedelta(hours=1))
        return str(hours) + str(rest)[1:]
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat()
    return " ".join(str(cell).split())
