"""One factor for a model and for all its lower degrees."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from polytorch.host import Nimble, nimble, to_device
from polytorch.solvers.factor import DERIVED_CUTOFF, Factor, Spectral, svd


class Prefixes:
    """Whitened coordinates in which each model, made of the first `ends[k]` terms, is a prefix too."""

    def __init__(self, factor: Factor, ends: list[int]) -> None:
        self._factor, self._root, ranks = factor, None, ends
        if isinstance(factor, Spectral):  # the others are triangular or diagonal, so nested as they are
            self._root, ranks = _nested_root(factor, ends)
        self.kept = _masks(ends, factor.norms)  # (terms, models)
        self.masks = _masks(ranks, factor.norms)  # (rank, models)

    def whiten(self, values: Tensor) -> Tensor:
        return self._factor.to_whitened(values) if self._root is None else self._root.T @ values

    def newton(self, gradient: Nimble) -> Nimble:
        """`Factor.newton` for (terms, models): each column within its own model."""
        whitened = self.whiten(to_device(gradient, self.masks.device)) * self.masks
        return nimble(self._factor.from_whitened(whitened) if self._root is None else self._root @ whitened)


def _masks(ends: list[int], like: Tensor) -> Tensor:
    return to_device(np.arange(ends[-1])[:, None] < ends, like.device).to(like)


def _nested_root(factor: Spectral, ends: list[int]) -> tuple[Tensor, list[int]]:
    """Gram-Schmidt by degree, keeping of each degree the directions that the lower ones lack."""
    design = factor.equilibrated()
    identity = torch.eye(ends[-1], dtype=design.dtype, device=design.device)
    root, ranks = identity[:, :0], []
    for start, stop in pairwise([0, *ends]):
        new, spanned = identity[:, start:stop], design @ root
        for _ in range(2):  # the second round removes what rounding left in the first
            new = new - root @ (spanned.T @ (design @ new))
        _, singular, right = svd(design @ new)
        real = singular > DERIVED_CUTOFF * new.abs().max()
        root = torch.cat([root, new @ right[real].T / singular[real]], dim=1)
        ranks.append(root.shape[1])
    return root / factor.norms, ranks
