"""The first pass: checks every value, measures every column and draws a sample."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polytorch.data.dataset import Dataset
from polytorch.data.medians import weighted_median
from polytorch.data.sampling import Sample
from polytorch.data.schema import Schema
from polytorch.errors import InputError
from polytorch.host import Array, as_array, to_host
from polytorch.kernels.masked import Masked
from polytorch.kernels.reference import Kernels, moments
from polytorch.kernels.rows import Rows
from polytorch.threads import assist, thread_count

MANY_ROWS = 500_000
HEAVY_SHARE = 0.01  # of the total weight
SMALLEST_RANGE = 1e-140  # sums of squares must not underflow


class Columns(NamedTuple):
    """Weighted figures of some columns, over all rows."""

    low: Array
    high: Array
    mean: Array
    deviation: Array


@dataclass(frozen=True)
class Survey:
    rows: int
    total_weight: float
    lightest: float  # of the rows' weights
    inputs: Columns
    targets: Columns
    sample: Sample  # evenly spread over the rows
    own_rows: int  # in this worker's share
    guessed: bool = False  # the columns' figures are the sample's, and no other row has been checked

    @cached_property
    def robust_targets(self) -> tuple[Array, Array]:
        """Their median and typical distance from it: a few huge outliers own the mean and the deviation."""
        y, weight = self.sample.rows.y.double(), self.sample.rows.weights()
        # A heavy row that happens to be drawn stands for no others, or one outlier could own the median too.
        weight = (weight * self.sample.counts()).minimum(weight.clamp(min=HEAVY_SHARE * self.total_weight))
        median = weighted_median(y, weight)
        sizes = (y - median).abs_()
        center, typical = to_host(median, weighted_median(sizes, weight))
        if typical.all():
            return center, typical
        untied = as_array(
            torch.cat([weighted_median(each, weight * (each[:, 0] > 0)) for each in sizes.split(1, 1)])
        )
        fallback = np.minimum(self.targets.deviation, np.where(untied > 0, untied, np.inf))
        return center, np.where(typical > 0, typical, fallback)


class UnusableRows(Exception):
    """Some row is not finite or has no positive weight, or there is no row."""


class _Batch(NamedTuple):
    rows: int
    weight: Tensor | None  # the lowest and the sum, if the rows have weights
    summary: Tensor  # see `Kernels.summarise`
    sample: Sample

    @property
    def spoilt(self) -> bool:
        """Whether the survey is bound to fail. A GPU is not asked, as that would be a wait."""
        lightest = 1 if self.weight is None else self.weight[0]
        return self.summary.is_cpu and not (lightest > 0 and np.isfinite(self.summary.numpy()).all())


def take_surveys(
    sides: Sequence[Dataset], kernels: type[Kernels], sample_size: int, seed: int
) -> Iterator[Survey]:
    """Of each side in turn, once all have been read."""
    rates = [sample_size / max(sum(side.workers.gather(side.most_rows)), 1) for side in sides]
    randoms = [np.random.default_rng(seed) if rate < 1 else None for rate in rates]
    batches: list[list[_Batch]] = [[] for _ in sides]
    for at, rows in Dataset.sweep_all(sides, "scaling"):
        batches[at].append(batch := _survey_batch(rows, kernels, rates[at], randoms[at]))
        if len(rows) < len(sides[at].share) and batch.spoilt:
            break
    return map(_survey, sides, batches, strict=True)


def _survey(data: Dataset, own: list[_Batch]) -> Survey:
    batches = [batch for part in data.workers.gather(own) for batch in part]
    if not batches:
        raise UnusableRows
    summaries = to_host(*[batch.summary for batch in batches])
    lightest, weights = zip(
        *[(1.0, float(batch.rows)) if batch.weight is None else batch.weight.tolist() for batch in batches],
        strict=True,
    )
    if not min(lightest) > 0:
        raise UnusableRows
    summary, total = summaries[0] if len(batches) == 1 else _merged(summaries, weights), sum(weights)
    return Survey(
        sum(batch.rows for batch in batches),
        total,
        min(lightest),
        *column_figures(summary, total, data.source.schema),
        Sample.join([batch.sample for batch in batches]),
        sum(batch.rows for batch in own),
    )


def column_figures(summary: Array, total_weight: float, schema: Schema) -> tuple[Columns, Columns]:
    """Of the inputs and of the targets, from `Kernels.summarise`."""
    low, high, square = summary[0], summary[1], summary[3]
    if not math.isfinite(sum(square.tolist(), total_weight)):
        raise UnusableRows
    for column, spread in zip(schema.inputs + schema.targets, (high - low).tolist(), strict=True):
        if 0 < spread < SMALLEST_RANGE:
            raise InputError(
                f"{column.name!r} varies by less than the limit of {SMALLEST_RANGE:g}; change its unit"
            )
    figures, inputs = (low, high, *moments(summary, total_weight)), len(schema.inputs)
    return Columns._make([each[:inputs] for each in figures]), Columns._make(
        [each[inputs:] for each in figures]
    )


def _merged(summaries: Sequence[Array], weights: tuple[float, ...]) -> Array:
    """One summary of all the batches. Its pivot is their mean."""
    low, high, linear, square, pivots = np.array(summaries).swapaxes(0, 1)
    weight = np.array(weights)
    means = linear / weight[:, None]
    origin = pivots[weight.argmax()]
    offsets = pivots - origin + means
    offset = weight @ offsets / weight.sum()
    squares = np.maximum(square - means * linear, 0).sum(0) + weight @ (offsets - offset) ** 2
    return np.array([low.min(0), high.max(0), np.zeros_like(offset), squares, origin + offset])


def _survey_batch(
    rows: Rows, kernels: type[Kernels], rate: float, random: np.random.Generator | None
) -> _Batch:
    count = rows.count

    def draw() -> Sample:
        if isinstance(rows, Masked):
            return Sample.of_masked(rows, rate, random)
        return Sample(rows) if random is None else Sample(rows).thinned(max(round(count * rate), 1), random)

    # Drawing waits on memory row by row, so it costs little beside a pass that streams.
    drawing = assist(draw) if rows.x.is_cpu and count >= MANY_ROWS and thread_count() > 1 else None
    summary = kernels.summarise(rows)
    return _Batch(count, _weighed(rows, kernels), summary, drawing.result() if drawing else draw())


def _weighed(rows: Rows, kernels: type[Kernels]) -> Tensor | None:
    if rows.weight is None:
        return None
    if not isinstance(rows, Masked):
        return torch.stack([rows.weight.min(), rows.weight.sum()])
    weights = replace(rows.untargeted(), x=rows.weight[:, None], weight=None)
    lowest, _, offsets, _, pivot = kernels.summarise(weights)[:, 0]
    return torch.stack([lowest, offsets + pivot * rows.count])
