"""The threshold of Huber's loss, which is estimated from the residuals as they change."""

import math

import torch
from torch import Tensor

from polytorch.data.medians import weighted_median
from polytorch.data.passes import whole_pass
from polytorch.data.sampling import Sample
from polytorch.host import Array, joined, to_device
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows
from polytorch.solvers.problem import Problem

# 95% as efficient as least squares on normal noise, whose median absolute value is 0.6745 deviations.
THRESHOLD_PER_MEDIAN = 1.345 / 0.6744897501960817
LEAST_THRESHOLD = 1e-13  # of the targets' spread, for data that are mostly fitted exactly
MEDIAN_ROWS = 2**21  # beyond this, the median is of an even sample


@whole_pass
def estimate_threshold(problem: Problem, kernels: Kernels, weights: Tensor) -> Tensor:
    """(targets,), in scaled units, for the model's weights."""
    rate, own = MEDIAN_ROWS / problem.survey.rows, []
    for batch in problem.data.batches("estimating the scale"):
        rows = Sample(batch).thinned(math.ceil(len(batch) * rate), seed=0).rows
        own.append(
            (_errors(kernels, rows, weights), None if rows.weight is None else rows.weight.contiguous())
        )
    sizes, counts = zip(*(part for parts in problem.data.workers.gather(own) for part in parts), strict=True)
    return threshold_of(joined(sizes), None if counts[0] is None else joined(counts))


def first_threshold(problem: Problem, estimate: Tensor) -> Tensor:
    """Where most targets are tied, the start meets them all, and descent could never leave it."""
    spread = to_device(problem.typical_spread, problem.device)
    return estimate.where(estimate > LEAST_THRESHOLD, spread.clamp(min=LEAST_THRESHOLD))


def threshold_of(errors: Tensor, weight: Tensor | None) -> Tensor:
    """(targets,), from absolute residuals, which it may reorder."""
    if weight is None and errors.is_cpu:
        median = torch.from_numpy(_median(errors.numpy().T))
    else:
        median = weighted_median(errors, torch.ones_like(errors[:, 0]) if weight is None else weight)
    return (median * THRESHOLD_PER_MEDIAN).clamp(min=LEAST_THRESHOLD)


def rests_on_few_rows(problem: Problem, kernels: Kernels, weights: Tensor, threshold: Tensor) -> bool:
    """Whether a few rows hold half of the weight, so that meeting them has made the threshold vanish.

    The loss then has next to no curvature, and a small gradient says nothing of the gap.
    """
    sample = problem.survey.sample
    enough = min(2 * problem.size, len(sample) / 4)
    within = (_errors(kernels, sample.rows, weights) <= threshold).sum(0)
    if int(within.min()) < enough and sample.stands_for is not None:
        within = _rows_within(problem, kernels, weights, threshold)
    return int(within.min()) < enough


@whole_pass
def _rows_within(problem: Problem, kernels: Kernels, weights: Tensor, threshold: Tensor) -> Tensor:
    counts = problem.zeros(problem.targets)
    for rows in problem.data.batches("estimating the scale", MEDIAN_ROWS):
        counts += (_errors(kernels, rows, weights) <= threshold).sum(0)
    return problem.data.workers.sum(counts)


def _errors(kernels: Kernels, rows: Rows, weights: Tensor) -> Tensor:
    return kernels.evaluate(rows.x, weights).sub_(kernels.basis.scaled_targets(rows.y)).abs_()


def _median(values: Array) -> Array:
    """Per row, which it reorders. `np.median` selects several places at once, and so without SIMD."""
    count = values.shape[1]
    values.partition(count // 2)
    return (values[:, : (count + 1) // 2].max(1) + values[:, count // 2]) / 2
