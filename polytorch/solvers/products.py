"""AᵀA, summed over chunks of the transposed design, on every thread."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import combinations, pairwise
from typing import Any

import numpy as np
from torch import Tensor

from polytorch.host import Array
from polytorch.solvers.factor import LARGE_TERMS
from polytorch.threads import in_parallel, thread_count

NARROW_TERMS, SMALL_PRODUCT = 24, 10**6
LEAST_PANEL = 150  # terms; narrower blocks would spend their time on reading


def gram(
    items: Iterable[Any], total: Tensor, design: Callable[[Any], Tensor] = lambda chunk: chunk
) -> Tensor:
    """Add AᵀA to `total`, which is symmetric. `design` makes a chunk of each item."""
    if not total.is_cpu:
        for chunk in map(design, items):
            total += chunk @ chunk.T
    elif len(total) < LARGE_TERMS:
        sums = total.numpy()
        for part in in_parallel(lambda item: _square(design(item).numpy()), items):
            sums += part
    else:
        _by_blocks((design(item).numpy() for item in items), total.numpy())
    return total


def _square(chunk: Array) -> Array:
    """NumPy computes only one triangle; torch cannot. `matmul` keeps the GIL where the result is small."""
    terms, rows = chunk.shape
    multiply = np.dot if chunk.flags.c_contiguous else np.matmul
    if terms > NARROW_TERMS or terms * terms * rows < SMALL_PRODUCT // 100:
        return multiply(chunk, chunk.T)
    # Without its last line the product is not symmetric, and takes OpenBLAS's quick path for small ones.
    square, size = np.zeros((terms, terms), chunk.dtype), SMALL_PRODUCT // terms**2
    for start in range(0, rows, size):
        part = chunk[:, start : start + size]
        square[:-1] += np.dot(part[:-1], part.T) if rows <= size else part[:-1] @ part.T
    square[-1], square[-1, -1] = square[:, -1], np.vdot(chunk[-1], chunk[-1])
    return square


def _by_blocks(chunks: Iterable[Array], total: Array) -> None:
    """Threads share each chunk and take a block of the total each, so memory does not grow with them."""
    count = min(math.ceil(math.sqrt(8 * thread_count())), len(total) // LEAST_PANEL)
    panels = [slice(*ends) for ends in pairwise(len(total) * at // count for at in range(count + 1))]
    apart = list(combinations(panels, 2))

    def add(chunk: Array, block: tuple[slice, slice]) -> None:
        total[block] += chunk[block[0]] @ chunk[block[1]].T

    for chunk in chunks:
        list(in_parallel(partial(add, chunk), apart + [(panel, panel) for panel in panels]))
    for down, across in apart:
        total[across, down] = total[down, across].T
