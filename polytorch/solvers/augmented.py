"""The rows as the closed form reads them: the design and the targets side by side."""

import torch
from torch import Tensor

from polytorch.host import nimble
from polytorch.kernels.rows import Rows
from polytorch.solvers.problem import Problem

Reweighting = tuple[int, Tensor, Tensor]  # a target, its present weights and its Huber threshold


def augmented(problem: Problem, huber: Reweighting | None, rows: Rows) -> Tensor:
    """The transpose of [design, targets] for these rows, each times the root of its weight."""
    size = problem.size
    if size == len(problem.basis.terms):
        chunk = problem.basis.features(rows.x, spare=problem.targets)
    else:
        chunk = problem.contract(problem.basis.features(rows.x))
        chunk = torch.cat([chunk, chunk.new_empty(problem.targets, len(rows))])
    nimble(chunk)[size:] = problem.basis.target_rows(rows.y)
    if huber is not None:
        target, weights, threshold = huber
        residual = weights @ chunk[:size] - chunk[size + target]
        chunk *= (threshold / residual.abs()).clamp(max=1).sqrt()
    return chunk if rows.weight is None else chunk.mul_(rows.weight.sqrt())
