"""The Triton back end: tensors in, kernels on the current stream, tensors out.

After construction the host never waits and copies nothing, so every method can be captured in a CUDA graph.
Programs write partial sums that torch adds up, and grids depend on shapes alone, so results repeat exactly.
"""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor
from triton import cdiv

from polytorch.kernels.basis import Basis
from polytorch.kernels.cuda.layout import Numbers, Powers
from polytorch.kernels.cuda.method import Method
from polytorch.kernels.cuda.staircase import Staircase
from polytorch.kernels.cuda.streaming import Streaming
from polytorch.kernels.cuda.summary import summary
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows

# Past these, unrolled code takes long to compile, or a row and its constants outgrow the registers.
STREAMED_TERMS, STREAMED_POWERS, STREAMED_MIXING = 300, 32, 10
MOST_MIXING = 64  # inputs; past these, whitening is most of the work, and cuBLAS does it better
SCRATCH_BYTES, LEAST_SCRATCH_BYTES = 2**29, 2**21


class TritonKernels(Kernels):
    """`design` stays the reference's: it serves only a sample, whose products cost far more than it does."""

    name = "triton"

    def __init__(self, basis: Basis) -> None:
        super().__init__(basis)
        self._methods: dict[torch.dtype, Method] = {}
        self._scratch_bytes, powers = SCRATCH_BYTES, Powers.of(basis.terms)
        if powers.limits and len(basis.scales.mixing) <= MOST_MIXING:
            few = len(basis.terms) <= STREAMED_TERMS and sum(powers.limits) <= STREAMED_POWERS
            kind = Streaming if few and len(basis.scales.mixing) <= STREAMED_MIXING else Staircase
            numbers = Numbers.of(basis.scales, powers)
            self._methods = {dtype: kind(basis, numbers, dtype) for dtype in (torch.float32, torch.float64)}

    @staticmethod
    def summarise(rows: Rows) -> Tensor:
        heaviest = rows.heaviest()
        sides = (rows.x, heaviest.x), (rows.y, heaviest.y)
        parts = [summary(values, rows.weight, row[0].double()) for values, row in sides if values.shape[1]]
        return torch.cat(parts, dim=1)

    def evaluate(self, x: Tensor, weights: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        if (method := self._methods.get(dtype)) is None or not len(x):
            return super().evaluate(x, weights, dtype)
        cells = method.to_cells(weights)

        def predict(size: int) -> Tensor:
            if len(x) <= size:
                return method.predict(x, cells).double()
            out = weights.new_empty(len(cells), len(x))
            for chunk, place in zip(x.split(size), out.split(size, dim=1), strict=True):
                place.copy_(method.predict(chunk, cells))
            return out

        return self._in_chunks(predict, len(x), method.row_bytes(len(cells))).T

    def gradient(
        self, rows: Rows, weights: Tensor, dtype: torch.dtype = torch.float64, huber: Tensor | None = None
    ) -> Tensor:
        if (method := self._methods.get(dtype)) is None or not len(rows):
            return super().gradient(rows, weights, dtype, huber)
        cells, huber = method.to_cells(weights), None if huber is None else huber.contiguous()

        def add_up(size: int) -> Tensor:
            return reduce(torch.add, (method.accumulate(chunk, cells, huber) for chunk in rows.split(size)))

        return method.from_cells(self._in_chunks(add_up, len(rows), method.row_bytes(len(cells))))

    def _in_chunks(self, work: Callable[[int], Tensor], rows: int, row_bytes: float) -> Tensor:
        """`work`, given the rows per chunk: fewer from now on if memory runs out."""
        with torch.cuda.device_of(self.basis.scales.center):
            while True:
                chunks = cdiv(rows, max(int(self._scratch_bytes / row_bytes), 1))
                try:
                    return work(cdiv(cdiv(rows, chunks), 16) * 16)  # each starts as aligned as the first
                except torch.OutOfMemoryError:
                    if self._scratch_bytes <= LEAST_SCRATCH_BYTES:
                        raise
                    self._scratch_bytes //= 4
