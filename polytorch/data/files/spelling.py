"""How one text column writes its values, and the SQL that reads them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polytorch.data.columns import GARBLED, ISO_DATE, SET_ENCODING, Kind, Zoned, kind_of, mixed_zones
from polytorch.data.files.cells import MOMENT, NUMBERS, SPACES, THOUSANDS, is_number
from polytorch.data.files.database import literal, literals
from polytorch.data.schema import Column
from polytorch.errors import InputError

DURATION = r"\d{2,6}:[0-5]\d:[0-5]\d(\.\d+)?"  # past what a clock shows
ZONE = ":[0-9.]+ ?[-+A-Za-z]"  # whatever follows the time in ISO 8601
UNDERSCORED, THREE_DECIMALS = re.compile(rb"_(?<=\d_)\d"), re.compile(rb"\.\d{3}(?![\d.])")
DOUBTFUL_YEAR = 2050  # from here on, spreadsheets and C disagree on the century of two digits
ANTIQUITY = int(np.datetime64("1000-01-01", "us").astype(np.int64))


@dataclass(frozen=True)
class Spelling:
    """How one column writes its values."""

    kind: Kind
    decimal: str = "."
    formats: tuple[str, ...] = ()  # for dates, none means ISO 8601
    zoned: bool = False  # dates with a time zone, which no column mixes with those without
    first_year: int | None = None  # that two digits can stand for, if the user has said
    # What the sample left open. A later cell that it makes a difference to cannot be read.
    rivals: tuple[Spelling, ...] = ()  # other orders of day, month and year
    open_marks: str = ""  # those that may be decimal or separate thousands

    def quick_sql(self, cell: str, markers: Sequence[str]) -> str:
        """Like `sql` and much faster, but NULL also for padding, thousands and most markers."""
        if self.kind != "number":
            missing = f"{cell} IS NULL OR list_contains({literals(markers)}, {cell})"
            return f"CASE WHEN {missing} THEN 'NaN'::DOUBLE ELSE {self._microseconds(cell)} END"
        pointed = cell if self.decimal == "." else f"replace(replace({cell}, '.', '?'), ',', '.')"
        return f"TRY_CAST(coalesce({pointed}, 'NaN') AS DOUBLE)"

    def misreads(self, data: bytes) -> bool:
        """Whether `quick_sql` might on this text: it takes 1_1 for 11, and any point for a decimal one."""
        if "." in self.open_marks and b"." in data and THREE_DECIMALS.search(data):
            return True
        return b"_" in data and UNDERSCORED.search(data) is not None

    def sql(self, cell: str, markers: Sequence[str]) -> str:
        """A double that is NaN where the cell is missing and NULL where it cannot be read."""
        bare = f"trim({cell}, {literal(SPACES + chr(9))})"
        missing = f"{cell} IS NULL OR list_contains({literals(markers)}, lower({bare}))"
        if self.kind != "number":
            return f"CASE WHEN {missing} THEN 'NaN'::DOUBLE ELSE {self._microseconds(bare)} END"
        signed = f"replace(lower({bare}), '−', '-')"
        joined = f"regexp_replace({signed}, {literal(THOUSANDS[self.decimal])}, '', 'g')"
        refused = f"contains({cell}, '_')"
        if self.open_marks:
            refused += f" OR regexp_full_match({signed}, {literal(self._two_ways)})"
        quick = f"CASE WHEN {refused} THEN NULL ELSE {self.quick_sql(cell, markers)} END"
        return f"""coalesce({quick}, CASE
            WHEN {missing} THEN 'NaN'::DOUBLE
            WHEN {refused} THEN NULL
            WHEN {signed} IN ('true', 'false') THEN ({signed} = 'true')::DOUBLE
            WHEN regexp_full_match({signed}, {literal(NUMBERS[self.decimal].pattern)})
            THEN TRY_CAST(translate({joined}, ',d', '.e') AS DOUBLE) END)"""

    def _microseconds(self, cell: str) -> str:
        if self.kind == "time":
            clock = f"epoch_us(try_strptime({cell}, {literals(self.formats)})::TIME)"
            is_long = f"regexp_full_match({cell}, {literal(DURATION)})"
            return f"coalesce({clock}, CASE WHEN {is_long} THEN epoch_us(TRY_CAST({cell} AS INTERVAL)) END)"
        if self.formats:
            moment = f"try_strptime({cell}, {literals(self.formats)})"
            if self.first_year and self._has_short_years:
                years = f"{self.first_year} + (year({moment}) + {100 - self.first_year % 100}) % 100"
                moment = f"{moment} + to_years(({years} - year({moment}))::INTEGER)"
        else:
            moment = f"TRY_CAST({cell} AS {'TIMESTAMPTZ' if self.zoned else 'TIMESTAMP'})::TIMESTAMP"
            moment = f"CASE WHEN regexp_matches({cell}, '{ZONE}') = {self.zoned} THEN {moment} END"
        # %Y would take the 24 of 01/02/24 for a year in antiquity.
        value = f"nullif(greatest(epoch_us({moment}), {ANTIQUITY}), {ANTIQUITY})"
        differs = " OR ".join(f"{rival._microseconds(cell)} <> {value}" for rival in self.rivals)
        return f"CASE WHEN {differs} THEN NULL ELSE {value} END" if differs else value

    def typed(self, doubles: np.ndarray) -> np.ndarray:
        """What `sql` gave, in the NumPy type of its kind."""
        if self.kind == "number":
            return doubles
        elapsed = doubles * np.timedelta64(1, "us")
        values = elapsed if self.kind == "time" else np.datetime64(0, "us") + elapsed
        return values.view(Zoned) if self.zoned else values

    def values(self, doubles: np.ndarray, column: Column) -> np.ndarray:
        """`typed`, once the century of the years is beyond doubt."""
        values = self.typed(doubles)
        if self._has_short_years and self.first_year is None:
            _refuse_doubtful_century(values, column)
        return values

    @property
    def _has_short_years(self) -> bool:
        return bool(self.formats) and "%y" in self.formats[0]

    @property
    def order(self) -> list[str]:
        """Of day, month and year, where they are numbers."""
        return re.findall("%([dmy])", self.formats[0].lower())[:3] if self.formats else []

    @property
    def _two_ways(self) -> str:
        return rf"[-+]?[1-9]\d{{0,2}}[{self.open_marks}]\d{{3}}"

    def complaint(self, place: str, name: str, cell: str) -> InputError:
        is_iso = self.kind == "date" and not self.formats and ISO_DATE.match(cell.strip())
        if is_iso and bool(re.search(ZONE, cell)) != self.zoned:
            return mixed_zones(f"{place}, column {name!r}: {cell!r}", not self.zoned)
        if self.rivals and MOMENT.fullmatch(cell.strip()):
            return InputError(
                f"{place}, column {name!r}: the first rows fit two forms of date, which differ on {cell!r}; "
                f"set `date_format` to {self.formats[0]} or {self.rivals[0].formats[0]}"
            )
        if self.open_marks and re.fullmatch(self._two_ways, cell.strip().replace("−", "-")):
            return two_numbers(f"{place}, column {name!r}", cell)
        if (
            self.kind != "date"
            and (long := re.fullmatch(r"(\d+):[0-5]\d", cell.strip()))
            and int(long[1]) > 23
        ):
            return InputError(
                f"{place}, column {name!r}: {cell!r} may be hours and minutes, or minutes and seconds; "
                "write the whole column with all three, as in 25:30:00 or 0:25:30"
            )
        if GARBLED in cell:
            remedy = SET_ENCODING
        elif self.kind != "number":
            remedy = "set `date_format`" if self.kind == "date" else "write it as 18:30:00"
        elif is_number(cell.strip()):
            remedy = f"set `decimal`, which is now {self.decimal!r}"
        elif re.match(r"(\d+|[A-Za-z]{3,9})[-/]\d", cell):
            remedy = "set `date_format` if the column holds dates"
        else:
            remedy = "set `footer` if it is below the table"
        return InputError(
            f"{place}, column {name!r}: {cell[:80]!r} is not a {self.kind}; "
            f"correct it, add it to `missing_values`, or {remedy}"
        )


def two_numbers(place: str, cell: str) -> InputError:
    return InputError(f"{place}: {cell!r} can be read in two ways; set `decimal` to '.' or ','")


def _refuse_doubtful_century(dates: np.ndarray, column: Column) -> None:
    """Two digits are read as 1969 to 2068. A century more or less may suit the other years better."""
    years = np.unique(np.asarray(dates)[~np.isnat(dates)].astype("M8[Y]").astype(int)) + 1970
    if not len(years):
        return
    origin = int(str(column.origin)[:4]) if kind_of(column) == "date" else years[0]
    torn = len(years) > 1 and years[0] + 100 - years[-1] <= np.diff(years).max()
    if torn or years[-1] >= min(DOUBTFUL_YEAR, origin + 80) or years[0] < origin - 60:
        raise InputError(
            f"column {column.name!r} has years of two digits, which need not mean {years[0]} to {years[-1]}; "
            "set `first_year` to the earliest year that they can stand for, such as 1950"
        )
