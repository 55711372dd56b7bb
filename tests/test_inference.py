import itertools
import json
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from numpy.testing import assert_allclose

import polytorch
from polytorch import ConvergenceWarning, ExtrapolationWarning, InputError, RankWarning
from polytorch.data.arrays import as_inputs
from polytorch.prediction import interval_batches, predict_batches
from tests import problems

NIST = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley", *(f"Wampler{n}" for n in range(1, 6))]
SOLVERS = [polytorch.fit, polytorch.closed_form]


def values(by_term):
    return np.array(list(by_term.values()))


def design(result, x):
    return np.prod(x[:, None] ** np.array(list(result.coefficients())), axis=2)


def surface(rows=300, inputs=2):
    random = np.random.default_rng(1)
    x = random.uniform(0.5, 3, (rows, inputs))
    return x, np.sin(x.sum(1)) + 0.3 * random.normal(size=rows), random.uniform(0.2, 5, rows)


def assert_matches_statsmodels(result, x, y, weight=None, rtol=1e-8):
    columns, weight = design(result, x), 1.0 if weight is None else weight
    peer = sm.WLS(y, columns, weights=weight, hasconst=result.settings.intercept).fit()
    assert_allclose(values(result.standard_errors()), peer.bse, rtol=rtol)
    assert_allclose(values(result.t_values()), peer.tvalues, rtol=rtol, atol=100 * rtol)
    assert_allclose(values(result.p_values()), peer.pvalues, rtol=1e4 * rtol, atol=1e-30)
    assert_allclose(result.covariance(), peer.cov_params(), rtol=100 * rtol)
    assert_allclose(
        [result.residual_deviation(), result.r2, result.adjusted_r2(), result.aic(), result.bic()],
        [peer.scale**0.5, peer.rsquared, peer.rsquared_adj, peer.aic, peer.bic],
        rtol=rtol,
    )
    assert result.inference().overall_f_test.f == pytest.approx(peer.fvalue, rel=100 * rtol)
    expected = peer.get_prediction(columns[:20])
    for kind in ("prediction", "confidence"):
        bounds = np.column_stack(result.interval(x[:20], 0.9, kind))
        assert_allclose(bounds, expected.conf_int(kind == "prediction", 0.1), atol=rtol)

    degrees = np.array(list(result.coefficients())).sum(1)
    below = [columns[:, degrees <= degree] for degree in range(result.degree + 1)]
    squares = [
        sm.WLS(y, part, weights=weight).fit().ssr if part.size else np.sum(weight * y**2) for part in below
    ]
    f = -np.diff(squares) / np.bincount(degrees)[1:] / peer.scale
    assert_allclose([test.f for test in result.f_tests().values()], f, rtol=100 * rtol)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("name", NIST)
def test_ten_certified_digits_on_nist(shared, name, solver):
    case = json.loads((shared / "nist" / "certified.json").read_text())[name]
    table = pd.read_csv(shared / "nist" / case["csv"])
    result = solver(table[case["predictors"]], table["y"], case["degree"], intercept=case["has_intercept"])
    rounding = 4 * np.spacing(float(table["y"].abs().max()))
    deviation = float(case["residual_standard_deviation"])
    noise = {"rtol": 1e-10, "atol": 0 if deviation else rounding}
    assert_allclose(values(result.standard_errors()), np.array(case["standard_errors"], float), **noise)
    assert_allclose(result.residual_deviation(), deviation, **noise)
    assert_allclose(result.r2, float(case["r_squared"]), rtol=1e-10)
    if deviation:
        f = float(case["anova"]["regression"]["f_statistic"])
        assert_allclose(result.inference().overall_f_test.f, f, rtol=1e-10)
    if name in ("Longley", "NoInt1", "NoInt2"):
        assert_allclose(values(result.coefficients()), np.array(case["coefficients"], float), rtol=1e-10)


def test_the_textbooks_wage_example(shared):
    wage = pd.read_csv(shared / "real" / "Wage.csv")
    quartic = polytorch.fit(wage["age"], wage["wage"], 4)
    errors = [60.04038, 5.886748, 0.2061083, 3.065931e-3, 1.641359e-5]
    assert_allclose(values(quartic.standard_errors()), errors, rtol=5e-7)
    tests = polytorch.fit(wage["age"], wage["wage"], 5).f_tests()
    assert_allclose(
        [tests[degree].f for degree in range(2, 6)], [143.593, 9.88876, 3.80981, 0.804976], rtol=2e-6
    )
    assert tests[4].p == pytest.approx(0.051046, abs=1e-6)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{}, {"intercept": False}, {"interactions": 1}, {"degree": [3, 1]}, {"scaling": "none"}],
    ids=str,
)
def test_matches_statsmodels(solver, weighted, settings):
    x, y, weight = surface()
    weight = weight if weighted else None
    assert_matches_statsmodels(solver(x, y, sample_weight=weight, **{"degree": 3} | settings), x, y, weight)


