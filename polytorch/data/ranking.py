"""A sample of one input, spread over its ranks.

Sums of polynomials over it are far nearer to the true ones than those over a random sample.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from polytorch.data.sampling import Sample
from polytorch.host import Array
from polytorch.kernels.rows import Rows

RANKED_ROWS = 1_024
SORTED_ROWS = 32_768  # with more, sorting costs as much as the passes that it saves
WIDEST_STEP = 1 / 8  # between its values, as a share of the central range or of their distance, if further
STEPS_PER_POWER = 4


class _Runs(NamedTuple):
    middles: NDArray[np.int64]
    lengths: Array
    singles: int  # at each end, before the first row that is left out


def by_rank(ordered: NDArray[Any], median: float, width: float, degree: int) -> Sample | None:
    """From the sorted column, the middle value of each run of ranks, with no targets.

    None if the values come in levels or clusters, as a polynomial may be huge on a row between them.
    """
    middles, lengths, singles = _runs(len(ordered), min(RANKED_ROWS, len(ordered) // 4))
    values = ordered.take(middles, 0)
    inner = np.subtract(values[singles - 1 : len(values) + 1 - singles, 0], median, dtype=np.float64)
    steps = inner[1:] - inner[:-1]
    too_wide = steps > WIDEST_STEP * np.maximum(abs(inner[1:]), width)
    if np.count_nonzero(too_wide) or np.count_nonzero(steps) < STEPS_PER_POWER * degree:
        return None
    return Sample(Rows(torch.from_numpy(values), torch.from_numpy(values[:, :0])), torch.from_numpy(lengths))


@lru_cache(maxsize=8)
def _runs(rows: int, count: int) -> _Runs:
    """They shrink to single rows at both ends, where the tails are."""
    share = np.arange(count + 1) / count
    skipped = np.rint((rows - count) * share * share * share * (10 + share * (6 * share - 15)))
    edges = np.arange(count + 1) + skipped.astype(np.int64)
    # A run of even length has two middles, which are taken in turns.
    middles = (edges[:-1] + edges[1:] - np.arange(count) % 2) // 2
    return _Runs(middles, np.diff(edges).astype(np.float64), int(skipped.searchsorted(1)) - 1)
