"""Text tables, which are parsed once, a block of lines at a time."""

import io
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

import numpy as np

from polytorch.data.columns import Kind
from polytorch.data.files import streams
from polytorch.data.files.database import connect
from polytorch.data.files.intake import Intake
from polytorch.data.files.layout import find_layout
from polytorch.data.files.parser import Parser
from polytorch.data.files.records import split
from polytorch.data.files.speller import Speller
from polytorch.data.files.table import ChosenColumns, Table
from polytorch.data.files.totals import names_a_total, refuse_labelled_first, refuse_summed_totals
from polytorch.data.schema import Column
from polytorch.data.settings import ReadSettings
from polytorch.errors import InputError
lazy from polytorch.data.files.source import FileSource
lazy from polytorch.data.workers import Workers
lazy from polytorch.threads import thread_count


class TextTable(Table):
    def __init__(
        self,
        label: str,
        stream: TextIO,
        reading: ReadSettings,
        wanted: Sequence[str],
        workers: Workers | None,
    ) -> None:
        self.label, self.stream, self.reading, self.workers = label, stream, reading, workers
        self.rank, self.count = (workers.rank, workers.count) if workers else (0, 1)
        self.intake: Intake | None = None
        self.size = 1  # of the text, where workers have to divide it
        if self.count > 1:
            self.size = stream.seek(0, io.SEEK_END)
            stream.seek(0)
        head = streams.read_lines(stream, streams.HEAD_CHARACTERS, label)
        if 10 * head.count("\0") > len(head):
            raise InputError(f"{label} is not text as it stands; set `encoding`, perhaps to utf-16")
        lines = list(io.StringIO(head))
        self.layout = layout = find_layout(lines, label, reading, wanted)
        self.width, self.names, self.separator = layout.width, layout.names, layout.separator
        self.index, self.blank_columns = layout.index, layout.fields - layout.width
        body = lines[layout.first_line - 1 :]
        records = split(body, layout.separator, layout.first_line)
        rows = [row for row in records if any(row.cells) and not layout.is_comment(row)]
        self.head, self.first_row = "".join(body), rows[0] if rows else None
        rows = rows[: len(rows) - (reading.footer or 0)]
        samples = [[cells[each] for _, cells in rows if each < len(cells)] for each in range(self.width)]
        self.filled = [len(sample) - sample.count("") for sample in samples]
        self.speller = Speller(connect(threads=1), samples, reading, layout.separator)

    def kind(self, position: int) -> Kind | None:
        return self.speller.kind(position)

    def starts_empty(self, position: int) -> bool:
        return not self.speller.samples[position]

    def mostly_blank(self, position: int, beside: int) -> bool:
        return 2 * self.filled[position] < self.filled[beside]

    def sample(self, position: int) -> np.ndarray:
        return self.speller.sample(position)

    def spelled(self, position: int, column: Column) -> Column:
        return self.speller.spelled(position, column)

    def read_ahead(self, selection: ChosenColumns, stop: Callable[[], bool]) -> None:
        self._intake(selection).take_until(stop)

    def source(self, selection: ChosenColumns) -> FileSource:
        intake = self._intake(selection)
        intake.take_rest(thread_count())
        parts = self.workers.gather(intake.totals) if self.workers else [intake.totals]
        if selection.training and not self.reading.fits_totals and self.first_row:
            if not (self.reading.totals and names_a_total(self.first_row)):
                refuse_labelled_first(self.first_row, self.speller.samples, self.label)
            refuse_summed_totals(parts, self.reading.footer, self.label)
        spill, lines, first = intake.spill, intake.lines, sum(part.rows for part in parts[: self.rank])
        return FileSource(
            selection,
            sum(part.rows for part in parts),
            lambda start, stop: spill.read(start - first, stop - first),
            lambda position: lines.locate(position - first),
            range(first, first + spill.rows),
        )

    def _intake(self, selection: ChosenColumns) -> Intake:
        if self.intake is None:
            self.intake = Intake(Parser(self.label, self.layout, self.speller, selection), self._own_blocks())
        return self.intake

    def _own_blocks(self) -> Iterator[streams.TextBlock]:
        """This worker's stretch of the text. What comes before is skimmed, to count lines and quotes."""
        footer, offset = self.reading.footer or 0, 0
        for block in streams.blocks(self.stream, self.head, self.layout.first_line, footer, self.label):
            owner = min((offset + len(block.data) // 2) * self.count // self.size, self.count - 1)
            if owner > self.rank:
                return
            if owner == self.rank:
                yield block
            offset += len(block.data)
