"""From a prepared job to a result: the check, the descent, and the figures."""

import numpy as np
import torch
from torch import Tensor

from polytorch.analysis.degree import notes_on_search
from polytorch.analysis.evidence import gather_evidence
from polytorch.analysis.metrics import measure_gap, predictor, squared_errors
from polytorch.analysis.targets import PerTarget, per_target
from polytorch.host import Array, as_array, nimble, to_host
from polytorch.job import Job
from polytorch.kernels.reference import Kernels
from polytorch.model.polynomial import Polynomial
from polytorch.model.scaling import target_figures
from polytorch.result import Result
from polytorch.settings import FitSettings
from polytorch.solvers.conjugate import Conjugate
from polytorch.solvers.exact import Method, expected_seconds, solve_exactly
from polytorch.solvers.factor import MAX_FACTORED_TERMS, refuse_unfactorable
from polytorch.solvers.minibatch import MiniBatch
from polytorch.solvers.monitor import Logger, Monitor
from polytorch.solvers.objective import Objective
from polytorch.solvers.problem import Problem, Solution
from polytorch.verdict import notes_on_terms, warn_about

CHECK_SECONDS = 60  # `check: auto` skips a closed form that is expected to take longer


def train(
    job: Job, logger: Logger | None = None, model: Polynomial | None = None, exact: Result | None = None
) -> Result:
    """Descend, and check against the closed form if the settings ask. `exact` is one solved earlier."""
    settings, logger = job.settings, logger or Logger()
    data = job.selection.training.data
    clock = data.journal.clock
    started, kept_scaling = clock(), model is not None and bool(model.scaled)
    problem = job.problem(model)
    if settings.inference is True:
        refuse_unfactorable(problem.size, problem.size, "inference")
    seconds = clock() - started

    notes = []
    if exact is None and settings.check:
        if settings.check == "auto" and (
            reason := why_not_check(
                problem.survey.rows, problem.size, problem.targets, problem.device, settings
            )
        ):
            notes.append(reason)
        else:
            exact = solve(job, scaling="orthonormal")
    if exact is not None and not problem.robust:
        logger.reference(float(np.mean(np.square(exact.rmse))))

    started, rows_before = clock(), data.rows_read
    objective = Objective(problem, job.kernels(problem.basis), settings.precision)
    optimal = None if exact is None else predictor(exact.model, problem, job.kernels)
    monitor = Monitor(objective, logger, job.selection.validation, optimal)
    optimizer = Conjugate if settings.optimizer == "conjugate" else MiniBatch
    if model is None:
        weights = problem.zeros(problem.size, problem.targets)
    else:
        weights = problem.free_part(model.stacked_weights().to(problem.device))
    solution = optimizer(objective, settings, monitor, settings.seed).descend(weights)
    evidence = exact.evidence if exact and exact.model.terms.limits == problem.basis.terms.limits else None
    if evidence is None or not settings.inference:
        evidence = gather_evidence(problem, solution, settings, objective.kernels)
    result = _result(job, model, problem, solution, data.rows_read, seconds + clock() - started)
    result.history, result.notes = monitor.history, result.notes + notes
    result.evidence = evidence

    if exact is not None and optimal is not None:
        result.gap = measure_gap(problem, predictor(result.model, problem, job.kernels), optimal)
        result.check_method, result.check_seconds = exact.method, exact.seconds
        if not exact.converged:
            result.notes.append(
                f"the closed form is itself {exact.status}, so the measured gap is no verdict"
            )
    data.rows_read = rows_before
    try:
        logger.finish(result, job.selection.training.survey.sample.rows)
    finally:  # after the model is saved, as a warning may be set to raise
        warn_about(result, job.coverage, kept_scaling)
    return result


