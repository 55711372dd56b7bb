"""Errors and warnings. Each message is one line that names the cause and what to change."""

import contextlib
import os
import warnings
from pathlib import Path

_NOT_THE_USERS = f"{Path(__file__).parent}{os.sep}", contextlib.__file__.removesuffix(".py")


class PolytorchError(Exception):
    """The base of every error that polytorch raises on purpose."""


class InputError(PolytorchError, ValueError):
    """The data, a setting or a saved file cannot be used."""


class DivergedError(PolytorchError, RuntimeError):
    """Training blew up."""


class PolytorchWarning(UserWarning):
    """The base of every warning from polytorch."""


class RankWarning(PolytorchWarning):
    """The data cannot determine every term. Predictions are still the least-squares ones."""


class ConvergenceWarning(PolytorchWarning):
    """The fit is not known to be within its tolerance of the optimum."""


class ExtrapolationWarning(PolytorchWarning):
    """Rows lie outside the range that the model was fitted on."""


def warn(message: str, category: type[PolytorchWarning] = PolytorchWarning) -> None:
    """Issue a warning that points at the user's line, however deep in the package we are."""
    warnings.warn(message, category, skip_file_prefixes=_NOT_THE_USERS)
