"""What all kernels share: loads, the loss, and trees of terms.

Rows past the end are read as the last row and given no weight, since any made-up value might overflow.
Loops with a bound that is known only at run time use `while`, which Triton's interpreter can run.
Tuples stand for arrays of registers, and the compiler drops the entries that go unused.
"""

import triton
import triton.language as tl

LANES = tl.constexpr(32)

# One compilation serves every size, stride and alignment of the user's arrays.
kernel = triton.jit(
    do_not_specialize=[
        *("x", "x_row", "x_column", "y", "y_row", "y_column", "weight", "weight_row"),
        *("rows", "span", "targets", "inputs", "slots", "pure", "factors", "blocks", "count"),
    ]
)


@triton.jit
def aligned(pointer: tl.tensor) -> tl.tensor:
    """A pointer that is a multiple of 16 already. Seeing that, the assembler merges neighbouring loads."""
    return (pointer.to(tl.int64) & ~15).to(pointer.dtype)


@triton.jit
def load_all(values: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    loaded: tl.tuple = ()
    for at in tl.static_range(COUNT):
        loaded += (tl.load(values + at),)
    return loaded


@triton.jit
def rows_from(start: tl.tensor, stop: tl.tensor, offset: tl.tensor) -> tl.tuple:
    """The rows at these offsets from `start`, the last one standing in past `stop`, and which are real."""
    last = tl.minimum(stop - 1 - start, 2**30).to(tl.int32)
    return start + tl.minimum(offset, last), offset <= last


@triton.jit
def load_aim(aims: tl.tensor, huber: tl.tensor, target: tl.tensor) -> tl.tuple:
    """One target's centre and inverse scale, and its Huber threshold if there is one."""
    aim: tl.tuple = (tl.load(aims + 2 * target), tl.load(aims + 2 * target + 1))
    if huber is not None:
        aim += (tl.load(huber + target),)
    return aim


@triton.jit
def load_outcome(
    y: tl.tensor, y_row: tl.tensor, weight: tl.tensor, weight_row: tl.tensor, row: tl.tensor
) -> tl.tuple:
    """The rows' targets, and their weights if they have any."""
    outcome: tl.tuple = (tl.load(y + row * y_row),)
    if weight is not None:
        outcome += (tl.load(weight + row * weight_row),)
    return outcome


@triton.jit
def pull_and_lever(prediction: tl.tensor, outcome: tl.tuple, aim: tl.tuple, inside: tl.tensor) -> tl.tuple:
    """Half the derivative of each row's loss, and what to multiply that by to get the loss."""
    lever = prediction - ((outcome[0].to(tl.float64) - aim[0]) * aim[1]).to(prediction.dtype)
    pull = lever
    if len(aim) == 3:
        limit = aim[2].to(prediction.dtype)
        pull = tl.where(lever > limit, limit, tl.where(lever < -limit, -limit, lever))  # keeps a NaN
        lever = 2 * lever - pull
    if len(outcome) == 2:
        pull *= outcome[1].to(prediction.dtype)
    return tl.where(inside, pull, 0.0), lever


@triton.jit
def combine(table: tl.tuple, weights: tl.tuple, TREE: tl.constexpr) -> tl.tensor:
    """Σ weight · term over a `layout.Tree`, by Horner's rule: one multiply-add per term."""
    stack = weights[:1]
    for cell in tl.static_range(1, len(weights)):
        stack += (weights[cell],)
        # Close the subtrees that the next cell is not in.
        for depth in tl.static_range(
            len(TREE.paths[cell]) - 1, max(len(TREE.paths[(cell + 1) % TREE.size]) - 2, -1), -1
        ):
            closed = tl.fma(table[TREE.paths[cell][depth]], stack[depth + 1], stack[depth])
            stack = stack[:depth]
            stack += (closed,)
    return stack[0]


@triton.jit
def add_terms(sums: tl.tuple, table: tl.tuple, pull: tl.tensor, TREE: tl.constexpr) -> tl.tuple:
    """Each sum plus pull · term, over any stretch of a `layout.Tree`."""
    stack: tl.tuple = (pull,)
    added: tl.tuple = ()
    for cell in tl.static_range(len(sums)):
        if len(TREE.paths[cell]) == 0:
            added += (sums[cell] + pull,)
        else:
            stack = stack[: len(TREE.paths[cell])]
            for depth in tl.static_range(len(stack), len(TREE.paths[cell])):
                stack += (stack[depth - 1] * table[TREE.paths[cell][depth - 1]],)
            added += (tl.fma(stack[-1], table[TREE.paths[cell][-1]], sums[cell]),)
    return added


@triton.jit
def side_by_side(parts: tl.tuple) -> tl.tensor:
    """(rows, a power of two), padded with zeros. A store for each part would take long to compile."""
    ROWS: tl.constexpr = parts[0].shape[0]
    WIDTH: tl.constexpr = triton.next_power_of_2(len(parts))
    parts += (tl.zeros_like(parts[0]),) * (WIDTH - len(parts))
    for _ in tl.static_range(9):
        if len(parts) > 1:
            joined: tl.tuple = ()
            for at in tl.static_range(len(parts) // 2):
                joined += (tl.join(parts[at], parts[at + len(parts) // 2]),)
            parts = joined
    return parts[0].reshape(ROWS, WIDTH)
