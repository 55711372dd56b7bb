"""What a piece of work costs in memory, and how much memory there is."""

import ctypes
import gc
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from numba.core.event import install_recorder

PATIENT_SECONDS = 15  # in longer work, starting up is a small part, and not worth a second run


def measure[Value](work: Callable[[], Value], first_of_its_kind: bool) -> tuple[Value, float | None]:
    """The work's value and its peak memory in MB. It runs again if it had to load or compile code."""
    started, modules = time.perf_counter(), len(sys.modules)
    with install_recorder("numba:compiler_lock") as compiler:
        value, megabytes = _with_peak_memory(work)
    cold = first_of_its_kind or compiler.buffer or len(sys.modules) > modules or torch.cuda.is_initialized()
    if not cold or time.perf_counter() - started > PATIENT_SECONDS:
        return value, megabytes
    del value
    return _with_peak_memory(work)


@contextmanager
def quick_collections() -> Iterator[None]:
    """Each measurement first collects garbage. Searching the older objects would outlast a small trial."""
    frozen = gc.get_freeze_count()  # by the caller, whose objects must stay so
    if not frozen:
        gc.freeze()
    try:
        yield
    finally:
        if not frozen:
            gc.unfreeze()


def memory_bytes(device: torch.device) -> int:
    """All the memory of a device, or of this container if that is less."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def _with_peak_memory[Value](work: Callable[[], Value]) -> tuple[Value, float | None]:
    """The highest use above that at the start, on the host and the GPU together. Only Linux can tell."""
    gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # or memory that earlier work freed would be used again unseen
    try:
        Path("/proc/self/clear_refs").write_text("5")  # lowers the high-water mark to the present use
    except OSError:
        return work(), None
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    for gpu in gpus:
        torch.cuda.reset_peak_memory_stats(gpu)
    before = _high_water_mark(gpus)
    value = work()
    return value, max(_high_water_mark(gpus) - before, 0) / 1e6


def _high_water_mark(gpus: range) -> int:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes) + sum(map(torch.cuda.max_memory_allocated, gpus))
