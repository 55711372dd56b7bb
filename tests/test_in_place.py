"""Large data that the compiled kernels read where they lie: with rows left out, or with columns apart."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import polytorch
from polytorch.data.frames import Frame
from polytorch.data.schema import Schema, numbered
from polytorch.data.selection import SPLIT_PERIOD, _held_out
from polytorch.data.source import Source
from polytorch.errors import InputError
from polytorch.kernels.cpu.launch import NumbaKernels
from polytorch.kernels.cpu.narrow import NarrowKernels
from polytorch.kernels.cpu.tiles import gradient
from polytorch.kernels.masked import Masked
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows
from polytorch.kernels.stripes import Stripes
from tests import problems
from tests.contract import Case, make_problem

ROWS = 400_003


@pytest.mark.parametrize("kernels", [NumbaKernels, NarrowKernels])
@pytest.mark.parametrize(
    "case",
    [
        Case(3_031, (9,), 9),
        Case(3_031, (5,), 5, weighted=True, layout="strided", arithmetic=torch.float32),
        Case(3_031, (3, 1, 2), 3, interactions=2, weighted=True, layout="columns"),
        Case(1_001, (2, 1, 2), 2, targets=2, whitened=True, huber=True),
    ],
)
def test_kernels_pass_over_unused_rows_whatever_they_hold(kernels, case):
    basis, rows, weights, huber = make_problem(case, "cpu")
    used = torch.from_numpy(np.random.default_rng(0).random(case.rows) < 0.7)
    used[0] = used[-1] = False
    kept, reference = rows.where(used), Kernels(basis)
    rubbish = torch.tensor([torch.nan, torch.inf, -1e300], dtype=torch.float64).repeat(case.rows)[: case.rows]
    for values in (rows.x.T, rows.y.T, rows.weights()):
        values[..., ~used] = rubbish[~used]
    masked = Masked(rows.x, rows.y, rows.weight, used=used)

    def close(actual, expected, tolerance=1e-13 if case.arithmetic == torch.float64 else 1e-5):
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max()

    for chosen in (lambda each: each, lambda each: each.untargeted()):
        expected = reference.gradient(chosen(kept), weights, huber=huber)
        close(kernels(basis).gradient(chosen(masked), weights, case.arithmetic, huber), expected)
        close(reference.gradient(chosen(masked), weights, huber=huber), expected)
    close(kernels.summarise(masked), reference.summarise(kept), 1e-13)
    stripes = Stripes(np.array([5, case.rows - 256]), 256)
    close(
        kernels(basis).products(masked, case.arithmetic, stripes),
        reference.products(masked, torch.float64, stripes),
    )


def assert_fits_only(result, kept, x, y, weight=None):
    """`kept` marks the rows that it should have used."""
    x, y, weight = x[kept], y[kept], None if weight is None else weight[kept]
    exact = polytorch.closed_form(x, y, result.degree, sample_weight=weight)
    distance = np.average((result.predict(x) - exact.predict(x)) ** 2, weights=weight) ** 0.5
    assert distance / exact.rmse <= result.gap_estimate <= 1e-6
    assert (result.rows, result.input_low, result.input_high) == (len(x), exact.input_low, exact.input_high)
    assert np.allclose([result.rmse, result.r2], [exact.rmse, exact.r2], rtol=1e-9, atol=1e-10)
    assert result.preconditioner_rows <= len(x) / 4


@pytest.mark.filterwarnings("ignore::polytorch.errors.ExtrapolationWarning")
@pytest.mark.parametrize("kind", [problems.uniform, problems.lognormal])
@pytest.mark.parametrize("weighted", [False, True])
def test_missing_weightless_and_held_out_rows_are_left_out(kind, weighted):
    x, y = problems.make(kind, 0, ROWS, 2)
    x[::97, 1], y[50_000::1_001], y[::97] = np.nan, np.nan, 1e100
    usable, weight = ~np.isnan(x[:, 1] + y), None
    dropped = int((~usable).sum())
    if weighted:
        weight = np.arange(ROWS) % 5 / 3
        x[::5, 0] = 1e30
        usable &= weight > 0
    held = np.resize(_held_out(ROWS, 0.2, 0), ROWS)
    result = polytorch.fit(x, y, 3, sample_weight=weight, missing="drop", validation=0.2)
    assert_fits_only(result, usable & ~held, x, y, weight)
    held &= usable
    errors = (result.predict(x[held]) - y[held]) ** 2
    assert (result.dropped_rows, result.validation_rows) == (dropped, held.sum())
    assert result.validation_rmse**2 == pytest.approx(
        np.average(errors, weights=weight[held] if weighted else None)
    )


@pytest.mark.parametrize("striped", [False, True])
def test_gaps_in_step_with_the_stripes_mislead_nothing(striped):
    x, y = problems.make(problems.uniform, 0, ROWS, 2)
    starts, length = Stripes.across(ROWS, 1 / 4)
    kept = np.full(ROWS, not striped) | (striped & (np.arange(ROWS) % 3 > 0))
    kept[starts[:, None] + np.arange(length)] = striped
    y[~kept] = np.nan
    assert_fits_only(polytorch.fit(x, y, 2, missing="drop"), kept, x, y)


@pytest.mark.filterwarnings("ignore::polytorch.errors.ExtrapolationWarning")
def test_held_out_rows_have_no_say():
    x, y = problems.make(problems.uniform, 0, ROWS, 2)
    before = polytorch.fit(x, y, 3, validation=0.2).coefficients()
    held = np.resize(_held_out(SPLIT_PERIOD, 0.2, 0), ROWS)
    x[held], y[held] = 1e6, -1e9
    assert polytorch.fit(x, y, 3, validation=0.2).coefficients() == before


@pytest.mark.parametrize("row", [3, ROWS])
def test_a_bad_value_is_still_found(row):
    x, y = problems.make(problems.uniform, 0, 2 * ROWS, 2)
    y[5], x[row, 1] = np.nan, np.inf
    with pytest.raises(InputError, match=f"row {row}: 'x1' is infinite"):
        polytorch.fit(x, y, 3, missing="drop", validation=0.2)


def test_no_copy_is_made():
    x, y = problems.make(problems.uniform, 0, 10 * ROWS, 2)
    y[::1_000] = np.nan
    polytorch.fit(x, y, 3, missing="drop")
    tracemalloc.start()
    try:
        polytorch.fit(x, y, 3, missing="drop")
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.fixture
def columns(monkeypatch):
    """Inputs of every kind that is read in place, too many to be converted at once, and their targets."""
    monkeypatch.setattr("polytorch.data.arrays.CACHE_BYTES", 8 * ROWS)
    monkeypatch.setattr("polytorch.data.dataset.CACHE_BYTES", 8 * ROWS)
    x, y = problems.make(problems.lognormal, 0, ROWS, 5)
    kinds = [np.float64, np.float32, np.int64, np.int32]
    given = {kind.__name__: (50 * (x[:, at] - 1)).astype(kind) for at, kind in enumerate(kinds)}
    return given | {"flag": np.where(x[:, 4] > 1, 255, 0).astype(np.uint8).view(bool)}, (100 * y).astype(
        np.int64
    )


@pytest.fixture
def converted(monkeypatch):
    """How many rows each conversion of a frame took."""
    read, counts = Frame.read, []

    def counted(frame, columns, start, stop):
        counts.append(stop - start)
        return read(frame, columns, start, stop)

    monkeypatch.setattr(Frame, "read", counted)
    return counts


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_frames_columns_are_read_where_they_lie(library, columns, converted):
    given, y = columns
    if library is not pd.DataFrame:  # these pack flags into bits
        del given["flag"]
    result = polytorch.fit(library(given), y, 2)
    assert sum(converted) < ROWS / 50
    assert_fits_only(result, slice(None), np.column_stack([*given.values()]).astype(float), y)


def test_their_samples_compile_no_gradient_of_their_own(columns, converted, monkeypatch):
    monkeypatch.setattr("polytorch.kernels.cpu.runner._compiled", compiled := {})
    given, y = columns
    polytorch.fit(pd.DataFrame(given), y, 2)
    assert {inputs for kernel, _, _, inputs, *_ in compiled if kernel is gradient} == {np.dtype(np.int64)}


@pytest.mark.filterwarnings("ignore::polytorch.errors.ExtrapolationWarning")
def test_the_unrolled_loop_reads_them_too(columns, converted, monkeypatch):
    monkeypatch.setattr("polytorch.kernels.UNROLLED_ROWS", ROWS)
    given, y = columns
    given["float32"][::11] = np.nan
    x = np.column_stack([*given.values()]).astype(float)
    result = polytorch.fit(pd.DataFrame(given), y, 1, missing="drop", validation=0.25)
    assert sum(converted) < ROWS / 50
    assert_fits_only(result, ~np.isnan(x[:, 1]) & ~np.resize(_held_out(ROWS, 0.25, 0), ROWS), x, y)


@pytest.mark.parametrize(
    "form",
    [
        lambda given: pd.DataFrame(given).astype({"int32": "Int32"}),
        lambda given: pd.DataFrame(given).astype({"int32": np.int16}),
        lambda given: pd.DataFrame({name: values[::-1] for name, values in given.items()}, copy=False)[::-1],
        lambda given: pl.concat([pl.DataFrame(given)[:99], pl.DataFrame(given)[99:]], rechunk=False),
        lambda given: pa.concat_tables([pa.table(given)[:99], pa.table(given)[99:]]),
    ],
    ids=["nullable", "short", "backwards", "Polars in chunks", "Arrow in chunks"],
)
def test_other_frames_are_converted(form, columns):
    given, y = columns
    del given["flag"]
    assert_fits_only(polytorch.fit(form(given), y, 2), slice(None), np.column_stack([*given.values()]), y)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_dates_beside_them_are_converted_once(library, columns, converted):
    given, y = columns
    days = np.arange(ROWS) % 365
    frame = library(
        {"a": given["int32"], "day": np.datetime64("2024-01-01", "D") + days, "b": given["float64"]}
    )
    result = polytorch.fit(frame, y := y + days / 10, 2)
    assert ROWS <= sum(converted) < 1.02 * ROWS
    exact = polytorch.closed_form(np.column_stack([given["int32"], days, given["float64"]]), y, 2)
    assert result.rmse == pytest.approx(exact.rmse, rel=1e-9)


@pytest.mark.parametrize("target", [int, float])
def test_logarithms_are_still_taken(target, columns):
    given, y = columns[0], columns[1].astype(target)
    x = abs(np.column_stack([given["float64"], given["int64"]])) + 1
    result = polytorch.fit(pl.DataFrame({"a": x[:, 0], "b": x[:, 1].astype(int)}), y, 2, log="a")
    x[:, 0] = np.log(x[:, 0])
    assert result.rmse == pytest.approx(polytorch.closed_form(x, y, 2).rmse, rel=1e-9)


def test_gaps_are_found_in_a_frame_of_few_values(columns):
    given, y = columns
    frame = pd.DataFrame({name: given[name] for name in ("float64", "int64")})
    frame.loc[7_000, "float64"] = np.nan
    assert polytorch.fit(frame, y, 2, missing="drop").dropped_rows == 1


def test_a_few_rows_may_be_all_that_is_left():
    x, y = problems.make(problems.uniform, 0, ROWS, 2)
    y = np.column_stack([y, y**2])
    y[50:] = np.nan
    assert polytorch.fit(x, y, 3, missing="drop").rmse == pytest.approx(
        polytorch.closed_form(x[:50], y[:50], 3).rmse
    )


class Stream(Source):
    """Rows that are dear to read, and that count how often they have been."""

    missing, batch_rows, reads = "drop", 30_000, 0.0

    def __init__(self, x, y):
        self.rows, self.span = Rows(torch.from_numpy(x), torch.from_numpy(y)[:, None]), len(x)
        self.schema = Schema(numbered("x", x.shape[1]), numbered("y", 1), flat=True)

    def read(self, start, stop):
        self.reads += (stop - start) / self.span
        return self.rows[start:stop]


@pytest.mark.filterwarnings("ignore::polytorch.errors.ExtrapolationWarning")
@pytest.mark.parametrize(
    "gaps", [np.s_[:0], np.s_[7::13], np.s_[20_000:200_000]], ids=["none", "many", "long"]
)
def test_a_stream_is_checked_split_and_surveyed_in_one_read(gaps, monkeypatch):
    monkeypatch.setattr("polytorch.data.dataset.CACHE_BYTES", 0)
    x, y = problems.make(problems.uniform, 0, ROWS, 2)
    y[gaps] = np.nan
    result, held = (
        polytorch.fit(stream := Stream(x, y), degree=3, validation=0.2),
        np.resize(_held_out(ROWS, 0.2, 0), ROWS),
    )
    assert_fits_only(result, ~np.isnan(y) & ~held, x, y)
    assert result.dropped_rows == np.isnan(y).sum()
    assert result.validation_rmse**2 == pytest.approx(np.nanmean((result.predict(x) - y)[held] ** 2))
    assert stream.reads < result.passes + 1.2  # one more is for the errors on the held-out rows

    x[-9, 0] = np.inf
    with pytest.raises(InputError, match=f"row {ROWS - 9}: 'x0' is infinite"):
        polytorch.fit(stream, degree=3, validation=0.2)


def test_a_bad_value_ends_the_read_of_a_stream(monkeypatch):
    monkeypatch.setattr("polytorch.data.dataset.CACHE_BYTES", 0)
    x, y = problems.make(problems.uniform, 0, ROWS, 2)
    y[5] = np.inf
    with pytest.raises(InputError, match="row 5: 'y' is infinite"):
        polytorch.fit(stream := Stream(x, y), degree=3)
    assert stream.reads < 0.2


@pytest.mark.parametrize("cache_bytes", [0, 10**6])
def test_few_usable_rows_of_a_long_stream_are_sampled_in_full(monkeypatch, cache_bytes):
    monkeypatch.setattr("polytorch.data.dataset.CACHE_BYTES", cache_bytes)
    x, y = problems.make(problems.normal, 0, 600_000, 6)
    y[np.arange(len(y)) % 4_000 > 0] = np.nan
    result, expected = polytorch.fit(Stream(x, y), degree=3), polytorch.fit(x[::4_000], y[::4_000], 3)
    assert (result.converged, result.rank, result.dropped_rows) == (True, 84, 599_850)
    assert result.rmse == pytest.approx(expected.rmse)


def test_a_small_held_out_share_of_a_stream_is_watched_whole(monkeypatch):
    monkeypatch.setattr("polytorch.data.dataset.CACHE_BYTES", 0)
    result = polytorch.fit(Stream(*problems.make(problems.normal, 0, 600_000, 1)), degree=1, validation=0.001)
    assert result.history[-1]["validation_loss"] == pytest.approx(result.validation_rmse**2, rel=1e-4)
