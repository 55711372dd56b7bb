"""The main promise: the exact answer in few passes, and never a false claim of it."""

import warnings

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import polytorch
from tests import oracle, problems

pytestmark = oracle.needs_extended_precision


def quietly(solver, *args, **keywords):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", polytorch.PolytorchWarning)
        return solver(*args, **keywords)


def check(x, y, degree, weight=None, **keywords):
    answer = oracle.solve(x, y, degree, weight)
    # Predictions around a large mean are rounded after the fit, which is no fault of the fit.
    output_rounding = 2e-16 * abs(y.mean()) / max(np.std(y - answer.fitted), 1e-6 * y.std())
    for solver in (polytorch.closed_form, polytorch.fit):
        result = quietly(solver, x, y, degree=degree, sample_weight=weight, **keywords)
        gap = answer.gap(result.predict(x), y, 1.0 if weight is None else weight)
        assert gap <= result.gap_estimate + output_rounding + 1e-19 * answer.condition
        assert result.status == "converged" or (
            result.status == "precision-limited" and answer.condition > 1e9
        )
        assert result.converged == (result.gap_estimate <= 1e-6)
        assert result.passes <= 30
    return result, answer


@pytest.mark.parametrize("kind", problems.KINDS)
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32),
    rows=st.sampled_from([60, 2_000, 12_000]),
    shape=st.sampled_from([(1, 1), (1, 4), (1, 6), (2, 3), (3, 2)]),
    noise=st.sampled_from([0.1, 1e-4]),
    rescaled=st.booleans(),
)
def test_any_kind_of_input_gets_the_exact_answer(kind, seed, rows, shape, noise, rescaled):
    check(*problems.make(kind, seed, rows, shape[0], noise, rescaled), degree=shape[1])


@pytest.mark.parametrize("kind", problems.KINDS)
def test_data_far_larger_than_any_sample(kind):
    result, answer = check(*problems.make(kind, 1, 120_000, 2), degree=3)
    assert result.converged
    assert result.backend == "numba"
    assert result.rank == answer.rank
    assert result.preconditioner_rows <= result.rows / 4


@pytest.mark.parametrize("kind", [*problems.KINDS, problems.grid, problems.burst])
@pytest.mark.parametrize("weighted", [False, True])
def test_rows_enough_for_stripes(kind, weighted):
    x, y = problems.make(kind, 4, 2**18, 2 - weighted)
    result, _ = check(x, y, 2 + weighted, np.exp(y) if weighted else None)
    assert result.converged
    assert result.preconditioner_rows <= result.rows / 4


@pytest.mark.parametrize("settings", [{"l2": 0.1}, {"intercept": False}, {"scaling": "standard"}])
def test_stripes_follow_the_objective(settings):
    x, y = problems.make(problems.uniform, 5, 300_000, 2)
    result = polytorch.fit(x + 1, y, degree=3, check=True, **settings)
    assert result.gap <= result.gap_estimate <= 1e-6
    assert result.rows / 5 < result.preconditioner_rows <= result.rows / 4
    assert result.passes < 6


@pytest.mark.parametrize("kind", [problems.uniform, problems.normal])
def test_many_terms_from_a_high_degree_in_few_inputs(kind):
    x, y = problems.make(kind, 0, 60_000, 3)
    result = polytorch.fit(x, y, degree=14, check=True)
    assert result.gap <= result.gap_estimate <= 1e-6
    assert result.passes < 45


@pytest.mark.parametrize("kind", [problems.lognormal, problems.outliers])
@pytest.mark.parametrize("rows", [500, 60_000])
def test_high_degrees_on_far_tails(kind, rows):
    assert check(*problems.make(kind, 2, rows, 1), degree=10)[0].converged


@pytest.mark.parametrize("solver", [polytorch.fit, polytorch.closed_form])
@pytest.mark.parametrize(("rows", "inputs", "targets"), [(30_000, 2, 9), (12_000, 40, 1), (5_000, 2, 700)])
def test_rows_that_are_taken_in_several_stretches(solver, rows, inputs, targets):
    x, y = problems.make(problems.correlated, 0, rows, inputs)
    y, weight = np.cos(np.outer(y, range(1, targets + 1))), np.exp(x[:, 0])
    design, root = np.column_stack([np.ones(rows), x]), np.sqrt(weight)[:, None]
    optimal = design @ np.linalg.lstsq(root * design, root * y)[0]
    result = solver(x, y, degree=1, sample_weight=weight)
    distance, residual = (np.linalg.norm(root * (each - optimal), axis=0) for each in (result.predict(x), y))
    assert (distance / residual).max() <= result.gap_estimate <= 1e-6
    assert np.allclose(result.rmse, residual / np.sqrt(weight.sum()), rtol=1e-9)


