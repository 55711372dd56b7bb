import io
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import dates
from matplotlib.text import Text
from PIL import Image
from scipy import stats

import polytorch
from polytorch.errors import InputError, PolytorchWarning
from polytorch.kernels.rows import Rows
from polytorch.report.comparison.figure import comparison_figure
from polytorch.report.pictures import pictures, plot, save_pictures
from polytorch.report.scene import DRAWN_ROWS


def noisy(rows=300, inputs=1):
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (rows, inputs))
    return x, np.sin(2 * x.sum(1)) + 0.1 * random.normal(size=rows)


def fit(x, y, **settings):
    with warnings.catch_warnings(action="ignore", category=PolytorchWarning):
        return polytorch.fit(x, y, **settings)


def drawn(x, y, **settings):
    """The figure, after it has been rendered, since Matplotlib only then complains."""
    figure = plot(fit(x, y, **settings), x, y)
    figure.png()
    return figure


def texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def titled(figure, title):
    return next(axes for axes in figure.axes if axes.get_title() == title)


def test_the_curve_and_residuals_are_numpys():
    x, y = noisy()
    figure, exact = drawn(x, y, degree=5), np.polynomial.Polynomial.fit(x[:, 0], y, 5)
    dots, curve = (line.get_xydata() for line in figure.axes[0].lines)
    np.testing.assert_array_equal(dots, np.c_[x, y])
    np.testing.assert_allclose(curve[:, 1], exact(curve[:, 0]), atol=1e-7)
    assert np.diff(curve[:, 0]).max() < 0.01

    fitted = exact(x[:, 0])
    residuals = titled(figure, "Residuals against fitted values").lines[0].get_xydata()
    np.testing.assert_allclose(residuals, np.c_[fitted, y - fitted], atol=1e-7)
    normal = titled(figure, "Normal probability plot").lines[0].get_xydata()
    np.testing.assert_allclose(normal.T, stats.probplot(y - fitted, fit=False), atol=0.05)


def test_dates_and_logarithms_read_in_the_users_units():
    days = pd.Series(pd.date_range("2020-01-01", periods=200), name="day")
    cases = pd.Series(10 * 1.05 ** np.arange(200), name="cases")
    result = fit(days, cases, degree=1, log="cases")
    axes = plot(result, days[100:], cases[100:].to_numpy()).axes[0]
    np.testing.assert_allclose(axes.lines[0].get_xydata(), np.c_[dates.date2num(days), cases][100:])
    np.testing.assert_allclose(axes.lines[1].get_ydata()[[0, -1]], cases[[100, 199]])
    assert (axes.get_yscale(), axes.get_xlabel(), axes.get_ylabel()) == ("log", "day", "cases")


def test_slices_stay_with_correlated_rows():
    x, _ = noisy(inputs=3)
    x[:, 1] = x[:, 0] + 0.01 * x[:, 1]
    grid, curve = drawn(x, 5 * x[:, 0] - 4 * x[:, 1], degree=1).axes[0].lines[1].get_data()
    np.testing.assert_allclose(curve, grid, atol=0.02)


def test_two_inputs_get_a_surface():
    x, _ = noisy(inputs=2)
    ground = drawn(x, 3 * x[:, 0] + x[:, 1], degree=1).axes[0].collections[0]
    for level, band in list(zip(ground.levels, ground.get_paths()[1:], strict=True))[2:-2]:
        assert (band.vertices @ [3, 1]).min() == pytest.approx(level)


def test_of_many_inputs_the_telling_ones_are_drawn():
    x, _ = noisy(1000, 20)
    figure = drawn(x, x[:, 17] ** 2 + x[:, 12], degree=2, interactions=1)
    names = {axes.get_xlabel() for axes in figure.axes[:8]}
    assert {"x12", "x17"} <= names
    assert any("8 of 20 inputs" in text for text in texts(figure))


def test_outliers_are_counted_and_do_not_squash_the_rest():
    x, y = noisy()
    x[:2], y[5] = 500, 1e5
    result = fit(x[6:], y[6:], degree=3)
    axes = plot(result, x, y).axes[0]
    assert np.abs([axes.get_xlim(), axes.get_ylim()]).max() < 2
    assert "× 3 off the scale" in texts(axes)


