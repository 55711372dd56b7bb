"""The kernel interface, and its plain form in array operations: the reference, and the path for few rows."""

from functools import reduce
from itertools import pairwise
from operator import or_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polytorch.host import (
    CACHED_VALUES,
    Array,
    Nimble,
    as_array,
    dots,
    empty,
    library,
    nimble,
    stack,
    to_device,
)
from polytorch.kernels.basis import Basis
from polytorch.kernels.expanded import Expanded
from polytorch.kernels.fence import Fence
from polytorch.kernels.rows import Rows, all_but, positions
from polytorch.kernels.stripes import Stripes

KEPT_VALUES = 2**21  # the most features to keep between passes: 16 MB


class Extent(NamedTuple):
    """The range of each input, and the mean and deviation of each target."""

    low: Array
    high: Array
    mean: Array
    deviation: Array


class Kernels:
    """Everything that touches each row. Faster back ends override these methods and nothing else.

    Weights are (terms, targets) in float64, for scaled targets. `dtype` is the arithmetic within a row;
    sums over rows come back in float64, on the device, and are the same on every run.
    """

    name = "torch"
    sum_error = 1e-5  # the share that float32 may lose, from a thousand like values added up

    def __init__(self, basis: Basis) -> None:
        self.basis = basis
        self._kept: dict[int, tuple[Rows, Expanded]] = {}  # by the identity of the inputs

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}}  # identities mean nothing in another process

    @staticmethod
    def fuses(columns: int) -> bool:
        """Whether `products` and `gradient_and_extent` are single loops, for so many terms and targets."""
        return False

    @classmethod
    def can_keep(cls, rows: int, columns: int) -> bool:
        return cls is Kernels and rows * columns <= KEPT_VALUES

    def keep(self, rows: Rows) -> bool:
        """These rows will come again, unchanged. If they are few, expand them once, and say so."""
        count = len(rows) + sum(len(each) for each, _ in self._kept.values())
        if not self.keeps(rows.x) and self.can_keep(count, len(self.basis.terms) + rows.y.shape[1]):
            self._kept[id(rows.x)] = rows, self.expand(rows)
        return self.keeps(rows.x)

    def keeps(self, x: Tensor) -> bool:
        return id(x) in self._kept

    def expand(self, rows: Rows, dtype: torch.dtype = torch.float64) -> Expanded:
        if dtype == torch.float64 and (kept := self._kept.get(id(rows.x))) and kept[0] is rows:
            return kept[1]
        return Expanded(
            self._features(rows.x, dtype),
            self.basis.target_rows(rows.y) if rows.y.shape[1] else None,
            None if rows.weight is None else nimble(rows.weight),
        )

    @staticmethod
    @np.errstate(all="ignore")
    def summarise(rows: Rows) -> Tensor:
        """(5, inputs + targets): each column's minimum, maximum, Σ weight·d, Σ weight·d² and pivot.

        d is a value less the pivot, which is the heaviest row, so that no sum of squares cancels. A NaN or
        an infinity in a column makes its sums non-finite.
        """
        x, y = nimble(rows.x).T, nimble(rows.y).T
        xp, count, columns = library(x), len(rows), len(x) + len(y)
        size = min(max((2 * CACHED_VALUES if rows.x.is_cpu else 2**25) // columns, 256), count)
        table, parts = xp.empty((columns, size), dtype=xp.float64, device=x.device), []
        heaviest = rows.heaviest()
        pivot = xp.asarray(xp.concatenate([nimble(heaviest.x)[0], nimble(heaviest.y)[0]]), dtype=xp.float64)
        for start in range(0, count, size):
            chunk, span = table[:, : count - start], slice(start, start + size)
            chunk[: len(x)], chunk[len(x) :] = x[:, span], y[:, span]
            low, high = xp.amin(chunk, 1), xp.amax(chunk, 1)
            chunk -= pivot[:, None]
            weighted = chunk if rows.weight is None else chunk * nimble(rows.weight)[span]
            parts.append(stack([low, high, weighted.sum(1), dots(weighted, chunk), pivot]))
        summary = parts[0] if count == size else merge_summaries(stack(parts).swapaxes(0, 1)[:4], pivot)
        return to_device(summary, rows.x.device)

    @staticmethod
    def outside(x: Tensor, fence: Fence) -> Tensor:
        """The positions of the rows that are outside the fence, of at most 2³² rows."""
        values = nimble(x)
        xp = library(values)
        inside = xp.ones(len(values), dtype=xp.bool, device=values.device)
        low, high = fence.low.tolist(), fence.high.tolist()
        for column, (start, stop) in enumerate(pairwise(fence.starts.tolist())):
            if start < stop:
                value = xp.asarray(values[:, column], dtype=xp.float64)
                inside &= reduce(or_, ((value >= low[at]) & (value <= high[at]) for at in range(start, stop)))
        return positions(to_device(~inside, x.device))

    @np.errstate(all="ignore")
    def evaluate(self, x: Tensor, weights: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """(rows, targets): scaled predictions, in float64."""
        dtype = without_tf32(dtype, x.device)
        predictions = empty((weights.shape[1], len(x)), torch.float64, x.device)
        out, factors, size = nimble(predictions), nimble(weights.to(dtype)).T, self._chunk_rows(x)
        for start in range(0, len(x), size):
            chunk = x if len(x) <= size else x[start : start + size]
            out[:, start : start + size] = factors @ self._features(chunk, dtype)
        return predictions.T

    def evaluate_in_box(
        self, x: Tensor, weights: Tensor, box: Array, block_rows: int
    ) -> tuple[Tensor, list[bool]]:
        """`evaluate`, and whether each block of rows may have one outside `box`, (2, inputs)."""
        return self.evaluate(x, weights), [True] * -(-x.shape[0] // block_rows)

    def square_sums(self, x: Tensor, weights: Tensor) -> Tensor:
        """(rows,): the sum of each row's squared predictions."""
        squares = nimble(self.evaluate(x, weights)).T
        squares *= squares
        return to_device(squares.sum(0), x.device)

    def gradient(
        self, rows: Rows, weights: Tensor, dtype: torch.dtype = torch.float64, huber: Tensor | None = None
    ) -> Tensor:
        """(terms + 1, targets): half the gradient of the summed loss, with that loss in the last row.

        A row's loss is weight·r², for r = prediction - scaled target. Given `huber`, a threshold δ per
        target, it is weight·(2δ|r| - δ²) beyond δ. If `rows.y` has no columns, the scaled targets are zero.
        """
        dtype = without_tf32(dtype, weights.device)
        factors = nimble(weights if dtype == torch.float64 else weights.to(dtype))
        xp, limit = library(factors), None if huber is None else nimble(huber)
        sums = xp.zeros((len(factors) + 1, factors.shape[1]), dtype=xp.float64, device=factors.device)
        for chunk in rows.split(self._chunk_rows(rows.x)):
            gradient, loss = self.expand(chunk, dtype).sums(factors, limit)
            sums[:-1] += gradient
            sums[-1] += loss
        return to_device(sums, self.basis.device)

    def gradient_and_extent(self, rows: Rows, weights: Tensor) -> tuple[Tensor, Extent]:
        """For unweighted rows, of which the model uses every input."""
        summary, inputs = as_array(self.summarise(rows)), rows.x.shape[1]
        extent = Extent(summary[0, :inputs], summary[1, :inputs], *moments(summary[:, inputs:], len(rows)))
        return self.gradient(rows, weights), extent

    def design(self, rows: Rows, dtype: torch.dtype = torch.float64) -> Tensor:
        """(terms, rows): the features of a few rows times the roots of their weights. Not to be changed."""
        features = self._features(rows.x, dtype)
        if rows.weight is not None:
            features = features * library(features).asarray(nimble(rows.weight) ** 0.5, dtype=features.dtype)
        return to_device(features, self.basis.device)

    def products(
        self, rows: Rows, dtype: torch.dtype, stripes: Stripes | None = None, box: Array | None = None
    ) -> Tensor:
        """The weighted products of a few features and the scaled targets, which come last, with one another.

        Only rows in the stripes count, and of those only the ones within `box`, (2, inputs). Rounding may
        let in a row at its very edge.
        """
        if stripes is not None:
            rows = rows.take(
                to_device((stripes.starts[:, None] + np.arange(stripes.length)).ravel(), rows.x.device)
            )
        if box is not None:
            rows = rows.take(all_but(self.outside(rows.x, Fence.around(box)), len(rows)))
        columns = self.basis.features(rows.x, dtype).double()
        if rows.y.shape[1]:
            columns = torch.cat([columns, self.basis.scaled_targets(rows.y).T])
        return columns * rows.weights() @ columns.T

    def _chunk_rows(self, x: Tensor) -> int:
        return x.shape[0] if self.keeps(x) else self.basis.chunk_rows()

    def _features(self, x: Tensor, dtype: torch.dtype) -> Nimble:
        if dtype == torch.float64 and self.keeps(x):
            return self._kept[id(x)][1].features
        return nimble(self.basis.features(x, dtype))


def without_tf32(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """`dtype`, or float64 where a global setting has torch multiply matrices with fewer digits."""
    shortened = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch.float64 if shortened else dtype


def moments(summary: Array, total_weight: float) -> tuple[Array, Array]:
    """Each column's mean and deviation, from `Kernels.summarise`."""
    linear, square, pivot = summary[2], summary[3], summary[4]  # unpacking an array ends in an exception
    offset = linear / total_weight
    return pivot + offset, np.sqrt(np.maximum(square - offset * linear, 0) / total_weight)


def merge_summaries(parts: Any, pivot: Any) -> Any:
    """One summary from the extremes and sums of several parts, as (4, parts, columns)."""
    xp = library(parts)
    return xp.concatenate([xp.amin(parts[:1], 1), xp.amax(parts[1:2], 1), parts[2:].sum(1), pivot[None]])
