"""Text tables, parsed once, by several threads, a block of lines at a time."""

import bisect
import io
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TextIO

import numpy as np

from polytorch.data.columns import Kind
from polytorch.data.files import streams
from polytorch.data.files.cells import Speller
from polytorch.data.files.database import connect
from polytorch.data.files.layout import find_layout
from polytorch.data.files.parser import Parsed, Parser
from polytorch.data.files.records import is_comment, split
from polytorch.data.files.spill import Spill
from polytorch.data.files.table import RESIDENT_BYTES, FileSource, Selection, Table
from polytorch.data.files.totals import RunningTotals, refuse_labelled_first, refuse_summed_totals
from polytorch.data.schema import Column
from polytorch.data.settings import ReadSettings
from polytorch.data.workers import Workers
from polytorch.errors import InputError
from polytorch.threads import thread_count

MAX_THREADS = 4  # each holds a block several times over


class TextTable(Table):
    def __init__(
        self, label: str, stream: TextIO, reading: ReadSettings, wanted: Sequence[str], workers: Workers
    ) -> None:
        self.label, self.stream, self.reading, self.workers = label, stream, reading, workers
        self.size = 1  # of the text, where workers have to divide it
        if workers.count > 1:
            self.size = stream.seek(0, io.SEEK_END)
            stream.seek(0)
        head = streams.read_lines(stream, streams.HEAD_CHARACTERS, label)
        if 10 * head.count("\0") > len(head):
            raise InputError(f"{label} is not text as it stands; set `encoding`, perhaps to utf-16")
        lines = list(io.StringIO(head))
        self.layout = layout = find_layout(lines, label, reading, wanted)
        self.width, self.names = layout.width, layout.names
        body = lines[layout.first_line - 1 :]
        records = split(body, layout.separator, layout.first_line)
        rows = [
            row
            for row in records
            if any(row.cells) and not is_comment(row, layout.fields, layout.hash_labels)
        ]
        self.head, self.first_row = "".join(body), rows[0] if rows else None
        rows = rows[: len(rows) - (reading.footer or 0)]
        samples = [[cells[each] for _, cells in rows if each < len(cells)] for each in range(self.width)]
        self.speller = Speller(connect(), samples, reading, points_may_group=layout.separator == ";")

    def kind(self, position: int) -> Kind | None:
        return self.speller.kind(position)

    def starts_empty(self, position: int) -> bool:
        return not self.speller.samples[position]

    def sample(self, position: int) -> np.ndarray:
        return self.speller.moments(position)

    def spelled(self, position: int, column: Column) -> Column:
        return self.speller.spelled(position, column)

    def source(self, selection: Selection) -> FileSource:
        spill, lines = Spill(len(selection.columns), RESIDENT_BYTES), LineNumbers(self.label)
        totals = RunningTotals(len(selection.columns))
        for parsed in self._parse(Parser(self.label, self.layout, self.speller, selection)):
            lines.add(spill.rows, parsed.lines)
            spill.append(parsed.matrix)
            totals.add(parsed.matrix.numpy(), parsed.lines)
        parts = self.workers.gather(totals)
        if selection.training and self.reading.footer != 0 and self.first_row:
            refuse_labelled_first(self.first_row, self.speller.samples, self.label)
            refuse_summed_totals(parts, self.reading.footer, self.label)
        counts = [part.rows for part in parts]
        first = sum(counts[: self.workers.rank])
        return FileSource(
            selection,
            sum(counts),
            lambda start, stop: spill.read(start - first, stop - first),
            lambda position: lines.locate(position - first),
            range(first, first + spill.rows),
        )

    def _own_blocks(self) -> Iterator[streams.Block]:
        """This worker's stretch of the text. What comes before is skimmed, to count lines and quotes."""
        workers, footer, offset = self.workers, self.reading.footer or 0, 0
        for block in streams.blocks(self.stream, self.head, self.layout.first_line, footer, self.label):
            owner = min((offset + len(block.data) // 2) * workers.count // self.size, workers.count - 1)
            if owner > workers.rank:
                return
            if owner == workers.rank:
                yield block
            offset += len(block.data)

    def _parse(self, parser: Parser) -> Iterator[Parsed]:
        """The blocks in order, with only a few in memory at once."""
        threads = min(thread_count(), MAX_THREADS)
        pending: deque[Future[list[Parsed]]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for block in self._own_blocks():
                pending.append(pool.submit(parser.parse, block))
                if len(pending) > threads:
                    yield from pending.popleft().result()
            for future in pending:
                yield from future.result()


class LineNumbers:
    """The line of each row, stored as the places where rows stop being consecutive lines."""

    def __init__(self, label: str) -> None:
        self.label, self.positions, self.lines = label, array("q"), array("q")

    def add(self, position: int, lines: Sequence[int]) -> None:
        jumps = [0] if isinstance(lines, range) else np.flatnonzero(np.diff(lines, prepend=-1) != 1).tolist()
        self.positions.extend(position + jump for jump in jumps)
        self.lines.extend(lines[jump] for jump in jumps)

    def locate(self, position: int) -> str:
        run = bisect.bisect_right(self.positions, position) - 1
        return f"line {self.lines[run] + position - self.positions[run]} of {self.label}"