@pytest.mark.parametrize("kind", [problems.uniform, problems.normal, problems.in_order, problems.lognormal])
@pytest.mark.parametrize(("rows", "degree"), [(10_001, 1), (700_000, 1), (10_001, 2), (32_768, 5)])
def test_a_line_or_a_small_curve_needs_no_preconditioner(kind, rows, degree):
    result, _ = check(*problems.make(kind, 3, rows, 1, rescaled=True), degree, precision="float64")
    assert result.preconditioner_rows == 0
    assert len(result.history) <= 4


@pytest.mark.parametrize("degree", [1, 4])
@pytest.mark.parametrize(
    "settings",
    [{"l2": 0.1}, {"intercept": False}, {"scaling": "none"}, {"sample_weight": np.arange(1, 12_001)}],
)
def test_a_curve_that_its_scaling_does_not_suit_gets_one(degree, settings):
    x, y = problems.make(problems.lognormal, 3, 12_000, 1)
    result = polytorch.fit(x, y, degree, check=True, **settings)
    assert result.gap <= result.gap_estimate <= 1e-6
    assert result.preconditioner_rows > 0


@pytest.mark.parametrize("degree", [1, 4])
def test_a_scaling_from_other_rows_is_not_taken_for_orthonormal(degree):
    x, y = problems.make(problems.uniform, 3, 12_000, 1)
    model = polytorch.Polynomial(1, degree).fit_scaling(20 * x, y)
    result = polytorch.fit(x, y, model=model, check=True)
    assert result.gap <= result.gap_estimate <= 1e-6
    assert result.preconditioner_rows > 0


def lone_rows(kind, rows):
    """The data, and the optimum at degree 10, which the oracle is too coarse for."""
    x, y = problems.make(kind, 1, rows, 1)
    values, index, counts = np.unique(x[:, 0], return_inverse=True, return_counts=True)
    with mpmath.workdps(200):
        powers = np.array([[mpmath.mpf(value) ** power for power in range(11)] for value in values])
        products, moments = powers.T * counts @ powers, powers.T @ np.bincount(index, y)
        weights = mpmath.lu_solve(mpmath.matrix(products.tolist()), list(moments))
        return x, y, (powers @ list(weights)).astype(float)[index]


@pytest.mark.parametrize("kind", [problems.marked, problems.switching])
@pytest.mark.parametrize("rows", [3_000, 20_000, 50_000, 300_000])
def test_lone_rows_between_clusters(kind, rows):
    x, y, optimal = lone_rows(kind, rows)
    for solver in (polytorch.fit, polytorch.closed_form):
        result = solver(x, y, 10)
        gap = np.linalg.norm(result.predict(x) - optimal) / np.linalg.norm(y - optimal)
        assert gap <= result.gap_estimate <= 1e-6


def test_a_missing_value_is_not_taken_for_a_lone_row():
    x, y = problems.make(problems.switching, 1, 300_000, 1)
    x[77] = np.nan
    with pytest.raises(polytorch.InputError, match="row 77"):
        polytorch.fit(x, y, 10)
    assert polytorch.fit(x, y, 10, missing="drop").converged


def test_a_curve_that_loses_a_power_to_its_scaling_has_not_converged():
    x, y = problems.make(problems.marked, 1, 20_000, 1)
    model = polytorch.Polynomial(1, 10).fit_scaling(x[2_001:], y[2_001:])
    assert quietly(polytorch.fit, x, y, model=model).status == "precision-limited"


@pytest.mark.parametrize("seed", range(6))
def test_float32_alone_owns_up_to_its_error_on_far_rows(seed):
    x, y = problems.make(problems.normal, seed, 12_000, 1)
    x[:3] *= 1e4
    result = quietly(polytorch.fit, x, y, 4, precision="float32", tolerance=1e-4, check=True)
    assert result.gap <= result.gap_estimate


@pytest.mark.parametrize("rows", [1_500, 4_096, 7_000, 13_000])
def test_a_level_on_a_single_row_keeps_its_power(rows):
    random = np.random.default_rng(rows)
    x = random.integers(0, 3, (rows, 1)).astype(float)
    x[random.integers(rows)] = 1.5
    result, answer = check(x, np.sin(3 * x[:, 0]) + random.normal(size=rows), degree=5)
    assert result.terms == answer.rank == 4