def test_the_checks_factor_serves_a_model_in_another_basis(tmp_path):
    x, y, weight = surface(40_000)
    result = polytorch.fit(x, y, 3, sample_weight=weight, scaling="standard", check=True)
    assert_matches_statsmodels(polytorch.load(result.save(tmp_path)), x, y, weight, 1e-6)


def test_a_large_fit_pays_for_the_covariance_only_when_asked():
    x, y, weight = surface(60_000, 3)
    default = polytorch.fit(x, y, 3, sample_weight=weight)
    with pytest.raises(InputError, match="inference=True"):
        default.standard_errors()
    asked = polytorch.fit(x, y, 3, sample_weight=weight, inference=True)
    assert asked.backend == "numba"
    assert asked.passes > default.passes
    assert_matches_statsmodels(asked, x, y, weight, 1e-6)
    assert_allclose(asked.interval(x)[1][:20], asked.interval(x[:20])[1], rtol=1e-12)


def test_correlated_inputs_are_whitened_and_still_match():
    x, y, _ = surface()
    x[:, 1] = x[:, 0] + 0.2 * x[:, 1]
    result = polytorch.fit(x, y, 2)
    assert result.model.mixing.numel()
    assert_matches_statsmodels(result, x, y)


def test_timestamps_give_the_same_intervals_as_small_numbers():
    steps, y = np.arange(300.0), surface()[1]
    near, far = polytorch.fit(steps, y, 6), polytorch.fit(1.7e9 + steps, y, 6)
    assert_allclose(far.interval(1.7e9 + steps), near.interval(steps), rtol=1e-10)
    assert far.standard_errors()[(6,)] == pytest.approx(near.standard_errors()[(6,)], rel=1e-10, abs=0)


def test_held_out_missing_and_weightless_rows_give_no_degrees_of_freedom():
    x, y, weight = surface()
    weight[:50], y[50:60] = 0, np.nan
    result = polytorch.fit(x, y, 2, sample_weight=weight, missing="drop")
    assert_matches_statsmodels(result, x[60:], y[60:], weight[60:])
    assert polytorch.fit(x[60:], y[60:], 2, validation=0.25).inference().degrees_of_freedom == 180 - 6


def test_a_new_observation_can_have_a_weight():
    x, y, weight = surface()
    result = polytorch.fit(x, y, 2, sample_weight=weight)
    peer = sm.WLS(y, design(result, x), weights=weight).fit().get_prediction()
    assert_allclose(
        np.column_stack(result.interval(x, sample_weight=weight)), peer.conf_int(obs=True), atol=1e-9
    )


def test_each_of_several_targets_gets_its_own_figures():
    x, y, other = surface()
    both, alone = polytorch.fit(x, np.column_stack([y, 1e3 * other]), 2), polytorch.fit(x, 1e3 * other, 2)
    assert_allclose(values(both.standard_errors())[:, 1], values(alone.standard_errors()))
    assert_allclose(both.covariance()[1], alone.covariance())
    assert_allclose([both.aic()[1], both.f_tests()[2].p[1]], [alone.aic(), alone.f_tests()[2].p])
    assert_allclose(np.array(both.interval(x))[..., 1], alone.interval(x))
    assert str(alone.summary()).partition("\n")[2] in str(both.summary())


def test_a_log_target_has_its_bounds_in_its_own_units():
    x, y, _ = surface()
    logged, plain = polytorch.fit(x, np.exp(y), 2, log="y"), polytorch.fit(x, y, 2)
    assert_allclose(logged.interval(x), np.exp(plain.interval(x)))
    assert_allclose(values(logged.standard_errors()), values(plain.standard_errors()))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("intercept", [True, False])
