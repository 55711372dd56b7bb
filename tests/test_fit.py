"""What `fit` takes, what it gives back, and what it refuses."""

import gc
import itertools
import multiprocessing
import re
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

import polytorch
from polytorch import ConvergenceWarning, InputError, RankWarning
from polytorch.fitting import fitting
from polytorch.host import CPU
from polytorch.solvers.exact import expected_seconds
from polytorch.threads import calculating, thread_count
from tests import problems


@pytest.fixture(scope="module")
def large():
    return problems.make(problems.uniform, 0, 150_000, 2)


def test_the_reported_gap_is_the_distance_from_the_closed_form(large):
    x, y = large
    result, exact = (
        polytorch.fit(x, y, degree=4, check=True, tolerance=1e-2),
        polytorch.closed_form(x, y, degree=4),
    )
    distance = np.linalg.norm(result.predict(x) - exact.predict(x)) / np.linalg.norm(y - exact.predict(x))
    assert 1e-7 < distance <= result.gap_estimate
    assert result.gap == pytest.approx(distance, rel=1e-6)
    assert result.history[-1]["gap"] == pytest.approx(distance, rel=0.2)
    assert polytorch.fit(x, y, degree=4).gap is None


def test_descent_starts_on_small_batches_and_grows_to_all_rows(large):
    result = polytorch.fit(*large, degree=4)
    sizes = [step["batch_rows"] for step in result.history]
    assert sizes == sorted(sizes)
    assert sizes[0] < result.rows / 4
    assert sizes.count(result.rows) >= 3
    assert result.history[-1]["passes"] == result.passes
    assert result.history[-1]["loss"] == pytest.approx(result.rmse**2)


def test_the_same_seed_gives_the_same_fit(large):
    first, again, other = (polytorch.fit(*large, degree=4, seed=seed) for seed in (5, 5, 6))
    assert first.coefficients() == again.coefficients() != other.coefficients()


def test_several_targets_equal_separate_fits(large):
    x, y = large
    targets = np.column_stack([y, 1e9 + 1e-3 * x[:, 0] * y, np.full(len(y), 7.0)])
    together = polytorch.fit(x, targets, degree=3)
    assert together.converged
    for column, values in enumerate(targets.T):
        alone = polytorch.closed_form(x, values, degree=3)
        assert together.rmse[column] == pytest.approx(alone.rmse, rel=1e-9)
        assert_allclose(
            together.predict(x[:50])[:, column], alone.predict(x[:50]), rtol=1e-15, atol=1e-5 * alone.rmse
        )


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        torch.tensor,
    ],
    ids=["fortran", "reversed", "strided", "tensor"],
)
def test_memory_layout_changes_nothing(large, form):
    x, y = large
    result = polytorch.fit(form(x), y, degree=3)
    assert result.coefficients() == pytest.approx(polytorch.fit(x, y, degree=3).coefficients(), abs=1e-7)
    assert isinstance(result.predict(form(x)), type(form(x)))


def test_the_data_are_neither_changed_nor_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = problems.make(problems.uniform, 1, 300, 1)
    before, references = (x.copy(), y.copy()), [weakref.ref(x), weakref.ref(y)]
    result = polytorch.fit(x, y, degree=3, check=True)
    assert_array_equal(x, before[0])
    assert_array_equal(y, before[1])
    del x, y
    gc.collect()
    assert result.converged
    assert [reference() for reference in references] == [None, None]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("rows", [1_000, 150_000])
def test_validation_rows_are_never_trained_on(rows):
    random = np.random.default_rng(2)
    x, y = np.sort(random.random(rows)), random.standard_normal(rows)
    result = polytorch.fit(x, y, degree=7, validation=0.25)
    assert result.validation_rows == pytest.approx(rows / 4, rel=0.01)
    assert result.rows + result.validation_rows == rows
    both = result.rows * result.rmse**2 + result.validation_rows * result.validation_rmse**2
    assert both == pytest.approx(((result.predict(x) - y) ** 2).sum(), rel=1e-9)
    assert both > rows * polytorch.fit(x, y, degree=7).rmse ** 2 * (1 + 1e-7)


