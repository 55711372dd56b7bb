import ast
import ctypes
import re
import shutil
import subprocess
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import polytorch
from polytorch import InputError

HOSTILE = [
    'a"""\nraise SystemExit #',
    "*/ #error escaped\r\n#error escaped \\",
    "coding: rot13 ??/",
    "\\input{x} 100% $_^~&#\u2028\x00 é",
]
random = np.random.default_rng(2)
STEPS = np.arange(100.0)
LINE = np.linspace(0, 1, 400)
CLOUD = random.uniform(1, 2, (400, 4))
SKEWED = random.lognormal(size=400)
NOISE = random.normal(size=400)

CASES = {
    "constant": (LINE, NOISE, {"degree": 0}),
    "timestamps": (1.7e9 + STEPS, (STEPS - 50) ** 2, {"degree": 2}),
    "high degree": (LINE, np.cos(40 * LINE), {"degree": 60}),
    "skewed": (SKEWED, np.log(SKEWED), {"degree": 12}),
    "tiny units": (1e-30 * LINE, 1e30 * np.exp(LINE), {"degree": 12}),
    "offset target": (LINE, 1e3 + LINE**2, {"degree": 2}),
    "whitened": (CLOUD[:, :1] + 0.01 * CLOUD, NOISE, {"degree": 4}),
    "several targets": (CLOUD, CLOUD[:, :2] ** 5, {"degree": [3, 2, 0, 1]}),
    "no intercept": (CLOUD, NOISE, {"degree": 2, "intercept": False, "interactions": 1}),
    "logarithms": (CLOUD, np.exp(NOISE), {"degree": 2, "log": ["x1", "y"]}),
    "unscaled": (LINE, NOISE, {"degree": 3, "scaling": "none"}),
    "hostile names": (pd.DataFrame(CLOUD, columns=HOSTILE), pd.Series(NOISE, name=HOSTILE[1][::-1]), {}),
}


@cache
def fitted(name):
    x, y, settings = CASES[name]
    result = polytorch.fit(x, y, **settings)
    return result, np.reshape(np.array(x), (len(x), -1)).tolist(), result.predict(x), 1e-12 * np.ptp(y)


def run_python(result):
    namespace = {}
    exec(compile(result.export("python").encode(), "exported", "exec"), namespace)
    return namespace["predict"]


def compile_c(result, folder):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    (folder / "model.c").write_text(result.export("c"))
    flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-O2", "-shared", "-fPIC"]
    subprocess.run(["gcc", *flags, "model.c", "-o", "model.so", "-lm"], cwd=folder, check=True)
    function = ctypes.CDLL(str(folder / "model.so")).predict
    function.restype = ctypes.c_double

    def predict(*x):
        if result.model.targets == 1:
            return function(*map(ctypes.c_double, x))
        y = (ctypes.c_double * result.model.targets)()
        function(*map(ctypes.c_double, x), y)
        return list(y)

    return predict


@pytest.mark.parametrize("language", ["python", "c"])
@pytest.mark.parametrize("name", CASES)
def test_code_reproduces_predict(name, language, tmp_path):
    result, rows, expected, tolerance = fitted(name)
    predict = run_python(result) if language == "python" else compile_c(result, tmp_path)
    assert_allclose([predict(*row) for row in rows], expected, rtol=0, atol=tolerance)


def test_the_whitened_case_is_whitened():
    assert fitted("whitened")[0].model.mixing.numel()


def test_exported_timestamps_meet_the_data_and_take_arrays():
    x, y, _ = CASES["timestamps"]
    assert_allclose(run_python(fitted("timestamps")[0])(x), y, atol=1e-9)


@pytest.mark.parametrize(("step", "zone"), [("D", None), ("47min", "Asia/Kolkata"), ("1500ms", None)])
def test_dates(step, zone, tmp_path):
    dates = pd.Series(pd.date_range("2024-03-01", periods=50, freq=step, tz=zone), name="when")
    result = polytorch.fit(dates, NOISE[:50], 4)
    expected, predict = result.predict(dates), run_python(result)
    assert_allclose([predict(date) for date in dates], expected, rtol=0, atol=1e-12)
    assert predict(dates[3].isoformat()) == predict(dates[3].to_pydatetime()) == predict(dates[3])
    with pytest.raises(ValueError, match="a zone, as in training"):
        predict(dates[3].tz_localize(None if zone else "UTC"))

    unit, origin = re.search(r"in '(\w+)' since '(.+)'", result.export("c")).groups()
    assert f"in {unit} since {origin}" in result.export("latex")
    counted = (dates - pd.Timestamp(origin)) / pd.Timedelta(1, unit)
    assert_allclose(list(map(compile_c(result, tmp_path), counted)), expected, rtol=0, atol=1e-12)


