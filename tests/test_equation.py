import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import polytorch

random = np.random.default_rng(3)
STEPS = np.arange(100.0)
CLOUD = random.uniform(1, 2, (300, 3))
SKEWED = random.lognormal(size=300)


def evaluate(line, x):
    columns = np.reshape(x, (len(x), -1)).T
    names = {"x": columns[0], "log": np.log} | {f"x{at}": column for at, column in enumerate(columns)}
    return eval(line.partition(" = ")[2].replace("^", "**"), names)


@pytest.mark.parametrize(
    ("x", "y", "settings"),
    [
        (1.7e9 + STEPS, np.sin(STEPS / 20), {"degree": 5}),
        (1.7e15 + 1e3 * STEPS, np.sin(STEPS / 20), {"degree": 3}),
        (-2000 - STEPS, np.sin(STEPS / 20), {"degree": 3}),
        (STEPS, np.cos(STEPS / 4), {"degree": 20}),
        (STEPS, 1e9 + np.sin(STEPS / 20), {"degree": 4}),
        (STEPS, 1e-20 * np.sin(STEPS / 20), {"degree": 3, "scaling": "none"}),
        (1e4 + STEPS, np.sin(STEPS / 20), {"degree": 4, "intercept": False}),
        (SKEWED, np.log(SKEWED), {"degree": 8}),
        (SKEWED, SKEWED, {"degree": 3, "log": "x"}),
        (CLOUD[:, :1] + 0.05 * CLOUD, np.sin(5 * CLOUD).sum(1), {"degree": 5}),
        (CLOUD * [1e-9, 1, 1e9] + [0, 1e6, 0], np.sin(5 * CLOUD), {"degree": 3}),
    ],
)
def test_the_printed_equation_reproduces_predictions(x, y, settings):
    result = polytorch.fit(x, y, **settings)
    printed = np.column_stack([evaluate(line, x) for line in result.equation().splitlines()])
    assert_allclose(printed, result.predict(x).reshape(len(x), -1), rtol=0, atol=1e-5 * np.std(y))


def test_simple_answers_print_simply():
    x = np.arange(-5.0, 6)
    assert polytorch.fit(x, x**3 + 2 * x**2 - 3 * x + 5, 3).equation() == "y = 5 - 3*x + 2*x^2 + 1*x^3"
    assert polytorch.fit(1.7e9 + STEPS, -((STEPS - 50) ** 2), 2).equation() == "y = -1*(x - 1700000050)^2"
    assert polytorch.fit(x, 0 * x, 2).equation() == "y = 0"
    assert polytorch.fit(x, 0 * x + 3e-20, 2).equation() == "y = 3e-20"


def test_dates_state_their_unit_and_origin():
    days = pd.Series(pd.date_range("2024-01-01", periods=10), name="day")
    result = polytorch.fit(days, np.arange(10), 1)
    assert str(result).startswith("y = 1*day\n  where day is in days since 2024-01-01\n")
    assert "days since 2024-01-01" in str(result.summary())


def test_odd_names_are_quoted():
    frame = pd.DataFrame(CLOUD, columns=["a - b", "c\n\x1b[2J", "Sepal.Länge"])
    result = polytorch.fit(frame, CLOUD @ [1, 2, 3], 1)
    assert result.equation() == r"y = 1*'a - b' + 2*'c\n\x1b[2J' + 3*Sepal.Länge"
    assert "\x1b" not in str(result) + str(result.summary())


def test_print_shortens_a_long_equation_and_flags_a_useless_one():
    result = polytorch.fit(CLOUD, SKEWED, 5)
    assert "+ ... (16 more terms)" in str(result)
    assert "..." not in result.equation()
    assert "cannot" not in str(result)
    assert "cannot get the predictions" in str(polytorch.fit(CLOUD[:, 0], SKEWED, 50))


def test_coefficients_are_in_the_users_units_and_follow_the_weights():
    years = np.arange(2000.0, 2021)
    result = polytorch.fit(years, (years - 2010) ** 2, 2)
    assert result.coefficients() == pytest.approx({(0,): 2010**2, (1,): -4020, (2,): 1}, rel=1e-13)
    result.model.bias.detach().add_(1)
    assert result.coefficients()[(0,)] == pytest.approx(2010**2 + result.model.target_scale.item())


def test_to_dict_is_strict_json():
    result = polytorch.fit(CLOUD, CLOUD[:, :2] ** 3, 1)
    result.validation_r2 = [0.5, -float("inf")]
    plain = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert plain["validation_r2"] == [0.5, None]
    assert plain["coefficients"][2] == {
        "term": "x1",
        "powers": [0, 1, 0],
        "value": result.coefficients()[0, 1, 0],
        "standard_error": result.standard_errors()[0, 1, 0],
    }