def test_large_data_are_sampled_evenly_and_missing_rows_left_out():
    x = np.linspace(0, 1, 3_000_000, dtype=np.float32)
    y = x.copy()
    y[::2] = np.nan
    figure = plot(fit(x[1::1000], y[1::1000], degree=1), x, y)
    shown = figure.axes[0].lines[0].get_xdata()
    np.testing.assert_allclose(shown, np.linspace(0, 1, DRAWN_ROWS), atol=0.02)
    assert "Drawn: 4,000 of 1,500,000 rows." in texts(figure)


X, Y = noisy(60, 2)
AWKWARD = {
    "one row": ([1.0], [2.0], {"degree": 0}),
    "constants": (np.ones((20, 3)), np.ones(20), {"degree": 2}),
    "a flag and a constant": (np.c_[X[:, 0] > 0, np.ones(60), X[:, 1]], Y, {"degree": 2}),
    "a flat surface": (X, np.full(60, 1e20), {"degree": 0}),
    "many targets": (X[:, 0], np.c_[Y, 1e-30 * Y, 1e100 * Y, Y], {"degree": 2}),
    "last digits": (1e15 + np.arange(60) / 8, Y, {"degree": 2}),
    "wild swings": (X, np.exp(30 * Y), {"degree": 9, "log": "y"}),
    "durations": (np.arange(60).astype("m8[m]"), Y, {"degree": 2}),
    "one date": (np.full(60, np.datetime64("2024-01-01")), Y, {"degree": 1}),
    "milliseconds": (np.datetime64("2024-01-01") + np.arange(60).astype("m8[ms]"), Y, {"degree": 1}),
    "all of history": (np.datetime64("0001-01-01") + 12_000 * np.arange(60), Y, {"degree": 1}),
    "tensors": (torch.tensor(X, dtype=torch.float32, requires_grad=True), torch.tensor(Y), {"degree": 1}),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_data_are_drawn(case):
    x, y, settings = AWKWARD[case]
    dots = titled(drawn(x, y, **settings), "Residuals against fitted values").lines[0]
    assert len(dots.get_xdata()) >= 0.8 * len(y)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (Y[1:], "60 rows but y has 59"),
        (X, "y has 2 columns"),
        (Y * np.nan, "no rows to plot"),
        (None, "y is missing"),
    ],
)
def test_unusable_targets_are_refused(y, message):
    with pytest.raises(InputError, match=message):
        plot(fit(X, Y), X, y)


def test_names_stay_text():
    x = pd.DataFrame(X, columns=["_cost $\\frac$ [$]", "цена"])
    figure = drawn(x, pd.Series(Y, name="温度"), degree=1)
    assert set(x.columns) <= set(texts(figure))
    assert figure.axes[2].get_ylabel() in ("温度", "\\u6e29\\u5ea6")


def test_the_saver_writes_each_picture_that_has_something_to_show(tmp_path):
    x, y = noisy()
    sample = Rows(
        torch.tensor(x), torch.tensor(y)[:, None], torch.linspace(1, 2, len(y), dtype=torch.float64)
    )
    searched = fit(x, y, degree=3)
    searched.degree_errors, searched.degree_error_spreads = {1: 0.5, 3: 0.01, 4: np.inf}, {1: 0.1, 3: 0.02}
    for name, result in (("searched", searched), ("exact", polytorch.closed_form(x, y, 3))):
        (tmp_path / name).mkdir()
        save_pictures(result, sample, tmp_path / name)
    assert {file.stem for file in (tmp_path / "exact").iterdir()} == {"fit", "residuals"}
    assert {file.stem for file in (tmp_path / "searched").iterdir()} == {
        "fit",
        "residuals",
        "learning",
        "degrees",
    }
    assert pictures(searched, sample) is pictures(searched, sample)
    chosen = next(line for line in plot(searched, x, y).axes[-1].lines if "chosen" in line.get_label())
    assert chosen.get_xydata().tolist() == [[3, 0.01]]


