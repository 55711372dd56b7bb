"""What every kernel back end must do, checked against the definition in extended precision."""

from typing import NamedTuple

import numpy as np
import torch

from polytorch.kernels.basis import Basis, Scales
from polytorch.kernels.fence import Fence
from polytorch.kernels.rows import Rows
from polytorch.kernels.stripes import Stripes
from polytorch.kernels.terms import plan_terms


class Case(NamedTuple):
    rows: int
    limits: tuple[int, ...]
    degree: int
    targets: int = 1
    interactions: int | None = None
    weighted: bool = False
    huber: bool = False
    whitened: bool = False
    data: torch.dtype = torch.float64
    arithmetic: torch.dtype = torch.float64
    layout: str = "rows"
    offset: float = 0.0


CASES = {
    "constant": Case(131, (0,), 0),
    "one row": Case(1, (3,), 3),
    "curve": Case(1031, (10,), 10),
    "timestamps in float32 arithmetic": Case(517, (3,), 3, arithmetic=torch.float32, offset=1.7e9),
    "surface": Case(389, (3,) * 8, 3, whitened=True),
    "weights, targets and huber": Case(
        257, (4,) * 3, 4, targets=3, weighted=True, huber=True, layout="columns"
    ),
    "left-out powers": Case(300, (0, 1, 4, 2, 0), 4, layout="strided"),
    "additive": Case(129, (3,) * 7, 3, interactions=1),
    "pairs": Case(200, (4,) * 5, 4, interactions=2, targets=2),
    "many inputs": Case(140, (1,) * 45, 1, whitened=True),
    "many rows": Case(1100, (3, 1, 3, 2), 3, interactions=2, whitened=True),
    "wide": Case(135, (4,) * 7, 4),
    "two packed columns": Case(300, (3, 3), 3, targets=2, data=torch.float32),
    "three packed columns": Case(300, (2, 2, 2), 2, arithmetic=torch.float32),
    "float32": Case(640, (3,) * 4, 3, weighted=True, data=torch.float32, arithmetic=torch.float32),
}


def make_problem(case, device):
    random = np.random.default_rng(case.rows)
    inputs, highest = len(case.limits), max(case.limits)

    def uniform(low, high, *shape):
        return torch.from_numpy(random.uniform(low, high, shape)).to(device)

    def laid_out(values):
        values = values.to(case.data)
        if case.layout == "columns":
            return values.T.contiguous().T
        if case.layout == "strided":
            return values.repeat_interleave(3, 0).repeat_interleave(2, 1)[::3, ::2]
        return values

    gain = uniform(0.5, 1.5, highest + 1, inputs)
    gain[0] = 1
    mixing = uniform(-0.2, 0.2, inputs, inputs).tril(-1) + uniform(0.8, 1.2, inputs).diag()
    scales = Scales(
        uniform(-0.2, 0.2, inputs) + case.offset,
        uniform(0.5, 1.5, inputs),
        mixing if case.whitened else mixing[:0, :0],
        uniform(-0.2, 0.2, highest, inputs),
        uniform(0.1, 0.4, highest, inputs),
        gain,
        uniform(-1, 1, case.targets) + case.offset,
        uniform(0.5, 2, case.targets),
    )
    basis = Basis(plan_terms(case.limits, case.degree, case.interactions), scales)
    rows = Rows(
        laid_out(uniform(-1, 1, case.rows, inputs) + case.offset),
        laid_out(uniform(-3, 3, case.rows, case.targets) + case.offset),
        uniform(0.1, 2, case.rows) if case.weighted else None,
    )
    huber = uniform(0.5, 1, case.targets) if case.huber else None
    return basis, rows, uniform(-1, 1, len(basis.terms), case.targets), huber


def wide(tensor):
    return tensor.cpu().numpy().astype(np.longdouble)


def design_by_definition(basis, x):
    center, scale, mixing, shift, coupling, gain = map(wide, basis.scales[:6])
    u = (wide(x) - center) * scale
    u = u @ mixing.T if mixing.size else u
    monic = [np.zeros_like(u), np.ones_like(u)]
    for a, b in zip(shift, coupling, strict=True):
        monic.append((u - a) * monic[-1] - b * monic[-2])
    design = np.ones((len(u), len(basis.terms)), np.longdouble)
    for term, powers in enumerate(basis.terms.powers):
        for column, power in enumerate(powers):
            design[:, term] *= gain[power, column] * monic[power + 1][:, column]
    return design