def test_undetermined_coefficients_get_no_number(solver, intercept):
    free, y, _ = surface(inputs=3)
    x = np.column_stack([free, free[:, 1] + 2 * free[:, 2]])
    with pytest.warns(RankWarning):
        result = solver(x, y, 2, intercept=intercept)
    reduced = solver(free, y, 2, intercept=intercept)
    for powers, error in result.standard_errors().items():
        expected = np.nan if any(powers[1:]) else reduced.standard_errors()[powers[:3]]
        assert error == pytest.approx(expected, nan_ok=True)
    assert result.aic() == pytest.approx(reduced.aic())
    assert_allclose(list(result.f_tests().values()), list(reduced.f_tests().values()))
    assert_allclose(result.interval(x), reduced.interval(free), atol=1e-9)
    assert np.isnan(result.interval([[1.0, 2.0, 2.0, 5.0]])).all()
    assert "do not determine" in str(result.summary())


def test_rank_deficient_building_data(shared):
    table = pd.read_csv(shared / "real" / "ENB2012_data.csv").dropna(axis=1, how="all").dropna()
    x, y = table.iloc[:, :8], table["Y1"]
    with pytest.warns(RankWarning):
        result = polytorch.fit(x, y, 3)
    assert 1 + sum(test.terms for test in result.f_tests().values()) == 88
    lower, upper = result.interval(x, kind="confidence")
    reach = result.inference().quantile(0.95) * result.residual_deviation()
    assert np.sum(((upper - lower) / 2 / reach) ** 2) == pytest.approx(88)  # leverages add up to the rank


@pytest.mark.parametrize(
    ("rows", "settings", "reason"),
    [
        (300, {"l2": 0.1, "inference": True}, "ridge"),
        (300, {"loss": "huber", "inference": True}, "Huber"),
        (6, {}, "no degrees of freedom"),
        (300, {"inference": False, "check": True}, "inference=True"),
    ],
)
def test_says_why_there_is_no_number(rows, settings, reason):
    x, y, _ = surface(rows)
    result = polytorch.fit(x, y, 2, **settings)
    for ask in (
        result.standard_errors,
        result.covariance,
        result.aic,
        result.f_tests,
        lambda: result.interval(x),
    ):
        with pytest.raises(InputError, match=reason):
            ask()
    assert reason in str(result.summary())
    assert "lower 95%" not in str(result.summary())
    assert result.to_dict()["coefficients"][0]["standard_error"] is None


@pytest.mark.parametrize("check", [True, False])
def test_no_inference_far_from_the_optimum(check):
    x, y, _ = surface()
    with pytest.warns(ConvergenceWarning):
        result = polytorch.fit(x, y, 2, optimizer="sgd", epochs=1, learning_rate=1e-4, check=check)
    with pytest.raises(InputError, match="optimizer: conjugate"):
        result.p_values()


def test_no_inference_once_the_weights_have_changed():
    x, y, _ = surface()
    result = polytorch.fit(x, y, 2)
    errors = values(result.standard_errors())
    result.model.float()
    assert_allclose(values(result.standard_errors()), errors)
    result.model.bias.detach().add_(0.1)
    with pytest.raises(InputError, match="changed"):
        result.standard_errors()


def test_the_summary_holds_statsmodels_table():
    x, y, _ = surface()
    result = polytorch.fit(x, y, 1)
    peer = sm.OLS(y, design(result, x)).fit()
    row = next(line.split() for line in str(result.summary(0.99)).splitlines() if line.startswith("x1"))
    expected = [peer.params[2], peer.bse[2], peer.tvalues[2], peer.pvalues[2], *peer.conf_int(0.01)[2]]
    assert_allclose(np.array(row[1:], float), expected, rtol=5e-3)


def test_a_constant_model_and_a_constant_target():
    mean = polytorch.fit([1, 2, 3, 4], [1, 2, 3, 6], 0)
    assert mean.standard_errors() == {(0,): pytest.approx(np.std([1, 2, 3, 6], ddof=1) / 2)}
    assert mean.f_tests() == {}
    assert "AIC" in str(mean.summary())
    flat = polytorch.fit([1, 2, 3, 4], [5, 5, 5, 5], 1)
    assert_allclose(flat.interval([2.5]), [[5], [5]])
    assert "AIC -inf" in str(flat.summary())


@pytest.mark.parametrize(
    "wrong",
    [
        {"level": 95},
        {"level": 0},
        {"kind": "credible"},
        {"sample_weight": [1, 2]},
        {"sample_weight": 0},
        {"sample_weight": "b"},
        {"level": "high"},
        {"level": [0.9, 0.95]},
    ],
)
def test_bad_interval_arguments_are_named(wrong):
    x, y, _ = surface()
    with pytest.raises(InputError, match=next(iter(wrong))):
        polytorch.fit(x, y, 1).interval(x, **wrong)


