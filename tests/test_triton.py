"""The Triton kernels without a GPU: their values under the interpreter, and compilation for real cards."""

import os
import re
import subprocess
import sys
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from polytorch.kernels.cuda.layout import INNER, OUTER, Powers, cut_blocks
from polytorch.kernels.terms import plan_terms
from tests.contract import Case, make_problem

triton = pytest.importorskip("triton")

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227}  # the most that one program may have, by architecture
FLOAT32 = {"data": torch.float32, "arithmetic": torch.float32}
EVERYTHING = {"weighted": True, "huber": True, "whitened": True, "targets": 2}
SHAPES = {
    "curve": Case(64, (10,), 10, data=torch.float32),
    "curve with everything": Case(64, (2, 2), 2, **EVERYTHING, **FLOAT32),
    "groups": Case(64, (7,) * 3, 7, **EVERYTHING),
    "wide": Case(64, (5,) * 10, 5),
    "wide with everything": Case(64, (2,) * 20, 2, **EVERYTHING, **FLOAT32),
}


def test_kernels_under_the_interpreter():
    # Triton reads the variable when it is imported, and cannot compile once it has.
    finished = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/triton_interpreted.py"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr


def compile_for(architecture, case, monkeypatch):
    """Every kernel that this case launches, specialised just as a launch on that card would."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    from polytorch.kernels.cuda.launch import TritonKernels

    card = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda _device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    run, compiled = JITFunction.run, []

    def compile_only(kernel, *arguments, warmup, **options):
        compiled.append(run(kernel, *arguments, warmup=True, **options))

    monkeypatch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=card))
    monkeypatch.setattr(JITFunction, "run", compile_only)
    basis, rows, weights, huber = make_problem(case, "cpu")
    kernels = TritonKernels(basis)
    kernels.summarise(rows)
    kernels.evaluate(rows.x, weights, case.arithmetic)
    kernels.gradient(rows, weights, case.arithmetic, huber)
    return compiled


# Every shape for the usual card and for one with the least shared memory; the others differ in `tl.dot`.
@pytest.mark.parametrize(("architecture", "shape"), [*product((86, 90), SHAPES), (80, "wide"), (89, "wide")])
def test_kernels_compile(architecture, shape, monkeypatch):
    compiled = compile_for(architecture, SHAPES[shape], monkeypatch)
    assert {"summarise", "predict", "accumulate"} <= {kernel.name for kernel in compiled}
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= 1024 * SHARED_KIB[architecture]
        assert not re.search(r"\.tf32|\b(atom|red)\.(global|shared)", kernel.asm["ptx"])
        if shape == "wide" and architecture in (80, 90) and kernel.name in ("predict", "accumulate"):
            assert re.search(r"mma\.sync\S+\.f64", kernel.asm["ptx"])


@pytest.mark.parametrize("shape", ["curve", "wide"])
def test_nothing_spills_from_the_registers_on_sm_90(shape, monkeypatch, tmp_path):
    for kernel in compile_for(90, SHAPES[shape], monkeypatch):
        (binary := tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
        assert " STACK:0 " in usage


@pytest.mark.parametrize(
    "plan", [((5,) * 10, 5), ((100, 100), 100), ((2,) * 440, 2), ((3,) * 2000, 3, 1), ((0, 7, 1, 0, 3), 7, 2)]
)
def test_blocks_hold_every_term_once(plan):
    terms = plan_terms(*plan)
    blocks, pure = cut_blocks(terms), list(Powers.of(terms).slots())
    table = pure + [sum((pure[slot] for slot in column), ()) for column in blocks.products.T.tolist()]
    block, inner, outer = np.unravel_index(blocks.cells, (len(blocks.inner), INNER, OUTER))
    slots = np.hstack([blocks.inner[block, :, inner], blocks.outer[block, :, outer]]).tolist()
    assert [tuple(sorted(sum((table[slot] for slot in four), ()))) for four in slots] == terms.factors
