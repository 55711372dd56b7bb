"""Other ways to fit a polynomial, each at its best, for comparisons and benchmarks."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
lazy from sklearn.linear_model import LinearRegression, Ridge
lazy from sklearn.pipeline import make_pipeline
lazy from sklearn.preprocessing import PolynomialFeatures

from polytorch.host import Array

Predict = Callable[[Array], Array]

ADAM_EPOCHS, ADAM_BATCH_ROWS = 10, 1024


@dataclass(frozen=True)
class Peer:
    fit: Callable[[Array, Array, int], Predict]
    """From x (rows, inputs), y (rows,) and the degree to a function that predicts."""
    copies: int
    """How many design matrices it holds at once."""
    library: str = "numpy"

    def available(self) -> bool:
        return find_spec(self.library) is not None

    def bytes_needed(self, rows: int, inputs: int, degree: int) -> int:
        terms = math.comb(inputs + degree, degree)
        return 8 * terms * (self.copies * rows + 4 * terms)


def monomials(x: Array, degree: int) -> Array:
    """(terms, rows): every product of powers."""
    out = np.empty((math.comb(x.shape[1] + degree, degree), len(x)))
    fill_monomials(out, x, degree)
    return out


def fill_monomials(out: Any, x: Any, degree: int, multiply: Callable[..., Any] = np.multiply) -> None:
    """Into the first rows of `out`, at one multiplication per value. Tensors need `torch.mul`."""
    inputs = x.shape[1]
    out[0] = 1
    if degree:
        out[1 : inputs + 1] = x.T
    starts, stop = list(range(1, inputs + 1)), inputs + 1
    for _ in range(degree - 1):
        end = stop
        for column, start in enumerate(starts):
            starts[column], stop = stop, stop + end - start
            multiply(out[start:end], out[1 + column], out=out[starts[column] : stop])


def _predictor(weights: Array, degree: int) -> Predict:
    def predict(x: Array) -> Array:
        size = max(2**20 // len(weights), 1)
        return np.concatenate(
            [weights @ monomials(x[at : at + size], degree) for at in range(0, len(x), size)]
        )

    return predict


def fit_numpy(x: Array, y: Array, degree: int) -> Predict:
    if x.shape[1] == 1:
        polynomial = np.polynomial.Polynomial.fit(x[:, 0], y, degree)
        return lambda new: polynomial(new[:, 0])
    return _predictor(np.linalg.lstsq(monomials(x, degree).T, y)[0].astype(np.float64), degree)


def fit_sklearn(x: Array, y: Array, degree: int, ridge: bool = False) -> Predict:
    linear = Ridge(alpha=1e-12, solver="cholesky", copy_X=False) if ridge else LinearRegression(copy_X=False)
    return (
        make_pipeline(PolynomialFeatures(degree, include_bias=not degree, order="F"), linear)
        .fit(x, y)
        .predict
    )


def fit_torch_lstsq(x: Array, y: Array, degree: int) -> Predict:
    design = torch.from_numpy(monomials(x, degree)).T
    solution = torch.linalg.lstsq(design, torch.tensor(y)[:, None], driver="gels").solution
    return _predictor(solution[:, 0].numpy(), degree)


def fit_torch_adam(x: Array, y: Array, degree: int) -> Predict:
    """The textbook loop: standardised powers, expanded beforehand, and shuffled slices of them."""
    design = torch.from_numpy(monomials(x, degree)[1:]).T.contiguous()
    mean, deviation, targets = design.mean(0), design.std(0).clamp(min=1e-300), torch.tensor(y)[:, None]
    design.sub_(mean).div_(deviation)
    weight = torch.zeros(1, design.shape[1], dtype=torch.float64, requires_grad=True)
    bias = targets.mean(0).requires_grad_()
    optimizer = torch.optim.Adam([weight, bias], lr=0.01, fused=True)
    generator = torch.Generator().manual_seed(0)
    with torch.enable_grad():
        for _ in range(ADAM_EPOCHS):
            for batch in torch.randperm(len(x), generator=generator).split(ADAM_BATCH_ROWS):
                optimizer.zero_grad()
                predictions = torch.nn.functional.linear(design.index_select(0, batch), weight, bias)
                torch.nn.functional.mse_loss(predictions, targets.index_select(0, batch)).backward()
                optimizer.step()
    slopes = weight.detach()[0] / deviation
    return _predictor(torch.cat([bias.detach() - slopes @ mean, slopes]).numpy(), degree)


_BLAS = ThreadpoolController()


def fit_normal_equations(
    x: Array, y: Array, degree: int, chunk: int | None = None, threads: int = 1
) -> Predict:
    """AᵀA summed over chunks. With `threads`, each takes its own chunks and BLAS runs on one."""
    terms = math.comb(x.shape[1] + degree, degree)
    size = chunk or (min(max(2**18 // terms, 2048), 32_768) if terms < 1000 else 8192)
    multiply = np.dot if terms < 1000 else np.matmul  # `matmul` keeps the GIL for a small result

    def products(starts: range) -> Array:
        total, buffer = np.zeros((terms + 1, terms + 1)), np.empty((terms + 1, min(size, len(x))))
        for start in starts:
            augmented = buffer[:, : len(x) - start]
            fill_monomials(augmented, x[start : start + size], degree)
            augmented[-1] = y[start : start + size]
            total += multiply(augmented, augmented.T)
        return total

    starts = range(0, len(x), size)
    if threads == 1:
        total = products(starts)
    else:
        with _BLAS.limit(limits=1, user_api="blas"), ThreadPoolExecutor(threads) as pool:
            total = np.sum(
                list(pool.map(products, [starts[first::threads] for first in range(threads)])), axis=0
            )
    return _predictor(np.linalg.solve(total[:-1, :-1], total[:-1, -1]).astype(np.float64), degree)


PEERS = {
    "numpy": Peer(fit_numpy, copies=3),
    "sklearn": Peer(fit_sklearn, copies=3, library="sklearn"),
    "sklearn-ridge": Peer(partial(fit_sklearn, ridge=True), copies=2, library="sklearn"),
    "torch-lstsq": Peer(fit_torch_lstsq, copies=2),
    "torch-adam": Peer(fit_torch_adam, copies=2),
    "normal-equations": Peer(fit_normal_equations, copies=0),
}
