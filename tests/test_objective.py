"""Weights, the ridge penalty, Huber's loss and the control of terms, against other libraries."""

import re
import warnings

import numpy as np
import pytest
import statsmodels.api as sm
from sklearn.linear_model import Ridge
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import polytorch
from polytorch.data.arrays import as_source
from polytorch.job import Job
from polytorch.settings import FitSettings
from tests import problems

each_solver = pytest.mark.parametrize("solver", [polytorch.fit, polytorch.closed_form])
each_size = pytest.mark.parametrize("rows", [300, 110_000])


def assert_fits_as(result, x, y, expected):
    assert result.converged
    assert np.linalg.norm(result.predict(x) - expected) <= 1e-6 * np.linalg.norm(y - expected)


def powers_of(x, terms):
    return np.prod(x[:, None] ** np.array(list(terms)), axis=2)


@each_solver
@each_size
@pytest.mark.parametrize("kind", [problems.correlated, problems.collinear])
@pytest.mark.parametrize("l2", [1e-5, 3.0])
def test_weighted_ridge_matches_scikit_learn(solver, rows, kind, l2):
    x, y = problems.make(kind, 0, rows, 2)
    x, weight = 10 + 3 * x, np.random.default_rng(0).uniform(0.5, 4, rows)
    design = PolynomialFeatures(3, include_bias=False).fit_transform(
        StandardScaler().fit(x, sample_weight=weight).transform(x)
    )
    expected = Ridge(alpha=l2 * weight.sum(), solver="svd").fit(design, y, weight).predict(design)
    assert_fits_as(solver(x, y, degree=3, l2=l2, sample_weight=weight), x, y, expected)


def contaminated(kind, rows):
    x, y = problems.make(kind, 1, rows, 2)
    y[::12] += np.random.default_rng(1).uniform(0, 500, len(y[::12]))
    return x, y


@each_solver
@pytest.mark.parametrize(
    ("kind", "rows"), [(problems.uniform, 40), (problems.lognormal, 500), (problems.normal, 20_000)]
)
def test_huber_matches_statsmodels(solver, kind, rows):
    x, y = contaminated(kind, rows)
    expected = (
        sm.RLM(y, PolynomialFeatures(2).fit_transform(x))
        .fit(conv="coefs", tol=1e-12, maxiter=1000)
        .fittedvalues
    )
    result = solver(x, y, degree=2, loss="huber")
    assert_fits_as(result, x, y, expected)
    assert result.rmse == pytest.approx(np.sqrt(np.mean((y - expected) ** 2)))


@each_solver
def test_huber_ignores_how_large_an_outlier_is(solver):
    x, y = problems.make(problems.uniform, 6, 400, 1)
    modest, fill_value = (
        solver(x, np.where(np.arange(400) % 90, y, big), degree=3, loss="huber") for big in (99, 1e36)
    )
    assert fill_value.converged
    assert fill_value.coefficients() == pytest.approx(modest.coefficients(), abs=1e-6)


def test_a_sampled_huber_scale_does_not_fall_in_step_with_the_rows(monkeypatch):
    random = np.random.default_rng(7)
    x = random.uniform(-1, 1, 30_000)
    y = x + np.tile([0.05, 1, 1], 10_000) * random.exponential(size=30_000)
    expected = polytorch.fit(x, y, degree=1, loss="huber").coefficients()
    monkeypatch.setattr("polytorch.solvers.huber.MEDIAN_ROWS", 10_000)
    assert polytorch.fit(x, y, degree=1, loss="huber").coefficients() == pytest.approx(expected, abs=0.005)


def test_whole_huber_weights_are_repeated_rows():
    x, y = contaminated(problems.uniform, 200)
    counts = np.random.default_rng(2).integers(1, 4, 200)
    repeated = polytorch.fit(x.repeat(counts, 0), y.repeat(counts), degree=3, loss="huber")
    assert_fits_as(
        polytorch.fit(x, y, degree=3, loss="huber", sample_weight=counts), x, y, repeated.predict(x)
    )


