"""Rows with their features written out, and the plain definition of the loss's sums over them."""

from typing import NamedTuple

from torch import Tensor

from polytorch.host import CACHED_VALUES, Nimble, dots, library


class Expanded(NamedTuple):
    features: Nimble  # (terms, rows)
    targets: Nimble | None  # (targets, rows), scaled; None stands for zeros
    weight: Nimble | None  # (rows,)

    def sums(self, weights: Nimble, huber: Nimble | None = None) -> tuple[Nimble, Nimble]:
        """The gradient and the loss of `Kernels.gradient`. `weights` have the dtype of the features."""
        features, targets, weight = self
        residual = weights.T @ features
        if targets is not None:
            residual -= targets
        pull = residual if huber is None else residual.clip(-huber[:, None], huber[:, None])
        lever = residual if huber is None else 2 * residual - pull
        if weight is not None:
            pull = pull * weight
        if pull.dtype == features.dtype:
            return features @ pull.T, dots(pull, lever)
        xp = library(features)
        loss = dots(pull, xp.asarray(lever, dtype=pull.dtype))
        return features @ xp.asarray(pull.T, dtype=features.dtype), loss

    def parts(self) -> list[Expanded]:
        """Views whose residuals stay in a CPU's cache between the two products."""
        (terms, rows), targets = self.features.shape, 0 if self.targets is None else len(self.targets)
        if rows * targets <= 4 * CACHED_VALUES or isinstance(self.features, Tensor):
            return [self]
        size = max(2 * CACHED_VALUES // (terms + 2 * targets), 1024)
        return [
            Expanded(*(None if each is None else each[..., start : start + size] for each in self))
            for start in range(0, rows, size)
        ]
