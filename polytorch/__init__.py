"""Exact polynomial regression by gradient descent. The names listed here are the public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from polytorch.errors import (
    ConvergenceWarning,
    DivergedError,
    ExtrapolationWarning,
    InputError,
    PolytorchError,
    PolytorchWarning,
    RankWarning,
)

if TYPE_CHECKING:
    from polytorch.experiment.comparing import compare
    from polytorch.experiment.comparison import Comparison
    from polytorch.experiment.running import run
    from polytorch.fitting import closed_form, fit
    from polytorch.model.polynomial import Polynomial
    from polytorch.result import Result
    from polytorch.storage import load

# Loaded on first use, so that `polytorch --help` does not wait for torch. Lazy imports would break
# `torch.compile` on code that names one of these before it is loaded.
_MODULES = {
    "Comparison": "experiment.comparison",
    "Polynomial": "model.polynomial",
    "Result": "result",
    "closed_form": "fitting",
    "compare": "experiment.comparing",
    "fit": "fitting",
    "load": "storage",
    "run": "experiment.running",
}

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


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'polytorch' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"polytorch.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
