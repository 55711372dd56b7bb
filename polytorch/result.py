"""What every fit returns."""

import math
import os
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from polytorch.analysis.equation import Expansion, equations, expand, label, stable_expansion, term_name
from polytorch.data.schema import Schema
from polytorch.figures import Figures, PerTarget
from polytorch.model.polynomial import Polynomial
from polytorch.settings import FitSettings


@dataclass(kw_only=True, repr=False, eq=False)
class Result(Figures):
    """A fitted model with its figures. It keeps no reference to the data."""

    model: Polynomial
    schema: Schema
    settings: FitSettings
    run: Path | None = None
    """The run's folder, if the fit came from a config or a command."""

    @property
    def converged(self) -> bool:
        return self.status == "converged"

    @property
    def degree(self) -> int:
        return self.model.degree

    @property
    def terms(self) -> int:
        return len(self.model.terms) - (not self.model.settings.intercept)

    def predict(self, x: Any) -> Any:
        """Predictions in float64: a tensor for a tensor, otherwise an array. A row with a NaN gives NaN."""
        from polytorch.prediction import predict

        return predict(self, x)

    def coefficients(self) -> dict[tuple[int, ...], PerTarget]:
        """From each term's powers to its coefficient in the user's units."""
        return self.by_term(self.expansion.coefficients)

    def by_term(self, values: np.ndarray) -> dict[tuple[int, ...], PerTarget]:
        """Key (terms, targets) values by the terms' powers."""
        rows = values[:, 0] if values.shape[1] == 1 else values
        return dict(zip(map(tuple, self.expansion.powers.tolist()), rows.tolist(), strict=True))

    @property
    def expansion(self) -> Expansion:
        """The model in plain powers. It follows the weights if they are trained further."""
        weights = self.model.stacked_weights().cpu().numpy().tobytes()
        if self._expanded.get("weights") != weights:
            self._expanded.update(weights=weights, expansion=expand(self.model))
        return self._expanded["expansion"]

    @cached_property
    def _expanded(self) -> dict[str, Any]:
        return {}

    def equation(self) -> str:
        """One line per target. Where plain powers would cancel, the variables are shifted."""
        low, high = np.array(self.input_low), np.array(self.input_high)
        stable = stable_expansion(self.model, self.expansion, low, high)
        return "\n".join(equations(self.model, stable, self.schema, low, high))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the model and its figures, atomically, into the folder `path`. Returns the file."""
        from polytorch.storage import save

        return save(self, Path(path))

    def to_dict(self) -> dict[str, Any]:
        """The figures and coefficients as plain JSON values, without the history."""
        variables = [label(column) for column in self.schema.inputs]
        figures = {each.name: getattr(self, each.name) for each in fields(Figures) if each.name != "history"}
        return _finite(
            {
                "run": self.run and str(self.run),
                "degree": self.degree,
                "terms": self.terms,
                "converged": self.converged,
            }
            | figures
            | {
                "inputs": variables,
                "targets": [label(column) for column in self.schema.targets],
                "coefficients": [
                    {"term": term_name(np.array(powers), variables), "powers": list(powers), "value": value}
                    for powers, value in self.coefficients().items()
                ],
            }
        )

    def __str__(self) -> str:
        from polytorch.description import describe

        return describe(self)

    def __repr__(self) -> str:
        return f"<Result: degree {self.degree}, {self.terms} terms, {self.rows:,} rows, {self.status}>"


def _finite(value: Any) -> Any:
    """JSON has no infinity and no NaN."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
