"""Estimates of how much each row shapes the fit, and samples that are drawn by them."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from polytorch.data.coverage import ROUGH_ROWS
from polytorch.data.passes import whole_pass
from polytorch.data.sampling import PrioritySampler, Sample
from polytorch.host import CPU, as_array, filled, library, nimble, to_device
from polytorch.kernels.basis import Basis
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows
from polytorch.kernels.terms import plan_terms
from polytorch.solvers.problem import Problem

Leverage = Callable[[Rows], Tensor]

SCAN_ROWS = 2**18
FILLED = 0.98  # the share of a sample to aim at, as each row too many is gathered twice


def sketched(kernels: Kernels, weights: Tensor) -> Leverage:
    """A row's leverage as the sum of its squared predictions under these weights."""
    return partial(_square_sums, kernels, weights)


def guessed(problem: Problem, backend: type[Kernels]) -> Leverage:
    """With no factor: at a low degree, it grows about as a power of the distance from the centre."""
    scales, inputs = problem.basis.scales, problem.basis.terms.inputs
    # One plus the squared distance is itself a polynomial: this one, with weights of one.
    shift, gain = scales.shift[[0, 0]], scales.gain[[0, 1, 1]].square_()
    gain[1] = 0
    squares = scales._replace(shift=shift, coupling=torch.zeros_like(shift), gain=gain)
    kernels = (backend if problem.device == CPU else Kernels)(Basis(plan_terms((2,) * inputs, 2, 1), squares))
    reach = partial(_reach, kernels, 0.6 * problem.basis.terms.degree)
    typical = float(reach(1, problem.coverage.rough.rows).median()) * problem.survey.rows / problem.size
    return partial(reach, 2 * typical)


def draw(problem: Problem, leverage_of: Leverage, size: int, seed: int) -> tuple[float, Sample]:
    """One pass: the sum of all rows' leverages, and a sample of nearly this size that is drawn by them."""
    known = problem.coverage.sample(2 * ROUGH_ROWS, 0)
    importance, counts = as_array(_importance(problem, leverage_of(known.rows))), as_array(known.counts())
    threshold = float(counts @ importance) / size
    for _ in range(20):  # rows that are certain leave more room for the others
        certain = importance >= threshold
        if (room := FILLED * size - float(counts @ certain)) > 0:
            threshold = float(counts @ np.where(certain, 0, importance)) / room
    return _scan(problem, leverage_of, size, threshold, seed)


@whole_pass
def _scan(
    problem: Problem, leverage_of: Leverage, size: int, threshold: float, seed: int
) -> tuple[float, Sample]:
    data = problem.data
    sampler = PrioritySampler(size, problem.survey.sample.rows[:0], seed + data.workers.rank, threshold)
    total = problem.zeros()
    for rows in data.batches("preconditioning", SCAN_ROWS * (64 if total.is_cuda else 1)):
        leverage = leverage_of(rows).nan_to_num_(1e300, 1e300)
        total += leverage.sum()
        sampler.offer(rows, _importance(problem, leverage))
    return float(data.workers.sum(total)), sampler.sample(data.workers)


def _importance(problem: Problem, leverage: Tensor) -> Tensor:
    """In place. No true leverage passes 1, and an even share guards against a low estimate."""
    values = nimble(leverage)
    high = ~(values < 1)
    values[high] = 1 + library(values).log(library(values).nan_to_num(values[high], nan=1e300, posinf=1e300))
    values += 0.25 * problem.size / problem.survey.rows
    return to_device(values, leverage.device)


def _square_sums(kernels: Kernels, weights: Tensor, rows: Rows) -> Tensor:
    return _weighted(kernels.square_sums(rows.x, weights), rows)


def _reach(kernels: Kernels, power: float, unit: float, rows: Rows) -> Tensor:
    ones = filled((len(kernels.basis.terms), 1), 1, rows.x.device)
    values = nimble(kernels.evaluate(rows.x, ones)[:, 0])
    values **= power
    values *= 1 / unit
    return _weighted(to_device(values, rows.x.device), rows)


def _weighted(values: Tensor, rows: Rows) -> Tensor:
    return values if rows.weight is None else values.mul_(rows.weight)
