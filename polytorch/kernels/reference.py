"""The kernel interface, and its plain form in array operations: the reference, and the path for few rows."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polytorch.host import dots, empty, library, nimble, to_device
from polytorch.kernels.basis import Basis
from polytorch.kernels.rows import Rows

KEPT_VALUES = 2**21  # the most features to keep between passes: 16 MB


class Extent(NamedTuple):
    """Of a curve's rows: the range of the input, and the mean and deviation of the target."""

    low: float
    high: float
    mean: float
    deviation: float


class Kernels:
    """Everything that touches each row. Faster back ends override these methods and nothing else.

    Weights are (terms, targets) in float64, for scaled targets. `dtype` is the arithmetic within a row;
    sums over rows come back in float64, on the device, and are the same on every run.
    """

    name = "torch"

    def __init__(self, basis: Basis) -> None:
        self.basis = basis
        self._kept: dict[Tensor, Any] = {}  # what `_features` and `_targets` give; tensors hash by identity

    def keep(self, rows: Rows) -> bool:
        """These rows will come again, unchanged. If they are few, compute their features once, and say so."""
        if rows.x in self._kept:
            return True
        room = KEPT_VALUES - sum(math.prod(each.shape) for each in self._kept.values())
        if type(self) is Kernels and len(rows) * (len(self.basis.terms) + rows.y.shape[1]) <= room:
            self._kept |= {rows.x: self._features(rows.x, torch.float64), rows.y: self._targets(rows.y)}
        return self.keeps(rows.x)

    def keeps(self, x: Tensor) -> bool:
        return x in self._kept

    @staticmethod
    @np.errstate(all="ignore")
    def summarise(rows: Rows) -> Tensor:
        """(5, inputs + targets): each column's minimum, maximum, Σ weight·d, Σ weight·d² and pivot.

        d is a value less the pivot, which is the first row, so that no sum of squares cancels. A NaN or an
        infinity in a column makes its sums non-finite.
        """
        x, y = nimble(rows.x).T, nimble(rows.y).T
        xp, count, columns = library(x), len(rows), len(x) + len(y)
        size = min(max((2**15 if rows.x.is_cpu else 2**25) // columns, 256), count)
        parts = xp.empty((5, -(-count // size), columns), dtype=xp.float64, device=x.device)
        table = xp.empty((columns, size), dtype=xp.float64, device=x.device)
        for part, start in enumerate(range(0, count, size)):
            chunk, span = table[:, : count - start], slice(start, start + size)
            chunk[: len(x)], chunk[len(x) :] = x[:, span], y[:, span]
            if not part:
                parts[4] = chunk[:, 0]
            low, high, linear, square, pivot = parts[:, part]
            low[:], high[:] = xp.amin(chunk, 1), xp.amax(chunk, 1)
            chunk -= pivot[:, None]
            weighted = chunk if rows.weight is None else chunk * nimble(rows.weight)[span]
            linear[:], square[:] = weighted.sum(1), dots(weighted, chunk)
        summary = parts[:, 0] if count == size else merge_summaries(parts[:4], parts[4, 0])
        return to_device(summary, rows.x.device)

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

    def square_sums(self, x: Tensor, weights: Tensor) -> Tensor:
        """(rows,): the sum of each row's squared predictions."""
        return self.evaluate(x, weights).square_().sum(1)

    def gradient(
        self, rows: Rows, weights: Tensor, dtype: torch.dtype = torch.float64, huber: Tensor | None = None
    ) -> Tensor:
        """(terms + 1, targets): half the gradient of the summed loss, with that loss in the last row.

        A row's loss is weight·r², for r = prediction - scaled target. Given `huber`, a threshold δ per
        target, it is weight·(2δ|r| - δ²) beyond δ. If `rows.y` has no columns, the scaled targets are zero.
        """
        dtype = without_tf32(dtype, weights.device)
        factors = nimble(weights if dtype == torch.float64 else weights.to(dtype)).T
        xp, limit = library(factors), None if huber is None else nimble(huber)[:, None]
        sums = xp.zeros((factors.shape[1] + 1, len(factors)), dtype=xp.float64, device=factors.device)
        for chunk in rows.split(self._chunk_rows(rows.x)):
            features = self._features(chunk.x, dtype)
            residual = factors @ features
            if chunk.y.shape[1]:
                residual -= self._targets(chunk.y)
            pull = residual if limit is None else residual.clip(-limit, limit)
            lever = residual if limit is None else 2 * residual - pull
            if chunk.weight is not None:
                pull = pull * nimble(chunk.weight)
            sums[:-1] += features @ xp.asarray(pull.T, dtype=features.dtype)
            sums[-1] += dots(pull, xp.asarray(lever, dtype=pull.dtype))
        return to_device(sums, self.basis.device)

    @staticmethod
    def unrolls(rows: int, inputs: int, targets: int, terms: int) -> bool:
        """Whether such a model has a loop of its own, in which `gradient_and_extent` is one pass."""
        return False

    def gradient_and_extent(self, rows: Rows, weights: Tensor) -> tuple[Tensor, Extent]:
        """For the unweighted rows of a curve."""
        (low, _), (high, _), (_, linear), (_, square), (_, pivot) = self.summarise(rows).tolist()
        offset = linear / len(rows)
        deviation = math.sqrt(max(square / len(rows) - offset**2, 0))
        return self.gradient(rows, weights), Extent(low, high, pivot + offset, deviation)

    def design(self, rows: Rows, dtype: torch.dtype = torch.float64) -> Tensor:
        """(terms, rows): the features of a few rows times the roots of their weights. Not to be changed."""
        features = to_device(self._features(rows.x, dtype), self.basis.device)
        return features if rows.weight is None else features * rows.weight.sqrt().to(dtype)

    def _chunk_rows(self, x: Tensor) -> int:
        return len(x) if x in self._kept else self.basis.chunk_rows()

    def _features(self, x: Tensor, dtype: torch.dtype) -> Any:
        kept = dtype == torch.float64 and x in self._kept
        return self._kept[x] if kept else nimble(self.basis.features(x, dtype))

    def _targets(self, y: Tensor) -> Any:
        """(targets, rows), scaled."""
        return self._kept[y] if y in self._kept else self.basis.target_rows(y)


def without_tf32(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """`dtype`, or float64 where a global setting has torch multiply matrices with fewer digits."""
    shortened = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch.float64 if shortened else dtype


def merge_summaries(parts: Any, pivot: Any) -> Any:
    """One summary from the extremes and sums of several parts, as (4, parts, columns)."""
    xp = library(parts)
    return xp.concatenate([xp.amin(parts[:1], 1), xp.amax(parts[1:2], 1), parts[2:].sum(1), pivot[None]])
