"""Rows on their way to a GPU: copied once where they fit, and otherwise streamed beside the kernels."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from polytorch.errors import InputError
from polytorch.kernels.rows import Rows

WORKING_BYTES = 4 * 2**30  # left free beside the rows, for samples, factors and the kernels' scratch
BATCHES_AHEAD = 2


class Mover:
    """Moves batches to a device. From the host to a GPU, each is copied while the one before is worked on."""

    def __init__(self) -> None:
        self._underway: deque[torch.cuda.Event] = deque()

    def __call__(self, rows: Rows, device: torch.device) -> Rows:
        if device.type != "cuda" or not rows.x.is_cpu:
            return rows.to(device)
        working, copying = torch.cuda.current_stream(device), _copy_stream(device)
        self._underway.append(working.record_event())
        if len(self._underway) > BATCHES_AHEAD:  # or batches would pile up in memory before a slow kernel
            self._underway.popleft().synchronize()

        def upload(values: Tensor) -> Tensor:
            # torch recycles a pinned buffer once the copy from it is done.
            pinned = torch.empty_like(values, pin_memory=True).copy_(values)
            with torch.cuda.stream(copying):
                moved = pinned.to(device, non_blocking=True)
            moved.record_stream(working)
            return moved

        rows = rows.map(upload)
        working.wait_stream(copying)
        return rows


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def hold(batches: Iterable[Rows], most: int, device: torch.device) -> Rows | None:
    """Up to `most` rows in one piece on a GPU, column by column; None if they do not fit."""
    held, count = None, 0
    for rows in batches:
        if held is None and (held := _room_for(rows, most, device)) is None:
            return None
        overwrite(held[count : count + len(rows)], rows)
        count += len(rows)
    return None if held is None else held[:count]


def _room_for(like: Rows, count: int, device: torch.device) -> Rows | None:
    row_bytes = sum(each.itemsize * each.shape[1] for each in (like.x, like.y)) + 8 * (
        like.weight is not None
    )
    free = torch.cuda.mem_get_info(device)[0]
    free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if count * row_bytes > max(free - WORKING_BYTES, free // 4):
        return None
    try:
        return like.map(lambda values: values.new_empty(*values.shape[1:], count).t())
    except torch.OutOfMemoryError:  # the free memory is in pieces, or this process may not have it all
        return None


def overwrite(target: Rows, rows: Rows) -> None:
    target.x.copy_(rows.x)
    target.y.copy_(rows.y)
    if target.weight is not None:
        target.weight.copy_(rows.weights())


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Turns running out of a GPU's memory into one line."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError(
            "the GPU ran out of memory; free some, pass the data from the host so that they can be streamed, "
            "lower degree or batch_size, or use device: cpu"
        ) from None
