"""Who may use the cores.

torch's OpenMP threads spin between operations. That takes cores from the kernels, makes a fit ten times
slower on a busy machine, and hangs a forked child. So during a fit torch runs on the calling thread alone,
and the parallel work goes to one ordinary pool, on as many threads as torch had.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import chain, islice
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class _ThisThread(threading.local):
    budget: int | None = None  # set while torch is held to one thread


class _Process:
    forked = False
    blas_lock = threading.Lock()
    blas_holders = 0
    blas_limit: Any = None


_this_thread = _ThisThread()


def thread_count() -> int:
    """How many threads work started here may use: `torch.get_num_threads()` as the user set it."""
    return _this_thread.budget or torch.get_num_threads()


@contextmanager
def serial_torch() -> Iterator[None]:
    """Hold torch to the calling thread. OpenMP keeps its count per thread, so no other is affected."""
    before, _this_thread.budget = _this_thread.budget, thread_count()
    try:
        with _openmp_threads(1):
            yield
    finally:
        _this_thread.budget = before


@contextmanager
def threaded_torch(worthwhile: bool) -> Iterator[None]:
    """Lend torch the threads for one long operation, such as a large factorisation."""
    with _openmp_threads(thread_count() if worthwhile and not _Process.forked else 1):
        yield


@contextmanager
def serial_blas() -> Iterator[None]:
    """Hold NumPy's BLAS to one thread per call. Its count is global, so the last to leave restores it."""
    with _Process.blas_lock:
        if not _Process.blas_holders:
            _Process.blas_limit = _libraries("blas").limit(limits=1)
        _Process.blas_holders += 1
    try:
        yield
    finally:
        with _Process.blas_lock:
            _Process.blas_holders -= 1
            if not _Process.blas_holders:
                _Process.blas_limit.restore_original_limits()


def submit(function: Callable[..., Answer], *arguments: Any) -> Future[Answer]:
    return _pool().submit(function, *arguments)


def in_parallel(function: Callable[[Item], Answer], items: Iterable[Item]) -> Iterator[Answer]:
    """`map` on the pool, in order, reading only a few items ahead."""
    threads = thread_count()
    items = iter(items)
    first = list(islice(items, 2))
    if threads == 1 or len(first) < 2:
        yield from map(function, chain(first, items))
        return
    pending: deque[Future[Answer]] = deque()
    for item in chain(first, items):
        pending.append(submit(function, item))
        if len(pending) > threads:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


@contextmanager
def _openmp_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if count != before:
        _set_openmp_threads(count)
    try:
        yield
    finally:
        if count != before:
            _set_openmp_threads(before)


def _set_openmp_threads(count: int) -> None:
    for library in _libraries("openmp").lib_controllers:
        library.set_num_threads(count)


@cache
def _libraries(kind: str) -> ThreadpoolController:
    return ThreadpoolController().select(user_api=kind)


@cache
def _pool() -> ThreadPoolExecutor:
    def become_worker() -> None:
        torch.get_num_threads()  # torch sets a thread's count on first use, so let that happen first
        _set_openmp_threads(1)

    return ThreadPoolExecutor(os.cpu_count(), "polytorch", become_worker)


def _after_fork() -> None:
    _pool.cache_clear()  # a child inherits none of the threads
    _Process.forked, _Process.blas_lock = True, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
