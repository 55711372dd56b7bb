"""Fits on a GPU. Tests marked `cuda` need a card; those that take `gpu` also run on a pretended one."""

import sys
from collections import Counter

import numpy as np
import pytest
import torch

import polytorch
from polytorch import kernels
from polytorch.data import transfer
from polytorch.errors import InputError, PolytorchWarning
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows
from tests import problems
from tests.contract import CASES, Case, check_kernels, make_problem
from tests.pretend_gpu import GPU, pretend_gpu

LARGE_CASES = {
    "long curve": Case(300_001, (10,), 10, data=torch.float32),
    "long surface": Case(20_011, (3,) * 8, 3, weighted=True, targets=2),
    "staircase": Case(3_001, (5,) * 10, 5, whitened=True, huber=True, targets=2),
    "staircase in float32": Case(3_001, (4,) * 8, 4, arithmetic=torch.float32),
    "many whitened inputs": Case(333, (1,) * 70, 1, whitened=True),
}


@pytest.fixture(params=["pretended", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request):
    if request.param == "real":
        yield
    else:
        with pretend_gpu():
            yield


@pytest.fixture
def pretended():
    with pretend_gpu() as gpu:
        yield gpu


@pytest.fixture
def triton_kernels():
    return pytest.importorskip("polytorch.kernels.cuda.launch").TritonKernels


def make_rows(inputs=3, shared=0.0, rows=60_000):
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (rows, inputs)) + shared * random.normal(size=(rows, 1))
    return x, np.sin(x.sum(1)) + 0.1 * random.normal(size=rows)


def gap_between(result, exact, x, y):
    optimal = exact.predict(x)
    return np.linalg.norm(result.predict(x) - optimal) / np.linalg.norm(y - optimal)


@pytest.mark.cuda
@pytest.mark.parametrize("name", CASES | LARGE_CASES)
def test_contract(name, triton_kernels):
    check_kernels(triton_kernels, (CASES | LARGE_CASES)[name], "cuda")


@pytest.mark.cuda
@pytest.mark.parametrize(("inputs", "degree"), [(1, 3), (8, 3), (64, 1)])
def test_past_2_to_the_31_elements(inputs, degree, triton_kernels):
    if torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() < 24 * 2**30:
        pytest.skip("needs 24 GB on the GPU")
    case = Case(1009, (degree,) * inputs, degree, data=torch.float32)
    basis, rows, weights, _ = make_problem(case, GPU)
    copies = 2**31 // rows.x.numel() + 2
    tiled = rows.map(lambda values: values.repeat(copies, 1))
    tiled.x[-len(rows) :] *= 3  # so that an offset that wraps around would read other values
    last, reference = tiled[-len(rows) :], Kernels(basis)

    expected = (copies - 1) * reference.gradient(rows, weights) + reference.gradient(last, weights)
    error = triton_kernels(basis).gradient(tiled, weights) - expected
    assert error.abs().max() < 1e-11 * expected.abs().max()
    assert triton_kernels.summarise(tiled.untargeted())[1].equal(last.x.amax(0).double())
    if inputs > 1:
        predictions = triton_kernels(basis).evaluate(tiled.x, weights)
        torch.testing.assert_close(predictions[-len(rows) :], reference.evaluate(last.x, weights))


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("name", ["curve", "surface", "wide"])
def test_kernels_never_wait_for_the_host(name, triton_kernels):
    basis, rows, weights, _ = make_problem(CASES[name], GPU)
    backend = triton_kernels(basis)
    torch.cuda.set_sync_debug_mode("error")
    try:
        sums = backend.gradient(Rows(rows.x, backend.evaluate(rows.x, weights)), weights)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sums.isfinite().all()


@pytest.mark.cuda
@pytest.mark.parametrize(("inputs", "degree", "shared"), [(1, 10, 0), (8, 3, 0), (8, 3, 1), (10, 5, 0)])
def test_triton_fits_reach_the_closed_form_and_repeat(inputs, degree, shared):
    x, y = (torch.from_numpy(each).cuda() for each in make_rows(inputs, shared, 500_000))
    result = polytorch.fit(x, y, degree, check=True)
    assert (result.backend, result.converged) == ("triton", True)
    assert result.gap < 1e-6
    assert polytorch.fit(x, y, degree).predict(x).equal(result.predict(x))


@pytest.mark.parametrize(
    ("shared", "settings"),
    [
        (0, {}),
        (3, {"check": True, "inference": True}),
        (0, {"validation": 0.2, "l2": 1e-3, "intercept": False}),
        (0, {"loss": "huber"}),
        (0, {"sample_weight": np.arange(60_000) % 3}),
    ],
    ids=["plain", "correlated", "held out and penalised", "huber", "weighted"],
)
def test_a_fit_agrees_with_the_cpu(shared, settings, gpu):
    x, y = make_rows(shared=shared)
    result, expected = (polytorch.fit(x, y, 3, device=device, **settings) for device in ("cuda", "cpu"))
    assert (result.device, result.converged) == ("cuda:0", True)
    used = np.flatnonzero(np.all((x >= result.input_low) & (x <= result.input_high), axis=1))
    assert gap_between(result, expected, x[used], y[used]) < 2e-6
    assert torch.from_numpy(x[used]).cuda().device == result.predict(torch.from_numpy(x[used]).cuda()).device


