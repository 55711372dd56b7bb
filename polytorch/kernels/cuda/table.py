"""Many terms: a chunk's factors go into a table, (tiles, slots, TILE), which the other kernels read."""

from abc import abstractmethod
from itertools import accumulate

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from polytorch.kernels.basis import Basis
from polytorch.kernels.cuda.common import kernel, load_aim, load_outcome, pull_and_lever, rows_from
from polytorch.kernels.cuda.layout import Numbers
from polytorch.kernels.cuda.method import Method, count, strided
from polytorch.kernels.rows import Rows

TILE = tl.constexpr(128)  # rows
PULLED_ROWS = 1024


class Tabulated(Method):
    """Tabulates, predicts, takes each row's pull, and sums the terms times those."""

    def __init__(
        self, basis: Basis, numbers: Numbers, dtype: torch.dtype, cells: NDArray[np.int64], cell_count: int
    ) -> None:
        super().__init__(basis, numbers, dtype, cells, cell_count)
        starts = list(accumulate(self.powers.limits, initial=1))
        self._inputs = self.upload(np.array([[*self.powers.columns, 0], starts], np.int32).T)
        self.slots = starts[-1]

    def predict(self, x: Tensor, cells: Tensor) -> Tensor:
        return self.predict_from(self.tabulate(x), cells)[:, : len(x)]

    def accumulate(self, rows: Rows, cells: Tensor, huber: Tensor | None) -> Tensor:
        table = self.tabulate(rows.x)
        pulls = self.predict_from(table, cells)
        losses = self.aims.new_empty(count(pulls.shape[1], PULLED_ROWS), len(cells), 1)
        take_pulls[(losses.numel(),)](
            *self.outcomes(rows, len(cells), huber), len(rows), len(cells), pulls, losses, PULLED_ROWS,
            enable_fp_fusion=False,
        )  # fmt: skip
        return torch.cat([self.sum_terms(table, pulls), losses.sum(0)], dim=1)

    def tabulate(self, x: Tensor) -> Tensor:
        table = x.new_empty(count(len(x), TILE.value), self.slots, TILE.value, dtype=self.dtype)
        tabulate_powers[(len(table),)](
            *strided(x), len(x), len(self._inputs) - 1, self._inputs, *self.numbers, table, self.slots,
            enable_fp_fusion=False,
        )  # fmt: skip
        return table

    @abstractmethod
    def predict_from(self, table: Tensor, cells: Tensor) -> Tensor:
        """(targets, tiles · TILE)."""

    @abstractmethod
    def sum_terms(self, table: Tensor, pulls: Tensor) -> Tensor:
        """(targets, cells), in float64."""


@triton.jit
def _standardised(
    x: tl.tensor, x_column: tl.tensor, plan: tl.tensor, frame: tl.tensor, at: tl.tensor
) -> tl.tensor:
    value = tl.load(x + tl.load(plan + 2 * at).to(tl.int64) * x_column).to(tl.float64)
    return (value - tl.load(frame + 2 * at)) * tl.load(frame + 2 * at + 1)


@kernel
def tabulate_powers(
    x: tl.tensor,
    x_row: tl.int64,
    x_column: tl.int64,
    rows: tl.int64,
    inputs: tl.int32,
    plan: tl.tensor,  # (inputs + 1, 2): each input's column and first slot
    frame: tl.tensor,
    mixing: tl.tensor,
    recurrence: tl.tensor,
    table: tl.tensor,
    slots: tl.int32,
) -> None:
    """ψ for one tile. Compiled with no implicit multiply-adds: `u - shift` rounds on its own.

    Inputs to be whitened wait in their first slots, and the last is done first, as no other needs it.
    """
    tile = tl.program_id(0).to(tl.int64)
    x += rows_from(tile * TILE, rows, tl.arange(0, TILE))[0] * x_row
    table += tile * slots * TILE + tl.arange(0, TILE)
    tl.store(table, 1.0)
    at = inputs * 0
    if mixing is not None:
        while at < inputs:
            tl.store(table + tl.load(plan + 2 * at + 1) * TILE, _standardised(x, x_column, plan, frame, at))
            at += 1
    at = inputs - 1
    while at >= 0:
        if mixing is None:
            u = _standardised(x, x_column, plan, frame, at).to(table.dtype.element_ty)
        else:
            tl.debug_barrier()
            u, earlier = tl.zeros((TILE,), table.dtype.element_ty), 0
            while earlier <= at:
                plain = tl.load(table + tl.load(plan + 2 * earlier + 1) * TILE)
                u = tl.fma(plain, tl.load(mixing + at * inputs + earlier), u)
                earlier += 1
            tl.debug_barrier()
        before, value = tl.full((TILE,), 0, u.dtype), tl.full((TILE,), 1, u.dtype)
        slot, stop = tl.load(plan + 2 * at + 1), tl.load(plan + 2 * at + 3)
        while slot < stop:
            step = recurrence + 2 * slot - 2
            before, value = value, tl.fma(u - tl.load(step), value, before * tl.load(step + 1))
            tl.store(table + slot * TILE, value)
            slot += 1
        at -= 1


@kernel
def take_pulls(
    y: tl.tensor,
    y_row: tl.int64,
    y_column: tl.int64,
    weight: tl.tensor,
    weight_row: tl.int64,
    aims: tl.tensor,
    huber: tl.tensor,
    rows: tl.int64,
    targets: tl.int32,
    predictions: tl.tensor,  # (targets, tiles · TILE)
    losses: tl.tensor,  # (parts, targets), in float64
    ROWS: tl.constexpr,
) -> None:
    """Turns ROWS predictions of one target into their pulls, and sums their loss."""
    target, start = (
        (tl.program_id(0) % targets).to(tl.int64),
        (tl.program_id(0) // targets).to(tl.int64) * ROWS,
    )
    row, inside = rows_from(start, rows, tl.arange(0, ROWS))
    length = tl.cdiv(rows, TILE) * TILE
    predictions += target * length + start + tl.arange(0, ROWS)
    outcome = load_outcome(y + target * y_column, y_row, weight, weight_row, row)
    prediction = tl.load(predictions, inside, 0.0)
    pull, lever = pull_and_lever(prediction, outcome, load_aim(aims, huber, target), inside)
    tl.store(predictions, pull, start + tl.arange(0, ROWS) < length)
    tl.store(losses + tl.program_id(0), tl.sum((pull * lever).to(tl.float64)))
