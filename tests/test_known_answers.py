"""Textbook examples, certified values, and inputs that other tools get wrong."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import polytorch
from polytorch import RankWarning

SOLVERS = {
    "descent": polytorch.fit,
    "closed form": polytorch.closed_form,
    "qr": partial(polytorch.closed_form, method="qr"),
    "normal": partial(polytorch.closed_form, method="normal"),
}


@pytest.fixture(params=SOLVERS)
def solver(request):
    return SOLVERS[request.param]


def coefficients(result):
    return np.array(list(result.coefficients().values()))


def test_a_noisy_parabola(solver):
    random = np.random.RandomState(20)
    x = 20 * random.standard_normal(40)
    y = -5 * x**2 + random.normal(-80, 80, 40)
    assert solver(x, y, degree=1).rmse == pytest.approx(3374.525, abs=5e-4)
    assert solver(x, y, degree=4).rmse == pytest.approx(78.021, abs=5e-4)


def test_a_cubic(solver):
    x = np.arange(-5, 6)
    result = solver(x, x**3 + 2 * x**2 - 3 * x + 5, degree=3)
    assert result.coefficients() == pytest.approx({(0,): 5, (1,): -3, (2,): 2, (3,): 1}, abs=1e-12)


def test_textbook_tables(solver, shared):
    def fitted(name, x, y, degree):
        table = pd.read_csv(shared / "real" / name)
        return solver(table[x].to_numpy(), table[y].to_numpy(), degree=degree)

    assert_allclose(
        coefficients(fitted("yield.csv", "Temp", "Yield", 2)), [7.96, -0.1537, 0.001076], rtol=5e-4
    )
    for degree, expected in ((1, 330378.787879), (4, 158862.452652)):
        assert fitted("Position_Salaries.csv", "Level", "Salary", degree).predict([6.5]) == pytest.approx(
            [expected], abs=1e-6
        )
    wage = [-184.1542, 21.24552, -0.5638593, 6.810688e-3, -3.203830e-5]
    assert_allclose(coefficients(fitted("Wage.csv", "age", "wage", 4)), wage, rtol=5e-7)


@pytest.mark.parametrize(
    "name", ["Norris", "Pontius", "Filip", *(f"Wampler{number}" for number in range(1, 6))]
)
def test_nist_digits_are_within_one_of_numpy(solver, shared, name):
    certified = json.loads((shared / "nist" / "certified.json").read_text())[name]
    table = pd.read_csv(shared / "nist" / certified["csv"])
    x, y, expected = (
        table["x"].to_numpy(float),
        table["y"].to_numpy(float),
        np.array(certified["coefficients"], float),
    )
    theirs = np.polynomial.Polynomial.fit(x, y, certified["degree"]).convert().coef
    ours = coefficients(solver(x, y, degree=certified["degree"]))
    assert abs(ours / expected - 1).max() <= 10 * abs(theirs / expected - 1).max()


def test_exact_dependencies_in_real_data(shared):
    table = pd.read_csv(shared / "real" / "ENB2012_data.csv").dropna(how="all")
    with pytest.warns(RankWarning, match="rank 88 of 156"):
        result = polytorch.fit(table.iloc[:, :8], table[["Y1", "Y2"]], degree=3, check=True)
    assert result.converged
    assert result.gap < 1e-6


@pytest.mark.parametrize("x", [np.arange(2000.0, 2021), 1.7e9 + np.arange(100)], ids=["years", "timestamps"])
def test_large_offsets(solver, x):
    y = (x - x[len(x) // 2]) ** 2
    result = solver(x, y, degree=2)
    assert result.r2 == pytest.approx(1, abs=1e-14)
    assert_allclose(result.predict(x), y, atol=1e-9)


@pytest.mark.parametrize(("rows", "high", "dtype"), [(10**6, 1, np.float32), (200, 10, np.float64)])
def test_four_ones(solver, rows, high, dtype):
    x = np.linspace(0, high, rows, dtype=dtype)
    assert_allclose(coefficients(solver(x, 1 + x + x**2 + x**3, degree=3)), 1, atol=1e-5)


def test_a_wave_at_degree_ten(solver):
    x = np.linspace(0, 1, 200)
    assert solver(x, np.cos(4 * np.pi * x), degree=10).rmse ** 2 == pytest.approx(1.404e-6, rel=5e-4)


def test_a_column_of_targets_gives_the_same_fit(solver):
    x = np.linspace(0, 1, 30)
    flat, column = solver(x, np.exp(x), degree=2), solver(x, np.exp(x)[:, None], degree=2)
    assert flat.coefficients() == column.coefficients()
    assert (flat.predict(x).shape, column.predict(x).shape) == ((30,), (30, 1))


def test_a_missing_target(solver):
    x, y = [0, 1, 2, 3], [1, 3, np.nan, 7]
    with pytest.raises(polytorch.InputError, match="row 2"):
        solver(x, y, degree=1)
    result = solver(x, y, degree=1, missing="drop")
    assert_allclose(coefficients(result), [1, 2])
    assert (result.rows, result.dropped_rows) == (3, 1)


def test_a_constant_input(solver):
    with pytest.warns(RankWarning, match="rank 1 of 2.*slope is undetermined"):
        result = solver([0, 0, 0], [1, 2, 3], degree=1)
    assert_allclose(result.predict([0]), 2)


def test_two_levels_cannot_carry_a_square(solver):
    with pytest.warns(RankWarning, match="rank 2 of 3"):
        result = solver([0.1, 0.7] * 4, list(range(8)), degree=2)
    assert_allclose(result.predict([0.1, 0.7]), [3, 4])


def test_a_flag_has_no_powers(solver):
    x = np.array([(flag, v) for flag in (0, 1) for v in range(5)])
    result = solver(x, x[:, 0] * x[:, 1] ** 2, degree=3)
    assert list(result.coefficients()) == [(0, 0), (1, 0), (0, 1), (1, 1), (0, 2), (1, 2), (0, 3)]
    assert_allclose(coefficients(result), [0, 0, 0, 0, 0, 1, 0], atol=1e-12)


def test_weights_multiply_squared_residuals(solver):
    assert solver([0, 1], [0, 10], degree=0, sample_weight=[1, 3]).coefficients() == pytest.approx(
        {(0,): 7.5}
    )


def test_no_intercept_is_meant_in_the_users_units(solver):
    x = np.arange(1, 7)
    assert solver(x, x**2, degree=2, intercept=False).coefficients() == pytest.approx(
        {(1,): 0, (2,): 1}, abs=1e-12
    )


def test_dates(solver):
    result = solver(np.arange("2024-03-01", "2024-03-11", dtype="datetime64[D]"), np.arange(10), degree=1)
    assert result.coefficients()[(1,)] == pytest.approx(1)
    assert "days since 2024-03-01" in str(result)
