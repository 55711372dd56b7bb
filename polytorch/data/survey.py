"""The first pass: checks every value, measures every column and draws a sample."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polytorch.data.dataset import Dataset
from polytorch.data.sampling import Sample, even_positions
from polytorch.errors import InputError
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows

SMALLEST_RANGE = 1e-140  # sums of squares must not underflow


class Columns(NamedTuple):
    """Weighted figures of some columns, over all rows."""

    low: Tensor
    high: Tensor
    mean: Tensor
    deviation: Tensor


@dataclass(frozen=True)
class Survey:
    rows: int
    total_weight: float
    inputs: Columns
    targets: Columns
    sample: Sample  # evenly spread over the rows
    own_rows: int  # in this worker's share


class UnusableRows(Exception):
    """Some row is not finite or has no positive weight, or there is no row."""


class _Batch(NamedTuple):
    rows: int
    weight: Tensor  # the lowest and the sum
    pivot: Tensor  # a row of the batch, so that sums of squares do not cancel
    summary: Tensor  # see `Kernels.summarise`
    sample: Sample


def take_survey(
    data: Dataset, kernels: type[Kernels], sample_size: int, random: np.random.Generator
) -> Survey:
    span = sum(data.workers.gather(len(data.share)))
    own = [_survey_batch(rows, kernels, sample_size / span, random) for rows in data.batches("scaling")]
    batches = [batch for part in data.workers.gather(own) for batch in part]
    if not batches:
        raise UnusableRows
    # Batches are merged on the host, where the figures are needed for decisions anyway.
    lightest, weights = np.array([batch.weight.tolist() for batch in batches]).T[..., None]
    pivots = np.array([batch.pivot.tolist() for batch in batches])
    low, high, linear, square = np.array([batch.summary.tolist() for batch in batches]).swapaxes(0, 1)
    total = float(weights.sum())
    if not (lightest.min() > 0 and np.isfinite(square).all() and math.isfinite(total)):
        raise UnusableRows
    ranges = high.max(0) - low.min(0)
    if ((ranges > 0) & (ranges < SMALLEST_RANGE)).any():
        schema = data.source.schema
        name = (schema.inputs + schema.targets)[np.where(ranges > 0, ranges, np.inf).argmin()].name
        raise InputError(f"{name!r} varies by less than the limit of {SMALLEST_RANGE:g}; change its unit")
    offsets = pivots - pivots[0] + linear / weights
    offset = (weights * offsets).sum(0) / total
    variance = ((square - linear / weights * linear).clip(0) + weights * (offsets - offset) ** 2).sum(
        0
    ) / total
    figures = torch.from_numpy(np.array([low.min(0), high.max(0), pivots[0] + offset, np.sqrt(variance)]))
    inputs, targets = figures.to(data.device).tensor_split([len(data.source.schema.inputs)], dim=1)
    return Survey(
        sum(batch.rows for batch in batches),
        total,
        Columns(*inputs),
        Columns(*targets),
        Sample.join([batch.sample for batch in batches]),
        sum(batch.rows for batch in own),
    )


def _survey_batch(rows: Rows, kernels: type[Kernels], rate: float, random: np.random.Generator) -> _Batch:
    x_pivot, y_pivot = rows.x[0].double(), rows.y[0].double()
    summary = [
        kernels.summarise(rows.x, rows.weight, x_pivot),
        kernels.summarise(rows.y, rows.weight, y_pivot),
    ]
    if rows.weight is None:
        weight = torch.tensor([1.0, len(rows)], dtype=torch.float64)
    else:
        weight = torch.stack([rows.weight.min(), rows.weight.sum()])
    sample = Sample(rows)
    if rate < 1:
        size = max(round(len(rows) * rate), 1)
        index = even_positions(len(rows), size, random).to(rows.x.device)
        sample = Sample(rows.take(index), x_pivot.new_full((size,), len(rows) / size))
    return _Batch(len(rows), weight, torch.cat([x_pivot, y_pivot]), torch.cat(summary, dim=1), sample)
