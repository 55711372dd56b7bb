"""The rows of a text table as they come in: kept, summed, and traceable to their lines."""

import bisect
from array import array
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from polytorch.data.columns import take_logs
from polytorch.data.files import table
from polytorch.data.files.parser import Parsed, Parser
from polytorch.data.files.spill import Spill
from polytorch.data.files.streams import TextBlock, reading_errors
from polytorch.data.files.totals import RunningTotals

MAX_THREADS = 4  # each holds a block several times over
REUSED_BYTES = 30 * 2**20


class Intake:
    """Parses each block once, in order, with only a few in memory at a time."""

    def __init__(self, parser: Parser, blocks: Iterator[TextBlock]) -> None:
        self.parser, self.blocks, self.columns = parser, blocks, parser.selection.columns
        self.spill = Spill(len(self.columns), table.RESIDENT_BYTES)
        self.lines, self.totals = LineNumbers(parser.label), RunningTotals(len(self.columns))
        # Once it has freed this much at once, glibc reuses the blocks' memory instead of mapping it anew.
        bytes(REUSED_BYTES)

    def take_until(self, stop: Callable[[], bool]) -> None:
        with reading_errors(self.parser.label):
            while not stop() and (block := next(self.blocks, None)):
                self._keep(self.parser.parse(block))

    def take_rest(self, threads: int) -> None:
        threads = min(threads, MAX_THREADS)
        with reading_errors(self.parser.label), ThreadPoolExecutor(threads) as pool:
            for pieces in pool.map(self.parser.parse, self.blocks, buffersize=threads):
                self._keep(pieces)
                del pieces  # or they would be held all through the wait for the next

    def _keep(self, pieces: Sequence[Parsed]) -> None:
        for matrix, lines in pieces:
            self.lines.add(self.spill.rows, lines)
            self.totals.add(matrix, lines)  # before the logarithms, which would hide a sum
            take_logs(matrix, self.columns, lambda row: self.lines.locate(self.spill.rows + row))
            self.spill.append(matrix)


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