@pytest.mark.parametrize("optimizer", ["conjugate", "sgd", "adam"])
def test_every_optimizer_minimises_the_whole_objective(optimizer):
    x, y = problems.make(problems.uniform, 3, 4_000, 2)
    y = np.column_stack([y + np.random.default_rng(3).standard_t(3, 4_000), y**2])
    objective = {"loss": "huber", "l2": 0.01, "intercept": False, "sample_weight": 1 + x[:, 0] ** 2}
    tolerance = 1e-6 if optimizer == "conjugate" else 0.1
    result = polytorch.fit(x, y, degree=3, optimizer=optimizer, check=True, **objective)
    assert result.gap <= result.gap_estimate <= tolerance


@each_solver
@each_size
@pytest.mark.parametrize(
    ("keywords", "allowed"),
    [
        ({"degree": [4, 1, 0]}, lambda powers: powers[1] <= 1 and powers[2] == 0),
        ({"degree": 4, "interactions": 1}, lambda powers: np.count_nonzero(powers) <= 1),
        ({"degree": 4, "interactions": 2}, lambda powers: np.count_nonzero(powers) <= 2),
        ({"degree": [4, 4, 2], "intercept": False}, lambda powers: powers[2] <= 2 and any(powers)),
    ],
)
def test_terms_are_meant_in_the_users_units(solver, rows, keywords, allowed):
    x, y = problems.make(problems.uniform, 4, rows, 3)
    x = x + 2 * x[:, :1] + 1
    terms = [tuple(powers) for powers in PolynomialFeatures(4).fit(x).powers_.tolist() if allowed(powers)]
    design = powers_of(x, terms)
    result = solver(x, y, **keywords)
    assert list(result.coefficients()) == terms
    assert_fits_as(result, x, y, design @ np.linalg.lstsq(design, y)[0])
    np.testing.assert_allclose(design @ list(result.coefficients().values()), result.predict(x), atol=1e-9)


@pytest.mark.parametrize("keywords", [{}, {"precondition": "none"}, {"optimizer": "adam"}])
def test_huber_does_not_stay_on_targets_that_are_tied_at_their_median(keywords):
    random = np.random.default_rng(27)
    x, y = random.normal(size=(30, 2)), random.poisson(0.8, 30)
    result = polytorch.fit(x, y, degree=2, loss="huber", check=True, **keywords)
    assert result.converged
    assert result.gap <= result.gap_estimate


@each_solver
def test_with_no_intercept_a_constant_column_takes_its_place(solver):
    x, y = problems.make(problems.uniform, 5, 100, 1)
    result = solver(np.column_stack([np.full(100, 2.0), x]), y + 6, degree=1, intercept=False)
    slope, constant = np.polyfit(x[:, 0], y + 6, 1)
    assert result.coefficients() == pytest.approx({(1, 0): constant / 2, (0, 1): slope})


@each_solver
@each_size
@pytest.mark.parametrize("degree", [1, 4])
def test_with_no_intercept_an_input_in_two_units_adds_no_term(solver, rows, degree):
    x, y = problems.make(problems.collinear, 6, rows, 1)
    x = (x[:, :1] + 3) * [1, 12]
    design = x[:, :1] ** np.arange(1, degree + 1)
    with pytest.warns(polytorch.RankWarning, match=f"rank {degree} of"):
        result = solver(x, y, degree=degree, intercept=False, inference=True)
    assert_fits_as(result, x, y, design @ np.linalg.lstsq(design, y)[0])
    assert [test.terms for test in result.inference().f_tests.values()] == [1] * degree


@each_solver
def test_with_no_intercept_the_gap_is_still_measured_against_the_spread(solver):
    x = 1e9 + np.arange(100.0)
    with pytest.warns(polytorch.ConvergenceWarning, match="precision-limited"):
        solver(x, x / 3, degree=1, intercept=False)


