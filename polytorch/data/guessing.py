"""A survey guessed from a sample, and confirmed later by a pass that descent makes anyway.

On a long curve the survey is a quarter of the fit, yet plain data tell it little that a sample does not.
"""

from dataclasses import replace

import numpy as np

from polytorch.data.dataset import Dataset
from polytorch.data.sampling import Sample
from polytorch.data.selection import Part, Selection
from polytorch.data.source import Resident
from polytorch.data.strays import Coverage, cover
from polytorch.data.survey import Survey, UnusableRows, take_survey
from polytorch.errors import InputError
from polytorch.kernels.reference import Extent, Kernels


class WrongGuess(Exception):
    """The rows are not as plain as their sample, so the fit must start again with a true survey."""


def guess(
    data: Dataset, kernels: type[Kernels], size: int, degree: int, seed: int
) -> tuple[Selection, Coverage]:
    """For unweighted rows that are read in place."""
    rows = data.source.span
    sample = Sample(data.read(0, rows)).thinned(size, seed)
    drawn = Dataset.of(Resident(sample.rows, data.source.schema), data.device)
    try:
        survey = take_survey(drawn, kernels, len(sample), seed)
    except (UnusableRows, InputError):
        raise WrongGuess from None
    coverage = cover(Part(drawn, replace(survey, sample=sample)), degree, seed)
    if coverage.strays is not None or coverage.levels or not survey.targets.deviation.all():
        raise WrongGuess
    data.rows_read += len(sample)
    survey = replace(survey, rows=rows, own_rows=rows, total_weight=float(rows), sample=sample, guessed=True)
    return Selection(Part(data, survey), None, 0), coverage


def confirmed(survey: Survey, coverage: Coverage, extent: Extent) -> Survey:
    """The survey with the true figures that a result reports. NaN fails every comparison here."""
    low, high, mean, deviation = np.array(extent)[:, None]
    if not (coverage.spans(low, high) and 0.5 < deviation[0] / survey.targets.deviation[0] < 2):
        raise WrongGuess
    return replace(
        survey,
        inputs=survey.inputs._replace(low=low, high=high),
        targets=survey.targets._replace(mean=mean, deviation=deviation),
        guessed=False,
    )
