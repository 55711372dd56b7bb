"""Rows of which some are left out, but that stay where they lie."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from polytorch.host import CACHED_VALUES
from polytorch.kernels.rows import Rows, positions, take


@dataclass(frozen=True)
class Masked(Rows):
    """On a CPU, for the compiled kernels, which skip a row for less than a copy of it would cost.

    Positions and the length take in every row. One that is left out may hold anything, even NaN.
    """

    used: Tensor = field(kw_only=True)  # (rows,), bool

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(self.used.numpy()))

    def map(self, change: Callable[[Tensor], Tensor]) -> Masked:
        rows = self._unmasked.map(change)
        return Masked(rows.x, rows.y, rows.weight, used=change(self.used))

    def untargeted(self) -> Masked:
        return Masked(self.x, self.y[:, :0], self.weight, used=self.used)

    def take(self, index: Tensor) -> Rows:
        """A copy of those that are used."""
        return self._unmasked.take(take(index, positions(take(self.used, index))))

    @np.errstate(invalid="ignore")
    def heaviest(self) -> Rows:
        used = self.used.numpy()
        best = used.argmax()
        if self.weight is not None:
            weight = self.weight.numpy()
            for start in range(0, len(used), CACHED_VALUES):
                span = slice(start, start + CACHED_VALUES)
                at = start + np.fmax(weight[span] * used[span], 0).argmax()
                best = at if used[at] and weight[at] > weight[best] else best
        return self.take(torch.tensor([best]))

    def split(self, size: int) -> Iterator[Rows]:
        """Copies, for code that knows of no mask."""
        parts = zip(self._unmasked.split(size), self.used.split(size), strict=True)
        return (rows.where(used) for rows, used in parts)

    @property
    def _unmasked(self) -> Rows:
        return Rows(self.x, self.y, self.weight)