def test_inputs_that_take_turns_so_that_every_row_strays():
    random = np.random.default_rng(0)
    x = np.eye(39)[random.integers(0, 39, 12_500)] * random.uniform(1, 2, (12_500, 1))
    result = polytorch.fit(x, random.normal(size=len(x)), degree=2, interactions=1, check=True)
    assert result.gap <= result.gap_estimate <= 1e-6


def test_the_closed_form_reports_an_exact_fit_to_nearly_equal_inputs_as_exact():
    random = np.random.default_rng(0)
    x = random.normal(size=(2_000, 1)) + 1e-3 * random.normal(size=(2_000, 4))
    assert quietly(polytorch.closed_form, x, (x[:, 0] - x[:, 1]) / 1e-3, degree=1).rmse < 1e-12


def test_a_dependence_broken_in_two_rows_at_a_high_degree():
    x, y = problems.make(problems.miscounted, 1050, 5_000, 2)
    result, answer = check(x, y, 7)
    assert result.rank == answer.rank
    assert answer.gap(result.predict(x), y) < 1e-8


@pytest.mark.parametrize("seed", range(4))
def test_uneven_weights_on_nearly_equal_inputs(seed):
    random = np.random.default_rng(seed)
    first = 2000 + 20 * random.random(14_000)
    x = np.column_stack([first, first + 2e-4 * random.normal(size=14_000)])
    y, weight = random.normal(size=14_000), random.lognormal(0, 2, 14_000)
    assert polytorch.fit(x, y, degree=2, sample_weight=weight, check=True).gap <= 1e-6


def test_weights_that_span_many_orders():
    x, y = problems.make(problems.uniform, 3, 60_000, 2)
    weight = np.random.default_rng(3).lognormal(sigma=4, size=len(y))
    assert check(x, y, 4, weight)[0].converged


@pytest.mark.parametrize("trouble", ["levels", "fine clusters", "tiny weights"])
@pytest.mark.parametrize("tolerance", [1e-4, 1e-6])
def test_float32_passes_never_hide_their_error(trouble, tolerance):
    random = np.random.default_rng(32)
    levels, degree = (17, 16) if trouble == "levels" else (3, 5)
    width = {"levels": 0, "fine clusters": 3e-7, "tiny weights": 0.1}[trouble]
    x = 0.1 * random.integers(levels, size=300_000) + width * random.standard_normal(300_000)
    y = np.sin(20 * x) + 0.1 * random.standard_normal(len(x))
    weight = random.uniform(1e-45, 1e-43, len(x)) if trouble == "tiny weights" else None
    result = polytorch.fit(x, y, degree=degree, sample_weight=weight, tolerance=tolerance, check=True)
    assert result.backend == "numba"
    assert result.gap <= result.gap_estimate <= tolerance


@pytest.mark.parametrize(("weight", "unit"), [(1e-41, 1), (1e36, 1), (1, 1e19), (1, 1e-22)])
def test_sizes_at_the_ends_of_float32s_range(weight, unit):
    x, y = problems.make(problems.uniform, 0, 150_000, 2)
    result = polytorch.fit(x, y * unit, 3, sample_weight=np.full(len(y), weight), scaling="none", check=True)
    assert result.gap <= result.gap_estimate <= 1e-6


def test_float32_stops_at_its_floor_on_an_exact_line():
    for seed in range(40):
        x = np.random.default_rng(seed).normal(size=1_000)
        with pytest.warns(polytorch.ConvergenceWarning, match="precision-limited"):
            result = polytorch.fit(x, 2 * x + 1, degree=1, precision="float32")
        np.testing.assert_allclose(result.predict(x), 2 * x + 1, atol=1e-5)


@pytest.mark.parametrize(("rows", "seed", "degree"), [(140_000, 18, 8), (600_000, 4, 11)])
def test_float32_is_tried_on_the_furthest_values_of_an_input_that_is_mostly_zero(rows, seed, degree):
    x, y = problems.make(problems.mostly_zero, seed, rows, 1, noise=1)
    result = polytorch.fit(x, y, degree=degree, check=True)
    assert result.gap <= result.gap_estimate <= 1e-6


def test_no_preconditioner_comes_from_features_that_float32_has_spoiled():
    result = polytorch.fit(*problems.make(problems.lognormal, 1, 70_000, 1), degree=16, check=True)
    assert result.gap <= result.gap_estimate <= 1e-6
    assert result.passes <= 12