def test_names_never_become_code():
    hostile, plain = fitted("hostile names")[0], polytorch.fit(CLOUD, NOISE)
    shapes = [[type(node) for node in ast.walk(ast.parse(each.export()))] for each in (hostile, plain)]
    assert shapes[0] == shapes[1]
    assert hostile.export("c").replace("\n", "").isprintable()
    assert hostile.export("c").isascii()

    text = hostile.export("latex")
    known = "begin end text quad times textbackslash textasciicircum textasciitilde"
    assert set(re.findall(r"\\([a-z]+)", text)) <= set(known.split())
    assert r"\text{\textbackslash{}input\{x\} 100\% \$\_\textasciicircum{}\textasciitilde{}\&\#   é}" in text


def test_latex():
    x = np.arange(-5.0, 6)
    assert polytorch.fit(x, x**3 + 2 * x**2 - 3e-5 * x + 5, 3).export("latex").splitlines() == [
        r"\begin{align*}",
        r"y &= 5 - 3 \times 10^{-5} \, x + 2 \, x^{2} \\",
        r"&\quad + 1 \, x^{3}",
        r"\end{align*}",
    ]
    assert r"y &= 1 \, (x - 1700000050)^{2}" in fitted("timestamps")[0].export("latex")
    assert r"(x - 1.70005 \times 10^{18})" in polytorch.fit(1.70005e18 + 1e13 * x, x**2, 2).export("latex")
    assert r"\ln(x_{1})^{2}" in fitted("logarithms")[0].export("latex")


def test_what_cannot_be_exported_is_refused():
    wild = polytorch.fit(LINE, NOISE, 50)
    for convert in (wild.to_numpy, lambda: wild.export("latex")):
        with pytest.raises(InputError, match="export python or c"):
            convert()
    with pytest.raises(InputError, match="'fortran'"):
        fitted("constant")[0].export("fortran")
    with pytest.raises(InputError, match="one input"):
        fitted("whitened")[0].to_numpy()
    with pytest.raises(InputError, match="logarithms"):
        polytorch.fit(SKEWED, NOISE, log="x").derivative([1.0])
    with pytest.raises(InputError, match="order"):
        fitted("constant")[0].derivative([0.5], order=-1)


@pytest.mark.parametrize("name", ["constant", "timestamps", "tiny units", "unscaled"])
def test_numpys_polynomial_reproduces_predict(name):
    result, rows, expected, tolerance = fitted(name)
    assert_allclose(result.to_numpy()(np.ravel(rows)), expected, rtol=0, atol=tolerance)


def test_numpys_polynomials_convert_to_the_coefficients():
    x = np.arange(-3.0, 12)
    first, second = polytorch.fit(x, np.column_stack([x**3 + 2 * x**2 - 3 * x + 5, x**2]), 3).to_numpy()
    assert_allclose(first.convert().coef, [5, -3, 2, 1], atol=1e-11)
    assert_allclose(second.deriv()(x), 2 * x, atol=1e-11)


def test_derivatives():
    wave = fitted("high degree")[0]
    assert_allclose(wave.derivative(LINE), -40 * np.sin(40 * LINE), atol=1e-8)
    assert_allclose(wave.derivative(torch.from_numpy(LINE), 2), -1600 * np.cos(40 * LINE), atol=1e-5)
    parabola = fitted("timestamps")[0]
    assert_allclose(parabola.derivative(1.7e9 + STEPS), 2 * (STEPS - 50), atol=1e-11)
    assert_allclose(parabola.derivative([1.7e9, np.nan], 2), [2, np.nan])
    assert parabola.derivative([1.7e9], 10**9).tolist() == [0]
    days = np.arange("2024-01-01", "2024-01-11", dtype="datetime64[D]")
    assert_allclose(polytorch.fit(days, np.arange(10), 1).derivative(days), 1)
