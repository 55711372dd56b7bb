"""What every fit returns."""

import math
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic_core import to_jsonable_python
from torch import Tensor
lazy from matplotlib.figure import Figure

from polytorch import prediction
from polytorch.analysis.equation import Equation, Expansion, expand, label, term_name
from polytorch.analysis.evidence import AUTO_TERMS, Evidence, obstacle
from polytorch.analysis.export.code import c_code, python_code
from polytorch.analysis.export.latex import latex
from polytorch.analysis.export.series import to_numpy
from polytorch.analysis.inference import FTest, Inference, IntervalKind
from polytorch.analysis.targets import PerTarget, per_target
from polytorch.data.schema import Schema
from polytorch.errors import InputError
from polytorch.figures import Figures
from polytorch.host import as_array
from polytorch.model.polynomial import Polynomial
from polytorch.report.description import describe
from polytorch.report.summary import Summary, summarise
from polytorch.report.text import ShownInFull
from polytorch.settings import FitSettings
lazy from polytorch.report.pictures import plot
lazy from polytorch.storage import save

ByTerm = dict[tuple[int, ...], PerTarget]
ExportFormat = Literal["python", "c", "latex"]


@dataclass(kw_only=True, repr=False, eq=False)
class Result(Figures, ShownInFull):
    """A fitted model with its figures. It keeps no reference to the data."""

    model: Polynomial
    fitted: Tensor
    """The model's `stacked_weights` and then its `scales` as the fit left them, flat and on the CPU."""
    schema: Schema
    settings: FitSettings
    run: Path | None = None
    """The run's folder, if the fit came from a config or a command."""
    evidence: Evidence | None = None
    """What inference is derived from, if the fit gathered it."""
    _cached: _Derived | None = field(default=None, init=False)

    @property
    def converged(self) -> bool:
        return self.status == "converged"

    @property
    def changed(self) -> bool:
        """Whether the model has been altered since the fit, so that the figures no longer describe it."""
        now, then, weights = self._values, self.fitted.numpy(), len(self.model.terms) * self.model.targets
        slack = np.where(np.arange(len(now)) < weights, 1e-6, 1e-14)  # `.float()` rounds only the weights
        return now.shape != then.shape or not np.allclose(now, then, rtol=slack, atol=1e-30)

    @property
    def degree(self) -> int:
        return self.model.degree

    @property
    def terms(self) -> int:
        return len(self.model.terms) - (not self.model.settings.intercept)

    def predict(self, x: Any) -> Any:
        """Predictions in float64: a tensor for a tensor, otherwise an array. A row with a NaN gives NaN.

        Rows outside the fitted range get one `ExtrapolationWarning`.
        """
        return prediction.predict(self, x)

    def coefficients(self) -> ByTerm:
        """From each term's powers to its coefficient in the user's units."""
        return self._by_term(self.expansion.coefficients)

    @property
    def expansion(self) -> Expansion:
        """The model in plain powers. It follows the weights if they are trained further."""
        return self._derived.expansion

    def equation(self, most_terms: int | None = None) -> str:
        """One line per target. Where plain powers would cancel, the variables are shifted."""
        return self.readable.text(self.schema, most_terms)

    @property
    def readable(self) -> Equation:
        """The equation, before it is set as text or LaTeX."""
        return Equation.of(self.model, self.expansion, *self._ranges)

    def plot(self, x: Any, y: Any) -> Figure:
        """A picture of the fit beside these rows."""
        return plot(self, x, y)

    # Inference. Where there is none, `summary` says why, and the others raise an `InputError` that does.

    def summary(self, level: float = 0.95) -> Summary:
        """The regression table, to print."""
        return summarise(self, level)

    def standard_errors(self) -> ByTerm:
        """Keyed like `coefficients()`. NaN for a coefficient that the data do not determine."""
        return self._by_term(self.inference().standard_errors)

    def t_values(self) -> ByTerm:
        return self._by_term(self.inference().t_values)

    def p_values(self) -> ByTerm:
        return self._by_term(self.inference().p_values)

    def covariance(self) -> np.ndarray:
        """(terms, terms) in the order of `coefficients()`; for several targets, one such matrix each."""
        matrices = self.inference().covariance()
        return matrices[0] if len(matrices) == 1 else matrices

    def f_tests(self) -> dict[int, FTest]:
        """By degree: whether its terms add to those of lower degree."""
        return dict(self.inference().f_tests)

    def residual_deviation(self) -> PerTarget:
        return per_target(self.inference().residual_deviation)

    def adjusted_r2(self) -> PerTarget:
        return per_target(self.inference().adjusted_r2)

    def aic(self) -> PerTarget:
        return per_target(self.inference().aic)

    def bic(self) -> PerTarget:
        return per_target(self.inference().bic)

    def interval(
        self, x: Any, level: float = 0.95, kind: IntervalKind = "prediction", sample_weight: Any = None
    ) -> tuple[Any, Any]:
        """Lower and upper bounds, each shaped like `predict(x)`.

        `kind` is "prediction" for a new observation, whose weight is `sample_weight` (1 by default), or
        "confidence" for the curve itself.
        """
        return prediction.interval(self, x, level, kind, sample_weight)

    def inference(self) -> Inference:
        """All of the above as arrays, with an axis of targets."""
        derived = self._derived
        if derived.inference is None:
            derived.inference = self._infer()
        return derived.inference

    # Export

    def export(self, format: ExportFormat = "python") -> str:
        """The source of a stand-alone function `predict` in Python or C, or the equation in LaTeX."""
        if format == "latex":
            return latex(self.readable, self.schema)
        if format not in ("python", "c"):
            raise InputError(f"format should be 'python', 'c' or 'latex', not {format!r}")
        return (python_code if format == "python" else c_code)(self.model, self.schema)

    def to_numpy(self) -> np.polynomial.Polynomial | list[np.polynomial.Polynomial]:
        """For one input: NumPy's polynomial, or a list of them for several targets."""
        self._require_plain_curve("to_numpy")
        series = to_numpy(self.model, *self._ranges)
        return series[0] if len(series) == 1 else series

    def derivative(self, x: Any, order: int = 1) -> Any:
        """For one input: the derivative at `x`, shaped like `predict(x)`."""
        self._require_plain_curve("derivative")
        return prediction.differentiate(self, x, order)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write the model and its figures, atomically, into the folder `path`. Returns the file.

        It replaces an earlier save, but a run's model or another program's file only with `overwrite`.
        """
        return save(self, Path(path), overwrite)

    def to_dict(self) -> dict[str, Any]:
        """The figures and coefficients as plain JSON values, without the history."""
        variables = [label(column) for column in self.schema.inputs]
        figures = {each.name: getattr(self, each.name) for each in fields(Figures) if each.name != "history"}
        errors = {} if self._no_inference() else self.standard_errors()
        coefficients = [
            {
                "term": term_name(np.array(powers), variables),
                "powers": powers,
                "value": value,
                "standard_error": errors.get(powers),
            }
            for powers, value in self.coefficients().items()
        ]
        values = {
            "degree": self.degree,
            "terms": self.terms,
            "converged": self.converged,
            "changed": self.changed,
            **figures,
            "inputs": variables,
            "targets": [label(column) for column in self.schema.targets],
            "coefficients": coefficients,
        }
        return {"run": self.run and str(self.run)} | to_jsonable_python(values, inf_nan_mode="null")

    def __str__(self) -> str:
        return describe(self)

    def __repr__(self) -> str:
        return f"<Result: degree {self.degree}, {self.terms} terms, {self.rows:,} rows, {self.status}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cached": None}

    @property
    def _values(self) -> np.ndarray:
        parts = (self.model.stacked_weights(), *self.model.scales)
        return np.concatenate([as_array(each.detach()) for each in parts], axis=None)

    @property
    def _derived(self) -> _Derived:
        model = self.model
        state = self._values.tobytes() + as_array(model.limits).tobytes()
        if self._cached is None or self._cached.state != state:
            self._cached = _Derived(state, expand(model, constant=model.settings.intercept or self.changed))
        return self._cached

    @property
    def _ranges(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return np.array(self.input_low), np.array(self.input_high), np.array(self.target_deviation)

    def _by_term(self, values: np.ndarray) -> ByTerm:
        rows = values[:, 0] if values.shape[1] == 1 else values
        return dict(zip(map(tuple, self.expansion.powers.tolist()), rows.tolist(), strict=True))

    def _infer(self) -> Inference:
        if reason := self._no_inference():
            raise InputError(f"there are no standard errors or intervals: {reason}")
        assert self.evidence is not None
        rmse, r2, model = np.atleast_1d(self.rmse), np.atleast_1d(self.r2), self.model
        return Inference(
            self.evidence,
            model.terms,
            model.settings.intercept,
            self.rows,
            rmse,
            r2,
            self.expansion.coefficients,
        )

    def _no_inference(self) -> str | None:
        gap = self.gap_estimate if self.gap is None or math.isinf(self.gap_estimate) else self.gap
        if reason := obstacle(self.settings, self.rows, self.rank, gap):
            return reason
        if self.evidence is None:
            size = f" for over {AUTO_TERMS:,} terms" if self.terms > AUTO_TERMS else ""
            return f"the covariance was not computed{size}; fit again with inference=True"
        if self.changed:
            return "the model has changed since the fit; fit again"
        return None

    def _require_plain_curve(self, method: str) -> None:
        if self.model.inputs != 1:
            raise InputError(f"{method} needs one input, not {self.model.inputs}; use result.model instead")
        if any(column.log for column in self.schema.inputs + self.schema.targets):
            raise InputError(f"{method} needs a polynomial in x itself; take the logarithms before fitting")


@dataclass
class _Derived:
    """What has been worked out for one state of the model."""

    state: bytes
    expansion: Expansion
    inference: Inference | None = None