def test_no_step_rests_on_a_gradient_that_is_all_rounding():
    x, _ = problems.make(problems.mostly_zero, 9, 400_000, 4)
    result = polytorch.fit(x, 1 + x[:, 0] ** 2 + x[:, -1], degree=2, check=True)
    assert result.gap <= result.gap_estimate <= 1e-6
    assert result.passes <= 12


def test_targets_with_no_noise():
    x = problems.normal(np.random.default_rng(4), 100_000, 2)
    assert check(x, 1 + x[:, 0] ** 3 - x.prod(1), 3)[0].converged


@pytest.mark.parametrize("kind", [problems.uniform, problems.correlated, problems.lognormal])
def test_many_terms(kind):
    x, y = problems.make(kind, 5, 40_000, 9)
    result = polytorch.fit(x, y, degree=4, check=True)
    assert result.terms == 715
    assert result.gap <= result.gap_estimate <= 1e-6
    assert result.passes <= 60
    assert result.preconditioner_rows <= result.rows / 4


def test_skewed_inputs_get_their_sample_from_one_scan():
    random = np.random.default_rng(0)
    x = random.lognormal(size=(60_000, 7))
    result = polytorch.fit(x, np.sin(x.sum(1)) + random.normal(size=len(x)), degree=3, check=True)
    assert result.gap <= result.gap_estimate <= 1e-6
    assert result.passes < 12  # an even sample needs over 15


def test_independent_inputs_need_no_preconditioner_but_a_hidden_dependence_gets_one():
    x, y = problems.make(problems.uniform, 6, 100_000, 5)
    assert polytorch.fit(x, y, degree=3).preconditioner_rows == 0
    x[:, 4] = x[:, 3] ** 2 + 1e-4 * x[:, 4]
    result = polytorch.fit(x, y, degree=3, check=True)
    assert result.preconditioner_rows > 0
    assert result.gap <= result.gap_estimate <= 1e-6


@pytest.mark.parametrize("solver", [polytorch.fit, polytorch.closed_form])
@pytest.mark.parametrize("size", [1e4, 1e8])
def test_an_optimum_that_float64_cannot_hold_is_reported(solver, size):
    x, y = problems.make(problems.uniform, 7, 3_000, 3)
    x[:3] *= size
    with pytest.warns(polytorch.PolytorchWarning) as caught:
        result = solver(x, y, degree=4)
    assert result.status == "precision-limited"
    assert any("precision-limited" in str(each.message) for each in caught)


def test_unscaled_powers_of_years_are_not_called_converged():
    x = np.linspace(2000, 2020, 200)
    result = quietly(polytorch.fit, x, np.sin(x / 2), degree=8, scaling="none")
    assert result.status == "precision-limited"


@pytest.mark.parametrize("seed", [7, 8])
def test_qr_is_exact_where_nearly_all_rows_are_equal_and_so_round_alike(seed):
    random = np.random.default_rng(seed)
    points = np.vstack([[0, 0], random.lognormal(sigma=0.7, size=(35, 2))])
    which = random.integers(36, size=50_000) * (random.random(50_000) < 0.02)
    x, y = points[which], random.standard_normal(50_000)
    means = (np.bincount(which, y) / np.bincount(which))[which]  # 36 terms meet any values at 36 points
    result = polytorch.closed_form(x, y, degree=7, method="qr")
    gap = np.linalg.norm(result.predict(x) - means) / np.linalg.norm(y - means)
    assert gap <= min(result.gap_estimate, 1e-8)


def test_the_oracle_agrees_with_arbitrary_precision():
    x, y = problems.make(problems.outliers, 8, 30, 1)
    with mpmath.workdps(120):
        design = mpmath.matrix([[mpmath.mpf(value) ** power for power in range(8)] for value in x[:, 0]])
        fitted = design * mpmath.lu_solve(design.T * design, design.T * mpmath.matrix(y.tolist()))
    assert oracle.solve(x, y, 7).gap(np.array(fitted.tolist(), float)[:, 0], y) < 1e-12


@pytest.mark.parametrize("seed", range(4))
def test_no_step_rests_on_a_change_that_is_all_rounding(seed):
    random = np.random.default_rng(seed)
    x = random.lognormal(size=400_000).clip(max=8)
    y = x + 0.3 * random.normal(size=len(x))
    y[9_000:] = np.nan  # so compiled kernels meet a preconditioner that is exact
    result = polytorch.fit(x, y, 8, missing="drop")
    assert result.converged
    assert len(result.history) <= 3
