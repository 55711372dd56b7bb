"""Text tables, parsed once, a block of lines at a time.

DuckDB parses every block. One whose lines are not all plain rows is tidied first, which is slower but
keeps the line number of each row.
"""

import bisect
import csv
import io
import re
import uuid
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TextIO

import duckdb
import numpy as np
import torch
from fsspec.implementations.memory import MemoryFileSystem
from torch import Tensor

from polytorch.data.columns import Kind
from polytorch.data.files import streams
from polytorch.data.files.cells import Speller, Spelling, is_number
from polytorch.data.files.database import connect, fetch, literal
from polytorch.data.files.layout import SPACE, Record, find_layout, is_comment, split
from polytorch.data.files.spill import Spill
from polytorch.data.files.streams import Block
from polytorch.data.files.table import FileSource, Selection, Table
from polytorch.data.settings import ReadSettings
from polytorch.data.source import Source
from polytorch.errors import InputError

MAX_THREADS = 6  # each holds a block several times over
SUMMARY = re.compile(r"((grand|sub) ?)?(totals?|sum|average|mean)\W*", re.I)

Parsed = tuple[Tensor, Sequence[int]]  # rows, and the line of each


class TextTable(Table):
    def __init__(self, label: str, stream: TextIO, reading: ReadSettings, wanted: Sequence[str]) -> None:
        self.label, self.stream, self.reading = label, stream, reading
        head = streams.read_lines(stream, streams.HEAD_CHARACTERS, label)
        if 10 * head.count("\0") > len(head):
            raise InputError(f"{label} is not text as it stands; set `encoding`, perhaps to utf-16")
        lines = list(io.StringIO(head))
        self.layout = layout = find_layout(lines, label, reading, wanted)
        self.width, self.names = layout.width, layout.names
        body = lines[layout.first_line - 1 :]
        records = split(body, layout.separator, layout.first_line)
        rows = [row.cells for row in records if any(row.cells) and not is_comment(row, layout.fields)]
        self.head = "".join(body)
        rows = rows[: len(rows) - (reading.footer or 0)]
        samples = [[cells[each] for cells in rows if each < len(cells)] for each in range(self.width)]
        self.database, self.memory = connect(), MemoryFileSystem()
        self.database.register_filesystem(self.memory)
        self.speller = Speller(self.database, samples, reading, points_may_group=layout.separator == ";")

    def kind(self, position: int) -> Kind | None:
        return self.speller.kind(position)

    def starts_empty(self, position: int) -> bool:
        return not self.speller.samples[position]

    def sample(self, position: int) -> np.ndarray:
        return self.speller.moments(position)

    def source(self, selection: Selection) -> Source:
        spill, lines = Spill(len(selection.columns)), LineNumbers(self.label)
        sums = np.zeros(len(selection.columns))
        for matrix, numbers in self._parse_all(selection):
            lines.add(spill.rows, numbers)
            spill.append(matrix)
            sums += _sums(matrix)
        if selection.training and self.reading.footer is None and spill.rows > 4:
            last = spill.read(spill.rows - 1, spill.rows)[0].numpy()
            if last.all() and np.allclose(2 * last, sums, rtol=1e-6, atol=0):
                raise _totals_error(lines.locate(spill.rows - 1), 1)
        return FileSource(selection, spill.rows, spill.read, lines.locate)

    def _parse_all(self, selection: Selection) -> Iterator[Parsed]:
        pairs = zip(selection.positions, selection.columns, strict=True)
        spellings = [self.speller.spelling(position, column.name) for position, column in pairs]
        threads = min(torch.get_num_threads(), MAX_THREADS)
        self.database.execute("SET threads = 1")
        pending: deque[Future[list[Parsed]]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            footer = self.reading.footer or 0
            for block in streams.blocks(self.stream, self.head, self.layout.first_line, footer, self.label):
                pending.append(pool.submit(self._parse, block, selection, spellings))
                if len(pending) > threads:
                    yield from pending.popleft().result()
            for future in pending:
                yield from future.result()

    def _parse(
        self, block: Block, selection: Selection, spellings: Sequence[Spelling], whole: bool = True
    ) -> list[Parsed]:
        pairs = list(zip(selection.positions, spellings, strict=True))
        expressions = [spelling.sql(f"c{position}", self.speller.markers) for position, spelling in pairs]
        lines: Sequence[int] = range(block.first_line, block.first_line + block.lines)
        columns = self._parse_plain(block, expressions, selection.passed_over)
        if columns is None and whole and not block.last:  # tidy only the pieces that need it
            pieces = block.pieces(self.label)
            return [each for piece in pieces for each in self._parse(piece, selection, spellings, False)]
        if columns is None:
            records = self._tidy(block, selection)
            lines = array("q", [record.line for record in records])
            text = io.StringIO()
            writer = csv.writer(text, lineterminator="\n")  # a last field keeps a row of one empty cell alive
            writer.writerows([*record.cells[: self.width], "."] for record in records)
            columns = self._query(text.getvalue().encode(), ",", self.width + 1, expressions)
            faults = np.array([np.ma.getmaskarray(column) for column in columns]).T
            for row, index in np.argwhere(faults)[:1]:
                cell = records[row].cells[selection.positions[index]]
                raise spellings[index].complaint(self._place(lines[row]), selection.columns[index].name, cell)
        raw = (spelling.typed(np.asarray(each)) for spelling, each in zip(spellings, columns, strict=True))
        return [(selection.encode(raw, len(lines), lambda row: self._place(lines[row])), lines)]

    def _parse_plain(
        self, block: Block, expressions: Sequence[str], empty: Sequence[int]
    ) -> list[np.ndarray] | None:
        """The columns, if every line of the block is one full row that reads without a fault."""
        text, layout = block.data, self.layout
        if block.last or not text or layout.fields < self.width or (b"#" in text and b"\n#" in b"\n" + text):
            return None
        if layout.separator == SPACE and (b"  " in text or b"\t" in text):
            return None
        vacant = [f"c{each} IS NULL" for each in range(self.width, layout.fields)]
        vacant += [f"NOT regexp_matches(coalesce(c{each}, ''), '[0-9]')" for each in empty]
        where = "WHERE " + " AND ".join(["true", *vacant])
        with suppress(duckdb.InvalidInputException, duckdb.ConversionException):
            columns = self._query(text, layout.separator, layout.fields, expressions, where)
            if len(columns[0]) != block.lines or any(map(np.ma.is_masked, columns)):
                return None
            gaps = np.isnan(columns[0]).any() and re.search(rb'(?m)^[ \t,;|"]*\n', text)
            return None if gaps else columns
        return None

    def _tidy(self, block: Block, selection: Selection) -> list[Record]:
        """The block's rows, each of full width, without comments, empty rows or the footer."""
        records = []
        for record in split(io.StringIO(block.data.decode()), self.layout.separator, block.first_line):
            # A prediction is owed to a row whose every value is missing, but not to a gap between rows.
            owed = not selection.training and len(record.cells) >= self.width - (self.width == 1)
            if (owed or any(record.cells)) and not is_comment(record, self.layout.fields):
                records.append(record)
        if block.last:
            while records and not any(records[-1].cells):
                records.pop()
            del records[max(len(records) - (self.reading.footer or 0), 0) :]
            if selection.training and self.reading.footer is None:
                self._refuse_summary(records)
        for record in records:
            if len(record.cells) != self.width:
                self._check_length(record, selection)
                record.cells.extend([""] * (self.width - len(record.cells)))
            late = (record.cells[each] for each in selection.passed_over)
            if any(is_number(cell) and cell not in self.speller.markers for cell in late):
                raise InputError(
                    f"{self._place(record.line)} has a number in a column that is empty at the top; "
                    "list the columns to use in `inputs`"
                )
        return records

    def _check_length(self, record: Record, selection: Selection) -> None:
        """Refuse a row whose cells may have slid into the wrong columns."""
        count = len(record.cells)
        short = max(selection.positions) < count <= max(self.layout.valued, default=-1)
        if short or record.filled > self.width:
            raise InputError(
                f"{self._place(record.line)} has {count} fields but the table has {self.width}; "
                "correct it, or set `separator`, or `footer` if it is below the table"
            )

    def _refuse_summary(self, records: Sequence[Record]) -> None:
        def is_label(cell: str, column: Sequence[str]) -> bool:
            return SUMMARY.fullmatch(cell) is not None and column.count(cell) < 2  # not a category

        labelled = [any(map(is_label, record.cells, self.speller.samples)) for record in records]
        if any(labelled) and (first := labelled.index(True)) >= max(len(records) - 4, 1):
            raise _totals_error(self._place(records[first].line), len(records) - first)

    def _query(
        self, data: bytes, separator: str, fields: int, expressions: Sequence[str], where: str = ""
    ) -> list[np.ndarray]:
        if not data:
            return [np.empty(0) for _ in expressions]
        name = f"memory:///{uuid.uuid4().hex}"
        size = len(data) + 1024
        columns = ", ".join(f"c{each}: 'VARCHAR'" for each in range(fields))
        table = f"""FROM read_csv(
            {literal(name)}, auto_detect = false, header = false, columns = {{{columns}}},
            sep = {literal(separator)}, quote = '"', escape = '"', new_line = '\\n',
            buffer_size = {size}, max_line_size = {size}) {where}"""
        self.memory.pipe_file(name, data)
        try:
            return fetch(self.database, expressions, table)
        finally:
            self.memory.rm_file(name)

    def _place(self, line: int) -> str:
        return f"line {line} of {self.label}"


class LineNumbers:
    """The line of each row, stored as the places where rows stop being consecutive lines."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.positions: list[int] = []
        self.lines: list[int] = []

    def add(self, position: int, lines: Sequence[int]) -> None:
        jumps = [0] if isinstance(lines, range) else np.flatnonzero(np.diff(lines, prepend=-1) != 1).tolist()
        self.positions += [position + jump for jump in jumps]
        self.lines += [lines[jump] for jump in jumps]

    def locate(self, position: int) -> str:
        run = bisect.bisect_right(self.positions, position) - 1
        return f"line {self.lines[run] + position - self.positions[run]} of {self.label}"


def _sums(matrix: Tensor) -> np.ndarray:
    with np.errstate(all="ignore"):
        sums = [column.sum() for column in matrix.numpy().T]
        return np.nansum(matrix.numpy(), axis=0) if np.isnan(sums).any() else np.array(sums)


def _totals_error(place: str, rows: int) -> InputError:
    return InputError(
        f"{place} looks like a row of totals; set `footer` to {rows} to leave it out, or to 0 to fit it"
    )
