"""A long curve, whose survey is guessed from a sample and confirmed by descent's own pass."""

import numpy as np
import pytest
import torch

import polytorch
from polytorch.kernels.cpu.launch import NumbaKernels
from polytorch.kernels.reference import Kernels
from tests import problems
from tests.contract import Case, make_problem

ROWS, DEGREE, UNSAMPLED = 2_000_003, 9, 1_234_567


@pytest.fixture
def curve():
    x, y = problems.make(problems.uniform, 0, ROWS, 1)
    return x[:, 0] + 50, y + 1e3


@pytest.fixture
def passes(monkeypatch):
    """The names of the kernels that read every row, with their arithmetic."""
    seen = []

    def watch(name, static=False):
        method = getattr(NumbaKernels, name)

        def watched(*arguments):
            if len(arguments[0 if static else 1]) == ROWS:
                seen.append((name, *arguments[3:4]))
            return method(*arguments)

        monkeypatch.setattr(NumbaKernels, name, staticmethod(watched) if static else watched)

    watch("gradient"), watch("gradient_and_extent"), watch("summarise", static=True)
    return seen


def check(result, x, y):
    exact = polytorch.closed_form(x, y, degree=DEGREE)
    distance = np.sqrt(np.mean((result.predict(x) - exact.predict(x)) ** 2))
    assert distance / exact.rmse <= result.gap_estimate <= 1e-6
    assert (result.input_low, result.input_high) == ([x.min()], [x.max()])
    assert result.target_deviation == pytest.approx([y.std()], rel=1e-12)
    assert (result.rmse, result.r2) == pytest.approx((exact.rmse, exact.r2), rel=1e-9)


@pytest.mark.parametrize("in_order", [False, True])
def test_plain_rows_need_no_survey_and_go_on_in_float32(curve, passes, in_order):
    x, y = (each[np.argsort(curve[0])] for each in curve) if in_order else curve
    result = polytorch.fit(x, y, degree=DEGREE)
    assert passes[0] == ("gradient_and_extent",)
    assert {name for name, *_ in passes[1:]} == {"gradient"}
    assert passes.count(("gradient", torch.float64)) <= in_order  # sorted rows start further off
    assert len(passes) < result.passes < len(passes) + 0.5
    check(result, x, y)


@pytest.mark.parametrize(("column", "value"), [(0, 350.0), (0, 40.0), (1, 1e9)])
def test_one_row_that_the_sample_misses_brings_a_true_survey(curve, passes, column, value):
    curve[column][UNSAMPLED] = value
    result = polytorch.fit(*curve, degree=DEGREE)
    assert passes[:2] == [("gradient_and_extent",), ("summarise",)]
    check(result, *curve)


@pytest.mark.parametrize("column", [0, 1])
@pytest.mark.parametrize("row", [7, UNSAMPLED, ROWS - 1])
def test_every_value_is_still_checked(curve, column, row):
    curve[column][row] = np.nan
    with pytest.raises(polytorch.InputError, match=f"row {row}: '{'xy'[column]}' is NaN"):
        polytorch.fit(*curve, degree=DEGREE)
    if row == UNSAMPLED:
        assert polytorch.fit(*curve, degree=DEGREE, missing="drop").dropped_rows == 1


def test_the_fused_pass_agrees_with_the_reference():
    basis, rows, weights, _ = make_problem(Case(70_031, (DEGREE,), DEGREE, layout="strided"), "cpu")
    (ours, extent), (sums, expected) = (
        kernels(basis).gradient_and_extent(rows, weights) for kernels in (NumbaKernels, Kernels)
    )
    torch.testing.assert_close(ours, sums, rtol=1e-12, atol=0)
    assert extent == pytest.approx(expected, rel=1e-12)
    x, y = rows.x.numpy(), rows.y.numpy()
    assert extent == pytest.approx((x.min(), x.max(), y.mean(), y.std()))
