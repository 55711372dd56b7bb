"""Shuffling in bounded memory."""

from collections.abc import Iterator

import numpy as np
import torch

from polytorch.data.dataset import Dataset
from polytorch.kernels.rows import Rows

WINDOW_BYTES = 16 * 2**20
PIECES = 64  # per window


def shuffled_windows(data: Dataset, random: np.random.Generator) -> Iterator[Rows]:
    """Each of this worker's rows once. A window mixes one piece from each stretch of the data, so that even
    sorted rows give batches that resemble the whole.
    """
    positions = len(data.share)
    window_bytes = WINDOW_BYTES * (16 if data.device.type == "cuda" else 1)
    windows = max(-(-positions * data.source.row_bytes // window_bytes), 1)
    pieces = PIECES if windows > 1 else 1
    edges = [
        data.share.start + positions * piece // (windows * pieces) for piece in range(windows * pieces + 1)
    ]
    order = random.permuted(np.arange(windows * pieces).reshape(pieces, windows), axis=1)
    data.progress.begin("training", positions)
    for chosen in order.T.tolist():
        rows = Rows.join([data.read(edges[piece], edges[piece + 1]) for piece in chosen])
        generator = torch.Generator(data.device).manual_seed(int(random.integers(2**63)))
        yield rows.take(torch.randperm(len(rows), generator=generator, device=data.device))
        data.progress.advance(sum(edges[piece + 1] - edges[piece] for piece in chosen))
