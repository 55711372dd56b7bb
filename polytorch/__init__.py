"""Exact polynomial regression by gradient descent. The names listed here are the public interface."""

from polytorch.errors import (
    ConvergenceWarning,
    DivergedError,
    ExtrapolationWarning,
    InputError,
    PolytorchError,
    PolytorchWarning,
    RankWarning,
)

# So that `polytorch --help` does not wait for torch.
lazy from polytorch.experiment.comparing import compare
lazy from polytorch.experiment.comparison import Comparison
lazy from polytorch.experiment.running import run
lazy from polytorch.fitting import closed_form, fit
lazy from polytorch.model.polynomial import Polynomial
lazy from polytorch.result import Result
lazy from polytorch.storage import load

__all__ = [
    "Comparison",
    "ConvergenceWarning",
    "DivergedError",
    "ExtrapolationWarning",
    "InputError",
    "Polynomial",
    "PolytorchError",
    "PolytorchWarning",
    "RankWarning",
    "Result",
    "closed_form",
    "compare",
    "fit",
    "load",
    "run",
]