@each_solver
def test_huber_claims_nothing_where_one_heavy_row_takes_its_threshold_to_zero(solver):
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, 200)
    y, weight = x + 0.1 * random.standard_normal(200), np.r_[1_000.0, np.ones(199)]
    with pytest.warns(polytorch.ConvergenceWarning, match="even out any weights"):
        assert not solver(x, y, degree=2, sample_weight=weight, loss="huber").converged


def huber_by_hand(design, y, weight):
    """Reweighted least squares, for far longer than it needs: the fitted values, and the gap's unit."""
    spread, root = np.median(abs(y - np.median(y))), np.sqrt(weight)
    for _ in range(3_000):
        fitted = design @ np.linalg.lstsq(design * root[:, None], y * root)[0]
        errors = abs(y - fitted)
        median = np.quantile(errors, 0.5, weights=weight, method="inverted_cdf")
        threshold = max(1.345 * median / 0.6744897501960817, 1e-13 * spread)
        root = np.sqrt(weight * threshold / np.maximum(errors, threshold))
    return fitted, max(threshold, 1e-6 * spread)


@pytest.mark.parametrize(("seed", "unevenness"), [(21, 1), (8, 3), (10, 3)])
def test_huber_is_right_or_says_so_where_few_rows_curve_the_loss(seed, unevenness):
    x, y = problems.make(problems.lognormal, seed, 30, 2, noise=0)
    weight = np.random.default_rng(seed).lognormal(0, unevenness, 30)
    expected, unit = huber_by_hand(PolynomialFeatures(3).fit_transform(x), y, weight)
    with warnings.catch_warnings(action="ignore", category=polytorch.ConvergenceWarning):
        result = polytorch.fit(x, y, degree=3, loss="huber", sample_weight=weight)
    gap = np.sqrt(np.average((result.predict(x) - expected) ** 2, weights=weight)) / unit
    assert gap <= result.gap_estimate
    assert result.converged or unevenness > 1


def test_huber_claims_nothing_where_exact_rows_take_its_threshold_from_under_rare_ones():
    x, _ = problems.make(problems.mostly_zero, 0, 4_000, 2)
    planted = (1 + x.sum(1)) ** 2
    y = planted + 5 * (np.arange(4_000) % 20 == 0)
    exact = polytorch.closed_form(x, y, degree=2, loss="huber")
    assert exact.predict(x) == pytest.approx(planted, abs=1e-8)
    with warnings.catch_warnings(action="ignore", category=polytorch.ConvergenceWarning):
        result = polytorch.fit(x, y, degree=2, loss="huber")
    assert result.converged == np.allclose(result.predict(x), planted, rtol=0, atol=1e-8)


def test_outliers_set_no_scale_where_most_targets_are_tied():
    x = np.random.default_rng(0).uniform(0, 2, 2_000)
    y = np.round(np.maximum(2 * x + 0.5 * x**2 - 3.5, 0), 1)
    near, far = (polytorch.fit(x, np.r_[[value] * 3, y[3:]], 2, loss="huber") for value in (100, 1e15))
    np.testing.assert_allclose(far.predict(x), near.predict(x), atol=1e-5)
    assert far.equation().count("x") == 2


def test_with_no_intercept_both_r2_are_uncentred():
    random = np.random.default_rng(0)
    x = random.uniform(10, 11, 1_000)
    result = polytorch.fit(x, 5 * x + 3 * random.normal(size=1_000), 1, intercept=False, validation=0.3)
    assert result.validation_r2 == pytest.approx(result.r2, abs=1e-3)


@each_solver
@pytest.mark.parametrize("outlier", [1e14, 9.96921e36])
def test_a_fill_value_hides_no_term_of_a_huber_fit(solver, outlier):
    x = np.linspace(0, 10, 200)
    y = 1 + 2 * x + 0.3 * x**2 + 0.1 * np.random.default_rng(0).normal(size=200)
    near, far = (solver(x, np.where(x == x[7], value, y), 2, loss="huber") for value in (100, outlier))
    numbers = [list(map(float, re.findall(r"\d+\.\d+", each.equation()))) for each in (near, far)]
    assert len(numbers[0]) == 3
    assert numbers[1] == pytest.approx(numbers[0], rel=1e-5)


