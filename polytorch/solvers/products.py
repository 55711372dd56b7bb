"""AᵀA, summed over chunks of the transposed design, on every thread."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import combinations, islice, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polytorch.host import CPU, Array, filled
from polytorch.solvers.factor import LARGE_TERMS, chunk_rows
from polytorch.threads import in_parallel, thread_count

NARROW_TERMS, SHORT_VALUES, STRETCH_ROWS = 24, 2**15, 256
CHUNK_VALUES, CHUNKS_AT_ONCE = 3 * 2**18, 4
LEAST_PANEL = 150  # terms; narrower blocks would spend their time on reading


def gram_rows(terms: int, device: torch.device) -> int:
    """Rows per chunk. They outgrow the cache, as each call into NumPy on a thread waits for the GIL."""
    if device.type == "cuda":
        return chunk_rows(terms, device)
    return max(CHUNK_VALUES // terms, 2048 if terms < LARGE_TERMS else 1024)


def gram(
    items: Iterable[Any], design: Callable[[Any], Tensor], size: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """(size, size). `design` makes a chunk of each item."""
    if device == CPU and size < LARGE_TERMS:
        sums = np.zeros((size, size), f"f{dtype.itemsize}")
        for part in in_parallel(lambda item: _square(design(item).numpy()), items):
            sums += part
        return torch.from_numpy(sums)
    total = filled((size, size), 0, device, dtype)
    if device == CPU:
        _by_blocks(iter(items), design, total.numpy())
    else:
        for chunk in map(design, items):
            total += chunk @ chunk.T
    return total


def _square(chunk: Array) -> Array:
    """NumPy computes only one triangle; torch cannot. `matmul` keeps the GIL where the result is small."""
    terms, rows = chunk.shape
    if terms > NARROW_TERMS:
        return np.dot(chunk, chunk.T) if chunk.flags.c_contiguous else chunk @ chunk.T
    # OpenBLAS's quickest path takes only short products that are not symmetric.
    if terms * rows <= SHORT_VALUES:
        return chunk.copy() @ chunk.T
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
