"""Figures that take a pass over the data: errors on held-out rows, and the gap to the closed form."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from polytorch.data.passes import whole_pass
from polytorch.data.selection import Part
from polytorch.host import as_array, dots, library, nimble, to_device
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows
from polytorch.model.polynomial import Polynomial
from polytorch.solvers.accuracy import gap_unit
from polytorch.solvers.problem import Problem
from polytorch.threads import in_parallel

BATCH_VALUES = 2**18


def predictor(model: Polynomial, problem: Problem, kernels: type[Kernels]) -> Callable[[Tensor], Tensor]:
    """A model's predictions in the scaled units of `problem`, never rounded to the size of a large mean."""
    basis, weights = model.basis(problem.device), model.stacked_weights().to(problem.device)
    own, wanted = basis.scales, problem.basis.scales
    weights = weights * (own.target_scale / wanted.target_scale)
    weights[0] += (own.target_center - wanted.target_center) / wanted.target_scale
    return partial(kernels(basis).evaluate, weights=weights)


@whole_pass
def measure_gap(
    problem: Problem, fitted: Callable[[Tensor], Tensor], exact: Callable[[Tensor], Tensor]
) -> float:
    def squares(rows: Rows) -> Tensor:
        optimal = nimble(exact(rows.x)).T
        errors = nimble(fitted(rows.x)).T - optimal, problem.basis.target_rows(rows.y) - optimal
        sums = [dots(each, each if rows.weight is None else each * nimble(rows.weight)) for each in errors]
        return to_device(library(optimal).stack(sums), problem.device)

    batches = problem.data.batches("checking", _batch_rows(problem.targets, problem.device))
    parts = in_parallel(squares, batches) if problem.device.type == "cpu" else map(squares, batches)
    sums = sum(parts, problem.zeros(2, problem.targets))
    distance, residual = as_array(problem.data.workers.sum(sums).sqrt())
    return float((distance / gap_unit(problem, residual)).max())


def squared_errors(part: Part, model: Polynomial, kernels: type[Kernels]) -> Tensor:
    """(targets,): Σ weight · residual² over these rows, in the targets' units."""
    device = part.data.device
    return _squared_errors(part, kernels(model.basis(device)), model.stacked_weights().to(device))


@whole_pass
def _squared_errors(part: Part, backend: Kernels, weights: Tensor) -> Tensor:
    total = weights.new_zeros(weights.shape[1])
    for rows in part.data.sweep("validating"):
        total += backend.gradient(rows, weights)[-1]
    return part.data.workers.sum(total) * backend.basis.scales.target_scale.square()


def _batch_rows(targets: int, device: torch.device) -> int:
    return max(BATCH_VALUES * (128 if device.type == "cuda" else 1) // targets, 1)