def test_intervals_keep_the_type_shape_and_gaps_of_the_inputs():
    result = polytorch.fit(np.arange(9.0), surface(9)[1], 2)
    lower, upper = result.interval(torch.tensor([1.0, torch.nan]))
    assert lower.isnan().tolist() == upper.isnan().tolist() == [False, True]
    assert [bound.shape for bound in result.interval(np.empty(0))] == [(0,), (0,)]


@pytest.mark.parametrize("rows", [50, 20_000, 1_200_001])
def test_extrapolation_warns_once_with_the_count(rows):
    x, y, _ = surface()
    result = polytorch.fit(x, y, 2)
    new = np.resize(x, (rows, 2))
    result.predict(new)
    new[0], new[7, 1], new[-1, 1], new[9] = (-1, 9), 9, np.inf, np.nan
    for call in (result.predict, result.interval):
        with pytest.warns(ExtrapolationWarning, match=f"^3 of {rows:,} rows lie .* x0, x1") as caught:
            call(new)
        assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize("row", [0, 2**19 - 1, 2**19, -1])
@pytest.mark.parametrize("constant", [False, True], ids=["used", "constant"])
def test_one_row_outside_is_found_in_any_block_and_any_input(row, constant):
    x, y, _ = surface()
    x[:, 1] = 1 if constant else x[:, 1]
    with warnings.catch_warnings(action="ignore"):  # of the constant input
        result = polytorch.fit(x, y, 2)
    new = np.resize(x, (2**20 + 3, 2))
    new[row, 1] = x[:, 1].max() + 1e-6
    with pytest.warns(ExtrapolationWarning, match="^1 of .* range of x1,"):
        result.predict(new)


def test_batches_share_one_warning(monkeypatch):
    result = polytorch.fit(np.arange(9.0), surface(9)[1], 2)
    source = as_inputs(np.arange(-2.0, 12), result.schema)
    monkeypatch.setattr(type(source), "batch_rows", 4)
    with warnings.catch_warnings(record=True, action="always") as caught:
        predictions = list(predict_batches(result, source))
        triples = list(interval_batches(result, source, 0.95, "prediction"))
    assert [str(each.message)[:12] for each in caught] == ["5 of 14 rows"] * 2
    assert len(triples) == 4
    assert torch.equal(torch.cat([triple[0] for triple in triples]), torch.cat(predictions))


@pytest.mark.parametrize("scaling", ["orthonormal", "none"])
@pytest.mark.parametrize("intercept", [True, False])
def test_terms_that_are_zero_on_every_row_add_nothing_to_a_test_or_an_interval(scaling, intercept):
    random = np.random.default_rng(4)
    x, y = random.normal(size=(300, 2)) * np.eye(3)[random.integers(3, size=300), :2], random.normal(size=300)
    with pytest.warns(RankWarning):
        result = polytorch.fit(x, y, degree=3, scaling=scaling, intercept=intercept)
    fits = [
        sm.OLS(y, np.hstack([np.ones((300, int(intercept))), *(x**k for k in range(1, top + 1))])).fit()
        for top in (2, 3)
    ]
    tests = result.inference().f_tests
    assert [test.terms for test in tests.values()] == [2, 2, 2]
    assert tests[3].f == pytest.approx(fits[1].compare_f_test(fits[0])[0])
    assert_allclose(np.transpose(result.interval(x)), fits[1].get_prediction().conf_int(obs=True))


def test_many_equal_rows_fake_no_degree_of_freedom():
    x = np.tile([[-1.0, -1], [-1, 1], [1, -1], [1, 1]], (115_799, 1))[:-1]
    y = np.random.default_rng(5).normal(size=len(x))
    with pytest.warns(RankWarning):
        result = polytorch.fit(x, y, degree=5, intercept=False, inference=True)
    assert result.inference().degrees_of_freedom == len(x) - 4


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_order_of_dependent_inputs_does_not_decide_what_is_determined(order):
    random = np.random.default_rng(0)
    x = np.column_stack([problems.periods(random, 2_000)[:, order], random.standard_normal(2_000)])
    with pytest.warns(polytorch.RankWarning):
        errors = polytorch.fit(x, random.standard_normal(2_000), degree=3).standard_errors()
    determined = [powers for powers, error in errors.items() if np.isfinite(error)]
    assert determined == [(0, 0, 0, power) for power in range(4)]
