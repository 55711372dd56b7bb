"""The rows that an even sample misses but that shape a polynomial: far tails and rare levels."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from polytorch.data.sampling import PrioritySampler, Sample, even_positions
from polytorch.data.selection import Part

GLIMPSE_ROWS = 512
STRAY_ROWS = 8_192
SCAN_VALUES = 2**19
# A value strays when it lies this many widths of the central 90% beyond it: 6.6 deviations, if normal.
REACH = 1.5


@dataclass(frozen=True)
class Coverage:
    """A sample in two strata that together stand for all rows, and what each input can carry."""

    bulk: Sample
    strays: Sample | None
    median: Tensor
    width: Tensor  # of the central values; positive
    levels: dict[int, Tensor]  # the distinct values of the inputs that have no more of them than asked

    def whole(self) -> Sample:
        return self.bulk if self.strays is None else Sample.join([self.bulk, self.strays])

    def sample(self, size: int, random: np.random.Generator) -> Sample:
        """At most `size` rows. Strays take up to a quarter of them."""
        if self.strays is None:
            return self.bulk.thinned(size, random)
        strays = self.strays
        if len(strays) > size // 4:
            sampler = PrioritySampler(size // 4, strays.rows[:0], int(random.integers(2**63)))
            sampler.offer(strays.rows, _importance(strays.rows.x, self.median, self.width), strays.counts())
            strays = sampler.sample()
        return Sample.join([self.bulk.thinned(size - len(strays), random), strays])


def cover(part: Part, degree: int, seed: int) -> Coverage:
    """Find the strays, and the inputs with at most `degree` distinct values. Plain data need no pass."""
    sample = part.survey.sample
    x = sample.rows.x
    if len(x) > GLIMPSE_ROWS:
        x = x.index_select(0, even_positions(len(x), GLIMPSE_ROWS, np.random.default_rng(seed)).to(x.device))
    glimpse = np.sort(x.cpu().numpy().astype(np.float64), axis=0)
    low, median, high = glimpse[[len(glimpse) // 20, len(glimpse) // 2, -1 - len(glimpse) // 20]]
    few = np.flatnonzero((glimpse[1:] != glimpse[:-1]).sum(0) < degree).tolist()
    known = {column: torch.from_numpy(np.unique(glimpse[:, column])).to(x.device) for column in few}
    lowest, highest = part.survey.inputs.low.cpu().numpy(), part.survey.inputs.high.cpu().numpy()
    width = np.where(high > low, high - low, np.where(highest > lowest, highest - lowest, 1))
    bounds = np.array([low - REACH * (high - low), high + REACH * (high - low), median, width])
    floor, ceiling, center, spread = torch.from_numpy(bounds).to(x.device)
    inside = (lowest >= bounds[0]).all() and (highest <= bounds[1]).all()
    if len(glimpse) == part.survey.rows or (inside and not known):
        return Coverage(sample, None, center, spread, known)

    levels = dict(known)

    def straying(values: Tensor) -> Tensor:
        mask = values.new_zeros(len(values), dtype=torch.bool)
        if not inside:
            mask = (values.clamp(floor, ceiling) != values).any(1)
        for column, seen in known.items():
            new = ~torch.isin(values[:, column], seen)
            mask |= new
            if len(levels[column]) <= degree:
                levels[column] = torch.cat([levels[column], values[new, column]]).unique()[: degree + 1]
        return mask

    sampler = PrioritySampler(STRAY_ROWS, sample.rows[:0], seed + part.data.workers.rank)
    scan_values = SCAN_VALUES * (128 if center.is_cuda else 1)
    for rows in part.data.batches("scaling", max(scan_values // len(center), 1)):
        found = rows.where(straying(rows.x.double()))
        sampler.offer(found, _importance(found.x, center, spread))
    strays = sampler.sample(part.data.workers)
    usual = ~straying(sample.rows.x.double())
    parts = part.data.workers.gather(levels)
    levels = {column: torch.cat([each[column] for each in parts]).unique() for column in known}
    return Coverage(
        Sample(sample.rows.where(usual), sample.counts()[usual]) if len(strays) else sample,
        strays if len(strays) else None,
        center,
        spread,
        {column: values for column, values in levels.items() if len(values) <= degree},
    )


def _importance(x: Tensor, median: Tensor, width: Tensor) -> Tensor:
    return 1 + ((x - median) / width).abs().amax(1).clamp(max=1e6) ** 4
