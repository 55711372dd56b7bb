"""How the cells of a text column spell numbers, dates and missing values, and the SQL that reads them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import duckdb
import numpy as np

from polytorch.data.columns import GARBLED, SET_ENCODING, Kind, kind_of
from polytorch.data.files.database import fetch, literal, literals
from polytorch.data.schema import Column
from polytorch.data.settings import ReadSettings
from polytorch.errors import InputError

MARKERS = ("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "?", ".", r"\n")
SPACES = " \u00a0\u202f"
THOUSANDS = {".": f"[,'{SPACES}]", ",": f"[.'{SPACES}]"}  # by decimal mark
GROUPED = {
    mark: rf"[-+]?[1-9]\d{{0,2}}({between}\d{{3}})+([{mark}]\d*)?" for mark, between in THOUSANDS.items()
}
NUMBERS = {
    mark: re.compile(
        rf"[-+]?((\d+[{mark}]?\d*|[{mark}]\d+)([ed][-+]?\d+)?|inf(inity)?)|true|false|{grouped}", re.I
    )
    for mark, grouped in GROUPED.items()
}
# An amount such as $12, (3.5), 4- or 7 kg is not read, but neither is its column passed over as text.
AMOUNT = re.compile(r"[-+(<>$€£¥ ]{0,3}\d([\d.,]*\d)? ?[^\d\s.]{0,5}")
MOMENT = re.compile(
    r"\d{1,4}([-/.:])\d{1,2}(\1\d{1,4}([ T:.].*)?| ?[AP]M)?|.{0,3}[A-Za-z]{3,9}[-. ]+\d[-\d,:. ]+"
)

DAYS = [f"%d{mark}%m{mark}{year}" for mark in "/-." for year in ("%Y", "%y")]
DAYS += [f"%m{mark}%d{mark}{year}" for mark in "/-" for year in ("%Y", "%y")]
DAYS += ["%Y/%m/%d", "%Y.%m.%d", "%Y-%m", "%d-%b-%Y", "%d-%b-%y", "%Y-%m-%d", "%y-%m-%d", "%y/%m/%d"]
DAYS += [
    form.replace("%b", month)
    for form in ("%d %b %Y", "%b %d, %Y", "%b %d %Y", "%b %Y")
    for month in ("%b", "%B")
]
TIMES = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%H.%M.%S", "%I:%M:%S %p", "%I:%M %p")
DOUBTFUL_YEAR = 2050  # from here on, spreadsheets and C disagree on the century of two digits
ANTIQUITY = int(np.datetime64("1000-01-01", "us").astype(np.int64))


@dataclass(frozen=True)
class Spelling:
    """How one column writes its values."""

    kind: Kind
    decimal: str = "."
    formats: tuple[str, ...] = ()  # for dates, none means ISO 8601
    first_year: int | None = None  # that two digits can stand for, if the user has said

    def quick_sql(self, cell: str, markers: Sequence[str]) -> str:
        """Like `sql` and much faster, but NULL also for padding, thousands and most markers. 1_1 is 11."""
        if self.kind != "number":
            missing = f"{cell} IS NULL OR list_contains({literals(markers)}, {cell})"
            return f"CASE WHEN {missing} THEN 'NaN'::DOUBLE ELSE {self._microseconds(cell)} END"
        pointed = cell if self.decimal == "." else f"replace(replace({cell}, '.', '?'), ',', '.')"
        return f"TRY_CAST(coalesce({pointed}, 'NaN') AS DOUBLE)"

    def sql(self, cell: str, markers: Sequence[str]) -> str:
        """A double that is NaN where the cell is missing and NULL where it cannot be read."""
        bare = f"trim({cell}, {literal(SPACES + chr(9))})"
        missing = f"{cell} IS NULL OR list_contains({literals(markers)}, lower({bare}))"
        if self.kind != "number":
            return f"CASE WHEN {missing} THEN 'NaN'::DOUBLE ELSE {self._microseconds(bare)} END"
        signed = f"replace(lower({bare}), '−', '-')"
        joined = f"regexp_replace({signed}, {literal(THOUSANDS[self.decimal])}, '', 'g')"
        quick = f"CASE WHEN contains({cell}, '_') THEN NULL ELSE {self.quick_sql(cell, markers)} END"
        return f"""coalesce({quick}, CASE
            WHEN {missing} THEN 'NaN'::DOUBLE
            WHEN {signed} IN ('true', 'false') THEN ({signed} = 'true')::DOUBLE
            WHEN regexp_full_match({signed}, {literal(NUMBERS[self.decimal].pattern)})
            THEN TRY_CAST(translate({joined}, ',d', '.e') AS DOUBLE) END)"""

    def _microseconds(self, cell: str) -> str:
        if self.kind == "time":
            return f"epoch_us(try_strptime({cell}, {literals(self.formats)})::TIME)"
        if self.formats:
            moment = f"try_strptime({cell}, {literals(self.formats)})"
            if self.first_year and self._has_short_years:
                years = f"{self.first_year} + (year({moment}) + {100 - self.first_year % 100}) % 100"
                moment = f"{moment} + to_years(({years} - year({moment}))::INTEGER)"
        else:  # reading a time zone is slow, so only cells that end in one pay for it
            zoned = f"TRY_CAST({cell} AS TIMESTAMPTZ)::TIMESTAMP"
            has_zone = f"regexp_matches({cell}, ':[0-9.]+ ?[-+A-Za-z]')"
            moment = f"CASE WHEN {has_zone} THEN {zoned} ELSE TRY_CAST({cell} AS TIMESTAMP) END"
        # %Y would take the 24 of 01/02/24 for a year in antiquity.
        return f"nullif(greatest(epoch_us({moment}), {ANTIQUITY}), {ANTIQUITY})"

    def typed(self, doubles: np.ndarray) -> np.ndarray:
        """What `sql` gave, in the NumPy type of its kind."""
        if self.kind == "number":
            return doubles
        elapsed = doubles * np.timedelta64(1, "us")
        return elapsed if self.kind == "time" else np.datetime64(0, "us") + elapsed

    def values(self, doubles: np.ndarray, column: Column) -> np.ndarray:
        """`typed`, once the century of the years is beyond doubt."""
        values = self.typed(doubles)
        if self._has_short_years and self.first_year is None:
            _refuse_doubtful_century(values, column)
        return values

    @property
    def _has_short_years(self) -> bool:
        return bool(self.formats) and "%y" in self.formats[0]

    def complaint(self, place: str, name: str, cell: str) -> InputError:
        if GARBLED in cell:
            remedy = SET_ENCODING
        elif self.kind != "number":
            remedy = "set `date_format`" if self.kind == "date" else "write it as 18:30:00"
        elif is_number(cell.strip()):
            remedy = f"set `decimal`, which is now {self.decimal!r}"
        elif re.match(r"\d+[-/]\d", cell):
            remedy = "set `date_format` if the column holds dates"
        else:
            remedy = "set `footer` if it is below the table"
        return InputError(
            f"{place}, column {name!r}: {cell[:80]!r} is not a {self.kind}; "
            f"correct it, add it to `missing_values`, or {remedy}"
        )


ISO = Spelling("date")


def markers(reading: ReadSettings) -> list[str]:
    return [*MARKERS, *(marker.strip().lower() for marker in reading.missing_values)]


def is_number(cell: str) -> bool:
    cell = cell.replace("−", "-")
    return any(pattern.fullmatch(cell) for pattern in NUMBERS.values())


def as_number(cell: str, decimal: str) -> float | None:
    """The number that `cell` spells with this decimal mark, if it does."""
    cell = cell.strip().replace("−", "-").lower()
    if not NUMBERS[decimal].fullmatch(cell) or cell in ("true", "false"):
        return None
    return float(re.sub(THOUSANDS[decimal], "", cell).replace(",", ".").replace("d", "e"))


def is_amount(cell: str) -> bool:
    return AMOUNT.fullmatch(cell) is not None


def is_value(cell: str) -> bool:
    return is_number(cell) or MOMENT.fullmatch(cell) is not None


class Speller:
    """Works out each column's spelling from a sample of its cells, and only once it is asked."""

    def __init__(
        self,
        database: duckdb.DuckDBPyConnection,
        samples: Sequence[Sequence[str]],
        reading: ReadSettings,
        points_may_group: bool = False,
    ) -> None:
        self.database, self.reading, self.points_may_group = database, reading, points_may_group
        self.markers = markers(reading)
        absent = set(self.markers)
        self.samples = [
            [cell for cell in map(str.strip, sample) if cell.lower() not in absent] for sample in samples
        ]
        self._calendars: dict[int, list[tuple[Spelling, np.ndarray]]] = {}

    def kind(self, position: int) -> Kind | None:
        cells = _spread(self.samples[position])
        numbers = sum(map(is_number, cells))
        if (self.reading.date_format or 2 * numbers < len(cells)) and (found := self._readings(position)):
            return found[0][0].kind
        if 2 * numbers < len(cells):
            numbers = sum(is_number(cell) or is_amount(cell) for cell in cells)
        return "number" if cells and 2 * numbers >= len(cells) else None

    def spelling(self, position: int, column: Column) -> Spelling:
        """Where the cells can be read in two ways, the way that `column` was written in training decides."""
        if dates := self._as_trained(position, column):
            return dates
        if self.kind(position) in ("number", None):
            return Spelling("number", self._decimal(position, column) or ".")
        (best, values), *rivals = self._readings(position)
        for rival, others in rivals:
            if len(differing := np.flatnonzero(np.abs(values - others) > 0)):
                raise InputError(
                    f"column {column.name!r}: {self.samples[position][differing[0]]!r} can be read in two "
                    f"ways; set `date_format` to {best.formats[0]} or {rival.formats[0]}"
                )
        return best

    def spelled(self, position: int, column: Column) -> Column:
        """`column`, with the decimal mark or the form of dates that its cells show."""
        spelling = self.spelling(position, column)
        if spelling.kind == "number":
            return replace(column, decimal=self._decimal(position, column))
        return replace(
            column, date_format=next(iter(spelling.formats), None) if spelling.kind == "date" else None
        )

    def _as_trained(self, position: int, column: Column) -> Spelling | None:
        """The dates' earlier spelling, if it reads every cell."""
        if column.date_format and not self.reading.date_format:
            for spelling, values in self._best([_dated(column.date_format)], self.samples[position]):
                if not np.isnan(values).any():
                    return spelling
        return None

    def sample(self, position: int) -> np.ndarray:
        if self.kind(position) in ("number", None):
            cells = self.samples[position]
            whole = all(re.fullmatch(r"[-+]?\d{16,40}", cell) for cell in cells)
            return np.array(list(map(int, cells)) if whole else [], object)
        spelling, values = self._readings(position)[0]
        return spelling.typed(values)

    def _readings(self, position: int) -> list[tuple[Spelling, np.ndarray]]:
        """The spellings of dates and times that read the most cells, if that is half or more."""
        if position not in self._calendars:
            cells, chosen = self.samples[position], self.reading.date_format
            self._calendars[position] = self._best([_dated(chosen)], cells) if chosen else []
            if not self._calendars[position] and any(map(MOMENT.fullmatch, _spread(cells)[:20])):
                usual = [ISO, Spelling("time", formats=TIMES), *([] if chosen else map(_dated, DAYS))]
                likely = [spelling for spelling, _ in self._best(usual, _spread(cells))]
                self._calendars[position] = self._best(likely, cells)
        return self._calendars[position]

    def _best(self, spellings: Sequence[Spelling], cells: Sequence[str]) -> list[tuple[Spelling, np.ndarray]]:
        if not spellings or not cells:
            return []
        spellings = [replace(each, first_year=self.reading.first_year) for each in spellings]
        expressions = [spelling.sql("cell", self.markers) for spelling in spellings]
        lines = literal("\n".join(" ".join(cell.replace("\0", "?").split()) for cell in cells))
        try:
            found = fetch(self.database, expressions, f"FROM unnest(split({lines}, chr(10))) AS sample(cell)")
        except duckdb.InvalidInputException:
            raise InputError(
                f"`date_format` {self.reading.date_format!r} is not a form like %d/%m/%Y"
            ) from None
        most = max(max(map(np.ma.count, found)), len(cells) / 2)
        pairs = zip(spellings, found, strict=True)
        return [(each, np.ma.filled(values, np.nan)) for each, values in pairs if np.ma.count(values) >= most]

    def _decimal(self, position: int, column: Column) -> str | None:
        """The mark that this column's cells bear out or, failing that, the other columns' or training's."""
        own = self.samples[position]
        if mark := self.reading.decimal or _usual_mark(_spread(own)) or _usual_mark(own):
            return mark
        doubtful = next((cell for cell in own if ("," in cell or "." in cell) and is_number(cell)), None)
        if doubtful is None:
            return next(iter(self._marks)) if len(self._marks) == 1 else column.decimal
        foreign = "," in doubtful or self.points_may_group
        if self._marks == {"."}:
            return "."
        if self._marks == {","} and foreign:
            return ","
        if column.decimal or not (self._marks or foreign or _points_may_group(own)):
            return column.decimal or "."
        raise InputError(
            f"column {column.name!r}: {doubtful!r} can be read in two ways; set `decimal` to '.' or ','"
        )

    @cached_property
    def _marks(self) -> set[str]:
        return {mark for sample in self.samples if (mark := _usual_mark(_spread(sample)))}