def test_missing_and_weightless_rows_count_for_nothing(large):
    x, y = (values.copy() for values in large)
    weight = np.ones(len(y))
    x[::7, 1], y[1::7], weight[2::7], x[2::7] = np.nan, np.nan, 0, 1e30
    kept = np.arange(len(y)) % 7 > 2
    result = polytorch.fit(x, y, degree=3, sample_weight=weight, missing="drop")
    assert result.rows == kept.sum()
    assert result.dropped_rows == np.isnan(x.sum(1) + y).sum()
    assert result.coefficients() == pytest.approx(
        polytorch.closed_form(x[kept], y[kept], degree=3).coefficients(), abs=1e-6
    )


def test_fewer_rows_than_terms_interpolate():
    x, y = problems.make(problems.uniform, 3, 12, 3)
    with pytest.warns(RankWarning, match="rank 12 of 35.*too few rows"):
        assert_allclose(polytorch.fit(x, y, degree=4).predict(x), y, atol=1e-10)


@pytest.mark.parametrize("scaling", ["orthonormal", "standard", "none"])
@pytest.mark.parametrize("precondition", ["auto", "none"])
def test_scaling_and_preconditioning_change_only_the_path(large, scaling, precondition):
    result = polytorch.fit(*large, degree=3, scaling=scaling, precondition=precondition, check=True)
    assert result.gap <= result.gap_estimate <= 1e-6


@pytest.mark.parametrize("scaling", ["orthonormal", "none"])
def test_a_constant_target(scaling):
    result = polytorch.fit(np.linspace(1, 2, 50), np.full(50, 0.1), degree=3, scaling=scaling)
    assert result.predict([1.5]) == pytest.approx([0.1])


def test_float32_arithmetic_says_how_far_it_can_go(large):
    assert polytorch.fit(*large, degree=4, precision="float32", tolerance=1e-4, check=True).gap < 1e-4
    with pytest.warns(ConvergenceWarning, match="precision: auto"):
        result = polytorch.fit(*large, degree=4, precision="float32", tolerance=1e-8, check=True)
    assert result.gap <= result.gap_estimate < 1e-4


def test_a_fit_that_runs_out_of_epochs_warns(large):
    with pytest.warns(ConvergenceWarning, match="raise epochs"):
        result = polytorch.fit(*large, degree=4, epochs=2, check=True)
    assert not result.converged
    assert 1e-6 < result.gap <= result.gap_estimate


def test_a_costly_check_is_skipped_with_a_note(large, monkeypatch):
    monkeypatch.setattr("polytorch.training.CHECK_SECONDS", 0)
    result = polytorch.fit(*large, degree=2, check="auto")
    assert result.gap is None
    assert "check=true" in str(result)


@pytest.mark.parametrize(
    ("x", "y", "keywords", "message"),
    [
        ([], [], {}, "no rows"),
        ([1, np.nan], [1, 2], {}, "row 1: 'x' is NaN"),
        ([1, 2], [np.inf, 2], {"missing": "drop"}, "row 0: 'y' is infinite"),
        ([1, 1e200], [1, 2], {}, "past the limit"),
        ([1, 2, 3], [1, 2], {}, "3 rows.*2"),
        ([1, 2], [1, 2], {"degree": -1}, "degree.*-1"),
        ([1, 2], [1, 2], {"degree": 1.5}, "degree"),
        ([1, 2], [1, 2], {"degree": [1, 2]}, "2 limits.*1 inputs"),
        ([1, 2], [1, 2], {"degree": 0, "intercept": False}, "no term"),
        ([0, 0], [1, 2], {"intercept": False}, "no term"),
        ([1, 2], [1e-170, 2e-170], {}, "'y' varies by less than"),
        ([1, 2], [1, 2], {"degree": [-1]}, "degree.*greater than or equal to 0"),
        ([1, 2], [1, 2], {"weights": [1, 1]}, "did you mean 'sample_weight'"),
        ([1, 2], [1, 2], {"device": "gpu"}, "auto, cpu, cuda or cuda:N, not 'gpu'"),
        ([1, 2], [1, 2], {"optimiser": "sgd"}, "did you mean 'optimizer'"),
        ([1, 2], [1, 2], {"sample_weight": [1, -1]}, "row 1.*negative"),
        ([1, 2], [1, 2], {"sample_weight": [0, 0]}, "no rows are left"),
        ([np.nan], [1], {"missing": "drop"}, "no rows are left"),
        ([1], [1], {"validation": 0.5}, "no rows are left for training"),
        ([1, 2], [1, 2], {"device": "cuda:99"}, "cuda:99"),
        ([1, 2], [1, 2], {"optimizer": "sgd", "patience": 2}, "validation"),
        (np.zeros((3, 60)), [1, 2, 3], {"degree": 5}, "8,259,888 terms, past the limit"),
        (np.zeros((3, 3000)), [1, 2, 3], {"degree": 1}, "3,000 inputs"),
    ],
)
def test_bad_input_gets_one_line(x, y, keywords, message):
    with pytest.raises(InputError, match=message) as caught:
        polytorch.fit(x, y, **keywords)
    assert "\n" not in str(caught.value)


