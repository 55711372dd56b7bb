"""What frames and files share: finding a column by name, counting dates, and taking logarithms."""

import difflib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
lazy from torch import Tensor

from polytorch.data.schema import Column
from polytorch.errors import InputError

Kind = Literal["number", "date", "time"]  # a time is a time of day or a duration

UNITS: dict[str, Literal["D", "h", "s"]] = {"day": "D", "hour": "h", "second": "s"}
MIDNIGHT = "00:00"
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
LISTED_NAMES = 20
EXACT_WHOLE = 2**53
FEWEST_STEPS = 500_000  # of float64 across a column, for rounding to stay within a millionth of its span
GARBLED = "\N{REPLACEMENT CHARACTER}"  # stands for bytes that do not decode
SET_ENCODING = "set `encoding`, perhaps to cp1252"


class Zoned(np.ndarray):
    """Moments that had a time zone, in UTC. NumPy's own types cannot tell them from local times."""


def fold(name: str) -> str:
    """A name without the case and padding that people vary."""
    return " ".join(name.split()).casefold()


def search(name: str, names: Sequence[str]) -> int | None:
    """The position of `name`: its exact spelling if that is there, else any case and padding."""
    found = [index for index, each in enumerate(names) if each == name]
    found = found or [index for index, each in enumerate(names) if fold(each) == fold(name)]
    if len(found) > 1:
        raise InputError(f"{len(found)} columns are called {name!r}; give each a name of its own")
    return found[0] if found else None


def find(name: str, names: Sequence[str], place: str) -> int:
    if (position := search(name, names)) is not None:
        return position
    raise _absent(name, names, place)


def find_each(wanted: Sequence[str], names: Sequence[str], place: str) -> list[int]:
    """No column stands for two, as `T` might for itself and for `t`."""
    positions = [find(name, names, place) for name in wanted]
    for name, position in zip(wanted, positions, strict=True):
        if names[position] != name and positions.count(position) > 1:
            raise _absent(name, names, place)
    return positions


def _absent(name: str, names: Sequence[str], place: str) -> InputError:
    hint = "".join(f"; did you mean {near!r}?" for near in difflib.get_close_matches(name, names, 1))
    if not name.isascii() and any(GARBLED in each for each in names):
        hint = f"; {SET_ENCODING}"
    return InputError(f"there is no column {name!r} in {place}, only {listed(names)}{hint}")


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:LISTED_NAMES])) + ", ..." * (len(names) > LISTED_NAMES)


def describe(name: str, values: np.ndarray) -> Column:
    """A column for `values`. Dates count from the earliest, in a unit that suits their span."""
    if values.dtype.kind not in "Mm":
        refuse_rounding(name, values)
        return Column(name)
    _refuse_months(name, values)
    known = np.asarray(values)[~np.isnat(values)]
    if len(known) == 0:
        raise InputError(f"column {name!r} has no values; leave it out")
    span = (known.max() - known.min()).astype("m8[s]")
    unit = next((unit for unit, code in UNITS.items() if span >= np.timedelta64(2, code)), "second")
    if values.dtype.kind == "m":
        return Column(name, origin=MIDNIGHT, unit=unit)
    if unit != "day" and (known == known.astype("M8[D]")).all():
        unit = "day"
    origin = known.min().astype(f"M8[{UNITS[unit]}]").astype("M8[D]" if unit == "day" else "M8[s]")
    return Column(name, origin=str(origin), unit=unit, zoned=isinstance(values, Zoned))


def refuse_rounding(name: str, values: np.ndarray) -> None:
    """float64 rounds whole numbers of 17 digits, which matters where they differ only in the last few."""
    if values.dtype.kind not in "iuO" or not len(values):
        return
    low, high = int(values.min()), int(values.max())
    if (largest := max(-low, high)) > EXACT_WHOLE and 0 < high - low < FEWEST_STEPS * math.ulp(largest):
        raise InputError(
            f"column {name!r} has whole numbers near {low} that float64 would round to multiples of "
            f"{math.ulp(largest):.0f}, though they span only {high - low}; "
            "subtract an offset, or leave it out"
        )


def _refuse_months(name: str, values: np.ndarray) -> None:
    if values.dtype.kind == "m" and np.datetime_data(values.dtype)[0] in ("M", "Y"):
        raise InputError(
            f"column {name!r} holds durations in months or years, which have no fixed length; "
            "convert it to numbers or to days"
        )


def kind_of(column: Column) -> Kind:
    return "number" if column.origin is None else "time" if column.origin == MIDNIGHT else "date"


def check_kind(column: Column, found: Kind) -> None:
    if found != (wanted := kind_of(column)):
        raise InputError(f"column {column.name!r} holds {found}s, but the model needs {wanted}s there")


def check_zone(column: Column, zoned: bool, place: str = "") -> None:
    if column.zoned not in (None, zoned):
        raise mixed_zones(f"{place}column {column.name!r}", zoned, "the model's first training rows")


def mixed_zones(place: str, zoned: bool, others: str = "other rows") -> InputError:
    return InputError(
        f"{place} has {'a' if zoned else 'no'} time zone, unlike {others}, so the times could be hours "
        "apart; give a zone to all (with tz_localize, or as in 18:30+01:00) or to none"
    )


def to_numbers(values: np.ndarray, column: Column) -> np.ndarray:
    """Numbers as they are, and dates or times counted in the column's unit from its origin."""
    if values.dtype.kind not in "Mm":
        if column.unit is not None and not np.isnan(values).all():
            check_kind(column, "number")
        return values
    check_kind(column, "date" if values.dtype.kind == "M" else "time")
    _refuse_months(column.name, values)
    if not np.isnat(values).all():
        check_zone(column, isinstance(values, Zoned))
    elapsed = values - np.datetime64(column.origin) if values.dtype.kind == "M" else values
    return elapsed / unit_length(column)


def unit_length(column: Column) -> np.timedelta64:
    """Of a column of dates or times."""
    return np.timedelta64(1, UNITS[str(column.unit)])


def with_logs(columns: Sequence[Column], names: Sequence[str]) -> tuple[Column, ...]:
    """`columns`, with those in `names` marked as logarithmic."""
    chosen = {find(name, [each.name for each in columns], "the fit to take the `log` of") for name in names}
    for index in chosen:
        if kind_of(columns[index]) == "date":
            raise InputError(f"column {columns[index].name!r} holds dates, so take it out of `log`")
    return tuple(replace(each, log=index in chosen) for index, each in enumerate(columns))


def take_logs[Values: (np.ndarray, Tensor)](
    values: Values, columns: Sequence[Column], locate: Callable[[int], str]
) -> Values:
    """Replace the logarithmic columns of `values` in place."""
    for index, column in enumerate(columns):
        if not column.log:
            continue
        part = values[:, index]
        if (part <= 0).any():
            row = (part <= 0).tolist().index(True)
            raise InputError(
                f"{locate(row)}, column {column.name!r}: {part[row]:g} has no logarithm; "
                "a column in `log` must be positive"
            )
        values[:, index] = np.log(part) if isinstance(part, np.ndarray) else part.log()
    return values
