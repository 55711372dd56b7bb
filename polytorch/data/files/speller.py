"""Works out how each text column spells its values, from a sample of its cells."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property

import duckdb
import numpy as np

from polytorch.data.columns import Kind
from polytorch.data.files.cells import MOMENT, NUMBERS, is_amount, is_number, markers
from polytorch.data.files.database import fetch, literal
from polytorch.data.files.spelling import Spelling, two_numbers
from polytorch.data.schema import Column
from polytorch.data.settings import ReadSettings
from polytorch.errors import InputError

DAYS = [f"%d{mark}%m{mark}{year}" for mark in "/-." for year in ("%Y", "%y")]
DAYS += [f"%m{mark}%d{mark}{year}" for mark in "/-" for year in ("%Y", "%y")]
DAYS += ["%Y/%m/%d", "%Y.%m.%d", "%Y-%m", "%d-%b-%Y", "%d-%b-%y", "%Y-%m-%d", "%y-%m-%d", "%y/%m/%d"]
DAYS += [
    form.replace("%b", month)
    for form in ("%d %b %Y", "%b %d, %Y", "%b %d %Y", "%b %Y")
    for month in ("%b", "%B")
]
TIMES = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%H.%M.%S", "%I:%M:%S %p", "%I:%M %p")
MOSTLY = 0.9  # of a column of whole numbers, for them to count as dates
ISO = (Spelling("date"), Spelling("date", zoned=True))


class Speller:
    """It looks at a column only once it is asked."""

    def __init__(
        self,
        database: duckdb.DuckDBPyConnection,
        samples: Sequence[Sequence[str]],
        reading: ReadSettings,
        separator: str | None = None,
    ) -> None:
        self.database, self.reading, self.separator = database, reading, separator
        self.markers = markers(reading)
        absent = set(self.markers)
        self.samples = [
            [cell for cell in map(str.strip, sample) if cell.lower() not in absent] for sample in samples
        ]
        self.sampled_rows = max(map(len, samples), default=0)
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
            if mark := self._decimal(position, column):
                return Spelling("number", mark)
            either = self.separator == ";" or _points_may_group([*self.samples[position], "1.000"])
            return Spelling("number", open_marks=",." if either else ",")
        (best, values), *rivals = self._readings(position)
        for rival, others in rivals:
            if len(differing := np.flatnonzero(np.abs(values - others) > 0)):
                raise InputError(
                    f"column {column.name!r}: {self.samples[position][differing[0]]!r} can be read in two "
                    f"ways; set `date_format` to {best.formats[0]} or {rival.formats[0]}"
                )
        reordered = (rival for rival, _ in rivals if best.order and rival.order not in ([], best.order))
        return replace(best, rivals=tuple(reordered))

    def spelled(self, position: int, column: Column) -> Column:
        """`column`, with the decimal mark or the form of dates that its cells show."""
        spelling = self.spelling(position, column)
        if spelling.kind == "number":
            return replace(column, decimal=self._decimal(position, column))
        settled = spelling.kind == "date" and spelling.formats and not spelling.rivals
        return replace(column, date_format=spelling.formats[0] if settled else None)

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
            self._calendars[position] = self._as_chosen[position]
            if not self._calendars[position] and any(map(MOMENT.fullmatch, _spread(cells)[:20])):
                usual = [*ISO, Spelling("time", formats=TIMES), *([] if chosen else map(_dated, DAYS))]
                likely = [spelling for spelling, _ in self._best(usual, _spread(cells))]
                self._calendars[position] = self._best(likely, cells)
        return self._calendars[position]

    @cached_property
    def _as_chosen(self) -> list[list[tuple[Spelling, np.ndarray]]]:
        """Each column's reading by `date_format`, which must not take amounts for dates."""
        if not (chosen := self.reading.date_format):
            return [[] for _ in self.samples]
        readings = [self._best([_dated(chosen)], cells) for cells in self.samples]
        length, numeric = len(date(2000, 10, 10).strftime(chosen)), []
        # %Y%m reads most numbers of five digits too. Only a form that starts with a zero may lose a digit.
        for cells, found in zip(self.samples, readings, strict=True):
            if (
                found
                and all(map(str.isdecimal, _spread(cells)))
                and not chosen.startswith(("%d", "%m", "%H"))
            ):
                fitting = ~np.isnan(found[0][1]) & (np.array(list(map(len, cells))) == length)
                if fitting.mean() >= MOSTLY:
                    numeric.append(cells[0])
                else:
                    found.clear()
        if chosen.lower() == "%y" and len(numeric) > 1:
            raise InputError(
                f"`date_format` {chosen} fits several columns, such as those with {numeric[0]} and "
                f"{numeric[1]}; leave it out, and years are fitted as numbers"
            )
        return readings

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
        foreign = "," in doubtful or self.separator == ";"
        if self._marks == {"."}:
            return "."
        if self._marks == {","} and foreign:
            return ","
        if column.decimal == self.separator == "," and not foreign:  # such files seldom have decimal commas
            raise two_numbers(f"column {column.name!r}", doubtful)
        if column.decimal == "." and self.separator == ";" and "," in doubtful:  # such files seldom lack them
            raise two_numbers(f"column {column.name!r}", doubtful)
        if column.decimal or not (self._marks or foreign or _points_may_group(own)):
            return column.decimal or "."
        raise two_numbers(f"column {column.name!r}", doubtful)

    @cached_property
    def _marks(self) -> set[str]:
        return {mark for sample in self.samples if (mark := _usual_mark(_spread(sample)))}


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
    formats = (form,) if re.search("%[HI]", form) else (form, *(f"{form} {time}" for time in TIMES))
    return Spelling("date", formats=formats, zoned=re.search("%z|Z|UTC|GMT", form) is not None)