@pytest.mark.parametrize("optimizer", ["conjugate", "adam"])
def test_rows_that_do_not_fit_are_streamed(optimizer, gpu, monkeypatch):
    monkeypatch.setattr(transfer, "_room_for", lambda *_: None)
    monkeypatch.setattr("polytorch.data.dataset.BATCH_BYTES", 2**17)
    x, y = make_rows()
    settings = {"batch_size": 512, "epochs": 5} if optimizer == "adam" else {}
    result = polytorch.fit(np.asfortranarray(x), y, 3, device="cuda", optimizer=optimizer, **settings)
    assert (
        gap_between(result, polytorch.closed_form(x, y, 3, device="cpu"), x, y) < result.settings.target_gap
    )


@pytest.mark.filterwarnings("ignore::polytorch.errors.ConvergenceWarning")
@pytest.mark.parametrize(
    "settings",
    [{"optimizer": "sgd", "intercept": False}, {"optimizer": "adam", "loss": "huber", "l2": 1e-3}],
    ids=["sgd", "adam"],
)
def test_replayed_steps_equal_plain_ones(settings, gpu, monkeypatch):
    x, y = make_rows(shared=1)
    settings = settings | {"device": "cuda", "batch_size": 4096, "epochs": 3, "tolerance": 1e-9}
    replayed = polytorch.fit(x, y, 3, **settings)
    monkeypatch.setattr("polytorch.solvers.minibatch.Replayed", lambda step: step)
    plain = polytorch.fit(x, y, 3, **settings)
    np.testing.assert_allclose(*([step["loss"] for step in each.history] for each in (replayed, plain)), 1e-9)
    np.testing.assert_allclose(replayed.predict(x), plain.predict(x), atol=1e-9)


@pytest.mark.parametrize(
    ("kind", "rows", "degree"),
    [(problems.normal, 20_000, 1), (problems.marked, 20_000, 10), (problems.switching, 150_000, 8)],
)
def test_lines_and_clustered_curves(kind, rows, degree, gpu):
    x, y = problems.make(kind, 1, rows, 1)
    result = polytorch.fit(x, y, degree, device="cuda")
    assert gap_between(result, polytorch.closed_form(x, y, degree, device="cpu"), x, y) < 1e-6
    assert result.converged


@pytest.mark.filterwarnings("ignore::polytorch.errors.ConvergenceWarning")
def test_every_whole_batch_but_the_first_is_replayed(pretended):
    polytorch.fit(*make_rows(), 3, device="cuda", optimizer="adam", batch_size=4096, epochs=2, tolerance=1e-9)
    assert pretended.replays == 2 * (60_000 // 4096) - 1


@pytest.mark.parametrize("room", [True, False])
def test_host_rows_are_copied_once_if_they_fit(room, pretended):
    x, y = make_rows()
    pretended.free_bytes = 2**36 if room else 2**20
    polytorch.fit(x, y, 3, device="cuda")
    copies = pretended.uploaded_bytes / (x.nbytes + y.nbytes)
    assert 1 <= copies < 1.5 if room else copies > 3


@pytest.mark.filterwarnings("ignore::polytorch.errors.ConvergenceWarning")
def test_the_host_waits_once_per_pass(pretended):
    x, y = (torch.from_numpy(each).cuda() for each in make_rows(shared=1))
    totals = []
    for epochs in (1, 3):
        pretended.waits = Counter()
        polytorch.fit(x, y, 3, epochs=epochs, tolerance=1e-12, inference=False)
        totals.append(pretended.waits.total())
    assert totals[1] - totals[0] == 2


def test_small_problems_stay_on_the_cpu(pretended):
    assert polytorch.fit(*make_rows(), 3).device == "cpu"


@pytest.mark.parametrize("solve", [polytorch.fit, polytorch.closed_form])
def test_running_out_of_memory_is_explained(solve, pretended, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Kernels, "summarise", exhausted)
    with pytest.raises(InputError, match=r"GPU ran out of memory.*device: cpu"):
        solve(*make_rows(), 3, device="cuda")


def test_without_triton_the_reference_runs_and_says_so(pretended, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(kernels, "_triton_obstacle", kernels._triton_obstacle.__wrapped__)
    monkeypatch.setattr(kernels, "SMALL_ROWS", 0)
    with pytest.warns(PolytorchWarning, match="not installed") as caught:
        result = polytorch.fit(*make_rows(), 3, device="cuda")
    assert (len(caught), result.backend, result.converged) == (1, "torch", True)


def test_the_pretended_gpu_enforces_the_rules(pretended):
    there = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="mixes"):
        there + torch.ones(3)
    with pytest.raises(TypeError, match="cannot become an array"):
        (2 * there)[1:].numpy()
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(3, device="cuda", generator=torch.Generator())
