"""Who may use the cores.

The threads of OpenMP and of BLAS spin between operations. That takes cores from the kernels, makes a fit ten
times slower on a busy machine, and hangs a forked child. So during a fit torch and NumPy run on the calling
thread alone, and the parallel work goes to ordinary pools, on as many threads as torch had.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from functools import cache, partial
from itertools import chain, islice
from typing import Any, ClassVar

import numpy as np
import torch
from threadpoolctl import OpenBLASController, ThreadpoolController

Undo = Callable[[], object]

UNTHREADED_VALUES = 4_096
UNBUFFERED_VALUES = 1024  # to broadcast over shorter lines than this, NumPy first copies them

# After `torch.set_num_threads`, MKL has a count of its own for that thread. Not every torch has MKL.
_swap_mkl_threads = getattr(ctypes.CDLL(torch._C.__file__), "MKL_Set_Num_Threads_Local", lambda count: count)


class _ThisThread(threading.local):
    budget: int | None = None  # set while torch is held to one thread


class _Process:
    forked = False
    blas_lock = threading.Lock()
    blas_holders: ClassVar[set[object]] = set()
    blas_counts: ClassVar[list[tuple[Any, int]]] = []  # of the libraries that have been lowered


_this_thread = _ThisThread()


def thread_count() -> int:
    """How many threads work started here may use: `torch.get_num_threads()` as the user set it."""
    return _this_thread.budget or torch.get_num_threads()


@contextmanager
def calculating() -> Iterator[None]:
    """Hold torch and NumPy to the calling thread, and have NumPy overflow as silently as torch does."""
    budget, holder = _this_thread.budget, object()
    undo: list[Undo] = []

    def restore() -> None:
        _this_thread.budget = budget
        _release_blas(holder)
        _run_back(undo)

    try:
        _this_thread.budget = thread_count()
        _set_torch_threads(1, undo)
        _hold_blas(holder)
        with np.errstate(all="ignore"):
            np.setbufsize(UNBUFFERED_VALUES)  # errstate restores this too
            yield
    finally:
        try:
            restore()
        finally:
            restore()  # Ctrl-C may have cut the first short


def calculating_on(values: float) -> AbstractContextManager[None]:
    """`calculating`, unless the values are so few that no library would wake its threads for them."""
    return calculating() if values > UNTHREADED_VALUES else nullcontext()


@contextmanager
def threaded_torch(worthwhile: bool) -> Iterator[None]:
    """Lend torch the threads for one long operation, such as a large factorisation."""
    if not worthwhile or _Process.forked:
        yield
        return
    undo: list[Undo] = []
    try:
        _set_torch_threads(thread_count(), undo)
        yield
    finally:
        _run_back(undo)


def assist[Answer](function: Callable[[], Answer]) -> Future[Answer]:
    """Start work beside the caller's own. It waits its turn while the other threads are all busy."""
    return _pool(max(thread_count() - 1, 1)).submit(copy_context().run, function)


def in_parallel[Item, Answer](function: Callable[[Item], Answer], items: Iterable[Item]) -> Iterator[Answer]:
    """`map` on the pool, in order, reading only a few items ahead."""
    threads = thread_count()
    items = iter(items)
    first = list(islice(items, 2))
    if threads == 1 or len(first) < 2:
        yield from map(function, chain(first, items))
    else:
        context = copy_context()
        yield from _pool(threads).map(
            lambda item: context.copy().run(function, item), chain(first, items), buffersize=threads
        )


def _set_torch_threads(count: int, undo: list[Undo]) -> None:
    """For this thread alone. `torch.set_num_threads` would affect new threads."""
    torch.get_num_threads()  # on a thread's first call, torch sets a count of its own
    for library in _libraries("openmp"):
        if (before := library.num_threads) != count:
            undo.append(partial(library.set_num_threads, before))
            library.set_num_threads(count)
    undo.append(partial(_swap_mkl_threads, _swap_mkl_threads(count)))


def _run_back(undo: list[Undo]) -> None:
    while undo:
        undo[-1]()
        undo.pop()


def _hold_blas(holder: object) -> None:
    """BLAS has one count for the process: the first to come lowers it, and the last to leave restores it."""
    with _Process.blas_lock:
        for library in () if _Process.blas_holders else _libraries("blas"):
            if (count := library.num_threads) != 1:
                _Process.blas_counts.append((library, count))
                library.set_num_threads(1)
                if library.num_threads != 1:  # threadpoolctl heeds only the thread that has taken control
                    _Process.blas_counts.pop()
        _Process.blas_holders.add(holder)


def _release_blas(holder: object) -> None:
    with _Process.blas_lock:
        _Process.blas_holders.discard(holder)
        if not _Process.blas_holders and _Process.blas_counts:
            OpenBLASController.clear_controlling_thread(force=True)
            for library, count in _Process.blas_counts:
                library.set_num_threads(count)
            OpenBLASController.clear_controlling_thread()
            _Process.blas_counts.clear()


@cache
def _libraries(kind: str) -> list[Any]:
    """Where NumPy has brought a BLAS of its own, the others are left alone."""
    libraries = ThreadpoolController().select(user_api=kind).lib_controllers
    return [each for each in libraries if kind == "blas" and "numpy.libs" in each.filepath] or libraries


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    def become_worker() -> None:
        _set_torch_threads(1, [])
        _this_thread.budget = 1  # so it never waits for its own pool

    return ThreadPoolExecutor(threads, "polytorch", become_worker)


def _after_fork() -> None:
    _pool.cache_clear()  # a child inherits none of the threads
    _Process.blas_holders.clear()
    _Process.forked, _Process.blas_lock = True, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
