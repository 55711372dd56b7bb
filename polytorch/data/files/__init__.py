"""Files as sources. Each format is a `Table`; `selection` decides which of its columns are read, and how.

Text is parsed without torch, so that a command can begin on its file while torch is still loading.
"""

import glob
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from polytorch.data.files.selection import select_for_prediction, select_for_training
from polytorch.data.files.streams import open_text, reading_errors
from polytorch.data.files.table import ChosenColumns, Table
from polytorch.data.files.text import TextTable
from polytorch.data.paths import PARQUET
from polytorch.data.schema import Schema
from polytorch.data.settings import DataSettings, ReadSettings
from polytorch.errors import InputError
lazy from polytorch.data.files.npy import NpyTable
lazy from polytorch.data.files.parquet import ParquetTable
lazy from polytorch.data.files.workbook import open_sheet
lazy from polytorch.data.source import Source
lazy from polytorch.data.workers import Workers

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


@dataclass(frozen=True)
class TrainingFile:
    """An open file whose columns are chosen."""

    table: Table
    selection: ChosenColumns
    shared: bool  # by several workers, each of which may read only its own share
    keep_nines: bool

    @contextmanager
    def reading_ahead(self) -> Iterator[Future[None]]:
        """Have one more thread start on the rows, for as long as the caller is busy with something else."""
        stop = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(self.table.read_ahead, self.selection, stop.is_set)
            try:
                yield reading
            finally:
                stop.set()
        reading.result()

    def source(self) -> Source:
        source = self.table.source(self.selection)
        if source.span == 0:
            raise InputError(f"{self.table.label} has no rows")
        source.may_hold_markers = not self.keep_nines
        if not self.shared:
            source.keep_if_small()
        return source


@contextmanager
def open_file(settings: DataSettings, workers: Workers | None = None) -> Iterator[TrainingFile]:
    wanted = [*settings.target, *settings.inputs]
    with _open_table(Path(str(settings.path)), settings, wanted, workers) as table:
        for key in () if isinstance(table, TextTable) else ("skip", "footer", "totals"):
            if getattr(settings, key):
                raise InputError(f"`{key}` leaves out rows of text and workbooks only, not of {table.label}")
        shared = bool(workers and workers.count > 1)
        yield TrainingFile(table, select_for_training(table, settings), shared, settings.keep_nines)


def open_inputs(
    path: str | Path, schema: Schema, reading: ReadSettings | None = None, weighted: bool = False
) -> Source:
    """The rows of a file to predict for, one for each of its rows. Their `y` has no columns.

    With `weighted`, they bring their weights if the fit had any.
    """
    reading = reading or ReadSettings()
    reading = reading.model_copy(update={"missing_values": (*schema.missing_values, *reading.missing_values)})
    with _open_table(Path(path), reading, [column.name for column in schema.inputs]) as table:
        source = table.source(select_for_prediction(table, schema, reading, weighted))
        source.keep_if_small()
    return source


@contextmanager
def _open_table(
    path: Path, reading: ReadSettings, wanted: list[str], workers: Workers | None = None
) -> Iterator[Table]:
    """`wanted` are the names that the caller will ask for. They help to find the header and the sheet."""
    path = path.expanduser()
    suffix = path.suffix.lower()
    with ExitStack() as open_files:
        with reading_errors(str(path)):
            if path.is_dir() or suffix in PARQUET or (glob.has_magic(str(path)) and not path.exists()):
                table: Table = ParquetTable(path, reading)
            elif suffix == ".npy":
                table = NpyTable(path, reading)
            elif suffix in WORKBOOKS:
                table = open_sheet(path, reading, wanted, workers)
            else:
                stream = open_files.enter_context(open_text(path, reading.encoding))
                table = TextTable(str(path), stream, reading, wanted, workers)
        yield table
