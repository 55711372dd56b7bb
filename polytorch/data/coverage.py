"""The sample that a fit scales, preconditions and tries things on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from polytorch.data.sampling import PrioritySampler, Sample
from polytorch.host import Array, as_array, beside, library, nimble, to_device
from polytorch.kernels.basis import standardise
from polytorch.kernels.fence import Fence
from polytorch.kernels.reference import Kernels

ROUGH_ROWS = 4_096


@dataclass(frozen=True)
class Coverage:
    """A sample in two strata that together stand for all rows, and what each input can carry."""

    bulk: Sample
    strays: Sample | None
    rough: Sample  # an even sample of all rows, of at most `ROUGH_ROWS` unless they are at hand
    median: Array
    width: Array  # of the central values or, where those are all equal, of all; positive
    unit: Array  # the same, but there the deviation, so that the furthest rows stand out
    box: Array  # (2, inputs): the floor and the ceiling, beyond which a value strays
    levels: dict[int, Array]  # the distinct values of the inputs that have no more of them than asked
    at_hand: bool  # `bulk` is every row, and they are too few for compiled kernels
    strays_in_bulk: bool = False  # only if at hand, where a scan would gain nothing by taking them out
    clustered: bool = False  # so a high power may be huge on a lone row, even within the box
    ranked: Sample | None = None  # for a curve, the sample that its scaling is to be fitted on
    lone: Sample | None = None  # rows between clusters, to be added to any other sample for the scaling

    @cached_property
    def whole(self) -> Sample:
        return self.bulk if self.strays is None else Sample.join([self.bulk, self.strays])

    @cached_property
    def with_every_stray(self) -> Sample:
        """A small sample for scaling and for trials, which may fail on only the furthest rows."""
        if self.strays is None:
            return self.sample(ROUGH_ROWS, 0)
        return (
            self.whole
            if len(self.bulk) <= ROUGH_ROWS
            else Sample.join([self.bulk.thinned(ROUGH_ROWS, 0), self.strays])
        )

    def spans(self, low: Array, high: Array) -> bool:
        """Whether this range lies within the box."""
        return all(((low >= self.box[0]) & (high <= self.box[1])).tolist())

    def distances(self, x: Tensor, unit: Array) -> Tensor:
        """(rows,): how many of these units from the median each row's furthest value lies."""
        values = nimble(x)
        offsets = standardise(values, beside(values, self.median), beside(values, 1 / unit), ())
        return to_device(library(values).amax(abs(offsets), 0), x.device)

    def importance(self, x: Tensor) -> Tensor:
        """(rows,): what to draw strays by, where there are too many to keep."""
        return self.distances(x, self.unit).nan_to_num_(1e6).clamp_(max=1e6).square_().square_().add_(1)

    def sample(self, size: int, seed: int | np.random.Generator) -> Sample:
        """At most `size` rows. Where not all fit, strays get a quarter. Those in the bulk come on top."""
        if self.strays_in_bulk:
            return self._with_strays_on_top(size, seed)
        if self.strays is None:
            return self.rough if len(self.rough) == size else self.bulk.thinned(size, seed)
        if len(self.bulk) + len(self.strays) <= size:
            return self.whole
        strays, random = self.strays, np.random.default_rng(seed)
        if len(strays) > size // 4:
            sampler = PrioritySampler(size // 4, strays.rows[:0], int(random.integers(2**63)))
            sampler.offer(strays.rows, self.importance(strays.rows.x), strays.counts())
            strays = sampler.sample()
        return Sample.join([self.bulk.thinned(size - len(strays), random), strays])

    def _with_strays_on_top(self, size: int, seed: int | np.random.Generator) -> Sample:
        # The box tells no rare level, and choosing has a cost.
        if self.levels or self.clustered or len(self.bulk) <= 3 * size:
            return self.bulk
        outside = as_array(Kernels.outside(self.bulk.rows.x, Fence.around(self.box)))
        size += len(outside)
        return self.bulk.thinned_besides(outside, size, seed) if size < len(self.bulk) else self.bulk
