"""One worker's share of a source, read onto the device pass after pass."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat

import numpy as np
import torch

from polytorch.data.passes import Journal
from polytorch.data.source import BATCH_BYTES, CACHE_BYTES, Filtered, Resident, Rule, Source
from polytorch.data.transfer import Mover, hold
from polytorch.data.workers import Workers
from polytorch.host import CPU
from polytorch.kernels import SMALL_ROWS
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
    view: Rows | None = None  # this worker's rows in a form that spares the compiled kernels a copy
    counted: int | None = None  # how many of this worker's rows pass the source's filter, if that is known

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

    def batches(self, activity: str, most: int | None = None) -> Iterator[Rows]:
        """One pass over this worker's rows, in batches of from one to `most` rows."""
        size = most if most is not None and self._in_place else self._batch_rows
        for start, stop in self._stretches(activity, size):
            yield from self._received(self.source.read(start, stop), most)

    def sweep(self, activity: str, most: int | None = None, share: float = 1) -> Iterator[Rows]:
        """`batches` for a kernel, in whatever form spares it a copy, over the first `share` of the rows."""
        size = (most or len(self.share) or 1) if self._lies_ready else self._batch_rows
        for start, stop in self._stretches(activity, size, share):
            yield from self._received(self._skim(start, stop), most)

    @staticmethod
    def sweep_all(sides: Sequence[Dataset], activity: str) -> Iterator[tuple[int, Rows]]:
        """Each batch with the number of its side. Sides that filter one stream share each read of it."""
        filters = [side.source for side in sides if side.view is None and isinstance(side.source, Filtered)]
        if len(filters) < len(sides):
            for at, side in enumerate(sides):
                yield from zip(repeat(at), side.sweep(activity))
            return
        for start, stop in sides[0]._stretches(activity, sides[0]._batch_rows):
            rows = filters[0].source.read(start, stop)
            for at, side in enumerate(sides):
                yield from zip(repeat(at), side._received(filters[at].narrowed(rows, start)))

    def viewed(self) -> Dataset:
        """With the source's view, if it has one."""
        view = self.source.view()
        return self if view is None else replace(self, view=view[self.share.start : self.share.stop])

    def rows_in_place(self) -> Rows | None:
        """All rows, if a sweep reads them in place as one batch and no other worker has any."""
        if self.workers.count > 1:
            return None
        return self.read(0, self.source.span) if self._in_place else self.view

    def remembered(self, rule: Rule) -> Rule:
        """The same rule, applied once and for all if the rows are many and in a CPU's memory."""
        if not self._maskable:
            return rule
        first, size = self.share.start, self.source.rows_in(BATCH_BYTES)
        mask = np.empty(len(self.share), bool)
        for start in self.share[::size]:
            rows = self._skim(start, min(start + size, self.share.stop))
            mask[start - first :][: len(rows)] = rule(rows, start).numpy()
        return lambda rows, start: torch.from_numpy(mask[start - first :][: len(rows)])

    def filtered(self, keep: Rule, skippable: float = 0) -> Dataset:
        """For `skippable`, see `Filtered`."""
        if not (skippable and self._maskable):
            return replace(self, source=Filtered(self.source, keep, skippable), view=None)
        source = Filtered(self.source, keep := self.remembered(keep), skippable)
        rows = self._skim(self.share.start, self.share.stop)
        return replace(self, source=source, view=source.masked(rows, keep(rows, self.share.start)))

    def cached(self) -> Dataset:
        """The same rows held on the device, if they are small enough; otherwise this data set."""
        if self._lies_ready:
            return self
        size, rows = self._batch_rows, None
        parts = (
            self.read(start, min(start + size, self.share.stop))
            for start in self.share[::size] or [self.share.start]
        )
        if self.device.type == "cuda":
            rows = hold(parts, self.most_rows, self.device)
        elif self.fits_cache:
            rows = Rows.join(list(parts))
        if rows is None:
            return self
        return replace(self, source=Resident(rows, self.source.schema), share=range(len(rows)))

    @property
    def most_rows(self) -> int:
        """That a pass of this worker's can give."""
        if self.view is not None:
            return self.view.count
        return len(self.share) if self.counted is None else self.counted

    @property
    def fits_cache(self) -> bool:
        return self.most_rows * self.source.row_bytes <= CACHE_BYTES

    @property
    def _in_place(self) -> bool:
        return self.source.resident and self.source.device == self.device

    @property
    def _lies_ready(self) -> bool:
        return self._in_place or self.view is not None

    @property
    def _maskable(self) -> bool:
        return self._lies_ready and self.device == CPU and len(self.share) > SMALL_ROWS

    @property
    def _batch_rows(self) -> int:
        if self.source.resident and not self._in_place:  # free to read, but not to move
            return self.source.rows_in(BATCH_BYTES)
        return self.source.batch_rows

    def _stretches(self, activity: str, size: int, share: float = 1) -> Iterator[tuple[int, int]]:
        positions = self.share[: int(len(self.share) * share)]
        self.progress.begin(activity, len(positions))
        for start in positions[::size]:
            yield start, (stop := min(start + size, positions.stop))
            self.progress.advance(stop - start)

    def _skim(self, start: int, stop: int) -> Rows:
        if (view := self.view) is None:
            return self.source.skim(start, stop)
        return view if stop - start == len(view) else view[start - self.share.start : stop - self.share.start]

    def _received(self, rows: Rows, most: int | None = None) -> Iterable[Rows]:
        rows = self.move(rows, self.device)
        self.rows_read += (count := rows.count)
        return rows.split(most) if most and len(rows) > most else [rows] * bool(count)
