"""`fit` and `closed_form`: the two ways from data to a result."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, get_args

import torch

from polytorch.data.arrays import as_source
from polytorch.data.guessing import WrongGuess
from polytorch.data.source import Source
from polytorch.data.transfer import explaining_memory
from polytorch.errors import InputError
from polytorch.job import Job
from polytorch.model.polynomial import Polynomial
from polytorch.result import Result
from polytorch.settings import FitSettings
from polytorch.solvers.exact import Method
from polytorch.solvers.monitor import Logger
from polytorch.threads import calculating
from polytorch.training import solve, train
from polytorch.verdict import warn_about
lazy from polytorch.report.tensorboard import TensorBoardLogger


def fit(
    x: Any,
    y: Any = None,
    degree: Any = None,
    *,
    sample_weight: Any = None,
    log: str | list[str] | tuple[str, ...] = (),
    model: Polynomial | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Result:
    """Fit a polynomial by gradient descent, by default to within a gap of 1e-6 of the exact answer.

    Args:
        x: (rows,) or (rows, inputs): an array, tensor, list or data frame.
        y: (rows,) or (rows, targets).
        degree: the highest total degree, a list with a limit for each input, or "auto".
        sample_weight: (rows,); multiplies each squared residual.
        log: the names of columns to take the logarithm of.
        model: a module to train in place. It becomes float64. If its scaling has been fitted it keeps
            that and starts from its present weights, and otherwise from zero.
        log_dir: a folder for TensorBoard's events.
        settings: any field of `polytorch.settings.FitSettings`, such as `optimizer`, `validation` or `check`.
    """
    parsed = _parse(degree, settings, model)
    source = as_source(x, y, sample_weight, log=log)
    if log_dir is None:
        if model is None:  # nothing is logged or changed in place, so the fit is free to start again
            with fitting(), suppress(WrongGuess):
                return train(Job.survey(source, parsed, guessing=True).with_degree())
        return fit_source(source, parsed, Logger(), model)
    return fit_source(source, parsed, TensorBoardLogger(Path(log_dir).expanduser()), model)


def fit_source(
    source: Source,
    settings: FitSettings,
    logger: Logger,
    model: Polynomial | None = None,
    exact: Result | None = None,
) -> Result:
    """`fit`, for rows and settings that are ready. It closes the logger.

    `exact` is the closed form of the same problem, if that has been solved already, to check against.
    """
    with closing(logger), fitting(), torch.no_grad():
        if model is not None:
            model.double().require_trainable(len(source.schema.inputs), len(source.schema.targets))
        return train(Job.prepare(source, settings, logger), logger, model, exact)


@contextmanager
def fitting() -> Iterator[None]:
    with calculating(), explaining_memory():
        yield


@fitting()
def closed_form(
    x: Any,
    y: Any = None,
    degree: Any = None,
    *,
    method: Method = "auto",
    sample_weight: Any = None,
    log: str | list[str] | tuple[str, ...] = (),
    **settings: Any,
) -> Result:
    """Solve the same problem as `fit` directly, in float64 and in chunks. It costs rows × terms².

    `method` is "normal" (the normal equations), "qr" (slower, and accurate where they are not) or "auto",
    the cheaper one that is accurate enough. It wins over `fit` on small data and with many targets.
    """
    if method not in get_args(Method):
        raise InputError(f"method should be one of {', '.join(get_args(Method))}, not {method!r}")
    parsed = _parse(degree, settings, None)
    job = Job.prepare(as_source(x, y, sample_weight, log=log), parsed)
    result = solve(job, method)
    warn_about(result, job.coverage)
    return result


def _parse(degree: Any, settings: dict[str, Any], model: Polynomial | None) -> FitSettings:
    if degree is not None:
        settings = settings | {"degree": degree}
    if model is None:
        return FitSettings.of(**settings)
    own = model.settings.model_dump()
    parsed = FitSettings.parse(own | settings)
    for name, value in own.items():
        if getattr(parsed, name) != value:
            raise InputError(f"{name} is {settings[name]!r}, but the model has {value!r}; leave it out")
    return parsed
