"""Kernels for few terms: the plan is unrolled at compile time, and a row never leaves its thread's registers.

They are compiled with no implicit multiply-adds, so `u - shift` rounds on its own. Gains are folded into
the weights. Tuples stand for arrays of registers, and the compiler drops the entries that go unused.
"""

import triton
import triton.language as tl

from polytorch.kernels.cuda.common import kernel, load_aim, load_outcome, pull_and_lever


@triton.jit
def _load_all(values: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    loaded: tl.tuple = ()
    if values is not None:
        for at in tl.static_range(COUNT):
            loaded += (tl.load(values + at),)
    return loaded


@triton.jit
def _load_numbers(
    frame: tl.tensor, mixing: tl.tensor, recurrence: tl.tensor, INPUTS: tl.constexpr, POWERS: tl.constexpr
) -> tl.tuple:
    return _load_all(frame, 2 * INPUTS), _load_all(mixing, INPUTS * INPUTS), _load_all(recurrence, 3 * POWERS)


@triton.jit
def _load_inputs(x: tl.tensor, x_column: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    loaded: tl.tuple = ()
    for at in tl.static_range(len(COLUMNS)):
        loaded += (tl.load(x + COLUMNS[at] * x_column.to(tl.int64)),)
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
        before, value = one, u - recurrence[3 * len(table) - 3]
        table += (value,)
        for _ in tl.static_range(1, tl.constexpr(LIMITS[at])):
            coupled = before * recurrence[3 * len(table) - 2]
            before, value = value, tl.fma(u - recurrence[3 * len(table) - 3], value, coupled)
            table += (value,)
    return table


@triton.jit
def _combine(table: tl.tuple, weights: tl.tuple, FACTORS: tl.constexpr, RUNS: tl.constexpr) -> tl.tensor:
    """The prediction, at little more than one multiply-add per term."""
    for run in tl.static_range(len(RUNS) - 1):
        ending = table[FACTORS[RUNS[run]][-1]] * weights[RUNS[run]]
        for cell in tl.static_range(tl.constexpr(RUNS[run] + 1), tl.constexpr(RUNS[run + 1])):
            ending = tl.fma(table[FACTORS[cell][-1]], weights[cell], ending)
        if run == 0:
            total = ending
        else:
            shared = table[0]
            for at in tl.static_range(len(FACTORS[RUNS[run]]) - 1):
                shared *= table[FACTORS[RUNS[run]][at]]
            total = tl.fma(shared, ending, total)
    return total


@triton.jit
def _add_terms(
    sums: tl.tuple, table: tl.tuple, pull: tl.tensor, FACTORS: tl.constexpr, FIRST: tl.constexpr
) -> tl.tuple:
    added: tl.tuple = ()
    for cell in tl.static_range(FIRST, FIRST + len(sums)):
        shared = pull  # the compiler computes it once per run
        for at in tl.static_range(len(FACTORS[cell]) - 1):
            shared *= table[FACTORS[cell][at]]
        added += (tl.fma(shared, table[FACTORS[cell][-1]], sums[cell - FIRST]),)
    return added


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
    weights: tl.tensor,  # (targets, cells)
    out: tl.tensor,  # (targets, rows)
    COLUMNS: tl.constexpr,
    LIMITS: tl.constexpr,
    POWERS: tl.constexpr,
    FACTORS: tl.constexpr,
    RUNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One target's predictions for ROWS rows. Targets are neighbours in the grid, to share x's cache."""
    target = tl.program_id(0) % targets
    row = (tl.program_id(0) // targets).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    inputs = _load_inputs(x + tl.minimum(row, rows - 1) * x_row, x_column, COLUMNS)
    numbers = _load_numbers(frame, mixing, recurrence, len(LIMITS), POWERS)
    table = _powers(inputs, numbers, tl.full((ROWS,), 1, weights.dtype.element_ty), LIMITS)
    prediction = _combine(table, _load_all(weights + target * len(FACTORS), len(FACTORS)), FACTORS, RUNS)
    tl.store(out + target.to(tl.int64) * rows + row, prediction, row < rows)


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
    rows: tl.int64,
    span: tl.int64,
    targets: tl.int64,
    aims: tl.tensor,
    huber: tl.tensor,
    frame: tl.tensor,
    mixing: tl.tensor,
    recurrence: tl.tensor,
    weights: tl.tensor,  # (targets, cells)
    predictions: tl.tensor,  # (targets, rows), or None to predict here
    out: tl.tensor,  # (parts, targets, cells + 1), in float64
    COLUMNS: tl.constexpr,
    LIMITS: tl.constexpr,
    POWERS: tl.constexpr,
    FACTORS: tl.constexpr,
    RUNS: tl.constexpr,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """One warp's sums over `span` rows, for one target and one group of terms. The first group sums the loss.

    Each lane keeps a sum per term in a register, and loads STEPS rows before it works on any.
    """
    task = (tl.program_id(0) // GROUPS).to(tl.int64)
    target, first = task % targets, task // targets * span
    stop = tl.minimum(first + span, rows)
    y += target * y_column
    out += task * (len(FACTORS) + 1)
    one = tl.full((LANES,), 1, weights.dtype.element_ty)
    aim = load_aim(aims, huber, target)
    numbers = _load_numbers(frame, mixing, recurrence, len(LIMITS), POWERS)
    if predictions is None:
        own_weights = _load_all(weights + target * len(FACTORS), len(FACTORS))

    for group in tl.static_range(GROUPS):
        if tl.program_id(0) % GROUPS == group:
            loss = one * 0
            sums: tl.tuple = ()
            for _cell in tl.static_range(
                group * len(FACTORS) // GROUPS, (group + 1) * len(FACTORS) // GROUPS
            ):
                sums += (loss,)
            start = first
            while start < stop:
                loaded: tl.tuple = ()
                for step in tl.static_range(STEPS):
                    wanted = start + step * LANES + tl.arange(0, LANES)
                    row = tl.minimum(wanted, stop - 1)
                    inputs = _load_inputs(x + row * x_row, x_column, COLUMNS)
                    known = one if predictions is None else tl.load(predictions + target * rows + row)
                    loaded += (
                        (inputs, load_outcome(y, y_row, weight, weight_row, row), known, wanted < stop),
                    )
                for step in tl.static_range(STEPS):
                    inputs, outcome, known, inside = loaded[step]
                    table = _powers(inputs, numbers, one, LIMITS)
                    if predictions is None:
                        known = _combine(table, own_weights, FACTORS, RUNS)
                    pull, lever = pull_and_lever(known, outcome, aim, inside)
                    sums = _add_terms(sums, table, pull, FACTORS, group * len(FACTORS) // GROUPS)
                    loss = tl.fma(pull, lever, loss)
                start += STEPS * LANES
            for cell in tl.static_range(len(sums)):
                tl.store(out + group * len(FACTORS) // GROUPS + cell, tl.sum(sums[cell].to(tl.float64)))
            if group == 0:
                tl.store(out + len(FACTORS), tl.sum(loss.to(tl.float64)))