def _refuse_doubtful_century(dates: np.ndarray, column: Column) -> None:
    """Two digits are read as 1969 to 2068. A century more or less may suit the other years better."""
    years = np.unique(dates[~np.isnat(dates)].astype("M8[Y]").astype(int)) + 1970
    if not len(years):
        return
    origin = int(str(column.origin)[:4]) if kind_of(column) == "date" else years[0]
    torn = len(years) > 1 and years[0] + 100 - years[-1] <= np.diff(years).max()
    if torn or years[-1] >= min(DOUBTFUL_YEAR, origin + 80) or years[0] < origin - 60:
        raise InputError(
            f"column {column.name!r} has years of two digits, which need not mean {years[0]} to {years[-1]}; "
            "set `first_year` to the earliest year that they can stand for, such as 1950"
        )


def _usual_mark(cells: Sequence[str]) -> str | None:
    """The commoner decimal mark among the cells that are numbers with just one of the two."""
    marked = (cell.replace("−", "-") for cell in cells if "." in cell or "," in cell)
    fitting = ([mark for mark, pattern in NUMBERS.items() if pattern.fullmatch(cell)] for cell in marked)
    votes = Counter(marks[0] for marks in fitting if len(marks) == 1)
    return max(votes, key=votes.__getitem__, default=None)


def _points_may_group(cells: Sequence[str]) -> bool:
    """Whether 1.020 may be a thousand and twenty, as it may beside 920, or beside 7 if it ends in a zero."""
    widest = max((len(digits) for cell in cells if (digits := cell.lstrip("-+0")).isdecimal()), default=0)
    padded = any("." in cell and cell.endswith("0") for cell in cells)
    return widest == 3 or (padded and widest in (1, 2))


def _spread(cells: Sequence[str]) -> Sequence[str]:
    return cells[:: len(cells) // 300 + 1]


def _dated(form: str) -> Spelling:
    """Dates in this form, each with or without a time of day."""
    if not re.search("%[yY]", form):
        return Spelling("time", formats=(form,))
    return Spelling(
        "date", formats=(form,) if re.search("%[HI]", form) else (form, *(f"{form} {time}" for time in TIMES))
    )
