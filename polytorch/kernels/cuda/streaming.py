"""Few terms: the plan is unrolled at compile time, and a row never leaves its thread's registers.

The kernels are compiled with no implicit multiply-adds, so `u - shift` rounds on its own.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from polytorch.kernels.basis import Basis
from polytorch.kernels.cuda.common import (
    LANES,
    aligned,
    kernel,
    load_aim,
    load_all,
    load_outcome,
    pull_and_lever,
    rows_from,
)
from polytorch.kernels.cuda.layout import Numbers, Tree, unroll
from polytorch.kernels.cuda.method import Method, span_for, strided
from polytorch.kernels.cuda.trees import add_terms, combine, side_by_side
from polytorch.kernels.rows import Rows

# Of sums in a thread's registers: beside all other numbers, beside none, and in one of several groups.
HELD_BYTES, FUSED_BYTES, GROUP_BYTES = 192, 672, 448
LONGEST_SPAN = 256 * LANES.value  # a lane adds up at most 256 rows before its sums become float64
PREDICTED_BYTES = 16 * 4 * LANES.value  # by one program, of four warps
HELD_VALUES = 4  # inputs that a lane loads at once


@dataclass(frozen=True)
class _Groups:
    stretches: tuple[Tree, ...]
    firsts: tuple[int, ...]  # the first cell of each, and then the number of all


class Streaming(Method):
    """One kernel where the sums fit in a thread's registers; otherwise it predicts, then sums by groups."""

    def __init__(self, basis: Basis, numbers: Numbers, dtype: torch.dtype) -> None:
        tree, cells = unroll(basis.terms)
        super().__init__(basis, numbers, dtype, cells, tree.cells)
        size = tree.size * dtype.itemsize
        self._tree, self._held, self._fused = tree, size <= HELD_BYTES, size <= FUSED_BYTES
        groups = 1 if self._fused else cdiv(size, GROUP_BYTES)
        firsts = tuple(tree.size * group // groups for group in range(groups + 1))
        self._groups = _Groups(
            tuple(Tree(tree.paths[start:stop]) for start, stop in pairwise(firsts)), firsts
        )

    def row_bytes(self, targets: int) -> float:
        return targets * (8 * (self.cell_count + 1) / LONGEST_SPAN + self.dtype.itemsize * (not self._fused))

    def predict(self, x: Tensor, cells: Tensor) -> Tensor:
        out = cells.new_empty(len(cells), len(x))
        tile = PREDICTED_BYTES // cells.itemsize
        predict[(cdiv(len(x), tile) * len(cells),)](
            *strided(x), len(x), len(cells), *self.numbers, cells, out,
            *self._plan(x), self._tree, tile, num_warps=4, enable_fp_fusion=False,
        )  # fmt: skip
        return out

    def accumulate(self, rows: Rows, cells: Tensor, huber: Tensor | None) -> Tensor:
        steps = max(HELD_VALUES // len(self.powers.limits), 1) if self._held else 1
        tasks = len(cells) * len(self._groups.stretches)
        span = span_for(len(rows) * tasks, steps * LANES.value, LONGEST_SPAN)
        out = self.aims.new_empty(cdiv(len(rows), span), len(cells), self.cell_count + 1)
        accumulate[(len(out) * tasks,)](
            *strided(rows.x), *self.outcomes(rows, len(cells), huber), len(rows), span, len(cells),
            *self.numbers, cells, None if self._fused else self.predict(rows.x, cells), out,
            *self._plan(rows.x), self._groups, steps, self._held,
            num_warps=1, enable_fp_fusion=False,
        )  # fmt: skip
        return out.sum(0)

    def _plan(self, x: Tensor) -> tuple[Any, ...]:
        """The kernels' arguments from COLUMNS to CELLS."""
        packed = x.shape[1] > 1 == x.stride(1) and x.data_ptr() % 16 == x.stride(0) * x.itemsize % 16 == 0
        return *self.powers, sum(self.powers.limits), packed, self.cell_count


@triton.jit
def _load_numbers(
    frame: tl.tensor,
    mixing: tl.tensor,
    recurrence: tl.tensor,
    zero: tl.tensor,
    INPUTS: tl.constexpr,
    POWERS: tl.constexpr,
) -> tl.tuple:
    mixed: tl.tuple = ()
    if mixing is not None:
        mixed = load_all(aligned(mixing + zero), INPUTS * INPUTS)
    return (
        load_all(aligned(frame + zero), 2 * INPUTS),
        mixed,
        load_all(aligned(recurrence + zero), 2 * POWERS),
    )


@triton.jit
def _load_inputs(x: tl.tensor, x_column: tl.tensor, COLUMNS: tl.constexpr, PACKED: tl.constexpr) -> tl.tuple:
    """PACKED says that each row is aligned and has no gaps."""
    loaded: tl.tuple = ()
    for at in tl.static_range(len(COLUMNS)):
        loaded += (tl.load(aligned(x) + COLUMNS[at] if PACKED else x + COLUMNS[at] * x_column.to(tl.int64)),)
    return loaded


@triton.jit
def _powers(inputs: tl.tuple, numbers: tl.tuple, one: tl.tensor, LIMITS: tl.constexpr) -> tl.tuple:
    """ψ by slot."""
    frame, mixing, recurrence = numbers
    plain: tl.tuple = ()
    table: tl.tuple = (one,)
    for at in tl.static_range(len(LIMITS)):
        u = ((inputs[at].to(tl.float64) - frame[2 * at]) * frame[2 * at + 1]).to(one.dtype)
        plain += (u,)
        if len(mixing) > 0:
            u *= mixing[at * len(LIMITS) + at]
            for earlier in tl.static_range(at):
                u = tl.fma(plain[earlier], mixing[at * len(LIMITS) + earlier], u)
        before, value = one, u - recurrence[2 * len(table) - 2]
        table += (value,)
        for _ in tl.static_range(1, tl.constexpr(LIMITS[at])):
            coupled = before * recurrence[2 * len(table) - 1]
            before, value = value, tl.fma(u - recurrence[2 * len(table) - 2], value, coupled)
            table += (value,)
    return table


@kernel
def predict(
    x: tl.tensor,
    x_row: tl.int64,
    x_column: tl.int64,
    rows: tl.int64,
    targets: tl.int64,
    frame: tl.tensor,
    mixing: tl.tensor,
    recurrence: tl.tensor,
    weights: tl.tensor,  # (targets, CELLS)
    out: tl.tensor,  # (targets, rows)
    COLUMNS: tl.constexpr,
    LIMITS: tl.constexpr,
    POWERS: tl.constexpr,
    PACKED: tl.constexpr,
    CELLS: tl.constexpr,
    TREE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One target's predictions for ROWS rows. Targets are neighbours in the grid, to share x's cache."""
    target = tl.program_id(0) % targets
    row, inside = rows_from((tl.program_id(0) // targets).to(tl.int64) * ROWS, rows, tl.arange(0, ROWS))
    inputs = _load_inputs(x + row * x_row, x_column, COLUMNS, PACKED)
    numbers = _load_numbers(frame, mixing, recurrence, 0, len(LIMITS), POWERS)
    table = _powers(inputs, numbers, tl.full((ROWS,), 1, weights.dtype.element_ty), LIMITS)
    prediction = combine(table, load_all(aligned(weights + target * CELLS), TREE.size), TREE)
    tl.store(out + target.to(tl.int64) * rows + row, prediction, inside)


@triton.jit
def _load_steps(
    sources: tl.tuple,
    weight: tl.tensor,
    predictions: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    COLUMNS: tl.constexpr,
    PACKED: tl.constexpr,
    STEPS: tl.constexpr,
) -> tl.tuple:
    """For each of a lane's next rows: its inputs, its outcome, and its prediction if that is known."""
    x, x_row, x_column, y, y_row, weight_row = sources
    loaded: tl.tuple = ()
    for step in tl.static_range(STEPS):
        row, _ = rows_from(start, stop, tl.arange(0, LANES) + step * LANES)
        inputs = _load_inputs(x + row * x_row, x_column, COLUMNS, PACKED)
        known = inputs[0] if predictions is None else tl.load(predictions + row)
        loaded += ((inputs, load_outcome(y, y_row, weight, weight_row, row), known),)
    return loaded


@kernel
def accumulate(
    x: tl.tensor,
    x_row: tl.int64,
    x_column: tl.int64,
    y: tl.tensor,
    y_row: tl.int64,
    y_column: tl.int64,
    weight: tl.tensor,
    weight_row: tl.int64,
    aims: tl.tensor,
    huber: tl.tensor,
    rows: tl.int64,
    span: tl.int64,
    targets: tl.int64,
    frame: tl.tensor,
    mixing: tl.tensor,
    recurrence: tl.tensor,
    weights: tl.tensor,  # (targets, CELLS)
    predictions: tl.tensor,  # (targets, rows), or None to predict here
    out: tl.tensor,  # (parts, targets, CELLS + 1), in float64
    COLUMNS: tl.constexpr,
    LIMITS: tl.constexpr,
    POWERS: tl.constexpr,
    PACKED: tl.constexpr,
    CELLS: tl.constexpr,
    GROUPS: tl.constexpr,
    STEPS: tl.constexpr,
    HELD: tl.constexpr,  # the scales and the weights stay in registers, or else each row reads them again
) -> None:
    """One warp's sums over `span` rows, for one target and one group of terms. The first group sums the loss.

    Each lane keeps a sum per term in a register, and loads STEPS rows while it works on those before.
    """
    task = (tl.program_id(0) // len(GROUPS.stretches)).to(tl.int64)
    target, first = task % targets, task // targets * span
    stop = tl.minimum(first + span, rows)
    sources = x, x_row, x_column, y + target * y_column, y_row, weight_row
    weights = aligned(weights + target * CELLS)
    if predictions is not None:
        predictions += target * rows
    out += task * (CELLS + 1)
    one = tl.full((LANES,), 1, weights.dtype.element_ty)
    aim = load_aim(aims, huber, target)
    if HELD:
        numbers = _load_numbers(frame, mixing, recurrence, 0, len(LIMITS), POWERS)
        factors = load_all(weights, GROUPS.firsts[1])

    for group in tl.static_range(len(GROUPS.stretches)):
        if tl.program_id(0) % len(GROUPS.stretches) == group:
            TREE: tl.constexpr = GROUPS.stretches[group]
            SIZE: tl.constexpr = TREE.size
            loss = one * 0
            sums = (loss,) * SIZE
            start = first
            coming = _load_steps(sources, weight, predictions, start, stop, COLUMNS, PACKED, STEPS)
            while start < stop:
                loaded, following = coming, start + STEPS * LANES
                coming = _load_steps(sources, weight, predictions, following, stop, COLUMNS, PACKED, STEPS)
                for step in tl.static_range(STEPS):
                    inputs, outcome, known = loaded[step]
                    if not HELD:
                        zero = start >> 62  # or the assembler would hoist these loads, and spill them
                        numbers = _load_numbers(frame, mixing, recurrence, zero, len(LIMITS), POWERS)
                    table = _powers(inputs, numbers, one, LIMITS)
                    if predictions is None:
                        known = combine(
                            table,
                            factors if HELD else load_all(aligned(weights + zero), SIZE),
                            TREE,
                        )
                    _, inside = rows_from(start, stop, tl.arange(0, LANES) + step * LANES)
                    pull, lever = pull_and_lever(known, outcome, aim, inside)
                    sums = add_terms(sums, table, pull, TREE)
                    loss = tl.fma(pull, lever, loss)
                start = following
            totals = tl.sum(side_by_side(sums).to(tl.float64), 0)
            cell = tl.arange(0, totals.shape[0])
            tl.store(out + GROUPS.firsts[group] + cell, totals, cell < len(sums))
            if group == 0:
                tl.store(out + CELLS, tl.sum(loss.to(tl.float64)))
