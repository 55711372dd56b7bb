"""Files as sources. Each format is a `Table`; `selection` decides which of its columns are read, and how."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from polytorch.data.files.npy import NpyTable
from polytorch.data.files.parquet import ParquetTable
from polytorch.data.files.selection import select_for_prediction, select_for_training
from polytorch.data.files.streams import open_text, reading_errors
from polytorch.data.files.table import Table
from polytorch.data.files.text import TextTable
from polytorch.data.files.workbook import open_sheet
from polytorch.data.paths import PARQUET
from polytorch.data.schema import Schema
from polytorch.data.settings import DataSettings, ReadSettings
from polytorch.data.source import Source
from polytorch.data.workers import Workers
from polytorch.errors import InputError

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def open_file(settings: DataSettings, workers: Workers | None = None) -> Source:
    """The training rows in `settings.path`. Each of several workers may read only its own share of them."""
    wanted, workers = [*settings.target, *settings.inputs], workers or Workers()
    with _open_table(Path(str(settings.path)), settings, wanted, workers) as table:
        source = table.source(select_for_training(table, settings))
        if workers.count == 1:
            source.keep_if_small()
    if source.span == 0:
        raise InputError(f"{settings.path} has no rows")
    return source


def open_inputs(path: str | Path, schema: Schema, reading: ReadSettings | None = None) -> Source:
    """The rows of a file to predict for, one for each of its rows. Their `y` has no columns."""
    reading = reading or ReadSettings()
    reading = reading.model_copy(update={"missing_values": (*schema.missing_values, *reading.missing_values)})
    with _open_table(Path(path), reading, [column.name for column in schema.inputs], Workers()) as table:
        source = table.source(select_for_prediction(table, schema, reading))
        source.keep_if_small()
    return source


@contextmanager
def _open_table(path: Path, reading: ReadSettings, wanted: list[str], workers: Workers) -> Iterator[Table]:
    """`wanted` are the names that the caller will ask for. They help to find the header and the sheet."""
    path = path.expanduser()
    suffix = path.suffix.lower()
    with reading_errors(str(path)):
        if path.is_dir() or suffix in PARQUET or (glob.has_magic(str(path)) and not path.exists()):
            yield ParquetTable(path, reading)
        elif suffix == ".npy":
            yield NpyTable(path, reading)
        elif suffix in WORKBOOKS:
            sheet = open_sheet(path, reading, wanted)
            yield TextTable(str(path), sheet, reading.model_copy(update={"separator": ","}), wanted, workers)
        else:
            with open_text(path, reading.encoding) as stream:
                yield TextTable(str(path), stream, reading, wanted, workers)
