"""A text file as blocks of whole lines, however it is compressed or encoded."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from polytorch.errors import InputError

HEAD_CHARACTERS = 2**20
BLOCK_CHARACTERS = 2**22
PIECE_CHARACTERS = 2**18
TAIL_LINES = 40  # room for totals and the notes below them
MAX_LINE = 2**21
MAX_QUOTED_LINES = 1000
READING_ERRORS = (OSError, EOFError, UnicodeError, csv.Error, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@dataclass(frozen=True)
class TextBlock:
    data: bytes  # UTF-8
    first_line: int
    lines: int
    last: bool = False

    def pieces(self, label: str) -> Iterator[TextBlock]:
        stream, line = io.StringIO(self.data.decode()), self.first_line
        while text := read_lines(stream, PIECE_CHARACTERS, label):
            yield (piece := _block(text, line))
            line += piece.lines


def _open_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/", name)]
        if len(members) != 1:
            raise InputError(f"{path} holds {len(members)} files; unpack the one with the table")
        return archive.open(members[0])


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
}


def open_text(path: Path, encoding: str) -> TextIO:
    """Bytes that do not decode are replaced: they matter only in a used column, which then reports them."""
    if path.suffix.lower() == ".zst":
        raise InputError(f"{path} is compressed with Zstandard; unpack it, or use gzip, bzip2, xz or zip")
    opener = OPENERS.get(path.suffix.lower(), lambda path: path.open("rb"))
    return io.TextIOWrapper(opener(path), encoding, errors="replace")


@contextmanager
def reading_errors(label: str) -> Iterator[None]:
    try:
        yield
    except READING_ERRORS as error:
        raise InputError(f"cannot read {label}: {getattr(error, 'strerror', None) or error}") from None


def read_lines(stream: TextIO, characters: int, label: str) -> str:
    """About this many characters, up to the end of a line that is not within quotes."""
    text, end = stream.read(characters), stream.readline(MAX_LINE)
    if len(end) == MAX_LINE:
        raise InputError(f"{label} has a line of over {MAX_LINE:,} characters, so it is not a table")
    text += end
    quotes = text.count('"') if '"' in text else 0
    for _ in range(MAX_QUOTED_LINES):
        if quotes % 2 == 0 or not (end := stream.readline(MAX_LINE)):
            break
        text += end
        quotes += end.count('"')
    return text if text.endswith("\n") or not text else text + "\n"


def blocks(stream: TextIO, text: str, first_line: int, footer: int, label: str) -> Iterator[TextBlock]:
    """`text` and then the rest of `stream`. The last block is short, but holds the footer and some rows."""
    while following := read_lines(stream, BLOCK_CHARACTERS, label):
        if len(following) < BLOCK_CHARACTERS:  # the end of the file
            text += following
            break
        yield (block := _block(text, first_line))
        text, first_line = following, first_line + block.lines
    cut = len(text.rstrip(' \t\n,;|"'))
    for taken in range(2 * footer + TAIL_LINES + MAX_QUOTED_LINES):
        cut = max(text.rfind("\n", 0, cut), 0)
        if cut == 0 or (taken >= 2 * footer + TAIL_LINES and text.count('"', cut) % 2 == 0):
            break
    if cut:
        yield (block := _block(text[: cut + 1], first_line))
        text, first_line = text[cut + 1 :], first_line + block.lines
    yield TextBlock(text.encode(), first_line, text.count("\n"), last=True)


def _block(text: str, first_line: int) -> TextBlock:
    data = text.encode()
    lines = np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))  # several times faster than count()
    return TextBlock(data, first_line, int(lines))