def solve(job: Job, method: Method = "auto", **changes: object) -> Result:
    """The closed form, with these changes to the settings and with no warnings."""
    data = job.selection.training.data
    started, rows_before = data.journal.clock(), data.rows_read
    problem = job.problem(None, descending=False, **changes)
    solution = solve_exactly(problem, method)
    evidence = gather_evidence(problem, solution, job.settings, Kernels(problem.basis))
    rows_seen, data.rows_read = data.rows_read, rows_before
    result = _result(job, None, problem, solution, rows_seen, data.journal.clock() - started)
    result.evidence = evidence
    return result


def why_not_check(
    rows: int, terms: int, targets: int, device: torch.device, settings: FitSettings
) -> str | None:
    """Why `check: auto` skips the closed form of a problem this large, if it does."""
    if terms > MAX_FACTORED_TERMS:
        return f"not checked: the closed form is limited to {MAX_FACTORED_TERMS:,} terms"
    seconds = expected_seconds(rows, terms, device, targets if settings.loss == "huber" else 0)
    if seconds > CHECK_SECONDS:
        cost = f"the closed form could take about {seconds / 60:.0f} min"
        return f"not checked: {cost}; ask with check=true or --check"
    return None


def _result(
    job: Job, model: Polynomial | None, problem: Problem, solution: Solution, rows_seen: int, seconds: float
) -> Result:
    survey, validation = problem.survey, job.selection.validation
    weights = problem.expand(solution.weights)
    if model is None:
        model = Polynomial.trained(problem.settings, problem.basis, as_array(weights), job.source.schema.flat)
    else:
        model.set_weights(weights)
    result = Result(
        model=model,
        fitted=torch.from_numpy(np.concatenate(to_host(nimble(weights), *problem.basis.numbers), axis=None)),
        schema=job.source.schema,
        settings=job.settings,
        status=solution.status,
        method=solution.method,
        backend=solution.backend,
        device=str(problem.device),
        rows=survey.rows,
        dropped_rows=job.selection.dropped_rows,
        rank=solution.rank,
        rmse=per_target(np.sqrt(solution.squares / survey.total_weight) * problem.target_scale),
        r2=_r2(solution.squares, problem.total_squares),
        gap_estimate=solution.gap_estimate,
        passes=rows_seen / survey.rows,
        preconditioner_rows=solution.preconditioner_rows,
        seconds=job.seconds + seconds,
        input_low=survey.inputs.low.tolist(),
        input_high=survey.inputs.high.tolist(),
        target_deviation=_target_deviation(problem, weights).tolist(),
        notes=notes_on_terms(model, job.source.schema),
    )
    if (search := job.search) is not None:
        result.degree_errors, result.degree_error_spreads = search.errors, search.spreads
        result.notes += notes_on_search(search, job.settings, survey.rows, job.coverage)
    if validation is not None:
        mean_squares = (
            as_array(squared_errors(validation, model, job.kernels)) / validation.survey.total_weight
        )
        _, spread = target_figures(validation.survey, job.settings.intercept, robust=False)
        result.validation_rows = validation.survey.rows
        result.validation_rmse = per_target(np.sqrt(mean_squares))
        result.validation_r2 = _r2(mean_squares, spread**2)
    return result


def _target_deviation(problem: Problem, weights: Tensor) -> Array:
    """Under Huber's loss it is without the outliers, beside which every term of the equation would vanish."""
    survey = problem.survey
    if not problem.robust:
        return survey.targets.deviation
    rows = problem.coverage.rough.rows
    fitted, weight = to_host(Kernels(problem.basis).evaluate(rows.x, weights), rows.weights())
    variance = np.average((fitted - np.average(fitted, 0, weight)) ** 2, 0, weight)
    return np.hypot(np.sqrt(variance) * problem.target_scale, survey.robust_targets[1])


def _r2(squares: Array, total: Array) -> PerTarget:
    """A constant target scores 1 if it is met and 0 if not."""
    pairs = zip(squares.tolist(), total.tolist(), strict=True)
    return per_target(np.array([1 - left / whole if whole > 0 else float(not left) for left, whole in pairs]))
