"""Samples of rows whose weighted sums estimate the sums over all rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polytorch.data.workers import Workers
from polytorch.host import CPU, Array, Nimble, filled, nimble, to_device
from polytorch.kernels.masked import Masked
from polytorch.kernels.rows import Rows, all_but, positions, take

REMEMBERED_ROWS = 65_536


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

    def without(self, index: Tensor) -> Sample:
        index = all_but(index, len(self))
        return Sample(self.rows.take(index), take(self.counts(), index))

    def thinned(self, size: int, seed: int | np.random.Generator) -> Sample:
        """An even subsample of at most `size` rows."""
        if size >= len(self):
            return self
        index = to_device(even_positions(len(self), size, seed), self.rows.x.device)
        if self.stands_for is None:
            counts = filled((size,), len(self) / size, index.device)
        else:
            counts = take(self.stands_for, index).mul_(len(self) / size)
        return Sample(self.rows.take(index), counts)

    def thinned_besides(self, certain: NDArray[Any], size: int, seed: int | np.random.Generator) -> Sample:
        """`even_besides`, of a sample that is every row."""
        index, counts = (
            to_device(each, self.rows.x.device) for each in even_besides(certain, len(self), size, seed)
        )
        return Sample(self.rows.take(index), counts)

    @staticmethod
    def of_masked(rows: Masked, rate: float, random: np.random.Generator | None) -> Sample:
        """About this share of the rows that are used, or with no generator all of them."""
        if random is None:
            return Sample(rows.where(rows.used))
        index = even_positions(len(rows), max(round(len(rows) * rate), 1), random)
        drawn = rows.take(torch.from_numpy(index)) or rows.heaviest()
        return Sample(drawn, filled((len(drawn),), rows.count / len(drawn), CPU))

    @staticmethod
    def join(parts: Sequence[Sample]) -> Sample:
        if len(parts) == 1:
            return parts[0]
        rows = Rows.join([part.rows for part in parts])
        if all(part.stands_for is None for part in parts):
            return Sample(rows)
        return Sample(rows, torch.cat([part.counts() for part in parts]))


def even_positions(rows: int, size: int, seed: int | np.random.Generator) -> NDArray[np.int64]:
    """One random position from each of `size` equal stretches, which suits sorted and periodic rows alike."""
    return (_remembered if isinstance(seed, int) and size <= REMEMBERED_ROWS else _draw)(rows, size, seed)


def even_besides(
    certain: NDArray[Any], rows: int, size: int, seed: int | np.random.Generator
) -> tuple[NDArray[Any], Array]:
    """At most `size` positions, with what each stands for: the certain ones, and an even draw of the rest."""
    drawn, free = even_positions(rows, size - len(certain), seed), np.ones(rows, bool)
    free[certain] = False
    index = np.concatenate([certain, drawn[free[drawn]]])
    counts = np.full(len(index), rows / len(drawn))
    counts[: len(certain)] = 1
    return index, counts


def _draw(rows: int, size: int, seed: int | np.random.Generator) -> NDArray[np.int64]:
    edges = np.arange(0.0, size + 1)
    edges *= rows / size
    np.rint(edges, out=edges)
    drawn = np.random.default_rng(seed).random(size)
    drawn *= edges[1:] - edges[:-1]
    return np.add(np.floor(drawn, out=drawn), edges[:-1], out=drawn).astype(np.int64)


_remembered = lru_cache(maxsize=8)(_draw)  # drawing is a tenth of a small fit, and those come in loops


class PrioritySampler:
    """Draws `size` rows from a stream, each with a chance in proportion to its importance, up to certainty.

    A row's priority is its importance over a uniform number. Those with the highest are kept, and the
    highest one that is not kept tells how many rows each stands for.
    """

    def __init__(self, size: int, none: Rows, seed: int, threshold: float = 0.0) -> None:
        """No row of a priority under `threshold` is kept, even if that leaves room."""
        self._size, self._device = size, none.x.device
        self._uniform: Callable[[int], Any] = np.random.default_rng(seed).random
        if self._device != CPU:
            generator = torch.Generator(self._device).manual_seed(seed)
            self._uniform = partial(torch.rand, dtype=torch.float64, device=self._device, generator=generator)
        self._parts = [(none, filled((0, 3), 0, self._device))]  # rows, with importance, priority and count
        self._threshold = threshold

    def offer(self, rows: Rows, importance: Tensor, stands_for: Tensor | None = None) -> None:
        priority = nimble(importance) / (1 - self._uniform(len(rows)))
        index = self._highest(priority)
        scores = filled((len(index), 3), 1, self._device)
        for at, values in enumerate([importance, to_device(priority, self._device), stands_for]):
            if values is not None:
                scores[:, at] = take(values, index)
        self._parts.append((rows.take(index), scores))
        if sum(len(rows) for rows, _ in self._parts) > 2 * self._size:
            self._sift()

    def sample(self, workers: Workers | None = None) -> Sample:
        self._sift()
        shares = (workers or Workers()).gather((self._parts[0], self._threshold))
        if len(shares) > 1:
            self._parts, self._threshold = [part for part, _ in shares], max(each for _, each in shares)
            self._sift()
        ((rows, scores),) = self._parts
        importance, _, counts = nimble(scores).T
        return Sample(rows, to_device(counts * (self._threshold / importance).clip(1), self._device))

    def _sift(self) -> None:
        """Join the parts, and keep the `size` rows of the highest priority."""
        rows = Rows.join([rows for rows, _ in self._parts])
        scores = torch.cat([each for _, each in self._parts])
        if len(index := self._highest(nimble(scores)[:, 1])) < len(rows):
            rows, scores = rows.take(index), take(scores, index)
        self._parts = [(rows, scores)]

    def _highest(self, priority: Nimble) -> Tensor:
        """The positions of those above the threshold, once it is high enough to leave no more than `size`."""
        index = positions(to_device(priority > self._threshold, self._device))
        if len(index) <= self._size:
            return index
        if self._device == CPU:
            self._threshold = float(np.partition(priority, -self._size - 1)[-self._size - 1])
        else:  # where kthvalue would use a single block of threads
            self._threshold = float(priority.topk(self._size + 1, sorted=False).values.min())
        return self._highest(priority)