def check_kernels(kernels_class, case, device):
    basis, rows, weights, huber = make_problem(case, torch.device(device))
    kernels = kernels_class(basis)

    def close(
        actual, expected, dtype=torch.float64, tolerance=1e-13 if case.arithmetic == torch.float64 else 1e-5
    ):
        assert actual.dtype == dtype
        assert actual.device == rows.x.device
        assert actual.shape == expected.shape
        assert np.abs(wide(actual) - expected).max() <= tolerance * np.abs(expected).max()

    design, weight = design_by_definition(basis, rows.x), wide(rows.weights())[:, None]
    predictions = design @ wide(weights)
    close(kernels.evaluate(rows.x, weights, case.arithmetic), predictions)
    close(kernels.design(rows, case.arithmetic), (design * np.sqrt(weight)).T, case.arithmetic)

    close(kernels.square_sums(rows.x, weights), (predictions**2).sum(1))
    change = kernels.gradient(rows.untargeted(), weights, case.arithmetic)
    close(change[:-1], design.T @ (weight * predictions))
    close(change[-1], (weight * predictions**2).sum(0))

    residual = predictions - (wide(rows.y) - wide(basis.scales.target_center)) / wide(
        basis.scales.target_scale
    )
    limit = np.inf if huber is None else wide(huber)
    inside = np.minimum(abs(residual), limit)
    sums = kernels.gradient(rows, weights, case.arithmetic, huber)
    close(sums[:-1], design.T @ (weight * np.sign(residual) * inside))
    close(sums[-1], (weight * inside * (2 * abs(residual) - inside)).sum(0))
    assert torch.equal(sums, kernels.gradient(rows, weights, case.arithmetic, huber))

    x = np.hstack([wide(rows.x), wide(rows.y)])
    pivot = x[weight.argmax()]
    offsets = x - pivot
    summary = kernels.summarise(rows)
    close(summary[:2], np.array([x.min(0), x.max(0)]), tolerance=0)
    close(summary[4], pivot, tolerance=0)
    close(summary[2:4], np.array([(weight * offsets).sum(0), (weight * offsets**2).sum(0)]), tolerance=1e-13)
    for bad in (torch.nan, torch.inf):
        spoilt = rows.x.clone()
        spoilt[-1, -1] = bad
        with np.errstate(invalid="ignore"):  # Triton's interpreter computes with NumPy
            assert not kernels.summarise(Rows(spoilt, rows.y[:, :0], rows.weight))[2, -1].isfinite()


def check_stripes_and_fences(kernels_class, case):
    basis, rows, weights, _ = make_problem(case, "cpu")
    kernels, x, y = kernels_class(basis), wide(rows.x), wide(rows.y)
    scaled = (y - wide(basis.scales.target_center)) / wide(basis.scales.target_scale)
    columns = np.hstack([design_by_definition(basis, rows.x), scaled])

    box = np.array([[-0.9], [0.8]]) + case.offset + np.zeros(x.shape[1])
    stripes, striped = Stripes(np.array([5, 300, case.rows - 256]), 256), np.zeros(case.rows)
    striped[5:261] = striped[300:556] = striped[-256:] = 1
    for choice, chosen in [((), 1), ((stripes, box), striped * ((x >= box[0]) & (x <= box[1])).all(1))]:
        expected = (columns.T * wide(rows.weights()) * chosen) @ columns
        error = wide(kernels.products(rows, case.arithmetic, *choice)) - expected
        assert np.abs(error).max() <= 50 * torch.finfo(case.arithmetic).eps * expected.max()

    if not case.weighted:
        sums, extent = kernels.gradient_and_extent(rows, weights)
        assert torch.equal(sums, kernels.gradient(rows, weights))
        assert np.array_equal(extent[:2], [x.min(0), x.max(0)])
        assert np.allclose(extent[2:], [y.mean(0), y.std(0)], rtol=1e-12, atol=0)

    rows.x[-1, 0] = torch.nan
    level, free = float(x[:, 0].max()), [np.empty((2, 0))] * (x.shape[1] - 1)
    fence = Fence.of([np.array([[box[0, 0], level], [box[1, 0], level]]), *free])
    first = wide(rows.x)[:, 0]
    inside = ((first >= box[0, 0]) & (first <= box[1, 0])) | (first == level)
    assert np.array_equal(kernels.outside(rows.x, fence), np.flatnonzero(~inside))
