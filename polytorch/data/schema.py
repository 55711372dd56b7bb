"""What the columns of a data set are called and how they were turned into numbers."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache


@dataclass(frozen=True)
class Column:
    name: str
    log: bool = False  # the model sees the natural logarithm
    origin: str | None = None  # for dates and times: the ISO moment that the model sees as zero
    unit: str | None = None  # for dates and times: what the model sees as one, such as "day"
    position: int | None = None  # its place in the training file, if that file had no header
    zoned: bool | None = field(default=None, compare=False)  # for dates: whether they had a time zone
    # How a text file wrote it, which decides where a new file can be read in two ways.
    decimal: str | None = field(default=None, compare=False)
    date_format: str | None = field(default=None, compare=False)

    @property
    def since(self) -> str:
        """The origin as people are told it, which is with its zone if it has one."""
        return (
            datetime.fromisoformat(str(self.origin)).replace(tzinfo=UTC).isoformat()
            if self.zoned
            else str(self.origin)
        )


@dataclass(frozen=True)
class Schema:
    """Saved with a model, so that new data are read as the training data were."""

    inputs: tuple[Column, ...]
    targets: tuple[Column, ...]
    named: bool = False  # the names are the user's, so new tables are matched by name, not by position
    flat: bool = False  # y was (rows,), so predictions are too
    missing_values: tuple[str, ...] = ()  # the training file's extra markers, which hold for new files too
    unused: tuple[str, ...] = ()  # the training file's columns that the default inputs passed over
    weight: Column | None = None  # of a weighted fit, on which the interval for a new row depends
    sheet: str | None = None  # that the rows came from, if the training file was a workbook
    width: int | None = None  # how many columns the training file had, if it had no header


@cache
def numbered(stem: str, count: int) -> tuple[Column, ...]:
    """Columns for data that bring no names: `x` alone, or `x0`, `x1` and so on."""
    return (Column(stem),) if count == 1 else tuple(Column(f"{stem}{index}") for index in range(count))
