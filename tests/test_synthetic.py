import math

import numpy as np
import pytest
import torch

from polytorch.data import synthetic
from polytorch.data.opening import open_source
from polytorch.data.settings import DataSettings, SyntheticSettings
from polytorch.data.synthetic import Synthetic, planted
from polytorch.errors import InputError
from polytorch.kernels.rows import Rows

FORMULAS = {
    "cubic": lambda x: x[0] ** 3 + 2 * x[0] ** 2 - 3 * x[0] + 5,
    "sine": lambda x: np.sin(2 * x.sum(0)),
    "runge": lambda x: 1 / (1 + 25 * (x**2).sum(0)),
    "friedman": lambda x: 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4],
    "ishigami": lambda x: np.sin(x[0]) + 7 * np.sin(x[1]) ** 2 + 0.1 * x[2] ** 4 * np.sin(x[0]),
}


def draw(**settings):
    source = Synthetic(SyntheticSettings.parse(settings))
    return source, source.read(0, source.span)


@pytest.mark.parametrize("function", FORMULAS)
def test_functions_follow_their_formulas(function):
    _, rows = draw(function=function, inputs=5, rows=100, noise=0)
    np.testing.assert_allclose(rows.y[:, 0], FORMULAS[function](rows.x.numpy().T), atol=1e-12)


def test_the_random_polynomial_has_the_coefficients_that_it_reports():
    source, rows = draw(function="polynomial", inputs=3, degree=4, rows=50, noise=0)
    coefficients = planted(source.settings)
    assert len(coefficients) == math.comb(7, 3)
    expected = sum(value * (rows.x.numpy() ** powers).prod(1) for powers, value in coefficients.items())
    np.testing.assert_allclose(rows.y[:, 0], expected, atol=1e-12)
    assert planted(draw(function="cubic")[0].settings) == {(0,): 5, (1,): -3, (2,): 2, (3,): 1}
    assert planted(draw(function="sine")[0].settings) is None


@pytest.mark.parametrize(
    ("settings", "mean", "variance", "correlation"),
    [
        ({"distribution": "uniform"}, 0, 1 / 3, 0),
        ({"distribution": "normal"}, 0, 1, 0),
        ({"distribution": "lognormal"}, math.exp(0.5), math.e * (math.e - 1), 0),
        ({"distribution": "correlated"}, 0, 1.64 / 3, 0.64 / 1.64),
        ({"function": "friedman"}, 0.5, 1 / 12, 0),
        ({"function": "ishigami"}, 0, math.pi**2 / 3, 0),
    ],
)
def test_distributions_and_noise(settings, mean, variance, correlation):
    source, rows = draw(**settings, inputs=5, rows=1e5, noise=0.3)
    assert rows.x.mean() == pytest.approx(mean, abs=0.02)
    assert rows.x.var() == pytest.approx(variance, rel=0.05)
    assert torch.corrcoef(rows.x.T)[0, 4] == pytest.approx(correlation, abs=0.02)
    assert (rows.y - source.truth(rows.x)).std() == pytest.approx(0.3, rel=0.02)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    ("function", "distribution"), [("ishigami", "lognormal"), ("polynomial", "correlated")]
)
def test_rows_do_not_depend_on_ranges_threads_or_length(function, distribution, dtype):
    settings = {"function": function, "distribution": distribution, "dtype": dtype, "inputs": 3}
    _, whole = draw(**settings, rows=150_001)
    longer, threads = Synthetic(SyntheticSettings(**settings, rows=10**9)), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        parts = Rows.join([longer.read(*ends) for ends in [(0, 3), (3, 3), (3, 70_001), (70_001, 150_001)]])
    finally:
        torch.set_num_threads(threads)
    assert whole.x.dtype == whole.y.dtype == getattr(torch, dtype)
    assert torch.equal(parts.x, whole.x)
    assert torch.equal(parts.y, whole.y)


def test_seeds_and_chunks_differ():
    assert len(torch.cat([draw(seed=seed, rows=3e5)[1].x for seed in (0, 1)]).unique()) == 600_000


@pytest.mark.parametrize("rows", [1e6, "1e6", "1000000"])
def test_rows_may_have_an_exponent(rows):
    assert open_source(DataSettings.parse({"synthetic": {"rows": rows}})).span == 10**6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "exactly one"),
        ({"synthetic": {}, "path": "a.csv"}, "exactly one"),
        ({"path": "a.csv"}, "`target` is missing"),
        ({"path": "a.csv", "target": "y", "encoding": "klingon"}, "not a known encoding"),
        ({"synthetic": {}, "log": "y"}, "`log` applies to a file"),
        ({"synthetic": {"rows": 1.5}}, "synthetic.rows"),
        ({"synthetic": {"function": "friedman", "inputs": 2}}, "at least 5 inputs"),
        ({"synthetic": {"function": "polynomial", "inputs": 50, "degree": 9}}, "over the limit"),
    ],
)
def test_bad_settings_name_their_cause(settings, message):
    with pytest.raises(InputError, match=message):
        open_source(DataSettings.parse(settings))


@pytest.mark.cuda
def test_large_sets_are_drawn_on_the_gpu(monkeypatch):
    monkeypatch.setattr(synthetic, "GPU_VALUES", 0)
    source = Synthetic(SyntheticSettings(rows=10**7), torch.device("cuda", 0))
    rows = source.read(0, source.span)
    assert rows.x.is_cuda
    assert torch.equal(source.read(5, 3_000_000).y, rows.y[5:3_000_000])
    assert (rows.y - source.truth(rows.x)).std().item() == pytest.approx(0.1, rel=0.01)
