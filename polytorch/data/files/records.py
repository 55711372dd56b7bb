"""Lines of text as records of cells, and which of them are comments."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from polytorch.data.files.cells import is_value

SPACE = " "  # stands for any run of white space


class Record(NamedTuple):
    line: int  # where it starts, counted from 1
    cells: list[str]

    @property
    def filled(self) -> int:
        """How many cells there are, up to the last that is not empty."""
        return next((len(self.cells) - back for back, cell in enumerate(self.cells[::-1]) if cell), 0)

    def starts_with(self, text: str) -> bool:
        return bool(self.cells) and self.cells[0].startswith(text)


def split(lines: Iterable[str], separator: str, first_line: int) -> Iterator[Record]:
    """The records in `lines`. A comment with a lone quote is one cell, so that the quote opens nothing."""

    taken: list[str] = []

    def prepared() -> Iterator[str]:
        for line in lines:
            if line.startswith("# ") and not taken and (separator == SPACE or line.count('"') % 2):
                line = '"' + line.rstrip("\n").replace('"', '""') + '"\n'
            taken.append(line.replace("\t", SPACE).strip() + "\n" if separator == SPACE else line)
            yield taken[-1]

    try:
        for cells in csv.reader(prepared(), delimiter=separator, skipinitialspace=True):
            if len(taken) > 1:  # a stray quote would swallow rows, so a record of several lines must be exact
                next(csv.reader(taken, delimiter=separator, skipinitialspace=True, strict=True))
                if _are_rows(taken, separator, len(cells)):
                    break
            yield Record(first_line, list(map(str.strip, cells)))
            first_line += len(taken)
            taken.clear()
    except csv.Error:
        raise csv.Error(f"line {first_line} has a quote that is not closed, or a huge cell") from None
    if taken:
        raise csv.Error(
            f"line {first_line} has a quote that joins the rows up to line {first_line + len(taken) - 1} "
            "into one cell; remove both quotes, or write out what a ditto mark stands for"
        )


def comment_cells(comment: str, separator: str) -> list[str]:
    """What a comment would hold as a row. In prose, a quote may never close."""
    try:
        return next(split([comment.lstrip("# ")], separator, 1)).cells
    except csv.Error:
        return []


def _are_rows(lines: Sequence[str], separator: str, fields: int) -> bool:
    """Whether each line would be a whole row if its quotes were plain characters."""
    rows = (line.split(None if separator == SPACE else separator) for line in lines if line.strip())
    return all(len(cells) == fields and any(is_value(cell.strip()) for cell in cells) for cells in rows)


def resembles_row(record: Record, fields: int) -> bool:
    """Whether a line that starts with # could be a row with a label such as `# 3`, or one cut short."""
    first, *rest = record.cells
    return len(rest) < fields > 1 and (any(map(is_value, rest)) or re.fullmatch(r"#\d+", first) is not None)


def is_comment(record: Record, fields: int, hash_labels: bool) -> bool:
    """A line that starts with #, unless it is a whole row whose first cell does, such as #N/A or #12."""
    if not record.starts_with("#") or (hash_labels and resembles_row(record, fields)):
        return False
    return len(record.cells) != fields or record.starts_with("# ") or record.cells[0] == "#" * fields
