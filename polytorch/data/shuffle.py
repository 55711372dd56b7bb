"""Shuffling in bounded memory."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from polytorch.data.dataset import Dataset
from polytorch.data.survey import Survey
from polytorch.kernels.rows import Rows, take

WINDOW_BYTES = 16 * 2**20
PIECES = 64  # per window
MARK_ROWS, MARK_BATCHES = 2**21, 100  # the most of each between two bookmarks
TICKS = 2**32  # to a place in a window

Importance = Callable[[Rows], Tensor]


class Bookmark(NamedTuple):
    """A place from which an epoch can be taken up without reading what came before."""

    batch: int
    windows: list[tuple[int, int]]  # for each worker: its present window, and its rows before that


def shuffled_batches(
    data: Dataset,
    survey: Survey,
    size: int,
    seed: tuple[int, ...],
    importance: Importance | None,
    start: Bookmark | None,
    reached: Callable[[Bookmark], None] = lambda _: None,
) -> Iterator[Rows]:
    """This worker's part of each batch of one epoch. It is in proportion to its rows, so it may be empty."""
    rank = data.workers.rank
    first_batch, (window, before) = (start.batch, start.windows[rank]) if start else (0, (0, 0))
    windows = shuffled_windows(data, np.random.default_rng([*seed, rank]), window, importance)
    rows, held_from = next(windows), before
    spacing = min(max(MARK_ROWS // size, 1), MARK_BATCHES)
    for batch in range(first_batch, -(-survey.rows // size)):
        if batch % spacing == 0:
            reached(Bookmark(batch, data.workers.gather((window, before))))
        low = batch * size * survey.own_rows // survey.rows
        high = min((batch + 1) * size, survey.rows) * survey.own_rows // survey.rows
        while held_from + len(rows) < high:
            window, before = window + 1, held_from + len(rows)
            rows, held_from = Rows.join([rows[low - held_from :], next(windows)]), low
        yield rows[low - held_from : high - held_from]


def count_windows(data: Dataset, positions: int) -> int:
    window_bytes = WINDOW_BYTES * (16 if data.device.type == "cuda" else 1)
    return max(-(-positions * data.source.row_bytes // window_bytes), 1)


def shuffled_windows(
    data: Dataset, random: np.random.Generator, skipped: int = 0, importance: Importance | None = None
) -> Iterator[Rows]:
    """Each of this worker's rows once, or as many drawn by their importance. A window mixes one piece from
    each stretch of the data, so that even sorted rows give batches that resemble the whole.
    """
    positions = len(data.share)
    windows = count_windows(data, positions)
    pieces = PIECES if windows > 1 else 1
    edges = [
        data.share.start + positions * piece // (windows * pieces) for piece in range(windows * pieces + 1)
    ]
    order = random.permuted(np.arange(windows * pieces).reshape(pieces, windows), axis=1).T.tolist()
    seeds = random.integers(2**63, size=windows).tolist()
    data.progress.begin("training", windows)
    data.progress.advance(skipped)
    for chosen, seed in zip(order[skipped:], seeds[skipped:], strict=True):
        rows = Rows.join([data.read(edges[piece], edges[piece + 1]) for piece in chosen])
        generator = torch.Generator(data.device).manual_seed(seed)
        index = torch.randperm(len(rows), generator=generator, device=data.device)
        yield rows.take(index) if importance is None else _drawn(rows, importance(rows), index, seed)
        data.progress.advance(1)


def _drawn(rows: Rows, importance: Tensor, order: Tensor, seed: int) -> Rows:
    """Each row takes a run of places, as long as its expected number of draws rounded up or down."""
    expected = importance / importance.mean()
    ticks = (expected[:-1] * TICKS).long()  # on a GPU, running sums of floats differ from run to run
    starts = ticks.cumsum(0).add_(seed % TICKS) // TICKS  # of the runs after the first
    index = take(starts.bincount(minlength=len(rows)).cumsum(0), order)
    return rows.take(index).reweighted(take(expected, index).reciprocal_())
