"""The closed form's way to the normal equations for many terms, against a design matrix in NumPy."""

import numpy as np
import pytest
import statsmodels.api as sm

import polytorch
from polytorch.analysis import evidence
from polytorch.solvers import exact, moments
from tests import problems


@pytest.fixture
def plain_passes(monkeypatch):
    """Takes the moments at any size, and lists the times that the design's products were summed after all."""
    calls, products = [], exact._products
    monkeypatch.setattr(moments, "_moments_pay", lambda problem: True)
    monkeypatch.setattr(exact, "_products", lambda *arguments: calls.append(1) or products(*arguments))
    return calls


def assert_exact(result, x, y, weight=1.0):
    root = np.sqrt(weight) * np.ones(len(x))
    design = np.prod(x[:, None] ** np.array(list(result.coefficients())), axis=2) * root[:, None]
    basis = np.linalg.qr(design).Q
    y, found = (each.reshape(len(x), -1) * root[:, None] for each in (y, result.predict(x)))
    expected = basis @ (basis.T @ y)
    assert result.converged
    assert np.linalg.norm(found - expected) <= result.gap_estimate * np.linalg.norm(y - expected)


def with_flag(random, rows, inputs):
    return np.column_stack([random.random(rows) < 0.3, problems.normal(random, rows, inputs - 1)])


@pytest.mark.parametrize("kind", [problems.uniform, problems.normal, with_flag])
@pytest.mark.parametrize(
    "settings",
    [
        {"degree": 4},
        {"degree": [1, 4, 2, 3, 3]},
        {"degree": 3, "interactions": 2},
        {"degree": 2, "intercept": False},
    ],
    ids=str,
)
def test_moments_give_the_least_squares_fit(plain_passes, kind, settings):
    x, y = problems.make(kind, 0, 5_000, 5)
    assert_exact(polytorch.closed_form(x, y, **settings), x, y)
    assert not plain_passes


def test_moments_take_weights_targets_and_whitening(plain_passes):
    x, y = problems.make(problems.normal, 1, 5_000, 3)
    x, y = x + x[:, :1], np.column_stack([y, np.cos(y)])
    weight = np.random.default_rng(0).uniform(0.1, 5, len(x))
    assert_exact(polytorch.closed_form(x, y, 5, sample_weight=weight), x, y, weight)
    assert not plain_passes


def test_moments_that_cancel_are_not_used(plain_passes):
    x, y = problems.make(problems.lognormal, 0, 20_000, 3)
    assert_exact(polytorch.closed_form(x, y, 6), x, y)
    assert plain_passes


def test_standard_errors_after_descent_come_from_moments(plain_passes, monkeypatch):
    monkeypatch.setattr(evidence, "_products", None)
    x, y = problems.make(problems.normal, 0, 20_000, 3)
    result = polytorch.fit(x, y, 4, inference=True)
    design = np.prod(x[:, None] ** np.array(list(result.coefficients())), axis=2)
    assert list(result.standard_errors().values()) == pytest.approx(sm.OLS(y, design).fit().bse, rel=1e-9)


def test_many_terms_take_the_moments(monkeypatch):
    monkeypatch.setattr(exact, "_products", None)
    x, y = problems.make(problems.uniform, 0, 30_000, 4)
    result = polytorch.closed_form(x, y, 10)
    gap = np.linalg.norm(result.predict(x) - polytorch.fit(x, y, 10).predict(x))
    assert gap <= 1e-6 * np.linalg.norm(y - result.predict(x))
