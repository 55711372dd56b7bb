"""Parquet files, read in place by ranges of rows, so that each worker decodes only its share."""

import base64
import bisect
import glob
import itertools
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from polytorch.data.columns import Kind, check_zone, take_logs
from polytorch.data.files.arrow import MICROSECONDS, hidden_types
from polytorch.data.files.database import connect, fetch, identifier, literals
from polytorch.data.files.source import FileSource, in_pieces, streamed_rows
from polytorch.data.files.speller import Speller
from polytorch.data.files.spelling import Spelling
from polytorch.data.files.table import ChosenColumns, Table, given_names
from polytorch.data.files.totals import refuse_closing_totals
from polytorch.data.paths import files_at
from polytorch.data.schema import Column
from polytorch.data.settings import ReadSettings
from polytorch.errors import InputError
from polytorch.threads import thread_count

SAMPLE_ROWS = 10_000
KINDS: dict[str, Kind] = {
    r'DOUBLE|FLOAT|BOOLEAN|DECIMAL\(.*\)|INTEGER|UINTEGER|\w+INT|"NULL"': "number",
    r"DATE|TIMESTAMP[\w ]*": "date",
    r"INTERVAL|TIME(_NS)?|DURATION\(.*\)": "time",
}


class ParquetTable(Table):
    """One file, or those in a folder or that match a pattern, in the order of their names."""

    def __init__(self, path: Path, reading: ReadSettings) -> None:
        self.label, self.files = str(path), files_at(path)
        folders = {part for file in self.files for part in file.absolute().parent.parts}
        self.partitioned = any("=" in part for part in folders - set(path.absolute().parts))
        if not self.files:
            raise InputError(f"there is no Parquet file at {path}")
        self.database = connect(thread_count())
        self.database.execute("SET enable_external_file_cache = false")
        counts = self._by_file("num_rows", "parquet_file_metadata")
        schemas = self._by_file("decode(value)", "parquet_kv_metadata", "key = 'ARROW:schema'")
        self.files = list(filter(counts.get, self.files)) or self.files  # an empty one may have any types
        self.starts = list(itertools.accumulate((int(counts[file]) for file in self.files), initial=0))
        spelled: dict[str, str] = {}  # DuckDB ignores the case of names
        self.parts = [
            {
                spelled.setdefault(field.lower(), field): stored
                for field, stored in self._types(file, schemas[file]).items()
            }
            for file in self.files
        ]
        # Folders called key=value are columns, but only those within the data set.
        outer = [
            part.partition("=")[0] for part in path.absolute().parts if re.fullmatch(r".+=[^*?[]*", part)
        ]
        self.fields = [field for field in spelled.values() if not (self.partitioned and field in outer)]
        if self.partitioned and outer:
            self._refuse_hidden(outer)
        self.cells, self.width = list(map(identifier, self.fields)), len(self.fields)
        self.names = given_names(reading.names, self.width, self.label) or self.fields
        self._find_index()
        # A file with no values in a column may call it numbers, so any other type comes first.
        self.types = [
            min(
                (part[field] for part in self.parts if field in part),
                key=lambda each: _kind(each) == "number",
            )
            for field in self.fields
        ]
        texts: list[Any] = [self._head(at, cell, "VARCHAR") for at, cell in enumerate(self.cells)]
        self.speller = Speller(self.database, texts, reading)

    def kind(self, position: int) -> Kind | None:
        stored = self.types[position]
        return self.speller.kind(position) if stored == "VARCHAR" else _kind(stored)

    def sample(self, position: int) -> np.ndarray:
        if self.types[position] == "VARCHAR":
            return self.speller.sample(position)
        if self.types[position] in ("BIGINT", "UBIGINT"):
            return self._head(position, self.cells[position], self.types[position])
        if self.kind(position) in ("number", None):
            return np.empty(0)
        spelling, expression = self._reader(position, Column(""), self.types[position])
        return spelling.typed(self._head(position, expression, self.types[position]))

    def spelled(self, position: int, column: Column) -> Column:
        if self.types[position] == "VARCHAR":
            return self.speller.spelled(position, column)
        return super().spelled(position, column)

    def source(self, selection: ChosenColumns) -> FileSource:
        reader, positions = cache(self._reader), selection.positions
        readers = [
            [
                reader(at, column, part.get(self.fields[at], self.types[at]))
                for at, column in zip(positions, selection.columns, strict=True)
            ]
            for part in self.parts
        ]

        def piece(start: int, stop: int) -> np.ndarray:
            spellings, expressions = zip(*readers[self._file_at(start)], strict=True)
            columns = self._fetch(expressions, self._range(start, stop))
            for index, values in enumerate(columns):
                if np.ma.is_masked(values):
                    row = start + int(np.ma.getmaskarray(values).argmax())
                    [[cell]] = self._fetch([self.cells[positions[index]]], self._range(row, row + 1))
                    raise spellings[index].complaint(self._locate(row), selection.columns[index].name, cell)
                if spellings[index].kind == "date" and not np.isnan(values).all():  # to name the file
                    check_zone(selection.columns[index], spellings[index].zoned, f"{self._locate(start)}, ")
            raw = map(Spelling.values, spellings, map(np.asarray, columns), selection.columns, strict=True)
            matrix = selection.encode(raw, stop - start)
            if (
                stop - start == self.starts[-1]
                and selection.training
                and not self.speller.reading.fits_totals
            ):
                refuse_closing_totals(matrix, self._last_texts(), self._locate)
            return take_logs(matrix, selection.columns, lambda row: self._locate(start + row))

        step = streamed_rows(8 * len(positions))
        matrix = in_pieces(piece, sorted({*self.starts, *range(0, self.starts[-1], step)}), len(positions))
        return FileSource(selection, self.starts[-1], matrix, self._locate)

    def _find_index(self) -> None:
        notes = self._by_file("decode(value)", "parquet_kv_metadata", "key = 'pandas'")
        with suppress(ValueError, TypeError, KeyError):  # the note is missing, or not as pandas writes it
            levels = json.loads(notes[self.files[0]])["index_columns"]
            self.index = [at for at, field in enumerate(self.fields) if field in levels]
            self.unstored_index = next(
                (str(each["name"] or "") for each in levels if isinstance(each, dict)), ""
            )

    def _refuse_hidden(self, keys: Sequence[str]) -> None:
        """A folder's value hides a stored column of the same name, which is harmless if that is constant."""
        scan = f"FROM read_parquet({_paths(self.files)}, hive_partitioning = false, union_by_name = true)"
        for name in self._fetch(["column_name"], f"FROM (DESCRIBE {scan})")[0]:
            if name in keys and self._fetch([f"count(DISTINCT {identifier(name)})"], scan)[0][0] > 1:
                raise InputError(
                    f"the folder {name}=... above {self.label} hides its column {name!r}; rename it"
                )

    def _by_file(self, expression: str, function: str, condition: str = "true") -> dict[Path, Any]:
        """A value from each file's footer, or None."""
        rest = f"FROM {function}({_paths(self.files)}) WHERE {condition}"
        names, values = self._fetch(["file_name", expression], rest)
        found = {Path(name).resolve(): value for name, value in zip(names, values, strict=True)}
        return {file: found.get(file.resolve()) for file in self.files}

    def _types(self, file: Path, schema: str | None) -> dict[str, str]:
        """By the name of the column. Each file is read by its own, as the parts of a set can differ."""
        described = self._fetch(["column_name", "column_type"], f"FROM (DESCRIBE FROM {self._scan([file])})")
        types = dict(zip(*described, strict=True))
        if schema and "BIGINT" in types.values():
            hidden = hidden_types(base64.b64decode(schema))
            types |= {name: each for name, each in hidden.items() if types.get(name) == "BIGINT"}
        return types

    def _reader(self, position: int, column: Column, stored: str) -> tuple[Spelling, str]:
        """How to read a column of this type, and the SQL that does: see `Spelling.sql`."""
        cell = self.cells[position]
        if stored == "VARCHAR":
            spelling = self.speller.spelling(position, column)
            return spelling, spelling.sql(cell, self.speller.markers)
        if (kind := _kind(stored)) is None:
            raise InputError(f"column {column.name!r} of {self.label} holds {stored}, not numbers")
        value = {"number": cell, "date": f"epoch_us({cell}::TIMESTAMP)", "time": f"epoch_us({cell})"}[kind]
        if stored in MICROSECONDS:
            value = f"({cell}::DOUBLE * {MICROSECONDS[stored]})"
        # A marker such as -99.9 matches a float32 only in that precision.
        value = f"coalesce({value}::{'FLOAT' if stored == 'FLOAT' else 'DOUBLE'}, 'NaN')"
        return Spelling(kind, zoned="TIME ZONE" in stored or "TIMESTAMPTZ" in stored), value

    def _head(self, position: int, expression: str, stored: str) -> np.ndarray:
        """From the files in which the column has this type."""
        field, pairs = self.fields[position], zip(self.files, self.parts, strict=True)
        files = [file for file, part in pairs if part.get(field) == stored]
        if not files:
            return np.empty(0)
        scan = self._scan(files, "union_by_name = true")
        return self._fetch(
            [expression], f"FROM {scan} WHERE {self.cells[position]} IS NOT NULL LIMIT {SAMPLE_ROWS}"
        )[0]

    def _last_texts(self) -> list[list[str]]:
        """The last cells of each column of text, in a table of one file."""
        pairs = zip(self.cells, self.types, strict=True)
        cells = [f"coalesce({cell}, '')" for cell, stored in pairs if stored == "VARCHAR"]
        last = self._range(max(self.starts[-1] - SAMPLE_ROWS, 0), self.starts[-1])
        return [column.tolist() for column in self._fetch(cells, last)] if cells else []

    def _scan(self, files: Sequence[Path], *options: str) -> str:
        arguments = [_paths(files), f"hive_partitioning = {self.partitioned}", *options]
        return f"read_parquet({', '.join(arguments)})"

    def _range(self, start: int, stop: int) -> str:
        """The rows at these positions, which lie in one file."""
        index = self._file_at(start)
        first, last = start - self.starts[index], stop - 1 - self.starts[index]
        scan = self._scan([self.files[index]], "file_row_number = true")
        return f"FROM {scan} WHERE file_row_number BETWEEN {first} AND {last}"

    def _file_at(self, position: int) -> int:
        return bisect.bisect_right(self.starts, position) - 1

    def _locate(self, position: int) -> str:
        index = self._file_at(position)
        return f"row {position - self.starts[index]} of {self.files[index]}"

    def _fetch(self, expressions: Sequence[str], rest: str) -> list[np.ndarray]:
        try:
            return fetch(self.database, expressions, rest)
        except duckdb.BinderException as error:
            cause = f"its files may differ in their columns ({str(error).splitlines()[0]})"
        except duckdb.Error as error:
            cause = str(error).splitlines()[0]
        raise InputError(f"cannot read {self.label} as Parquet: {cause}")


@cache
def _kind(stored: str) -> Kind | None:
    return next((kind for pattern, kind in KINDS.items() if re.fullmatch(pattern, stored)), None)


def _paths(files: Sequence[Path]) -> str:
    return literals([glob.escape(str(file.absolute())) for file in files])
