"""Factors of a design matrix A, built from chunks of its transpose, with the rank handled explicitly.

Columns are equilibrated first, so that neither the condition number nor the rank depends on their units.
One that is a difference may be nothing but rounding, which must not be stretched into a direction. For
those, `uncancelled` is (terms, 1), and gives the length of what was subtracted.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polytorch.errors import InputError
from polytorch.host import CPU, Array, Nimble, as_array, beside, filled, nimble, to_device
from polytorch.threads import in_parallel, threaded_torch

RANK_CUTOFF = 1e-13  # singular values below this share of the largest count as zero
MAX_CONDITION = 1e9  # past this, a fit is precision-limited
DERIVED_CUTOFF = 1 / MAX_CONDITION  # for a design that is rebuilt from its factor, rounding and all
EPSILONS = {dtype: torch.finfo(dtype).eps for dtype in (torch.float32, torch.float64)}
EPSILON = EPSILONS[torch.float64]
ORTHOGONAL_WITHIN = 1e-13  # a factor would then be little but rounding
MAX_FACTORED_TERMS = 12_000
QR_ROWS = 4_096  # equal rows round alike, so longer sums of them fake a singular value
PARALLEL_QR_TERMS = range(24, 200)  # a chunk is then worth a thread, and its triangle far smaller than it
SMALL_TERMS, BORDERED_TERMS = 128, 48
LARGE_TERMS = 600  # from here on, one product or factorisation is long enough to share between threads


def refuse_unfactorable(rows: int, terms: int, purpose: str) -> None:
    if min(rows, terms) * terms > MAX_FACTORED_TERMS**2:
        raise InputError(
            f"{purpose} for {terms:,} terms needs matrices of {8e-9 * min(rows, terms) * terms:.1f} GB, "
            f"past the limit of {MAX_FACTORED_TERMS:,} terms; lower degree or set interactions"
        )


def require_finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise InputError("the powers of the inputs overflow; lower degree or use scaling: orthonormal")
    return values


class Factor(ABC):
    """A matrix T, (terms, rank), for which the columns of A·T are orthonormal. T·Tᵀ inverts AᵀA."""

    norms: Tensor  # (terms, 1): the length of each column of A
    rank: int
    condition: float  # of the equilibrated A, over the kept directions; an estimate, or a bound
    squared = False  # it comes from AᵀA, so rounding grows as the square of the condition number

    @abstractmethod
    def from_whitened(self, values: Tensor) -> Tensor:
        """T @ values."""

    @abstractmethod
    def to_whitened(self, gradient: Tensor) -> Tensor:
        """Tᵀ @ gradient."""

    def newton(self, gradient: Nimble) -> Nimble:
        """T @ Tᵀ @ gradient."""
        return nimble(self.from_whitened(self.to_whitened(to_device(gradient, self.norms.device))))

    def root(self) -> Tensor:
        """T itself."""
        return self.from_whitened(torch.eye(self.rank, dtype=torch.float64, device=self.norms.device))

    def sketch(self, normals: Tensor) -> Tensor:
        """Random weights from (terms, k) normals. A row's mean squared prediction is its leverage."""
        return self.from_whitened(normals)


class Identity(Factor):
    """The claim that the features are orthonormal on the data as they are."""

    def __init__(self, terms: int, total_weight: float, device: torch.device) -> None:
        self._norm = math.sqrt(total_weight)
        self.norms = filled((terms, 1), self._norm, device)
        self.rank, self.condition = terms, 1.0

    def from_whitened(self, values: Tensor) -> Tensor:
        return values / self._norm

    def to_whitened(self, gradient: Tensor) -> Tensor:
        return gradient / self._norm

    def newton(self, gradient: Nimble) -> Nimble:
        return gradient / self._norm**2


class Cholesky(Factor):
    """From AᵀA: quick, but it squares the condition number. Get one from `cholesky`."""

    squared = True

    def __init__(self, products: Tensor) -> None:
        self.norms, self.rank = _lengths(products.diagonal().sqrt()), len(products)
        inverse = self.norms.reciprocal().to(products.dtype)
        with threaded_torch(len(products) >= LARGE_TERMS):
            self._lower = lower = torch.linalg.cholesky(products.mul_(inverse).mul_(inverse.T).T)
        # Two steps of the power method at each end of the spectrum. The start is fixed and unstructured.
        start = (
            torch.arange(4 * len(lower), dtype=lower.dtype, device=lower.device).square_().sin_().view(-1, 4)
        )
        small, large = self._divide(self._divide(start, True), False), lower.T @ (lower @ start)
        ends = torch.stack(
            [self._divide(small, True).norm() / small.norm(), (lower @ large).norm() / large.norm()]
        )
        self.condition = float(ends.prod())

    def from_whitened(self, values: Tensor) -> Tensor:
        return self._divide(values.to(self._lower.dtype), True) / self.norms

    def to_whitened(self, gradient: Tensor) -> Tensor:
        return self._divide((gradient / self.norms).to(self._lower.dtype), False).double()

    def _divide(self, values: Tensor, transposed: bool) -> Tensor:
        return torch.linalg.solve_triangular(
            self._lower.T if transposed else self._lower, values, upper=transposed
        )


