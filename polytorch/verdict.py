"""What a user must hear about a finished fit."""

from polytorch.data.coverage import Coverage
from polytorch.data.schema import Schema
from polytorch.errors import ConvergenceWarning, RankWarning, warn
from polytorch.model.planning import asked_count, asked_limits
from polytorch.model.polynomial import Polynomial
from polytorch.result import Result
from polytorch.settings import EXACT_GAP
from polytorch.solvers.accuracy import LEAST_GAP


def notes_on_terms(model: Polynomial, schema: Schema) -> list[str]:
    return [_left_out(model, schema, column) for column in _cut_inputs(model)]


def warn_about(result: Result, coverage: Coverage, kept_scaling: bool = False) -> None:
    """`kept_scaling` says that the model came with one, which may be from other data."""
    model = result.model
    # Every power of a 0/1 flag is the flag itself, so nothing is lost with them.
    cut = [
        at for at in _cut_inputs(model) if at not in coverage.levels or coverage.levels[at].tolist() != [0, 1]
    ]
    if cut or result.rank < result.terms:
        asked = asked_count(model.settings, model.inputs)
        terms = asked - (not model.settings.intercept) if result.rank == result.terms else result.terms
        causes = [_left_out(model, result.schema, column) for column in cut[:3]]
        if result.rank < result.terms:
            causes.insert(
                0, "there are too few rows" if result.rows <= result.rank else "some terms depend on others"
            )
        warn(
            f"the data have rank {result.rank} of {terms} terms, so the rest are undetermined: "
            + "; ".join(causes)
            + ". Predictions are still the least-squares ones" * result.converged,
            RankWarning,
        )
    if (problem := _shortfall(result, kept_scaling)) is not None:
        warn(problem, ConvergenceWarning)


def _shortfall(result: Result, kept_scaling: bool) -> str | None:
    settings = result.settings
    descended = result.method == settings.optimizer  # the closed form heeds no setting of descent
    tolerance = settings.target_gap if descended else EXACT_GAP
    if result.status == "precision-limited":
        if descended and settings.precision == "float32":
            advice = "use precision: auto, or raise tolerance"
        elif tolerance < 5 * LEAST_GAP:
            advice = f"raise tolerance to {5 * LEAST_GAP:g} or more"
        elif settings.scaling != "orthonormal":
            advice = "use scaling: orthonormal"
        elif kept_scaling:
            advice = "the model's scaling may not suit these data, so call fit_scaling on them first"
        else:
            advice = "lower degree, or remove or transform extreme rows and nearly dependent inputs"
            if settings.loss == "huber":
                advice += ", even out any weights" + ", or try closed_form" * descended
        return f"the fit is precision-limited: rounding keeps it from a sure gap of {tolerance:g}; {advice}"
    if result.status == "out of epochs":
        advice = "raise epochs" + ("" if result.method == "conjugate" else ", or use optimizer: conjugate")
        gap = result.gap_estimate
        estimate = f"its gap may be up to {gap:.2g}" if gap < 100 else "it may be far from the optimum"
        return f"the fit missed its tolerance of {tolerance:g}: {estimate}; {advice}"
    return None


def _cut_inputs(model: Polynomial) -> list[int]:
    asked = asked_limits(model.settings, model.inputs)
    return [column for column, limit in enumerate(model.terms.limits) if limit < asked[column]]


def _left_out(model: Polynomial, schema: Schema, column: int) -> str:
    name, limit = schema.inputs[column].name, model.terms.limits[column]
    if limit == 0:
        return f"{name} is constant, so its slope is undetermined and it is left out"
    return f"{name} has too few distinct values for powers above {limit}, which are left out"
