import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, KFold, LeaveOneOut, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from polytorch.settings import FitSettings
from polytorch.sklearn import PolynomialRegressor

random = np.random.default_rng(0)
X = random.normal(size=(200, 2))
Y = 1 + X[:, 0] ** 3 - 2 * X[:, 0] * X[:, 1] + 0.1 * random.normal(size=200)


@pytest.mark.filterwarnings("ignore::polytorch.RankWarning")  # several checks have fewer rows than terms
def test_passes_scikit_learns_own_checks():
    outcomes = check_estimator(PolynomialRegressor(), on_skip=None, on_fail=None)
    assert {each["check_name"]: each["exception"] for each in outcomes if each["status"] == "failed"} == {}
    assert sum(each["status"] == "passed" for each in outcomes) > 40


def test_parameters_are_the_settings_of_fit():
    assert PolynomialRegressor().get_params() == FitSettings.parse({}).model_dump(exclude={"missing"})


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("y", [Y, np.column_stack([Y, Y**2])], ids=["one", "two"])
def test_matches_scikit_learns_pipeline(y, intercept):
    weight = np.linspace(1, 3, len(X))
    features = PolynomialFeatures(3, include_bias=False)
    peer = LinearRegression(fit_intercept=intercept).fit(features.fit_transform(X), y, weight)
    own = PolynomialRegressor(3, intercept=intercept).fit(X, y, weight)
    np.testing.assert_array_equal(own.powers_, features.powers_)
    np.testing.assert_allclose(own.coef_, peer.coef_, atol=1e-10, strict=True)
    np.testing.assert_allclose(own.intercept_, peer.intercept_, atol=1e-10)
    np.testing.assert_allclose(own.predict(2 * X), peer.predict(features.transform(2 * X)), atol=1e-8)


def test_grid_search_over_a_pipeline_finds_the_degree_and_pickles():
    pipeline = make_pipeline(StandardScaler(), PolynomialRegressor())
    grid = {"polynomialregressor__degree": np.arange(1, 4), "polynomialregressor__l2": np.array([0, 10.0])}
    search = GridSearchCV(pipeline, grid, cv=KFold(3), error_score="raise").fit(X, Y)
    assert list(search.best_params_.values()) == [3, 0]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(search)).predict(X), search.predict(X))


def test_a_frames_names_reach_the_result():
    frame = pd.DataFrame(X, columns=["speed", "load"])
    estimator = PolynomialRegressor(3).fit(frame, Y)
    assert "speed*load" in estimator.result_.equation()
    np.testing.assert_allclose(estimator.result_.predict(frame[["load", "speed"]]), estimator.predict(frame))


def test_leave_one_out_error_on_the_auto_data(shared):
    auto = pd.read_csv(shared / "real" / "Auto.csv", na_values="?").dropna()
    x, y = auto[["horsepower"]].to_numpy(), auto["mpg"].to_numpy()
    scores = cross_val_score(PolynomialRegressor(2), x, y, cv=LeaveOneOut(), scoring="neg_mean_squared_error")
    assert -scores.mean() == pytest.approx(19.248213, abs=1e-6)
