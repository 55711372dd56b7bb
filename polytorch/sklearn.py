"""polytorch as a scikit-learn estimator. It needs the `sklearn` extra."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from polytorch.data.schema import Column
from polytorch.fitting import fit
from polytorch.prediction import predict
from polytorch.settings import Scaling

try:
    from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError("polytorch.sklearn needs scikit-learn 1.6 or later; install it with pip") from error

FLOATS = (np.float64, np.float32)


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
        else:  # the fit's first pass checks every value, so scikit-learn need not
            checks = {"dtype": FLOATS, "ensure_all_finite": False}
            X, y = validate_data(self, X, y, validate_separately=(checks, checks | {"ensure_2d": False}))
        settings = {name: getattr(self, name) for name in self.__dataclass_fields__}
        self.result_ = fit(X, y, sample_weight=sample_weight, **settings)
        if hasattr(self, "feature_names_in_"):
            inputs = tuple(Column(str(name)) for name in self.feature_names_in_)
            self.result_.schema = replace(self.result_.schema, inputs=inputs, named=True)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """With no warning outside the fitted range, where some fold of every cross-validation lies."""
        check_is_fitted(self)
        return predict(self.result_, validate_data(self, X, dtype=FLOATS, reset=False), check_range=False)

    @property
    def powers_(self) -> np.ndarray:
        """(terms, inputs): the power of each input in each term but the constant."""
        check_is_fitted(self)
        return self.result_.model.terms.powers[1:].astype(int)

    @property
    def coef_(self) -> np.ndarray:
        """(terms,) in the order of `powers_`, or (targets, terms) if y had two axes."""
        return self._coefficients()[..., 1:]

    @property
    def intercept_(self) -> np.ndarray:
        return self._coefficients().T[0]

    def _coefficients(self) -> np.ndarray:
        check_is_fitted(self)
        values = self.result_.expansion.coefficients
        values = np.pad(values, [(len(self.result_.model.terms) - len(values), 0), (0, 0)]).T
        return values[0] if self.result_.schema.flat else values
