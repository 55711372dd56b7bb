"""Where the rows come from and how to read them: the YAML section `data`."""

import string
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from polytorch.settings import Degree, RowSettings, Seed, Settings

FEWEST_INPUTS = {"friedman": 5, "ishigami": 3}


def _text(value: Any) -> Any:
    """YAML reads a column called 2020, or the marker -200, as a number."""
    return str(value) if isinstance(value, int | float | Path) and not isinstance(value, bool) else value


def _several(value: Any) -> Any:
    if value is None:
        return ()
    return value if isinstance(value, list | tuple) else (value,)


Text = Annotated[str, BeforeValidator(_text)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_several)]


class SyntheticSettings(Settings):
    """Rows drawn from a known function: the YAML section `data.synthetic`."""

    function: Literal["polynomial", "cubic", "sine", "runge", "friedman", "ishigami"] = "sine"
    """The noiseless target. `polynomial` has random coefficients."""
    rows: int = Field(default=10_000, ge=1, le=10**15)
    """How many rows to draw. `1e6` is a million."""
    inputs: int | None = Field(default=None, ge=1, le=1000)
    """How many inputs to draw: by default 5 for `friedman`, 3 for `ishigami` and 1 for the rest."""
    degree: Degree = 3
    """The total degree of the function `polynomial`."""
    distribution: Literal["uniform", "normal", "lognormal", "correlated"] = "uniform"
    """How inputs are drawn. `correlated` adds 0.8 times one more uniform variable to every input."""
    noise: float = Field(default=0.1, ge=0)
    """The standard deviation of the normal noise on the target."""
    seed: Seed = 0
    """Decides the inputs, the noise and the random coefficients."""
    dtype: Literal["float64", "float32"] = "float64"
    """The precision of the rows."""

    @field_validator("rows", mode="before")
    @classmethod
    def _read_exponent(cls, rows: Any) -> Any:
        return float(rows) if isinstance(rows, str) and "e" in rows.lower() else rows

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        if self.width < (fewest := FEWEST_INPUTS.get(self.function, 1)):
            raise ValueError(f"{self.function} needs at least {fewest} inputs, not {self.inputs}")
        return self

    @property
    def width(self) -> int:
        return self.inputs or FEWEST_INPUTS.get(self.function, 1)


class ReadSettings(Settings):
    """How a file is laid out. Each is needed only where the file does not settle it."""

    missing_values: Texts = ()
    """More markers of a missing value, such as -200, beside empty cells, NA, NaN, null and ?."""
    separator: str | None = None
    """The character between fields, or `tab`, or `space` for any white space."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. The other one may then separate thousands."""
    header: bool | None = None
    """Whether the first line of the table names the columns."""
    units: bool | None = None
    """Whether the line below the header holds units, to be left out."""
    names: Texts = ()
    """A name for each column, in place of the file's own."""
    skip: int | None = Field(default=None, ge=0)
    """How many lines come before the table and its header."""
    footer: int | None = Field(default=None, ge=0)
    """How many rows to leave out at the end, such as a row of totals. 0 keeps them all."""
    totals: bool | None = None
    """Whether rows with the word "total", as in Subtotal or Total North, are to be left out."""
    comments: bool | None = None
    """Whether a line such as `# 3,1,2` is a comment, or a row whose label starts with #."""
    date_format: str | None = None
    """How dates are written, such as %d/%m/%Y or %m/%d/%Y %H:%M."""
    first_year: int | None = Field(default=None, ge=1000, le=9900)
    """The earliest year that two digits can stand for: with 1950, 55 is 1955 and 49 is 2049."""
    sheet: Text | None = None
    """The sheet of a workbook that holds the table."""
    encoding: str = "utf-8-sig"
    """The encoding of a text file, such as cp1252 or utf-16."""

    @property
    def fits_totals(self) -> bool:
        """Whether the user has said that rows which look like totals are rows."""
        return self.totals is False or self.footer == 0

    @field_validator("names")
    @classmethod
    def _split_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name.strip() for name in names[0].split(",")) if len(names) == 1 else names

    @field_validator("separator")
    @classmethod
    def _check_separator(cls, separator: str | None) -> str | None:
        separator = separator and {"tab": "\t", "\\t": "\t", "space": " "}.get(separator, separator)
        if separator is not None and separator not in set(string.punctuation + "\t ") - {'"'}:
            raise ValueError(f"should be one punctuation mark, `tab` or `space`, not {separator!r}")
        return separator

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError(f"{encoding!r} is not a known encoding") from None
        return encoding


class DataSettings(ReadSettings, RowSettings):
    """Which rows to fit, from either `synthetic` or `path`."""

    synthetic: SyntheticSettings | None = None
    """Draw the rows from a known function."""
    path: Text | None = None
    """A text table, a workbook, a .npy file, or a Parquet file, folder or pattern."""
    target: Texts = ()
    """The column or columns to predict, by name or by position: 0 is the first and -1 the last."""
    inputs: Texts = ()
    """The columns to predict from. By default, every other column of numbers, or else of dates."""
    weight: Text | None = None
    """A column of weights, which multiply the squared residuals."""
    log: Texts = ()
    """Inputs or targets to replace by their natural logarithm, for power laws and growth."""
    keep_nines: bool = False
    """Fit a far value such as -999, which is otherwise refused as a likely marker of a missing one."""

    @model_validator(mode="after")
    def _check_origin(self) -> Self:
        if (self.synthetic is None) == (self.path is None):
            raise ValueError("give exactly one of `synthetic` and `path`")
        if self.path is not None and not self.target:
            raise ValueError("`target` is missing: name the column to predict")
        if self.synthetic is not None:
            for key in ("target", "inputs", "weight", "log", "keep_nines", *ReadSettings.model_fields):
                if getattr(self, key) != DataSettings.model_fields[key].default:
                    raise ValueError(f"`{key}` applies to a file, not to `synthetic` data")
        return self
