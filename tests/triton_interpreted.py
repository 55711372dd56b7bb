"""The Triton kernels under Triton's interpreter. test_triton.py runs this file in a process of its own."""

import numpy as np
import pytest
import torch
import triton.language as tl

import polytorch
from polytorch.kernels.cuda import launch, staircase, streaming
from polytorch.kernels.cuda.launch import TritonKernels
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows
from tests.contract import CASES, Case, check_kernels, make_problem

STAIRCASE_CASES = ["weights, targets and huber", "left-out powers", "additive", "pairs", "float32", "one row"]


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """So that a program loops over several tiles, as it does on large data."""
    monkeypatch.setattr("polytorch.kernels.cuda.method.PROGRAMS", 4)
    monkeypatch.setattr(staircase, "PROGRAMS", 4)


@pytest.fixture(params=["streaming", "groups", "staircase"])
def method(request, monkeypatch):
    if request.param == "groups":
        for name, size in (("HELD", 0), ("FUSED", 0), ("GROUP", 32)):
            monkeypatch.setattr(streaming, f"{name}_BYTES", size)
    if request.param == "staircase":
        monkeypatch.setattr(launch, "STREAMED_TERMS", 0)
    return staircase.Staircase if request.param == "staircase" else streaming.Streaming


@pytest.mark.parametrize("name", CASES)
def test_contract(name):
    case = CASES[name]
    # The interpreter pays for each pair of whitened inputs.
    check_kernels(TritonKernels, case._replace(limits=case.limits[:12]), "cpu")


@pytest.mark.parametrize("method", ["staircase"], indirect=True)
@pytest.mark.parametrize("name", STAIRCASE_CASES)
def test_contract_on_the_staircase(name, method):
    check_kernels(TritonKernels, CASES[name], "cpu")


@pytest.mark.parametrize(
    "case",
    [
        Case(70, (40,), 40),
        Case(33, (1,) * 70, 1, whitened=True),
        Case(33, (2,) * 35, 2, layout="columns"),
        Case(5, (0, 0), 3),
    ],
    ids=["high degree", "many whitened inputs", "many inputs", "constant inputs"],
)
def test_rare_shapes(case, monkeypatch):
    monkeypatch.setattr(staircase, "PROGRAMS", 4096)
    check_kernels(TritonKernels, case, "cpu")


def test_chunks_shrink_when_memory_runs_out(method, monkeypatch):
    monkeypatch.setattr(launch, "LEAST_SCRATCH_BYTES", 1)
    accumulate, sizes = method.accumulate, []

    def cramped(self, rows, *arguments):
        if len(rows) > 128:
            raise torch.OutOfMemoryError
        sizes.append(len(rows))
        return accumulate(self, rows, *arguments)

    monkeypatch.setattr(method, "accumulate", cramped)
    monkeypatch.setattr(launch, "SCRATCH_BYTES", 2**20)
    monkeypatch.setattr(streaming, "LONGEST_SPAN", 128)
    basis, rows, weights, _ = make_problem(Case(150, (2, 2), 2), "cpu")
    kernels, reference = TritonKernels(basis), Kernels(basis)
    torch.testing.assert_close(kernels.gradient(rows, weights), reference.gradient(rows, weights))
    torch.testing.assert_close(kernels.evaluate(rows.x, weights), reference.evaluate(rows.x, weights))
    assert len(sizes) > 1


def test_no_rows_and_missing_values(method):
    basis, rows, weights, huber = make_problem(Case(9, (2, 0, 2), 2, huber=True), "cpu")
    kernels = TritonKernels(basis)
    assert kernels.evaluate(rows.x[:0], weights).shape == (0, 1)
    assert not kernels.gradient(rows[:0], weights).any()
    rows.x[3, 2] = torch.nan
    assert kernels.evaluate(rows.x, weights).isnan().nonzero().tolist() == [[3, 0]]
    assert kernels.gradient(rows, weights, huber=huber).isnan().all()


def test_offsets_past_32_bits(method, tmp_path):
    basis, rows, weights, _ = make_problem(Case(3, (2,) * 3, 2, data=torch.float32), "cpu")
    step = 2**30 + 8  # the file is sparse: only the pages that are written take any room
    room = torch.from_numpy(np.memmap(tmp_path / "x", np.float32, "w+", shape=2 * step + 3))
    kernels, expected = TritonKernels(basis), Kernels(basis).gradient(rows, weights)
    for strides in ((step, 1), (1, step)):
        x = room.as_strided((3, 3), strides).copy_(rows.x)
        torch.testing.assert_close(kernels.gradient(Rows(x, rows.y), weights), expected)
        assert kernels.summarise(Rows(x, x[:, :0]))[1].tolist() == rows.x.amax(0).tolist()


def test_a_whole_fit_reaches_least_squares(monkeypatch):
    monkeypatch.setattr("polytorch.job.choose_kernels", lambda *_: TritonKernels)
    monkeypatch.setattr(streaming, "LANES", tl.constexpr(1024))  # the interpreter pays per tile, not per row
    random = np.random.default_rng(0)
    x = random.normal(size=(12_000, 2)) @ [[1.0, 0.9], [0.0, 0.3]] + 50
    y = np.sin(x[:, 0]) * x[:, 1] + random.normal(size=len(x))
    result = polytorch.fit(x, y, degree=3)

    u, v = (x - 50).T
    design = np.stack([u**i * v**j for i in range(4) for j in range(4 - i)], axis=1)
    optimal = design @ np.linalg.lstsq(design, y)[0]
    assert (result.backend, result.converged) == ("triton", True)
    assert result.preconditioner_rows < len(x)
    assert np.linalg.norm(result.predict(x) - optimal) < 1e-6 * np.linalg.norm(y - optimal)
