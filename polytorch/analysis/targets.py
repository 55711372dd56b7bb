"""Figures that each target has its own of."""

import math
import statistics

import numpy as np
from torch import Tensor

PerTarget = float | list[float]
"""A number for one target, and a list for several."""


def per_target(values: np.ndarray | Tensor) -> PerTarget:
    return float(values[0]) if len(values) == 1 else values.tolist()


def pooled(name: str, figure: PerTarget | None) -> float | None:
    """One number for several targets: the RMSE over all of them, or the mean of any other figure."""
    if not isinstance(figure, list):
        return figure
    if None in figure:  # as JSON has it for one that is not finite
        return None
    return math.hypot(*figure) / math.sqrt(len(figure)) if name.endswith("rmse") else statistics.fmean(figure)
