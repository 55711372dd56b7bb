"""From a model's settings and the data to its terms and their scales."""

from polytorch.data.coverage import Coverage
from polytorch.data.survey import Survey
from polytorch.errors import InputError
from polytorch.kernels.basis import Scales
from polytorch.kernels.terms import Terms, count_terms, plan_terms, refuse_too_large
from polytorch.model.scaling import fit_scales
from polytorch.settings import ModelSettings


def asked_limits(settings: ModelSettings, inputs: int) -> tuple[int, ...]:
    """The highest power of each input that the settings allow."""
    if settings.degree == "auto":
        raise InputError("degree: auto needs data to choose from; pass it to polytorch.fit")
    if isinstance(settings.degree, int):
        return (settings.degree,) * inputs
    if len(settings.degree) != inputs:
        raise InputError(f"degree lists {len(settings.degree)} limits, but there are {inputs} inputs")
    return settings.degree


def asked_count(settings: ModelSettings, inputs: int) -> int:
    """The length of `asked_terms`, without listing them."""
    limits = asked_limits(settings, inputs)
    refuse_too_large(limits, max(limits), settings.interactions)
    return count_terms(limits, max(limits), settings.interactions)


def asked_terms(settings: ModelSettings, inputs: int) -> Terms:
    limits = asked_limits(settings, inputs)
    return plan_terms(limits, max(limits), settings.interactions)


def carried_terms(settings: ModelSettings, inputs: int, coverage: Coverage) -> Terms:
    asked = asked_limits(settings, inputs)
    return plan_terms(carried_limits(asked, settings.intercept, coverage), max(asked), settings.interactions)


def carried_limits(asked: tuple[int, ...], intercept: bool, coverage: Coverage) -> tuple[int, ...]:
    """Less the powers that an input with few distinct values cannot carry."""
    limits = list(asked)
    for column, levels in coverage.levels.items():
        # With no intercept, the origin is one more point that the polynomial passes through.
        count = len(levels) + (not intercept and not bool((levels == 0).any()))
        limits[column] = min(limits[column], count - 1)
    return tuple(limits)


def fit_basis(
    settings: ModelSettings,
    survey: Survey,
    coverage: Coverage,
    seed: int = 0,
    robust: bool = False,
    preconditioned: bool = False,
) -> tuple[Terms, Scales]:
    terms = carried_terms(settings, len(coverage.median), coverage)
    return terms, fit_scales(
        settings.scaling, terms, survey, coverage, settings.intercept, robust, seed, preconditioned
    )
