"""The rows that an even sample misses but that shape a polynomial: far tails and rare levels."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from polytorch.data.sampling import PrioritySampler, Sample, even_positions
from polytorch.data.selection import Part
from polytorch.host import Array, as_array, beside, library, nimble, to_device

ALL_ROWS = 10_000  # past this, a preconditioner may see only a quarter of the rows
ROUGH_ROWS = 4_096  # up to here no sample misses a row
GLIMPSE_ROWS = 512  # of those, for a first look at each input
STRAY_ROWS = 8_192
SCAN_VALUES = 2**19
# A value strays when it lies this many widths of the central 90% beyond it: 6.6 deviations, if normal.
REACH = 1.5


@dataclass(frozen=True)
class Coverage:
    """A sample in two strata that together stand for all rows, and what each input can carry."""

    bulk: Sample
    strays: Sample | None
    rough: Sample  # an even sample of all rows, of at most `ROUGH_ROWS`
    median: Array
    width: Array  # of the central values or, where those are all equal, of all; positive
    unit: Array  # the same, but there the deviation, so that the furthest rows stand out
    floor: Array  # beyond these two, a value strays
    ceiling: Array
    levels: dict[int, Array]  # the distinct values of the inputs that have no more of them than asked

    def whole(self) -> Sample:
        return self.bulk if self.strays is None else Sample.join([self.bulk, self.strays])

    def spans(self, low: Array, high: Array) -> bool:
        """Whether no value in this range would stray."""
        return bool((low >= self.floor).all() and (high <= self.ceiling).all())

    def distances(self, x: Tensor, unit: Array) -> Tensor:
        """(rows,): how many of these units from the median each row's furthest value lies."""
        return ((x - to_device(self.median, x.device)).abs_() / to_device(unit, x.device)).amax(1)

    def sample(self, size: int, seed: int | np.random.Generator) -> Sample:
        """At most `size` rows. Strays take up to a quarter of them."""
        if self.strays is None and len(self.rough) <= size <= ROUGH_ROWS:
            return self.rough
        if self.strays is None:
            return self.bulk.thinned(size, seed)
        strays, random = self.strays, np.random.default_rng(seed)
        if len(strays) > size // 4:
            sampler = PrioritySampler(size // 4, strays.rows[:0], int(random.integers(2**63)))
            sampler.offer(strays.rows, _importance(strays.rows.x, self), strays.counts())
            strays = sampler.sample()
        return Sample.join([self.bulk.thinned(size - len(strays), random), strays])


def cover(part: Part, degree: int, seed: int) -> Coverage:
    """Find the strays, and the inputs with at most `degree` distinct values. Plain data need no pass."""
    sample, inputs = part.survey.sample, part.survey.inputs
    rows = part.survey.rows
    size = rows if rows <= ROUGH_ROWS else min(max(rows, ALL_ROWS) // 4, ROUGH_ROWS)
    x = as_array((rough := sample.thinned(size, seed)).rows.x)
    some = x if len(x) <= 2 * GLIMPSE_ROWS else x.take(even_positions(len(x), GLIMPSE_ROWS, seed + 1), 0)
    glimpse = np.array(some.T, np.float64, order="C")
    glimpse.sort()
    count = glimpse.shape[1]
    low, median, high = glimpse[:, count // 20], glimpse[:, count // 2], glimpse[:, -1 - count // 20]
    steps = (glimpse[:, 1:] != glimpse[:, :-1]).sum(1).tolist()
    known = {
        column: np.unique(x[:, column]).astype(float) for column, each in enumerate(steps) if each < degree
    }
    known = {column: values for column, values in known.items() if len(values) <= degree}
    central = width = unit = high - low
    if not central.all():
        width, unit = (
            np.where(central > 0, central, np.where(spread > 0, spread, 1))
            for spread in (inputs.high - inputs.low, inputs.deviation)
        )
    floor, ceiling = low - REACH * central, high + REACH * central
    plain = Coverage(sample, None, rough, median.copy(), width, unit, floor, ceiling, known)
    if len(rough) == rows or (not known and plain.spans(inputs.low, inputs.high)):
        return plain
    return _with_strays(part, plain, degree, seed)


def _with_strays(part: Part, plain: Coverage, degree: int, seed: int) -> Coverage:
    """One pass, for the rows that lie far out or at a level that `plain` has not seen."""
    inputs = part.survey.inputs
    tailed = np.flatnonzero((inputs.low < plain.floor) | (inputs.high > plain.ceiling)).tolist()
    data, sample, levels = part.data, plain.bulk, dict(plain.levels)

    def straying(x: Tensor) -> Tensor:
        values = nimble(x.double())
        xp = library(values)
        mask = xp.zeros(len(values), dtype=xp.bool, device=values.device)
        for column in tailed:
            mask |= (values[:, column] < plain.floor[column]) | (values[:, column] > plain.ceiling[column])
        for column, seen in plain.levels.items():
            new = ~xp.isin(values[:, column], beside(values, seen))
            mask |= new
            if len(levels[column]) <= degree:
                found = as_array(xp.unique(values[new, column])[: degree + 1])
                levels[column] = np.union1d(levels[column], found)
        return to_device(mask, x.device)

    sampler = PrioritySampler(STRAY_ROWS, sample.rows[:0], seed + data.workers.rank)
    scan_values = SCAN_VALUES * (128 if data.device.type == "cuda" else 1)
    for rows in data.batches("scaling", max(scan_values // len(plain.median), 1)):
        if len(found := rows.where(straying(rows.x))):
            sampler.offer(found, _importance(found.x, plain))
    strays = sampler.sample(data.workers)
    usual = ~straying(sample.rows.x)
    parts = data.workers.gather(levels)
    levels = {column: np.unique(np.concatenate([each[column] for each in parts])) for column in levels}
    levels = {column: values for column, values in levels.items() if len(values) <= degree}
    if not len(strays):
        return replace(plain, levels=levels)
    return replace(plain, bulk=sample.where(usual), strays=strays, levels=levels)


def _importance(x: Tensor, coverage: Coverage) -> Tensor:
    return coverage.distances(x, coverage.unit).clamp_(max=1e6).square_().square_().add_(1)
