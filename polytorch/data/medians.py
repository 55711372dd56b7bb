"""The median of weighted rows."""

import torch
from torch import Tensor

from polytorch.host import nimble, to_device

HALVES = 0.5 - 1e-9, 0.5 + 1e-9  # or rounding would decide an even split, and with it the weights' unit


def weighted_median(values: Tensor, weight: Tensor) -> Tensor:
    """Per column. Whole weights give the median of rows repeated that often."""
    order = to_device(nimble(values).T.argsort(1), values.device)  # NumPy's sort is several times quicker
    below = to_device(nimble(weight)[nimble(order)].cumsum(1), values.device).contiguous()
    middle = [torch.searchsorted(below, below[:, -1:] * half) for half in HALVES]
    return values.T.gather(1, order.gather(1, torch.cat(middle, dim=1))).mean(1)