@pytest.mark.parametrize(("rows", "gaps"), [(500, False), (400_000, False), (400_000, True)])
def test_a_far_first_row_that_weighs_nothing_changes_nothing(rows, gaps):
    random = np.random.default_rng(0)
    x, weight = random.uniform(0, 10, rows), np.ones(rows)
    y = 1 + x - 0.1 * x**2 + 0.1 * random.normal(size=rows)
    if gaps:
        y[5::100], weight[5::100] = np.nan, 2
    expected = polytorch.fit(x[1:], y[1:], 2, l2=0.1, missing="drop")
    y[0], weight[0] = 1e20, 1e-60
    result = polytorch.fit(x, y, 2, l2=0.1, sample_weight=weight, missing="drop")
    assert result.r2 == pytest.approx(expected.r2, rel=1e-5)
    assert result.coefficients() == pytest.approx(expected.coefficients(), rel=1e-5)


def relative_errors(decades):
    random = np.random.default_rng(0)
    x = 10 ** random.uniform(0, decades, 2_000)
    truth = 5 + 3 * x + x**3
    return x, truth * (1 + 0.01 * random.normal(size=len(x))), truth**-2


@each_solver
def test_huber_under_weights_for_relative_errors(solver):
    x, y, weight = relative_errors(6)
    design, root = np.vander(x, 4), np.sqrt(weight)
    residual = y - solver(x, y, 3, loss="huber", sample_weight=weight).predict(x)
    order = abs(residual).argsort()
    median = abs(residual[order])[weight[order].cumsum().searchsorted(weight.sum() / 2)]
    pull = root * residual.clip(-1.345 * median / 0.6744897501960817, 1.345 * median / 0.6744897501960817)
    columns = design * root[:, None]
    basis = np.linalg.qr(columns / np.linalg.norm(columns, axis=0)).Q
    assert np.linalg.norm(basis.T @ pull) < 1e-6 * np.linalg.norm(root * residual)


def test_a_model_that_only_grows_is_printed_in_plain_powers():
    x, y, weight = relative_errors(4)
    assert "(x" not in polytorch.fit(x, y, 3, sample_weight=weight).equation()


@pytest.mark.parametrize("seed", range(8))
def test_the_unit_of_the_weights_does_not_matter_to_huber(seed):
    random = np.random.default_rng(seed)
    x = random.uniform(-1, 1, 20)
    y = 1 + x + x**2 + 0.1 * random.standard_t(3, len(x))
    plain, weighted = (
        polytorch.fit(x, y, 2, loss="huber", sample_weight=w) for w in (None, np.full(20, 0.1))
    )
    assert weighted.coefficients() == pytest.approx(plain.coefficients(), rel=1e-6)


def test_a_heavy_outlier_in_the_sample_does_not_own_hubers_spread():
    random, rows = np.random.default_rng(0), 300_000
    x, weight = random.uniform(-1, 1, rows), np.ones(rows)
    y = 1 + x + 0.1 * random.normal(size=rows)
    job = Job.survey(as_source(x, y, weight), FitSettings(degree=9, loss="huber"))
    at = np.flatnonzero(x == job.selection.training.survey.sample.rows.x[9_000].item())
    y[at], weight[at] = 1e20, 0.13 * rows
    result = polytorch.fit(x, y, 9, loss="huber", sample_weight=weight)
    assert np.median(abs(result.predict(x) - 1 - x)) < 0.1


def test_huber_counts_precise_rows_that_its_sample_lacks():
    random, rows = np.random.default_rng(0), 300_000
    x, deviation = random.uniform(-1, 1, rows), np.ones(rows)
    deviation[random.choice(rows, 50, replace=False)] = 1e-4
    y = x**3 + deviation * random.normal(size=rows)
    assert polytorch.fit(x, y, 3, sample_weight=deviation**-2, loss="huber").converged
