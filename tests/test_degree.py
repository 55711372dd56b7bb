import re
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import PolynomialFeatures

import polytorch
from tests import problems


def planted(seed, rows, inputs):
    random = np.random.default_rng(seed)
    degree, x = int(random.integers(1, 7 if inputs == 1 else 5)), random.uniform(-1, 1, (rows, inputs))
    weights = random.uniform(0.5, 1.5, degree + 1) * random.choice([-1, 1], degree + 1)
    y = np.polynomial.legendre.legval(x[:, 0], weights) + x[:, -1] + 0.1 * random.standard_normal(rows)
    return 3 * x + 10, y, degree


def test_leave_one_out_errors_on_auto(shared):
    table = pd.read_csv(shared / "real" / "Auto.csv")
    result = polytorch.fit(table["horsepower"], table["mpg"], degree="auto")
    expected = [24.231514, 19.248213, 19.334984, 19.424430, 19.033214]
    assert [result.degree_errors[degree] for degree in range(1, 6)] == pytest.approx(expected, abs=5e-7)
    assert result.degree == 2


def test_the_planted_degree_is_found():
    found = 0
    for seed in range(100):
        x, y, degree = planted(seed, 40_000 if seed % 10 == 0 else 300, 1 + seed % 3 // 2)
        found += polytorch.fit(x, y, degree="auto").degree == degree
    assert found >= 90


@pytest.mark.parametrize("kind", [problems.normal, problems.collinear])
@pytest.mark.parametrize("intercept", [True, False])
def test_leave_one_out_equals_refitting_without_each_row(kind, intercept):
    x, y = problems.make(kind, 0, 40, 2)
    weight = np.random.default_rng(0).uniform(0.5, 2, 40)
    with warnings.catch_warnings(action="ignore", category=polytorch.RankWarning):
        result = polytorch.fit(x, y, degree="auto", max_degree=3, sample_weight=weight, intercept=intercept)
    for degree in (1, 2, 3):
        design = PolynomialFeatures(degree, include_bias=intercept).fit_transform(x)
        errors = []
        for row in range(40):
            root = np.sqrt(weight * (np.arange(40) != row))
            errors.append(
                y[row] - design[row] @ np.linalg.lstsq(design * root[:, None], y * root, rcond=1e-10)[0]
            )
        assert result.degree_errors[degree] == pytest.approx(np.average(np.square(errors), weights=weight))


@pytest.mark.parametrize("kind", [problems.uniform, problems.clustered, problems.collinear])
def test_held_out_errors_match_separate_fits(kind):
    x, y = problems.make(kind, 1, 140_000, 3)
    with warnings.catch_warnings(action="ignore", category=polytorch.RankWarning):
        result = polytorch.fit(x, y, degree="auto", max_degree=4)
        for degree, error in result.degree_errors.items():
            alone = polytorch.fit(x, y, degree=degree).rmse ** 2
            assert abs(error - alone) < 3 * result.degree_error_spreads[degree]
    assert result.converged


def test_a_highest_degree_past_float64_does_not_spoil_the_lower_ones():
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (4, 2))[random.integers(4, size=20_000)] + 1e-3 * random.normal(
        size=(20_000, 2)
    )
    y = x.sum(1) + 0.1 * random.standard_normal(len(x))
    errors = polytorch.fit(x, y, degree="auto").degree_errors
    assert [errors[degree] for degree in range(1, 7)] == pytest.approx([0.01] * 6, rel=0.1)


@pytest.mark.parametrize("rows", [300, 5_000])
def test_an_input_that_others_determine_does_not_change_the_errors(rows):
    random = np.random.default_rng(0)
    x = problems.periods(random, rows)
    y = np.sin(x[:, 0] / 1e7) + np.log1p(x[:, 2]) + 0.1 * random.standard_normal(rows)
    expected = polytorch.fit(x[:, ::2], y, degree="auto", max_degree=5).degree_errors
    with pytest.warns(polytorch.RankWarning):
        assert polytorch.fit(x, y, degree="auto", max_degree=5).degree_errors == pytest.approx(expected)


