"""The rows that an even sample misses but that shape a polynomial: far tails and rare levels."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polytorch.data.coverage import ROUGH_ROWS, Coverage
from polytorch.data.dataset import Dataset
from polytorch.data.glimpse import GLIMPSE_ROWS, Glimpse, marks
from polytorch.data.ranking import RANKED_ROWS, SORTED_ROWS, by_rank
from polytorch.data.sampling import PrioritySampler, Sample
from polytorch.data.selection import Part
from polytorch.data.survey import Survey
from polytorch.data.workers import Workers
from polytorch.host import Array, as_array, filled, library, nimble
from polytorch.kernels.fence import Fence
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows

STRAY_ROWS, STRAY_SHARE, STRAY_VALUES = 12_288, 1 / 64, 2**20
STEEP_DEGREE = 5  # from here on, a row in a near tail or between clusters can spoil the scaling
SCAN_VALUES, SCAN_ROWS = 2**19, 2**22  # to copy at once, and for a compiled loop that copies none
# A value strays when it lies this many half-widths of the central 90% from their middle: 6.6 deviations, if
# normal.
REACH = 4
# What counts is really how far the highest power grows: up to `GROWTH` on any row, and up to `SEEN_GROWTH` on
# those of the rough sample. That rule serves on many rows, where a scan is dear, and at a steep degree.
LONG_ROWS, GROWTH, SEEN_GROWTH = 2**18, 256, 40
LESSER_GROWTH = 16  # such a tail is worth no scan of its own, but slows descent if the scan leaves it out
TAIL_ROWS, TAIL_SHARE = 6_000, 0.02  # at least this many then stray, and at most four times as many


def cover(part: Part, kernels: type[Kernels], degree: int, seed: int) -> Coverage:
    """Find the strays, and the inputs with at most `degree` distinct values. Plain data need no pass."""
    survey, sample, inputs = part.survey, part.survey.sample, part.survey.inputs
    at_hand = sample.stands_for is None and kernels is Kernels
    sortable = at_hand and degree > 1 and _is_small_curve(sample)
    if sortable and (ranked := _by_sorting(part, degree)) is not None:
        return ranked
    size = GLIMPSE_ROWS if at_hand and len(sample) > 2 * GLIMPSE_ROWS else ROUGH_ROWS
    rough = sample.thinned(size, seed)
    x = as_array(rough.rows.x)
    _, central, median, coarse = glimpse = Glimpse.of(x, degree, seed)
    seen = as_array(sample.rows.x) if at_hand and coarse else x
    levels = {column: np.unique(seen[:, column]).astype(float) for column in coarse}
    levels = {column: values for column, values in levels.items() if len(values) <= degree}
    width = unit = central[1] - central[0]
    if not all(width.tolist()):
        width, unit = (
            np.where(width > 0, width, np.where(spread > 0, spread, 1))
            for spread in (inputs.high - inputs.low, inputs.deviation)
        )
    partial = len(rough) < survey.rows
    steep = partial and degree >= STEEP_DEGREE
    by_growth = (partial and degree == 1) or (degree > 1 and survey.rows >= LONG_ROWS) or steep
    box = _box_for_degree(survey, x, central, median, degree) if by_growth else _box(central, REACH)
    gapped = glimpse.clustered() if steep and not sortable else []
    clustered = steep and (sortable or bool(gapped))
    plain = Coverage(sample, None, rough, median, width, unit, box, levels, at_hand, clustered=clustered)
    if gapped and not at_hand:
        plain = replace(plain, lone=_lone_rows(part, kernels, plain, glimpse.clusters(x, gapped), seed))
    stepped = (coarse or clustered) if at_hand else levels
    if not partial or (not stepped and plain.spans(inputs.low, inputs.high)):
        return plain
    return (
        replace(plain, strays_in_bulk=True) if at_hand else _with_strays(part, kernels, plain, degree, seed)
    )


def _is_small_curve(sample: Sample) -> bool:
    x = sample.rows.x
    return (
        RANKED_ROWS < len(sample) <= SORTED_ROWS
        and x.shape[1] == 1
        and x.is_cpu
        and sample.rows.weight is None
    )


def _by_sorting(part: Part, degree: int) -> Coverage | None:
    """None unless `by_rank` serves."""
    sample, count = part.survey.sample, part.survey.rows
    ordered = np.sort(sample.rows.x.numpy(), axis=None)[:, None]
    part.data.rows_read += count
    figures = ordered.take(marks(count), 0).astype(np.float64)
    width = figures[1] - figures[0]
    if not width.item() or (ranked := by_rank(ordered, figures[2].item(), width.item(), degree)) is None:
        return None
    box = _box(figures[:2], REACH)
    return Coverage(
        sample, None, sample, figures[2], width, width, box, {}, True, strays_in_bulk=True, ranked=ranked
    )


def _box(central: Array, reach: float) -> Array:
    """(2, inputs): the floor and the ceiling, from the ends of the central values."""
    return central + (reach - 1) / 2 * (central - central[::-1])


def _box_for_degree(survey: Survey, rough: NDArray[Any], central: Array, median: Array, degree: int) -> Array:
    """Wider for a low degree. If the rough sample shows a heavy tail, it cuts that off, and lesser ones."""
    floor, ceiling = box = _box(central, max(GROWTH ** (1 / degree), REACH))

    def tails(least: Array, most: Array, growth: float) -> NDArray[np.bool]:
        lowest, highest = median + growth ** (1 / degree) * (central - median)
        return np.array([least < lowest, most > highest])

    least, most = survey.inputs.low, survey.inputs.high
    if not tails(least, most, SEEN_GROWTH).any():
        return box
    suspects, values = tails(least, most, LESSER_GROWTH).any(0), np.zeros(rough.T.shape)
    values[suspects] = np.sort(rough.T[suspects])
    if len(rough) >= ROUGH_ROWS:  # or else they are too few to be sure of showing a tail
        least, most = np.where(suspects, values[:, 0], least), np.where(suspects, values[:, -1], most)
    if tails(least, most, SEEN_GROWTH).any():
        low, high = cut = tails(least, most, LESSER_GROWTH)
        depth = math.ceil(min(TAIL_ROWS / survey.rows, TAIL_SHARE) / cut.sum() * len(rough))
        floor[low] = floor[low].clip(values[low, depth], values[low, 4 * depth])
        ceiling[high] = ceiling[high].clip(values[high, -1 - 4 * depth], values[high, -1 - depth])
    return box


def _with_strays(part: Part, kernels: type[Kernels], plain: Coverage, degree: int, seed: int) -> Coverage:
    """One pass, for the rows that lie far out or at a level that `plain` has not seen."""
    data, sample, levels = part.data, plain.bulk, dict(plain.levels)
    fence, inputs = _fence(plain, part.survey), len(plain.median)

    def scan() -> Iterator[Rows]:
        for found in _outside(data, kernels, fence):
            x = nimble(found.x)
            for column in [column for column, seen in levels.items() if len(seen) <= degree]:
                shown = as_array(library(x).unique(x[:, column])[: degree + 1])
                levels[column] = np.union1d(levels[column], shown)
            yield found

    size = max(min(int(STRAY_SHARE * part.survey.rows), STRAY_VALUES // inputs), STRAY_ROWS)
    strays = _furthest(scan(), size, plain, seed, data.workers)
    parts = data.workers.gather(levels)
    levels = {column: np.unique(np.concatenate([each[column] for each in parts])) for column in levels}
    levels = {column: values for column, values in levels.items() if len(values) <= degree}
    if not len(strays):
        return replace(plain, levels=levels)
    bulk = sample.without(kernels.outside(sample.rows.x, fence))
    return replace(plain, bulk=bulk, strays=strays, levels=levels)


def _lone_rows(part: Part, kernels: type[Kernels], plain: Coverage, clusters: Fence, seed: int) -> Sample:
    """One pass, for the rows that lie in no cluster. The rough sample joins them, as it marked those out."""
    found = _furthest(_outside(part.data, kernels, clusters), STRAY_ROWS, plain, seed, part.data.workers)
    rough = plain.rough.rows
    return Sample.join([found, Sample(rough, filled((len(rough),), 1, rough.x.device))])


def _outside(data: Dataset, kernels: type[Kernels], fence: Fence) -> Iterator[Rows]:
    most = max(SCAN_VALUES * (128 if data.device.type == "cuda" else 1) // len(data.source.schema.inputs), 1)
    for rows in data.sweep("scaling", SCAN_ROWS if kernels.name == "numba" else most):
        index = kernels.outside(rows.x, fence)
        yield from map(rows.take, index.split(most) if len(index) > most else [index])


def _furthest(parts: Iterator[Rows], size: int, plain: Coverage, seed: int, workers: Workers) -> Sample:
    """At most `size` of these rows, drawn by how far out they lie."""
    first = list(islice(parts, 2))
    if workers.count == 1 and len(first) == 1 and len(only := first[0]) <= size:
        return Sample(only, stands_for=filled((len(only),), 1, only.x.device))
    sampler = PrioritySampler(size, plain.bulk.rows[:0], seed + workers.rank)
    for rows in filter(len, chain(first, parts)):
        sampler.offer(rows, plain.importance(rows.x))
    return sampler.sample(workers)


def _fence(plain: Coverage, survey: Survey) -> Fence:
    """An input is left free if it is known to keep within its floor and ceiling."""
    box = plain.box
    tailed = (survey.inputs.low < box[0]) | (survey.inputs.high > box[1]) | survey.guessed
    intervals = [box[:, column : column + each] for column, each in enumerate(tailed.tolist())]
    for column, seen in plain.levels.items():
        intervals[column] = np.tile(seen[(seen >= box[0, column]) & (seen <= box[1, column])], (2, 1))
    return Fence.of(intervals)
