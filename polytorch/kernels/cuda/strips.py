"""The staircase as unrolled code, a row to each lane: see `layout.Strips`. Each model is compiled for."""

from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from polytorch.kernels.basis import Basis
from polytorch.kernels.cuda.common import LANES, add_terms, aligned, combine, kernel, load_all, side_by_side
from polytorch.kernels.cuda.layout import Numbers, Strips, Tree, cut_strips
from polytorch.kernels.cuda.method import count, span_for
from polytorch.kernels.cuda.table import TILE, Tabulated

TREE_BYTES, GROUP_BYTES = 512, {4: 680, 8: 512}  # of a lane's sums: for one line, and for all of its lines
MOST_CELLS, MOST_SLOTS = 1_400, 32  # in all trees, for the compiler's sake; and in one, for the registers'
LONGEST_SPAN = 256 * LANES.value  # a lane adds up at most 256 rows in the arithmetic of the pass
WARPS, PREDICTED_BYTES, AHEAD = 8, 16, True
RECORD = tl.constexpr(5)


@dataclass(frozen=True)
class _Shape:
    tree: Tree
    spanned: int  # slots, from the base
    width: int  # the lines that one warp sums


@dataclass(frozen=True)
class _Plan:
    """What the kernels are compiled for."""

    slots: int
    cells: int
    factors: int  # of an outer half
    shapes: tuple[_Shape, ...]


