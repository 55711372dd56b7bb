"""The one interface to rows, whether they sit in memory, on disk or in a random generator."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from polytorch.data.schema import Schema
from polytorch.host import CPU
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
    view: Rows | None = None  # all rows with `Apart` for their inputs, where reading them would be a copy
    missing: Missing = "error"  # what a missing value means unless the user says otherwise

    @abstractmethod
    def read(self, start: int, stop: int) -> Rows:
        """The rows at these positions, or fewer if the source filters. They stay valid after later reads."""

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
        return max(self.span if self.resident else BATCH_BYTES // self.row_bytes, 1)


class Filtered(Source):
    """The rows of another source that a rule keeps."""

    def __init__(self, source: Source, keep: Rule) -> None:
        self.source, self.keep = source, keep
        self.schema, self.span, self.device = source.schema, source.span, source.device

    def read(self, start: int, stop: int) -> Rows:
        rows = self.source.read(start, stop)
        return rows.where(self.keep(rows, start))

    @property
    def batch_rows(self) -> int:
        """Rows that will be kept are chosen all at once, which spares joining them."""
        at_once = self.source.resident and self.span * self.row_bytes <= CACHE_BYTES
        return self.source.batch_rows if at_once else super().batch_rows


class Resident(Source):
    """Rows that are already tensors."""

    resident = True

    def __init__(self, rows: Rows, schema: Schema) -> None:
        self.rows, self.schema, self.span, self.device = rows, schema, len(rows), rows.x.device

    def read(self, start: int, stop: int) -> Rows:
        return self.rows if stop - start >= self.span else self.rows[start:stop]
