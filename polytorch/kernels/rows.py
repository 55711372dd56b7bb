"""A batch of rows, the unit that every kernel works on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from polytorch.host import filled, joined, library, nimble, to_device
from polytorch.kernels.apart import Apart
from polytorch.threads import assist, thread_count

SHARED_ROWS = 32_768
LONG_COLUMN = 1_024  # rows that repay a call for each column


@dataclass(frozen=True, slots=True)
class Rows:
    """Raw values in float32 or float64 with any strides, often views of the user's own arrays."""

    x: Tensor  # (rows, inputs)
    y: Tensor  # (rows, targets)
    weight: Tensor | None = None  # (rows,), float64; multiplies the squared residual

    def __len__(self) -> int:
        return self.x.shape[0]

    @property
    def count(self) -> int:
        """How many of them a kernel uses."""
        return len(self)

    def __getitem__(self, span: slice) -> Rows:
        return self.map(lambda values: values[span])

    def map(self, change: Callable[[Tensor], Tensor]) -> Rows:
        return Rows(change(self.x), change(self.y), None if self.weight is None else change(self.weight))

    def take(self, index: Tensor) -> Rows:
        """A copy of the rows numbered in `index`."""
        if not (index.is_cpu and len(index) >= SHARED_ROWS and thread_count() > 1):
            return self.map(partial(take, index=index))
        y = assist(partial(take, self.y, index))  # each waits on memory row by row
        return Rows(
            take(self.x, index), y.result(), None if self.weight is None else take(self.weight, index)
        )

    def heaviest(self) -> Rows:
        """One row: the first of those that weigh most."""
        if self.weight is None:
            return self[:1]
        return self.take(to_device(nimble(self.weight).argmax(0, keepdims=True), self.weight.device))

    def where(self, mask: Tensor) -> Rows:
        """A copy of the rows where `mask` is true."""
        return self.take(positions(mask))

    def to(self, device: torch.device) -> Rows:
        return self if self.x.device == device else self.map(lambda values: values.to(device))

    def split(self, size: int) -> Iterator[Rows]:
        """Consecutive views of at most `size` rows."""
        if 0 < len(self) <= size:
            return iter([self])
        return (self[start : start + size] for start in range(0, len(self), size))

    def untargeted(self) -> Rows:
        """The same inputs and weights, with no targets."""
        return Rows(self.x, self.y[:, :0], self.weight)

    def weights(self) -> Tensor:
        """The weights, or ones where there are none."""
        return filled((len(self),), 1, self.x.device) if self.weight is None else self.weight

    def reweighted(self, factor: Tensor) -> Rows:
        return Rows(self.x, self.y, factor if self.weight is None else self.weight * factor)

    @staticmethod
    def join(parts: Sequence[Rows]) -> Rows:
        """The parts one after another."""
        if len(parts) == 1:
            return parts[0]
        weighted = any(part.weight is not None for part in parts)
        return Rows(
            joined([part.x for part in parts]),
            joined([part.y for part in parts]),
            joined([part.weights() for part in parts]) if weighted else None,
        )


def positions(mask: Tensor) -> Tensor:
    return torch.from_numpy(mask.numpy().nonzero()[0]) if mask.is_cpu else mask.nonzero()[:, 0]


def all_but(index: Tensor, count: int) -> Tensor:
    """The positions below `count` that are not in `index`."""
    left_out = nimble(index)
    xp = library(left_out)
    mask = xp.ones(count, dtype=xp.bool, device=left_out.device)
    mask[left_out] = False
    return positions(to_device(mask, index.device))


def take(values: Tensor | Apart, index: Tensor) -> Tensor:
    if isinstance(values, Apart):
        return values.take(index.numpy())
    if not values.is_cpu:
        return values.index_select(0, index)
    array, chosen = values.numpy(), index.numpy()  # twice as fast as torch
    if array.flags.c_contiguous:
        return torch.from_numpy(array.take(chosen, 0))
    if array.strides[0] != array.itemsize or len(chosen) < LONG_COLUMN:
        return torch.from_numpy(array[chosen])  # `take` would first copy a strided array whole
    columns = np.empty((array.shape[1], len(chosen)), array.dtype)
    for column, out in zip(array.T, columns, strict=True):
        column.take(chosen, out=out, mode="wrap")  # the default mode fills a buffer first
    return torch.from_numpy(columns.T)