class Unrolled(Tabulated):
    @staticmethod
    def suits(basis: Basis) -> bool:
        trees = cut_strips(basis.terms, TREE_BYTES // 4).trees
        few = sum(tree.size for tree in trees) <= MOST_CELLS
        return few and all(len(tree.slots) <= MOST_SLOTS for tree in trees)

    def __init__(self, basis: Basis, numbers: Numbers, dtype: torch.dtype) -> None:
        plan = cut_strips(basis.terms, TREE_BYTES // dtype.itemsize)
        super().__init__(basis, numbers, dtype, plan.cells, plan.cell_count)
        widths, groups = _groups(plan, GROUP_BYTES[dtype.itemsize] // dtype.itemsize)
        self._lines, self._strips, self._groups = map(self.upload, (plan.lines, plan.strips, groups))
        shapes = tuple(
            _Shape(tree, 1 + max(tree.slots, default=0), width)
            for tree, width in zip(plan.trees, widths, strict=True)
        )
        self._plan = _Plan(self.slots, self.cell_count, plan.lines.shape[1], shapes)

    def row_bytes(self, targets: int) -> float:
        return (
            self.slots + targets * (1 + self.cell_count * LANES.value / LONGEST_SPAN)
        ) * self.dtype.itemsize

    def predict_from(self, table: Tensor, cells: Tensor) -> Tensor:
        rows, tile = len(table) * TILE.value, LANES.value * PREDICTED_BYTES // cells.itemsize
        out = cells.new_empty(len(cells), rows)
        predict[(rows // tile * len(cells),)](
            table, rows, len(cells), self._lines, self._strips, len(self._strips), cells, out,
            self._plan, tile, num_warps=1, enable_fp_fusion=True,
        )  # fmt: skip
        return out

    def sum_terms(self, table: Tensor, pulls: Tensor) -> Tensor:
        (targets, rows), tasks = pulls.shape, len(pulls) * len(self._groups)
        span = span_for(rows * tasks, 4 * TILE.value, LONGEST_SPAN)
        out = pulls.new_empty(count(rows, span), targets, self.cell_count, LANES.value)
        accumulate[(len(out) * tasks // WARPS,)](
            table, rows, span, targets, self._lines, self._groups, len(self._groups), pulls, out,
            self._plan, WARPS, AHEAD, num_warps=WARPS, enable_fp_fusion=True,
        )  # fmt: skip
        return out.sum(-1).sum(0, dtype=torch.float64)


def _groups(plan: Strips, room: int) -> tuple[list[int], np.ndarray]:
    """How many lines of each tree a warp sums; the strips cut to that, and idle ones to fill a program."""
    widths = []
    for at, tree in enumerate(plan.trees):
        longest = max(stop - start for own, _, start, stop, _ in plan.strips.tolist() if own == at)
        widths.append(count(longest, count(longest, min(max(room // tree.size, 1), 8))))
    groups = [
        (tree, base, line, stop, cell + (line - start) * plan.trees[tree].cells)
        for tree, base, start, stop, cell in plan.strips.tolist()
        for line in range(start, stop, widths[tree])
    ]
    groups.sort(key=lambda group: group[1])  # so that a program's warps read the same slots
    return widths, np.array(groups + [(-1, 0, 0, 0, 0)] * (-len(groups) % WARPS), np.int32)


@triton.jit
def _load_slots(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """A run of slots. A load for each would take long to compile."""
    slot = tl.minimum(tl.arange(0, triton.next_power_of_2(COUNT)), COUNT - 1)
    parts: tl.tuple = (tl.load(tile[:, None] + slot[None, :] * TILE),)
    for _ in tl.static_range(9):
        if parts[0].shape[1] > 1:
            halves: tl.tuple = ()
            for at in tl.static_range(len(parts)):
                halves += (
                    parts[at].reshape(tile.shape[0], 2, parts[at].shape[1] // 2).permute(0, 2, 1).split()
                )
            parts = halves
    return [part.reshape(tile.shape[0]) for part in parts]


@triton.jit
def _product(first: tl.tensor, factors: tl.tuple) -> tl.tensor:
    for at in tl.static_range(len(factors)):
        first *= factors[at]
    return first


@kernel
def predict(
    table: tl.tensor,
    rows: tl.int64,
    targets: tl.int32,
    lines: tl.tensor,
    strips: tl.tensor,
    count: tl.int32,
    weights: tl.tensor,  # (targets, cells)
    out: tl.tensor,  # (targets, rows)
    PLAN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One target's predictions for ROWS rows."""
    target, start = (
        (tl.program_id(0) % targets).to(tl.int64),
        (tl.program_id(0) // targets).to(tl.int64) * ROWS,
    )
    tile = table + start // TILE * PLAN.slots * TILE + start % TILE + tl.arange(0, ROWS)
    total = tl.zeros((ROWS,), weights.dtype.element_ty)
    strip = count * 0
    while strip < count:
        own, base, line, stop, cell = load_all(strips + RECORD * strip, RECORD)
        for tree in tl.static_range(len(PLAN.shapes)):
            if own == tree:
                TREE: tl.constexpr = PLAN.shapes[tree].tree
                inner = _load_slots(tile + base * TILE, PLAN.shapes[tree].spanned)
                while line < stop:
                    outer = [
                        tl.load(tile + slot * TILE)
                        for slot in load_all(lines + PLAN.factors * line, PLAN.factors)
                    ]
                    factors = load_all(aligned(weights + target * PLAN.cells + cell), TREE.size)
                    total += _product(combine(inner, factors, TREE), outer)
                    line, cell = line + 1, cell + TREE.cells
        strip += 1
    tl.store(out + target * rows + start + tl.arange(0, ROWS), total)


@triton.jit
def _warp() -> tl.tensor:
    """This warp's number in its program. Triton holds that to be one value, so no barrier may follow."""
    code: tl.constexpr = (
        "{.reg .u32 t; mov.u32 t, %tid.x; shr.u32 t, t, 5; shfl.sync.idx.b32 $0, t, 0, 31, -1;}"
    )
    return tl.inline_asm_elementwise(code, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def _load_step(
    sources: tl.tuple, start: tl.tensor, outers: tl.tuple, PLAN: tl.constexpr, SHAPE: tl.constexpr
) -> tl.tuple:
    """A row's inner slots, the factors of its outer halves, and its pull."""
    table, base, pulls = sources
    tile = table + (start // TILE * PLAN.slots * TILE + start % TILE)
    factors: tl.tuple = ()
    for line in tl.static_range(len(outers)):
        factors += ([tl.load(tile + slot * TILE) for slot in outers[line]],)
    return _load_slots(tile + base * TILE, SHAPE.spanned), factors, tl.load(pulls + start)


@triton.jit(noinline=True)  # the compiler's time grows as the square of a function's length
def _sum_group(
    table: tl.tensor,
    pulls: tl.tensor,
    rows: tl.tensor,
    lines: tl.tensor,
    group: tl.tensor,
    out: tl.tensor,
    PLAN: tl.constexpr,
    SHAPE: tl.constexpr,
    WARPS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    TREE: tl.constexpr = SHAPE.tree
    SIZE: tl.constexpr = TREE.size
    WIDTH: tl.constexpr = SHAPE.width
    _, base, first, stop, cell = load_all(group, RECORD)
    lane = tl.arange(0, WARPS * LANES) % LANES
    sources = table + lane, base, pulls + lane
    outers: tl.tuple = ()
    for line in tl.static_range(WIDTH):
        outers += (load_all(lines + PLAN.factors * tl.minimum(first + line, stop - 1), PLAN.factors),)
    sums = ((tl.zeros(lane.shape, table.dtype.element_ty),) * SIZE,) * WIDTH
    start = rows * 0
    if AHEAD:
        coming = _load_step(sources, start, outers, PLAN, SHAPE)
    while start < rows:
        if AHEAD:
            inner, factors, pull = coming
            coming = _load_step(sources, tl.minimum(start + LANES, rows - LANES), outers, PLAN, SHAPE)
        else:
            inner, factors, pull = _load_step(sources, start, outers, PLAN, SHAPE)
        added: tl.tuple = ()
        for line in tl.static_range(WIDTH):
            added += (add_terms(sums[line], inner, _product(pull, factors[line]), TREE),)
        sums = added
        start += LANES
    for line in tl.static_range(WIDTH):
        values = side_by_side(sums[line])
        place = tl.arange(0, values.shape[1])[None, :]
        wanted = place < tl.where(first + line < stop, SIZE, 0)
        tl.store(out + (cell + line * TREE.cells + place) * LANES + lane[:, None], values, wanted)


@triton.jit(do_not_specialize=["table", "rows", "span", "targets", "count", "pulls", "out"])
def accumulate(
    table: tl.tensor,
    rows: tl.int64,
    span: tl.int64,
    targets: tl.int32,
    lines: tl.tensor,
    groups: tl.tensor,
    count: tl.int32,
    pulls: tl.tensor,  # (targets, rows)
    out: tl.tensor,  # (parts, targets, cells, LANES)
    PLAN: tl.constexpr,
    WARPS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """Each warp sums a group of its own, for one target. They take the same `span` rows, to share a cache."""
    number = tl.program_id(0) * WARPS
    if WARPS > 1:
        number += _warp()
    task, group = (number // count).to(tl.int64), groups + RECORD * (number % count)
    start = task // targets * span
    table, pulls = table + start * PLAN.slots, pulls + task % targets * rows + start
    length = tl.minimum(span, rows - start).to(tl.int32)
    for tree in tl.static_range(len(PLAN.shapes)):
        if tl.load(group) == tree:
            SHAPE: tl.constexpr = PLAN.shapes[tree]
            _sum_group(
                table, pulls, length, lines, group, out + task * PLAN.cells * LANES, PLAN,
                SHAPE, WARPS, AHEAD,
            )  # fmt: skip
