"""`degree: auto`: the lowest degree whose error on unseen rows is within one standard error of the best.

Terms rise in degree, so each lower model is a prefix of the highest and one factor serves them all.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from polytorch.data.coverage import Coverage
from polytorch.data.sampling import Sample
from polytorch.errors import InputError
from polytorch.host import Nimble, as_array, nimble, to_device
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows, positions
from polytorch.kernels.terms import count_terms
from polytorch.model.planning import carried_limits
from polytorch.settings import FitSettings, TrainSettings
from polytorch.solvers.conjugate import Conjugate
from polytorch.solvers.directions import conjugate_points
from polytorch.solvers.factor import chunk_rows
from polytorch.solvers.monitor import Logger, Monitor
from polytorch.solvers.nested import Prefixes
from polytorch.solvers.objective import Objective, Slope
from polytorch.solvers.preconditioner import Preconditioner, Preconditioning
from polytorch.solvers.problem import Problem, Solution

HIGHEST_DEGREE, MOST_TERMS = 12, 1_001
SEARCH_TOLERANCE = 3e-3  # a gap that adds 0.001% to the loss
PROJECTION_STEPS = 5
WILD = 1.5  # a mean loss on held-out rows of this many times that on the others
OUTLYING = 6  # median absolute errors, which is four deviations of normal noise
CENTRAL = 2  # widths of an input's central 90%, from its median
FURTHEST_ROWS = 10  # of those beyond that, which judge no degree


@dataclass(frozen=True)
class DegreeSearch:
    degree: int
    errors: dict[int, float]  # in the targets' units, averaged over them
    spreads: dict[int, float]
    spared_far_rows: bool  # from judging


def highest_degree(settings: FitSettings, inputs: int, rows: int, coverage: Coverage | None = None) -> int:
    """The top of the search on this many training rows. Before the survey there is no coverage."""
    top = _asked_top(settings)
    barred = (degree for degree in range(2, top + 1) if _obstacle(degree, settings, inputs, rows, coverage))
    return next(barred, top + 1) - 1


def notes_on_search(search: DegreeSearch, settings: FitSettings, rows: int, coverage: Coverage) -> list[str]:
    top = max(search.errors)
    note = f"degree {search.degree} was chosen from {min(search.errors)} to {top}"
    inputs = len(coverage.median)
    if top < _asked_top(settings) and (obstacle := _obstacle(top + 1, settings, inputs, rows, coverage)):
        note += f", as {obstacle}"
    elif search.degree == top:
        note += "; raise max_degree to try more"
    far = "the furthest rows did not judge the degree, so the fit may be far off there; `log` shortens a tail"
    return [note, far] if search.spared_far_rows else [note]


def _asked_top(settings: FitSettings) -> int:
    return HIGHEST_DEGREE if settings.max_degree is None else settings.max_degree


def _obstacle(
    degree: int, settings: FitSettings, inputs: int, rows: int, coverage: Coverage | None
) -> str | None:
    """What keeps the search below this degree, if anything does."""
    terms, half = count_terms((degree,) * inputs, degree, settings.interactions), f"half the {rows:,} rows"
    if settings.loss == "huber" and coverage is not None:
        limits = carried_limits((degree,) * inputs, settings.intercept, coverage)
        if (carried := count_terms(limits, degree, settings.interactions)) > rows // 2:
            # Such a degree could meet the held-out rows too, as its first steps see them.
            return f"degree {degree} has {carried:,} terms and Huber's search stops at {half}"
    if settings.max_degree is not None or terms <= min(rows // 2, MOST_TERMS):
        return None
    limit = f"{MOST_TERMS:,}" if terms > MOST_TERMS else half
    return f"degree {degree} has {terms:,} terms and the search stops at {limit}; set max_degree to try more"


def search_degrees(
    problem_at: Callable[[int], Problem], highest: int, backend: type[Kernels], seed: int
) -> DegreeSearch:
    random, problem = np.random.default_rng(seed), problem_at(highest)
    kernels = backend(problem.basis)
    fixed = len(problem.basis.terms) - problem.size
    ends = [end - fixed for end in problem.basis.terms.ends[fixed:]]  # free terms by degree
    objective = Objective(problem, kernels)
    builder, spared = Preconditioning(objective, random), False
    if builder.takes_all_rows and not problem.robust:
        prefixes = Prefixes(builder.first().factor, ends)
        rows, losses = _leave_one_out(objective, problem.survey.sample.rows, prefixes)
        held_out = Sample(rows)
    else:
        held_out, spared = _hold_out(problem.coverage, random)
        projected = None if problem.robust else _projected(_Without(problem, kernels, held_out), ends, random)
        if projected is None:
            each = (problem_at(degree) for degree in range(fixed, fixed + len(ends)))
            sizes = torch.stack(
                [_Without(one, backend(one.basis), held_out).absolute_errors(random) for one in each]
            )
            if problem.robust:  # outliers are capped at a few times the typical error of the best degree
                sizes = sizes.minimum(OUTLYING * sizes.median(2, keepdim=True).values.amin(0))
            losses = (sizes / problem.basis.scales.target_scale[:, None]).square_()
        else:
            losses = projected

    weights = held_out.weighted.weights()
    share = weights / weights.sum()
    errors = losses @ share  # (degrees, targets)
    spreads = _spreads(losses, share, held_out.rows.weight is not None)
    best = errors.argmin(0, keepdim=True)
    exact = to_device(problem.least_residual**2 / problem.survey.total_weight, problem.device)
    good = errors <= (errors + spreads).gather(0, best) + exact
    units = problem.basis.scales.target_scale.square() / problem.targets
    return DegreeSearch(
        fixed + int(good.int().argmax(0).max()),
        dict(enumerate((errors @ units).tolist(), fixed)),
        dict(enumerate((spreads @ units).tolist(), fixed)),
        spared,
    )


def _hold_out(coverage: Coverage, random: np.random.Generator) -> tuple[Sample, bool]:
    """The rows that judge, and whether the furthest were spared. Strays are drawn apart, so that a rare
    regime has its say. The furthest stay in training, or the highest degree would swing wildly just there.
    """
    strata = [each for each in (coverage.bulk, coverage.strays) if each]
    drawn = Sample.join([each.thinned(max(int(each.counts().sum()) // 4, 1), random) for each in strata])
    known = coverage.distances(coverage.whole.rows.x, coverage.width)
    reach = known.topk(min(FURTHEST_ROWS, len(drawn) // 2) + 1).values[-1].clamp(min=CENTRAL)
    if known.max() <= reach:
        return drawn, False
    beyond = positions(coverage.distances(drawn.rows.x, coverage.width) > reach)
    return (drawn.without(beyond), True) if len(beyond) < len(drawn) else (drawn, False)


def _spreads(losses: Tensor, share: Tensor, weighted: bool) -> Tensor:
    """Standard errors. An outlier adds much the same loss to every degree, so it must not blur them all."""
    few = math.ceil(len(share) ** 0.25)  # more than this are the nature of the noise, as rare events are

    def capped(values: Tensor) -> Tensor:
        return values.minimum(4 * values.topk(few).values[..., -1:])

    plain = capped(losses)
    variance = plain.sub_((plain @ share)[..., None]).square_() @ share.square()
    if weighted:
        # Weights may count rows, as above, or be inverse variances. Then it is the products that are alike.
        # A few far heavier rows are no outliers: their excess stays in, as it does in the error.
        usual = share.minimum(share.topk(few).values[-1])
        parts = capped(losses * usual) * (share / usual)
        variance = variance.minimum(parts.sub_(parts.mean(-1, keepdim=True)).square_().sum(-1))
    return variance.sqrt()


def _leave_one_out(objective: Objective, rows: Rows, prefixes: Prefixes) -> tuple[Rows, Tensor]:
    """The rows that can be left out, and (degrees, targets, rows): their errors under fits to the others."""
    problem = objective.problem
    slope = objective.on_sample(rows, nimble(problem.zeros(problem.size, problem.targets)))
    coordinates = -prefixes.whiten(to_device(slope.gradient, problem.device))
    parts, freedoms = [], []
    for chunk in rows.split(chunk_rows(problem.size, problem.device)):
        whitened = prefixes.whiten(problem.contract(objective.kernels.design(Rows(chunk.x, chunk.y))))
        fitted = (prefixes.masks.T[:, None] * coordinates.T) @ whitened
        freedom = (1 - prefixes.masks.T @ whitened.square_() * chunk.weights())[:, None]
        parts.append(((problem.basis.scaled_targets(chunk.y).T - fitted) / freedom).square_())
        freedoms.append(freedom[:, 0])
    # A row that alone decides some term cannot be predicted without itself, so it judges no degree. A
    # degree that leaves many such rows is too high to judge.
    alone = torch.cat(freedoms, dim=1) < 1e-9
    degrees = max(int((alone.sum(1) <= len(rows) // 4).sum()), 1)
    judges = ~alone[:degrees].any(0)
    if not judges.any():
        raise InputError("there are too few rows to choose a degree; set one")
    return rows.where(judges), torch.cat(parts, dim=2)[:degrees, :, judges]


class _Without(Objective):
    """The objective less some rows. Taking their sums away spares a copy of all the others."""

    needs_sample = True

    def __init__(self, problem: Problem, kernels: Kernels, held_out: Sample) -> None:
        super().__init__(problem, kernels)
        self.held_out = held_out

    def on_all(self, weights: Nimble, dtype: torch.dtype = torch.float64, targeted: bool = True) -> Slope:
        rows = self.held_out.rows if targeted else self.held_out.rows.untargeted()
        whole, problem = super().on_all(weights, dtype, targeted), self.problem
        sums = nimble(self.kernels.gradient(rows, self._model(weights), dtype, self.huber))
        return Slope(whole.gradient - problem.contract(sums[:-1]), whole.loss - sums[-1])

    def trained(self, random: np.random.Generator) -> tuple[Solution, Preconditioner]:
        problem = self.problem
        descent = Conjugate(self, TrainSettings(tolerance=SEARCH_TOLERANCE), Monitor(self, Logger()), random)
        zero = problem.zeros(problem.size, problem.targets)
        return descent.descend(zero), descent.preconditioner

    def absolute_errors(self, random: np.random.Generator) -> Tensor:
        """(targets, rows) of the held-out rows, in the targets' units."""
        basis, rows = self.problem.basis, self.held_out.rows
        residual = self.predict(rows.x, self.trained(random)[0].weights) - basis.scaled_targets(rows.y)
        return (residual.abs_() * basis.scales.target_scale).T


