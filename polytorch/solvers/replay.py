"""Mini-batch steps as a CUDA graph: one launch per step in place of some twenty."""

from collections.abc import Callable

import torch

from polytorch.data.transfer import overwrite
from polytorch.kernels.rows import Rows


class Replayed[T]:
    """`step`, recorded on its first batch and replayed on a copy of each later one of that size.

    A replay repeats the device's work and nothing else. So whatever changes between steps must be a tensor
    that is changed in place, and what a step returns is valid only until the next.
    """

    def __init__(self, step: Callable[[Rows], T]) -> None:
        self._step = step
        self._recorded: tuple[Rows, Callable[[], T]] | None = None

    def __call__(self, batch: Rows) -> T:
        if self._recorded is None:
            fixed = batch.map(lambda values: values.t().clone(memory_format=torch.contiguous_format).t())
            outcome = self._step(fixed)  # also compiles and loads the kernels, which a recording cannot
            self._recorded = fixed, record(lambda: self._step(fixed), fixed.x.device)
            return outcome
        fixed, replay = self._recorded
        if len(batch) != len(fixed):
            return self._step(batch)
        overwrite(fixed, batch)
        return replay()


def record[T](work: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """A function that does the device's part of `work`, which recording does not carry out."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        outcome = work()

    def replay() -> T:
        graph.replay()
        return outcome

    return replay
