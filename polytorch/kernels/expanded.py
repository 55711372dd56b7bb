"""Rows with their features written out, and the plain definition of the loss's sums over them."""

from typing import NamedTuple

from polytorch.host import Nimble, dots, library

CACHED_VALUES = 2**16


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
        return features @ xp.asarray(pull.T, dtype=features.dtype), dots(
            pull, xp.asarray(lever, dtype=pull.dtype)
        )

    def parts(self) -> list["Expanded"]:
        """Views whose residuals stay in a CPU's cache between the two products."""
        (terms, rows), targets = self.features.shape, 0 if self.targets is None else len(self.targets)
        if rows * targets <= 2 * CACHED_VALUES or library(self.features).__name__ == "torch":
            return [self]
        size = max(CACHED_VALUES // (terms + 2 * targets), 1024)
        return [
            Expanded(*(None if each is None else each[..., start : start + size] for each in self))
            for start in range(0, rows, size)
        ]