@pytest.mark.parametrize("rows", [50, 50_000])
def test_exact_data_get_their_own_degree(rows):
    x = np.linspace(-1, 2, rows)
    assert polytorch.fit(x, x**3 - x, degree="auto").degree == 3
    assert polytorch.closed_form(x, np.full(rows, 4.0), degree="auto").degree == 0


@pytest.mark.parametrize("loss", ["mse", "huber"])
@pytest.mark.parametrize("rows", [300, 20_000])
def test_far_rows_do_not_hide_the_degree(rows, loss):
    for seed in range(4):
        random = np.random.default_rng(seed)
        x = random.standard_cauchy(rows) if seed % 2 else np.append(random.uniform(-1, 1, rows - 1), 300)
        y = x**3 + 2 * x**2 - 3 * x + 0.1 * random.standard_normal(rows)
        with warnings.catch_warnings(action="ignore", category=polytorch.ConvergenceWarning):
            assert polytorch.fit(x, y, degree="auto", loss=loss).degree == 3


@pytest.mark.parametrize(("rows", "outlier"), [(1_000, 10), (1_000, 50), (50_000, 100)])
def test_rare_outliers_do_not_hide_the_degree(rows, outlier):
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, rows)
    y = x + x**2 + 0.3 * random.standard_normal(rows)
    y[7::2_500] += outlier
    assert polytorch.fit(x, y, degree="auto").degree == 2


def test_rare_events_are_no_reason_for_a_higher_degree():
    for seed in range(10):
        random = np.random.default_rng(seed)
        x, y = random.uniform(-2, 2, 3_000), (random.random(3_000) < 0.03) * random.exponential(size=3_000)
        assert polytorch.fit(x, y, degree="auto").degree == 0


def test_outliers_do_not_hide_the_degree_from_huber():
    x, y, degree = planted(3, 3_000, 1)
    y[::100] += 30
    assert polytorch.fit(x, y, degree="auto", loss="huber").degree == degree


def test_max_degree_alone_is_refused_rather_than_left_at_the_default_degree(tmp_path):
    x = np.linspace(-1, 1, 50)
    with pytest.raises(polytorch.InputError, match="add degree: auto, or use degree: 5"):
        polytorch.fit(x, x**4, max_degree=5)
    config = {"output": tmp_path, "data": {"synthetic": {"rows": 50}}, "model": {"max_degree": 5}}
    with pytest.raises(polytorch.InputError, match="add degree: auto"):
        polytorch.run(config)
    assert polytorch.fit(x, x**4, degree=6, max_degree=5).degree == 6
    assert polytorch.load(polytorch.fit(x, x**4, degree="auto", max_degree=5).save(tmp_path)).degree == 4


@pytest.mark.parametrize("rows", [400, 20_000])
def test_with_no_intercept_the_degrees_stay_apart_far_from_the_origin(rows):
    random = np.random.default_rng(0)
    x = random.uniform(1_000, 1_030, rows)
    t = (x - 1_015) / 15
    y = 5 + t + 2 * t**3 - 3 * t**4 + 0.1 * random.standard_normal(rows)
    result = polytorch.fit(x, y, degree="auto", intercept=False)
    assert result.degree == 5
    for degree in range(1, 9):
        basis = np.linalg.qr(x[:, None] * np.polynomial.legendre.legvander(t, degree - 1)).Q
        left_out = (y - basis @ (basis.T @ y)) / (1 - (basis**2).sum(1))
        assert result.degree_errors[degree] == pytest.approx(
            np.mean(left_out**2), 1e-6 if rows == 400 else 0.1
        )


@pytest.mark.parametrize(
    ("shape", "max_degree", "ending"),
    [
        ((3_000, 50), None, "1, as degree 2 has 1,326 terms and the search stops at 1,001; set max_degree"),
        (
            (100, 5),
            None,
            "2, as degree 3 has 56 terms and the search stops at half the 100 rows; set max_degree",
        ),
        ((100, 5), 2, "2$"),
        ((100, 1), None, "12$"),
    ],
)
def test_the_note_names_a_limit_that_ended_the_search(shape, max_degree, ending):
    random = np.random.default_rng(0)
    result = polytorch.fit(
        random.uniform(size=shape), random.normal(size=shape[0]), "auto", max_degree=max_degree
    )
    assert re.match(f"degree 0 was chosen from 0 to {ending}", result.notes[-1])


