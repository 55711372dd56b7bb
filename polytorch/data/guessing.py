"""A survey guessed from a sample, and confirmed later by a pass that descent makes anyway.

With few terms the survey is a quarter of the fit, yet plain data tell it little that a sample does not.
"""

from dataclasses import replace

import numpy as np

from polytorch.data.coverage import ROUGH_ROWS, Coverage
from polytorch.data.dataset import Dataset
from polytorch.data.sampling import Sample
from polytorch.data.screening import all_usable
from polytorch.data.selection import Part, Selection
from polytorch.data.strays import cover
from polytorch.data.survey import Columns, Survey, UnusableRows, column_figures
from polytorch.errors import InputError
from polytorch.host import as_array
from polytorch.kernels.reference import Extent, Kernels
from polytorch.kernels.rows import Rows

SPREAD_ERROR = 16  # the factor by which the sample may mistake a target's deviation


class WrongGuess(Exception):
    """The rows are not as plain as their sample, so the fit must start again with a true survey."""


def guess(data: Dataset, kernels: type[Kernels], degree: int, seed: int) -> tuple[Selection, Coverage]:
    """For unweighted rows that are read in place."""
    rows, whole = data.source.span, data.rows_in_place()
    assert whole is not None
    sample = Sample(whole).thinned(ROUGH_ROWS, seed)
    data.rows_read += len(sample)
    survey = Survey(rows, float(rows), 1.0, *_columns(sample.rows, data), sample, rows, guessed=True)
    coverage = cover(Part(data, survey), kernels, degree, seed)
    if coverage.lone is not None and not all_usable(coverage.lone.rows):
        raise WrongGuess
    if coverage.strays is not None:
        inputs, targets = _columns(coverage.whole.weighted, data)
        survey = replace(survey, inputs=inputs, targets=targets)
    return Selection(Part(data, survey), None), coverage


def _columns(sample: Rows, data: Dataset) -> tuple[Columns, Columns]:
    """The figures of the inputs and of the targets. One that seems constant may not be."""
    weight = len(sample) if sample.weight is None else float(as_array(sample.weight).sum())
    try:
        inputs, targets = column_figures(as_array(Kernels.summarise(sample)), weight, data.source.schema)
    except UnusableRows, InputError:
        raise WrongGuess from None
    if not all(inputs.deviation.tolist() + targets.deviation.tolist()):
        raise WrongGuess
    return inputs, targets


def confirmed(survey: Survey, coverage: Coverage, extent: Extent) -> Survey:
    """The survey with the true figures that a result reports. NaN fails every comparison here."""
    low, high, mean, deviation = extent
    covered = coverage.strays is not None or coverage.spans(low, high)
    if not (covered and (abs(np.log(deviation / survey.targets.deviation)) < np.log(SPREAD_ERROR)).all()):
        raise WrongGuess
    return replace(
        survey,
        inputs=survey.inputs._replace(low=low, high=high),
        targets=survey.targets._replace(mean=mean, deviation=deviation),
        guessed=False,
    )
