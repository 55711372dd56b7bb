"""Many rows and few terms, whose survey is guessed from a sample and confirmed by descent's own pass."""

import numpy as np
import pytest
import torch

import polytorch
from polytorch.data.coverage import ROUGH_ROWS
from polytorch.data.sampling import even_positions
from polytorch.kernels.cpu.launch import NumbaKernels
from tests import problems

SHAPES = {"unrolled curve": (2_000_003, 1, 9), "surface": (300_007, 3, 2)}


class Case:
    def __init__(self, rows, inputs, degree, kind=problems.uniform):
        x, y = problems.make(kind, 0, rows, inputs)
        self.x, self.y, self.degree = x + 50, y + 1e3, degree
        self.unsampled = next(
            row for row in range(rows // 3, rows) if row not in even_positions(rows, ROUGH_ROWS, 0)
        )

    def spoil(self, column, row, value):
        (self.x[:, -1], self.y)[column][row] = value

    def fit(self, **settings):
        return polytorch.fit(self.x, self.y, degree=self.degree, **settings)

    def check(self, result):
        x, y, exact = self.x, self.y, polytorch.closed_form(self.x, self.y, degree=self.degree)
        distance = np.sqrt(np.mean((result.predict(x) - exact.predict(x)) ** 2, axis=0))
        assert np.max(distance / exact.rmse) <= result.gap_estimate <= 1e-6
        assert (result.input_low, result.input_high) == (x.min(0).tolist(), x.max(0).tolist())
        assert np.allclose(result.target_deviation, y.std(0), rtol=1e-12, atol=0)
        assert np.allclose([result.rmse, result.r2], [exact.rmse, exact.r2], rtol=1e-9, atol=1e-12)


@pytest.fixture(params=SHAPES)
def case(request):
    return Case(*SHAPES[request.param])


@pytest.fixture
def passes(monkeypatch):
    """The names of the kernels that read every row, with their arithmetic."""
    seen = []

    def watch(name, static=False):
        method = getattr(NumbaKernels, name)

        def watched(*arguments):
            if len(arguments[0 if static else 1]) > 100_000:
                seen.append((name, *arguments[3:4]))
            return method(*arguments)

        monkeypatch.setattr(NumbaKernels, name, staticmethod(watched) if static else watched)

    watch("gradient"), watch("gradient_and_extent"), watch("summarise", True), watch("outside", True)
    return seen


@pytest.mark.parametrize("in_order", [False, True])
def test_plain_rows_need_no_survey_and_go_on_in_float32(case, passes, in_order):
    if in_order:
        order = np.argsort(case.x[:, 0])
        case.x, case.y = case.x[order], case.y[order]
    result = case.fit()
    assert passes[0] == ("gradient_and_extent",)
    assert set(passes[1:]) == {("gradient", torch.float32)}
    assert len(passes) < result.passes < len(passes) + 0.5 < 5
    case.check(result)


def test_several_targets_are_each_confirmed(passes):
    case = Case(*SHAPES["surface"])
    case.y = np.column_stack([case.y, 1e-3 * case.y**2, np.abs(case.x[:, 0] - 50)])
    result = case.fit()
    assert ("summarise",) not in passes
    case.check(result)


@pytest.mark.parametrize(("kind", "inputs", "degree"), [(problems.normal, 1, 9), (problems.lognormal, 2, 3)])
def test_tails_that_the_sample_shows_are_collected_without_a_survey(passes, kind, inputs, degree):
    case = Case(400_000, inputs, degree, kind)
    result = case.fit()
    assert passes[:2] == [("outside",), ("gradient_and_extent",)]
    assert ("summarise",) not in passes
    assert result.passes < 7
    case.check(result)


@pytest.mark.parametrize(("column", "value"), [(0, 350.0), (0, 20.0), (1, 1e9)])
def test_one_row_that_the_sample_misses_brings_a_true_survey(case, passes, column, value):
    case.spoil(column, case.unsampled, value)
    result = case.fit()
    assert ("summarise",) in passes[:2]
    case.check(result)


@pytest.mark.parametrize("column", [0, 1])
@pytest.mark.parametrize(
    ("value", "complaint"), [(np.nan, "NaN"), (-np.inf, "infinite"), (1e200, "1e\\+200")]
)
@pytest.mark.parametrize("kind", [problems.uniform, problems.lognormal, problems.rare_overlap])
def test_every_value_is_still_checked(kind, value, complaint, column):
    for row in (7, 100_003, 300_006):
        case = Case(*SHAPES["surface"], kind)
        case.spoil(column, row, value)
        with pytest.raises(polytorch.InputError, match=f"row {row}: '{'xy'[column]}.?' is {complaint}"):
            case.fit()


@pytest.mark.parametrize("column", [0, 1])
def test_a_missing_value_that_the_sample_misses_can_be_dropped(case, column):
    case.spoil(column, case.unsampled, np.nan)
    assert case.fit(missing="drop").dropped_rows == 1


@pytest.mark.parametrize("order", "CF")
def test_unusable_rows_among_many_are_left_out_as_if_deleted(order):
    case = Case(400_003, 3, 2)
    x, weight = np.array(case.x, order=order), 1.0 + np.arange(len(case.x)) % 3
    x[::1_001, 2], case.y[-1], weight[5::7], x[5, 0] = np.nan, np.nan, 0, 1e9
    absent = np.isnan(x[:, 2] + case.y)
    kept = ~absent & (weight > 0)
    result = polytorch.fit(x, case.y, degree=2, sample_weight=weight, missing="drop")
    exact = polytorch.closed_form(x[kept], case.y[kept], degree=2, sample_weight=weight[kept])
    assert (result.rows, result.dropped_rows) == (kept.sum(), absent.sum())
    assert result.input_high == exact.input_high
    assert np.allclose(result.predict(x[kept]), exact.predict(x[kept]), rtol=0, atol=1e-5 * exact.rmse)


def test_an_input_that_the_model_leaves_out_is_still_checked():
    case = Case(300_007, 3, [2, 2, 0])
    case.spoil(0, case.unsampled, np.nan)
    with pytest.raises(polytorch.InputError, match="is NaN"):
        case.fit()
