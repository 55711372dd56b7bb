"""The one interface to rows, whether they sit in memory, on disk or in a random generator."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from polytorch.data.schema import Schema
from polytorch.host import CPU
from polytorch.kernels import SMALL_ROWS
from polytorch.kernels.masked import Masked
from polytorch.kernels.rows import Rows
from polytorch.settings import Missing

Rule = Callable[[Rows, int], Tensor]  # from some rows and the position of the first, to a mask of them

BATCH_BYTES = 32 * 2**20
CACHE_BYTES = 160 * 2**20  # rows that are costly to read are kept in memory if they take no more


class Source(ABC):
    """Rows addressed by position, from 0 to `span`. Reading a range twice gives the same rows.

    Values are as the model sees them, after dates and logarithms; a missing one is NaN.
    """

    schema: Schema
    span: int
    device = CPU
    resident = False  # `read` returns views at no cost, so a range of any size may be read at once
    missing: Missing = "error"  # what a missing value means unless the user says otherwise
    may_hold_markers = False  # of missing values, such as -999, that nobody has declared

    @abstractmethod
    def read(self, start: int, stop: int) -> Rows:
        """The rows at these positions, or fewer if the source filters. They stay valid after later reads."""

    def skim(self, start: int, stop: int) -> Rows:
        """`read` for a kernel, which may get a mask in place of a copy."""
        return self.read(start, stop)

    def view(self) -> Rows | None:
        """All rows with `Apart` for their inputs, where that spares the compiled CPU kernels a copy."""
        return None

    def share(self, rank: int, count: int) -> range:
        """The positions for one of `count` workers to read."""
        return range(self.span * rank // count, self.span * (rank + 1) // count)

    def checksum(self) -> int:
        """Of the rows read so far, if they come from outside and so may differ another time."""
        return 0

    def locate(self, position: int) -> str:
        """Where the user finds this row, for a message."""
        return f"row {position}"

    @property
    def row_bytes(self) -> int:
        return 8 * (len(self.schema.inputs) + len(self.schema.targets))

    @property
    def batch_rows(self) -> int:
        """How many positions to read at a time."""
        return max(self.span, 1) if self.resident else self.rows_in(BATCH_BYTES)

    def rows_in(self, size: int) -> int:
        """How many take that many bytes."""
        return max(size // self.row_bytes, 1)


class Filtered(Source):
    """The rows of another source that a rule keeps."""

    def __init__(self, source: Source, keep: Rule, skippable: float = 0) -> None:
        """Rather than wait for a copy, the kernels will skip up to `skippable` rows for each that is kept."""
        self.source, self.keep, self.skippable = source, keep, skippable
        self.schema, self.span, self.device = source.schema, source.span, source.device

    def read(self, start: int, stop: int) -> Rows:
        rows = self.source.read(start, stop)
        return rows.where(self.keep(rows, start))

    def skim(self, start: int, stop: int) -> Rows:
        return self.narrowed(self.source.read(start, stop), start)

    def narrowed(self, rows: Rows, start: int) -> Rows:
        """`skim`, for rows that have been read already."""
        used = self.keep(rows, start)
        return self.masked(rows, used) or rows.where(used)

    def masked(self, rows: Rows, used: Tensor) -> Masked | None:
        """None if a copy would be quicker."""
        if not (self.skippable and used.is_cpu and len(rows) > SMALL_ROWS):
            return None
        masked = Masked(rows.x, rows.y, rows.weight, used=used)
        return masked if len(rows) <= (1 + self.skippable) * masked.count else None

    @property
    def batch_rows(self) -> int:
        """Rows that will be kept are chosen all at once, which spares joining them."""
        too_many = self.source.resident and self.span * self.row_bytes > CACHE_BYTES
        return super().batch_rows if too_many else self.source.batch_rows


class Resident(Source):
    """Rows that are already tensors."""

    resident = True

    def __init__(self, rows: Rows, schema: Schema) -> None:
        self.rows, self.schema, self.span, self.device = rows, schema, len(rows), rows.x.device

    def read(self, start: int, stop: int) -> Rows:
        return self.rows if stop - start >= self.span else self.rows[start:stop]
