"""What all kernels share: loads and the loss.

Rows past the end are read as the last row and given no weight, since any made-up value might overflow.
Loops with a bound that is known only at run time use `while`, which Triton's interpreter can run.
Tuples stand for arrays of registers, and the compiler drops the entries that go unused.
"""

import triton
import triton.language as tl

LANES = tl.constexpr(32)

# Or Triton would compile anew for each size, stride and alignment of the user's arrays.
kernel = triton.jit(
    do_not_specialize=[
        *("x", "x_row", "x_column", "y", "y_row", "y_column", "weight", "weight_row"),
        *("rows", "span", "targets", "inputs", "slots", "pure", "factors", "blocks"),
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
