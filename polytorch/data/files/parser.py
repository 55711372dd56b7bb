"""Blocks of lines into rows of numbers.

DuckDB parses every block. One whose lines are not all plain rows is tidied first, which is slower but
keeps the line number of each row.
"""

import csv
import io
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import duckdb
import numpy as np
from fsspec.implementations.memory import MemoryFileSystem

from polytorch.data.files.cells import MOMENT, is_number, is_value
from polytorch.data.files.database import fetch, literal
from polytorch.data.files.layout import Layout
from polytorch.data.files.records import SPACE, Record, comment_cells, resembles_row, split
from polytorch.data.files.speller import Speller
from polytorch.data.files.spelling import Spelling
from polytorch.data.files.streams import TextBlock
from polytorch.data.files.subtotals import Subtotals
from polytorch.data.files.table import ChosenColumns
from polytorch.data.files.totals import names_a_total, refuse_labelled_last
from polytorch.errors import InputError

EMPTY_ROW = re.compile(rb'(?m)^[ \t,;|"]*\n')

Columns = list[np.ndarray]


class Parsed(NamedTuple):
    matrix: np.ndarray
    lines: Sequence[int]  # of each row


class Parser:
    """Reads the selected columns. Several threads may parse a block each."""

    def __init__(self, label: str, layout: Layout, speller: Speller, selection: ChosenColumns) -> None:
        self.label, self.layout, self.speller, self.selection = label, layout, speller, selection
        pairs = zip(selection.positions, selection.columns, strict=True)
        self.spellings = [speller.spelling(position, column) for position, column in pairs]
        cells = list(zip(self.spellings, (f"c{each}" for each in selection.positions), strict=True))
        self.quick = [spelling.quick_sql(cell, speller.markers) for spelling, cell in cells]
        self.thorough = [spelling.sql(cell, speller.markers) for spelling, cell in cells]
        # The cells to have DuckDB convert as it splits the lines, which is quickest, until one is no number.
        plain = all((each.kind, each.decimal) == ("number", ".") for each in self.spellings)
        self.numbers = [cell for _, cell in cells] if plain else []
        self.subtotals = Subtotals(label, speller, selection.training)
        self.database, self.memory = speller.database, MemoryFileSystem()
        self.database.register_filesystem(self.memory)

    def parse(self, block: TextBlock) -> list[Parsed]:
        if block.last:
            return [self._untidy(block)]
        if parsed := self._plain(block):
            return [parsed]
        return [self._plain(piece) or self._untidy(piece) for piece in block.pieces(self.label)]

    def _plain(self, block: TextBlock) -> Parsed | None:
        """The rows, if every line of the block is one full row that reads without a fault."""
        data, layout = block.data, self.layout
        if not data or layout.fields < layout.width or (b"#" in data and b"\n#" in b"\n" + data):
            return None
        if layout.separator == SPACE:
            data = _single_spaced(data)
        vacant = [f"c{each} IS NULL" for each in range(layout.width, layout.fields)]
        vacant += [f"NOT regexp_matches(coalesce(c{each}, ''), '\\d')" for each in self.selection.passed_over]
        try:
            columns, marks = self._query(
                data, layout.separator, layout.fields, " AND ".join(vacant) or "true"
            )
        except duckdb.InvalidInputException, duckdb.ConversionException:
            return None
        if len(columns[0]) != block.lines or any(map(np.ma.is_masked, columns)):
            return None
        if np.isnan(columns[0]).any() and np.isnan(columns).all(axis=0).any() and EMPTY_ROW.search(data):
            return None
        lines = range(block.first_line, block.first_line + block.lines)
        return self._encode(*self._without_totals(columns, marks, lines))

    def _untidy(self, block: TextBlock) -> Parsed:
        records = list(self._rows(block))
        if block.last:
            self._drop_footer(records)
        text = io.StringIO()
        rows = ([*self._cells(record), "."] for record in records)  # the dot keeps a row from being blank
        csv.writer(text, lineterminator="\n").writerows(rows)
        columns, marks = self._query(text.getvalue().encode(), ",", self.layout.width + 1)
        columns, lines = self._without_totals(columns, marks, [record.line for record in records])
        faults = np.argwhere(np.transpose([np.ma.getmaskarray(column) for column in columns]))
        if len(faults):
            row, index = faults[0]
            raise self._complaint(next(record for record in records if record.line == lines[row]), index)
        return self._encode(columns, lines)

    def _complaint(self, record: Record, index: int) -> InputError:
        """Of the cell in the selected column with this index."""
        position, name = self.selection.positions[index], self.selection.columns[index].name
        place, cell = self._place(record.line), record.cells[position]
        if not self.speller.samples[position] and MOMENT.fullmatch(cell):
            return InputError(
                f"{place}, column {name!r}: dates must start within the first megabyte; "
                "remove the rows above that have none, or save the table as Parquet"
            )
        return self.spellings[index].complaint(place, name, cell)

    def _without_totals(
        self, columns: Columns, marks: np.ndarray | None, lines: Sequence[int]
    ) -> tuple[Columns, Sequence[int]]:
        if marks is None or len(kept := self.subtotals.kept(marks, columns, lines)) == len(lines):
            return columns, lines
        return [column[kept] for column in columns], np.take(lines, kept).tolist()

    def _rows(self, block: TextBlock) -> Iterator[Record]:
        """The records that are neither comments nor gaps."""
        width = self.layout.width
        for record in split(io.StringIO(block.data.decode()), self.layout.separator, block.first_line):
            # A prediction is owed to a row whose every value is missing, but not to a gap between rows.
            owed = not self.selection.training and (len(record.cells) >= width or width == 1)
            if self.layout.is_comment(record):
                self._refuse_doubtful_comment(record)
                self._refuse_other_order(record)
            elif owed or any(record.cells):
                yield record

    def _refuse_doubtful_comment(self, record: Record) -> None:
        """Where rows start with a label, `# 3,1,2` may be one of them."""
        labelled = 0 not in self.layout.valued
        if labelled and self.layout.comments is None and resembles_row(record, self.layout.fields):
            raise InputError(
                f"{self._place(record.line)} starts with # but may be a row; "
                "set `comments` to true to leave out such lines, or to false to read them"
            )

    def _refuse_other_order(self, record: Record) -> None:
        """Below `x,y`, the comment `# y,x` may start another table."""
        names, separator = list(self.layout.names or ()), self.layout.separator
        if len(names) < 2 or self.layout.comments or self.speller.reading.names:
            return
        given = comment_cells(separator.join(record.cells), separator)
        if given != names and sorted(given) == sorted(names):
            raise InputError(
                f"{self._place(record.line)} names the columns in another order; "
                "give every row the same order, or set `comments` to true if that line is only a comment"
            )

    def _drop_footer(self, records: list[Record]) -> None:
        reading = self.speller.reading
        footer = reading.footer
        while records and not (any(records[-1].cells) if footer else records[-1].cells):
            records.pop()
        if footer is not None:
            del records[max(len(records) - footer, 0) :]
        elif self.selection.training and not reading.fits_totals:
            # Totals that are to be left out need no footer, but count towards one.
            rest = [
                Record(each.line, []) if reading.totals and names_a_total(each) else each for each in records
            ]
            refuse_labelled_last(rest, self.speller.samples, self.label)

    def _cells(self, record: Record) -> list[str]:
        """One cell for each column, unless they may have slid into the wrong ones."""
        count, width = len(record.cells), self.layout.width
        short = max(self.selection.positions) < count < width and self._lacks_a_value(record)
        if short or any(record.cells[width:]):
            raise InputError(
                f"{self._place(record.line)} has {count} fields but the table has {width}; "
                "correct it, or set `separator`, or `footer` if it is below the table"
            )
        cells = record.cells[:width] + [""] * (width - count)
        for position in self.selection.passed_over:
            if is_number(cells[position]) and cells[position] not in self.speller.markers:
                raise InputError(
                    f"{self._place(record.line)} has a number in a column that is empty at the top; "
                    "list the columns to use in `inputs`"
                )
        return cells

    def _lacks_a_value(self, record: Record) -> bool:
        """Between spaces a blank cell leaves no trace, but a word may have slid into a column of values."""
        if max(self.layout.valued, default=-1) >= len(record.cells):
            return True
        cells = (record.cells[at] for at in self.layout.valued if self.layout.separator == SPACE)
        return not all(is_value(cell) or cell.lower() in self.speller.markers for cell in cells)

    def _query(
        self, data: bytes, separator: str, fields: int, condition: str = "true"
    ) -> tuple[Columns, np.ndarray | None]:
        """The selected columns, masked where a cell cannot be read; and `Subtotals`' marks, if any may be."""
        if not data:
            return [np.empty(0) for _ in self.spellings], None
        name, size = f"memory:///{uuid.uuid4().hex}", len(data) + 1024

        def table(numbers: Sequence[str] = ()) -> str:
            types = {f"c{each}": "VARCHAR" for each in range(fields)} | dict.fromkeys(numbers, "DOUBLE")
            return f"""FROM read_csv(
                {literal(name)}, auto_detect = false, header = false, columns = {types},
                sep = {literal(separator)}, quote = '"', escape = '"', new_line = '\\n',
                buffer_size = {size}, max_line_size = {size}) WHERE {condition}"""

        self.memory.pipe_file(name, data)
        try:
            watched = self.subtotals.may_be_in(data)
            marks = fetch(self.database, [self.subtotals.sql], table())[0] if watched else None
            return self._convert(data, table), marks
        finally:
            self.memory.rm_file(name)

    def _convert(self, data: bytes, table: Callable[..., str]) -> Columns:
        """In the quickest way that reads every cell."""
        if any(spelling.misreads(data) for spelling in set(self.spellings)):
            return fetch(self.database, self.thorough, table())
        if numbers := self.numbers:
            with suppress(duckdb.ConversionException):
                return fetch(self.database, [f"coalesce({each}, 'NaN')" for each in numbers], table(numbers))
            self.numbers = []
        columns = dict(enumerate(fetch(self.database, self.quick, table())))
        if again := [index for index, values in columns.items() if np.ma.is_masked(values)]:
            reread = fetch(self.database, [self.thorough[index] for index in again], table())
            columns.update(zip(again, reread, strict=True))
        return list(columns.values())

    def _encode(self, columns: Columns, lines: Sequence[int]) -> Parsed:
        raw = map(
            Spelling.values, self.spellings, map(np.asarray, columns), self.selection.columns, strict=True
        )
        return Parsed(self.selection.encode(raw, len(lines)), lines)

    def _place(self, line: int) -> str:
        return f"line {line} of {self.label}"


def _single_spaced(data: bytes) -> bytes:
    data = data.replace(b"\t", b" ")
    while b"  " in data:
        data = data.replace(b"    ", b" ").replace(b"  ", b" ")
    return data.replace(b"\n ", b"\n").replace(b" \n", b"\n").lstrip(b" ")
