"""Compiles a kernel on first use, and runs it over chunks of rows on the thread pool."""

import ctypes
import math
import sys
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.core import event
from numpy.typing import DTypeLike, NDArray

from polytorch.kernels.cpu.simd import REGISTER_BYTES, TILE_BYTES
from polytorch.threads import assist, thread_count

Array = NDArray[Any]

CHUNK_WORK = 2**20  # rows × terms in the smallest chunk that is worth waking a thread for
SUMS_BYTES = 2**24  # for all chunks' partial sums together

_compiled: dict[tuple[Any, ...], Callable[..., None]] = {}


def aligned(shape: tuple[int, ...], kind: DTypeLike, fill: float | None = None) -> Array:
    """An array that starts on a cache line: a vector that straddles two costs double."""
    count = math.prod(shape)
    spare = np.empty(count + 16, kind)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(spare.data)) % 64 // spare.itemsize
    array = spare[start : start + count].reshape(shape)
    if fill is not None:
        array.fill(fill)
    return array


def blank_table(slots: int, kind: np.dtype[Any]) -> Array:
    """A tile of ones in each slot."""
    return aligned((slots, TILE_BYTES // kind.itemsize), kind, 1)


def blank_sums(cells: int, kind: np.dtype[Any]) -> Array:
    """A register of zeros in each cell."""
    return aligned((cells, REGISTER_BYTES // kind.itemsize), kind, 0)


def chunking(rows: int, work_per_row: int, most: int) -> tuple[int, int]:
    """Rows per chunk, in whole tiles, and the number of chunks. Neither depends on the number of threads."""
    size = max(-(-rows // max(most, 2)), CHUNK_WORK // work_per_row, 1024)
    size += -size % TILE_BYTES
    return size, -(-rows // size)


def sum_chunking(rows: int, cells: int) -> tuple[int, int]:
    """`chunking` for a kernel that keeps this many partial sums for each chunk."""
    return chunking(rows, cells + 8, SUMS_BYTES // (8 * cells))


def run(
    kernel: Any,
    matrices: tuple[Array, ...],
    arguments: tuple[Any, ...],
    size: int,
    scratch: Callable[[], tuple[Array, ...]],
    variant: Hashable = None,
) -> None:
    """Each thread gets its own `scratch`. `variant` tells apart arguments that compile differently."""
    shared = (*matrices, *arguments, size, np.zeros(1, np.int64))
    own = scratch()
    key = (kernel, variant, own[0].dtype, *(matrix.dtype for matrix in matrices))
    if key not in _compiled:
        # One compilation serves every memory layout of the user's arrays.
        kinds = [numba.typeof(matrix).copy(layout="A", readonly=True) for matrix in matrices]
        kinds += [numba.typeof(value) for value in (*shared[len(matrices) :], *own)]
        with event.install_listener("numba:compile", _Announcer(kernel.stats.cache_path is not None)):
            _compiled[key] = kernel.compile(tuple(kinds))
    compiled = _compiled[key]
    threads = min(thread_count(), -(-len(matrices[0]) // size))
    others = [assist(lambda: compiled(*shared, *scratch())) for _ in range(threads - 1)]
    compiled(*shared, *own)
    for other in others:
        if not other.cancel():  # a thread that has not woken yet has nothing left to do
            other.result()


class _Announcer(event.Listener):
    """Hears of a compilation only when the cache on disk has missed."""

    def __init__(self, cached: bool) -> None:
        self._cached = cached

    def on_start(self, _: event.Event) -> None:
        _announce(self._cached)

    def on_end(self, _: event.Event) -> None:
        pass


@cache
def _announce(cached: bool) -> None:
    sequel = "later runs reuse them" if cached else "to keep them, set NUMBA_CACHE_DIR to a writable folder"
    print(f"polytorch: compiling kernels for this machine; {sequel}", file=sys.stderr)