def _projected(objective: _Without, ends: list[int], random: np.random.Generator) -> Tensor | None:
    """(degrees, targets, rows): the loss of each held-out row under fits to all the others.

    Only the highest degree is trained. A lower fit is the projection of that one, and a projection has no
    noise in it, so a sample is enough to find it. That holds only for least squares that have converged, and
    that do not swing wildly on held-out rows, which the sample has too. For others this gives None.
    """
    problem, rows = objective.problem, objective.held_out.rows
    highest, preconditioner = objective.trained(random)
    if highest.status != "converged":
        return None
    share = float(rows.weights().sum()) / problem.survey.total_weight
    mean = objective.mean_loss(objective.held_out.weighted, nimble(highest.weights))
    held_out = as_array(mean) * problem.survey.total_weight
    if (held_out > WILD * highest.squares / (1 - share) + problem.least_residual**2).any():
        return None
    sample = (preconditioner.sample or problem.coverage.whole).weighted
    prefixes = Prefixes(preconditioner.factor, ends)
    losses = []
    for target in range(problem.targets):
        top = nimble(highest.weights)[:, target, None]

        def slope_at(weights: Nimble, top: Nimble = top) -> Slope:
            return objective.curvature(sample, weights - top)

        points = conjugate_points(slope_at, top * nimble(prefixes.kept), prefixes.newton)
        first, *later = islice(points, PROJECTION_STEPS if preconditioner.sample is None else 1)
        last = later[-1] if later else first
        fitted = objective.predict(rows.x, last.weights - last.newton * (last.step_size if later else 1)).T
        residual = fitted - problem.basis.scaled_targets(rows.y)[:, target]
        losses.append(residual.square_())
    return torch.stack(losses, dim=1)
