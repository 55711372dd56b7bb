"""The problem as descent sees it: gradients from the fastest kernels at hand."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows
from polytorch.solvers.factor import chunk_rows
from polytorch.solvers.problem import Problem


class Slope(NamedTuple):
    gradient: Tensor  # (size, targets): half that of the summed loss and the penalty
    loss: Tensor  # (targets,): summed, without the penalty


class Objective:
    def __init__(self, problem: Problem, kernels: Kernels, precision: str = "auto") -> None:
        self.problem, self.kernels = problem, kernels
        self.final_dtype = torch.float32 if precision == "float32" else torch.float64
        # For steps far from the optimum. Plain torch gains too little from float32 to bother.
        compiled = type(kernels) is not Kernels
        self.rough_dtype = torch.float32 if precision == "auto" and compiled else self.final_dtype
        self.huber: Tensor | None = None

    def on_all(self, weights: Tensor, dtype: torch.dtype = torch.float64) -> Slope:
        """One pass."""
        data, expanded = self.problem.data, self.problem.expand(weights)
        sums = expanded.new_zeros(len(expanded) + 1, expanded.shape[1])
        for rows in data.batches("training"):
            sums += self.kernels.gradient(rows, expanded, dtype, self.huber)
        return self.slope(data.workers.sum(sums), weights)

    def on_sample(self, rows: Rows, weights: Tensor, dtype: torch.dtype = torch.float64) -> Slope:
        """The same from weighted rows that stand for all, which every worker holds."""
        self._count(rows)
        return self.slope(
            self.kernels.gradient(rows, self.problem.expand(weights), dtype, self.huber), weights
        )

    def slope(self, sums: Tensor, weights: Tensor) -> Slope:
        """From the kernels' sums over all rows, or an estimate of them."""
        return Slope(self.problem.penalised(self.problem.contract(sums[:-1]), weights), sums[-1])

    def predict(self, x: Tensor, weights: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        return self.kernels.evaluate(x, self.problem.expand(weights), dtype)

    def design(self, rows: Rows, dtype: torch.dtype = torch.float64) -> Iterator[Tensor]:
        """Chunks of the transposed, weighted design of a sample, and then the penalty's rows."""
        self._count(rows)
        for chunk in rows.split(chunk_rows(len(self.problem.basis.terms), self.problem.device)):
            yield self.problem.contract(self.kernels.design(chunk, dtype))
        if self.problem.penalty is not None:
            yield self.problem.penalty.to(dtype)

    def _count(self, rows: Rows) -> None:
        if self.problem.data.workers.rank == 0:
            self.problem.data.rows_read += len(rows)
