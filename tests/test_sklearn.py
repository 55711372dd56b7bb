import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.feature_selection import RFE
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, KFold, LeaveOneOut, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from polytorch import InputError, RankWarning, fit
from polytorch.settings import FitSettings
from polytorch.sklearn import PolynomialRegressor
from tests.test_arrays import RECORDS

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


DAYS = pd.DataFrame({"day": pd.date_range("2024-03-01", periods=200)})
TIMED = {
    "dates": lambda days: days,
    "dates and floats": lambda days: days.assign(load=X[:, 0]),
    "polars": lambda days: pl.DataFrame({"day": days["day"].to_numpy(), "load": X[:, 0]}),
    "datetime64": lambda days: days.to_numpy(),
    "timedelta64": lambda days: days.to_numpy() - np.datetime64("2024-01-01"),
    "objects": lambda days: days.assign(load=X[:, 0]).to_numpy(),
}


@pytest.mark.parametrize("form", TIMED.values(), ids=TIMED)
def test_dates_are_read_as_fit_reads_them(form):
    y = 3 * np.arange(200.0)
    estimator = PolynomialRegressor(1).fit(form(DAYS), y)
    assert estimator.result_.schema == fit(form(DAYS), y, 1).schema
    assert estimator.coef_[0] == pytest.approx(3)
    np.testing.assert_allclose(estimator.predict(form(DAYS.astype("M8[ns]"))), y, atol=1e-8)
    with pytest.raises(InputError, match=r"row 0: .* is NaN"):
        PolynomialRegressor(1).fit(form(DAYS.shift(1)), y)
    with pytest.raises(ValueError, match="contains NaN"):
        estimator.predict(form(DAYS.shift(1)))


@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame, np.ndarray.tolist])
def test_long_integers_are_not_rounded_silently(form):
    stamps = form(17 * 10**17 + 100 * np.arange(200)[:, None])
    for data in ((stamps, Y), (X, stamps)):
        with pytest.raises(InputError, match="would round"):
            PolynomialRegressor(1).fit(*data)


def test_a_missing_value_is_named_with_advice_that_applies():
    with pytest.raises(InputError, match=r"'speed' is NaN; fill it in, or leave such rows out$"):
        PolynomialRegressor().fit(pd.DataFrame(X, columns=["speed", "load"]).shift(1), Y)


@pytest.mark.parametrize("intercept", [True, False])
def test_terms_left_out_have_coefficients_of_zero(intercept):
    x = np.c_[np.zeros(200), X[:, 0] > 0, X]
    features = PolynomialFeatures(3, include_bias=False).fit(x)
    with pytest.warns(RankWarning):
        own = PolynomialRegressor(3, intercept=intercept).fit(x, Y)
    np.testing.assert_array_equal(own.powers_, features.powers_)
    np.testing.assert_array_equal(own.coef_ == 0, (own.powers_[:, 0] > 0) | (own.powers_[:, 1] > 1))
    np.testing.assert_allclose(features.transform(x) @ own.coef_ + own.intercept_, own.predict(x), atol=1e-10)


def test_selection_passes_over_a_constant_column():
    with pytest.warns(RankWarning):
        selector = RFE(PolynomialRegressor(1), n_features_to_select=1).fit(np.c_[np.ones(200), X], X @ [5, 1])
    assert selector.ranking_.tolist() == [3, 1, 2]


def test_labels_such_as_wavelengths_are_names():
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=[450, 600])
    y = x[450] + 5 * x[600]
    for again in x[[600, 450]], x.rename(columns=float):
        assert PolynomialRegressor().fit(x, y).score(again, y) == pytest.approx(1)


def test_default_labels_in_any_order_go_by_position():
    x = np.random.default_rng(0).normal(size=(50, 3))
    labelled, y = pd.DataFrame(x, columns=[2, 0, 1]), x[:, 0] + 5 * x[:, 2] ** 2
    for first, second in ((labelled, pd.DataFrame(x)), (pd.DataFrame(x), labelled)):
        assert PolynomialRegressor().fit(first, y).score(second, y) == pytest.approx(1)


@pytest.mark.parametrize("form", RECORDS.values(), ids=RECORDS)
def test_records_are_matched_by_name(form):
    frame = pd.DataFrame(X[:, :2], columns=["a", "b"])
    for training in (frame, form(frame)):
        estimator = PolynomialRegressor(degree=1).fit(training, frame.a - frame.b)
        assert estimator.n_features_in_ == 2
        assert estimator.predict(form(frame[["b", "a"]])) == pytest.approx(X[:, 0] - X[:, 1])
        with pytest.raises(ValueError, match="no column 'b'"):
            estimator.predict(form(frame.rename(columns={"b": "c"})))


def test_one_number_weighs_every_row():
    x = np.linspace(0, 1, 9)[:, None]
    model = PolynomialRegressor(degree=1).fit(x, 1 + 2 * x[:, 0], sample_weight=2.0)
    assert [model.intercept_, *model.coef_] == pytest.approx([1, 2])
