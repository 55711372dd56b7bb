import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import polytorch
from polytorch.kernels.cpu.launch import NumbaKernels
from polytorch.kernels.cpu.narrow import NarrowKernels
from polytorch.kernels.reference import Kernels
from polytorch.kernels.rows import Rows
from polytorch.kernels.stripes import Stripes
from polytorch.kernels.terms import count_terms, plan_terms
from tests.contract import CASES, Case, check_kernels, check_stripes_and_fences, make_problem


@pytest.mark.parametrize("kernels", [Kernels, NumbaKernels])
@pytest.mark.parametrize("case", CASES)
def test_contract(kernels, case):
    check_kernels(kernels, CASES[case], "cpu")


@pytest.mark.parametrize("kernels", [Kernels, NumbaKernels, NarrowKernels])
@pytest.mark.parametrize(
    "case",
    [
        Case(70_031, (9,), 9, layout="strided"),
        Case(30_011, (2, 2), 2, whitened=True, offset=-5.0),
        Case(9_001, (2,) * 5, 2, targets=3, whitened=True, offset=1e3),
        Case(20_001, (3, 1, 3), 3, weighted=True, layout="columns", arithmetic=torch.float32),
    ],
)
def test_stripes_and_fences(kernels, case):
    check_stripes_and_fences(kernels, case)


@pytest.mark.parametrize("rows", [2**18, 10**6 + 1, 10**10])
@pytest.mark.parametrize("share", [0.12, 0.22, 0.25])
def test_stripes_keep_apart_and_within_their_share(rows, share):
    starts, length = stripes = Stripes.across(rows, share)
    assert (np.diff([-length, *starts, rows]) >= length).all()
    assert 0.8 * share < stripes.rows / rows <= share


@pytest.mark.parametrize(
    "case",
    [
        Case(3_031, (9,), 9),
        Case(3_031, (9,), 9, arithmetic=torch.float32),
        Case(3_031, (6,), 6, offset=3.0),
        Case(3_031, (17,), 17, offset=3.0),
        Case(3_031, (5,), 5, weighted=True, layout="strided", arithmetic=torch.float32, offset=3.0),
        Case(3_031, (5,), 5, weighted=True, layout="strided", arithmetic=torch.float32),
        Case(3_031, (2, 2, 2), 2, whitened=True, data=torch.float32, arithmetic=torch.float32),
        Case(3_031, (3, 1, 2), 3, interactions=2, weighted=True, layout="columns"),
        Case(3_031, (1,) * 5, 1, layout="strided", offset=1.7e9),
    ],
)
def test_the_unrolled_loop(monkeypatch, case):
    monkeypatch.setattr("polytorch.kernels.cpu.curves.STRIDED_CONDITION", 0 if case.offset else 1e3)
    monkeypatch.setattr("polytorch.kernels.cpu.narrow.MOST_TERMS", 30)
    monkeypatch.setattr("polytorch.kernels.cpu.tiles.gradient", None)
    check_kernels(NarrowKernels, case, "cpu")


def test_any_plan_of_terms_is_laid_out_in_full():
    random = np.random.default_rng(0)
    for _ in range(60):
        inputs, degree = int(random.integers(1, 13)), int(random.integers(1, 5))
        limits = random.choice([0, 1, degree, degree], inputs).tolist()
        limits[random.integers(inputs)] = degree
        interactions = random.choice([None, None, 1, 2, 3])
        case = Case(70, tuple(limits), degree, targets=2, interactions=interactions)
        check_kernels(NumbaKernels, case, "cpu")


@pytest.mark.parametrize(("spread", "newtons_form"), [(0.3, False), (2.5, True)])
def test_a_skewed_curve_is_unrolled_with_no_loss_of_digits(monkeypatch, spread, newtons_form):
    x = torch.from_numpy(np.random.default_rng(0).lognormal(0, spread, (3_031, 1)))
    basis = polytorch.Polynomial(1, 17).fit_scaling(x, x.sin()).basis(x.device)
    assert basis.scales.coupling.any() != newtons_form
    monkeypatch.setattr("polytorch.kernels.cpu.tiles.gradient", None)
    rows, weights = Rows(x, x[:, :0]), torch.ones(18, 1, dtype=torch.float64)
    unrolled, plain = (kernels(basis).gradient(rows, weights) for kernels in (NarrowKernels, Kernels))
    assert (unrolled - plain).abs().max() < 1e-11 * len(x)


def test_many_chunks_give_the_same_sums_on_any_number_of_threads():
    case = Case(100_003, (3, 3, 3), 3, weighted=True)
    check_kernels(NumbaKernels, case, "cpu")
    basis, rows, weights, _ = make_problem(case, "cpu")
    threads, sums = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            sums.append(NumbaKernels(basis).gradient(rows, weights))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*sums)


@pytest.mark.parametrize(
    ("limits", "degree", "interactions"),
    [((0,), 0, None), ((3, 3, 3), 3, None), ((1, 4, 0, 2), 4, None), ((4, 4, 4, 4), 4, 2), ((3, 1, 3), 3, 1)],
)
def test_the_plan_lists_each_allowed_term_once_by_degree(limits, degree, interactions):
    allowed = [
        powers
        for powers in itertools.product(*(range(limit + 1) for limit in limits))
        if sum(powers) <= degree and sum(map(bool, powers)) <= (interactions or degree)
    ]
    planned = [tuple(powers) for powers in plan_terms(limits, degree, interactions).powers.tolist()]
    assert planned == sorted(allowed, key=lambda powers: (sum(powers), [-power for power in powers]))
    assert count_terms(limits, degree, interactions) == len(allowed)


def test_a_small_fit_loads_no_compiler_and_no_other_heavy_library():
    program = (
        "import sys, numpy as np, polytorch\n"
        "x = np.random.default_rng(0).random((9_000, 4))\n"
        "print(polytorch.fit(x, np.sin(x.sum(1)), degree=4).predict(x[:2]).shape)\n"
        "print({'numba', 'scipy', 'matplotlib', 'duckdb', 'tensorboard', 'rich'} & set(sys.modules))"
    )
    output = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert output.splitlines() == ["(2,)", "set()"]


def test_a_later_process_takes_every_kernel_from_the_cache_without_numbas_library():
    program = (
        "import sys, numpy as np, polytorch\n"
        "x = np.random.default_rng(0).random((2_000_000, 1))\n"
        "for rows, degree in (2_000_000, 10), (100_000, 20):\n"
        "    result = polytorch.fit(x[:rows], np.abs(x[:rows] - 0.3), degree=degree)\n"
        "    print(result.backend, result.predict(x[:rows]).sum())\n"
        "print('numba.np.linalg' in sys.modules)"
    )
    first, later = (
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
        for _ in "12"
    )
    assert later.stdout.startswith("numba")
    assert later.stdout.splitlines() == [*first.stdout.splitlines()[:2], "False"]
    assert not later.stderr


def test_a_cached_kernel_under_anothers_name_is_not_run(tmp_path):
    program = (
        "import torch\n"
        "from polytorch.kernels.cpu.launch import NumbaKernels\n"
        "from polytorch.kernels.rows import Rows\n"
        "for dtype in torch.float32, torch.float64:\n"
        "    x = torch.arange(500, dtype=dtype)[:, None]\n"
        "    assert NumbaKernels.summarise(Rows(x, x))[1].tolist() == [499, 499]"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    first, second = sorted(tmp_path.rglob("scans.summarise*.nbc"))
    second.write_bytes(first.read_bytes())
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
