"""AᵀA, summed over chunks of the transposed design, on every thread."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import combinations, islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polytorch.host import Array
from polytorch.solvers.factor import LARGE_TERMS, chunk_rows
from polytorch.threads import in_parallel, thread_count

NARROW_TERMS, STRETCH_ROWS = 24, 256
CHUNK_VALUES, CHUNKS_AT_ONCE = 3 * 2**18, 4
LEAST_PANEL = 150  # terms; narrower blocks would spend their time on reading


def gram_rows(terms: int, device: torch.device) -> int:
    """Rows per chunk. They outgrow the cache, as each call into NumPy on a thread waits for the GIL."""
    if device.type == "cuda":
        return chunk_rows(terms, device)
    return max(CHUNK_VALUES // terms, 2048 if terms < LARGE_TERMS else 1024)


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
        _by_blocks(iter(items), design, total.numpy())
    return total


def _square(chunk: Array) -> Array:
    """NumPy computes only one triangle; torch cannot. `matmul` keeps the GIL where the result is small."""
    terms, rows = chunk.shape
    if terms > NARROW_TERMS or rows < 8 * STRETCH_ROWS:
        return np.dot(chunk, chunk.T) if chunk.flags.c_contiguous else chunk @ chunk.T
    # Short stretches, without the last line so that no product is symmetric, take OpenBLAS's quickest path.
    whole = rows - rows % STRETCH_ROWS
    stretches, rest = chunk[:, :whole].reshape(terms, -1, STRETCH_ROWS).swapaxes(0, 1), chunk[:, whole:]
    square = rest @ rest.T
    square[:-1] += (stretches[:, :-1] @ stretches.mT).sum(0)
    square[-1], square[-1, -1] = square[:, -1], np.dot(chunk[-1], chunk[-1])
    return square


def _by_blocks(items: Iterator[Any], design: Callable[[Any], Tensor], total: Array) -> None:
    """Threads share a few chunks and take a block of the total each, so memory does not grow with them."""
    count = min(math.ceil(math.sqrt(8 * thread_count())), len(total) // LEAST_PANEL)
    panels = [slice(*ends) for ends in pairwise(len(total) * at // count for at in range(count + 1))]
    apart = list(combinations(panels, 2))

    def add(chunks: list[Array], block: tuple[slice, slice]) -> None:
        for chunk in chunks:
            total[block] += chunk[block[0]] @ chunk[block[1]].T

    while chunks := [chunk.numpy() for chunk in in_parallel(design, islice(items, CHUNKS_AT_ONCE))]:
        list(in_parallel(partial(add, chunks), apart + [(panel, panel) for panel in panels]))
        chunks.clear()
    for down, across in apart:
        total[across, down] = total[down, across].T
