"""polytorch as a scikit-learn estimator. It needs the `sklearn` extra."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal, Self

import numpy as np

from polytorch.data.adapters import as_frame
from polytorch.data.arrays import as_inputs
from polytorch.data.frames import Frame, array_frame
from polytorch.data.screening import HOW_TO_DROP
from polytorch.data.source import Resident
from polytorch.errors import InputError
from polytorch.fitting import fit
from polytorch.kernels.terms import Terms
from polytorch.model.planning import asked_terms
from polytorch.prediction import predict
from polytorch.settings import Scaling

try:
    from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
    from sklearn.utils.validation import assert_all_finite, check_array, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError("polytorch.sklearn needs scikit-learn 1.10 or later; install it with pip") from error

FLOATS = (np.float64, np.float32)
MOMENTS = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)


@dataclass(repr=False, eq=False)
class PolynomialRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """`PolynomialFeatures`, a scaler and `LinearRegression` in one step that never holds the features.

    The parameters are the settings of `polytorch.fit`. After `fit`, `result_` is its result, and `coef_`,
    `intercept_` and `powers_` give the polynomial in the units of X.
    """

    degree: int | tuple[int, ...] | Literal["auto"] = 2
    max_degree: int | None = None
    interactions: int | None = None
    intercept: bool = True
    scaling: Scaling = "orthonormal"
    optimizer: Literal["conjugate", "sgd", "adam"] = "conjugate"
    loss: Literal["mse", "huber"] = "mse"
    l2: float = 0.0
    tolerance: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    momentum: float = 0.9
    schedule: Literal["cosine", "constant"] = "cosine"
    patience: int | None = None
    precondition: Literal["auto", "none"] = "auto"
    precision: Literal["auto", "float64", "float32"] = "auto"
    validation: float = 0.0
    device: str = "auto"
    seed: int = 0
    check: bool | Literal["auto"] = False
    inference: bool | Literal["auto"] = "auto"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        plain = all(type(each) is np.ndarray and each.dtype in FLOATS and each.size for each in (X, y))
        if plain and X.ndim == 2 and not hasattr(self, "feature_names_in_"):
            self.n_features_in_ = X.shape[1]  # all that validation would do, in a tenth of a small fit's time
        else:
            X, y = self._inputs(X, y, reset=True), as_frame(y) or self._array(y, "y")
        if isinstance(sample_weight, Real):
            sample_weight = np.full(y.rows if isinstance(y, Frame) else len(y), sample_weight)
        settings = {name: getattr(self, name) for name in self.__dataclass_fields__}
        try:
            self.result_ = fit(X, y, sample_weight=sample_weight, **settings)
        except InputError as error:
            error.args = (str(error).removesuffix(HOW_TO_DROP),)  # `missing` is no parameter here
            raise
        return self

    def predict(self, X: Any) -> np.ndarray:
        """With no warning outside the fitted range, where some fold of every cross-validation lies."""
        check_is_fitted(self)
        source = as_inputs(self._inputs(X), self.result_.schema)
        rows = source.read(0, source.span)
        assert_all_finite(rows.x.numpy(), input_name="X")  # only now is a missing date a NaN
        return predict(self.result_, Resident(rows, source.schema), check_range=False)

    @property
    def powers_(self) -> np.ndarray:
        """(terms, inputs): the power of each input in each term asked for but the constant."""
        return self._asked_terms().powers[1:].astype(int)

    @property
    def coef_(self) -> np.ndarray:
        """(terms,) in the order of `powers_`, or (targets, terms) if y had two axes. Zero if left out."""
        return self._coefficients()[..., 1:]

    @property
    def intercept_(self) -> np.ndarray:
        return self._coefficients().T[0]

    def _inputs(self, X: Any, y: Any = "no_validation", reset: bool = False) -> Frame | np.ndarray:
        """scikit-learn checks the shape and the names. The columns keep their types for polytorch."""
        frame = as_frame(X)
        if frame is not None and isinstance(X, list | tuple):  # records, whose names scikit-learn cannot see
            if reset:
                validate_data(self, np.empty((0, len(frame.series))), y, skip_check_array=True)
            return frame
        rows = self._array(X, "X") if frame is None or frame.flat else frame
        validate_data(self, X, y, reset=reset, skip_check_array=True)
        names = list(self.feature_names_in_) if reset and hasattr(self, "feature_names_in_") else None
        if isinstance(rows, Frame):
            return replace(rows, names=names or self._labels(rows, reset), numbered=False)
        return rows if names is None else replace(array_frame(rows, flat=False), names=names)

    def _labels(self, frame: Frame, reset: bool) -> Sequence[str] | None:
        """To scikit-learn, numbers such as 450 are no names. Still, the fitted ones may come in any order."""
        if reset:
            return None if frame.shuffled else frame.names
        fitted = {column.name for column in self.result_.schema.inputs}
        return frame.names if set(frame.names or ()) == fitted else None

    def _array(self, data: Any, name: str) -> np.ndarray:
        array = check_array(
            data, dtype=None, ensure_all_finite=False, ensure_2d=name == "X", estimator=self, input_name=name
        )
        if array.dtype.kind == "O" and not any(isinstance(value, MOMENTS) for value in array.flat):
            return array.astype(float)  # scikit-learn expects NumPy's error for what is not a number
        return array

    def _asked_terms(self) -> Terms:
        check_is_fitted(self)
        model = self.result_.model
        return asked_terms(model.settings, model.inputs)

    def _coefficients(self) -> np.ndarray:
        asked, fitted = self._asked_terms().factors, self.result_.expansion.coefficients
        model = self.result_.model
        kept = set(model.terms.factors[-len(fitted) :])
        values = np.zeros((len(asked), fitted.shape[1]))
        values[[term in kept for term in asked]] = fitted  # both lists are in the same order
        return values[:, 0] if self.result_.schema.flat else values.T