def test_a_highest_degree_that_swings_on_held_out_rows_does_not_spoil_the_others():
    random, rows = np.random.default_rng(0), 60_000
    modes = (random.normal(size=rows) + 10 * (random.random(rows) < 0.4)).round(3)
    x = np.column_stack([modes, random.uniform(-1, 1, rows), random.normal(size=rows)])
    y = np.sin((x - x.mean(0)) / x.std(0)).sum(1) + 0.1 * random.normal(size=rows)
    errors = polytorch.fit(x, y, "auto", intercept=False, seed=22).degree_errors
    assert errors[12] > 3 * errors[6]
    assert errors[6] == pytest.approx(polytorch.closed_form(x, y, 6, intercept=False).rmse ** 2, rel=0.1)


def test_a_rare_regime_far_from_the_usual_one_judges_the_degree():
    random, rows = np.random.default_rng(0), 40_000
    x = np.where(random.random(rows) < 0.04, random.uniform(10, 100, rows), 0.1 * random.normal(size=rows))
    result = polytorch.fit(x, 1e-4 * x**3 + random.normal(size=rows), "auto")
    assert result.degree == 3
    assert "furthest rows did not judge" in result.notes[-1]


@pytest.mark.parametrize(("rows", "far"), [(200_000, 30), (900_000, 150)])
def test_a_regime_that_an_even_sample_hardly_sees_judges_it_too(rows, far):
    random = np.random.default_rng(0)
    x = np.r_[random.uniform(0, 1, rows), random.uniform(4, 5, far)]
    result = polytorch.fit(x, x + 0.02 * x**3 + 0.1 * random.normal(size=len(x)), "auto", max_degree=4)
    assert result.degree in (2, 3)  # a line misses those rows by 17 deviations


@pytest.mark.parametrize(("kept", "max_degree"), [(300, None), (100, 8)])
def test_huber_tries_no_degree_that_could_meet_every_row(kept, max_degree):
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (1_000, 3))
    y = 1 + x[:, 0] + 2 * x[:, 0] * x[:, 2] + 0.1 * random.normal(size=len(x))
    y[kept:] = np.nan
    result = polytorch.fit(x, y, "auto", max_degree=max_degree, loss="huber", missing="drop")
    assert result.degree == 2
    assert result.notes[-1].endswith(f"half the {kept} rows")


def test_hubers_search_counts_no_powers_of_flags():
    random = np.random.default_rng(0)
    x = np.c_[random.uniform(-1, 1, 100), random.integers(0, 2, (100, 12))]
    y = np.cos(5 * np.arccos(x[:, 0])) + x[:, 1] + 0.05 * random.normal(size=100)
    assert polytorch.fit(x, y, "auto", loss="huber", max_degree=6, interactions=1).degree == 5


def test_precise_rows_do_not_blur_the_degrees():
    random = np.random.default_rng(1)
    x, deviation = random.uniform(-1, 1, 9_000), random.lognormal(0, 1.5, 9_000)
    y = x + 0.3 * x**3 + deviation * random.normal(size=len(x))
    assert polytorch.fit(x, y, "auto", sample_weight=deviation**-2).degree == 3


def test_a_heavy_row_counts_in_the_standard_error():
    random = np.random.default_rng(0)
    x, weight = random.uniform(-1, 1, 5_000), np.r_[500, np.ones(4_999)]
    noise = np.r_[1, 0.3 * random.normal(size=4_999)]  # the first row makes half of the error
    result = polytorch.fit(x, x**3 + noise, "auto", sample_weight=weight)
    assert result.degree_error_spreads[3] > 0.3 * result.degree_errors[3]


def test_a_typo_among_precise_rows_does_not_hide_the_degree():
    random = np.random.default_rng(0)
    x, deviation = random.uniform(-1, 1, 200), np.tile([1, 0.02], 100)
    y = x**3 + deviation * random.normal(size=200)
    y[1] += 2
    assert polytorch.fit(x, y, "auto", sample_weight=deviation**-2).degree == 3
