"""The plan of terms and the back ends that evaluate it."""

import torch

from polytorch.kernels.reference import Kernels

# Below this many rows × terms, plain torch is done before a compiled kernel has loaded.
SMALL_WORK = 1_000_000
SMALL_ROWS = 10_000


def choose_kernels(device: torch.device, rows: int, terms: int) -> type[Kernels]:
    """The back end for a job of this size. It depends on nothing else, so a seed always gives one fit."""
    if device.type == "cpu" and rows > SMALL_ROWS and rows * terms > SMALL_WORK:
        from polytorch.kernels.cpu.launch import NumbaKernels

        return NumbaKernels
    return Kernels
