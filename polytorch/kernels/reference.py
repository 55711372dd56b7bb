"""The kernel interface, and its plain torch form: the reference, and the path for small inputs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from polytorch.host import dots, empty, library, nimble, to_device
from polytorch.kernels.basis import Basis
from polytorch.kernels.rows import Rows

KEPT_VALUES = 2**21  # the most features to keep between passes: 16 MB


class _Chunk(NamedTuple):
    rows: Rows
    features: Any  # (terms, rows)
    targets: Any  # (targets, rows), scaled


class Kernels:
    """Everything that touches each row. Faster back ends override these methods and nothing else.

    Weights are (terms, targets) in float64, for scaled targets. `dtype` is the arithmetic within a row;
    sums over rows come back in float64, on the device, and are the same on every run.
    """

    name = "torch"

    def __init__(self, basis: Basis) -> None:
        self.basis = basis
        self._kept: _Chunk | None = None

    def keep(self, rows: Rows) -> None:
        """These rows will come again and again, unchanged. If they are few, compute their features once."""
        small = type(self) is Kernels and len(rows) * len(self.basis.terms) <= KEPT_VALUES
        if small and not self.keeps(rows):
            self._kept = self._chunk(rows, torch.float64)

    def keeps(self, rows: Rows) -> bool:
        return self._kept is not None and rows is self._kept.rows

    @staticmethod
    @np.errstate(all="ignore")
    def summarise(values: Tensor, weight: Tensor | None) -> Tensor:
        """(5, columns): minimum, maximum, Σ weight·(value - pivot), Σ weight·(value - pivot)² and the pivot.

        The pivot is the first row, so that no sum of squares cancels. A NaN or an infinity in a column makes
        its sums non-finite.
        """
        table = nimble(values)
        xp, (rows, columns) = library(table), table.shape
        size = max((2**16 if values.is_cpu else 2**25) // columns, 256)
        parts = xp.empty((5, -(-rows // size), columns), dtype=xp.float64, device=table.device)
        parts[4] = table[0]
        for part, start in enumerate(range(0, rows, size)):
            chunk = table[start : start + size].T
            offsets = xp.empty(chunk.shape, dtype=xp.float64, device=table.device)
            offsets[:] = chunk
            low, high, linear, square, pivot = parts[:, part]
            xp.amin(offsets, 1, out=low)
            xp.amax(offsets, 1, out=high)
            offsets -= pivot[:, None]
            weighted = offsets if weight is None else offsets * nimble(weight)[start : start + size]
            linear[:], square[:] = weighted.sum(1), dots(weighted, offsets)
        if rows <= size:
            return to_device(parts[:, 0], values.device)
        return merge_summaries(to_device(parts[:4], values.device), values[0])

    @np.errstate(all="ignore")
    def evaluate(self, x: Tensor, weights: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """(rows, targets): scaled predictions, in float64."""
        dtype = without_tf32(dtype, x.device)
        predictions = empty((weights.shape[1], len(x)), torch.float64, x.device)
        out, factors, size = nimble(predictions), nimble(weights.to(dtype)).T, self.basis.chunk_rows()
        for start in range(0, len(x), size):
            out[:, start : start + size] = factors @ nimble(
                self.basis.features(x[start : start + size], dtype)
            )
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
        factors = nimble(weights.to(dtype)).T
        xp, limit = library(factors), None if huber is None else nimble(huber)[:, None]
        sums = xp.zeros((factors.shape[1] + 1, len(factors)), dtype=xp.float64, device=factors.device)
        for chunk, features, targets in self._chunks(rows, dtype):
            residual = factors @ features
            if len(targets):
                residual -= targets
            pull = residual if limit is None else residual.clip(-limit, limit)
            lever = residual if limit is None else 2 * residual - pull
            if chunk.weight is not None:
                pull = pull * nimble(chunk.weight)
            sums[:-1] += features @ xp.asarray(pull.T, dtype=features.dtype)
            sums[-1] += dots(pull, xp.asarray(lever, dtype=pull.dtype))
        return to_device(sums, self.basis.device)

    def design(self, rows: Rows, dtype: torch.dtype = torch.float64) -> Tensor:
        """(terms, rows): the features of a few rows times the roots of their weights. Not to be changed."""
        if self._kept is not None and self.keeps(rows) and dtype == torch.float64:
            features = to_device(self._kept.features, self.basis.device)
        else:
            features = self.basis.features(rows.x, dtype)
        return features if rows.weight is None else features * rows.weight.sqrt().to(dtype)

    def _chunks(self, rows: Rows, dtype: torch.dtype) -> Iterator[_Chunk]:
        if self._kept is not None and self.keeps(rows) and dtype == torch.float64:
            yield self._kept
        else:
            yield from (self._chunk(chunk, dtype) for chunk in rows.split(self.basis.chunk_rows()))

    def _chunk(self, rows: Rows, dtype: torch.dtype) -> _Chunk:
        targets = self.basis.scaled_targets(rows.y) if rows.y.shape[1] else rows.y
        return _Chunk(rows, nimble(self.basis.features(rows.x, dtype)), nimble(targets).T)


def without_tf32(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """`dtype`, or float64 where a global setting has torch multiply matrices with fewer digits."""
    shortened = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch.float64 if shortened else dtype


def merge_summaries(parts: Tensor, pivot: Tensor) -> Tensor:
    """One summary from the extremes and sums of several parts, as (4, parts, columns)."""
    return torch.cat([parts[:1].amin(1), parts[1:2].amax(1), parts[2:].sum(1), pivot[None]])
