"""The kernel interface, and its plain torch form: the reference, and the path for small inputs."""

import torch
from torch import Tensor

from polytorch.kernels.basis import Basis
from polytorch.kernels.rows import Rows


class Kernels:
    """Everything that touches each row. Faster back ends override these methods and nothing else.

    Weights are (terms, targets) in float64, for scaled targets. `dtype` is the arithmetic within a row;
    sums over rows come back in float64, on the device, and are the same on every run.
    """

    name = "torch"

    def __init__(self, basis: Basis) -> None:
        self.basis = basis

    @staticmethod
    def summarise(values: Tensor, weight: Tensor | None, pivot: Tensor) -> Tensor:
        """(4, columns): minimum, maximum, Σ weight·(value - pivot) and Σ weight·(value - pivot)².

        A NaN or an infinity in a column makes its first sum non-finite.
        """
        parts = []
        size = max((2**25 if values.is_cuda else 2**18) // values.shape[1], 1)
        for start in range(0, len(values), size):
            columns = values[start : start + size].T.contiguous().double()
            offsets = columns - pivot[:, None]
            weighted = offsets if weight is None else offsets * weight[start : start + size]
            parts.append(
                torch.stack([columns.amin(1), columns.amax(1), weighted.sum(1), (weighted * offsets).sum(1)])
            )
        return merge_summaries(parts)

    def evaluate(self, x: Tensor, weights: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """(rows, targets): scaled predictions, in float64."""
        dtype = without_tf32(dtype, x.device)
        predictions = weights.new_empty(len(x), weights.shape[1])
        size = self.basis.chunk_rows()
        for start in range(0, len(x), size):
            features = self.basis.features(x[start : start + size], dtype)
            predictions[start : start + size] = features.T @ weights.to(dtype)
        return predictions

    def gradient(
        self, rows: Rows, weights: Tensor, dtype: torch.dtype = torch.float64, huber: Tensor | None = None
    ) -> Tensor:
        """(terms + 1, targets): half the gradient of the summed loss, with that loss in the last row.

        A row's loss is weight·r², for r = prediction - scaled target. Given `huber`, a threshold δ per
        target, it is weight·(2δ|r| - δ²) beyond δ.
        """
        dtype = without_tf32(dtype, weights.device)
        sums = weights.new_zeros(len(weights) + 1, weights.shape[1])
        for chunk in rows.split(self.basis.chunk_rows()):
            features = self.basis.features(chunk.x, dtype)
            residual = features.T @ weights.to(dtype) - self.basis.scaled_targets(chunk.y)
            pull = residual if huber is None else residual.clamp(-huber, huber)
            lever = residual if huber is None else 2 * residual - pull
            if chunk.weight is not None:
                pull = pull * chunk.weight[:, None]
            sums[:-1] += features @ pull.to(dtype)
            sums[-1] += (pull * lever).sum(0)
        return sums

    def design(self, rows: Rows, dtype: torch.dtype = torch.float64) -> Tensor:
        """(terms, rows): the features of a few rows times the roots of their weights, in `dtype`."""
        features = self.basis.features(rows.x, dtype)
        return features if rows.weight is None else features.mul_(rows.weight.sqrt().to(dtype))


def without_tf32(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """`dtype`, or float64 where a global setting has torch multiply matrices with fewer digits."""
    shortened = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch.float64 if shortened else dtype


def merge_summaries(parts: list[Tensor]) -> Tensor:
    """One summary from those of several batches around the same pivot."""
    if len(parts) == 1:
        return parts[0]
    low, high, first, second = torch.stack(parts, dim=1)
    return torch.stack([low.amin(0), high.amax(0), first.sum(0), second.sum(0)])