def test_threads_draw_the_same_picture_without_pyplot(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    x, y = noisy()
    result = fit(x, y, degree=3)
    with ThreadPoolExecutor(3) as pool:
        (png,) = set(pool.map(lambda _: plot(result, x, y)._repr_png_(), range(3)))
    assert np.asarray(Image.open(io.BytesIO(png))).std() > 10


def trial(settings, rmse, **figures):
    history = [{"passes": at, "seconds": at / 10, "loss": rmse + 1 / at, "gap": 0.1**at} for at in (1, 2, 3)]
    return {
        "settings": settings,
        "status": "converged",
        "rmse": rmse,
        "seconds": 1.0,
        "history": history,
    } | figures


def failure(settings):
    return {"settings": settings, "status": "diverged", "reason": "too $large$", "rmse": None}


def compared(trials, swept):
    figure = comparison_figure(trials, swept)
    figure.png()
    return figure


def test_a_numeric_sweep_draws_means_and_marks_the_best():
    trials = [
        trial(
            {"model.degree": degree, "seed": seed},
            1 / degree + (0, 0.5, 2.5)[seed],
            validation_rmse=1 + abs(degree - 3),
        )
        for degree in (9, 1, 3)
        for seed in range(3)
    ]
    figure = compared([*trials, failure({"model.degree": 20, "seed": 0})], ["model.degree"])
    np.testing.assert_allclose(
        figure.axes[0].lines[0].get_xydata(), [[1, 2], [3, 4 / 3], [9, 10 / 9], [20, np.nan]]
    )
    assert {"lowest validation RMSE: 1 at 3", "✖ degree 20: too $large$"} <= set(texts(figure))


def test_errors_on_other_data_are_not_ranked():
    trials = [trial({"data.synthetic.noise": at}, 1.0, validation_rmse=1.0 + at) for at in range(3)]
    assert not any("lowest" in text for text in texts(compared(trials, ["data.synthetic.noise"])))
    trials = [trial({"data.target": f"y{at}"}, 50.0 - at) for at in range(41)]
    shown = texts(compared(trials, ["data.target"]))
    assert {"y0", "These are the first 40 of 41 combinations."} <= set(shown)


def test_two_keys_draw_a_line_for_each_category():
    trials = [
        trial({"rows": rows, "data.target": name}, 1.0, seconds=rows * cost)
        for rows in (10, 1000, 100_000)
        for name, cost in (("_a", 1), ("$b^$", 2))
    ]
    figure = compared(trials, ["rows", "data.target"])
    seconds = titled(figure, "Seconds")
    assert [line.get_ydata()[0] for line in seconds.lines if len(line.get_ydata())] == [10, 20]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["_a", "$b^$"]
    assert seconds.get_xscale() == "log"


def test_categories_draw_labelled_bars():
    peer = {"settings": {"solver": "numpy"}, "status": "solved", "rmse": [1.0, 7.0], "passes": None}
    figure = compared([trial({"solver": "descent"}, 2.5), peer, failure({"solver": "=bad"})], ["solver"])
    axes = titled(figure, "Training RMSE")
    assert [bar.get_width() for bar in axes.patches] == pytest.approx([0.5, 1, 0])
    assert {"descent", "2.5", "numpy", "5", "=bad", "✖ diverged"} <= set(texts(axes))


def test_keys_that_end_alike_are_named_in_full():
    trials = [trial({"model.degree": k, "data.synthetic.degree": 5 - k}, 1.0) for k in (1, 2)]
    assert "model.degree 1, data.synthetic.degree 4" in texts(compared(trials, list(trials[0]["settings"])))


@pytest.mark.parametrize(
    ("trials", "expected"),
    [
        ([failure({"a": value}) for value in range(6)], "✖ 2 more failed."),
        (
            [trial({"a": value}, 0.0, gap=0.0, validation_rmse=0.0) for value in (0, 1e-6, 1)],
            "3 trials, by a",
        ),
        ([trial({"a": f"name {value}"}, 100.0 - value) for value in range(100)], "name 99"),
        ([trial({"a": value}, 1.0) for value in ([1, 2], None, "auto")], "a 1,2"),
    ],
)
def test_awkward_sweeps_are_drawn(trials, expected):
    assert expected in texts(compared(trials, ["a"]))


def test_the_few_usable_rows_among_many_are_all_drawn():
    x = np.linspace(-1, 1, 400_000)
    y = np.where(np.arange(len(x)) % 20_000 == 0, np.cos(5 * x), np.nan)
    assert len(plot(fit(x, y, degree=2, missing="drop"), x, y).axes[0].lines[0].get_xydata()) == 20


def test_a_flag_that_is_mostly_set_can_be_the_most_telling_input():
    x, _ = noisy(1_000, 10)
    x[:, 0] = x[:, 0] > -0.8
    assert "x0" in texts(drawn(x, 100 * x[:, 0] + x[:, 1:].sum(1), degree=1))