class SmallCholesky(Factor):
    """The same for a few terms, with T written out, so that applying it is one call."""

    squared = True

    def __init__(self, products: Array, device: torch.device) -> None:
        norms = np.sqrt(products.diagonal())[:, None]
        equilibrated = products / (norms * norms.T)
        highest = _most_stretch(equilibrated)
        if highest - 1 < ORTHOGONAL_WITHIN:  # as a curve is that was scaled on these very rows
            root, self.condition = np.eye(len(norms)), 1.0
        else:
            root = _inverse_root(equilibrated)
            self.condition = math.sqrt(highest * _most_stretch(root @ root.T))
        self.norms, self.rank = to_device(norms, device), len(norms)
        self._device, self._root = device, beside(nimble(self.norms), root / norms)

    def from_whitened(self, values: Tensor) -> Tensor:
        return to_device(self._root @ nimble(values), self._device)

    def to_whitened(self, gradient: Tensor) -> Tensor:
        return to_device(self._root.T @ nimble(gradient), self._device)

    def newton(self, gradient: Nimble) -> Nimble:
        return self._root @ (self._root.T @ gradient)

    def root(self) -> Tensor:
        return to_device(self._root, self._device)


class Spectral(Factor):
    """From the SVD of any matrix with the same AᵀA, such as QR's triangle. It copes with any rank."""

    def __init__(
        self, matrix: Tensor, cutoff: float = RANK_CUTOFF, uncancelled: Tensor | None = None
    ) -> None:
        norms = require_finite(torch.linalg.vector_norm(matrix, dim=0))
        self.norms = _lengths(norms if uncancelled is None else norms.maximum(uncancelled[:, 0]))
        left, singular, right = svd(matrix / self.norms.T)
        values = singular.tolist()
        self.rank = sum(value > cutoff * values[0] for value in values)
        self.condition = values[0] / values[self.rank - 1] if self.rank else 1.0
        self.left = left[:, : self.rank]
        self._right, self._singular = right[: self.rank], singular[: self.rank, None]
        self._floor = cutoff * values[0] or cutoff

    def from_whitened(self, values: Tensor) -> Tensor:
        return self._right.T @ (values / self._singular) / self.norms

    def to_whitened(self, gradient: Tensor) -> Tensor:
        return self._right @ (gradient / self.norms) / self._singular

    def equilibrated(self) -> Tensor:
        """(rank, terms): a small matrix whose columns have the same angles as A's, and unit length."""
        return self._singular * self._right

    def sketch(self, normals: Tensor) -> Tensor:
        # Dropped directions count as being at the cut-off, so a row that responds to one stands out.
        kept = self._right @ normals
        return self.from_whitened(kept) + (normals - self._right.T @ kept) / (self._floor * self.norms)


def svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """CUDA's default method is not accurate enough in the small singular values that decide the rank."""
    with threaded_torch(min(matrix.shape) >= LARGE_TERMS):
        return torch.linalg.svd(matrix, full_matrices=False, driver="gesvd" if matrix.is_cuda else None)


def _most_stretch(symmetric: Array) -> float:
    """The largest sum over a row, which bounds the spectrum at a fraction of its cost."""
    return max(np.add.reduce(abs(symmetric)).tolist())


def _inverse_root(products: Array) -> NDArray[Any]:
    """The inverse of Cholesky's upper triangle."""
    if (size := len(products)) > BORDERED_TERMS:
        matrices = map(torch.from_numpy, (np.linalg.cholesky(products).T, np.eye(size)))
        return torch.linalg.solve_triangular(*matrices, upper=True).numpy()
    bordered = _border(size).copy()
    bordered[:size, :size] = products
    return np.linalg.cholesky(bordered)[size:, :size]


@cache
def _border(size: int) -> NDArray[Any]:
    """Factoring a matrix with the identity below it solves for that too, which saves a second call."""
    return np.kron([[0.0, 0.0], [1.0, 1e200]], np.eye(size))


def _lengths(norms: Tensor) -> Tensor:
    return norms.where(norms > 0, 1.0).double()[:, None]


def cholesky(products: Tensor, error: float, uncancelled: Tensor | None = None) -> Factor | None:
    """The factor of AᵀA, which it may overwrite; None if rounding would leave it wrong by over `error`."""
    try:
        if len(products) <= SMALL_TERMS:
            factor: Factor = SmallCholesky(as_array(products).astype(np.float64, copy=False), products.device)
        else:
            factor = Cholesky(products)
    except np.linalg.LinAlgError, torch.linalg.LinAlgError:
        return None
    if uncancelled is not None:
        factor.condition *= max(float((uncancelled / factor.norms).max()), 1)
    return factor if factor.condition**2 * EPSILONS[products.dtype] <= error else None


def triangle(chunks: Iterable[Tensor], width: int, device: torch.device) -> Tensor:
    """R of the QR factorisation of A, with at most `width` rows."""
    reduced = torch.zeros(0, width, dtype=torch.float64, device=device)
    if device == CPU:
        chunks = (part for chunk in chunks for part in chunk.split(QR_ROWS, dim=1))
        if width in PARALLEL_QR_TERMS:
            chunks = in_parallel(lambda chunk: torch.linalg.qr(chunk.T, mode="r").R.T, chunks)
    for chunk in chunks:
        with threaded_torch(width * chunk.numel() > 2e7):
            reduced = torch.linalg.qr(torch.cat([reduced.T, chunk], dim=1).T, mode="r").R
    return reduced


def chunk_rows(terms: int, device: torch.device) -> int:
    """Rows per chunk: within the cache for few terms, and long enough to keep BLAS busy for many."""
    if device.type == "cuda":
        return max(2**25 // terms, 4096)
    return max(2**18 // terms, 2048 if terms < LARGE_TERMS else 4096)
