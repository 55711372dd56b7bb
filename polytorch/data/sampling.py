"""Samples of rows whose weighted sums estimate the sums over all rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from polytorch.data.workers import Workers
from polytorch.host import filled
from polytorch.kernels.rows import Rows, positions, take


@dataclass(frozen=True)
class Sample:
    rows: Rows
    stands_for: Tensor | None = None  # how many rows of the data each one stands for; None if these are all

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def weighted(self) -> Rows:
        return self.rows if self.stands_for is None else self.rows.reweighted(self.stands_for)

    def counts(self) -> Tensor:
        return filled((len(self),), 1, self.rows.x.device) if self.stands_for is None else self.stands_for

    def where(self, mask: Tensor) -> "Sample":
        index = positions(mask)
        return Sample(self.rows.take(index), take(self.counts(), index))

    def thinned(self, size: int, random: np.random.Generator) -> "Sample":
        """An even subsample of at most `size` rows."""
        if size >= len(self):
            return self
        index = even_positions(len(self), size, random).to(self.rows.x.device)
        if self.stands_for is None:
            counts = filled((size,), len(self) / size, index.device)
        else:
            counts = take(self.stands_for, index).mul_(len(self) / size)
        return Sample(self.rows.take(index), counts)

    @staticmethod
    def join(parts: Sequence["Sample"]) -> "Sample":
        if len(parts) == 1:
            return parts[0]
        rows = Rows.join([part.rows for part in parts])
        if all(part.stands_for is None for part in parts):
            return Sample(rows)
        return Sample(rows, torch.cat([part.counts() for part in parts]))


def even_positions(rows: int, size: int, random: np.random.Generator) -> Tensor:
    """One random position from each of `size` equal stretches, which suits sorted and periodic rows alike."""
    edges = np.arange(0.0, size + 1)
    edges *= rows / size
    np.rint(edges, out=edges)
    drawn = random.random(size)
    drawn *= edges[1:] - edges[:-1]
    return torch.from_numpy(np.add(np.floor(drawn, out=drawn), edges[:-1], out=drawn).astype(np.int64))


class PrioritySampler:
    """Draws `size` rows from a stream, each with a chance in proportion to its importance, up to certainty.

    A row's priority is its importance over a uniform number. Those with the highest are kept, and the
    highest one that is not kept tells how many rows each stands for.
    """

    def __init__(self, size: int, none: Rows, seed: int) -> None:
        self._size = size
        self._generator = torch.Generator(none.x.device).manual_seed(seed)
        self._rows = none
        self._scores = none.x.new_empty((0, 3), dtype=torch.float64)  # importance, priority, count
        self._threshold = 0.0

    def offer(self, rows: Rows, importance: Tensor, stands_for: Tensor | None = None) -> None:
        uniform = torch.rand(
            len(rows), dtype=torch.float64, device=importance.device, generator=self._generator
        )
        priority = importance / (1 - uniform)
        index = positions(priority > self._threshold)
        counts = priority.new_ones(len(index)) if stands_for is None else stands_for[index]
        self._merge(rows.take(index), torch.stack([importance[index], priority[index], counts], dim=1))

    def sample(self, workers: Workers | None = None) -> Sample:
        parts = (workers or Workers()).gather((self._rows, self._scores, self._threshold))
        self._rows, self._scores = self._rows[:0], self._scores[:0]
        self._threshold = max(threshold for *_, threshold in parts)
        for rows, scores, _ in parts:
            self._merge(rows, scores)
        importance, _, counts = self._scores.T
        return Sample(self._rows, counts * (self._threshold / importance).clamp(min=1))

    def _merge(self, rows: Rows, scores: Tensor) -> None:
        self._rows, self._scores = Rows.join([self._rows, rows]), torch.cat([self._scores, scores])
        if len(self._rows) > self._size:
            priority = self._scores[:, 1]
            if priority.is_cuda:  # where kthvalue would use a single block of threads
                priority = priority.topk(self._size + 1, sorted=False).values
            cut = priority.kthvalue(len(priority) - self._size).values
            self._threshold = max(self._threshold, float(cut))
        if self._threshold:
            kept = self._scores[:, 1] > self._threshold
            self._rows, self._scores = self._rows.where(kept), self._scores[kept]
