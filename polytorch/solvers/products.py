"""AᵀA, summed over chunks of the transposed design, on every thread."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, combinations, islice, pairwise

import numpy as np
import torch
from torch import Tensor

from polytorch.host import CPU, Array, filled
from polytorch.kernels.rows import Rows
from polytorch.solvers.factor import LARGE_TERMS, chunk_rows
from polytorch.threads import in_parallel, thread_count

# Only with AVX-512 has OpenBLAS a quick path for short products.
NARROW_TERMS = 24 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 6
SHORT_VALUES, SHORT_WORK, STRETCH_ROWS = 2**13, 10**6, 256
CHUNK_VALUES, WIDE_ROWS, CHUNKS_AT_ONCE = 3 * 2**18, 1024, 4
LEAST_PANEL = 150  # terms; narrower blocks would spend their time on reading


def gram_rows(terms: int, device: torch.device) -> int:
    """Rows per chunk. They outgrow the cache, as each call into NumPy on a thread waits for the GIL."""
    if device.type == "cuda":
        return chunk_rows(terms, device)
    return max(CHUNK_VALUES // terms, 2048)


def gram(
    batches: Iterable[Rows],
    design: Callable[[Rows], Tensor],
    size: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """(size, size). `design` makes a chunk of each batch."""
    if device == CPU and size < LARGE_TERMS:
        sums = np.zeros((size, size), f"f{dtype.itemsize}")
        for part in in_parallel(lambda rows: square(design(rows).numpy()), batches):
            sums += part
        return torch.from_numpy(sums)
    total = filled((size, size), 0, device, dtype)
    if device == CPU:
        _by_blocks((part for rows in batches for part in rows.split(WIDE_ROWS)), design, total.numpy())
    else:
        for chunk in map(design, batches):
            total += chunk @ chunk.T
    return total


def square(chunk: Array) -> Array:
    """NumPy computes only one triangle; torch cannot. `matmul` keeps the GIL where the result is small."""
    terms, rows = chunk.shape
    if terms > NARROW_TERMS:
        return np.dot(chunk, chunk.T) if chunk.flags.c_contiguous else chunk @ chunk.T
    # The quick path takes no symmetric product, so these avoid looking like one.
    if terms * rows <= SHORT_VALUES:
        return chunk.copy() @ chunk.T
    total = np.empty((terms, terms), chunk.dtype)
    whole = 0 if terms**2 * rows <= SHORT_WORK else rows - rows % STRETCH_ROWS
    np.matmul(chunk[:-1, whole:], chunk[:, whole:].T, out=total[:-1])
    if whole:
        stretches = chunk[:, :whole].reshape(terms, -1, STRETCH_ROWS).swapaxes(0, 1)
        total[:-1] += (stretches[:, :-1] @ stretches.mT).sum(0)
    total[-1], total[-1, -1] = total[:, -1], np.dot(chunk[-1], chunk[-1])
    return total


def _by_blocks(batches: Iterator[Rows], design: Callable[[Rows], Tensor], total: Array) -> None:
    """Threads share one long chunk and take a block of the total each, so memory does not grow with them."""
    # A block on the diagonal costs half, so as many panels as threads share the work evenly.
    size, threads = len(total), thread_count()
    count = min(threads, math.ceil(math.sqrt(8 * threads)), size // LEAST_PANEL)
    panels = [slice(*ends) for ends in pairwise(size * at // count for at in range(count + 1))]
    apart = list(combinations(panels, 2))
    room = np.empty((size, CHUNKS_AT_ONCE * WIDE_ROWS + 16), total.dtype)  # new pages each time would cost 5%

    def place(rows: Rows, start: int) -> None:
        room[:, start : start + len(rows)] = design(rows).numpy()

    def add(chunk: Array, block: tuple[slice, slice]) -> None:
        total[block] += chunk[block[0]] @ chunk[block[1]].T

    while some := list(islice(batches, CHUNKS_AT_ONCE)):
        *starts, stop = accumulate(map(len, some), initial=0)
        list(in_parallel(lambda pair: place(*pair), zip(some, starts, strict=True)))
        list(in_parallel(partial(add, room[:, :stop]), apart + [(panel, panel) for panel in panels]))
    for down, across in apart:
        total[across, down] = total[down, across].T
