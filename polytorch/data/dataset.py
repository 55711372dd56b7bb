"""One worker's share of a source, read onto the device pass after pass."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from polytorch.data.passes import Journal
from polytorch.data.source import BATCH_BYTES, CACHE_BYTES, Filtered, Resident, Rule, Source
from polytorch.data.transfer import Mover, hold
from polytorch.data.workers import Workers
from polytorch.host import CPU
from polytorch.kernels import SMALL_ROWS
from polytorch.kernels.masked import Masked
from polytorch.kernels.rows import Rows

MASK_ROWS = 2**22  # to judge at once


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
    view: Rows | None = None  # this worker's rows in a form that spares the compiled kernels a copy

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

    def sweep(self, activity: str, most: int | None = None, share: float = 1) -> Iterator[Rows]:
        """`batches` for a kernel, which gets the view if there is one."""
        if self.view is None:
            yield from self.batches(activity, most, share)
            return
        positions = self.share[: int(len(self.share) * share)]
        self.progress.begin(activity, len(positions))
        for rows, _ in self.stretches(most or len(positions), positions):
            self.rows_read += rows.count
            yield rows
            self.progress.advance(len(rows))

    def stretches(self, size: int, positions: range) -> Iterator[tuple[Rows, int]]:
        """Rows for a kernel on the source's own device, each with the position of the first."""
        for start in positions[::size]:
            stop, view, first = min(start + size, positions.stop), self.view, self.share.start
            if view is None:
                yield self.source.read(start, stop), start
            else:
                yield view if stop - start == len(view) else view[start - first : stop - first], start

    def viewed(self) -> Dataset:
        """With the source's view, if it has one."""
        view = self.source.view
        return self if view is None else replace(self, view=view[self.share.start : self.share.stop])

    def whole(self) -> Rows | None:
        """All rows, if a sweep reads them in place as one batch and no other worker has any."""
        if self.workers.count > 1:
            return None
        return self.read(0, self.source.span) if self._in_place else self.view

    def remembered(self, rule: Rule) -> Rule:
        """The same rule, applied once and for all if the rows are many and in a CPU's memory."""
        if not self._maskable:
            return rule
        first, mask = self.share.start, np.empty(len(self.share), bool)
        for rows, start in self.stretches(MASK_ROWS, self.share):
            mask[start - first :][: len(rows)] = rule(rows, start).numpy()
        return lambda rows, start: torch.from_numpy(mask[start - first :][: len(rows)])

    def filtered(self, keep: Rule, skippable: float = 0) -> Dataset:
        """With a mask for its view, if that leaves out at most `skippable` rows for each that it keeps."""
        view = None
        if skippable and self._maskable:
            keep, [(rows, start)] = self.remembered(keep), self.stretches(len(self.share), self.share)
            masked = Masked(rows.x, rows.y, rows.weight, used=keep(rows, start))
            view = masked if len(masked) <= (1 + skippable) * masked.count else None
        return replace(self, source=Filtered(self.source, keep), view=view)

    def cached(self) -> Dataset:
        """The same rows held on the device, if they are small enough; otherwise this data set."""
        if self._in_place or self.view is not None:
            return self
        size, rows = self._batch_rows, None
        parts = (
            self.read(start, min(start + size, self.share.stop))
            for start in self.share[::size] or [self.share.start]
        )
        if self.device.type == "cuda":
            rows = hold(parts, len(self.share), self.device)
        elif self.fits_cache:
            rows = Rows.join(list(parts))
        if rows is None:
            return self
        return replace(self, source=Resident(rows, self.source.schema), share=range(len(rows)))

    @property
    def fits_cache(self) -> bool:
        return len(self.share) * self.source.row_bytes <= CACHE_BYTES

    @property
    def _in_place(self) -> bool:
        return self.source.resident and self.source.device == self.device

    @property
    def _maskable(self) -> bool:
        lying = self._in_place or self.view is not None
        return lying and self.device == CPU and len(self.share) > SMALL_ROWS

    @property
    def _batch_rows(self) -> int:
        if self.source.resident and not self._in_place:  # free to read, but not to move
            return max(BATCH_BYTES // self.source.row_bytes, 1)
        return self.source.batch_rows