def test_a_closed_form_too_large_for_memory_is_refused():
    x = np.random.default_rng(0).random((13_000, 50))
    with pytest.raises(InputError, match=r"23,426 terms.*GB.*lower degree"):
        polytorch.closed_form(x, x[:, 0], degree=3)


def rmse_of(seed):
    return polytorch.fit(*problems.make(problems.uniform, seed, 120_000, 3), degree=4).rmse


def test_fits_run_from_several_threads_at_once():
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(rmse_of, range(3))) == pytest.approx(
            [rmse_of(seed) for seed in range(3)], rel=1e-10
        )


def test_libraries_have_one_thread_during_a_fit_and_their_own_count_after_it():
    def counts():
        own = re.findall(r"(?:omp|mkl)_get_max_threads\(\) : (\d+)", torch.__config__.parallel_info())
        return {
            *map(int, own),
            *(each["num_threads"] for each in threadpool_info() if "numpy" in each["filepath"]),
        }

    before = torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        with threadpool_limits(2, "blas"):
            with fitting():
                assert counts() == {1}
            with pytest.raises(InputError, match="NaN"):
                polytorch.fit([1, 2, np.nan], [1, 2, 3], degree=1)
            assert counts() == {2}
    finally:
        torch.set_num_threads(before)


def test_ctrl_c_leaves_no_library_on_one_thread():
    """It strikes at each call in turn, as the counts are lowered and restored."""

    def counts():
        return [thread_count(), torch.get_num_threads(), *(each["num_threads"] for each in threadpool_info())]

    def strike(frame, event, _):
        if frame.f_code.co_filename.endswith(("threads.py", "threadpoolctl.py")) and not next(calls):
            raise KeyboardInterrupt

    with threadpool_limits(2):
        before = counts()
        for at in range(2, 60):
            calls = itertools.count(-at)
            sys.settrace(strike)
            try:
                with suppress(KeyboardInterrupt), calculating():
                    pass
            finally:
                sys.settrace(None)
            assert counts() == before


def test_blas_gets_its_threads_back_from_whichever_fit_ends_last():
    def counts():
        return {each["num_threads"] for each in threadpool_info() if "numpy" in each["filepath"]}

    def limited():
        with threadpool_limits(1, "blas"):
            return counts()

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as other:
        with fitting():
            other.submit((later := fitting()).__enter__).result()
        assert counts() == {1}
        other.submit(later.__exit__, None, None, None).result()
        assert counts() == {2}
        assert limited() == {1}  # the other thread has not kept control


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_fits_run_in_a_worker_forked_after_a_fit():
    expected = rmse_of(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(rmse_of, [0]).get(timeout=30) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("settings", [{"loss": "huber"}, {"precision": "float32"}, {"optimizer": "adam"}])
def test_the_closed_form_blames_no_setting_of_descent(settings):
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, 200)
    y = x**2 + 0.1 * random.normal(size=200)
    with pytest.warns(polytorch.ConvergenceWarning, match="gap of 1e-06; use scaling: orthonormal"):
        polytorch.closed_form(2000 + 10 * x, y, 4, scaling="none", **settings)


def test_an_automatic_check_counts_hubers_many_solves(monkeypatch):
    x = np.linspace(0, 1, 200)
    monkeypatch.setattr("polytorch.training.CHECK_SECONDS", 2 * expected_seconds(200, 3, CPU, 0))
    assert polytorch.fit(x, np.cos(9 * x), 2, check="auto").gap < 1e-6
    assert polytorch.fit(x, np.cos(9 * x), 2, check="auto", loss="huber").gap is None
