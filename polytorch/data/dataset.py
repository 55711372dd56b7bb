"""One worker's share of a source, read onto the device pass after pass."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from polytorch.data.passes import Journal
from polytorch.data.source import BATCH_BYTES, CACHE_BYTES, Filtered, Resident, Source
from polytorch.data.transfer import Mover, hold
from polytorch.data.workers import Workers
from polytorch.kernels.rows import Rows


class Progress:
    """Hears how the work goes, and does nothing."""

    def begin(self, activity: str, positions: int) -> None:
        """A pass over this many positions starts."""

    def advance(self, positions: int) -> None:
        """That many more are done."""


@dataclass
class Dataset:
    source: Source
    share: range  # this worker's positions
    device: torch.device
    workers: Workers = field(default_factory=Workers)
    progress: Progress = field(default_factory=Progress)
    rows_read: int = 0  # samples included; on the first worker, by all of them
    journal: Journal = field(default_factory=Journal)
    move: Mover = field(default_factory=Mover)

    @classmethod
    def of(
        cls,
        source: Source,
        device: torch.device,
        workers: Workers | None = None,
        progress: Progress | None = None,
    ) -> Dataset:
        workers = workers or Workers()
        return cls(source, source.share(workers.rank, workers.count), device, workers, progress or Progress())

    def read(self, start: int, stop: int) -> Rows:
        return self.move(self.source.read(start, stop), self.device)

    def batches(self, activity: str, most: int | None = None, share: float = 1) -> Iterator[Rows]:
        """One pass over the first `share` of this worker's rows, in batches of from one to `most` rows."""
        size = most if most is not None and self._in_place else self._batch_rows
        positions = self.share[: int(len(self.share) * share)]
        self.progress.begin(activity, len(positions))
        for start in positions[::size]:
            stop = min(start + size, positions.stop)
            rows = self.read(start, stop)
            self.rows_read += len(rows)
            yield from rows.split(most or size)
            self.progress.advance(stop - start)

    def whole(self) -> Rows | None:
        """All rows, if a pass reads them in place as one batch and no other worker has any."""
        return self.read(0, self.source.span) if self._in_place and self.workers.count == 1 else None

    def filtered(self, keep: Callable[[Rows, int], Tensor]) -> Dataset:
        return replace(self, source=Filtered(self.source, keep))

    def cached(self) -> Dataset:
        """The same rows held on the device, if they are small enough; otherwise this data set."""
        if self._in_place:
            return self
        size, rows = self._batch_rows, None
        parts = (
            self.read(start, min(start + size, self.share.stop))
            for start in self.share[::size] or [self.share.start]
        )
        if self.device.type == "cuda":
            rows = hold(parts, len(self.share), self.device)
        elif len(self.share) * self.source.row_bytes <= CACHE_BYTES:
            rows = Rows.join(list(parts))
        if rows is None:
            return self
        return replace(self, source=Resident(rows, self.source.schema), share=range(len(rows)))

    @property
    def _in_place(self) -> bool:
        return self.source.resident and self.source.device == self.device

    @property
    def _batch_rows(self) -> int:
        if self.source.resident and not self._in_place:  # free to read, but not to move
            return max(BATCH_BYTES // self.source.row_bytes, 1)
        return self.source.batch_rows
